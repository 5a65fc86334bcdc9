"""A Hessian whose leading block may be tridiagonal, and its factor.

The bordered form makes a model with thousands of thresholds cost their number, not its square.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve

from jaxordinal.runtime.compilation import compiled

LARGEST_SMALL_SIZE = 64
"""With up to so many parameters, an evaluation is handled on the host, where that needs no compilation."""
_EXACT = jax.lax.Precision.HIGHEST


class Band(NamedTuple):
    """A tridiagonal block of size a, and its coupling (a, b) to the dense block that follows."""

    diagonal: Any
    off_diagonal: Any
    border: Any


class Information(NamedTuple):
    """The symmetric matrix [[band, border], [border', dense]]."""

    dense: Any  # On the host or the device.
    band: Band | None = None

    def diagonal(self) -> Array:
        dense = jnp.diagonal(self.dense)
        return dense if self.band is None else jnp.concatenate([self.band.diagonal, dense])

    def shifted(self, amounts: Array) -> "Information":
        """The matrix with `amounts` added to its diagonal."""
        split = len(amounts) - len(self.dense)
        dense = self.dense + jnp.diag(amounts[split:])
        if self.band is None:
            return Information(dense)
        return Information(dense, self.band._replace(diagonal=self.band.diagonal + amounts[:split]))

    def damped_solve(self, gradient: Array) -> tuple[Array, Array]:
        factor, damping = damped_factor(self)
        return factor.solve(gradient), damping


class Evaluation(NamedTuple):
    """An objective at one point. Evaluations of parts of the data add up leaf by leaf."""

    value: Any
    gradient: Any
    information: Information

    def padded(self, count: int) -> "Evaluation":
        """On the host, with `count` more parameters at the end, which rest at 0."""
        if not count:
            return self
        (dense, band), size = self.information, len(self.information.dense)
        wider, gradient = np.eye(size + count, dtype=dense.dtype), np.zeros(len(self.gradient) + count, dense.dtype)
        wider[:size, :size], gradient[:-count] = dense, self.gradient
        band = band and band._replace(border=np.pad(band.border, ((0, 0), (0, count))))
        return Evaluation(np.asarray(self.value), gradient, Information(wider, band))


class Factor(NamedTuple):
    """An information matrix, ready to be solved against.

    Attributes:
        lower: the Cholesky factor of the dense block, once the band is eliminated.
        band: the tridiagonal block, with its inverse applied to the border.
        firmness: the smallest pivot as a share of its diagonal entry. Not positive, or NaN,
            unless the matrix is positive definite.
    """

    lower: Array
    band: Band | None
    firmness: Array

    def solve(self, vector: Array) -> Array:
        if self.band is None:
            return cho_solve((self.lower, True), vector)
        head, tail = jnp.split(vector, [len(self.band.diagonal)])
        tail = cho_solve((self.lower, True), tail - jnp.matmul(head, self.band.border, precision=_EXACT))
        head = _solve_band(self.band, head[:, None])[:, 0] - jnp.matmul(self.band.border, tail, precision=_EXACT)
        return jnp.concatenate([head, tail])


def factorize(information: Information) -> Factor:
    dense, band = information
    if band is None:
        lower = jnp.linalg.cholesky(dense)
        pivots = jnp.diagonal(lower) ** 2
    else:
        solved = _solve_band(band, band.border) if dense.size else band.border
        lower = jnp.linalg.cholesky(dense - jnp.matmul(band.border.T, solved, precision=_EXACT))
        pivots = jnp.concatenate([_pivots(band.diagonal, band.off_diagonal), jnp.diagonal(lower) ** 2])
        band = band._replace(border=solved)
    shares = pivots / jnp.abs(information.diagonal())
    return Factor(lower, band, jnp.where(jnp.isnan(shares), -1, shares).min())


@partial(compiled, quick=False)
def damped_factor(information: Information) -> tuple[Factor, Array]:
    """The factor of the information, with its diagonal raised if need be, and the share it rose by.

    This is Marquardt's damping, H + damping * diag(H). It starts at 0, and grows tenfold from the root of
    the machine's precision until every pivot is a hundred times its rounding error.
    """
    # An entry near 0 is raised as if it were a thousandth of the mean, or damping could never lift it.
    sizes = jnp.abs(information.diagonal())
    limits = jnp.finfo(sizes.dtype)
    sizes = jnp.maximum(sizes, 1e-3 * sizes.mean() + limits.tiny**0.5)
    least = limits.eps**0.5

    def attempt(carry: tuple[Factor, Array, Array, Array]) -> tuple[Factor, Array, Array, Array]:
        _, damping, was_firm, _ = carry
        factor = factorize(information.shifted(damping * sizes))
        firm = factor.firmness > 100 * limits.eps
        # Barely enough damping leaves a pivot near 0 and a huge step, so a success is doubled once.
        done = (firm & (was_firm | (damping <= least))) | ~(damping < 1 / least)
        following = jnp.where(firm, 2 * damping, jnp.maximum(10 * damping, least))
        return factor, jnp.where(done, damping, following), firm, done

    zero, no = jnp.zeros((), sizes.dtype), jnp.zeros((), bool)
    start = Factor(information.dense, information.band, zero), zero, no, no
    factor, damping, _, _ = jax.lax.while_loop(lambda carry: ~carry[3], attempt, start)
    return factor, damping


@compiled
def band_inverse_diagonal(band: Band) -> Array:
    """The diagonal of the inverse of the tridiagonal block, from its pivots in both directions."""
    forward = _pivots(band.diagonal, band.off_diagonal)
    backward = _pivots(band.diagonal[::-1], band.off_diagonal[::-1])[::-1]
    return 1 / (forward + backward - band.diagonal)


def _pivots(diagonal: Array, off_diagonal: Array) -> Array:
    def eliminate(previous: Array, entries: tuple[Array, Array]) -> tuple[Array, Array]:
        pivot = entries[0] - entries[1] ** 2 / previous
        return pivot, pivot

    return jax.lax.scan(eliminate, jnp.ones_like(diagonal[0]), (diagonal, jnp.pad(off_diagonal, (1, 0))))[1]


def _solve_band(band: Band, columns: Array) -> Array:
    below, above = jnp.pad(band.off_diagonal, (1, 0)), jnp.pad(band.off_diagonal, (0, 1))
    return jax.lax.linalg.tridiagonal_solve(below, band.diagonal, above, columns)
