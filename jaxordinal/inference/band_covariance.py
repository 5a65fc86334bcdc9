"""The part of many thresholds' covariance that no slope accounts for, at a cost that follows their number."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dtbtrs

from jaxordinal.optim.information import Band, band_pivots, solve_band

_SLAB_NUMBERS = 2**22
_WEAK_COUPLING = 1e-3  # To divide by a smaller ratio would magnify the rounding of running sums.


@dataclass(frozen=True)
class BandCovariance:
    """T^-1 for a tridiagonal T; or with `scores`, the sandwich T^-1 U' diag(weights) U T^-1 - less less'.

    Attributes:
        diagonal, off_diagonal: of T. An infinite diagonal entry gives its threshold no part in this.
        scores: U, sparse, with a column for each threshold.
    """

    diagonal: np.ndarray
    off_diagonal: np.ndarray
    scores: Any = None
    weights: Any = None
    less: Any = None

    @classmethod
    def of(cls, band: Band) -> "BandCovariance":
        if band.knots is None:
            return cls(band.diagonal, band.off_diagonal)
        diagonal, off_diagonal = np.full(band.knots.length, np.inf), np.zeros(band.knots.length - 1)
        diagonal[band.knots.between], off_diagonal[band.knots.between[:-1]] = band.diagonal, band.off_diagonal
        return cls(diagonal, off_diagonal)

    def __len__(self) -> int:
        return len(self.diagonal)

    def times(self, unit: float) -> "BandCovariance":
        """That of the thresholds times a number."""
        scaled = replace(self, diagonal=self.diagonal / unit**2, off_diagonal=self.off_diagonal / unit**2)
        return scaled if self.scores is None else replace(scaled, scores=self.scores / unit, less=self.less * unit)

    def solve(self, columns: np.ndarray) -> np.ndarray:
        """T^-1 columns."""
        return solve_band(Band(self.diagonal, self.off_diagonal, None), columns) if columns.size else columns

    def between(self, rows: np.ndarray) -> np.ndarray:
        """The covariance matrix of rows @ thresholds."""
        solved = self.solve(rows.T)
        if self.scores is None:
            return rows @ solved
        filled = np.hstack(
            [self.scores.T @ (self.weights[:, None] * (self.scores @ slab)) for slab in self._slabs(solved)]
        )
        return solved.T @ filled - (rows @ self.less) @ (rows @ self.less).T

    def variances_of(self, rows: np.ndarray) -> np.ndarray:
        """The diagonal of `between`."""
        solved = self.solve(rows.T)
        if self.scores is None:
            return np.einsum("rk,kr->r", rows, solved)
        whole = np.concatenate([self.weights @ np.square(self.scores @ slab) for slab in self._slabs(solved)])
        return whole - np.square(rows @ self.less).sum(1)

    def _slabs(self, columns: np.ndarray) -> list[np.ndarray]:
        """Few enough at a time that their products with the scores stay small."""
        return np.array_split(columns, 1 + columns.shape[1] * len(self.weights) // _SLAB_NUMBERS, axis=1)

    @property
    def variances(self) -> np.ndarray:
        return self._neighbours[0]

    @property
    def covariances(self) -> np.ndarray:
        """Of each threshold with the next."""
        return self._neighbours[1]

    @cached_property
    def _neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """G = T^-1 decays from its diagonal by ratios that depend only on the place (Meurant, SIMAX, 1992):

        G[k, j + 1] = up[j] G[k, j] for k <= j,        G[j, k] = down[j] G[j + 1, k] for k > j.
        """
        off = self.off_diagonal
        forward, backward = band_pivots(self.diagonal, off), band_pivots(self.diagonal[::-1], off[::-1])[::-1]
        up, down = -off / backward[1:], -off / forward[:-1]
        own = 1 / (forward + np.append(off * up, 0))
        if self.scores is None:
            return own, up * own[:-1]
        variances, covariances = self._of_scores(own, up, down)
        weak = np.flatnonzero((down < _WEAK_COUPLING) & (own[:-1] > 0) & (own[1:] > 0))
        variances = variances - np.square(self.less).sum(1)
        covariances -= (self.less[:-1] * self.less[1:]).sum(1)
        for some in np.array_split(weak, 1 + len(weak) * len(self) // _SLAB_NUMBERS):
            sums = self.variances_of(1.0 * (abs(np.arange(len(self)) - some[:, None] - 0.5) < 1))
            covariances[some] = (sums - variances[some] - variances[some + 1]) / 2
        return variances, covariances

    def _of_scores(self, own: np.ndarray, up: np.ndarray, down: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For one row u of U, let L_j be the sum of G[j, k] u_k over k <= j, and R_j that over k >= j. Then

            (G u)_j = L_j + down_j R_j+1,        (G u)_j+1 = up_j L_j + R_j+1.

        Between the entries of u, L and R only decay by those ratios, and L_j down_j R_j+1 / G[j, j] is constant.
        So the sums over all rows of their squares and product change only at entries, and are running sums.
        """
        scores = sparse.csr_array(self.scores).sorted_indices()
        row, place = np.repeat(np.arange(scores.shape[0]), np.diff(scores.indptr)), scores.indices
        terms, weights = own[place] * scores.data, self.weights[row]

        def carried(ratios: np.ndarray) -> np.ndarray:
            """The product of the ratios between each entry and the next of its row."""
            logs = np.append(0, np.cumsum(np.log(np.maximum(ratios, 1e-30))))
            return np.exp(np.where(np.diff(row) == 0, np.diff(logs[place]), -np.inf))

        def by_place(changes: np.ndarray) -> np.ndarray:
            return np.bincount(place, weights * changes, len(own))

        left, right = _running(carried(up), terms), _running(carried(down)[::-1], terms[::-1])[::-1]
        left_squares = _running(up**2, by_place(terms * (2 * left - terms)))
        right_squares = _running(down[::-1] ** 2, by_place(terms * (2 * right - terms))[::-1])[::-1]
        products = own * np.cumsum(by_place(scores.data * (right - left)))
        variances = left_squares + 2 * products + np.append(down**2 * right_squares[1:], 0)
        across = products[:-1] * (up + 1 / np.maximum(down, _WEAK_COUPLING))
        covariances = up * left_squares[:-1] + across + down * right_squares[1:]
        return variances, np.where((own[:-1] > 0) & (own[1:] > 0), covariances, 0)


def _running(ratios: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """x with x[0] = terms[0] and x[i + 1] = ratios[i] x[i] + terms[i + 1]."""
    bidiagonal = np.stack([np.ones(len(terms)), np.append(-ratios, 0)])
    return dtbtrs(bidiagonal, terms[:, None], uplo="L", diag="U")[0][:, 0]
