"""Maximum likelihood for arrays on the host, from a problem to estimates in the user's units."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxordinal.fitting.constraints import clear_rounding
from jaxordinal.fitting.maximize import find_maximum
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import Solution
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.fitting.task import Task
from jaxordinal.inference.covariance import Covariance, model_covariance, sandwich_covariance
from jaxordinal.inference.sandwich import meat
from jaxordinal.model.model import Coefficients
from jaxordinal.model.scaling import Parameters, Scaling
from jaxordinal.sources.problem import Problem

# A float ends near exp(709). The variance of a slope holds the unit squared, and that of a variance its fourth power.
_LARGEST_LOG_UNIT, _LARGEST_MIXED_LOG_UNIT = 300, 150
_ZERO_ROOT = 1e-5  # In internal units. Newton's last step leaves a root of 0 far nearer than this.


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

    def warm_start(self, task: Task) -> np.ndarray:
        """The internal parameters, with any root of 0 moved off it, since no pull on its variance could move it."""
        start = self.internal.copy()
        roots = start[task.model.positions.roots]
        roots[np.abs(roots) < 1e-3] = 0.1
        return start

    def at_mean_scale(self) -> "Optimum":
        """The same fit as if the scale columns had been centred, where tests do not depend on their origin."""
        if not self.scale_means.any():
            return self
        parameters, powers, unit = self.parameters, self.parameters.unit_powers(), np.exp(self.log_unit)

        def moved(covariance: Covariance) -> Covariance:
            # The derivative of theta / unit^k is (d theta - k theta m' d gamma) / unit^k.
            root, band = covariance.root, covariance.band
            unit_changes = self.scale_means @ root[powers == 0]
            root = (root - np.outer(powers * parameters.flat(), unit_changes)) / unit ** powers[:, None]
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
    passes = 0

    def count_passes(count: int) -> None:
        nonlocal passes
        passes += count
        task.on_passes(count)

    with task.setting():
        solution, search = find_maximum(replace(task, on_passes=count_passes))
        if solution.failure:
            raise solution.failure
        assert search is not None
        return _in_user_units(search, solution, passes)


def _in_user_units(search: Search, solution: Solution, passes: int) -> Optimum:
    model, scaling, minimum = search.model, search.scaling, solution.minimum
    rows: Any = search.task.rows
    internal = model.unpack(minimum.params)
    internal = internal._replace(roots=tuple(np.where(np.abs(root) < _ZERO_ROOT, 0, root) for root in internal.roots))
    log_unit = scaling.log_unit(internal)
    if not abs(log_unit) < (_LARGEST_MIXED_LOG_UNIT if model.random else _LARGEST_LOG_UNIT):
        raise FitFailure(Status.OVERFLOWING, detail=f"{log_unit:.0f}")
    parameters = scaling.to_user(internal)
    if search.regions:
        largest = rows.reduce(_largest_varying, lambda first, second: np.maximum(first, second))
        parameters = clear_rounding(parameters, search.regions, largest, np.exp(log_unit))

    covariance = plain = model_covariance(model, solution)
    if robust := rows.outline.robust:
        covariance = sandwich_covariance(model, solution, meat(search, minimum.params, minimum.warm))
    penalty = search.objective.penalty
    modes = search.resident.by_batch(minimum.warm) if model.random else []
    return Optimum(
        parameters=parameters,
        covariance=covariance,
        model_covariance=plain,
        clusters=float(rows.n_clusters or search.counts.sum()) if robust else None,
        scaling=scaling,
        scale_means=scaling.scale.centre,
        internal=minimum.params,
        loglik=float((0 if penalty is None else penalty.evaluate(minimum.params).value) - minimum.state.value),
        n_params=model.size,
        effects=tuple(_random_effects(search, internal, modes, factor) for factor in range(len(model.random))),
        passes=passes,
        decrement=float(minimum.state.decrement),
        nodes=model.nodes,
        active=frozenset((min(oracle, 1), pair) for oracle, pair in minimum.active),  # Rays belong to `valid_on`.
    )


def _largest_varying(part: Problem) -> np.ndarray:
    return np.array([max(-column.min(), column.max()) for column in part.design.varying])


def _random_effects(search: Search, internal: Coefficients, by_batch: list[Any], factor: int) -> RandomEffects:
    root, size = search.scaling.roots(internal)[factor], search.task.problem.design.groupings[factor].size
    modes, covariances = np.zeros((size, len(root))), np.zeros((size, *root.shape))
    for found, labels in zip(by_batch, search.resident.packed.labels, strict=True):
        groups = labels[factor]
        modes[groups] = found.values[factor].T[: len(groups)]
        covariances[groups] = found.covariances[factor].T[: len(groups)]
    singular = not np.diag(internal.roots[factor]).all()
    return RandomEffects(modes @ root.T, root @ covariances @ root.T, singular)
