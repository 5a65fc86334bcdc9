"""Means and variances of columns, which can be joined across parts of the rows without cancellation."""

from typing import NamedTuple

import numpy as np

from jaxordinal.sources.problem import Columns


class Moments(NamedTuple):
    """The total weight, and each column's mean and variance."""

    weight: float
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of(cls, columns: Columns, weights: np.ndarray | None = None) -> "Moments":
        means = np.array([np.average(column, weights=weights) for column in columns])
        variances = [np.average(np.square(c - mean), weights=weights) for c, mean in zip(columns, means, strict=True)]
        return cls(len(columns[0]) if weights is None else weights.sum(), means, np.array(variances))

    def joined(self, other: "Moments") -> "Moments":
        weight, apart = self.weight + other.weight, other.mean - self.mean
        share = other.weight / weight
        variance = (1 - share) * (self.variance + share * apart**2) + share * other.variance
        return Moments(weight, self.mean + share * apart, variance)
