"""`means`: a fit's predictions, averaged with some variables held, and their comparisons."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from jaxordinal.api.reference_grid import ReferenceGrid, as_names, as_settings
from jaxordinal.api.reports import Line, Report, check_columns, versus
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import check_choice
from jaxordinal.inference.multiplicity import check_comparison, compared_pairs


def means(
    fit: Fit,
    variables: str | Sequence[str] | None = None,
    *,
    kind: str = "probability",
    by: str | Sequence[str] | None = None,
    at: Mapping[str, Any] | None = None,
    over: str = "rows",
    compare: str | None = None,
    adjust: str | None = None,
    q: float = 0.5,
    y: Any = None,
    data: Any = None,
    random: str = "average",
    level: float = 0.95,
) -> pd.DataFrame:
    """Marginal means: set all rows to each combination of the variables' values, and average their distributions.

    Args:
        kind: "probability", "cumulative" or "exceedance", for each level; "mean", of the levels' values, or of 1..K
            if they are text; the "quantile" `q`, which interpolates; or "latent", x'beta less the mean threshold.
        by: columns whose subgroups are averaged and compared apart. On a grid, they are variables of the model.
        at: the values of a number among `variables`, or of other variables to hold.
        over: "rows", the fitted ones with their weights or `data`; or "grid", which gives the factors' levels equal
            weight and holds each number at its mean, as emmeans does.
        compare: "pairwise", "reference" or "consecutive", for differences of a later combination less an earlier one.
        adjust: "tukey", "holm", "bonferroni", "sidak" or "fdr", within each level and subgroup.
        y: for "exceedance", the values of P(Y >= y).
        random: "average" for population-averaged results; "zero" or "fitted" for conditional ones.

    Returns:
        The labels, and `estimate`, `se`, `lower`, `upper` and `p_value`. What the design cannot estimate is NaN.

    >>> import jaxordinal as jo
    >>> fit = jo.fit("rating ~ temp + contact", jo.datasets.wine())
    >>> jo.means(fit, "temp", kind="mean", compare="reference")[["contrast", "estimate"]].round(2).values.tolist()
    [['warm - cold', 1.12]]
    """
    record, variables, by, at = record_of(fit), as_names(variables), as_names(by), as_settings(at)
    check_choice("over", over, ("rows", "grid"))
    check_comparison(compare, adjust)
    record.require_no_absorbed("The error of a mean", random)
    report, held = Report(record, kind, q, y), [name for name in at if name not in variables]
    if over == "grid":
        held = list(dict.fromkeys([*by, *held]))
        check_columns([*held, *variables])
        grid = ReferenceGrid.balanced(record, data, [*held, *variables], random)
    else:
        check_columns([*by, *held, *variables])
        grid = ReferenceGrid.of_rows(record, record.table(data), by, random)
    pairs = compared_pairs(compare, sum(1 for _ in grid.settings(variables, at))) if compare else None

    lines, base = list[Line](), None
    for setting, changes in grid.settings(held, at):
        cells, sums = [], []
        for cell, own in grid.settings(variables, at):
            base = grid.rows.design(changes | own, base)
            report.check_sound(grid, base)
            cells.append(cell)
            sums.append(report.sums(grid, base))
        for number, subgroup in enumerate(grid.subgroups):
            where, family = subgroup.label | setting, len(lines)
            each = [report.kind.of(of_cell[number]) for of_cell in sums]
            if pairs is None:
                lines += [Line(where | c, one, family, report.kind.limits) for c, one in zip(cells, each, strict=True)]
            else:
                lines += [
                    Line(where | {"contrast": versus(cells[b], cells[a])}, each[b] - each[a], family) for a, b in pairs
                ]
    table = report.table(lines, level, adjust)
    if kind == "quantile" and pairs is None:
        table[["lower", "upper"]] = table[["lower", "upper"]].clip(*report.kind.scores[[0, -1]])
    return table
