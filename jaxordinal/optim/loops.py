"""One Newton step and its two drivers: a compiled loop, and a Python loop that can be watched."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxordinal.optim.information import Evaluation
from jaxordinal.optim.newton import Hessian, NewtonState, NewtonStatus, newton
from jaxordinal.runtime.compilation import compiled

Point = tuple[Array, Array, Hessian]  # a value, its gradient and its Hessian
Constrain = Callable[[NewtonState, Evaluation], Evaluation | None]


class Minimum(NamedTuple):
    """Where the Python loop stopped. If it converged, `params` includes the last, negligible step."""

    params: np.ndarray
    state: NewtonState
    evaluation: Evaluation
    steps: int

    @property
    def converged(self) -> bool:
        return int(self.state.status) == NewtonStatus.CONVERGED


def step(params: Any, state: NewtonState, point: Point, tolerance: float | None) -> tuple[Any, NewtonState]:
    """The next point to evaluate."""
    value, gradient, information = point
    updates, state = newton(tolerance).update(gradient, state, params, value=value, information=information)
    return optax.apply_updates(params, updates), state


_compiled_step = compiled(step, static_argnames="tolerance")


def minimize_traced(
    evaluate: Callable[[Array], Point], start: Array, max_steps: int, tolerance: float | None = None
) -> tuple[Array, NewtonState, Array]:
    """Minimise under `jit` and `vmap`. Returns the parameters, the final state and the step count."""

    def running(carry: tuple[Array, NewtonState, Array]) -> Array:
        return (carry[1].status == NewtonStatus.RUNNING) & (carry[2] < max_steps)

    def advance(carry: tuple[Array, NewtonState, Array]) -> tuple[Array, NewtonState, Array]:
        params, state, steps = carry
        return *step(params, state, evaluate(params), tolerance), steps + 1

    return jax.lax.while_loop(running, advance, (start, newton().init(start), jnp.zeros((), jnp.int32)))


def minimize(
    evaluate: Callable[[np.ndarray], Evaluation], start: np.ndarray, max_steps: int, constrain: Constrain | None = None
) -> Minimum:
    """Minimise from Python, which can stream data, impose constraints and be interrupted.

    Args:
        constrain: sees each new direction. If that leaves the feasible set, it returns the
            evaluation of the Lagrangian, and the step is taken again from that.
    """
    params: Any = start
    state, steps = newton().init(start), 0
    while True:
        evaluation = evaluate(params)
        proposal = _compiled_step(params, state, evaluation, None)
        if constrain:
            found, evaluation = jax.device_get((proposal[1], evaluation))
            if found.value == evaluation.value and (lagrangian := constrain(found, evaluation)):
                proposal = _compiled_step(params, state, lagrangian, None)
        (params, state), steps = proposal, steps + 1
        status = int(state.status)  # without constraints, all that leaves the device before the end
        if status != NewtonStatus.RUNNING or steps >= max_steps:
            end = state.anchor if status == NewtonStatus.STALLED else params
            return jax.device_get(Minimum(end, state, evaluation, steps))
