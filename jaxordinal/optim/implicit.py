"""Derivatives of a root, from the equation that defines it and not the steps that found it."""

from collections.abc import Callable
from functools import partial
from operator import neg
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

Root = tuple[Array, ...]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def as_root(condition: Callable[[Any, Any], Any], solve: Callable[[Any, Any, Any], Any], root: Any, data: Any) -> Any:
    """`root`, at which `condition(root, data)` is 0, as a function of `data`, to any order.

    `solve(root, data, vector)` inverts the condition's Jacobian in the root.
    """
    return root


@as_root.defjvp
def _as_root_jvp(condition: Any, solve: Any, primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    root, data = primals
    root = as_root(condition, solve, root, data)  # so that higher derivatives are right too
    _, change = jax.jvp(partial(condition, root), (data,), (tangents[1],))
    return root, jax.tree.map(neg, solve(root, data, change))


class AlongRoot:
    """The derivatives of f(params, u), where u solves condition(params, u) = 0.

    `function` returns (f, condition), and `solve` inverts the condition's symmetric Jacobian in u.
    """

    def __init__(
        self,
        function: Callable[[Array, Root], tuple[Array, Root]],
        solve: Callable[[Root], Root],
        params: Array,
        root: Root,
    ) -> None:
        self._function, self._solve, self._point = function, solve, (params, root)
        (value, condition), self._change = jax.linearize(function, params, root)
        pull_back = jax.linear_transpose(self._change, params, root)
        self._still = jax.tree.map(jnp.zeros_like, condition)
        self._multipliers = self._against(pull_back((jnp.ones_like(value), self._still))[1])
        self.value = self._lagrangian(value, condition)
        self.gradient = pull_back((jnp.ones_like(value), self._multipliers))[0]

    def hessian(self) -> Array:
        params = self._point[0]
        gradients = jax.grad(lambda *point: self._lagrangian(*self._function(*point)), (0, 1))
        _, second = jax.linearize(gradients, *self._point)

        def column(unit: Array) -> tuple[Array, Array, Array]:
            drift = self._against(self._change(unit, self._still)[1])
            direct, indirect = second(unit, drift)
            return direct, ravel_pytree(indirect)[0], ravel_pytree(drift)[0]

        direct, indirect, drift = jax.lax.map(column, jnp.eye(len(params), dtype=params.dtype))
        hessian = direct + jnp.matmul(indirect, drift.T, precision="highest")
        return (hessian + hessian.T) / 2

    def _against(self, vector: Root) -> Root:
        return tuple(-part for part in self._solve(vector))

    def _lagrangian(self, value: Array, condition: Root) -> Array:
        return value + sum((a * b).sum() for a, b in zip(self._multipliers, condition, strict=True))
