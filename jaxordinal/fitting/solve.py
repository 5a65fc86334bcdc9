"""From a start to a judged minimum. Every fit and refit comes through here, from Python or traced."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxordinal.fitting.constraints import rows_region
from jaxordinal.fitting.convergence import is_pinned, verdict
from jaxordinal.fitting.curvature import Curvature, moved_by
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.separation import separating_columns
from jaxordinal.fitting.starts import null_start, planned_start, starts_jointly
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.likelihood.absorbed import joint_start
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.optim.loops import Minimum
from jaxordinal.optim.newton import NewtonStatus
from jaxordinal.runtime.control import is_traced, namespace, repeat, when

DOUBTFUL_CONDITION = 1e5  # Beyond it, the last step's length could hide a flat direction.
_SEPARATED_CONDITION = 1e9  # Beyond it, even a converged fit is searched for separation.
_NOTHING_TO_GAIN = 1e-6  # Of the log-likelihood.
_MOST_RESTARTS = 3
_ESCAPE_LENGTH = 0.2  # In internal units: far enough to leave a saddle, and near enough to keep the rest of the fit.
_MOVING_SHARE = 0.1  # Of its usual move, from which a parameter is named as still moving.


class Solution(NamedTuple):
    """The end of a search, in the internal parameters of `scaling`. A traced one is a pytree.

    Attributes:
        status: a `Status`.
        minimum, curvature: None if a fit from Python was refused before it began.
        failure: from Python, the cause of any other status than `CONVERGED`.
    """

    status: Any
    scaling: Scaling
    minimum: Any = None
    curvature: Any = None
    failure: FitFailure | None = None

    def failed(self, failure: FitFailure) -> "Solution":
        return self._replace(status=np.int32(failure.status), failure=failure)


def solve(search: Search, start: Any, modes: Any = None) -> Solution:
    """From a warm start, or if that is NaN, from the plan of starts."""
    null = null_start(search)
    if starts_jointly(search) and np.isnan(start[0]):
        start, modes = joint_start(search.objective, null, lambda: search.task.on_passes(1))
    start = when(namespace(start).isnan(start[0]), lambda: planned_start(search, null), start)
    modes = search.objective.source.zero_modes if modes is None else modes
    # Twice the loss of equal probabilities. A start from a sample is worse only if some other row ruins it.
    ceiling = 2 * search.counts.sum() * math.log(search.model.cutpoints + 1)
    solution = settle(search.descend, search.model, search.scaling, start, modes, fallback=null, ceiling=ceiling)
    return solution if search.task.traced else _diagnosed(search, solution)


class _Attempt(NamedTuple):
    """A descent that is about to be made, how many came before it with how many steps, and whether it is the last."""

    start: Any
    modes: Any
    number: Any
    earlier_steps: Any
    last: Any


def settle(
    descend: Callable[[Any, Any, Any], Minimum],
    model: Model,
    scaling: Scaling,
    start: Any,
    modes: Any,
    *,
    fallback: Any,
    ceiling: Any = np.inf,
) -> Solution:
    """`descend(start, modes, ceiling)`, and again while there is reason to doubt the end. Traced, it is compiled once.

    - If the objective at `start` is not finite, or is above `ceiling`, begin at `fallback`.
    - From a saddle, step down its steepest side. By symmetry a variance of 0 is always stationary,
      even where the likelihood rises from it.
    - If the information is badly conditioned, go on one last time: a singular one shows only at the very optimum.
    """
    traced = is_traced(start)
    xp = namespace(start) if traced else np

    def make(attempt: _Attempt) -> tuple[_Attempt, Any, Any]:
        minimum = descend(attempt.start, attempt.modes, xp.where(attempt.number == 0, ceiling, xp.inf))
        minimum = minimum._replace(steps=attempt.earlier_steps + minimum.steps)
        residual = 0
        if model.scale or model.random:  # Only these models have curved ridges.
            at_rest = attempt.last & minimum.converged & ~minimum.held_back
            residual = xp.where(at_rest, abs(minimum.evaluation.gradient).max(), 0)
        curvature = Curvature.of(minimum.evaluation.information, residual)

        may_go_on = minimum.converged & ~attempt.last
        falls_back = (minimum.state.status == NewtonStatus.NOT_FINITE.value) & (attempt.number == 0)
        escapes = may_go_on & curvature.saddle & ~is_pinned(minimum) & (attempt.number < _MOST_RESTARTS)
        polishes = may_go_on & ~escapes & (curvature.condition > DOUBTFUL_CONDITION)

        def escaped() -> Any:
            in_cuts = np.arange(model.size) < model.positions.cuts.stop  # These stay, so that no curves cross.
            return minimum.params + _ESCAPE_LENGTH * xp.where(in_cuts, 0, curvature.flat[:, 0])

        following = minimum.params if model.size == model.band_size else when(escapes, escaped, minimum.params)
        attempt = _Attempt(
            xp.where(falls_back, fallback, following), minimum.warm, attempt.number + 1, minimum.steps, polishes
        )
        return attempt, (minimum, curvature), falls_back | escapes | polishes

    _, (minimum, curvature) = repeat(make, _Attempt(start, modes, np.int32(0), np.int32(0), np.False_), traced=traced)
    return Solution(verdict(model, scaling, minimum, curvature), scaling, minimum, curvature)


def _diagnosed(search: Search, solution: Solution) -> Solution:
    """With the cause of its failure, which takes a linear programme that only Python can run."""
    model, scaling = search.model, search.scaling
    status, minimum, curvature = Status(int(solution.status)), solution.minimum, solution.curvature
    if (not minimum.converged or curvature.condition > _SEPARATED_CONDITION) and (columns := unbounded_columns(search)):
        # Each step takes a like share of what is left to gain, so that is of the size of the decrement.
        at_rest = minimum.state.decrement < _NOTHING_TO_GAIN
        supremum = (-float(minimum.state.value), model.size) if at_rest else None
        return solution.failed(FitFailure(Status.SEPARATED, columns, supremum=supremum))
    if status is Status.CONVERGED:
        return solution
    if status is Status.UNIDENTIFIED:
        culprits = moved_by(model, scaling, minimum.params, curvature.flat)
    else:
        direction = minimum.state.direction[:, None]
        culprits = moved_by(model, scaling, minimum.params, direction / (np.linalg.norm(direction) or 1), _MOVING_SHARE)
    return solution.failed(FitFailure(status, np.flatnonzero(culprits).tolist(), _evidence(model, minimum)))


def unbounded_columns(search: Search) -> list[int]:
    """The location columns that separate the responses, and that no penalty holds back."""
    task, scaling, penalty = search.task, search.scaling, search.task.penalty
    if task.model.jeffreys:
        return []
    if not penalty.bounds_slopes:
        parallel = bool(penalty.bounds_differences) and not penalty.exempt[: task.model.varying].any()
        if parallel or not penalty.bounds_differences:
            return separating_columns(task.model, task.rows, scaling, search.regions, parallel=parallel)
    if not penalty.exempt.any():
        return []
    free = task.with_columns(penalty.exempt)
    regions = [rows_region(free.rows)] if free.model.can_cross else []
    scaling = replace(scaling, location=scaling.location.only(penalty.exempt))
    columns = separating_columns(free.model, free.rows, scaling, regions, parallel=False)
    return np.flatnonzero(penalty.exempt)[columns].tolist()


def _evidence(model: Model, minimum: Minimum) -> str:
    if minimum.state.status == NewtonStatus.NOT_FINITE and model.absorbed:
        return "the absorbed effects did not settle"
    if minimum.state.status == NewtonStatus.NOT_FINITE:
        return "the log-likelihood is not finite at the starting values"
    if minimum.converged:
        return "it stopped at a saddle point"
    stop = "it stalled" if minimum.state.status == NewtonStatus.STALLED else "it reached max_steps"
    return f"{stop} after {minimum.steps} steps, with a Newton decrement of {float(minimum.state.decrement):.2g}"
