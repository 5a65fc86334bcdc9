"""Scans of a grid or of many points for crossing curves, in memory that does not grow with their number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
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
from jaxordinal.validity.sweep.counting import count_invalid
from jaxordinal.validity.sweep.maps import crossing_shares, planes_over, smallest_gaps
from jaxordinal.validity.sweep.scanning import Kernel, PointSet, Scan, affine_kernel, function_kernel, scan_share
from jaxordinal.validity.sweep.skipping import bounds_for, scan_blocks
from jaxordinal.validity.sweep.sums import Sums

_BY_DRAW = "min_gap", "worst_point", "pair", "n_invalid"


@dataclass(frozen=True)
class Sweep:
    """What a scan found. A point with a NaN gap counts as invalid.

    With draws, `min_gap`, `worst_point`, `pair`, `n_invalid` and `valid` have a leading axis of them.

    Attributes:
        min_gap, worst_point, pair: as in a `Certificate`.
        invalid_points: (up to `first`, p), in row-major order.
        gap_map: for each pair of values on the two `map_axes`, the smallest gap over all other axes and draws.
        map_values: the values on those two axes.
        map_names: their names.
        crossing_share: with draws and `map_axes`, the share of them that cross at each cell of the map.
    """

    min_gap: Any
    worst_point: np.ndarray
    pair: Any
    n_points: int
    n_invalid: Any
    invalid_points: np.ndarray
    gap_map: np.ndarray | None = None
    map_values: tuple[np.ndarray, ...] = ()
    map_names: tuple[str, ...] = ()
    crossing_share: np.ndarray | None = None

    @property
    def valid(self) -> Any:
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
    Thresholds (draws, K - 1) and slopes (draws, p, K - 1) sweep many models at once.

    Args:
        first: how many invalid points of one model to return.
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
    draws = len(thresholds) if not is_function and np.ndim(thresholds) == 2 else None
    if draws is not None and (first or not draws or np.shape(slopes)[:1] != (draws,)):
        raise DataError(
            "A sweep of draws needs at least one, the same number in thresholds and slopes, and no first=. It got "
            f"thresholds {np.shape(thresholds)}, slopes {np.shape(slopes)} and first={first}."
        )
    trim()
    given = [*scanned.axes, *([] if is_function else [thresholds, slopes])]
    with (
        progress_bar("sweep", "points", progress, total=(draws or 1) * scanned.size // scanned.devices.n_hosts) as bar,
        jax.set_mesh(None),
        explaining_exhaustion("Free other arrays on it, or spread the points over more devices with mesh=."),
    ):
        scanned.devices.agree(
            "sweeps", lambda: (first, scanned.map_axes, digest(given)), "Pass each the same arguments."
        )
        if is_function:
            result = _sweep_function(thresholds, scanned, first, bar.update)
        else:
            result = _sweep_linear(thresholds, slopes, scanned, first, bar.update)
    values = tuple(scanned.axes[axis] for axis in scanned.map_axes)
    return replace(result, map_values=values, map_names=tuple(f"x[{axis}]" for axis in scanned.map_axes))


def _sweep_function(function: Any, scanned: PointSet, first: int, advance: Callable[[int], object]) -> Sweep:
    kernel = function_kernel(function, scanned)
    if (bounds := bounds_for(function, kernel, scanned)) is None:
        return _scan(kernel, scanned, first, advance)
    return _as_sweep(scan_blocks(bounds, kernel, scanned, first, advance), scanned)


def _sweep_linear(
    thresholds: Any, slopes: Any, scanned: PointSet, first: int, advance: Callable[[int], object]
) -> Sweep:
    has_draws, given = np.ndim(thresholds) == 2, [np.asarray(part, float) for part in (thresholds, slopes)]
    with jax.enable_x64(True):
        at_zero, tilt = jax.device_get(_gap_coefficients(*(part if has_draws else part[None] for part in given)))
        if tilt.shape[1] != scanned.width:
            raise DataError(f"The model has {tilt.shape[1]} slopes, but the points have {scanned.width} columns.")
        if scanned.axes[0].ndim == 1:
            found = _count(at_zero, tilt, scanned, first, advance, has_draws)
        else:
            each = [_scan(kernel, scanned, first, advance) for kernel in map(affine_kernel, at_zero, tilt)]
            stacked: Any = {name: np.array([vars(one)[name] for one in each]) for name in _BY_DRAW}
            found = replace(each[0], **stacked)
    found = replace(found, pair=found.pair - (given[0].shape[-1] == 1))
    if has_draws:
        return found
    of_model = {name: vars(found)[name].tolist()[0] for name in _BY_DRAW}
    return replace(found, **of_model | {"worst_point": found.worst_point[0]})


def _count(
    at_zero: np.ndarray, tilt: np.ndarray, scanned: PointSet, first: int, advance: Callable[[int], object], shares: bool
) -> Sweep:
    """For models (draws, pairs) and (draws, p, pairs) on a grid."""
    (draws, pairs), is_nan = at_zero.shape, np.isnan(at_zero).any(1)
    at_zero, tilt = np.where(is_nan[:, None], -np.inf, at_zero), np.where(is_nan[:, None, None], 0, tilt)
    sums = Sums.over(at_zero.ravel(), tilt.swapaxes(0, 1).reshape(scanned.width, -1), scanned.axes)
    counts = sum(scanned.devices.share(partial(count_invalid, sums, pairs, advance, scanned.devices)))
    gaps = sums.at(sums.corners()).reshape(draws, pairs)
    pair = gaps.argmin(1)
    worst = sums.corners().T.reshape(draws, pairs, -1)[np.arange(draws), pair].astype(scanned.dtype)
    invalid = sums.first_invalid(scanned.axes, first).astype(scanned.dtype)
    found = Sweep(np.where(is_nan, np.nan, gaps.min(1)), worst, pair, scanned.size, counts, invalid)
    if not scanned.map_axes:
        return found
    planes = planes_over(sums, scanned.map_axes)
    as_given = np.ix_(*(np.argsort(np.argsort(scanned.axes[axis])) for axis in scanned.map_axes))
    gap_map = smallest_gaps(planes)[as_given] + (np.nan if is_nan.any() else 0)
    return replace(found, gap_map=gap_map, crossing_share=crossing_shares(planes, pairs)[as_given] if shares else None)


def _scan(kernel: Kernel, scanned: PointSet, first: int, advance: Callable[[int], object]) -> Sweep:
    hosts = scanned.devices.share(lambda: tuple(scan_share(kernel, scanned, first, advance)))
    return _as_sweep(reduce(lambda total, part: total.joined(part, first), map(Scan._make, hosts)), scanned)


def _as_sweep(scan: Scan, scanned: PointSet) -> Sweep:
    assert scan.worst is not None
    gap, place, pair = scan.worst
    worst, invalid = scanned.points([place])[0], scanned.points(scan.found)
    return Sweep(gap, worst, pair, scanned.size, scan.n_invalid, invalid, scan.gap_map)


_gap_coefficients = compiled(jax.vmap(gap_coefficients))
