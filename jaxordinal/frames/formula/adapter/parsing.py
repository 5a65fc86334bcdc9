"""Text to tokens and terms. Nothing here runs any of a formula's code."""

import ast
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Term

from jaxordinal.frames.formula.expressions import parse_code

Role = Literal["name", "code", "operator", "bracket", "literal"]

_ROLES: dict[str, Role] = {
    "NAME": "name",
    "PYTHON": "code",
    "OPERATOR": "operator",
    "CONTEXT": "bracket",
    "VALUE": "literal",
}
# To place an intercept of its own, formulaic would run code on the left of a ~ while it parses.
_PARSER = DefaultFormulaParser(include_intercept=False)
_MANY_TOKENS = 200
_PLAIN_SUM = re.compile(r"1(\+(n|\(n(\+n)*\)))*")  # Of names, each written as n.


class FormulaSyntaxError(Exception):
    """Text that cannot be parsed. The message is the reason, in one line."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(str(cause).partition("\n")[0])


class Token(NamedTuple):
    """A piece of a formula, which lies at [start:end] in it. The text of a name has no backticks."""

    text: str
    role: Role
    start: int
    end: int


@lru_cache(maxsize=512)
def read_tokens(text: str) -> tuple[Token, ...]:
    try:
        return tuple(
            Token(token.token, _ROLES[token.kind.name], token.source_start or 0, (token.source_end or 0) + 1)
            for token in tokenize(text)
            if token.kind is not None
        )
    except FormulaicError as error:
        raise FormulaSyntaxError(error) from error


def read_terms(text: str) -> tuple[Term, ...]:
    """The terms of a right-hand side, which has an intercept only if it says so."""
    tokens = read_tokens(text)
    if len(tokens) > _MANY_TOKENS and _PLAIN_SUM.fullmatch(
        "".join("n" if t.role == "name" else t.text for t in tokens)
    ):
        # formulaic copies all the terms at each +, which for 10,000 columns would take minutes.
        names = dict.fromkeys(token.text for token in tokens if token.role == "name")
        return (*read_terms("1"), *(Term([Factor(name, eval_method="lookup")]) for name in names))
    try:
        terms = tuple(Formula(text, _parser=_PARSER))
        for factor in factors_of(terms):
            expression(factor)
    except (FormulaicError, SyntaxError, ValueError, KeyError, AttributeError, TypeError, IndexError) as error:
        raise FormulaSyntaxError(error) from error
    return terms


def factors_of(terms: Iterable[Term]) -> list[Factor]:
    """Each factor of some terms, once."""
    return list(dict.fromkeys(factor for term in terms for factor in term.factors))


def is_column(factor: Factor) -> bool:
    """Whether a factor is a column's name alone, and not code or a number."""
    return factor.eval_method is Factor.EvalMethod.LOOKUP


def expression(factor: Factor) -> ast.expr:
    """A factor as the Python syntax that is run for it, in which a quoted column is a plain name."""
    return ast.Name(factor.expr, ast.Load()) if is_column(factor) else parse_code(factor.expr)
