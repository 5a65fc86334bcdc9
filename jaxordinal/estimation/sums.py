"""The sum over chunks, driven from Python across cores or traced as a scan."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.estimation.elimination import Groups
from jaxordinal.estimation.fixed import evaluate_fixed
from jaxordinal.estimation.laplace import Modes, evaluate_marginal
from jaxordinal.estimation.layout import Layout
from jaxordinal.estimation.rows import Rows
from jaxordinal.optim.information import Band, Evaluation, Information

T = TypeVar("T")


class Chunk(NamedTuple):
    """Rows of one fixed shape. In a mixed model they are whole groups, with their latest modes."""

    rows: Rows
    groups: Groups | None = None
    modes: Modes | None = None


def evaluate_chunk(layout: Layout, params: Array, chunk: Chunk) -> tuple[Evaluation, Modes | None]:
    if chunk.groups is None or chunk.modes is None:
        return evaluate_fixed(layout, params, chunk.rows), None
    return evaluate_marginal(layout, params, chunk.rows, chunk.groups, chunk.modes.values)


def quadratic(layout: Layout, matrix: Any, params: Any) -> Evaluation:
    """The penalty params' matrix params / 2, from NumPy or JAX. `matrix` leaves out a band."""
    xp, band = params.__array_namespace__(), layout.size - len(matrix)
    gradient = xp.pad((matrix * params[None, band:]).sum(1), (band, 0))
    shapes = band, band - 1, (band, len(matrix))
    empty = Band(*(xp.zeros(shape, params.dtype) for shape in shapes)) if band else None
    return Evaluation((gradient * params).sum() / 2, gradient, Information(matrix, empty))


def scan_chunks(layout: Layout, params: Array, chunks: Chunk, penalty: Array) -> Evaluation:
    """The penalised objective as a JAX function, from chunks stacked along a leading axis."""

    def advance(total: Evaluation, chunk: Chunk) -> tuple[Evaluation, None]:
        return _add_chunk(layout, total, params, chunk)[0], None

    return jax.lax.scan(advance, quadratic(layout, penalty, params), chunks)[0]


class Objective:
    """The penalised negative log-likelihood of chunks that sit on the device.

    Every chunk has one shape, so the number of rows never causes a compilation.
    """

    def __init__(self, layout: Layout, chunks: Sequence[Chunk], penalty: np.ndarray) -> None:
        self.layout, self.chunks, self.penalty = layout, list(chunks), penalty

    def __call__(self, params: np.ndarray) -> Evaluation:
        penalty = quadratic(self.layout, self.penalty, params)
        nothing = jax.tree.map(np.zeros_like, penalty)
        on_device = jax.device_put(params) if len(self.chunks) > 1 else params

        def sum_share(numbers: range) -> Evaluation:
            total = penalty if numbers.start == 0 else nothing
            for number in numbers:
                total, modes = _add_chunk(self.layout, total, on_device, self.chunks[number])
                self.chunks[number] = self.chunks[number]._replace(modes=modes)
            return jax.device_get(total)

        return reduce(partial(jax.tree.map, add), across_cores(sum_share, len(self.chunks), device_work=True))

    def gradient(self, layout: Layout, params: np.ndarray) -> np.ndarray:
        """The gradient alone, under another layout of the same parameters."""

        def sum_share(numbers: range) -> np.ndarray:
            return np.sum(
                [_chunk_gradient(layout, params, self.chunks[number]) for number in numbers], axis=0
            )

        shares = across_cores(sum_share, len(self.chunks), device_work=True)
        return np.sum(shares, axis=0) + quadratic(layout, self.penalty, params).gradient

    def stacked(self) -> Chunk:
        return jax.tree.map(lambda *parts: jnp.stack(parts), *self.chunks)


def across_cores(work: Callable[[range], T], count: int, *, device_work: bool = False) -> list[T]:
    """Deal `count` jobs to threads in a fixed way, so that sums do not depend on timing.

    XLA spreads a small program over cores poorly, while separate calls run side by side.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = 1 if device_work and jax.default_backend() != "cpu" else min(cores, count, 8)
    if workers <= 1:
        return [work(range(count))]
    device = jax.config.jax_default_device

    def run(worker: int) -> T:
        with jax.enable_x64(True), jax.default_device(device):  # both settings are per thread
            return work(range(worker, count, workers))

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(run, range(workers)))


@partial(jax.jit, static_argnames="layout")
def _add_chunk(
    layout: Layout, total: Evaluation, params: Array, chunk: Chunk
) -> tuple[Evaluation, Modes | None]:
    evaluation, modes = evaluate_chunk(layout, params, chunk)
    return jax.tree.map(add, total, evaluation), modes


@partial(jax.jit, static_argnames="layout")
def _chunk_gradient(layout: Layout, params: Array, chunk: Chunk) -> Array:
    return evaluate_chunk(layout, params, chunk)[0].gradient
