"""`marginal_effects`: what a variable does to the response's distribution."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.reference_grid import Changes, ReferenceGrid, as_names, as_settings
from jaxordinal.api.reports import KINDS, Line, Report, check_columns, versus
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import DataError
from jaxordinal.frames.formula.polynomial_degree import degree_in
from jaxordinal.inference.differences import central_step
from jaxordinal.inference.multiplicity import check_comparison, compared_pairs
from jaxordinal.inference.quantities import Quantities
from jaxordinal.sources.problem import Design

Effects = Iterator[tuple[str, list[Quantities]]]  # Each contrast, and its value in each subgroup.


def marginal_effects(
    fit: Fit,
    variables: str | Sequence[str] | None = None,
    *,
    kind: str = "probability",
    data: Any = None,
    at: Mapping[str, Any] | None = None,
    by: str | Sequence[str] | None = None,
    compare: str | None = None,
    adjust: str | None = None,
    q: float = 0.5,
    y: Any = None,
    random: str = "average",
    level: float = 0.95,
) -> pd.DataFrame:
    """Average effects through the formula, with errors by the delta method.

    A factor's effect is each level's contrast with its first. So is that of a number that took only two
    values, such as a 0/1 treatment. Any other number's is a derivative.

    Args:
        variables: by default all.
        kind, q, y: as in `means`. The kind "win" is P(Y1 > Y0) + P(tie) / 2, for independent draws from the two
            averaged distributions, and its p-value tests a half.
        data: the rows to average over; by default the fitted ones, with their weights.
        at: variables to hold at a value, or at each of several. Hold all for an effect at one profile.
        by: one or more columns, whose subgroups are averaged apart.
        compare, adjust: as in `means`, for differences between the effects in those subgroups, or without `by`
            at the values of `at`.
        random: "average" for population-averaged effects; "zero" or "fitted" for conditional ones.

    Returns:
        A row for each `variable`, `contrast` and any `level`, with `estimate`, `se`, `lower`, `upper` and `p_value`.

    >>> import jaxordinal as jo
    >>> effects = jo.marginal_effects(jo.fit("rating ~ temp + contact", jo.datasets.wine()), "temp")
    >>> effects.contrast[0], effects.level.tolist()
    ('warm - cold', [1, 2, 3, 4, 5])
    """
    record, by, at = record_of(fit), as_names(by), as_settings(at)
    check_comparison(compare, adjust)
    check_columns([*by, *at])
    record.require_no_absorbed("The error of a marginal effect", random)
    report = Report(record, kind, q, y, kinds=(*KINDS, "win"))
    grid = ReferenceGrid.of_rows(record, record.table(data), by, random)
    chosen = [*map(grid.variable, grid.rows.values if variables is None else as_names(variables))]
    if not chosen:
        raise DataError("The model has no variables, so it has no effects.")

    lines = []
    for held, changes in grid.settings(list(at), at):
        base = grid.rows.design(changes)
        for variable in chosen:
            separate = variable.all_values()
            # Held between or beyond its two values, a number is being treated as continuous.
            is_slope = not len(separate) or not np.isin(changes.get(variable.name, separate)[0], separate)
            scale: Any = ((0.0, 1.0), 0.5) if kind == "win" and not is_slope else ()
            for contrast, each in (_derivatives if is_slope else _contrasts)(
                report, grid, variable.name, changes, base
            ):
                effect = {"variable": variable.name, "contrast": contrast}
                for subgroup, one in zip(grid.subgroups, each, strict=True):
                    lines.append(Line(subgroup.label | held | effect, one, None, *scale))
    return report.table(lines if compare is None else _compared(lines, by or list(at), compare), level, adjust)


def _compared(lines: Sequence[Line], across: Sequence[str], compare: str) -> list[Line]:
    if not across:
        raise DataError("compare= takes differences between the effects in some groups, so it needs by= or at=.")
    families: dict[tuple[Any, ...], list[Line]] = {}
    for line in lines:
        families.setdefault(tuple(item for item in line.label.items() if item[0] not in across), []).append(line)
    compared = []
    for family, members in families.items():
        for pair in compared_pairs(compare, len(members)):
            earlier, later = (members[at] for at in pair)
            comparison = versus({n: later.label[n] for n in across}, {n: earlier.label[n] for n in across})
            compared.append(Line(dict(family, comparison=comparison), later.quantities - earlier.quantities, family))
    return compared


def _contrasts(report: Report, grid: ReferenceGrid, name: str, held: Changes, base: Design) -> Effects:
    blueprint, cells = grid.record.schema.blueprint, []
    sums: list[np.ndarray] = []
    moves_gaps = [variable.name for variable in blueprint.variables_of(blueprint.varying)]
    for cell, changes in grid.settings([name], {}):
        design = grid.rows.design(changes, base, held)
        if name in moves_gaps or not sums:
            report.check_sound(grid, design)
        cells.append(cell)
        sums.append(report.sums(grid, design))
    joint = " over " if report.kind.name == "win" else " - "
    for cell, later in zip(cells[1:], sums[1:], strict=True):
        yield versus(cell, cells[0], joint), [*map(report.kind.between, later, sums[0])]


def _derivatives(report: Report, grid: ReferenceGrid, name: str, held: Changes, base: Design) -> Effects:
    report.check_sound(grid, base)
    values, bounds = held.get(name, grid.rows.values[name]), grid.variable(name).bounds
    centred, encodings = grid.record.optimum.at_mean_scale().parameters, grid.record.schema.blueprint.encodings
    shapes = [degree_in(term, name, encoding.context) for encoding in encodings for term in encoding.names]

    def design_at(moved: np.ndarray) -> Design:
        return grid.rows.design({name: moved}, base, held)

    step = central_step(name, values, bounds, base, design_at, centred, smooth=all(shapes))
    derivative = report.sums(grid, step.after, 1 / step.length) - report.sums(grid, step.before, 1 / step.length)
    here = cache(lambda: report.sums(grid, base))
    yield "derivative", [report.kind.slope(own, lambda at=at: here()[at]) for at, own in enumerate(derivative)]  # type: ignore[misc]
