"""Tests of terms and of linear contrasts."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.likelihood import joint_tests, positions_of
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import DataError, listing
from jaxordinal.inference.hypotheses import Hypothesis
from jaxordinal.inference.intervals import wald_estimates


def term_tests(fit: Fit, method: str = "wald") -> pd.DataFrame:
    """For each term, the type II test that all its slopes are 0.

    The other terms stay, except the interactions that contain it, so no test depends on a reference
    level. `df` counts only what the data can estimate.

    Args:
        method: "wald", which uses the fit's own covariance, or "lr".

    >>> import jaxordinal as jo
    >>> jo.term_tests(jo.fit("rating ~ temp + contact", jo.datasets.wine()), "lr").statistic.round(2).to_dict()
    {'temp': 26.93, 'contact': 11.04}
    """
    record = record_of(fit)
    schema, whole = record.schema, record.schema.complete
    places, size = whole.term_positions, len(whole.flat_names)
    blocks = {"": whole.blueprint.terms, "scale:": whole.blueprint.scale.names}
    parts = {
        f"{prefix}{term}": {(prefix, f) for f in term.factors}
        for prefix, block_terms in blocks.items()
        for term in block_terms
    }

    def zeros(terms: list[str]) -> np.ndarray:
        positions = np.array([at for term in terms for at in places[term]], int)
        return schema.aliases.testable_part(1.0 * (positions[:, None] == np.arange(size)))

    hypotheses = []
    for term in places:
        containing = [other for other in places if parts[term] < parts[other]]
        hypotheses.append(Hypothesis(zeros([term, *containing]), granted=zeros(containing)))
    tests = joint_tests(record, hypotheses, method)
    return pd.DataFrame(tests, pd.Index(places, name="term"), ["statistic", "df", "p_value"])


def contrast_test(
    fit: Fit,
    contrasts: Mapping[str, float] | Sequence[Mapping[str, float]],
    value: Any = 0.0,
    *,
    method: str = "wald",
    level: float = 0.95,
) -> pd.DataFrame:
    """Test that linear combinations of the parameters equal `value`: each alone, and "joint" if there are several.

    Args:
        contrasts: each maps parameter names to multipliers, as in {"arm[T.b]": 1, "arm[T.c]": -1}.
        method: "wald" or "lr". The estimates' intervals are Wald's in both cases.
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
