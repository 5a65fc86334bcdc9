"""Which rows of absorbed factors have finite effects, and which of those effects the data can tell apart.

A row is *held down* if its response is below the top of the scale, and *held up* if it is above the bottom. A level
that no row holds down has an effect of infinity, and its rows say nothing of any other parameter.

Two factors can run off together. Let a row move by a - b, where a and b go with its two levels. No row loses if
a >= b where it is held up, and a <= b where it is held down. Take those as the edges of a directed graph. Its
strongly connected components must each move as one, and every row between two of them can be fitted perfectly
(Ford, American Mathematical Monthly, 1957, has the same condition for paired comparisons).
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxordinal.sources.problem import Grouping, Problem

_SAMPLED_ROWS = 12  # For each level. So many connect most levels, and then few of the other rows add anything.


class Support(NamedTuple):
    """What the layout of the rows says of the effects.

    Attributes:
        rows: a mask of those that are fitted.
        limits: for each factor and level, 0 if it has fitted rows. Otherwise an infinity, or NaN if it has no sign.
        components: for each pair of factors, the component of each level of either. Within one, a constant can
            pass from the first factor to the second, so a sum of effects across two has no estimate.
    """

    rows: np.ndarray
    limits: list[np.ndarray]
    components: list[tuple[np.ndarray, np.ndarray]]


def support_of(problem: Problem) -> Support:
    factors, rows = problem.design.absorbed, problem.frequencies != 0
    up, down = problem.y > 0, problem.highest < problem.n_categories - 1
    limits = [np.full(factor.size, np.nan) for factor in factors]
    while True:
        count, finite = rows.sum(), []
        for factor, limit in zip(factors, limits, strict=True):
            held_up, held_down = _any_by_level(factor, up & rows, down & rows)
            limit[held_up & ~held_down], limit[held_down & ~held_up] = np.inf, -np.inf
            finite.append(held_up & held_down)
        for factor, kept in zip(factors, finite, strict=True):
            rows = rows if kept.all() else rows & kept[factor.index]
        if rows.sum() < count:
            continue
        components = [_components(*pair, up & rows, down & rows) for pair in combinations(factors, 2)]
        for (first, second), (of_first, of_second) in zip(combinations(factors, 2), components, strict=True):
            if of_first.any() or of_second.any():
                rows = rows & (of_first[first.index] == of_second[second.index])
        if rows.sum() == count:
            return Support(
                rows, [np.where(kept, 0, limit) for kept, limit in zip(finite, limits, strict=True)], components
            )


def count_free(limits: Sequence[np.ndarray], components: Sequence[tuple[np.ndarray, np.ndarray]]) -> int:
    """The effects that count as parameters. It is exact for two factors; of more, only pairs are seen to overlap."""
    redundant = [1] * len(limits)
    for (_, second), (_, labels) in zip(combinations(range(len(limits)), 2), components, strict=True):
        redundant[second] = max(redundant[second], len(np.unique(labels[limits[second] == 0])))
    return sum(int((limit == 0).sum()) for limit in limits) - sum(redundant)


def _any_by_level(factor: Grouping, up: np.ndarray, down: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kinds = up.view(np.int8) + 2 * down.view(np.int8)
    seen = np.zeros((factor.size, 4), bool)
    seen.ravel()[4 * factor.index + kinds] = True
    return seen[:, 1] | seen[:, 3], seen[:, 2] | seen[:, 3]


def _components(first: Grouping, second: Grouping, up: np.ndarray, down: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of a sample of the rows are merged into single nodes, and the rows between these then finish the job."""
    from scipy.sparse.csgraph import connected_components  # Slow to import, and seldom needed.

    labels: np.ndarray = np.arange(count := first.size + second.size, dtype=np.int32)
    for step in dict.fromkeys([max(len(up) // (_SAMPLED_ROWS * count), 1), 1]):
        left, right = labels[first.index[::step]], labels[first.size :][second.index[::step]]
        apart = np.flatnonzero(left != right)
        rising, falling = apart[up[::step][apart]], apart[down[::step][apart]]
        edges = np.append(left[rising], right[falling]), np.append(right[rising], left[falling])
        graph = sparse.csr_array((np.ones(len(edges[0]), bool), edges), (count, count))
        labels = connected_components(graph, connection="strong")[1][labels]
    labels = np.unique(labels, return_inverse=True)[1]
    return labels[: first.size], labels[first.size :]
