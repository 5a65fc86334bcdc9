"""The text of a formula: its response, its fixed terms, and lme4's random-effect terms."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from keyword import iskeyword

from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Term, Token

from jaxordinal.errors import DataError, listing

# To place an intercept of its own, formulaic would run code on the left of a ~ while it parses.
_PARSER = DefaultFormulaParser(include_intercept=False)
_R_HABITS = {
    "factor": "write C(x)",
    "as.factor": "write C(x)",
    "ordered": "write C(x)",
    "offset": "pass the column as offset=",
    "as.ordered": "write C(x)",
    "relevel": "write C(x, Treatment('reference'))",
    "ns": "write cr(x, df=3, constraints='center')",
    "rcs": "for rcs(x, k), write cr(x, df=k - 1, constraints='center'), which places its knots differently",
    "pol": "write poly(x, 2)",
    "ifelse": "write np.where(condition, yes, no)",
    "pmax": "write np.maximum(x, z)",
    "pmin": "write np.minimum(x, z)",
    "as.numeric": "write x.astype(float)",
    "interaction": "write a:b",
}


@dataclass(frozen=True)
class RandomTerm:
    """(effects | group). The group is the interaction of one or more columns."""

    group: tuple[str, ...]
    effects: tuple[Term, ...]
    independent: bool


@dataclass(frozen=True)
class ParsedFormula:
    response: str
    fixed: str  # the right-hand side without its random terms
    random: tuple[RandomTerm, ...]

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(name for term in self.random for name in term.group))

    @property
    def has_dot(self) -> bool:
        return bool(_dots(self.fixed))


@lru_cache(maxsize=256)
def parse(formula: str) -> ParsedFormula:
    tokens = _tokens(formula)
    if len(tokens) < 3 or tokens[0].kind is not Token.Kind.NAME or not tokens[1].token.startswith("~"):
        hint = "Put a name with spaces between backticks."
        if tokens and tokens[0].kind is Token.Kind.PYTHON:
            hint = "Write the column's name alone, as in 'y ~ x'. Its order is numeric, or that of levels=."
        raise DataError(
            f"The formula {formula!r} must read 'response ~ terms', with one column as the response. {hint}"
        )
    start = formula.index("~", _span(tokens[0])[1]) + 1
    fixed, random, depth, opened = "", list[RandomTerm](), 0, 0
    for at, token in enumerate(tokens):
        if token.kind is not Token.Kind.CONTEXT:
            continue
        opened = at if depth == 0 else opened
        depth += 1 if token.token in "([" else -1
        bars = [bar for bar in tokens[opened:at] if bar.kind is Token.Kind.OPERATOR and "|" in bar.token]
        if depth == 0 and bars:
            text = formula[_span(tokens[opened])[0] : _span(token)[1]]
            before, after = tokens[opened - 1].token, tokens[at + 1].token if at + 1 < len(tokens) else "+"
            if len(bars) > 1 or bars[0].token not in ("|", "||") or before not in ("+", "~") or after[0] not in "+-":
                raise DataError(f"The random term {text!r} must be added to the formula as (effects | group).")
            effects = formula[_span(tokens[opened])[1] : _span(bars[0])[0]]
            groups = _groups(text, tokens[next(i for i, t in enumerate(tokens) if t is bars[0]) + 1 : at])
            random += [RandomTerm(group, _effects(text, effects), bars[0].token == "||") for group in groups]
            fixed, start = f"{fixed}{formula[start : _span(tokens[opened])[0]]}1", _span(token)[1]
    return ParsedFormula(tokens[0].token, fixed + formula[start:], tuple(random))


@lru_cache(maxsize=256)
def parse_terms(text: str) -> tuple[Term, ...]:
    """The terms of a right-hand side, led by the intercept unless it removes that."""
    tokens = _tokens(plain := _rewritten(text))
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.kind is Token.Kind.OPERATOR and ("|" in token.token or "~" in token.token):
            raise DataError(f"{text.strip()!r} has a stray {token.token!r}. A random term needs brackets: (1 | group).")
        if token.kind is Token.Kind.PYTHON and token.token.startswith("as."):  # Python cannot even parse these.
            raise DataError(f"{token.token} cannot be parsed.{r_spelling(token.token.partition('(')[0])}")
        if token.kind is Token.Kind.OPERATOR and token.token in ("^", "**") and before and before.token != ")":
            raise DataError(f"In a formula, {before.token}{token.token}2 is not a power. Write I({before.token} ** 2).")
    try:
        terms = tuple(Formula(f"1 + {plain}" if tokens else "1", _parser=_PARSER))
        for factor in (factor for term in terms for factor in term.factors):
            expression(factor)
        return terms
    except (FormulaicError, SyntaxError, ValueError, KeyError, AttributeError, TypeError, IndexError) as error:
        raise DataError(f"The terms {text.strip()!r} cannot be parsed: {_first_line(error)}") from error


def r_spelling(function: str) -> str:
    """A sentence with the counterpart of one of R's functions, or nothing."""
    return f" That is R's spelling; {_R_HABITS[function]}." if function in _R_HABITS else ""


@lru_cache(maxsize=256)
def removed_factors(text: str) -> tuple[Factor, ...]:
    """The factors that a right-hand side only subtracts, and never adds."""
    minuses = [token for token in _tokens(text) if token.kind is Token.Kind.OPERATOR and "-" in token.token]
    if not minuses:
        return ()
    pieces = [token for token in _tokens(_rewritten(text)) if token.kind in (Token.Kind.NAME, Token.Kind.PYTHON)]
    kept = {factor.expr for term in parse_terms(text) for factor in term.factors}
    factors = [
        parse_terms(f"`{p.token}`" if p.kind is Token.Kind.NAME else f"{{{p.token}}}")[1].factors[0] for p in pieces
    ]
    written = Counter(factor.expr for factor in factors)
    return tuple(factor for factor in factors if factor.expr not in kept and written[factor.expr] == 1)


def expand_dot(text: str, columns: Iterable[str]) -> str:
    """Replace R's '.' by the given columns."""
    everything = " + ".join(f"`{column}`" for column in columns)
    for dot in reversed(_dots(text)):
        text = f"{text[: _span(dot)[0]]}({everything or 1}){text[_span(dot)[1] :]}"
    return text


def named_terms(option: str, names: str | Sequence[str]) -> tuple[Term, ...]:
    """The terms that an option names, without an intercept."""
    texts = [names] if isinstance(names, str) else names
    if not isinstance(texts, Iterable) or not all(isinstance(text, str) for text in texts):
        raise DataError(f"{option}={names!r} must name terms, as in ['dose', 'arm'].")
    return without_intercept(parse_terms(" + ".join(texts))) if len(texts) else ()


def without_intercept(terms: Iterable[Term]) -> tuple[Term, ...]:
    return tuple(term for term in terms if term.degree)


@lru_cache(maxsize=4096)
def _expression(code: str) -> ast.expr:
    quoted = re.sub(r"`([^`]*)`", lambda match: f"Q({match[1]!r})", code)

    class Unquote(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            match node:
                case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                    return ast.Name(name, ast.Load())
            return self.generic_visit(node)

    return Unquote().visit(ast.parse(quoted.strip(), mode="eval").body)


def expression(factor: Factor) -> ast.expr:
    """A factor as Python syntax, in which a quoted column is a plain name."""
    return (
        ast.Name(factor.expr, ast.Load())
        if factor.eval_method is Factor.EvalMethod.LOOKUP
        else _expression(factor.expr)
    )


def names_in(node: ast.AST) -> list[str]:
    return list(dict.fromkeys(part.id for part in ast.walk(node) if isinstance(part, ast.Name)))


def functions_in(node: ast.AST) -> set[str]:
    """The names that are called."""
    return {part.func.id for part in ast.walk(node) if isinstance(part, ast.Call) and isinstance(part.func, ast.Name)}


def _tokens(text: str) -> list[Token]:
    try:
        return list(tokenize(text))
    except FormulaicError as error:
        raise DataError(f"The formula {text!r} cannot be parsed: {_first_line(error)}") from error


def _rewritten(text: str) -> str:
    """Without the backticks that formulaic misreads."""
    for token in reversed(_tokens(text)):
        start, quoted = _span(token)[0], f"`{token.token}`"
        if token.token in ("0", "1") and text.startswith(quoted, start):  # it would take these for the intercept
            text = f"{text[:start]}Q({token.token!r}){text[start + len(quoted) :]}"
    # Inside code, it would put a plain name's backticks around every occurrence of its letters.
    return re.sub("`([^`]*)`", _unquoted, text)


def _unquoted(quoted: re.Match[str]) -> str:
    name = quoted[1]
    return f" {name} " if name.isascii() and name.isidentifier() and not iskeyword(name) else quoted[0]


def _dots(text: str) -> list[Token]:
    return [token for token in _tokens(text) if token.token == "."] if "." in text else []


def _span(token: Token) -> tuple[int, int]:
    return token.source_start or 0, (token.source_end or 0) + 1


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _effects(term: str, text: str) -> tuple[Term, ...]:
    effects = parse_terms(text) if text.strip() else ()
    if not effects:
        raise DataError(f"The random term {term!r} has no effects. A random intercept is (1 | group).")
    return effects


def _groups(term: str, tokens: list[Token]) -> list[tuple[str, ...]]:
    """a/b gives the groups a and a:b."""
    names, joints = tokens[::2], [token.token for token in tokens[1::2]]
    if len(names) != len(joints) + 1 or any(n.kind is not Token.Kind.NAME for n in names) or set(joints) - {":", "/"}:
        found = listing(token.token for token in tokens) or "nothing"
        raise DataError(f"The group of {term!r} must be a column, a:b or a/b, not {found}.")
    columns = [name.token for name in names]
    return [tuple(dict.fromkeys(columns[: at + 1])) for at, joint in enumerate([*joints, "/"]) if joint == "/"]
