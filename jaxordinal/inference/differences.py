"""The derivative of a design in one variable. A formula is not a JAX function, so it is a central difference.

No one step suits every row: an outlier stretches the variable's range, and log1p bends within 1
of 0 however large the other values are. So each row's step shrinks until its slope has settled.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.model.scaling import Parameters
from jaxordinal.sources.problem import Design

_FIRST_STEP = 1e-6  # Of the variable's range.
_SHRINKAGE = 16
_MOST_ROUNDS = 40
_TOLERANCE = 1e-6
# Of the linear predictor, over a central and a one-sided step. The probabilities' own curvature then costs a millionth.
_LONGEST_MOVE, _LONGEST_ONE_SIDED_MOVE = 1e-3, 2e-6


class Step(NamedTuple):
    """The designs at the two ends of each row's step, and its length."""

    after: Design
    before: Design
    length: np.ndarray


def central_step(
    name: str,
    values: np.ndarray,
    bounds: tuple[float, float],
    base: Design,
    design_at: Callable[[np.ndarray], Design],
    parameters: Parameters,
    *,
    smooth: bool,
) -> Step:
    """A step over which every row's predictor is as good as straight.

    Args:
        bounds: the variable's fitted range, which a step does not leave, since a spline may end there.
        parameters: they weigh the columns, so that errors are judged on the latent scale.
        smooth: the terms are polynomials in the variable, so where no column moves the derivative is 0.
            Otherwise that is taken for a step function, whose effect lies in its jumps.
    """
    lower, upper = bounds
    width = upper - lower or 1
    # A variable of one sign stays away from 0, for a logarithm.
    scale = np.minimum(np.where(values == 0, width, np.abs(values)), width) if lower * upper > 0 else width
    shortest = 8 * np.spacing(np.abs(values))
    on_bound = (values == lower) | (values == upper)
    sizes = np.maximum(_FIRST_STEP * scale / np.where(on_bound, _SHRINKAGE, 1), _SHRINKAGE**2 * shortest)
    longest_move = np.where(on_bound, _LONGEST_ONE_SIDED_MOVE, _LONGEST_MOVE)
    weights = _weights(parameters)

    def step_of(sizes: np.ndarray) -> Step:
        after = np.where((values <= upper) & (values + sizes > upper), values, values + sizes)
        before = np.where((values >= lower) & (values - sizes < lower) & (after > values), values, values - sizes)
        return Step(design_at(after), design_at(before), after - before)

    for _ in range(_MOST_ROUNDS):
        step, finer = step_of(sizes), step_of(sizes / _SHRINKAGE)
        steepness, error, moved = np.zeros(len(values)), np.zeros(len(values)), False
        columns = (design.columns for design in (base, *step[:2], *finer[:2]))
        for weight, (centre, after, before, finer_after, finer_before) in zip(
            weights, zip(*columns, strict=True), strict=False
        ):
            if after is before:
                continue
            slope, finer_slope = (
                np.subtract(after, before, dtype=float) / step.length,
                np.subtract(finer_after, finer_before, dtype=float) / finer.length,
            )
            # A column is known only to its own rounding, and that of the variable.
            rounding = 8 * np.finfo(float).eps * (np.abs(centre) + np.abs(values * slope)) / finer.length
            steepness += weight * np.abs(slope)
            error += weight * np.maximum(np.abs(slope - finer_slope) - np.minimum(rounding, np.abs(slope) / 10), 0)
            moved |= bool(slope.any())
        unsettled = error > _TOLERANCE * (steepness + 1 / width)
        unsettled |= (steepness * step.length > longest_move) & (sizes > _SHRINKAGE**3 * shortest)
        if not unsettled.any() and (moved or smooth):
            return step
        sizes = np.where(unsettled, sizes / _SHRINKAGE, sizes)
        if not (moved or smooth) or (sizes < _SHRINKAGE * shortest).any():
            break
    raise DataError(
        f"The formula has no derivative in {name!r} at these rows: a term jumps, is flat, or is infinitely steep. "
        "Make a step a column of its own, or leave this variable out of variables=."
    )


def _weights(parameters: Parameters) -> np.ndarray:
    """By how much a unit of each column of a design can move a predictor."""
    deviations = [np.sqrt(np.diag(matrix)) for matrix in parameters.random]
    varying = np.abs(parameters.varying).max(1, initial=0)
    return np.abs(np.concatenate([varying, parameters.shared, parameters.scale, *deviations]))
