"""The fixed-effects objective of one batch: row derivatives, assembled by matrix products.

Each predictor is linear in its own block of parameters. So if row i has the loss l_i, and the
predictors a and b have the designs X_a and X_b, the chain rule gives

    gradient_a = X_a' dl/da,        Hessian_ab = X_a' diag(d2l / da db) X_b.
"""

from functools import partial
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.kernels.slots import sum_into
from jaxordinal.likelihood.derivatives import RowDerivatives, losses, row_derivatives
from jaxordinal.model.batch import Batch
from jaxordinal.model.blocks import Block, Dense
from jaxordinal.model.model import Coefficients, Model
from jaxordinal.model.predictors import scaled_offset, touched_predictors
from jaxordinal.optim.information import Band, Evaluation, Information


def evaluate_fixed(model: Model, params: Array, batch: Batch) -> Evaluation:
    """The negative log-likelihood of the rows, with its gradient and Hessian."""
    coefficients = model.unpack(params)
    row = row_derivatives(partial(losses, model, batch), touched_predictors(model, coefficients, batch))
    return assembled(model, coefficients, batch, row)


def assembled(model: Model, coefficients: Coefficients, batch: Batch, row: RowDerivatives) -> Evaluation:
    x, s = batch.shared, batch.scale

    if model.banded:
        cut_gradient, diagonal, off_diagonal = band_sums(model, batch, row)
    else:
        cut_gradient = _free(model, _sum_by_cut(model, batch, row.gradient.cuts, None))[:, 0]
    gradient = [cut_gradient, x.rmatvec(row.gradient.location)]
    border = _sum_by_cut(model, batch, row.by_location.cuts, x)
    slopes = x.gram(row.by_location.location, x)
    if row.by_scale is not None:
        scale_gradient = s.rmatvec(row.gradient.log_scale)
        scale_border = _sum_by_cut(model, batch, row.by_scale.cuts, s)
        mixed, among_scale = x.gram(row.by_scale.location, s), s.gram(row.by_scale.log_scale, s)
        if batch.scale_means is not None:
            # The location holds offset * exp(-m'gamma). Its derivative in gamma is t, and its second is -m t'.
            m, t = Dense(batch.scale_means), Dense(-batch.scale_means * scaled_offset(coefficients, batch)[None])
            scale_gradient += t.rmatvec(row.gradient.location)
            scale_border += _sum_by_cut(model, batch, row.by_location.cuts, t)
            mixed += x.gram(row.by_location.location, t)
            both = t.gram(row.by_scale.location, s)
            among_scale += both + both.T + t.gram(row.by_location.location, t) - m.gram(row.gradient.location, t)
        gradient.append(scale_gradient)
        border = jnp.concatenate([border, scale_border], axis=-1)
        slopes = jnp.block([[slopes, mixed], [mixed.T, among_scale]])
    border = _free(model, border)

    if model.banded:
        information = Information(slopes, Band(diagonal, off_diagonal, border))
    else:
        cuts = model.on_trends(model.on_trends(_cut_information(model, batch, row.by_cut)).T).T
        information = Information(jnp.block([[cuts, border], [border.T, slopes]]))
    return Evaluation(row.value.sum(), jnp.concatenate(gradient), information)


def band_sums(model: Model, batch: Batch, row: RowDerivatives) -> tuple[Array, Array, Array]:
    """The thresholds' gradient, their diagonal and the entries beside it. A scatter costs by the row, so they share."""
    (low, high), (below, above) = row.by_cut, model.family.touched(batch.y, model.cutpoints + 1, batch.top)
    lower = sum_into(jnp.stack([row.gradient.cuts[0], *low.cuts], axis=1), below, model.cutpoints)
    upper = sum_into(jnp.stack([row.gradient.cuts[1], high.cuts[1]], axis=1), above, model.cutpoints)
    return lower[:, 0] + upper[:, 0], lower[:, 1] + upper[:, 1], lower[:-1, 2]


def _sum_by_cut(model: Model, batch: Batch, weights: Any, block: Block | None) -> Array:
    """(K - 1, 1 + q, c): the sums of weight * cut design * column, by the cutpoint that a weight is for.

    `weights` is (touched, n) or a pair. No block stands for a single column of ones.
    """
    count = model.cutpoints
    if model.sparse_cuts:

        def by_slot(values: Array, slots: Array) -> Array:
            if block is None:
                return sum_into(values, slots, count)[:, None, None]
            return block.rmatvec_by_slot(values[None], slots, count)

        # A row at an end of the scale names a cutpoint that it does not depend on, and adds 0 there.
        return add(*map(by_slot, weights, model.family.touched(batch.y, count + 1, batch.top)))
    if model.family.touches_two:
        cut, y = jnp.arange(count, dtype=batch.y.dtype)[:, None], batch.y[None]
        top = y if batch.top is None else batch.top[None]
        weights = jnp.where(cut == top, weights[1][None], jnp.where(cut == y - 1, weights[0][None], 0))
    if block is None:
        return (Dense(batch.cut_design).rmatvec(weights) if model.varying else weights.sum(1)[:, None])[..., None]
    if model.varying:
        weights = (weights[:, None] * batch.cut_design[None]).reshape(-1, len(batch.y))
    sums = block.rmatvec(weights)
    return sums.reshape(count, 1 + model.varying, sums.shape[1])


def _free(model: Model, sums: Array) -> Array:
    """Sums by cutpoint (K - 1, 1 + q, c) as rows of the flat parameters."""
    if model.thresholds != "flexible":
        sums = jnp.einsum("js,jac->sac", model.cut_basis.astype(sums.dtype), sums, precision="highest")
    return model.on_trends(sums.reshape(len(sums) * sums.shape[1], sums.shape[2]).T).T


def _neighbour_blocks(model: Model, batch: Batch, second: Any) -> tuple[Array, Array]:
    """The blocks (j, j) and (j, j + 1), which are all there is when a row touches two cutpoints."""
    design = Dense(batch.cut_design) if model.varying else None
    low, high = second
    diagonal, joint = (low.cuts[0], high.cuts[1]), (low.cuts[1], jnp.zeros_like(batch.weights))
    return _sum_by_cut(model, batch, diagonal, design), _sum_by_cut(model, batch, joint, design)[:-1]


def _spanned_blocks(model: Model, batch: Batch, second: Any) -> Array:
    """(K - 1, K - 1, 1 + q, 1 + q): all the blocks, when a row may touch any two cutpoints."""
    count, design, (low, high) = model.cutpoints, batch.cut_design.T, second
    below, above = model.family.touched(batch.y, count + 1, batch.top)
    pairs = [(below, below), (below, above), (above, below), (above, above)]
    entries = jnp.stack([*low.cuts, *high.cuts])[:, :, None, None] * (design[:, :, None] * design[:, None])[None]
    slots = jnp.concatenate([first * count + other for first, other in pairs])
    return sum_into(jnp.concatenate(entries), slots, count**2).reshape(count, count, *entries.shape[2:])


def _cut_information(model: Model, batch: Batch, second: Any) -> Array:
    size = model.free_cuts * (1 + model.varying)
    if model.spanning and model.thresholds == "flexible":
        return _spanned_blocks(model, batch, second).swapaxes(1, 2).reshape(size, size)
    basis = jnp.asarray(model.cut_basis, batch.weights.dtype)
    if model.family.touches_two and not model.spanning:

        def placed(left: Array, right: Array, blocks: Array) -> Array:
            return jnp.einsum("js,jt,jab->satb", left, right, blocks, precision="highest").reshape(size, size)

        diagonal, upper = _neighbour_blocks(model, batch, second)
        above = placed(basis[:-1], basis[1:], upper)
        return placed(basis, basis, diagonal) + above + above.T
    if model.spanning:
        blocks = _spanned_blocks(model, batch, second)
    else:
        design = Dense(batch.cut_design) if model.varying else None
        blocks = jax.vmap(lambda column: _sum_by_cut(model, batch, column, design))(second.cuts)
    return jnp.einsum("js,kt,jkab->satb", basis, basis, blocks, precision="highest").reshape(size, size)
