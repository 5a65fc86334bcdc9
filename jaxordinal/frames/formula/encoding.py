"""Terms to design columns, through formulaic unless a term is just a column."""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.parser.types import Factor, Term

from jaxordinal.frames.formula.adapter import Values, materialize
from jaxordinal.frames.formula.syntax import parse_terms, without_intercept
from jaxordinal.frames.formula.trials import check_arithmetic, check_row_by_row


@dataclass(frozen=True)
class Scope:
    """What terms see besides the variables.

    Attributes:
        context: the caller's own objects.
        state: formulaic's state of each transform that is not to be learned from the rows.
        categories: likewise, the levels of each categorical factor.
    """

    context: dict[str, Any]
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    categories: dict[str, list[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Encoding:
    """What turns variables into the columns of some terms, the same way for any rows.

    Attributes:
        names: each term's column names.
        spec: formulaic's state, for all but the terms that are just a column.
        kept: if some of a term's columns are aliased, which of them remain in `names`.
    """

    names: dict[Term, list[str]]
    spec: ModelSpec | None
    context: dict[str, Any]
    kept: dict[Term, np.ndarray] = field(default_factory=dict)

    @classmethod
    def learn(
        cls, terms: Sequence[Term], values: Values, n_rows: int, scope: Scope
    ) -> tuple["Encoding", dict[Term, list[np.ndarray]]]:
        """The encoding that these rows define, and their columns."""
        context = scope.context
        uses = Counter(factor.expr for term in terms for factor in term.factors)
        has_intercept = any(not term.degree for term in terms)
        plain = {
            term: names
            for term in terms
            if len(term.factors) == 1
            and uses[term.factors[0].expr] == 1
            and (names := _plain_names(term.factors[0], values, has_intercept))
        }
        rest = [term for term in terms if term not in plain]
        columns = {term: _plain_columns(values[term.factors[0].expr]) for term in plain}
        spec, named = None, dict(plain)
        if without_intercept(rest):
            for factor in dict.fromkeys(factor for term in rest for factor in term.factors) if n_rows else ():
                check_arithmetic(factor, values, context)
            spec = ModelSpec(
                SimpleFormula(rest),
                materializer="pandas",
                na_action="ignore",
                output="pandas",
                transform_state=deepcopy(scope.state),
                encoder_state={
                    code: (Factor.Kind.CATEGORICAL, {"categories": levels}) for code, levels in scope.categories.items()
                },
            )
            spec, encoded = materialize(spec, values, n_rows, context)
            columns |= encoded
            named |= {row.term: list(row.columns) for row in spec.structure or ()}
        elif rest:
            columns[rest[0]], named[rest[0]] = [np.broadcast_to(1.0, n_rows)], ["Intercept"]
        encoding = cls({term: named[term] for term in terms}, spec, context)
        for term in without_intercept(rest) if n_rows else ():
            check_row_by_row(term, values, columns[term], context, partial(encoding._term_columns, term))
        return encoding, columns

    def only(self, terms: Sequence[Term]) -> "Encoding":
        """The encoding of some of the terms, which then needs only their variables."""
        encoded = [term for term in terms if self.spec is not None and term in self.spec.terms]
        spec = self.spec
        if spec is not None and len(encoded) < len(spec.terms):
            spec = spec.subset(SimpleFormula(encoded)) if encoded else None
        return replace(self, names={term: self.names[term] for term in terms}, spec=spec)

    @property
    def column_names(self) -> list[str]:
        return [name for names in self.names.values() for name in names]

    @property
    def knots(self) -> np.ndarray:
        """Of all the splines."""
        states = self.spec.transform_state.values() if self.spec else ()
        return np.unique([knot for state in states for knot in state.get("knots", ())])

    @property
    def scope(self) -> Scope:
        """What would make the same encoding without any rows."""
        if self.spec is None:
            return Scope(self.context)
        states = {code: state for code, (_, state) in self.spec.encoder_state.items()}
        categories = {code: list(state["categories"]) for code, state in states.items() if "categories" in state}
        return Scope(self.context, self.spec.transform_state, categories)

    def columns(self, values: Values, n_rows: int) -> list[np.ndarray]:
        encoded = materialize(self.spec, values, n_rows, self.context)[1] if self.spec else {}
        for term in self.names.keys() - encoded.keys():
            encoded[term] = _plain_columns(
                values[term.factors[0].expr] if term.degree else np.broadcast_to(1.0, n_rows)
            )
        encoded |= {term: list(compress(encoded[term], self.kept[term])) for term in self.kept.keys() & self.names}
        return [column for term in self.names for column in encoded[term]]

    def without(self, dropped: np.ndarray) -> "Encoding":
        """Without the columns of a mask."""
        ends = np.cumsum([len(names) for names in self.names.values()], dtype=int)
        kept = dict(zip(self.names, np.split(~dropped, ends), strict=False))
        return replace(self, names={t: list(compress(names, kept[t])) for t, names in self.names.items()}, kept=kept)

    def has_factor(self, term: Term) -> bool:
        """Whether some part of a term is categorical."""
        if self.spec is None or term not in self.spec.terms:
            return self.names[term] != [term.factors[0].expr]
        return any(factor.expr in self.scope.categories for factor in term.factors)

    def _term_columns(self, term: Term, values: Values, n_rows: int) -> list[np.ndarray]:
        return self.only([term]).columns(values, n_rows)


def with_intercept(terms: Sequence[Term]) -> list[Term]:
    """Thresholds are the intercept, so factors are coded against one whatever the formula says."""
    return [*parse_terms("1"), *without_intercept(terms)]


def _plain_names(factor: Factor, values: Values, has_intercept: bool) -> list[str]:
    """Of a bare number, or of a bare factor's dummies. None for what only formulaic can encode."""
    column = values.get(factor.expr) if factor.eval_method is Factor.EvalMethod.LOOKUP else None
    if isinstance(column, pd.Categorical) and has_intercept:
        return [f"{factor.expr}[T.{level}]" for level in column.categories[1:]]
    return [factor.expr] if isinstance(column, np.ndarray) and column.dtype == float else []


def _plain_columns(column: Any) -> list[np.ndarray]:
    if isinstance(column, pd.Categorical):  # a byte a row, since a factor may have thousands
        return list(
            (column.codes == np.arange(1, len(column.categories), dtype=column.codes.dtype)[:, None]).view(np.int8)
        )
    return [column]
