"""Terms to columns by formulaic's materializer, with guards on what the terms see and make."""

import ast
import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic import FactorValues, ModelSpec, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.materializers import PandasMaterializer
from formulaic.parser.types import Factor, Term
from formulaic.transforms.contrasts import TreatmentContrasts

from jaxordinal.errors import DataError, UnseenLevelError, listing
from jaxordinal.frames.formula.adapter.built_in import BUILT_IN
from jaxordinal.frames.formula.adapter.dummies import Named, as_codes, coded_product, is_coded
from jaxordinal.frames.formula.adapter.evaluation import Runner, Values, read_only
from jaxordinal.frames.formula.adapter.terms import factors_of, names_used
from jaxordinal.frames.formula.expressions import parse_code
from jaxordinal.frames.formula.states import BSpline, States
from jaxordinal.frames.formula.transforms import check_factor_size, check_width
from jaxordinal.frames.tables.labels import distinct, positions
from jaxordinal.model.coding import MOST_DENSE_DUMMIES, CodedColumn

Columns = dict[Term, list[np.ndarray]]
Units = Mapping[str, np.ndarray]
"""Stand-ins (n, c) for some factors: each row is 1 at one of the factor's columns or levels, and else 0."""
INTERCEPT_NAME = "Intercept"


def dummy_name(column: str, level: object) -> str:
    """The name that formulaic gives to a level's dummy, when a factor is coded against its first level."""
    return f"{column}[T.{level}]"


@dataclass(frozen=True)
class Encoder:
    """Makes the columns of some terms, in the same way for any rows."""

    _spec: ModelSpec
    states: States

    @classmethod
    def learn(
        cls,
        terms: Sequence[Term],
        values: Values,
        n_rows: int,
        context: Mapping[str, Any],
        states: States,
        categories: Mapping[str, list[Any]],
    ) -> tuple["Encoder", Columns]:
        """The encoder that these rows define, apart from the given states and levels, and their columns."""
        levels = {code: (Factor.Kind.CATEGORICAL, {"categories": known}) for code, known in categories.items()}
        spec = ModelSpec(
            SimpleFormula(terms), materializer="pandas", na_action="ignore", output="pandas", encoder_state=levels
        )
        return cls(spec, deepcopy(states))._materialize(values, n_rows, context)

    @property
    def terms(self) -> list[Term]:
        return self._spec.terms

    @property
    def names(self) -> dict[Term, list[str]]:
        """The names of each term's columns."""
        return {row.term: list(row.columns) for row in self._spec.structure or ()}

    @property
    def categories(self) -> dict[str, list[Any]]:
        """The levels of each categorical factor."""
        levels = {code: _known_levels(self._spec, code) for code in self._spec.encoder_state}
        return {code: list(known) for code, known in levels.items() if known is not None}

    def only(self, terms: Sequence[Term]) -> "Encoder":
        """The encoder of some of the terms, each still coded as it was among all of them."""
        return self if len(terms) == len(self.terms) else replace(self, _spec=self._spec.subset(SimpleFormula(terms)))

    def columns(self, values: Values, n_rows: int, context: Mapping[str, Any], units: Units | None = None) -> Columns:
        _, columns = self._materialize(values, n_rows, context, units)
        return columns

    def _materialize(
        self, values: Values, n_rows: int, context: Mapping[str, Any], units: Units | None = None
    ) -> tuple["Encoder", Columns]:
        """The encoder with all that these rows taught it, and each term's columns."""
        used = set(names_used(factors_of(self.terms)))
        variables = {name: read_only(values[name]) for name in used & values.keys()}
        frame, states = pd.DataFrame(variables, pd.RangeIndex(n_rows), copy=False), dict(self.states)
        try:
            with np.errstate(all="ignore"):  # The caller names the rows that are not finite.
                materializer = _Materializer(frame, {**BUILT_IN, **context}, self._spec, states, units or {})
                matrix: Any = materializer.get_model_matrix(self._spec)
            columns = {name: _as_column(name, column, n_rows) for name, column in matrix.__wrapped__.items()}
        except (FormulaicError, ValueError, TypeError, MemoryError) as error:
            for refusal in (error, error.__cause__):
                if isinstance(refusal, DataError):
                    raise refusal from None
            reason = _outside_spline(self.states, frame) or f"The formula cannot be evaluated: {error}"
            raise DataError(reason) from error
        taught = Encoder(matrix.model_spec, states)
        for code, taken in materializer.levels_taken.items():
            _check_known(code, taken, _known_levels(taught._spec, code))  # C(levels=...) shows its levels only now.
        return taught, {term: [columns[name] for name in names] for term, names in taught.names.items()}


class _Materializer(PandasMaterializer):
    """It overrides formulaic's private steps that run code, and that evaluate, encode, multiply and join factors."""

    def __init__(
        self, frame: pd.DataFrame, context: dict[str, Any], spec: ModelSpec, states: States, units: Units
    ) -> None:
        super().__init__(frame, context)
        self._spec, self._states, self._width, self._dense_width = spec, states, 0, 0
        self._units = units
        self.levels_taken: dict[str, pd.Index] = {}

    @PandasMaterializer.override
    def _evaluate(self, expr: str, metadata: Any, spec: ModelSpec) -> tuple[Any, set[Any]]:
        """formulaic also asks for the variables that the code used, which nothing here reads."""
        runner = Runner(self.layered_context, self._states, spec=spec, metadata=metadata)
        return runner.run(parse_code(expr)), set()

    @PandasMaterializer.override
    def _evaluate_factor(self, factor: Factor, spec: ModelSpec, drop_rows: set[int]) -> Any:
        """A categorical factor that code computes gets the checks of a categorical column."""
        evaluated, code = super()._evaluate_factor(factor, spec, drop_rows), factor.expr
        if evaluated.metadata.kind is not Factor.Kind.CATEGORICAL or code in self.data:
            return evaluated
        column = pd.Series(evaluated.values.__wrapped__)
        codes, levels = pd.factorize(column, use_na_sentinel=False)
        # A categorical gets a column for each level that it declares, whether or not any row has it.
        declared = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else ()
        check_factor_size(code, max(len(levels), len(declared)))
        known = _known_levels(self._spec, code)
        if levels.dtype.kind == "f":
            levels = _without_twins(levels, known)
            merged = FactorValues(levels.to_numpy()[codes], metadata=evaluated.metadata)
            evaluated = self.factor_cache[code] = replace(evaluated, values=merged)
        _check_known(code, levels, known, codes)
        self.levels_taken[code] = levels
        return evaluated

    @PandasMaterializer.override
    def _encode_evaled_factor(self, factor: Any, spec: ModelSpec, drop_rows: Any, reduced_rank: bool = False) -> Named:
        """formulaic encodes one row of each level. If that gives dummies, the real rows get only their codes."""
        if (units := self._units.get(factor.expr)) is not None:
            if (known := _known_levels(spec, factor.expr)) is None:
                names = super()._encode_evaled_factor(factor, spec, drop_rows, reduced_rank)
                return dict(zip(names, units.T[-len(names) :], strict=False))  # Only the first can have been dropped.
            factor = replace(factor, values=FactorValues(pd.Series(known)[units.argmax(1)], metadata=factor.metadata))
        if factor.metadata.kind is not Factor.Kind.CATEGORICAL or factor.metadata.encoded or not self.nrows:
            return super()._encode_evaled_factor(factor, spec, drop_rows, reduced_rank)
        levels, distinct_values = pd.factorize(pd.Series(factor.values.__wrapped__), use_na_sentinel=False)
        few = replace(factor, values=FactorValues(pd.Series(distinct_values), metadata=factor.metadata))
        by_level = super()._encode_evaled_factor(few, spec, drop_rows, reduced_rank)
        state = spec.encoder_state.get(factor.expr, (None, {}))[1].get("contrasts")
        if isinstance(getattr(state, "contrasts", None), TreatmentContrasts):
            return as_codes(by_level, levels)
        check_width(factor.expr, len(by_level), self.nrows)
        return {name: np.asarray(column)[levels] for name, column in by_level.items()}

    @PandasMaterializer.override
    def _get_columns_for_term(self, factors: list[Named], spec: ModelSpec, scale: float = 1) -> Named:
        width, dummies = math.prod(map(len, factors)), math.prod(len(factor) for factor in factors if is_coded(factor))
        self._width += width
        self._dense_width += width // dummies if dummies > MOST_DENSE_DUMMIES else width
        check_width("The formula", self._width, 0)
        check_width("The formula", self._dense_width, self.nrows)
        if dummies > MOST_DENSE_DUMMIES:
            return coded_product(factors, scale)
        factors = [{name: np.asarray(column) for name, column in factor.items()} for factor in factors]
        return super()._get_columns_for_term(factors, spec, scale)

    @PandasMaterializer.override
    def _combine_columns(self, cols: Sequence[tuple[str, Any]], spec: ModelSpec, drop_rows: Any) -> Named:
        return dict(cols)


def _as_column(name: str, column: Any, n_rows: int) -> Any:
    if isinstance(column, CodedColumn):
        return column
    if np.iscomplexobj(column):
        raise DataError(f"The term {name} gives complex numbers. Take their np.real, np.imag or np.abs.")
    if (column := np.asarray(column, float)).shape != (n_rows,):
        raise DataError(f"The term {name} does not give one value for each row. The thresholds are the intercept.")
    return column


def _known_levels(spec: ModelSpec, code: str) -> list[Any] | None:
    _, state = spec.encoder_state.get(code, (None, {}))
    return state.get("categories")


def _without_twins(levels: pd.Index, known: list[Any] | None) -> pd.Index:
    """Replace each float by the level that it differs from only by rounding."""
    if known is None:
        codes, merged = distinct(levels)
        return merged[codes]
    found = positions(levels, known)
    return pd.Index([level if at < 0 else known[at] for level, at in zip(levels, found, strict=True)])


def _check_known(code: str, taken: pd.Index, known: list[Any] | None, codes: Any = ()) -> None:
    """`codes` are the rows', into the levels that they take."""
    if known is not None and (unseen := set(taken) - (listed := set(known))):
        rows = np.flatnonzero(np.isin(codes, [at for at, level in enumerate(taken) if level not in listed]))
        raise UnseenLevelError(f"{code} takes the values {listing(unseen)}, but its levels are {listing(known)}.", rows)


def _outside_spline(states: States, frame: pd.DataFrame) -> str:
    """A sentence on the first variable that leaves the range of its B-spline, or nothing."""
    for text, state in states.items():
        match state, parse_code(text):
            case BSpline([lower, *_, upper]), ast.Call(_, [ast.Name(name), *_]) if name in frame:
                outside = frame[name][~frame[name].between(lower, upper)]
                if len(outside) and "extrapolation" not in text:
                    return (
                        f"{text} is defined for {name} from {lower:g} to {upper:g}, not at {outside.iloc[0]:g}. "
                        "Refit with its lower_bound= and upper_bound=, or with extrapolation='extend'."
                    )
    return ""
