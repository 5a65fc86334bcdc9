"""What a formula from a file may say. formulaic evaluates terms as Python, so anything else is refused first."""

import ast
from collections.abc import Collection, Iterable

import numpy as np
from formulaic.parser.types import Factor, Term
from formulaic.utils.code import sanitize_variable_names

from jaxordinal.errors import DataError
from jaxordinal.frames.formula.syntax import names_in

_STATEFUL = {"center", "scale", "standardize", "poly", "bs", "cr", "cs", "cc", "Q"}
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


def needed_objects(terms: Iterable[Term], variables: Collection[str], own: Collection[str]) -> list[str]:
    """The dotted names by which the terms use the caller's `own` objects.

    Raises:
        DataError: a term does more than arithmetic on the variables, with those objects and the fixed names.
    """
    found: list[str] = []
    for factor in dict.fromkeys(factor for term in terms for factor in term.factors):
        if factor.eval_method is Factor.EvalMethod.LOOKUP and factor.expr not in variables:
            raise DataError(f"The term {factor.expr!r} is not a variable of the fit.")
        if factor.eval_method is Factor.EvalMethod.PYTHON:
            # This is the very text that formulaic would run, so no second parser can read it differently.
            aliases: dict[str, str] = {}
            code = ast.parse(sanitize_variable_names(factor.expr, {}, aliases), mode="eval").body
            columns = {*variables, *(alias for alias, name in aliases.items() if name in variables)}
            _Vetting(factor.expr, columns, own, found).check(code, "`")
    return list(dict.fromkeys(found))


class _Vetting:
    def __init__(self, text: str, columns: Collection[str], own: Collection[str], found: list[str]) -> None:
        self._text, self._columns, self._own, self._found = text, columns, own, found

    def check(self, node: ast.AST, barred: str) -> None:
        """`barred` are the characters that a string may not hold here."""
        parts: list[ast.AST] = []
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
                if _dotted(function) not in _FIXED_NAMES - _STATEFUL:
                    barred += "\\'\""  # formulaic pastes a stateful call's text between quotes, and runs that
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
        name = _dotted(node)
        if name.partition(".")[0] in self._own:
            self._found.append(name)
            return True
        return name in _FIXED_NAMES

    def _refuse(self, node: ast.AST) -> None:
        raise DataError(
            f"The term {self._text} uses {ast.unparse(node)}, which a saved formula may not. Put that in a function "
            "of your own, and pass it to jo.load as functions=."
        )


def _dotted(node: ast.AST) -> str:
    """Such as np.log, or nothing for any other kind of expression."""
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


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
