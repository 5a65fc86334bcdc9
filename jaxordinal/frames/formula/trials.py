"""Trials of a term's code, for Python that runs without complaint and does not mean what its author did."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.frames.formula.adapter import BUILT_IN_NAMES, Factor, Term, Values, evaluate, expression
from jaxordinal.frames.formula.expressions import calls_in, code_text, names_in

_TYPING_ROWS = 64
_BATCH_ROWS = 4096
_ROW_WISE = {"np.where", "np.clip", "np.round", "np.pi", "np.e", "np.inf"}
_ROW_WISE |= {
    f"np.{name}" for name, member in vars(np).items() if isinstance(member, np.ufunc) and not member.signature
}

_ARITHMETIC_METHODS = {"add": np.add, "radd": np.add, **dict.fromkeys(("sub", "rsub", "subtract"), np.subtract)}
_ON_TRUTH_VALUES = {
    np.add: "adds truth values, which NumPy takes as a logical or and R as a count. For the count write "
    "1 * (a) + (b), and for either of them (a) | (b).",
    np.subtract: "subtracts truth values, which NumPy cannot do. For -1, 0 or 1 write 1 * (a) - (b).",
    np.negative: "negates truth values, which pandas takes as a logical not and R as -1 or 0. For the number write "
    "-1 * (a), and for the opposite ~(a).",
}


def check_arithmetic(factor: Factor, values: Values, context: Mapping[str, Any]) -> None:
    """Refuse arithmetic that treats truth values as other than 0 and 1, and an argument that NumPy would write to."""

    def value(node: ast.expr) -> Any:
        return _tried(node, values, slice(_TYPING_ROWS), context)

    for node in ast.walk(expression(factor)):
        operation, operands = _operation(node, value)
        if operation is None:
            continue
        if isinstance(node, ast.Call):
            _check_ufunc_arguments(factor, node, operation, len(operands))
        if not _are_truth_values(operands, value):
            continue
        if operation in _ON_TRUTH_VALUES:
            raise DataError(f"{factor.expr} {_ON_TRUTH_VALUES[operation]}")
        if isinstance(node, ast.Call) and np.asarray(value(node)).dtype == np.float16:
            raise DataError(
                f"In {factor.expr}, {code_text(node.func)} is given truth values, from which NumPy computes only "
                "three digits. Make them numbers first, as in 1 * (a)."
            )


def check_row_by_row(
    term: Term,
    values: Values,
    together: list[np.ndarray],
    context: Mapping[str, Any],
    columns_of: Callable[[Values, int], list[np.ndarray]],
) -> None:
    """Refuse a term such as I(x - x.mean()), whose value in a row depends on the rows that come with it.

    Args:
        together: the term's columns when all rows are evaluated at once.
        columns_of: the same, from the variables of some rows and their number.
    """
    nodes = [expression(factor) for factor in term.factors]
    if not together or all(_is_row_wise(node, context) for node in nodes):
        return
    used = {name: values[name] for node in nodes for name in names_in(node) if name in values}
    numeric = [column for column in used.values() if column.dtype.kind in "biuf"]
    ends = [(np.nan_to_num(column).argmin(), np.nan_to_num(column).argmax()) for column in (together[0], *numeric)]
    extremes = np.unique(ends, axis=0)

    def agrees(rows: np.ndarray) -> bool:
        try:
            apart = columns_of({name: column[rows] for name, column in used.items()}, len(rows))
        except DataError:
            return False
        return np.allclose(apart, [column[rows] for column in together], rtol=1e-9, atol=1e-12, equal_nan=True)

    summarises = any(_summarises_rows(node, used, extremes, context) for node in nodes)
    if summarises or not all(map(agrees, _batches(extremes, len(together[0])))):
        raise DataError(
            f"The value of {term} in a row depends on the other rows, so new data would change its "
            "meaning. Use center(), scale(), poly() or bs(), or compute the column beforehand."
        )


def _tried(node: ast.expr, values: Values, rows: slice | np.ndarray, context: Mapping[str, Any]) -> Any:
    """The value of a part of a term on some rows, or None if it fails."""
    # A part that fails here fails again when the term is evaluated, and is reported then.
    with suppress(Exception):
        return evaluate(node, {name: values[name][rows] for name in names_in(node) if name in values}, context)


def _operation(node: ast.AST, value: Callable[[ast.expr], Any]) -> tuple[np.ufunc | None, list[ast.expr]]:
    """The ufunc behind a call or a sign, and its operands."""
    match node:
        case ast.BinOp(left, ast.Add(), right):
            return np.add, [left, right]
        case ast.BinOp(left, ast.Sub(), right):
            return np.subtract, [left, right]
        case ast.UnaryOp(ast.USub(), operand):
            return np.negative, [operand]
        case ast.Call(function, arguments) if isinstance(ufunc := value(function), np.ufunc):
            return ufunc, arguments
        case ast.Call(ast.Attribute(owner, method), arguments, words) if method in _ARITHMETIC_METHODS:
            others = [*arguments, *(word.value for word in words if word.arg == "other")]
            return _ARITHMETIC_METHODS[method], [owner, *others[:1]]
    return None, []


def _are_truth_values(operands: Sequence[ast.expr], value: Callable[[ast.expr], Any]) -> bool:
    """Whether all the operands are truth values, and some are columns. Python's own True and False count properly."""
    if any(isinstance(operand, ast.Constant) and not isinstance(operand.value, bool) for operand in operands):
        return False
    has_column = False
    for operand in operands:
        array = np.asarray(value(operand))
        if array.dtype != bool:
            return False
        has_column |= array.ndim > 0
    return has_column


def _check_ufunc_arguments(factor: Factor, call: ast.Call, ufunc: np.ufunc, n_operands: int) -> None:
    words = {word.arg for word in call.keywords}
    if n_operands <= ufunc.nin and not words & {"out", "where", "base"}:
        return
    hint = ""
    if ufunc is np.log:
        hint = " For another base, write np.log10(a), np.log2(a) or np.log(a) / np.log(base)."
    elif ufunc.nin == 2:
        name = code_text(call.func)
        hint = f" Nest the calls, as in {name}({name}(a, b), c)."
    raise DataError(
        f"In {factor.expr}, {code_text(call.func)} takes {'1 value' if ufunc.nin == 1 else f'{ufunc.nin} values'}. "
        f"NumPy would treat a further one as the place to write its result.{hint}"
    )


def _summarises_rows(node: ast.expr, values: Values, extremes: np.ndarray, context: Mapping[str, Any]) -> bool:
    """Whether some part of the code, such as x.std(), is a single number that changes with the rows.

    That finds a limit so wide that no batch of the fitted rows reaches it, though new rows might.
    """
    for part in ast.walk(node):
        if not isinstance(part, ast.Call | ast.Subscript) or part is node or not values.keys() & names_in(part):
            continue
        # The batches are equally long, so that len(x) is the same in all of them.
        batches = [rows for low, high in extremes for rows in ([low, low], [low, high], [high, high])]
        numbers = set()
        for rows in batches:
            number = _tried(part, values, np.array(rows), context)
            if not isinstance(number, int | float | np.number | np.bool_):
                break
            numbers.add(repr(float(number)))  # As text, one NaN equals another.
        if len(numbers) > 1:
            return True
    return False


def _batches(extremes: np.ndarray, n_rows: int) -> Iterator[np.ndarray]:
    """Batches of rows that differ from the whole table in every way that a term could notice.

    `extremes` has the positions of the lowest and the highest value of each column.
    """
    for lowest, highest in extremes:
        # Among many copies of one extreme, the other moves every mean, quantile and running total.
        # It lies sqrt(n) standard deviations from the mean of n rows, which is 64 here.
        yield np.append(highest, np.full(_BATCH_ROWS, lowest))
        yield np.append(lowest, np.full(_BATCH_ROWS, highest))
        yield from np.array([[lowest], [highest]])
    shuffled = np.random.default_rng(0).choice(n_rows, min(n_rows, _BATCH_ROWS), replace=False)
    # Two places differ in some binary digit, so any two of these rows are parted in one of the batches.
    for digit in range((len(shuffled) - 1).bit_length()):
        yield shuffled[np.arange(len(shuffled)) >> digit & 1 == 0]


def _is_row_wise(node: ast.expr, context: Mapping[str, Any]) -> bool:
    """Whether only operators, NumPy's elementwise functions and the built-in transforms are used."""
    parts = list(ast.walk(node))
    functions = [call.func for call in calls_in(node) if not isinstance(call.func, ast.Attribute)]
    return (
        not context.keys() & names_in(node)
        and not any(isinstance(part, ast.Subscript | ast.MatMult | ast.comprehension) for part in parts)
        and all(ast.unparse(part) in _ROW_WISE for part in parts if isinstance(part, ast.Attribute))
        and all(ast.unparse(function) in BUILT_IN_NAMES - {"lag"} for function in functions)
    )
