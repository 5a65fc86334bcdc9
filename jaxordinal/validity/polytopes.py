"""The smallest value of one affine gap over a polytope."""

import numpy as np
from scipy.optimize import linprog

from jaxordinal.errors import ConvergenceError, DataError

_OPTIMAL, _INFEASIBLE = 0, 2
_TOLERANCES = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


def minimize_gap(at_zero: float, tilt: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[float, np.ndarray]:
    """The minimum of at_zero - x @ tilt where a @ x <= b, and its point, or -inf and a point of negative gap."""
    a, b = a[b < np.inf], b[b < np.inf]
    # The solver's tolerances are absolute, so columns, rows and objective are all brought to unit size.
    tilt = np.nan_to_num(tilt)
    units = np.where(a.any(0), _sizes(a, 0), _sizes(tilt[None], 0))
    a, tilt = a / units, tilt / units
    rows = _sizes(a, 1)
    a, b, steepness = a / rows[:, None], b / rows, float(_sizes(tilt, 0))

    inside = None if (b == -np.inf).any() else _solve(np.zeros_like(tilt), a, b)
    if inside is None:
        raise DataError("The Polytope is empty: no x satisfies a @ x <= b.")
    ray = _steepest_ray(tilt / steepness, a)
    if ray @ tilt > 1e-10 * steepness and not np.isnan(at_zero):
        distance = 2 * (1 + abs(at_zero - inside @ tilt)) / (ray @ tilt)
        return -np.inf, (inside + distance * ray) / units
    worst = inside if np.isnan(at_zero) else _solve(-tilt / steepness, a, b)
    assert worst is not None
    return at_zero - worst @ tilt, worst / units


def _steepest_ray(tilt: np.ndarray, a: np.ndarray) -> np.ndarray:
    """Of absolute sum at most 1, so that it moves no coordinate that does not help."""
    cone = np.vstack([np.hstack([a, -a]), np.ones(2 * len(tilt))])
    parts = _solve(np.concatenate([-tilt, tilt]), cone, np.append(np.zeros(len(a)), 1), lower=0)
    assert parts is not None
    return parts[: len(tilt)] - parts[len(tilt) :]


def _sizes(values: np.ndarray, axis: int) -> np.ndarray:
    sizes = np.abs(values).max(axis, initial=0)
    return np.where(sizes > 0, sizes, 1)


def _solve(costs: np.ndarray, a: np.ndarray, b: np.ndarray, lower: float = -np.inf) -> np.ndarray | None:
    solution = linprog(costs, a, b, bounds=(lower, np.inf), options=_TOLERANCES)
    if solution.status not in (_OPTIMAL, _INFEASIBLE):
        raise ConvergenceError(f"The linear programme over the Polytope failed: {solution.message}")
    return solution.x
