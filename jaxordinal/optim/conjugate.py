"""Conjugate gradients for several right-hand sides at once, and the logarithms that their coefficients yield.

See Saad, Iterative Methods for Sparse Linear Systems, 2003, section 6.7.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

MOST_STEPS = 5000  # That reaches a tolerance of 1e-10 under a condition number of 2e5, however the spectrum lies.
_SPACING = 0.7  # Of the trapezoid rule in log t, whose error is then exp(-2 pi^2 / 0.7), or 1e-12.
_SHIFTS = np.exp(np.arange(-30, 21, _SPACING))


class Solved(NamedTuple):
    """The solutions (size, width), which are NaN unless all converged.

    Attributes:
        quotients, ratios: (MOST_STEPS, width). For each step p'A p / r'r, and the next r'r over this one.
            Both are 0 once a column has converged.
    """

    solution: Array
    steps: Array
    quotients: Array
    ratios: Array

    def log_forms(self) -> Array:
        """b' log(A) b / b'b for each right-hand side b, by Lanczos quadrature (Ubaru, Chen and Saad, SIMAX, 2017).

        The coefficients define Lanczos's tridiagonal matrix T, whose log(T)_11 is the answer. It is the integral
        over t > 0 of 1 / (1 + t) - ((T + t)^-1)_11, and the last term is a sum along the pivots of T + t.
        """
        shifts = jnp.asarray(_SHIFTS, self.ratios.dtype)[:, None]

        def advance(step: Array, carry: Any) -> Any:
            total, weight, carried = carry
            quotient, ratio = self.quotients[step][None], self.ratios[step][None]
            pivot = quotient + carried + shifts
            coupling = ratio * quotient**2 / pivot  # The square of T's next entry beside the diagonal, over the pivot.
            total += jnp.where(quotient > 0, weight / pivot, 0)
            return total, weight * coupling / pivot, ratio * quotient - coupling

        zeros = jnp.zeros((len(shifts), self.ratios.shape[1]), shifts.dtype)
        resolvents = jax.lax.fori_loop(0, self.steps, advance, (zeros, zeros + 1, zeros))[0]
        return _SPACING * (shifts * (1 / (1 + shifts) - resolvents)).sum(0)


def conjugate_gradients(times: Callable[[Array], Array], right: Array, enough: Array) -> Solved:
    """Solve A x = right, (size, width), until each column's squared residual is within `enough`, (width,).

    `times` multiplies by A, which must be symmetric, positive on the space of `right`, and already preconditioned.
    """

    def running(carry: Any) -> Array:
        solved, _, _, squares = carry
        return (squares > enough).any() & (solved.steps < MOST_STEPS)

    def advance(carry: Any) -> Any:
        (solution, step, quotients, ratios), residual, direction, squares = carry
        moving, product = squares > enough, times(direction)
        safe = jnp.where(moving, squares, 1)
        quotient = jnp.where(moving, (direction * product).sum(0) / safe, 0)
        length = jnp.where(moving, 1 / jnp.where(moving, quotient, 1), 0)[None]
        residual -= length * product
        squares = (residual * residual).sum(0)
        ratio = jnp.where(moving, squares / safe, 0)
        solved = Solved(
            solution + length * direction, step + 1, quotients.at[step].set(quotient), ratios.at[step].set(ratio)
        )
        return solved, residual, residual + ratio[None] * direction, squares

    blank = jnp.zeros((MOST_STEPS, right.shape[1]), right.dtype)
    first = Solved(jnp.zeros_like(right), jnp.zeros((), jnp.int32), blank, blank), right, right, (right * right).sum(0)
    solved, _, _, squares = jax.lax.while_loop(running, advance, first)
    return solved._replace(solution=jnp.where((squares <= enough).all(), solved.solution, jnp.nan))
