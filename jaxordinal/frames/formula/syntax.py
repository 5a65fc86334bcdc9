"""The text of a formula: its response, its fixed terms, and lme4's random-effect terms."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.formula.adapter import Factor, Term
from jaxordinal.frames.formula.algebra import factor_of, read_terms
from jaxordinal.frames.formula.tokens import Token, read_tokens

# R's as.factor and is.na begin with a keyword of Python's, so they cannot even be parsed.
_R_KEYWORD_CALL = re.compile(r"(?<![\w.])((?:as|is)\.[\w.]+)\s*\(")
_INTERVAL = re.compile(r"interval\s*\(\s*(`[^`]+`|[^\W\d][\w.]*)\s*,\s*(`[^`]+`|[^\W\d][\w.]*)\s*\)")
_R_HABITS = {
    "factor": "write C(x)",
    "as.factor": "write C(x)",
    "ordered": "write C(x)",
    "offset": "pass the column as offset=",
    "as.ordered": "write C(x)",
    "relevel": "write C(x, Treatment('reference'))",
    "ns": "write cr(x, df=3, constraints='center')",
    "pol": "write poly(x, 2)",
    "ifelse": "write np.where(condition, yes, no)",
    "pmax": "write np.maximum(x, z)",
    "pmin": "write np.minimum(x, z)",
    "as.numeric": "write x.astype(float)",
    "as.integer": "write x.astype(int)",
    "as.logical": "write x.astype(bool)",
    "as.character": "write C(x)",
    "is.na": "make that a column beforehand, since no term sees a row with a missing value",
    "interaction": "write a:b",
}


@dataclass(frozen=True)
class RandomTerm:
    """A term (effects | group). The group is the interaction of one or more columns.

    `written` is the text of the effects.
    """

    group: tuple[str, ...]
    effects: tuple[Term, ...]
    independent: bool
    written: str


@dataclass(frozen=True)
class ParsedFormula:
    """`fixed` is the right-hand side without its random terms. `ends` are the columns of interval(lo, hi)."""

    response: str
    fixed: str
    random: tuple[RandomTerm, ...]
    ends: tuple[str, ...] = ()

    @property
    def response_columns(self) -> tuple[str, ...]:
        return self.ends or (self.response,)

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(name for term in self.random for name in term.group))

    @property
    def has_dot(self) -> bool:
        return bool(_dots(self.fixed))


@lru_cache(maxsize=256)
def parse(formula: str) -> ParsedFormula:
    tokens = read_tokens(formula)
    ends = _ends(tokens[0]) if tokens else ()
    if len(tokens) < 3 or not (ends or tokens[0].role == "name") or not tokens[1].is_operator("~"):
        hint = "Put a name with spaces between backticks."
        if tokens and tokens[0].role == "code":
            hint = "Write the column's name alone, as in 'y ~ x'. Its order is numeric, or that of levels=. "
            hint += "For a censored response, name two columns: 'interval(lo, hi) ~ x'."
        raise DataError(
            f"The formula {formula!r} must read 'response ~ terms', with one column as the response. {hint}"
        )
    response, start = tokens[0], tokens[1].end
    fixed, random, depth, opened = "", list[RandomTerm](), 0, 0
    for at, token in enumerate(tokens):
        if token.role != "bracket":
            continue
        opened = at if depth == 0 else opened
        depth += 1 if token.opens else -1
        if depth == 0 and any(map(_is_bar, tokens[opened:at])):
            random += _random_terms(formula, tokens, opened, at)
            # A 1 stands in for the random term, so that the signs around it still parse.
            fixed, start = f"{fixed}{formula[start : tokens[opened].start]}1", token.end
    name = f"interval({', '.join(ends)})" if ends else response.text
    return ParsedFormula(name, fixed + formula[start:], tuple(random), ends)


def _ends(token: Token) -> tuple[str, ...]:
    """The two columns of interval(lo, hi), which is read and never run."""
    found = _INTERVAL.fullmatch(token.text) if token.role == "code" else None
    return tuple(name.strip("`") for name in found.groups()) if found else ()


@lru_cache(maxsize=256)
def parse_terms(text: str) -> tuple[Term, ...]:
    """The terms of a right-hand side, led by the intercept unless it removes that."""
    tokens = read_tokens(text)
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.is_operator("|", "||", "~"):
            raise DataError(f"{text.strip()!r} has a stray {token.text!r}. A random term needs brackets: (1 | group).")
        if token.is_operator("^", "**") and before and before.role in ("name", "code", "number"):
            raise DataError(f"In a formula, {before.text}{token.text}2 is not a power. Write I({before.text} ** 2).")
    try:
        return read_terms(text, intercept=True)
    except DataError as error:
        for token in tokens:
            if token.role == "code" and (call := _R_KEYWORD_CALL.search(token.text)):
                hint = r_spelling(call[1]) or f" {call[1]} is R's, and a term's code is Python."
                raise DataError(f"{token.text} cannot be parsed.{hint}") from error
        raise


def r_spelling(function: str) -> str:
    """A sentence with the counterpart of one of R's functions, or nothing."""
    return f" That is R's spelling; {_R_HABITS[function]}." if function in _R_HABITS else ""


@lru_cache(maxsize=256)
def removed_factors(text: str) -> tuple[Factor, ...]:
    """The factors that a right-hand side only subtracts, and never adds."""
    if "-" not in text:
        return ()
    added: set[Factor] = set()
    subtracted: list[Factor] = []
    after_minus = [False]  # This holds the latest sign outside all brackets, and then that within each open one.
    for token in read_tokens(text):
        if token.role == "bracket":
            after_minus = [*after_minus, False] if token.opens else after_minus[:-1]
        elif token.sign:
            after_minus[-1] = token.sign == "-"
        elif token.role in ("name", "code"):
            if any(after_minus):
                subtracted.append(factor_of(token))
            else:
                added.add(factor_of(token))
    return tuple(factor for factor in dict.fromkeys(subtracted) if factor not in added)


def check_intercept(term: RandomTerm) -> None:
    """Inner brackets confine a 0 or a - 1 to themselves, while in lme4 it would remove the random intercept."""
    tokens, depth = read_tokens(term.written), 0
    for before, token in pairwise(tokens):
        depth += (before.role == "bracket") * (1 if before.opens else -1)
        removes = token.role == "number" and token.text == ("1" if before.sign == "-" else "0")
        if removes and depth and len(without_intercept(term.effects)) < len(term.effects):
            raise DataError(
                f"The random effects {term.written.strip()!r} remove the intercept only within inner brackets. "
                "Write (0 + x | group) for no random intercept, or (1 + x | group) for one."
            )


def expand_dot(text: str, columns: Iterable[str]) -> str:
    """Replace R's '.' by the given columns."""
    everything = " + ".join(f"Q({column!r})" if "`" in column else f"`{column}`" for column in columns)
    for dot in reversed(_dots(text)):
        text = f"{text[: dot.start]} ({everything or 1}){text[dot.end :]}"
    return text


def named_terms(option: str, names: str | Sequence[str]) -> tuple[Term, ...]:
    """The terms that an option names, without an intercept."""
    texts = [names] if isinstance(names, str) else names
    if not isinstance(texts, Iterable) or not all(isinstance(text, str) for text in texts):
        raise DataError(f"{option}={names!r} must name terms, as in ['dose', 'arm'].")
    return without_intercept(parse_terms(" + ".join(texts))) if len(texts) else ()


def without_intercept(terms: Iterable[Term]) -> tuple[Term, ...]:
    return tuple(term for term in terms if term.degree)


def _dots(text: str) -> list[Token]:
    return [token for token in read_tokens(text) if token.role == "dot"] if "." in text else []


def _is_bar(token: Token) -> bool:
    return token.is_operator("|", "||")


def _random_terms(formula: str, tokens: Sequence[Token], opened: int, closed: int) -> list[RandomTerm]:
    """The random terms between the brackets at two positions among the tokens."""
    text = formula[tokens[opened].start : tokens[closed].end]
    bar_at, *further_bars = (at for at in range(opened, closed) if _is_bar(tokens[at]))
    bar, before, after = tokens[bar_at], tokens[opened - 1], tokens[closed + 1 : closed + 2]
    is_added = before.is_operator("+", "~") and all(token.sign for token in after)
    is_nested = sum(1 if token.opens else -1 for token in tokens[opened:bar_at] if token.role == "bracket") > 1
    if further_bars or is_nested or not is_added:
        raise DataError(f"The random term {text!r} must be added to the formula as (effects | group).")
    groups = _groups(text, tokens[bar_at + 1 : closed])
    written = formula[tokens[opened].end : bar.start]
    effects = parse_terms(written) if written.strip() else ()
    if not effects:
        raise DataError(f"The random term {text!r} has no effects. A random intercept is (1 | group).")
    return [RandomTerm(group, effects, bar.text == "||", written) for group in groups]


def _groups(term: str, tokens: Sequence[Token]) -> list[tuple[str, ...]]:
    """The groups after a bar. The nesting a/b gives two, a and a:b."""
    names, joints = tokens[::2], [token.text for token in tokens[1::2]]
    are_joined = len(names) == len(joints) + 1 and all(token.is_operator(":", "/") for token in tokens[1::2])
    if not are_joined or any(name.role != "name" for name in names):
        found = listing(token.text for token in tokens) or "nothing"
        raise DataError(f"The group of {term!r} must be a column, a:b or a/b, not {found}.")
    columns = [name.text for name in names]
    return [tuple(dict.fromkeys(columns[: at + 1])) for at, joint in enumerate([*joints, "/"]) if joint == "/"]
