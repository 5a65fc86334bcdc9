"""Running any Optax transformation ahead of Newton's method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

_MAX_STEPS = 500
_SMALL_GRADIENT = 1e-6


class _Descent(NamedTuple):
    params: Array
    optimizer_state: Any
    best: Array
    best_value: Array
    steps: Array
    going: Array


def descend(
    optimizer: optax.GradientTransformation,
    value_and_gradient: Callable[[Array, Any], tuple[Array, Array]],
    start: Any,
    data: Any,
) -> tuple[Array, Array]:
    """The best point that `optimizer` visits, and its number of steps.

    Optax's line searches may step uphill or not at all, so nothing is concluded from where it ends.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.custom_jvp
    def objective(params: Array, data: Any) -> Array:
        return value_and_gradient(params, data)[0]

    @objective.defjvp
    def _(primals: tuple[Array, Any], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
        value, gradient = value_and_gradient(*primals)
        return value, (gradient * tangents[0]).sum()

    @jax.jit
    def run(start: Array, data: Any) -> _Descent:
        def advance(now: _Descent) -> _Descent:
            value, gradient = value_and_gradient(now.params, data)
            updates, optimizer_state = optimizer.update(
                gradient,
                now.optimizer_state,
                now.params,
                value=value,
                grad=gradient,
                value_fn=lambda params: objective(params, data),
            )
            better = value < now.best_value
            steep = jnp.abs(gradient).max() > _SMALL_GRADIENT
            return _Descent(
                optax.apply_updates(now.params, updates),
                optimizer_state,
                jnp.where(better, now.params, now.best),
                jnp.where(better, value, now.best_value),
                now.steps + 1,
                jnp.isfinite(value) & steep & (now.steps + 1 < _MAX_STEPS),
            )

        worst = jnp.full((), jnp.inf, start.dtype)
        first = _Descent(start, optimizer.init(start), start, worst, jnp.zeros((), int), jnp.ones((), bool))
        return jax.lax.while_loop(lambda now: now.going, advance, first)

    end = run(start, data)
    return end.best, end.steps
