"""What a transform learns from the fitted rows, so that it treats new rows in the same way."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Standardization:
    """The column (x - centre) / scale. None leaves that step out, and a matrix has a number for each column."""

    centre: float | np.ndarray | None
    scale: float | np.ndarray | None


@dataclass(frozen=True)
class Recurrence:
    """Orthogonal polynomials up to degree d, from d `centres` a and d + 1 `squared_norms` n.

    With p[0] = 1, they follow p[k + 1] = (x - a[k]) p[k] - n[k] / n[k - 1] p[k - 1], in which the
    last term is absent for k = 0. The columns are p[k] / sqrt(n[k]) for k = 1, ..., d.
    """

    centres: list[float]
    squared_norms: list[float]


@dataclass(frozen=True)
class BSpline:
    """The whole knot vector: the lower bound degree + 1 times, the inner knots, and then the upper bound as often."""

    knots: list[float]


@dataclass(frozen=True)
class CubicSpline:
    """A natural or cyclic cubic spline.

    Attributes:
        knots: in increasing order, from the lower bound to the upper.
        constraints: a matrix C, if the columns span only the splines whose values b at the knots have C b = 0.
    """

    knots: list[float]
    constraints: np.ndarray | None


@dataclass(frozen=True)
class ByColumn:
    """A transform that was given several named columns, as in scale(bs(x, df=4)), learns from each separately."""

    columns: dict[Hashable, "State"]


@dataclass(frozen=True)
class Custom:
    """Whatever a stateful transform of the caller's has stored. Only that function knows what it means."""

    stored: dict[Any, Any]


State = Standardization | Recurrence | BSpline | CubicSpline | ByColumn | Custom
States = dict[str, State]
"""The state of each call of a transform, under the call's `code_text`."""

STATE_TYPES: dict[str, type[State]] = {
    **dict.fromkeys(("center", "scale", "standardize"), Standardization),
    "poly": Recurrence,
    "bs": BSpline,
    **dict.fromkeys(("cr", "cs", "cc", "rcs"), CubicSpline),
}
"""The built-in transforms that learn from the rows, and what each learns."""
