"""Newton's method where the Hessian is only a stand-in for the true one, as under Firth's penalty."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxordinal.optim.differences import BLIND_STEP, hessian_by_differences
from jaxordinal.optim.information import Evaluation, Information
from jaxordinal.optim.loops import Evaluate, Minimum
from jaxordinal.optim.newton import NewtonStatus
from jaxordinal.optim.secant import Secant, with_secant_correction
from jaxordinal.runtime.control import is_traced

_SECANT_STEPS = 40  # Twice what a separated table usually needs.


def descend_from_stand_in(
    descent: Callable[[Evaluate, Any, Any, int], Minimum], evaluate: Evaluate, start: Any, max_steps: int
) -> Minimum:
    """Secants correct it. Far out on a profile they may not do, and Python goes on with differences of the gradient."""
    first, traced = Secant.first(None, Information(np.eye(len(start), dtype=start.dtype)), start), is_traced(start)
    steps = max_steps if traced else min(max_steps, _SECANT_STEPS)
    minimum = descent(with_secant_correction(evaluate), start, first, steps)._replace(warm=None)
    if traced or minimum.converged or minimum.state.status == NewtonStatus.NOT_FINITE or minimum.steps >= max_steps:
        return minimum
    last = descent(partial(_differenced, evaluate), minimum.params, None, max_steps - minimum.steps)
    return last._replace(steps=minimum.steps + last.steps)


def _differenced(evaluate: Evaluate, params: np.ndarray, _: None) -> tuple[Evaluation, None]:
    evaluation = evaluate(params, None)[0]
    if not np.isfinite(evaluation.value):
        return evaluation, None

    def changes(moves: np.ndarray) -> np.ndarray:
        return np.array([evaluate(params + move, None)[0].gradient - evaluation.gradient for move in moves])

    return evaluation._replace(
        information=Information(hessian_by_differences(changes, len(params), None, BLIND_STEP))
    ), None
