"""Tokens to terms, by the operators of Wilkinson and Rogers (1973). Nothing here runs any of a formula's code.

The terms and their order are those that formulaic gives. Its parser is not used, because it misreads brackets and
backticks inside strings, takes minutes over a sum of thousands of columns, and sets no limit to a product.
"""

import re
from collections import deque

from jaxordinal.errors import DataError
from jaxordinal.frames.formula.adapter import Factor, Term, column_factor, expression, new_factor
from jaxordinal.frames.formula.expressions import code_text, tidy_code
from jaxordinal.frames.formula.tokens import Token, read_tokens, unparsable
from jaxordinal.model.model import MAX_DENSE_PARAMETERS

Sum = dict[frozenset[str], tuple[str, ...]]
"""Terms in order. Each is the set of its factors' texts, which maps to those texts as they were first written."""

_ONE: Sum = {frozenset(["1"]): ("1",)}
_NUMBER = re.compile(r"[0-9]+\.[0-9]*|\.[0-9]+|[1-9][0-9]*")
_MOST_PRODUCTS = 10**6  # Those that repeat a term count too, since they take as long.


def read_terms(text: str, *, intercept: bool = False) -> tuple[Term, ...]:
    """The terms of a right-hand side, by degree. With `intercept`, they are read as if they followed a 1."""
    reader = _Reader(text)
    found = reader.sum(_ONE if intercept else {}) if reader.tokens else _ONE if intercept else {}
    reader.check_end()
    terms = [Term(reader.factors[name] for name in names) for names in found.values()]
    unscaled: dict[frozenset[str], Term] = {}
    for key, term in zip(found, terms, strict=True):
        variables = key - reader.numbers
        if not variables and key not in _ONE:
            raise unparsable(text, f"{term} is a number, and only 0 and 1 can stand alone. Arithmetic goes inside I()")
        if (twin := unscaled.setdefault(variables, term)) is not term:
            raise unparsable(text, f"{twin} and {term} differ only by a number. Arithmetic goes inside I()")
    return tuple(sorted(terms, key=lambda term: term.degree))


def factor_of(token: Token) -> Factor:
    """The factor that a name, some code or a number stands for."""
    if token.role == "name":
        return column_factor(token.text)
    if token.role == "code":
        try:
            return new_factor(tidy_code(token.text), "python")
        except SyntaxError as error:
            raise unparsable(token.text, error.msg) from error
    return new_factor(token.text, "literal")


class _Reader:
    """A recursive descent. From the loosest to the tightest, the operators are + and -; *, / and %in%; :; and ^."""

    def __init__(self, text: str) -> None:
        self.tokens = deque(read_tokens(text))
        self.factors = {"1": new_factor("1", "literal")}
        self.numbers = {"1"}
        self._text, self._n_products = text, 0

    def sum(self, start: Sum) -> Sum:
        total, sign = dict(start), self._sign() or "+"
        while sign:
            if self.tokens and self.tokens[0][:2] == ("0", "number"):  # To add 0 is to subtract 1.
                self.tokens.popleft()
                if self._take("*", "/", "%in%", ":"):
                    raise unparsable(self._text, "0 cannot be part of a product")
                terms, sign = _ONE, "-" if sign == "+" else "+"
            else:
                terms = self._crossing()
            for key, names in terms.items():
                if sign == "+":
                    total.setdefault(key, names)
                else:
                    total.pop(key, None)
            sign = self._sign()
        return total

    def check_end(self) -> None:
        if self.tokens:
            raise self._misplaced(self.tokens[0])

    def _crossing(self) -> Sum:
        left = self._interaction()
        while symbol := self._take("*", "/", "%in%"):
            right = self._interaction()
            if symbol == "*":
                left = _joined(left, right, self._times(left, right))
            else:
                left = self._nested(left, right) if symbol == "/" else self._nested(right, left)
        return left

    def _interaction(self) -> Sum:
        left = self._operand()
        while self._take(":"):
            left = self._times(left, self._operand())
        return left

    def _operand(self) -> Sum:
        if not self.tokens:
            raise unparsable(self._text, "it ends where a term should follow")
        token = self.tokens.popleft()
        if token.opens:
            terms = self.sum({})
            if (closing := self.tokens.popleft()).role != "bracket" or closing.opens:
                raise self._misplaced(closing)
            return self._power(terms) if self._take("^", "**") else terms
        if token.role == "dot":
            raise unparsable(self._text, "'.' stands for the other columns only among a formula's fixed terms")
        if token.role in ("operator", "bracket"):
            raise unparsable(self._text, f"a term is missing before {token.text!r}")
        name = self._remembered(token)
        return {frozenset([name]): (name,)}

    def _power(self, terms: Sum) -> Sum:
        """(a + b + c)^2 is (a + b + c):(a + b + c), in which a:a is a."""
        exponent = self.tokens.popleft() if self.tokens else None
        if exponent is None or exponent.role != "number" or not re.fullmatch("[1-9][0-9]{0,8}", exponent.text):
            raise unparsable(self._text, "a power must be a whole number from 1, as in (a + b + c)^2")
        power = terms
        for _ in range(min(int(exponent.text), len(terms)) - 1):  # A higher power has no further terms.
            power = self._times(power, terms)
        return power

    def _nested(self, outer: Sum, inner: Sum) -> Sum:
        """(a + b) / c is a + b + a:b:c."""
        if not outer:
            raise unparsable(self._text, "it nests terms within none")
        every = tuple(dict.fromkeys(name for names in outer.values() for name in names))
        return _joined(outer, self._times({frozenset(every): every}, inner))

    def _times(self, left: Sum, right: Sum) -> Sum:
        self._n_products += len(left) * len(right)
        product: Sum = {}
        for key, names in left.items():
            for other_key, others in right.items():
                if (both := key | other_key) not in product:
                    product[both] = (*names, *(name for name in others if name not in key))
            if len(product) > MAX_DENSE_PARAMETERS or self._n_products > _MOST_PRODUCTS:
                raise DataError(
                    f"The formula multiplies out to too many terms; the limit is {MAX_DENSE_PARAMETERS:,}. Ask for "
                    "fewer interactions: (a + b + c)^2 has only those of two factors."
                )
        return product

    def _remembered(self, token: Token) -> str:
        """The text of a token's factor. Factors are known by their text, so one text must have one meaning."""
        if token.role == "number":
            if not _NUMBER.fullmatch(token.text):
                raise unparsable(self._text, f"{token.text} is no number that a term can be multiplied by")
            self.numbers.add(token.text)
        factor = factor_of(token)
        first = self.factors.setdefault(factor.expr, factor)
        if first.eval_method != factor.eval_method and code_text(expression(first)) != code_text(expression(factor)):
            raise DataError(f"In the formula, {factor.expr} is both a column's name and code. Rename the column.")
        return factor.expr

    def _sign(self) -> str:
        return self.tokens.popleft().sign if self.tokens and self.tokens[0].sign else ""

    def _take(self, *symbols: str) -> str:
        return self.tokens.popleft().text if self.tokens and self.tokens[0].is_operator(*symbols) else ""

    def _misplaced(self, token: Token) -> DataError:
        if token.role == "operator":
            return unparsable(self._text, f"it has a stray {token.text!r}")
        reason = f"an operator is missing before {token.text!r}. Put a name with spaces between backticks"
        return unparsable(self._text, f"{reason}, and no space between a function and its bracket")


def _joined(*sums: Sum) -> Sum:
    """Unlike the union of dictionaries, this keeps a term's factors in their first order."""
    total: Sum = {}
    for terms in sums:
        for key, names in terms.items():
            total.setdefault(key, names)
    return total
