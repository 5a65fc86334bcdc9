"""Derivatives of a minimiser, from the equation that defines it and not the steps that found it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array

from jaxordinal.optim.information import Evaluation, factorize


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def as_minimizer(evaluate: Callable[[Array, Any], Evaluation], params: Array, data: Any) -> Array:
    """`params`, a stationary point of `evaluate(params, data)`, as a function of `data`."""
    return params


@as_minimizer.defjvp
def _as_minimizer_jvp(
    evaluate: Callable[[Array, Any], Evaluation], primals: tuple[Array, Any], tangents: tuple[Array, Any]
) -> tuple[Array, Array]:
    params, data = primals
    params = as_minimizer(evaluate, params, data)  # so that higher derivatives are right too
    evaluation, change = jax.jvp(partial(evaluate, params), (data,), (tangents[1],))
    return params, -factorize(evaluation.information).solve(change.gradient)
