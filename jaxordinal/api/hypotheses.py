"""Tests of terms and of linear contrasts."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.likelihood import joint_tests, positions_of
from jaxordinal.api.record import Schema
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import DataError, check_choice, listing
from jaxordinal.frames.formula.adapter import Term
from jaxordinal.frames.formula.contrasts import averaged_term, bends
from jaxordinal.frames.formula.encoding import Encoding
from jaxordinal.inference.hypotheses import Hypothesis
from jaxordinal.inference.intervals import wald_estimates


def term_tests(fit: Fit, method: str | None = None, type: int = 2, *, of: str = "terms") -> pd.DataFrame:
    """For each term, the test that all its slopes are 0. No test depends on how the factors are coded.

    `df` counts only what the data can estimate.

    Args:
        method: "wald", which uses the fit's own covariance, or "lr". It is the former unless the penalty is Firth's.
        type: 2 tests a term without the interactions that contain it. 3 tests its mean over the levels of the factors
            that it interacts with, where the columns of any such numbers are 0.
        of: "terms"; "variables", for each one together with all its terms; or "nonlinear", for each curved
            number's departure from a straight line, in its interactions too.

    >>> import jaxordinal as jo
    >>> jo.term_tests(jo.fit("rating ~ temp + contact", jo.datasets.wine()), "lr").statistic.round(2).to_dict()
    {'temp': 26.93, 'contact': 11.04}
    """
    record = record_of(fit)
    if type not in (2, 3):
        raise DataError(f"type={type!r} must be 2 or 3.")
    check_choice("of", of, ("terms", "variables", "nonlinear"))
    hypotheses = dict(_of_terms(record.schema, type) if of == "terms" else _of_variables(record.schema, of))
    tests = joint_tests(record, list(hypotheses.values()), method)
    return pd.DataFrame(tests, pd.Index(hypotheses, name="term"), ["statistic", "df", "p_value"])


def _blocks(schema: Schema) -> dict[str, Encoding]:
    """The location's terms in the formula's order, and the scale's, under the prefixes of their names."""
    whole = schema.blueprint.complete
    return {"": whole.location.only(list(whole.terms)), "scale:": whole.scale}


def _rows(schema: Schema, prefix: str, combinations: Mapping[Term, np.ndarray]) -> np.ndarray:
    """Combinations of terms' columns as rows over all parameters: one for each cutpoint, if some slopes vary."""
    whole = schema.complete
    places = {
        term: np.reshape(whole.term_positions[f"{prefix}{term}"], (c.shape[1], -1)) for term, c in combinations.items()
    }
    copies, count = (
        max((at.shape[1] for at in places.values()), default=0),
        max(map(len, combinations.values()), default=0),
    )
    rows = np.zeros((copies, count, len(whole.flat_names)))
    for term, combination in combinations.items():
        for copy, block in enumerate(rows):
            block[:, places[term][:, copy % places[term].shape[1]]] = combination
    return rows.reshape(-1, len(whole.flat_names))


def _zeros(schema: Schema, prefix: str, terms: Sequence[Term]) -> np.ndarray:
    whole = schema.complete
    positions = np.array([at for term in terms for at in whole.term_positions[f"{prefix}{term}"]], int)
    return 1.0 * (positions[:, None] == np.arange(len(whole.flat_names)))


def _of_terms(schema: Schema, type: int) -> Iterator[tuple[str, Hypothesis]]:
    testable = schema.aliases.testable_part
    for prefix, encoding in _blocks(schema).items():
        for term in encoding.names:
            containing = [other for other in encoding.names if set(term.factors) < set(other.factors)]
            if type == 3 and containing:
                rows = _rows(schema, prefix, averaged_term(encoding, schema.blueprint.variables, term))
                yield f"{prefix}{term}", Hypothesis(testable(rows))
            else:
                rows, granted = (testable(_zeros(schema, prefix, t)) for t in ([term, *containing], containing))
                yield f"{prefix}{term}", Hypothesis(rows, granted=granted)


def _of_variables(schema: Schema, of: str) -> Iterator[tuple[str, Hypothesis]]:
    blueprint = schema.blueprint.complete
    for variable in blueprint.variables_of(*blueprint.fixed):
        parts = [np.zeros((0, len(schema.complete.flat_names)))]
        for prefix, encoding in _blocks(schema).items():
            if of == "variables":
                scopes = blueprint.scopes(encoding)
                parts.append(_zeros(schema, prefix, [term for term in scopes if variable.name in scopes[term]]))
            elif not len(variable.all_values()):
                parts.append(_rows(schema, prefix, bends(encoding, blueprint.variables, variable.name)))
        if len(rows := np.concatenate(parts)):
            yield variable.name, Hypothesis(schema.aliases.testable_part(rows))


def contrast_test(
    fit: Fit,
    contrasts: Mapping[str, float] | Sequence[Mapping[str, float]],
    value: Any = 0.0,
    *,
    method: str | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Test that linear combinations of the parameters equal `value`: each alone, and "joint" if there are several.

    Args:
        contrasts: each maps parameter names to multipliers, as in {"arm[T.b]": 1, "arm[T.c]": -1}.
        method: as in `term_tests`. The estimates' intervals are Wald's in both cases.
    """
    record = record_of(fit)
    schema, optimum = record.schema, record.optimum
    contrasts = [contrasts] if isinstance(contrasts, Mapping) else contrasts
    if not (isinstance(contrasts, Sequence) and contrasts and all(isinstance(c, Mapping) and c for c in contrasts)):
        raise DataError("A contrast maps parameter names to multipliers, as in {'x': 1, 'z': -1}.")
    if np.shape(value) not in ((), (len(contrasts),)) or not np.isfinite(value).all():
        raise DataError(f"value must be one finite number, or one for each of the {len(contrasts)} contrasts.")
    whole = schema.complete
    rows, targets = np.zeros((len(contrasts), len(whole.flat_names))), np.zeros(len(contrasts)) + value
    for row, contrast in zip(rows, contrasts, strict=True):
        row[positions_of(list(contrast), whole.parameter_positions)] = list(contrast.values())
    names = [" ".join(f"{factor:+g} {name}" for name, factor in contrast.items()) for contrast in contrasts]
    if unknown := list(compress(names, ~schema.aliases.is_estimable(rows))):
        raise DataError(
            f"The data cannot estimate {listing(unknown)}: it depends on an aliased column. See the summary."
        )
    rows = rows[:, ~schema.aliases.dropped]

    hypotheses = [*map(Hypothesis, rows[:, None], targets[:, None]), *[Hypothesis(rows, targets)] * (len(rows) > 1)]
    table = pd.DataFrame(joint_tests(record, hypotheses, method))
    each = pd.DataFrame(wald_estimates(optimum, level, rows)._asdict()).drop(columns=["df", "z", "p_value"])
    return each.join(table, how="right").set_axis(pd.Index([*names, "joint"][: len(table)], name="contrast"))
