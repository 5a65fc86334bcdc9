"""Special functions whose values and derivatives stay right far into the tails.

Both branches of a `where` are differentiated, so each gets an input that is safe for it.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc

LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2
_FAR_TAIL = 6.0  # from here, 20 terms of Laplace's continued fraction are exact in float64


def log_sigmoid(t: Array) -> Array:
    """log(1 / (1 + exp(-t))). The second derivative of JAX's own rounds to 0 in one tail."""
    negative = t < 0
    return jnp.where(negative, t, 0) - jnp.log1p(jnp.exp(jnp.where(negative, t, -t)))


@jax.custom_jvp
def log1mexp(a: Array) -> Array:
    """log(1 - exp(-a)) for a >= 0."""
    return jnp.where(a < math.log(2), jnp.log(-jnp.expm1(-a)), jnp.log1p(-jnp.exp(-a)))


@log1mexp.defjvp
def _log1mexp_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (a,), (da,) = primals, tangents
    return log1mexp(a), da * (-jnp.exp(-a) / jnp.expm1(-a))


def log_gumbel_cdf(t: Array) -> Array:
    """log(1 - exp(-exp(t)))."""
    low = t < -3
    rate = jnp.exp(jnp.where(t < 7, t, 7))  # exp(-exp(7)) is already exactly 0
    small = jnp.where(low, rate, 0)
    square = small * small
    series = t - small / 2 + square * (1 / 24 - square * (1 / 2880 - square / 181440))
    return jnp.where(low, series, log1mexp(jnp.where(low, 1, rate)))


def log_normal_pdf(t: Array) -> Array:
    """The log density of the standard normal distribution."""
    return -t * t / 2 - LOG_SQRT_TWO_PI


@jax.custom_jvp
def normal_tail(t: Array) -> tuple[Array, Array, Array]:
    """log Phi(t), log r and r + t, where r = phi(t) / Phi(t).

    The three are closed under differentiation, so no derivative subtracts large numbers.
    """
    far = t < -_FAR_TAIL
    depth = jnp.where(far, -t, _FAR_TAIL)
    far_excess = jnp.zeros_like(t)
    for term in range(20, 0, -1):
        far_excess = term / (depth + far_excess)
    far_log_ratio = jnp.log(depth + far_excess)

    smaller_tail = erfc(jnp.abs(t) / math.sqrt(2)) / 2
    log_cdf = jnp.where(t > 0, jnp.log1p(-smaller_tail), jnp.log(smaller_tail))
    log_ratio = log_normal_pdf(t) - log_cdf
    return (
        jnp.where(far, log_normal_pdf(t) - far_log_ratio, log_cdf),
        jnp.where(far, far_log_ratio, log_ratio),
        jnp.where(far, far_excess, jnp.exp(log_ratio) + t),
    )


@normal_tail.defjvp
def _normal_tail_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array, Array]]:
    (t,), (dt,) = primals, tangents
    values = _, log_ratio, excess = normal_tail(t)
    ratio = jnp.exp(log_ratio)
    return values, (dt * ratio, dt * -excess, dt * (1 - ratio * excess))
