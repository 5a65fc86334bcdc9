"""Counting the invalid points of a grid on which every gap is a sum over the axes.

There a gap is outer[a] + inner[b], so the b that make it negative are a prefix of `inner` in
sorted order. With every prefix stored as a bit set, the invalid points of row a are the union of
one prefix for each pair: an exact count that handles 32 points in an operation.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxordinal.runtime.devices import AXIS, Devices
from jaxordinal.validity.sweep.tiles import halves

_TABLE_WORDS = 2**25


def count_invalid(
    tables: Sequence[np.ndarray], first: int, advance: Callable[[int], object], devices: Devices
) -> tuple[int, list[np.ndarray]]:
    """Of this host's rows: the number of invalid points, and the indices of the `first` of them.

    Args:
        tables: for each axis, its finite share (pairs, length) of every gap.
    """
    outer, inner = halves([table.shape[1] for table in tables])
    leading, trailing = tables[: len(outer.shape)], tables[len(outer.shape) :]
    height, width = devices.tuning.counting_tile
    while len(tables[0]) * width**2 // 32 > _TABLE_WORDS:
        width //= 2
    height, width = outer.tile_length(height, devices), max(inner.tile_length(width), 32)

    total, found = 0, list[np.ndarray]()
    for rows, n_rows in outer.tiles(height, devices):
        row_shares = _shares(leading, rows, n_rows)
        with jax.enable_x64(True):
            on_device, counts = (
                devices.put(row_shares, PartitionSpec(None, AXIS)),
                devices.put(np.zeros(height, np.int64)),
            )
            for columns, n_columns in inner.tiles(width):
                counts = _count_tile(counts, on_device, _shares(trailing, columns, n_columns))
                advance(n_rows * n_columns)
            counts = np.asarray(counts)
        total += int(counts.sum())
        for row in np.flatnonzero(counts)[: max(first - len(found), 0)]:
            for columns, n_columns in inner.tiles(inner.tile_length(2**16)):
                if len(found) >= first:
                    break
                invalid = (row_shares[:, row, None] + _shares(trailing, columns, n_columns) < 0).any(0)
                found += [np.append(rows[:, row], column) for column in columns.T[invalid][: first - len(found)]]
    return total, found


def smallest_gaps(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Each pair's minimum, summed in the order of the count, so that the two agree on a tie."""
    split = len(halves([table.shape[1] for table in tables])[0].shape)
    least = [table.min(1) for table in tables]
    return functools.reduce(np.add, least[:split]) + functools.reduce(np.add, least[split:])


def _shares(tables: Sequence[np.ndarray], indices: np.ndarray, count: int) -> np.ndarray:
    shares = functools.reduce(np.add, (table.take(at, axis=1) for table, at in zip(tables, indices, strict=True)))
    shares[:, count:] = np.inf  # Padding is never invalid.
    return shares


@jax.jit
def _count_tile(counts: Array, outer: Array, inner: Array) -> Array:
    width = inner.shape[1]
    order = jnp.argsort(inner, axis=1).astype(jnp.uint32)
    words = jnp.arange(width // 32, dtype=jnp.uint32)[None, None]
    bits = jnp.where(order[..., None] // 32 == words, jnp.uint32(1) << (order[..., None] % 32), 0)
    prefixes = jnp.pad(jnp.cumsum(bits, axis=1), ((0, 0), (1, 0), (0, 0)))
    ranks = jax.vmap(jnp.searchsorted)(jnp.take_along_axis(inner, order, axis=1), -outer)
    # Unrolled over the pairs, the look-ups fuse into the count and are never stored.
    chosen = (table.at[rank].get(mode="promise_in_bounds") for table, rank in zip(prefixes, ranks, strict=True))
    invalid = functools.reduce(operator.or_, chosen)
    return counts + jax.lax.population_count(invalid).sum(1, dtype=jnp.uint32).astype(counts.dtype)
