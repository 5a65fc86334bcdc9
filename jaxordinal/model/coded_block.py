"""The `Block` of a design with coded columns: a few dense ones, and a few entries a row for all the others."""

from functools import reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxordinal.kernels.arrays import short_sum
from jaxordinal.kernels.slots import look_up, sum_into
from jaxordinal.model.blocks import Block, Dense
from jaxordinal.runtime.control import matmul


class Coded(NamedTuple):
    """The matrix (Z - 1 shift') rotation. Centring or rotating Z itself would fill it in.

    Attributes:
        dense, places: (d, n) and (d,), the plain columns of Z and where they lie among all.
        codes, values: (slots, n), each row's other entries.
    """

    dense: Any
    places: Any
    codes: Any
    values: Any
    shift: Any
    rotation: Any = None

    @property
    def width(self) -> int:
        return self.shift.shape[-1]

    @property
    def columns(self) -> Any:
        rows = jnp.broadcast_to(jnp.arange(self.codes.shape[1]), self.codes.shape)
        whole = jnp.zeros((self.width, rows.shape[1])).at[self.codes, rows].add(self.values)
        return self._rotated((whole.at[self.places].set(self.dense) - self.shift[:, None]).T).T

    def take(self, rows: Any) -> "Coded":
        return self._replace(dense=self.dense[:, rows], codes=self.codes[:, rows], values=self.values[:, rows])

    def matvec(self, slopes: Any) -> Any:
        slopes = slopes if self.rotation is None else matmul(self.rotation, slopes)
        coded = short_sum(self.values * look_up(slopes, self.codes))
        return matmul(slopes[self.places], self.dense) + coded - matmul(self.shift, slopes)

    def rmatvec(self, values: Any) -> Any:
        lines = jnp.atleast_2d(values)
        sums = self._uncentred(lines) - jnp.outer(lines.sum(1), self.shift)
        return self._rotated(sums).reshape(*values.shape[:-1], self.width)

    def gram(self, weights: Any, other: Block) -> Any:
        if other is not self:
            return self.rmatvec(other.columns * weights[None]).T

        def add_slot(total: Any, slot: tuple[Any, Any]) -> tuple[Any, None]:
            places = total.at[slot[0][None] * self.width + self.codes]
            return places.add((weights * slot[1])[None] * self.values, mode="promise_in_bounds"), None

        coded = jax.lax.scan(add_slot, jnp.zeros(self.width**2), (self.codes, self.values))[0]
        across = self._uncentred(jnp.concatenate([weights[None], self.dense * weights[None]]))
        whole = (
            coded.reshape(self.width, self.width).at[self.places].set(across[1:]).at[:, self.places].set(across[1:].T)
        )
        half = across[0] - weights.sum() * self.shift / 2
        return self._rotated(self._rotated(whole - jnp.outer(half, self.shift) - jnp.outer(self.shift, half)).T)

    def rmatvec_by_slot(self, values: Any, slots: Any, count: int) -> Any:
        sums = jnp.zeros((count, self.width, len(values)))
        for codes, entries in zip(self.codes, self.values, strict=True):
            sums = sums.at[slots, codes].add(entries[:, None] * values.T, mode="promise_in_bounds")
        sums = sums.mT.at[..., self.places].set(Dense(self.dense).rmatvec_by_slot(values, slots, count))
        return self._rotated(sums - sum_into(values.T, slots, count)[..., None] * self.shift[None, None])

    def _uncentred(self, lines: Any) -> Any:
        """lines Z, (m, width)."""
        slots = zip(self.codes, self.values, strict=True)
        coded = reduce(add, (sum_into(values[:, None] * lines.T, codes, self.width) for codes, values in slots))
        return coded.at[self.places].set(matmul(self.dense, lines.T)).T

    def _rotated(self, lines: Any) -> Any:
        return lines if self.rotation is None else matmul(lines, self.rotation)
