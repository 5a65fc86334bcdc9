"""Design blocks: sets of columns, held in whatever form suits them.

The likelihood meets the shared and the scale columns only through the methods of `Block`. `sources/packing.py`
builds a `Dense` one, or for shared columns that are held as codes, a `Coded` one.
"""

from functools import reduce
from operator import add
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp

from jaxordinal.kernels.slots import look_up, sum_into
from jaxordinal.runtime.control import matmul


class Block(Protocol):
    """A matrix X of n rows and c columns. It must be a pytree."""

    @property
    def width(self) -> int:
        """c, also where blocks are stacked."""

    @property
    def columns(self) -> Any:
        """X', (c, n), for the few uses that have no cheaper form."""

    def take(self, rows: Any) -> "Block":
        """Some rows, on the host."""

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

    @property
    def width(self) -> int:
        return self.columns.shape[-2]

    def take(self, rows: Any) -> "Dense":
        return Dense(self.columns[:, rows])

    def matvec(self, slopes: Any) -> Any:
        return matmul(slopes, self.columns)

    def rmatvec(self, values: Any) -> Any:
        return matmul(self.columns, values) if values.ndim == 1 else matmul(values, self.columns.T)

    def gram(self, weights: Any, other: Block) -> Any:
        return other.rmatvec(self.columns * weights[None])

    def rmatvec_by_slot(self, values: Any, slots: Any, count: int) -> Any:
        return sum_into(values.T[:, :, None] * self.columns.T[:, None], slots, count)


class Sparse(NamedTuple):
    """The rows of a matrix Z that has too many columns for a Gram matrix. It is no `Block`, and only multiplies.

    Attributes:
        columns, values: (height, tiles), a few entries of one row in each tile. Without values, all are 1.
        rows: each tile's row. Without them, each row is one tile.
    """

    columns: Any
    values: Any = None
    rows: Any = None

    def times(self, vectors: Any, n_rows: int) -> Any:
        """Z vectors, (rows, width)."""
        terms = (self._weighted(look_up(vectors, columns), at) for at, columns in enumerate(self.columns))
        sums = reduce(add, terms)
        return sums if self.rows is None else sum_into(sums, self.rows, n_rows)

    def added_to(self, total: Any, by_row: Any) -> Any:
        """total + Z' by_row. It adds in place, so that a batch's cost does not follow the columns."""
        by_tile = by_row if self.rows is None else look_up(by_row, self.rows)
        for at, columns in enumerate(self.columns):
            places = jnp.asarray(total).at[columns]
            total = places.add(self._weighted(by_tile, at), mode="promise_in_bounds", wrap_negative_indices=False)
        return total

    def squared(self) -> "Sparse":
        """Entry by entry."""
        return self if self.values is None else self._replace(values=self.values**2)

    def _weighted(self, by_tile: Any, at: int) -> Any:
        return by_tile if self.values is None else self.values[at][:, None] * by_tile
