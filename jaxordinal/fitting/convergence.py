"""The verdict on where Newton's method stopped: a unique finite maximum, or the reason why not."""

from typing import Any

import numpy as np

from jaxordinal.fitting.curvature import Curvature, moved_by
from jaxordinal.fitting.status import Status, first_failure
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.optim.loops import Minimum
from jaxordinal.optim.newton import NewtonStatus
from jaxordinal.runtime.control import namespace, surely, when

_SETTLED_POWER = 0.45  # Of the machine's precision: 1e-7, a little within Newton's own test of a step.


def verdict(model: Model, scaling: Scaling, minimum: Minimum, curvature: Curvature) -> Any:
    """A `Status`, from NumPy or JAX arrays."""
    free = ~is_pinned(minimum)
    converged = minimum.converged
    # Absorbed effects can run off along with a threshold, so under them a flat one need not be finite.
    excused = 0 if model.absorbed else model.cutpoints
    settled = converged if surely(converged) or not excused else converged | _only_thresholds_drift(model, minimum)

    def moves_more_than_thresholds() -> Any:
        return moved_by(model, scaling, minimum.params, curvature.flat)[excused:].any()

    return first_failure(
        (minimum.state.status == NewtonStatus.NOT_FINITE.value, Status.NOT_FINITE),
        (~settled | (curvature.saddle & free), Status.UNCONVERGED),
        (when(settled & free & ~curvature.firm.all(), moves_more_than_thresholds, np.False_), Status.UNIDENTIFIED),
    )


def is_pinned(minimum: Minimum) -> Any:
    """Whether constraints hold every parameter that the curvature alone would leave loose."""
    return minimum.held_back & (minimum.state.damping == 0)


def _only_thresholds_drift(model: Model, minimum: Minimum) -> Any:
    """A threshold in a wide gap between the rows' locations is finite, but too flat to place.

    The gradient has then vanished, and every slope has settled.
    """
    state = minimum.state
    steps = namespace(state.anchor).where(model.threshold_mask, 0, abs(state.direction) / (1 + abs(state.anchor)))
    still = steps.max() < float(np.finfo(steps.dtype).eps) ** _SETTLED_POWER
    return (state.status == NewtonStatus.STALLED) & (state.idle_steps > 1) & still
