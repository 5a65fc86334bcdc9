"""Probabilities and simulated responses for the rows of a design."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.inference.averaging import Rule, averaged, choose_rule, cost_classes
from jaxordinal.kernels.arrays import running_sums
from jaxordinal.kernels.families import Predictors
from jaxordinal.kernels.sampling import sample
from jaxordinal.model.batch import Batch
from jaxordinal.model.coding import has_codes
from jaxordinal.model.predictors import all_predictors
from jaxordinal.model.scaling import Parameters
from jaxordinal.runtime.compilation import compiled, in_float64
from jaxordinal.runtime.control import matmul
from jaxordinal.runtime.devices import Devices
from jaxordinal.runtime.threads import across_cores, serial_blas
from jaxordinal.runtime.tuning import rounded_up
from jaxordinal.sources.packing import pack_design, spans, write_columns
from jaxordinal.sources.problem import Design
from jaxordinal.sources.sizes import SMALL_DATA, Shape

compiled_by_model = partial(compiled, static_argnames=("family", "link"))
_FEW_ROWS, _SOME_ROWS = 16, 512  # The heights that serve all small tables, so that little is ever compiled.


class Slab(NamedTuple):
    """Some rows to predict, in the user's units, padded with zeros to a fixed height.

    Attributes:
        batch: its offset includes the random effects that are known.
        unknown: for each factor, its columns where its effects are to be integrated out, and else 0.
    """

    batch: Batch
    unknown: tuple[Any, ...]

    @property
    def height(self) -> int:
        return len(self.batch.offset)

    def latent(self, parameters: Parameters) -> tuple[Predictors, Array]:
        """The predictors, and the deviation of the location's unknown part."""
        coefficients = parameters.coefficients()
        predictors = all_predictors(coefficients, self.batch)
        if len(parameters.varying):  # Cuts that are rounded apart could cross where their gap is positive.
            cuts = predictors.cuts[:1] + running_sums(_gaps(coefficients.cuts, self.batch), 0)
            predictors = predictors._replace(cuts=cuts)
        variance = jnp.zeros_like(predictors.location)
        for z, matrix in zip(self.unknown, parameters.random, strict=False):
            variance += (z * matmul(matrix, z)).sum(0)
        # A variance of 0 has a root with no derivative. One that is NaN stays so.
        return predictors, jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0 * variance)

    def predictors(self, parameters: Parameters) -> tuple[Array, Array]:
        """eta (rows, K - 1), and the deviation of its unknown part."""
        predictors, deviation = self.latent(parameters)
        return predictors.eta.T, predictors.rescaled(deviation)

    def take(self, rows: np.ndarray) -> "Slab":
        def taken(part: Any) -> Any:
            return part.take(rows) if part is self.batch.shared else part[..., rows]

        return jax.tree.map(taken, self, is_leaf=lambda part: part is self.batch.shared)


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

    def by_slab[T](self, work: Callable[[slice, Slab], T], numbers_in_row: int = 0, *, summed: bool = False) -> list[T]:
        """`work` on each slab, across the cores. `numbers_in_row` is the size of its result, by default K.

        With `summed`, each core adds its results up as it goes.
        """
        n_rows, tuning = self.design.n_rows, Devices().tuning
        affordable = tuning.prediction_numbers // (numbers_in_row or len(self.parameters.thresholds) + 1)
        most = max(min(tuning.prediction_rows, affordable, tuning.budget // (16 * self.design.numbers_held + 16)), 1)
        height = min(_height(n_rows, most, even=tuning.splits_evenly), most)
        runs = spans(n_rows, height)

        def run(numbers: Iterable[int]) -> list[T]:
            results = (work(runs[number], self._slab(runs[number], height)) for number in numbers)
            return [reduce(add, results)] if summed and runs else list(results)

        with in_float64():
            if n_rows <= SMALL_DATA:
                return run(range(len(runs)))
            with serial_blas():
                return list(chain(*across_cores(run, len(runs), threads=tuning.threads)))

    def by_cost(self, rows: slice, slab: Slab) -> Iterator[tuple[np.ndarray, Slab, Rule | None]]:
        """A slab in parts whose rows need about as many nodes: their positions, their own slab, and their rule."""
        count, height = rows.stop - rows.start, slab.height
        if not any(columns.any() for columns in slab.unknown):
            yield np.arange(count), slab, None
            return
        low, high, spread = map(np.asarray, _ranges(self.parameters, slab))
        for part in cost_classes(spread[:count]):
            # A part takes the smallest of a few heights that holds it.
            fitting = min(size for size in (_FEW_ROWS, _SOME_ROWS, height // 16, height) if size >= len(part))
            padded = np.pad(part, (0, min(fitting, height) - len(part)), mode="edge")
            rule = choose_rule(low[padded], high[padded], spread[padded], self.family, self.link)
            yield part, slab if len(part) == height else slab.take(padded), rule

    def crossed_pairs(self) -> np.ndarray:
        """For each row, its most negative pair, or -1."""
        cuts = self.parameters.coefficients().cuts

        def work(rows: slice, slab: Slab) -> np.ndarray:
            return np.asarray(_crossed_pairs(cuts, slab.batch))[: rows.stop - rows.start]

        pairs = replace(self, design=Design(self.design.n_rows, self.design.varying)).by_slab(work)
        return np.where(self.design.estimable, np.concatenate([np.zeros(0, int), *pairs]), -1)

    def summaries[T](self, summarize: Callable[[slice, np.ndarray], T]) -> list[T]:
        """Of each slab's signed probabilities, so that they are never all held."""

        def work(rows: slice, slab: Slab) -> T:
            parts = [
                (positions, _probabilities(self.parameters, part, rule, family=self.family, link=self.link))
                for positions, part, rule in self.by_cost(rows, slab)
            ]
            return summarize(rows, in_row_order(parts))

        return self.by_slab(work)

    def draw(self, generator: np.random.Generator) -> np.ndarray:
        """A category code for each row, whose effects must all be known."""
        seed = generator.integers(2**62)

        def work(rows: slice, slab: Slab) -> np.ndarray:
            codes = _drawn(seed + rows.start, self.parameters, slab, family=self.family, link=self.link)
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

        shape = Shape(height, len(design.shared), offset=True, coded=has_codes(design.shared))
        batch, unknown = pack_design(design, rows, count, shape), []
        for grouping, known in zip(design.groupings, self.effects, strict=False):
            z, group = np.zeros((len(grouping.columns), height)), grouping.index[rows]
            write_columns(grouping.columns, rows, z[:, :count])
            seen = np.flatnonzero(group < len(known))
            batch.offset[seen] += (z[:, seen] * known[group[seen]].T).sum(0)
            z[:, seen] = 0
            unknown.append(z)
        return Slab(batch, tuple(unknown))


def in_row_order(parts: Sequence[tuple[np.ndarray, Any]]) -> np.ndarray:
    """Results (..., rows, K) for the parts of `by_cost`, each with its rows' positions, as one array."""
    arrays = [np.asarray(result)[..., : len(positions), :] for positions, result in parts]
    if len(parts) == 1:
        return arrays[0]
    return np.concatenate(arrays, -2)[
        ..., np.argsort(np.concatenate([positions for positions, _ in parts]), kind="stable"), :
    ]


def _height(n_rows: int, most: int, *, even: bool) -> int:
    """Of the slabs for some rows. `even` sizes them to the table, and otherwise a large one gets the `most`."""
    if n_rows <= _FEW_ROWS:
        return _FEW_ROWS
    if n_rows <= (_SOME_ROWS if even else SMALL_DATA):
        return _SOME_ROWS
    return rounded_up(-(-n_rows // -(-n_rows // most))) if even else most


def probabilities(parameters: Parameters, slab: Slab, rule: Rule | None, *, family: str, link: str) -> Array:
    """(rows, K), signed. `Fit.predict` and the model of `Fit.to_jax` are both this function."""
    return averaged(*slab.predictors(parameters), rule, family=family, link=link)


_probabilities = compiled_by_model(probabilities)


def _gaps(cuts: Array, batch: Batch) -> Array:
    """(K - 2, rows), from the differences of the coefficients, so that equal slopes cancel exactly."""
    return matmul(jnp.diff(cuts, axis=0), batch.cut_design)


@compiled
def _ranges(parameters: Parameters, slab: Slab) -> tuple[Array, Array, Array]:
    """Each row's lowest and highest predictor, and their deviation."""
    eta, spread = slab.predictors(parameters)
    return eta.min(1), eta.max(1), spread


@compiled
def _crossed_pairs(cuts: Array, batch: Batch) -> Array:
    found = _gaps(cuts, batch)
    return jnp.where((found < 0).any(0), found.argmin(0), -1).astype(jnp.int32)


@compiled_by_model
def _drawn(seed: Array, parameters: Parameters, slab: Slab, *, family: str, link: str) -> Array:
    return sample(jax.random.key(seed), slab.predictors(parameters)[0], family=family, link=link)
