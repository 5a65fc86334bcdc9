"""The meat of the sandwich: the sum over independent units of their scores' outer products."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxordinal.fitting.search import Search
from jaxordinal.kernels.arrays import matmul
from jaxordinal.likelihood.derivatives import losses
from jaxordinal.likelihood.laplace import marginal_sensitivities, row_inputs
from jaxordinal.model.batch import Batch, Modes
from jaxordinal.model.model import Model
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.tuning import rounded_up
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.resident import Resident
from jaxordinal.sources.source import Pass


def meat(search: Search, params: np.ndarray, modes: Any = None) -> np.ndarray:
    """Of the clusters, or without them the rows' sum of w s s'. No row's score leaves the device."""
    rows: Any = search.task.rows
    source: Any = search.objective.source
    model, at, real = search.objective.padded_model, search.objective.padded(params), search.objective.real

    def by_cluster(resident: Resident, clusters: np.ndarray, count: int) -> Any:
        codes, empty = resident.as_states(clusters.astype(np.int32)), np.zeros((rounded_up(count, 64), model.size))
        states = list(zip(codes, modes or resident.zero_modes or [None] * len(codes), strict=True))
        return resident.fold(_CLUSTER_SCORES, model, empty, at, states)[0]

    def of_part(part: Problem) -> tuple[np.ndarray, np.ndarray]:
        present, codes = np.unique(np.asarray(part.clusters), return_inverse=True)
        return present, by_cluster(source.of_part(part), codes, len(present))[: len(present)]

    def merged(*sums: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return sums_by_label(*map(np.concatenate, zip(*sums, strict=True)))

    if rows.n_clusters is None:
        total, _ = source.fold(_ROW_MEAT, model, np.zeros((model.size,) * 2), at)
    elif isinstance(source, Resident):
        sums = by_cluster(source, rows.clusters, rows.n_clusters)
        total = _gram(sums) if isinstance(sums, np.ndarray) else _gram_on_device(sums)
    else:  # A stream's cluster may lie in several parts, so their sums meet on the host.
        total = _gram(rows.reduce(of_part, merged)[1])
    return np.asarray(total)[np.ix_(real, real)]


def sums_by_label(labels: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels that occur, and the sum of each one's rows of `values`."""
    present, local = np.unique(labels, return_inverse=True)
    return present, sparse.csr_array((np.ones(len(local)), (local, np.arange(len(local))))) @ values


def _add_row_meat(model: Model, total: Array, params: Array, batch: Batch, state: None) -> tuple[Array, None]:
    scores = _weighted_scores(model, params, batch, None)
    return total + matmul(scores / jnp.where(batch.weights > 0, batch.weights, 1)[None], scores.T), state


def _add_cluster_scores(model: Model, total: Array, params: Array, batch: Batch, state: Any) -> tuple[Array, None]:
    clusters, modes = state
    return jnp.asarray(total).at[clusters].add(
        _weighted_scores(model, params, batch, modes).T, mode="promise_in_bounds"
    ), None


def _weighted_scores(model: Model, params: Array, batch: Batch, modes: Modes | None) -> Array:
    """(size, n). The parameters act only through each row's inputs, so the gradient splits by row.

    In a mixed model only the sums over whole groups have a meaning.
    """
    batch = batch.with_varying(model.varying)
    inputs, change = jax.linearize(lambda at: row_inputs(model, model.unpack(at), batch), params)
    if modes is None:
        sensitivities = jax.grad(lambda inputs: losses(model, batch, inputs[0]).sum())(inputs)
    else:
        sensitivities = marginal_sensitivities(model, inputs, batch, modes.values)

    def along(unit: Array) -> Array:
        products = jax.tree.leaves(jax.tree.map(jnp.multiply, sensitivities, change(unit)))
        return jnp.concatenate([jnp.atleast_2d(product) for product in products]).sum(0)

    return jax.vmap(along)(jnp.eye(len(params)))


def _gram(sums: Any) -> Any:
    return matmul(sums.T, sums)


_gram_on_device = compiled(_gram)
_ROW_MEAT, _CLUSTER_SCORES = Pass(_add_row_meat), Pass(_add_cluster_scores, in_place=True)
