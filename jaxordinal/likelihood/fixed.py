"""The fixed-effects objective of one chunk: row derivatives, assembled by matrix products."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.kernels.arrays import matmul
from jaxordinal.kernels.slots import sum_into
from jaxordinal.likelihood.derivatives import Batch, losses, predictors, row_derivatives, scaled_offset
from jaxordinal.model.model import Model
from jaxordinal.optim.information import Band, Evaluation, Information

_LARGE_GRAM = 128


def evaluate_fixed(model: Model, params: Array, batch: Batch) -> Evaluation:
    """The negative log-likelihood of the rows, with its gradient and Hessian."""
    coefficients = model.unpack(params)
    row = row_derivatives(partial(losses, model, batch), predictors(model, coefficients, batch))
    x, s = batch.shared, batch.scale

    cut_gradient = _free(model, _sum_by_cut(model, batch, row.gradient.cuts, None))
    gradient = [cut_gradient[:, 0], matmul(x, row.gradient.location)]
    border = _sum_by_cut(model, batch, row.by_location.cuts, x)
    slopes = _symmetric_gram(x, row.by_location.location)
    if row.by_scale is not None:
        assert row.gradient.log_scale is not None
        assert row.by_scale.log_scale is not None
        scale_gradient, scale_border = (
            matmul(s, row.gradient.log_scale),
            _sum_by_cut(model, batch, row.by_scale.cuts, s),
        )
        mixed, own = _gram(x, row.by_scale.location, s), _gram(s, row.by_scale.log_scale, s)
        if (means := batch.scale_means) is not None:
            # The location holds offset * exp(-m'gamma). Its derivative in gamma is t, and its second is -m t'.
            t = -means * scaled_offset(coefficients, batch)[None]
            scale_gradient += matmul(t, row.gradient.location)
            scale_border += _sum_by_cut(model, batch, row.by_location.cuts, t)
            mixed += _gram(x, row.by_location.location, t)
            both = _gram(t, row.by_scale.location, s)
            own += both + both.T + _gram(t, row.by_location.location, t) - _gram(means, row.gradient.location, t)
        gradient.append(scale_gradient)
        border = jnp.concatenate([border, scale_border], axis=-1)
        slopes = jnp.block([[slopes, mixed], [mixed.T, own]])
    border = _free(model, border)

    if model.banded:
        diagonal, upper = _neighbour_blocks(model, batch, row.by_cut)
        information = Information(slopes, Band(diagonal.ravel(), upper.ravel(), border))
    else:
        cuts = _cut_information(model, batch, row.by_cut)
        information = Information(jnp.block([[cuts, border], [border.T, slopes]]))
    return Evaluation(row.value.sum(), jnp.concatenate(gradient), information)


def _gram(left: Array, weights: Array, right: Array) -> Array:
    return matmul(left * weights[None], right.T)


def _symmetric_gram(columns: Array, weights: Array) -> Array:
    """XLA has no symmetric product, so a large one is halved by hand and a quarter is mirrored."""
    if len(columns) < _LARGE_GRAM:
        return _gram(columns, weights, columns)
    top, bottom = jnp.split(columns, [len(columns) // 2])
    corner = _gram(top, weights, bottom)
    return jnp.block([[_symmetric_gram(top, weights), corner], [corner.T, _symmetric_gram(bottom, weights)]])


def _sum_by_cut(model: Model, batch: Batch, weights: Any, columns: Array | None) -> Array:
    """(K - 1, 1 + q, c): the sums of weight * cut design * column, by the cutpoint that a weight is for.

    `weights` is (touched, n) or a pair, and `columns` is (c, n), or None for a single column of ones.
    """
    count = model.cutpoints
    if model.sparse_cuts:
        terms = jnp.stack(weights, axis=1)[:, :, None]
        terms = terms if columns is None else terms * columns.T[:, None]
        by_category = sum_into(terms, batch.y, count + 1)
        return (by_category[1:, 0] + by_category[:-1, 1])[:, None]
    if model.family.can_cross:
        cut, y = jnp.arange(count, dtype=batch.y.dtype)[:, None], batch.y[None]
        weights = jnp.where(cut == y, weights[1][None], jnp.where(cut == y - 1, weights[0][None], 0))
    if columns is None:
        return (matmul(weights, batch.cut_design.T) if model.varying else weights.sum(1)[:, None])[..., None]
    if model.varying:
        weights = (weights[:, None] * batch.cut_design[None]).reshape(-1, len(batch.y))
    return matmul(weights, columns.T).reshape(count, 1 + model.varying, len(columns))


def _free(model: Model, sums: Array) -> Array:
    """Sums by cutpoint (K - 1, 1 + q, c) as rows of the flat parameters."""
    if model.thresholds != "flexible":
        sums = jnp.einsum("js,jac->sac", model.cut_basis.astype(sums.dtype), sums, precision="highest")
    return sums.reshape(len(sums) * sums.shape[1], sums.shape[2])


def _neighbour_blocks(model: Model, batch: Batch, second: Any) -> tuple[Array, Array]:
    """The blocks (j, j) and (j, j + 1), which are all there is when a row touches two cutpoints."""
    design = batch.cut_design if model.varying else None
    low, high = second
    own, joint = (low.cuts[0], high.cuts[1]), (low.cuts[1], jnp.zeros_like(batch.weights))
    return _sum_by_cut(model, batch, own, design), _sum_by_cut(model, batch, joint, design)[:-1]


def _cut_information(model: Model, batch: Batch, second: Any) -> Array:
    basis = jnp.asarray(model.cut_basis, batch.weights.dtype)
    size = model.slices[0].stop
    if model.family.can_cross:

        def placed(left: Array, right: Array, blocks: Array) -> Array:
            return jnp.einsum("js,jt,jab->satb", left, right, blocks, precision="highest").reshape(size, size)

        diagonal, upper = _neighbour_blocks(model, batch, second)
        above = placed(basis[:-1], basis[1:], upper)
        return placed(basis, basis, diagonal) + above + above.T
    design = batch.cut_design if model.varying else None
    blocks = jax.vmap(lambda column: _sum_by_cut(model, batch, column, design))(second.cuts)
    return jnp.einsum("js,kt,jkab->satb", basis, basis, blocks, precision="highest").reshape(size, size)
