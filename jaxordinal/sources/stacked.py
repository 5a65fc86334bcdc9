"""The source of a compiled loop: batches that are stacked along a leading axis, and scanned."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from operator import itemgetter
from typing import Any

import jax

from jaxordinal.model.batch import Batch
from jaxordinal.sources.source import Pass, add_trees


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stacked:
    """A `Source` for traced code. States are stacked as the batches are.

    Attributes:
        axes: those of the mesh over whose devices the rows are split, inside a `shard_map`.
    """

    batches: Batch
    zero_modes: Any = None
    axes: tuple[Any, ...] = field(default=(), metadata={"static": True})

    @property
    def n_batches(self) -> int:
        return len(self.batches.y)

    @property
    def batch_rows(self) -> int:
        return self.batches.y.shape[1]

    @property
    def n_location(self) -> int:
        return self.batches.varying.shape[1] + self.batches.shared.width

    @property
    def allows_idle_cuts(self) -> bool:
        return self.batches.top is not None

    def fold(self, work: Pass, model: Any, empty: Any, constants: Any, states: Any = None) -> tuple[Any, Any]:
        if self.n_batches == 1:
            total, state = work.step(model, empty, constants, *jax.tree.map(itemgetter(0), (self.batches, states)))
            states = jax.tree.map(itemgetter(None), state)
        else:
            total, states = scan_batches(work, model, empty, constants, lambda item: item, (self.batches, states))
        return across_devices(total, work.merge, self.axes), states


def scan_batches(work: Pass, model: Any, empty: Any, constants: Any, read: Callable[[Any], Any], items: Any) -> Any:
    """The total and the stacked states of a pass. `read` gives a batch and its state from each of the `items`."""

    def advance(carry: tuple[Any, Any], item: Any) -> tuple[tuple[Any, Any], Any]:
        total, lost = carry
        if work.merge is not add_trees:
            total, state = work.step(model, total, constants, *read(item))
            return (total, lost), state
        # Kahan's sum. Over thousands of batches, float32 would round the gradient away.
        term, state = work.step(model, lost, constants, *read(item))
        grown = add_trees(total, term)
        return (grown, jax.tree.map(lambda new, old, added: added - (new - old), grown, total, term)), state

    (total, _), states = jax.lax.scan(advance, (empty, empty), items)
    return total, states


def across_devices(total: Any, merge: Any, axes: tuple[Any, ...]) -> Any:
    """Inside a `shard_map` along these axes, the merged totals of all devices."""
    if not axes:
        return total
    if merge is add_trees:
        return jax.lax.psum(total, axes)
    totals = jax.lax.all_gather(total, axes)
    return reduce(merge, (jax.tree.map(itemgetter(at), totals) for at in range(jax.lax.axis_size(axes))))
