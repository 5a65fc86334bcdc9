"""A Hessian whose leading block may be tridiagonal, and its factor.

The bordered form makes a model with thousands of thresholds cost their number, not its square.
"""

from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve

from jaxordinal.optim.knots import Knots
from jaxordinal.runtime.control import matmul, namespace, repeat

LARGEST_SMALL_SIZE = 64
"""With up to so many parameters, or with a band, an evaluation is handled in NumPy, which needs no compilation."""
_FIRM = 100  # Rounding errors, that a pivot must exceed to be surely positive.


class Band(NamedTuple):
    """A tridiagonal block of size a, and its coupling (a, b) to the dense block that follows.

    Attributes:
        knots: if the whole matrix is in their coordinates, and not in the parameters themselves. NumPy only.
    """

    diagonal: Any
    off_diagonal: Any
    border: Any
    knots: Knots | None = None

    @classmethod
    def zeros(cls, size: int, others: int, dtype: Any) -> "Band | None":
        """None if there is no such block."""
        return cls(np.zeros(size, dtype), np.zeros(size - 1, dtype), np.zeros((size, others), dtype)) if size else None


class Information(NamedTuple):
    """The symmetric matrix [[band, border], [border', dense]]."""

    dense: Any  # On the host or the device.
    band: Band | None = None

    def diagonal(self) -> Array:
        dense = self.dense.diagonal()
        return dense if self.band is None else namespace(dense).concatenate([self.band.diagonal, dense])

    def matrix(self) -> Any:
        """With any band written out."""
        if (band := self.band) is None:
            return self.dense
        xp = namespace(self.dense)
        leading = xp.diag(band.diagonal) + xp.diag(band.off_diagonal, 1) + xp.diag(band.off_diagonal, -1)
        return xp.block([[leading, band.border], [band.border.T, self.dense]])

    def between(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """left' H right, for directions of the parameters as columns. NumPy only."""
        if (band := self.band) is None:
            return left.T @ self.dense @ right
        if band.knots is not None:
            left, right = band.knots.to_coordinates(left), band.knots.to_coordinates(right)
        head, tail = np.split(right, [len(band.diagonal)])
        upper = band.diagonal[:, None] * head + band.border @ tail
        upper[1:] += band.off_diagonal[:, None] * head[:-1]
        upper[:-1] += band.off_diagonal[:, None] * head[1:]
        return left.T @ np.concatenate([upper, band.border.T @ head + self.dense @ tail])

    def times(self, vector: Any) -> Any:
        """H vector, where there are no knots."""
        if (band := self.band) is None:
            return matmul(self.dense, vector)
        xp, head, tail = namespace(vector), vector[: len(band.diagonal)], vector[len(band.diagonal) :]
        beside = xp.pad(band.off_diagonal * head[:-1], (1, 0)) + xp.pad(band.off_diagonal * head[1:], (0, 1))
        upper = band.diagonal * head + beside + matmul(band.border, tail)
        return xp.concatenate([upper, matmul(head, band.border) + matmul(self.dense, tail)])

    def shifted(self, amounts: Array) -> "Information":
        """The matrix with `amounts` added to its diagonal."""
        split = len(amounts) - len(self.dense)
        dense = self.dense + namespace(amounts).diag(amounts[split:])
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


class Factor(NamedTuple):
    """An information matrix, ready to be solved against.

    Attributes:
        lower: the Cholesky factor of the dense block, once the band is eliminated.
        band: the tridiagonal block, with its inverse applied to the border.
        firmness: the smallest pivot as a share of its diagonal entry. Not positive, or NaN,
            unless the matrix is positive definite.
    """

    lower: Any
    band: Band | None
    firmness: Any

    def solve(self, vector: Any) -> Any:
        if (band := self.band) is None:
            return _solve_dense(self.lower, vector)
        xp = namespace(self.lower)
        head, tail = xp.split(band.knots.pull_back(vector) if band.knots else vector, [len(band.diagonal)])
        tail = _solve_dense(self.lower, tail - matmul(head, band.border))
        solution = xp.concatenate([solve_band(band, head[:, None])[:, 0] - matmul(band.border, tail), tail])
        return band.knots.to_parameters(solution) if band.knots else solution


def factorize(information: Information) -> Factor:
    dense, band = information
    xp = namespace(dense)
    if band is None:
        lower = _cholesky(dense)
        pivots = lower.diagonal() ** 2
    else:
        solved = solve_band(band, band.border) if dense.size else band.border
        lower = _cholesky(dense - matmul(band.border.T, solved))
        pivots = xp.concatenate([band_pivots(band.diagonal, band.off_diagonal), lower.diagonal() ** 2])
        band = band._replace(border=solved)
    shares = pivots / abs(information.diagonal())
    return Factor(lower, band, xp.where(xp.isnan(shares), -1, shares).min())


def damped_factor(information: Information) -> tuple[Factor, Any]:
    """The factor of the information, with its diagonal raised if need be, and the share it rose by.

    This is Marquardt's damping, H + damping * diag(H). It starts at 0, and grows tenfold from the root of
    the machine's precision until every pivot is firm.
    """
    xp, limits = namespace(information.dense), np.finfo(information.dense.dtype)
    eps, least = float(limits.eps), float(limits.eps) ** 0.5
    if xp is np and (factor := factorize(information)).firmness > _FIRM * eps:
        return factor, limits.dtype.type(0)
    sizes = _damping_sizes(information)

    def attempt(carry: tuple[Any, Any]) -> tuple[tuple[Any, Any], tuple[Factor, Any], Any]:
        damping, was_firm = carry
        factor = factorize(information.shifted(damping * sizes))
        firm = factor.firmness > _FIRM * eps
        # Barely enough damping leaves a pivot near 0 and a huge step, so a success is doubled once.
        done = (firm & (was_firm | (damping <= least))) | ~(damping < 1 / least)
        return (xp.where(firm, 2 * damping, xp.maximum(10 * damping, least)), firm), (factor, damping), ~done

    return repeat(attempt, (np.zeros((), sizes.dtype), np.False_), traced=xp is not np)[1]


def firmed(information: Information) -> Information:
    """With the damping of `damped_factor`, and in any case with the least, so that a solve keeps half its digits."""
    least = float(np.finfo(information.dense.dtype).eps) ** 0.5
    return information.shifted((damped_factor(information)[1] + least) * _damping_sizes(information))


def _damping_sizes(information: Information) -> Any:
    """An entry near 0 is raised as if it were a thousandth of the mean, or damping could never lift it."""
    sizes = abs(information.diagonal())
    return namespace(sizes).maximum(sizes, 1e-3 * sizes.mean() + float(np.finfo(sizes.dtype).tiny) ** 0.5)


def _cholesky(matrix: Any) -> Any:
    """The lower factor, or NaN unless the matrix is positive definite."""
    if not isinstance(matrix, np.ndarray):
        return jnp.linalg.cholesky(matrix)
    lower, failure = _lapack().dpotrf(matrix, lower=True)
    return lower * np.nan if failure else lower


@cache
def _lapack() -> Any:
    from scipy.linalg import lapack  # Slow to import, and array users never need it.

    return lapack


def band_pivots(diagonal: Any, off_diagonal: Any) -> Any:
    """D of the tridiagonal matrix L D L'. Those after one that is not positive mean nothing."""
    if isinstance(diagonal, np.ndarray):
        return _lapack().dpttrf(diagonal, off_diagonal)[0]

    def eliminate(previous: Array, entries: tuple[Array, Array]) -> tuple[Array, Array]:
        pivot = entries[0] - entries[1] ** 2 / previous
        return pivot, pivot

    return jax.lax.scan(eliminate, jnp.ones_like(diagonal[0]), (diagonal, jnp.pad(off_diagonal, (1, 0))))[1]


def solve_band(band: Band, columns: Any) -> Any:
    """The inverse of the tridiagonal block times some columns."""
    if isinstance(band.diagonal, np.ndarray):
        pivots, multipliers, _ = _lapack().dpttrf(band.diagonal, band.off_diagonal)
        return _lapack().dpttrs(pivots, multipliers, columns)[0]
    below, above = jnp.pad(band.off_diagonal, (1, 0)), jnp.pad(band.off_diagonal, (0, 1))
    return jax.lax.linalg.tridiagonal_solve(below, band.diagonal, above, columns)


def _solve_dense(lower: Any, vector: Any) -> Any:
    if not isinstance(lower, np.ndarray):
        return cho_solve((lower, True), vector)
    return _lapack().dpotrs(lower, vector, lower=True)[0] if lower.size else vector
