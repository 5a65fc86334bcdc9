"""The rough fits that both drivers start from. It all works on NumPy and JAX arrays."""

from typing import Any

ROUGH_STEPS = 12
SAMPLE_SHARE = 16  # a large fit starts from that of one row in this many


def discount_outliers(columns: Any, weights: Any) -> Any:
    """Weights that all but ignore rows with outlying `columns` (c, n), which are what make a second maximum."""
    xp = columns.__array_namespace__()
    low, middle, high = _quantiles(columns, weights, (0.25, 0.5, 0.75))
    distance = xp.square(xp.where(high > low, (columns - middle) / xp.where(high > low, high - low, 1), 0)).sum(0)
    typical = _quantiles(distance[None], weights, (0.5,))[0][0, 0]
    return weights / (1 + xp.square(distance / xp.where(typical > 0, 4 * typical, 1)))


def rival_starts(robust: Any) -> list[Any]:
    """Where to look for another maximum, given the fit under `discount_outliers`."""
    return [robust, 3 * robust]


def _quantiles(columns: Any, weights: Any, shares: tuple[float, ...]) -> list[Any]:
    xp = columns.__array_namespace__()
    order = xp.argsort(columns, axis=1)
    running, ordered = xp.cumsum(weights[order], axis=1), xp.take_along_axis(columns, order, axis=1)
    ranks = ((running < share * running[:, -1:]).sum(1, keepdims=True) for share in shares)
    return [xp.take_along_axis(ordered, rank, axis=1) for rank in ranks]
