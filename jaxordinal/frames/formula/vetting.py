"""What a formula from a file may say. Terms are run as Python, so anything else is refused first."""

import ast
from collections.abc import Collection, Iterable

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.frames.formula.adapter import Term, expression, factors_of, is_column
from jaxordinal.frames.formula.expressions import code_text, dotted_name, names_in
from jaxordinal.frames.formula.states import STATE_TYPES

_STATEFUL = {*STATE_TYPES, "Q"}
_NUMPY = {"where", "clip", "round", "isin", "digitize", "interp", "array", "pi", "e", "inf", "nan"}
_FIXED_NAMES = {
    *_STATEFUL,
    *("C", "I", "hashed", "log", "log2", "log10", "exp", "exp2", "exp10"),
    *("abs", "round", "bool", "float", "int", "str"),
    *("Treatment", "Sum", "Helmert", "Diff", "Poly"),
    *(f"contr.{name}" for name in ("treatment", "SAS", "sum", "helmert", "diff", "poly", "custom")),
    *(f"np.{name}" for name, member in vars(np).items() if name in _NUMPY or isinstance(member, np.ufunc)),
}
_METHODS = {"abs", "astype", "between", "clip", "isin", "round"}
_LARGEST_POWER = 1000


def needed_objects(terms: Iterable[Term], variables: Collection[str], callers: Collection[str]) -> list[str]:
    """The dotted names by which the terms use the caller's objects, whose names are `callers`.

    Raises:
        DataError: a term does more than arithmetic on the variables, with those objects and the fixed names.
    """
    found: list[str] = []
    for factor in factors_of(terms):
        if is_column(factor) and factor.expr not in variables:
            raise DataError(f"The term {factor.expr!r} is not a variable of the fit.")
        # This is the very tree that the adapter runs, so no second parser can read the code differently.
        _Vetting(factor.expr, variables, callers, found).check(expression(factor), "`")
    return list(dict.fromkeys(found))


class _Vetting:
    def __init__(self, text: str, columns: Collection[str], callers: Collection[str], found: list[str]) -> None:
        self._text, self._columns, self._callers, self._found = text, columns, callers, found

    def check(self, node: ast.expr, barred: str) -> None:
        """`barred` are the characters that a string may not hold here."""
        parts: list[ast.expr] = []
        match node:
            case ast.Constant(value) if not (isinstance(value, bytes) or set(barred) & set(str(value))):
                pass
            case ast.Name(name) if name in self._columns:
                pass
            case ast.Name() | ast.Attribute() if self._is_known(node):
                pass
            case ast.Call(function, arguments, words) if all(word.arg and word.arg[0] != "_" for word in words):
                parts = [*arguments, *(word.value for word in words)]
                if isinstance(function, ast.Attribute) and function.attr in _METHODS and not self._is_known(function):
                    parts.append(function.value)
                elif not self._is_known(function):
                    self._refuse(function)
                if dotted_name(function) not in _FIXED_NAMES - _STATEFUL:
                    # formulaic's own evaluator pastes a stateful call's text between quotes, and runs that.
                    # The adapter never calls it, so this is a second line of defence.
                    barred += "\\'\""
            case ast.BinOp(left, operator, right) if _is_arithmetic(left, operator, right):
                parts = [left, right]
            case ast.UnaryOp(_, operand):
                parts = [operand]
            case ast.Subscript(whole, key):
                parts = [whole, key]
            case ast.Slice(lower, upper, step):
                parts = [*filter(None, (lower, upper, step))]
            case ast.Compare(left, _, others):
                parts = [left, *others]
            case ast.List(items) | ast.Tuple(items):
                parts = [*items]
            case ast.Dict(keys, values) if all(keys):
                parts = [*filter(None, keys), *values]
            case _:
                self._refuse(node)
        for part in parts:
            self.check(part, barred)

    def _is_known(self, node: ast.AST) -> bool:
        name = dotted_name(node)
        if name.partition(".")[0] in self._callers:
            self._found.append(name)
            return True
        return name in _FIXED_NAMES

    def _refuse(self, node: ast.expr) -> None:
        raise DataError(
            f"The term {self._text} uses {code_text(node)}, which a saved formula may not. Put that in a function "
            "of your own, and pass it to jo.load as functions=."
        )


def _is_arithmetic(left: ast.expr, operator: ast.operator, right: ast.expr) -> bool:
    """Python would also repeat lists and text, and raise integers to any size."""
    for side in (left, right):
        if isinstance(side, ast.List | ast.Tuple) or isinstance(getattr(side, "value", 0), str):
            return False
    if isinstance(operator, ast.Pow) and not names_in(left):
        nested = any(isinstance(part, ast.Pow) for side in (left, right) for part in ast.walk(side))
        numbers = [part.value for part in ast.walk(right) if isinstance(part, ast.Constant)]
        return not nested and not any(isinstance(number, int) and number > _LARGEST_POWER for number in numbers)
    return not isinstance(operator, ast.LShift)
