"""Linear predictors, probabilities and log-likelihoods as pure functions of arrays."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxordinal.errors import DataError
from jaxordinal.kernels.arrays import (
    as_codes,
    as_floats,
    check_parameters,
    check_shape,
    check_thresholds,
    jit_dense,
    widened,
)
from jaxordinal.kernels.cumulative import with_own_locations, with_shared_location
from jaxordinal.kernels.families import Predictors, resolve
from jaxordinal.kernels.links import Link, interval
from jaxordinal.runtime.control import matmul

jit_by_model = partial(jit_dense, static_argnames=("family", "link"))


@jit_dense
def cumulative_logits(thresholds: ArrayLike, slopes: ArrayLike, x: ArrayLike) -> Array:
    """The linear predictors eta_j = alpha_j - x'beta_j.

    Args:
        thresholds: (K - 1,).
        slopes: (p,) if shared, (p, K - 1) if cutpoint-specific.
        x: (..., p).

    Returns:
        (..., K - 1).

    >>> cumulative_logits([-1.0, 1.0], [[0.5, 1.0]], [1.0]).tolist()
    [-1.5, 0.0]
    """
    thresholds, slopes, x = as_floats(thresholds, slopes, x)
    location = _location(thresholds, slopes, x)
    by_cutpoint = location[..., None] if slopes.ndim == 1 else location
    return jax.lax.broadcast_to_rank(thresholds, by_cutpoint.ndim) - by_cutpoint


@jit_by_model
def category_probs(eta: ArrayLike, *, family: str = "cumulative", link: str = "logit") -> Array:
    """The probabilities (..., K) of linear predictors (..., K - 1).

    They are signed: where two cumulative curves cross, the category between them is negative.

    >>> [round(p, 4) for p in category_probs([1.0, -1.0]).tolist()]
    [0.7311, -0.4621, 0.7311]
    """
    (eta,) = as_floats(eta)
    check_shape(eta, (..., None), "eta must have shape (..., K - 1)")
    chosen, latent = resolve(family, link)
    if chosen.can_cross:
        return _signed_differences(latent, eta)
    predictors = Predictors(jnp.moveaxis(eta, -1, 0), jnp.zeros_like(eta[..., 0]))
    n_categories = eta.shape[-1] + 1

    def probability(category: Array) -> Array:
        return jnp.exp(chosen.log_prob(latent, predictors, jnp.full(eta.shape[:-1], category), n_categories))

    return jax.vmap(probability, out_axes=-1)(jnp.arange(n_categories))


@jit_by_model
def log_prob(
    thresholds: ArrayLike, location: ArrayLike, y: ArrayLike, *, family: str = "cumulative", link: str = "logit"
) -> Array:
    """log P(Y = y) where eta_j = alpha_j - location_j. Its negative is the loss of an ordinal head.

    Args:
        thresholds: (K - 1,). They may be tied or infinite, as for levels of no probability.
        location: the shape of `y`, or that plus (K - 1,) for one location a cutpoint.
        y: category codes 0..K-1.

    Returns:
        The shape of `y`. NaN where `y` is out of range or any two curves of the row cross.

    >>> round(float(log_prob([-1.0, 1.0], -800.0, 1)), 3)
    -799.145
    """
    dtype, (thresholds, location) = as_floats(thresholds, location)[0].dtype, widened(thresholds, location)
    check_thresholds(thresholds)
    y = jnp.asarray(y)
    shared = location.ndim == y.ndim
    rule = "location must have the shape of y, or that plus (K - 1,)"
    check_shape(location, y.shape if shared else (*y.shape, len(thresholds)), rule)
    if shared and not resolve(family, link)[0].ordered:
        raise DataError(f"The {family} family shares no slope: give one location or slope for each cutpoint.")
    return scaled_log_prob(thresholds, location, None, y, family=family, link=link).astype(dtype)


def scaled_log_prob(
    thresholds: Array, location: Array, log_scale: Array | None, y: Array, *, family: str, link: str
) -> Array:
    """`log_prob` of checked arrays. A location that all cutpoints share may come with the log of a latent scale."""
    (chosen, latent), shared = resolve(family, link), location.ndim == y.ndim
    n_categories = len(thresholds) + 1
    y, defined = as_codes(y, n_categories)
    if chosen.can_cross and shared:
        return with_shared_location(latent, thresholds, location, log_scale, jnp.where(defined, y, n_categories))
    if chosen.can_cross:
        return with_own_locations(latent, thresholds, location, jnp.where(defined, y, n_categories))
    cuts = jnp.broadcast_to(thresholds.reshape(-1, *[1] * y.ndim), (len(thresholds), *y.shape))
    if not shared:
        cuts, location = cuts - jnp.moveaxis(location, -1, 0), jnp.zeros(y.shape, location.dtype)
    return jnp.where(defined, chosen.log_prob(latent, Predictors(cuts, location, log_scale), y, n_categories), jnp.nan)


@jit_by_model
def log_likelihood(
    thresholds: ArrayLike,
    slopes: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    family: str = "cumulative",
    link: str = "logit",
) -> Array:
    """The sum of weights * log P(Y = y | x). A row of weight 0 is absent, whatever it holds.

    Args:
        thresholds: (K - 1,).
        slopes: (p,) or (p, K - 1).
        x: (..., p).
        y: (...), category codes 0..K-1.
        weights: (...), frequencies. A negative one gives NaN.

    >>> round(float(log_likelihood([0.0], [1.0], [[0.0], [0.0]], [0, 1])), 4)
    -1.3863
    """
    y = jnp.asarray(y)
    weights = jnp.ones(y.shape, int) if weights is None else weights
    dtype = as_floats(thresholds, slopes, x, weights)[0].dtype
    thresholds, slopes, x, weights = widened(thresholds, slopes, x, weights)
    check_shape(x, (*y.shape, None), "x must have the shape of y, plus (p,)")
    check_shape(weights, y.shape, "weights must have the shape of y")

    def row_log_probs(x: Array, y: Array) -> Array:
        return log_prob(thresholds, _location(thresholds, slopes, x), y, family=family, link=link)

    return weighted_total(row_log_probs, x, y, weights).astype(dtype)


def weighted_total(row_log_probs: Callable[[Array, Array], Array], x: Array, y: Array, weights: Array) -> Array:
    """A row of weight 0 is blanked if it is unsound. A sound one stays, for the derivative in its weight."""
    absent = (weights == 0) & ~jnp.isfinite(row_log_probs(x, y))
    log_probs = row_log_probs(jnp.where(absent[..., None], 0, x), jnp.where(absent, jnp.zeros_like(y), y))
    log_probs, weights = as_floats(log_probs, weights)
    return (jnp.where(weights < 0, jnp.nan, weights) * jnp.where(absent, 0, log_probs)).sum()


def _location(thresholds: Array, slopes: Array, x: Array) -> Array:
    check_parameters(thresholds, slopes)
    check_shape(x, (..., len(slopes)), "x must have shape (..., p), one column for each slope")
    return matmul(x, slopes)


def _signed_differences(link: Link, eta: Array) -> Array:
    """F(eta_j) - F(eta_{j-1}), without the cancellation of subtracting the two."""
    end = jnp.full_like(eta[..., :1], jnp.inf)
    before, after = jnp.concatenate([-end, eta], -1), jnp.concatenate([eta, end], -1)
    crossed, tied = after < before, after == before
    low, high = jnp.where(crossed, after, before), jnp.where(crossed, before, after)
    has_low, has_high = (low != -jnp.inf) & ~tied, (high != jnp.inf) & ~tied
    mass = jnp.exp(link.log_mass(interval(low, high, high - low, has_low, has_high)))

    touching = tied & jnp.isfinite(low)
    sliver = _sliver(link, jax.lax.stop_gradient(jnp.where(touching, low, 0)), jnp.where(touching, after - before, 0))
    return jnp.where(tied, sliver, jnp.where(crossed, -mass, mass))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sliver(link: Link, point: Array, width: Array) -> Array:
    """Touching curves leave no mass, but moving either one does."""
    return jnp.zeros_like(width)


@_sliver.defjvp
def _sliver_jvp(link: Link, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    def cdf(t: Array) -> Array:
        return jnp.exp(link.log_mass(interval(t, t, t, jnp.zeros_like(t, bool), jnp.ones_like(t, bool))))

    density = jax.jvp(cdf, primals[:1], (jnp.ones_like(primals[0]),))[1]
    return _sliver(link, *primals), density * tangents[1]
