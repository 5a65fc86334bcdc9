"""The state that the transforms would learn from a whole column, found in passes over its parts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.frames.formula.adapter import (
    Factor,
    Term,
    UnlearnedCall,
    Values,
    expression,
    factors_of,
    first_unlearned,
    learned_state,
    spline_columns,
    stateful_functions,
)
from jaxordinal.frames.formula.expressions import names_in
from jaxordinal.frames.formula.restricted_spline import chosen_knots
from jaxordinal.frames.formula.states import (
    STATE_TYPES,
    BSpline,
    CubicSpline,
    Recurrence,
    Standardization,
    State,
    States,
)
from jaxordinal.frames.formula.transforms import Arguments, mended_knots
from jaxordinal.model.moments import Moments

Reduce = Callable[[Callable[[np.ndarray], Any], Callable[[Any, Any], Any]], Any]
"""A pass over one column: it measures each part with its first argument, and combines the results with its second."""
MAX_DISTINCT_VALUES = 2**20
_SIGN = np.uint64(1 << 63)


def settle_transforms(
    terms: Sequence[Term], context: Mapping[str, Any], some: Values, reduce_values: Callable[..., Any]
) -> States:
    """The state of every transform. `reduce_values(names, measure, combine)` passes over all the rows.

    An inner call is settled before the call around it, whose column depends on it.
    """
    states: States = {}
    for factor in factors_of(terms):
        node = expression(factor)
        stateful = stateful_functions(node, context)
        if odd := [name for name in stateful if name not in STATE_TYPES or name in context]:
            raise DataError(f"{odd[0]}() depends on all the rows, and cannot stream. Compute that column beforehand.")
        reduce = partial(_over, partial(reduce_values, names_in(node)), partial(_column, factor, context, states))
        while stateful and (call := _next_call(factor, context, states, some)):
            rule = _restricted_spline if call.name == "rcs" else _RULES[STATE_TYPES[call.name]]
            try:
                with np.errstate(all="ignore"):
                    states[call.text] = rule(call.name, call.arguments, reduce)
            except DataError:
                raise
            except (ValueError, TypeError) as error:
                raise DataError(f"{factor.expr} cannot be evaluated: {error}") from error
    return states


def _over(reduce: Callable[..., Any], column: Callable[[Values], np.ndarray], measure: Any, combine: Any) -> Any:
    return reduce(lambda values: measure(column(values)), combine)


def _next_call(factor: Factor, context: Mapping[str, Any], states: States, values: Values) -> UnlearnedCall | None:
    try:
        return first_unlearned(expression(factor), values, context, states)
    except DataError:
        raise
    except Exception as error:  # The user's own code may raise anything.
        raise DataError(f"{factor.expr} cannot be evaluated: {error}") from error


def _column(factor: Factor, context: Mapping[str, Any], states: States, values: Values) -> np.ndarray:
    """What these rows give to the first call that has no state."""
    call = _next_call(factor, context, states, values)
    column = np.asarray(call and call.column)
    if column.ndim != 1 or column.dtype.kind not in "biuf" or not np.isfinite(column).all():
        raise DataError(f"To stream, the transforms of {factor.expr} must each be given one column of finite numbers.")
    return column.astype(float, copy=False)


def _standardizing(name: str, options: Arguments, reduce: Reduce) -> State:
    count, (mean,), (variance,) = reduce(lambda column: Moments.of([column]), Moments.joined)
    # Each option is a number to use, or a truth value that says whether to learn one.
    centre, scale = options.get("center", True), options.get("scale", options.get("rescale", False))
    if isinstance(centre, bool):
        centre = mean if centre else None
    if isinstance(scale, bool):
        mean_square = variance + (mean - (centre or 0)) ** 2
        scale = np.sqrt(mean_square * count / (count - options.get("ddof", 1))) if scale else None
    return Standardization(centre, scale)


def _orthogonal(name: str, options: Arguments, reduce: Reduce) -> State:
    """Stieltjes' recurrence: one pass gives a polynomial's norm, and the centre that the next one needs."""
    centres: list[float] = []
    norms: list[float] = []

    def sums(x: np.ndarray) -> np.ndarray:
        earlier, latest = np.zeros_like(x), np.ones_like(x)
        for k, centre in enumerate(centres):
            ratio = norms[k] / norms[k - 1] if k else 0
            earlier, latest = latest, (x - centre) * latest - ratio * earlier
        return np.array([np.square(latest).sum(), (x * np.square(latest)).sum()])

    for _ in range(options["degree"] + 1):
        norm, moment = reduce(sums, add)
        norms.append(norm)
        centres.append(moment / norm)
    return Recurrence(centres[:-1], norms)


def _b_spline(name: str, options: Arguments, reduce: Reduce) -> State:
    """The transform learns from the exact quantiles, which as a column have themselves as quantiles."""
    inner = max(options["df"] - options["degree"] - options["include_intercept"], 0) if options["df"] else 0
    trimmed = _inside(options, reduce) if options["extrapolation"] in ("clip", "na", "zero") else reduce
    spline = learned_state(name, _quantiles(trimmed, np.linspace(0, 1, inner + 2)), options)
    assert isinstance(spline, BSpline)

    def quantiles(shares: np.ndarray, tied: np.ndarray) -> np.ndarray:
        rest = _filtered(_inside(options, reduce), lambda x: ~np.isin(x, tied))
        return _quantiles(rest, shares) if rest(len, add) else shares * np.nan

    return mended_knots(spline, options, quantiles)


def _cubic_spline(name: str, options: Arguments, reduce: Reduce) -> State:
    def distinct(*parts: np.ndarray) -> np.ndarray:
        values = np.unique(np.concatenate(parts))
        if options["df"] is not None and len(values) > MAX_DISTINCT_VALUES:
            raise DataError(
                f"{name}(df=...) puts its knots among the distinct values, and over {MAX_DISTINCT_VALUES:,} of them "
                "cannot stream. Give it knots=, or use bs()."
            )
        return values if options["df"] is not None else values[[0, -1]]

    spline = learned_state(name, reduce(distinct, distinct), options)
    assert isinstance(spline, CubicSpline)
    if not isinstance(options["constraints"], str):
        return spline
    # The constraint "center" is the mean of the unconstrained basis over all the rows.
    free = replace(spline, constraints=None)
    extended = {**options, "extrapolation": options["extrapolation"].replace("zero", "extend")}

    def sums(x: np.ndarray) -> np.ndarray:
        return np.array([len(x), *(column.sum() for column in spline_columns(name, x, extended, free))])

    count, *totals = reduce(sums, add)
    return replace(spline, constraints=np.array([totals]) / count)


def _restricted_spline(name: str, options: Arguments, reduce: Reduce) -> State:
    def joined(*parts: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        values, codes = np.unique(np.concatenate([values for values, _ in parts]), return_inverse=True)
        if len(values) > MAX_DISTINCT_VALUES:
            raise DataError(f"rcs() cannot place knots among over {MAX_DISTINCT_VALUES:,} streamed values. List them.")
        return values, np.bincount(codes, np.concatenate([counts for _, counts in parts])).astype(int)

    are_listed = np.ndim(options["knots"]) > 0
    tally = (np.zeros(0),) * 2 if are_listed else reduce(partial(np.unique, return_counts=True), joined)
    return CubicSpline(chosen_knots(options["knots"], *tally), None)


def _inside(options: Arguments, reduce: Reduce) -> Reduce:
    lower, upper = (options[key] if options[key] is not None else end for key, end in _BOUNDS.items())
    return _filtered(reduce, lambda x: (x >= lower) & (x <= upper))


def _filtered(reduce: Reduce, keep: Callable[[np.ndarray], np.ndarray]) -> Reduce:
    return lambda measure, combine: reduce(lambda x: measure(x[keep(x)]), combine)


def _quantiles(reduce: Reduce, shares: np.ndarray) -> np.ndarray:
    """As `np.quantile` gives them. Four passes fix 16 bits each of the order statistics that it needs."""

    def histograms(prefixes: Iterable[int], shift: int, x: np.ndarray) -> np.ndarray:
        bits = np.ascontiguousarray(x).view(np.uint64)
        keys = np.where(bits & _SIGN, ~bits, bits | _SIGN) >> np.uint64(shift)  # These sort as the numbers do.
        digits, heads = (keys & np.uint64(0xFFFF)).astype(np.intp), keys >> np.uint64(16)
        return np.array([np.bincount(digits[heads == prefix], minlength=2**16) for prefix in prefixes])

    found = np.zeros(2 * len(shares), np.uint64)
    for shift in (48, 32, 16, 0):
        prefixes, prefix_of = np.unique(found, return_inverse=True)
        running = reduce(partial(histograms, prefixes, shift), add).cumsum(1)[prefix_of]
        if shift == 48:
            places = shares * (running[0, -1] - 1)
            ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
        digits = (running <= ranks[:, None]).sum(1)
        ranks -= np.where(digits > 0, running[np.arange(len(ranks)), digits - 1], 0)
        found = found << np.uint64(16) | digits.astype(np.uint64)
    below, above = np.where(found & _SIGN, found ^ _SIGN, ~found).view(float).reshape(2, -1)
    return below + (above - below) * (places % 1)


_BOUNDS = {"lower_bound": -np.inf, "upper_bound": np.inf}
_RULES = {Standardization: _standardizing, Recurrence: _orthogonal, BSpline: _b_spline, CubicSpline: _cubic_spline}
