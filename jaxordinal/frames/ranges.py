"""A response that is known only to lie between two columns, and the levels that those ranges make.

A range is closed. Where one end is infinite, the response lies strictly beyond the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError, listing
from jaxordinal.fitting.support import innermost
from jaxordinal.frames.tables.columns import Labels, read_labels
from jaxordinal.frames.tables.labels import as_numbers, label
from jaxordinal.frames.tables.order import checked_levels, places_among
from jaxordinal.frames.tables.rounding import representatives
from jaxordinal.frames.tables.table import Table

KINDS = ("exact", "censored below", "censored above", "in a range")


@dataclass(frozen=True)
class Ranges(Labels):
    """Labels whose levels are a `MultiIndex` of lower and upper ends.

    Attributes:
        scale: the declared levels of the response, if it has any. The ends are then positions among them.
    """

    scale: pd.Index | None = None


class Censoring(NamedTuple):
    """What a response's ranges were, and what its levels stand for.

    Attributes:
        counts: the weight of each of `KINDS`.
        bounds: (levels, 2), the least and the greatest value of each level, if they are numbers.
        declared: whether the levels were declared, so that one without mass is still a level.
        loose: whether some level is no row's whole range, so that another model may give mass to others.
        structures: the kinds of thresholds that suit the levels. Only flexible ones let levels be merged freely.
        merged: how many such levels this fit found to have none.
    """

    counts: np.ndarray
    bounds: np.ndarray | None
    declared: bool
    loose: bool
    structures: tuple[str, ...]
    merged: int = 0


def read_ranges(names: Sequence[str], levels: Sequence[Any] | None, table: Table, response: str) -> Ranges:
    """A row that lacks both ends is missing."""
    columns = [read_labels(table, name) for name in names]
    scale = _scale(names, columns, levels)
    columns = [_as_ends(name, column, scale) for name, column in zip(names, columns, strict=True)]
    lows, highs = (column.codes for column in columns)
    if (half := np.flatnonzero((lows < 0) != (highs < 0))).size:
        raise DataError(
            f"{response} lacks one of its ends in {table.describe(half)}. Write inf for no upper end, -inf for no "
            "lower end, and an exact value in both columns."
        )
    present, codes, width = lows >= 0, np.full(len(lows), -1), max(len(columns[1].levels), 1)
    codes[present], keys = pd.factorize((lows * width + highs)[present])
    pairs = pd.MultiIndex([column.levels for column in columns], np.divmod(keys, width), verify_integrity=False)
    low, high = _stated_ends(pairs)
    low, high = _same_ends(pairs) if (low > high).any() else (low, high)
    last = np.inf if scale is None else len(scale) - 1
    faults = {
        "has its lower end above its upper end": low > high,
        "has no finite end, and so says nothing,": np.isinf(low) & np.isinf(high),
        "lies beyond the levels, since an infinite end leaves out the other end,": ((low == last) & (high == np.inf))
        | ((low == -np.inf) & (high == 0) & (scale is not None)),
    }
    for fault, faulty in faults.items():
        if faulty.any():
            rows = np.flatnonzero(np.append(faulty, False)[codes])
            raise DataError(f"{response} {fault} in {table.describe(rows)}. Correct or remove those rows.")
    return Ranges(codes, pairs, scale=scale)


def kind_counts(pairs: pd.Index, weights: np.ndarray) -> np.ndarray:
    """The weight of each of `KINDS`, from that of each pair of ends."""
    low, high = _same_ends(pairs)
    return np.bincount(np.select([low == high, np.isinf(low), np.isinf(high)], [0, 1, 2], 3), weights, len(KINDS))


def levels_of(ranges: Ranges, weights: np.ndarray | None) -> tuple[pd.Index, Censoring, np.ndarray, np.ndarray]:
    """The levels, and the lowest and the highest that each row may have. Declared levels are all listed."""
    pairs, scale = ranges.levels, ranges.scale
    low, high = _same_ends(pairs)
    step = np.nextafter if scale is None else lambda end, towards: end + np.sign(towards)
    low, high = np.where(np.isinf(high), step(low, np.inf), low), np.where(np.isinf(low), step(high, -np.inf), high)
    if scale is not None:
        low, high = np.maximum(low, 0), np.minimum(high, len(scale) - 1)
    lower, upper = innermost(low, high)
    lowest, highest = np.searchsorted(lower, low), np.searchsorted(upper, high, "right") - 1
    loose = len(np.unique(lowest[lowest == highest])) < len(lower)
    structures = _structures(np.append(*_same_ends(pairs)), lower, upper, loose)
    if scale is None:
        levels, bounds, places = (
            _named_values(lower, upper, pairs),
            np.column_stack([lower, upper]),
            np.arange(len(lower)),
        )
    else:
        levels, bounds, places = _named_levels(lower.astype(int), upper.astype(int), scale)
    counts = kind_counts(pairs, np.bincount(ranges.codes, weights, len(pairs)))
    return (
        levels,
        Censoring(counts, bounds, scale is not None, loose, structures),
        places[lowest][ranges.codes],
        places[highest][ranges.codes],
    )


def _structures(ends: np.ndarray, lower: np.ndarray, upper: np.ndarray, loose: bool) -> tuple[str, ...]:
    """Structured thresholds give every value mass, so each must be a level. Equal steps allow wide end levels."""
    inner = ends[(ends > np.nextafter(upper[0], np.inf)) & (ends < np.nextafter(lower[-1], -np.inf))]
    steps = (lower == upper)[1:-1].all() and np.isin(inner, lower).all()
    ends_single = lower[0] == upper[0] and lower[-1] == upper[-1]
    mirrored = steps and ends_single and not loose and np.isin(ends[np.isfinite(ends)], lower).all()
    return ("flexible", *["equidistant"] * bool(steps), *["symmetric"] * bool(mirrored))


def _scale(names: Sequence[str], columns: Sequence[Labels], levels: Sequence[Any] | None) -> pd.Index | None:
    if levels is not None:
        return checked_levels(levels)
    orders = [column.levels[~np.isinf(as_numbers(column.levels))] for column in columns if column.ordered]
    if len(orders) == 2 and not orders[0].equals(orders[1]):
        raise DataError(f"The ordered categoricals {listing(names)} have different levels. Pass levels=.")
    return orders[0] if orders else None


def _as_ends(name: str, column: Labels, scale: pd.Index | None) -> Labels:
    """With each level as a number: its value, or its position on the scale."""
    ends, seen = as_numbers(column.levels).copy(), column.seen()
    if scale is not None:
        finite = seen & ~np.isinf(ends)
        ends[finite] = places_among(name, column.levels[finite], scale)
    elif (words := seen & np.isnan(ends)).any():
        raise DataError(
            f"The order of {name!r} is unknown, as it has {listing(column.levels[words])}. Pass "
            "levels=[lowest, ..., highest], or make it numeric or an ordered categorical."
        )
    codes, values = pd.factorize(ends + 0.0)
    return column.recoded(codes, pd.Index(values))


def _stated_ends(pairs: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    return pairs.get_level_values(0).to_numpy(), pairs.get_level_values(1).to_numpy()


def _same_ends(pairs: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """The lower and the upper ends, with one value for those that differ only by rounding."""
    codes, values = pd.factorize(np.append(*_stated_ends(pairs)))
    low, high = np.split(values[representatives(values)][codes], 2)
    return low, high


def _named_values(lower: np.ndarray, upper: np.ndarray, pairs: pd.Index) -> pd.Index:
    """A level is named by its value if it has only one, and else by text such as ">36" or "2 to 3"."""
    wide = np.flatnonzero(lower < upper)
    if not wide.size:
        return pd.Index(lower)
    names, ends = lower.astype(object), np.append(*_stated_ends(pairs))
    closed = np.isin([lower[wide], upper[wide]], ends)
    for at, has_low, has_high in zip(wide, *closed, strict=True):
        low = label(lower[at]) if has_low else f">{label(np.nextafter(lower[at], -np.inf))}"
        high = label(upper[at]) if has_high else f"<{label(np.nextafter(upper[at], np.inf))}"
        names[at] = " to ".join(text for text, end in ((low, lower[at]), (high, upper[at])) if np.isfinite(end))
    return pd.Index(names, object)


def _named_levels(lower: np.ndarray, upper: np.ndarray, scale: pd.Index) -> tuple[pd.Index, Any, np.ndarray]:
    """The declared levels with each innermost range as one, their bounds, and the places of those ranges."""
    last = np.arange(len(scale))
    last[lower] = upper
    first = np.flatnonzero(np.append(-1, np.maximum.accumulate(last)[:-1]) < np.arange(len(scale)))
    last, levels, numbers = last[first], scale, as_numbers(scale)
    if len(first) < len(scale):
        pairs = zip(scale[first].tolist(), scale[last].tolist(), strict=True)
        levels = pd.Index([low if low == high else f"{label(low)} to {label(high)}" for low, high in pairs], object)
    bounds = np.column_stack([numbers[first], numbers[last]]) if (np.diff(numbers) > 0).all() else None
    return levels, bounds, np.searchsorted(first, lower)
