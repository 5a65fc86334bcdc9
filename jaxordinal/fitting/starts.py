"""Where Newton's method starts. A start changes how soon a fit ends, and which of several maxima it finds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np

from jaxordinal.fitting.search import Search
from jaxordinal.fitting.standardizing import LOCATION, SCALE
from jaxordinal.kernels.families import Family
from jaxordinal.kernels.links import Link
from jaxordinal.model.moments import Moments
from jaxordinal.optim.first_order import descend
from jaxordinal.optim.information import Information
from jaxordinal.optim.loops import Minimum
from jaxordinal.optim.secant import Secant, with_secant_updates
from jaxordinal.runtime.compilation import small_program
from jaxordinal.runtime.control import for_each, is_traced, namespace, when
from jaxordinal.sources.arrays import Arrays
from jaxordinal.sources.choice import Rows
from jaxordinal.sources.problem import SAMPLE_SHARE, Columns, Problem, joined, stacked
from jaxordinal.sources.sizes import SMALL_DATA
from jaxordinal.sources.stacked import Stacked

_ROUGH_STEPS = 12  # An ordinary fit takes six or seven. One that needs more is a poor guide.
_PLAIN_STEPS = 4
_MANY_BATCHES = 8  # From here, a mixed model starts from the groups of some batches.
_LEAST_ROOT = 0.02
_COSTLY_HESSIAN = 100  # Columns, from which a Hessian costs several gradients.
# A row can make a maximum of its own if it is this many deviations out in a scale column,
# with this share of its variance.
_OUTLYING, _OUTLYING_SHARE = 3.5, 0.02
_SCALE_PUSHES, _MOST_PUSHED, _FINALISTS = (-1.0, 1.0), 4, 3


def null_start(search: Search) -> Any:
    """The fit of the thresholds alone."""
    model, counts = search.model, search.counts
    if not search.task.traced:  # So that responses of about as many levels share one program.
        counts = np.append(counts, np.zeros(model.padded_cutpoints - model.cutpoints))
    return model.start(_idle_at_zero(search, _null_thresholds(model.family, model.link, counts)[: model.cutpoints]))


def users_start(search: Search) -> Any:
    """A task's `start` in internal units, or NaN if it is not finite or breaks a constraint."""
    given: Any = search.task.start
    internal = search.scaling.to_internal(given)
    start = search.model.pack(internal._replace(cuts=_idle_at_zero(search, internal.cuts.T).T))
    xp = namespace(start)
    usable = xp.isfinite(start).all() & (True if search.cone is None else search.cone.contains(start))
    return xp.where(usable, start, xp.nan)


def _idle_at_zero(search: Search, by_cutpoint: Any) -> Any:
    rows = search.task.rows
    if not isinstance(rows, Arrays) or (used := rows.used_cuts) is None:
        return by_cutpoint
    return namespace(used).where(used[(None,) * (by_cutpoint.ndim - 1)], by_cutpoint, 0)


def starts_jointly(search: Search) -> bool:
    """Whether absorbed effects can be sought along with the parameters: there is one maximum, and no constraint."""
    return search.model.absorbed and not search.model.scale and search.cone is None


def planned_start(search: Search, null: Any) -> Any:
    """A point near the highest maximum."""
    start = _by_sample(search, null) if search.task.optimizer is None else _by_optimizer(search, null)

    def best(rivals: list[Any]) -> Any:
        return _distinct_ends(search.descend, [start, *rivals], 1)[0] if rivals else start

    if search.model.jeffreys and search.model.link.log_concave and search.model.varying + search.model.shared:
        # An outlying row holds much information while its slope is near 0, so Firth's penalty has a maximum there.
        return when(_has_outliers(search, LOCATION), lambda: best(_robust_starts(search, null, LOCATION)[:1]), start)
    if not search.model.scale:
        return best(_rival_starts(search, null))
    offset_free, doubtful = _without_offset(search, null), _may_excuse_outliers(search)
    if not is_traced(doubtful):
        return best(offset_free + (_excusing_outliers(search, null) if doubtful else []))
    if not offset_free:
        return when(doubtful, lambda: best(_excusing_outliers(search, null)), start)
    return best(offset_free + when(doubtful, lambda: _excusing_outliers(search, null), [start] * _FINALISTS))


def by_reused_hessian(search: Search, start: Any, information: Information, modes: Any = None) -> tuple[Any, Any]:
    """Close in on the optimum by gradients alone, so that one exact Hessian is enough to finish. Also the modes."""
    evaluate = with_secant_updates(search.objective.value_and_gradient)
    minimum = search.descend(
        start, Secant.first(modes, information, start), evaluate=evaluate, max_steps=2 * _ROUGH_STEPS
    )
    return minimum.params, minimum.warm.warm


def guided_by_laplace(search: Search, start: Any) -> Search:
    """For a start near the optimum. On a large table, Laplace's Hessian costs a tenth of that under quadrature."""
    if not (search.model.by_gradients and search.task.rows.n_rows > SMALL_DATA):
        return search
    laplace = search.with_model(replace(search.model, nodes=1, by_gradients=False), keep=False)
    return replace(search, guide=jax.device_get(laplace.objective(start)[0].information))


def _thresholds_alone(family: Family, link: Link, counts: Any) -> Any:
    return family.null_thresholds(link, counts)


_null_thresholds = small_program(_thresholds_alone, static_argnums=(0, 1))


def _representative(search: Search) -> Rows:
    """The sample, weighted up to the whole, if it can stand in for the rows; or else all of them."""
    sample, rows = search.sample, search.task.rows
    if sample is rows or search.model.absorbed or not rows.is_shown_by(sample):
        return rows
    return sample.changed(lambda part: replace(part, weights=part.frequencies * (rows.n_rows / sample.n_rows)))


def _rough_fit(fixed: Search, start: Any, max_steps: int = 2 * _ROUGH_STEPS) -> Minimum:
    """Under a search that has no random effects. Any roots stay as they start."""
    size = fixed.model.size
    minimum = fixed.descend(start[:size], max_steps=max_steps)
    return minimum._replace(params=namespace(start).concatenate([minimum.params, start[size:]]))


def _by_sample(search: Search, null: Any) -> Any:
    """From a sample's estimate, Newton's method finishes in about three passes."""
    model, count = search.model, search.objective.source.n_batches
    if model.jeffreys and search.task.rows.n_rows > SMALL_DATA:
        # Firth's estimate is then next to the plain one, whose passes cost a fifth. A few steps cannot run far off.
        model = replace(model, jeffreys=False)
        plain = replace(
            search, task=replace(search.task, model=model), objective=replace(search.objective, model=model)
        )
        return _rough_fit(plain, _by_sample(plain, null), _PLAIN_STEPS).params
    if model.random and count >= _MANY_BATCHES and not model.banded:  # Some groups would lack many levels.
        return _by_some_groups(search, null, min(-(-count // 2), SAMPLE_SHARE))
    rows = _representative(search)
    # A mixed model gains from any fixed-effects fit, unless it is so small that compiling one costs more.
    if rows.n_rows == search.task.rows.n_rows and not (model.random and rows.n_rows > SMALL_DATA):
        return null
    rough = _rough_fit(search.over(rows), null, _ROUGH_STEPS)
    if model.shared < _COSTLY_HESSIAN or model.random or search.norms is not None:
        return namespace(null).where(rough.converged, rough.params, null)
    return when(rough.converged, lambda: by_reused_hessian(search, rough.params, rough.evaluation.information)[0], null)


def _by_some_groups(search: Search, null: np.ndarray, step: int) -> np.ndarray:
    minimum = search.thinned(step).descend(null, max_steps=_ROUGH_STEPS)
    if not minimum.converged:
        return null
    # A variance that these groups put at 0 would stay there.
    start, roots = minimum.params.copy(), search.model.positions.roots
    start[roots] = np.where(np.abs(start[roots]) < _LEAST_ROOT, null[roots], start[roots])
    return start


def _by_optimizer(search: Search, null: np.ndarray) -> np.ndarray:
    total = search.counts.sum()

    def mean_loss(params: Any, data: tuple[Stacked, Any]) -> tuple[Any, Any]:
        (value, gradient), _ = replace(search.objective, source=data[0], penalty=data[1]).value_and_gradient(params)
        return value / total, gradient / total

    best, steps = descend(search.task.optimizer, mean_loss, null, (search.resident.stacked(), search.objective.penalty))
    search.task.on_passes(int(steps))
    start = np.asarray(best)
    while search.cone and not search.cone.contains(start):  # The optimiser knew nothing of the constraints.
        start = (start + null) / 2
    return start


def _rival_starts(search: Search, null: Any) -> list[Any]:
    """Where else a maximum may be. With a log-concave link and no scale terms there is only one."""
    model = search.model
    if model.link.log_concave or not model.varying + model.shared:
        return []
    return _robust_starts(search, null, LOCATION)


def _robust_starts(search: Search, null: Any, select: Callable[[Problem], Columns]) -> list[Any]:
    """The fit that all but ignores outlying rows, which are what make a second maximum; and a steeper one."""
    robust = _rough_fit(search.over(_representative(search).changed(partial(_discounted, select))), null).params
    in_scale = np.isin(np.arange(len(null)), np.arange(len(null))[search.model.positions.scale])
    return [robust, namespace(robust).where(in_scale, robust, 3 * robust)]


def _without_offset(search: Search, null: Any) -> list[Any]:
    """Far from the scale terms' origin, one maximum heeds the offset, and another all but ignores it."""
    if search.sample.outline.design.offset is None:
        return []
    rows = _representative(search).changed(lambda part: replace(part, design=replace(part.design, offset=None)))
    return [_rough_fit(search.over(rows), null).params]


def _may_excuse_outliers(search: Search) -> Any:
    """Whether the link has heavy tails, or some row is outlying in a scale column."""
    if not search.model.link.log_concave:
        return np.True_
    return _has_outliers(search, SCALE)


def _has_outliers(search: Search, select: Callable[[Problem], Columns]) -> Any:
    outline = search.sample.outline
    columns, present = stacked(select(outline), outline.n_rows), outline.presence
    xp, (count, mean, variance) = namespace(columns), Moments.of(columns, present)
    distances = abs(columns - mean[:, None]) * (1 if present is None else present[None])
    return (distances.max(1) > xp.maximum(_OUTLYING, xp.sqrt(_OUTLYING_SHARE * count)) * xp.sqrt(variance)).any()


def _excusing_outliers(search: Search, null: Any) -> list[Any]:
    """A scale slope can excuse an outlier by its size, or by its sign. Only the best few guesses meet all the rows."""
    model = search.model
    guesses = _robust_starts(search, null, lambda part: joined(part.design.location, part.design.scale))
    for column, push, origin in product(range(model.scale)[:_MOST_PUSHED], _SCALE_PUSHES, (null, guesses[0])):
        guesses.append(origin + push * np.eye(1, model.size, model.positions.scale.start + column, null.dtype)[0])
    if model.varying + model.shared:
        robust, steeper = _robust_starts(search, null, LOCATION)
        guesses += [robust, steeper, 3 * robust]
    return _distinct_ends(partial(_rough_fit, search.over(_representative(search))), guesses, _FINALISTS)


def _distinct_ends(descend: Callable[[Any], Minimum], starts: list[Any], count: int) -> list[Any]:
    """The best few ends of some starts, whose values differ. A traced list is filled up with repeats."""

    def end(start: Any) -> tuple[Any, Any]:
        minimum = descend(start)
        return minimum.state.value, minimum.params

    values, ends = for_each(end, starts)
    if count == 1:
        return [ends[values.argmin()]]
    sized = {"size": count} if is_traced(values) else {}
    return list(ends[namespace(values).unique(values.round(4), return_index=True, **sized)[1][:count]])


def _discounted(select: Callable[[Problem], Columns], part: Problem) -> Problem:
    """With weights that fall as the fourth power of a row's distance from the medians, in interquartile ranges."""
    columns, weights = stacked(select(part), part.n_rows), part.frequencies
    xp = namespace(columns)
    low, middle, high = _quantiles(columns, weights, (0.25, 0.5, 0.75))
    distance = xp.square(xp.where(high > low, (columns - middle) / xp.where(high > low, high - low, 1), 0)).sum(0)
    typical = _quantiles(distance[None], weights, (0.5,))[0][0, 0]
    return replace(part, weights=weights / (1 + xp.square(distance / xp.where(typical > 0, 4 * typical, 1))))


def _quantiles(columns: Any, weights: Any, shares: tuple[float, ...]) -> list[Any]:
    xp = namespace(columns)
    order = xp.argsort(columns, axis=1)
    running, ordered = xp.cumsum(weights[order], axis=1), xp.take_along_axis(columns, order, axis=1)
    ranks = ((running < share * running[:, -1:]).sum(1, keepdims=True) for share in shares)
    return [xp.take_along_axis(ordered, rank, axis=1) for rank in ranks]
