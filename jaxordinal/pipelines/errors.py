"""The covariance of a traced fit, in a form that can be differentiated. `inference/sandwich.py` has the formulas."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.fitting.curvature import Curvature
from jaxordinal.inference.robust import is_unreplicated
from jaxordinal.inference.scores import scores_along
from jaxordinal.kernels.slots import sum_into
from jaxordinal.likelihood.derivatives import losses
from jaxordinal.likelihood.laplace import differentiable_marginal
from jaxordinal.model.batch import Batch
from jaxordinal.model.model import Model
from jaxordinal.optim.information import solve_band
from jaxordinal.pipelines.optimality import AtOptimum
from jaxordinal.runtime.control import matmul
from jaxordinal.sources.source import Pass


def inverse_information(curvature: Curvature) -> Array:
    """Along the firm directions."""
    directions, band = curvature.directions, curvature.band
    inverse = matmul(directions / jnp.where(curvature.firm, curvature.values, jnp.inf)[None], directions.T)
    if band is None:
        return inverse
    among_thresholds = solve_band(band, jnp.eye(len(band.diagonal), dtype=inverse.dtype))
    return inverse + jnp.pad(among_thresholds, (0, len(inverse) - len(among_thresholds)))


def covariance_at(optimum: AtOptimum, params: Array, inverse: Array) -> Array:
    """Of the thresholds and slopes in the user's units, from the inverse of the information."""
    model, scaling = optimum.estimator.model, optimum.found.scaling
    count = model.cutpoints * (1 + model.varying) + model.shared + model.scale
    jacobian = scaling.jacobian(model, params, jnp.eye(model.size, dtype=params.dtype))[:count]
    bread = matmul(jacobian, inverse)
    plain = matmul(bread, jacobian.T)
    if optimum.estimator.errors == "model":
        return plain
    meat, sound = _of_groups(optimum, params) if model.random else (_of_rows(optimum, params), jnp.array(True))
    robust, weights = matmul(matmul(bread, meat), bread.T), optimum.given.weights
    mean_weight = 1 if weights is None else weights.astype(params.dtype).mean()
    unknown = ~sound | is_unreplicated(jnp.diagonal(robust), jnp.diagonal(plain), mean_weight)
    return jnp.where(unknown[:, None] | unknown[None], jnp.nan, robust)


def _of_rows(optimum: AtOptimum, params: Array) -> Array:
    model, count = optimum.estimator.model, optimum.estimator.layout.num_clusters
    empty = np.zeros((count or model.size, model.size), params.dtype)
    total = optimum.clustered_source.fold(_SCORES, model, empty, params)[0]
    return matmul(total.T, total) if count else total


def _add_scores(model: Model, total: Array, params: Array, batch: Batch, clusters: Any) -> tuple[Array, None]:
    """The sum of the outer products over rows, or with clusters, the sum of the scores over each."""
    once = batch._replace(weights=jnp.ones_like(batch.weights))
    units = jnp.eye(model.size, dtype=params.dtype)
    scores, _ = scores_along(model, params, units, once, jax.grad(lambda inputs: losses(model, once, inputs[0]).sum()))
    weighted = scores * batch.weights[None]
    return total + (
        matmul(weighted, scores.T) if clusters is None else sum_into(weighted.T, clusters, len(total))
    ), None


def _of_groups(optimum: AtOptimum, params: Array) -> tuple[Array, Array]:
    """And whether the clusters hold whole groups. By default they are the groups of the smallest factor."""
    model, layout, (batch, clusters) = optimum.estimator.model, optimum.estimator.layout, optimum.whole_batch()
    assert batch.groups is not None
    factors = list(zip(batch.groups.of_row, layout.num_groups, strict=True))
    clusters, count = factors[-1] if clusters is None else (clusters, layout.num_clusters)

    def are_whole(groups: Array, size: int) -> Array:
        absent = batch.weights == 0
        highest = jax.ops.segment_max(jnp.where(absent, 0, clusters), groups, size)
        return (absent | (highest[groups] == clusters)).all()

    sensitivities = jax.grad(lambda inputs: differentiable_marginal(model, inputs, batch, optimum.found.modes)[0])
    scores, _ = scores_along(model, params, jnp.eye(model.size, dtype=params.dtype), batch, sensitivities)
    totals = sum_into(scores.T, clusters, count)
    return matmul(totals.T, totals), jnp.stack([are_whole(*factor) for factor in factors]).all()


_SCORES = Pass(_add_scores)
