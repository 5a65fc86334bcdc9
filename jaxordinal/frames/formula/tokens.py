"""The text of a formula, cut into names, code, numbers, operators and brackets."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from jaxordinal.errors import DataError
from jaxordinal.frames.formula.expressions import MOST_NESTING, STRING_OR_QUOTED_NAME

Role = Literal["name", "code", "number", "dot", "operator", "bracket"]

_TOKEN = re.compile(
    r"""
      (?P<name>     `[^`]+` )
    | (?P<dot>      \. (?![\w.]) )
    | (?P<number>   [0-9.]++ (?!\w) )
    | (?P<code>     [\w.]++ (?=[(\[]) | (?=\{) )  # It runs on to the end of its brackets.
    | (?P<word>     [\w.]+ )
    | (?P<operator> [+-] (?:\s*+[+-])* | \*\* | \|\| | %in% | [*/:^~|] )
    | (?P<bracket>  [()\[\]] )
    | (?P<space>    \s+ )
    """,
    re.VERBOSE,
)
# A bracket inside a string or a quoted name does not count.
_BRACKET_IN_CODE = re.compile(rf"{STRING_OR_QUOTED_NAME.pattern}|[()\[\]{{}}]")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_LONGEST_SHOWN = 200


class Token(NamedTuple):
    """A piece of a formula, which lies at [start:end] in it.

    The text of a name has no backticks, and that of code no braces. Adjacent signs, as in "+ -", are one operator.
    """

    text: str
    role: Role
    start: int
    end: int

    def is_operator(self, *symbols: str) -> bool:
        return self.role == "operator" and self.text in symbols

    @property
    def sign(self) -> str:
        """The "+" or "-" that a run of signs amounts to, or nothing for any other token."""
        if self.role != "operator" or self.text[0] not in "+-":
            return ""
        return "-" if self.text.count("-") % 2 else "+"

    @property
    def opens(self) -> bool:
        return self.role == "bracket" and self.text in _CLOSERS


@lru_cache(maxsize=512)
def read_tokens(text: str) -> tuple[Token, ...]:
    """The tokens, whose brackets are sure to be paired."""
    tokens, awaited, start = list[Token](), list[str](), 0
    while start < len(text):
        if (found := _TOKEN.match(text, start)) is None:
            raise unparsable(text, _fault_at(text[start:]))
        end = found.end()
        match found.lastgroup:
            case "name":
                tokens.append(Token(found[0][1:-1], "name", start, end))
            case "word":
                tokens.append(Token(found[0], "name", start, end))
            case "code":
                end = _end_of_code(text, end)
                tokens.append(Token(text[start:end] if found[0] else text[start + 1 : end - 1], "code", start, end))
            case "dot" | "number" | "operator" | "bracket" as role:
                tokens.append(Token("".join(found[0].split()), role, start, end))
                if role == "bracket":
                    _pair(text, found[0], awaited)
        start = end
    if awaited:
        raise unparsable(text, f"a {awaited[-1]!r} is missing")
    return tuple(tokens)


def unparsable(text: str, reason: str) -> DataError:
    """The text is cut short, since a '.' can make it as long as the table is wide."""
    shown = text.strip() if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN].strip()} ..."
    return DataError(f"{shown!r} cannot be parsed: {reason}{'' if reason.endswith(('.', '?')) else '.'}")


def _fault_at(rest: str) -> str:
    if rest[0] == "`":
        return "a pair of backticks has no name in it" if rest.startswith("``") else "a backtick is not closed"
    return f"{rest[0]!r} has no meaning outside a call. Put a column's name between backticks, and Python inside I()"


def _end_of_code(text: str, start: int) -> int:
    """Where the bracket at `start` closes, or the last of those that follow at once, as in f(x)[0]."""
    awaited: list[str] = []
    for found in _BRACKET_IN_CODE.finditer(text, start):
        if len(found[0]) == 1:
            _pair(text, found[0], awaited)
        if not awaited and (found[0] == "}" or not text.startswith(("(", "["), found.end())):
            return found.end()
    raise unparsable(text, f"a {awaited[-1]!r} is missing")


def _pair(text: str, bracket: str, awaited: list[str]) -> None:
    """Update the stack of closing brackets that are still to come."""
    if bracket in _CLOSERS:
        awaited.append(_CLOSERS[bracket])
    elif not awaited or awaited.pop() != bracket:
        raise unparsable(text, f"a {bracket!r} closes no bracket of its kind")
    if len(awaited) > MOST_NESTING:
        raise unparsable(text, f"its brackets are nested over {MOST_NESTING} deep")
