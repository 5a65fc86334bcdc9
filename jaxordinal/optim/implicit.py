"""Derivatives of a solution, from the equation that defines it and not the steps that found it."""

from collections.abc import Callable
from functools import partial
from operator import neg
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxordinal.runtime.control import matmul

Unknowns = tuple[Array, ...]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def implicit_solution(
    condition: Callable[[Any, Any], Any], solve: Callable[[Any, Any, Any], Any], solution: Any, data: Any
) -> Any:
    """`solution`, at which `condition(solution, data)` is 0, as a function of `data`, to any order.

    By the implicit function theorem its change is -J^-1 times the condition's change with the data, where J is
    the condition's Jacobian in the solution. `solve(solution, data, vector)` is J^-1 vector.
    """
    return solution


@partial(implicit_solution.defjvp, symbolic_zeros=True)
def _implicit_solution_jvp(
    condition: Any, solve: Any, primals: tuple[Any, Any], tangents: tuple[Any, Any]
) -> tuple[Any, Any]:
    solution, data = primals
    solution = implicit_solution(condition, solve, solution, data)  # So that higher derivatives are right too.
    return solution, jax.tree.map(neg, solve(solution, data, _change(partial(condition, solution), data, tangents[1])))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivatives_of(function: Callable[[Any], Any], value: Any, data: Any) -> Any:
    """`value`, which is `function(data)`. The function is traced only if derivatives are wanted, and gives them."""
    return value


@partial(with_derivatives_of.defjvp, symbolic_zeros=True)
def _with_derivatives_jvp(function: Any, primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return with_derivatives_of(function, *primals), _change(function, primals[1], tangents[1])


def _change(function: Callable[[Any], Any], data: Any, tangents: Any) -> Any:
    """As `jax.jvp`, with no work for the leaves of the data that are known to stand still."""
    (leaves, form), tangents = jax.tree.flatten(data), jax.tree.leaves(tangents)
    moving = [
        at
        for at, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    ]

    def of_moving(*values: Any) -> Any:
        moved = dict(zip(moving, values, strict=True))
        return function(jax.tree.unflatten(form, [moved.get(at, leaf) for at, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, [leaves[at] for at in moving], [tangents[at] for at in moving])[1]


@jax.custom_jvp
def known_inverse(matrix: Array, inverse: Array) -> Array:
    """`inverse`, as a function of the matrix that it inverts."""
    return inverse


@known_inverse.defjvp
def _known_inverse_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    inverse = known_inverse(*primals)
    return inverse, -matmul(matmul(inverse, tangents[0]), inverse)


class AlongSolution:
    """The derivatives of f(params, u), where u solves condition(params, u) = 0.

    `located(params, u, other)` does the work that both need, and returns two functions of no arguments. One gives f
    with any `notes`, and the other the condition. `solve` inverts the condition's symmetric Jacobian in u. The
    condition does not depend on `other`, in which f has the gradient `other_gradient`.

    With c the condition and J that Jacobian, take the multipliers m = -J^-1 f_u and the Lagrangian
    L = f + m'c, whose derivative in u is then 0. The solution drifts by D = -J^-1 c_p, and

        gradient = L_p,        Hessian = L_pp + L_pu D + D'(L_up + L_uu D).

    This is the second-order adjoint method. It needs no derivative of m, and so only solves with J.
    """

    def __init__(
        self,
        located: Callable[[Any, Unknowns, Any], tuple[Callable[[], Any], Callable[[], Unknowns]]],
        solve: Callable[[Unknowns], Unknowns],
        params: Array,
        solution: Unknowns,
        other: Any = (),
    ) -> None:
        self._located, self._solve, self._point, self._other = located, solve, (params, solution), other
        (value, self.notes), (direct, by_solution, self.other_gradient) = jax.value_and_grad(
            lambda *point: located(*point)[0](), (0, 1, 2), has_aux=True
        )(params, solution, other)
        self._multipliers = self._against(by_solution)
        residual, self._change = jax.linearize(lambda params: located(params, solution, other)[1](), params)
        self._pull_back = jax.linear_transpose(self._change, params)
        self.value = self._lagrangian(value, residual)
        self.gradient = jax.tree.map(jnp.add, direct, self._pull_back(self._multipliers)[0])

    def hessian(self) -> Array:
        params, along = self._point[0], self._second_derivatives()

        def column(unit: Array) -> tuple[Array, Array, Array]:
            direct, indirect, drift = along(unit)
            return direct, ravel_pytree(indirect)[0], ravel_pytree(drift)[0]

        direct, indirect, drift = jax.lax.map(column, jnp.eye(len(params), dtype=params.dtype))
        hessian = direct + matmul(indirect, drift.T)
        return (hessian + hessian.T) / 2

    def hessian_times(self, directions: Array) -> Array:
        """The Hessian times each row of `directions`. With only some of D's columns at hand, D' costs a solve."""
        along = self._second_derivatives()

        def times(direction: Array) -> Array:
            direct, indirect, _ = along(direction)
            return direct + self._pull_back(self._against(indirect))[0]

        return jax.lax.map(times, directions)

    def _second_derivatives(self) -> Callable[[Array], tuple[Array, Unknowns, Unknowns]]:
        """From a direction d to (L_pp + L_pu D) d, (L_up + L_uu D) d and D d."""

        def lagrangian(params: Array, solution: Unknowns) -> Array:
            function, condition = self._located(params, solution, self._other)
            return self._lagrangian(function()[0], condition())

        _, second = jax.linearize(jax.grad(lagrangian, (0, 1)), *self._point)

        def along(direction: Array) -> tuple[Array, Unknowns, Unknowns]:
            drift = self._against(self._change(direction))
            direct, indirect = second(direction, drift)
            return direct, indirect, drift

        return along

    def _against(self, vector: Unknowns) -> Unknowns:
        return tuple(-part for part in self._solve(vector))

    def _lagrangian(self, value: Array, condition: Unknowns) -> Array:
        return value + sum((a * b).sum() for a, b in zip(self._multipliers, condition, strict=True))
