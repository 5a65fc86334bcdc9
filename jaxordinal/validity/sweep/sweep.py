"""Scans of a grid or of many points for crossing curves, in memory that does not grow with their number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxordinal.errors import DataError, check_count
from jaxordinal.runtime.compilation import compiled, explaining_exhaustion, trim
from jaxordinal.runtime.devices import Devices, digest
from jaxordinal.runtime.progress import progress_bar
from jaxordinal.validity.certificates import gap_coefficients
from jaxordinal.validity.domains import Grid, Points
from jaxordinal.validity.sweep.counting import count_invalid, smallest_gaps
from jaxordinal.validity.sweep.scanning import Kernel, PointSet, affine_kernel, function_kernel, scan_share
from jaxordinal.validity.sweep.tiles import halves

_SHORTEST_HALF = 32  # Below this, bit sets cost more to build than they save.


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
        """Whether no point is invalid."""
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
    for any JAX function, or Equinox or NNX module, from one point (p,) to its cumulative logits (K - 1,).

    Args:
        first: how many invalid points to return.
        map_axes: two axes of a grid, over which to map the smallest gap.
        progress: whether a long scan shows a progress bar.
        mesh: devices to shard the points over. If it spans hosts, each must make the same call.

    >>> result = sweep([-1.0, 1.0], [[1.0, -1.0]], Grid([-3, -2, -1, 0, 1]), first=5)
    >>> result.n_invalid, result.min_gap, result.invalid_points.tolist()
    (2, -4.0, [[-3.0], [-2.0]])
    """
    is_function = callable(thresholds)
    scanned = PointSet(slopes if is_function and grid is None else grid, tuple(map_axes), Devices(mesh))
    check_count("first", first)
    trim()
    given = [*scanned.axes, *([] if is_function else [thresholds, slopes])]
    with (
        progress_bar("sweep", "points", progress, total=scanned.size // scanned.devices.n_hosts) as bar,
        jax.set_mesh(None),
        explaining_exhaustion("Free other arrays on it, or spread the points over more devices with mesh=."),
    ):
        scanned.devices.agree(
            "sweeps", lambda: (first, scanned.map_axes, digest(given)), "Pass each the same arguments."
        )
        if is_function:
            result = _scan(function_kernel(thresholds, scanned), scanned, first, bar.update)
        else:
            result = _sweep_affine(thresholds, slopes, scanned, first, bar.update)
    values = tuple(scanned.axes[axis] for axis in scanned.map_axes)
    return replace(result, map_values=values, map_names=tuple(f"x[{axis}]" for axis in scanned.map_axes))


def _sweep_affine(
    thresholds: Any, slopes: Any, scanned: PointSet, first: int, advance: Callable[[int], object]
) -> Sweep:
    with jax.enable_x64(True):
        at_zero, tilt = jax.device_get(_gap_coefficients(np.asarray(thresholds, float), np.asarray(slopes, float)))
        if len(tilt) != scanned.width:
            raise DataError(f"The model has {len(tilt)} slopes, but the points have {scanned.width} columns.")
        if min(half.size for half in halves(scanned.shape)) < _SHORTEST_HALF or not np.isfinite(at_zero).all():
            result = _scan(affine_kernel(at_zero, tilt), scanned, first, advance)
            return replace(result, pair=result.pair - (len(thresholds) == 1))

    tables = [-np.outer(row, axis) for row, axis in zip(tilt, scanned.axes, strict=True)]
    tables[0] += at_zero[:, None]
    counts, found = zip(
        *scanned.devices.share(lambda: count_invalid(tables, first, advance, scanned.devices)), strict=True
    )
    gaps = smallest_gaps(tables)
    pair = int(gaps.argmin())
    worst = scanned.points([np.array([table[pair].argmin() for table in tables])])[0]
    gap_map = None
    if scanned.map_axes:
        down, across = (tables[axis] for axis in scanned.map_axes)
        rest = sum((t.min(1) for axis, t in enumerate(tables) if axis not in scanned.map_axes), np.zeros_like(gaps))
        gap_map = ((down + rest[:, None])[:, :, None] + across[:, None]).min(0)
    return Sweep(float(gaps[pair]), worst, pair, scanned.size, sum(counts), scanned.earliest(found, first), gap_map)


def _scan(kernel: Kernel, scanned: PointSet, first: int, advance: Callable[[int], object]) -> Sweep:
    hosts = scanned.devices.share(lambda: scan_share(kernel, scanned, first, advance))
    counts, found, worsts, maps = zip(*hosts, strict=True)
    gap, place, pair = min(filter(None, worsts), key=lambda worst: np.nan_to_num(worst[0], nan=-np.inf))
    gap_map = np.min(maps, axis=0) if scanned.map_axes else None
    return Sweep(
        gap, scanned.points([place])[0], pair, scanned.size, sum(counts), scanned.earliest(found, first), gap_map
    )


_gap_coefficients = compiled(gap_coefficients)
