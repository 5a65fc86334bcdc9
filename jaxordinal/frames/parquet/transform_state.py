"""The state that formulaic's transforms would learn from a whole column, found in passes over its parts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any

import numpy as np
import pandas as pd
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_eval

from jaxordinal.errors import DataError
from jaxordinal.frames.formula.adapter import Values, read_only
from jaxordinal.frames.formula.syntax import expression, functions_in, names_in
from jaxordinal.frames.formula.transforms import BUILT_IN, State, checked_arguments, mend_knots
from jaxordinal.model.moments import Moments

Reduce = Callable[[Callable[[np.ndarray], Any], Callable[[Any, Any], Any]], Any]  # over the parts of one column
MAX_DISTINCT_VALUES = 2**20
_SIGN = np.uint64(1 << 63)


@dataclass
class _Unsettled(Exception):
    """The first call of an expression that has no state yet."""

    name: str
    column: Any
    options: dict[str, Any]
    state: State


def settle_transforms(
    terms: Sequence[Term], context: Mapping[str, Any], some: Values, reduce_values: Callable[..., Any]
) -> dict[str, State]:
    """The state of every transform, by its code. `reduce_values(names, measure, combine)` passes over all rows."""
    states: dict[str, State] = {}
    for factor in dict.fromkeys(factor for term in terms for factor in term.factors):
        node = expression(factor)
        known = {**TRANSFORMS, **BUILT_IN, **context}
        stateful = [
            name for name in functions_in(node) - {"Q"} if hasattr(known.get(name), "__is_stateful_transform__")
        ]
        if odd := [name for name in stateful if name not in _RULES or name in context]:
            raise DataError(f"{odd[0]}() depends on all the rows, and cannot stream. Compute that column beforehand.")
        known |= {name: _waiting(name) for name in stateful}
        reduce = partial(_over, partial(reduce_values, names_in(node)), partial(_column, factor, known, states))
        while stateful and (call := _first_unsettled(factor, known, states, some)):
            try:
                with np.errstate(all="ignore"):
                    call.state.update(_RULES[call.name](call.name, call.options, reduce))
            except DataError:
                raise
            except (ValueError, TypeError) as error:
                raise DataError(f"{factor.expr} cannot be evaluated: {error}") from error
    return {code: state for code, state in states.items() if state}


def _over(reduce: Callable[..., Any], column: Callable[[Values], np.ndarray], measure: Any, combine: Any) -> Any:
    return reduce(lambda values: measure(column(values)), combine)


def _waiting(name: str) -> Callable[..., Any]:
    transform = TRANSFORMS[name]

    def call(
        column: Any, *arguments: Any, _state: State, _context: Any, _metadata: Any, _spec: Any, **words: Any
    ) -> Any:
        options = checked_arguments(name, column, *arguments, **words)
        if not _state and not options.get("raw"):
            raise _Unsettled(name, column, options, _state)
        return transform(column, *arguments, _state=_state, **words)

    call.__is_stateful_transform__ = True  # type: ignore[attr-defined]
    return call


def _first_unsettled(factor: Factor, known: Mapping[str, Any], states: dict[str, State], values: Values) -> Any:
    columns = {name: pd.Series(read_only(column), copy=False) for name, column in values.items()}
    try:
        with np.errstate(all="ignore"):
            stateful_eval(factor.expr, {**known, **columns}, None, states, None)
    except _Unsettled as call:
        return call
    except DataError:
        raise
    except Exception as error:  # the user's own code
        raise DataError(f"{factor.expr} cannot be evaluated: {error}") from error
    return None


def _column(factor: Factor, known: Mapping[str, Any], states: dict[str, State], values: Values) -> np.ndarray:
    column = np.asarray(_first_unsettled(factor, known, states, values).column)
    if column.ndim != 1 or column.dtype.kind not in "biuf" or not np.isfinite(column).all():
        raise DataError(f"To stream, the transforms of {factor.expr} must each be given one column of finite numbers.")
    return column.astype(float, copy=False)


def _standardizing(name: str, options: State, reduce: Reduce) -> State:
    count, (mean,), (variance,) = reduce(lambda column: Moments.of([column]), Moments.joined)
    centre, scale = options.get("center", True), options.get("scale", options.get("rescale", False))
    centre = (mean if centre else None) if isinstance(centre, bool) else centre
    ddof = options.get("ddof", 1)
    deviation = np.sqrt((variance + (mean - (centre or 0)) ** 2) * count / (count - ddof))
    return {
        "ddof": ddof,
        "center": centre,
        "scale": (deviation if scale else None) if isinstance(scale, bool) else scale,
    }


def _orthogonal(name: str, options: State, reduce: Reduce) -> State:
    """Stieltjes' recurrence: one pass gives a polynomial's norm, and what the next one needs."""
    alpha: dict[int, float] = {}
    norms: dict[int, float] = {}

    def sums(x: np.ndarray) -> np.ndarray:
        earlier, latest = np.zeros_like(x), np.ones_like(x)
        for k, centre in alpha.items():
            earlier, latest = latest, (x - centre) * latest - norms[k] / norms.get(k - 1, 1) * earlier
        return np.array([np.square(latest).sum(), (x * np.square(latest)).sum()])

    for degree in range(options["degree"] + 1):
        norms[degree], moment = reduce(sums, add)
        alpha[degree] = moment / norms[degree]
    return {"alpha": alpha, "norms2": norms}


def _b_spline(name: str, options: State, reduce: Reduce) -> State:
    """formulaic learns from the exact quantiles, which as a column have themselves as quantiles."""
    inner = max(options["df"] - options["degree"] - options["include_intercept"], 0) if options["df"] else 0
    trimmed = _inside(options, reduce) if options["extrapolation"] in ("clip", "na", "zero") else reduce
    state = _learned(name, options, _quantiles(trimmed, np.linspace(0, 1, inner + 2)))

    def quantiles(shares: np.ndarray, tied: np.ndarray) -> np.ndarray:
        rest = _filtered(_inside(options, reduce), lambda x: ~np.isin(x, tied))
        return _quantiles(rest, shares) if rest(len, add) else shares * np.nan

    mend_knots(state, options, quantiles)
    return state


def _cubic_spline(name: str, options: State, reduce: Reduce) -> State:
    def distinct(*parts: np.ndarray) -> np.ndarray:
        values = np.unique(np.concatenate(parts))
        if options["df"] is not None and len(values) > MAX_DISTINCT_VALUES:
            raise DataError(
                f"{name}(df=...) puts its knots among the distinct values, and over {MAX_DISTINCT_VALUES:,} of them "
                "cannot stream. Give it knots=, or use bs()."
            )
        return values if options["df"] is not None else values[[0, -1]]

    state = _learned(name, options, reduce(distinct, distinct))
    if isinstance(options["constraints"], str):  # "center": the mean of the free basis
        free = options | {"extrapolation": options["extrapolation"].replace("zero", "extend")}

        def sums(x: np.ndarray) -> np.ndarray:
            basis = TRANSFORMS[name](x, **free, _state=state | {"constraints": None})
            return np.array([len(x), *(column.sum() for column in basis.values())])

        totals = reduce(sums, add)
        state["constraints"] = totals[None, 1:] / totals[0]
    return state


def _learned(name: str, options: State, column: np.ndarray) -> State:
    state: State = {}
    TRANSFORMS[name](column, **options, _state=state)
    return state


def _inside(options: State, reduce: Reduce) -> Reduce:
    lower, upper = (options[key] if options[key] is not None else end for key, end in _BOUNDS.items())
    return _filtered(reduce, lambda x: (x >= lower) & (x <= upper))


def _filtered(reduce: Reduce, keep: Callable[[np.ndarray], np.ndarray]) -> Reduce:
    return lambda measure, combine: reduce(lambda x: measure(x[keep(x)]), combine)


def _quantiles(reduce: Reduce, shares: np.ndarray) -> np.ndarray:
    """As `np.quantile` gives them. Four passes fix 16 bits each of the order statistics that it needs."""

    def histograms(prefixes: Iterable[int], shift: int, x: np.ndarray) -> np.ndarray:
        bits = np.ascontiguousarray(x).view(np.uint64)
        keys = np.where(bits & _SIGN, ~bits, bits | _SIGN) >> np.uint64(shift)  # in the numbers' order
        digits, heads = (keys & np.uint64(0xFFFF)).astype(np.intp), keys >> np.uint64(16)
        return np.array([np.bincount(digits[heads == prefix], minlength=2**16) for prefix in prefixes])

    found = np.zeros(2 * len(shares), np.uint64)
    for shift in (48, 32, 16, 0):
        prefixes, own = np.unique(found, return_inverse=True)
        running = reduce(partial(histograms, prefixes, shift), add).cumsum(1)[own]
        if shift == 48:
            places = shares * (running[0, -1] - 1)
            ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
        digits = (running <= ranks[:, None]).sum(1)
        ranks -= np.where(digits > 0, running[np.arange(len(ranks)), digits - 1], 0)
        found = found << np.uint64(16) | digits.astype(np.uint64)
    below, above = np.where(found & _SIGN, found ^ _SIGN, ~found).view(float).reshape(2, -1)
    return below + (above - below) * (places % 1)


_BOUNDS = {"lower_bound": -np.inf, "upper_bound": np.inf}
_RULES = {
    **dict.fromkeys(("center", "scale", "standardize"), _standardizing),
    **dict.fromkeys(("cr", "cs", "cc"), _cubic_spline),
    "poly": _orthogonal,
    "bs": _b_spline,
}
