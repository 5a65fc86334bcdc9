"""New rows, read the way a fit read its own, and their design under any change of the variables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from jaxordinal.frames.absorbed import groupings_of
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.formula.encoding import Encoding
from jaxordinal.frames.formula.variables import Variable
from jaxordinal.frames.tables.columns import read_numbers
from jaxordinal.frames.tables.table import Table
from jaxordinal.sources.problem import Design

Changes = Mapping[str, np.ndarray]
Reads = Literal["none", "effects", "groups"]
"""What is read of the random terms: nothing, the variables of their effects, or their groups as well.

Absorbed factors are read unless it is nothing.
"""


def needed_columns(blueprint: Blueprint, random: Reads) -> list[str]:
    """Those that `NewRows` reads."""
    groups = [name for factor in blueprint.factors for name in factor.members] if random == "groups" else []
    groups += list(blueprint.absorbed.levels) if blueprint.absorbed and random != "none" else []
    return [*(variable.name for variable in _variables(blueprint, random)), *filter(None, [blueprint.offset]), *groups]


def _variables(blueprint: Blueprint, random: Reads) -> list[Variable]:
    return blueprint.variables_of(*(blueprint.fixed if random == "none" else blueprint.encodings))


class NewRows:
    """The complete rows of a table.

    Attributes:
        rows: their positions in it.
        values: each variable's codes or numbers.
    """

    def __init__(self, blueprint: Blueprint, table: Table, random: Reads) -> None:
        self._blueprint, self._factors = blueprint, () if random == "none" else blueprint.factors
        blueprint.check_unchanged()
        variables = {variable.name: variable.read(table) for variable in _variables(blueprint, random)}
        offsets = [] if blueprint.offset is None else [read_numbers(table, blueprint.offset)]
        located = self._factors if random == "groups" else ()
        groups = {name: labels for factor in located for name, labels in factor.read(table).items()}
        absorbed = blueprint.absorbed.read(table) if blueprint.absorbed and random != "none" else []

        columns = *variables.values(), *offsets, *groups.values(), *absorbed
        gaps = [mask for column in columns if (mask := column.missing()) is not None]
        self.rows = np.flatnonzero(~np.logical_or.reduce(gaps)) if gaps else np.arange(table.n_rows)
        self.table, kept = (table.take(self.rows), self.rows) if gaps else (table, slice(None))
        self.values = {name: column.array[kept] for name, column in variables.items()}
        self._offset = offsets[0].values[kept] if offsets else None
        groups = {name: column.take(self.rows) for name, column in groups.items()}
        self._absorbed = groupings_of([column.take(self.rows) for column in absorbed])
        self._groups = [
            factor.locate(groups) if groups else (np.full(len(self.rows), len(factor.keys)), len(factor.keys) + 1)
            for factor in self._factors
        ]

    def design(
        self, changes: Changes | None = None, base: Design | None = None, earlier: Changes | None = None
    ) -> Design:
        """`base` is the design under the `earlier` changes, whose columns are kept where these cannot reach."""
        blueprint, moved, changes = self._blueprint, set(changes or ()), {**(earlier or {}), **(changes or {})}
        offset = changes.get(blueprint.offset or "", self._offset)  # The offset may also be a variable.
        if base is None or blueprint.dependence is not None:
            design = blueprint.design({**self.values, **changes}, offset, self._groups, self.table)
            return replace(design, absorbed=self._absorbed)

        def reached(encoding: Encoding) -> Encoding:
            return encoding.only(
                [term for term, scope in blueprint.scopes(encoding).items() if moved.intersection(scope)]
            )

        partial = replace(
            blueprint,
            varying=reached(blueprint.varying),
            shared=reached(blueprint.shared),
            scale=reached(blueprint.scale),
        )
        fresh = partial.design({**self.values, **changes}, offset, self._groups, self.table)

        def merged(block: str) -> list[np.ndarray]:
            new = dict(zip(getattr(partial, block).column_names, getattr(fresh, block), strict=True))
            old = zip(getattr(blueprint, block).column_names, getattr(base, block), strict=True)
            return [new.get(name, column) for name, column in old]

        varying, shared, scale = map(merged, ("varying", "shared", "scale"))
        return replace(fresh, varying=varying, shared=shared, scale=scale, absorbed=self._absorbed)
