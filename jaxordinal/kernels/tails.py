"""Special functions whose values and derivatives stay right far into the tails.

Both branches of a `where` are differentiated, so each gets an input that is safe for it.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc

Pair = tuple[Array, Array]
LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2
_FAR_TAIL = 6.0  # From here, 20 terms of Laplace's continued fraction are exact in float64.


@jax.custom_jvp
def log_sigmoid(t: Array) -> Array:
    """log(1 / (1 + exp(-t))). The second derivative of JAX's own rounds to 0 in one tail."""
    return jnp.minimum(t, 0) - jnp.log1p(jnp.exp(-jnp.abs(t)))


@log_sigmoid.defjvp
def _log_sigmoid_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (t,), (dt,) = primals, tangents
    return log_sigmoid(t), dt * _logistic_tails(t)[1]


@jax.custom_jvp
def _logistic_tails(t: Array) -> tuple[Array, Array]:
    """F(t) and 1 - F(t), which are closed under differentiation."""
    odds = jnp.exp(-jnp.abs(t))
    larger = 1 / (1 + odds)
    return jnp.where(t < 0, odds * larger, larger), jnp.where(t < 0, larger, odds * larger)


@_logistic_tails.defjvp
def _logistic_tails_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Pair, Pair]:
    lower, upper = _logistic_tails(*primals)
    change = tangents[0] * (lower * upper)
    return (lower, upper), (change, -change)


@jax.custom_jvp
def log1mexp(a: Array) -> Array:
    """log(1 - exp(-a)) for a >= 0."""
    rest = -jnp.expm1(-a)
    # Near 1, `rest` has lost digits of exp(-a). Adding them back costs less than a second logarithm.
    return jnp.log(rest) + jnp.where(rest > 0.5, (1 - rest - jnp.exp(-a)) / jnp.maximum(rest, 0.5), 0)


@log1mexp.defjvp
def _log1mexp_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log1mexp(*primals), tangents[0] * _over_expm1(*primals)


@jax.custom_jvp
def _over_expm1(a: Array) -> Array:
    return -jnp.exp(-a) / jnp.expm1(-a)


@_over_expm1.defjvp
def _over_expm1_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    ratio = _over_expm1(*primals)
    return ratio, tangents[0] * -ratio * (1 + ratio)


@jax.custom_jvp
def log_logistic_mass(a: Array, b: Array, width: Array) -> Array:
    """log_sigmoid(a) + log_sigmoid(b) + log1mexp(width), by one logarithm. An infinite argument adds nothing.

    With A = exp(-|a|), B = exp(-|b|) and W = exp(-width), the logarithms come to -log((1 + A) (1 + B) / (1 - W)).
    That ratio exceeds 1 by (A + B + A B + W) / (1 - W), in which nothing cancels.
    """
    first, second = jnp.exp(-jnp.abs(a)), jnp.exp(-jnp.abs(b))
    ends = first + second + first * second
    return jnp.minimum(a, 0) + jnp.minimum(b, 0) - jnp.log1p(ends + _over_expm1(width) * (1 + ends))


@log_logistic_mass.defjvp
def _log_logistic_mass_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Pair:
    (a, b, width), (da, db, d_width) = primals, tangents
    change = da * _logistic_tails(a)[1] + db * _logistic_tails(b)[1] + d_width * _over_expm1(width)
    return log_logistic_mass(*primals), change


def log_gumbel_cdf(t: Array) -> Array:
    """log(1 - exp(-exp(t)))."""
    low = t < -3
    rate = jnp.exp(jnp.where(t > 7, 7, t))  # exp(-exp(7)) is already exactly 0.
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
