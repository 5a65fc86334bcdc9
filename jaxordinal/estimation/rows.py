"""A chunk of rows, its linear predictors, and each row's derivatives with respect to them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.estimation.layout import Coefficients, Layout
from jaxordinal.kernels.arrays import matmul
from jaxordinal.kernels.families import Predictors


class Rows(NamedTuple):
    """Rows run along the last axis. Padding has weight 0, category 0 and zeros elsewhere."""

    y: Array
    weights: Array
    offset: Array
    varying: Array
    shared: Array
    scale: Array

    @property
    def cut_design(self) -> Array:
        """(1 + q, n): what multiplies a row of `Coefficients.cuts`."""
        return jnp.concatenate([jnp.ones_like(self.weights)[None], -self.varying])


class RowDerivatives(NamedTuple):
    """Of each row's loss. `by_cut` and its two siblings are the columns of the row's Hessian."""

    value: Array
    gradient: Predictors
    by_cut: Predictors  # with a leading axis over the touched cutpoints
    by_location: Predictors
    by_scale: Predictors | None


def predictors(layout: Layout, coefficients: Coefficients, rows: Rows) -> Predictors:
    touched = layout.family.touched(rows.y, layout.cutpoints + 1)
    if layout.varying:
        cuts = matmul(coefficients.cuts, rows.cut_design)
        cuts = jnp.take_along_axis(cuts, touched, axis=0, mode="clip") if layout.family.can_cross else cuts
    else:
        cuts = jnp.take(coefficients.cuts[:, 0], touched, mode="clip")
    location = matmul(coefficients.shared, rows.shared) + rows.offset
    return Predictors(cuts, location, matmul(coefficients.scale, rows.scale) if layout.scale else None)


def losses(layout: Layout, point: Predictors, rows: Rows) -> Array:
    """Each row's weighted negative log-probability."""
    return -rows.weights * layout.family.log_prob(layout.link, point, rows.y, layout.cutpoints + 1)


def row_derivatives(layout: Layout, point: Predictors, rows: Rows) -> RowDerivatives:
    # Rows are independent, so a tangent of ones gives one column of every row's Hessian at once.
    (value, gradient), column = jax.linearize(
        jax.value_and_grad(lambda at: losses(layout, at, rows).sum()), point
    )
    zero, ones = jax.tree.map(jnp.zeros_like, point), jnp.ones_like(point.location)
    units = jnp.eye(len(point.cuts), dtype=ones.dtype)
    return RowDerivatives(
        value,
        gradient,
        jax.vmap(lambda unit: column(zero._replace(cuts=jnp.outer(unit, ones)))[1])(units),
        column(zero._replace(location=ones))[1],
        column(zero._replace(log_scale=ones))[1] if layout.scale else None,
    )
