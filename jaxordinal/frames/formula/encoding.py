"""Terms to design columns, through formulaic unless a term is just a column."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError
from jaxordinal.frames.formula.adapter import (
    INTERCEPT_NAME,
    Encoder,
    Factor,
    Term,
    Units,
    Values,
    dummy_name,
    factors_of,
    is_column,
)
from jaxordinal.frames.formula.states import BSpline, CubicSpline, States
from jaxordinal.frames.formula.syntax import parse_terms, without_intercept
from jaxordinal.frames.formula.trials import check_arithmetic, check_row_by_row
from jaxordinal.model.coding import MOST_DENSE_DUMMIES, CodedColumn, Coding


@dataclass(frozen=True)
class Environment:
    """What terms see besides the variables.

    Attributes:
        context: the caller's own objects.
        states: the state of each transform that is not to be learned from the rows.
        categories: the levels of each categorical factor that is not to be learned from them.
    """

    context: dict[str, Any]
    states: States = field(default_factory=dict)
    categories: dict[str, list[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Encoding:
    """What turns variables into the columns of some terms, the same way for any rows.

    Attributes:
        names: each term's column names.
        encoder: it makes the columns of all but the terms that are just a column.
        kept: if some of a term's columns are aliased, which of them remain in `names`.
    """

    names: dict[Term, list[str]]
    encoder: Encoder | None
    context: dict[str, Any]
    kept: dict[Term, np.ndarray] = field(default_factory=dict)

    @classmethod
    def learn(
        cls, terms: Sequence[Term], values: Values, n_rows: int, environment: Environment
    ) -> tuple["Encoding", dict[Term, list[np.ndarray]]]:
        """The encoding that these rows define, and their columns."""
        context, names = environment.context, _plain_terms(terms, values)
        columns = {term: _plain_columns(term, values, n_rows) for term in names}
        rest = [term for term in terms if term not in names]
        tried = without_intercept(rest) if n_rows else ()  # A loaded fit has no rows to try its terms on.
        for factor in factors_of(tried):
            check_arithmetic(factor, values, context)

        encoder = None
        if without_intercept(rest):
            encoder, encoded = Encoder.learn(rest, values, n_rows, context, environment.states, environment.categories)
            columns |= encoded
            names |= encoder.names
        elif rest:
            (intercept,) = rest
            columns[intercept], names[intercept] = _plain_columns(intercept, values, n_rows), [INTERCEPT_NAME]
        encoding = cls({term: names[term] for term in terms}, encoder, context)
        if n_rows:
            _check_names(encoding.names)
        for term in tried:
            check_row_by_row(term, values, columns[term], context, partial(encoding._term_columns, term))
        return encoding, columns

    def only(self, terms: Sequence[Term]) -> "Encoding":
        """The encoding of some of the terms, which then needs only their variables."""
        encoded = [term for term in terms if self.encoder and term in self.encoder.terms]
        encoder = self.encoder.only(encoded) if self.encoder and encoded else None
        return replace(self, names={term: self.names[term] for term in terms}, encoder=encoder)

    @property
    def column_names(self) -> list[str]:
        return [name for names in self.names.values() for name in names]

    @property
    def knots(self) -> np.ndarray:
        """The distinct knots of all the splines together, in increasing order."""
        states = self.encoder.states.values() if self.encoder else ()
        splines = [state for state in states if isinstance(state, BSpline | CubicSpline)]
        return np.unique([knot for spline in splines for knot in spline.knots])

    @property
    def environment(self) -> Environment:
        """What would make the same encoding without any rows."""
        if self.encoder is None:
            return Environment(self.context)
        return Environment(self.context, self.encoder.states, self.encoder.categories)

    def columns(self, values: Values, n_rows: int, units: Units | None = None) -> list[np.ndarray]:
        encoded = self.encoder.columns(values, n_rows, self.context, units) if self.encoder else {}
        encoded |= {term: _plain_columns(term, values, n_rows) for term in self.names.keys() - encoded.keys()}
        encoded |= {term: list(compress(encoded[term], self.kept[term])) for term in self.kept.keys() & self.names}
        return [column for term in self.names for column in encoded[term]]

    def without(self, dropped: np.ndarray) -> "Encoding":
        """The encoding that leaves out the columns which a mask marks."""
        ends = np.cumsum([len(names) for names in self.names.values()], dtype=int)
        kept = dict(zip(self.names, np.split(~dropped, ends), strict=False))
        return replace(self, names={t: list(compress(names, kept[t])) for t, names in self.names.items()}, kept=kept)

    def has_factor(self, term: Term) -> bool:
        """Whether some part of a term is categorical."""
        if self.encoder is None or term not in self.encoder.terms:
            return self.names[term] != [term.factors[0].expr]
        return any(factor.expr in self.encoder.categories for factor in term.factors)

    def _term_columns(self, term: Term, values: Values, n_rows: int) -> list[np.ndarray]:
        return self.only([term]).columns(values, n_rows)


def with_intercept(terms: Sequence[Term]) -> list[Term]:
    """Thresholds are the intercept, so factors are coded against one whatever the formula says."""
    return [*parse_terms("1"), *without_intercept(terms)]


def _check_names(names: dict[Term, list[str]]) -> None:
    """Slopes and columns are found by name, so a term without one would vanish, and two of one name be confused."""
    owners: dict[str, Term] = {}
    for term in without_intercept(names):
        if not names[term]:
            raise DataError(f"The term {term} makes no column, as when it has only one level. Remove it.")
        for name in names[term]:
            if (other := owners.setdefault(name, term)) != term:
                raise DataError(f"The terms {other} and {term} both make a column named {name!r}. Rename a variable.")


def _plain_terms(terms: Sequence[Term], values: Values) -> dict[Term, list[str]]:
    """The column names of each term that is a bare column, and in no interaction. These are quicker made here."""
    uses = Counter(factor for term in terms for factor in term.factors)
    has_intercept = any(not term.degree for term in terms)
    alone = {term: term.factors[0] for term in terms if len(term.factors) == 1 and uses[term.factors[0]] == 1}
    return {term: names for term, factor in alone.items() if (names := _plain_names(factor, values, has_intercept))}


def _plain_names(factor: Factor, values: Values, has_intercept: bool) -> list[str]:
    """The name of a bare number, or those of a bare factor's dummies. Anything else needs an `Encoder`."""
    column = values.get(factor.expr) if is_column(factor) else None
    if isinstance(column, pd.Categorical) and has_intercept:
        return [dummy_name(factor.expr, level) for level in column.categories[1:]]
    return [factor.expr] if _is_number(column) else []


def _is_number(column: Any) -> bool:
    return isinstance(column, CodedColumn) or (isinstance(column, np.ndarray) and column.dtype == float)


def _plain_columns(term: Term, values: Values, n_rows: int) -> list[np.ndarray]:
    """The columns of the intercept, of a bare number or of a bare factor."""
    if not term.degree:
        return [np.broadcast_to(1.0, n_rows)]
    column = values[term.factors[0].expr]
    if not isinstance(column, pd.Categorical):
        return [column]
    if (width := len(column.categories) - 1) > MOST_DENSE_DUMMIES:
        return Coding(width, [column.codes.astype(np.int32) - 1]).columns
    later_levels = np.arange(1, len(column.categories), dtype=column.codes.dtype)
    return list((column.codes == later_levels[:, None]).view(np.int8))
