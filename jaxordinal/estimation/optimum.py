"""Maximum likelihood for arrays on the host, from a problem to estimates in the user's units."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from jaxordinal.errors import ConvergenceError
from jaxordinal.estimation.curvature import Covariance
from jaxordinal.estimation.layout import Coefficients, Layout
from jaxordinal.estimation.problem import FitFailure, Problem
from jaxordinal.estimation.regions import clear_rounding
from jaxordinal.estimation.scaling import Parameters, Scaling
from jaxordinal.estimation.scores import meat
from jaxordinal.estimation.search import Search
from jaxordinal.estimation.starts import by_reused_hessian, climb
from jaxordinal.estimation.sums import quadratic
from jaxordinal.estimation.task import Quadrature, Task
from jaxordinal.estimation.verdict import Peak, verify

_NODE_LADDERS = {1: (13, 41, 101, 151), 2: (7, 15, 25, 35), 3: (5, 9, 11)}  # by the number of effects in a group
_TOLERATED_MOVE = 0.25  # standard errors
_ZERO_ROOT = 1e-5


@dataclass(frozen=True)
class RandomEffects:
    """One factor's conditional modes b (groups, d), and their covariances (groups, d, d).

    `singular` says that G is on the boundary: a variance of 0 or a correlation of +-1.
    """

    modes: np.ndarray
    covariances: np.ndarray
    singular: bool


@dataclass(frozen=True)
class Optimum:
    """A verified maximum of the likelihood.

    Attributes:
        covariance: of `parameters.flat()`: the sandwich if there is one, and else `model_covariance`.
        clusters: the number of independent units behind the sandwich, or None.
        internal: the parameters under `scaling`, from which the fit can be taken up again.
        passes: over the data.
        decrement: g' H^-1 g before the last step.
        nodes: of the quadrature that was used; 1 is Laplace.
        active: the (region, pair) constraints that bind. Region 0 is the observed rows.
    """

    parameters: Parameters
    covariance: Covariance
    model_covariance: Covariance
    clusters: float | None
    scaling: Scaling
    internal: np.ndarray
    loglik: float
    n_params: int
    effects: tuple[RandomEffects, ...]
    passes: int
    decrement: float
    nodes: int
    active: frozenset[tuple[int, int]]


def maximize(task: Task) -> Optimum:
    """Raises `FitFailure` unless there is a unique finite maximum, and it was reached."""
    first, *finer = _node_ladder(task.layout, task.quadrature)
    with task.search(first) as search:
        peak = _refine_quadrature(search, verify(search, climb(search)), finer)
        return _in_user_units(search, peak, task.layout.size)


def _refine_quadrature(search: Search, laplace: Peak, ladder: Sequence[int]) -> Peak:
    """Refit with more nodes until the next rule confirms the fit. The last rule only checks."""
    peak: Peak | None = laplace
    for nodes in ladder:
        if peak is not None and _is_confirmed(search, peak, nodes):
            return peak
        if nodes == ladder[-1]:
            raise ConvergenceError(
                f"Quadrature has not settled at {search.layout.nodes} nodes, which happens when groups are tiny and a "
                "variance is huge. Simplify the random term, or choose quadrature= yourself and compare the fits."
            )
        search.use_nodes(nodes)
        start = by_reused_hessian(search, laplace.minimum.params, laplace.minimum.evaluation.information)
        try:
            peak = verify(search, search.descend(start))
        except FitFailure:  # a coarse rule can have a false ridge
            if nodes == ladder[-2]:
                raise
            peak = None
    return laplace


def _node_ladder(layout: Layout, quadrature: Quadrature) -> Sequence[int]:
    """The node counts to fit with, each only if it would move the fit before it."""
    effects = sum(layout.random[0]) if len(layout.random) == 1 else 0
    if quadrature == "auto":
        return (1, *_NODE_LADDERS.get(effects, ()))
    return (layout.with_nodes(quadrature).nodes,)


def _is_confirmed(search: Search, peak: Peak, nodes: int) -> bool:
    """Whether one Newton step under a finer quadrature would leave every estimate nearly as it is."""
    (params, _, evaluation, _), curvature = peak.minimum, peak.curvature
    finer = jax.device_get(search.objective.with_information(evaluation.information, params, nodes))
    change = finer.gradient - evaluation.gradient  # the latter is not 0 where a constraint binds
    root = curvature.in_user_units(curvature.root)
    errors = np.linalg.norm(root, axis=1)
    moves = np.abs(root @ (change @ curvature.root)) / np.where(errors > 0, errors, 1)
    # A rule that is too coarse has false maxima, whose huge errors hide any move. Its value gives it away.
    honest = search.layout.nodes == 1 or abs(finer.value - evaluation.value) <= 0.05 + 1e-4 * abs(finer.value)
    return bool(honest and moves.max() <= _TOLERATED_MOVE)


def _in_user_units(search: Search, peak: Peak, n_params: int) -> Optimum:
    layout, minimum = search.layout, peak.minimum
    internal = layout.unpack(minimum.params)
    internal = internal._replace(roots=tuple(np.where(np.abs(root) < _ZERO_ROOT, 0, root) for root in internal.roots))
    parameters = search.scaling.to_user(internal)
    if search.regions:
        reach = search.data.reduce(_reach, lambda first, second: np.maximum(first, second))
        parameters = clear_rounding(parameters, search.regions, reach)
    penalty = quadratic(search.objective.penalty, minimum.params).value
    robust, covariance = search.sample.robust, peak.curvature.covariance()
    return Optimum(
        parameters,
        peak.curvature.sandwich(meat(search, minimum.params)) if robust else covariance,
        covariance,
        float(search.data.n_clusters or search.data.counts().sum()) if robust else None,
        search.scaling,
        minimum.params[search.real],
        float(penalty - minimum.state.value),
        n_params,
        tuple(_random_effects(search, internal, factor) for factor in range(len(layout.random))),
        search.passes,
        float(minimum.state.decrement),
        layout.nodes,
        peak.active,
    )


def _reach(part: Problem) -> np.ndarray:
    return np.array([max(-column.min(), column.max()) for column in part.design.varying])


def _random_effects(search: Search, internal: Coefficients, factor: int) -> RandomEffects:
    root, size = search.scaling.roots(internal)[factor], search.sample.design.groupings[factor].size
    modes, covariances = np.zeros((size, len(root))), np.zeros((size, *root.shape))
    resident = search.objective.resident
    for chunk, labels in zip(resident.chunks(), resident.labels, strict=True):
        assert chunk.modes is not None
        groups = labels[factor]
        modes[groups] = np.asarray(chunk.modes.values[factor]).T[: len(groups)]
        covariances[groups] = np.asarray(chunk.modes.covariances[factor]).T[: len(groups)]
    singular = not np.diag(internal.roots[factor]).all()
    return RandomEffects(modes @ root.T, root @ covariances @ root.T, singular)
