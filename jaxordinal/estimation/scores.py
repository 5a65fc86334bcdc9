"""Scores by row and by cluster, for the sandwich and for robust tests."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxordinal.estimation.laplace import marginal_sensitivities, row_inputs
from jaxordinal.estimation.layout import Layout
from jaxordinal.estimation.rows import losses
from jaxordinal.estimation.search import Search
from jaxordinal.estimation.sums import Chunk


def meat(search: Search, params: np.ndarray) -> np.ndarray:
    """The sum of each cluster's outer product of scores. Without clusters, the rows' sum of w s s'."""
    clusters, size = search.problem.clusters, len(params)
    total = np.zeros((size if clusters is None else clusters.max() + 1, size))
    for chunk, rows in zip(search.objective.chunks, search.members, strict=True):
        count = len(search.problem.y[rows])
        scores = np.asarray(_weighted_scores(search.layout, params, chunk))[:, :count]
        if clusters is None:
            total += (scores / np.asarray(chunk.rows.weights)[:count]) @ scores.T
        else:
            present, local = np.unique(clusters[rows], return_inverse=True)
            total[present] += sparse.csr_array((np.ones(count), (local, np.arange(count)))) @ scores.T
    return total if clusters is None else total.T @ total


@partial(jax.jit, static_argnames="layout")
def _weighted_scores(layout: Layout, params: Array, chunk: Chunk) -> Array:
    """(size, n). The parameters act only through each row's inputs, so the gradient splits by row.

    In a mixed model only the sums over whole groups have a meaning.
    """
    inputs, change = jax.linearize(lambda params: row_inputs(layout, params, chunk.rows, chunk.groups), params)
    if chunk.groups is None or chunk.modes is None:
        sensitivities = jax.grad(lambda inputs: losses(layout, chunk.rows, inputs[0]).sum())(inputs)
    else:
        sensitivities = marginal_sensitivities(layout, inputs, chunk.rows, chunk.groups, chunk.modes.values)

    def along(unit: Array) -> Array:
        products = jax.tree.leaves(jax.tree.map(jnp.multiply, sensitivities, change(unit)))
        return jnp.concatenate([jnp.atleast_2d(product) for product in products]).sum(0)

    return jax.vmap(along)(jnp.eye(len(params)))
