"""A problem that is read anew, part by part, for every pass: too large for memory, or spread over hosts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.estimation.problem import Problem

T = TypeVar("T")
NOT_IN_MEMORY = (
    "This needs all the rows at once, but the fit streamed them from files. Where a function takes data=, "
    "pass it a table; or else fit a table that is in memory."
)


class Reduction(Protocol):
    def __call__(self, measure: Callable[[Problem], T], combine: Callable[[T, T], T], /) -> T:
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
    n_clusters: int | None

    @property
    def in_memory(self) -> Problem:
        raise DataError(NOT_IN_MEMORY)

    def counts(self) -> np.ndarray:
        return self.totals

    def sample(self, chunk: int) -> Problem:
        return self.outline

    def changed(self, change: Callable[[Problem], Problem]) -> "Stream":
        def reduce(measure: Callable[[Problem], Any], combine: Callable[[Any, Any], Any]) -> Any:
            return self.reduce(lambda part: measure(change(part)), combine)

        return replace(self, reduce=reduce, outline=change(self.outline))


Data = Problem | Stream
