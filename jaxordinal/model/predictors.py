"""The linear predictor and the gap, for fitting and for prediction:

    eta_j = (cut_j - location) / exp(log_scale),        gap_j = cut_{j+1} - cut_j,

where cut_j = alpha_j - v'beta_j, location = x'beta + offset + any absorbed effects, and log_scale = s'gamma.
Rounding is monotone, so cuts that are in order give predictors that are in order.
"""

from typing import Any

import jax.numpy as jnp

from jaxordinal.kernels.arrays import short_sum
from jaxordinal.kernels.families import Predictors
from jaxordinal.kernels.slots import look_up
from jaxordinal.model.batch import Batch
from jaxordinal.model.model import Coefficients, Model
from jaxordinal.runtime.control import matmul


def all_predictors(coefficients: Coefficients, batch: Batch) -> Predictors:
    """With every cutpoint's cut, (K - 1, n)."""
    location = batch.shared.matvec(coefficients.shared)
    if batch.offset is not None:
        location += scaled_offset(coefficients, batch)
    if coefficients.absorbed is not None:
        location += batch.absorbed.times(coefficients.absorbed[:, None], len(location))[:, 0]
    log_scale = batch.scale.matvec(coefficients.scale) if len(coefficients.scale) else None
    return Predictors(_cuts(coefficients.cuts, batch), location, log_scale)


def touched_predictors(model: Model, coefficients: Coefficients, batch: Batch) -> Predictors:
    """With only the cuts that each row's response depends on, so that many levels cost no more than few."""
    predictors = all_predictors(coefficients, batch)
    if not model.family.touches_two:
        return predictors
    touched = model.family.touched(batch.y, model.cutpoints + 1, batch.top)
    if model.varying:
        cuts = (jnp.take_along_axis(predictors.cuts, index[None], axis=0, mode="clip")[0] for index in touched)
    else:
        cuts = (look_up(coefficients.cuts[:, 0], index) for index in touched)
    return predictors._replace(cuts=tuple(cuts))


def gaps(cuts: Any, batch: Batch) -> Any:
    """(K - 2, n), from `Coefficients.cuts`. Cumulative curves cross where one is negative."""
    return jnp.diff(_cuts(cuts, batch), axis=0)


def ordered_rows(model: Model, coefficients: Coefficients, batch: Batch) -> Any:
    """Whether each row's curves are all in order."""
    if not model.family.can_cross:
        return jnp.ones(batch.y.shape, bool)
    ordered = gaps(coefficients.cuts, batch) >= 0
    if batch.n_levels is not None:
        ordered |= (jnp.arange(len(ordered), dtype=jnp.int32) >= batch.n_levels - 2)[:, None]
    return ordered.all(0)


def loadings(coefficients: Coefficients, batch: Batch) -> list[Any]:
    """For each factor, L'z (d, n): how a group's spherical effects u move each row's location."""
    pairs = zip(coefficients.roots, batch.groups.z if batch.groups else (), strict=True)
    return [short_sum(root[:, :, None] * z[:, None]) for root, z in pairs]


def scaled_offset(coefficients: Coefficients, batch: Batch) -> Any:
    if batch.scale_means is None:
        return batch.offset
    return batch.offset * jnp.exp(-matmul(coefficients.scale, batch.scale_means))


def _cuts(cuts: Any, batch: Batch) -> Any:
    if len(batch.varying):
        return matmul(cuts, batch.cut_design)
    return jnp.broadcast_to(cuts, (len(cuts), batch.varying.shape[1]))
