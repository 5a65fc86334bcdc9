"""`vmap` for an iterative solver, in a way that suits the device."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxordinal.runtime.devices import core_count
from jaxordinal.runtime.tuning import Tuning

_SERIAL_OPERATIONS, _EIGEN_OPERATIONS = 200_000, 10  # The second is for each entry of a matrix's cube.


def most_mapped(tuning: Tuning, n_rows: int, n_params: int) -> int | None:
    """How many fits should advance together, or None for all.

    On a CPU, jaxlib spreads a batch of factorisations over XLA's threads from 200,000 operations on, and waits for
    them. If every thread does that at once, none is left to work and the process hangs. So batches stay below that.
    """
    if tuning.mapped_rows is None:
        return None
    return max(min(tuning.mapped_rows // n_rows, _SERIAL_OPERATIONS // (_EIGEN_OPERATIONS * n_params**3)), 1)


def mapped_few_at_a_time(function: Callable[..., Any], size: int | None) -> Callable[..., Any]:
    """`function`, which `vmap` then maps `size` members at a time, or all for None. It must not be differentiated.

    On a CPU all the members together would overflow the cache at every step, and take as many steps as the slowest
    one. Each core gets a loop of its own, which XLA runs side by side.
    """
    function = jax.jit(function)  # So that it is traced once, however often it is used below.
    mapped = jax.custom_batching.custom_vmap(function)

    @mapped.def_vmap
    def _(count: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        sharded = not all(jax.typeof(leaf).sharding.mesh.empty for leaf in jax.tree.leaves(arguments))
        if sharded or size is None or not count:
            return _all_batched(_in_place(function, tuple(batched), arguments))
        lanes = min(core_count(), 4, max(count // (4 * size), 1))
        rounds = max(-(-count // (lanes * size)), 1)
        width = -(-count // (lanes * rounds))
        members = jnp.minimum(jnp.arange(lanes * rounds * width), count - 1).reshape(lanes, rounds, width)

        def one(member: jax.Array) -> Any:
            return function(
                *jax.tree.map(
                    lambda is_mapped, leaf: jnp.asarray(leaf)[member] if is_mapped else leaf, tuple(batched), arguments
                )
            )

        def joined(*parts: jax.Array) -> jax.Array:
            return jnp.concatenate(parts).reshape(members.size, *parts[0].shape[2:])[:count]

        return _all_batched(jax.tree.map(joined, *map(jax.jit(partial(jax.lax.map, jax.vmap(one))), members)))

    return mapped


def _in_place(function: Callable[..., Any], batched: Any, arguments: Any) -> Any:
    """Plain `vmap`. JAX cannot batch a loop along an explicitly sharded axis, so there each device maps its own."""
    mapped = jax.vmap(function, jax.tree.map(lambda found: 0 if found else None, batched))
    leaves = compress(jax.tree.leaves(arguments), jax.tree.leaves(batched))
    sharding = next((found for leaf in leaves if (found := jax.typeof(leaf).sharding).spec[0]), None)
    if sharding is None:
        return mapped(*arguments)
    split = PartitionSpec(sharding.spec[0])
    specs = jax.tree.map(lambda found: split if found else PartitionSpec(), batched)
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.shard_map(mapped, in_specs=specs, out_specs=split, check_vma=False)(*jax.reshard(arguments, specs))


def _all_batched(results: Any) -> tuple[Any, Any]:
    return results, jax.tree.map(lambda _: True, results)
