"""Profile intervals and joint tests of a fit's named parameters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.record import Record
from jaxordinal.errors import DataError, check_choice, listing, suggestion
from jaxordinal.fitting.search import Search
from jaxordinal.inference import wald
from jaxordinal.inference.freedom import Reference, check_level
from jaxordinal.inference.hypotheses import Hypothesis, ratio_tests, wald_test
from jaxordinal.inference.optimum import Optimum
from jaxordinal.inference.restricted import Restricted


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
    require_likelihood(record, tool, "Use method='wald'.")
    if (censoring := record.schema.blueprint.response.censoring) and censoring.loose:
        raise DataError(
            f"{tool} would keep the levels that have mass in this fit, but under a restriction others may. Use "
            "method='wald', or fit the smaller model and use jo.compare."
        )
    task = record.task()
    with task.setting():
        yield Restricted(Search.of(task, record.optimum.scaling), record.optimum)


def ratio_test(small: Optimum, large: Optimum) -> wald.Test:
    """The chi-squared likelihood-ratio test of two nested fits."""
    return wald.likelihood_ratio_test(2 * (large.loglik - small.loglik), large.n_params - small.n_params, Reference())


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
    with restricted(record, "A profile interval") as refits:
        ends = [(np.nan, np.nan) if at is None else refits.interval(at, level) for at in positions_of(names, known)]
    bounds, deviations = np.reshape(ends, (-1, 2)), np.isin(names, list(schema.deviation_positions))
    bounds[deviations] = np.sqrt(bounds[deviations])
    return pd.DataFrame(bounds, list(names), ["lower", "upper"])


def joint_tests(record: Record, hypotheses: Sequence[Hypothesis], method: str) -> list[wald.Test]:
    check_choice("method", method, ("wald", "lr"))
    if method == "wald":
        return [wald_test(record.optimum, hypothesis) for hypothesis in hypotheses]
    with restricted(record, "A likelihood-ratio test") as refits:
        return ratio_tests(refits, record.optimum, hypotheses)
