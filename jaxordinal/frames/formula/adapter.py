"""Running formulaic on the variables, with guards on what its terms see and make."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic import FactorValues, ModelSpec
from formulaic.errors import FormulaicError
from formulaic.materializers import PandasMaterializer
from formulaic.parser.types import Factor, Term

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.formula.syntax import expression, names_in
from jaxordinal.frames.formula.transforms import BUILT_IN, check_width
from jaxordinal.frames.tables.labels import distinct, positions

Values = Mapping[str, Any]  # Decoded variables, all of one length.
MAX_FACTOR_LEVELS = 5000


def materialize(
    spec: ModelSpec, values: Values, n_rows: int, context: dict[str, Any]
) -> tuple[ModelSpec, dict[Term, list[np.ndarray]]]:
    """The spec with all that these rows taught it, and each term's columns."""
    used = {name for term in spec.terms for factor in term.factors for name in names_in(expression(factor))}
    columns = {name: read_only(values[name]) for name in used & values.keys()}
    frame = pd.DataFrame(columns, pd.RangeIndex(n_rows), copy=False)
    try:
        with np.errstate(all="ignore"):  # The caller names the rows that are not finite.
            materializer = _Materializer(frame, BUILT_IN | context, spec)
            matrix: Any = materializer.get_model_matrix(spec)
        encoded = {name: np.asarray(column, float) for name, column in matrix.__wrapped__.items()}
    except (FormulaicError, ValueError, TypeError) as error:
        if refusal := next((own for own in (error, error.__cause__) if isinstance(own, DataError)), None):
            raise refusal from None
        raise DataError(_outside_spline(spec, frame) or f"The formula cannot be evaluated: {error}") from error
    spec = matrix.model_spec
    for code, taken in materializer.levels_taken.items():
        _check_known(code, taken, _known_levels(spec, code))  # C(levels=...) shows its levels only now.
    return spec, {row.term: [encoded[name] for name in row.columns] for row in spec.structure or ()}


def read_only(column: Any) -> Any:
    """A column may be the caller's own memory, which no term may change."""
    if not isinstance(column, np.ndarray):
        return column
    view = column.view()
    view.flags.writeable = False
    return view


class _Materializer(PandasMaterializer):
    """It overrides two of formulaic's private steps: evaluating a factor, and multiplying factors into columns."""

    def __init__(self, frame: pd.DataFrame, context: dict[str, Any], spec: ModelSpec) -> None:
        super().__init__(frame, context)
        self._spec, self._width = spec, 0
        self.levels_taken: dict[str, pd.Index] = {}

    @PandasMaterializer.override
    def _evaluate_factor(self, factor: Factor, spec: ModelSpec, drop_rows: set[int]) -> Any:
        """A categorical factor that code computes gets the checks of a categorical column."""
        evaluated, code = super()._evaluate_factor(factor, spec, drop_rows), factor.expr
        if evaluated.metadata.kind is not Factor.Kind.CATEGORICAL or code in self.data:
            return evaluated
        codes, levels = pd.factorize(pd.Series(evaluated.values.__wrapped__), use_na_sentinel=False)
        if len(levels) > MAX_FACTOR_LEVELS:
            raise DataError(f"{code} has {len(levels):,} levels, and a factor may have up to {MAX_FACTOR_LEVELS:,}.")
        check_width(code, len(levels), self.nrows)
        known = _known_levels(self._spec, code)
        if levels.dtype.kind == "f":
            levels = _without_twins(levels, known)
            column = FactorValues(levels.to_numpy()[codes], metadata=evaluated.metadata)
            evaluated = self.factor_cache[code] = replace(evaluated, values=column)
        _check_known(code, levels, known)
        self.levels_taken[code] = levels
        return evaluated

    @PandasMaterializer.override
    def _get_columns_for_term(self, factors: list[dict[str, Any]], spec: ModelSpec, scale: float = 1) -> dict[str, Any]:
        self._width += math.prod(map(len, factors))
        check_width("The formula", self._width, self.nrows)
        return super()._get_columns_for_term(factors, spec, scale)


def _known_levels(spec: ModelSpec, code: str) -> list[Any] | None:
    return spec.encoder_state.get(code, (None, {}))[1].get("categories")


def _without_twins(levels: pd.Index, known: list[Any] | None) -> pd.Index:
    """Each float as the level that it is the same as."""
    if known is None:
        codes, merged = distinct(levels)
        return merged[codes]
    found = positions(levels, known)
    return pd.Index([level if at < 0 else known[at] for level, at in zip(levels, found, strict=True)])


def _check_known(code: str, taken: pd.Index, known: list[Any] | None) -> None:
    if known is not None and (unseen := set(taken) - set(known)):
        raise DataError(f"{code} takes the values {listing(unseen)}, but its levels are {listing(known)}.")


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
