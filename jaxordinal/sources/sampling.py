"""How the rows were drawn, which decides how their errors are found."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

ErrorKind = Literal["model", "sandwich", "jackknife", "survey", "replicates"]


@dataclass(frozen=True, eq=False)
class Strata:
    """A stratified sample of units, which are the clusters, or else the rows.

    Attributes:
        of_cluster: each cluster's stratum. Where the rows are the units, a row's cluster is its stratum.
        sizes: the units that were drawn from each stratum, with those of which no row is fitted.
        unsampled: the share of each stratum's population that was not drawn. 1 is a draw with replacement.
        n_units, n_strata: those that have fitted rows.
    """

    of_cluster: np.ndarray
    sizes: np.ndarray
    unsampled: np.ndarray
    rows_are_units: bool
    n_units: int
    n_strata: int

    @classmethod
    def single(cls, n_drawn: int, n_fitted: int) -> "Strata":
        """Rows that were drawn one by one, with replacement."""
        return cls(np.zeros(1, int), np.array([n_drawn]), np.ones(1), True, n_fitted, 1)

    @property
    def multipliers(self) -> np.ndarray:
        """Of each stratum's sum of squares about its mean, in the variance of a total."""
        return self.unsampled * self.sizes / np.maximum(self.sizes - 1, 1)


@dataclass(frozen=True, eq=False)
class Sampling:
    """It holds nothing by row, so every part of a stream shares it.

    Attributes:
        n_clusters: how many codes `Problem.clusters` has, or None.
        weighted: whether the weights are sampling weights, and not frequencies.
        strata: for "survey".
        multipliers: for "replicates", of each one's squared departure from their mean.
    """

    errors: ErrorKind = "model"
    n_clusters: int | None = None
    weighted: bool = False
    strata: Strata | None = None
    multipliers: np.ndarray | None = None

    @property
    def robust(self) -> bool:
        """Whether the errors distrust the likelihood's own account of the rows' variance."""
        return self.errors != "model"
