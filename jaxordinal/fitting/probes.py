"""How many probes the iterative solver needs, so that they move no estimate by a tenth of its standard error.

Their noise in the gradient is largest along the scales of the random effects, where `Noise` measures it. Noise n
along a scale whose log has the standard error s moves no estimate by more than n s of its own error.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import Solution, solve
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.model.batch import Noise
from jaxordinal.optim.loops import Minimum
from jaxordinal.optim.probing import WIDTH
from jaxordinal.sources.crossed import Costs

_TOLERATED_MOVE = 0.03  # In standard errors, summed over the scales. It is a standard deviation, and only estimated.
_MARGIN = 1.5  # On the probes that seem to be needed.
_MOST_PROBES = 8192
_TOLERATED_ERROR, _FINAL_FACTOR = 0.02, 4  # A log-likelihood with more error gets so many times the probes.


def with_enough_probes(search: Search, solution: Solution) -> tuple[Solution, Search]:
    """Refit an iterative model with more probes until they are enough, or exactly if that then costs less."""
    while search.model.iterative:
        minimum, probes, failure = solution.minimum, search.task.probes, solution.failure
        if failure and failure.status is Status.SEPARATED:
            break
        move = math.inf if failure else _move(search, solution)
        if move <= _TOLERATED_MOVE:
            break
        wanted = math.inf if failure else _MARGIN * probes * (move / _TOLERATED_MOVE) ** 2
        costs: Any = Costs.of(search.task.problem.design)
        start = np.full_like(minimum.params, np.nan) if failure else minimum.params
        if wanted <= _MOST_PROBES and costs.favour_probes(wanted):
            search = replace(
                search.with_probes(WIDTH * math.ceil(wanted / WIDTH)), guide=minimum.evaluation.information
            )
            solution = solve(search, start, minimum.warm)
        elif math.isfinite(costs.exact):
            search = replace(search, guide=None).with_model(replace(search.model, iterative=False))
            solution = solve(search, start)
        elif failure and failure.status is not Status.NOT_FINITE:  # Only that is how a solve itself fails.
            break
        else:
            detail = (
                "conjugate gradients did not converge" if failure else f"{_MOST_PROBES:,} probes would not be enough"
            )
            return solution.failed(FitFailure(Status.UNSOLVED, detail=detail)), search
    return solution, search


def final_value(search: Search, minimum: Minimum) -> tuple[Any, float, Any]:
    """The objective at its minimum, the standard error of that, and the modes."""
    value, modes = minimum.state.value, minimum.warm
    if not search.model.iterative:
        return value, 0.0, modes
    if _noise(search, modes).value > _TOLERATED_ERROR:
        finer = search.with_probes(_FINAL_FACTOR * search.task.probes).objective
        (value, _), modes = finer.value_and_gradient(minimum.params, modes)
    return value, float(_noise(search, modes).value), modes


def _noise(search: Search, modes: Any) -> Noise:
    return search.resident.by_batch(modes)[0].noise


def _move(search: Search, solution: Solution) -> float:
    model, root = search.model, solution.curvature.root
    scores = _noise(search, solution.minimum.warm).scores
    columns = [column for matrix in model.unpack(solution.minimum.params).roots for column in matrix.T]
    changes = [change for matrices in model.unpack(root.T).roots for change in matrices.transpose(2, 0, 1)]
    pairs = list(zip(columns, changes, strict=True))[-len(scores) :]
    errors = [np.linalg.norm(change @ column) / max(column @ column, np.finfo(float).eps) for column, change in pairs]
    return float(scores @ errors)
