"""Probabilities averaged over a normal shift of the location, by the trapezoid rule.

For a smooth integrand that rule's error falls exponentially as its spacing does (Trefethen and
Weideman, SIAM Review, 2014). In t, the shift over its deviation, the spacing must resolve both the
normal density and the link's curve, whose width is 1 / deviation. Even spacing would therefore
cost nodes in proportion to the deviation. But the curve is flat away from the cutpoints, so a very
wide row takes t = centre + radius * sinh(u), even in u, and costs only the logarithm.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.kernels.probabilities import category_probs

_REACH = 9.0  # Standard deviations.
_SPACING = 0.35
_GENTLE_SPACING = 0.55  # For integrands with no pole within pi of the real line.
_CURVE_REACH = 10.0  # Beyond this from the outermost cutpoints, the spacing may grow.
_WIDE = 64.0  # The deviation from which the uneven rule is the cheaper one.


class Rule(NamedTuple):
    """Nodes u = first + k * step for k < count. Each row has its own, or all share them."""

    count: Any
    first: Any
    step: Any
    centre: Any = None
    radius: Any = None


def averaged(eta: Array, spread: Array, rule: Rule | None, *, family: str, link: str) -> Array:
    """The mean of the probabilities when the location moves by `spread` times a standard normal."""
    if rule is None:
        return category_probs(eta, family=family, link=link)

    def add(node: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        t = u = jnp.atleast_1d(rule.first + node.astype(eta.dtype) * rule.step)
        stretch: Any = 1
        if rule.radius is not None:
            t, stretch = rule.centre + rule.radius * jnp.sinh(u), jnp.cosh(u)
        weight = (stretch * jnp.exp(-t * t / 2))[:, None]
        probs = category_probs(eta - (t * spread)[:, None], family=family, link=link)
        return totals[0] + weight * probs, totals[1] + weight

    zeros = jnp.zeros((len(eta), eta.shape[1] + 1), eta.dtype), jnp.zeros((np.size(rule.step), 1), eta.dtype)
    total, weight = jax.lax.fori_loop(0, rule.count, add, zeros)
    return total / weight


def cost_classes(spread: np.ndarray) -> Iterator[np.ndarray]:
    """The rows in sets that need about as many nodes, so that no row's cost falls on the others."""
    classes = np.where(spread > 0, np.ceil(np.log2(np.maximum(spread, 2))), 0)
    if classes.min() == classes.max():
        yield np.arange(len(spread))
    else:
        yield from (np.flatnonzero(classes == cost) for cost in np.unique(classes))


def choose_rule(lowest: np.ndarray, highest: np.ndarray, spread: np.ndarray, family: str, link: str) -> Rule | None:
    """For rows of one cost class, from their extreme predictors. None if they have nothing to integrate."""
    if not spread.any():
        return None
    gentle = family == "cumulative" and link in ("logit", "probit")
    spacing, widest = _GENTLE_SPACING if gentle else _SPACING, max(spread.max(), 1 if gentle else 0.5)
    if widest <= _WIDE:
        half = int(np.ceil(_REACH * widest / spacing))
        return Rule(2 * half + 1, -_REACH, _REACH / half)

    # Curves beyond the reach of the density do not matter.
    low, high = (np.clip(np.nan_to_num(end) / spread, -_REACH, _REACH) for end in (lowest, highest))
    centre, radius = (low + high) / 2, (high - low) / 2 + _CURVE_REACH / spread
    first, last = (np.arcsinh((end - centre) / radius) for end in (-_REACH, _REACH))
    # A step in u moves t by hypot(radius, t - centre) times as much.
    step = np.minimum(spacing / spread / (np.sqrt(2) * radius), _GENTLE_SPACING / np.hypot(radius, 2 * _REACH))
    intervals = int(np.ceil(((last - first) / step).max()))
    return Rule(intervals + 1, first, (last - first) / intervals, centre, radius)
