"""`bootstrap`: refits of resampled or simulated data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.functions import Statistic
from jaxordinal.api.record import Record
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import DataError, check_choice, check_count, listing, seeded, warn
from jaxordinal.inference import resampling
from jaxordinal.inference.freedom import check_level
from jaxordinal.pipelines.fitted import FittedModel
from jaxordinal.runtime.compilation import in_float64
from jaxordinal.runtime.progress import progress_bar
from jaxordinal.sources.problem import Problem, outermost_groups

_HUGE = 1e300


@dataclass(frozen=True, repr=False)
class Bootstrap:
    """The replicates of a fit.

    Attributes:
        draws: a row for each replicate, NaN if it failed, with `params` and the random effects' deviations,
            or with the results of a `statistic`.
            Where a replicate lacks a level, the thresholds beside it are equal, or at an end infinite.
        failures: why each failed replicate did.
    """

    method: str
    draws: pd.DataFrame
    failures: pd.Series

    @property
    def n_failed(self) -> int:
        """How many replicates have no estimate."""
        return len(self.failures)

    @property
    def se(self) -> pd.Series:
        """The standard deviation of the replicates that succeeded."""
        infinite = np.isinf(self.draws)
        return self.draws.mask(infinite).std().mask(infinite.any(), np.inf).rename("se")

    def confint(self, level: float = 0.95) -> pd.DataFrame:
        """Percentile intervals."""
        check_level(level)
        # An end that lies next to an infinite draw is infinite, where interpolation alone would make it NaN.
        shares = [(1 - level) / 2, (1 + level) / 2]
        ends = self.draws.clip(-_HUGE, _HUGE).quantile(shares).T.set_axis(["lower", "upper"], axis=1)
        return ends.mask(ends > _HUGE**0.5, np.inf).mask(ends < -(_HUGE**0.5), -np.inf)

    def __repr__(self) -> str:
        return f"Bootstrap ({self.method}): {_tally(self)}\n{self.se.to_frame().join(self.confint())}"


def bootstrap(
    fit: Fit,
    replicates: int = 1000,
    *,
    statistic: Callable[[FittedModel], Any] | None = None,
    method: str | None = None,
    seed: Any = 0,
    progress: bool = True,
) -> Bootstrap:
    """Refit a model to resampled data. Replicates that fail are counted, kept as NaN, and warned of.

    Args:
        statistic: a function as for `delta`, which may use NumPy too. Its results are then the draws.
        method: "rows", "clusters" (those of `cluster=`, or the outermost groups), "parametric" or "survey".
            The default is the first of these that respects the fit's groups, clusters and sampling weights.
        seed: an integer, a NumPy generator or a JAX key.

    >>> import jaxordinal as jo
    >>> jo.bootstrap(jo.fit("sat ~ infl", jo.datasets.housing(), weights="freq"), 50).draws.shape
    (50, 4)
    """
    record = record_of(fit)
    check_count("replicates", replicates, 2)
    method, problem, draw = _resampler(record, method)
    with in_float64():
        measure = None if statistic is None else Statistic(record, statistic)
    holders = np.bincount(problem.y) if record.optimum.weighted else problem.counts()
    if method == "clusters":
        holders = np.bincount(np.unique(_clusters(record) * problem.n_categories + problem.y) % problem.n_categories)
    task = replace(record.task(), rows=problem)
    if np.prod(-np.expm1(-holders)) < 0.5 and not resampling.may_lack_levels(task.model):
        raise DataError("The response's levels are so sparse that most replicates would lack one. Merge levels.")
    generator, schema = seeded(seed), record.schema
    with progress_bar("bootstrap", "fits", progress, replicates) as bar:
        drawn = (draw(generator) for _ in range(replicates))
        outcomes = resampling.refit_all(task, record.optimum, drawn, bar.update)

    flat = np.array(
        [np.full(len(schema.flat_names), np.nan) if isinstance(outcome, str) else outcome for outcome in outcomes]
    )
    unsupported = np.isnan(record.optimum.covariance.variances())
    unsupported &= ~np.isnan(record.optimum.model_covariance.variances())
    if blank := list(compress(schema.flat_names, unsupported)):
        flat[:, unsupported] = np.nan
        warn(f"The draws of {listing(blank)} are NaN: each rests on a single cluster, which resampling cannot vary.")
    if measure is None:
        columns = dict(zip(schema.parameter_names, schema.as_reported(flat).T, strict=True))
        draws = pd.DataFrame(columns | {name: np.sqrt(flat[:, at]) for name, at in schema.deviation_positions.items()})
    else:
        with in_float64():
            found = [np.nan * measure.values if np.isnan(row).all() else np.asarray(measure(row)) for row in flat]
        draws = pd.DataFrame(np.array(found), columns=measure.labels)
        undefined = draws[~np.isnan(flat).all(1)].isna().any(axis=1).sum()
        if undefined and not np.isnan(measure.values).all():
            warn(f"The statistic is NaN in {undefined} of {replicates} replicates. Its errors use the others.")
    failures = pd.Series(
        {number: outcome for number, outcome in enumerate(outcomes) if isinstance(outcome, str)}, dtype=object
    )
    result = Bootstrap(method, draws, failures)
    if result.n_failed:
        warn(f"Of {_tally(result)} Errors and intervals use the others.")
    return result


def _resampler(record: Record, method: str | None) -> tuple[str, Problem, Any]:
    """The method, the problem that its replicates vary, and a function from a generator to one of them."""
    problem, mixed = record.problem.independent(), bool(record.schema.blueprint.factors)
    sampling, clusters = record.problem.sampling, _clusters(record)
    if sampling.errors == "replicates":
        raise DataError(
            "The replicate weights are this survey's resampling, and the fit's errors already come from them."
        )
    if sampling.strata is not None:
        check_choice("method", method or "survey", ("survey",))
        return "survey", problem, partial(resampling.by_strata, problem, sampling.strata, clusters)
    method = method or ("clusters" if clusters is not None else "parametric" if mixed else "rows")
    check_choice("method", method, ("rows", "clusters", "parametric"))
    if method == "clusters":
        if clusters is None:
            raise DataError(
                "There are no clusters: pass cluster= to jo.fit, or for crossed groups method='parametric'."
            )
        return method, problem, partial(resampling.by_clusters, problem, clusters)
    if (method == "rows" and mixed) or record.schema.options.cluster is not None or sampling.weighted:
        raise DataError(f"method={method!r} would ignore the dependence within groups or clusters. Leave method out.")
    if method == "rows":
        return method, problem, partial(resampling.by_rows, problem)
    record.require_exact("The parametric bootstrap", "It cannot tell how new responses would be censored.")
    problem = resampling.one_row_each(problem)
    return method, problem, partial(resampling.by_model, problem, record.latent(problem.design))


def _clusters(record: Record) -> Any:
    problem = record.problem
    return outermost_groups(problem.design.groupings) if problem.clusters is None else problem.clusters


def _tally(result: Bootstrap) -> str:
    reasons = "; ".join(f"{count} as {reason}" for reason, count in result.failures.value_counts().items())
    return f"{len(result.draws):,} replicates, {result.n_failed:,} failed{f' ({reasons})' if reasons else ''}."
