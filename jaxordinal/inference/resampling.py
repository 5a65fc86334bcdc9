"""Bootstrap replicates, and their refits: in compiled batches where the model allows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import jax
import numpy as np
from jax import Array

from jaxordinal.errors import DataError, OrdinalError
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.task import Task
from jaxordinal.inference.optimum import Optimum, maximize
from jaxordinal.inference.prediction import Latent
from jaxordinal.likelihood.sums import Chunk, scan_chunks
from jaxordinal.model.model import Model
from jaxordinal.optim.loops import minimize_traced
from jaxordinal.optim.newton import NewtonStatus
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.devices import on_cpu
from jaxordinal.runtime.threads import across_cores
from jaxordinal.sources.problem import FitFailure, Problem

Outcome = np.ndarray | str  # `Parameters.flat()`, or why there is none
_MAX_REPEATED_ROWS = 20_000_000
_CPU_BATCH_ROWS, _ACCELERATOR_BATCH_ROWS, _HELD_ROWS = 2**14, 2**21, 2**22
_BATCH_STEPS = 25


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
    with task.search(1, optimum.scaling) as search:
        chunks = search.objective.resident.stacked()
        start = search.padded(optimum.internal)
        while held := list(islice(replicates, max(_HELD_ROWS // chunks.rows.y.size, 1))):
            found = _refit_batches(search, chunks, start, held)
            outcomes += [_refit_one(task, own) if fit is None else fit for own, fit in zip(held, found, strict=True)]
            advance(len(held))
    return outcomes


def _refit_one(task: Task, replicate: Problem) -> Outcome:
    if not replicate.counts().all():
        return "a level of the response is absent"
    if replicate.weights is not None:
        replicate = replicate.take(np.flatnonzero(replicate.weights))
    try:
        return maximize(replace(task, data=replicate)).parameters.flat()
    except FitFailure as failure:
        return failure.kind
    except OrdinalError as error:
        return str(error)


def _refit_batches(
    search: Search, chunks: Chunk, start: np.ndarray, held: Sequence[Problem]
) -> list[np.ndarray | None]:
    """None for a replicate that needs the full treatment: it failed, or its curves cross."""
    shape, n_rows = chunks.rows.y.shape, search.data.n_rows
    size = max((_CPU_BATCH_ROWS if on_cpu() else _ACCELERATOR_BATCH_ROWS) // chunks.rows.y.size, 1)
    count = -(-len(held) // size)
    y, weights = np.zeros((count * size, chunks.rows.y.size), np.int32), np.zeros((count * size, chunks.rows.y.size))
    for number, replicate in enumerate(held):
        weights[number, :n_rows] = replicate.frequencies
        y[number, :n_rows] = replicate.y * (weights[number, :n_rows] > 0)  # an absent row must not cross
    y, weights = y.reshape(count, size, *shape), weights.reshape(count, size, *shape)
    params, converged = np.zeros((count, size, len(start))), np.zeros((count, size), bool)

    def work(batches: Iterable[int]) -> None:
        for at in batches:
            params[at], converged[at] = _fit_batch(
                search.model, start, chunks, search.objective.penalty, y[at], weights[at]
            )

    across_cores(work, count, device_work=True)
    ends = np.where(converged[..., None], params, start).reshape(-1, len(start))
    with np.errstate(over="ignore", invalid="ignore"):
        flat = search.scaling.to_user(search.model.unpack(ends)).flat()
    converged &= np.isfinite(flat).all(1).reshape(converged.shape)
    sound = [
        ok and own.counts().all() and search.cone.contains(at)
        for ok, own, at in zip(converged.ravel(), held, ends, strict=False)
    ]
    return [estimate if ok else None for estimate, ok in zip(flat, sound, strict=False)]


@partial(compiled, quick=False, static_argnames="model")
def _fit_batch(
    model: Model, start: Array, chunks: Chunk, penalty: Array, y: Array, weights: Array
) -> tuple[Array, Array]:
    def fit(y: Array, weights: Array) -> tuple[Array, Array]:
        own = Chunk(chunks.rows._replace(y=y, weights=weights))
        params, state, _ = minimize_traced(lambda params: scan_chunks(model, params, own, penalty), start, _BATCH_STEPS)
        return params, (state.status == NewtonStatus.CONVERGED) & (state.damping == 0)

    return jax.vmap(fit)(y, weights)
