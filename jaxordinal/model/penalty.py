"""Penalties. Each has two forms: what the user states, and a `Penalty` on the internal parameters.

A new one needs a class of each form here. `Search.of` asks the first for the second, and the objective adds that.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.model.model import Model
from jaxordinal.optim.information import Band, Evaluation, Information
from jaxordinal.runtime.control import namespace, surely


class Penalty(Protocol):
    """A term that is added to the negative log-likelihood. It must be a pytree, and work on NumPy and JAX arrays."""

    def evaluate(self, params: Any) -> Evaluation:
        """Its value, gradient and Hessian at the flat internal parameters."""


class Quadratic(NamedTuple):
    """The `Penalty` params' matrix params / 2. The matrix leaves out any band of thresholds, which go unpenalised."""

    matrix: Any

    def evaluate(self, params: Any) -> Evaluation:
        xp, band = namespace(params, self.matrix), len(params) - len(self.matrix)
        gradient = xp.concatenate([xp.zeros(band, params.dtype), (self.matrix * params[None, band:]).sum(1)])
        shapes = band, band - 1, (band, len(self.matrix))
        empty = Band(*(xp.zeros(shape, params.dtype) for shape in shapes)) if band else None
        return Evaluation((gradient * params).sum() / 2, gradient, Information(self.matrix, empty))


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
        if q:
            basis = model.cut_basis.astype(deviations.dtype)
            steps = np.diff(basis, axis=0)
            means, differences = xp.asarray(basis.T @ basis / len(basis)), xp.asarray(steps.T @ steps)
            across_cuts = self.slopes * means + self.differences * differences
            by_column = xp.diag(xp.pad(variances[:q], (1, 0)))  # A row of the cuts starts with its threshold.
            matrix += xp.pad(xp.kron(across_cuts, by_column), (0, len(matrix) - before))
        return Quadratic(matrix)
