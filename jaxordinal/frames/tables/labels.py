"""The one rule for when two labels or values are the same.

They are *the same* if they read the same once trimmed, as a number and its own text do, or if
they are floats that differ only by rounding. The same labels are one level, everywhere.

They *look alike* if they differ only in what is more often a slip than meant: capitals, spacing,
full-width letters, a final full stop or a final ".0". A table cannot say whether those are one
level, so they are an error, unless a list of levels or a categorical's own levels settle it.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.frames.tables.rounding import representatives

# What pandas infers of levels that may need merging.
TEXT, FLOATS = ("string", "mixed", "mixed-integer"), ("floating", "mixed-integer-float")
_INVISIBLE = "\0\u200b\u200e\u200f\u2060\ufeff"
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")  # Other spellings, such as 1.10 and 01, may well be codes.


def label(value: Any) -> str:
    """A level as text. A whole number reads the same whether it arrived as an integer or a float."""
    if isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < 1e16:
        return str(int(value))
    if isinstance(value, pd.Timestamp) and value.tz is None and value == value.normalize():
        return str(value.date())
    return unicodedata.normalize("NFC", str(value)).strip().strip(_INVISIBLE).strip()


def as_numbers(levels: pd.Index) -> np.ndarray:
    """Each level's numeric value, or NaN."""
    if levels.dtype.kind in "mM":
        return np.full(len(levels), np.nan)
    return np.asarray(pd.to_numeric(levels, errors="coerce"), float)


def distinct(levels: pd.Index) -> tuple[np.ndarray, pd.Index]:
    """Codes into the levels that remain when the same ones are merged, and those levels. A blank gets -1."""
    if levels.inferred_type in TEXT:
        codes, merged = pd.factorize(np.array([label(level) or None for level in levels], object))
        return codes, pd.Index(merged, dtype=object)
    if levels.inferred_type in FLOATS:
        kept, codes = np.unique(representatives(levels.to_numpy(float)), return_inverse=True)
        return codes, levels if len(kept) == len(levels) else levels[kept]
    return np.arange(len(levels)), levels


def positions(values: pd.Index, known: Sequence[Any]) -> np.ndarray:
    """Where the same level as each value is among the known ones, or -1."""
    levels = pd.Index(known)
    comparable = (values.dtype.kind == "M") == (levels.dtype.kind == "M")
    found = levels.get_indexer(values) if comparable else np.full(len(values), -1)
    if (found < 0).any():
        by_text = {label(level): at for at, level in enumerate(_scalars(levels))}
        if levels.dtype.kind == "b":
            by_text |= {label(int(level)): at for at, level in enumerate(levels)}
        found[found < 0] = [by_text.get(label(value), -1) for value in _scalars(values[found < 0])]
    kinds = {values.dtype.kind, levels.dtype.kind}
    if (found < 0).any() and "f" in kinds and kinds <= set("iuf"):
        both = np.concatenate([levels.to_numpy(float), values[found < 0].to_numpy(float)])
        stands_for = representatives(both, n_known=len(levels))
        owner = np.full(len(stands_for), -1)
        owner[stands_for[: len(levels)]] = np.arange(len(levels))
        found[found < 0] = owner[stands_for[len(levels) :]]
    return found


def likeness(level: Any) -> str:
    """What labels that look alike have in common."""
    text = label(level.tz_localize(None) if isinstance(level, pd.Timestamp) else level)
    text = " ".join((text if text.isascii() else unicodedata.normalize("NFKC", text)).casefold().split())
    text = text.removesuffix(".") or text
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


def lookalikes(values: pd.Index, known: pd.Index) -> list[list[int]]:
    """For each value, the positions of the known levels that look like it."""
    # Text that was read as numbers on one side only has lost its zeros, so "001" then looks like 1.
    numeric = values.dtype.kind in "iuf" or known.dtype.kind in "iuf"

    def looks(levels: pd.Index) -> list[str]:
        numbers = as_numbers(levels) if numeric else np.full(len(levels), np.nan)
        pairs = zip(levels.tolist(), numbers, strict=True)
        return [likeness(number if abs(number) < 2**53 else level) for level, number in pairs]

    owners: dict[str, list[int]] = {}
    for at, look in enumerate(looks(known)):
        owners.setdefault(look, []).append(at)
    return [owners.get(look, []) for look in looks(values)]


def _scalars(levels: pd.Index) -> Any:
    """A float32 reads as 0.1 only while it is still a float32."""
    return levels.to_numpy() if levels.dtype.kind == "f" else levels
