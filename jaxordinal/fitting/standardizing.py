"""Choosing internal columns that are centred, of unit spread, and if need be orthogonal.

Newton's method would take the same steps in any units, but its tests of convergence and of flatness
would not. Tolerances are powers of the machine's precision, so that they serve float32 too.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import add, attrgetter
from typing import Any

import numpy as np

from jaxordinal.fitting.task import Task
from jaxordinal.model.coding import has_codes
from jaxordinal.model.model import Model
from jaxordinal.model.moments import Moments
from jaxordinal.model.penalty import Penalty, Pinned
from jaxordinal.model.scaling import Basis, Scaling
from jaxordinal.model.shrinkage import Shrinkage
from jaxordinal.optim.information import Information, factorize
from jaxordinal.optim.norms import Norms
from jaxordinal.runtime.control import is_traced, matmul, namespace, surely, when
from jaxordinal.sources.arrays import Arrays
from jaxordinal.sources.centred_codes import CentredCodes
from jaxordinal.sources.choice import Rows
from jaxordinal.sources.packing import slabs
from jaxordinal.sources.problem import Columns, Problem

Select = Callable[[Problem], Columns]
LOCATION: Select = attrgetter("design.location")
SCALE: Select = attrgetter("design.scale")

_LEAST_SHARE = 1e-5  # Of a dependent column, that another must make up to be named as its partner.
_FAINT = 1e-8  # Of a Gram matrix's largest eigenvalue. A smaller one has under half its digits.


def dependent_share(dtype: Any) -> float:
    """A column is dependent if others leave less than this of its length.

    That is 1e-7, as in R's `qr`; or in float32 1e-4, below which what is left has fewer than three digits.
    """
    return max(1e-7, 1000 * float(np.finfo(dtype).eps))


def choose_scaling(rows: Rows, sample: Rows, task: Task, total_weight: Any) -> tuple[Scaling, Any]:
    """Bases from a sample wherever that is enough to show full rank, and a mask of `Design.columns`.

    The mask marks the first column that depends on others, and those others. A penalty may make rank needless.
    """
    outline, xp, dtype = sample.outline, namespace(total_weight), total_weight.dtype
    design, penalty = outline.design, task.penalty
    location, in_location = _basis(rows, sample, LOCATION, dtype, needs_rank=~penalty.bounds_slopes)
    if len(exempt := np.flatnonzero(penalty.exempt)):
        among_exempt = _basis(rows, sample, partial(_some_columns, exempt), dtype, needs_rank=penalty.bounds_slopes)[1]
        in_location = in_location | (among_exempt[np.cumsum(penalty.exempt) - 1] & penalty.exempt)
    location = penalty.suited(location, len(design.varying), total_weight, keeps_apart=bool(task.model.trends))

    scale, in_scale = _basis(rows, sample, SCALE, dtype, needs_rank=np.True_)
    if len(design.scale):
        scale = scale._replace(centre=scale_means(rows))

    random, masks = [], [in_location, in_scale]
    for factor, grouping in enumerate(design.groupings):
        count = len(grouping.columns)
        rotation, start = xp.zeros((count, count), dtype), 0
        for block, columns in enumerate(grouping.blocks):
            whitening, mask = _whitening(rows, partial(_random_block, factor, block))
            rotation, start = rotation + xp.pad(whitening, (start, count - start - len(columns))), start + len(columns)
            masks.append(mask)
        random.append(Basis(xp.zeros(count, dtype), xp.ones(count, dtype), rotation))

    offset = xp.zeros((), dtype)
    if design.offset is not None:
        offset = median(design.offset, outline.presence)
        offset = when(
            xp.isinf(offset), lambda: _moments(rows, _offset).mean[0], offset
        )  # The sample may be all absent.
    first = [mask & ~xp.concatenate([np.zeros(0, bool), *masks[:at]]).any() for at, mask in enumerate(masks)]
    return Scaling(location, scale, tuple(random), offset), xp.concatenate(first)


def penalised_squares(penalty: Shrinkage, rows: Rows, scaling: Scaling) -> Any:
    return penalty.squares(scaling.location, _weighted_moments(rows, LOCATION) if penalty.standardize else None)


def internal_penalty(
    penalty: Shrinkage, model: Model, rows: Rows, scaling: Scaling
) -> tuple[Penalty | None, Norms | None]:
    """The smooth part, with what holds the idle cutpoints of a traced fit; and the other part."""
    used, term, norms = rows.used_cuts if isinstance(rows, Arrays) else None, None, None
    if not penalty.is_zero and model.varying + model.shared:
        squares = penalised_squares(penalty, rows, scaling)
        term = penalty.quadratic(model, scaling.location, squares, used)
        norms = penalty.norms(model, squares, used) if penalty.selects else None
    if used is None:
        return term, norms
    xp, typical = namespace(used), rows.counts().mean()  # About the information on a threshold.
    idle = xp.pad(xp.repeat(~used, 1 + model.varying), (0, model.size - model.positions.cuts.stop))
    return Pinned(term, xp.where(idle, typical, 0), model.band_size), norms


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
        basis, clear = _standardizing(moments), ~moments.constant.any()
        if not surely(~needs_rank):
            gram = some.reduce(partial(_gram, select, basis), add)
            # Above 1e-5, or 0.006 in float32, the Hessian keeps two thirds of its digits without a rotation.
            clear &= ~needs_rank | _exceeds(gram / moments.weight, float(np.finfo(dtype).eps) ** 0.32)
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


def _some_columns(positions: np.ndarray, part: Problem) -> Columns:
    columns: Any = part.design.location
    return columns[positions] if is_traced(columns) else [columns[at] for at in positions]


def _offset(part: Problem) -> Any:
    return part.design.offset[None]  # type: ignore[index]


def _random_block(factor: int, block: int, part: Problem) -> Columns:
    return part.design.groupings[factor].blocks[block]


def _moments(rows: Rows, select: Select) -> Moments:
    """In which each row that is there counts once."""
    return rows.reduce(lambda part: Moments.of(select(part), part.presence), Moments.joined)


def scale_means(rows: Rows) -> Any:
    return _weighted_moments(rows, SCALE).mean


def _weighted_moments(rows: Rows, select: Select) -> Moments:
    return rows.reduce(lambda part: Moments.of(select(part), part.weights), Moments.joined)


def _standardizing(moments: Moments) -> Basis:
    """A constant column keeps a rounding error of its mean, which must not be blown up."""
    xp = namespace(moments.mean)
    return Basis(moments.mean, xp.where(moments.constant, 1 + abs(moments.mean), xp.sqrt(moments.variance)))


def _slabs(part: Problem, select: Select, basis: Basis) -> Any:
    """The columns in a basis, by runs of rows, with zeros for absent ones."""
    presence = part.presence
    return (slab if presence is None else slab * presence[None, run] for run, slab in slabs(basis, select(part)))


def _exceeds(matrix: Any, least: float) -> Any:
    """Whether every eigenvalue does. A Cholesky factor shows that at a tenth of their cost."""
    return factorize(Information(matrix - least * np.eye(len(matrix), dtype=matrix.dtype))).firmness > 0


def _gram(select: Select, basis: Basis, part: Problem) -> Any:
    if has_codes(select(part)):
        return CentredCodes.of(select(part), basis, part.presence).gram()
    return reduce(add, (matmul(slab, slab.T) for slab in _slabs(part, select, basis)))


def _coded_triangle(rows: Rows, select: Select, basis: Basis) -> Any:
    """From the Gram matrix, whose faint directions are magnified and measured again in the rows themselves.

    That is Cholesky QR done twice (Yamamoto and others, ETNA, 2015), where the second round is needed.
    """
    values, axes = np.linalg.eigh(rows.reduce(partial(_gram, select, basis), add))
    faint = values < (floor := _FAINT * max(values[-1], 1))
    lengths = np.sqrt(np.where(faint, floor, values))
    magnified = axes[:, faint] / lengths[faint]
    again = rows.reduce(lambda part: CentredCodes.of(select(part), basis, part.presence).gram_times(magnified), add)
    across = (axes / lengths).T @ again
    left, vectors = np.linalg.eigh(across[faint] - across[~faint].T @ across[~faint])
    root = np.diag(lengths)
    root[np.ix_(~faint, faint)] = across[~faint] * lengths[faint]
    root[np.ix_(faint, faint)] = (vectors * np.sqrt(np.maximum(left, 0))).T * lengths[faint]
    return np.linalg.qr(root @ axes.T, mode="r")


def _triangle(rows: Rows, select: Select, basis: Basis) -> Any:
    """R of the columns' QR factorisation: a Gram matrix would lose half the digits."""
    if has_codes(select(rows.outline)):
        return _coded_triangle(rows, select, basis)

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
