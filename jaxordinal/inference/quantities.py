"""Values with their Jacobian: the one type behind means, effects and any function of a fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from jaxordinal.inference.covariance import Covariance, Errors


@dataclass(frozen=True)
class Quantities:
    """Some functions of the parameters. The Jacobian is held in the form that the covariance reads.

    Attributes:
        values: (n,).
        changes: (n, k), along the covariance's `directions`.
        by_threshold: if the covariance has a band, the sparse (n, K - 1) derivatives in the thresholds.
    """

    values: np.ndarray
    changes: np.ndarray
    by_threshold: Any = None

    @classmethod
    def of(cls, values: np.ndarray, jacobian: np.ndarray, covariance: Covariance) -> "Quantities":
        """From derivatives (n, parameters). What depends on a parameter that has no error has none."""
        directions, band = covariance.directions, covariance.band
        changes = jacobian @ np.nan_to_num(directions)
        changes[jacobian[:, np.isnan(directions).any(1)].any(1)] = np.nan
        return cls(values, changes, None if band is None else sparse.csr_array(jacobian[:, : len(band)]))

    @classmethod
    def joined(cls, parts: Sequence["Quantities"]) -> "Quantities":
        banded = None if parts[0].by_threshold is None else sparse.vstack([p.by_threshold for p in parts], "csr")
        return cls(np.concatenate([p.values for p in parts]), np.concatenate([p.changes for p in parts]), banded)

    def __sub__(self, other: "Quantities") -> "Quantities":
        banded = None if self.by_threshold is None else self.by_threshold - other.by_threshold
        return Quantities(self.values - other.values, self.changes - other.changes, banded)

    def take(self, positions: Any) -> "Quantities":
        banded = None if self.by_threshold is None else self.by_threshold[positions]
        return Quantities(self.values[positions], self.changes[positions], banded)

    def through(self, value: float, gradient: np.ndarray) -> "Quantities":
        """One function of them all, by the chain rule."""
        banded = None if self.by_threshold is None else sparse.csr_array(gradient[None] @ self.by_threshold)
        return Quantities(np.array([value], float), gradient[None] @ self.changes, banded)

    def errors(self, covariance: Covariance) -> Errors:
        if (band := covariance.band) is None:
            return covariance.errors_from(self.changes)
        # A level's probability has two neighbouring thresholds, whose covariance the band has at hand.
        slopes = self.by_threshold
        pairs = slopes[:, :-1] * slopes[:, 1:]
        banded = slopes.power(2) @ band.variances + 2 * pairs @ band.covariances
        counts = np.diff(slopes.indptr)
        if (wide := np.flatnonzero((counts > 1) & ((counts > 2) | (pairs.sum(1) == 0)))).size:
            banded[wide] = band.variances_of(slopes[wide].toarray())
        return covariance.errors_from(self.changes, banded)
