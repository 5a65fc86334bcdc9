"""Scores of a path's fits on rows that they did not see."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.fitting.path import PathSolver
from jaxordinal.fitting.task import Task
from jaxordinal.inference.assessment import row_fit
from jaxordinal.inference.prediction import Latent
from jaxordinal.model.coding import as_sparse, has_codes
from jaxordinal.model.scaling import Parameters
from jaxordinal.sources.problem import Problem, stacked

SCORES = ("log", "ranked_probability")


class Fold(NamedTuple):
    """Each row's weight in the fit, and in the score."""

    fitted: np.ndarray
    held_out: np.ndarray


def dealt_folds(problem: Problem, count: int, generator: np.random.Generator) -> list[Fold]:
    """Clusters stay whole. Single rows are dealt level by level, and the observations of a frequency at random."""
    weights, strata = problem.frequencies, problem.sampling.strata
    clusters = None if strata is not None and strata.rows_are_units else problem.clusters
    units = np.arange(problem.n_rows) if clusters is None else np.unique(clusters, return_inverse=True)[1]
    order = generator.permutation(units.max() + 1)
    if clusters is None:
        order = order[np.argsort(problem.y[order], kind="stable")]
    held_out = weights * (np.argsort(order)[units] % count == np.arange(count)[:, None])
    if clusters is None and not problem.sampling.weighted and (weights == weights.round()).all():
        several = weights > 1
        held_out[:, several] = generator.multinomial(weights[several].astype(np.int64), np.full(count, 1 / count)).T
    if not held_out.any(1).all():
        raise DataError(f"folds={count} leaves a fold empty, as there are {len(order):,} rows or clusters. Use fewer.")
    return [Fold(weights - own, own) for own in held_out]


def fold_scores(
    task: Task, fold: Fold, strengths: np.ndarray, score: str, advance: Callable[[int], object]
) -> np.ndarray:
    """The mean score at each strength. The fit has its rows' share of the penalty, and is valid at all the rows."""
    problem = task.problem
    fitted, held_out = (replace(problem, weights=own).take(np.flatnonzero(own)) for own in fold)
    seen = fitted.counts() > 0
    if seen.sum() < 2 or (not seen.all() and (task.model.trends or task.model.thresholds != "flexible")):
        raise DataError("Some fold holds all the rows of a level, which this model then cannot fit. Merge rare levels.")
    if score == "log" and not seen[held_out.y].all():
        raise DataError(
            "Some fold holds all the rows of a level, so a fit to the other folds gives them an infinite log score. "
            "Score by 'ranked_probability', or merge rare levels."
        )
    model = replace(task.model, cutpoints=int(seen.sum()) - 1)
    solver = PathSolver(replace(task, model=model, rows=fitted.with_levels(seen), valid_at=problem))
    fits = []
    for point in solver.points(strengths * fold.fitted.sum() / problem.frequencies.sum()):
        fits.append(point.parameters)
        advance(1)

    design, scores = held_out.design, []
    offsets = _locations(held_out, fits) + (0 if design.offset is None else design.offset)
    for parameters, offset in zip(fits, offsets, strict=True):
        rest, parameters = replace(design, shared=(), offset=offset), parameters._replace(shared=np.zeros(0))
        row = row_fit(Latent(model.family.name, model.link.name, parameters, rest), held_out.y, seen)
        with np.errstate(divide="ignore"):
            scores.append(
                np.average(-np.log(row.at_response) if score == "log" else row.ranked, weights=held_out.weights)
            )
    return np.array(scores)


def _locations(rows: Problem, fits: Sequence[Parameters]) -> np.ndarray:
    """(fits, rows): x'beta of the shared columns, by one product over those that some fit uses."""
    slopes = np.array([fit.shared for fit in fits])
    used = np.flatnonzero(slopes.any(0)).tolist()
    columns = [rows.design.shared[at] for at in used]
    if has_codes(columns):
        return (as_sparse(columns, rows.n_rows, centre=np.zeros(len(columns))) @ slopes[:, used].T).T
    return slopes[:, used] @ stacked(columns, rows.n_rows)
