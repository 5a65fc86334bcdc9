"""Links. Each is one function: the log-probability that its distribution gives an interval."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import expit, logit, ndtr, ndtri

from jaxordinal.kernels.tails import (
    log1mexp,
    log_gumbel_cdf,
    log_logistic_mass,
    log_normal_pdf,
    log_sigmoid,
    normal_tail,
)


class Interval(NamedTuple):
    """An interval of the latent scale. An end that it does not have is infinite.

    `width` is high - low, taken before a location was subtracted and rounded it away.
    A missing end holds 0, and the width of an unbounded interval 1: build it with `interval`.
    """

    low: Array
    high: Array
    width: Array
    has_low: Array
    has_high: Array
    known_log_share: Array | None = None

    @property
    def bounded(self) -> Array:
        return self.has_low & self.has_high

    @property
    def log_share(self) -> Array:
        """log(1 - exp(-width)), which is 0 for an unbounded interval."""
        known = self.known_log_share
        return jnp.where(self.bounded, log1mexp(self.width) if known is None else known, 0)

    def mirrored(self) -> "Interval":
        return Interval(-self.high, -self.low, self.width, self.has_high, self.has_low, self.known_log_share)


def interval(low: Array, high: Array, width: Array, has_low: Array, has_high: Array) -> Interval:
    """An `Interval` whose unused entries are safe to differentiate."""
    width = jnp.where(has_low & has_high, width, 1)
    return Interval(jnp.where(has_low, low, 0), jnp.where(has_high, high, 0), width, has_low, has_high)


@dataclass(frozen=True)
class Link:
    """A latent distribution F.

    Attributes:
        log_mass: log(F(high) - F(low)).
        cdf, quantile: F, which is quicker where one lower tail is all that is wanted, and its inverse.
        variance: of F, infinite if it has none.
        mirror: the link whose distribution is that of -t.
        log_concave: whether its density is, which rules out a second maximum.
    """

    name: str
    log_mass: Callable[[Interval], Array] = field(repr=False)
    cdf: Callable[[Array], Array] = field(repr=False)
    quantile: Callable[[Array], Array] = field(repr=False)
    variance: float
    mirror: str
    log_concave: bool = True


def _logistic(span: Interval) -> Array:
    upper, lower = jnp.where(span.has_high, span.high, jnp.inf), jnp.where(span.has_low, -span.low, jnp.inf)
    if span.known_log_share is not None:
        return log_sigmoid(upper) + log_sigmoid(lower) + span.log_share
    return log_logistic_mass(upper, lower, jnp.where(span.bounded, span.width, jnp.inf))


def _gumbel(span: Interval) -> Array:
    # Survival to `low`, times the chance of the hazard exp(high) - exp(low) that follows.
    log_hazard = span.high + span.log_share
    survival = jnp.where(span.has_low, -jnp.exp(span.low), 0)
    return survival + jnp.where(span.has_high, log_gumbel_cdf(log_hazard), 0)


def _normal(span: Interval) -> Array:
    # By symmetry, work in the lower tail, where Phi is small and known to full precision.
    flip = jnp.where(span.bounded, span.low + span.high > 0, span.has_low)
    high = jnp.where(flip, -span.low, span.high)
    low = jnp.where(flip, -span.high, span.low)
    middle, half = (low + high) / 2, span.width / 2
    log_cdf, log_ratio_high, _ = normal_tail(high)
    _, log_ratio_low, _ = normal_tail(low)

    # The two ends of a narrow interval cancel, so there the density is integrated by its series.
    narrow = span.bounded & (half * (1 - middle) < jnp.finfo(half.dtype).eps ** (1 / 7))
    wide = span.bounded & ~narrow
    log_cdf_drop = jnp.where(wide, log_ratio_low - log_ratio_high - span.width * middle, 1)
    by_ends = log_cdf + jnp.where(wide, log1mexp(log_cdf_drop), 0)

    a, b = jnp.where(narrow, half * middle, 0) ** 2, jnp.where(narrow, half, 0) ** 2
    correction = (a - b) / 6 - (a * a + 4 * a * b - 2 * b * b) / 180
    by_series = log_normal_pdf(middle) + jnp.log(span.width) + correction
    return jnp.where(narrow, by_series, jnp.where(span.has_low | span.has_high, by_ends, 0))


def _cauchy(span: Interval) -> Array:
    # A difference of arctangents is one angle. An infinite end leaves a right triangle.
    run = jnp.where(span.bounded, 1 + span.low * span.high, span.low - span.high)
    size = jax.lax.stop_gradient(jnp.maximum(jnp.abs(run), span.width))
    obtuse = run < 0
    share = jnp.arctan2(span.width / size, jnp.where(obtuse, -run, run) / size) / math.pi
    log_mass = jnp.where(obtuse, jnp.log1p(-share), jnp.log(jnp.where(obtuse, 1, share)))
    return jnp.where(span.has_low | span.has_high, log_mass, 0)


def _rate(t: Array) -> Array:
    return jnp.exp(jnp.minimum(t, 7))  # exp(-exp(7)) is already exactly 0.


LINKS = {
    link.name: link
    for link in (
        Link("logit", _logistic, expit, logit, math.pi**2 / 3, "logit"),
        Link("probit", _normal, ndtr, ndtri, 1.0, "probit"),
        Link(
            "cloglog",
            _gumbel,
            lambda t: -jnp.expm1(-_rate(t)),
            lambda p: jnp.log(-jnp.log1p(-p)),
            math.pi**2 / 6,
            "loglog",
        ),
        Link(
            "loglog",
            lambda span: _gumbel(span.mirrored()),
            lambda t: jnp.exp(-_rate(-t)),
            lambda p: -jnp.log(-jnp.log(p)),
            math.pi**2 / 6,
            "cloglog",
        ),
        Link(
            "cauchit",
            _cauchy,
            lambda t: jnp.arctan2(1, -t) / math.pi,
            lambda p: jnp.tan(math.pi * (p - 0.5)),
            math.inf,
            "cauchit",
            log_concave=False,
        ),
    )
}
