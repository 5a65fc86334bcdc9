"""The loop that drives Newton's method, from Python or inside a compiled program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxordinal.optim.active_set import Face, TracedCone
from jaxordinal.optim.constrained import Cone
from jaxordinal.optim.information import LARGEST_SMALL_SIZE, Evaluation
from jaxordinal.optim.newton import NO_SLACK, Hessian, NewtonState, NewtonStatus, Slack, newton
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.control import is_traced, namespace, repeat

Point = tuple[Any, Any, Hessian]  # A value, its gradient and its Hessian.
Evaluate = Callable[[Any, Any], tuple[Evaluation, Any]]
"""From parameters and a warm state to an evaluation and the next warm state, such as a mixed model's modes."""


class Minimum(NamedTuple):
    """Where the loop stopped.

    Attributes:
        params: the last accepted point, or on convergence the negligible step beyond it.
        evaluation, warm: from the last call of the objective.
        active: the constraints that held back the last step. A traced loop has their `face` instead.
    """

    params: Any
    state: NewtonState
    evaluation: Evaluation
    warm: Any
    steps: Any
    active: tuple[Any, ...] = ()
    face: Face | None = None

    @property
    def held_back(self) -> Any:
        """Whether any constraint binds."""
        return np.bool_(bool(self.active)) if self.face is None else self.face.tight.any()

    @property
    def converged(self) -> Any:
        return self.state.status == NewtonStatus.CONVERGED.value


def minimize(
    evaluate: Evaluate,
    start: Any,
    max_steps: int,
    warm: Any = None,
    ceiling: Any = np.inf,
    *,
    constrain: Cone | TracedCone | None = None,
    give_up: Callable[[np.ndarray, int], bool] | None = None,
    slack: Slack = NO_SLACK,
) -> Minimum:
    """Minimise by Newton's method. A concrete `start` runs Python's loop, which alone can give up.

    Args:
        ceiling: a start with a higher value than this counts as not finite.
        constrain: sees each new direction. If that leaves the feasible set, it returns the
            evaluation of the Lagrangian, and the step is taken again from that. A traced loop takes a traced one.
        give_up: sees the last accepted point and the number of steps, and may end the search.
    """
    traced = is_traced(start)

    def advance(carry: Any) -> tuple[Any, Evaluation, Any]:
        params, state, warm, steps, face = carry
        evaluation, warm = evaluate(params, warm)
        guide = evaluation
        if isinstance(constrain, TracedCone):
            guide, face = constrain.lagrangian(params, evaluation, face)
        proposal = _step(params, state, guide) if traced else _step_from_python(params, state, guide, slack)
        if isinstance(constrain, Cone):
            found = jax.tree.map(np.asarray, proposal[1])
            if found.value == float(evaluation.value) and (lagrangian := constrain(found, evaluation)):
                following, onward = _step_from_python(params, state, lagrangian, slack)
                proposal = following, onward._replace(value=onward.value + 2 * constrain.rebate)
        (params, state), steps = proposal, steps + 1
        status = state.status if traced else int(state.status)  # All that a large step sends to the host.
        running = (status == NewtonStatus.RUNNING.value) & (steps < max_steps)
        if give_up and running:
            running = not give_up(np.asarray(state.anchor), int(steps))
        return (params, state, warm, steps, face), evaluation, running

    first = (
        start,
        newton().init(start)._replace(value=namespace(ceiling).asarray(ceiling, start.dtype)),
        warm,
        np.int32(0),
        constrain.no_face(start.dtype) if isinstance(constrain, TracedCone) else None,
    )
    (params, state, warm, steps, face), evaluation = repeat(advance, first, traced=traced)
    if not traced:
        params, state, evaluation = jax.tree.map(np.asarray, (params, state, evaluation))
    end = namespace(params).where(state.status == NewtonStatus.CONVERGED.value, params, state.anchor)
    return Minimum(end, state, evaluation, warm, steps, face=face)


def minimize_structured(
    evaluate: Callable[[Any], Point], start: Any, max_steps: int, tolerance: float
) -> tuple[Any, Any]:
    """The minimum and whether it was reached, for a Hessian of any structure. NumPy's `start` runs in Python."""

    def running(carry: tuple[Array, NewtonState, Any]) -> Array:
        return (carry[1].status == NewtonStatus.RUNNING.value) & (carry[2] < max_steps)

    def advance(carry: tuple[Array, NewtonState, Any]) -> tuple[Array, NewtonState, Any]:
        params, state, steps = carry
        return *_step(params, state, evaluate(params), tolerance), steps + 1

    carry: Any = start, newton().init(start), np.int32(0)
    with np.errstate(all="ignore"):  # A trial may be out of bounds.
        while isinstance(start, np.ndarray) and running(carry):
            carry = advance(carry)
    params, state, _ = carry if isinstance(start, np.ndarray) else jax.lax.while_loop(running, advance, carry)
    return params, state.status == NewtonStatus.CONVERGED.value


def _step(
    params: Any, state: NewtonState, point: Point, tolerance: float | None = None, slack: Slack = NO_SLACK
) -> tuple[Any, NewtonState]:
    """The next point to evaluate."""
    value, gradient, information = point
    updates, state = newton(tolerance, slack).update(gradient, state, params, value=value, information=information)
    return params + updates, state


def _step_from_python(params: Any, state: NewtonState, evaluation: Evaluation, slack: Slack) -> tuple[Any, NewtonState]:
    dense, band = evaluation.information
    if len(params) > LARGEST_SMALL_SIZE and band is None and isinstance(dense, Array):
        return _compiled_step(params, state, evaluation, slack=slack)
    with np.errstate(all="ignore"):  # A trial may be out of bounds.
        return _step(params, state, jax.tree.map(np.asarray, evaluation), slack=slack)


_compiled_step = compiled(_step, static_argnames="slack")
