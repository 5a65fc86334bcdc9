"""Means and variances of columns, which can be joined across parts of the rows without cancellation."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxordinal.model.coding import codings_in, has_codes
from jaxordinal.runtime.control import by_column, namespace

_ROUNDINGS = 45  # Last places by which a sum of equal numbers can miss.
_SUMMED_ROUNDING = 1e-11  # By which the shares of all rows, added one by one, can miss 1.


class Moments(NamedTuple):
    """The total weight, and each column's mean and variance, in NumPy or JAX. With no weight, those are 0."""

    weight: Any
    mean: Any
    variance: Any

    @classmethod
    def of(cls, columns: Any, weights: Any = None) -> "Moments":
        total = len(columns[0]) if weights is None else weights.sum()
        if has_codes(columns):
            return cls._of_coded(columns, weights, total)
        shares = None if weights is None else weights / _nonzero(total)

        def average(values: Any) -> Any:
            return values.sum(dtype=float) / total if shares is None else (values * shares).sum()

        means = by_column(average, columns)
        return cls(total, means, by_column(lambda column, mean: average((column - mean) ** 2), columns, means))

    @classmethod
    def of_entries(cls, sums: Callable[[Callable[[Any, Any], Any]], np.ndarray], total: Any) -> "Moments":
        """Of a sparse matrix. `sums(terms)` adds up, by column, the rows' weights times `terms(columns, values)`."""
        mean, present = (sums(terms) / _nonzero(total) for terms in (lambda _, values: values, lambda *_: 1.0))
        among_entries = sums(lambda columns, values: (values - mean[columns]) ** 2) / _nonzero(total)
        absent = np.where(1 - present > _SUMMED_ROUNDING, 1 - present, 0)
        return cls(total, mean, among_entries + absent * mean**2)

    @classmethod
    def _of_coded(cls, columns: Any, weights: Any, total: Any) -> "Moments":
        (plain, codings), found = codings_in(columns), np.zeros((2, len(columns) + 1))  # The last is for place -1.
        if plain:
            found[:, plain] = cls.of([columns[at] for at in plain], weights)[1:]
        for coding, places in codings.items():
            found[:, places[:-1]] = cls.of_entries(partial(coding.sums, weights), total)[1:]
        return cls(total, *found[:, :-1])

    @property
    def constant(self) -> Any:
        """A mask of the columns that vary by no more than the rounding of their mean: 1e-14 of it in float64."""
        return self.variance <= (_ROUNDINGS * float(np.finfo(self.mean.dtype).eps) * self.mean) ** 2

    def joined(self, other: "Moments") -> "Moments":
        """By the law of total variance."""
        weight, apart = self.weight + other.weight, other.mean - self.mean
        share = other.weight / _nonzero(weight)
        variance = (1 - share) * (self.variance + share * apart**2) + share * other.variance
        return Moments(weight, self.mean + share * apart, variance)


def _nonzero(total: Any) -> Any:
    return namespace(total).where(total == 0, 1, total)
