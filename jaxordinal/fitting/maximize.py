"""The whole of a fit in internal units: check, standardise, solve, and go round remote rows if there are any."""

from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from jaxordinal.fitting.quadrature import refine
from jaxordinal.fitting.remote import Fences
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import DOUBTFUL_CONDITION, Solution, solve
from jaxordinal.fitting.standardizing import choose_scaling
from jaxordinal.fitting.status import FitFailure, Status, first_failure
from jaxordinal.fitting.structure import imitates_noise, is_degenerate
from jaxordinal.fitting.task import Task
from jaxordinal.model.scaling import Scaling
from jaxordinal.runtime.control import namespace, repeat, surely, when
from jaxordinal.sources.choice import Rows
from jaxordinal.sources.sizes import most_rows

Outcome = tuple[Solution, Search | None]  # A fit from Python keeps its search, unless it was refused before one.


class _Stage(IntEnum):
    PLAIN = 0  # All rows. Almost every fit ends here.
    NEAR = 1  # Without the remote rows, apart from those that have contradicted a fit.
    FINAL = 2  # All rows again, in the units of the near ones and from their fit.
    FALLBACK = 3  # As PLAIN, because the near rows have no fit by themselves.


class _Round(NamedTuple):
    """The state between two solves.

    Attributes:
        admitted: a mask of the columns whose remote rows are fitted in the `NEAR` stage too.
        start: NaN, except for the `FINAL` stage.
        plain_converged: whether the `PLAIN` stage has a fit to fall back on.
    """

    stage: Any
    fences: Fences
    admitted: Any
    start: Any
    plain_converged: Any


def find_maximum(task: Task) -> Outcome:
    """The rounds are one loop, so that a traced fit compiles its solver only once."""
    model, rows, counts = task.model, task.rows, task.rows.counts()
    xp, width = namespace(counts), model.varying + model.shared

    def advance(now: _Round) -> tuple[_Round, Outcome, Any]:
        plain, near, final = (now.stage == stage for stage in (_Stage.PLAIN, _Stage.NEAR, _Stage.FINAL))
        set_aside = now.fences.remote_columns & (near | final)
        fitted = now.fences.without(rows, set_aside & near & ~now.admitted)
        solution, search = _solved(
            replace(task, rows=fitted, valid_at=None if fitted is rows else rows),
            counts,
            now.start,
            scaled_by=now.fences.without(rows, set_aside),
            stretch=lambda scaling: now.fences.stretched(scaling, set_aside & now.admitted),
        )
        converged = solution.status == Status.CONVERGED
        # A remote row can also stop Newton's method early, with curvature that it would go on to lose.
        suspect = np.True_ if surely(~converged) else ~converged | (solution.curvature.condition > DOUBTFUL_CONDITION)
        fences = when(plain & suspect, lambda: Fences.of(rows), now.fences)
        goes_near, goes_on = plain & fences.remote_columns.any(), near & converged
        falls_back = (near | final) & ~converged & now.plain_converged

        def contradictions() -> Any:
            return fences.contradicted(model, solution.scaling, solution.minimum.params, rows) & ~now.admitted

        contradicted = when(goes_on, contradictions, np.zeros(width, bool)) if width else now.admitted
        ends = goes_on & ~contradicted.any()
        stage = xp.where(falls_back, _Stage.FALLBACK.value, xp.where(ends, _Stage.FINAL.value, _Stage.NEAR.value))
        start = when(ends, lambda: solution.minimum.params, first.start)
        following = _Round(
            stage.astype(np.int32),
            fences,
            now.admitted | contradicted,
            start,
            now.plain_converged | (plain & converged),
        )
        return following, (solution, None if task.traced else search), goes_near | goes_on | falls_back

    nowhere = np.full(model.size, np.nan, counts.dtype)
    first = _Round(np.int32(_Stage.PLAIN), Fences.none(width, counts.dtype), np.zeros(width, bool), nowhere, np.False_)
    return repeat(advance, first, traced=task.traced)[1]


def _solved(task: Task, counts: Any, start: Any, *, scaled_by: Rows, stretch: Any) -> Outcome:
    """One solve. Python stops at the first failure, while a traced fit goes on and reports it at the end."""
    model, rows, devices = task.model, task.rows, task.devices
    batch_rows = most_rows(model, devices.tuning, rows.n_rows // devices.count)
    sample = rows.sample(batch_rows)
    scaling, dependent = choose_scaling(
        scaled_by, sample if scaled_by is rows else scaled_by.sample(batch_rows), task.penalty, counts.sum()
    )
    scaling, xp = stretch(scaling), namespace(counts)
    groupings = task.problem.design.groupings if model.random else ()

    # Each fault is a mask of its culprits. Structured thresholds can bridge a level that has no rows.
    faults = [
        ((counts == 0) & (model.thresholds == "flexible"), Status.EMPTY_LEVEL),
        (xp.array([is_degenerate(task.problem, grouping) for grouping in groupings], bool), Status.DEGENERATE_GROUPS),
        (dependent, Status.COLLINEAR),
    ]
    if refusal := _refusal(faults, scaling):
        return refusal, None
    search = Search.of(task, scaling, counts, sample)
    confounded = [imitates_noise(search.objective, task.problem, factor) for factor in range(len(groupings))]
    faults.append((xp.array(confounded, bool), Status.CONFOUNDED))
    if refusal := _refusal(faults, scaling):
        return refusal, None

    solution = solve(search, start)
    if task.refines and model.random:
        solution, search = refine(search, solution)
    checks = [(culprits.any(), status) for culprits, status in faults]
    return solution._replace(status=first_failure(*checks, (np.True_, solution.status))), search


def _refusal(faults: list[tuple[Any, Status]], scaling: Scaling) -> Solution | None:
    for culprits, status in faults:
        if surely(culprits.any()):
            return Solution(None, scaling).failed(FitFailure(status, np.flatnonzero(culprits).tolist()))
    return None
