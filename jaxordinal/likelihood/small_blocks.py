"""Linear algebra on one small matrix for each group, (d, d, groups), written out entry by entry.

Groups run along the last axis, so each entry is one vector operation. LAPACK's cost for each group would be far more.
"""

import jax.numpy as jnp
from jax import Array

from jaxordinal.kernels.arrays import short_sum

Steps = list[tuple[Array, Array]]  # Of an LDL' factorisation: each pivot, and the multipliers below it.


def eliminate(blocks: Array, count: int) -> tuple[Steps, Array]:
    """The first `count` steps, and the Schur complement that they leave."""
    steps = []
    for _ in range(count):
        pivot, column = blocks[0, 0], blocks[1:, 0]
        steps.append((pivot, column / pivot[None]))
        blocks = blocks[1:, 1:] - steps[-1][1][:, None] * column[None]
    return steps, blocks


def pivots(steps: Steps) -> Array:
    return jnp.stack([pivot for pivot, _ in steps])


def log_det(steps: Steps) -> Array:
    """The sum over the groups."""
    return jnp.log(pivots(steps)).sum()


def forward(steps: Steps, vector: Array) -> tuple[Array, Array]:
    """L^-1 vector: the entries that the steps cover, and the others."""
    head = []
    for _, multipliers in steps:
        head.append(vector[0])
        vector = vector[1:] - multipliers * vector[:1]
    return jnp.stack(head), vector


def backward(steps: Steps, head: Array, below: Array | None = None) -> Array:
    """Solve D L' x = head for the leading entries of x, given the entries `below` them."""
    solution = head[:0] if below is None else below
    for (pivot, multipliers), entry in zip(reversed(steps), head[::-1], strict=True):
        solution = jnp.concatenate([(entry / pivot - short_sum(multipliers * solution))[None], solution])
    return solution


def whitening(steps: Steps) -> Array:
    """W = D^-1/2 L^-1, for which W A W' = I."""
    count, groups = len(steps), len(steps[0][0])
    units = jnp.eye(count, dtype=steps[0][0].dtype)
    columns = [forward(steps, jnp.broadcast_to(unit[:, None], (count, groups)))[0] for unit in units]
    return jnp.stack(columns, 1) / jnp.sqrt(pivots(steps))[:, None]


def product(left: Array, right: Array) -> Array:
    """Of matrices (a, b, groups) and (b, c, groups)."""
    return short_sum(left[:, :, None] * right[None], 1)


def applied(matrices: Array, vectors: Array) -> Array:
    """Matrices (a, b, groups) times several vectors, (b, groups, width)."""
    return short_sum(matrices[..., None] * vectors[None], 1)


def transposed(matrices: Array) -> Array:
    return matrices.swapaxes(0, 1)
