"""One column as numbers or as labels."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.table import Table

_INVISIBLE = "\0\u200b\u200e\u200f\u2060\ufeff"
_HUGE = 1e100  # squares of sums of squares must not overflow
_NUMERIC_OBJECTS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


@dataclass(frozen=True)
class Numbers:
    """float64 values, NaN where missing. The bounds are NaN if any value is."""

    values: np.ndarray
    bounds: tuple[float, float]

    @classmethod
    def of(cls, values: np.ndarray) -> "Numbers":
        return cls(values, (float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))))

    @property
    def array(self) -> np.ndarray:
        return self.values

    def missing(self) -> np.ndarray | None:
        return np.isnan(self.values) if np.isnan(self.bounds[0]) else None

    def take(self, rows: np.ndarray) -> "Numbers":
        return Numbers.of(self.values[rows])


@dataclass(frozen=True)
class Labels:
    """Codes into `levels`, -1 where missing. `declared` says that the levels are a categorical's own."""

    codes: np.ndarray
    levels: pd.Index
    declared: bool = False
    ordered: bool = False

    @property
    def array(self) -> np.ndarray:
        return self.codes

    def missing(self) -> np.ndarray | None:
        return self.codes < 0 if self.codes.min(initial=0) < 0 else None

    def take(self, rows: np.ndarray) -> "Labels":
        return replace(self, codes=self.codes[rows])

    def recoded(self, new_codes: np.ndarray, levels: pd.Index) -> "Labels":
        return replace(self, codes=np.append(new_codes, -1)[self.codes], levels=levels)

    def seen(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:] > 0

    def without_unseen(self) -> "Labels":
        seen = self.seen()
        return self if seen.all() else self.recoded(np.cumsum(seen) - 1, self.levels[seen])


def label(value: Any) -> str:
    """A level as text. A whole number reads the same whether it arrived as an integer or a float."""
    if isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < 1e16:
        return str(int(value))
    if isinstance(value, pd.Timestamp) and value.tz is None and value == value.normalize():
        return str(value.date())
    return unicodedata.normalize("NFC", str(value)).strip().strip(_INVISIBLE).strip()


def rounded(value: float) -> str:
    """Four significant digits, but never so few that years or timestamps read alike."""
    return f"{value:.4g}" if abs(value) < 1e3 or abs(value) > 1e15 else label(round(value, 1))


def holds_numbers(column: pd.Series) -> bool:
    if column.dtype == object:
        return pd.api.types.infer_dtype(column) in _NUMERIC_OBJECTS
    return column.dtype.kind in "biuf" or (isinstance(column.dtype, pd.ArrowDtype) and "decimal" in str(column.dtype))


def read_numbers(table: Table, name: str, column: pd.Series | None = None) -> Numbers:
    """A column that can only be numeric. Plain numbers stored as text are read as such."""
    column = table[name] if column is None else column
    if holds_numbers(column):
        plain = isinstance(column.dtype, np.dtype) and column.dtype != object
        values = np.asarray(column, float) if plain else column.to_numpy(float, na_value=np.nan)
    else:
        labels = read_labels(table, name, column).without_unseen()
        parsed = as_numbers(labels.levels)
        if np.isnan(parsed).any():
            odd = np.flatnonzero(np.isnan(parsed))
            raise DataError(
                f"Column {name!r} must hold numbers, but has {listing(labels.levels[odd], 3)} in "
                f"{table.describe(np.flatnonzero(np.isin(labels.codes, odd)))}. Convert it with pd.to_numeric, or "
                "read the file with the right decimal=, thousands= and na_values=."
            )
        values = np.append(parsed, np.nan)[labels.codes]
    numbers = Numbers.of(values)
    if not np.abs(numbers.bounds).max() < _HUGE and (rows := np.flatnonzero(np.abs(values) >= _HUGE)).size:
        size = "infinite" if np.isinf(values[rows[0]]) else f"{values[rows[0]]:g}, too large to compute with,"
        raise DataError(f"Column {name!r} is {size} in {table.describe(rows)}. Correct or remove them.")
    return numbers


def read_labels(table: Table, name: str, column: pd.Series | None = None) -> Labels:
    """A column as levels: a categorical's own, or else sorted. Text is stripped, and a blank is missing."""
    column = table[name] if column is None else column
    if isinstance(column.dtype, pd.CategoricalDtype):
        labels = Labels(column.array.codes.astype(np.intp), column.cat.categories, True, bool(column.cat.ordered))
    else:
        try:
            codes, levels = pd.factorize(column)
        except TypeError as error:
            raise DataError(f"Column {name!r} must hold single values: {error}.") from error
        labels = Labels(codes, pd.Index(levels).infer_objects())
    labels = replace(labels, levels=_plain(labels.levels))
    if labels.levels.hasnans:  # Arrow tells NaN from null
        present = labels.levels.notna()
        labels = labels.recoded(np.where(present, np.cumsum(present) - 1, -1), labels.levels[present])
    if labels.levels.dtype.kind == "c":
        raise DataError(f"Column {name!r} holds complex numbers. Take their real part or their size.")
    if labels.levels.inferred_type in ("string", "mixed", "mixed-integer"):
        codes, levels = pd.factorize(np.array([label(level) or None for level in labels.levels], object))
        labels = labels.recoded(codes, pd.Index(levels, dtype=object))
    if labels.declared:
        return labels
    order = labels.levels.argsort()
    return labels.recoded(np.argsort(order), labels.levels[order])


def _plain(levels: pd.Index) -> pd.Index:
    """Nullable and Arrow types as NumPy's or Python's, so that every library gives the same levels."""
    if not hasattr(levels.dtype, "numpy_dtype"):
        return levels
    return levels.astype(levels.dtype.numpy_dtype) if levels.dtype.kind in "biuf" else pd.Index(levels.tolist())


def check_complete(subject: str, column: Numbers | Labels, table: Table) -> None:
    if (missing := column.missing()) is not None:
        raise DataError(f"{subject} is missing in {table.describe(np.flatnonzero(missing))}.")


def as_numbers(levels: pd.Index) -> np.ndarray:
    """Each level's numeric value, or NaN."""
    if levels.dtype.kind in "mM":
        return np.full(len(levels), np.nan)
    return np.asarray(pd.to_numeric(levels, errors="coerce"), float)


def positions(values: pd.Index, known: Sequence[Any]) -> np.ndarray:
    """Where each value is among the known levels, or -1. A number matches its own text."""
    comparable = (values.dtype.kind == "M") == (pd.Index(known).dtype.kind == "M")
    found = pd.Index(known).get_indexer(values) if comparable else np.full(len(values), -1)
    if (found < 0).any():
        by_text = {label(level): at for at, level in enumerate(_scalars(pd.Index(known)))}
        if pd.Index(known).dtype.kind == "b":
            by_text |= {label(int(level)): at for at, level in enumerate(known)}
        found[found < 0] = [by_text.get(label(value), -1) for value in _scalars(values[found < 0])]
    return found


def _scalars(levels: pd.Index) -> Any:
    """A float32 reads as 0.1 only while it is still a float32."""
    return levels.to_numpy() if levels.dtype.kind == "f" else levels
