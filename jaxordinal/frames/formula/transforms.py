"""The transforms that a formula may call, where they differ from formulaic's."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from numbers import Real
from typing import Any

import numpy as np
from formulaic.transforms import TRANSFORMS

from jaxordinal.errors import DataError, listing
from jaxordinal.model.model import MAX_DENSE_PARAMETERS
from jaxordinal.runtime.devices import check_memory

State = dict[str, Any]
Quantiles = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From shares, and values to leave out, to a column's quantiles. They are NaN if no value is left."""

# The argument that says how many columns a transform makes, or lists its knots.
_WIDTH_ARGUMENTS = ("df", "degree", "knots", "levels")
_MOST_TIED_VALUES = 64


def check_width(subject: str, width: float, n_rows: int, detail: str = "") -> None:
    """Refuse columns that are too many for a model or for the memory, before any is made."""
    if width > MAX_DENSE_PARAMETERS:
        raise DataError(
            f"{subject} would make {width:,} columns or more{detail}; the limit is {MAX_DENSE_PARAMETERS:,}. "
            "Merge levels, use fewer degrees of freedom, or make a large factor a random effect."
        )
    remedy = "Make a large factor a random effect, or stream the rows from Parquet."
    check_memory(f"{n_rows:,} rows of {width:,} columns", 2 * n_rows * width, remedy)


def checked_arguments(name: str, column: Any, *arguments: Any, **words: Any) -> State:
    """A call's arguments by name, with their defaults, apart from its column and formulaic's own."""
    call = inspect.signature(TRANSFORMS[name]).bind(column, *arguments, **words)
    call.apply_defaults()
    options = {key: value for key, value in list(call.arguments.items())[1:] if not key.startswith("_")}
    given = [options[key] for key in _WIDTH_ARGUMENTS if options.get(key) is not None]
    width = max((float(value) if isinstance(value, Real) else np.size(value) for value in given), default=1)
    check_width(f"{name}()", int(width), np.size(column))
    return options


def mend_knots(state: State, options: State, quantiles: Quantiles) -> None:
    """Make the knots that formulaic chose for a B-spline increase, which its recurrence assumes and does not check.

    A value that many rows share can be several quantiles at once. A knot on a boundary gives a
    column of zeros, and more equal knots than the degree give a jump. The quantiles are then taken
    without that value.
    """
    degree, lower, upper = options["degree"], state["lower_bound"], state["upper_bound"]
    inner = np.sort(state["knots"][degree + 1 : -degree - 1])
    if (outside := inner[(inner < lower) | (inner > upper)]).size:
        raise DataError(
            f"The knots {listing(outside)} lie outside the spline's range, {lower:g} to {upper:g}. Remove them, "
            "or widen the range with lower_bound= and upper_bound=."
        )
    tied = np.zeros(0)
    while options["knots"] is None:
        values, counts = np.unique(inner, return_counts=True)
        faulty = values[(values == lower) | (values == upper) | (counts > max(degree, 1))]
        if not faulty.size:
            break
        tied, shares = np.append(tied, faulty), np.linspace(0, 1, len(inner) + 2)[1:-1]
        inner = quantiles(shares, tied)
        if np.isnan(inner).any() or len(tied) > _MOST_TIED_VALUES:
            inner = lower + shares * (upper - lower)
            break
    state["knots"] = np.pad([lower, *inner, upper], degree, mode="edge").tolist()


def _counted(name: str) -> Callable[..., Any]:
    """formulaic's transform, which would make any number of columns that it is asked for."""

    @wraps(TRANSFORMS[name])
    def call(column: Any, *arguments: Any, **words: Any) -> Any:
        if not words.get("_state"):
            checked_arguments(name, column, *arguments, **_public(words))
        return TRANSFORMS[name](column, *arguments, **words)

    return call


@wraps(TRANSFORMS["bs"])
def _b_spline(column: Any, *arguments: Any, _state: State, **words: Any) -> Any:
    make_basis = partial(TRANSFORMS["bs"], column, *arguments, _state=_state, **words)
    if _state or isinstance(column, dict):
        return make_basis()
    options = checked_arguments("bs", column, *arguments, **_public(words))
    basis, chosen = make_basis(), _state["knots"]

    def quantiles(shares: np.ndarray, tied: np.ndarray) -> np.ndarray:
        x = np.asarray(column, float)
        rest = x[(x >= _state["lower_bound"]) & (x <= _state["upper_bound"]) & ~np.isin(x, tied)]
        return np.quantile(rest, shares) if rest.size else shares * np.nan

    mend_knots(_state, options, quantiles)
    return basis if _state["knots"] == chosen else make_basis()


def _public(words: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in words.items() if not key.startswith("_")}


BUILT_IN = {
    **{name: _counted(name) for name in ("cr", "cs", "cc", "poly", "hashed")},
    "bs": _b_spline,
    "exp10": partial(np.power, 10.0),  # formulaic's exp10 is the tenth power.
}
