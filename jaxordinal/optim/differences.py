"""A Hessian from differences of an exact gradient, for objectives whose second derivatives would cost too much."""

from collections.abc import Callable

import numpy as np

Gradients = Callable[[np.ndarray], np.ndarray]
"""From moves (count, size) away from a point to the gradient's changes along them, of the same shape."""

BLIND_STEP = 1e-4  # In internal units, where nothing is known of the curvature.
_LONGEST_STEP = 3e-3
_SHRINKAGE, _MOST_SHRINKINGS = 16, 5


def hessian_by_differences(changes: Gradients, size: int, guide: np.ndarray | None, step: float) -> np.ndarray:
    """Forward differences along the principal axes of a rougher Hessian, each `step` standard errors long.

    Every direction then has about the same relative error, however much stiffer the others are.
    """
    axes, lengths = np.eye(size), np.full(size, BLIND_STEP)
    if guide is not None:
        values, axes = np.linalg.eigh(guide)
        lengths = step / np.sqrt(np.maximum(np.abs(values), (step / _LONGEST_STEP) ** 2))
    among_axes = products_by_differences(changes, axes.T, lengths) @ axes
    # A softer axis has the longer step, and so the entries that are the less disturbed by rounding.
    weights = lengths[:, None] ** 2 / (lengths[:, None] ** 2 + lengths[None] ** 2)
    return axes @ (weights * among_axes + (weights * among_axes).T) @ axes.T


def products_by_differences(changes: Gradients, directions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The Hessian times each row of `directions`. A step that leaves the objective's domain is shortened."""
    products, pending = np.empty(directions.shape), np.arange(len(directions))
    for shrinkings in range(_MOST_SHRINKINGS):
        steps = lengths[pending, None] / _SHRINKAGE**shrinkings
        products[pending] = changes(steps * directions[pending]) / steps
        if not (pending := np.flatnonzero(~np.isfinite(products).all(1))).size:
            break
    return products
