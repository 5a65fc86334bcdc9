"""Each cluster's information along some directions, which is its leverage if they are orthonormal under the whole."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import add, mul
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.inference.scores import Scores, summing_by_cluster
from jaxordinal.likelihood.derivatives import losses, predictor_list, row_derivatives
from jaxordinal.likelihood.objective import Objective
from jaxordinal.model.batch import Batch
from jaxordinal.model.model import Model
from jaxordinal.model.predictors import touched_predictors
from jaxordinal.runtime.devices import Devices, check_memory
from jaxordinal.runtime.threads import across_cores
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.resident import Resident
from jaxordinal.sources.sizes import SMALL_DATA

_STEP = 1e-3  # In the standard errors of rows of weight 1. The error of a central difference is then below 1e-7.
_CHEAP_DIFFERENCES = 2**21  # Rows times the directions squared, up to which two passes for each cost least.
_HELD_NUMBERS = 2**24


@dataclass(frozen=True)
class Differenced:
    """All the matrices, as differences of the clusters' scores. That serves any model, and compiles nothing more."""

    scores: np.ndarray
    whole: np.ndarray

    @property
    def traces(self) -> np.ndarray:
        """Of the matrices' absolute values, where they have eigenvalues of both signs."""
        return np.maximum(np.einsum("gii->g", self.whole), np.linalg.norm(self.whole, axis=(1, 2)))

    def matrices(self, clusters: np.ndarray) -> Iterable[np.ndarray]:
        return self.whole[clusters]

    def times(self, vectors: np.ndarray) -> np.ndarray:
        """Each cluster's matrix times its own vector."""
        return np.einsum("gij,gj->gi", self.whole, vectors)


@dataclass(frozen=True)
class ByRows:
    """The same from the rows' own Hessians, in memory that follows the clusters times the directions."""

    scores: np.ndarray
    traces: np.ndarray
    source: Scores

    def matrices(self, clusters: np.ndarray) -> Iterator[np.ndarray]:
        step = max(_HELD_NUMBERS // self.source.directions.shape[1] ** 2, 1)
        for start in range(0, len(clusters), step):
            yield from self.source.rows.reduce(partial(self._in_part, clusters[start : start + step]), add)

    def times(self, vectors: np.ndarray) -> np.ndarray:
        return self.source.summed(_PRODUCTS, vectors.shape[1], vectors)

    def _in_part(self, clusters: np.ndarray, part: Problem) -> np.ndarray:
        """The fit's own objective on each cluster's rows, in the small batches that any number of rows can fill."""
        search, params, directions = self.source.search, self.source.params, self.source.directions
        places = np.full(self.source.n_clusters, len(clusters), np.int32)
        places[clusters] = np.arange(len(clusters))
        place = places[part.clusters]
        chosen = np.flatnonzero(place < len(clusters))
        ends = np.cumsum(np.bincount(place[chosen], minlength=len(clusters)))
        members = np.split(chosen[np.argsort(place[chosen], kind="stable")], ends[:-1])
        found, devices = np.zeros((len(clusters), *[directions.shape[1]] * 2)), Devices()

        def work(numbers: Iterable[int]) -> None:
            for number in (number for number in numbers if len(members[number])):
                rows = part.take(members[number])
                source = Resident.of(search.model, rows, search.scaling, devices, SMALL_DATA, of_stream=True)
                found[number] = Objective(search.model, source)(params)[0].information.between(directions, directions)

        across_cores(work, len(clusters), threads=devices.tuning.threads and part is self.source.rows)
        return found


Leverages = Differenced | ByRows


def leverages_of(scores: Scores, size: int) -> Leverages:
    """Along the first `size` of the scores' directions. The result's `scores` are along them all."""
    model, design = scores.search.model, scores.rows.outline.design
    # Under scale terms an offset is no linear predictor, so the rows' Hessians are not all of the information.
    linear = not (model.random or model.absorbed) and not (model.scale and design.offset is not None)
    if linear and scores.rows.n_rows * size**2 > _CHEAP_DIFFERENCES:
        first = replace(scores, directions=scores.directions[:, :size])
        found = first.summed(_SCORES_AND_TRACES, size + 1)
        return ByRows(found[:, :-1] if size == scores.directions.shape[1] else scores.by_cluster(), found[:, -1], first)
    subject = f"The jackknife of {size:,} parameters over {scores.n_clusters:,} clusters"
    check_memory(subject, 3 * scores.n_clusters * size**2, "Pass covariance='sandwich'.")

    length = _STEP * np.sqrt(scores.search.counts.sum() / scores.rows.n_rows)

    def change(direction: np.ndarray) -> np.ndarray:
        after, before = (
            replace(scores, params=scores.params + step * direction).by_cluster() for step in (length, -length)
        )
        return (after - before)[:, :size] / (2 * length)

    whole = np.stack([change(direction) for direction in scores.directions.T[:size]], axis=1)
    return Differenced(scores.by_cluster(), (whole + whole.mT) / 2)


def _row_terms(model: Model, params: Array, directions: Array, batch: Batch) -> tuple[Any, Any, list[Array]]:
    """Each row's gradient and Hessian in its predictors, and how each of those changes along the directions, (m, n)."""
    point, change = jax.linearize(lambda at: touched_predictors(model, model.unpack(at), batch), params)
    row = row_derivatives(partial(losses, model, batch), point)
    return predictor_list(row.gradient), row.hessian, jax.vmap(lambda way: predictor_list(change(way)))(directions)


def _scores_and_traces(model: Model, params: Array, directions: Array, batch: Batch, *_: None) -> Array:
    gradient, hessian, changes = _row_terms(model, params, directions, batch)
    trace = sum(change * _mixed(line, changes) for change, line in zip(changes, hessian, strict=True))
    return jnp.concatenate([_mixed(gradient, changes), abs(jnp.sum(trace, 0, keepdims=True))])


def _products(model: Model, params: Array, directions: Array, batch: Batch, _: None, __: None, vectors: Array) -> Array:
    _, hessian, changes = _row_terms(model, params, directions, batch)
    moves = [(change * vectors).sum(0) for change in changes]
    return _mixed([sum(map(mul, line, moves)) for line in hessian], changes)


def _mixed(weights: list[Array], changes: list[Array]) -> Any:
    return sum(weight[None] * change for weight, change in zip(weights, changes, strict=True))


_SCORES_AND_TRACES, _PRODUCTS = summing_by_cluster(_scores_and_traces), summing_by_cluster(_products)
