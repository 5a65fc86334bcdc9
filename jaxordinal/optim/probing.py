"""Traces of a matrix function, estimated from its products with some fixed probes.

With Q an orthonormal basis near the leading eigenvectors, and P = I - Q Q',

    trace F = trace Q'F Q + the mean of z'P F P z over vectors z of random signs.

That is unbiased for any Q, and a good one removes most of the variance (Meyer, Musco, Musco and Woodruff, Hutch++,
2021). The signs come from one fixed key, so the estimate is the same in every run, and smooth in the matrix.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

WIDTH = 8  # Probes that advance together. One line of a CPU's cache holds so many numbers.
_MOST_DEFLATED = 32
_POWER_STEPS, _KEPT = 3, 1e-6


def traced_by_probes(
    measure: Callable[[Array, Array], tuple[Any, Any]], times: Callable[[Array], Array], size: int, count: Array
) -> tuple[Any, Any]:
    """The estimates from `count` random probes, which is a multiple of `WIDTH`; and some standard errors.

    Args:
        measure: from probes (size, WIDTH) and their weight, to the weighted sums of some quadratic forms; and to
            the forms whose errors are wanted, with a leading axis over those probes.
        times: multiplies by a symmetric matrix K whose eigenvalues near 1 are those that matter most.
    """
    most = min(_MOST_DEFLATED, size) // WIDTH
    n_deflated, measure = jnp.minimum(count // WIDTH, most), jax.jit(measure)  # It is then traced only once.

    def advance(number: Array, carry: Any) -> Any:
        basis, total, moments = carry
        deflating, key = number < n_deflated, jax.random.fold_in(jax.random.key(0, impl="threefry2x32"), number)
        random = _outside(basis, jax.random.rademacher(key, (size, WIDTH), basis.dtype))

        def deflated() -> tuple[Array, Array]:
            leading = _leading(times, basis, random)
            return jax.lax.dynamic_update_slice_in_dim(basis, leading, WIDTH * number, 1), leading

        basis, probes = jax.lax.cond(deflating, deflated, lambda: (basis, random))
        sums, each = measure(probes, jnp.where(deflating, 1, 1 / count).astype(basis.dtype))
        powers = jax.tree.map(lambda part: jnp.where(deflating, 0, jnp.stack([part, part**2]).sum(1) / count), each)
        return basis, *jax.tree.map(jnp.add, (total, moments), (sums, powers))

    empty = jnp.zeros((size, most * WIDTH))
    sums, each = jax.eval_shape(measure, empty[:, :WIDTH], empty[0, 0])
    first = empty, jax.tree.map(jnp.zeros_like, sums), jax.tree.map(lambda part: jnp.zeros((2, *part.shape[1:])), each)
    _, total, moments = jax.lax.fori_loop(0, n_deflated + count // WIDTH, advance, first)
    return total, jax.tree.map(lambda means: jnp.sqrt(abs(means[1] - means[0] ** 2) / (count - 1)), moments)


def _leading(times: Callable[[Array], Array], basis: Array, random: Array) -> Array:
    """More columns for a basis. Steps of K and of I + K in turn damp its small eigenvalues and its negative ones."""
    found = jax.lax.fori_loop(0, 2 * _POWER_STEPS, lambda step, x: times(x) + step % 2 * x, random)
    # A trace of the start keeps the columns independent where K has a low rank.
    return jnp.linalg.qr(_outside(basis, found + _KEPT * random)).Q


def _outside(basis: Array, vectors: Array) -> Array:
    return vectors - basis @ (basis.T @ vectors)
