"""Running the Python inside a term, and handing each call of a stateful transform its state.

formulaic's own evaluator is not used. It files a state under a name that it makes up, at times at
random, gives none to the second of two equal calls, and runs nested calls once more without theirs.
"""

import ast
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.frames.formula.adapter.built_in import BUILT_IN, checked_arguments, from_stored, to_stored
from jaxordinal.frames.formula.expressions import calls_in, code_text, dotted_name, names_in
from jaxordinal.frames.formula.states import STATE_TYPES, Custom, States
from jaxordinal.frames.formula.transforms import Arguments

Values = Mapping[str, Any]
"""Decoded variables, all of one length."""
Function = Callable[..., Any]

# These are not identifiers, so they cannot clash with a name of the caller's.
_BIND, _NAMES = "<bind>", "<names>"


@dataclass
class UnlearnedCall(Exception):
    """A call of a built-in transform that has no state yet. It is raised to stop the code at that call."""

    text: str
    name: str
    column: Any
    arguments: Arguments


@dataclass(frozen=True)
class Runner:
    """Runs code among some names.

    Attributes:
        states: what each call has learned. A call that is not among them learns, and is added.
        may_learn: if false, such a call raises `UnlearnedCall` instead.
        spec, metadata: formulaic's, which a transform of the caller's may ask for.
    """

    names: Mapping[str, Any]
    states: States
    may_learn: bool = True
    spec: object = None
    metadata: object = None

    def run(self, node: ast.expr) -> Any:
        return eval(_compiled(node), {_BIND: self._bound, _NAMES: self.names}, self.names)

    def _bound(self, function: Function, name: str, text: str) -> Function:
        return partial(self._call, function, name, text) if _is_stateful(function) else function

    def _call(self, function: Function, name: str, text: str, /, *given: Any, **words: Any) -> Any:
        if not given and "data" not in words:
            raise TypeError(f"{name}() needs a column as its first argument")
        column, *positional = given or [words.pop("data")]  # A stateful transform may be given its column as data=.
        built_in = name in STATE_TYPES and function is BUILT_IN[name]
        is_new = text not in self.states
        if is_new and built_in and not self.may_learn:
            arguments = checked_arguments(name, column, positional, words)
            if not arguments.get("raw"):  # A raw polynomial has nothing to learn.
                raise UnlearnedCall(text, name, column, arguments)
        if built_in and not is_new:  # The state may come from a file, whose formula can ask for any degree.
            checked_arguments(name, (), positional, words)
        stored = {} if is_new else to_stored(self.states[text])
        protocol = {"_state": stored, "_metadata": self.metadata, "_spec": self.spec, "_context": self.names}
        result = function(column, *positional, **words, **protocol)
        if is_new and stored:
            self.states[text] = from_stored(name, stored) if built_in else Custom(stored)
        return result


def evaluate(node: ast.expr, values: Values, context: Mapping[str, Any], states: States | None = None) -> Any:
    """The value of some code on these rows, from which any transform that has no state learns afresh."""
    with np.errstate(all="ignore"):
        return Runner(_names(node, values, context), dict(states or {})).run(node)


def first_unlearned(node: ast.expr, values: Values, context: Mapping[str, Any], states: States) -> UnlearnedCall | None:
    """The first call that the code reaches which has no state, with the column that these rows give it."""
    try:
        with np.errstate(all="ignore"):
            Runner(_names(node, values, context), dict(states), may_learn=False).run(node)
    except UnlearnedCall as call:
        return call
    return None


def stateful_functions(node: ast.expr, context: Mapping[str, Any]) -> list[str]:
    """The dotted names of the functions that the code calls and that learn from the rows."""
    found = []
    for name in dict.fromkeys(dotted_name(call.func) for call in calls_in(node)):
        first, *attributes = name.split(".")
        function = context.get(first)
        for attribute in attributes:
            function = getattr(function, attribute, None)
        if _is_stateful(function) or (name in STATE_TYPES and name not in context):
            found.append(name)
    return found


def read_only(column: Any) -> Any:
    """A column may be the caller's own memory, which no term may change."""
    if not isinstance(column, np.ndarray):
        return column
    view = column.view()
    view.flags.writeable = False
    return view


def _names(node: ast.expr, values: Values, context: Mapping[str, Any]) -> dict[str, Any]:
    columns = {name: pd.Series(read_only(values[name]), copy=False) for name in names_in(node) if name in values}
    return {**BUILT_IN, **context, **columns}


def _is_stateful(function: object) -> bool:
    return bool(getattr(function, "__is_stateful_transform__", False))


@lru_cache(maxsize=4096)
def _compiled(node: ast.expr) -> CodeType:
    """Trees are themselves cached, so the same code is the same key."""
    tree = ast.Expression(_BindCalls().visit(deepcopy(node)))
    return compile(ast.fix_missing_locations(tree), "<term>", "eval")


class _BindCalls(ast.NodeTransformer):
    """Turns each f(x) into bind(f, "f", "f(x)")(x), because only the running code can tell whether f is stateful."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        labels = [ast.Constant(dotted_name(node.func)), ast.Constant(code_text(node))]
        self.generic_visit(node)
        node.func = ast.Call(ast.Name(_BIND, ast.Load()), [node.func, *labels], [])
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in ("True", "False", "None"):  # A column may have one of these names, which Python cannot compile.
            return ast.Subscript(ast.Name(_NAMES, ast.Load()), ast.Constant(node.id), ast.Load())
        return node
