"""Which floats are one value that rounding has split, as 0.1 + 0.2 and 0.3 are.

No fixed tolerance can say: 1e-20 and 1e-15 are different doses, while 0.3 and the float32 change
score 0.30000305 are one answer. So neighbouring values are one only if all of these hold.

1. Rounding can explain their distance. A subtraction leaves a multiple of its operands' last
   place, and a float32 a multiple of its own, so a value's lowest set bit shows how coarse the
   arithmetic behind it was.
2. At most one of them is exact: a whole number, or a decimal short enough to have been typed.
3. They are far closer than any two values of the column that do differ. A continuous column
   has gaps of every size, and so keeps its values.
"""

import numpy as np

_LAST_PLACES = 4  # the error of a few operations, in units of the lowest set bit
_RELATIVE_ERROR = 1e-10  # covers a difference that was then rescaled, which hides its lowest bit
_TYPED_DIGITS = 10
_SEPARATION = 16


def representatives(values: np.ndarray) -> np.ndarray:
    """For each of some distinct floats, the position of the one that stands for it: the shortest to write.

    >>> representatives(np.array([0.1 + 0.2, 0.5, 0.3])).tolist()
    [2, 1, 2]
    """
    chosen = np.arange(len(values))
    order = np.flatnonzero(np.isfinite(values))
    order = order[np.argsort(values[order], kind="stable")]
    ordered = values[order].astype(float)
    if len(ordered) < 2:
        return chosen
    gaps, exact = np.diff(ordered), is_exact(ordered)
    size = np.minimum(np.abs(ordered), ordered[-1] - ordered[0]) if len(ordered) > 2 else np.abs(ordered)
    slack = np.where(exact, 0, np.maximum(_LAST_PLACES * _lowest_bit(ordered), _RELATIVE_ERROR * size))
    explained = gaps <= slack[:-1] + slack[1:]
    if not explained.any():
        return chosen

    real_gap = gaps[~explained].min(initial=np.abs(ordered).max())
    firsts, lasts = np.flatnonzero(np.diff(explained, prepend=False, append=False)).reshape(-1, 2).T
    tight = _SEPARATION * (ordered[lasts] - ordered[firsts]) <= real_gap
    for first, last in zip(firsts[tight], lasts[tight], strict=True):
        run = order[first : last + 1]
        if exact[first : last + 1].sum() <= 1:
            chosen[run] = min(run, key=lambda at: len(repr(float(values[at]))))
    return chosen


def is_exact(values: np.ndarray) -> np.ndarray:
    """Whether each float64 is a whole number or a short decimal."""
    return (values == np.rint(values)) | is_short(values)


def is_short(values: np.ndarray, digits: int = _TYPED_DIGITS) -> np.ndarray:
    """Whether each float64 is a decimal of so few significant digits, to within the error of scaling it."""
    with np.errstate(all="ignore"):
        exponent = np.floor(np.log10(np.abs(values))) + 1 - digits
        power = 10.0 ** np.abs(exponent)
        whole = np.rint(np.where(exponent < 0, values * power, values / power))
        rebuilt = np.where(exponent < 0, whole / power, whole * power)
        # Powers of ten are exact up to 1e22, and so then is the comparison.
        return np.abs(rebuilt - values) <= np.where(power > 1e22, 4e-16 * np.abs(values), 0)


def _lowest_bit(values: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(values)
    digits = np.ldexp(fraction, 53).astype(np.int64)
    return np.ldexp((digits & -digits).astype(float), exponent - 53)
