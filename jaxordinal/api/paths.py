"""`path`: the fits for a range of a penalty's strengths, and their cross-validation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.failures import explain
from jaxordinal.api.record import Schema
from jaxordinal.api.result import Fit
from jaxordinal.api.table_to_record import Read, caller_names, checked_schema, fitted, prepared
from jaxordinal.errors import DataError, check_choice, check_count, suggestion
from jaxordinal.fitting.path import PathSolver, Point
from jaxordinal.fitting.status import FitFailure
from jaxordinal.frames.options import Options
from jaxordinal.inference.cross_validation import SCORES, Fold, dealt_folds, fold_scores
from jaxordinal.model.penalties import ElasticNet
from jaxordinal.runtime.progress import progress_bar

_MOST_STRENGTHS = 10_000


@dataclass(frozen=True, eq=False, repr=False)
class Path:
    """What `path` returns. Its tables are indexed by the strength.

    Attributes:
        strengths: from the strongest down.
        params: the estimates, with the names of `Fit.params` as columns.
        loglik: without the penalty.
        cv_scores: with `folds`, the mean score of the rows that were held out. Lower is better.
        cv_errors: the standard error of that mean, from the folds' spread.
    """

    strengths: np.ndarray
    params: pd.DataFrame
    loglik: pd.Series
    cv_scores: pd.Series | None
    cv_errors: pd.Series | None
    _schema: Schema = field(repr=False)
    _read: Read = field(repr=False)
    _points: Sequence[Point] = field(repr=False)

    def __repr__(self) -> str:
        best = "" if self.best_strength is None else f", best {self.best_strength:.4g}"
        return f"<Path: {len(self.strengths)} strengths from {self.strengths[0]:.4g} to {self.strengths[-1]:.4g}{best}>"

    @property
    def best_strength(self) -> float | None:
        """With `folds`, the one of the lowest score."""
        return None if self.cv_scores is None else float(self.cv_scores.idxmin())

    @cached_property
    def best(self) -> Fit | None:
        """With `folds`, the fit at `best_strength`."""
        return None if self.best_strength is None else self.fit(self.best_strength)

    def fit(self, strength: float) -> Fit:
        """The fit to all the rows at any strength."""
        options: Any = self._schema.options
        strength = ElasticNet(strength).checked().slopes
        penalty = options.penalty
        penalty = replace(penalty, slopes=strength * penalty.slopes, differences=strength * penalty.differences)
        nearest = self._points[np.abs(self.strengths - strength).argmin()]
        return Fit(fitted(replace(options, penalty=penalty), self._read, nearest.parameters if strength else None))


def path(
    formula: str,
    data: Any,
    l1_ratio: float = 1.0,
    num_strengths: int = 100,
    smallest: float = 0.01,
    folds: int | None = None,
    *,
    score: str = "log",
    seed: int = 0,
    **options: Any,
) -> Path:
    """Fit `ElasticNet(strength, l1_ratio)`, from the strength that sets every slope to 0 down, evenly in logarithms.

    Args:
        smallest: the last strength, as a share of the first. With `l1_ratio` under 0.1, of the first at 0.1.
        folds: how many to cross-validate by. Clusters stay whole, and otherwise each level is spread evenly.
        score: "log" or "ranked_probability", as in `scores`.
        seed: of the folds.
        options: those of `fit`. `penalty=` is the `ElasticNet` of strength 1, whose `slopes` and `differences` are
            both multiplied. It can also exempt or group terms.

    >>> import jaxordinal as jo
    >>> found = jo.path("rating ~ temp + contact", jo.datasets.wine(), num_strengths=3, smallest=0.5)
    >>> (found.params.iloc[:, 4:] != 0).sum(axis=1).tolist()
    [0, 1, 2]
    """
    for name in options.keys() - Options.__dataclass_fields__:
        raise TypeError(f"path() got an unknown option {name!r}.{suggestion(name, Options.__dataclass_fields__)}")
    if folds is not None:
        check_count("folds", folds, 2)
    check_count("seed", seed)
    penalty = options.pop("penalty", None) or ElasticNet(1.0, l1_ratio)
    if not isinstance(penalty, ElasticNet):
        raise DataError(f"A path needs a jo.ElasticNet as its penalty, not a {type(penalty).__name__}.")
    if l1_ratio != 1 and penalty.l1_ratio not in (1, l1_ratio):
        raise DataError(f"l1_ratio={l1_ratio!r} contradicts that of penalty={penalty}. Give only one.")
    penalty = penalty if l1_ratio == 1 else replace(penalty, l1_ratio=l1_ratio)
    penalty = penalty if penalty.checked().slopes or penalty.differences else replace(penalty, slopes=1.0)
    checked, read = prepared(data, caller_names(), Options(formula, penalty=penalty, **options))
    dealt = [] if folds is None else dealt_folds(read.rows.in_memory, folds, np.random.default_rng(seed))
    return path_of(checked, read, num_strengths, smallest, dealt, score)


def path_of(options: Options, read: Read, count: int, smallest: Any, folds: Sequence[Fold], score: str) -> Path:
    check_choice("score", score, SCORES)
    check_count("num_strengths", count, 1)
    if count > _MOST_STRENGTHS:
        raise DataError(f"num_strengths={count:,} is above the limit of {_MOST_STRENGTHS:,}.")
    if not (isinstance(smallest, float | np.floating) and 0 < smallest < 1):
        raise DataError(f"smallest={smallest!r} must be a share of the first strength, between 0 and 1.")
    schema, censoring = checked_schema(options, read), read.blueprint.response.censoring
    if censoring and (censoring.loose or folds):
        raise DataError("For a response in ranges, a path needs each level to be some row's whole range, and no folds.")
    task = schema.task(read.rows, 1, read.devices)
    task = replace(task, penalty=replace(task.penalty, selects=True))
    points = []
    try:
        with task.setting(), progress_bar("path", "fits", options.progress, count * (1 + len(folds))) as bar:
            solver = PathSolver(task)
            strengths = solver.strengths(count, smallest)
            for point in solver.points(strengths):
                points.append(point)
                bar.update(1)
            by_fold = np.array([fold_scores(task, fold, strengths, score, bar.update) for fold in folds])
    except FitFailure as failure:
        raise explain(failure, schema, read.tally) from None

    index, means, errors = pd.Index(strengths, name="strength"), None, None
    if folds:
        shares = np.array([fold.held_out.sum() for fold in folds])
        means = pd.Series(np.average(by_fold, 0, shares), index, name=score)
        with np.errstate(invalid="ignore", divide="ignore"):  # A score may be infinite.
            spread = np.average((by_fold - means.to_numpy()) ** 2, 0, shares) / (len(folds) - 1)
        errors = pd.Series(np.sqrt(np.where(np.isnan(spread), np.inf, spread)), index, name="se")
    estimates = schema.as_reported(np.array([point.parameters.flat() for point in points]))
    loglik = pd.Series([point.loglik for point in points], index, name="loglik")
    return Path(
        strengths, pd.DataFrame(estimates, index, schema.parameter_names), loglik, means, errors, schema, read, points
    )
