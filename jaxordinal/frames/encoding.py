"""Terms to design columns, through formulaic unless a term is just a column."""

import ast
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor, Term
from formulaic.transforms import TRANSFORMS

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.formula import expression, functions_in, names_in, parse_terms, without_intercept

Values = Mapping[str, Any]  # decoded variables, all of one length
MAX_FACTOR_LEVELS = 5000


def _categorical(data: Any, *arguments: Any, **options: Any) -> Any:
    """formulaic's C, which would make a column for each value of a computed number."""
    if len(data) > MAX_FACTOR_LEVELS and (count := len(pd.unique(pd.Series(data)))) > MAX_FACTOR_LEVELS:
        raise ValueError(f"it has {count:,} levels, and a factor may have up to {MAX_FACTOR_LEVELS:,}")
    return TRANSFORMS["C"](data, *arguments, **options)


BUILT_IN = {"C": _categorical, "exp10": partial(np.power, 10.0)}  # formulaic's exp10 is the tenth power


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
    """

    names: dict[Term, list[str]]
    spec: ModelSpec | None
    context: dict[str, Any]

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
            spec, encoded = _materialize(spec, values, n_rows, context)
            columns |= encoded
            named |= {row.term: list(row.columns) for row in spec.structure or ()}
        elif rest:
            columns[rest[0]], named[rest[0]] = [np.broadcast_to(1.0, n_rows)], ["Intercept"]
        encoding = cls({term: named[term] for term in terms}, spec, context)
        if spec is not None and n_rows:
            encoding._check_row_by_row(values, columns)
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
        encoded = _materialize(self.spec, values, n_rows, self.context)[1] if self.spec else {}
        for term in self.names.keys() - encoded.keys():
            encoded[term] = _plain_columns(
                values[term.factors[0].expr] if term.degree else np.broadcast_to(1.0, n_rows)
            )
        return [column for term in self.names for column in encoded[term]]

    def _check_row_by_row(self, values: Values, columns: dict[Term, list[np.ndarray]]) -> None:
        """A term such as I(x - x.mean()) would silently mean something else on new rows."""
        for term in self.names:
            if not columns[term] or all(_acts_on_rows(expression(factor), self.context) for factor in term.factors):
                continue
            together = np.nan_to_num(columns[term])
            # Alone, a row is its own mean, minimum and maximum, which both extremes cannot be.
            for row in (together[0].argmin(), together[0].argmax()):
                try:
                    alone = self.only([term]).columns({name: column[[row]] for name, column in values.items()}, 1)
                    same = np.allclose(np.nan_to_num(alone)[:, 0], together[:, row], rtol=1e-9, atol=1e-12)
                except DataError:
                    same = False
                if not same:
                    raise DataError(
                        f"The value of {term} in a row depends on the other rows, so new data would change its "
                        "meaning. Use center(), scale(), poly() or bs(), or compute the column beforehand."
                    )


def _acts_on_rows(node: ast.expr, context: dict[str, Any]) -> bool:
    """Whether only operators and formulaic's own transforms are used, which need no trial."""
    opaque = any(isinstance(part, ast.Attribute | ast.Subscript) for part in ast.walk(node))
    # formulaic gives its state to only one of two equal calls.
    calls = [ast.dump(part) for part in ast.walk(node) if isinstance(part, ast.Call)]
    return not opaque and len(set(calls)) == len(calls) and functions_in(node) <= TRANSFORMS.keys() - {"lag", *context}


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


def _outside_spline(spec: ModelSpec, frame: pd.DataFrame) -> str:
    for code, state in spec.transform_state.items():
        lower, upper = state.get("lower_bound"), state.get("upper_bound")
        name = code.partition("(")[2].split(",")[0].rstrip(")")
        if lower is None or name not in frame or "extrapolation" in code:
            continue
        if len(outside := frame[name][~frame[name].between(lower, upper)]):
            return (
                f"{code} is defined for {name} from {lower:g} to {upper:g}, not at {outside.iloc[0]:g}. Refit with "
                "its lower_bound= and upper_bound=, or with extrapolation='extend'."
            )
    return ""


def _materialize(
    spec: ModelSpec, values: Values, n_rows: int, context: dict[str, Any]
) -> tuple[ModelSpec, dict[Term, list[np.ndarray]]]:
    used = {name for term in spec.terms for factor in term.factors for name in names_in(expression(factor))}
    frame = pd.DataFrame({name: values[name] for name in used & values.keys()}, pd.RangeIndex(n_rows), copy=False)
    try:
        with np.errstate(all="ignore"):  # the caller names the rows that are not finite
            materializer = spec.get_materializer(frame, context=BUILT_IN | context)
            matrix: Any = materializer.get_model_matrix(spec)
        columns = {name: np.asarray(column, float) for name, column in matrix.__wrapped__.items()}
    except (FormulaicError, ValueError, TypeError) as error:
        raise DataError(_outside_spline(spec, frame) or f"The formula cannot be evaluated: {error}") from error
    spec = matrix.model_spec
    for code, factor in materializer.factor_cache.items():
        known = spec.encoder_state.get(code, (None, {}))[1].get("categories")
        if (
            known is not None
            and code not in values
            and (unseen := set(pd.unique(pd.Series(factor.values.__wrapped__))) - set(known))
        ):
            raise DataError(f"{code} takes the values {listing(unseen)}, but its levels are {listing(known)}.")
    return spec, {row.term: [columns[name] for name in row.columns] for row in spec.structure or ()}
