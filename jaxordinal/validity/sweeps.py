"""Scans of a grid or of many points for crossing curves, in memory that does not grow with their number."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxordinal.devices import Devices, digest, on_cpu
from jaxordinal.errors import DataError, check_count
from jaxordinal.kernels.arrays import as_floats, matmul
from jaxordinal.programs import compiled, trim
from jaxordinal.progress import progress_bar
from jaxordinal.validity.certificates import gap_coefficients
from jaxordinal.validity.counting import count_invalid, smallest_gaps
from jaxordinal.validity.domains import Grid, Points
from jaxordinal.validity.tiles import halves

_CPU_TILE, _ACCELERATOR_TILE = 2**16, 2**22
_SHORTEST_HALF = 32  # below this, bit sets cost more to build than they save


@dataclass(frozen=True)
class Sweep:
    """What a scan found. A point with a NaN gap counts as invalid.

    Attributes:
        min_gap, worst_point, pair: as in a `Certificate`.
        invalid_points: (up to `first`, p), in row-major order.
        gap_map: for each pair of values on the two `map_axes`, the smallest gap over all other axes.
        map_values: the values on those two axes.
        map_names: their names.
    """

    min_gap: float
    worst_point: np.ndarray
    pair: int
    n_points: int
    n_invalid: int
    invalid_points: np.ndarray
    gap_map: np.ndarray | None = None
    map_values: tuple[np.ndarray, ...] = ()
    map_names: tuple[str, ...] = ()

    @property
    def valid(self) -> bool:
        return self.n_invalid == 0


def sweep(
    thresholds: Any,
    slopes: Any = None,
    grid: Grid | Points | None = None,
    *,
    first: int = 0,
    map_axes: Sequence[int] = (),
    progress: bool = True,
    mesh: Mesh | None = None,
) -> Sweep:
    """Check every point of a `Grid` or of `Points`. It is driven from Python, so not for use under `jit`.

    Call it as `sweep(thresholds, slopes, grid)`, which works in float64, or as `sweep(function, grid)`
    for any JAX function from one point (p,) to its cumulative logits (K - 1,).

    Args:
        first: how many invalid points to return.
        map_axes: two axes of a grid, over which to map the smallest gap.
        progress: whether a long scan shows a progress bar.
        mesh: devices to shard the points over. If it spans hosts, each must make the same call.

    >>> result = sweep([-1.0, 1.0], [[1.0, -1.0]], Grid([-3, -2, -1, 0, 1]), first=5)
    >>> result.n_invalid, result.min_gap, result.invalid_points.tolist()
    (2, -4.0, [[-3.0], [-2.0]])
    """
    function = thresholds if callable(thresholds) else None
    source = _Source(slopes if function and grid is None else grid, tuple(map_axes), Devices(mesh))
    check_count("first", first)
    trim()
    given = [*source.axes, *([] if function else [thresholds, slopes])]
    with (
        progress_bar("sweep", "points", progress, total=source.size // source.devices.n_hosts) as bar,
        jax.set_mesh(None),
    ):
        source.devices.agree("sweeps", lambda: (first, source.map_axes, digest(given)), "Pass each the same arguments.")
        if isinstance(function, jax.tree_util.Partial):
            result = _scan(partial(_function_tile, jax.device_put(function)), source, first, bar.update)
        elif function:  # what a closure reads may have changed, so it is compiled anew
            result = _scan(jax.jit(partial(_tile, partial(_gaps_of, function))), source, first, bar.update)
        else:
            result = _sweep_affine(thresholds, slopes, source, first, bar.update)
    values = tuple(source.axes[axis] for axis in source.map_axes)
    return replace(result, map_values=values, map_names=tuple(f"x[{axis}]" for axis in source.map_axes))


class _Source:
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

    def coordinates(self, indices: Any, start: int = 0) -> np.ndarray:
        """(n, columns) for the indices (axes, n) on the axes from `start`."""
        parts = [axis[index] for axis, index in zip(self.axes[start:], indices, strict=False)]
        return np.column_stack([np.zeros((indices.shape[1], 0), self.dtype), *parts]).astype(self.dtype)

    def earliest(self, found: Sequence[Sequence[np.ndarray]], count: int) -> np.ndarray:
        """The first points in row-major order, among those that each host found."""
        return self.points(sorted(chain(*found), key=tuple)[:count])

    def points(self, found: Sequence[np.ndarray]) -> np.ndarray:
        return self.coordinates(np.array(found, int).reshape(len(found), len(self.axes)).T)


def _sweep_affine(thresholds: Any, slopes: Any, source: _Source, first: int, advance: Callable[[int], object]) -> Sweep:
    with jax.enable_x64(True):
        at_zero, tilt = jax.device_get(_gap_coefficients(np.asarray(thresholds, float), np.asarray(slopes, float)))
        if len(tilt) != source.width:
            raise DataError(f"The model has {len(tilt)} slopes, but the points have {source.width} columns.")
        if min(half.size for half in halves(source.shape)) < _SHORTEST_HALF or not np.isfinite(at_zero).all():
            result = _scan(partial(_affine_tile, at_zero, tilt), source, first, advance)
            return replace(result, pair=result.pair - (len(thresholds) == 1))

    tables = [-np.outer(row, axis) for row, axis in zip(tilt, source.axes, strict=True)]
    tables[0] += at_zero[:, None]
    counts, found = zip(
        *source.devices.share(lambda: count_invalid(tables, first, advance, source.devices)), strict=True
    )
    gaps = smallest_gaps(tables)
    pair = int(gaps.argmin())
    worst = source.points([np.array([table[pair].argmin() for table in tables])])[0]
    gap_map = None
    if source.map_axes:
        down, across = (tables[axis] for axis in source.map_axes)
        rest = sum((t.min(1) for axis, t in enumerate(tables) if axis not in source.map_axes), np.zeros_like(gaps))
        gap_map = ((down + rest[:, None])[:, :, None] + across[:, None]).min(0)
    return Sweep(float(gaps[pair]), worst, pair, source.size, sum(counts), source.earliest(found, first), gap_map)


def _scan(kernel: Callable[..., Any], source: _Source, first: int, advance: Callable[[int], object]) -> Sweep:
    hosts = source.devices.share(lambda: _scan_share(kernel, source, first, advance))
    counts, found, worsts, maps = zip(*hosts, strict=True)
    gap, place, pair = min(filter(None, worsts), key=lambda worst: np.nan_to_num(worst[0], nan=-np.inf))
    gap_map = np.min(maps, axis=0) if source.map_axes else None
    return Sweep(gap, source.points([place])[0], pair, source.size, sum(counts), source.earliest(found, first), gap_map)


def _scan_share(kernel: Callable[..., Any], source: _Source, first: int, advance: Callable[[int], object]) -> Any:
    """Evaluate this host's points, tile by tile. Only a summary of a tile leaves the device unless more is wanted."""
    (outer, inner), devices = halves(source.shape), source.devices
    budget = _CPU_TILE if on_cpu() else _ACCELERATOR_TILE
    width = inner.tile_length(max(budget // outer.tile_length(2**8), 1), devices)
    height = outer.tile_length(budget * devices.count // width)
    gap_map = np.full([source.shape[axis] for axis in source.map_axes], np.inf) if source.map_axes else None
    n_invalid, found, worst = 0, list[np.ndarray](), None

    for rows, n_rows in outer.tiles(height):
        leading, wanted, candidates = source.coordinates(rows), first - len(found), list[np.ndarray]()
        for columns, n_columns in inner.tiles(width, devices):
            gaps, summary = kernel(leading, devices.put(source.coordinates(columns, len(rows))), n_rows, n_columns)
            count, least, row, column, pair = jax.device_get(summary)
            n_invalid += int(count)
            if worst is None or (not least >= worst[0] and not np.isnan(worst[0])):
                worst = float(least), np.append(rows[:, row], columns[:, column]), int(pair)
            if wanted and count:
                down, across = (at[:wanted] for at in np.nonzero(~(np.asarray(gaps)[:n_rows, :n_columns] >= 0)))
                candidates = sorted([*candidates, *np.vstack([rows[:, down], columns[:, across]]).T], key=tuple)[
                    :wanted
                ]
            if gap_map is not None:
                indices = [*rows[:, :, None], *columns[:, None]]
                cells = indices[source.map_axes[0]] * gap_map.shape[1] + indices[source.map_axes[1]]
                with np.errstate(invalid="ignore"):
                    np.minimum.at(
                        gap_map.ravel(), np.broadcast_to(cells, gaps.shape).ravel(), np.asarray(gaps, float).ravel()
                    )
            advance(n_rows * n_columns)
        found += candidates
    return n_invalid, found, worst, gap_map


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
def _affine_tile(at_zero: Array, tilt: Array, *tile: Array) -> tuple[Array, tuple[Array, ...]]:
    return _tile(lambda point: at_zero - matmul(point.astype(tilt.dtype), tilt), *tile)


_gap_coefficients = compiled(gap_coefficients)
