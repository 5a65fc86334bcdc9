"""The smallest value of one affine gap over a polytope.

HiGHS drops tiny entries and works to absolute tolerances, so its word is no proof. Its answer counts
only with a certificate that holds in the polytope as it was given, to the rounding of each sum:

    a maximum x of c'x:   a x <= b, and multipliers y >= 0 with a'y = c that are 0 where a x < b;
    a ray r:              a r <= 0 < c'r.

Anything else is settled in exact fractions.
"""

from fractions import Fraction
from typing import Any

import numpy as np
from scipy.optimize import linprog

from jaxordinal.errors import ConvergenceError, DataError
from jaxordinal.validity.simplex import maximize_exactly

_TOLERANCES = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
_ROUNDING = 1e-14  # Of the absolute terms of a sum.
_MOST_EXACT_WORK = 1e8  # Constraints times the cube of the columns, which is about a minute.


def minimize_gap(at_zero: float, tilt: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[float, np.ndarray]:
    """The minimum of at_zero - x @ tilt where a @ x <= b, and its point, or -inf and a point of negative gap."""
    a, b, tilt = a[b < np.inf], b[b < np.inf], tilt * 0 if np.isnan(at_zero) else tilt
    tilt = np.nan_to_num(tilt)
    found = None if (b == -np.inf).any() else _maximize(tilt, a, b)
    inside = _maximize(0 * tilt, a, b) if found is not None and found[1] else found
    if found is None or inside is None:
        raise DataError("The Polytope is empty: no x satisfies a @ x <= b.")
    (point, is_ray), gap = found, at_zero - _dot(inside[0], tilt)
    if not is_ray:
        return gap, point.astype(float)
    return -np.inf, inside[0].astype(float) + 2 * (1 + abs(gap)) / _dot(point, tilt) * point.astype(float)


def _dot(point: np.ndarray, tilt: np.ndarray) -> float:
    """Without rounding its terms, which can cancel at a distant vertex."""
    return float(sum(Fraction(value) * Fraction(slope) for value, slope in zip(point, tilt, strict=True)))


def _maximize(c: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, bool] | None:
    """As `maximize_exactly`, by floats where that can be verified."""
    # Scaling by powers of two rounds nothing, so a certificate of the scaled problem is one of the given.
    units = np.where(a.any(0), _sizes(a, 0), _sizes(c[None], 0))
    rows = _sizes(a / units, 1)
    scaled = c / units / _sizes(c / units, 0), a / units / rows[:, None], b / rows
    if (point := _verified_maximum(*scaled)) is not None:
        return point / units, False
    if (ray := _verified_ray(*scaled[:2])) is not None:
        return ray / units, True
    if len(a) * len(c) ** 3 > _MOST_EXACT_WORK:
        raise ConvergenceError(
            "The Polytope is empty, or so badly scaled that no answer could be verified, and it is too large to "
            "solve exactly. Check it, and give its columns similar units."
        )
    return maximize_exactly(c, a, b)


def _verified_maximum(c: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    solution = _solve(-c, a, b, -np.inf)
    if not solution.success:
        return None
    tight = solution.ineqlin.marginals < -_ROUNDING
    y = _refined(a[tight].T, c, -solution.ineqlin.marginals[tight])
    x = _refined(a[touched := tight | (solution.slack < 1e-10 * (1 + np.abs(b)))], b[touched], solution.x)
    feasible = (a @ x - b <= _allowance(a, x)).all() and (y >= 0).all()
    return x if feasible and _solves(a[tight].T, y, c) and _solves(a[tight], x, b[tight]) else None


def _verified_ray(c: np.ndarray, a: np.ndarray) -> np.ndarray | None:
    """The steepest of absolute sum at most 1, so that it moves no coordinate that does not help."""
    cone = np.vstack([np.hstack([a, -a]), np.ones(2 * len(c))])
    solution = _solve(np.concatenate([-c, c]), cone, np.append(np.zeros(len(a)), 1), 0)
    if not solution.success:
        return None
    touched = solution.slack[:-1] < 1e-10
    ray = _refined(a[touched], np.zeros(touched.sum()), solution.x[: len(c)] - solution.x[len(c) :])
    # The gain must dwarf what the allowance could buy.
    return ray if (a @ ray <= _allowance(a, ray)).all() and c @ ray > 1e6 * _allowance(c, ray) else None


def _refined(matrix: np.ndarray, target: np.ndarray, solution: np.ndarray) -> np.ndarray:
    """After one step of iterative refinement, in which entries of exactly 0 stay so."""
    moving, solution = solution != 0, solution.copy()
    if not _solves(matrix, solution, target):
        solution[moving] += np.linalg.lstsq(matrix[:, moving], target - matrix @ solution)[0]
    return solution


def _solves(matrix: np.ndarray, solution: np.ndarray, target: np.ndarray) -> bool:
    return bool((np.abs(matrix @ solution - target) <= _allowance(matrix, solution)).all())


def _allowance(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return _ROUNDING * (np.abs(matrix) @ np.abs(vector))


def _sizes(values: np.ndarray, axis: int) -> np.ndarray:
    """The power of two just above the largest magnitude along an axis."""
    return np.ldexp(1.0, np.frexp(np.abs(values).max(axis, initial=0))[1])


def _solve(costs: np.ndarray, a: np.ndarray, b: np.ndarray, lower: float) -> Any:
    return linprog(costs, a, b, bounds=(lower, np.inf), options=_TOLERANCES)
