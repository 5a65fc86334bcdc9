"""The states of a formula's transforms as plain data, and back. Every kind and key here is part of the file format."""

import ast
import re
from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.frames.formula.adapter import Term, expression, factors_of
from jaxordinal.frames.formula.expressions import calls_in, code_text, dotted_name, parse_code
from jaxordinal.frames.formula.states import (
    STATE_TYPES,
    BSpline,
    ByColumn,
    CubicSpline,
    Custom,
    Recurrence,
    Standardization,
    State,
    States,
)

Entry = dict[str, Any]
"""One state as the file holds it."""


def described_states(states: States) -> dict[str, Entry]:
    """The entries are sorted, so that a fit always gives the same file."""
    return {text: _described(states[text]) for text in sorted(states)}


def read_states(saved: Mapping[str, Entry], terms: Iterable[Term], callers: Collection[str]) -> States:
    """Each state, which must be sound and suit a call of the terms. `callers` names the caller's own objects."""
    calls = [call for factor in factors_of(terms) for call in calls_in(expression(factor))]
    functions = {code_text(call): dotted_name(call.func) for call in calls}
    states = {}
    for written, entry in saved.items():
        text = code_text(parse_code(written))  # Another release of Python may spell the same code differently.
        if text not in functions:
            raise DataError(f"It holds the state of {written}, which its formula does not call.")
        expected = Custom if _is_callers(functions[text], callers) else STATE_TYPES.get(functions[text])
        states[text] = _state(text, entry, expected)
    return states


def states_from_version_1(
    saved: Mapping[str, Any], variables: Collection[str], constants: Collection[str], functions: Collection[str]
) -> dict[str, Entry]:
    """Version 1 holds states as formulaic 1.2 kept them. Those keys are fixed now, whatever formulaic becomes."""
    # In the text of a call, each quoted name had become an identifier, such as dose__mg_ for `dose (mg)`.
    aliases = {re.sub(r"^(?=\d)|\W", "_", name): name for name in variables}
    aliases |= {name: name for name in (*variables, *constants, *functions)}
    entries = {}
    for text, stored in saved.items():
        call = deepcopy(parse_code(text))
        if not stored or not isinstance(call, ast.Call):  # Q() and raw polynomials have empty states.
            continue
        for part in ast.walk(call):
            if isinstance(part, ast.Name):
                part.id = aliases.get(part.id, part.id)
        function = dotted_name(call.func)
        state = Custom(stored) if _is_callers(function, functions) else _state_in_version_1(stored)
        entries[code_text(call)] = _described(state)
    return entries


def _state_in_version_1(stored: dict[Any, Any]) -> State:
    match stored:
        case {"ddof": _, "center": centre, "scale": scale}:
            return Standardization(centre, scale)
        case {"alpha": alpha, "norms2": norms} if 0 in norms:
            degree = len(norms) - 1  # A streamed fit has one more alpha than its degree needs.
            return Recurrence([alpha[k] for k in range(degree)], [norms[k] for k in range(degree + 1)])
        case {"knots": list(knots), "constraints": constraints}:
            return CubicSpline(knots, constraints)
        case {"knots": list(knots)}:
            return BSpline(knots)
    return ByColumn({key: _state_in_version_1(part) for key, part in stored.items()})


def _described(state: State) -> Entry:
    match state:
        case Standardization(centre, scale):
            return {"kind": "standardization", "centre": centre, "scale": scale}
        case Recurrence(centres, squared_norms):
            return {"kind": "polynomial", "centres": centres, "squared_norms": squared_norms}
        case BSpline(knots):
            return {"kind": "b_spline", "knots": knots}
        case CubicSpline(knots, constraints):
            return {"kind": "cubic_spline", "knots": knots, "constraints": constraints}
        case ByColumn(columns):
            return {"kind": "by_column", "columns": {key: _described(part) for key, part in columns.items()}}
        case Custom(stored):
            return {"kind": "custom", "stored": stored}


def _state(text: str, entry: Entry, expected: type[State] | None) -> State:
    state: State | None = None
    match entry:
        case {"kind": "standardization", "centre": centre, "scale": scale}:
            if (centre is None or _is_finite(centre)) and (scale is None or (_is_finite(scale) and np.all(scale))):
                state = Standardization(centre, scale)
        case {"kind": "polynomial", "centres": centres, "squared_norms": norms}:
            if (
                _is_number_list(centres)
                and _is_number_list(norms)
                and len(norms) == len(centres) + 1
                and min(norms) > 0
            ):
                state = Recurrence(centres, norms)
        case {"kind": "b_spline", "knots": knots}:
            # Release 0.1.0 fitted inner knots in any order, and its fits must predict as they did.
            if _is_number_list(knots) and len(knots) > 1 and knots[0] < knots[-1]:
                state = BSpline(knots)
        case {"kind": "cubic_spline", "knots": knots, "constraints": constraints}:
            increasing = _is_number_list(knots) and len(knots) > 1 and (np.diff(knots) > 0).all()
            if increasing and (constraints is None or _constrains(constraints, len(knots))):
                state = CubicSpline(knots, constraints)
        case {"kind": "by_column", "columns": dict(columns)} if columns and expected is not Custom:
            return ByColumn({key: _state(text, part, expected) for key, part in columns.items()})
        case {"kind": "custom", "stored": dict(stored)}:
            state = Custom(stored)
    if state is None or type(state) is not expected:
        raise DataError(f"Its state of {text} is not one that this transform can have.")
    return state


def _is_callers(function: str, callers: Collection[str]) -> bool:
    return function.partition(".")[0] in callers


def _is_finite(value: object) -> bool:
    """Whether a value is a finite number, or an array of them."""
    return isinstance(value, int | float | np.ndarray) and bool(np.isfinite(value).all())


def _is_number_list(value: object) -> bool:
    return isinstance(value, list) and all(type(item) in (int, float) and _is_finite(item) for item in value)


def _constrains(matrix: object, n_knots: int) -> bool:
    """A cyclic spline has the same value at its first and last knot, and so one column fewer."""
    return isinstance(matrix, np.ndarray) and matrix.shape[1:] in ((n_knots,), (n_knots - 1,)) and _is_finite(matrix)
