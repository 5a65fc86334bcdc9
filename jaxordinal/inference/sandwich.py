"""Scores by row and by cluster, for the sandwich and for robust tests."""

from functools import partial
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxordinal.fitting.search import Search
from jaxordinal.likelihood.derivatives import losses
from jaxordinal.likelihood.laplace import marginal_sensitivities, row_inputs
from jaxordinal.likelihood.objective import Resident
from jaxordinal.likelihood.sums import Chunk
from jaxordinal.model.model import Model
from jaxordinal.runtime.compilation import compiled
from jaxordinal.sources.problem import Problem


def meat(search: Search, params: np.ndarray) -> np.ndarray:
    """The sum of each cluster's outer product of scores. Without clusters, the rows' sum of w s s'."""
    n_clusters = search.data.n_clusters

    def of_part(part: Problem, resident: Resident) -> Any:
        """The rows' own meat, or their sums of scores by cluster."""
        sums: list[Any] = []
        for chunk, rows in zip(resident.chunks(), resident.members, strict=True):
            count = len(part.y[rows])
            scores = np.asarray(_weighted_scores(search.model, params, chunk))[:, :count]
            if part.clusters is None:
                sums = [sum(sums) + (scores / np.asarray(chunk.rows.weights)[:count]) @ scores.T]
            else:
                sums.append(sums_by_label(part.clusters[rows], scores.T))
        return sums[0] if n_clusters is None else merged(*sums)

    def merged(*sums: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        return sums_by_label(*map(np.concatenate, zip(*sums, strict=True)))

    total: Any = search.objective.chunks.reduce(of_part, add if n_clusters is None else merged, search.model)
    return total if n_clusters is None else total[1].T @ total[1]


def sums_by_label(labels: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels that occur, and the sum of each one's rows of `values`."""
    present, local = np.unique(labels, return_inverse=True)
    return present, sparse.csr_array((np.ones(len(local)), (local, np.arange(len(local))))) @ values


@partial(compiled, static_argnames="model")
def _weighted_scores(model: Model, params: Array, chunk: Chunk) -> Array:
    """(size, n). The parameters act only through each row's inputs, so the gradient splits by row.

    In a mixed model only the sums over whole groups have a meaning.
    """
    inputs, change = jax.linearize(lambda at: row_inputs(model, model.unpack(at), chunk.rows, chunk.groups), params)
    if chunk.groups is None or chunk.modes is None:
        sensitivities = jax.grad(lambda inputs: losses(model, chunk.rows, inputs[0]).sum())(inputs)
    else:
        sensitivities = marginal_sensitivities(model, inputs, chunk.rows, chunk.groups, chunk.modes.values)

    def along(unit: Array) -> Array:
        products = jax.tree.leaves(jax.tree.map(jnp.multiply, sensitivities, change(unit)))
        return jnp.concatenate([jnp.atleast_2d(product) for product in products]).sum(0)

    return jax.vmap(along)(jnp.eye(len(params)))
