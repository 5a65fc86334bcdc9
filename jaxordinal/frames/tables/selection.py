"""Which rows a fit uses: not the empty ones, nor those of weight 0, nor incomplete ones."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from operator import add

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.frames.tables.columns import Labels, Numbers, read_numbers
from jaxordinal.frames.tables.table import Table

Column = Numbers | Labels
Key = tuple[str, str]  # A column's role and name.


@dataclass(frozen=True)
class Tally:
    """How many rows were used, and how many were left out for each reason."""

    used: int
    empty: int
    zero_weight: int
    incomplete: int

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(add, astuple(self), astuple(other)))

    def check(self) -> None:
        if not self.used:
            raise DataError(
                f"No rows are left to fit: of {sum(astuple(self)):,}, {self.zero_weight:,} have weight 0 and "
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
        return self._numbers("weights")

    @property
    def offset(self) -> np.ndarray | None:
        return self._numbers("offset")

    @property
    def fractional(self) -> bool:
        return self.weights is not None and bool((self.weights != np.rint(self.weights)).any())

    def labels(self, role: str) -> dict[str, Labels]:
        return {key[1]: column for key, column in self.columns.items() if key[0] == role and isinstance(column, Labels)}

    def settled(self) -> "Selection":
        """With the levels that a fit takes from these rows. The response has rules of its own."""
        labelled = {key: c for key, c in self.columns.items() if isinstance(c, Labels) and key[0] != "response"}
        settled = {key: column.without_unseen().merged() for key, column in labelled.items()}
        return replace(self, columns=self.columns | settled)

    def _numbers(self, role: str) -> np.ndarray | None:
        return next((column.array for key, column in self.columns.items() if key[0] == role), None)


def select_rows(
    table: Table, readers: Mapping[Key, Callable[[Table, str], Column]], weights: str | None, missing: str
) -> Selection:
    """Read the columns, on the rows that count."""
    n_rows = table.n_rows
    if weights is not None:
        table = _without_zero_weights(table, weights)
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
    tally = Tally(table.n_rows, n_empty, n_rows - n_weighted, n_weighted - table.n_rows - n_empty)
    return Selection(table, columns, tally)


def read_weights(table: Table, name: str) -> np.ndarray:
    values = read_numbers(table, name).values
    if (negative := np.flatnonzero(values < 0)).size:
        raise DataError(
            f"The weights {name!r} are negative in {table.describe(negative)} (first {values[negative[0]]:g}). "
            "Weights are frequencies: correct or remove those rows."
        )
    return values


def _without_zero_weights(table: Table, name: str) -> Table:
    values = read_weights(table, name)
    return table if values.all() else table.take(np.flatnonzero(values != 0))


def _empty_rows(table: Table, candidates: np.ndarray) -> np.ndarray:
    """Which of the candidates are blank in every column of the table."""
    rows = np.flatnonzero(candidates)
    for position in range(len(table.names)):
        if rows.size:
            column = table.at(position).iloc[rows]
            rows = rows[column.isna().to_numpy() | (column.astype(str).str.strip() == "").to_numpy(bool, na_value=True)]
    return np.isin(np.arange(table.n_rows), rows)
