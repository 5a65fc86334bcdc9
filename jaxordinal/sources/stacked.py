"""The source of a compiled loop: batches that are stacked along a leading axis, and scanned."""

from dataclasses import dataclass, field
from functools import reduce
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp

from jaxordinal.model.batch import Batch
from jaxordinal.sources.source import Pass, add_trees


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stacked:
    """A `Source` for traced code. States are stacked as the batches are.

    Attributes:
        axes: those of the mesh over whose devices the rows are split, inside a `shard_map`.
        lanes: loops that share the batches, which XLA runs side by side. Several are slow to differentiate.
    """

    batches: Batch
    zero_modes: Any = None
    axes: tuple[Any, ...] = field(default=(), metadata={"static": True})
    lanes: int = field(default=1, metadata={"static": True})

    @property
    def n_batches(self) -> int:
        return len(self.batches.y)

    @property
    def batch_rows(self) -> int:
        return self.batches.y.shape[1]

    @property
    def n_location(self) -> int:
        return self.batches.varying.shape[1] + self.batches.shared.columns.shape[1]

    def fold(self, work: Pass, model: Any, empty: Any, constants: Any, states: Any = None) -> tuple[Any, Any]:
        def advance(carry: tuple[Any, Any], item: tuple[Batch, Any]) -> tuple[tuple[Any, Any], Any]:
            total, lost = carry
            if work.merge is not add_trees:
                total, state = work.step(model, total, constants, *item)
                return (total, lost), state
            # Kahan's sum. Over thousands of batches, float32 would round the gradient away.
            term, state = work.step(model, lost, constants, *item)
            grown = add_trees(total, term)
            return (grown, jax.tree.map(lambda new, old, added: added - (new - old), grown, total, term)), state

        def lane(numbers: Any) -> Any:
            def advance_at(carry: Any, number: Any) -> Any:
                return advance(carry, (jax.tree.map(itemgetter(number), self.batches), None))

            return jax.lax.scan(advance_at, (empty, empty), numbers)[0][0]

        if self.n_batches == 1:
            total, state = work.step(model, empty, constants, *jax.tree.map(itemgetter(0), (self.batches, states)))
            states = jax.tree.map(itemgetter(None), state)
        elif self.lanes > 1 and states is None:
            total = reduce(work.merge, map(lane, jnp.array_split(jnp.arange(self.n_batches), self.lanes)))
        else:
            (total, _), states = jax.lax.scan(advance, (empty, empty), (self.batches, states))
        return across_devices(total, work.merge, self.axes), states


def across_devices(total: Any, merge: Any, axes: tuple[Any, ...]) -> Any:
    """Inside a `shard_map` along these axes, the merged totals of all devices."""
    if not axes:
        return total
    if merge is add_trees:
        return jax.lax.psum(total, axes)
    totals = jax.lax.all_gather(total, axes)
    return reduce(merge, (jax.tree.map(itemgetter(at), totals) for at in range(jax.lax.axis_size(axes))))
