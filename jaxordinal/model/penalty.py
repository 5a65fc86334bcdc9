"""Penalties. Each has two forms: a `StatedPenalty` as the user writes it, and a `Penalty` on the internal parameters.

The engine knows only those two protocols. A new penalty is a class of each form here, which `api/options.py`
and `pipelines/estimate.py` must admit, and `api/saving/document.py` must save. Newton's method needs it to be smooth.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.kernels.arrays import matmul
from jaxordinal.model.model import Model
from jaxordinal.model.moments import Moments
from jaxordinal.model.scaling import Basis
from jaxordinal.optim.information import Band, Evaluation, Information
from jaxordinal.runtime.control import namespace, surely


class Penalty(Protocol):
    """A term that is added to the negative log-likelihood. It must be a pytree, and work on NumPy and JAX arrays."""

    def evaluate(self, params: Any) -> Evaluation:
        """Its value, gradient and Hessian at the flat internal parameters."""


class StatedPenalty(Protocol):
    """A penalty in the user's units. It must be a pytree, whose strengths may be traced."""

    @property
    def is_zero(self) -> bool:
        """Whether it is known to do nothing."""

    @property
    def bounds_slopes(self) -> Any:
        """Whether it keeps every slope finite and unique, so that rank and separation do not matter."""

    @property
    def bounds_differences(self) -> Any:
        """Whether it keeps the differences of cutpoint-specific slopes finite."""

    @property
    def standardize(self) -> bool:
        """Whether `internal` needs the columns' moments, which cost a pass."""

    def suited(self, location: Basis, n_varying: int, total_weight: Any) -> Basis:
        """Internal columns like these, in which the penalised information is well conditioned."""

    def internal(self, model: Model, location: Basis, moments: Moments | None, used_cuts: Any = None) -> Penalty:
        """From the basis of the location columns, their weighted moments, and any mask of cutpoints that count."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pinned:
    """Any `Penalty`, and a spring of these stiffnesses that holds idle parameters at 0, where no row moves them."""

    penalty: Penalty | None
    stiffness: Any
    band: int = field(metadata={"static": True})

    def evaluate(self, params: Any) -> Evaluation:
        xp, pull, dense = namespace(params), self.stiffness * params, len(params) - self.band
        nothing = Information(xp.zeros((dense, dense), params.dtype), Band.zeros(self.band, dense, params.dtype))
        spring = Evaluation((pull * params).sum() / 2, pull, nothing.shifted(self.stiffness))
        return spring if self.penalty is None else jax.tree.map(xp.add, spring, self.penalty.evaluate(params))


class Scaled(NamedTuple):
    """A `Penalty` times a number, for a fit of that share of the rows."""

    penalty: Penalty
    factor: float

    def evaluate(self, params: Any) -> Evaluation:
        return jax.tree.map(lambda part: self.factor * part, self.penalty.evaluate(params))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Leading:
    """A `Penalty` for a fit without the last `omitted` parameters, the random effects' roots, which it takes as 0.

    Without them a model of many levels has a `band` of thresholds.
    """

    penalty: Penalty
    omitted: int = field(metadata={"static": True})
    band: int = field(metadata={"static": True})

    def evaluate(self, params: Any) -> Evaluation:
        whole = namespace(params).concatenate([params, np.zeros(self.omitted, params.dtype)])
        value, gradient, (dense, _) = self.penalty.evaluate(whole)
        end, count = len(dense) - self.omitted, len(params) - self.band
        kept, band = slice(end - count, end), Band.zeros(self.band, count, params.dtype)
        return Evaluation(value, gradient[: len(params)], Information(dense[kept, kept], band))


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
        return Evaluation(value, gradient, Information(hessian, Band.zeros(band, len(free), params.dtype)))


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

    def checked(self) -> "Ridge":
        for name, strength in {"slopes": self.slopes, "differences": self.differences}.items():
            if not (isinstance(strength, int | float | np.number | jax.Array) and 0 <= strength < np.inf):
                raise DataError(f"Ridge({name}={strength!r}) must be a finite number that is 0 or more.")
        if not isinstance(self.standardize, bool | np.bool_):
            raise DataError(f"Ridge(standardize={self.standardize!r}) must be True or False.")
        return Ridge(float(self.slopes), float(self.differences), bool(self.standardize))

    @property
    def is_zero(self) -> bool:
        return surely(self.slopes == 0) and surely(self.differences == 0)

    @property
    def bounds_slopes(self) -> Any:
        return namespace(self.slopes).not_equal(self.slopes, 0)

    @property
    def bounds_differences(self) -> Any:
        return namespace(self.differences).not_equal(self.differences, 0)

    def suited(self, location: Basis, n_varying: int, total_weight: Any) -> Basis:
        xp = namespace(total_weight)
        if location.rotation is not None:
            # Mixing the cutpoint-specific columns would make the penalty on their differences very stiff.
            varying = np.arange(len(location.centre)) < n_varying
            unmixed, identity = (
                self.bounds_differences & np.outer(varying, varying),
                np.eye(len(varying), dtype=total_weight.dtype),
            )
            location = location._replace(rotation=xp.where(unmixed, identity, location.rotation))
        if not self.standardize:  # In a column's own units, a tiny spread would make its penalty dwarf all else.
            location = location._replace(spread=xp.hypot(location.spread, xp.sqrt(self.slopes / total_weight)))
        return location

    def internal(self, model: Model, location: Basis, moments: Moments | None, used_cuts: Any = None) -> Quadratic:
        xp, q, dtype = namespace(location.spread), model.varying, location.spread.dtype
        # The squared b of a unit slope of each scaled column. A constant column's is 1, which holds its slope at 0.
        squares = 1 / location.spread**2
        squares = squares if moments is None else xp.where(moments.constant, 1, moments.variance * squares)
        before, after = model.positions.cuts.stop - model.band_size, model.size - model.positions.shared.stop
        matrix = xp.diag(xp.pad(self.slopes * squares[q:], (before, after)))
        contrasts, weights = matrix[:0], squares[:0]
        if q:
            # A row of the cuts holds a threshold, and then that cutpoint's slopes.
            basis, slopes_of_row = model.cut_basis.astype(dtype), np.eye(q, 1 + q, 1, dtype)
            used = xp.ones(len(basis), dtype) if used_cuts is None else used_cuts.astype(dtype)
            mean = matmul(basis.T * used[None], basis) / used.sum()
            mean_squares = xp.kron(mean, xp.diag(xp.pad(self.slopes * squares[:q], (1, 0))))
            matrix += xp.pad(mean_squares, (0, len(matrix) - before))
            contrasts = xp.pad(np.kron(np.diff(basis, axis=0), slopes_of_row), ((0, 0), (0, len(matrix) - before)))
            weights = xp.kron(used[1:], self.differences * squares[:q])
        if location.rotation is None:
            return Quadratic(matrix, contrasts, weights)
        unrotated = _unrotating(model, location.rotation)
        return Quadratic(matmul(unrotated.T, matmul(matrix, unrotated)), matmul(contrasts, unrotated), weights)


def _unrotating(model: Model, rotation: Any) -> Any:
    """The matrix that takes the slopes of rotated columns to those of the scaled ones. It leaves out any band."""
    xp, q, dtype = namespace(rotation), model.varying, rotation.dtype
    before, after = model.positions.cuts.stop - model.band_size, model.size - model.positions.shared.stop
    matrix = xp.pad(rotation[q:, q:], (before, after))
    if not q:
        return matrix
    # A shared column borrows from the cutpoint-specific ones, and so moves their slopes at every cutpoint alike.
    alike = model.constant_cuts[:, None].astype(dtype)
    among_cuts = xp.kron(np.eye(model.free_cuts, dtype=dtype), xp.pad(rotation[:q, :q], (1, 0)))
    from_shared = xp.kron(alike, xp.pad(rotation[:q, q:], ((1, 0), (0, 0))))
    return matrix + xp.pad(xp.concatenate([among_cuts, from_shared], axis=1), ((0, len(matrix) - before), (0, after)))
