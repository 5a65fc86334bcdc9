"""Penalties. Each has two forms: what the user states, and a `Penalty` on the internal parameters.

A new one needs a class of each form here. `Search.of` asks the first for the second, and the objective adds that.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.kernels.arrays import matmul
from jaxordinal.model.model import Model
from jaxordinal.optim.information import Band, Evaluation, Information
from jaxordinal.runtime.control import namespace, surely


class Penalty(Protocol):
    """A term that is added to the negative log-likelihood. It must be a pytree, and work on NumPy and JAX arrays."""

    def evaluate(self, params: Any) -> Evaluation:
        """Its value, gradient and Hessian at the flat internal parameters."""


class Quadratic(NamedTuple):
    """The `Penalty` (params' matrix params + the sum of weights * (contrasts @ params)^2) / 2.

    Both leave out any band of thresholds, which go unpenalised. The contrasts stand apart because
    a stiff one, multiplied out, would lose its small value in the rounding of large terms.
    """

    matrix: Any
    contrasts: Any
    weights: Any

    def evaluate(self, params: Any) -> Evaluation:
        xp, band = namespace(params, self.matrix), len(params) - len(self.matrix)
        free = params[band:]
        pull, differences = matmul(self.matrix, free), matmul(self.contrasts, free)
        value = ((pull * free).sum() + (self.weights * differences**2).sum()) / 2
        gradient = xp.concatenate(
            [xp.zeros(band, params.dtype), pull + matmul(self.weights * differences, self.contrasts)]
        )
        hessian = (
            self.matrix + matmul(self.contrasts.T * self.weights[None], self.contrasts)
            if len(self.weights)
            else self.matrix
        )
        shapes = band, band - 1, (band, len(self.matrix))
        empty = Band(*(xp.zeros(shape, params.dtype) for shape in shapes)) if band else None
        return Evaluation(value, gradient, Information(hessian, empty))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ridge:
    """A quadratic penalty, subtracted from the log-likelihood.

    With b = beta * sd(x), the slope per standard deviation of its column, it is

        slopes / 2 * sum(b^2) + differences / 2 * sum((b_{j+1} - b_j)^2).

    A cutpoint-specific column adds the mean of its b_j^2, so it costs what a shared one does
    when its slopes agree. Thresholds, scale slopes and variances are never penalised. With scale
    terms, beta is measured where they are at their means.

    Attributes:
        slopes: shrinks slopes towards 0, as a normal prior of variance 1 / slopes would.
        differences: shrinks cutpoint-specific slopes towards each other: towards proportional odds.
        standardize: with False, b is beta itself, so that no rare dummy or outlier changes its penalty.
    """

    slopes: Any = 0.0
    differences: Any = 0.0
    standardize: bool = field(default=True, metadata={"static": True})

    @property
    def is_zero(self) -> bool:
        """Whether it is known to do nothing."""
        return surely(self.slopes == 0) and surely(self.differences == 0)

    def checked(self) -> "Ridge":
        """The penalty as plain numbers."""
        for name, strength in {"slopes": self.slopes, "differences": self.differences}.items():
            if not (isinstance(strength, int | float | np.number | jax.Array) and 0 <= strength < np.inf):
                raise DataError(f"Ridge({name}={strength!r}) must be a finite number that is 0 or more.")
        if not isinstance(self.standardize, bool | np.bool_):
            raise DataError(f"Ridge(standardize={self.standardize!r}) must be True or False.")
        return Ridge(float(self.slopes), float(self.differences), bool(self.standardize))

    def internal(self, model: Model, deviations: Any) -> Quadratic:
        """`deviations` is the b of a unit slope of each internal column, cutpoint-specific ones first."""
        xp, q, variances = namespace(deviations), model.varying, deviations**2
        before, after = model.positions.cuts.stop - model.band_size, model.size - model.positions.shared.stop
        matrix = xp.diag(xp.pad(self.slopes * variances[q:], (before, after)))
        if not q:
            return Quadratic(matrix, matrix[:0], variances[:0])
        # A row of the cuts holds a threshold, and then that cutpoint's slopes.
        basis, slopes_of_row = model.cut_basis.astype(deviations.dtype), np.eye(q, 1 + q, 1, deviations.dtype)
        mean_squares = xp.kron(basis.T @ basis / len(basis), xp.diag(xp.pad(self.slopes * variances[:q], (1, 0))))
        contrasts = np.pad(np.kron(np.diff(basis, axis=0), slopes_of_row), ((0, 0), (0, len(matrix) - before)))
        weights = xp.tile(self.differences * variances[:q], len(basis) - 1)
        return Quadratic(matrix + xp.pad(mean_squares, (0, len(matrix) - before)), xp.asarray(contrasts), weights)
