"""Where Newton's method starts. A start changes how soon a fit ends, and which of several maxima it finds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from jaxordinal.fitting.search import Search
from jaxordinal.kernels.families import Family
from jaxordinal.kernels.links import Link
from jaxordinal.optim.first_order import descend
from jaxordinal.optim.information import Information
from jaxordinal.optim.loops import Minimum
from jaxordinal.optim.secant import Secant, with_secant_updates
from jaxordinal.runtime.compilation import small_program
from jaxordinal.runtime.control import for_each, namespace, when
from jaxordinal.sources.choice import Rows
from jaxordinal.sources.problem import SAMPLE_SHARE, Columns, Problem, stacked
from jaxordinal.sources.sizes import SMALL_DATA
from jaxordinal.sources.stacked import Stacked

_ROUGH_STEPS = 12  # An ordinary fit takes six or seven. One that needs more is a poor guide.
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
    return model.start(_null_thresholds(model.family, model.link, counts)[: model.cutpoints])


def starts_jointly(search: Search) -> bool:
    """Whether absorbed effects can be sought along with the parameters: there is one maximum, and no constraint."""
    return search.model.absorbed and not search.model.scale and search.cone is None


def planned_start(search: Search, null: Any) -> Any:
    """A point near the highest maximum."""
    start = _by_sample(search, null) if search.task.optimizer is None else _by_optimizer(search, null)
    if not (rivals := _rival_starts(search, null)):
        return start

    def end(start: Any) -> tuple[Any, Any]:
        minimum = search.descend(start)
        return minimum.state.value, minimum.params

    values, ends = for_each(end, [start, *rivals])
    return ends[values.argmin()]


def by_reused_hessian(search: Search, start: Any, information: Information, modes: Any = None) -> tuple[Any, Any]:
    """Close in on the optimum by gradients alone, so that one exact Hessian is enough to finish. Also the modes."""
    evaluate = with_secant_updates(search.objective.value_and_gradient)
    minimum = search.descend(
        start, Secant.first(modes, information, start), evaluate=evaluate, max_steps=2 * _ROUGH_STEPS
    )
    return minimum.params, minimum.warm.warm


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
    if model.random and count >= _MANY_BATCHES and not model.banded:  # Some groups would lack many levels.
        return _by_some_groups(search, null, min(-(-count // 2), SAMPLE_SHARE))
    rows = _representative(search)
    # A mixed model gains from any fixed-effects fit, unless it is so small that compiling one costs more.
    if rows.n_rows == search.task.rows.n_rows and not (model.random and rows.n_rows > SMALL_DATA):
        return null
    rough = _rough_fit(search.over(rows), null, _ROUGH_STEPS)
    if model.shared < _COSTLY_HESSIAN or model.random:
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
    if model.scale:
        return _rivals_with_scale(search, null)
    if model.link.log_concave or not model.varying + model.shared:
        return []
    return _robust_starts(search, null, lambda part: part.design.location)


def _robust_starts(search: Search, null: Any, select: Callable[[Problem], Columns]) -> list[Any]:
    """The fit that all but ignores outlying rows, which are what make a second maximum; and a steeper one."""
    robust = _rough_fit(search.over(_representative(search).changed(partial(_discounted, select))), null).params
    in_scale = np.isin(np.arange(len(null)), np.arange(len(null))[search.model.positions.scale])
    return [robust, namespace(robust).where(in_scale, robust, 3 * robust)]


def _rivals_with_scale(search: Search, null: np.ndarray) -> list[np.ndarray]:
    model, design, starts = search.model, search.sample.outline.design, []
    if design.offset is not None:
        # Far from the scale terms' origin, one maximum heeds the offset, and another all but ignores it.
        rows = _representative(search).changed(lambda part: replace(part, design=replace(part.design, offset=None)))
        starts.append(_rough_fit(search.over(rows), null).params)
    far = max(_OUTLYING, np.sqrt(_OUTLYING_SHARE * design.n_rows))
    outlying = any(np.abs(column - np.mean(column)).max() > far * np.std(column) for column in design.scale)
    if model.link.log_concave and not outlying:
        return starts

    # A scale slope can excuse an outlier by its size, or by its sign. Only the best few guesses meet all the rows.
    guesses = _robust_starts(search, null, lambda part: [*part.design.location, *part.design.scale])
    for column, push, origin in product(range(model.scale)[:_MOST_PUSHED], _SCALE_PUSHES, (null, guesses[0])):
        guesses.append(origin + push * np.eye(1, model.size, model.positions.scale.start + column)[0])
    if design.location:
        robust, steeper = _robust_starts(search, null, lambda part: part.design.location)
        guesses += [robust, steeper, 3 * robust]
    fixed = search.over(_representative(search))
    ends = [_rough_fit(fixed, guess) for guess in guesses]
    _, distinct = np.unique(np.round([end.state.value for end in ends], 4), return_index=True)
    return starts + [ends[at].params for at in distinct[:_FINALISTS]]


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
