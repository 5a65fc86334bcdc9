"""Branch and bound: the minimum of a function on a box, between a proven bound and a value that was found.

Cells that may hold a lower value are cut in two, and their halves are bounded, until none is left or the budget is
spent. The halves share no point, so a cell at a jump of the function ends as single floats.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_CELLS_IN_ROUND = 512  # For each problem, those with the lowest bounds. Fewer would cost more calls.
_NARROW = 2.0**-32  # Of a variable's scale. Narrower cells are cut at their median float.
_LONG = 64  # Times its distance from 0, or its scale. Longer cells are cut at their geometric mean.


class Cells(NamedTuple):
    """Boxes (n, p), each of which belongs to one problem."""

    problem: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Examined(NamedTuple):
    """For each cell: a lower bound, the value at some point of it, and how much (p,) a cut of each side should help."""

    bound: np.ndarray
    value: np.ndarray
    point: np.ndarray
    influence: np.ndarray


class Brackets(NamedTuple):
    """For each problem: its minimum lies from `bound` to `value`, which `point` attains. A NaN counts as lowest."""

    bound: np.ndarray
    value: np.ndarray
    point: np.ndarray
    cells: np.ndarray


class Prover(NamedTuple):
    """A search of one box.

    Attributes:
        scale: (p,), a length for each variable on which the functions change.
        batch: how many cells `examine` takes in the time of one.
        is_settled: from cells' bounds and their problems' lowest values, to whether they need no further cut.
        max_cells: after this many, a problem is left as it is.
        jumps: a variable and a value where the functions may jump. Cells are cut there first, on both sides of it.
    """

    examine: Callable[[Cells], Examined]
    lower: np.ndarray
    upper: np.ndarray
    scale: np.ndarray
    batch: int
    is_settled: Callable[[np.ndarray, np.ndarray], np.ndarray]
    max_cells: int
    jumps: Sequence[tuple[int, float]] = ()

    def bracket(self, problems: int) -> Brackets:
        corners = (np.tile(corner, (problems, 1)) for corner in (self.lower, self.upper))
        fresh, inherited = Cells(np.arange(problems), *corners), np.full(problems, -np.inf)
        found = Brackets(-inherited, -inherited, np.clip(0, fresh.lower, fresh.upper), np.zeros(problems, int))
        waiting = [np.zeros((0, *part.shape[1:]), part.dtype) for part in (*fresh, inherited, fresh.lower)]
        while len(inherited):
            examined = self.examine(fresh)
            _note(found, fresh.problem, examined)
            arrivals = *fresh, np.fmax(examined.bound, inherited), examined.influence
            problem, lower, upper, bound, _ = waiting = list(map(np.concatenate, zip(waiting, arrivals, strict=True)))
            with np.errstate(invalid="ignore"):
                is_open = ~self.is_settled(bound, found.value[problem]) & (found.value[problem] > -np.inf)
            is_open &= (lower < upper).any(1) & (found.cells[problem] < self.max_cells)
            np.minimum.at(found.bound, problem[~is_open], bound[~is_open])

            order = np.flatnonzero(is_open)[np.lexsort((bound[is_open], problem[is_open]))]
            is_next = np.arange(len(order)) - np.searchsorted(problem[order], problem[order]) < self._round
            *cells, bound, influence = (part[order[is_next]] for part in waiting)
            waiting = [part[order[~is_next]] for part in waiting]
            fresh, inherited = self._divided(Cells(*cells), bound, influence)
        return found._replace(bound=np.fmin(found.bound, _ranked(found.value)))

    @property
    def _round(self) -> int:
        return max(_CELLS_IN_ROUND, self.batch // 2)

    def _divided(self, cells: Cells, bound: np.ndarray, influence: np.ndarray) -> tuple[Cells, np.ndarray]:
        """Cut each cell, and again while the batch has room. An infinite one is cut once, as far ones may overflow."""
        wanted = np.ones(len(bound), bool)
        while wanted.any():
            rows = np.flatnonzero(wanted)
            sides = self._sides(cells.lower[rows], cells.upper[rows], influence[rows])
            cuts = _cuts(cells.lower[rows, sides], cells.upper[rows, sides], self.scale[sides])
            for side, jump in self.jumps:
                for cut in (jump, np.nextafter(jump, -np.inf) if jump else -np.finfo(float).tiny):
                    holds = (cells.lower[rows, side] <= cut) & (cut < cells.upper[rows, side])
                    sides[holds], cuts[holds] = side, cut
            count, copies = len(bound), np.concatenate([np.arange(len(bound)), rows])
            cells, bound, influence = Cells(*(part[copies] for part in cells)), bound[copies], influence[copies]
            later = np.arange(count, len(bound))
            cells.upper[rows, sides], cells.lower[later, sides] = cuts, np.nextafter(cuts, np.inf)
            influence[rows, sides] = influence[later, sides] = influence[rows, sides] / 2
            wanted = (cells.lower < cells.upper).any(1) & np.isfinite(cells.upper - cells.lower).all(1)
            wanted &= len(bound) + wanted.sum() <= self.batch
        return cells, bound

    def _sides(self, lower: np.ndarray, upper: np.ndarray, influence: np.ndarray) -> np.ndarray:
        """Width counts beside influence, so that no side that matters is left uncut for ever."""
        with np.errstate(invalid="ignore"):
            reach = np.maximum(self.scale, abs(np.clip(0, lower, upper) - np.clip(0, self.lower, self.upper)))
            widths = np.where(np.isinf(upper - lower), np.sqrt(self.scale / reach), (upper - lower) / reach)
        return np.where(lower < upper, (influence + 1e-3) * widths, -1).argmax(1)


def _ranked(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), -np.inf, values)


def _note(found: Brackets, problem: np.ndarray, examined: Examined) -> None:
    """Count the cells, and keep each problem's lowest value."""
    np.add.at(found.cells, problem, 1)
    order = np.lexsort((_ranked(examined.value), problem))
    lowest = order[np.unique(problem[order], return_index=True)[1]]
    lowest = lowest[_ranked(examined.value[lowest]) < _ranked(found.value[problem[lowest]])]
    found.value[problem[lowest]], found.point[problem[lowest]] = examined.value[lowest], examined.point[lowest]


def _cuts(lower: np.ndarray, upper: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The last value of each lower half."""
    sign = np.where(abs(upper) >= abs(lower), 1.0, -1.0)
    near, far = np.sort([sign * lower, sign * upper], axis=0)
    with np.errstate(all="ignore"):
        start = np.maximum(near, scale)
        onward = np.where(near < 0, 0, start * np.maximum(4, np.sqrt(start / scale)))
        cuts = np.select(
            [np.isinf(far), far > _LONG * start, far - near > _NARROW * scale, near < 0],
            [np.minimum(onward, np.finfo(float).max), np.sqrt(start) * np.sqrt(far), near / 2 + far / 2, 0],
            ((abs(near).view(np.uint64) + abs(far).view(np.uint64)) // 2).view(float),
        )
    return np.clip(sign * cuts, lower, np.nextafter(upper, -np.inf))
