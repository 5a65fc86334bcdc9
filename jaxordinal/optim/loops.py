"""The loop that drives Newton's method, from Python or inside a compiled program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from jaxordinal.optim.information import LARGEST_SMALL_SIZE, Evaluation
from jaxordinal.optim.newton import Hessian, NewtonState, NewtonStatus, newton
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.control import is_traced, namespace, repeat

Point = tuple[Array, Array, Hessian]  # A value, its gradient and its Hessian.
Evaluate = Callable[[Any, Any], tuple[Evaluation, Any]]
"""From parameters and a warm state to an evaluation and the next warm state, such as a mixed model's modes."""
Constrain = Callable[[NewtonState, Evaluation], Evaluation | None]


class Minimum(NamedTuple):
    """Where the loop stopped.

    Attributes:
        params: the last accepted point, or on convergence the negligible step beyond it.
        evaluation, warm: from the last call of the objective.
        active: the constraints that held back the last step.
    """

    params: Any
    state: NewtonState
    evaluation: Evaluation
    warm: Any
    steps: Any
    active: tuple[Any, ...] = ()

    @property
    def converged(self) -> Any:
        return self.state.status == NewtonStatus.CONVERGED


def minimize(
    evaluate: Evaluate,
    start: Any,
    max_steps: int,
    warm: Any = None,
    *,
    constrain: Constrain | None = None,
    give_up: Callable[[np.ndarray, int], bool] | None = None,
) -> Minimum:
    """Minimise by Newton's method. A concrete `start` runs Python's loop, which alone takes the two callbacks.

    Args:
        constrain: sees each new direction. If that leaves the feasible set, it returns the
            evaluation of the Lagrangian, and the step is taken again from that.
        give_up: sees the last accepted point and the number of steps, and may end the search.
    """
    size, traced = len(start), is_traced(start)
    # Small problems are padded to a few sizes, so that they share the compiled step.
    spare = 0 if traced or size > LARGEST_SMALL_SIZE else max(2 ** (size - 1).bit_length(), 16) - size
    take_step = _step if traced else _compiled_step

    def real(vector: Any) -> Any:
        return np.asarray(vector)[:size] if spare else vector

    def real_state(state: NewtonState) -> NewtonState:
        state = state if traced else NewtonState._make(map(np.asarray, state))
        return state._replace(anchor=real(state.anchor), direction=real(state.direction))

    def advance(carry: Any) -> tuple[Any, Evaluation, Any]:
        params, state, warm, steps = carry
        evaluation, warm = evaluate(real(params), warm)
        proposal = take_step(params, state, evaluation.padded(spare), None)
        if constrain:
            found = real_state(proposal[1])
            if found.value == float(evaluation.value) and (lagrangian := constrain(found, evaluation)):
                proposal = take_step(params, state, lagrangian.padded(spare), None)
        (params, state), steps = proposal, steps + 1
        status = state.status if traced else int(state.status)
        running = (status == NewtonStatus.RUNNING) & (steps < max_steps)
        if give_up and running:
            running = not give_up(real(state.anchor), int(steps))
        return (params, state, warm, steps), evaluation, running

    first = np.concatenate([start, np.zeros(spare, start.dtype)]) if spare else start
    carry = first, newton().init(first), warm, np.int32(0)
    (params, state, warm, steps), evaluation = repeat(advance, carry, traced=traced)
    state, xp = real_state(state), namespace(start) if traced else np
    end = xp.where(state.status == NewtonStatus.CONVERGED, real(params), state.anchor)
    return Minimum(end, state, evaluation if traced else jax.tree.map(np.asarray, evaluation), warm, steps)


def minimize_structured(
    evaluate: Callable[[Array], Point], start: Array, max_steps: int, tolerance: float
) -> tuple[Array, Array]:
    """The minimum and whether it was reached, inside a compiled program, for a Hessian of any structure."""

    def running(carry: tuple[Array, NewtonState, Any]) -> Array:
        return (carry[1].status == NewtonStatus.RUNNING) & (carry[2] < max_steps)

    def advance(carry: tuple[Array, NewtonState, Any]) -> tuple[Array, NewtonState, Any]:
        params, state, steps = carry
        return *_step(params, state, evaluate(params), tolerance), steps + 1

    params, state, _ = jax.lax.while_loop(running, advance, (start, newton().init(start), np.int32(0)))
    return params, state.status == NewtonStatus.CONVERGED


def _step(params: Any, state: NewtonState, point: Point, tolerance: float | None) -> tuple[Any, NewtonState]:
    """The next point to evaluate."""
    value, gradient, information = point
    updates, state = newton(tolerance).update(gradient, state, params, value=value, information=information)
    return optax.apply_updates(params, updates), state


_compiled_step = compiled(_step, static_argnames="tolerance")
