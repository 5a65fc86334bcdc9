"""Absorbed factors: their levels, the rows whose effects are infinite, and finding the levels again in new rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd

from jaxordinal.errors import SeparationError, listing
from jaxordinal.fitting.absorbing import count_free, support_of
from jaxordinal.frames.formula.variables import Variable
from jaxordinal.frames.response import Response
from jaxordinal.frames.tables.columns import Labels, read_groups
from jaxordinal.frames.tables.selection import Selection
from jaxordinal.frames.tables.table import Table
from jaxordinal.sources.problem import Design, Grouping, Problem

_CERTAIN = 1e100  # A location at which every link's probabilities are exactly 0 and 1, and no difference is NaN.


@dataclass(frozen=True)
class Absorbed:
    """The factors of `absorb=`, with every level of the table. `limits` and `components` are those of a `Support`."""

    levels: dict[str, pd.Index]
    limits: list[np.ndarray]
    components: list[tuple[np.ndarray, np.ndarray]]

    @property
    def n_free(self) -> int:
        return count_free(self.limits, self.components)

    def read(self, table: Table) -> list[Labels]:
        """Each factor in new rows, as codes into its levels."""
        variables = (Variable.of_levels(name, levels, True, False) for name, levels in self.levels.items())
        return [variable.matched(read_groups(table, variable.name), table) for variable in variables]  # type: ignore[misc]

    def by_level(self, effects: np.ndarray) -> list[np.ndarray]:
        """From the fitted effects of all factors, end to end."""
        parts = np.split(effects, np.cumsum([len(limit) for limit in self.limits[:-1]]))
        return [part + limit for part, limit in zip(parts, self.limits, strict=True)]

    def in_offset(self, design: Design, effects: np.ndarray) -> Design:
        """With each row's effects added to its offset, which is NaN where their sum has no estimate."""
        with np.errstate(invalid="ignore"):  # Infinities of both signs.
            total = np.sum([own[f.index] for own, f in zip(self.by_level(effects), design.absorbed, strict=True)], 0)
        for (first, second), (of_first, of_second) in zip(
            combinations(design.absorbed, 2), self.components, strict=True
        ):
            total[(of_first[first.index] != of_second[second.index]) & np.isfinite(total)] = np.nan
        offset = np.clip(total, -_CERTAIN, _CERTAIN) + (0 if design.offset is None else design.offset)
        return replace(design, offset=offset, absorbed=())


def groupings_of(columns: Sequence[Labels]) -> list[Grouping]:
    return [Grouping(column.codes, len(column.levels), []) for column in columns]


def learn_absorbed(
    selection: Selection, response: Response, y: np.ndarray, top: np.ndarray | None
) -> tuple[Absorbed, list[Grouping], np.ndarray | None]:
    """The factors, their codes in the rows that can be fitted, and those rows if they are not all."""
    columns, count = selection.labels("absorbed"), int(response.seen.sum())
    problem = Problem(Design(len(y), absorbed=groupings_of(list(columns.values()))), y, count, top=top)
    rows, limits, components = support_of(problem)
    absorbed = Absorbed({name: column.levels for name, column in columns.items()}, limits, components)
    if rows.all():
        return absorbed, list(problem.design.absorbed), None
    problem, remedy = problem.take(np.flatnonzero(rows)), "Use a random effect in place of absorb="
    if not problem.n_rows:
        raise SeparationError(
            f"Every effect of {listing(columns)} is infinite, as when each level has only the lowest or only the "
            f"highest response, so no rows are left to fit. {remedy}."
        )
    for end, reached in ((0, problem.y.min()), (count - 1, problem.highest.max())):
        if reached != end:
            raise SeparationError(
                f"The response is {listing(response.seen_levels[[end]])} only where the effects of "
                f"{listing(columns)} are infinite, so its threshold is too. {remedy}, or merge that level with "
                "the next."
            )
    return absorbed, list(problem.design.absorbed), np.flatnonzero(rows)
