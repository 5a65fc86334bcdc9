"""A lasso fit of many columns, from fits of a *working set* of them.

The others have slopes of 0. That is their optimum if the gradient in each is one that its penalty can balance, which
one pass over all the columns checks. Those that fail enter the set (Tibshirani and others, JRSS B, 2012).
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.fitting.maximize import verified_maximum
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.standardizing import choose_scaling, penalised_squares
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.fitting.task import Task
from jaxordinal.fitting.user_units import estimates_of
from jaxordinal.likelihood.objective import Objective
from jaxordinal.model.model import MAX_DENSE_PARAMETERS
from jaxordinal.model.scaling import Parameters, Scaling
from jaxordinal.model.shrinkage import Shrinkage
from jaxordinal.optim.loops import Minimum
from jaxordinal.sources.choice import kept_source_of

_SMALLEST_SET = 128  # Columns. Larger sets have twice as many, and so on, because each size is compiled.
_ROOM = 1.3  # Times the columns whose slopes are not 0.
_MOST_GROWTH = 2.2
_MOST_SWAPS = 3  # Choices of a set without progress. From then on it only grows, so the search must end.
_SLACK = 1e-9  # Of the strength, by which rounding may let a gradient exceed it.


class Selection(NamedTuple):
    """The estimates for all columns. `search` and `minimum` are those of the working set."""

    parameters: Parameters
    search: Search
    minimum: Minimum
    float32_widening: float


class Screening:
    """A task's working set, `kept`, which is a mask of its location columns. Fits of other strengths carry it on."""

    def __init__(self, task: Task) -> None:
        self.task, self._screenable = task, task.screenable
        self.kept = ~self._screenable

    def fit(self, penalty: Shrinkage, start: Parameters | None = None) -> Selection:
        """Under some multiple of the task's penalty."""
        attempts = 0
        while True:
            task = replace(self.kept_task(penalty), start=start and self.narrowed(start))
            try:
                search, solution = verified_maximum(task)
            except FitFailure as failure:
                raise self._among_all(failure) from None
            _, found, widening = estimates_of(search, solution.minimum.params)
            start = self.widened(found)
            if self.kept.all() or not self.exceeds(entering := self.entering([start])[0], penalty):
                return Selection(start, search, solution.minimum, widening)
            self.choose(start, entering, penalty, attempts := attempts + 1)

    def kept_task(self, penalty: Shrinkage) -> Task:
        task = replace(self.task, penalty=penalty).with_columns(self.kept)
        if task.model.size - task.model.band_size > MAX_DENSE_PARAMETERS:
            raise DataError(
                f"The penalty leaves too many slopes free: a fit can work on {MAX_DENSE_PARAMETERS:,} at once. "
                "Make it stronger."
            )
        return task

    def entering(self, points: list[Parameters]) -> np.ndarray:
        """(points, columns): the strength from which each column that is left out would stay at 0."""
        model, scaling = self.task.model, self.scaling
        gradients = self._objective.losses_and_gradients(np.array([model.pack(scaling.to_internal(p)) for p in points]))
        self.task.on_passes(1)

        def of_point(gradient: np.ndarray) -> np.ndarray:
            by_block = model.unpack(gradient)
            screens_varying = self._screenable[: model.varying].any()
            pulls = by_block.cuts[:, 1:] * model.cutpoints if screens_varying else np.zeros((1, model.varying))
            pulls = np.hstack([pulls, np.tile(by_block.shared, (len(pulls), 1))])
            return self.task.penalty.entering_strengths(self._squares, pulls)

        return np.array([*map(of_point, gradients[1])])

    def exceeds(self, entering: np.ndarray, penalty: Shrinkage) -> bool:
        """Whether some column that is left out would leave 0."""
        return not (entering[~self.kept] <= (1 + _SLACK) * penalty.slopes * penalty.l1_ratio).all()

    def choose(self, point: Parameters, entering: np.ndarray, penalty: Shrinkage, attempts: int) -> None:
        """A new set: the columns that have slopes at a point, and those that are nearest to entering."""
        needed = ~self._screenable | np.append(point.varying.any(1), point.shared != 0)
        needed |= self.kept & (attempts > _MOST_SWAPS)
        wanted = np.count_nonzero(needed | (entering > penalty.slopes * penalty.l1_ratio))
        # Correlated columns fail together, though few of them will enter. So they count only so far.
        least = max(_ROOM * needed.sum(), min(wanted, _MOST_GROWTH * needed.sum()), self.kept.sum())
        size = _SMALLEST_SET * 2 ** int(np.ceil(np.log2(max(least / _SMALLEST_SET, 1))))
        if _ROOM * size >= len(needed):
            self.kept = np.ones_like(needed)
            return
        # A term that shares a norm has one strength for all its columns, so it stays whole.
        ranked = np.where(needed, np.inf, np.nan_to_num(entering, nan=np.inf))
        order = np.argsort(-ranked, kind="stable")
        self.kept = np.isin(self.task.penalty.groups, self.task.penalty.groups[order[:size]])

    def narrowed(self, parameters: Parameters) -> Parameters:
        varying, shared = np.split(self.kept, [self.task.model.varying])
        return parameters._replace(varying=parameters.varying[varying], shared=parameters.shared[shared])

    def widened(self, parameters: Parameters) -> Parameters:
        """The inverse of `narrowed`."""
        model, (varying, shared) = self.task.model, np.split(self.kept, [self.task.model.varying])
        whole = parameters._replace(varying=np.zeros((model.varying, model.cutpoints)), shared=np.zeros(model.shared))
        whole.varying[varying], whole.shared[shared] = parameters.varying, parameters.shared
        return whole

    @cached_property
    def scaling(self) -> Scaling:
        """Of all the columns."""
        task = self.task
        scaling, dependent = choose_scaling(task.rows, task.rows, task, task.rows.counts().sum())
        if dependent.any():
            raise FitFailure(Status.COLLINEAR, np.flatnonzero(dependent).tolist())
        return scaling

    @cached_property
    def _squares(self) -> np.ndarray:
        return penalised_squares(self.task.penalty, self.task.rows, self.scaling)

    @cached_property
    def _objective(self) -> Objective:
        task = self.task
        return Objective(task.model, kept_source_of(task.model, task.rows, self.scaling, task.devices))

    def _among_all(self, failure: FitFailure) -> FitFailure:
        """With its culprits' places among all the columns, or all the parameters."""
        model = self.task.model
        places = np.append(self.kept, np.ones(model.scale, bool))
        if failure.status not in (Status.COLLINEAR, Status.SEPARATED):
            copies = np.where(np.arange(len(places)) < model.varying, model.cutpoints, 1)
            places = np.append(np.ones(model.cutpoints, bool), np.repeat(places, copies))
        return FitFailure(failure.status, np.flatnonzero(places)[failure.culprits].tolist(), failure.detail)
