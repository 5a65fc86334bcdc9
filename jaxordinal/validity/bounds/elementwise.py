"""The enclosures of the operations that act entry by entry. Truth values are the numbers 0 and 1."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxordinal.validity.bounds.enclosures import (
    Enclosure,
    added,
    along_line,
    between,
    chosen,
    exactly,
    greatest,
    least,
    multiplied,
    negated,
    settled,
)

Rule = Callable[..., Enclosure]
"""From the operands' enclosures, all of one shape, and `unit=`, to that of the result."""

_FUNCTION_UNITS = 128  # XLA's exponentials and the like are not correctly rounded. The tests hold them to this.
_LARGEST_ANGLE = 2.0**20  # Beyond it, the peaks of a sine cannot be placed well enough.


def smooth(function: Callable[[Array], Array], turns: Any, value: Enclosure, *, unit: float) -> Enclosure:
    """For a function that is monotone between its `turns`, as is its derivative.

    Their extremes then lie at the turns and the ends. Over a width w, a function whose slope varies by s stays
    within w s / 4 of its secant.
    """
    heights, slopes = zip(*(_with_slope(function, x) for x in (value.lower, value.upper)), strict=True)
    for turn in turns:
        is_inside, (height, slope) = (value.lower < turn) & (turn < value.upper), _with_slope(function, turn)
        heights += (jnp.where(is_inside, height, heights[0]),)
        slopes += (jnp.where(is_inside, slope, slopes[0]),)
    width, unit = value.upper - value.lower, _FUNCTION_UNITS * unit
    lower, upper = least(heights), greatest(heights)
    bend = width * (greatest(slopes) - least(slopes)) / 4 + unit * (abs(lower) + abs(upper))
    secant = jnp.where(width > 0, (heights[1] - heights[0]) / width, 0)
    form = along_line(value, secant, value.lower, (heights[0] - bend, heights[0] + bend), unit)
    return settled(form._replace(lower=lower, upper=upper), unit)


def _with_slope(function: Callable[[Array], Array], x: Any) -> tuple[Array, Array]:
    return jax.jvp(function, (jnp.asarray(x),), (jnp.ones_like(x),))


def _periodic(function: Callable[[Array], Array], value: Enclosure, *, unit: float) -> Enclosure:
    turns = [(jnp.floor(value.lower / (np.pi / 2)) + step) * (np.pi / 2) for step in range(1, 5)]
    size = jnp.maximum(abs(value.lower), abs(value.upper))
    whole = between(0 * size - 1, 0 * size + 1)  # It is NaN for an infinite angle.
    return chosen(size < _LARGEST_ANGLE, smooth(function, turns, value, unit=unit), whole)


def power(value: Enclosure, exponent: Any, *, unit: float) -> Enclosure:
    """For an exponent that does not depend on the point."""
    result = smooth(lambda x: x**exponent, [0.0], value, unit=unit)
    has_pole = (exponent < 0) & (value.lower <= 0) & (value.upper >= 0)
    return chosen(has_pole, exactly(jnp.full_like(value.centre, jnp.nan)), result)


def _exponential(base: Enclosure, exponent: Enclosure, *, unit: float) -> Enclosure:
    return RULES["exp"](multiplied(exponent, RULES["log"](base, unit=unit), unit), unit=unit)


def _subtract(first: Enclosure, second: Enclosure, *, unit: float) -> Enclosure:
    return added(first, negated(second), unit)


def maximum(first: Enclosure, second: Enclosure, *, unit: float) -> Enclosure:
    """With d = first - second in [l, u] around 0, max(d, 0) lies between s d and s (d - l), where s = u / (u - l)."""
    difference = _subtract(first, second, unit=unit)
    low, high = difference.lower, difference.upper
    share = high / (high - low)
    excess = along_line(difference, share, 0 * low, (unit * low, -share * low + unit * high), unit)
    both = added(second, excess._replace(lower=0 * high, upper=high), unit)
    both = chosen((high <= 0) | (first.upper <= second.lower), second, both)
    both = chosen((low >= 0) | (first.lower >= second.upper), first, both)
    return both._replace(lower=jnp.maximum(first.lower, second.lower), upper=jnp.maximum(first.upper, second.upper))


def minimum(first: Enclosure, second: Enclosure, *, unit: float) -> Enclosure:
    return negated(maximum(negated(first), negated(second), unit=unit))


def _absolute(value: Enclosure, *, unit: float) -> Enclosure:
    result = maximum(value, negated(value), unit=unit)
    return result._replace(lower=jnp.maximum(result.lower, 0))


def _select(which: Enclosure, if_false: Enclosure, if_true: Enclosure, *, unit: float) -> Enclosure:
    """Where the choice is open, the result is if_false + which (if_true - if_false)."""
    either = added(if_false, multiplied(which, _subtract(if_true, if_false, unit=unit), unit), unit)
    lower, upper = jnp.minimum(if_false.lower, if_true.lower), jnp.maximum(if_false.upper, if_true.upper)
    either = settled(either._replace(lower=lower, upper=upper), unit)
    return chosen(which.lower > 0.5, if_true, chosen(which.upper < 0.5, if_false, either))


def _truth(surely: Array, surely_not: Array) -> Enclosure:
    return between(jnp.where(surely, 1.0, 0.0), jnp.where(surely_not, 0.0, 1.0))


def _greater(first: Enclosure, second: Enclosure, *, unit: float) -> Enclosure:
    difference = _subtract(first, second, unit=unit)
    return _truth(difference.lower > 0, difference.upper <= 0)


def _at_least(first: Enclosure, second: Enclosure, *, unit: float) -> Enclosure:
    difference = _subtract(first, second, unit=unit)
    return _truth(difference.lower >= 0, difference.upper < 0)


def _equal(first: Enclosure, second: Enclosure, *, unit: float) -> Enclosure:
    if first is second:  # This is how JAX asks whether a value is NaN.
        return _truth(~jnp.isnan(first.lower), jnp.zeros(first.lower.shape, bool))
    lower, upper = _subtract(first, second, unit=unit)[:2]
    return _truth((lower == 0) & (upper == 0), (lower > 0) | (upper < 0))


def _not(value: Enclosure) -> Enclosure:
    return _truth(value.upper < 0.5, value.lower > 0.5)


def _stepped(function: Callable[[Array], Array], value: Enclosure, *, unit: float) -> Enclosure:
    return between(function(value.lower), function(value.upper))


_MONOTONE = lax.exp, lax.exp2, lax.expm1, lax.log, lax.log1p, lax.sqrt, lax.rsqrt
_TURNING_AT_ZERO = lax.tanh, lax.logistic, lax.erf, lax.erfc, lax.atan, lax.square, lax.sinh, lax.cosh, lax.asinh

RULES: dict[str, Rule] = {
    **{function.__name__: partial(smooth, function, []) for function in _MONOTONE},
    **{function.__name__: partial(smooth, function, [0.0]) for function in _TURNING_AT_ZERO},
    **{function.__name__: partial(_periodic, function) for function in (lax.sin, lax.cos)},
    **{function.__name__: partial(_stepped, function) for function in (lax.floor, lax.ceil, lax.sign)},
    "neg": lambda value, unit: negated(value),
    "add": added,
    "add_any": added,
    "sub": _subtract,
    "mul": multiplied,
    "div": lambda first, second, unit: multiplied(first, power(second, -1, unit=unit), unit),
    "pow": _exponential,
    "max": maximum,
    "min": minimum,
    "abs": _absolute,
    "clamp": lambda low, value, high, unit: minimum(maximum(value, low, unit=unit), high, unit=unit),
    "select_n": _select,
    "gt": _greater,
    "ge": _at_least,
    "lt": lambda first, second, unit: _greater(second, first, unit=unit),
    "le": lambda first, second, unit: _at_least(second, first, unit=unit),
    "eq": _equal,
    "ne": lambda first, second, unit: _not(_equal(first, second, unit=unit)),
    "not": lambda value, unit: _not(value),
    "and": minimum,
    "or": maximum,
    "is_finite": lambda value, unit: _truth(
        jnp.isfinite(value.lower) & jnp.isfinite(value.upper), jnp.zeros(value.lower.shape, bool)
    ),
}
