"""Profile intervals and joint tests of a fit's named parameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pandas as pd

from jaxordinal.api.record import Record
from jaxordinal.errors import DataError, check_choice, listing, suggestion
from jaxordinal.estimation.optimum import Optimum
from jaxordinal.inference import wald
from jaxordinal.inference.restricted import Restricted


def require_likelihood(record: Record, tool: str, instead: str) -> None:
    """Refuse where a likelihood ratio has no chi-squared distribution."""
    if record.model.penalised:
        raise DataError(f"{tool} needs a maximum of the likelihood, but this fit is penalised. {instead}")
    if record.robust:
        raise DataError(f"{tool} would treat the rows as independent, against cluster= or robust=. {instead}")


@contextmanager
def restricted(record: Record, tool: str) -> Iterator[Restricted]:
    require_likelihood(record, tool, "Use method='wald'.")
    with record.task().search(record.optimum.nodes, record.optimum.scaling) as search:
        yield Restricted(search, record.optimum)


def ratio_test(small: Optimum, large: Optimum) -> wald.Test:
    """The likelihood-ratio test of two nested fits."""
    ratio, df = max(2 * (large.loglik - small.loglik), 0), large.n_params - small.n_params
    return wald.Test(ratio, df, float(wald.p_value(ratio, df, None)))


def positions_of(names: Sequence[str], known: dict[str, int]) -> list[int]:
    for name in names:
        if name not in known:
            hint = suggestion(name, known) or f" It has {listing(known, 12)}."
            raise DataError(f"The fit has no parameter {name!r}.{hint}")
    return [known[name] for name in names]


def profile_intervals(record: Record, names: Sequence[str] | None, level: float) -> pd.DataFrame:
    model, reach = record.model, wald.critical(level, None)
    known = model.parameter_positions | model.deviation_positions
    banded = len(model.cutpoints) if record.optimum.covariance.band is not None else 0
    names = list(known)[banded:] if names is None else names
    deviations = np.isin(names, list(model.deviation_positions))
    with restricted(record, "A profile interval") as refits:
        pairs = zip(positions_of(names, known), deviations, strict=True)
        bounds = np.reshape([refits.interval(at, reach, variance=sd) for at, sd in pairs], (-1, 2))
    bounds[deviations] = np.sqrt(bounds[deviations])
    return pd.DataFrame(bounds, list(names), ["lower", "upper"])


def joint_tests(record: Record, hypotheses: Sequence[tuple[np.ndarray, np.ndarray]], method: str) -> list[wald.Test]:
    """Each hypothesis is rows @ `Parameters.flat()` = target."""
    check_choice("method", method, ("wald", "lr"))
    optimum, standardized = record.optimum, []
    for rows, target in hypotheses:
        used = np.flatnonzero(rows.any(0))
        own, covariance = rows[:, used], optimum.model_covariance.between(used)
        mix = wald.independent_rows(own @ covariance @ own.T, np.abs(own) @ np.sqrt(np.diag(covariance)))
        # Redundant rows drop out, so what the kept ones imply for them must be what was asked.
        miss, among = rows @ optimum.parameters.flat() - target, own @ covariance @ own.T
        if not np.allclose(among @ mix.T @ (mix @ miss), miss, rtol=1e-4, atol=1e-4 * np.sqrt(np.abs(among).max())):
            raise DataError("The hypotheses contradict each other, or the structure of the model.")
        standardized.append((mix @ rows, mix @ target, used))
    if method == "wald":
        flat = optimum.parameters.flat()
        return [
            wald.joint_test(
                rows @ flat - target,
                rows[:, used] @ optimum.covariance.between(used) @ rows[:, used].T,
                optimum.clusters,
            )
            for rows, target, used in standardized
        ]
    with restricted(record, "A likelihood-ratio test") as refits:
        ratios = [(refits.likelihood_ratio(rows, target), len(rows)) for rows, target, _ in standardized]
    return [wald.Test(ratio, df, float(wald.p_value(ratio, df, None))) for ratio, df in ratios]
