"""A borrowed Hessian, kept up to date from gradients alone.

After a step s that changed the gradient by y, the BFGS formula is

    H + y y' / (y's) - H s s'H / (s'H s)

(Nocedal and Wright, Numerical Optimization, 2006, section 6.1).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxordinal.optim.information import LARGEST_SMALL_SIZE, Evaluation, Information, damped_factor
from jaxordinal.optim.loops import Evaluate
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.control import is_traced, matmul, namespace

# A step whose curvature is off by more than this factor is lost in rounding, or was a wild trial.
_LARGEST_SURPRISE = 10


class Secant(NamedTuple):
    """The warm state of a secant search: the objective's own, the Hessian, and the last point with its gradient."""

    warm: Any
    information: Information
    params: Any
    gradient: Any

    @classmethod
    def first(cls, warm: Any, information: Information, start: Any) -> "Secant":
        return cls(warm, information, start, 0 * start)  # The first step has length 0, and so changes nothing.


def with_secant_updates(value_and_gradient: Callable[[Any, Any], tuple[tuple[Any, Any], Any]]) -> Evaluate:
    """An objective whose warm state is a `Secant`. A large Hessian stays on the device."""

    def evaluate(params: Any, last: Secant) -> tuple[Evaluation, Secant]:
        (value, gradient), warm = value_and_gradient(params, last.warm)
        information = last.information
        if information.band is None:
            update = _updated if is_traced(params) or len(params) <= LARGEST_SMALL_SIZE else _updated_on_device
            information = Information(update(information.dense, last.params, last.gradient, params, gradient))
        return Evaluation(value, gradient, information), Secant(warm, information, params, gradient)

    return evaluate


def with_secant_correction(evaluate: Evaluate) -> Evaluate:
    """For an objective whose Hessian L L' is only near the true one. It gets L C L', where BFGS keeps C up to date.

    Its warm state is a `Secant` whose information is C. A long step says little of the Hessian at its end, so only
    one within a standard error counts.
    """

    def corrected(params: Any, last: Secant) -> tuple[Evaluation, Secant]:
        (value, gradient, information), warm = evaluate(params, last.warm)
        xp, factor = namespace(gradient), damped_factor(information)[0]
        lower, zero = factor.lower, 0 * gradient
        with np.errstate(all="ignore"):  # A trial may be out of bounds.
            step, change = matmul(params - last.params, lower), matmul(factor.solve(gradient - last.gradient), lower)
            middle = _updated(last.information.dense, zero, zero, xp.where((step**2).sum() < 1, step, 0), change)
            hessian = matmul(lower, matmul(middle, lower.T))
        return Evaluation(value, gradient, Information(hessian)), Secant(warm, Information(middle), params, gradient)

    return corrected


def _updated(hessian: Any, old_params: Any, old_gradient: Any, params: Any, gradient: Any) -> Any:
    xp, step, change = namespace(gradient), params - old_params, gradient - old_gradient
    pushed = (hessian * step[None]).sum(1)
    expected, found = (step * pushed).sum(), (step * change).sum()
    usable = (expected < _LARGEST_SURPRISE * found) & (found < _LARGEST_SURPRISE * expected) & (expected > 0)
    expected, found = xp.where(usable, expected, 1), xp.where(usable, found, 1)
    return xp.where(usable, hessian + xp.outer(change, change / found) - xp.outer(pushed, pushed / expected), hessian)


_updated_on_device = compiled(_updated)
