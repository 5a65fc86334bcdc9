"""`vmap` for an iterative solver, in a way that suits the device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxordinal.devices import core_count, on_cpu


def in_small_batches(function: Callable[..., Any], size: int) -> Callable[..., Any]:
    """`function`, which a CPU then maps `size` members at a time. It must not be differentiated.

    A whole batch would overflow the cache at every step, and take as many steps as its slowest
    member. Each core gets a loop of its own, which XLA runs side by side.
    """
    if not on_cpu():
        return function
    mapped = jax.custom_batching.custom_vmap(function)

    @mapped.def_vmap
    def _(count: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        lanes = min(core_count(), 4, max(count // (4 * size), 1))
        rounds = max(-(-count // (lanes * size)), 1)
        width = -(-count // (lanes * rounds))
        members = jnp.minimum(jnp.arange(lanes * rounds * width), count - 1).reshape(lanes, rounds, width)

        def one(member: jax.Array) -> Any:
            return function(*jax.tree.map(lambda own, leaf: leaf[member] if own else leaf, tuple(batched), arguments))

        def joined(*parts: jax.Array) -> jax.Array:
            return jnp.concatenate(parts).reshape(members.size, *parts[0].shape[2:])[:count]

        results = jax.tree.map(joined, *(jax.lax.map(jax.vmap(one), lane) for lane in members))
        return results, jax.tree.map(lambda _: True, results)

    return mapped
