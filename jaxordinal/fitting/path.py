"""The fits for many multiples of one penalty, from the strongest down.

Most are found a block at a time by `optim/splitting.py`, so that one pass over the rows serves the whole block. Each
counts only once it meets the conditions of optimality, for all the columns. Any other is left to the ordinary fit.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.fitting.screening import Screening, Selection
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.task import Task
from jaxordinal.fitting.user_units import estimates_of
from jaxordinal.likelihood.objective import Objective
from jaxordinal.model.scaling import Parameters
from jaxordinal.optim.splitting import Iterates, Splitting

_BLOCK = 10
_TOLERANCE = 1e-7  # In internal units, where a slope is per standard deviation.
_NEAR = 1e-2  # An end within this is a good start for another try.
_MOST_STEPS, _SLOW_STEPS = 20, 11  # After a slow block, the Hessian is formed anew.
_LARGEST_SPLIT = 5000  # Parameters, with any band.
_LEAST_L1_RATIO = 1e-3  # No ridge sets a slope to 0, so its path starts where this mixture's would, as in glmnet.


class Point(NamedTuple):
    """One fit of a path."""

    parameters: Parameters
    loglik: float


class PathSolver:
    """For a task whose penalty is the one of strength 1.

    Attributes:
        strongest: the multiple from which every penalised slope, or difference, is 0.
    """

    def __init__(self, task: Task) -> None:
        self._penalty = replace(task.penalty, selects=True)
        self._screening = Screening(replace(task, penalty=self._penalty))
        self._search: Search | None = None
        self._splitting: Splitting | None = None
        self._guesses: list[Parameters] = []  # For the next multiples.
        self._latest: list[tuple[float, Parameters]] = []  # The last two multiples, with their fits.
        self._entering = np.zeros(len(self._screening.kept))  # As in `Screening`, at the last point.
        null, least_lasso = self._null()
        self._first, self._least_lasso = _point(null), least_lasso
        self.strongest = least_lasso / max(self._penalty.l1_ratio, _LEAST_L1_RATIO)

    def strengths(self, count: int, smallest: float) -> np.ndarray:
        """Evenly in logarithms. A path that is nearly a ridge's starts far above its useful range, so it is longer."""
        return np.geomspace(self.strongest, smallest * min(self.strongest, 10 * self._least_lasso), count)

    def points(self, multiples: np.ndarray) -> Iterator[Point]:
        """For multiples that fall."""
        is_null = (multiples >= self.strongest) & (self._penalty.l1_ratio >= _LEAST_L1_RATIO)
        yield from [self._first] * is_null.sum()
        last, left, constrained = self._first, multiples[~is_null], False
        while len(left):
            found = [] if constrained else self._block(last.parameters, left[:_BLOCK])
            if not found:
                selection = self._screening.fit(self._penalty.times(left[0]), last.parameters)
                found, constrained = [_point(selection)], bool(selection.minimum.active)
                self._search, self._guesses = None, []
            yield from found
            self._latest = [*self._latest, *zip(left, (point.parameters for point in found), strict=False)][-2:]
            last, left = found[-1], left[len(found) :]

    def _null(self) -> tuple[Selection, float]:
        """The fit that the lasso holds at 0 wherever it can, and the least multiple of the lasso that does so."""
        screening, lasso = self._screening, replace(self._penalty, l1_ratio=1.0)
        multiple = screening.task.rows.counts().sum() / max(lasso.slopes, lasso.differences)
        while True:
            null = screening.fit(lasso.times(multiple))
            norms, params = null.search.norms, null.minimum.params
            if norms is None or (norms.zeros(params) == (norms.costs > 0)).all():
                break
            multiple *= 30
        least = 0.0
        if norms is not None:
            least = multiple * norms.factor_that_balances(
                np.asarray(null.search.objective.value_and_gradient(params)[0][1])
            )
        if not screening.kept.all():
            self._entering = screening.entering([null.parameters])[0]
            least = max(least, self._entering[~screening.kept].max() / lasso.slopes)
        if not least > 1e-12 * multiple * (norms is not None):
            raise DataError("There is no path, as no penalised slope would leave 0 even without the penalty.")
        return null, least

    def _block(self, last: Parameters, multiples: np.ndarray) -> list[Point]:
        """The fits for as many of the first multiples as can be verified."""
        screening, attempts = self._screening, 0
        penalties = [self._penalty.times(multiple) for multiple in multiples]
        while True:
            if screening.exceeds(self._entering, penalties[-1]):
                screening.choose(last, self._entering, penalties[-1], attempts)
                self._search = None
            found = self._of_working_set(multiples)
            if screening.kept.all() or not found:
                self._guesses = self._guesses[len(found) :]
                return found
            points = [point.parameters for point in found]
            entering = screening.entering(points + points[-1:] * (_BLOCK - len(points)))
            count = [*map(screening.exceeds, entering, penalties[: len(found)]), True].index(True)
            self._entering, self._guesses = entering[min(count, len(found) - 1)], self._guesses[count:]
            if count:
                return found[:count]
            last, attempts = points[0], attempts + 1

    def _of_working_set(self, multiples: np.ndarray) -> list[Point]:
        """As `_block`, for the columns that are kept. It leaves a guess for each multiple that came near."""
        screening = self._screening
        if self._search is None:
            scaling = replace(screening.scaling, location=screening.scaling.location.only(screening.kept))
            self._search, self._splitting = Search.of(screening.kept_task(self._penalty), scaling), None
        search, norms = self._search, self._search.norms
        if norms is None or search.model.size > _LARGEST_SPLIT:
            return []
        padded = np.pad(multiples, (0, _BLOCK - len(multiples)), "edge")
        starts = self._starts(search, padded)
        objective = replace(search.objective, penalty=None)
        if self._splitting is None:
            hessian = np.asarray(objective(starts[len(multiples) // 2])[0].information.matrix())
            if not np.isfinite(hessian).all():
                return []
            self._splitting = Splitting.of(norms, hessian)
        splitting = self._splitting
        ends, losses, misses, steps = _descended(splitting, objective, starts, padded)
        if steps >= _SLOW_STEPS:
            self._splitting = None

        found, self._guesses = list[Point](), []
        for at in takewhile(lambda at: misses[at] < _NEAR, range(len(multiples))):
            params = splitting.agreeing(ends.params[at], ends.copies[at])
            if search.cone is not None and not search.cone.contains(params):
                break
            self._guesses.append(screening.widened(estimates_of(search, params)[1]))
            if len(found) == at and misses[at] <= _TOLERANCE:
                found.append(Point(self._guesses[-1], -float(losses[at])))
        return found

    def _starts(self, search: Search, multiples: np.ndarray) -> np.ndarray:
        """The guesses, and beyond them the line through the last two points, as a path is nearly straight."""

        def internal(parameters: Parameters) -> np.ndarray:
            return search.model.pack(search.scaling.to_internal(self._screening.narrowed(parameters)))

        known = [*self._latest, *zip(multiples, self._guesses, strict=False)][-2:]
        starts = np.tile(internal(known[-1][1] if known else self._first.parameters), (len(multiples), 1))
        if len(known) == 2 and known[0][0] > known[1][0]:
            (earlier, before), (later, _) = known
            starts += np.outer((later - multiples) / (earlier - later), starts[0] - internal(before))
        starts[: len(self._guesses)] = np.reshape([*map(internal, self._guesses)], (-1, starts.shape[1]))
        return starts


def _descended(
    splitting: Splitting, objective: Objective, starts: np.ndarray, multiples: np.ndarray
) -> tuple[Iterates, np.ndarray, np.ndarray, int]:
    """The ends, their losses, how far each is from optimal, and the number of steps."""
    losses, gradients = objective.losses_and_gradients(starts)
    now, steps, misses = splitting.first(starts, gradients), 0, np.full(len(starts), np.inf)
    with np.errstate(all="ignore"):  # A step may leave the parameters' bounds, and its miss is then NaN.
        while steps < _MOST_STEPS and (misses > _TOLERANCE).any():
            now, steps = splitting.stepped(now, gradients, multiples), steps + 1
            losses, gradients = objective.losses_and_gradients(now.params)
            misses = np.where(np.isfinite(losses), splitting.misses(now, gradients), np.nan)
    return now, losses, misses, steps


def _point(selection: Selection) -> Point:
    return Point(selection.parameters, -float(selection.search.objective.loss(selection.minimum.params)))
