"""Which floats are one value that rounding has split, as 0.1 + 0.2 and 0.3 are.

No fixed tolerance can say: 1e-20 and 1e-15 are different doses, while 0.3 and the float32 change
score 0.30000305 are one answer. So the sorted values are cut into *runs* of close neighbours. A run
never holds two exact values, which are whole numbers or decimals short enough to have been typed.
It is one value in either of two cases.

1. It is isolated: ten digits narrower than its distance to any other value. Only float64's rounding
   does that, whatever the rest of the column holds.
2. The column has two kinds of gap, small and large, with none between, and rounding explains the
   small ones. A continuous column has gaps of every size, and so keeps its values.

A subtraction leaves a multiple of its operands' last place, which is a power of two. So rounding
explains a gap of a few times the lowest set bit of the values. Rescaling hides that bit, but the
small gaps are then still one unit times powers of two.

Values that differ by a good share of their own size can be one value only if that is 0. Their
error is then judged against the rest of the column, since 0 has no size of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_TYPED_DIGITS = 10
_ISOLATION = 1e-10  # float64 has 16 digits, and this lets a subtraction cancel six of them.
_LAST_PLACES = 4  # A few operations are off by at most this many times the lowest set bit.
_SEPARATION = 16  # A run is at least this many times narrower than the smallest large gap.
_HIDDEN_SEPARATION = 256  # The same holds where rescaling has hidden the bits, which leaves weaker evidence.
_ODDS_PER_VALUE = 64  # Chance must explain the small gaps of n values in under one of 64 n continuous columns.
_MOST_STEPS = 1e4  # A difference is at most this many steps of its scale from 0, whereas a timestamp is far more.
_MOST_TWINS = 64  # Rounding splits a value into a few dozen at most. More are a narrow continuous spread.
_BLURRED_PLACES = 32  # Gaps of so few of the values' own last places are rounding, and too blurred to show a unit.
_FLOAT32_ERROR = 2.0**-24  # This is the largest relative error of one rounding.
_FLOAT64_ERROR = 2.0**-53
# An isolated remainder at 0 is the last place of its operands. Those are taken to be under 1e8, and at least
# a thousandth of the next value. So neither a far outlier nor a far smaller dose makes real values look like errors.
_LARGEST_REMAINDER, _SMALLEST_REMAINDER_SHARE = 1e-8, 1e-19


def representatives(values: np.ndarray, n_known: int = 0) -> np.ndarray:
    """For each of some distinct floats, the position of the one that stands for it: the shortest to write.

    The first `n_known` values may be levels that are already settled. They stay apart, and since it is
    then known that the column has levels, a single new value can be matched to one.

    >>> representatives(np.array([0.1 + 0.2, 0.5, 0.3])).tolist()
    [2, 1, 2]
    """
    chosen = np.arange(len(values))
    order = np.flatnonzero(np.isfinite(values))
    order = order[np.argsort(values[order], kind="stable")]
    if len(order) < 2:
        return chosen
    ordered = values[order].astype(float)
    with np.errstate(all="ignore"):  # Gaps and ratios of extreme values may overflow, and then merge nothing.
        column = _Column(ordered, np.diff(ordered), is_exact(ordered), order < n_known)
        runs = [*_isolated_runs(column), *_isolated_zero(column), *_separated_runs(column)]
    joined = np.zeros(len(order) - 1, bool)
    for first, last in runs:
        joined[first:last] = True
    for first, last in _runs(joined):
        run = order[first : last + 1]
        chosen[run] = min(run, key=lambda at: len(repr(float(values[at]))))
    return chosen


@dataclass(frozen=True)
class _Column:
    """Sorted values, the gaps between them, and which values are exact or are known levels."""

    values: np.ndarray
    gaps: np.ndarray
    exact: np.ndarray
    known: np.ndarray

    def may_merge(self, runs: np.ndarray) -> np.ndarray:
        return (_count(self.exact, runs) <= 1) & (_count(self.known, runs) <= 1)

    def width(self, runs: np.ndarray) -> np.ndarray:
        return self.values[runs[:, 1]] - self.values[runs[:, 0]]

    def size(self, runs: np.ndarray) -> np.ndarray:
        """The distance of each run from 0."""
        return np.maximum(np.maximum(self.values[runs[:, 0]], -self.values[runs[:, 1]]), 0)


def _runs(joined: np.ndarray) -> np.ndarray:
    """(runs, 2): the first and the last value of each stretch of joined gaps."""
    return np.flatnonzero(np.diff(joined, prepend=False, append=False)).reshape(-1, 2)


def _count(flags: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """How many of each run's values are flagged."""
    totals = np.append(0, np.cumsum(flags))
    return totals[runs[:, 1] + 1] - totals[runs[:, 0]]


def _isolated_runs(column: _Column) -> np.ndarray:
    runs = _runs(column.gaps <= _ISOLATION * np.abs(column.values[1:]))
    # A column that is all one run has no other value to be measured against, unless it is only a pair.
    outside = np.pad(column.gaps, 1, constant_values=np.inf)
    distance = np.minimum(outside[runs[:, 0]], outside[runs[:, 1] + 1])
    measurable = np.isfinite(distance) | (len(column.values) == 2)
    isolated = column.width(runs) <= _ISOLATION * np.minimum(distance, column.size(runs))
    return runs[measurable & isolated & column.may_merge(runs)]


def _isolated_zero(column: _Column) -> Iterator[np.ndarray]:
    """The run of remainders around 0, such as (0.1 + 0.2 - 0.3) * 100, if there is one."""
    sizes = np.sort(np.abs(column.values[column.values != 0]))
    below = (sizes[:-1] <= _ISOLATION * sizes[1:]) & (sizes[:-1] <= _LARGEST_REMAINDER)
    for at in np.flatnonzero(below):
        run = np.flatnonzero(np.abs(column.values) <= sizes[at])[[0, -1]]
        reaches_zero = column.size(run[None])[0] == 0
        if reaches_zero and sizes[0] >= _SMALLEST_REMAINDER_SHARE * sizes[at + 1] and _may_be_zero(column, run):
            yield run


def _may_be_zero(column: _Column, run: np.ndarray) -> bool:
    """Whether a run near 0 holds no small quantity that was meant, such as a dose of 3 * 1e-15."""
    values = column.values[run[0] : run[1] + 1]
    is_meant = _looks_typed(values[values != 0], float32_digits=3).any()
    return bool(not is_meant and column.may_merge(run[None])[0])


def _separated_runs(column: _Column) -> Iterator[np.ndarray]:
    """The runs that rounding explains, for each way to divide the gaps into small and large."""
    sizes = np.append(np.sort(column.gaps), np.inf)
    for at in np.flatnonzero((_SEPARATION * sizes[:-1] <= sizes[1:]) & (sizes[1:] > 0)):
        if sizes[at + 1] < np.inf or len(column.values) <= _MOST_TWINS:
            yield from _explained_runs(column, column.gaps <= sizes[at], sizes[at + 1])


def _explained_runs(column: _Column, small: np.ndarray, step: float) -> Iterator[np.ndarray]:
    """`small` flags the small gaps, and `step` is the smallest of the others."""
    values, runs = column.values, _runs(small)
    width, size = column.width(runs), column.size(runs)
    separation = np.minimum(step, size) / width
    reach = np.minimum(np.abs(values), values[-1] - values[0])
    slack = np.where(column.exact, 0, np.maximum(_LAST_PLACES * _lowest_bit(values), _ISOLATION * reach))
    unexplained = np.append(small & (column.gaps > slack[:-1] + slack[1:]), False)
    visible = _count(unexplained, runs) == 0

    candidate = column.may_merge(runs) & (separation >= _SEPARATION)
    hidden = candidate & (separation >= _HIDDEN_SEPARATION) & (size <= _MOST_STEPS * step) & (step < np.inf)
    hidden &= runs[:, 1] - runs[:, 0] < _MOST_TWINS
    is_rescaled = (hidden & ~visible).any() and _is_rescaled_rounding(column, runs[hidden])
    merged = (candidate & visible) | (hidden & (is_rescaled or column.known.any()))
    # In a continuous column, the k smallest gaps are all s times smaller than the next with probability s^-k.
    if not column.known.any() and np.log(separation[merged]).sum() < np.log(_ODDS_PER_VALUE * len(values)):
        merged[:] = False
    yield from runs[merged]

    # At 0 the error is like that of the other runs, or else within float32's last places of the next value.
    extent = np.abs(values[runs]).max(1)
    for at in np.flatnonzero((_SEPARATION * extent <= step) & (step < np.inf)):
        alone = _LAST_PLACES * _FLOAT32_ERROR * step if visible[at] and size[at] == 0 else 0
        if extent[at] <= max(_SEPARATION * width[merged].max(initial=0), alone) and _may_be_zero(column, runs[at]):
            yield runs[at]


def _is_rescaled_rounding(column: _Column, runs: np.ndarray) -> bool:
    """Whether half of the gaps inside several runs are last places: the values' own, or a unit times powers of 2."""
    members = column.values[np.concatenate([np.arange(first, last + 1) for first, last in runs])]
    # Decimals such as 1.001, 1.002, 2.001 and 2.002 also have equal gaps. float32 keeps six digits of them.
    if len(runs) < 2 or _looks_typed(members, float32_digits=6).mean() > 0.5:
        return False
    inside = np.concatenate([np.arange(first, last) for first, last in runs])
    inside = inside[column.gaps[inside] > _ISOLATION * np.abs(column.values[inside])]
    gaps, ends = column.gaps[inside], column.values[inside]
    # The rescaling rounded both ends of each gap, perhaps in several operations.
    precision = _FLOAT32_ERROR if (members.astype(np.float32) == members).all() else _LAST_PLACES * _FLOAT64_ERROR
    errors = 2 * precision * np.abs(ends) / gaps
    if len(gaps) > 1 and np.median(errors) >= 1 / _BLURRED_PLACES:
        return True
    # The smallest gaps are known so roughly that anything would fit them, so they cannot serve as the unit.
    for unit in np.argsort(errors)[: min(len(gaps) // 2 + 1, _MOST_TWINS)]:
        ratios, allowed = gaps / gaps[unit], errors + errors[unit]
        fitting = np.abs(ratios / 2 ** np.rint(np.log2(ratios)) - 1) <= allowed
        # A random ratio is this near a power of two with probability 2 allowed / ln 2. The unit fits itself.
        chances = np.minimum(2 * allowed / np.log(2), 1)[fitting & (np.arange(len(gaps)) != unit)]
        if 2 * fitting.sum() >= len(gaps) and chances.prod() * _ODDS_PER_VALUE * len(gaps) <= 1:
            return True
    return False


def is_exact(values: np.ndarray) -> np.ndarray:
    """Whether each float64 is a whole number or a short decimal."""
    return (values == np.rint(values)) | is_short(values)


def is_short(values: np.ndarray, digits: int = _TYPED_DIGITS) -> np.ndarray:
    """Whether each float64 is a decimal of so few significant digits, to within the error of scaling it."""
    with np.errstate(all="ignore"):
        decimals, power = _nearest_decimals(values, digits)
        # Powers of ten are exact up to 1e22, and so then is the comparison.
        return np.abs(decimals - values) <= np.where(power > 1e22, _LAST_PLACES * _FLOAT64_ERROR * np.abs(values), 0)


def _looks_typed(values: np.ndarray, float32_digits: int) -> np.ndarray:
    """Whether each value is a short decimal after a few roundings, or the float32 of a still shorter one."""
    error = np.abs(_nearest_decimals(values, _TYPED_DIGITS)[0] - values)
    as_float32 = _nearest_decimals(values, float32_digits)[0].astype(np.float32)
    return (error <= _LAST_PLACES * _FLOAT64_ERROR * np.abs(values)) | (as_float32 == values)


def _nearest_decimals(values: np.ndarray, digits: int) -> tuple[np.ndarray, np.ndarray]:
    """Each value rounded to so many significant digits, and the power of ten that scaled it to a whole number."""
    exponent = np.floor(np.log10(np.abs(values))) + 1 - digits
    power = 10.0 ** np.abs(exponent)
    whole = np.rint(np.where(exponent < 0, values * power, values / power))
    return np.where(exponent < 0, whole / power, whole * power), power


def _lowest_bit(values: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(values)
    digits = np.ldexp(fraction, 53).astype(np.int64)
    return np.ldexp((digits & -digits).astype(float), exponent - 53)
