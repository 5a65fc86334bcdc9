"""Short labels for the parameters of long terms, in summaries, tables and plots."""

import ast
from collections import Counter
from collections.abc import Iterable

from jaxordinal.api.record import Schema
from jaxordinal.frames.formula.adapter import expression, factors_of
from jaxordinal.frames.formula.expressions import code_text

_LONGEST_CALL = 24


def short_names(names: Iterable[str], *schemas: Schema) -> list[str]:
    """A long call keeps only its first argument, as in bs(age), unless two calls would then look alike."""
    terms = [term for schema in schemas for term in (*schema.blueprint.terms, *schema.blueprint.scale.names)]
    short = {}
    for factor in factors_of(terms):
        is_call = isinstance(call := expression(factor), ast.Call) and len(factor.expr) > _LONGEST_CALL
        short[factor.expr] = code_text(ast.Call(call.func, call.args[:1], [])) if is_call else factor.expr  # type: ignore[attr-defined]
    uses, labels = Counter(short.values()), list(names)
    for code in sorted(short, key=len, reverse=True):
        if short[code] != code and uses[short[code]] == 1 and not short[code].endswith("()"):
            labels = [label.replace(code, short[code]) for label in labels]
    return labels
