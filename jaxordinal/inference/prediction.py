"""Probabilities and simulated responses for the rows of a design."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.estimation.problem import Columns, Design, stacked
from jaxordinal.estimation.scaling import Parameters
from jaxordinal.kernels.probabilities import category_probs, jit_by_model
from jaxordinal.kernels.sampling import sample

_SLAB_NUMBERS = 2**18
_REACH = 9.0  # standard deviations of a random effect
_SPACING = 0.35  # of the trapezoid rule, whose error falls exponentially for these smooth integrands


@dataclass(frozen=True)
class Latent:
    """The linear predictors of some rows. `spread` is the deviation of the effects to be integrated out."""

    parameters: Parameters
    varying: np.ndarray
    location: np.ndarray
    scale: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, parameters: Parameters, design: Design, effects: Sequence[np.ndarray] = ()) -> "Latent":
        """`effects` holds each factor's b by group. A group beyond them is unknown, and integrated over."""
        n_rows = design.n_rows
        location = _combination(design.shared, parameters.shared, n_rows) + (
            0 if design.offset is None else design.offset
        )
        variance = np.zeros(n_rows)
        for grouping, matrix, known in zip(design.groupings, parameters.random, effects, strict=False):
            z, new = stacked(grouping.columns, n_rows), grouping.index >= len(known)
            location[~new] += (z[:, ~new] * known[grouping.index[~new]].T).sum(0)
            variance += new * np.abs((z * (matrix @ z)).sum(0))
        scale = np.exp(_combination(design.scale, parameters.scale, n_rows))
        return cls(parameters, stacked(design.varying, n_rows), location, scale, np.sqrt(variance) / scale)

    def eta(self, rows: slice = slice(None)) -> np.ndarray:
        """(rows, K - 1). Rounding is monotone, so cutpoints that are in order stay in order."""
        return (self._cuts(rows) - self.location[rows, None]) / self.scale[rows, None]

    def crossed_pairs(self) -> np.ndarray:
        """For each row, its most negative pair, or -1."""
        pairs = np.full(len(self.location), -1)
        if self.varying.size and len(self.parameters.thresholds) > 1:
            for rows, _ in self._slabs():
                gaps = np.diff(self._cuts(rows))
                pairs[rows] = np.where(gaps.min(1) < 0, gaps.argmin(1), -1)
        return pairs

    def probabilities(self, family: str, link: str, summarize: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`summarize` of the signed probabilities, taken slab by slab so that only its result is kept."""
        parts = [summarize(np.zeros((0, len(self.parameters.thresholds) + 1)))]
        with jax.enable_x64(True):
            for rows, height in self._slabs():
                eta, spread = self.eta(rows), self.spread[rows]
                if spread.any():
                    nodes = math.ceil(_REACH * max(spread.max(), 0.5) / _SPACING)
                    probs = _averaged(_padded(eta, height), _padded(spread, height), nodes, family=family, link=link)
                else:
                    probs = category_probs(_padded(eta, height), family=family, link=link)
                parts.append(summarize(np.asarray(probs)[: len(eta)]))
        return np.concatenate(parts)

    def draw(self, family: str, link: str, generator: np.random.Generator) -> np.ndarray:
        """A category code for each row."""
        codes = np.zeros(len(self.location), int)
        with jax.enable_x64(True):
            for rows, height in self._slabs():
                key = jax.random.key(int(generator.integers(2**63)))
                codes[rows] = np.asarray(sample(key, _padded(self.eta(rows), height), family=family, link=link))[
                    : len(codes[rows])
                ]
        return codes

    def _cuts(self, rows: slice) -> np.ndarray:
        return self.parameters.thresholds - self.varying[:, rows].T @ self.parameters.varying

    def _slabs(self) -> Iterator[tuple[slice, int]]:
        """Row ranges of one of three heights, so that the number of rows seldom compiles anything."""
        n_rows, tallest = len(self.location), max(_SLAB_NUMBERS // (len(self.parameters.thresholds) + 1), 1)
        height = min(16 if n_rows <= 16 else 512 if n_rows <= 8192 else tallest, tallest)
        return ((slice(start, start + height), height) for start in range(0, n_rows, height))


def _combination(columns: Columns, slopes: np.ndarray, n_rows: int) -> np.ndarray:
    total = np.zeros(n_rows)
    for column, slope in zip(columns, slopes, strict=True):
        total += slope * column
    return total


def _padded(values: np.ndarray, height: int) -> np.ndarray:
    padded = np.zeros((height, *values.shape[1:]))
    padded[: len(values)] = values
    return padded


@jit_by_model
def _averaged(eta: Array, spread: Array, nodes: Array, *, family: str, link: str) -> Array:
    """The mean of the probabilities over a normal shift of the location."""

    def add(node: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        t = _REACH * node.astype(eta.dtype) / nodes.astype(eta.dtype)
        weight = jnp.exp(-t * t / 2)
        return totals[0] + weight * category_probs(eta - t * spread[:, None], family=family, link=link), totals[
            1
        ] + weight

    zeros = jnp.zeros((len(eta), eta.shape[1] + 1), eta.dtype), jnp.zeros((), eta.dtype)
    total, weight = jax.lax.fori_loop(-nodes, nodes + 1, add, zeros)
    return total / weight
