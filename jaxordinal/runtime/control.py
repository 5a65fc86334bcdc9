"""Control flow that is Python's on concrete values, and `jax.lax`'s on traced ones.

The engine is written once, with these functions and with array code that NumPy and JAX share.
`jo.fit` runs it from Python, where nothing but the passes over rows is compiled. `jo.estimate`
traces all of it into one program.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any value is a JAX array, and else NumPy. The engine calls it `xp`."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def matmul(a: Any, b: Any) -> Any:
    """a @ b at full precision, which a GPU does not give float32 by default. NumPy arrays stay with NumPy."""
    if namespace(a, b) is np:
        return a @ b
    # float64 has it everywhere, and asking for it makes a CPU's product with a vector up to seven times as slow.
    return jnp.matmul(a, b, precision=None if jnp.result_type(a, b) == np.float64 else jax.lax.Precision.HIGHEST)


def surely(condition: Any) -> bool:
    """Whether a condition is known to hold. It allows a short cut that a traced program does without."""
    return not is_traced(condition) and bool(condition)


def when[T](condition: Any, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if the condition holds.

    Under `vmap`, a plain `lax.cond` would always compute. This one does so only if some member needs it.
    """
    if not is_traced(condition):
        return compute() if condition else otherwise

    def chosen() -> T:
        return jax.tree.map(partial(jnp.where, condition), compute(), otherwise)

    return jax.lax.cond(_in_any_member(condition), chosen, lambda: otherwise)


@jax.custom_batching.custom_vmap
def _in_any_member(condition: Any) -> Any:
    return condition


@_in_any_member.def_vmap
def _over_members(count: int, batched: Any, conditions: Any) -> tuple[Any, bool]:
    return _in_any_member(conditions.any()), False


def repeat[Carry, T](step: Callable[[Carry], tuple[Carry, T, Any]], carry: Carry, *, traced: bool) -> tuple[Carry, T]:
    """Run `carry, result, again = step(carry)` until `again` is false, and return the last carry and result."""
    if not traced:
        while True:
            carry, result, again = step(carry)
            if not again:
                return carry, result
    step = jax.jit(step)  # So that finding the result's shape and building the loop share one trace.
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, carry)[1])
    return jax.lax.while_loop(lambda now: now[2], lambda now: step(now[0]), (carry, blank, np.True_))[:2]


def for_each[T](function: Callable[[Any], T], values: Sequence[Any]) -> T:
    """The function's results for some arrays of one shape, stacked. A traced function is compiled only once."""
    if any(map(is_traced, values)):
        return jax.lax.map(function, jnp.stack(values))
    return jax.tree.map(lambda *results: np.stack(results), *map(function, values))


def by_column(function: Callable[..., Any], columns: Any, *values: Any) -> Any:
    """`function(column, *its values)` for each column, stacked. Columns are a list on the host, or a JAX matrix."""
    if isinstance(columns, jax.Array):
        return jax.vmap(function)(columns, *values)
    return np.array([function(*arguments) for arguments in zip(columns, *values, strict=True)])
