"""A scan of a function on a grid that evaluates only the blocks which its bounds leave undecided."""

import math
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxordinal.validity.bounds.cells import CellBounds
from jaxordinal.validity.bounds.interpreter import UnboundedOperation
from jaxordinal.validity.proofs import gaps_of
from jaxordinal.validity.sweep.scanning import Kernel, PointSet, Scan, scan_share

_WORTHWHILE = 2**36  # Bytes that a plain scan would compute. It takes about as long as the bounds take to compile.
_BLOCKS_IN_TILE = 4  # Smaller blocks are more often decided, and cost more calls.


def bounds_for(function: Callable[[Array], Array], kernel: Kernel, scanned: PointSet) -> CellBounds | None:
    """None if a plain scan is better, or the only way."""
    is_plain = scanned.map_axes or scanned.axes[0].ndim == 2 or scanned.devices.n_hosts > 1
    if is_plain or scanned.size * kernel.bytes_in_point < _WORTHWHILE:
        return None
    point = jax.ShapeDtypeStruct((scanned.width,), jax.dtypes.canonicalize_dtype(scanned.dtype))
    try:
        return bounds if (bounds := CellBounds(partial(gaps_of, function), point)).batch else None
    except UnboundedOperation:
        return None


def scan_blocks(
    bounds: CellBounds, kernel: Kernel, scanned: PointSet, first: int, advance: Callable[[int], object]
) -> Scan:
    """A block counts whole if it is all valid or all invalid, and cannot hold the smallest gap.

    Blocks have sides that are powers of two, and the one with the lowest bound is taken first.
    """
    shape, dtype = np.array(scanned.shape), jax.dtypes.canonicalize_dtype(scanned.dtype)
    axes = [axis.astype(dtype).astype(float) for axis in scanned.axes]
    levels = [2 ** np.ceil(np.log2(shape)).astype(int)]
    while math.prod(levels[-1].tolist()) > scanned.devices.tuning.sweep_points // _BLOCKS_IN_TILE:
        levels.append(levels[-1] >> (np.arange(len(shape)) == levels[-1].argmax()))

    def part(start: np.ndarray, sides: np.ndarray) -> PointSet:
        block = copy(scanned)
        block.axes = tuple(axis[at : at + side] for axis, at, side in zip(scanned.axes, start, sides, strict=True))
        return block

    def bounded(level: int, starts: np.ndarray) -> list[Any]:
        blocks = (
            [axis[at : at + side] for at in column]
            for axis, column, side in zip(axes, starts.T, levels[level], strict=True)
        )
        corners = np.array([[(values.min(), values.max()) for values in axis] for axis in blocks]).T
        lower, upper = bounds.span(*corners)
        return [(level, starts[at], lower[at], upper[at]) for at in np.argsort(-np.nan_to_num(lower, nan=-np.inf))]

    total, whole = Scan(0, [], None, None), tuple(levels[-1].tolist())
    pending, depth = bounded(0, np.zeros((1, len(shape)), int)), max(bounds.batch.bit_length() - 1, 1)
    while pending:
        level, start, lower, upper = pending.pop()
        block = part(start, levels[level])
        is_above_worst = total.worst is not None and (lower > total.worst[0] or np.isnan(total.worst[0]))
        if is_above_worst and (lower >= 0 or upper < 0):
            count = block.size * int(upper < 0)
            found = [np.array(_index(at, block.shape)) for at in range(min(first, count))]
            total = total.joined(Scan(count, found, None, None).moved(start), first)
            advance(block.size)
        elif level == len(levels) - 1:
            total = total.joined(scan_share(kernel, block, first, advance, whole).moved(start), first)
        else:
            # The last cuts come first, since a whole batch of the smallest blocks costs the same as a few.
            finer = level + ((len(levels) - 2 - level) % depth + 1)
            offsets = (np.arange(0, size, side) for size, side in zip(block.shape, levels[finer], strict=True))
            pending += bounded(finer, start + np.stack(np.meshgrid(*offsets), -1).reshape(-1, len(shape)))
    return total


def _index(position: int, shape: tuple[int, ...]) -> list[int]:
    """As `np.unravel_index`, for a block of any size."""
    return [position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
