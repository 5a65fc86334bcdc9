"""Conversions and shape checks that the array functions share."""

from functools import reduce
from operator import add
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.errors import DataError


def as_floats(*values: Any) -> list[Array]:
    """The values as arrays of their common floating dtype. Integers follow the others."""
    arrays = [jnp.asarray(value) for value in values]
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


def matmul(a: Any, b: Any) -> Any:
    """a @ b at full precision, which a GPU does not give float32 by default. NumPy arrays stay with NumPy."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a @ b
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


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


def short_sum(terms: Array, axis: int = 0) -> Array:
    """A sum over a short axis, written out. XLA fuses that, where it would store all the terms of a reduction first."""
    parts = jnp.unstack(terms, axis=axis)
    return reduce(add, parts) if parts else terms.sum(axis)
