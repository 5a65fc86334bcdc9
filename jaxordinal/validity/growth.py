"""How a value grows in a cell where some variables run to infinity, which decides a gap there by its limit.

Let y be such a variable's size, and Y >= 3 its least in the cell. A value is a sum of intervals times monomials, and a
monomial is a product over those variables of

    exp(a (y - Y)) (y / Y)^p (log y / log Y)^q.

So each is 1 at the cell's near corner, and the triples (a, p, q) order them by growth, as words in a dictionary.
What has no such form is replaced by its range, which is sound but may leave the gap undecided.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np

Interval = tuple[float, float]
Monomial = tuple[tuple[float, float, float], ...]

LEAST_START = 3.0  # Its logarithm is above 1.
_ROUNDING = 2.0**-50
_TINY, _HUGE = 1e-300, 1e300  # Beyond these, a result may have underflowed or overflowed.
_MOST_EXPANDED_POWER = 12
_SHARP = 1e-13  # A coefficient that is this narrow is one number, which rounding has widened.
_FLAT = (0.0, 0.0, 0.0)
_UNKNOWN = (math.nan, math.nan)


@dataclass(frozen=True)
class Growth:
    """`terms` are the coefficients of the monomials, and `starts` are the Y. A value that may be NaN has NaN."""

    terms: dict[Monomial, Interval]
    starts: tuple[float, ...]

    @classmethod
    def variables(cls, lower: np.ndarray, upper: np.ndarray) -> list["Growth"] | None:
        """The coordinates of a cell, or None if an infinite side begins too near 0."""
        nears = {at: low if high == np.inf else -high for at, (low, high) in enumerate(zip(lower, upper, strict=True))}
        nears = {at: float(near) for at, near in nears.items() if np.isinf([lower[at], upper[at]]).any()}
        if min(nears.values()) < LEAST_START:
            return None
        zero = cls({}, tuple(nears.values()))
        values = [zero.constant((float(low), float(high))) for low, high in zip(lower, upper, strict=True)]
        for place, (at, near) in enumerate(nears.items()):
            start = near if upper[at] == np.inf else -near
            values[at] = cls({zero._single(place, (0.0, 1.0, 0.0)): (start, start)}, zero.starts)
        return values

    def constant(self, value: Any) -> "Growth":
        """A number or an interval, in the same cell."""
        if isinstance(value, Growth):
            return value
        return self._of([(self._one, value if isinstance(value, tuple) else (float(value),) * 2)])

    def __add__(self, other: Any) -> "Growth":
        return self._of([*self.terms.items(), *self.constant(other).terms.items()])

    def __mul__(self, other: Any) -> "Growth":
        pairs = ((m, a, n, b) for m, a in self.terms.items() for n, b in self.constant(other).terms.items())
        return self._of((_combined(m, n, 1), _product(a, b)) for m, a, n, b in pairs)

    def __neg__(self) -> "Growth":
        return Growth({monomial: (-high, -low) for monomial, (low, high) in self.terms.items()}, self.starts)

    def __sub__(self, other: Any) -> "Growth":
        return self + -self.constant(other)

    def __rsub__(self, other: Any) -> "Growth":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def lowest(self) -> float:
        """A lower bound. A falling term is paid for by rising ones that outgrow it everywhere in the cell."""
        lows = {monomial: low for monomial, (low, _) in self.terms.items()}
        if any(map(math.isnan, lows.values())):
            return math.nan
        for falling in sorted((m for m in lows if lows[m] < 0 and self._span(m)[1] > 1), reverse=True):
            for rising in lows:
                if lows[rising] > 0 and self._span(_combined(falling, rising, -1))[1] <= 1:
                    paid = min(lows[rising], -lows[falling])
                    lows[rising], lows[falling] = _below(lows[rising] - paid), _below(lows[falling] + paid)
        return reduce(lambda total, m: _below(total + _product((lows[m],) * 2, self._span(m))[0]), lows, 0.0)

    def range(self) -> Interval:
        return self.lowest(), -(-self).lowest()

    def leading(self) -> list[Monomial]:
        """The monomials that grow fastest when all the infinite variables grow together, if any grows."""
        rates = {monomial: tuple(map(sum, zip(*monomial, strict=True))) for monomial in self.terms}
        fastest = max(rates.values(), default=_FLAT)
        return [monomial for monomial, rate in rates.items() if rate == fastest > _FLAT]

    def falls_for_ever(self) -> bool:
        leading = self.leading()
        return bool(leading) and all(self.terms[monomial][1] < 0 for monomial in leading)

    def power(self, exponent: float) -> "Growth":
        if exponent == int(exponent) and 0 <= exponent <= _MOST_EXPANDED_POWER and len(self.terms) > 1:
            return reduce(Growth.__mul__, [self] * int(exponent), self.constant(1))
        lead, (low, high) = self._factored()
        if exponent < 0 and not (low > 0 or high < 0):
            return self.constant(_UNKNOWN)
        heights = _image(
            lambda x: np.power(x, exponent), (low, high, min(max(0, low), high)), may_underflow=bool(self.terms)
        )
        return self._of([(_combined(self._one, lead, exponent), heights)])

    def log(self) -> "Growth":
        lead, coefficient = self._factored()
        if not coefficient[0] > 0:
            return self.through(np.log)
        total = self.constant(_image(np.log, coefficient))
        for place, ((a, p, q), start) in enumerate(zip(lead, self.starts, strict=True)):
            beyond, logs_beyond = (self._of([(self._single(place, m), (1, 1))]) - 1 for m in ((0, 1, 0), (0, 0, 1)))
            # The logarithm of a number above 1 is between 0 and that number less 1.
            total += beyond * a * start + logs_beyond * (self.constant((0, 1)) * q + self.constant(p) * math.log(start))
        return total

    def exp(self) -> "Growth":
        rest, monomial = dict(self.terms), []
        at_corner: list[Interval] = []
        for place, start in enumerate(self.starts):
            sizes = []
            for order in ((0, 1, 0), (0, 0, 1)):
                low, high = rest.get(key := self._single(place, order), (0.0, 0.0))
                is_sharp = key in rest and high - low <= _SHARP * abs(low)
                at_corner += [rest.pop(key)] if is_sharp else []
                sizes.append((low + high) / 2 if is_sharp else 0.0)
            monomial.append((sizes[0] / start, sizes[1] / math.log(start), 0.0))
        remainder = self._of([*rest.items(), *((self._one, size) for size in at_corner)])
        for place, start in enumerate(self.starts):
            # What falls faster than -y still has an exponential that beats every power.
            faster = remainder + (self._of([(self._single(place, (0, 1, 0)), (1, 1))]) - 1) * start
            if faster.falls_for_ever() and faster.range()[1] < np.inf:
                remainder, monomial[place] = faster, (monomial[place][0] - 1, *monomial[place][1:])
        return self._of([(tuple(monomial), _image(np.exp, remainder.range(), may_underflow=True))])

    def through(self, rising: Callable[[Any], Any]) -> "Growth":
        return self.constant(_image(rising, self.range()))

    @property
    def _one(self) -> Monomial:
        return (_FLAT,) * len(self.starts)

    def _single(self, place: int, exponents: tuple[float, float, float]) -> Monomial:
        return (*self._one[:place], exponents, *self._one[place + 1 :])

    def _of(self, terms: Iterable[tuple[Monomial, Interval]]) -> "Growth":
        total: dict[Monomial, Interval] = {}
        for monomial, (low, high) in terms:
            if monomial in total:
                low, high = _below(low + total[monomial][0]), -_below(-high - total[monomial][1])
            total[monomial] = _UNKNOWN if math.isnan(low) or math.isnan(high) else (low, high)
        return Growth({monomial: ends for monomial, ends in total.items() if ends != (0, 0)}, self.starts)

    def _span(self, monomial: Monomial) -> Interval:
        """Its range. y times the slope of its logarithm is a y + p + q / log y, whose sign shows if it is monotone."""

        def never_rises(sign: int) -> bool:
            factors = ((sign * a, sign * p, sign * q, y) for (a, p, q), y in zip(monomial, self.starts, strict=True))
            return all(a <= 0 and a * y + p + max(q, 0) / math.log(y) <= 0 for a, p, q, y in factors)

        return 1.0 if never_rises(-1) else 0.0, 1.0 if never_rises(1) else math.inf

    def _factored(self) -> tuple[Monomial, Interval]:
        """One monomial and an interval, whose product holds the value."""
        lead = tuple(map(max, zip(*self.terms, strict=True))) or self._one
        return lead, Growth({_combined(m, lead, -1): ends for m, ends in self.terms.items()}, self.starts).range()


def _below(value: float) -> float:
    return min(value, _HUGE) * (1 - math.copysign(_ROUNDING, value))


def _holding(results: Iterable[float]) -> Interval:
    """Around some results that are not 0 in exact arithmetic, so that none is lost by underflow."""
    ends = [end for x in results for end in ((x,) if not abs(x) < _TINY else (0.0, math.copysign(_TINY, x)))]
    return _below(min(ends)), -_below(-max(ends))


def _product(first: Interval, second: Interval) -> Interval:
    if any(map(math.isnan, first + second)):
        return _UNKNOWN
    if not (corners := [a * b for a in first for b in second if a and b]):
        return 0.0, 0.0
    low, high = _holding(corners)
    return (low, high) if len(corners) == 4 else (min(low, 0.0), max(high, 0.0))  # An infinite end is never reached.


def _image(function: Callable[[Any], Any], points: Sequence[float], *, may_underflow: bool = False) -> Interval:
    with np.errstate(all="ignore"):
        heights = function(np.array(points, float))
    if may_underflow and not np.isnan(heights).any():
        return _holding(heights.tolist())
    return _below(float(heights.min())), -_below(-float(heights.max()))


def _combined(first: Monomial, second: Monomial, power: float) -> Monomial:
    """first * second ** power"""
    pairs = zip(first, second, strict=True)
    return tuple((a + power * b, p + power * r, q + power * s) for (a, p, q), (b, r, s) in pairs)


def _truth(difference: Growth, holds: Callable[[float], bool]) -> Growth:
    low, high = difference.range()
    return difference.constant((float(holds(low)), float(holds(high) or math.isnan(high))))


def _where(condition: Growth, if_true: Growth, if_false: Growth) -> Growth:
    low, high = condition.range()
    return if_true if low > 0.5 else if_false if high < 0.5 else if_false + condition * (if_true - if_false)


def _maximum(first: Growth, second: Growth) -> Growth:
    if len({*first.terms, *second.terms, first._one}) == 1:
        return first.constant(tuple(map(float, np.maximum(first.range(), second.range()))))
    return _where(_truth(first - second, lambda value: value >= 0), first, second)


def _wave(value: Growth) -> Growth:
    return value.constant(_UNKNOWN if math.isnan(value.lowest()) else (-1.0, 1.0))


def operations(like: Growth) -> Any:
    """What a `Basis` asks of `jax.numpy`, for arrays of values in the same cell as this one."""

    def on_arrays(function: Callable[..., Growth], count: int) -> Any:
        return np.frompyfunc(lambda *values: function(*map(like.constant, values)), count, 1)

    unary: dict[str, Callable[[Growth], Growth]] = {
        "exp": Growth.exp,
        "log": Growth.log,
        "log1p": lambda value: (value + 1).log(),
        "sqrt": lambda value: value.power(0.5),
        "abs": lambda value: _maximum(value, -value),
        "tanh": lambda value: value.through(np.tanh),
        "arctan": lambda value: value.through(np.arctan),
        "floor": lambda value: value + value.constant((-1.0, 0.0)) if value.leading() else value.through(np.floor),
        "sin": _wave,
        "cos": _wave,
    }
    return SimpleNamespace(
        **{name: on_arrays(function, 1) for name, function in unary.items()},
        power=np.frompyfunc(lambda value, exponent: like.constant(value).power(float(exponent)), 2, 1),
        maximum=on_arrays(_maximum, 2),
        greater=on_arrays(lambda first, second: _truth(first - second, lambda value: value > 0), 2),
        greater_equal=on_arrays(lambda first, second: _truth(first - second, lambda value: value >= 0), 2),
        where=on_arrays(_where, 3),
        concatenate=np.concatenate,
    )
