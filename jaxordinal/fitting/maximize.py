"""The whole of a fit in internal units: check, standardise, solve, and go round remote rows if there are any."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxordinal.fitting.by_gradients import quickest
from jaxordinal.fitting.curvature import Curvature
from jaxordinal.fitting.quadrature import refine
from jaxordinal.fitting.reliable import solve_reliably
from jaxordinal.fitting.remote import Fences
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import DOUBTFUL_CONDITION, Solution
from jaxordinal.fitting.standardizing import choose_scaling
from jaxordinal.fitting.starts import guided_by_laplace, users_start
from jaxordinal.fitting.status import FitFailure, Status, first_failure
from jaxordinal.fitting.structure import imitates_noise, is_degenerate
from jaxordinal.fitting.task import Task
from jaxordinal.likelihood.jeffreys import expected_information
from jaxordinal.model.scaling import Scaling
from jaxordinal.runtime.control import namespace, repeat, surely, when
from jaxordinal.sources.choice import Rows
from jaxordinal.sources.sizes import most_rows

Outcome = tuple[Solution, Search | None]  # A fit from Python keeps its search, unless it was refused before one.


class _Stage:
    """Plain integers, which NumPy compares far sooner than an enumeration's members."""

    PLAIN = 0  # All rows. Almost every fit ends here.
    NEAR = 1  # Without the remote rows, apart from those that have contradicted a fit.
    FINAL = 2  # All rows again, in the units of the near ones and from their fit.
    FALLBACK = 3  # As PLAIN, because the near rows have no fit by themselves.


class _Progress(NamedTuple):
    """The state between two solves.

    Attributes:
        admitted: a mask of the columns whose remote rows are fitted in the `NEAR` stage too.
        start: for the `FINAL` stage, the fit of the near rows. Otherwise NaN, which asks for the plan of starts.
        plain_converged: whether the `PLAIN` stage has a fit to fall back on.
    """

    stage: Any
    fences: Fences
    admitted: Any
    start: Any
    plain_converged: Any


def find_maximum(task: Task) -> Outcome:
    """Solve in stages, which are one loop so that a traced fit compiles its solver only once.

        PLAIN -> NEAR       if it failed or is doubtful, and some row is remote
        NEAR  -> NEAR       if a remote row contradicts the fit, which admits the remote rows of its column
        NEAR  -> FINAL      if none does
        NEAR or FINAL -> FALLBACK     if it failed, and PLAIN had converged

    Any other outcome is the result.
    """
    task = replace(task, model=quickest(task))
    model, counts = task.model, task.rows.counts()
    width, unplanned = model.varying + model.shared, np.full(model.size, np.nan, counts.dtype)

    def advance(now: _Progress) -> tuple[_Progress, Outcome, Any]:
        solution, search = _solved_in_stage(task, counts, now)
        following, again = _after(task, now._replace(start=unplanned), solution)
        return following, (solution, None if task.traced else search), again

    fences, nothing = Fences.none(width, counts.dtype), np.zeros(width, bool)
    return repeat(
        advance, _Progress(np.int32(_Stage.PLAIN), fences, nothing, unplanned, np.False_), traced=task.traced
    )[1]


def verified_maximum(task: Task) -> tuple[Search, Solution]:
    """For Python, which raises the failure."""
    solution, search = find_maximum(task)
    if solution.failure:
        raise solution.failure
    assert search is not None
    return search, solution


def _solved_in_stage(task: Task, counts: Any, now: _Progress) -> Outcome:
    rows, fences = task.rows, now.fences
    if surely(now.stage == _Stage.PLAIN):
        return _solved(task, counts, now.start, scaled_by=rows, stretch=lambda scaling: scaling)
    remote = fences.remote_columns & ((now.stage == _Stage.NEAR) | (now.stage == _Stage.FINAL))
    left_out = remote & ~now.admitted & (now.stage == _Stage.NEAR)
    fitted = fences.without(rows, left_out)
    return _solved(
        replace(task, rows=fitted, valid_at=None if fitted is rows else rows),
        counts,
        now.start,
        scaled_by=fences.without(rows, remote),
        stretch=lambda scaling: fences.stretched(scaling, remote & now.admitted),
    )


def _after(task: Task, now: _Progress, solution: Solution) -> tuple[_Progress, Any]:
    """The next stage, and whether there is one."""
    plain, near, final = (now.stage == stage for stage in (_Stage.PLAIN, _Stage.NEAR, _Stage.FINAL))
    xp, converged = namespace(now.stage), solution.status == Status.CONVERGED
    # A remote row can also stop Newton's method early, with curvature that it would go on to lose.
    doubtful = np.True_ if surely(~converged) else ~converged | (solution.curvature.condition > DOUBTFUL_CONDITION)
    if surely(plain & ~doubtful):
        return now, False
    fences = when(plain & doubtful, lambda: Fences.of(task.rows), now.fences)

    def contradictions() -> Any:
        return fences.contradicted(task.model, solution.scaling, solution.minimum.params, task.rows) & ~now.admitted

    nothing = np.zeros(len(now.admitted), bool)
    contradicted = when(near & converged, contradictions, nothing) if len(nothing) else nothing
    to_near = (plain & fences.remote_columns.any()) | contradicted.any()
    to_final = near & converged & ~to_near
    to_fallback = (near | final) & ~converged & now.plain_converged

    stage = xp.where(to_near, _Stage.NEAR, xp.where(to_final, _Stage.FINAL, _Stage.FALLBACK))
    start = when(to_final, lambda: solution.minimum.params, now.start)
    plain_converged = now.plain_converged | (plain & converged)
    following = _Progress(stage.astype(np.int32), fences, now.admitted | contradicted, start, plain_converged)
    return following, to_near | to_final | to_fallback


def _solved(task: Task, counts: Any, start: Any, *, scaled_by: Rows, stretch: Any) -> Outcome:
    """One solve. Python stops at the first failure, while a traced fit goes on and reports it at the end."""
    model, rows, devices = task.model, task.rows, task.devices
    batch_rows = most_rows(model, devices.tuning, rows.n_rows // devices.count)
    sample = rows if model.entries else rows.sample(batch_rows)  # A sample would lack some of a factor's levels.
    scaling, dependent = choose_scaling(
        scaled_by, sample if scaled_by is rows else scaled_by.sample(batch_rows), task, counts.sum()
    )
    scaling, xp = stretch(scaling), namespace(counts)
    factors = range(len(model.random))

    # Structured thresholds can bridge a level that has no rows. A traced fit leaves it out, and needs only two.
    needed = np.arange(len(counts)) < (2 if task.traced and not model.trends else len(counts)) * (
        model.thresholds == "flexible"
    )
    # Each fault is a mask of its culprits.
    faults = [
        ((counts == 0) & needed, Status.EMPTY_LEVEL),
        (xp.array([is_degenerate(rows, factor) for factor in factors], bool), Status.DEGENERATE_GROUPS),
        (dependent, Status.COLLINEAR),
    ]
    if refusal := _refusal(faults, scaling):
        return refusal, None
    search = Search.of(task, scaling, counts, sample)
    confounded = [imitates_noise(search.objective, rows, factor) for factor in factors]
    faults.append((xp.array(confounded, bool), Status.CONFOUNDED))
    if refusal := _refusal(faults, scaling):
        return refusal, None

    if task.start is not None:
        start = xp.where(xp.isnan(start[0]), users_start(search), start)
        if task.model.by_gradients and not np.isnan(start[0]):
            search = guided_by_laplace(search, start)
    solution, search = solve_reliably(search, start)
    if task.refines and model.random:
        solution, search = refine(search, solution)
    if model.jeffreys:  # Its errors are those of the expected information, and not of Newton's stand-in.
        expected = expected_information(search.objective, solution.minimum.params)
        solution = solution._replace(curvature=Curvature.of(expected))
    if task.traced:
        checks = [(culprits.any(), status) for culprits, status in faults]
        solution = solution._replace(status=first_failure(*checks, (np.True_, solution.status)))
    return solution, search


def _refusal(faults: list[tuple[Any, Status]], scaling: Scaling) -> Solution | None:
    for culprits, status in faults:
        if surely(culprits.any()):
            return Solution(None, scaling).failed(FitFailure(status, np.flatnonzero(culprits).tolist()))
    return None
