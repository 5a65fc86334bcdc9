"""The information at an optimum, taken apart into its firm and its flat directions.

Tolerances are powers of the machine's precision, and are quoted for float64. In float32
each is about the square root of that.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.linalg import lapack

from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.optim.information import Band, Information, factorize
from jaxordinal.runtime.control import matmul, namespace

_FLAT_POWER = 0.7  # 1e-11. A sum over many rows can leave an eigenvalue of 0 at a thousand times the precision.
_SADDLE_POWER = 0.38  # 1e-6. At the last step's distance from a flat ridge, curvature is about that far from 0.
_MOVE_POWER = 0.25  # 1e-4. A flat eigenvector is known far better than this, so a smaller move is its error.
_SOFTEST = 1e-6  # Of the largest diagonal entry. A smaller one is not scaled up, so it can show as flat.
_RESIDUAL_MARGIN = 100  # How far a curvature must exceed the gradient that is left, to be more than its effect.
_GENERIC_DIRECTIONS = 16
_MANY_PARAMETERS = 100
# A variance of 0 is moved by no direction at first order.
# Its usual move is then below 1e-9, and one below 1e-12 is rounding.
_AT_REST_POWER, _ROUNDING_POWER = 0.57, 0.77


class Curvature(NamedTuple):
    """Directions that diagonalise the information, once any band is eliminated. It holds NumPy or JAX arrays.

    Attributes:
        directions: (size, m), along which the information is `values`, in rising order.
        firm: which of them have a curvature that is surely positive.
        condition: the largest curvature times the largest variance. Infinite if a direction is flat.
        saddle: whether some direction curves the wrong way.
    """

    directions: Any
    values: Any
    firm: Any
    condition: Any
    saddle: Any
    band: Band | None

    @classmethod
    def of(cls, information: Information, residual: Any = 0) -> "Curvature":
        """`residual` is a gradient that would not vanish. On a curved ridge it passes for curvature of its own size."""
        xp, limits = namespace(information.dense), np.finfo(information.dense.dtype)
        eps, tiny = float(limits.eps), float(limits.tiny) ** (1 / 3)
        # The last trial of a failed search may have been out of bounds.
        dense, band = jax.tree.map(lambda part: xp.where(xp.isfinite(part), part, 0), information)
        diagonal, size = abs(xp.diagonal(dense)), len(dense)
        if band is not None:
            band = band._replace(diagonal=xp.maximum(band.diagonal, tiny))
            with np.errstate(all="ignore"):
                factor: Any = factorize(Information(dense, band))
            dense = xp.nan_to_num(matmul(factor.lower, factor.lower.T))

        # Scaled to a unit diagonal, a stiff parameter does not make the others look flat.
        largest = diagonal.max(initial=tiny)
        units = xp.sqrt(xp.maximum(diagonal, _SOFTEST * largest))
        least_firm = xp.maximum(eps**_FLAT_POWER, _RESIDUAL_MARGIN * residual / largest)
        values, vectors = _diagonalised(dense / units[None] / units[:, None], least_firm)
        vectors = vectors / units[:, None]
        firm = values > least_firm
        variances = (vectors**2 / xp.where(firm, values, xp.inf)[None]).sum(1)
        condition = xp.where(firm.all(), largest * variances.max(initial=0), xp.inf)
        if band is not None:  # The thresholds follow each direction, to stay at their best.
            vectors = xp.concatenate([-matmul(factor.band.border.reshape(len(band.diagonal), size), vectors), vectors])
            vectors = band.knots.to_parameters(vectors) if band.knots else vectors
        return cls(vectors, values, firm, condition, (values < -(eps**_SADDLE_POWER)).any(), band)

    @property
    def root(self) -> np.ndarray:
        """(size, firm directions), whose outer product is the inverse information along them. On the host only."""
        return self.directions[:, self.firm] / np.sqrt(self.values[self.firm])

    @property
    def flat(self) -> Any:
        """The other directions, of unit length, the most downward-curving first. Traced, the firm ones are zeros."""
        xp = namespace(self.directions)
        directions = self.directions[:, ~self.firm] if xp is np else self.directions
        directions = directions / xp.linalg.norm(directions, axis=0, keepdims=True)
        return directions if xp is np else xp.where(self.firm[None], 0, directions)


def _diagonalised(matrix: Any, least_firm: Any) -> tuple[Any, Any]:
    """The eigenvalues and vectors. If a large matrix is surely firm, its Cholesky factor gives directions sooner."""
    if (
        isinstance(matrix, np.ndarray)
        and len(matrix) > _MANY_PARAMETERS
        and (factor := factorize(Information(matrix))).firmness > 0
    ):
        directions = lapack.dtrtri(factor.lower, lower=True, overwrite_c=True)[0].T
        if least_firm * np.einsum("ij,ij", directions, directions) < 1:  # The inverse's trace bounds its eigenvalues.
            return np.ones(len(matrix)), directions
    return namespace(matrix).linalg.eigh(matrix)


def moved_by(model: Model, scaling: Scaling, params: Any, directions: Any, share: float | None = None) -> Any:
    """Which of `Parameters.flat()` change along any of some unit directions, by a `share` of what is usual for them."""
    eps = float(np.finfo(params.dtype).eps)
    # What is usual is the mean move along a few random directions, which makes the test free of units.
    generic = np.random.default_rng(0).normal(size=(model.size, _GENERIC_DIRECTIONS)).astype(params.dtype)
    with np.errstate(over="ignore", invalid="ignore"):  # Estimates that overflow are refused later.
        moves = abs(scaling.jacobian(model, params, namespace(directions).concatenate([generic, directions], axis=1)))
    usual, largest = moves[:, :_GENERIC_DIRECTIONS].mean(1), moves[:, _GENERIC_DIRECTIONS:].max(1, initial=0)
    at_rest = (usual < eps**_AT_REST_POWER) & (largest < eps**_ROUNDING_POWER)
    return (largest > (share or eps**_MOVE_POWER) * usual) & ~at_rest
