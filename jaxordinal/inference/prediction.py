"""Probabilities and simulated responses for the rows of a design."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from jaxordinal.inference.averaging import Rule, averaged, choose_rule, cost_classes
from jaxordinal.kernels.sampling import sample
from jaxordinal.model.scaling import Parameters
from jaxordinal.runtime.compilation import compiled, in_float64
from jaxordinal.runtime.threads import across_cores, serial_blas
from jaxordinal.sources.problem import Columns, Design

T = TypeVar("T")
compiled_by_model = partial(compiled, static_argnames=("family", "link"))
_SLAB_NUMBERS = 2**16


class Slab(NamedTuple):
    """Some rows along the last axis, padded with zeros to a fixed height.

    Attributes:
        shift: the offset, plus the random effects that are known.
        unknown: for each factor, its columns where its effects are to be integrated out, and else 0.
    """

    varying: Any
    shared: Any
    scale: Any
    shift: Any
    unknown: tuple[Any, ...]

    def predictors(self, parameters: Parameters) -> tuple[Any, Any]:
        """eta (rows, K - 1), and the deviation of its unknown part. For NumPy or JAX."""
        xp = parameters.thresholds.__array_namespace__()
        scale = xp.exp(parameters.scale @ self.scale)
        # Rounding is monotone, so cutpoints that are in order stay in order.
        eta = (self.cuts(parameters) - (parameters.shared @ self.shared + self.shift)[:, None]) / scale[:, None]
        pairs = zip(self.unknown, parameters.random, strict=False)
        variance = sum(((z * (matrix @ z)).sum(0) for z, matrix in pairs), xp.zeros_like(scale))
        return eta, xp.where(variance > 0, xp.sqrt(xp.where(variance > 0, variance, 1)), 0) / scale

    def take(self, rows: np.ndarray) -> "Slab":
        return jax.tree.map(lambda array: array[..., rows], self)

    def cuts(self, parameters: Parameters) -> Any:
        return parameters.thresholds[None] - self.varying.T @ parameters.varying


@dataclass(frozen=True)
class Latent:
    """A model at the rows of a design.

    Attributes:
        effects: each factor's b by group. A group beyond them is unknown, and integrated over.
    """

    family: str
    link: str
    parameters: Parameters
    design: Design
    effects: Sequence[np.ndarray] = ()

    def take(self, rows: np.ndarray) -> "Latent":
        return replace(self, design=self.design.take(rows))

    def by_slab(self, work: Callable[[slice, Slab], T], numbers_in_row: int = 0) -> list[T]:
        """`work` on each slab, across the cores. With only three heights, little is ever compiled."""
        n_rows, width = self.design.n_rows, numbers_in_row or len(self.parameters.thresholds) + 1
        height = min(_height(n_rows), max(8 * _SLAB_NUMBERS // width, 1))
        spans = [slice(start, min(start + height, n_rows)) for start in range(0, n_rows, height)]

        def run(numbers: Iterable[int]) -> list[T]:
            return [work(spans[number], self._slab(spans[number], height)) for number in numbers]

        with in_float64():
            if n_rows <= 4096:
                return run(range(len(spans)))
            with serial_blas():
                return list(chain(*across_cores(run, len(spans), device_work=True)))

    def by_cost(self, rows: slice, slab: Slab) -> Iterator[tuple[np.ndarray, Slab, Rule | None]]:
        """A slab in parts whose rows need about as many nodes: their positions, their own slab, and their rule."""
        count = rows.stop - rows.start
        if not any(columns.any() for columns in slab.unknown):
            yield np.arange(count), slab, None
            return
        eta, spread = slab.predictors(self.parameters)
        for own in cost_classes(spread[:count]):
            height = len(spread) if len(own) > len(spread) // 16 else min(_height(len(own)), len(spread))
            padded = np.pad(own, (0, height - len(own)), mode="edge")
            yield own, slab.take(padded), choose_rule(eta[padded], spread[padded], self.family, self.link)

    def crossed_pairs(self) -> np.ndarray:
        """For each row, its most negative pair, or -1."""
        pairs = np.full(self.design.n_rows, -1)

        def mark(rows: slice, slab: Slab) -> None:
            gaps = np.diff(slab.cuts(self.parameters))[: rows.stop - rows.start]
            if gaps.min() < 0:
                pairs[rows] = np.where(gaps.min(1) < 0, gaps.argmin(1), -1)

        replace(self, design=Design(len(pairs), self.design.varying)).by_slab(mark)
        return np.where(self.design.estimable, pairs, -1)

    def summaries(self, summarize: Callable[[slice, np.ndarray], T]) -> list[T]:
        """Of each slab's signed probabilities, so that they are never all held."""

        def work(rows: slice, slab: Slab) -> T:
            parts = [
                (own, _averaged(*part.predictors(self.parameters), rule, family=self.family, link=self.link))
                for own, part, rule in self.by_cost(rows, slab)
            ]
            return summarize(rows, in_row_order(parts))

        return self.by_slab(work)

    def draw(self, generator: np.random.Generator) -> np.ndarray:
        """A category code for each row, whose effects must all be known."""
        seed = generator.integers(2**62)

        def work(rows: slice, slab: Slab) -> np.ndarray:
            codes = _drawn(seed + rows.start, slab.predictors(self.parameters)[0], family=self.family, link=self.link)
            return np.asarray(codes)[: rows.stop - rows.start]

        return np.concatenate([np.zeros(0, int), *self.by_slab(work)])

    def with_new_effects(self, generator: np.random.Generator, *, keep: bool = False) -> "Latent":
        """With effects drawn for every group, or with `keep` for the unknown ones."""
        effects = []
        for grouping, matrix, known in zip(self.design.groupings, self.parameters.random, self.effects, strict=False):
            effects.append(generator.multivariate_normal(np.zeros(len(matrix)), matrix, grouping.size, method="eigh"))
            if keep:
                effects[-1][: len(known)] = known
        return replace(self, effects=effects)

    def _slab(self, rows: slice, height: int) -> Slab:
        design, count = self.design, rows.stop - rows.start

        def block(columns: Columns) -> np.ndarray:
            padded = np.zeros((len(columns), height))
            for column, target in zip(columns, padded, strict=True):
                target[:count] = column[rows]
            return padded

        shift, unknown = block([] if design.offset is None else [design.offset]).sum(0), []
        for grouping, known in zip(design.groupings, self.effects, strict=False):
            z, group = block(grouping.columns), grouping.index[rows]
            seen = np.flatnonzero(group < len(known))
            shift[seen] += (z[:, seen] * known[group[seen]].T).sum(0)
            z[:, seen] = 0
            unknown.append(z)
        return Slab(block(design.varying), block(design.shared), block(design.scale), shift, tuple(unknown))


def in_row_order(parts: Sequence[tuple[np.ndarray, Any]]) -> np.ndarray:
    """Results (..., rows, K) for the parts of `by_cost`, each with its rows' positions, as one array."""
    arrays = [np.asarray(result)[..., : len(own), :] for own, result in parts]
    if len(parts) == 1:
        return arrays[0]
    return np.concatenate(arrays, -2)[..., np.argsort(np.concatenate([own for own, _ in parts]), kind="stable"), :]


def _height(n_rows: int) -> int:
    return 16 if n_rows <= 16 else 512 if n_rows <= 4096 else 8192


_averaged = compiled_by_model(averaged)


@compiled_by_model
def _drawn(seed: Array, eta: Array, *, family: str, link: str) -> Array:
    return sample(jax.random.key(seed), eta, family=family, link=link)
