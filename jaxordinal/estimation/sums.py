"""The sum over chunks, driven from Python across cores or traced as a scan."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.estimation.elimination import Groups
from jaxordinal.estimation.fixed import evaluate_fixed
from jaxordinal.estimation.laplace import Modes, evaluate_marginal
from jaxordinal.estimation.layout import Layout
from jaxordinal.estimation.rows import Rows
from jaxordinal.estimation.threads import across_cores
from jaxordinal.optim.information import Band, Evaluation, Information


class Chunk(NamedTuple):
    """Rows of one fixed shape. In a mixed model they are whole groups, with their latest modes."""

    rows: Rows
    groups: Groups | None = None
    modes: Modes | None = None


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
        self.layout, self.penalty = layout, penalty
        self.chunks = list(chunks if jax.default_backend() == "cpu" else jax.device_put(chunks))

    def __call__(self, params: np.ndarray) -> Evaluation:
        return self._sum(self.layout, quadratic(self.layout, self.penalty, params), params)

    def with_information(self, information: Any, params: np.ndarray, nodes: int | None = None) -> Evaluation:
        """The value and gradient, beside a Hessian from elsewhere. The compiler then drops its own."""
        layout = replace(self.layout, nodes=nodes or self.layout.nodes)
        value, gradient = self._sum(layout, quadratic(layout, self.penalty, params)[:2], params)
        return Evaluation(value, gradient, information)

    def _sum(self, layout: Layout, penalty: Any, params: np.ndarray) -> Any:
        nothing = jax.tree.map(np.zeros_like, penalty)

        def sum_share(numbers: range) -> Any:
            total = penalty if numbers.start == 0 else nothing
            for number in numbers:
                total, modes = _add_chunk(layout, total, params, self.chunks[number])
                self.chunks[number] = self.chunks[number]._replace(modes=modes)
            return jax.device_get(total)

        return reduce(partial(jax.tree.map, add), across_cores(sum_share, len(self.chunks), device_work=True))

    def stacked(self) -> Chunk:
        return jax.tree.map(lambda *parts: jnp.stack(parts), *self.chunks)


@partial(jax.jit, static_argnames="layout")
def _add_chunk(layout: Layout, total: Any, params: Array, chunk: Chunk) -> tuple[Any, Modes | None]:
    """`total` is an `Evaluation`, or only its value and gradient."""
    whole = isinstance(total, Evaluation)
    if chunk.groups is None or chunk.modes is None:
        evaluation, modes = evaluate_fixed(layout, params, chunk.rows), None
    else:
        evaluation, modes = evaluate_marginal(
            layout, params, chunk.rows, chunk.groups, chunk.modes.values, with_hessian=whole
        )
    return jax.tree.map(add, total, evaluation if whole else evaluation[:2]), modes
