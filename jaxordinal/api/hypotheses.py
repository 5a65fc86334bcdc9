"""Tests of terms and of linear contrasts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.likelihood import joint_tests, positions_of
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import DataError


def term_tests(fit: Fit, method: str = "wald") -> pd.DataFrame:
    """For each term, the test that all its slopes are 0 while the other terms stay.

    Under an interaction, a main effect is tested where its partners are 0 or at their reference level.

    Args:
        method: "wald", which uses the sandwich if the fit has one, or "lr".

    >>> import jaxordinal as jo
    >>> jo.term_tests(jo.fit("rating ~ temp + contact", jo.datasets.wine()), "lr").statistic.round(2).to_dict()
    {'temp': 26.93, 'contact': 11.04}
    """
    record = record_of(fit)
    places, size = record.model.term_positions, len(record.model.flat_names)
    hypotheses = [(1.0 * (np.array(own)[:, None] == np.arange(size)), np.zeros(len(own))) for own in places.values()]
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
    model, optimum = record.model, record.optimum
    contrasts = [contrasts] if isinstance(contrasts, Mapping) else contrasts
    if not (isinstance(contrasts, Sequence) and contrasts and all(isinstance(c, Mapping) and c for c in contrasts)):
        raise DataError("A contrast maps parameter names to multipliers, as in {'x': 1, 'z': -1}.")
    if np.shape(value) not in ((), (len(contrasts),)) or not np.isfinite(value).all():
        raise DataError(f"value must be one finite number, or one for each of the {len(contrasts)} contrasts.")
    rows, targets = np.zeros((len(contrasts), len(model.flat_names))), np.zeros(len(contrasts)) + value
    for row, contrast in zip(rows, contrasts, strict=True):
        row[positions_of(list(contrast), model.parameter_positions)] = list(contrast.values())

    hypotheses = [*zip(rows[:, None], targets[:, None], strict=True), *[(rows, targets)] * (len(rows) > 1)]
    names = [" ".join(f"{factor:+g} {name}" for name, factor in contrast.items()) for contrast in contrasts]
    table = pd.DataFrame(joint_tests(record, hypotheses, method))
    estimate, se = rows @ optimum.parameters.flat(), optimum.covariance.errors_of(rows)
    reach = record.reach(level) * se
    each = pd.DataFrame({"estimate": estimate, "se": se, "lower": estimate - reach, "upper": estimate + reach})
    return each.join(table, how="right").set_axis(pd.Index([*names, "joint"][: len(table)], name="contrast"))
