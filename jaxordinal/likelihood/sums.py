"""One chunk's term of the objective, and the sum of such terms as a JAX function."""

from operator import add, itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.likelihood.derivatives import Batch
from jaxordinal.likelihood.elimination import Groups
from jaxordinal.likelihood.fixed import evaluate_fixed
from jaxordinal.likelihood.laplace import Modes, evaluate_marginal
from jaxordinal.model.model import Model
from jaxordinal.optim.information import Band, Evaluation, Information


class Chunk(NamedTuple):
    """Rows of one fixed shape. In a mixed model they are whole groups, with their latest modes."""

    rows: Batch
    groups: Groups | None = None
    modes: Modes | None = None


def quadratic(matrix: Any, params: Any) -> Evaluation:
    """The penalty params' matrix params / 2, from NumPy or JAX. `matrix` leaves out a band."""
    xp, band = params.__array_namespace__(), len(params) - len(matrix)
    gradient = xp.pad((matrix * params[None, band:]).sum(1), (band, 0))
    shapes = band, band - 1, (band, len(matrix))
    empty = Band(*(xp.zeros(shape, params.dtype) for shape in shapes)) if band else None
    return Evaluation((gradient * params).sum() / 2, gradient, Information(matrix, empty))


def scan_chunks(model: Model, params: Array, chunks: Chunk, penalty: Array) -> Evaluation:
    """The penalised objective as a JAX function, from chunks stacked along a leading axis."""

    def advance(carry: tuple[Evaluation, Evaluation], chunk: Chunk) -> tuple[tuple[Evaluation, Evaluation], None]:
        # Kahan's sum: over thousands of chunks, float32 would round the gradient away.
        total, lost = carry
        term = add_chunk(model, lost, params, chunk)[0]
        grown = jax.tree.map(add, total, term)
        return (grown, jax.tree.map(lambda new, old, own: own - (new - old), grown, total, term)), None

    start = quadratic(penalty, params)
    if len(chunks.rows.y) == 1:
        return add_chunk(model, start, params, jax.tree.map(itemgetter(0), chunks))[0]
    return jax.lax.scan(advance, (start, jax.tree.map(jnp.zeros_like, start)), chunks)[0][0]


def add_chunk(model: Model, total: Any, params: Array, chunk: Chunk) -> tuple[Any, Modes | None]:
    """`total` is an `Evaluation`, or only its value and gradient."""
    whole = isinstance(total, Evaluation)
    if chunk.groups is None or chunk.modes is None:
        evaluation, modes = evaluate_fixed(model, params, chunk.rows), None
    else:
        evaluation, modes = evaluate_marginal(
            model, params, chunk.rows, chunk.groups, chunk.modes.values, with_hessian=whole
        )
    return jax.tree.map(add, total, evaluation if whole else evaluation[:2]), modes
