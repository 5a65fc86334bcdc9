"""Means and variances of columns, which can be joined across parts of the rows without cancellation."""

from typing import Any, NamedTuple

from jaxordinal.runtime.control import by_column, namespace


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
            return values.mean() if shares is None else (values * shares).sum()

        means = by_column(average, columns)
        return cls(total, means, by_column(lambda column, mean: average((column - mean) ** 2), columns, means))

    def joined(self, other: "Moments") -> "Moments":
        """By the law of total variance."""
        weight, apart = self.weight + other.weight, other.mean - self.mean
        share = other.weight / _nonzero(weight)
        variance = (1 - share) * (self.variance + share * apart**2) + share * other.variance
        return Moments(weight, self.mean + share * apart, variance)


def _nonzero(total: Any) -> Any:
    return namespace(total).where(total == 0, 1, total)
