"""Trials of a term's code, for Python that runs without complaint and does not mean what its author did."""

import ast
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS

from jaxordinal.errors import DataError
from jaxordinal.frames.formula.adapter import Values, read_only
from jaxordinal.frames.formula.syntax import expression, names_in

_TYPING_ROWS = 64
_BATCH_ROWS = 4096
_ROW_WISE = {"np.where", "np.clip", "np.round", "np.pi", "np.e", "np.inf"}
_ROW_WISE |= {f"np.{name}" for name, own in vars(np).items() if isinstance(own, np.ufunc) and not own.signature}


def check_arithmetic(factor: Factor, values: Values, context: Mapping[str, Any]) -> None:
    """Refuse a sum of truth values, which NumPy makes a logical or, and an argument that NumPy would write to."""

    def value(node: ast.expr) -> Any:
        used = values.keys() & names_in(node)
        columns = {name: pd.Series(read_only(values[name][:_TYPING_ROWS]), copy=False) for name in used}
        # A part that fails here fails again when the term is evaluated, and is reported then.
        with suppress(Exception), np.errstate(all="ignore"):
            return eval(_compiled(node), {**TRANSFORMS, **context, **columns})

    def is_truth_value(node: ast.expr) -> bool:
        return not isinstance(node, ast.Constant) and np.asarray(value(node)).dtype == bool

    for node in ast.walk(expression(factor)):
        summands = []
        match node:
            case ast.BinOp(left, ast.Add(), right):
                summands = [left, right]
            case ast.Call(ast.Attribute(owner, "add"), [other]):
                summands = [owner, other]
            case ast.Call(function, arguments, words) if isinstance(ufunc := value(function), np.ufunc):
                if len(arguments) > ufunc.nin or any(word.arg in ("out", "where") for word in words):
                    raise DataError(
                        f"In {factor.expr}, {ast.unparse(function)} takes {ufunc.nin} value{'s' * (ufunc.nin > 1)}. "
                        "NumPy would treat a further one as the place to write its result. Nest the calls, as in "
                        "np.maximum(np.maximum(a, b), c)."
                    )
                summands = arguments if ufunc is np.add else []
        if summands and all(map(is_truth_value, summands)):
            raise DataError(
                f"{factor.expr} adds truth values, which NumPy takes as a logical or and R as a count. For the count "
                "write 1 * (a) + (b), and for either of them (a) | (b)."
            )


def check_row_by_row(
    term: Term,
    values: Values,
    together: list[np.ndarray],
    context: Mapping[str, Any],
    evaluate: Callable[[Values, int], list[np.ndarray]],
) -> None:
    """Refuse a term such as I(x - x.mean()), whose value in a row depends on the rows that come with it.

    Args:
        together: the term's columns when all rows are evaluated at once.
        evaluate: the same, from the variables of some rows and their number.
    """
    nodes = [expression(factor) for factor in term.factors]
    if not together or all(_is_row_wise(node, context) for node in nodes):
        return
    own = {name: values[name] for node in nodes for name in names_in(node) if name in values}
    numeric = [column for column in own.values() if column.dtype.kind in "biuf"]
    for rows in _batches([together[0], *numeric]):
        try:
            apart = evaluate({name: column[rows] for name, column in own.items()}, len(rows))
            same = np.allclose(apart, [column[rows] for column in together], rtol=1e-9, atol=1e-12, equal_nan=True)
        except DataError:
            same = False
        if not same:
            raise DataError(
                f"The value of {term} in a row depends on the other rows, so new data would change its "
                "meaning. Use center(), scale(), poly() or bs(), or compute the column beforehand."
            )


def _batches(columns: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Batches of rows that differ from the whole table in every way that a term could notice."""
    extremes = np.unique(
        [(np.nan_to_num(column).argmin(), np.nan_to_num(column).argmax()) for column in columns], axis=0
    )
    for lowest, highest in extremes:
        # Among many copies of one extreme, the other moves every mean, quantile and running total.
        yield np.array([highest, *[lowest] * 19])
        yield np.array([lowest, *[highest] * 19])
        yield from np.array([[lowest], [highest]])
    shuffled = np.random.default_rng(0).choice(len(columns[0]), min(len(columns[0]), _BATCH_ROWS), replace=False)
    # Two places differ in some binary digit, so any two of these rows are parted in one of the batches.
    for digit in range((len(shuffled) - 1).bit_length()):
        yield shuffled[np.arange(len(shuffled)) >> digit & 1 == 0]


def _is_row_wise(node: ast.expr, context: Mapping[str, Any]) -> bool:
    """Whether only operators, NumPy's elementwise functions and formulaic's transforms are used."""
    parts = list(ast.walk(node))
    calls = [part for part in parts if isinstance(part, ast.Call)]
    transforms = [call for call in calls if not isinstance(call.func, ast.Attribute)]
    return (
        not context.keys() & names_in(node)
        and not any(isinstance(part, ast.Subscript | ast.MatMult | ast.comprehension) for part in parts)
        and all(ast.unparse(part) in _ROW_WISE for part in parts if isinstance(part, ast.Attribute))
        and all(ast.unparse(call.func) in TRANSFORMS.keys() - {"lag"} for call in transforms)
        # formulaic gives its state to only one of two equal calls.
        and len(set(map(ast.dump, transforms))) == len(transforms)
    )


def _compiled(node: ast.expr) -> Any:
    return compile(ast.fix_missing_locations(ast.Expression(node)), "<term>", "eval")
