"""The fixed-effects objective of one chunk: row derivatives, assembled by matrix products."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.estimation.layout import Layout
from jaxordinal.estimation.rows import Rows, losses, predictors, row_derivatives, scaled_offset
from jaxordinal.kernels.arrays import matmul
from jaxordinal.kernels.slots import sum_into
from jaxordinal.optim.information import Band, Evaluation, Information

_LARGE_GRAM = 128


def evaluate_fixed(layout: Layout, params: Array, rows: Rows) -> Evaluation:
    """The negative log-likelihood of the rows, with its gradient and Hessian."""
    coefficients = layout.unpack(params)
    row = row_derivatives(partial(losses, layout, rows), predictors(layout, coefficients, rows))
    x, s = rows.shared, rows.scale

    cut_gradient = _free(layout, _sum_by_cut(layout, rows, row.gradient.cuts, None))
    gradient = [cut_gradient[:, 0], matmul(x, row.gradient.location)]
    border = _sum_by_cut(layout, rows, row.by_location.cuts, x)
    slopes = _symmetric_gram(x, row.by_location.location)
    if row.by_scale is not None:
        assert row.gradient.log_scale is not None
        assert row.by_scale.log_scale is not None
        scale_gradient, scale_border = (
            matmul(s, row.gradient.log_scale),
            _sum_by_cut(layout, rows, row.by_scale.cuts, s),
        )
        mixed, own = _gram(x, row.by_scale.location, s), _gram(s, row.by_scale.log_scale, s)
        if (means := rows.scale_means) is not None:
            # The location holds offset * exp(-m'gamma). Its derivative in gamma is t, and its second is -m t'.
            t = -means * scaled_offset(coefficients, rows)[None]
            scale_gradient += matmul(t, row.gradient.location)
            scale_border += _sum_by_cut(layout, rows, row.by_location.cuts, t)
            mixed += _gram(x, row.by_location.location, t)
            both = _gram(t, row.by_scale.location, s)
            own += both + both.T + _gram(t, row.by_location.location, t) - _gram(means, row.gradient.location, t)
        gradient.append(scale_gradient)
        border = jnp.concatenate([border, scale_border], axis=-1)
        slopes = jnp.block([[slopes, mixed], [mixed.T, own]])
    border = _free(layout, border)

    if layout.banded:
        diagonal, upper = _neighbour_blocks(layout, rows, row.by_cut)
        information = Information(slopes, Band(diagonal.ravel(), upper.ravel(), border))
    else:
        cuts = _cut_information(layout, rows, row.by_cut)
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


def _sum_by_cut(layout: Layout, rows: Rows, weights: Any, columns: Array | None) -> Array:
    """(K - 1, 1 + q, c): the sums of weight * cut design * column, by the cutpoint that a weight is for.

    `weights` is (touched, n) or a pair, and `columns` is (c, n), or None for a single column of ones.
    """
    count = layout.cutpoints
    if layout.sparse_cuts:
        terms = jnp.stack(weights, axis=1)[:, :, None]
        terms = terms if columns is None else terms * columns.T[:, None]
        by_category = sum_into(terms, rows.y, count + 1)
        return (by_category[1:, 0] + by_category[:-1, 1])[:, None]
    if layout.family.can_cross:
        cut, y = jnp.arange(count, dtype=rows.y.dtype)[:, None], rows.y[None]
        weights = jnp.where(cut == y, weights[1][None], jnp.where(cut == y - 1, weights[0][None], 0))
    if columns is None:
        return (matmul(weights, rows.cut_design.T) if layout.varying else weights.sum(1)[:, None])[..., None]
    if layout.varying:
        weights = (weights[:, None] * rows.cut_design[None]).reshape(-1, len(rows.y))
    return matmul(weights, columns.T).reshape(count, 1 + layout.varying, len(columns))


def _free(layout: Layout, sums: Array) -> Array:
    """Sums by cutpoint (K - 1, 1 + q, c) as rows of the flat parameters."""
    if layout.thresholds != "flexible":
        sums = jnp.einsum("js,jac->sac", layout.cut_basis.astype(sums.dtype), sums, precision="highest")
    return sums.reshape(len(sums) * sums.shape[1], sums.shape[2])


def _neighbour_blocks(layout: Layout, rows: Rows, second: Any) -> tuple[Array, Array]:
    """The blocks (j, j) and (j, j + 1), which are all there is when a row touches two cutpoints."""
    design = rows.cut_design if layout.varying else None
    low, high = second
    own, joint = (low.cuts[0], high.cuts[1]), (low.cuts[1], jnp.zeros_like(rows.weights))
    return _sum_by_cut(layout, rows, own, design), _sum_by_cut(layout, rows, joint, design)[:-1]


def _cut_information(layout: Layout, rows: Rows, second: Any) -> Array:
    basis = jnp.asarray(layout.cut_basis, rows.weights.dtype)
    size = layout.slices[0].stop
    if layout.family.can_cross:

        def placed(left: Array, right: Array, blocks: Array) -> Array:
            return jnp.einsum("js,jt,jab->satb", left, right, blocks, precision="highest").reshape(size, size)

        diagonal, upper = _neighbour_blocks(layout, rows, second)
        above = placed(basis[:-1], basis[1:], upper)
        return placed(basis, basis, diagonal) + above + above.T
    design = rows.cut_design if layout.varying else None
    blocks = jax.vmap(lambda column: _sum_by_cut(layout, rows, column, design))(second.cuts)
    return jnp.einsum("js,kt,jkab->satb", basis, basis, blocks, precision="highest").reshape(size, size)
