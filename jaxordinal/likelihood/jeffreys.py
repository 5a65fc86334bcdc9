"""The log-likelihood plus half the log-determinant of the expected information I (Firth, Biometrika, 1993).

With the weights w and each row's probabilities p_k,

    I = sum over rows and levels of w r r',    where r is the gradient of 2 sqrt(p_k).

One pass gives I and its inverse V. The log-determinant then moves as the trace of V I does with V held, so a second
pass differentiates that trace. Its derivative in a row's weight is that row's leverage h, over w.

The penalty's own Hessian would cost a pass for each parameter. Newton's method gets that of the rows under the
weights w + h in its place, and corrects it by secants. The gradient is exact, and so is the optimum.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.likelihood.derivatives import RowDerivatives, losses
from jaxordinal.likelihood.fixed import assembled, evaluate_fixed
from jaxordinal.model.batch import Batch
from jaxordinal.model.model import Model
from jaxordinal.model.predictors import touched_predictors
from jaxordinal.optim.information import Evaluation, Information, factorize
from jaxordinal.runtime.control import is_traced, matmul, namespace
from jaxordinal.sources.source import Pass, add_trees

_LEAST_SHARE = 0.25


def expected_information(objective: Any, params: Any) -> Information:
    """Of an `Objective`, with the springs that hold any idle parameters."""
    empty = objective.no_evaluation(params.dtype)
    total, _ = objective.source.fold(_EXPECTED, objective.padded_model, empty, objective.padded(params))
    total = total if is_traced(params) else jax.device_get(total)
    return objective.with_penalty(objective.unpadded(total), params).information


def evaluate_jeffreys(objective: Any, params: Any) -> Evaluation:
    """NaN where the information is not positive definite."""
    params = params if is_traced(params) else np.asarray(params)
    xp, factor = namespace(params), factorize(expected_information(objective, params))
    inverse = factor.solve(xp.eye(len(params), dtype=params.dtype))
    constants = objective.padded(params), objective.padded(objective.padded(inverse).T)
    total, _ = objective.source.fold(
        _PENALISED, objective.padded_model, objective.no_evaluation(params.dtype), constants
    )
    total = objective.unpadded(total if is_traced(params) else jax.device_get(total))
    value = total.value - xp.log(xp.diagonal(factor.lower)).sum()
    return Evaluation(value, total.gradient, _floored(total.information.dense, factor.lower, inverse))


def _floored(hessian: Any, lower: Any, inverse: Any) -> Information:
    """With at least a share of the expected information L L' in every direction, as one may have no rows at all."""
    xp, whitening = namespace(hessian), matmul(inverse, lower)
    values, vectors = xp.linalg.eigh(xp.nan_to_num(matmul(whitening.T, matmul(hessian, whitening)), posinf=0, neginf=0))
    axes = matmul(lower, vectors)
    return Information(hessian + matmul(axes * xp.maximum(_LEAST_SHARE - values, 0)[None], axes.T))


def _of_level(model: Model, batch: Batch, level: Array, params: Array, weights: Array) -> Array:
    """One level's part of the information."""
    is_there = True if batch.n_levels is None else level < batch.n_levels
    batch = batch._replace(y=jnp.full_like(batch.y, level * is_there), top=None, weights=jnp.ones_like(weights))
    coefficients, weights = model.unpack(params), jnp.where(is_there, weights, 0)
    root = jax.grad(lambda point: 2 * jnp.exp(-losses(model, batch, point) / 2).sum())(
        touched_predictors(model, coefficients, batch)
    )

    def column(entry: Array) -> Any:
        return jax.tree.map(lambda part: part * jnp.broadcast_to(weights * entry, part.shape), root)

    by_cut = [*map(column, root.cuts)] if isinstance(root.cuts, tuple) else jax.vmap(column)(root.cuts)
    row = RowDerivatives(0 * weights, root, by_cut, column(root.location), None)
    return assembled(model, coefficients, batch, row).information.dense


def _over_levels(model: Model, function: Any, empty: Any) -> Any:
    """A sum, one level at a time, so that memory does not grow with the levels."""
    levels = jnp.arange(model.cutpoints + 1, dtype=jnp.int32)
    return jax.lax.scan(lambda total, level: (add_trees(total, function(level)), None), empty, levels)[0]


def _add_expected(model: Model, total: Evaluation, params: Array, batch: Batch, _: None) -> tuple[Evaluation, None]:
    dense = _over_levels(model, lambda level: _of_level(model, batch, level, params, batch.weights), total[2].dense)
    return total._replace(information=Information(dense)), None


def _add_penalised(model: Model, total: Evaluation, constants: Any, batch: Batch, _: None) -> tuple[Evaluation, None]:
    params, inverse = constants

    def derivatives(level: Array) -> tuple[Array, Array]:
        def trace(params: Array, weights: Array) -> Array:
            return matmul(inverse.ravel(), _of_level(model, batch, level, params, weights).ravel())

        return jax.grad(trace, (0, 1))(params, batch.weights)

    slope, leverages = _over_levels(model, derivatives, (jnp.zeros_like(params), jnp.zeros_like(batch.weights)))
    value, gradient = evaluate_fixed(model, params, batch)[:2]
    information = evaluate_fixed(model, params, batch._replace(weights=batch.weights * (1 + leverages))).information
    return add_trees(total, Evaluation(value, gradient - slope / 2, information)), None


_EXPECTED, _PENALISED = Pass(_add_expected), Pass(_add_penalised)
