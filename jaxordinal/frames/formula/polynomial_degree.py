"""Reading from a term's syntax whether it is a piecewise polynomial in a variable, and of what degree."""

import ast
from collections.abc import Container

from jaxordinal.frames.formula.adapter import Term, expression
from jaxordinal.frames.formula.expressions import functions_in, names_in

_AFFINE = {"I", "center", "scale", "standardize"}
_SPLINE_DEGREE_POSITION = 3


class _NotPolynomial(Exception):
    pass


def degree_in(term: Term, variable: str, context: Container[str]) -> tuple[int, bool] | None:
    """An upper bound on the degree, and whether there are knots. None if the syntax proves nothing.

    `context` names the caller's own objects, which may hide a known transform.
    """
    if any(name in context for factor in term.factors for name in functions_in(expression(factor))):
        return None
    splines: list[ast.Call] = []
    try:
        return sum(_degree(expression(factor), variable, splines) for factor in term.factors), bool(splines)
    except _NotPolynomial:
        return None


def _degree(node: ast.expr, variable: str, splines: list[ast.Call]) -> int:
    if variable not in names_in(node):
        return 0

    def of(part: ast.expr) -> int:
        return _degree(part, variable, splines)

    match node:
        case ast.Name():
            return 1
        case ast.UnaryOp(ast.USub() | ast.UAdd(), operand):
            return of(operand)
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return max(of(left), of(right))
        case ast.BinOp(left, ast.Mult(), right):
            return of(left) + of(right)
        case ast.BinOp(left, ast.Div(), right) if variable not in names_in(right):
            return of(left)
        case ast.BinOp(base, ast.Pow(), power) | ast.Call(ast.Attribute(ast.Name("np"), "power"), [base, power]):
            return of(base) * _whole_number(power)
        case ast.Call(ast.Attribute(ast.Name("np"), "square"), [base]):
            return 2 * of(base)
        case ast.Call(ast.Name(function), [first, *rest], keywords) if not any(
            variable in names_in(other) for other in (*rest, *keywords)
        ):
            if function in _AFFINE:
                return of(first)
            if function == "poly":
                return of(first) * _degree_argument(node, 1, default=1)
            if function in ("bs", "cr", "cs", "rcs") and isinstance(first, ast.Name):
                splines.append(node)
                return _degree_argument(node, _SPLINE_DEGREE_POSITION, default=3) if function == "bs" else 3
    raise _NotPolynomial


def _degree_argument(call: ast.Call, position: int, default: int) -> int:
    given = [*call.args[position : position + 1], *(word.value for word in call.keywords if word.arg == "degree")]
    return _whole_number(given[0]) if given else default


def _whole_number(node: ast.expr) -> int:
    match node:
        case ast.Constant(int() | float() as value) if 0 <= value <= 12 and value == int(value):
            return int(value)
    raise _NotPolynomial
