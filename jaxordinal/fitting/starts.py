"""Where Newton's method starts. A start changes how soon a fit ends, and which of several maxima it finds."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from jax import Array

from jaxordinal.fitting.rough import ROUGH_STEPS, SAMPLE_SHARE, discount_outliers, rival_starts
from jaxordinal.fitting.search import Search
from jaxordinal.kernels.families import Family
from jaxordinal.kernels.links import Link
from jaxordinal.likelihood.sums import Chunk, scan_chunks
from jaxordinal.optim.first_order import descend
from jaxordinal.optim.information import Information
from jaxordinal.optim.loops import Minimum
from jaxordinal.optim.newton import NewtonStatus
from jaxordinal.optim.secant import with_secant_updates
from jaxordinal.runtime.compilation import compiled
from jaxordinal.sources.packing import SMALL_DATA
from jaxordinal.sources.problem import Problem, stacked

_FEWEST_IN_LEVEL = 10
_MANY_CHUNKS, _LEAST_ROOT = 8, 0.02
# A row can make a maximum of its own if it is this many deviations out in a scale column,
# with this share of its variance.
_OUTLYING, _OUTLYING_SHARE = 3.5, 0.02
_SCALE_PUSHES, _MOST_PUSHED, _FINALISTS = (-1.0, 1.0), 4, 2
_COSTLY_HESSIAN = 100  # columns


def climb(search: Search) -> Minimum:
    """The best minimum that the starts lead to."""
    null = search.model.start(
        np.asarray(_null_thresholds(search.model.family, search.model.link, search.data.counts()))
    )
    start = _by_sample(search, null) if search.options.optimizer is None else _by_optimizer(search, null)
    best = search.descend(start)
    if best.state.status == NewtonStatus.NOT_FINITE and start is not null:
        best = search.descend(null)
    rivals = [search.descend(other) for other in _rival_starts(search, null)]
    highest = min([best, *rivals], key=_value)
    # A descent leaves its modes and its active constraints in the search, so the winner must be the last.
    return search.descend(np.asarray(highest.state.anchor)) if rivals else best


def by_reused_hessian(search: Search, start: np.ndarray, information: Information) -> np.ndarray:
    """Close in on the optimum by gradients alone, so that one exact Hessian is enough to finish."""
    minimum = search.descend(
        start, with_secant_updates(search.objective.with_information, information), 2 * ROUGH_STEPS
    )
    return minimum.params if minimum.converged else np.asarray(minimum.state.anchor)


@partial(compiled, static_argnums=(0, 1))
def _null_thresholds(family: Family, link: Link, counts: Array) -> Array:
    return family.null_thresholds(link, counts)


def _representative(search: Search) -> Problem:
    """The sample, weighted up to the whole, if it holds every level often enough; or else all rows."""
    rows, data = search.sample, search.data
    if isinstance(data, Problem) and np.bincount(rows.y, minlength=rows.n_categories).min() < _FEWEST_IN_LEVEL:
        rows = data
    return replace(rows, weights=rows.frequencies * (data.n_rows / rows.n_rows))


def _by_sample(search: Search, null: np.ndarray) -> np.ndarray:
    """From a sample's estimate, Newton's method finishes in about three passes."""
    if search.model.random and (count := len(search.objective.resident.members)) >= _MANY_CHUNKS:
        return _by_some_groups(search, null, min(-(-count // 2), SAMPLE_SHARE))
    rows = search.sample if search.sample is search.data else _representative(search)
    # A mixed model gains from any fixed-effects fit, unless it is so small that compiling one costs more.
    if rows.n_rows == search.data.n_rows and not (search.model.random and rows.n_rows > SMALL_DATA):
        return null
    minimum = search.descend_on(rows, null, ROUGH_STEPS)
    if not minimum.converged:
        return null
    if search.model.shared < _COSTLY_HESSIAN or search.model.random:
        return minimum.params
    return by_reused_hessian(search, minimum.params, minimum.evaluation.information)


def _by_some_groups(search: Search, null: np.ndarray, step: int) -> np.ndarray:
    minimum = search.descend_on_chunks(step, null, ROUGH_STEPS)
    if not minimum.converged:
        return null
    # A variance that these groups put at 0 would stay there.
    start, roots = minimum.params.copy(), slice(search.model.slices[2].stop, None)
    start[roots] = np.where(np.abs(start[roots]) < _LEAST_ROOT, null[roots], start[roots])
    return start


def _by_optimizer(search: Search, null: np.ndarray) -> np.ndarray:
    model = search.model
    total = search.data.counts().sum()

    def mean_loss(params: Array, data: tuple[Chunk, Array]) -> tuple[Array, Array]:
        value, gradient, _ = scan_chunks(model, params, *data)
        return value / total, gradient / total

    best, steps = descend(
        search.options.optimizer, mean_loss, null, (search.objective.resident.stacked(), search.objective.penalty)
    )
    search.passes += int(steps)
    start = np.asarray(best)
    while not search.cone.contains(start):  # the optimiser knew nothing of the constraints
        start = (start + null) / 2
    return start


def _rival_starts(search: Search, null: np.ndarray) -> list[np.ndarray]:
    """Where else a maximum may be. With a log-concave link and no scale terms there is only one."""
    model, design = search.model, search.sample.design
    far = max(_OUTLYING, np.sqrt(_OUTLYING_SHARE * design.n_rows))
    outlying_scale = any(np.abs(column - column.mean()).max() > far * column.std() for column in design.scale)
    starts = []
    if model.scale and design.offset is not None:
        # Far from the scale terms' origin, one maximum heeds the offset, and another all but ignores it.
        rows = _representative(search)
        starts.append(_rough(search, replace(rows, design=replace(rows.design, offset=None)), null))
    if model.link.log_concave and not outlying_scale:
        return starts

    rows = _representative(search)
    columns = stacked([*rows.design.location, *rows.design.scale], len(rows.y))
    robust = _rough(search, replace(rows, weights=discount_outliers(columns, rows.frequencies)), null)
    guesses = rival_starts(robust)
    if not model.scale:
        return starts + guesses
    # A scale slope can excuse an outlier by its size, or by its sign. Only the best few of these meet all the rows.
    scale = model.slices[2]
    guesses[1][scale] = robust[scale]
    for column, push, origin in product(range(model.scale)[:_MOST_PUSHED], _SCALE_PUSHES, (null, robust)):
        guesses.append(origin.copy())
        guesses[-1][scale.start + column] += push
    ends = sorted((search.descend_on(rows, guess, 2 * ROUGH_STEPS) for guess in guesses), key=_value)
    _, distinct = np.unique(np.round([_value(end) for end in ends], 4), return_index=True)
    return starts + [np.asarray(ends[at].state.anchor) for at in distinct[:_FINALISTS]]


def _rough(search: Search, rows: Problem, null: np.ndarray) -> np.ndarray:
    return np.asarray(search.descend_on(rows, null, 2 * ROUGH_STEPS).state.anchor)


def _value(minimum: Minimum) -> float:
    return float(minimum.state.value)
