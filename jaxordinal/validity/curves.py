"""Piecewise polynomials of one variable: recovered exactly from their values, and minimised exactly."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.polynomial import polynomial

_NOISE = 3e-14
FAR_DOWN = 1e4
LEVEL = 1e-11  # A tail is flat if its terms are below this, in logits over the observed range.


@dataclass(frozen=True)
class Curve:
    """The pieces of an interval. Piece k is x = centre[k] + radius[k] * t, for t in limits[k].

    Polynomials are read off t in [-1, 1]. A long or infinite piece has limits beyond that.
    """

    degree: int
    centre: np.ndarray
    radius: np.ndarray
    limits: np.ndarray
    edges: np.ndarray

    @classmethod
    def over(
        cls, bounds: tuple[float, float], observed: tuple[float, float], knots: np.ndarray, degree: int
    ) -> "Curve":
        breaks = np.unique([*bounds, *observed, *knots])
        edges = np.array(list(pairwise(breaks[(breaks >= bounds[0]) & (breaks <= bounds[1])])))
        radius = np.minimum(edges[:, 1] - edges[:, 0], observed[1] - observed[0] or 1) / 2
        centre = np.where(edges[:, 1] <= observed[0], edges[:, 1] - radius, edges[:, 0] + radius)
        return cls(degree, centre, radius, (edges - centre[:, None]) / radius[:, None], edges)

    @property
    def _stations(self) -> np.ndarray:
        """Two more than the degree needs, ends included, so that anything but a polynomial shows."""
        return -np.cos(np.linspace(0, np.pi, self.degree + 3))

    @property
    def nodes(self) -> np.ndarray:
        return self.value(np.arange(len(self.centre))[:, None], self._stations).ravel()

    @property
    def size(self) -> int:
        return len(self.nodes)

    def value(self, piece: np.ndarray, t: np.ndarray) -> np.ndarray:
        x = self.centre[piece] + self.radius[piece] * t
        low, high = self.edges[piece, 0], self.edges[piece, 1]
        inside = np.clip(x, low, high)
        return np.where(t <= self.limits[piece, 0], low, np.where(t >= self.limits[piece, 1], high, inside))

    def coefficients(self, values: np.ndarray) -> np.ndarray | None:
        """(pieces, degree + 1, ...) from values (nodes, ...), or None if they are not such polynomials."""
        # Far from the origin the nodes were rounded, so take t from where they really are.
        t = (self.nodes.reshape(len(self.centre), -1) - self.centre[:, None]) / self.radius[:, None]
        vandermonde = polynomial.polyvander(t, self.degree)
        by_piece = values.reshape(*t.shape, values[0].size)
        coefficients = np.linalg.pinv(vandermonde) @ by_piece
        size = np.abs(by_piece).max((0, 1))
        if (np.abs(vandermonde @ coefficients - by_piece) > 1e-9 * size).any():
            return None
        coefficients[np.abs(coefficients) < _NOISE * np.abs(by_piece).max(1, keepdims=True)] = 0
        return coefficients.reshape(*coefficients.shape[:2], *values.shape[1:])

    def rays(self, coefficients: np.ndarray) -> np.ndarray:
        """The leading terms of the infinite tails of columns (pieces, degree + 1, combinations, q), as unit rows."""
        return np.concatenate([*map(self._rays_of_one, np.moveaxis(coefficients, 2, 0))])

    def _rays_of_one(self, coefficients: np.ndarray) -> np.ndarray:
        tails = []
        for piece, end in zip(*np.nonzero(np.isinf(self.limits)), strict=True):
            signed = (coefficients[piece].T * (2.0 * end - 1) ** np.arange(self.degree + 1)).T[:0:-1]
            tails.append([row / np.linalg.norm(row) for row in signed if row.any()])
        rays = [row for tail in tails for row in tail[:1]]
        if len(rays) == 2 and np.allclose(rays[0], -rays[1], rtol=0, atol=1e-12):
            # An odd power must vanish on the whole line, and then the next one leads.
            following = [tail[1] - (tail[1] @ rays[0]) * rays[0] for tail in tails if len(tail) > 1]
            rays = [rays[0], -rays[0], *(row for row in following if np.linalg.norm(row) > 1e-12)]
        return np.reshape(rays, (-1, coefficients.shape[-1]))

    def minimize(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The minimum (...), its piece and its t. A minimum of -inf comes with a far but finite t."""
        minima, places = zip(*map(_minimize, coefficients, self.limits), strict=True)
        piece = np.argmin(minima, axis=0)
        return np.min(minima, axis=0), piece, np.take_along_axis(np.array(places), piece[None], 0)[0]


def _minimize(coefficients: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = 1 + np.abs(coefficients[1:]).max(0)  # The constant may be huge, and cancel against the thresholds.
    if np.isinf(limits).any():
        higher = np.maximum.accumulate(np.abs(coefficients[::-1]), axis=0)[::-1]
        coefficients = np.where(higher < LEVEL * size, 0, coefficients)
    degrees = np.arange(len(coefficients)).reshape(-1, *[1] * size.ndim)
    degree = np.where(coefficients != 0, degrees, 0).max(0)
    leading = np.take_along_axis(coefficients, degree[None], 0)[0]

    ends = [np.full(size.shape, limit) for limit in limits if np.isfinite(limit)]
    candidates = np.clip(np.concatenate([ends, _critical_points(coefficients, degree)]), *limits)
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.nan_to_num(polynomial.polyval(candidates, coefficients[:, None], tensor=False), nan=np.inf)
    least, place = values.min(0), np.take_along_axis(candidates, values.argmin(0)[None], 0)[0]

    for side in np.sign(limits[np.isinf(limits)]):
        falls = (degree > 0) & (leading * side**degree < 0)
        least[falls], place[falls] = -np.inf, _witness(coefficients[:, falls], side)
    return least, place


def _witness(coefficients: np.ndarray, side: float) -> np.ndarray:
    """A t where a falling tail is far down, yet so near that its lower terms still show in a constraint."""
    t = side * 2.0 ** np.arange(3, 80, 3)[:, None]
    with np.errstate(over="ignore", invalid="ignore"):
        drop = -t * polynomial.polyval(t, coefficients[1:, None], tensor=False)
    return t[(drop > FAR_DOWN).argmax(0), 0]


def _critical_points(coefficients: np.ndarray, degree: np.ndarray) -> np.ndarray:
    """Points that include every real root of the derivative. A spare one only costs an evaluation."""
    slope = polynomial.polyder(coefficients)
    roots = np.zeros((max(len(slope) - 1, 0), *degree.shape))
    for order in range(1, len(slope)):
        chosen = degree == order + 1
        companion = np.zeros((int(chosen.sum()), order, order)) + np.eye(order, k=-1)
        companion[:, :, -1] = -(slope[:order, chosen] / slope[order, chosen]).T
        roots[:order, chosen] = np.linalg.eigvals(companion).real.T
    # A tiny leading coefficient blurs the small eigenvalues, which Newton's method restores.
    polished, bend = roots, polynomial.polyder(slope)
    with np.errstate(all="ignore"):
        for _ in range(3):
            rise, run = (polynomial.polyval(polished, c[:, None], tensor=False) for c in (slope, bend))
            polished = np.nan_to_num(polished - rise / run, posinf=0, neginf=0)
    return np.concatenate([roots, polished])
