"""The descent of a `differenced` model, whose Hessian costs a gradient for each parameter.

Secant updates carry a Hessian from step to step. It is formed anew when it has grown old, and always at the end,
so that the verdict and the errors rest on the true one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxordinal.fitting.task import Task
from jaxordinal.likelihood.objective import Objective
from jaxordinal.model.model import MOST_HERMITE_NODES, Model
from jaxordinal.optim.information import Evaluation, Information
from jaxordinal.optim.loops import Evaluate, Minimum
from jaxordinal.optim.newton import NO_SLACK, NewtonStatus, Slack
from jaxordinal.optim.secant import Secant, with_secant_updates
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.sizes import SMALL_DATA

_OLDEST = 12  # Steps.
_MOST_ROUNDS = 8
_FEW_PARAMETERS = 64
_MOST_CHECKED_WORK = 2e6  # Rows times parameters.
# The last step is below 0.003 standard errors, or 0.0001 with the exact solver, and it is still taken. The
# probes' gradient may miss that of their value by half a standard error before a step is refused for it.
_ITERATIVE, _EXACT = Slack(rise=0.125, decrement=1e-5, length=1e-3), Slack(decrement=1e-8, length=1e-4)


class Carried(NamedTuple):
    """The warm state: a `Secant`, and the steps since its Hessian was formed well. At `_OLDEST` a new one is due."""

    secant: Secant
    age: int

    @classmethod
    def first(cls, modes: Any, guide: Any, start: Any) -> "Carried":
        return cls(Secant.first(modes, guide, start), _OLDEST if guide is None else 0)


def quickest(task: Task) -> Model:
    """Its model, `by_gradients` if that ends sooner.

    A mixed model's Hessian takes seconds to compile, and again for each rule. Under quadrature it costs about a
    gradient for each parameter anyway. Laplace's is cheaper, so it is given up only where gradients are quick.
    """
    model, rows = replace(task.model, by_gradients=False), task.rows
    if not (model.random and isinstance(rows, Problem)) or model.differenced or model.banded:
        return model
    is_small = rows.n_rows <= SMALL_DATA and model.size <= _FEW_PARAMETERS
    is_quicker = model.nodes > 1 or is_small or is_checked(task)
    return replace(model, by_gradients=is_quicker and model.nodes <= MOST_HERMITE_NODES)


def is_checked(task: Task) -> bool:
    """Whether quadrature's program is compiled in any case, and the rows are so few that it should do all the work."""
    return task.refines and task.model.most_nodes > 1 and task.rows.n_rows * task.model.size <= _MOST_CHECKED_WORK


def slack_of(model: Model) -> Slack:
    if model.jeffreys:  # A log-determinant loses digits with the condition of its matrix.
        return Slack(rise=1e-9)
    if model.by_gradients or not model.differenced:
        return NO_SLACK
    return _ITERATIVE if model.iterative else _EXACT


def carrying_hessian(objective: Objective, on_passes: Callable[[int], object]) -> Evaluate:
    """The objective, with a `Carried` as its warm state. `on_passes` is told of those that a Hessian adds."""
    updated = with_secant_updates(objective.value_and_gradient)

    def evaluate(params: Any, last: Carried) -> tuple[Evaluation, Carried]:
        if last.age < _OLDEST:
            evaluation, secant = updated(params, last.secant)
            carried = Carried(secant, last.age + 1)
        else:
            guide = last.secant.information
            on_passes(objective.model.size - objective.model.band_size)
            evaluation, modes = objective.by_differences(params, last.secant.warm, guide)
            carried = Carried(Secant(modes, evaluation.information, params, evaluation.gradient), int(guide is None))
        return evaluation, carried if np.isfinite(evaluation.value) else last

    return evaluate


def descend_by_gradients(
    descent: Callable[[Evaluate, Any, Any, int], Minimum],
    evaluate: Evaluate,
    start: Any,
    modes: Any,
    guide: Information | None,
    max_steps: int,
) -> Minimum:
    """`descent(evaluate, start, warm, max_steps)`, and again until it ends where it has formed a Hessian.

    `evaluate` is from `carrying_hessian`.
    """
    warm, steps = Carried.first(modes, guide, start), 0
    for left in reversed(range(_MOST_ROUNDS)):
        minimum = descent(evaluate, start, warm, max_steps - steps)
        steps, status = steps + minimum.steps, minimum.state.status
        if not minimum.warm.age or status in (NewtonStatus.RUNNING, NewtonStatus.NOT_FINITE):
            break
        if not left:
            minimum = minimum._replace(state=minimum.state._replace(status=0 * status + NewtonStatus.STALLED))
        start, warm = minimum.params, minimum.warm._replace(age=_OLDEST)
    return minimum._replace(warm=minimum.warm.secant.warm, steps=steps)
