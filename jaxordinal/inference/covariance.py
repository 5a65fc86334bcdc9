"""The covariance of the estimates, in the user's parameters.

Every interval, test and effect reads it through `Covariance`. So a new kind is one function here
that makes such a value from a solution, and `inference/optimum.py` chooses among them.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky_banded, solve_banded

from jaxordinal.errors import DataError
from jaxordinal.fitting.curvature import moved_by
from jaxordinal.fitting.solve import Solution
from jaxordinal.model.model import Model
from jaxordinal.optim.information import Band, band_inverse_diagonal


@dataclass(frozen=True)
class Covariance:
    """root @ root.T, plus the inverse of a tridiagonal matrix in the leading block if there is one.

    A parameter that has no standard error has NaN in its row of `root`.
    """

    root: np.ndarray
    band: Band | None = None
    band_variances: np.ndarray | None = None

    def variances(self) -> np.ndarray:
        variances = np.square(self.root).sum(1)
        if self.band_variances is not None:
            variances[: len(self.band_variances)] += self.band_variances
        return variances

    def errors_of(self, rows: np.ndarray) -> np.ndarray:
        """The standard errors of rows @ parameters."""
        used = np.flatnonzero(rows.any(0))
        return np.sqrt(np.abs(((rows[:, used] @ self.between(used)) * rows[:, used]).sum(1)))

    def dense_root(self) -> np.ndarray:
        """A matrix whose outer product is the whole covariance."""
        if np.isnan(self.root).any():
            raise DataError("Some parameters have no standard error, so nothing that depends on them has one.")
        return _with_band(self.root, self.band)

    def between(self, rows: np.ndarray) -> np.ndarray:
        """The covariance matrix of the parameters at these positions."""
        matrix = self.root[rows] @ self.root[rows].T
        if self.band is not None:
            diagonal, off = np.asarray(self.band.diagonal), np.asarray(self.band.off_diagonal)
            inside = np.flatnonzero(rows < len(diagonal))
            units = np.arange(len(diagonal))[:, None] == rows[inside]
            inverse = solve_banded((1, 1), [np.pad(off, (1, 0)), diagonal, np.pad(off, (0, 1))], units.astype(float))
            matrix[np.ix_(inside, inside)] += inverse[rows[inside]]
        return matrix


def _with_band(root: np.ndarray, band: Band | None) -> np.ndarray:
    """`root` with further columns for the inverse of the band."""
    if band is None:
        return root
    upper = cholesky_banded([np.pad(band.off_diagonal, (1, 0)), band.diagonal])
    of_band = solve_banded((0, 1), upper, np.eye(len(band.diagonal)))
    return np.hstack([root, np.pad(of_band, ((0, len(root) - len(of_band)), (0, 0)))])


def model_covariance(model: Model, solution: Solution) -> Covariance:
    """J H^-1 J', where H is the observed information and J the Jacobian of the user's parameters."""
    root, band = _in_user_units(model, solution, solution.curvature.root), solution.curvature.band
    if band is None:
        return Covariance(root)
    unit = solution.scaling.jacobian(model, solution.minimum.params, np.eye(model.size, 1))[0, 0]
    band = band._replace(diagonal=band.diagonal / unit**2, off_diagonal=band.off_diagonal / unit**2)
    return Covariance(root, band, np.asarray(band_inverse_diagonal(band)))


def sandwich_covariance(model: Model, solution: Solution, meat: np.ndarray) -> Covariance:
    """J H^-1 M H^-1 J', where the meat M is the sum of the independent units' outer products of scores."""
    root = _with_band(solution.curvature.root, solution.curvature.band)
    values, vectors = np.linalg.eigh(root.T @ meat @ root)
    return Covariance(_in_user_units(model, solution, root @ (vectors * np.sqrt(np.abs(values)))))


def _in_user_units(model: Model, solution: Solution, root: np.ndarray) -> np.ndarray:
    """A parameter that a flat direction moves has no standard error."""
    params, curvature = solution.minimum.params, solution.curvature
    root = solution.scaling.jacobian(model, params, root)
    if not curvature.firm.all():
        root[moved_by(model, solution.scaling, params, curvature.flat)] = np.nan
    return root
