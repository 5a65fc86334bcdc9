"""Means and variances of columns, which can be joined across parts of the rows without cancellation."""

from typing import Any, NamedTuple

import numpy as np

from jaxordinal.runtime.control import by_column, namespace

_ROUNDINGS = 45  # Last places by which a sum of equal numbers can miss.


class Moments(NamedTuple):
    """The total weight, and each column's mean and variance, in NumPy or JAX. With no weight, those are 0."""

    weight: Any
    mean: Any
    variance: Any

    @classmethod
    def of(cls, columns: Any, weights: Any = None) -> "Moments":
        total = len(columns[0]) if weights is None else weights.sum()
        shares = None if weights is None else weights / _nonzero(total)

        def average(values: Any) -> Any:
            return values.sum(dtype=float) / total if shares is None else (values * shares).sum()

        means = by_column(average, columns)
        return cls(total, means, by_column(lambda column, mean: average((column - mean) ** 2), columns, means))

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
