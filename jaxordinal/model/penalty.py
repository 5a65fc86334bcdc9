"""The ridge penalty."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.model.model import Model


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
        standardize: with False, b is beta itself, so a rare dummy or an outlier does not weaken its penalty.
    """

    slopes: Any = 0.0
    differences: Any = 0.0
    standardize: bool = field(default=True, metadata={"static": True})

    def checked(self) -> "Ridge":
        """The penalty as plain numbers."""
        for name, strength in {"slopes": self.slopes, "differences": self.differences}.items():
            if not (isinstance(strength, int | float | np.number | jax.Array) and 0 <= strength < np.inf):
                raise DataError(f"Ridge({name}={strength!r}) must be a finite number that is 0 or more.")
        if not isinstance(self.standardize, bool | np.bool_):
            raise DataError(f"Ridge(standardize={self.standardize!r}) must be True or False.")
        return Ridge(float(self.slopes), float(self.differences), bool(self.standardize))


def penalty_matrix(model: Model, ridge: Ridge, deviations: Any) -> Any:
    """The penalty's Hessian in the flat parameters, less any band, from NumPy or JAX.

    Args:
        deviations: the b of a unit slope of each internal column, cutpoint-specific ones first.
            Shared columns beyond them are padding, which a unit penalty holds at 0.
    """
    xp, q, dtype = deviations.__array_namespace__(), model.varying, deviations.dtype
    variances = deviations**2
    padding = xp.ones(q + model.shared - len(variances), dtype)
    diagonal = xp.concatenate([ridge.slopes * variances[q:], padding])
    cuts = 0 if model.banded else model.slices[0].stop
    after = model.size - model.slices[1].stop
    matrix = xp.diag(xp.pad(diagonal, (cuts, after)))
    if q:
        basis = model.cut_basis.astype(dtype)
        steps = np.diff(basis, axis=0)
        across = ridge.slopes * xp.asarray(basis.T @ basis / len(basis)) + ridge.differences * xp.asarray(
            steps.T @ steps
        )
        matrix += xp.pad(xp.kron(across, xp.diag(xp.pad(variances[:q], (1, 0)))), (0, len(matrix) - cuts))
    return matrix
