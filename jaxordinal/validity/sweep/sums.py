"""The gaps of linear models on a grid, each of which is a sum over the axes.

A gap is always summed as (its outer axes) + (its inner axes), so that every count and minimum agrees on a tie.
Rounding keeps the order of sums, so a block's extremes are exactly those of its corners.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from jaxordinal.validity.sweep.tiles import halves

_LOPSIDED = 4  # An axis that is this many times as long as all the others' combinations is a half by itself.


@dataclass(frozen=True)
class Sums:
    """The gaps `at_zero - x @ tilt`, for m of them: `at_zero` is (m,) and `tilt` is (p, m).

    Attributes:
        axes: each in increasing order.
        outer, inner: the two halves' axes. Only `outer` can be empty.
    """

    at_zero: np.ndarray
    tilt: np.ndarray
    axes: tuple[np.ndarray, ...]
    outer: tuple[int, ...]
    inner: tuple[int, ...]

    @classmethod
    def over(cls, at_zero: np.ndarray, tilt: np.ndarray, axes: Sequence[np.ndarray]) -> "Sums":
        shape, every = [len(axis) for axis in axes], range(len(axes))
        split, longest = len(halves(shape)[0].shape), int(np.argmax(shape))
        inner = (longest,) if shape[longest] ** 2 >= _LOPSIDED * math.prod(shape) else tuple(every[split:])
        outer = tuple(axis for axis in every if axis not in inner)
        return cls(at_zero, tilt, tuple(np.sort(axis).astype(float) for axis in axes), outer, inner)

    @property
    def size(self) -> int:
        return self.size_of(range(len(self.axes)))

    def size_of(self, half: Sequence[int]) -> int:
        return math.prod(len(self.axes[axis]) for axis in half)

    def only(self, gaps: Any) -> "Sums":
        return replace(self, at_zero=self.at_zero[gaps], tilt=self.tilt[:, gaps])

    def with_axis(self, axis: int, values: np.ndarray) -> "Sums":
        return replace(self, axes=(*self.axes[:axis], values, *self.axes[axis + 1 :]))

    def corners(self, sign: int = 1) -> np.ndarray:
        """(p, m): where each gap is smallest, or with a sign of -1 largest."""
        lower, upper = (np.array([[axis[end]] for axis in self.axes]) for end in (0, -1))
        return np.where(sign * self.tilt > 0, upper, lower)

    def at(self, point: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """(..., m), for coordinates that each broadcast against (m,)."""
        outer = reduce(np.subtract, (self.tilt[axis] * point[axis] for axis in self.outer), self.at_zero)
        return outer + reduce(np.subtract, (self.tilt[axis] * point[axis] for axis in self.inner), 0.0)

    def outer_shares(self) -> np.ndarray:
        """(m, combinations)"""
        return self._shares(self.outer, self.at_zero)

    def inner_shares(self) -> np.ndarray:
        return self._shares(self.inner, np.zeros_like(self.at_zero))

    def first_invalid(self, given: Sequence[np.ndarray], count: int) -> np.ndarray:
        """The first invalid points in the row-major order of the axes as they were `given`.

        Each axis in turn extends the leading coordinates that some invalid point has.
        """
        found, corners = np.zeros((1, 0)), self.corners()
        for axis, values in enumerate(given):
            longer, total = [np.zeros((0, axis + 1))], 0
            for start in found:
                if total >= count:
                    break
                crosses = (self.at([*start, values[:, None], *corners[axis + 1 :]]) < 0).any(1)
                chosen = values[crosses][: count - total]
                longer.append(np.column_stack([np.tile(start, (len(chosen), 1)), chosen]))
                total += len(chosen)
            found = np.concatenate(longer)
        return found

    def _shares(self, half: Sequence[int], start: np.ndarray) -> np.ndarray:
        shares = start[:, None]
        for axis in half:
            shares = shares[:, :, None] - np.outer(self.tilt[axis], self.axes[axis])[:, None]
            shares = shares.reshape(len(start), shares.shape[1] * shares.shape[2])
        return shares


def valid_stretches(
    rest: np.ndarray, tilt: np.ndarray, values: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """On lines along increasing values, a model is valid from one position up to another, (models, lines).

    Args:
        rest, tilt: the gaps are `rest - tilt * value`, from (m, lines) and (m,).
        starts: where each model's gaps begin.
    """
    tilt, count = tilt[:, None], len(values)
    falls = tilt > 0

    def lies_before(position: np.ndarray) -> np.ndarray:
        return (rest - tilt * values.take(position, mode="clip") < 0) != falls

    # The root of each gap gives the turn to within rounding, and the gaps themselves have the last word.
    with np.errstate(all="ignore"):
        turn = np.searchsorted(values, np.where(tilt == 0, np.where(rest < 0, np.inf, -np.inf), rest / tilt))
    while (step := ((turn < count) & lies_before(turn)) * 1 - ((turn > 0) & ~lies_before(turn - 1))).any():
        turn += step
    first = np.maximum.reduceat(np.where(falls, 0, turn), starts)
    return first, np.maximum(first, np.minimum.reduceat(np.where(falls, turn, count), starts))
