"""Evaluating every point of a grid, tile by tile."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.errors import DataError
from jaxordinal.kernels.arrays import as_floats, matmul
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.devices import Devices, check_memory
from jaxordinal.validity.domains import Grid, Points
from jaxordinal.validity.sweep.tiles import halves


class PointSet:
    """A grid, or points as a grid of one axis whose values are rows, and the devices that share them."""

    def __init__(self, domain: object, map_axes: tuple[int, ...], devices: Devices) -> None:
        self.devices = devices
        if isinstance(domain, Grid):
            self.axes = domain.axes
        elif isinstance(domain, Points):
            self.axes = (np.asarray(domain.x),)
            if self.axes[0].ndim != 2 or not len(self.axes[0]):
                raise DataError(f"Points must have shape (n, p) with n > 0, not {self.axes[0].shape}.")
        else:
            raise DataError(f"sweep takes a Grid or Points, not {type(domain).__name__}. A Box is for certify.")
        self.shape = tuple(len(axis) for axis in self.axes)
        self.size, self.map_axes = math.prod(self.shape), map_axes
        self.dtype = np.result_type(np.float32, *self.axes)
        self.width = sum(axis[0].size for axis in self.axes)
        if map_axes and not (len(map_axes) == 2 and len(set(map_axes) & set(range(len(self.axes)))) == 2):
            raise DataError(f"map_axes={map_axes} must be two different axes of a Grid, counted from 0.")
        cells = math.prod(self.shape[axis] for axis in map_axes)
        check_memory(f"A map of {cells:,} cells", 8 * cells, "Use fewer values on its two axes.")

    def coordinates(self, indices: Any, start: int = 0) -> np.ndarray:
        """(n, columns) for the indices (axes, n) on the axes from `start`."""
        parts = [axis[index] for axis, index in zip(self.axes[start:], indices, strict=False)]
        return np.column_stack([np.zeros((indices.shape[1], 0), self.dtype), *parts]).astype(self.dtype)

    def earliest(self, found: Sequence[Sequence[np.ndarray]], count: int) -> np.ndarray:
        """The first points in row-major order, among those that each host found."""
        return self.points(sorted(chain(*found), key=tuple)[:count])

    def points(self, found: Sequence[np.ndarray]) -> np.ndarray:
        return self.coordinates(np.array(found, int).reshape(len(found), len(self.axes)).T)


def scan_share(kernel: Callable[..., Any], scanned: PointSet, first: int, advance: Callable[[int], object]) -> Any:
    """Of this host's points: how many are invalid, the `first` of those, the worst, and the map.

    Only a summary of a tile leaves the device unless more is wanted.
    """
    (outer, inner), devices = halves(scanned.shape), scanned.devices
    budget = devices.tuning.sweep_points
    width = inner.tile_length(max(budget // outer.tile_length(2**8), 1), devices)
    height = outer.tile_length(budget * devices.count // width)
    gap_map = np.full([scanned.shape[axis] for axis in scanned.map_axes], np.inf) if scanned.map_axes else None
    n_invalid, found, worst = 0, list[np.ndarray](), None

    for rows, n_rows in outer.tiles(height):
        leading, wanted, candidates = scanned.coordinates(rows), first - len(found), list[np.ndarray]()
        for columns, n_columns in inner.tiles(width, devices):
            gaps, summary = kernel(leading, devices.put(scanned.coordinates(columns, len(rows))), n_rows, n_columns)
            count, least, row, column, pair = jax.device_get(summary)
            n_invalid += int(count)
            if worst is None or (not least >= worst[0] and not np.isnan(worst[0])):
                worst = float(least), np.append(rows[:, row], columns[:, column]), int(pair)
            if wanted and count:
                down, across = (at[:wanted] for at in np.nonzero(~(np.asarray(gaps)[:n_rows, :n_columns] >= 0)))
                fresh = np.vstack([rows[:, down], columns[:, across]]).T
                candidates = sorted([*candidates, *fresh], key=tuple)[:wanted]
            if gap_map is not None:
                indices = [*rows[:, :, None], *columns[:, None]]
                cells = indices[scanned.map_axes[0]] * gap_map.shape[1] + indices[scanned.map_axes[1]]
                with np.errstate(invalid="ignore"):
                    np.minimum.at(
                        gap_map.ravel(), np.broadcast_to(cells, gaps.shape).ravel(), np.asarray(gaps, float).ravel()
                    )
            advance(n_rows * n_columns)
        found += candidates
    return n_invalid, found, worst, gap_map


def function_kernel(function: Callable[[Array], Array]) -> Callable[..., Any]:
    """What a closure reads may have changed, so only a pytree's program is kept."""
    if isinstance(function, jax.tree_util.Partial):
        return partial(_function_tile, jax.device_put(function))
    return jax.jit(partial(_tile, partial(_gaps_of, function)))


def _tile(
    gaps_at: Callable[[Array], Array], leading: Array, trailing: Array, n_rows: Array, n_columns: Array
) -> tuple[Array, tuple[Array, ...]]:
    """Each point's smallest gap, then the number of invalid points and the worst one's gap, place and pair."""

    def smallest(head: Array, tail: Array) -> Array:
        return gaps_at(jnp.concatenate([head, tail])).min()

    gaps = jax.vmap(jax.vmap(smallest, (None, 0)), (0, None))(leading, trailing)
    real = (jnp.arange(len(leading)) < n_rows)[:, None] & (jnp.arange(len(trailing)) < n_columns)[None]
    row, column = jnp.divmod(jnp.argmin(gaps), len(trailing))
    pair = jnp.argmin(gaps_at(jnp.concatenate([leading[row], trailing[column]])))
    return gaps, ((real & ~(gaps >= 0)).sum(), gaps[row, column], row, column, pair)


def _gaps_of(function: Callable[[Array], Array], point: Array) -> Array:
    (eta,) = as_floats(function(point))
    if eta.ndim != 1 or len(eta) < 2:
        raise DataError(f"The function must give one point's K - 1 >= 2 cumulative logits, not shape {eta.shape}.")
    return jnp.diff(eta)


@compiled
def _function_tile(function: Callable[[Array], Array], *tile: Array) -> tuple[Array, tuple[Array, ...]]:
    return _tile(partial(_gaps_of, function), *tile)


@compiled
def affine_tile(at_zero: Array, tilt: Array, *tile: Array) -> tuple[Array, tuple[Array, ...]]:
    return _tile(lambda point: at_zero - matmul(point.astype(tilt.dtype), tilt), *tile)
