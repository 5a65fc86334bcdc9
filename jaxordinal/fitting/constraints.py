"""Where a cumulative fit must be valid, as constraints on the internal parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxordinal.model.batch import Batch
from jaxordinal.model.model import Model
from jaxordinal.model.predictors import gaps
from jaxordinal.model.scaling import Parameters, Scaling
from jaxordinal.optim.constrained import Oracle, shortest_move
from jaxordinal.runtime.control import namespace
from jaxordinal.sources.choice import Rows
from jaxordinal.sources.problem import Problem, stacked
from jaxordinal.sources.source import Pass, Source

Region = Callable[[np.ndarray], np.ndarray]
"""From slope differences (q, m) to the design rows of smallest gap, as parts (m, parts, q) that sum to them.

Each part is chosen independently of the others.
"""

RAY_MARGIN = 8e-10  # In internal units. It is above what a check of validity takes for a flat tail.
_MARGIN = 2e-14  # Of the terms of a gap: more than any order of summing them can lose.
_LARGEST_WIDENING_POWER = 0.2555  # Of the precision: 1e-4 of the latent scale in float64, and 0.02 in float32.


class ValidOn(NamedTuple):
    """Where the curves must not cross, beyond the observed rows.

    Attributes:
        rays: (rays, q), the directions in which the region is unbounded.
        doubt: unless the region's rows are exact, from slope differences to the gaps there that a proof needs.
    """

    region: Region
    rays: np.ndarray
    doubt: Callable[[np.ndarray], np.ndarray] | None = None


class _Scan(NamedTuple):
    """Each pair's smallest gap, the cut design (pairs, 1 + q) of a row that has it, and each column's largest size."""

    smallest: Any
    design: Any
    largest: Any


def rows_oracle(model: Model, source: Source) -> Oracle:
    """The gaps of the observed rows. The device scans them, and sends back only the worst row for each pair.

    No row's gap can have fallen since the last scan by more than the change of its coefficients
    times the columns' largest sizes. Where that leaves every gap positive, the scan is spared.
    """
    pairs, width = model.cutpoints - 1, 1 + model.varying
    empty = _Scan(np.full(pairs, np.inf), np.zeros((pairs, width)), np.zeros(width))
    last: tuple[np.ndarray, _Scan] | None = None

    def oracle(params: np.ndarray) -> np.ndarray:
        nonlocal last
        cuts = model.unpack(params).cuts
        if last is None or not (last[1].smallest > np.abs(np.diff(cuts - last[0], axis=0)) @ last[1].largest).all():
            last = cuts, _Scan(*map(np.asarray, source.fold(_SMALLEST_GAPS, None, empty, cuts)[0]))
        return _gap_rows(model, last[1].design[:, None])

    return oracle


def _add_smallest_gaps(_: None, total: _Scan, cuts: Any, batch: Batch, state: Any) -> tuple[_Scan, Any]:
    found = jnp.where(batch.weights[None] > 0, gaps(cuts, batch), jnp.inf)
    smallest, design = found.min(1), batch.cut_design
    # On a CPU two plain reductions are several times as fast as one argmin.
    rows = jnp.where(found == smallest[:, None], jnp.arange(found.shape[1], dtype=jnp.int32)[None], 0).max(1)
    return _smaller_gaps(total, _Scan(smallest, design[:, rows].T, abs(design).max(1))), state


def _smaller_gaps(first: _Scan, second: _Scan) -> _Scan:
    xp, smaller = namespace(*first, *second), second.smallest < first.smallest
    design = xp.where(smaller[:, None], second.design, first.design)
    return _Scan(xp.where(smaller, second.smallest, first.smallest), design, xp.maximum(first.largest, second.largest))


_SMALLEST_GAPS = Pass(_add_smallest_gaps, _smaller_gaps)


def _gap_rows(model: Model, design: np.ndarray) -> np.ndarray:
    """Each pair's gap at a cut design (pairs, parts, 1 + q), as rows that multiply the flat parameters."""
    steps = np.diff(model.cut_basis, axis=0)
    rows = model.on_trends((steps[:, None, :, None] * design[:, :, None]).reshape(*design.shape[:2], -1))
    return np.pad(rows, ((0, 0), (0, 0), (0, model.size - rows.shape[-1])))


def observed_region(varying: np.ndarray) -> Region:
    """The rows of a design, given as (q, n)."""
    return partial(_worst_rows, varying)


def _worst_rows(varying: np.ndarray, differences: np.ndarray) -> np.ndarray:
    # Not BLAS: its threads keep spinning afterwards, and starve the objective's.
    rows = [np.einsum("q,qn->n", difference, varying).argmax() for difference in differences.T]
    return varying.T[rows, None]


def rows_region(rows: Rows) -> Region:
    """The observed rows in the user's own units, which only the host has. A stream is read anew for each question."""

    def worst_rows(differences: np.ndarray) -> np.ndarray:
        def of_part(part: Problem) -> np.ndarray:
            return _worst_rows(stacked(part.design.varying, part.n_rows), differences)

        def worse(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            return _worst_rows(np.concatenate([first, second])[:, 0].T, differences)

        return (rows if differences.any() else rows.outline).reduce(of_part, worse)  # With no slopes, any row will do.

    return worst_rows


def to_internal(scaling: Scaling, width: int) -> np.ndarray:
    """The matrix that takes centred rows of the cutpoint-specific columns to internal units, and slopes from them."""
    basis = scaling.location
    return (np.eye(width) if basis.rotation is None else basis.rotation[:width, :width]) / basis.spread[:width, None]


def inward(rays: np.ndarray) -> np.ndarray:
    """A change of a pair's slope differences that makes its gap rise a little along each ray that has no opposite."""
    units = rays / np.linalg.norm(rays, axis=1, keepdims=True)
    is_one_sided = (units @ units.T).min(1, initial=1) > -1 + _MARGIN
    return RAY_MARGIN * shortest_move(-units, 1.0 * is_one_sided) if is_one_sided.any() else np.zeros(rays.shape[1])


def held_equal(rays: np.ndarray) -> np.ndarray:
    """A mask of the columns that run to infinity in both directions by themselves, and so have one slope."""
    alone = rays[np.count_nonzero(rays, axis=1) == 1]
    return (alone > 0).any(0) & (alone < 0).any(0)


def oracles_of(valid_on: ValidOn, model: Model, scaling: Scaling) -> list[Oracle]:
    """That of the region, and that of any rays.

    The region is asked just inside the rays, where the fit will end. On a ray, a slower term could fall for ever, and
    hide a crossing near by behind one that is too far to tell from rounding.
    """
    if not len(valid_on.rays):
        return [as_oracle(valid_on.region, model, scaling)]
    basis = to_internal(scaling, model.varying)
    push = basis @ inward(valid_on.rays @ basis)
    is_equal = held_equal(valid_on.rays)

    def inside(differences: np.ndarray) -> np.ndarray:
        # A column of one slope adds nothing to a gap, but its huge values would pass any crossing off as rounding.
        rows = valid_on.region(np.where(is_equal[:, None], 0, differences + push[:, None] * differences.any()))
        return np.where(is_equal, 0, rows)

    return [
        as_oracle(inside, model, scaling),
        as_oracle(observed_region(valid_on.rays.T), model, scaling, of_rays=True),
    ]


def as_oracle(region: Region, model: Model, scaling: Scaling, *, of_rays: bool = False) -> Oracle:
    """The region's gaps as rows that multiply the flat parameters. Along rays, only a gap's slope counts."""
    q, basis = model.varying, to_internal(scaling, model.varying)
    # Parts are measured from a point of the region, which keeps a distant origin out of them.
    reference = region(np.zeros((q, 1)))
    base = np.concatenate([[1], (scaling.location.centre[:q] - reference.sum((0, 1))) @ basis])

    if of_rays:
        reference, base = np.zeros_like(reference), np.zeros_like(base)

    def oracle(params: np.ndarray) -> np.ndarray:
        differences = basis @ np.diff(model.unpack(params).cuts[:, 1:], axis=0).T
        design = np.pad((reference - region(differences)) @ basis, ((0, 0), (0, 0), (1, 0)))
        design[:, 0] += base
        return _gap_rows(model, design)

    return oracle


def shortfall(
    parameters: Parameters, worst: Sequence[Any], largest: Any, unit: Any, dtype: Any, pairs: Any = True
) -> Any:
    """By how much the gaps must widen, so that none can be computed as negative in a dtype. NumPy or JAX.

    Args:
        worst: for each region, the rows (pairs, q) of smallest gap.
        largest: each column's largest magnitude among the observed rows. Shared columns may be left off the end.
        unit: the size of the latent scale.
        pairs: a mask of those that count.
    """
    xp = namespace(parameters.thresholds)
    rows = xp.stack(worst)
    smallest = xp.diff(parameters.thresholds)[None] - (rows * xp.diff(parameters.varying).T[None]).sum(2)
    return xp.where(pairs, (gap_rounding(parameters, rows, largest, unit, dtype) - smallest).max(0), 0).max(initial=0)


def gap_rounding(parameters: Parameters, rows: Any, largest: Any, unit: Any, dtype: Any) -> Any:
    """The most that rounding can take from each gap at some rows (regions, pairs, q). See `shortfall`."""
    slopes, xp = parameters.varying, namespace(parameters.thresholds)
    # Storing the parameters costs one rounding error of the terms, each sum one for each column, and widening another.
    margin = max(_MARGIN, (len(largest) + 4) * float(np.finfo(dtype).eps))
    varying, shared = largest[: len(slopes)], largest[len(slopes) :]
    common = unit + abs(parameters.thresholds).max() + (shared * abs(parameters.shared[: len(shared)])).sum()
    return margin * (common + (xp.maximum(varying[None, None], abs(rows)) * abs(slopes).max(1)[None, None]).sum(2))


def is_slight(widening: Any, unit: Any, dtype: Any) -> Any:
    """Whether it leaves a fit as it was, to the digits that one asks of this dtype."""
    return widening <= float(np.finfo(dtype).eps) ** _LARGEST_WIDENING_POWER * unit


def widened(parameters: Parameters, widening: Any) -> Parameters:
    """With that much added to every gap."""
    positions = np.arange(len(parameters.thresholds), dtype=parameters.thresholds.dtype)
    return parameters._replace(thresholds=parameters.thresholds + widening * (positions - positions.mean()))
