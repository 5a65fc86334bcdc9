"""Maximum likelihood for arrays on the host, from a problem to estimates in the user's units."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import or_

import numpy as np

from jaxordinal.fitting.confounding import imitates_noise
from jaxordinal.fitting.constraints import clear_rounding
from jaxordinal.fitting.convergence import DOUBTFUL_CONDITION, Peak, verify
from jaxordinal.fitting.quadrature import node_ladder, refine
from jaxordinal.fitting.remote import Fences
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.starts import climb
from jaxordinal.fitting.task import Task
from jaxordinal.inference.covariance import Covariance
from jaxordinal.inference.sandwich import meat
from jaxordinal.likelihood.sums import quadratic
from jaxordinal.model.model import Coefficients
from jaxordinal.model.scaling import Parameters, Scaling
from jaxordinal.sources.problem import FitFailure, Problem

_LARGEST_LOG_UNIT = 150  # The variance of a random effect's variance grows with the unit's fourth power.
_ZERO_ROOT = 1e-5


@dataclass(frozen=True)
class RandomEffects:
    """One factor's conditional modes b (groups, d), and their covariances (groups, d, d).

    `singular` says that G is on the boundary: it has less than full rank.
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
        scale_means: the weighted mean of each scale column.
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
    scale_means: np.ndarray
    internal: np.ndarray
    loglik: float
    n_params: int
    effects: tuple[RandomEffects, ...]
    passes: int
    decrement: float
    nodes: int
    active: frozenset[tuple[int, int]]

    @property
    def log_unit(self) -> float:
        """The log of the latent scale where the scale columns are at their means."""
        return float(self.scale_means @ self.parameters.scale)

    def at_mean_scale(self) -> "Optimum":
        """The same fit as if the scale columns had been centred, where tests do not depend on their origin."""
        if not self.scale_means.any():
            return self
        parameters, powers, unit = self.parameters, self.parameters.unit_powers(), np.exp(self.log_unit)

        def moved(covariance: Covariance) -> Covariance:
            # The derivative of theta / unit^k is (d theta - k theta m' d gamma) / unit^k.
            root, band = covariance.root, covariance.band
            root = (root - np.outer(powers * parameters.flat(), self.scale_means @ root[powers == 0])) / unit ** powers[
                :, None
            ]
            if band is None or covariance.band_variances is None:
                return Covariance(root)
            band = band._replace(diagonal=band.diagonal * unit**2, off_diagonal=band.off_diagonal * unit**2)
            return Covariance(root, band, covariance.band_variances / unit**2)

        return replace(
            self,
            parameters=parameters.in_units_of(unit),
            covariance=moved(self.covariance),
            model_covariance=moved(self.model_covariance),
            scaling=replace(self.scaling, at_mean_scale=True),
            scale_means=np.zeros_like(self.scale_means),
        )


def maximize(task: Task) -> Optimum:
    """Raises `FitFailure` unless there is a unique finite maximum, and it was reached."""
    _check_noise_is_identified(task)
    try:
        found, doubtful = _maximize(task)
    except FitFailure:
        if not (fences := Fences.of(task.data)).any_remote:
            raise
        return _maximize_around_remote_rows(task, fences)
    # A remote row can also stop Newton's method early, with curvature that it would go on to lose.
    if doubtful and (fences := Fences.of(task.data)).any_remote:
        with suppress(FitFailure):  # The other rows may have no fit without it.
            return _maximize_around_remote_rows(task, fences)
    return found


def _check_noise_is_identified(task: Task) -> None:
    model, rows = task.model, task.data.outline
    model.check(offset=rows.design.offset is not None, robust=rows.robust)
    # Other families draw noise anew at each cutpoint, and an offset has a known slope. Either sets the scale.
    if not (model.family.can_cross or model.cutpoints == 1) or not model.random:
        return
    if rows.design.offset is None or not np.ptp(rows.design.offset):
        for factor, grouping in enumerate(rows.design.groupings):
            if imitates_noise(grouping, rows.weights):
                raise FitFailure("confounded", [factor])


def _maximize(task: Task, scaling: Scaling | None = None, start: np.ndarray | None = None) -> tuple[Optimum, bool]:
    """The optimum, and whether its information is badly conditioned."""
    automatic = task.quadrature == "auto"
    nodes = 1 if automatic else task.model.with_nodes(task.quadrature).nodes
    with task.search(nodes, scaling) as search:
        minimum = climb(search) if start is None else search.descend(search.padded(start))
        peak = refine(search, minimum) if automatic and node_ladder(task.model) else verify(search, minimum)
        return _in_user_units(search, peak, task.model.size), peak.curvature.condition > DOUBTFUL_CONDITION


def _maximize_around_remote_rows(task: Task, fences: Fences) -> Optimum:
    """Fit the other rows, admit the remote ones that contradict that fit, and end with those that agree with it."""
    scaling = None
    while True:
        rough, _ = _maximize(replace(task, data=task.data.changed(fences.without_remote)), scaling)
        contradicted = task.data.reduce(partial(fences.contradicted, task.model, rough.scaling, rough.internal), or_)
        if not contradicted.any():
            return _maximize(task, rough.scaling, rough.internal)[0]
        fences, scaling = fences.admitting(contradicted, rough.scaling)


def _in_user_units(search: Search, peak: Peak, n_params: int) -> Optimum:
    model, minimum = search.model, peak.minimum
    internal = model.unpack(minimum.params)
    internal = internal._replace(roots=tuple(np.where(np.abs(root) < _ZERO_ROOT, 0, root) for root in internal.roots))
    if not abs(log_unit := search.scaling.log_unit(internal)) < _LARGEST_LOG_UNIT:
        raise FitFailure("overflowing", [], f"{log_unit:.0f}")
    parameters = search.scaling.to_user(internal)
    if search.regions:
        reach = search.data.reduce(_reach, lambda first, second: np.maximum(first, second))
        parameters = clear_rounding(parameters, search.regions, reach, np.exp(log_unit))
    penalty = quadratic(search.objective.penalty, minimum.params).value
    robust, covariance = search.sample.robust, peak.curvature.covariance()
    return Optimum(
        parameters,
        peak.curvature.sandwich(meat(search, minimum.params)) if robust else covariance,
        covariance,
        float(search.data.n_clusters or search.data.counts().sum()) if robust else None,
        search.scaling,
        search.scaling.scale.centre,
        minimum.params[search.real],
        float(penalty - minimum.state.value),
        n_params,
        tuple(_random_effects(search, internal, factor) for factor in range(len(model.random))),
        search.passes,
        float(minimum.state.decrement),
        model.nodes,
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
