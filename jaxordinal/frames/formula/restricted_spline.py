"""`rcs`: the restricted cubic spline of Harrell, Regression Modeling Strategies (2015), sections 2.4.5 and 2.4.6."""

from numbers import Integral
from typing import Any

import numpy as np

from jaxordinal.errors import DataError

_FEW_ROWS = 100  # With fewer, the outer knots are the fifth values from the ends.
_TIED_SHARE = 0.05


def chosen_knots(knots: Any, values: np.ndarray, counts: np.ndarray) -> list[float]:
    """The given knots in order, or that many at Harrell's quantiles of a column's distinct values and their counts."""
    is_count = isinstance(knots, Integral)
    if (knots < 3) if is_count else np.ndim(knots) != 1:
        raise DataError(f"rcs() needs 3 or more distinct knots: their whole number, or a list of them, not {knots!r}.")
    found = np.unique(_at_quantiles(int(knots), values, counts) if is_count else np.array(knots, float))
    if not is_count and len(found) < len(knots):
        raise DataError("rcs() was given a knot twice. Its second argument is the knots, or their number.")
    if len(found) < 3 or not np.isfinite(found).all():
        raise DataError(f"rcs() needs 3 or more distinct knots, and has {found.tolist()}. Give it a list of knots.")
    return found.tolist()


def _at_quantiles(count: int, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    if len(values) - 2 <= count:
        return values[1:-1]
    outer = 0.1 if count == 3 else 0.05 if count <= 6 else 0.025
    # An end value that many rows share, as a dose of 0 may be, would take several quantiles. Its neighbour is a knot.
    is_tied = counts >= _TIED_SHARE * counts.sum()
    low, high = is_tied[[0, -1]] & ~is_tied[1:-1].any()
    fixed, inside = values[[1, -2]][[low, high]], slice(2 * low, len(values) - 2 * high)
    values, ends, count = values[inside], np.cumsum(counts[inside]), count - len(fixed)

    def in_order(places: np.ndarray) -> np.ndarray:
        below, above = (values[np.searchsorted(ends, near(places), side="right")] for near in (np.floor, np.ceil))
        return below + (above - below) * (places % 1)

    places = (ends[-1] - 1) * np.linspace(outer if count > 2 else 0.5, 1 - outer, count)
    if count > 1 and 4 < ends[-1] < _FEW_ROWS:
        places[[0, -1]] = np.where([low, high], places[[0, -1]], [4, ends[-1] - 5])
    return np.append(fixed, in_order(places))


def spline_basis(x: np.ndarray, knots: list[float]) -> list[np.ndarray]:
    """x, and for each knot t_j before the last two, s and t,

    ((x - t_j)+^3 - (x - s)+^3 (t - t_j) / (t - s) + (x - t)+^3 (s - t_j) / (t - s)) / (t - t_1)^2.

    Beyond t that is a line, which is written as one, so that no cubes cancel.
    """
    *earlier, before, last = knots
    inside, beyond, unit = np.minimum(x, last), np.maximum(x - last, 0), (last - knots[0]) ** 2

    def cube(knot: float) -> np.ndarray:
        past = np.maximum(inside - knot, 0)
        return past * past * past

    closing = cube(before) / (last - before)
    curves = (cube(knot) + (last - knot) * (3 * (before - knot) * beyond - closing) for knot in earlier)
    return [x, *(curve / unit for curve in curves)]
