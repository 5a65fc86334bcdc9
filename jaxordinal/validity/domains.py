"""Sets of design rows."""

import math
from dataclasses import dataclass

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxordinal.errors import DataError
from jaxordinal.kernels.arrays import refuse_sparse


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Box:
    """All x with lower <= x <= upper. Bounds are (p,) or scalars, and may be infinite."""

    lower: ArrayLike
    upper: ArrayLike


def check_bounds(box: Box) -> None:
    lower, upper = np.asarray(box.lower, float), np.asarray(box.upper, float)
    if lower.shape and upper.shape and lower.shape != upper.shape:
        raise DataError(f"The Box's bounds differ in shape: {lower.shape} and {upper.shape}.")
    empty = ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)
    if empty.any():
        raise DataError(f"The Box's bounds are reversed or NaN in columns {np.flatnonzero(empty).tolist()}.")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Points:
    """The rows of x, (n, p)."""

    x: ArrayLike

    def __post_init__(self) -> None:
        refuse_sparse(self.x, "Points")


@dataclass(frozen=True)
class Polytope:
    """All x with a @ x <= b, for a (m, p) and b (m,)."""

    a: ArrayLike
    b: ArrayLike


class Grid:
    """Every combination of the values on p axes. The combinations are never stored.

    >>> Grid([0, 1], np.linspace(0, 1, 11)).size
    22
    """

    def __init__(self, *axes: ArrayLike) -> None:
        self.axes = tuple(np.asarray(axis) for axis in axes)
        if not axes:
            raise DataError("A Grid needs at least one axis.")
        for number, axis in enumerate(self.axes):
            if axis.ndim != 1 or not axis.size or axis.dtype.kind not in "biuf" or not np.isfinite(axis).all():
                raise DataError(
                    f"Axis {number} of the Grid must be a non-empty 1-D array of finite numbers, such as "
                    f"np.linspace(0, 1, 11); it has shape {axis.shape} and dtype {axis.dtype}."
                )

    @property
    def size(self) -> int:
        """The number of combinations."""
        return math.prod(len(axis) for axis in self.axes)
