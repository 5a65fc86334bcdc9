"""The transforms that a formula may call, and the translation of their state to and from formulaic's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, wraps
from typing import Any

import numpy as np
from formulaic import FactorValues
from formulaic.transforms import TRANSFORMS

from jaxordinal.errors import DataError
from jaxordinal.frames.formula.restricted_spline import chosen_knots, spline_basis
from jaxordinal.frames.formula.states import (
    STATE_TYPES,
    BSpline,
    ByColumn,
    CubicSpline,
    Custom,
    Recurrence,
    Standardization,
    State,
)
from jaxordinal.frames.formula.transforms import Arguments, check_arguments, mended_knots

Stored = dict[Any, Any]
"""A transform's state in formulaic's own form."""

_STORED_KEYS = {
    Standardization: {"ddof", "center", "scale"},
    Recurrence: {"alpha", "norms2"},
    BSpline: {"lower_bound", "upper_bound", "knots"},
    CubicSpline: {"lower_bound", "upper_bound", "knots", "constraints", "cyclic"},
}


def from_stored(name: str, stored: Stored) -> State:
    """What the built-in transform of this name has learned."""
    kind = STATE_TYPES[name]
    if stored.keys() != _STORED_KEYS[kind]:
        return ByColumn({key: from_stored(name, part) for key, part in stored.items()})
    if kind is Standardization:
        return Standardization(stored["center"], stored["scale"])
    if kind is Recurrence:
        centres, norms = ([float(stored[key][k]) for k in sorted(stored[key])] for key in ("alpha", "norms2"))
        return Recurrence(centres, norms)
    knots = [float(knot) for knot in stored["knots"]]
    return BSpline(knots) if kind is BSpline else CubicSpline(knots, stored["constraints"])


def to_stored(state: State) -> Stored:
    """formulaic takes what this leaves out, "ddof" and "cyclic", from the call's arguments."""
    match state:
        case Standardization(centre, scale):
            return {"center": centre, "scale": scale}
        case Recurrence(centres, squared_norms):
            return {"alpha": dict(enumerate(centres)), "norms2": dict(enumerate(squared_norms))}
        case BSpline(knots):
            return {"lower_bound": knots[0], "upper_bound": knots[-1], "knots": knots}
        case CubicSpline(knots, constraints):
            return {"lower_bound": knots[0], "upper_bound": knots[-1], "knots": knots, "constraints": constraints}
        case ByColumn(columns):
            return {key: to_stored(part) for key, part in columns.items()}
        case Custom(stored):
            return stored


def learned_state(name: str, column: np.ndarray, arguments: Arguments) -> State:
    """What a built-in transform learns from a column. A B-spline's knots are not yet mended."""
    stored: Stored = {}
    TRANSFORMS[name](column, **arguments, _state=stored)
    return from_stored(name, stored)


def spline_columns(name: str, column: np.ndarray, arguments: Arguments, state: State) -> list[np.ndarray]:
    return list(TRANSFORMS[name](column, **arguments, _state=to_stored(state)).values())


def is_built_in(name: str, function: object) -> bool:
    """Whether an object of the caller's is only the transform of that name, which they have imported."""
    return name in TRANSFORMS and function is TRANSFORMS[name]


def checked_arguments(name: str, column: Any, positional: Sequence[Any], words: Mapping[str, Any]) -> Arguments:
    """A call's arguments by name, which must not ask for too many columns."""
    call = _signature(name).bind(column, *positional, **{key: words[key] for key in words if not key.startswith("_")})
    call.apply_defaults()
    _, *after_column = call.arguments.items()
    arguments = {key: value for key, value in after_column if not key.startswith("_")}
    check_arguments(name, arguments, np.size(column))
    return arguments


@cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(_restricted_spline if name == "rcs" else TRANSFORMS[name])


def _limited(name: str) -> Callable[..., Any]:
    """formulaic's transform would make any number of columns that it is asked for, so this counts them first."""

    @wraps(TRANSFORMS[name])
    def call(column: Any, *positional: Any, **words: Any) -> Any:
        if not words.get("_state"):
            checked_arguments(name, column, positional, words)
        return TRANSFORMS[name](column, *positional, **words)

    return call


@wraps(TRANSFORMS["bs"])
def _b_spline(column: Any, *positional: Any, _state: Stored, **words: Any) -> Any:
    """formulaic's bs, with knots that increase."""
    make_basis = partial(TRANSFORMS["bs"], column, *positional, _state=_state, **words)
    if _state or isinstance(column, dict):
        return make_basis()
    arguments = checked_arguments("bs", column, positional, words)
    basis, chosen = make_basis(), BSpline(_state["knots"])

    def quantiles(shares: np.ndarray, tied: np.ndarray) -> np.ndarray:
        x = np.asarray(column, float)
        rest = x[(x >= chosen.knots[0]) & (x <= chosen.knots[-1]) & ~np.isin(x, tied)]
        return np.quantile(rest, shares) if rest.size else shares * np.nan

    mended = mended_knots(chosen, arguments, quantiles)
    _state.update(to_stored(mended))
    return basis if mended == chosen else make_basis()


def _restricted_spline(
    x: Any, knots: Any = 5, *, _state: Any = None, _metadata: Any = None, _spec: Any = None, _context: Any = None
) -> Any:
    if (column := np.asarray(x, float)).ndim != 1:
        raise DataError("rcs() takes one column of numbers.")
    if not _state:
        check_arguments("rcs", {"df": knots, "knots": knots}, column.size)
        found = chosen_knots(knots, *np.unique(column[np.isfinite(column)], return_counts=True))
        _state.update(to_stored(CubicSpline(found, None)), cyclic=False)
    columns = dict(enumerate(spline_basis(column, _state["knots"]), 1))
    return FactorValues(columns, kind="numerical", spans_intercept=False, encoded=False)


_restricted_spline.__is_stateful_transform__ = True  # type: ignore[attr-defined]
_restricted_spline.__qualname__ = "rcs"  # Python's messages about a wrong argument use this name.


def _hashed(column: Any, *positional: Any, **words: Any) -> Any:
    """formulaic's hashed fails on no rows, which are all that a fit has while it is loaded."""
    checked_arguments("hashed", column, positional, words)
    if np.size(column):
        return TRANSFORMS["hashed"](column, *positional, **words)
    one_row = TRANSFORMS["hashed"]([""], *positional, **words)
    return FactorValues(np.zeros(0, int), metadata=one_row.__formulaic_metadata__)


BUILT_IN: dict[str, Any] = {
    **TRANSFORMS,
    **{name: _limited(name) for name in ("C", "cr", "cs", "cc", "poly")},
    "hashed": _hashed,
    "bs": _b_spline,
    "rcs": _restricted_spline,
    "exp10": partial(np.power, 10.0),  # formulaic's exp10 is the tenth power.
}
BUILT_IN_NAMES = frozenset(BUILT_IN)
