"""A ridge or an elastic net on a model's columns, and its two parts on the internal parameters."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxordinal.model.model import Coefficients, Model
from jaxordinal.model.penalty import Quadratic
from jaxordinal.model.scaling import Basis
from jaxordinal.optim.norms import Norms, group_sums
from jaxordinal.runtime.control import matmul, namespace, surely

if TYPE_CHECKING:  # It would load SciPy with the package.
    from jaxordinal.model.moments import Moments

EXEMPT = -1
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shrinkage:
    """The strengths are those of `ElasticNet`, and may be traced.

    Attributes:
        terms: for each location column, the number of its term, or `EXEMPT`.
        selects: whether it has a part that is not smooth. The internal columns are then never rotated.
    """

    slopes: Any = 0.0
    differences: Any = 0.0
    l1_ratio: Any = 0.0
    standardize: bool = field(default=True, metadata=_STATIC)
    terms: tuple[int, ...] = field(default=(), metadata=_STATIC)
    grouped: bool = field(default=False, metadata=_STATIC)
    selects: bool = field(default=False, metadata=_STATIC)

    @property
    def is_zero(self) -> bool:
        """Whether it is known to do nothing."""
        return surely(self.slopes == 0) and surely(self.differences == 0)

    @property
    def bounds_slopes(self) -> Any:
        """Whether it keeps the slopes that are not exempt finite, so that their rank and separation do not matter."""
        return namespace(self.slopes).not_equal(self.slopes, 0)

    @property
    def bounds_differences(self) -> Any:
        return namespace(self.differences).not_equal(self.differences, 0)

    @property
    def exempt(self) -> np.ndarray:
        """A mask of the columns."""
        return np.array(self.terms, int) == EXEMPT

    def times(self, factor: Any) -> "Shrinkage":
        return replace(self, slopes=factor * self.slopes, differences=factor * self.differences)

    def suited(self, location: Basis, n_varying: int, total_weight: Any, *, keeps_apart: bool) -> Basis:
        """Internal columns like these, in which the penalised information is well conditioned.

        Args:
            keeps_apart: whether the cutpoint-specific columns must not be mixed in any case.
        """
        xp = namespace(total_weight)
        if self.selects:
            location = location._replace(rotation=None)
        if location.rotation is not None:
            # Mixing the cutpoint-specific columns would make the penalty on their differences very stiff.
            varying = np.arange(len(location.centre)) < n_varying
            unmixed = (self.bounds_differences | keeps_apart) & np.outer(varying, varying)
            identity = np.eye(len(varying), dtype=total_weight.dtype)
            location = location._replace(rotation=xp.where(unmixed, identity, location.rotation))
        if not self.standardize:  # In a column's own units, a tiny spread would make its ridge dwarf all else.
            least = xp.sqrt(self.slopes * (1 - self.l1_ratio) / total_weight)
            location = location._replace(spread=xp.hypot(location.spread, xp.where(self.exempt, 0, least)))
        return location

    def squares(self, location: Basis, moments: "Moments | None") -> Any:
        """The squared b of a unit slope of each scaled column. A constant column's is 1, which holds its slope at 0."""
        xp, squares = namespace(location.spread), 1 / location.spread**2
        return squares if moments is None else xp.where(moments.constant, 1, moments.variance * squares)

    def quadratic(self, model: Model, location: Basis, squares: Any, used_cuts: Any = None) -> Quadratic | None:
        """The smooth part. `used_cuts` is any mask of the cutpoints that count."""
        if surely(self.l1_ratio == 1):
            return None
        xp, q, dtype = namespace(location.spread), model.varying, location.spread.dtype
        squares = (1 - self.l1_ratio) * xp.where(self.exempt, 0, squares)
        before, after = model.positions.cuts.stop - model.band_size, model.size - model.positions.shared.stop
        matrix = xp.diag(xp.pad(self.slopes * squares[q:], (before, after)))
        contrasts, weights = matrix[:0], squares[:0]
        if q:
            basis = model.cut_basis.astype(dtype)
            used = xp.ones(len(basis), dtype) if used_cuts is None else used_cuts.astype(dtype)
            mean = matmul(basis.T * used[None], basis) / used.sum()
            mean_squares = xp.kron(mean, xp.diag(xp.pad(self.slopes * squares[:q], (1, 0))))
            matrix += xp.pad(model.on_trends(model.on_trends(mean_squares).T), (0, len(matrix) - before))
            contrasts = xp.pad(_of_slopes(model, np.diff(basis, axis=0)), ((0, 0), (0, len(matrix) - before)))
            weights = xp.kron(used[1:], self.differences * squares[:q])
        if location.rotation is None:
            return Quadratic(matrix, contrasts, weights)
        unrotated = _unrotating(model, location.rotation)
        return Quadratic(matmul(unrotated.T, matmul(matrix, unrotated)), matmul(contrasts, unrotated), weights)

    def norms(self, model: Model, squares: Any, used_cuts: Any = None) -> Norms:
        """The part that is not smooth.

        Its entries are the cutpoint-specific slopes, cutpoint by cutpoint; their differences; and the shared slopes.
        """
        xp, q, dtype, count = namespace(squares), model.varying, squares.dtype, model.cutpoints
        terms = self.groups
        widths = np.bincount(terms)[terms].astype(dtype)
        typical = group_sums(squares, terms) / widths  # Divided out, so that one stiffness suits every entry.
        units, costs = xp.sqrt(squares / typical), xp.where(self.exempt, 0, self.l1_ratio * xp.sqrt(widths * typical))
        ridges = xp.where(self.exempt, 0, (1 - self.l1_ratio) * typical)
        used = xp.ones(count, dtype) if used_cuts is None else used_cuts.astype(dtype)

        def by_entry(values: Any, divisor: Any) -> Any:
            of_cuts = xp.tile(self.slopes * values[:q] / divisor, count)
            return xp.concatenate(
                [of_cuts, xp.tile(self.differences * values[:q], count - 1), self.slopes * values[q:]]
            )

        leading = np.zeros((0, model.positions.cuts.stop), dtype)
        if q:
            basis = model.cut_basis.astype(dtype)
            sizes = xp.kron(xp.concatenate([used, used[1:]]), units[:q])
            leading = sizes[:, None] * _of_slopes(model, np.vstack([basis, np.diff(basis, axis=0)]))
        owners = None
        if self.grouped:
            labels = [np.tile(terms[:q], count), np.tile(-1 - terms[:q], count - 1), terms[q:]]
            owners = np.unique(np.concatenate(labels), return_inverse=True)[1].astype(np.int32)
        n_used = used.sum()
        costs = by_entry(costs, xp.sqrt(n_used) if self.grouped else n_used)
        return Norms(leading, units[q:], costs, by_entry(ridges, n_used), owners)

    def entering_strengths(self, squares: np.ndarray, pulls: np.ndarray) -> np.ndarray:
        """For each column, a value of slopes * l1_ratio from which its slopes stay at 0.

        Args:
            pulls: (cutpoints, columns), the gradient in slopes of 0 times the number of cutpoints. A shared column
                repeats its one entry.
        """
        squared, terms = pulls**2 / squares, self.groups
        if not self.grouped:
            return np.sqrt(squared.max(0))
        return np.sqrt(group_sums(squared.mean(0), terms) / np.bincount(terms)[terms])

    @property
    def groups(self) -> np.ndarray:
        """For each column, the number of the set that shares a norm."""
        own = np.arange(len(self.terms))
        labels = np.where(self.exempt, -1 - own, self.terms) if self.grouped else own
        return np.unique(labels, return_inverse=True)[1].astype(np.int32)


def with_exact_zeros(model: Model, norms: Norms | None, params: Any) -> Coefficients:
    """The coefficients, without the rounding that a solver leaves in slopes of 0 and between tied ones."""
    coefficients = model.unpack(params)
    if norms is None:
        return coefficients
    xp, q, count = namespace(params), model.varying, model.cutpoints
    vanish, tied, of_shared = xp.split(norms.zeros(params), [q * count, q * (2 * count - 1)])
    coefficients = coefficients._replace(shared=xp.where(of_shared, 0, coefficients.shared))
    if not q:
        return coefficients
    slopes, own = xp.where(vanish.reshape(count, q), 0, coefficients.cuts[:, 1:]), np.arange(count, dtype=np.int32)
    starts = xp.where(xp.pad(tied.reshape(count - 1, q), ((1, 0), (0, 0))), 0, own[:, None])
    slopes = xp.take_along_axis(slopes, xp.maximum.accumulate(starts, axis=0), axis=0)
    return coefficients._replace(cuts=xp.concatenate([coefficients.cuts[:, :1], slopes], axis=1))


def _of_slopes(model: Model, combinations: np.ndarray) -> np.ndarray:
    """Combinations of the free cutpoints, for each cutpoint-specific column, as rows that multiply the free cuts."""
    # A row of the cuts holds a threshold, and then that cutpoint's slopes.
    return model.on_trends(np.kron(combinations, np.eye(model.varying, 1 + model.varying, 1, combinations.dtype)))


def _unrotating(model: Model, rotation: Any) -> Any:
    """The matrix that takes the slopes of rotated columns to those of the scaled ones. It leaves out any band."""
    xp, q, dtype = namespace(rotation), model.varying, rotation.dtype
    before, after = model.positions.cuts.stop - model.band_size, model.size - model.positions.shared.stop
    matrix = xp.pad(rotation[q:, q:], (before, after))
    if not q:
        return matrix
    # A shared column borrows from the cutpoint-specific ones, and so moves their slopes at every cutpoint alike.
    alike = model.constant_cuts[:, None].astype(dtype)
    among_cuts = model.on_trends(xp.kron(np.eye(model.free_cuts, dtype=dtype), xp.pad(rotation[:q, :q], (1, 0))))
    from_shared = xp.kron(alike, xp.pad(rotation[:q, q:], ((1, 0), (0, 0))))
    rows = model.on_trends(xp.concatenate([among_cuts, from_shared], axis=1).T).T
    return matrix + xp.pad(rows, ((0, len(matrix) - before), (0, after)))
