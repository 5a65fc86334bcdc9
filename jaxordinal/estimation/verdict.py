"""Judging where the optimiser stopped: a unique finite maximum, or the reason why not."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxordinal.estimation.curvature import Curvature
from jaxordinal.estimation.problem import FitFailure
from jaxordinal.estimation.search import Search
from jaxordinal.estimation.separation import separating_columns
from jaxordinal.optim.loops import Minimum
from jaxordinal.optim.newton import Status

_DOUBTFUL_CONDITION = 1e5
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
    if minimum.converged and curvature.condition > _DOUBTFUL_CONDITION:
        minimum = search.descend(minimum.params)  # a singular Hessian shows only at the very optimum
        curvature = _curvature(search, minimum)
    ridge = search.options.penalty
    if (not minimum.converged or curvature.condition > _SEPARATED_CONDITION) and not ridge.slopes:
        parallel = bool(ridge.differences)
        if columns := separating_columns(
            search.layout, search.problem, search.scaling, search.regions, parallel=parallel
        ):
            raise FitFailure("separated", columns)

    # Constraints may hold a parameter that the curvature alone would leave loose.
    pinned = bool(search.cone.active) and minimum.state.damping == 0
    if not minimum.converged or (curvature.saddle and not pinned):
        direction = np.asarray(minimum.state.direction)[:, None]
        moving = curvature.moved_by(direction / (np.linalg.norm(direction) or 1), 0.1)
        raise FitFailure("unconverged", np.flatnonzero(moving).tolist(), _evidence(minimum))
    if curvature.flat.size and not pinned and (loose := curvature.moved_by(curvature.flat)).any():
        raise FitFailure("unidentified", np.flatnonzero(loose).tolist())
    return Peak(minimum, curvature, frozenset(search.cone.active))


def _curvature(search: Search, minimum: Minimum) -> Curvature:
    information = minimum.evaluation.information
    if not minimum.converged:  # the last trial may have been out of bounds
        information = jax.tree.map(lambda part: np.nan_to_num(part, posinf=0, neginf=0), information)
    return Curvature(search.layout, search.scaling, minimum.params, information)


def _evidence(minimum: Minimum) -> str:
    if minimum.state.status == Status.NOT_FINITE:
        return "the log-likelihood is not finite at the starting values"
    if minimum.converged:
        return "it stopped at a saddle point"
    stop = "it stalled" if minimum.state.status == Status.STALLED else "it reached max_steps"
    return f"{stop} after {minimum.steps} steps, with a Newton decrement of {float(minimum.state.decrement):.2g}"
