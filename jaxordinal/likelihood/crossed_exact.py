"""The Hessian of crossed factors' effects, factored exactly.

With the largest factor first, the matrix is [[A, B], [B', C]], where A = L D L' has one small block for each
group. With E = D^-1/2 L^-1 B, the Schur complement is S = C - E'E, and

    log det = log det A + log det S

(Golub and Van Loan, Matrix Computations, 2013, section 4.2). B and E are held by their cells, and S is dense.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve

from jaxordinal.kernels.slots import pick, sum_by
from jaxordinal.likelihood.small_blocks import backward, eliminate, forward, log_det, pivots
from jaxordinal.model.batch import DenseCells
from jaxordinal.optim.implicit import known_inverse
from jaxordinal.runtime.control import matmul


class ExactSolver:
    """From the units' blocks (D, D, units), each factor's priors, and each unit's group of each factor."""

    def __init__(self, blocks: Array, priors: Sequence[Array], parents: Sequence[Array], cells: DenseCells) -> None:
        self._cells, (prior, *others) = cells, priors
        d, n_groups = prior.shape[1:]
        self._steps, _ = eliminate(sum_by(blocks[:d, :d], parents[0], n_groups) + prior, d)
        coupling = sum_by(blocks[:d, d:].reshape(d, -1), cells.cells.ravel(), len(cells.cell_group))
        self._coupling, _ = forward([(p, pick(m, cells.cell_group)) for p, m in self._steps], coupling)
        scaled = self._coupling * pick(pivots(self._steps) ** -0.5, cells.cell_group)

        size, start = sum(other[0].size for other in others), 0
        schur = -_cell_gram(scaled, cells, n_groups, size)
        schur = schur.at[cells.columns[:, None], cells.columns[None]].add(blocks[d:, d:])
        for other in others:
            columns = start + jnp.arange(other[0].size).reshape(other.shape[1:])
            schur, start = schur.at[columns[:, None], columns[None]].add(other), start + other[0].size
        self._schur, self._lower = schur, jax.lax.linalg.cholesky(jax.lax.stop_gradient(schur), symmetrize_input=False)

    def log_det(self, probes: None) -> tuple[Array, None]:
        return log_det(self._steps) + _log_det(self._schur, self._lower), None

    def solve(self, vector: Sequence[Array], tolerance: float) -> list[Array]:
        cells, steps, (largest, *others) = self._cells, self._steps, vector
        dense, split = ravel_pytree(others)
        head, _ = forward(steps, largest)
        ratios = pick(head / pivots(steps), cells.cell_group)
        dense -= sum_by((self._coupling * ratios).sum(0), cells.cell_column, len(dense))
        dense = jax.lax.custom_linear_solve(
            partial(matmul, self._schur), dense, lambda _, right: cho_solve((self._lower, True), right), symmetric=True
        )
        head -= sum_by(self._coupling * pick(dense, cells.cell_column)[None], cells.cell_group, largest.shape[1])
        return [backward(steps, head), *split(dense)]


def _cell_gram(scaled: Array, cells: DenseCells, n_groups: int, size: int) -> Array:
    """E'E for the sparse matrix E whose cells hold `scaled`, (d, cells)."""
    if cells.pairs is None:
        dense = jnp.zeros((len(scaled), n_groups, size), scaled.dtype)
        dense = dense.at[:, cells.cell_group, cells.cell_column].add(scaled).reshape(-1, size)
        return matmul(dense.T, dense)
    first, second, place = cells.pairs
    half = sum_by((pick(scaled, first) * pick(scaled, second)).sum(0), place, size * size).reshape(size, size)
    return half + half.T + jnp.diag(sum_by((scaled * scaled).sum(0), cells.cell_column, size))


@jax.custom_jvp
def _log_det(matrix: Array, lower: Array) -> Array:
    """Of a matrix with this Cholesky factor. Its derivatives then cost products, not factorisations."""
    return 2 * jnp.log(jnp.diagonal(lower)).sum()


@_log_det.defjvp
def _log_det_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    matrix, lower = primals
    inverse = cho_solve((lower, True), jnp.eye(len(lower), dtype=lower.dtype))
    return _log_det(*primals), (known_inverse(matrix, inverse) * tangents[0]).sum()
