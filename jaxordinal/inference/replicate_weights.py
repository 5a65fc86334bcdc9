"""A survey's errors from its replicate weights: the spread of the estimates under each, about their mean."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.fitting.absorbing import support_of
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import Solution, solve
from jaxordinal.inference.covariance import Covariance, in_user_units, internal_covariance
from jaxordinal.inference.freedom import Even
from jaxordinal.sources.problem import Problem, stacked
from jaxordinal.sources.source import add_trees

_LEAST_SHARE = 1e-10  # Of the largest eigenvalue of the replicates' products. A smaller one is their rounding.
_LARGEST_RATIO = 3  # Of the replicates' mean total to the weights', either way. In any scheme they are about equal.


def replicate_covariance(search: Search, solution: Solution) -> Covariance:
    """In the user's parameters. The degrees of freedom are the rank of the replicates, less 1.

    Each replicate is refitted. Where one could lose a level of the response, or has a negative weight, a single
    Newton step from the estimates stands in for every refit.
    """
    model, params = search.model, solution.minimum.params
    rows: Any = search.task.rows
    refits = not model.sparse_cuts and rows.outline.top is None
    products, counts, n_negative = rows.reduce(partial(_overview, refits), add_trees)
    ratio = counts.sum(1).mean() / search.counts.sum()
    if not 1 / _LARGEST_RATIO < ratio < _LARGEST_RATIO:
        raise DataError(
            f"The replicates sum to {ratio:.3g} times the survey's weights, but each must be a full set of weights. "
            "If they are factors, multiply them by the weights first."
        )
    if refits and counts.all() and not n_negative:
        root = _of_refits(search, solution)
    else:
        plain, gradients = internal_covariance(solution), replicate_scores(search, params)
        moves = plain.root @ (plain.root.T @ gradients)
        if plain.band is not None:
            moves[: len(plain.band)] += plain.band.solve(gradients[: len(plain.band)])
        root = in_user_units(model, solution, Covariance(moves)).root
    if root.shape[1] > len(root):
        root = np.where(np.isnan(root[:, :1]), np.nan, np.linalg.qr(np.nan_to_num(root).T).R.T)
    values = np.linalg.eigvalsh(products)
    return Covariance(root.copy(), freedom=Even(max(int((values > _LEAST_SHARE * values[-1]).sum()) - 1, 1)))


def replicate_scores(search: Search, params: np.ndarray) -> np.ndarray:
    """(size, replicates), whose outer product is the covariance of the gradient."""
    return _departures(search, [each.objective.value_and_gradient(params)[0][1] for each in _replicates(search)])


def _of_refits(search: Search, solution: Solution) -> np.ndarray:
    model, params, found = search.model, solution.minimum.params, []
    # The unit of the scale terms is far from linear in their slopes, so the spread is taken at their means.
    centred = replace(search.scaling, at_mean_scale=True)
    for number, replicate in enumerate(_replicates(search)):
        refit = solve(replicate, params)
        if refit.failure:
            raise DataError(
                f"Under replicate weight {number + 1} the fit is {refit.failure.status.name.lower()}, as when that "
                "leaves out all the rows of a factor's level. Merge rare levels, or remove the term."
            )
        found.append(centred.to_user(model.unpack(refit.minimum.params)).flat())
    root, parameters = _departures(search, found), search.scaling.to_user(model.unpack(params))
    powers, log_unit = parameters.unit_powers(), search.scaling.log_unit(model.unpack(params))
    unit_changes = search.scaling.scale.centre @ root[powers == 0]
    return root * np.exp(powers * log_unit)[:, None] + np.outer(powers * parameters.flat(), unit_changes)


def _departures(search: Search, values: list[Any]) -> np.ndarray:
    multipliers: Any = search.task.rows.outline.sampling.multipliers
    return (np.array(values) - np.array(values)[multipliers > 0].mean(0)).T * np.sqrt(multipliers)


def _replicates(search: Search) -> Any:
    rows = search.task.rows
    return (search.over(rows.changed(partial(_reweighted, number))) for number in range(len(rows.outline.replicates)))


def _reweighted(number: int, part: Problem) -> Problem:
    part = replace(part.independent(), weights=part.replicates[number])
    weights = part.frequencies * support_of(part).rows if part.design.absorbed else part.frequencies
    return replace(part, weights=weights, y=np.where(weights != 0, part.y, 0))  # An absent row must not cross.


def _overview(by_level: bool, part: Problem) -> tuple[np.ndarray, np.ndarray, int]:
    """The replicates' products with each other, their weight by level or else in all, and the negative ones."""
    weights = stacked(part.replicates, part.n_rows)
    counts = [np.bincount(part.y, column, part.n_categories) if by_level else [column.sum()] for column in weights]
    return weights @ weights.T, np.array(counts), int((weights < 0).sum())
