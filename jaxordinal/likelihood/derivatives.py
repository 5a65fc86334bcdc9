"""Each row's loss, and its derivatives with respect to the row's own few predictors, by autodiff."""

from collections.abc import Callable
from operator import itemgetter, mul
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.kernels.families import Predictors
from jaxordinal.model.batch import Batch
from jaxordinal.model.model import Model


class RowDerivatives(NamedTuple):
    """Each row's derivatives. `by_cut` and its two siblings are the columns of the row's Hessian."""

    value: Array
    gradient: Predictors
    by_cut: Any  # A list of two columns, or `Predictors` with a leading axis over the cutpoints.
    by_location: Predictors
    by_scale: Predictors | None

    @property
    def hessian(self) -> list[list[Array]]:
        """In the order of `predictor_list`."""
        by_cut = self.by_cut
        if isinstance(by_cut, Predictors):
            by_cut = [jax.tree.map(itemgetter(cut), by_cut) for cut in range(len(self.gradient.cuts))]
        return [predictor_list(column) for column in (*by_cut, self.by_location, self.by_scale) if column is not None]


def losses(model: Model, batch: Batch, point: Predictors) -> Array:
    """Each row's weighted negative log-probability."""
    ranges = {"top": batch.top} if model.family.touches_two else {}
    n_levels = model.cutpoints + 1 if batch.n_levels is None else batch.n_levels
    return -batch.weights * model.family.log_prob(model.link, point, batch.y, n_levels, **ranges)


def row_derivatives(function: Callable[[Predictors], Array], point: Predictors) -> RowDerivatives:
    """Of a function that gives each row a number from that row's predictors alone."""

    def value_and_gradient(at: Predictors) -> tuple[Array, Predictors]:
        value, pull_back = jax.vjp(function, at)
        return value, pull_back(jnp.ones_like(value))[0]

    # Rows are independent, so a tangent of ones gives one column of every row's Hessian at once.
    (value, gradient), column = jax.linearize(value_and_gradient, point)
    zero, ones = jax.tree.map(jnp.zeros_like, point), jnp.ones_like(point.location)
    if isinstance(point.cuts, tuple):
        by_cut = [column(zero._replace(cuts=pair))[1] for pair in ((ones, zero.location), (zero.location, ones))]
    else:
        units = jnp.eye(len(point.cuts), dtype=ones.dtype)
        by_cut = jax.vmap(lambda unit: column(zero._replace(cuts=jnp.outer(unit, ones)))[1])(units)
    return RowDerivatives(
        value,
        gradient,
        by_cut,
        column(zero._replace(location=ones))[1],
        None if point.log_scale is None else column(zero._replace(log_scale=ones))[1],
    )


def to_second_order(function: Callable[[Predictors], Array], point: Predictors) -> Array:
    """`function(point)`, right up to its second derivatives, which are worked out once and stored.

    Each of many tangents then costs a few products a row, instead of a pass through the function.
    """
    return _stored_value(row_derivatives(function, jax.lax.stop_gradient(point)), point)


def predictor_list(point: Predictors) -> list[Array]:
    return [*point.cuts, point.location, *([] if point.log_scale is None else [point.log_scale])]


@jax.custom_jvp
def _stored_value(row: RowDerivatives, point: Predictors) -> Array:
    return row.value


@_stored_value.defjvp
def _stored_value_jvp(primals: Any, tangents: Any) -> tuple[Array, Any]:
    pairs = zip(_stored_gradient(*primals), predictor_list(tangents[1]), strict=True)
    return _stored_value(*primals), sum(slope * change for slope, change in pairs)


@jax.custom_jvp
def _stored_gradient(row: RowDerivatives, point: Predictors) -> list[Array]:
    return predictor_list(row.gradient)


@_stored_gradient.defjvp
def _stored_gradient_jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
    row, changes = primals[0], predictor_list(tangents[1])
    return predictor_list(row.gradient), [sum(map(mul, column, changes)) for column in row.hessian]
