"""Looking up each row's slot of a small table, and its transpose: summing rows into their slots.

A plain scatter adds a slot's rows one after another. In float32 that loses every term below the
running total's last place, so 30,000,000 rows come out wrong in the first digit. Here each block
of rows has a copy of the table to itself. A scatter then adds only a block's rows, and the copies
are added by a reduction, which XLA does in a tree.
"""

import jax
import jax.numpy as jnp
from jax import Array

_BLOCK_ROWS = 1024
_ROWS_PER_SLOT = 16  # At least, in a block, so that the copies are small beside the rows.


def look_up(table: Array, index: Array) -> Array:
    """table[index], for a table (slots, ...) and indices in range. Its gradient is `sum_into`."""
    count, places = _blocks(index, len(table), table.dtype)
    copies = jnp.tile(table, (count, *[1] * (table.ndim - 1)))
    return copies.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sum_into(values: Array, index: Array, size: int) -> Array:
    """The sums (size, ...) of values (rows, ...) by each row's slot."""
    count, places = _blocks(index, size, values.dtype)
    sums = jax.ops.segment_sum(values, places, count * size, mode="promise_in_bounds")
    return sums if places is index else sums.reshape(count, size, *values.shape[1:]).sum(0)


def pick(values: Array, index: Array) -> Array:
    """`look_up` along the last axis."""
    return jnp.moveaxis(look_up(jnp.moveaxis(values, -1, 0), index), 0, -1)


def sum_by(values: Array, index: Array, size: int) -> Array:
    """`sum_into` along the last axis."""
    return jnp.moveaxis(sum_into(jnp.moveaxis(values, -1, 0), index, size), 0, -1)


def _blocks(index: Array, size: int, dtype: jnp.dtype) -> tuple[int, Array]:
    """The number of copies of a table, and each row's place among them. float64 has digits to spare."""
    height = max(_BLOCK_ROWS, _ROWS_PER_SLOT * size)
    exact = not jnp.issubdtype(dtype, jnp.floating) or jnp.finfo(dtype).bits >= 64
    if exact or (isinstance(index.size, int) and index.size <= height):  # An exported function's size is a symbol.
        return 1, index
    block = jnp.arange(index.size, dtype=jnp.int32).reshape(index.shape) // height
    return (index.size + height - 1) // height, block * size + index.astype(jnp.int32)
