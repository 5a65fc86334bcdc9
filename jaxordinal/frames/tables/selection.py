"""Which rows a fit uses: not the empty ones, nor those of weight 0 or outside the subset, nor incomplete ones."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from operator import add

import numpy as np

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.tables.columns import Labels, Numbers, read_labels, read_numbers
from jaxordinal.frames.tables.labels import label
from jaxordinal.frames.tables.table import Table

Column = Numbers | Labels
Key = tuple[str, str]  # A column's role and name.
_TRUTHS = {"true": 1.0, "1": 1.0, "false": 0.0, "0": 0.0}


@dataclass(frozen=True)
class Tally:
    """How many rows were used, and how many were left out for each reason. `infinite` is an absorbed effect."""

    used: int
    empty: int
    zero_weight: int
    incomplete: int
    outside: int = 0
    infinite: int = 0

    @property
    def n_rows(self) -> int:
        return sum(astuple(self))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(add, astuple(self), astuple(other)))

    def check(self) -> None:
        if not self.used:
            outside = f"{self.outside:,} are outside the subset, " if self.outside else ""
            raise DataError(
                f"No rows are left to fit: of {self.n_rows:,}, {outside}{self.zero_weight:,} have weight 0 and "
                f"{self.empty + self.incomplete:,} are empty or incomplete."
            )


@dataclass(frozen=True)
class Selection:
    """The rows that count, and their columns."""

    table: Table
    columns: dict[Key, Column]
    tally: Tally

    @property
    def weights(self) -> np.ndarray | None:
        return self.numbers("weights")

    @property
    def offset(self) -> np.ndarray | None:
        return self.numbers("offset")

    @property
    def fractional(self) -> bool:
        return self.weights is not None and bool(are_fractional(self.weights).any())

    def labels(self, role: str) -> dict[str, Labels]:
        return {key[1]: column for key, column in self.columns.items() if key[0] == role and isinstance(column, Labels)}

    def settled(self) -> "Selection":
        """With the levels that a fit takes from these rows. The response has rules of its own."""
        labelled = {key: c for key, c in self.columns.items() if isinstance(c, Labels) and key[0] != "response"}
        settled = {key: column.without_unseen().merged() for key, column in labelled.items()}
        return replace(self, columns=self.columns | settled)

    def with_finite_effects(self, rows: np.ndarray) -> "Selection":
        """Only these rows, with the others counted as having infinite effects."""
        tally = replace(self.tally, used=len(rows), infinite=self.tally.used - len(rows))
        return Selection(self.table.take(rows), {key: column.take(rows) for key, column in self.columns.items()}, tally)

    def numbers(self, role: str) -> np.ndarray | None:
        return next((column.array for key, column in self.columns.items() if key[0] == role), None)


def select_rows(table: Table, readers: Mapping[Key, Callable[[Table, str], Column]], missing: str) -> Selection:
    """Read the columns, on the rows that count."""
    n_rows, names = table.n_rows, dict(readers.keys())
    if "subset" in names:
        table = _without_zeros(table, read_truths(table, names["subset"]))
    n_inside = table.n_rows
    if "weights" in names:
        table = _without_zeros(table, read_weights(table, names["weights"]))
    n_weighted = table.n_rows
    columns = {key: read(table, key[1]) for key, read in readers.items()}
    gaps = {key: mask for key, column in columns.items() if (mask := column.missing()) is not None}

    n_empty = 0
    if gaps:
        empty = _empty_rows(table, np.logical_and.reduce([*gaps.values()]) & (len(gaps) == len(columns)))
        n_empty = int(empty.sum())
        for (_, name), mask in gaps.items():
            if missing == "raise" and (rows := np.flatnonzero(mask & ~empty)).size:
                raise DataError(
                    f"Column {name!r} is missing in {table.describe(rows)}. Fill them in, or pass "
                    "missing='drop' to leave incomplete rows out."
                )
        kept = np.flatnonzero(~np.logical_or.reduce([*gaps.values()]))
        table, columns = table.take(kept), {key: column.take(kept) for key, column in columns.items()}
    tally = Tally(table.n_rows, n_empty, n_inside - n_weighted, n_weighted - table.n_rows - n_empty, n_rows - n_inside)
    return Selection(table, columns, tally)


def read_weights(table: Table, name: str) -> Numbers:
    weights = read_numbers(table, name)
    if not weights.bounds[0] >= 0 and (negative := np.flatnonzero(weights.values < 0)).size:
        raise DataError(
            f"The weights {name!r} are negative in {table.describe(negative)} (first {weights.values[negative[0]]:g}). "
            "Correct or remove those rows."
        )
    return weights


def are_fractional(weights: np.ndarray) -> np.ndarray:
    """Counts that were computed as shares times a total, even in float32, are still whole."""
    return np.abs(weights - np.rint(weights)) > np.minimum(3e-7 * weights, 1e-3)


def read_truths(table: Table, name: str) -> Numbers:
    """1 for true and 0 for false, however a file stored them."""
    labels = read_labels(table, name).without_unseen()
    values = np.array([_TRUTHS.get(label(level).casefold(), np.nan) for level in labels.levels])
    if np.isnan(values).any():
        raise DataError(
            f"The subset {name!r} must be true or false, but has {listing(labels.levels[np.isnan(values)])}. "
            "Make a column of the comparison, as with data.assign(adult=data.age >= 18)."
        )
    return Numbers.of(np.append(values, np.nan)[labels.codes])


def _without_zeros(table: Table, column: Numbers) -> Table:
    return table if column.values.all() else table.take(np.flatnonzero(column.values != 0))


def _empty_rows(table: Table, candidates: np.ndarray) -> np.ndarray:
    """Which of the candidates are blank in every column of the table."""
    rows = np.flatnonzero(candidates)
    for position in range(len(table.names)):
        if rows.size:
            column = table.at(position).iloc[rows]
            rows = rows[column.isna().to_numpy() | (column.astype(str).str.strip() == "").to_numpy(bool, na_value=True)]
    return np.isin(np.arange(table.n_rows), rows)
