"""The Hessian of the random effects, I + sum of w a a' over rows, factored along its structure.

A factor that is nested in all the remaining ones is eliminated group by group, and its groups
then stand in for the rows. If crossed factors remain, the largest is eliminated in the same way,
and the Schur complement of the others is factored densely. Groups run along the last axis.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve

from jaxordinal.kernels.arrays import matmul
from jaxordinal.kernels.slots import look_up, sum_into
from jaxordinal.model.batch import CrossedCells, Groups

Steps = list[tuple[Array, Array]]  # Of an LDL' factorisation: each pivot, and the multipliers below it.


def sum_by(values: Array, index: Array, size: int) -> Array:
    """Sum the last axis by `index`."""
    return jnp.moveaxis(sum_into(jnp.moveaxis(values, -1, 0), index, size), 0, -1)


def pick(values: Array, index: Array) -> Array:
    """Index the last axis."""
    return jnp.moveaxis(look_up(jnp.moveaxis(values, -1, 0), index), 0, -1)


class Elimination:
    """The factored Hessian. Vectors are tuples of (d, groups) arrays, one for each factor.

    Args:
        blocks: (D, D, n), each row's w a a' over the effects of all factors.
        priors: (d, d, groups) for each factor: identities, with respect to which the gradient of
            `log_det` is the conditional covariance.
    """

    def __init__(self, blocks: Array, priors: Sequence[Array], groups: Groups) -> None:
        self._parents, self._cross = groups.parents, groups.cross
        self._shapes = [prior.shape[1:] for prior in priors]
        self._nested = len(self._parents) - (self._cross is not None)
        self.steps: list[Steps] = []
        for prior, parent in zip(priors[: self._nested], self._parents, strict=False):
            extra = len(blocks) - len(prior)
            blocks = sum_by(blocks, parent, prior.shape[-1]) + jnp.pad(prior, ((0, extra), (0, extra), (0, 0)))
            steps, blocks = _eliminate(blocks, len(prior))
            self.steps.append(steps)
        self.log_det = 0 if self._cross is None else self._factor_crossed(blocks, priors[self._nested :])
        self.log_det += sum(jnp.log(pivot).sum() for steps in self.steps for pivot, _ in steps)

    def _factor_crossed(self, blocks: Array, priors: Sequence[Array]) -> Array:
        """Factor what the crossed factors leave, and return the log-determinant of its dense part.

        With the largest factor first, the matrix is [[A, B], [B', C]], where A = L D L' has one small
        block for each group. With E = D^-1/2 L^-1 B, the Schur complement is S = C - E'E, and

            log det = log det A + log det S

        (Golub and Van Loan, Matrix Computations, 2013, section 4.2). B and E are held by their cells.
        """
        cross, (prior, *others) = self._cross, priors
        assert cross is not None
        d, n_groups = prior.shape[1:]
        steps, _ = _eliminate(sum_by(blocks[:d, :d], self._parents[-1], n_groups) + prior, d)
        self.steps.append(steps)
        coupling = sum_by(blocks[:d, d:].reshape(d, -1), cross.cells.ravel(), len(cross.cell_group))
        self._coupling, _ = _forward([(p, pick(m, cross.cell_group)) for p, m in steps], coupling)
        scaled = self._coupling * pick(jnp.stack([pivot for pivot, _ in steps]) ** -0.5, cross.cell_group)

        size, start = sum(other[0].size for other in others), 0
        schur = -_cell_gram(scaled, cross, n_groups, size)
        schur = schur.at[cross.columns[:, None], cross.columns[None]].add(blocks[d:, d:])
        for other in others:
            columns = start + jnp.arange(other[0].size).reshape(other.shape[1:])
            schur, start = schur.at[columns[:, None], columns[None]].add(other), start + other[0].size
        self._lower = jax.lax.linalg.cholesky(jax.lax.stop_gradient(schur), symmetrize_input=False)
        return _log_det(schur, self._lower)

    def solve(self, vector: Sequence[Array]) -> tuple[Array, ...]:
        """H^-1 vector. With crossed factors it cannot be differentiated."""
        heads, passed = [], None
        for entries, parent, steps in zip(vector[: self._nested], self._parents, self.steps, strict=False):
            total = jnp.pad(entries, ((0, len(steps[-1][1])), (0, 0)))
            head, passed = _forward(
                steps, total if passed is None else total + sum_by(passed, parent, entries.shape[1])
            )
            heads.append(head)
        solution, below = self._solve_crossed(vector[self._nested :], passed) if self._cross else ([], None)
        for level in reversed(range(self._nested)):
            full = backward(self.steps[level], heads[level], below)
            solution.insert(0, full[: len(heads[level])])
            below = pick(full, self._parents[level])
        return tuple(solution)

    def _solve_crossed(self, vector: Sequence[Array], passed: Array | None) -> tuple[list[Array], Array]:
        cross, steps, (largest, *others) = self._cross, self.steps[-1], vector
        assert cross is not None
        dense, split = ravel_pytree(others)
        if passed is not None:
            largest = largest + sum_by(passed[: len(largest)], self._parents[-1], largest.shape[1])
            dense = dense.at[cross.columns].add(passed[len(largest) :])
        head, _ = _forward(steps, largest)
        ratios = pick(head / jnp.stack([pivot for pivot, _ in steps]), cross.cell_group)
        dense -= sum_by((self._coupling * ratios).sum(0), cross.cell_column, len(dense))
        dense = cho_solve((self._lower, True), dense)
        head -= sum_by(self._coupling * pick(dense, cross.cell_column)[None], cross.cell_group, largest.shape[1])
        largest = backward(steps, head, None)
        return [largest, *split(dense)], jnp.concatenate([pick(largest, self._parents[-1]), dense[cross.columns]])

    def damped_solve(self, gradient: Array) -> tuple[Array, Array]:
        """`solve` for a flat vector. A log-concave likelihood needs no damping."""
        _, split = ravel_pytree([jnp.zeros(shape, gradient.dtype) for shape in self._shapes])
        return ravel_pytree(self.solve(split(gradient)))[0], jnp.zeros((), gradient.dtype)


def backward(steps: Steps, head: Array, below: Array | None) -> Array:
    """Solve D L' x = head for the leading entries of x, given the entries `below` them."""
    solution = head[:0] if below is None else below
    for (pivot, multipliers), entry in zip(reversed(steps), head[::-1], strict=True):
        solution = jnp.concatenate([(entry / pivot - (multipliers * solution).sum(0))[None], solution])
    return solution


def _eliminate(blocks: Array, count: int) -> tuple[Steps, Array]:
    steps = []
    for _ in range(count):
        pivot, column = blocks[0, 0], blocks[1:, 0]
        steps.append((pivot, column / pivot[None]))
        blocks = blocks[1:, 1:] - steps[-1][1][:, None] * column[None]
    return steps, blocks


def _forward(steps: Steps, vector: Array) -> tuple[Array, Array]:
    head = []
    for _, multipliers in steps:
        head.append(vector[0])
        vector = vector[1:] - multipliers * vector[:1]
    return jnp.stack(head), vector


def _cell_gram(scaled: Array, cross: CrossedCells, n_groups: int, size: int) -> Array:
    """E'E for the sparse matrix E whose cells hold `scaled`, (d, cells)."""
    if cross.pairs is None:
        dense = jnp.zeros((len(scaled), n_groups, size), scaled.dtype)
        dense = dense.at[:, cross.cell_group, cross.cell_column].add(scaled).reshape(-1, size)
        return matmul(dense.T, dense)
    first, second, place = cross.pairs
    half = sum_by((pick(scaled, first) * pick(scaled, second)).sum(0), place, size * size).reshape(size, size)
    return half + half.T + jnp.diag(sum_by((scaled * scaled).sum(0), cross.cell_column, size))


@jax.custom_jvp
def _log_det(matrix: Array, lower: Array) -> Array:
    """Of a matrix with this Cholesky factor. Its derivatives then cost products, not factorisations."""
    return 2 * jnp.log(jnp.diagonal(lower)).sum()


@_log_det.defjvp
def _log_det_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _log_det(*primals), (_inverse(*primals) * tangents[0]).sum()


@jax.custom_jvp
def _inverse(matrix: Array, lower: Array) -> Array:
    return cho_solve((lower, True), jnp.eye(len(lower), dtype=lower.dtype))


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -matmul(matmul(inverse, tangents[0]), inverse)
