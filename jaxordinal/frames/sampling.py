"""What a fit's options and weights say about how its rows were drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.options import Options
from jaxordinal.frames.tables.selection import Selection
from jaxordinal.frames.units import Cells, Units, looked_up
from jaxordinal.sources.problem import Grouping, Problem, lies_within
from jaxordinal.sources.sampling import Sampling, Strata

NO_CLUSTERS = (
    "covariance='jackknife' leaves out one cluster at a time, and with frequency weights or from files it needs "
    "cluster=. For independent observations, pass covariance='sandwich'."
)


@dataclass(frozen=True)
class Drawing:
    """The sampling of a table, and what gives any of its rows their clusters.

    Attributes:
        codes: for a stream, the cluster of each label of `cluster=`.
    """

    sampling: Sampling
    units: Units | None = None
    codes: pd.Series | None = None

    @classmethod
    def of(cls, options: Options, selection: Selection, cells: Cells | None, *, mixed: bool) -> "Drawing":
        """`selection` must show the extremes of the weights, any fractional one, and the tally of all rows."""
        survey, tally = options.survey, selection.tally
        if survey is not None and survey.replicates:
            return cls(Sampling("replicates", weighted=True, multipliers=survey.multipliers))
        if survey is not None and cells is not None:
            units = Units.of(survey, cells)
            return cls(Sampling("survey", len(units.keys), True, units.strata), units)
        weighted = survey is not None or _has_sampling_weights(options, selection, mixed=mixed)
        if options.covariance == "jackknife" or (options.covariance is None and options.cluster is not None):
            return cls(Sampling("jackknife", weighted=weighted))
        if weighted:
            return cls(Sampling("survey", 1, True, Strata.single(tally.n_rows - tally.empty, tally.used)))
        return cls(Sampling("sandwich" if options.covariance == "sandwich" or options.robust else "model"))

    def with_codes(self, name: str, codes: pd.Series) -> "Drawing":
        _check_several(name, codes.nunique())
        return replace(self, sampling=replace(self.sampling, n_clusters=codes.nunique()), codes=codes)

    def with_groups(self, count: int) -> "Drawing":
        """Without `cluster=`, robust errors take the outermost groups as clusters."""
        return replace(self, sampling=replace(self.sampling, n_clusters=count)) if self.sampling.robust else self

    def applied(self, problem: Problem, selection: Selection) -> Problem:
        """The problem of these rows, with their sampling."""
        clusters = None
        if self.units is not None:
            clusters = self.units.clusters(selection)
        elif self.sampling.strata is not None:
            clusters = np.zeros(problem.n_rows, np.int8)
        elif self.codes is not None:
            clusters = looked_up(self.codes, *selection.labels("cluster").values())
        elif self.sampling.robust and problem.design.groupings:
            clusters = problem.design.groupings[-1].index
        replicates = [column.array for (role, _), column in selection.columns.items() if role == "replicate"]
        return replace(problem, sampling=self.sampling, clusters=clusters, replicates=replicates)


def with_sampling(
    options: Options, problem: Problem, selection: Selection, cells: Cells | None, factors: list[str]
) -> Problem:
    """For a whole table in memory. `factors` names its groupings."""
    groupings = problem.design.groupings
    problem = Drawing.of(options, selection, cells, mixed=bool(factors)).applied(problem, selection)
    if problem.sampling.errors not in ("sandwich", "jackknife"):
        return problem
    if options.cluster is not None:
        clusters: Any = selection.labels("cluster")[options.cluster].without_unseen().merged().codes
        _check_several(options.cluster, clusters.max() + 1)
    elif groupings:
        clusters = problem.clusters
    elif problem.sampling.errors == "sandwich":
        return problem
    elif problem.sampling.weighted or not _has_frequencies(selection):
        clusters = np.arange(problem.n_rows)
    else:
        raise DataError(NO_CLUSTERS)
    check_whole_groups(factors, groupings, clusters)
    sampling = replace(problem.sampling, n_clusters=int(clusters.max()) + 1)
    return replace(problem, clusters=clusters, sampling=sampling)


def check_whole_groups(factors: Sequence[str], groupings: Sequence[Grouping], clusters: np.ndarray) -> None:
    pairs = zip(factors, groupings, strict=True)
    if split := [name for name, grouping in pairs if not lies_within(grouping, clusters)]:
        raise DataError(
            f"The groups of {listing(split)} span several clusters, which are then not independent. These errors need "
            "clusters that hold whole groups, so factors may be crossed only within them."
        )


def _check_several(name: str, count: int) -> None:
    if count < 2:
        raise DataError(f"Column {name!r} has one cluster, but its errors need several.")


def _has_sampling_weights(options: Options, selection: Selection, *, mixed: bool) -> bool:
    """Whether `weights=` cannot be frequencies. Where that is in doubt and matters, it is an error."""
    name = options.weights
    if name is None or options.covariance in ("model", "sandwich"):
        return False
    if selection.fractional and mixed:
        raise DataError(
            f"The weights {name!r} are not whole numbers, so they are not frequencies. A mixed model cannot take "
            "sampling weights: its variance would change with their scale. Leave the random terms out and pass "
            "cluster= or survey=; or, if each row does count that many times, pass covariance='model'."
        )
    if options.robust and options.cluster is None and not selection.fractional and _has_frequencies(selection):
        sampled = "leave the random terms out and " * mixed
        raise DataError(
            f"With robust=True, the whole numbers in {name!r} could be either kind of weight. If a row stands for "
            "that many observations, pass covariance='sandwich'. If they are sampling weights, "
            f"{sampled}pass survey=jo.Survey(weights={name!r}) in place of weights= and robust=."
        )
    return selection.fractional


def _has_frequencies(selection: Selection) -> bool:
    """Weights of 1 mean the same as either kind."""
    return selection.weights is not None and bool((selection.weights != 1).any())
