"""The rules that jaxordinal adds to the transforms: limits on their columns, and knots that increase."""

from collections.abc import Callable, Mapping, Sized
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.formula.states import BSpline
from jaxordinal.model.model import MAX_DENSE_PARAMETERS
from jaxordinal.runtime.devices import check_memory

Arguments = Mapping[str, Any]
"""A transform's arguments by name, with their defaults, apart from its column."""
Quantiles = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From shares, and values to leave out, to a column's quantiles. They are NaN if no value is left."""

MAX_FACTOR_LEVELS = 5000
# Each of these arguments says how many columns a transform makes, or lists its knots or levels.
_WIDTH_ARGUMENTS = ("df", "degree", "knots", "levels")
_MOST_TIED_VALUES = 64


def check_width(subject: str, width: float, n_rows: int, detail: str = "") -> None:
    """Refuse columns that are too many for a model or for the memory, before any is made. Codes count as 0 rows."""
    if width > MAX_DENSE_PARAMETERS:
        raise DataError(
            f"{subject} would make {width:,} columns or more{detail}; the limit is {MAX_DENSE_PARAMETERS:,}. "
            "Merge levels, use fewer degrees of freedom, or absorb a large factor or make it a random effect."
        )
    remedy = "Make a large factor a random effect, or stream the rows from Parquet."
    check_memory(f"{n_rows:,} rows of {width:,} columns", 2 * n_rows * width, remedy)


def check_factor_size(code: str, n_levels: int) -> None:
    if n_levels > MAX_FACTOR_LEVELS:
        raise DataError(
            f"{code} has {n_levels:,} levels, and a factor may have up to {MAX_FACTOR_LEVELS:,}. Pass it as "
            "absorb=, or make it a random effect."
        )


def check_arguments(name: str, arguments: Arguments, n_rows: int) -> None:
    """Refuse arguments that ask a transform for too many columns."""
    given = [arguments.get(key) for key in _WIDTH_ARGUMENTS]
    counts = [int(float(value)) for value in given if isinstance(value, Real)]
    # A range may be too long to turn into an array, so only its length is read.
    lengths = [len(value) for value in given if isinstance(value, Sized) and getattr(value, "shape", None) != ()]
    check = check_factor_size if name == "C" else partial(check_width, n_rows=n_rows)
    check(f"{name}()", max([*counts, *lengths], default=1))


def mended_knots(spline: BSpline, arguments: Arguments, quantiles: Quantiles) -> BSpline:
    """Make the knots that formulaic chose for a B-spline increase, which its recurrence assumes and does not check.

    A value that many rows share can be several quantiles at once. A knot on a boundary gives a
    column of zeros, and more equal knots than the degree give a jump. The quantiles are then taken
    without that value.
    """
    degree, lower, upper = arguments["degree"], spline.knots[0], spline.knots[-1]
    inner = np.sort(spline.knots[degree + 1 : -degree - 1])
    if (outside := inner[(inner < lower) | (inner > upper)]).size:
        raise DataError(
            f"The knots {listing(outside)} lie outside the spline's range, {lower:g} to {upper:g}. Remove them, "
            "or widen the range with lower_bound= and upper_bound=."
        )
    tied = np.zeros(0)
    while arguments["knots"] is None:
        values, counts = np.unique(inner, return_counts=True)
        faulty = values[(values == lower) | (values == upper) | (counts > max(degree, 1))]
        if not faulty.size:
            break
        tied, shares = np.append(tied, faulty), np.linspace(0, 1, len(inner) + 2)[1:-1]
        inner = quantiles(shares, tied)
        if np.isnan(inner).any() or len(tied) > _MOST_TIED_VALUES:
            inner = lower + shares * (upper - lower)
            break
    return BSpline(np.pad([lower, *inner, upper], degree, mode="edge").tolist())
