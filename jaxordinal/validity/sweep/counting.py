"""Exact counts of the invalid points of linear models on a grid, which visit few of the points.

A block on which no gap is negative, or one always is, counts whole. Elsewhere a gap is outer[a] + inner[b], so the b
that make it negative are a prefix of `inner` in sorted order, whose length is the *rank* of row a. Where only one gap
crosses a row, that is its count. Where several do, it is the size of the union of their prefixes, which bit sets give.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.control import namespace
from jaxordinal.runtime.devices import AXIS, Devices
from jaxordinal.validity.sweep.sums import Sums, valid_stretches
from jaxordinal.validity.sweep.tiles import Half

_MOST_SHARES = 2**22  # Numbers in the shares of one half.
_SHARES_AT_ONCE = 2**18  # Of many models, so that they stay in the cache.
_SHORTEST_CUT = 16  # Halving a shorter axis seldom decides a block.
_HOST_POINTS = 2**26  # Fewer are counted before a device would have begun.
_HOST_WIDTH = 2**10
_TABLE_WORDS = 2**24

Advance = Callable[[int], object]


def count_invalid(sums: Sums, pairs: int, advance: Advance, devices: Devices) -> np.ndarray:
    """This host's part of each model's count. `sums` holds the models' gaps in turn."""
    crosses, everywhere = (sums.at(sums.corners(sign)).reshape(-1, pairs) < 0 for sign in (1, -1))
    counts = np.zeros(len(crosses), np.int64 if sums.size < 2**63 else object)
    counts[everywhere.any(1)] = sums.size * (devices.host == 0)
    crosses &= ~everywhere.any(1, keepdims=True)
    models = np.flatnonzero(crosses.any(1))
    advance((len(counts) - len(models)) * sums.size // devices.n_hosts)

    def undecided(some: np.ndarray) -> Sums:
        return sums.only((some[:, None] * pairs + np.arange(pairs))[crosses[some]])

    if not _is_small(sums, pairs, devices):
        for model in models:
            counts[model] = _count_by_blocks(undecided(np.array([model])), advance, devices)
        return counts
    step = max(_SHARES_AT_ONCE // (_longest_shares(sums) * pairs), 1)
    for some in (models[start : start + step] for start in range(0, len(models), step)):
        counts[some] = _count_rows(undecided(some), np.cumsum([0, *crosses[some[:-1]].sum(1)]), devices)
        advance(len(some) * sums.size // devices.n_hosts)
    return counts


def _is_line(sums: Sums) -> bool:
    """Whether the inner half is one axis, which is so long that its shares are better left unmade."""
    return len(sums.inner) == 1 and sums.size_of(sums.inner) > 2 * sums.size_of(sums.outer)


def _longest_shares(sums: Sums) -> int:
    return max(sums.size_of(sums.outer), 1 if _is_line(sums) else sums.size_of(sums.inner))


def _is_small(sums: Sums, pairs: int, devices: Devices) -> bool:
    """Whether a block that so many gaps cross is best counted without another cut."""
    if _longest_shares(sums) * pairs > _MOST_SHARES and _longest_shares(sums) > 1:
        return False
    is_coarse = max(map(len, sums.axes)) < _SHORTEST_CUT
    return pairs == 1 or _is_line(sums) or is_coarse or sums.size <= devices.tuning.counting_points


def _count_by_blocks(sums: Sums, advance: Advance, devices: Devices) -> int:
    total, blocks = 0, [sums]
    while blocks:
        block = blocks.pop()
        block = block.only(block.at(block.corners()) < 0)
        if (block.at(block.corners(-1)) < 0).any():
            total += block.size * (devices.host == 0)
        elif (pairs := len(block.at_zero)) and _is_small(block, pairs, devices):
            total += int(_count_rows(block, np.zeros(1, int), devices)[0])
        elif pairs:
            # The halves stay alike in size, and the cut goes where the gaps vary most.
            half = max(block.outer, block.inner, key=block.size_of)
            axis = max(half, key=lambda at: (np.ptp(block.axes[at]) * abs(block.tilt[at]).sum(), len(block.axes[at])))
            blocks += [block.with_axis(axis, values) for values in np.array_split(block.axes[axis], 2)]
            continue
        advance(block.size // devices.n_hosts)
    return total


def _count_rows(sums: Sums, starts: np.ndarray, devices: Devices) -> np.ndarray:
    """For this host's rows, and the models whose gaps begin at `starts`."""
    outer, width = sums.outer_shares()[:, devices.host :: devices.n_hosts], sums.size_of(sums.inner)
    if _is_line(sums):
        first, last = valid_stretches(outer, sums.tilt[sums.inner[0]], sums.axes[sums.inner[0]], starts)
        return (width - (last - first)).sum(1)
    inner, ends = sums.inner_shares(), np.append(starts[1:], len(outer))
    wanted = -outer
    alone = starts[ends - starts == 1]
    wanted[alone] = np.sort(wanted[alone], axis=1)  # A search in order is several times as fast.
    ranks = np.array([*map(np.ndarray.searchsorted, np.sort(inner, axis=1), wanted)])
    counts = ranks[starts].sum(1)
    for model in np.flatnonzero(ends - starts > 1):
        own = slice(starts[model], ends[model])
        longest = ranks[own].max(0)
        is_mixed = (ranks[own].sum(0) > longest) & (longest < width)
        counts[model] = longest[~is_mixed].sum()
        if is_mixed.any():
            counts[model] += _count_unions(outer[own, is_mixed], inner[own], devices)
    return counts


def _count_unions(outer: np.ndarray, inner: np.ndarray, devices: Devices) -> int:
    always, sometimes = ((inner + end(outer, axis=1, keepdims=True) < 0).any(0) for end in (np.max, np.min))
    total, inner = outer.shape[1] * int(always.sum()), inner[:, sometimes & ~always]
    rows, columns = Half(outer.shape[1:]), Half(inner.shape[1:])
    if rows.size * columns.size < _HOST_POINTS:
        tiles = (inner[:, at : at + _HOST_WIDTH] for at in range(0, columns.size, _HOST_WIDTH))
        return total + sum(int(_union_size(outer, tile)) for tile in tiles)
    height, width = devices.tuning.counting_tile
    while len(outer) * width**2 // 64 > _TABLE_WORDS:
        width //= 2
    height, width = rows.tile_length(height, devices), columns.tile_length(width)
    with jax.enable_x64(True):
        for top in range(0, rows.size, height):
            on_device = devices.put(_tile(outer, top, height), PartitionSpec(None, AXIS))
            sizes = [_device_union_size(on_device, _tile(inner, at, width)) for at in range(0, columns.size, width)]
            total += int(sum(jax.device_get(sizes)))
    return total


def _tile(shares: np.ndarray, start: int, length: int) -> np.ndarray:
    part = shares[:, start : start + length]
    return np.pad(part, ((0, 0), (0, length - part.shape[1])), constant_values=np.inf)  # Padding is never invalid.


def _union_size(outer: Any, inner: Any) -> Any:
    """How many (a, b) have a gap below 0, for shares (pairs, a) and (pairs, b). NumPy or JAX."""
    xp = namespace(outer)
    columns = np.arange(inner.shape[1])
    bits = np.zeros((len(columns) + 1, -(-len(columns) // 64)), np.uint64)
    bits[columns, columns // 64] = np.uint64(1) << (columns % 64).astype(np.uint64)

    def invalid(rows: Any, shares: Any) -> Any:
        order = xp.argsort(shares)
        prefixes = xp.cumsum(xp.take(bits, xp.append(len(columns), order), axis=0), axis=0)
        return xp.take(prefixes, xp.searchsorted(shares[order], -rows), axis=0, mode="clip")

    # Unrolled over the pairs, XLA fuses the look-ups into the count, and never stores them.
    return xp.bitwise_count(reduce(operator.or_, map(invalid, outer, inner))).sum(1, dtype=xp.uint32).sum(dtype=int)


_device_union_size = compiled(_union_size, quick=False)
