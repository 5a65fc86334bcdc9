"""One column as numbers or as labels."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.tables.labels import FLOATS, TEXT, as_numbers, distinct, label
from jaxordinal.frames.tables.rounding import is_short
from jaxordinal.frames.tables.table import Table

_QUANTITY_DIGITS = 4  # A huge number with so few significant digits is a quantity, not an identifier.
_FIRST_ROWS = 32
_HUGE = 1e100  # Larger values could overflow when they are squared and summed.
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

    def between_bounds(self) -> list[int]:
        """The position of some value between the bounds, unless the column has only those two."""
        # A bound's twin by rounding, as 0.3 is of 0.1 + 0.2, is no third value.
        lower, upper = (bound + places * math.ulp(bound) for bound, places in zip(self.bounds, (4, -4), strict=True))
        # Nearly always the first rows settle it, which spares a pass over the column.
        for values in (self.values[:_FIRST_ROWS], self.values):
            if (inside := (values > lower) & (values < upper)).any():
                return [int(inside.argmax())]
        return []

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

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, codes=self.codes[rows])

    def recoded(self, new_codes: np.ndarray, levels: pd.Index) -> Self:
        return replace(self, codes=np.append(new_codes, -1)[self.codes], levels=levels)

    def merged(self) -> "Labels":
        """These labels, with those that are the same merged into one level."""
        codes, levels = distinct(self.levels)
        return self if levels is self.levels else self.recoded(codes, levels)

    def seen(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:] > 0

    def without_unseen(self) -> Self:
        seen = self.seen()
        return self if seen.all() else self.recoded(np.cumsum(seen) - 1, self.levels[seen])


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
    """A column as levels: a categorical's own, or else sorted. Text is trimmed, and a blank is missing.

    Which floats are the same depends on the whole column, of which this may be a part, so they are not yet `merged`.
    """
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
    if labels.levels.hasnans:  # In Arrow, NaN is a value and not a null, so it can be a level.
        present = labels.levels.notna()
        labels = labels.recoded(np.where(present, np.cumsum(present) - 1, -1), labels.levels[present])
    if labels.levels.dtype.kind == "c":
        raise DataError(f"Column {name!r} holds complex numbers. Take their real part or their size.")
    if labels.levels.inferred_type in TEXT:
        labels = labels.merged()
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


def check_identifiers(name: str, labels: Labels) -> None:
    """Floats cannot hold long identifiers, and those that were rounded to one float can never be told apart."""
    if labels.levels.inferred_type not in FLOATS:
        return
    values = labels.levels[labels.seen()].to_numpy(float)
    precision = np.finfo(labels.levels.dtype if labels.levels.dtype.kind == "f" else float)
    large = values[np.isfinite(values) & (np.abs(values) >= 2.0 ** (precision.nmant + 1))]
    # A round number such as 1e18 is a quantity that was meant, if it differs from the others in its first digits.
    if not is_short(large, _QUANTITY_DIGITS).all():
        raise DataError(
            f"Column {name!r} holds labels as {precision.dtype}, such as {large[0]:.0f}, which is too long for that "
            "type, so different labels may have been rounded into one. One blank makes pandas read whole numbers as "
            "floats: read the column again with dtype='Int64' or dtype=str."
        )


def read_groups(table: Table, name: str) -> Labels:
    """A column whose labels say which rows belong together."""
    labels = read_labels(table, name)
    check_identifiers(name, labels)
    return labels
