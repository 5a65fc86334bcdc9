"""Profile intervals and joint tests of a fit's named parameters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api import tables
from jaxordinal.api.record import Record
from jaxordinal.errors import DataError, check_choice, listing, suggestion
from jaxordinal.fitting.search import Search
from jaxordinal.inference import wald
from jaxordinal.inference.freedom import Reference, check_level
from jaxordinal.inference.hypotheses import Hypothesis, ratio_tests, wald_test
from jaxordinal.inference.optimum import Optimum
from jaxordinal.inference.restricted import Restricted


def require_errors(record: Record, tool: str) -> None:
    if record.schema.shrinkage.selects:
        raise DataError(
            f"{tool} is not valid under jo.ElasticNet, as the same data chose the slopes. Use jo.bootstrap for their "
            "spread, or fit the chosen terms to other rows."
        )


def chosen_method(record: Record, method: str | None, by_likelihood: str) -> str:
    """Wald's by default, except under Firth's penalty, whose likelihood is far from quadratic where it is needed."""
    method = (by_likelihood if record.schema.by_firth else "wald") if method is None else method
    check_choice("method", method, ("wald", by_likelihood))
    return method


def require_likelihood(record: Record, tool: str, instead: str) -> None:
    """Refuse where a likelihood ratio has no chi-squared distribution."""
    if record.schema.penalised:
        raise DataError(f"{tool} needs a maximum of the likelihood, but this fit is penalised. {instead}")
    if record.robust:
        raise DataError(
            f"{tool} would treat the rows as independent, against this fit's {record.optimum.errors} errors. {instead}"
        )


@contextmanager
def restricted(record: Record, tool: str) -> Iterator[Restricted]:
    if not record.schema.by_firth:
        require_likelihood(record, tool, "Use method='wald'.")
    if (censoring := record.schema.blueprint.response.censoring) and censoring.loose:
        raise DataError(
            f"{tool} would keep the levels that have mass in this fit, but under a restriction others may. Use "
            "method='wald', or fit the smaller model and use jo.compare."
        )
    task = record.task()
    with task.setting():
        yield Restricted(Search.of(task, record.optimum.scaling), record.optimum)


def ratio_test(small: Optimum, loglik: float, n_params: int) -> wald.Test:
    """The chi-squared likelihood-ratio test of a fit against a larger model's maximum, or its supremum."""
    return wald.likelihood_ratio_test(2 * (loglik - small.loglik), n_params - small.n_params, Reference())


def positions_of(names: Sequence[str], known: Mapping[str, Any]) -> list[Any]:
    for name in names:
        if name not in known:
            hint = suggestion(name, known) or f" It has {listing(known, 12)}."
            raise DataError(f"The fit has no parameter {name!r}.{hint}")
    return [known[name] for name in names]


def profile_intervals(record: Record, names: Sequence[str] | None, level: float) -> pd.DataFrame:
    check_level(level)
    schema = record.schema
    known = schema.parameter_positions | schema.deviation_positions
    banded = len(schema.cutpoints) if record.optimum.covariance.band is not None else 0
    names = list(known)[banded:] if names is None else names
    positions, found = (
        dict(zip(names, positions_of(names, known), strict=True)),
        record.profiled if schema.by_firth else {},
    )
    if lacking := [name for name in names if (name, level) not in found]:
        with restricted(record, "A profile interval") as refits:
            for name in lacking:
                found[name, level] = (np.nan, np.nan) if (at := positions[name]) is None else refits.interval(at, level)
    ends = [found[name, level] for name in names]
    bounds, deviations = np.reshape(ends, (-1, 2)), np.isin(names, list(schema.deviation_positions))
    bounds[deviations] = np.sqrt(bounds[deviations])
    return pd.DataFrame(bounds, list(names), ["lower", "upper"])


def default_estimates(record: Record, level: float) -> pd.DataFrame:
    """`tables.coefficients`, in which under Firth's penalty the slopes have the penalised likelihood's own."""
    table, schema = tables.coefficients(record, level), record.schema
    if not schema.by_firth:
        return table
    names = schema.parameter_names[len(schema.cutpoints) :]
    positions = {name: at for name, at in schema.parameter_positions.items() if at is not None and name in names}
    if lacking := [name for name in positions if (name, None) not in record.profiled]:
        hypotheses = [Hypothesis(np.eye(1, len(schema.flat_names), positions[name])) for name in lacking]
        for name, test in zip(lacking, joint_tests(record, hypotheses, "lr"), strict=True):
            record.profiled[name, None] = test.p_value
    table.loc[names, ["lower", "upper"]] = profile_intervals(record, names, level)
    table.loc[names, "p_value"] = [record.profiled.get((name, None), np.nan) for name in names]
    return table.drop(columns="z")


def joint_tests(record: Record, hypotheses: Sequence[Hypothesis], method: str | None) -> list[wald.Test]:
    require_errors(record, "A test")
    method = chosen_method(record, method, "lr")
    if method == "wald":
        return [wald_test(record.optimum, hypothesis) for hypothesis in hypotheses]
    with restricted(record, "A likelihood-ratio test") as refits:
        return ratio_tests(refits, record.optimum, hypotheses)
