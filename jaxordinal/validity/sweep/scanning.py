"""Evaluating every point of a grid, tile by tile."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxprs_in_params
from jax.tree_util import Partial

from jaxordinal.errors import DataError
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.control import matmul
from jaxordinal.runtime.devices import Devices, check_memory
from jaxordinal.runtime.tuning import rounded_up
from jaxordinal.validity.domains import Grid, Points
from jaxordinal.validity.proofs import gaps_of
from jaxordinal.validity.sweep.tiles import Half, halves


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
        self.map_axes = map_axes
        self.dtype = np.result_type(np.float32, *self.axes)
        self.width = sum(axis[0].size for axis in self.axes)
        if map_axes and not (len(map_axes) == 2 and len(set(map_axes) & set(range(len(self.axes)))) == 2):
            raise DataError(f"map_axes={map_axes} must be two different axes of a Grid, counted from 0.")
        cells = math.prod(self.shape[axis] for axis in map_axes)
        check_memory(f"A map of {cells:,} cells", 8 * cells, "Use fewer values on its two axes.")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def coordinates(self, indices: Any, start: int = 0) -> np.ndarray:
        """(n, columns) for the indices (axes, n) on the axes from `start`."""
        parts = [axis[index] for axis, index in zip(self.axes[start:], indices, strict=False)]
        return np.column_stack([np.zeros((indices.shape[1], 0), self.dtype), *parts]).astype(self.dtype)

    def points(self, found: Sequence[np.ndarray]) -> np.ndarray:
        return self.coordinates(np.array(found, int).reshape(len(found), len(self.axes)).T)


class Kernel(NamedTuple):
    """What evaluates a tile of points, as `_tile` does, and a bound on the temporaries that each point takes."""

    evaluate: Callable[..., Any]
    bytes_in_point: int


class Scan(NamedTuple):
    """Of some points: how many are invalid, the indices of the first of those, the worst, and the map.

    `worst` holds the gap, the indices and the pair.
    """

    n_invalid: int
    found: list[np.ndarray]
    worst: tuple[float, np.ndarray, int] | None
    gap_map: np.ndarray | None

    def joined(self, other: "Scan", first: int) -> "Scan":
        worsts = filter(None, (self.worst, other.worst))
        return Scan(
            self.n_invalid + other.n_invalid,
            sorted([*self.found, *other.found], key=tuple)[:first],
            min(worsts, key=lambda worst: (not np.isnan(worst[0]), worst[0], *worst[1]), default=None),
            None if self.gap_map is None or other.gap_map is None else np.minimum(self.gap_map, other.gap_map),
        )

    def moved(self, start: np.ndarray) -> "Scan":
        """From the indices of a block to those of its grid."""
        worst = self.worst and (self.worst[0], self.worst[1] + start, self.worst[2])
        return self._replace(found=[place + start for place in self.found], worst=worst)


def _tile_shape(kernel: Kernel, shape: tuple[int, ...], devices: Devices) -> tuple[int, int]:
    outer, inner = halves(shape)
    affordable = 2 ** max(devices.tuning.budget // kernel.bytes_in_point, 1).bit_length() // 2
    budget = min(devices.tuning.sweep_points, affordable)
    width = inner.tile_length(max(budget // outer.tile_length(2**8), 1), devices)
    return outer.tile_length(budget * devices.count // width), width


def scan_share(
    kernel: Kernel, scanned: PointSet, first: int, advance: Callable[[int], object], whole: tuple[int, ...] = ()
) -> Scan:
    """Of this host's points. Only summaries of a tile leave the device.

    Args:
        whole: for a block, the shape of the largest, whose compiled program it then shares.
    """
    whole, devices = whole or scanned.shape, scanned.devices
    split, (height, width) = len(halves(whole)[0].shape), _tile_shape(kernel, whole, devices)
    outer, inner = Half(scanned.shape[:split]), Half(scanned.shape[split:])
    gap_map = np.full([scanned.shape[axis] for axis in scanned.map_axes], np.inf) if scanned.map_axes else None
    n_invalid, found, worst = 0, list[np.ndarray](), None

    for rows, n_rows in outer.tiles(height):
        leading, wanted, candidates = scanned.coordinates(rows), first - len(found), list[np.ndarray]()
        for columns, n_columns in inner.tiles(width, devices):
            gaps, summary = kernel.evaluate(
                leading, devices.put(scanned.coordinates(columns, len(rows))), n_rows, n_columns
            )
            count, least, row, column, pair = jax.device_get(summary)
            n_invalid += int(count)
            if worst is None or (not least >= worst[0] and not np.isnan(worst[0])):
                worst = float(least), np.append(rows[:, row], columns[:, column]), int(pair)
            if wanted and count:
                places = np.asarray(_first_invalid(gaps, n_rows, n_columns, min(rounded_up(first), gaps.size)))
                down, across = np.divmod(places[: min(wanted, count)], width)
                fresh = np.vstack([rows[:, down], columns[:, across]]).T
                candidates = sorted([*candidates, *fresh], key=tuple)[:wanted]
            if gap_map is not None:
                _lower_map(gap_map, scanned.map_axes, gaps, rows, columns)
            advance(n_rows * n_columns)
        found += candidates
    return Scan(n_invalid, found, worst, gap_map)


def _lower_map(gap_map: np.ndarray, axes: tuple[int, ...], gaps: Array, rows: np.ndarray, columns: np.ndarray) -> None:
    """Take a tile's gaps into the map. A point's cell is a sum of two parts: one from its row, one from its column."""
    strides = np.zeros(len(rows) + len(columns), int)
    strides[list(axes)] = gap_map.shape[1], 1
    row_parts, row_codes = np.unique(strides[: len(rows)] @ rows, return_inverse=True)
    column_parts, column_codes = np.unique(strides[len(rows) :] @ columns, return_inverse=True)
    sizes = (2 ** (len(parts) - 1).bit_length() for parts in (row_parts, column_parts))
    least = np.asarray(_least_by_codes(gaps, row_codes, column_codes, *sizes))[: len(row_parts), : len(column_parts)]
    cells = row_parts[:, None] + column_parts
    gap_map.flat[cells] = np.minimum(gap_map.flat[cells], least)


@partial(compiled, static_argnums=(3, 4))
def _least_by_codes(gaps: Array, row_codes: Array, column_codes: Array, height: int, width: int) -> Array:
    def least(values: Array) -> Array:
        return jax.ops.segment_min(jax.ops.segment_min(values, row_codes, height).T, column_codes, width).T

    return jnp.where(least(jnp.where(jnp.isnan(gaps), 0, 1).astype(jnp.int8)) == 0, jnp.nan, least(gaps))


@partial(compiled, static_argnums=3)
def _first_invalid(gaps: Array, n_rows: Array, n_columns: Array, count: int) -> Array:
    return jnp.flatnonzero(_is_invalid(gaps, n_rows, n_columns), size=count)


def _is_invalid(gaps: Array, n_rows: Array, n_columns: Array) -> Array:
    """Of a tile whose rows and columns beyond these counts are padding."""
    real = (jnp.arange(gaps.shape[0]) < n_rows)[:, None] & (jnp.arange(gaps.shape[1]) < n_columns)[None]
    return real & ~(gaps >= 0)


def function_kernel(function: Callable[[Array], Array], scanned: PointSet) -> Kernel:
    """A pytree, such as a module, keeps its program. What a bare closure reads may have changed, so it does not."""
    leaves, layout = jax.tree.flatten(function)
    # A module's plain numbers are its settings, while those of a `Partial` are its arguments.
    traced = jax.Array | np.ndarray | np.generic | (float | int if isinstance(function, Partial) else jax.Array)
    settings = tuple(None if isinstance(leaf, traced) else leaf for leaf in leaves)
    if jax.tree_util.treedef_is_leaf(layout) or not all(isinstance(leaf, Hashable) for leaf in settings):
        size = _bytes_in_point(lambda point, _: gaps_of(function, point), None, scanned)
        return Kernel(jax.jit(partial(_tile, partial(gaps_of, function))), size)
    arrays = jax.device_put([leaf if isinstance(leaf, traced) else None for leaf in leaves])
    size = _bytes_in_point(lambda point, own: gaps_of(_rebuilt(layout, settings, own), point), arrays, scanned)
    return Kernel(partial(_pytree_tile, layout, settings, arrays), size)


def affine_kernel(at_zero: np.ndarray, tilt: np.ndarray) -> Kernel:
    return Kernel(partial(_affine_tile, at_zero, tilt), 16 * sum(tilt.shape))


def _bytes_in_point(gaps_at: Callable[[Array, Any], Array], arrays: Any, scanned: PointSet) -> int:
    """The size of every array that a further point makes a function compute, as if none were ever freed."""

    def size(jaxpr: Any) -> int:
        results = (
            result.aval for equation in jaxpr.eqns for result in equation.outvars if hasattr(result.aval, "size")
        )
        inner = (sub_jaxpr for equation in jaxpr.eqns for sub_jaxpr in jaxprs_in_params(equation.params))
        return sum(result.size * result.dtype.itemsize for result in results) + sum(map(size, inner))

    dtype = jax.dtypes.canonicalize_dtype(scanned.dtype)
    points = (jax.ShapeDtypeStruct((count, scanned.width), dtype) for count in (2, 3))
    two, three = (size(jax.make_jaxpr(jax.vmap(gaps_at, (0, None)))(some, arrays).jaxpr) for some in points)
    return three - two + 2 * scanned.width * scanned.dtype.itemsize


def _tile(
    gaps_at: Callable[[Array], Array], leading: Array, trailing: Array, n_rows: Array, n_columns: Array
) -> tuple[Array, tuple[Array, ...]]:
    """Each point's smallest gap, then the number of invalid points and the worst one's gap, place and pair."""

    def smallest(head: Array, tail: Array) -> Array:
        found = gaps_at(jnp.concatenate([head, tail]))
        return jnp.where(jnp.isnan(found).any(), jnp.nan, found.min())  # XLA's minimum of a large array may drop NaN.

    gaps = jax.vmap(jax.vmap(smallest, (None, 0)), (0, None))(leading, trailing)
    row, column = jnp.divmod(jnp.argmin(gaps), len(trailing))
    pair = jnp.argmin(gaps_at(jnp.concatenate([leading[row], trailing[column]])))
    return gaps, (_is_invalid(gaps, n_rows, n_columns).sum(), gaps[row, column], row, column, pair)


def _rebuilt(layout: Any, settings: Any, arrays: Any) -> Callable[[Array], Array]:
    return layout.unflatten(
        setting if array is None else array for setting, array in zip(settings, arrays, strict=True)
    )


@partial(compiled, static_argnums=(0, 1))
def _pytree_tile(layout: Any, settings: Any, arrays: Any, *tile: Array) -> tuple[Array, tuple[Array, ...]]:
    return _tile(partial(gaps_of, _rebuilt(layout, settings, arrays)), *tile)


@compiled
def _affine_tile(at_zero: Array, tilt: Array, *tile: Array) -> tuple[Array, tuple[Array, ...]]:
    return _tile(lambda point: at_zero - matmul(point.astype(tilt.dtype), tilt), *tile)
