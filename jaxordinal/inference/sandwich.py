"""The sandwich H^-1 M H^-1. Its meat M is a weighted sum of outer products of scores, by the sampling:

independent observations    the sum of s s' / w over rows, where s includes the frequency w
clusters                    the sum of U U' over the clusters' totals
a stratified survey         for each stratum, (1 - f) n / (n - 1) times the sum of (U - mean U)(U - mean U)'
                            over its n units (Binder, International Statistical Review, 1983)
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxordinal.inference.band_covariance import BandCovariance
from jaxordinal.inference.covariance import Covariance
from jaxordinal.inference.scores import RowValues, Scores, membership
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.sampling import Sampling

_LEAST_SHARE = 1e-14  # Of the largest eigenvalue of a meat. A smaller one is rounding.


class Meat(NamedTuple):
    """M along some directions, (m, m). For a band of thresholds, also the rest of it.

    Attributes:
        across: (thresholds, m).
        scores, weights: among the thresholds, M is scores' diag(weights) scores.
    """

    along: np.ndarray
    across: Any = None
    scores: Any = None
    weights: Any = None

    @classmethod
    def of(cls, along: np.ndarray, of_cuts: Any, weights: np.ndarray) -> "Meat":
        """From some units' scores: along the directions, and of a band's thresholds or None."""
        weighted = along * weights[:, None]
        if of_cuts is None:
            return cls(along.T @ weighted)
        return cls(along.T @ weighted, of_cuts.T @ weighted, of_cuts, weights)

    def joined(self, other: "Meat") -> "Meat":
        if self.scores is None:
            return Meat(self.along + other.along)
        scores, weights = sparse.vstack([self.scores, other.scores], "csr"), np.append(self.weights, other.weights)
        return Meat(self.along + other.along, self.across + other.across, scores, weights)

    def condensed(self) -> "Meat":
        """With a row of scores for each entry of their matrix, however many units there were.

        A symmetric A is the sum over j < k of -A_jk (e_j - e_k)(e_j - e_k)', plus its rows' sums on the diagonal.
        """
        matrix = self.scores.T @ (sparse.diags_array(self.weights) @ self.scores)
        upper, units = sparse.triu(matrix, 1, "coo"), sparse.eye_array(matrix.shape[0], format="csr")
        scores = sparse.vstack([units[upper.row] - units[upper.col], units], "csr")
        return self._replace(scores=scores, weights=np.append(-upper.data, matrix.sum(1)))


def meat(scores: Scores) -> Meat:
    """Under the rows' own sampling. A jackknife's clusters get the plain sandwich here."""
    sampling: Sampling = scores.rows.outline.sampling
    if sampling.n_clusters is None:
        return _of_rows(scores, lambda part: 1 / part.frequencies)
    along, of_cuts, strata = scores.by_cluster(), cut_scores(scores), sampling.strata
    if strata is None:
        return Meat.of(along, of_cuts, np.ones(len(along)))
    multipliers, totals = strata.multipliers, membership(strata.of_cluster, len(strata.sizes))
    centring = Meat.of(totals @ along, None if of_cuts is None else totals @ of_cuts, -multipliers / strata.sizes)
    if strata.rows_are_units:
        return _of_rows(scores, lambda part: multipliers[part.clusters]).joined(centring)
    return Meat.of(along, of_cuts, multipliers[strata.of_cluster]).joined(centring)


def cut_scores(scores: Scores) -> Any:
    """The clusters' sparse scores of a band's thresholds, or None if there is no band."""
    if not scores.search.model.banded:
        return None

    def of_part(part: Any, _: np.ndarray, of_cuts: Any) -> Any:
        return sparse.csr_array(membership(part.clusters, scores.n_clusters) @ of_cuts)

    return scores.of_rows(of_part, lambda first, second: first + second)


def _of_rows(scores: Scores, multipliers: RowValues) -> Meat:
    if not scores.search.model.banded:
        return Meat(scores.row_products(multipliers))

    def of_part(part: Problem, along: np.ndarray, of_cuts: Any) -> Meat:
        return Meat.of(along, of_cuts, multipliers(part)).condensed()

    return scores.of_rows(of_part, lambda first, second: first.joined(second).condensed())


def sandwich(directions: np.ndarray, band: BandCovariance | None, meat: Meat) -> Covariance:
    """In the internal parameters, where a unit moves the estimates by S y + T^-1 u.

    S are the `directions`, and y and u are the unit's scores along them and of the band T. With R R' the sum of
    y y', and N = T^-1 (sum of u y') R'^-1, the sum of the moves' outer products is

        (S R + N)(S R + N)' + T^-1 (sum of u u') T^-1 - N N'.
    """
    values, vectors = np.linalg.eigh(meat.along)
    kept = values > _LEAST_SHARE * values.max(initial=0)
    lengths = np.sqrt(np.where(kept, values, 0))
    root = directions @ (vectors * lengths)
    if band is None:
        return Covariance(root)
    shared = band.solve(meat.across @ (vectors / np.where(kept, lengths, np.inf)))
    root[: len(band)] += shared
    return Covariance(
        root, replace(band, scores=sparse.csr_array(meat.scores), weights=meat.weights, less=shared.copy())
    )
