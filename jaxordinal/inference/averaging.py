"""Probabilities averaged over a normal shift of the location, by the trapezoid rule.

For a smooth integrand that rule's error falls exponentially as its spacing does (Trefethen and
Weideman, SIAM Review, 2014). In t, the shift over its deviation, the spacing must resolve both the
normal density and the link's curve, whose width is 1 / deviation. Even spacing would therefore
cost nodes in proportion to the deviation. But the curve is flat away from the cutpoints, so a very
wide row takes t = centre + radius * sinh(u), even in u, and costs only the logarithm.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.kernels.probabilities import category_probs
from jaxordinal.runtime.control import namespace
from jaxordinal.sources.source import add_trees

_REACH = 9.0  # Standard deviations.
_SPACING = 0.35
_GENTLE_SPACING = 0.55  # For integrands with no pole within pi of the real line.
_CURVE_REACH = 10.0  # Beyond this from the outermost cutpoints, the spacing may grow.
_WIDE = 64.0  # The deviation from which the uneven rule is the cheaper one.
_BLOCK, _MOST_BLOCKS = 16, 256  # The nodes of a traced rule come in blocks, of which it skips the idle ones.


class Rule(NamedTuple):
    """Nodes u = first + k * step for k < count. Each row has its own, or all share them.

    Attributes:
        blocks: the first node of each block that a traced rule may need. Its loop must have a fixed length, or
            reverse mode could not differentiate it.
    """

    count: Any
    first: Any
    step: Any
    centre: Any = None
    radius: Any = None
    blocks: Any = None

    def node(self, number: Array, dtype: Any) -> tuple[Array, Array]:
        """t, and a multiple of its weight, for each row or for all."""
        t = u = jnp.atleast_1d(self.first + number.astype(dtype) * self.step)
        stretch: Any = 1
        if self.radius is not None:
            t, stretch = self.centre + self.radius * jnp.sinh(u), jnp.cosh(u)
        return t, stretch * jnp.exp(-t * t / 2)

    def mean(self, function: Callable[[Array], Array], dtype: Any) -> Array:
        """Of a function from t to (rows, m)."""

        def term(number: Array) -> tuple[Array, Array]:
            t, weight = self.node(number, dtype)
            return weight[:, None] * function(t), weight[:, None]

        zeros = jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), jax.eval_shape(term, np.int32(0)))

        def add(number: Array, totals: Any) -> Any:
            return add_trees(totals, term(number))

        @jax.checkpoint
        def of_block(start: Array) -> Any:
            def summed() -> Any:
                return jax.lax.fori_loop(
                    0, _BLOCK, lambda at, totals: add(start + at.astype(start.dtype), totals), zeros
                )

            return jax.lax.cond(start < self.count, summed, lambda: zeros)

        if self.blocks is None:
            total, weight = jax.lax.fori_loop(0, self.count, add, zeros)
        else:
            total, weight = jax.lax.scan(lambda sums, at: (add_trees(sums, of_block(at)), None), zeros, self.blocks)[0]
        return total / weight


def averaged(eta: Array, spread: Array, rule: Rule | None, *, family: str, link: str) -> Array:
    """The mean of the probabilities when the location moves by `spread` times a standard normal."""

    def at_shift(t: Any) -> Array:
        return category_probs(eta - (t * spread)[:, None], family=family, link=link)

    if rule is None:
        return category_probs(eta, family=family, link=link)
    if rule.blocks is None:
        return rule.mean(at_shift, eta.dtype)
    return jax.lax.cond(rule.count > 0, lambda: rule.mean(at_shift, eta.dtype), lambda: at_shift(0))


def log_averaged(log_probs: Callable[[Any], Array], rule: Rule) -> Array:
    """The log of the mean of exp(log_probs(t)), (rows,), under a traced rule."""
    at_zero = log_probs(0)

    def averaged_about_largest() -> Array:
        def larger(number: Array, largest: Array) -> Array:
            return jnp.maximum(largest, jax.lax.stop_gradient(log_probs(rule.node(number, at_zero.dtype)[0])))

        largest = jax.lax.fori_loop(0, rule.count, larger, jax.lax.stop_gradient(at_zero))
        largest = jnp.where(largest == -jnp.inf, 0, largest)
        return largest + jnp.log(rule.mean(lambda t: jnp.exp(log_probs(t) - largest)[:, None], at_zero.dtype)[:, 0])

    return jax.lax.cond(rule.count > 0, averaged_about_largest, lambda: at_zero)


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
    spacing, least = _spacing(family, link)
    if (widest := max(spread.max(), least)) <= _WIDE:
        half = int(np.ceil(_REACH * widest / spacing))
        return Rule(2 * half + 1, -_REACH, _REACH / half)
    first, span, needed, centre, radius = _uneven(lowest, highest, spread, spacing)
    intervals = int(np.ceil(needed.max()))
    return Rule(intervals + 1, first, span / intervals, centre, radius)


def traced_rule(eta: Array, spread: Array, family: str, link: str) -> Rule:
    """The uneven rule for every row, with no nodes if none has anything to integrate.

    A row that would need more nodes than the blocks hold gets NaN.
    """
    (eta, spread), (spacing, least) = jax.lax.stop_gradient((eta, spread)), _spacing(family, link)
    first, span, needed, centre, radius = _uneven(eta.min(1), eta.max(1), jnp.maximum(spread, least), spacing)
    needed = jnp.where(spread > 0, needed + 1, 0)
    affordable = needed <= _MOST_BLOCKS * _BLOCK
    blocks = jnp.ceil(jnp.where(affordable, needed, 1).max(initial=0) / _BLOCK).astype(jnp.int32)
    count = _BLOCK * _largest_of_mapped(blocks)
    step = jnp.where(affordable, span / jnp.maximum(count - 1, 1).astype(span.dtype), jnp.nan)
    return Rule(count, first, step, centre, radius, _BLOCK * jnp.arange(_MOST_BLOCKS, dtype=jnp.int32))


def _spacing(family: str, link: str) -> tuple[float, float]:
    """In the location, and the deviation below which it is the normal density that sets the spacing."""
    return (_GENTLE_SPACING, 1.0) if family == "cumulative" and link in ("logit", "probit") else (_SPACING, 0.5)


def _uneven(lowest: Any, highest: Any, spread: Any, spacing: float) -> tuple[Any, ...]:
    """Each row's first u, the span of its u, the intervals that it needs, its centre and its radius."""
    xp = namespace(spread)
    # Curves beyond the reach of the density do not matter.
    low, high = (xp.clip(xp.nan_to_num(end) / spread, -_REACH, _REACH) for end in (lowest, highest))
    centre, radius = (low + high) / 2, (high - low) / 2 + _CURVE_REACH / spread
    first, last = (xp.arcsinh((end - centre) / radius) for end in (-_REACH, _REACH))
    # A step in u moves t by hypot(radius, t - centre) times as much.
    step = xp.minimum(spacing / spread / (2**0.5 * radius), _GENTLE_SPACING / xp.hypot(radius, 2 * _REACH))
    return first, last - first, (last - first) / step, centre, radius


@jax.custom_batching.custom_vmap
def _largest_of_mapped(count: Array) -> Array:
    """One count for all the members of a `vmap`. If each had its own, all would run every block."""
    return count


@_largest_of_mapped.def_vmap
def _over_members(size: int, batched: Any, counts: Array) -> tuple[Array, bool]:
    return _largest_of_mapped(counts.max(initial=0)), False
