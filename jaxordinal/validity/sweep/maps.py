"""Maps over two axes of a grid, for one linear model or many."""

import numpy as np

from jaxordinal.validity.sweep.sums import Sums, valid_stretches

_AT_ONCE = 2**17  # Numbers.


def planes_over(sums: Sums, map_axes: tuple[int, ...]) -> Sums:
    """Each gap at its smallest over the other axes."""
    point = sums.corners()
    point[list(map_axes)] = 0
    return Sums(sums.at(point), sums.tilt[list(map_axes)], tuple(sums.axes[axis] for axis in map_axes), (0,), (1,))


def smallest_gaps(planes: Sums) -> np.ndarray:
    """The lowest of the planes at each cell. A plane that lies above another at a block's corners is dropped there."""
    if len(planes.at_zero) * planes.size <= _AT_ONCE or planes.size == 1:
        return (planes.outer_shares()[:, :, None] + planes.inner_shares()[:, None]).min(0, initial=np.inf)
    down, across = (axis[[0, -1]] for axis in planes.axes)
    heights = planes.at([down[:, None, None], across[:, None]]).reshape(4, -1)
    kept = np.ones(heights.shape[1], bool)
    for lowest in np.unique([*heights.argmin(1), heights.sum(0).argmin()]):
        if kept[lowest]:
            kept &= (heights < heights[:, lowest, None]).any(0)
            kept[lowest] = True
    axis = int(np.argmax([len(axis) for axis in planes.axes]))
    halves = (planes.only(kept).with_axis(axis, values) for values in np.array_split(planes.axes[axis], 2))
    return np.concatenate([*map(smallest_gaps, halves)], axis)


def crossing_shares(planes: Sums, pairs: int) -> np.ndarray:
    """The share of the models that cross at each cell."""
    height, width = map(len, planes.axes)
    gaps = np.flatnonzero(planes.at(planes.corners()) < 0)
    starts = np.flatnonzero(np.diff(gaps // pairs, prepend=-1))
    # A valid stretch adds 1 where it begins and takes 1 where it ends, so that sums along a row count the stretches.
    changes, rows = np.zeros(height * (width + 1), int), np.arange(height) * (width + 1)
    step = max(8 * _AT_ONCE // (height * pairs), 1)
    for first in range(0, len(starts), step):
        own = starts[first : first + step]
        some = planes.only(gaps[own[0] : np.append(starts, len(gaps))[first + len(own)]])
        begins, ends = valid_stretches(some.outer_shares(), some.tilt[1], some.axes[1], own - own[0])
        np.add.at(changes, (rows + begins).ravel(), 1)
        np.add.at(changes, (rows + ends).ravel(), -1)
    return (len(starts) - changes.reshape(height, -1).cumsum(1)[:, :-1]) / (len(planes.at_zero) // pairs)
