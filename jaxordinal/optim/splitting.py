"""Steps towards the minima for several multiples of some `Norms` at once, which share one Hessian H.

Each step minimises a quadratic model plus the penalty by the alternating direction method of multipliers (Boyd and
others, Foundations and Trends in Machine Learning, 2011). With a copy z of the entries D x, and its multipliers y,

    x = x0 + (H + rho D'D)^-1 (D'(rho (z - D x0) - y) - gradient),
    z = the minimum of penalty(z) + rho |z - D x - y / rho|^2 / 2,
    y = y + rho (D x - z).

All multiples share that inverse, so a round is one matrix product. It has no line search and no guarantee. But y is
always a subgradient of the penalty at z, so `misses` tells exactly how far a point is from optimal.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import lapack

from jaxordinal.optim.information import Information, damped_factor
from jaxordinal.optim.norms import Norms
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.control import matmul

_RHO = 0.5  # Of the typical curvature.
_RELAXATION = 1.6
_MOST_ROUNDS, _SHARE_OF_STEP = 100, 0.003


class Iterates(NamedTuple):
    """x, z and y, each with a row for each multiple."""

    params: Any
    copies: Any
    multipliers: Any


class Splitting(NamedTuple):
    """Some norms, with the inverse of H + rho D'D on the device."""

    norms: Norms
    inverse: Array
    rho: float

    @classmethod
    def of(cls, norms: Norms, hessian: np.ndarray) -> "Splitting":
        rho = _RHO * float(np.median(np.abs(np.diag(hessian))))
        lower = damped_factor(Information(hessian + norms.hessian(np.full(len(norms.costs), rho), len(hessian))))[
            0
        ].lower
        half = lapack.dpotri(lower, lower=True)[0]
        return cls(norms, jnp.asarray(half + np.tril(half, -1).T), rho)

    def first(self, params: np.ndarray, gradients: np.ndarray) -> Iterates:
        """The multipliers start as those that balance the gradient, where one entry alone can."""
        norms, start = self.norms, self.norms.leading.shape[1]
        of_units = -gradients[:, start : start + len(norms.units)] / norms.units
        return Iterates(
            params, np.array([*map(norms.entries, params)]), np.pad(of_units, ((0, 0), (len(norms.leading), 0)))
        )

    def stepped(self, now: Iterates, gradients: np.ndarray, multiples: np.ndarray) -> Iterates:
        return jax.device_get(_stepped(self, now, gradients, multiples))

    def agreeing(self, params: np.ndarray, copies: np.ndarray) -> np.ndarray:
        """One point, moved to agree with its copy, whose zeros are exact."""
        norms, params, (count, start) = self.norms, params.copy(), self.norms.leading.shape
        params[start : start + len(norms.units)] = copies[count:] / norms.units
        return norms.projected(params, (copies == 0) & (norms.costs > 0))

    def misses(self, now: Iterates, gradients: np.ndarray) -> np.ndarray:
        """Of the conditions of optimality, in units of the parameters."""
        imbalance = gradients + self.norms.pulled_back(now.multipliers, gradients.shape[1])
        apart = np.array([*map(self.norms.entries, now.params)]) - now.copies
        return np.abs(np.hstack([imbalance * _RHO / self.rho, apart])).max(1)


@compiled
def _stepped(splitting: Splitting, now: Iterates, gradients: Array, multiples: Array) -> Iterates:
    (norms, inverse, rho), size = splitting, gradients.shape[1]
    entries_of, start = jax.vmap(norms.entries), now.params

    @jax.vmap
    def shrunk(pulls: Array, multiple: Array) -> Array:
        own = norms.times(multiple)
        return (pulls - own.clipped(pulls)) / (rho + own.ridges)

    def advance(carry: tuple[Iterates, Array, Array]) -> tuple[Iterates, Array, Array]:
        (_, copies, multipliers), rounds, _ = carry
        step = matmul(norms.pulled_back(rho * (copies - entries_of(start)) - multipliers, size) - gradients, inverse)
        entries = entries_of(start + step)
        pulls = multipliers + rho * (copies + _RELAXATION * (entries - copies))
        following = shrunk(pulls, multiples)
        unsettled = jnp.maximum(abs(following - copies), abs(entries - following)).max(1)
        again = (unsettled > _SHARE_OF_STEP * abs(step).max(1) + 1e-10).any() & (rounds < _MOST_ROUNDS)
        return Iterates(start + step, following, pulls - rho * following), rounds + 1, again

    return jax.lax.while_loop(lambda carry: carry[2], advance, (now, jnp.int32(0), jnp.array(True)))[0]
