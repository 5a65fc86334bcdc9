"""Bootstrap replicates, and their refits: many in one compiled call where the model allows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import jax
import numpy as np
from jax import Array

from jaxordinal.errors import DataError, OrdinalError
from jaxordinal.fitting.absorbing import support_of
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import settle
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.fitting.support import innermost, open_levels, supported_levels
from jaxordinal.fitting.task import Task
from jaxordinal.inference.optimum import Optimum, estimates_alone
from jaxordinal.inference.prediction import Latent
from jaxordinal.likelihood.objective import Objective
from jaxordinal.model.model import Model
from jaxordinal.model.penalty import Penalty
from jaxordinal.model.scaling import Scaling
from jaxordinal.optim.loops import minimize
from jaxordinal.optim.mapping import most_mapped
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.threads import across_cores
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.sampling import Strata
from jaxordinal.sources.sizes import SMALL_DATA, bytes_in_row
from jaxordinal.sources.stacked import Stacked

type Outcome = np.ndarray | str  # `Parameters.flat()`, or why there is none.
_MAX_REPEATED_ROWS = 20_000_000
_HELD_ROWS = 2**22  # Over all the replicates that are in memory at once.
_MAPPED_STEPS = 25  # A replicate that needs more would hold up the others, so it is fitted alone.


def by_rows(problem: Problem, generator: np.random.Generator) -> Problem:
    """As many observations as the weights sum to, drawn with replacement."""
    n_rows, weights = len(problem.y), problem.weights
    if weights is None:
        return replace(problem, weights=np.bincount(generator.integers(n_rows, size=n_rows), minlength=n_rows) * 1.0)
    return replace(problem, weights=generator.multinomial(round(weights.sum()), weights / weights.sum()) * 1.0)


def by_clusters(problem: Problem, clusters: np.ndarray, generator: np.random.Generator) -> Problem:
    """A cluster that is drawn twice counts as two, each with groups of its own."""
    count = clusters.max() + 1
    times = np.bincount(generator.integers(count, size=count), minlength=count)[clusters]
    if not problem.design.groupings:
        return replace(problem, weights=times * problem.frequencies)
    drawn = problem.take(np.repeat(np.arange(len(times)), times))
    copy = np.arange(times.sum()) - np.repeat(np.cumsum(times) - times, times)
    renumbered = [np.unique(g.index + g.size * copy, return_inverse=True) for g in drawn.design.groupings]
    groupings = [replace(g, index=i, size=len(u)) for g, (u, i) in zip(drawn.design.groupings, renumbered, strict=True)]
    return replace(drawn, design=replace(drawn.design, groupings=groupings))


def by_strata(problem: Problem, strata: Strata, clusters: np.ndarray, generator: np.random.Generator) -> Problem:
    """Rao and Wu's (JASA, 1988): n - 1 of each stratum's n units, with weights rescaled to the design's variance."""
    stratum = strata.of_cluster[clusters] if strata.rows_are_units else strata.of_cluster
    draws, first = np.maximum(strata.sizes - 1, 0), np.cumsum(strata.sizes) - strata.sizes
    drawn = np.repeat(first, draws) + generator.integers(np.repeat(strata.sizes, draws))
    # The units that have fitted rows are the first of their stratum.
    order, fitted = np.argsort(stratum, kind="stable"), np.bincount(stratum, minlength=len(first))
    places = np.empty(len(stratum), int)
    places[order] = np.arange(len(stratum)) + np.repeat(first - (np.cumsum(fitted) - fitted), fitted)
    times = np.bincount(drawn, minlength=strata.sizes.sum())[places] * (strata.sizes / np.maximum(draws, 1))[stratum]
    factors = 1 + np.sqrt(strata.unsampled[stratum]) * (times - 1)
    return replace(problem, weights=problem.frequencies * (factors if strata.rows_are_units else factors[clusters]))


def by_model(problem: Problem, latent: Latent, generator: np.random.Generator) -> Problem:
    return replace(problem, y=latent.with_new_effects(generator).draw(generator))


def one_row_each(problem: Problem) -> Problem:
    """Each observation draws a response of its own, so a weighted row is repeated."""
    weights = problem.weights
    if weights is None:
        return problem
    if (weights != weights.round()).any() or weights.sum() > _MAX_REPEATED_ROWS:
        raise DataError(f"The parametric bootstrap needs whole weights that sum to at most {_MAX_REPEATED_ROWS:,}.")
    return replace(problem.take(np.repeat(np.arange(len(weights)), weights.astype(int))), weights=None)


def refit_all(
    task: Task, optimum: Optimum, replicates: Iterator[Problem], advance: Callable[[int], object]
) -> list[Outcome]:
    """Without random effects the replicates share `task`'s design, and differ in responses and weights."""
    model, outcomes = task.model, list[Outcome]()
    special = model.random or model.absorbed or model.sparse_cuts or model.jeffreys or task.penalty.selects
    if model.random and not model.scale and task.rows.n_rows > SMALL_DATA:  # A replicate's one maximum is then near.
        task = replace(task, start=optimum.parameters)
    if special or task.problem.top is not None or not model.link.log_concave:
        for replicate in replicates:
            outcomes.append(_refit_one(task, replicate))
            advance(1)
        return outcomes
    with task.setting():
        search = Search.of(task, optimum.scaling)
        source = search.resident.stacked()
        while held := list(islice(replicates, max(_HELD_ROWS // source.batches.y.size, 1))):
            found = _refit_mapped(search, source, optimum.internal, held)
            pairs = zip(held, found, strict=True)
            outcomes += [_refit_one(task, replicate) if fit is None else fit for replicate, fit in pairs]
            advance(len(held))
    return outcomes


def may_lack_levels(model: Model) -> bool:
    """Whether a fit without some level is a fit of this model, in which that level's thresholds are tied."""
    return model.family.can_cross and model.thresholds == "flexible" and not model.varying


def _refit_one(task: Task, replicate: Problem) -> Outcome:
    present = support_of(replicate).rows if replicate.design.absorbed else replicate.weights
    if present is not None:
        replicate = replicate.take(np.flatnonzero(present))
    levels = np.arange(replicate.n_categories)  # Those of the fit that the replicate still has.
    kept = np.isin(levels, innermost(replicate.y, replicate.highest)[1]) if replicate.n_rows else levels < 0
    if kept.sum() < 2 or not (kept.all() or may_lack_levels(task.model)):
        return "a level of the response is absent"
    task = replace(task, rows=replicate)
    try:
        task, levels = _with_levels(task, kept), levels[kept]
        kept = supported_levels(task)
        while True:
            task, levels = _with_levels(task, kept), levels[kept]
            parameters = estimates_alone(task)
            if (kept := open_levels(task, parameters)).all():
                break
    except FitFailure as failure:
        return failure.status.name.lower()
    except OrdinalError as error:
        return str(error)
    if len(levels) < replicate.n_categories:
        if not may_lack_levels(task.model):
            return "a level of the response is absent"
        below = np.searchsorted(levels, np.arange(replicate.n_categories - 1), "right")
        parameters = parameters._replace(thresholds=np.concatenate([[-np.inf], parameters.thresholds, [np.inf]])[below])
    return parameters.flat()


def _with_levels(task: Task, kept: np.ndarray) -> Task:
    if kept.all():
        return task
    model = replace(task.model, cutpoints=int(kept.sum()) - 1)
    return replace(task, model=model, rows=task.problem.with_levels(kept), start=None)


def _refit_mapped(
    search: Search, source: Stacked, start: np.ndarray, held: Sequence[Problem]
) -> list[np.ndarray | None]:
    """None for a replicate that needs the full treatment: it failed, or its curves cross."""
    shape, n_rows, tuning = source.batches.y.shape, search.task.rows.n_rows, search.task.devices.tuning
    slots = source.batches.y.size
    size = max(min(tuning.bootstrap_rows, tuning.budget // bytes_in_row(search.model)) // slots, 1)
    size = min(size, most_mapped(tuning, slots, search.model.size) or size)
    count = -(-len(held) // size)
    y, weights = np.zeros((count * size, slots), np.int32), np.zeros((count * size, slots))
    for number, replicate in enumerate(held):
        weights[number, :n_rows] = replicate.frequencies
        y[number, :n_rows] = replicate.y * (weights[number, :n_rows] > 0)  # An absent row must not cross.
    y, weights = y.reshape(count, size, *shape), weights.reshape(count, size, *shape)
    params, converged = np.zeros((count, size, len(start))), np.zeros((count, size), bool)
    fit = partial(_fit_mapped, search.model, search.scaling, search.objective.penalty, source, start)

    def work(calls: Iterable[int]) -> None:
        for at in calls:
            params[at], converged[at] = fit(y[at], weights[at])

    across_cores(work, count, threads=tuning.threads)
    ends = np.where(converged[..., None], params, start).reshape(-1, len(start))
    with np.errstate(over="ignore", invalid="ignore"):
        flat = search.scaling.to_user(search.model.unpack(ends)).flat()
    converged &= np.isfinite(flat).all(1).reshape(converged.shape)
    sound = [
        ok and replicate.counts().all() and (search.cone is None or search.cone.contains(end))
        for ok, replicate, end in zip(converged.ravel(), held, ends, strict=False)
    ]
    return [estimate if ok else None for estimate, ok in zip(flat, sound, strict=False)]


@partial(compiled, quick=False, static_argnames="model")
def _fit_mapped(
    model: Model, scaling: Scaling, penalty: Penalty | None, source: Stacked, start: Array, y: Array, weights: Array
) -> tuple[Array, Array]:
    def fit(y: Array, weights: Array) -> tuple[Array, Array]:
        objective = Objective(model, Stacked(source.batches._replace(y=y, weights=weights)), penalty)
        solution = settle(
            lambda at, *_: minimize(objective, at, _MAPPED_STEPS), model, scaling, start, None, fallback=start
        )
        return solution.minimum.params, solution.status == Status.CONVERGED.value

    return jax.vmap(fit)(y, weights)
