"""The smallest value of one affine gap over a polytope.

HiGHS drops tiny entries and works to absolute tolerances, so its word is no proof. Its answer counts
only with a certificate that holds in the polytope as it was given:

    a maximum x of c'x:   a x <= b to the rounding of each sum, and an upper bound that c'x attains;
    a ray r:              a r <= 0 < c'r to the rounding of each sum.

The bound comes from weak duality. For any multipliers y >= 0, with the residual e = c - a'y,

    c'x = y'a x + e'x <= b'y + e'x.

However small e is, e'x is large where the polytope reaches far, so that term is bounded too.
Anything else is settled in exact fractions.
"""

from fractions import Fraction
from typing import Any

import numpy as np
from scipy.optimize import linprog

from jaxordinal.errors import ConvergenceError, DataError
from jaxordinal.validity.simplex import maximize_exactly

_SOLVER_TOLERANCE = 1e-10  # This is the tightest that HiGHS accepts.
_TOLERANCES = {"primal_feasibility_tolerance": _SOLVER_TOLERANCE, "dual_feasibility_tolerance": _SOLVER_TOLERANCE}
_ROUNDING = 1e-14  # A sum may be off by this share of its absolute terms, which is some 50 roundings.
# A gap must be proven to nine digits. One near 0 has no digits, and must be proven to twelve of its two terms.
_GAP_ERROR, _TERM_ERROR = 1e-9, 1e-12
_RAY_MARGIN = 1e6  # A ray must gain this many times what rounding could give it.
_MOST_RESIDUALS = 3  # Each is at least ten digits smaller than the one before.
_MOST_EXACT_WORK = 1e8  # This counts constraints times the cube of the columns, and takes about a minute.


def minimize_gap(at_zero: float, tilt: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[float, np.ndarray]:
    """The minimum of at_zero - x @ tilt where a @ x <= b, and its point, or -inf and a point of negative gap."""
    a, b, tilt = a[b < np.inf], b[b < np.inf], tilt * 0 if np.isnan(at_zero) else tilt
    tilt = np.nan_to_num(tilt)
    found = None if (b == -np.inf).any() else _maximize(tilt, a, b, at_zero)
    inside = _maximize(0 * tilt, a, b, 0.0) if found is not None and found[1] else found
    if found is None or inside is None:
        raise DataError("The Polytope is empty: no x satisfies a @ x <= b.")
    (point, is_ray), gap = found, at_zero - float(_dot(inside[0], tilt))
    if not is_ray:
        return gap, point.astype(float)
    return -np.inf, inside[0].astype(float) + 2 * (1 + abs(gap)) / float(_dot(point, tilt)) * point.astype(float)


def _dot(first: np.ndarray, second: np.ndarray) -> Fraction:
    """The exact inner product. Rounded terms could cancel at a distant vertex and leave only their errors."""
    pairs = zip(first.tolist(), second.tolist(), strict=True)
    return sum((Fraction(left) * Fraction(right) for left, right in pairs if left and right), Fraction(0))


def _maximize(c: np.ndarray, a: np.ndarray, b: np.ndarray, at_zero: float) -> tuple[np.ndarray, bool] | None:
    """As `maximize_exactly`, but in floats where the gap at_zero - c'x can then be verified."""
    # Scaling by powers of two rounds nothing, so a certificate of the scaled problem is one of the given.
    units = np.where(a.any(0), _sizes(a, 0), _sizes(c[None], 0))
    rows, size = _sizes(a / units, 1), _sizes(c / units, 0)
    scaled = c / units / size, a / units / rows[:, None], b / rows
    if (point := _verified_maximum(*scaled, at_zero / size)) is not None:
        return point / units, False
    if (ray := _verified_ray(*scaled[:2])) is not None:
        return ray / units, True
    if len(a) * len(c) ** 3 > _MOST_EXACT_WORK:
        raise ConvergenceError(
            "The Polytope is empty, or so badly scaled that no answer could be verified, and it is too large to "
            "solve exactly. Check it, and give its columns similar units."
        )
    return maximize_exactly(c, a, b)


def _verified_maximum(c: np.ndarray, a: np.ndarray, b: np.ndarray, at_zero: float) -> np.ndarray | None:
    solution = _solve(-c, a, b, -np.inf)
    if not solution.success:
        return None
    y = _multipliers(solution, c, a)
    touched = (y > 0) | (solution.slack < _SOLVER_TOLERANCE * (1 + np.abs(b)))
    x = _refined(a[touched], b[touched], solution.x)
    if not (a @ x - b <= _allowance(a, x)).all():
        return None
    if not c.any():
        return x
    value = float(_dot(c, x))
    # Only points that do as well as x matter. Cutting off much worse ones can make an unbounded polytope bounded.
    a, b, y = np.vstack([a, -c]), np.append(b, 1 + abs(value) - value), np.append(y, 0)
    bound = _upper_bound(c, a, b, y, _MOST_RESIDUALS)
    allowed = max(_GAP_ERROR * abs(at_zero - value), _TERM_ERROR * (abs(at_zero) + abs(value)))
    return x if bound is not None and abs(float(bound) - value) <= allowed else None


def _multipliers(solution: Any, c: np.ndarray, a: np.ndarray) -> np.ndarray:
    """The solver's y >= 0 with a'y near c."""
    y = -solution.ineqlin.marginals
    return np.maximum(_refined(a.T, c, np.where(y > _ROUNDING, y, 0)), 0)


def _upper_bound(c: np.ndarray, a: np.ndarray, b: np.ndarray, y: np.ndarray, n_residuals: int) -> Fraction | None:
    """A proven bound b'y + max e'x on c'x, or None. `c` may hold fractions."""
    tight = y > 0
    residual = np.array([Fraction(cost) - _dot(column, y[tight]) for cost, column in zip(c, a[tight].T, strict=True)])
    if not residual.any():
        return _dot(b, y)
    if (correction := _absorbed(residual, a[tight], b[tight], y[tight])) is not None:
        return _dot(b, y) + Fraction(correction)
    if not n_residuals:  # This costs two programs for each coordinate, so it comes last.
        radius = _radius(a, b)
        return None if radius is None else _dot(b, y) + np.abs(residual).sum() * Fraction(radius)
    # A whole face is nearly optimal. How far it reaches along the residual is a problem of the same kind.
    size = Fraction(float(_sizes(residual.astype(float), 0)))  # A power of two leaves nothing new to round.
    direction = (residual / size).astype(float)
    if not (solution := _solve(-direction, a, b, -np.inf)).success:
        return None
    reach = _upper_bound(residual / size, a, b, _multipliers(solution, direction, a), n_residuals - 1)
    return None if reach is None else _dot(b, y) + size * reach


def _radius(a: np.ndarray, b: np.ndarray) -> float | None:
    """A bound on every coordinate of the polytope, or None if none is found.

    Multipliers for each coordinate, up and down, give max|x| <= max b'y + max|x| max sum|e|.
    If the residuals e sum to less than a half, then max|x| <= 2 max b'y.
    """
    radius = 0.0
    for direction in (*np.eye(a.shape[1]), *-np.eye(a.shape[1])):
        if not (solution := _solve(-direction, a, b, -np.inf)).success:
            return None
        y = _multipliers(solution, direction, a)
        if (np.abs(direction - a.T @ y) + _allowance(a.T, y)).sum() >= 0.5:
            return None
        radius = max(radius, 2 * float(_dot(b, y)))
    return radius


def _absorbed(residual: np.ndarray, a: np.ndarray, b: np.ndarray, y: np.ndarray) -> float | None:
    """A bound on b'd, if some d has a'd = residual and y + d >= 0, as it does where the maximum is a single vertex.

    The multipliers y + d then leave no residual, so it does not matter how far the polytope reaches.
    With R the computed inverse of a' and q = |I - R a'| < 1/2, the exact d is within 2 q |R e| of R e.
    """
    equations = list(dict.fromkeys(row for row in zip(*a.tolist(), residual, strict=True) if any(row)))
    if len(equations) != len(y):
        return None
    system = np.array(equations, float)
    matrix, target = system[:, :-1], system[:, -1]
    try:
        inverse = np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        return None
    rounding = (len(y) + 2) * np.finfo(float).eps * np.abs(inverse) @ np.abs(matrix)
    defect = (np.abs(np.eye(len(y)) - inverse @ matrix) + rounding).sum(1).max()
    # The third multiple of the defect covers the rounding of R e itself.
    step, error = inverse @ target, 3 * defect * (np.abs(inverse) @ np.abs(target)).max()
    return float(b @ step + np.abs(b).sum() * error) if defect < 0.5 and (y + step >= error).all() else None


def _verified_ray(c: np.ndarray, a: np.ndarray) -> np.ndarray | None:
    """The steepest ray whose absolute entries sum to at most 1. It moves no coordinate that does not help."""
    cone = np.vstack([np.hstack([a, -a]), np.ones(2 * len(c))])
    solution = _solve(np.concatenate([-c, c]), cone, np.append(np.zeros(len(a)), 1), 0)
    if not solution.success:
        return None
    touched = solution.slack[:-1] < _SOLVER_TOLERANCE
    ray = _refined(a[touched], np.zeros(touched.sum()), solution.x[: len(c)] - solution.x[len(c) :])
    return ray if (a @ ray <= _allowance(a, ray)).all() and c @ ray > _RAY_MARGIN * _allowance(c, ray) else None


def _refined(matrix: np.ndarray, target: np.ndarray, solution: np.ndarray) -> np.ndarray:
    """The solution after one step of iterative refinement, in which entries of exactly 0 stay so."""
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
