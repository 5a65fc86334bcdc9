"""Minibatches that hold whole groups, for models with random effects."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxordinal.errors import DataError, check_count
from jaxordinal.runtime.control import is_traced


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class GroupBatch:
    """One minibatch, as a pytree. All those of the same groups and size have one shape, so a step compiles once.

    Attributes:
        rows: (size,), positions in the data.
        weights: 1, or 0 where a row only fills the batch.
        groups: the rows' codes within this batch, below `num_groups`, which is static.
    """

    rows: Any
    weights: Any
    groups: Any
    num_groups: int = field(metadata={"static": True})


def deal_groups(key: Array, groups: ArrayLike, size: int) -> list[GroupBatch]:
    """One epoch: the groups in a random order, dealt whole into batches of `size` rows.

    The batches' marginal log-likelihoods add up to that of all the data. Those of shuffled rows do not, since each
    piece of a group would get an effect of its own. It runs on the host, so call it outside `jit`.

    Args:
        groups: (n,), each row's group, by any labels.

    >>> batches = deal_groups(jax.random.key(0), [7, 3, 7, 3, 3], 3)
    >>> sorted(batch.rows[batch.weights > 0].tolist() for batch in batches)
    [[0, 2], [1, 3, 4]]
    """
    check_count("size", size, 1)
    if is_traced(key) or is_traced(groups):
        raise DataError("deal_groups runs on the host. Call it outside jit, and pass each batch to the compiled step.")
    labels, refusal = np.asarray(groups), DataError("groups must hold one label for each row, and none may be missing.")
    try:
        distinct, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    except TypeError:  # A missing label cannot be sorted among text.
        raise refusal from None
    if labels.ndim != 1 or not labels.size or (distinct != distinct).any():
        raise refusal
    if counts.max() > size:
        raise DataError(f"A group has {counts.max():,} rows, which a batch of {size:,} cannot hold. Raise the size.")
    most_groups = int(np.searchsorted(np.cumsum(np.sort(counts)), size, side="right"))

    turns = np.random.default_rng(np.asarray(jax.random.bits(key, (4,)))).permutation(len(counts))[codes]
    order, bounds = np.argsort(turns, kind="stable"), np.append(0, np.cumsum(np.bincount(turns)))
    batches, first = [], 0
    while first < len(counts):
        after = np.searchsorted(bounds, bounds[first] + size, side="right") - 1
        rows = order[bounds[first] : bounds[after]]
        filled, weights = np.resize(rows, size), (np.arange(size) < len(rows)).astype(np.int32)
        batches.append(GroupBatch(filled, weights, (turns[filled] - first).astype(np.int32), most_groups))
        first = after
    return batches
