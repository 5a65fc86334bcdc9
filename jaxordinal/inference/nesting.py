"""Whether one model is a special case of another, judged from their designs and not from names."""

import numpy as np
from scipy.special import chdtrc

from jaxordinal.fitting.task import Task
from jaxordinal.sources.problem import Columns, Design, Grouping, lies_within, stacked

_SAMPLE = 4096
_STRUCTURES = ("equidistant", "symmetric", "flexible")  # Each is a special case of the next.


def is_nested(small: Task, large: Task) -> bool:
    inner, outer = small.problem.design, large.problem.design
    # The multinomial family is the adjacent one with every slope freed, and with two levels all are one.
    families = {task.model.family.name if task.model.family.ordered else "adjacent" for task in (small, large)}
    if small.model.link != large.model.link or (len(families) > 1 and small.problem.n_categories > 2):
        return False
    offsets = [np.zeros(inner.n_rows) if design.offset is None else design.offset for design in (inner, outer)]
    # A model that can make one arbitrary function of a factor's levels can make them all.
    effects = (np.random.default_rng(0).normal(size=factor.size)[factor.index] for factor in inner.absorbed)
    needed = [*inner.location, offsets[0] - offsets[1], *effects]
    structured = (
        _STRUCTURES.index(small.model.thresholds) <= _STRUCTURES.index(large.model.thresholds)
        or small.model.free_cuts == large.model.free_cuts
    )
    return (
        structured
        and (small.problem.n_categories == 2 or _varies_within(small, large))
        and spans(outer.location, [column for column in needed if not _absorbs(outer, column)])
        and spans(outer.scale, inner.scale)
        and all(any(_contains(b, a) for b in outer.groupings) for a in inner.groupings)
    )


def _varies_within(small: Task, large: Task) -> bool:
    """Whether each cutpoint-specific column of the small model can vary in the large one as it does there."""
    inner, outer, trends = small.problem.design.varying, large.problem.design.varying, dict(large.model.trends)

    def able(wanted: tuple[float, ...] | None) -> Columns:
        def suits(at: int) -> bool:
            return at not in trends or (wanted is not None and np.allclose(trends[at], wanted))

        return [column for at, column in enumerate(outer) if suits(at)]

    own = [dict(small.model.trends).get(at) for at in range(len(inner))]
    return all(spans(able(kind), [c for c, k in zip(inner, own, strict=True) if k == kind]) for kind in set(own))


def likelihood_ratio_p(statistic: float, df: int, *, boundary: bool) -> float:
    """With an added variance, the even mixture of df - 1 and df degrees of freedom.

    That is exact for one added variance, with its covariances, and conservative for more.
    """
    if not boundary or statistic <= 0:
        return float(chdtrc(df, max(statistic, 0)))
    return float(chdtrc(df, statistic) + (chdtrc(df - 1, statistic) if df > 1 else 0)) / 2


def spans(columns: Columns, others: Columns, *, constant: bool = True) -> bool:
    """Whether each of `others` is a linear combination of `columns`, and of a constant."""
    others = [other for other in others if np.any(other) and not any(_equal(other, column) for column in columns)]
    if not others:
        return True
    if len(others[0]) > 2 * _SAMPLE:  # What holds in all rows holds in any few, so a few can refute it.
        rows = np.linspace(0, len(others[0]) - 1, _SAMPLE).astype(int)
        if not spans([column[rows] for column in columns], [other[rows] for other in others], constant=constant):
            return False
    n_rows = len(others[0])
    basis, targets = stacked(columns, n_rows).T, stacked(others, n_rows).T
    if constant:
        basis, targets = basis - basis.mean(0), (targets - targets.mean(0)) * (np.ptp(targets, axis=0) > 0)
    orthonormal = np.linalg.qr(basis)[0]
    left = targets - orthonormal @ (orthonormal.T @ targets)
    return bool((np.linalg.norm(left, axis=0) <= 1e-7 * np.linalg.norm(targets, axis=0)).all())


def _absorbs(design: Design, column: np.ndarray) -> bool:
    return any(lies_within(factor, np.asarray(column)) for factor in design.absorbed)


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first[:64], second[:64]) and np.array_equal(first, second)


def _contains(large: Grouping, small: Grouping) -> bool:
    same_groups = large.size == small.size == len(np.unique(large.index * small.size + small.index))
    return same_groups and all(any(spans(b, a, constant=False) for b in large.blocks) for a in small.blocks)
