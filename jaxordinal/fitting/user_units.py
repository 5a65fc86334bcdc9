"""The estimates of a solution in the user's units, without their errors."""

from typing import Any

import numpy as np

from jaxordinal.fitting.constraints import clear_rounding
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import Solution
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.model.model import Coefficients
from jaxordinal.model.scaling import Parameters
from jaxordinal.sources.problem import Problem

# A float ends near exp(709). The variance of a slope holds the unit squared, and that of a variance its fourth power.
_LARGEST_LOG_UNIT, _LARGEST_MIXED_LOG_UNIT = 300, 150
_ZERO_ROOT = 1e-5  # In internal units. Newton's last step leaves a root of 0 far nearer than this.


def estimates_of(search: Search, solution: Solution) -> tuple[Coefficients, Parameters]:
    """In internal units and in the user's."""
    model, scaling = search.model, search.scaling
    rows: Any = search.task.rows
    internal = model.unpack(solution.minimum.params)
    internal = internal._replace(roots=tuple(np.where(np.abs(root) < _ZERO_ROOT, 0, root) for root in internal.roots))
    log_unit = scaling.log_unit(internal)
    if not abs(log_unit) < (_LARGEST_MIXED_LOG_UNIT if model.random else _LARGEST_LOG_UNIT):
        raise FitFailure(Status.OVERFLOWING, detail=f"{log_unit:.0f}")
    parameters = scaling.to_user(internal)
    if search.regions:
        largest = rows.reduce(_largest_varying, lambda first, second: np.maximum(first, second))
        parameters = clear_rounding(parameters, search.regions, largest, np.exp(log_unit))
    return internal, parameters


def _largest_varying(part: Problem) -> np.ndarray:
    return np.array([max(-np.min(column), np.max(column)) for column in part.design.varying])
