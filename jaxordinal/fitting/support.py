"""Which levels have mass, when responses are known only to lie in ranges.

All the mass of the maximum lies on the *innermost* ranges, which run from some row's lower end to the very next
upper end (Turnbull, JRSS B, 1976). Those are the levels. One that is some row's whole range has mass, since that
row would otherwise be impossible. Any other is *loose*: the maximum may close the gap between its thresholds.

To find which gaps close, the barrier -mu log(gap) is added for each loose level, and mu is taken towards 0. A gap
that closes shrinks with mu, or with its root, while any other settles (El-Bakry, Tapia and Zhang, SIAM Review, 1994).
"""

from dataclasses import replace
from functools import partial
from operator import add
from typing import Any

import jax
import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import unbounded_columns
from jaxordinal.fitting.standardizing import choose_scaling
from jaxordinal.fitting.starts import null_start
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.fitting.task import Task
from jaxordinal.model.model import MAX_COUPLED_CUTPOINTS, Model
from jaxordinal.model.scaling import Parameters
from jaxordinal.optim.information import Band, Evaluation, Information
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.sizes import SMALL_BATCH
from jaxordinal.sources.source import add_trees

_STRENGTHS = 0.3 / 20.0 ** np.arange(6)  # Times the mean weight of a row. The last could cost 1e-7 a level.
_FARTHEST = 1e3  # In internal units. Only a likelihood that keeps rising goes so far.
_SETTLED = 0.5  # The least share of itself that an open gap keeps in the last stage. A closing one keeps under 0.23.


def innermost(lows: np.ndarray, highs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper ends of the innermost ranges, in order, from closed ranges."""
    lows, highs = np.unique(lows), np.unique(highs)
    following = highs[np.searchsorted(highs, lows)]
    last = np.append(following[1:] != following[:-1], True)
    return lows[last], following[last]


def supported_levels(task: Task) -> np.ndarray:
    """A mask of the levels that have mass at the maximum."""
    rows: Any = task.rows
    kept = np.ones(task.model.cutpoints + 1, bool)
    if rows.outline.top is None or task.model.thresholds != "flexible":
        return kept
    loose = np.flatnonzero(rows.reduce(_whole_ranges, add) == 0)
    if not loose.size:
        return kept
    if task.model.random and task.model.cutpoints > MAX_COUPLED_CUTPOINTS:
        raise DataError(
            f"The ends of the response's ranges make {len(kept):,} levels, some of which no row is known to have. "
            f"With random effects there can then be {MAX_COUPLED_CUTPOINTS + 1}. Round the ends outwards."
        )
    task = replace(task, model=replace(task.model, allows_knots=False))
    with task.setting():
        scaling, dependent = choose_scaling(rows, rows.sample(8 * SMALL_BATCH), task, rows.counts().sum())
        if dependent.any():
            raise FitFailure(Status.COLLINEAR, np.flatnonzero(dependent).tolist())
        before, after = _last_gaps(Search.of(task, scaling), loose)
    kept[loose] = after > _SETTLED * before
    return kept


def open_levels(task: Task, parameters: Parameters) -> np.ndarray:
    """A mask of the levels whose gap a fit left open. A finer quadrature than the barrier's can close one more."""
    unconstrained = task.rows.outline.top is not None and not task.model.varying
    return np.concatenate([[True], (np.diff(parameters.thresholds) > 0) | (not unconstrained), [True]])


def _whole_ranges(part: Problem) -> np.ndarray:
    return np.bincount(part.y[part.y == part.top], minlength=part.n_categories)


def _last_gaps(search: Search, loose: np.ndarray) -> list[np.ndarray]:
    """The loose levels' gaps at the two weakest barriers."""
    model, mean_weight = search.model, search.counts.sum() / search.task.rows.n_rows
    params, modes, gaps, last = null_start(search), None, [], None
    # A heavy tail costs so little that the strongest barrier could widen every gap for ever.
    for strength in mean_weight * _STRENGTHS[0 if model.link.log_concave else 1 :]:
        if last is not None:
            # Under the new barrier's own curvature, a first step would overshoot every gap that is closing.
            pull = _barrier(model, loose, strength - last[0], params).gradient
            ahead = params - last[1].damped_solve(pull)[0]
            if (_gaps(model, loose, ahead) > 0).all() and (search.cone is None or search.cone.contains(ahead)):
                params = ahead
        minimum = search.descend(params, modes, evaluate=partial(_with_barrier, search, loose, strength))
        if not (minimum.converged or minimum.state.idle_steps > 1):
            raise _failure(search)
        params, modes, last = minimum.params, minimum.warm, (strength, minimum.evaluation.information)
        gaps.append(_gaps(model, loose, params))
    if abs(params).max() > _FARTHEST:
        raise _failure(search)
    return gaps[-2:]


def _failure(search: Search) -> FitFailure:
    if columns := unbounded_columns(search):
        return FitFailure(Status.SEPARATED, columns)
    return FitFailure(Status.UNCONVERGED, detail="it could not find which values of the response have mass")


def _with_barrier(
    search: Search, loose: np.ndarray, strength: float, params: Any, modes: Any
) -> tuple[Evaluation, Any]:
    evaluation, modes = search.objective(params, modes)
    return add_trees(jax.device_get(evaluation), _barrier(search.model, loose, strength, np.asarray(params))), modes


def _gaps(model: Model, loose: np.ndarray, params: np.ndarray) -> np.ndarray:
    """At the centre of the rows. Since no row's gap is negative, all are 0 if this one is."""
    return np.diff(model.unpack(params).cuts[:, 0])[loose - 1]


def _barrier(model: Model, loose: np.ndarray, strength: float, params: np.ndarray) -> Evaluation:
    gaps, count = _gaps(model, loose, params), model.cutpoints
    pulls, springs = np.zeros((2, count + 1))
    with np.errstate(all="ignore"):  # A trial may close a gap, and is then refused.
        value, pulls[loose], springs[loose] = -strength * np.log(gaps).sum(), strength / gaps, strength / gaps**2
    if not np.isfinite(value):
        pulls[:] = springs[:] = 0
    # Level k lies between the thresholds k - 1 and k.
    slope, diagonal, off_diagonal = np.diff(pulls), springs[:-1] + springs[1:], -springs[1:-1]
    gradient, others = np.zeros(model.size), model.size - model.band_size
    dense = np.zeros((others, others))
    if model.banded:
        gradient[:count] = slope
        return Evaluation(value, gradient, Information(dense, Band(diagonal, off_diagonal, np.zeros((count, others)))))
    matrix = np.diag(diagonal) + np.diag(off_diagonal, 1) + np.diag(off_diagonal, -1)
    places = model.threshold_mask
    gradient[places], dense[np.ix_(places, places)] = slope, matrix
    return Evaluation(value, gradient, Information(dense))
