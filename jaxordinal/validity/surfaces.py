"""Weighted sums of any functions of a few variables, whose minima the prover brackets."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxordinal.runtime.compilation import in_float64
from jaxordinal.validity.bounds.cells import CellBounds
from jaxordinal.validity.curves import FAR_DOWN, LEVEL
from jaxordinal.validity.growth import LEAST_START, Growth, operations
from jaxordinal.validity.prover import Cells, Examined, Prover

Basis = Callable[[Any, Any, Any], Any]
"""From `jax.numpy` or a stand-in, a point (d,) and some settings (s,), to the functions' values (k,)."""

TOLERANCE = 1e-10
_MAX_CELLS = 20_000
_DISTANCES = 10.0 ** np.append(np.arange(-1, 13, 1 / 8), np.arange(14, 81, 6))  # In scales, along an infinite side.


class Surface:
    """The functions of a `Basis` on a box, for each combination of some other variables.

    Attributes:
        size: the number of functions.
    """

    def __init__(
        self,
        basis: Basis,
        settings: np.ndarray,
        limits: np.ndarray,
        observed: np.ndarray,
        sizes: np.ndarray,
        jumps: Sequence[tuple[int, float]],
    ) -> None:
        """
        Args:
            settings: (..., s), for each combination.
            limits: (2, d), the box's corners, which may be infinite.
            observed: (2, d), those of the data.
            jumps: as for a `Prover`.
            sizes: (k,), how large the functions are near the data.
        """
        scale = np.where(observed[1] > observed[0], observed[1] - observed[0], 1)
        self._centre = np.clip(observed.mean(0), *limits)
        self._basis, self._settings, self._scale, self._sizes, self._jumps = basis, settings, scale, sizes, jumps
        self.limits, (self._lower, self._upper), self.size = limits, limits, len(sizes)
        self._growths: dict[bytes, Any] = {}
        shapes = (jax.ShapeDtypeStruct((count,), float) for count in (len(scale), self.size, settings.shape[-1]))
        with in_float64(), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            self._bounds = CellBounds(lambda x, weights, own: (weights * basis(jnp, x, own)).sum()[None], *shapes)

    def minimize(self, weights: np.ndarray, tolerance: float = TOLERANCE) -> tuple[np.ndarray, ...]:
        """For weights (k, ..., m): the lowest values (..., m), proven bounds on them, and each variable's value there.

        A minimum of -inf comes with a far but finite point.
        """
        shape = weights.shape[1:]
        settings = np.broadcast_to(self._settings[..., None, :], (*shape, self._settings.shape[-1]))
        weights = weights.reshape(self.size, -1).T
        if np.isinf(self.limits).any():
            weights = np.where(abs(weights) * self._sizes < LEVEL, 0, weights)
        own = weights, settings.reshape(len(weights), -1)

        def examine(cells: Cells) -> Examined:
            return self._examine(cells, *(part[cells.problem] for part in own))

        def is_settled(bound: np.ndarray, lowest: np.ndarray) -> np.ndarray:
            return bound >= lowest - tolerance * (1 + abs(lowest) / 100)

        search = self._lower, self._upper, self._scale, self._bounds.batch, is_settled, _MAX_CELLS, self._jumps
        found = Prover(examine, *search).bracket(len(weights))
        value = np.where(np.isnan(found.value), -np.inf, found.value)  # The formula will say that it is undefined.
        return tuple(part.reshape(shape) for part in (value, found.bound, *found.point.T))

    def rays(self, columns: np.ndarray) -> np.ndarray:
        """The leading terms of columns (1, k, combinations, q) along each infinite side, from each corner."""
        columns, rays = columns[0], list[np.ndarray]()
        far = np.maximum(1e30 * self._scale, abs(np.clip(0, self._lower, self._upper)))
        sides = [
            [(-np.inf, -out) if low == -np.inf else (low, low), (out, np.inf) if high == np.inf else (high, high)]
            for low, high, out in zip(self._lower, self._upper, np.maximum(far, LEAST_START), strict=True)
        ]
        corners = [np.array(cell).T for cell in product(*sides) if np.isinf(cell).any()]
        for (lower, upper), (at, own) in product(corners, enumerate(np.ndindex(self._settings.shape[:-1]))):
            functions = self._functions(lower, upper, self._settings[own])
            rays += _leading_row(functions, columns[:, at])
        return np.reshape(rays, (-1, columns.shape[-1]))

    def _examine(self, cells: Cells, weights: np.ndarray, settings: np.ndarray) -> Examined:
        """The device takes an infinite cell's near side, for a value there. Its bound comes from its growth."""
        near, is_endless = np.clip(0, cells.lower, cells.upper), np.isinf(cells.lower) | np.isinf(cells.upper)
        corners = (np.where(is_endless, near, corner) for corner in (cells.lower, cells.upper))
        bound, value, point, influence = self._bounds.examine(*corners, weights, settings)
        # Far out on an infinite side, a value that is not finite has only overflowed.
        may_overflow = np.isinf(self.limits).any(0) & (abs(point - self._centre) > 3 * self._scale)
        value[~np.isfinite(value)] = np.where(may_overflow.any(1), np.inf, np.nan)[~np.isfinite(value)]
        for row in np.flatnonzero(is_endless.any(1)):
            bound[row], influence[row] = -np.inf, 1
            if (functions := self._functions(cells.lower[row], cells.upper[row], settings[row])) is not None:
                total = reduce(Growth.__add__, functions * weights[row])
                bound[row] = total.lowest()
                if total.falls_for_ever():
                    outward = np.where(is_endless[row], np.sign(point[row]), 0)
                    value[row], point[row] = -np.inf, self._witness(point[row], outward, weights[row], settings[row])
        return Examined(bound, value, point, influence)

    def _functions(self, lower: np.ndarray, upper: np.ndarray, settings: np.ndarray) -> Any:
        key = np.concatenate([lower, upper, settings]).tobytes()
        if key not in self._growths:
            self._growths[key] = None
            if variables := Growth.variables(lower, upper):
                with np.errstate(all="ignore"):
                    functions = self._basis(operations(variables[0]), np.array(variables), settings)
                self._growths[key] = np.array([*map(variables[0].constant, functions)])
        return self._growths[key]

    def _witness(self, start: np.ndarray, outward: np.ndarray, weights: np.ndarray, settings: np.ndarray) -> np.ndarray:
        """On a path out from the data, the first point that is far down, or else the lowest."""
        start = np.where(outward == 0, start, self._centre)
        with np.errstate(over="ignore"):
            points = np.vstack([start, np.nan_to_num(start + np.outer(_DISTANCES, outward * self._scale))])
        values = self._bounds.examine(
            points, points, *(np.tile(a, (len(points), 1)) for a in (weights, settings))
        ).value
        return points[np.where(np.isfinite(values), np.maximum(values, values[0] - FAR_DOWN), np.inf).argmin()]


def _leading_row(functions: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    """The unit direction in which a design runs to infinity, if it has one that is known."""
    used = [(function, row) for function, row in zip(functions, columns, strict=True) if row.any()]
    if not used:
        return []
    together = Growth({monomial: (1, 1) for function, _ in used for monomial in function.terms}, used[0][0].starts)
    if len(leading := together.leading()) != 1:
        return []
    ends = np.array([function.terms.get(leading[0], (0, 0)) for function, _ in used], float)
    with np.errstate(all="ignore"):
        # Only the ratios matter, and an exponential overflows so far out.
        ends = np.sign(ends) if np.count_nonzero(ends.any(1)) == 1 else ends / abs(ends).max()
        ray = ends.mean(1) @ np.array([row for _, row in used])
        return [ray / np.linalg.norm(ray)] if (np.ptp(ends, axis=1) < 1e-12).all() and ray.any() else []
