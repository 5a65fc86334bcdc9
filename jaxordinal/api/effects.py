"""`marginal_effects`: what a variable does to each level's probability."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.prediction import read_all_rows, sound_rows
from jaxordinal.api.record import Record
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import DataError, listing, suggestion
from jaxordinal.estimation.problem import Design
from jaxordinal.frames.columns import check_complete, label, read_labels
from jaxordinal.frames.new_rows import NewRows
from jaxordinal.frames.table import Table
from jaxordinal.frames.variables import Variable
from jaxordinal.inference import delta, wald
from jaxordinal.inference.prediction import Latent

Changes = dict[str, np.ndarray]
DesignAt = Callable[[np.ndarray], Design]  # from one variable's values
Subgroup = tuple[dict[str, Any], Any, np.ndarray]  # its label, its rows (None for all), and their shares of it
_RESULT_COLUMNS = ("variable", "contrast", "level", "estimate", "se", "lower", "upper", "p_value")


def marginal_effects(
    fit: Fit,
    variables: str | Sequence[str] | None = None,
    *,
    data: Any = None,
    at: Mapping[str, Any] | None = None,
    by: str | None = None,
    random: str = "average",
    level: float = 0.95,
) -> pd.DataFrame:
    """Average effects on each level's probability, through the formula, with errors by the delta method.

    A number's effect is a derivative, and a factor's is each level's contrast with its first.

    Args:
        variables: by default all.
        data: the rows to average over; by default the fitted ones, with their weights.
        at: variables to hold at a value, or at each of several. Hold all for an effect at one profile.
        by: a column whose subgroups are averaged apart.
        random: "average" for population-averaged effects; "zero" or "fitted" for conditional ones.

    Returns:
        A row for each `variable`, `contrast` and `level`, with `estimate`, `se`, `lower`, `upper` and `p_value`.

    >>> import jaxordinal as jo
    >>> effects = jo.marginal_effects(jo.fit("rating ~ temp + contact", jo.datasets.wine()), "temp")
    >>> effects.contrast[0], effects.level.tolist()
    ('warm - cold', [1, 2, 3, 4, 5])
    """
    record = record_of(fit)
    response, optimum = record.model.blueprint.response, record.optimum
    root, reach = delta.dense_root(optimum.covariance, record.model.n_categories), record.reach(level)
    rows = read_all_rows(record, record.table(data), random)
    names = list(rows.values) if variables is None else [variables] if isinstance(variables, str) else variables
    chosen = [_variable(record, rows, name) for name in names]
    at = {} if at is None else dict(at)
    if clashes := [name for name in (by, *at) if name in _RESULT_COLUMNS] + [by] * (by in at):
        raise DataError(f"{listing(clashes)} would name two columns of the result. Use a copy under another name.")
    subgroups = _subgroups(record, rows.table, by)

    labels, sums = [], []
    for held, changes in _held_values(record, rows, at):
        base = rows.design(changes)
        for variable in chosen:
            design_at = partial(_design_at, rows, changes, base, variable.name)
            if variable.levels is None:
                values = changes.get(variable.name, rows.values[variable.name])
                found = _derivatives(record, rows.table, variable, values, base, design_at, subgroups)
            else:
                found = _contrasts(record, rows.table, variable, design_at, subgroups)
            for contrast, differences in found:
                for (group, _, _), difference in zip(subgroups, differences, strict=True):
                    labels.append({**group, **held, "variable": variable.name, "contrast": contrast})
                    sums.append((difference[:, 0], np.linalg.norm(difference[:, 1:] @ root, axis=1)))
    if not labels:
        raise DataError("The model has no variables, so it has no effects.")
    estimate, se = (np.concatenate(part) for part in zip(*sums, strict=True))
    levels = response.levels[response.seen]
    table = pd.DataFrame(labels).iloc[np.repeat(np.arange(len(labels)), len(levels))].reset_index(drop=True)
    with np.errstate(invalid="ignore"):
        p_value = wald.p_value((estimate / se) ** 2, 1, optimum.clusters)
    numbers = {"estimate": estimate, "se": se, "lower": estimate - reach * se, "upper": estimate + reach * se}
    results = pd.DataFrame({"level": np.tile(levels, len(labels)), **numbers, "p_value": p_value})
    return pd.concat([table, results], axis=1)


def _variable(record: Record, rows: NewRows, name: str) -> Variable:
    if name not in rows.values:
        hint = suggestion(name, rows.values) or f" Its variables are {listing(rows.values, 12)}."
        raise DataError(f"{name!r} is not a variable of the model.{hint}")
    return record.model.blueprint.variables[name]


def _subgroups(record: Record, table: Table, by: str | None) -> list[Subgroup]:
    weights = record.weights_in(table)
    if by is None:
        return [({}, None, weights / weights.sum())]
    labels = read_labels(table, by)
    check_complete(f"Column {by!r}", labels, table)
    members = {
        level: np.flatnonzero((labels.codes == code) & (weights > 0)) for code, level in enumerate(labels.levels)
    }
    return [({by: level}, own, weights[own] / weights[own].sum()) for level, own in members.items() if own.size]


def _held_values(record: Record, rows: NewRows, at: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], Changes]]:
    variables, options = [_variable(record, rows, name) for name in at], []
    for variable, given in zip(variables, at.values(), strict=True):
        column = variable.read(Table({variable.name: list(given) if pd.api.types.is_list_like(given) else [given]}))
        if column.missing() is not None or not len(column.array):
            raise DataError(f"at gives {variable.name!r} a missing value, or none.")
        options.append(column.array)
    for values in product(*options):
        pairs = list(zip(variables, values, strict=True))
        yield {v.name: v.display(own) for v, own in pairs}, {v.name: np.full(len(rows.rows), own) for v, own in pairs}


def _design_at(rows: NewRows, held: Changes, base: Design, name: str, values: np.ndarray) -> Design:
    return rows.design(held | {name: values}, base)


def _averages(latent: Latent, subgroups: list[Subgroup], scale: np.ndarray) -> np.ndarray:
    """(subgroups, K, 1 + parameters): each mean of `scale` times the probabilities, then its Jacobian."""
    parts = (
        (latent, shares * scale) if own is None else (latent.take(own), shares * scale[own])
        for _, own, shares in subgroups
    )
    return np.array([delta.weighted_sum(*part) for part in parts])


def _contrasts(
    record: Record, table: Table, variable: Variable, design_at: DesignAt, subgroups: list[Subgroup]
) -> Iterator[tuple[str, np.ndarray]]:
    assert variable.levels is not None
    averages = []
    for code in range(len(variable.levels)):
        latent = record.latent(design_at(np.full(table.n_rows, code)))
        sound_rows(record.model, latent, table, "raise")
        averages.append(_averages(latent, subgroups, np.ones(table.n_rows)))
    for level, average in zip(variable.levels[1:], averages[1:], strict=True):
        yield f"{label(level)} - {label(variable.levels[0])}", average - averages[0]


def _derivatives(
    record: Record,
    table: Table,
    variable: Variable,
    values: np.ndarray,
    base: Design,
    design_at: DesignAt,
    subgroups: list[Subgroup],
) -> Iterator[tuple[str, np.ndarray]]:
    sound_rows(record.model, record.latent(base), table, "raise")
    steps = [_central_step(variable, values, size) for size in (1e-6, 1e-5)]
    designs = [[design_at(end) for end in ends] for ends in steps]
    _check_smooth(variable.name, designs, steps)
    up, down = (_averages(record.latent(design), subgroups, 1 / np.subtract(*steps[0])) for design in designs[0])
    yield "derivative", up - down


def _central_step(variable: Variable, values: np.ndarray, size: float) -> tuple[np.ndarray, np.ndarray]:
    """The formula is not a JAX function, so its slope is a difference.

    That keeps a variable of one sign away from 0, for a logarithm, and inside its range, for a spline.
    """
    lower, upper = variable.bounds
    width = upper - lower or 1
    scale = np.minimum(np.where(values == 0, width, np.abs(values)), width) if lower * upper > 0 else width
    step = np.maximum(size * scale, 8 * np.spacing(np.abs(values)))
    after = np.where((values <= upper) & (values + step > upper), values, values + step)
    return after, np.where((values >= lower) & (values - step < lower) & (after > values), values, values - step)


def _check_smooth(name: str, designs: list[list[Design]], steps: list[tuple[np.ndarray, np.ndarray]]) -> None:
    """A term that jumps gives a slope that depends on the step, or none at all."""
    fine, coarse = (
        [
            (up - down) / (after - before)
            for up, down in zip(*(own.columns for own in pair), strict=True)
            if up is not down
        ]
        for pair, (after, before) in zip(designs, steps, strict=True)
    )
    jumps = any(np.abs(a - b).sum() > 1e-2 * np.abs(b).sum() for a, b in zip(fine, coarse, strict=True))
    if jumps or not any(slope.any() for slope in fine):
        raise DataError(
            f"The formula has no derivative in {name!r} at these rows: a term jumps, is flat, or is infinitely steep. "
            "Make a step a column of its own, or leave this variable out of variables=."
        )
