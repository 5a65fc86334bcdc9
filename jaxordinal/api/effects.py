"""`marginal_effects`: what a variable does to each level's probability."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.prediction import read_all_rows, sound_rows
from jaxordinal.api.record import Record
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import DataError, listing, suggestion
from jaxordinal.frames.formula.polynomial_degree import degree_in
from jaxordinal.frames.formula.variables import Variable
from jaxordinal.frames.new_rows import NewRows
from jaxordinal.frames.tables.columns import check_complete, read_groups
from jaxordinal.frames.tables.labels import label
from jaxordinal.frames.tables.table import Table
from jaxordinal.inference import delta, many_levels
from jaxordinal.inference.covariance import Covariance
from jaxordinal.inference.differences import central_step
from jaxordinal.inference.freedom import check_level
from jaxordinal.sources.problem import Design

Changes = dict[str, np.ndarray]
DesignAt = Callable[[np.ndarray], Design]  # The design at some values of one variable.
Subgroup = tuple[dict[str, Any], Any, np.ndarray]  # Its label, its rows (None for all), and their shares of it.
_RESULT_COLUMNS = ("variable", "contrast", "level", "estimate", "se", "lower", "upper", "p_value")


def marginal_effects(
    fit: Fit,
    variables: str | Sequence[str] | None = None,
    *,
    data: Any = None,
    at: Mapping[str, Any] | None = None,
    by: str | Sequence[str] | None = None,
    random: str = "average",
    level: float = 0.95,
) -> pd.DataFrame:
    """Average effects on each level's probability, through the formula, with errors by the delta method.

    A factor's effect is each level's contrast with its first. So is that of a number that took only two
    values, such as a 0/1 treatment. Any other number's is a derivative.

    Args:
        variables: by default all.
        data: the rows to average over; by default the fitted ones, with their weights.
        at: variables to hold at a value, or at each of several. Hold all for an effect at one profile.
        by: one or more columns, whose subgroups are averaged apart.
        random: "average" for population-averaged effects; "zero" or "fitted" for conditional ones.

    Returns:
        A row for each `variable`, `contrast` and `level`, with `estimate`, `se`, `lower`, `upper` and `p_value`.

    >>> import jaxordinal as jo
    >>> effects = jo.marginal_effects(jo.fit("rating ~ temp + contact", jo.datasets.wine()), "temp")
    >>> effects.contrast[0], effects.level.tolist()
    ('warm - cold', [1, 2, 3, 4, 5])
    """
    record = record_of(fit)
    response, optimum = record.schema.blueprint.response, record.optimum
    check_level(level)
    record.require_no_absorbed("The error of a marginal effect", random)
    rows = read_all_rows(record, record.table(data), random)
    names = list(rows.values) if variables is None else [variables] if isinstance(variables, str) else variables
    chosen = [_variable(record, rows, name) for name in names]
    at = {} if at is None else dict(at)
    by = [] if by is None else [by] if isinstance(by, str) else list(dict.fromkeys(by))
    if clashes := [name for name in (*by, *at) if name in _RESULT_COLUMNS or (name in by and name in at)]:
        raise DataError(
            f"{listing(dict.fromkeys(clashes))} would name two columns of the result. Use a copy under another name."
        )
    subgroups = _subgroups(record, rows.table, by)

    labels, sums = [], []
    for held, changes in _held_values(record, rows, at):
        base = rows.design(changes)
        for variable in chosen:
            design_at = partial(_design_at, rows, changes, base, variable.name)
            separate = variable.all_values()
            # Held between or beyond its two values, a number is being treated as continuous.
            if not len(separate) or not np.isin(changes.get(variable.name, separate)[0], separate):
                values = changes.get(variable.name, rows.values[variable.name])
                found = _derivatives(record, rows.table, variable, values, base, design_at, subgroups)
            else:
                found = _contrasts(record, rows.table, variable, design_at, subgroups)
            for contrast, differences in found:
                for (group, _, _), difference in zip(subgroups, differences, strict=True):
                    labels.append({**group, **held, "variable": variable.name, "contrast": contrast})
                    sums.append(_inferred(optimum.covariance, difference, level))
    if not labels:
        raise DataError("The model has no variables, so it has no effects.")
    levels = response.levels[response.seen]
    table = pd.DataFrame(labels).iloc[np.repeat(np.arange(len(labels)), len(levels))].reset_index(drop=True)
    numbers = dict(zip(_RESULT_COLUMNS[3:], np.concatenate(sums, axis=1), strict=True))
    return pd.concat([table, pd.DataFrame({"level": np.tile(levels, len(labels)), **numbers})], axis=1)


def _inferred(covariance: Covariance, sums: np.ndarray, level: float) -> np.ndarray:
    """The numeric columns of the result, for one effect on every level."""
    estimate, errors = sums[:, 0], delta.level_errors(covariance, sums[:, 1:])
    with np.errstate(invalid="ignore", divide="ignore"):
        margin, p_value = errors.margin(level), errors.reference.p_value(estimate / errors.se)
    return np.stack([estimate, errors.se, estimate - margin, estimate + margin, p_value])


def _variable(record: Record, rows: NewRows, name: str) -> Variable:
    if name not in rows.values:
        hint = suggestion(name, rows.values) or f" Its variables are {listing(rows.values, 12)}."
        raise DataError(f"{name!r} is not a variable of the model.{hint}")
    variable = record.schema.blueprint.variables[name]
    if variable.two_valued is None:  # An old file does not say, so the rows at hand must.
        return replace(variable, two_valued=np.array_equal(np.unique(rows.values[name]), variable.bounds))
    return variable


def _subgroups(record: Record, table: Table, by: Sequence[str]) -> list[Subgroup]:
    weights = record.weights_in(table)
    if not by:
        return [({}, None, weights / weights.sum())]
    columns = {name: read_groups(table, name).merged() for name in by}
    for name, labels in columns.items():
        check_complete(f"Column {name!r}", labels, table)
    counted, subgroups = np.flatnonzero(weights > 0), []
    codes = pd.DataFrame({name: labels.codes[counted] for name, labels in columns.items()})
    for _, members in codes.groupby(list(by)):
        chosen = counted[members.index]
        levels = {name: labels.levels[labels.codes[chosen[0]]] for name, labels in columns.items()}
        subgroups.append((levels, chosen, weights[chosen] / weights[chosen].sum()))
    return subgroups


def _held_values(record: Record, rows: NewRows, at: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], Changes]]:
    variables, options = [_variable(record, rows, name) for name in at], []
    for variable, given in zip(variables, at.values(), strict=True):
        column = variable.read(Table({variable.name: list(given) if pd.api.types.is_list_like(given) else [given]}))
        if column.missing() is not None or not len(column.array):
            raise DataError(f"at gives {variable.name!r} a missing value, or none.")
        options.append(column.array)
    for values in product(*options):
        pairs = list(zip(variables, values, strict=True))
        yield (
            {v.name: v.display(value) for v, value in pairs},
            {v.name: np.full(len(rows.rows), value) for v, value in pairs},
        )


def _design_at(rows: NewRows, held: Changes, base: Design, name: str, values: np.ndarray) -> Design:
    return rows.design(held | {name: values}, base)


def _averages(record: Record, design: Design, subgroups: list[Subgroup], scale: np.ndarray) -> np.ndarray:
    """(subgroups, K, 1 + k): each mean of `scale` times the probabilities, then its changes for the delta method."""
    latent, directions = (
        record.latent(design),
        delta.directions_of(record.optimum.covariance, len(record.schema.cutpoints)),
    )
    parts = (
        (latent, shares * scale) if group_rows is None else (latent.take(group_rows), shares * scale[group_rows])
        for _, group_rows, shares in subgroups
    )
    return np.array([many_levels.weighted_sum(*part, directions) for part in parts])


def _contrasts(
    record: Record, table: Table, variable: Variable, design_at: DesignAt, subgroups: list[Subgroup]
) -> Iterator[tuple[str, np.ndarray]]:
    values, averages = variable.all_values(), []
    for value in values:
        latent = record.latent(design_at(np.full(table.n_rows, value)))
        sound_rows(record.schema, latent, table, "raise")
        averages.append(_averages(record, latent.design, subgroups, np.ones(table.n_rows)))
    first, *others = (label(variable.display(value)) for value in values)
    for level, average in zip(others, averages[1:], strict=True):
        yield f"{level} - {first}", average - averages[0]


def _derivatives(
    record: Record,
    table: Table,
    variable: Variable,
    values: np.ndarray,
    base: Design,
    design_at: DesignAt,
    subgroups: list[Subgroup],
) -> Iterator[tuple[str, np.ndarray]]:
    sound_rows(record.schema, record.latent(base), table, "raise")
    centred = record.optimum.at_mean_scale().parameters
    encodings = record.schema.blueprint.encodings
    smooth = all(degree_in(term, variable.name, encoding.context) for encoding in encodings for term in encoding.names)
    step = central_step(variable.name, values, variable.bounds, base, design_at, centred, smooth=smooth)
    up, down = (_averages(record, design, subgroups, 1 / step.length) for design in (step.after, step.before))
    yield "derivative", up - down
