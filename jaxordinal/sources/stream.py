"""A problem that is read anew, part by part, for every pass: too large for memory, or spread over hosts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.sources.problem import Problem

NOT_IN_MEMORY = (
    "This needs all the rows at once, but the fit streamed them from files. Where a function takes data=, "
    "pass it a table; or else fit a table that is in memory."
)


class Reduction(Protocol):
    def __call__[T](self, measure: Callable[[Problem], T], combine: Callable[[T, T], T], /) -> T:
        """`measure` of every part of the rows, combined in a fixed order. Every host gets the same answer."""


@dataclass(frozen=True)
class Stream:
    """What a `Problem` offers a fit, without holding its rows.

    Attributes:
        outline: a sample of the rows, with every level of the response and the extremes of the offset.
        totals: the weight of each category.
    """

    reduce: Reduction
    outline: Problem
    n_rows: int
    totals: np.ndarray

    @property
    def in_memory(self) -> Problem:
        raise DataError(NOT_IN_MEMORY)

    def counts(self) -> np.ndarray:
        return self.totals

    def sample(self, batch_rows: int) -> Problem:
        return self.outline

    def is_shown_by(self, sample: Any) -> bool:
        return True  # Its sample has every level, and a start from all the rows would cost many passes.

    def changed(self, change: Callable[[Problem], Problem]) -> "Stream":
        return replace(self, reduce=partial(_reduce_changed, self.reduce, change), outline=change(self.outline))

    def with_merged_levels(self, bins: np.ndarray) -> "Stream":
        merged = self.changed(partial(Problem.with_merged_levels, bins=bins))
        return replace(merged, totals=np.bincount(bins, self.totals))

    def with_levels(self, kept: np.ndarray) -> "Stream":
        totals = np.bincount(np.cumsum(kept) - kept, self.totals)[: kept.sum()]
        return replace(self.changed(partial(Problem.with_levels, kept=kept)), totals=totals)


def _reduce_changed(reduce: Reduction, change: Callable[[Problem], Problem], measure: Any, combine: Any) -> Any:
    return reduce(lambda part: measure(change(part)), combine)


Data = Problem | Stream
