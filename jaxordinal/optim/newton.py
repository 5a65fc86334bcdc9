"""Damped Newton's method with backtracking, as an Optax transformation.

Each update consumes one evaluation and proposes the next point. The line search lives in the
state, so the transformation never calls the objective and any loop can drive it. It works
on NumPy arrays too, for problems so small that a call of compiled code would cost more than the step.

From a point with value f, gradient g and Hessian H, the direction is d = -H^-1 g, and the decrement
is g'H^-1 g. A trial at a share t of d is accepted by Armijo's rule,

    f(x + t d) <= f - c t g'H^-1 g,

and otherwise t shrinks (Boyd and Vandenberghe, Convex Optimization, 2004, sections 9.2 and 9.5).
"""

from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import optax
from jax import Array

from jaxordinal.runtime.control import namespace, surely

_SUFFICIENT_DECREASE = 1e-4  # Armijo's c, at its customary value.
_LONGEST_STEP = 10.0  # Times the size of the parameters. A flat tail would otherwise ask for 1e17.
_MOST_IDLE_STEPS = 6  # Near a true minimum the step shrinks to nothing within two or three.


class Hessian(Protocol):
    """A Hessian, held in whatever form suits its structure."""

    def damped_solve(self, gradient: Any) -> tuple[Any, Any]:
        """H^-1 gradient, and the damping that H needed to be positive definite."""


class NewtonStatus(IntEnum):
    """Why the iteration stopped."""

    RUNNING = 0
    CONVERGED = 1
    STALLED = 2  # The objective no longer falls, yet the parameters have not settled.
    NOT_FINITE = 3  # At the start, the objective is not finite or is above the state's first value.


class NewtonState(NamedTuple):
    """The last accepted point, and the search along the Newton direction from it.

    Attributes:
        decrement: g' H^-1 g at `anchor`, twice the fall that Newton's model still expects.
        rate: the share of `direction` now on trial. It is 0 until a point has been accepted.
        damping: the share of its diagonal that was added to H to make it positive definite.
        idle_steps: how many accepted points in a row had a decrement lost in rounding.
    """

    anchor: Array
    value: Array
    direction: Array
    decrement: Array
    rate: Array
    damping: Array
    idle_steps: Array
    status: Array


class Slack(NamedTuple):
    """What is allowed to an objective that is known less well than to its rounding. The default allows nothing.

    Attributes:
        rise: by which a trial may exceed Armijo's bound, where the gradient is not quite that of the value.
        decrement, length: within which Newton's step counts as the last.
    """

    rise: float = 0.0
    decrement: float = 0.0
    length: float = 0.0


NO_SLACK = Slack()


def newton(tolerance: float | None = None, slack: Slack = NO_SLACK) -> optax.GradientTransformationExtraArgs:
    """Minimise a function of a flat vector. `update` takes its `value` and its `information`.

    It has converged when the gradient, measured by the decrement, promises less than the value's
    rounding error, and the step is below `tolerance` relative to the parameters. The second test
    tells a minimum from a slope that only flattens. A given `tolerance` is the only test.
    """

    def init(params: Array) -> NewtonState:
        # Host scalars, because each eager jnp call would compile.
        zero, count = np.zeros((), params.dtype), np.zeros((), np.int32)
        direction = np.zeros(params.shape, params.dtype)
        fields: Any = params, np.full_like(zero, np.inf), direction, zero, zero, zero, count, count
        return NewtonState(*fields)

    def update(
        gradient: Array, state: NewtonState, params: Array, *, value: Array, information: Hessian, **_: Any
    ) -> tuple[Array, NewtonState]:
        xp = namespace(gradient)
        # A sum of many terms of one sign is right to a few units in its last place.
        noise = 16 * float(np.finfo(params.dtype).eps) * abs(value) + slack.decrement
        wanted = state.value - _SUFFICIENT_DECREASE * state.rate * state.decrement
        accepted = xp.less_equal(value, wanted + 4 * noise + slack.rise)
        if surely(~accepted):  # A trial that failed needs no direction.
            onward = _backtracked(state, value)
        else:
            onward = _from_point(state, params, value, gradient, information, noise, tolerance, slack.length)
            if not surely(accepted := accepted & xp.isfinite(value + onward.decrement)):
                onward = jax.tree.map(partial(xp.where, accepted), onward, _backtracked(state, value))
        state = onward
        return state.anchor + state.rate * state.direction - params, state

    return optax.GradientTransformationExtraArgs(init, update)


def _from_point(
    state: NewtonState,
    params: Array,
    value: Array,
    gradient: Array,
    information: Hessian,
    noise: Array,
    tolerance: float | None,
    tolerated_length: float,
) -> NewtonState:
    xp = namespace(gradient)
    direction, damping = information.damped_solve(-gradient)
    decrement = -(gradient * direction).sum()
    length = _relative_length(direction, params)
    negligible = decrement <= noise
    # The last step is still taken. It squares the error, which leaves that near rounding.
    short = length <= (tolerance or tolerated_length or float(np.finfo(params.dtype).eps) ** 0.4)
    converged = short if tolerance else short & negligible
    idle_steps = xp.where(negligible, state.idle_steps + 1, 0)
    stalled = idle_steps >= _MOST_IDLE_STEPS
    status = xp.where(
        converged,
        NewtonStatus.CONVERGED.value,
        xp.where(stalled, NewtonStatus.STALLED.value, NewtonStatus.RUNNING.value),
    )
    rate = xp.minimum(1, _LONGEST_STEP / length)
    return NewtonState(params, value, direction, decrement, rate, damping, idle_steps, status.astype(np.int32))


def _backtracked(state: NewtonState, value: Array) -> NewtonState:
    """Retreat to the minimum of the parabola through the anchor and the failed trial."""
    xp, expected = namespace(value), state.rate * state.decrement
    shrink = expected / (2 * (value - state.value + expected))
    rate = state.rate * xp.where(xp.isfinite(value), xp.clip(xp.nan_to_num(shrink), 0.1, 0.5), 0.5)
    exhausted = rate * _relative_length(state.direction, state.anchor) < float(np.finfo(rate.dtype).eps) ** 0.75
    status = xp.where(exhausted, NewtonStatus.STALLED.value, NewtonStatus.RUNNING.value)
    status = xp.where(state.rate > 0, status, NewtonStatus.NOT_FINITE.value)
    return state._replace(rate=rate, status=status.astype(np.int32))


def _relative_length(direction: Array, params: Array) -> Array:
    return (abs(direction) / (1 + abs(params))).max()
