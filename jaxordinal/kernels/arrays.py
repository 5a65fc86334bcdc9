"""Conversions and shape checks that the array functions share."""

from collections.abc import Callable
from functools import reduce, wraps
from operator import add
from typing import Any, cast

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.errors import DataError


def refuse_sparse(value: Any, name: str = "An argument") -> None:
    """JAX would take a sparse matrix for a sequence, and read it entry by entry."""
    if hasattr(value, "todense"):
        raise DataError(
            f"{name} is a sparse {type(value).__name__}, but the array functions take dense arrays. Make it dense, or "
            "fit it with jaxordinal.sklearn.OrdinalRegression."
        )


def as_array(value: Any, name: str = "An argument") -> Array:
    refuse_sparse(value, name)
    return jnp.asarray(value)


def jit_dense[F: Callable[..., Any]](function: F, static_argnames: tuple[str, ...] = ()) -> F:
    """`jax.jit`, which would hide from the function itself that an argument is sparse."""
    jitted = jax.jit(function, static_argnames=static_argnames)

    @wraps(function)
    def call(*arguments: Any, **words: Any) -> Any:
        for value in (*arguments, *words.values()):
            refuse_sparse(value)
        return jitted(*arguments, **words)

    return cast(F, call)


def as_floats(*values: Any) -> list[Array]:
    """The values as arrays of their common floating dtype. Integers follow the others."""
    arrays = [as_array(value) for value in values]
    floating = [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    dtype = jnp.result_type(*floating, float)
    return [array.astype(dtype) for array in arrays]


def widened(*values: Any) -> list[Array]:
    """As `as_floats`, in float32 at least. Half precision cannot hold a sum over rows, as a gradient is."""
    return [array.astype(jnp.float32) if jnp.finfo(array.dtype).bits < 32 else array for array in as_floats(*values)]


def as_codes(y: Any, n_categories: int) -> tuple[Array, Array]:
    """Category codes that are safe to index with, and which of them were in 0..K-1."""
    y = jnp.asarray(y)
    codes = y.astype(jnp.int32)
    in_range = (codes >= 0) & (codes < n_categories) & (codes.astype(y.dtype) == y)
    return jnp.where(in_range, codes, 0), in_range


def check_shape(array: Array, shape: tuple[Any, ...], rule: str) -> None:
    """Refuse an array that does not match a chex shape pattern."""
    chex.assert_shape(array, shape, custom_message=rule, exception_type=DataError)


def check_thresholds(thresholds: Array) -> None:
    check_shape(thresholds, (None,), "thresholds must have shape (K - 1,); use jax.vmap for a batch")
    if not thresholds.size:
        raise DataError("thresholds is empty, but a model of K >= 2 categories has K - 1 of them.")


def check_parameters(thresholds: Array, slopes: Array) -> None:
    check_thresholds(thresholds)
    if slopes.ndim != 1:
        check_shape(slopes, (None, len(thresholds)), "slopes must have shape (p,) or (p, K - 1)")


def running_sums(gaps: Array, axis: int) -> Array:
    """0 and then the running sums along an axis. Where no gap is negative, none of them falls."""
    axis %= gaps.ndim
    sums = jnp.cumsum(jnp.pad(gaps, [(int(at == axis), 0) for at in range(gaps.ndim)]), axis)
    # XLA rounds a running sum in pieces, so on its own it could dip by an ulp.
    fixed = jax.lax.stop_gradient(sums)
    return sums + jnp.where((gaps >= 0).all(axis, keepdims=True), jax.lax.cummax(fixed, axis) - fixed, 0)


def short_sum(terms: Array, axis: int = 0) -> Array:
    """A sum over a short axis, written out. XLA fuses that, where it would store all the terms of a reduction first."""
    parts = jnp.unstack(terms, axis=axis)
    return reduce(add, parts) if parts else terms.sum(axis)
