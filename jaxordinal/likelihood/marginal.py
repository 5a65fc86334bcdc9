"""The marginal log-likelihood of a mixed model as a JAX function."""

from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxordinal.errors import DataError, check_count
from jaxordinal.kernels.arrays import check_parameters, check_shape, jit_dense
from jaxordinal.kernels.families import resolve
from jaxordinal.likelihood.joint import row_inputs
from jaxordinal.likelihood.laplace import differentiable_marginal, find_modes
from jaxordinal.model.model import Coefficients, Model
from jaxordinal.model.predictors import ordered_rows
from jaxordinal.sources.observations import Layout, Observations, as_batch


@partial(jit_dense, static_argnames=("num_groups", "quadrature", "family", "link"))
def marginal_log_likelihood(
    thresholds: ArrayLike,
    slopes: ArrayLike,
    deviation: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    num_groups: int,
    weights: ArrayLike | None = None,
    *,
    z: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    quadrature: int = 1,
    family: str = "cumulative",
    link: str = "logit",
) -> Array:
    """The log-likelihood with the effects b ~ N(0, G) of one grouping factor integrated out.

    Derivatives of any order pass through the equation of the conditional modes. It is NaN if a row
    of positive weight crosses, or has a code out of range.

    Args:
        thresholds: (K - 1,).
        slopes: (p,) or (p, K - 1).
        deviation: the standard deviation of one effect, or for d effects any L (d, d) with G = L L'.
        x: (n, p).
        y: (n,), category codes 0..K-1.
        groups: (n,), codes 0..num_groups-1.
        num_groups: it is static, as are `quadrature` and the strings.
        weights: (n,), frequencies within the group.
        z: (n, d), the columns of the effects. By default an intercept.
        quadrature: 1 for Laplace's approximation, more for adaptive Gauss-Hermite nodes.

    >>> x, y, groups = jnp.zeros((4, 0)), [0, 0, 1, 1], [0, 0, 1, 1]
    >>> round(float(marginal_log_likelihood([0.0], [], 1.0, x, y, groups, 2, quadrature=15)), 3)
    -2.453
    """
    thresholds, slopes, root = map(jnp.asarray, (thresholds, slopes, deviation))
    check_count("num_groups", num_groups, 1)
    given, sizes = Observations.checked(x, y, weights=weights, offset=offset).with_groups(groups, num_groups, z)
    check_parameters(thresholds, slopes)
    if given.width != len(slopes):
        raise DataError(f"x must have one column for each slope: it has {given.width}, for {len(slopes)}.")
    ((effects,),) = given.random
    root = root.reshape(1, 1) if root.ndim == 0 else root
    check_shape(root, (effects, effects), "deviation must be a number, or (d, d) for the d columns of z")

    dtype, varying = given.dtype(thresholds, slopes, root), len(slopes) * (slopes.ndim == 2)
    thresholds, slopes, root = (array.astype(dtype) for array in (thresholds, slopes, root))
    model = Model(*resolve(family, link), len(thresholds), "flexible", varying, len(slopes) - varying, 0, given.random)
    model = model.with_nodes(quadrature)
    model.check(offset=offset is not None)
    cuts = jnp.column_stack([thresholds, slopes.T]) if varying else thresholds[:, None]
    coefficients = Coefficients(cuts, slopes.ravel()[: model.shared], thresholds[:0], (root,))

    batch = as_batch(given.as_problem(model, Layout(tuple(range(given.width)), sizes), dtype, keep_absent=True))
    ordered = ordered_rows(model, coefficients, batch)
    batch = batch._replace(y=jnp.where(ordered, batch.y, 0))  # Category 0 cannot cross, and 0 times NaN is NaN.
    inputs = row_inputs(model, coefficients, batch)
    modes = find_modes(model, inputs, batch, (jnp.zeros((effects, num_groups), dtype),))
    value, _ = differentiable_marginal(model, inputs, batch, modes)
    return jnp.where((ordered | (batch.weights == 0)).all(), -value, jnp.nan)
