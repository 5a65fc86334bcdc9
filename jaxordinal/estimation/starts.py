"""Where Newton's method starts. A start changes how soon a fit ends, and which of several maxima it finds."""

from dataclasses import replace
from functools import partial

import numpy as np
from jax import Array

from jaxordinal.estimation.packing import SMALL_DATA
from jaxordinal.estimation.problem import Problem, stacked
from jaxordinal.estimation.rough import ROUGH_STEPS, SAMPLE_SHARE, discount_outliers, rival_starts
from jaxordinal.estimation.search import Search
from jaxordinal.estimation.sums import Chunk, scan_chunks
from jaxordinal.kernels.families import Family
from jaxordinal.kernels.links import Link
from jaxordinal.optim.first_order import descend
from jaxordinal.optim.information import Information
from jaxordinal.optim.loops import Minimum
from jaxordinal.optim.newton import Status
from jaxordinal.optim.secant import with_secant_updates
from jaxordinal.programs import compiled

_FEWEST_IN_LEVEL = 10
_MANY_CHUNKS, _LEAST_ROOT = 8, 0.02
_COSTLY_HESSIAN = 100  # columns


def climb(search: Search) -> Minimum:
    """The best minimum that the starts lead to."""
    null = search.layout.start(
        np.asarray(_null_thresholds(search.layout.family, search.layout.link, search.data.counts()))
    )
    start = _by_sample(search, null) if search.options.optimizer is None else _by_optimizer(search, null)
    best = search.descend(start)
    if best.state.status == Status.NOT_FINITE and start is not null:
        best = search.descend(null)
    if search.layout.link.log_concave:
        return best
    rivals = [search.descend(other) for other in _robust_starts(search, null)]
    return search.descend(np.asarray(min([best, *rivals], key=lambda minimum: float(minimum.state.value)).state.anchor))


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
    if search.layout.random and (count := len(search.objective.resident.members)) >= _MANY_CHUNKS:
        return _by_some_groups(search, null, min(-(-count // 2), SAMPLE_SHARE))
    rows = search.sample if search.sample is search.data else _representative(search)
    # A mixed model gains from any fixed-effects fit, unless it is so small that compiling one costs more.
    if rows.n_rows == search.data.n_rows and not (search.layout.random and rows.n_rows > SMALL_DATA):
        return null
    minimum = search.descend_on(rows, null, ROUGH_STEPS)
    if not minimum.converged:
        return null
    if search.layout.shared < _COSTLY_HESSIAN or search.layout.random:
        return minimum.params
    return by_reused_hessian(search, minimum.params, minimum.evaluation.information)


def _by_some_groups(search: Search, null: np.ndarray, step: int) -> np.ndarray:
    minimum = search.descend_on_chunks(step, null, ROUGH_STEPS)
    if not minimum.converged:
        return null
    # A variance that these groups put at 0 would stay there.
    start, roots = minimum.params.copy(), slice(search.layout.slices[2].stop, None)
    start[roots] = np.where(np.abs(start[roots]) < _LEAST_ROOT, null[roots], start[roots])
    return start


def _by_optimizer(search: Search, null: np.ndarray) -> np.ndarray:
    layout = search.layout
    total = search.data.counts().sum()

    def mean_loss(params: Array, data: tuple[Chunk, Array]) -> tuple[Array, Array]:
        value, gradient, _ = scan_chunks(layout, params, *data)
        return value / total, gradient / total

    best, steps = descend(
        search.options.optimizer, mean_loss, null, (search.objective.resident.stacked(), search.objective.penalty)
    )
    search.passes += int(steps)
    start = np.asarray(best)
    while not search.cone.contains(start):  # the optimiser knew nothing of the constraints
        start = (start + null) / 2
    return start


def _robust_starts(search: Search, null: np.ndarray) -> list[np.ndarray]:
    rows = _representative(search)
    columns = stacked(rows.design.location, len(rows.y))
    discounted = replace(rows, weights=discount_outliers(columns, rows.frequencies))
    return rival_starts(np.asarray(search.descend_on(discounted, null, 2 * ROUGH_STEPS).state.anchor))
