"""A spline's columns as a function that can be bounded, read off its own values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

_NOISE = 1e-11  # Of the columns' size. A coefficient or a jump below it is rounding.


def spline_function(
    columns_at: Callable[[np.ndarray], np.ndarray], knots: Sequence[float], degree: int, *, cyclic: bool = False
) -> Callable[[Any, Any], Any]:
    """It is the value at the first knot, plus how far each piece has risen by x, plus any jumps.

    A piece's rise is a polynomial in its own t, which is clipped to the piece. So a cell that holds a knot is bounded
    about as well as any other. The outer pieces are endless, and flat where the spline refuses to go on.
    """
    edges = np.unique(knots)
    length = edges[-1] - edges[0]
    if cyclic:
        edges = np.unique([edges[:-1] - length, edges[:-1], edges[:-1] + length])
    origins, widths = np.append(edges[0], edges), np.concatenate([[-length], np.diff(edges), [length]])
    at_edges, t = columns_at(edges), (1 - np.cos(np.linspace(0, np.pi, degree + 3)[1:-1])) / 2

    def coefficients_of(origin: float, width: float) -> np.ndarray:
        points = origin + width * t
        try:
            values = columns_at(points)
        except ValueError:
            values = np.full((len(t), 1), np.nan)
        if np.isnan(values).any():
            values = np.tile(at_edges[np.searchsorted(edges, origin)], (len(t), 1))
        found = np.linalg.solve(polynomial.polyvander((points - origin) / width, degree), values)
        return np.where(abs(found) < _NOISE * abs(values).max(), 0, found)

    pieces = np.array([*map(coefficients_of, origins, widths)])
    from_left, from_right = np.vstack([pieces[0, 0], pieces[1:-1].sum(1)]), pieces[1:, 0]
    jumps = [(at_edges - from_left), (from_right - at_edges)]
    jumps = [np.where(abs(jump) < 100 * _NOISE, 0, jump) for jump in jumps]

    def function(xp: Any, x: Any) -> Any:
        t = xp.maximum((x - origins) * (1 / widths), 0)
        t = xp.concatenate([t[:1], -xp.maximum(-t[1:-1], -1), t[-1:]])
        total = pieces[0, 0] + sum(xp.power(t, power) @ pieces[:, power] for power in range(1, degree + 1))
        for passed, jump in zip((xp.greater_equal, xp.greater), jumps, strict=True):
            total = total + (1.0 * passed(x, edges)) @ jump if jump.any() else total
        if cyclic:  # Only a period on each side was read.
            total = total + xp.where(1.0 * xp.greater(x, edges[-1]) + xp.greater(edges[0], x), np.nan, 0.0)
        return total

    return function
