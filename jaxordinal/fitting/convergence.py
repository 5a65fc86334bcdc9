"""Judging where the optimiser stopped: a unique finite maximum, or the reason why not."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxordinal.fitting.search import Search
from jaxordinal.fitting.separation import separating_columns
from jaxordinal.inference.covariance import Curvature
from jaxordinal.optim.loops import Minimum
from jaxordinal.optim.newton import NewtonStatus
from jaxordinal.sources.problem import FitFailure

_ESCAPES = 3
DOUBTFUL_CONDITION = 1e5
_SEPARATED_CONDITION = 1e9


@dataclass(frozen=True)
class Peak:
    """A verified maximum, in internal parameters. `active` holds the (region, pair) constraints that bind."""

    minimum: Minimum
    curvature: Curvature
    active: frozenset[tuple[int, int]]


def verify(search: Search, minimum: Minimum) -> Peak:
    """Raises `FitFailure` unless the minimum is unique and finite."""
    curvature = _curvature(search, minimum)
    for _ in range(_ESCAPES):
        if not (minimum.converged and curvature.saddle and not _pinned(search, minimum)):
            break
        # By symmetry a variance of 0 is always stationary, even where the likelihood rises from it.
        escape = 0.2 * curvature.flat[:, 0]
        escape[search.model.slices[0]] = 0
        minimum = search.descend(minimum.params + escape)
        curvature = _curvature(search, minimum)
    if minimum.converged and curvature.condition > DOUBTFUL_CONDITION:
        minimum = search.descend(minimum.params)  # a singular Hessian shows only at the very optimum
        curved = minimum.converged and (search.model.scale or search.model.random) and not search.cone.active
        curvature = _curvature(search, minimum, np.abs(minimum.evaluation.gradient).max() if curved else 0)

    ridge = search.options.penalty
    if (not minimum.converged or curvature.condition > _SEPARATED_CONDITION) and not ridge.slopes:
        parallel = bool(ridge.differences)
        columns = separating_columns(search.model, search.data, search.scaling, search.regions, parallel=parallel)
        if columns:
            raise FitFailure("separated", columns)

    pinned = _pinned(search, minimum)
    if not (minimum.converged or _only_thresholds_drift(search, minimum)) or (curvature.saddle and not pinned):
        direction = np.asarray(minimum.state.direction)[:, None]
        moving = curvature.moved_by(direction / (np.linalg.norm(direction) or 1), 0.1)
        raise FitFailure("unconverged", np.flatnonzero(moving).tolist(), _evidence(minimum))
    if curvature.flat.size and not pinned:
        loose = np.flatnonzero(curvature.moved_by(curvature.flat))
        if (loose >= search.model.cutpoints).any():
            raise FitFailure("unidentified", loose.tolist())
    return Peak(minimum, curvature, frozenset((min(region, 1), pair) for region, pair in search.cone.active))


def _pinned(search: Search, minimum: Minimum) -> bool:
    """Whether constraints hold every parameter that the curvature alone would leave loose."""
    return bool(search.cone.active) and bool(minimum.state.damping == 0)


def _only_thresholds_drift(search: Search, minimum: Minimum) -> bool:
    """A threshold in a wide gap between the rows' locations is finite, but too flat to place.

    The gradient has then vanished, and every slope has settled.
    """
    model, state = search.model, minimum.state
    steps = np.abs(state.direction) / (1 + np.abs(state.anchor))
    steps[: model.slices[0].stop : 1 + model.varying] = 0
    return bool(state.status == NewtonStatus.STALLED and state.flat > 1 and steps.max() < 1e-7)


def _curvature(search: Search, minimum: Minimum, residual: float = 0) -> Curvature:
    information = minimum.evaluation.information
    if not minimum.converged:  # the last trial may have been out of bounds
        information = jax.tree.map(lambda part: np.nan_to_num(part, posinf=0, neginf=0), information)
    return Curvature(search.model, search.scaling, minimum.params, information, residual)


def _evidence(minimum: Minimum) -> str:
    if minimum.state.status == NewtonStatus.NOT_FINITE:
        return "the log-likelihood is not finite at the starting values"
    if minimum.converged:
        return "it stopped at a saddle point"
    stop = "it stalled" if minimum.state.status == NewtonStatus.STALLED else "it reached max_steps"
    return f"{stop} after {minimum.steps} steps, with a Newton decrement of {float(minimum.state.decrement):.2g}"
