"""Where a cumulative fit must be valid, as constraints on the internal parameters."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Parameters, Scaling
from jaxordinal.optim.constrained import Oracle
from jaxordinal.sources.problem import Problem, stacked
from jaxordinal.sources.stream import Data

Region = Callable[[np.ndarray], np.ndarray]
"""From slope differences (q, m) to the design rows of smallest gap, as parts (m, parts, q) that sum to them.

Each part is chosen independently of the others.
"""

_MARGIN = 2e-14  # of the terms of a gap: more than any order of summing them can lose
_LARGEST_WIDENING = 1e-4


def observed_region(varying: np.ndarray) -> Region:
    """The rows of a design, given as (q, n)."""
    return partial(_worst_rows, varying)


def _worst_rows(varying: np.ndarray, differences: np.ndarray) -> np.ndarray:
    # Not BLAS: its threads keep spinning afterwards, and starve the objective's.
    rows = [np.einsum("q,qn->n", difference, varying).argmax() for difference in differences.T]
    return varying.T[rows, None]


def rows_region(data: Data) -> Region:
    """The observed rows. A stream is read anew for each question."""
    if isinstance(data, Problem):
        return observed_region(stacked(data.design.varying, data.n_rows))

    def worst_rows(differences: np.ndarray) -> np.ndarray:
        def worse(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            return _worst_rows(np.concatenate([first, second])[:, 0].T, differences)

        rows = data if differences.any() else data.outline  # without slopes, any row is the worst
        return rows.reduce(lambda part: rows_region(part)(differences), worse)

    return worst_rows


def as_oracle(region: Region, model: Model, scaling: Scaling, *, of_rays: bool = False) -> Oracle:
    """The region's gaps as rows that multiply the flat parameters. Along rays, only a gap's slope counts."""
    q, basis = model.varying, scaling.location
    to_internal = (np.eye(q) if basis.rotation is None else basis.rotation[:q, :q]) / basis.spread[:q, None]
    steps = np.diff(model.cut_basis, axis=0)
    # Parts are measured from a point of the region, which keeps a distant origin out of them.
    reference = region(np.zeros((q, 1)))
    base = np.concatenate([[1], (basis.centre[:q] - reference.sum((0, 1))) @ to_internal])

    if of_rays:
        reference, base = np.zeros_like(reference), np.zeros_like(base)

    def oracle(params: np.ndarray) -> np.ndarray:
        differences = to_internal @ np.diff(model.unpack(params).cuts[:, 1:], axis=0).T
        design = np.pad((reference - region(differences)) @ to_internal, ((0, 0), (0, 0), (1, 0)))
        design[:, 0] += base
        rows = (steps[:, None, :, None] * design[:, :, None]).reshape(*design.shape[:2], -1)
        return np.pad(rows, ((0, 0), (0, 0), (0, model.size - rows.shape[-1])))

    return oracle


def clear_rounding(parameters: Parameters, regions: Sequence[Region], reach: np.ndarray, unit: float) -> Parameters:
    """Widen the thresholds by a few ulps, so that a gap of 0 cannot be computed as negative.

    Args:
        reach: (q,), the largest magnitude of each column among the observed rows.
        unit: the size of the latent scale, against which a widening is large or small.
    """
    thresholds, slopes = parameters.thresholds, parameters.varying
    differences = np.diff(slopes)
    shortfall = 0.0
    for region in regions:
        rows = region(differences).sum(1)
        gaps = np.diff(thresholds) - (rows * differences.T).sum(1)
        terms = np.abs(thresholds).max() + np.maximum(reach, np.abs(rows)) @ np.abs(slopes).max(1)
        shortfall = max(shortfall, (_MARGIN * (unit + terms) - gaps).max())
    if not shortfall <= _LARGEST_WIDENING * unit:
        raise DataError(
            "The domain reaches so far beyond the data that rounding would decide whether the curves cross. "
            "Narrow valid_on, centre the cutpoint-specific variables, or make those terms' slopes shared."
        )
    positions = np.arange(len(thresholds))
    return parameters._replace(thresholds=thresholds + shortfall * (positions - positions.mean()))
