"""The information at an optimum: its inverse in the user's parameters, and its flat directions."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np
from scipy.linalg import cholesky_banded, solve_banded

from jaxordinal.errors import DataError
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.optim.information import Band, Information, band_inverse_diagonal, factorize
from jaxordinal.runtime.compilation import compiled

_FLAT = 1e-11
_SOFTEST = 1e-6  # of the largest diagonal entry: below it, an entry is not scaled up
_TINY = 1e-100
_COMPLEX_STEP = 1e-30

_factorize = compiled(factorize)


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
    own = solve_banded((0, 1), upper, np.eye(len(band.diagonal)))
    return np.hstack([root, np.pad(own, ((0, len(root) - len(own)), (0, 0)))])


def directional_derivatives(
    function: Callable[[np.ndarray], np.ndarray], point: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """The Jacobian of an analytic function of (..., size) times `directions` (size, m).

    f(x + i h d) = f(x) + i h f'(x) d to second order, so its imaginary part is the derivative, with no
    cancellation and nothing to compile.
    """
    return function(point + 1j * _COMPLEX_STEP * directions.T).imag.T / _COMPLEX_STEP


def user_jacobian(model: Model, scaling: Scaling, params: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """The Jacobian of `Parameters.flat()` times `directions`."""
    return directional_derivatives(lambda at: scaling.to_user(model.unpack(at)).flat(), params, directions)


class Curvature:
    """The eigenvectors of the information, once any band is eliminated and the padding left out.

    Attributes:
        root: (size, firm directions), whose outer product is the inverse information along them.
        flat: (size, flat directions), of unit length, the most downward-curving first.
        condition: the largest curvature times the largest variance; infinite if a direction is flat.
        saddle: whether some direction curves the wrong way.
    """

    def __init__(
        self, model: Model, scaling: Scaling, params: np.ndarray, information: Information, residual: float = 0
    ) -> None:
        """`residual` is a gradient that would not vanish. On a curved ridge it passes for curvature of its own size."""
        self._model, self._scaling, self._params, self._band = model, scaling, params, information.band
        dense, lift = np.asarray(information.dense), np.eye(len(information.dense))
        real = model.real(len(scaling.location.centre) - model.varying)[model.size - len(dense) :]
        diagonal = np.abs(np.diag(dense))[real]
        if information.band is not None:
            self._band = information.band._replace(diagonal=np.maximum(information.band.diagonal, _TINY))
            lower, solved, _ = jax.device_get(_factorize(information._replace(band=self._band)))
            dense, lift = np.nan_to_num(lower @ lower.T), np.concatenate([-solved.border, lift])

        # Scaled to a unit diagonal, a stiff parameter does not make the others look flat.
        largest = diagonal.max(initial=_TINY)
        units = np.sqrt(np.maximum(diagonal, _SOFTEST * largest))
        values, vectors = np.linalg.eigh(dense[np.ix_(real, real)] / units / units[:, None])
        vectors, firm = lift[:, real] @ (vectors / units[:, None]), values > max(_FLAT, 100 * residual / largest)
        self.root = vectors[:, firm] / np.sqrt(values[firm])
        self.flat = vectors[:, ~firm] / np.linalg.norm(vectors[:, ~firm], axis=0)
        variances = np.square(self.root[model.size - len(dense) :]).sum(1)
        self.condition = largest * variances.max(initial=0) if firm.all() else np.inf
        self.saddle = bool((values < -1e-6).any())

    def in_user_units(self, directions: np.ndarray) -> np.ndarray:
        return user_jacobian(self._model, self._scaling, self._params, directions)

    def at_mean_scale(self, directions: np.ndarray) -> np.ndarray:
        """As `in_user_units`, but free of the origin of any scale column."""
        return user_jacobian(self._model, replace(self._scaling, at_mean_scale=True), self._params, directions)

    def moved_by(self, directions: np.ndarray, share: float = 1e-4) -> np.ndarray:
        """Which of the user's parameters change along any of these unit directions."""
        generic = np.random.default_rng(0).normal(size=(self._model.size, 16))
        with np.errstate(over="ignore", invalid="ignore"):  # Estimates that overflow are refused later.
            yardstick, moves = np.abs(self.in_user_units(generic)).mean(1), np.abs(self.in_user_units(directions))
        return moves.max(1, initial=0) > share * yardstick + 1e-12 * (yardstick < 1e-9)

    def sandwich(self, meat: np.ndarray) -> Covariance:
        root = _with_band(self.root, self._band)
        values, vectors = np.linalg.eigh(root.T @ meat @ root)
        return Covariance(self._user_root(root @ (vectors * np.sqrt(np.abs(values)))))

    def _user_root(self, root: np.ndarray) -> np.ndarray:
        root = self.in_user_units(root)
        if self.flat.size:
            root[self.moved_by(self.flat)] = np.nan
        return root

    def covariance(self) -> Covariance:
        root = self._user_root(self.root)
        if self._band is None:
            return Covariance(root)
        unit = self.in_user_units(np.eye(self._model.size, 1))[0, 0]
        band = self._band._replace(
            diagonal=self._band.diagonal / unit**2, off_diagonal=self._band.off_diagonal / unit**2
        )
        return Covariance(root, band, np.asarray(band_inverse_diagonal(band)))
