"""Choosing internal columns that are centred, of unit spread, and if need be orthogonal.

Newton's method would take the same steps in any units, but its tests of convergence and of flatness
would not. Tolerances are powers of the machine's precision, so that they serve float32 too.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import add, attrgetter
from typing import Any

import numpy as np

from jaxordinal.kernels.arrays import matmul
from jaxordinal.model.moments import Moments
from jaxordinal.model.penalty import Ridge
from jaxordinal.model.scaling import Basis, Scaling
from jaxordinal.runtime.control import is_traced, namespace, surely, when
from jaxordinal.sources.choice import Rows
from jaxordinal.sources.packing import slabs
from jaxordinal.sources.problem import Columns, Problem

Select = Callable[[Problem], Columns]
LOCATION: Select = attrgetter("design.location")
SCALE: Select = attrgetter("design.scale")

_ROUNDINGS = 45  # Last places of its mean by which a constant column can seem to vary: 1e-14 in float64.
_LEAST_SHARE = 1e-5  # Of a dependent column, that another must make up to be named as its partner.


def dependent_share(dtype: Any) -> float:
    """A column is dependent if others leave less than this of its length: 1e-7 in float64, as in R's `qr`."""
    return float(_ROUNDINGS * np.finfo(dtype).eps) ** 0.5


def choose_scaling(rows: Rows, sample: Rows, ridge: Ridge, total_weight: Any) -> tuple[Scaling, Any]:
    """Bases from a sample wherever that is enough to show full rank, and a mask of `Design.columns`.

    The mask marks the first column that depends on others, and those others. A ridge on the slopes needs no rank.
    """
    outline, xp, dtype = sample.outline, namespace(total_weight), total_weight.dtype
    design = outline.design
    location, in_location = _basis(rows, sample, LOCATION, dtype, needs_rank=xp.equal(ridge.slopes, 0))
    if not ridge.is_zero and location.rotation is not None:
        # The penalty on differences is stated for the user's own cutpoint-specific columns.
        varying = np.arange(len(location.centre)) < len(design.varying)
        kept = xp.not_equal(ridge.differences, 0) & (varying[:, None] & varying[None])
        location = location._replace(rotation=xp.where(kept, np.eye(len(varying), dtype=dtype), location.rotation))
    if not ridge.standardize:  # In a column's own units, a tiny spread would make its penalty dwarf all else.
        location = location._replace(spread=xp.hypot(location.spread, xp.sqrt(ridge.slopes / total_weight)))

    scale, in_scale = _basis(rows, sample, SCALE, dtype, needs_rank=np.True_)
    if design.scale:
        scale = scale._replace(centre=_weighted_moments(rows, SCALE).mean)

    random, masks = [], [in_location, in_scale]
    for factor, grouping in enumerate(design.groupings):
        count = len(grouping.columns)
        rotation, start = xp.zeros((count, count), dtype), 0
        for block, columns in enumerate(grouping.blocks):
            whitening, mask = _whitening(rows, partial(_random_block, factor, block))
            rotation, start = rotation + xp.pad(whitening, (start, count - start - len(columns))), start + len(columns)
            masks.append(mask)
        random.append(Basis(xp.zeros(count, dtype), xp.ones(count, dtype), rotation))

    offset = xp.zeros((), dtype) if design.offset is None else median(design.offset, outline.presence)
    first = [mask & ~xp.concatenate([np.zeros(0, bool), *masks[:at]]).any() for at, mask in enumerate(masks)]
    return Scaling(location, scale, tuple(random), offset), xp.concatenate(first)


def penalised_deviations(rows: Rows, scaling: Scaling, ridge: Ridge) -> Any:
    """What turns the slope of each internal location column into the b that a ridge penalises."""
    spread = scaling.location.spread
    if not (ridge.standardize and len(spread)):
        return 1 / spread
    moments = _weighted_moments(rows, LOCATION)
    # A constant column counts as having a unit of spread, so that its slope is held at 0.
    xp, constant = namespace(spread), _is_constant(moments)
    return xp.sqrt(xp.where(constant, spread**2, moments.variance)) / spread


def standardized_triangle(rows: Rows, select: Select) -> tuple[Basis, Any]:
    """The columns' means and deviations, and the triangle R for which R'R is their correlation matrix."""
    moments = _moments(rows, select)
    basis = _standardizing(moments)
    return basis, _triangle(rows, select, basis) / moments.weight**0.5


def median(values: Any, presence: Any = None) -> Any:
    """The lower median of the values whose presence is not 0. Infinite if there are none."""
    xp = namespace(values)
    if presence is None:
        return xp.sort(values)[(len(values) - 1) // 2]
    counted = presence.astype(bool)
    return xp.sort(xp.where(counted, values, xp.inf))[xp.maximum(counted.sum() - 1, 0) // 2]


def _basis(rows: Rows, sample: Rows, select: Select, dtype: Any, *, needs_rank: Any) -> tuple[Basis, Any]:
    """The basis, and a mask of dependent columns. Each test is dearer than the last, and is made only if that fails."""
    size = len(select(sample.outline))
    independent = np.zeros(size, bool)
    if not size:
        return Basis(np.zeros(0, dtype), np.ones(0, dtype)), independent

    def screened(some: Rows) -> tuple[Basis, Any]:
        moments = _moments(some, select)
        basis, clear = _standardizing(moments), ~_is_constant(moments).any()
        if not surely(~needs_rank):
            gram = some.reduce(lambda part: reduce(add, (matmul(s, s.T) for s in _slabs(part, select, basis))), add)
            # Above 1e-5 in float64, the Hessian keeps two thirds of its digits without a rotation.
            least = namespace(gram).linalg.eigvalsh(gram / moments.weight)[0]
            clear &= ~needs_rank | (least > float(np.finfo(dtype).eps) ** 0.32)
        return basis, clear

    basis, clear = screened(sample)
    if sample is not rows:
        basis, clear = when(~clear, lambda: screened(rows), (basis, clear))

    def rotated() -> tuple[Any, Any]:
        return _rotation(standardized_triangle(rows, select)[1])

    unrotated = np.eye(size, dtype=dtype) if is_traced(clear) else None
    rotation, dependent = when(needs_rank & ~clear, rotated, (unrotated, independent))
    return basis._replace(rotation=rotation), dependent


def _whitening(rows: Rows, select: Select) -> tuple[Any, Any]:
    """Correlated effects may be mixed freely but not centred, as they may have no intercept."""
    weight, mean, variance = _moments(rows, select)
    xp = namespace(mean)
    empty = (mean == 0) & (variance == 0)
    spread = xp.where(empty, 1, xp.sqrt(mean**2 + variance))
    if len(mean) == 1:
        return 1 / spread[:, None], empty
    rotation, dependent = _rotation(_triangle(rows, select, Basis(0 * mean, spread)) / weight**0.5)
    return rotation / spread[:, None], dependent


def _random_block(factor: int, block: int, part: Problem) -> Columns:
    return part.design.groupings[factor].blocks[block]


def _moments(rows: Rows, select: Select) -> Moments:
    """In which each row that is there counts once."""
    return rows.reduce(lambda part: Moments.of(select(part), part.presence), Moments.joined)


def _weighted_moments(rows: Rows, select: Select) -> Moments:
    return rows.reduce(lambda part: Moments.of(select(part), part.weights), Moments.joined)


def _is_constant(moments: Moments) -> Any:
    rounding = _ROUNDINGS * float(np.finfo(moments.mean.dtype).eps) * abs(moments.mean)
    return moments.variance <= rounding**2


def _standardizing(moments: Moments) -> Basis:
    """A constant column keeps a rounding error of its mean, which must not be blown up."""
    xp = namespace(moments.mean)
    return Basis(moments.mean, xp.where(_is_constant(moments), 1 + abs(moments.mean), xp.sqrt(moments.variance)))


def _slabs(part: Problem, select: Select, basis: Basis) -> Any:
    """The columns in a basis, by runs of rows, with zeros for absent ones."""
    presence = part.presence
    return (slab if presence is None else slab * presence[None, run] for run, slab in slabs(basis, select(part)))


def _triangle(rows: Rows, select: Select, basis: Basis) -> Any:
    """R of the columns' QR factorisation: a Gram matrix would lose half the digits."""

    def joined(first: Any, second: Any) -> Any:
        xp = namespace(first, second)
        return xp.linalg.qr(xp.concatenate([first, second]), mode="r")

    nothing = np.zeros((len(basis.centre),) * 2, basis.centre.dtype)
    return rows.reduce(lambda part: reduce(joined, (slab.T for slab in _slabs(part, select, basis)), nothing), joined)


def _rotation(upper: Any) -> tuple[Any, Any]:
    """What makes the columns with this triangle orthonormal, up to the first dependent one; and the mask of that."""
    xp, places = namespace(upper), np.arange(len(upper), dtype=np.int32)
    dependent = abs(xp.diagonal(upper)) < dependent_share(upper.dtype)
    first = xp.where(dependent, places, len(upper)).min()
    before = places < first
    inverse = xp.triu(xp.linalg.inv(xp.where(before[None], upper, np.eye(len(upper), dtype=upper.dtype))))
    recipe = matmul(inverse, xp.where(before[:, None] & (places == first)[None], upper, 0).sum(1))
    return inverse, (abs(recipe) > _LEAST_SHARE) | (places == first)
