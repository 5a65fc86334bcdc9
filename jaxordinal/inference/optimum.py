"""Maximum likelihood for arrays on the host, from a problem to estimates in the user's units."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxordinal.fitting.maximize import verified_maximum
from jaxordinal.fitting.probes import final_value
from jaxordinal.fitting.screening import Screening, Selection
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import Solution
from jaxordinal.fitting.task import Task
from jaxordinal.fitting.user_units import estimates_of
from jaxordinal.inference.covariance import Covariance, in_user_units, internal_covariance
from jaxordinal.inference.few_groups import by_groups
from jaxordinal.inference.robust import robust_covariance
from jaxordinal.model.scaling import Parameters, Scaling
from jaxordinal.optim.loops import Minimum
from jaxordinal.sources.resident import GroupModes
from jaxordinal.sources.sampling import ErrorKind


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
        covariance: of `parameters.flat()`, of the kind that `errors` names.
        model_covariance: the inverse of the observed information.
        clusters: the number of units or replicates behind any other kind, or None.
        weighted: whether the weights are sampling weights, so that `loglik` is only a pseudo-likelihood.
        scale_means: the weighted mean of each scale column.
        internal: the parameters under `scaling`, from which the fit can be taken up again.
        passes: over the data.
        decrement: g' H^-1 g before the last step.
        nodes: of the quadrature that was used; 1 is Laplace.
        probes, loglik_error: if the solver was iterative, its probes, and the standard error that they leave.
        absorbed: the absorbed effects of all factors, end to end.
        active: the (region, pair) constraints that bind. Region 0 is the observed rows.
        float32_widening: what each gap needs, to stay valid in float32. None if the fit's file does not say.
    """

    parameters: Parameters
    covariance: Covariance
    model_covariance: Covariance
    errors: ErrorKind
    clusters: float | None
    weighted: bool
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
    probes: int = 0
    loglik_error: float = 0.0
    absorbed: np.ndarray | None = None
    float32_widening: float | None = 0.0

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

        def change(directions: np.ndarray) -> np.ndarray:
            # The derivative of theta / unit^k is (d theta - k theta m' d gamma) / unit^k.
            unit_changes = self.scale_means @ directions[powers == 0]
            return (directions - np.outer(powers * parameters.flat(), unit_changes)) / unit ** powers[:, None]

        return replace(
            self,
            parameters=parameters.in_units_of(unit),
            covariance=self.covariance.moved(change, 1 / unit),
            model_covariance=self.model_covariance.moved(change, 1 / unit),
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
        counted = replace(task, on_passes=count_passes)
        if task.penalty.selects:
            return _without_errors(task, Screening(counted).fit(task.penalty), passes)
        return _in_user_units(*verified_maximum(counted), passes)


def estimates_alone(task: Task) -> Parameters:
    """As `maximize`, for a replicate, whose errors nobody reads."""
    with task.setting():
        if task.penalty.selects:
            return Screening(task).fit(task.penalty).parameters
        search, solution = verified_maximum(task)
        return estimates_of(search, solution.minimum.params)[1]


def _without_errors(task: Task, selection: Selection, passes: int) -> Optimum:
    """The information says nothing of how the choice of slopes would vary, so no parameter has an error."""
    search, minimum, unknown = (
        selection.search,
        selection.minimum,
        Covariance(selection.parameters.flat()[:, None] * np.nan),
    )
    return Optimum(
        parameters=selection.parameters,
        covariance=unknown,
        model_covariance=unknown,
        errors="model",
        clusters=None,
        weighted=task.rows.outline.sampling.weighted,
        scaling=search.scaling,
        scale_means=search.scaling.scale.centre,
        internal=np.zeros(0),
        loglik=-float(search.objective.loss(minimum.params)),
        n_params=task.model.size,
        effects=(),
        passes=passes,
        decrement=float(minimum.state.decrement),
        nodes=1,
        active=_active(minimum),
        float32_widening=selection.float32_widening,
    )


def _active(minimum: Minimum) -> frozenset[tuple[int, int]]:
    return frozenset((min(oracle, 1), pair) for oracle, pair in minimum.active)  # Rays belong to `valid_on`.


def _in_user_units(search: Search, solution: Solution, passes: int) -> Optimum:
    model, scaling, minimum = search.model, search.scaling, solution.minimum
    sampling, (internal, parameters, widening) = search.task.rows.outline.sampling, estimates_of(search, minimum.params)
    plain = internal_covariance(solution)
    if model.random and not sampling.robust:
        plain = replace(plain, freedom=by_groups(search, solution))
    covariance = plain = in_user_units(model, solution, plain)
    clusters = None
    if sampling.robust:
        covariance, clusters = robust_covariance(search, solution, plain)
    penalty = search.objective.penalty
    source: Any = search.objective.source
    value, error, warm = final_value(search, minimum)
    value = search.objective.loss(minimum.params) if model.jeffreys else value
    modes = source.modes_by_group(warm) if model.random else []
    penalty_value, absorbed = 0 if penalty is None else penalty.evaluate(minimum.params).value, None
    if (absorption := search.objective.absorption) is not None:
        penalty_value += (absorption.ridge * warm.values) @ warm.values / 2
        absorbed = warm.at(minimum.params) * np.exp(scaling.log_unit(internal))
    return Optimum(
        parameters=parameters,
        covariance=covariance,
        model_covariance=plain,
        errors=sampling.errors,
        clusters=clusters,
        weighted=sampling.weighted,
        scaling=scaling,
        scale_means=scaling.scale.centre,
        internal=minimum.params,
        loglik=float(penalty_value - value),
        n_params=model.size,
        effects=tuple(map(_random_effects, modes, scaling.roots(internal), internal.roots)),
        passes=passes,
        decrement=float(minimum.state.decrement),
        nodes=model.nodes,
        active=_active(minimum),
        probes=search.objective.probes or 0,
        loglik_error=error,
        absorbed=absorbed,
        float32_widening=widening,
    )


def _random_effects(modes: GroupModes, root: np.ndarray, internal_root: np.ndarray) -> RandomEffects:
    return RandomEffects(modes.values.T @ root.T, root @ modes.covariances.T @ root.T, not np.diag(internal_root).all())
