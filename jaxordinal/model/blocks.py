"""Design blocks: sets of columns, held in whatever form suits them.

The likelihood meets the shared and the scale columns only through the methods of `Block`. So a new
way to hold columns, such as a factor's codes, is a new class here, which `sources/packing.py` builds.
It also needs its own form in `Design`, its own part of `Basis` and of the rank check, and its size in
`bytes_in_row`: all of those take each column to be an array of numbers.
"""

from typing import Any, NamedTuple, Protocol

from jaxordinal.kernels.arrays import matmul
from jaxordinal.kernels.slots import sum_into


class Block(Protocol):
    """A matrix X of n rows and c columns. It must be a pytree whose arrays have the rows along their last axis."""

    @property
    def columns(self) -> Any:
        """X', (c, n), for the few uses that have no cheaper form."""

    def matvec(self, slopes: Any) -> Any:
        """X slopes, (n,)."""

    def rmatvec(self, values: Any) -> Any:
        """values X, (..., c), for values (n,) or (m, n)."""

    def gram(self, weights: Any, other: "Block") -> Any:
        """X' diag(weights) times the other block, (c, its columns)."""

    def rmatvec_by_slot(self, values: Any, slots: Any, count: int) -> Any:
        """`rmatvec` of values (m, n) over each slot's rows alone, (count, m, c)."""


class Dense(NamedTuple):
    """A `Block` that holds every number."""

    columns: Any

    def matvec(self, slopes: Any) -> Any:
        return matmul(slopes, self.columns)

    def rmatvec(self, values: Any) -> Any:
        return matmul(self.columns, values) if values.ndim == 1 else matmul(values, self.columns.T)

    def gram(self, weights: Any, other: Block) -> Any:
        return other.rmatvec(self.columns * weights[None])

    def rmatvec_by_slot(self, values: Any, slots: Any, count: int) -> Any:
        return sum_into(values.T[:, :, None] * self.columns.T[:, None], slots, count)
