"""formulaic's terms and factors, as values."""

import ast
from collections.abc import Iterable
from typing import Literal

from formulaic.parser.types import Factor, Term

from jaxordinal.frames.formula.expressions import names_in, parse_code


def new_factor(text: str, kind: Literal["lookup", "python", "literal"]) -> Factor:
    return Factor(text, eval_method=kind)


def column_factor(name: str) -> Factor:
    """Factors are equal if their texts are, so a column named 1 is written as code, unlike the intercept. So is 0."""
    return new_factor(f"Q({name!r})", "python") if name in ("0", "1") else new_factor(name, "lookup")


def factors_of(terms: Iterable[Term]) -> list[Factor]:
    """Each factor of some terms, once."""
    return list(dict.fromkeys(factor for term in terms for factor in term.factors))


def names_used(factors: Iterable[Factor]) -> list[str]:
    """Each name in some factors, once: those of columns, of functions and of the caller's objects."""
    return list(dict.fromkeys(name for factor in factors for name in names_in(expression(factor))))


def is_column(factor: Factor) -> bool:
    """Whether a factor is a column's name alone, and not code or a number."""
    return factor.eval_method is Factor.EvalMethod.LOOKUP


def expression(factor: Factor) -> ast.expr:
    """A factor as the Python syntax that is run for it, in which a quoted column is a plain name."""
    return ast.Name(factor.expr, ast.Load()) if is_column(factor) else parse_code(factor.expr)
