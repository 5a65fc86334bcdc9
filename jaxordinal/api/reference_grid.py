"""The rows at which a fit is reported: its own, a balanced grid, or a typical one, with some variables held."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxordinal.api.prediction import read_all_rows
from jaxordinal.api.record import Record
from jaxordinal.errors import DataError, listing, suggestion
from jaxordinal.frames.formula.variables import Variable
from jaxordinal.frames.new_rows import NewRows
from jaxordinal.frames.tables.columns import check_complete, read_groups, read_numbers
from jaxordinal.frames.tables.table import Table

_MOST_CELLS = 2**20
Changes = dict[str, np.ndarray]


class Subgroup(NamedTuple):
    """Rows that are averaged together: their label, their positions (None for all), and their shares."""

    label: dict[str, Any]
    rows: Any
    shares: np.ndarray


@dataclass(frozen=True)
class ReferenceGrid:
    """Some rows, in subgroups. Values of variables are codes or numbers, as in `NewRows`."""

    record: Record
    rows: NewRows
    subgroups: list[Subgroup]

    @classmethod
    def of_rows(cls, record: Record, table: Table, by: Sequence[str], random: str) -> "ReferenceGrid":
        return cls(record, read_all_rows(record, table, random), _subgroups(table, by, record.weights_in(table)))

    @classmethod
    def balanced(cls, record: Record, data: Any, held: Sequence[str], random: str) -> "ReferenceGrid":
        """Every combination of the factors' levels counts alike, and a number of over two values is at its mean."""
        if random == "fitted" and record.schema.blueprint.factors:
            raise DataError("A balanced grid has no groups. Pass random='average' or random='zero'.")
        variables = record.schema.blueprint.variables
        axes = {name: v.all_values()[: 1 if name in held else None] for name, v in variables.items()}
        axes = {name: values for name, values in axes.items() if len(values)}
        if (count := math.prod(map(len, axes.values()))) > _MOST_CELLS:
            raise DataError(f"The grid has {count:,} cells, and the limit is {_MOST_CELLS:,}. Use over='rows'.")
        cells = zip(axes, np.meshgrid(*axes.values(), indexing="ij"), strict=True)
        columns = {name: variables[name].decode(mesh.ravel()) for name, mesh in cells}
        columns |= {name: variables[name].example for name in held if name in variables and name not in columns}
        table = Table(pd.DataFrame(columns | _centres(record, data, columns, np.average), range(count)))
        return cls(record, read_all_rows(record, table, random), _subgroups(table, (), np.ones(count)))

    def variable(self, name: str) -> Variable:
        if name not in self.rows.values:
            hint = suggestion(name, self.rows.values) or f" Its variables are {listing(self.rows.values, 12)}."
            raise DataError(f"{name!r} is not a variable of the model.{hint}")
        variable = self.record.schema.blueprint.variables[name]
        if variable.two_valued is None:  # An old file does not say, so the rows at hand must.
            return replace(variable, two_valued=np.array_equal(np.unique(self.rows.values[name]), variable.bounds))
        return variable

    def values_of(self, name: str, at: Mapping[str, Any]) -> np.ndarray:
        """Those that `at` gives, or else all that the variable has."""
        variable = self.variable(name)
        if name not in at:
            if not len(values := variable.all_values()):
                raise DataError(f"{name!r} is a number, so say at which values, as in at={{{name!r}: [0, 1]}}.")
            return values
        column = variable.read(Table({name: list(at[name]) if pd.api.types.is_list_like(at[name]) else [at[name]]}))
        if column.missing() is not None or not len(column.array):
            raise DataError(f"at gives {name!r} a missing value, or none.")
        return column.array

    def settings(self, names: Sequence[str], at: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], Changes]]:
        """Every combination of some variables' values, as a label and as the change of all rows to it."""
        for values in product(*(self.values_of(name, at) for name in names)):
            pairs, count = list(zip(names, values, strict=True)), len(self.rows.rows)
            yield {n: self.variable(n).display(v) for n, v in pairs}, {n: np.full(count, v) for n, v in pairs}


def typical_row(record: Record, at: Mapping[str, Any]) -> dict[str, Any]:
    """`at`, and each other number's median and each other factor's commonest level."""

    def median(values: np.ndarray, weights: np.ndarray) -> Any:
        return np.quantile(values, 0.5, weights=weights, method="inverted_cdf")

    return _centres(record, None, at, median) | dict(at)


def as_names(names: str | Sequence[str] | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(dict.fromkeys(names))


def as_settings(at: Any) -> dict[str, Any]:
    if not isinstance(at, Mapping | pd.Series | None):
        raise DataError(f"at must map variables to values, as in {{'age': [40, 60]}}, and is a {type(at).__name__}.")
    return {} if at is None else dict(at)


def _centres(record: Record, data: Any, known: Mapping[str, Any], centre: Callable[..., Any]) -> dict[str, Any]:
    """Of the variables and the offset that are not `known`."""
    blueprint, found = record.schema.blueprint, dict[str, Any]()
    for name in filter(None, [*blueprint.variables, blueprint.offset]):
        if name in known:
            continue
        table, variable = record.table(data), blueprint.variables.get(name)
        column = read_numbers(table, name) if variable is None else variable.read(table)
        check_complete(f"Column {name!r}", column, table)
        if variable is None or variable.levels is None:
            found[name] = float(centre(column.array, weights=record.weights_in(table)))
        else:
            found[name] = variable.display(np.bincount(column.array, record.weights_in(table)).argmax())
    return found


def _subgroups(table: Table, by: Sequence[str], weights: np.ndarray) -> list[Subgroup]:
    if not by:
        return [Subgroup({}, None, weights / weights.sum())]
    columns = {name: read_groups(table, name).merged() for name in by}
    for name, labels in columns.items():
        check_complete(f"Column {name!r}", labels, table)
    counted, subgroups = np.flatnonzero(weights > 0), []
    codes = pd.DataFrame({name: labels.codes[counted] for name, labels in columns.items()})
    for _, members in codes.groupby(list(by)):
        chosen = counted[members.index]
        levels = {name: labels.levels[labels.codes[chosen[0]]] for name, labels in columns.items()}
        subgroups.append(Subgroup(levels, chosen, weights[chosen] / weights[chosen].sum()))
    return subgroups
