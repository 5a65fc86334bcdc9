"""Coordinates in which a long sequence of parameters is a few knots, and the departures from lines between them.

Where a Hessian is tridiagonal plus a smooth kernel, that kernel acts almost only on the knots: a departure
that is 0 at knots a distance d apart meets it with a strength of order d^2, and that changes the inverse
along smooth directions by order d^4. So in these coordinates the Hessian is a tridiagonal block with a dense
border, as in two-level methods for elliptic equations.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Knots:
    """Knots among some leading parameters. The coordinates are the departures, the knots, then the rest.

    The methods take NumPy arrays, with the parameters or coordinates along the first axis.

    Attributes:
        values: where those parameters now are, in rising order. The knots are about evenly spaced among
            these, and the lines are straight in them.
    """

    values: np.ndarray
    count: int

    @classmethod
    def among(cls, values: np.ndarray, count: int) -> "Knots":
        """A trial point may be out of order. Any rising values will do for it."""
        gaps = np.diff(values)
        usable = (gaps > 0).all() and np.isfinite(gaps).all()
        return cls(values if usable else np.arange(len(values), dtype=float), count)

    @property
    def length(self) -> int:
        return len(self.values)

    @cached_property
    def places(self) -> np.ndarray:
        """They include both ends. A wide gap counts as a narrow one, since no knot can lie inside it."""
        gaps, steps = np.diff(self.values), np.arange(self.count)
        for _ in range(3):
            gaps = np.minimum(gaps, gaps.sum() / (self.count - 1))
        distances = np.append(0, np.cumsum(gaps))
        nearest = np.rint(np.interp(np.linspace(0, distances[-1], self.count), distances, np.arange(self.length)))
        return steps + np.minimum(np.maximum.accumulate(nearest.astype(int) - steps), self.length - self.count)

    @cached_property
    def between(self) -> np.ndarray:
        """The places that have a departure."""
        return np.setdiff1d(np.arange(self.length), self.places)

    @cached_property
    def _lines(self) -> Any:
        """(between, knots): the weights of linear interpolation."""
        from scipy import sparse  # Slow to import, and array users never need it.

        after = np.searchsorted(self.places, self.between)
        at_knots = self.values[self.places]
        share = (self.values[self.between] - at_knots[after - 1]) / np.diff(at_knots)[after - 1]
        rows, shape = np.tile(np.arange(len(after)), 2), (len(after), self.count)
        return sparse.csr_array((np.append(1 - share, share), (rows, np.append(after - 1, after))), shape)

    def to_parameters(self, coordinates: np.ndarray) -> np.ndarray:
        departures, knots, rest = np.split(coordinates, [len(self.between), self.length])
        sequence = np.empty_like(coordinates[: self.length])
        sequence[self.places], sequence[self.between] = knots, departures + self._lines @ knots
        return np.concatenate([sequence, rest])

    def to_coordinates(self, params: np.ndarray) -> np.ndarray:
        knots = params[self.places]
        return np.concatenate([params[self.between] - self._lines @ knots, knots, params[self.length :]])

    def pull_back(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient in the parameters as one in the coordinates: the transpose of `to_parameters`."""
        between = gradient[self.between]
        return np.concatenate([between, gradient[self.places] + self._lines.T @ between, gradient[self.length :]])
