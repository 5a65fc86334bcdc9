"""Bootstrap replicates, and their refits: many in one compiled call where the model allows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import jax
import numpy as np
from jax import Array

from jaxordinal.errors import DataError, OrdinalError
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import settle
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.fitting.task import Task
from jaxordinal.inference.optimum import Optimum, maximize
from jaxordinal.inference.prediction import Latent
from jaxordinal.likelihood.objective import Objective
from jaxordinal.model.model import Model
from jaxordinal.model.penalty import Penalty
from jaxordinal.model.scaling import Scaling
from jaxordinal.optim.loops import minimize
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.threads import across_cores
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.sizes import bytes_in_row
from jaxordinal.sources.stacked import Stacked

Outcome = np.ndarray | str  # `Parameters.flat()`, or why there is none.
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
    if model.random or model.sparse_cuts or not model.link.log_concave:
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


def _refit_one(task: Task, replicate: Problem) -> Outcome:
    if not replicate.counts().all():
        return "a level of the response is absent"
    if replicate.weights is not None:
        replicate = replicate.take(np.flatnonzero(replicate.weights))
    try:
        return maximize(replace(task, rows=replicate)).parameters.flat()
    except FitFailure as failure:
        return failure.status.name.lower()
    except OrdinalError as error:
        return str(error)


def _refit_mapped(
    search: Search, source: Stacked, start: np.ndarray, held: Sequence[Problem]
) -> list[np.ndarray | None]:
    """None for a replicate that needs the full treatment: it failed, or its curves cross."""
    shape, n_rows, tuning = source.batches.y.shape, search.task.rows.n_rows, search.task.devices.tuning
    slots = source.batches.y.size
    size = max(min(tuning.bootstrap_rows, tuning.budget // bytes_in_row(search.model)) // slots, 1)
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
