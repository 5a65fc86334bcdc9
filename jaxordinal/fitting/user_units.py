"""The estimates of a search in the user's units, without their errors."""

import math
from typing import Any

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.fitting.constraints import is_slight, shortfall, widened
from jaxordinal.fitting.far_rows import safe_far_out
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.model.model import Coefficients, Model
from jaxordinal.model.scaling import Parameters
from jaxordinal.model.shrinkage import with_exact_zeros
from jaxordinal.sources.problem import Problem

_LOG_RANGE_SHARE = 0.423  # 300 in float64, where a float ends near exp(709).
_ZERO_ROOT = 1e-5  # In internal units. Newton's last step leaves a root of 0 far nearer than this.


def estimates_of(search: Search, params: np.ndarray) -> tuple[Coefficients, Parameters, float]:
    """In internal units and in the user's; and by how much more the gaps must widen to stay valid in float32."""
    model, scaling = search.model, search.scaling
    rows: Any = search.task.rows
    internal = with_exact_zeros(model, search.norms, params)
    internal = internal._replace(roots=tuple(np.where(np.abs(root) < _ZERO_ROOT, 0, root) for root in internal.roots))
    log_unit = scaling.log_unit(internal)
    if overflows(model, log_unit):
        raise FitFailure(Status.OVERFLOWING, detail=f"{log_unit:.0f}")
    parameters = scaling.to_user(internal)
    if not search.regions:
        return internal, parameters, 0.0
    moved = 0.0  # By which the far rows change a typical row's cuts.
    largest, unit = rows.reduce(_largest_varying, lambda first, second: np.maximum(first, second)), np.exp(log_unit)
    if (valid_on := search.task.valid_on) is not None:
        found, parameters = parameters, safe_far_out(parameters, valid_on, scaling, largest, unit)
        changes = parameters.varying - found.varying
        at_centre = parameters.thresholds - found.thresholds - scaling.location.centre[: model.varying] @ changes
        moved = (np.abs(at_centre) + scaling.location.spread[: model.varying] @ np.abs(changes)).max()
    worst = [region(np.diff(parameters.varying)).sum(1) for region in search.regions]
    widening = shortfall(parameters, worst, largest, unit, np.float64)
    if not is_slight(max(widening, moved), unit, np.float64):
        raise DataError(
            "The domain, or some row, reaches so far beyond the data that rounding would decide whether the curves "
            "cross. Narrow valid_on, centre the cutpoint-specific variables, or make those terms' slopes shared."
        )
    if valid_on is not None and valid_on.doubt is not None:
        differences = np.diff(parameters.varying)
        wanted = unit * valid_on.doubt(differences / unit) - np.diff(parameters.thresholds)
        wanted += (worst[1] * differences.T).sum(1)
        # A doubt that is not slight stays, and the summary tells of it.
        widening += np.where(is_slight(wanted, unit, np.float64), wanted, 0).max(initial=0)
    parameters = widened(parameters, widening)
    return internal, parameters, float(shortfall(parameters, worst, largest, unit, np.float32))


def overflows(model: Model, log_unit: Any) -> Any:
    """The variance of a slope holds the latent scale's unit squared, and that of a variance its fourth power."""
    most = _LOG_RANGE_SHARE * math.log(np.finfo(log_unit.dtype).max)
    return ~(abs(log_unit) < (most / 2 if model.random else most))


def _largest_varying(part: Problem) -> np.ndarray:
    return np.array([max(-np.min(column), np.max(column)) for column in part.design.varying])
