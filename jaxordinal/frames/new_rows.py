"""New rows, read the way a fit read its own, and their design under any change of the variables."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from jaxordinal.estimation.problem import Design
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.columns import read_labels, read_numbers
from jaxordinal.frames.table import Table

Reads = Literal["none", "effects", "groups"]  # of the random terms


class NewRows:
    """The complete rows of a table.

    Attributes:
        rows: their positions in it.
        values: each variable's codes or numbers.
    """

    def __init__(self, blueprint: Blueprint, table: Table, random: Reads) -> None:
        self._blueprint, self._factors = blueprint, () if random == "none" else blueprint.factors
        blueprint.check_unchanged()
        used = blueprint.variables_of(*blueprint.encodings[: None if self._factors else 3])
        variables = {variable.name: variable.read(table) for variable in used}
        offsets = [] if blueprint.offset is None else [read_numbers(table, blueprint.offset)]
        names = [name for factor in self._factors for name in factor.members] if random == "groups" else []
        groups = {name: read_labels(table, name) for name in names}

        gaps = [mask for c in (*variables.values(), *offsets, *groups.values()) if (mask := c.missing()) is not None]
        self.rows = np.flatnonzero(~np.logical_or.reduce(gaps)) if gaps else np.arange(table.n_rows)
        self.table, kept = (table.take(self.rows), self.rows) if gaps else (table, slice(None))
        self.values = {name: column.array[kept] for name, column in variables.items()}
        self._offset = offsets[0].values[kept] if offsets else None
        groups = {name: column.take(self.rows) for name, column in groups.items()}
        self._groups = [
            factor.locate(groups) if groups else (np.full(len(self.rows), len(factor.keys)), len(factor.keys) + 1)
            for factor in self._factors
        ]

    def design(self, changes: Mapping[str, np.ndarray] | None = None) -> Design:
        offset = (changes or {}).get(self._blueprint.offset or "", self._offset)  # it may also be a variable
        return self._blueprint.design({**self.values, **(changes or {})}, offset, self._groups, self.table)
