"""The Python inside a term, rewritten in the few operations that the prover can bound.

Every value is a vector with an entry for each of its columns, and a truth value is 0 or 1.
"""

import ast
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from itertools import pairwise, permutations
from typing import Any

import numpy as np

from jaxordinal.frames.domains.splines import spline_function
from jaxordinal.frames.formula.adapter import evaluate
from jaxordinal.frames.formula.encoding import Environment
from jaxordinal.frames.formula.expressions import code_text, dotted_name, names_in
from jaxordinal.frames.formula.states import BSpline, ByColumn, CubicSpline, Recurrence, Standardization
from jaxordinal.validity.surfaces import Basis


class Opaque(Exception):
    """Some code has no translation."""


def _minimum(xp: Any, first: Any, second: Any) -> Any:
    return -xp.maximum(-first, -second)


def _divide(xp: Any, first: Any, second: Any) -> Any:
    return first * xp.power(second, -1)


def _equal(xp: Any, first: Any, second: Any) -> Any:
    return 1.0 * xp.greater_equal(first, second) * xp.greater_equal(second, first)


_PLAIN = ("exp", "log", "log1p", "sqrt", "abs", "tanh", "arctan", "sin", "cos", "floor", "maximum")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(lambda name, xp, *values: getattr(xp, name)(*values), name) for name in _PLAIN},
    **dict.fromkeys(("absolute", "fabs"), lambda xp, x: xp.abs(x)),
    **dict.fromkeys(("I", "positive"), lambda xp, x: x),
    **dict.fromkeys(("multiply", "logical_and"), lambda xp, a, b: a * b),
    **dict.fromkeys(("divide", "true_divide"), _divide),
    **dict.fromkeys(("fmax", "logical_or"), lambda xp, a, b: xp.maximum(a, b)),
    **dict.fromkeys(("minimum", "fmin"), _minimum),
    "add": lambda xp, a, b: a + b,
    "subtract": lambda xp, a, b: a - b,
    "negative": lambda xp, x: -x,
    "logical_not": lambda xp, x: 1.0 * xp.greater(0.5, xp.abs(x)),
    "square": lambda xp, x: xp.power(x, 2),
    "reciprocal": lambda xp, x: xp.power(x, -1),
    "cbrt": lambda xp, x: xp.power(xp.maximum(x, 0), 1 / 3) - xp.power(xp.maximum(-x, 0), 1 / 3),
    "power": lambda xp, a, b: xp.exp(b * xp.log(a)),
    "hypot": lambda xp, a, b: xp.sqrt(xp.power(a, 2) + xp.power(b, 2)),
    "log2": lambda xp, x: xp.log(x) * (1 / np.log(2)),
    "log10": lambda xp, x: xp.log(x) * (1 / np.log(10)),
    "exp2": lambda xp, x: xp.exp(x * np.log(2)),
    "exp10": lambda xp, x: xp.exp(x * np.log(10)),
    "expm1": lambda xp, x: xp.exp(x) - 1,
    "sinh": lambda xp, x: (xp.exp(x) - xp.exp(-x)) * 0.5,
    "cosh": lambda xp, x: (xp.exp(x) + xp.exp(-x)) * 0.5,
    "arcsinh": lambda xp, x: _arcsinh(xp, xp.maximum(x, 0)) - _arcsinh(xp, xp.maximum(-x, 0)),
    "ceil": lambda xp, x: -xp.floor(-x),
    "sign": lambda xp, x: 1.0 * xp.greater(x, 0) - xp.greater(0, x),
    "floor_divide": lambda xp, a, b: xp.floor(_divide(xp, a, b)),
    "remainder": lambda xp, a, b: a - b * xp.floor(_divide(xp, a, b)),
    "greater": lambda xp, a, b: 1.0 * xp.greater(a, b),
    "greater_equal": lambda xp, a, b: 1.0 * xp.greater_equal(a, b),
    "less": lambda xp, a, b: 1.0 * xp.greater(b, a),
    "less_equal": lambda xp, a, b: 1.0 * xp.greater_equal(b, a),
    "equal": _equal,
    "not_equal": lambda xp, a, b: 1.0 * xp.greater(a, b) + xp.greater(b, a),
    "between": lambda xp, x, low, high: 1.0 * xp.greater_equal(x, low) * xp.greater_equal(high, x),
    "where": lambda xp, condition, a, b: xp.where(xp.greater(xp.abs(condition), 0), a, b),
}
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.Pow: "power"},
    **{ast.FloorDiv: "floor_divide", ast.Mod: "remainder", ast.USub: "negative", ast.UAdd: "positive"},
    **{ast.BitAnd: "logical_and", ast.BitOr: "logical_or", ast.Invert: "logical_not"},
    **{ast.Gt: "greater", ast.GtE: "greater_equal", ast.Lt: "less", ast.LtE: "less_equal"},
    **{ast.Eq: "equal", ast.NotEq: "not_equal"},
}
_COMPARISONS = {"greater", "greater_equal", "less", "less_equal", "equal", "not_equal", "between"}
_CLIP_WORDS = {"lower": 0, "a_min": 0, "min": 0, "upper": 1, "a_max": 1, "max": 1}


def _arcsinh(xp: Any, positive: Any) -> Any:
    return xp.log(positive + xp.sqrt(xp.power(positive, 2) + 1))


class Translator:
    """Translates code into functions of some variables.

    Attributes:
        settings: the pieces of code that read only other variables. Their values are a `Basis`'s settings.
        jumps: the position of each variable that is compared with a number, and that number.
    """

    def __init__(self, moving: Sequence[str], variables: Collection[str], environment: Environment) -> None:
        self._moving, self._variables, self._environment = list(moving), variables, environment
        self.settings: list[ast.expr] = []
        self.jumps: set[tuple[int, float]] = set()

    def moves(self, node: ast.expr) -> bool:
        return any(name in self._moving for name in names_in(node))

    def factor(self, code: str, node: ast.expr) -> Basis:
        """A categorical factor has a column for each level."""
        levels = self._environment.categories.get(code)
        if levels is None:
            return self._value(node)
        if not (isinstance(node, ast.Call) and self._name(node.func) == "C" and node.args):
            raise Opaque
        # A bound is never quite one number, so each value is taken for its nearest level.
        values = _numbers(levels)
        reach = np.diff(np.sort(values)).min(initial=np.inf) / 2
        return _applied(lambda xp, x: 1.0 * xp.greater(reach, xp.abs(x - values)), self._value(node.args[0]))

    def _value(self, node: ast.expr) -> Basis:
        if not self.moves(node):
            return self._fixed(node)
        match node:
            case ast.Name(name):
                at = self._moving.index(name)
                return lambda xp, point, settings: point[at : at + 1]
            case ast.UnaryOp(sign, operand):
                return self._call(_OPERATORS.get(type(sign), ""), [operand], [])
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return self._call(_OPERATORS.get(type(sign), ""), [left, right], [])
            case ast.Call(ast.Attribute(owner, "astype"), [ast.Name("float" | "int" as kind)], []):
                truncated = partial(_applied, lambda xp, x: xp.floor(xp.maximum(x, 0)) - xp.floor(xp.maximum(-x, 0)))
                is_whole = kind == "float" or _is_truth(owner)
                return self._value(owner) if is_whole else truncated(self._value(owner))
            case ast.Call(ast.Attribute(owner, "abs" | "clip" | "between" as name), rest, words) if self.moves(owner):
                return self._call(name, [owner, *rest], words)
            case ast.Call(function, [first, *rest], words):
                if (transform := self._transform(node)) is not None:
                    return _applied(transform, self._value(first))
                return self._call(self._name(function), [first, *rest], words)
        raise Opaque

    def _name(self, function: ast.expr) -> str:
        """That of a function of NumPy or of the formula language. It is empty for one of the caller's."""
        name = dotted_name(function)
        owner, _, attribute = name.partition(".")
        if owner not in self._environment.context:
            return attribute if owner == "np" else name
        found = reduce(
            lambda found, part: getattr(found, part, None), name.split(".")[1:], self._environment.context[owner]
        )
        plain = getattr(found, "__name__", "")
        return plain if isinstance(plain, str) and getattr(np, plain, None) is found else ""

    def _call(self, name: str, arguments: Sequence[ast.expr], words: Sequence[ast.keyword]) -> Basis:
        if name == "clip" and all(word.arg in _CLIP_WORDS for word in words):
            value, limits = self._value(arguments[0]), dict(enumerate(arguments[1:3]))
            for side, limit in sorted((limits | {_CLIP_WORDS[str(word.arg)]: word.value for word in words}).items()):
                if not self._is_constant(limit) or self._is_limit(limit):
                    value = _applied(_FUNCTIONS[("maximum", "minimum")[side]], value, self._value(limit))
            return value
        if words or name not in _FUNCTIONS:
            raise Opaque
        if name in _COMPARISONS:
            for bare, other in permutations(arguments, 2):
                if isinstance(bare, ast.Name) and self.moves(bare) and self._is_constant(other):
                    self.jumps |= {(self._moving.index(bare.id), value) for value in self._numbers_of(other).tolist()}
        if name == "power" and not self.moves(arguments[1]):
            return self._power(self._value(arguments[0]), arguments[1])
        return _applied(_FUNCTIONS[name], *map(self._value, arguments))

    def _is_constant(self, node: ast.expr) -> bool:
        return not any(name in self._variables for name in names_in(node))

    def _numbers_of(self, constant: ast.expr) -> np.ndarray:
        return _numbers(evaluate(constant, {}, self._environment.context))

    def _is_limit(self, node: ast.expr) -> bool:
        value = evaluate(node, {}, self._environment.context)
        return value is not None and bool(np.isfinite(value).all())

    def _power(self, base: Basis, exponent: ast.expr) -> Basis:
        if not self._is_constant(exponent):
            return _applied(lambda xp, x, y: xp.power(x, y), base, self._fixed(exponent))
        number = self._numbers_of(exponent).item()
        return _applied(lambda xp, x: xp.power(x, int(number) if number.is_integer() else number), base)

    def _fixed(self, node: ast.expr) -> Basis:
        if self._is_constant(node):
            return _constant(self._numbers_of(node))
        at = len(self.settings)
        self.settings.append(node)
        return lambda xp, point, settings: settings[at : at + 1]

    def _transform(self, call: ast.Call) -> Callable[[Any, Any], Any] | None:
        """A built-in transform, as a function of its first argument."""
        name, state = self._name(call.func), self._environment.states.get(code_text(call))
        if not name or any(self.moves(other) for other in (*call.args[1:], *(word.value for word in call.keywords))):
            return None

        def columns_at(values: np.ndarray) -> np.ndarray:
            direct = ast.Call(call.func, [ast.Name("<argument>", ast.Load()), *call.args[1:]], call.keywords)
            states = {} if state is None else {code_text(direct): state}
            made = evaluate(direct, {"<argument>": values}, self._environment.context, states)
            return np.column_stack(list(made.values())) if hasattr(made, "keys") else np.asarray(made)

        match state:
            case Standardization():
                return partial(_standardized, [state])
            case ByColumn(parts) if all(isinstance(part, Standardization) for part in parts.values()):
                return partial(_standardized, list(parts.values()))
            case Recurrence():
                return partial(_orthogonal_polynomials, state)
            case BSpline(knots):
                return spline_function(columns_at, knots, knots.count(knots[0]) - 1)
            case CubicSpline(knots):
                return spline_function(columns_at, knots, 3, cyclic=name == "cc")
            case None if name == "poly":
                degrees = range(1, columns_at(np.ones(1)).shape[1] + 1)
                return lambda xp, x: xp.concatenate([xp.power(x, degree) for degree in degrees])
        return None


def products(factors: Sequence[Basis]) -> Basis:
    """Every product of one column from each factor. The last factor varies fastest."""
    return _applied(lambda xp, *parts: reduce(lambda a, b: (a[:, None] * b[None]).ravel(), parts), *factors)


def side_by_side(parts: Sequence[Basis]) -> Basis:
    return _applied(lambda xp, *columns: xp.concatenate(columns), *parts)


def _applied(function: Callable[..., Any], *operands: Basis) -> Basis:
    return lambda xp, point, settings: function(xp, *(operand(xp, point, settings) for operand in operands))


def _constant(values: np.ndarray) -> Basis:
    return lambda xp, point, settings: values


def _numbers(values: Any) -> np.ndarray:
    array = np.atleast_1d(values)
    if array.dtype.kind not in "biuf" or array.ndim != 1:
        raise Opaque
    return array.astype(float)


def _is_truth(node: ast.expr) -> bool:
    return isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), ast.BitAnd | ast.BitOr | ast.Invert)


def _standardized(states: Sequence[Any], xp: Any, x: Any) -> Any:
    centre = np.hstack([0.0 if state.centre is None else state.centre for state in states])
    return (x - centre) * (1 / np.hstack([1.0 if state.scale is None else state.scale for state in states]))


def _orthogonal_polynomials(state: Recurrence, xp: Any, x: Any) -> Any:
    """The columns of a `Recurrence`, each scaled as it is made."""
    ratios = [np.sqrt(later / earlier) for earlier, later in pairwise(state.squared_norms)]
    columns: list[Any] = [0.0, 1 / np.sqrt(state.squared_norms[0])]
    for centre, before, ratio in zip(state.centres, [0.0, *ratios], ratios, strict=False):
        columns.append(((x - centre) * columns[-1] - before * columns[-2]) * (1 / ratio))
    return xp.concatenate(columns[2:])
