"""A borrowed Hessian, kept up to date from gradients by the BFGS formula."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxordinal.optim.information import Evaluation, Information


def with_secant_updates(
    evaluate: Callable[[Information, np.ndarray], Evaluation], information: Information
) -> Callable[[Any], Evaluation]:
    """`evaluate` gives a value and a gradient beside the information that it is handed."""
    last: tuple[np.ndarray, np.ndarray] | None = None

    def updated(params: Any) -> Evaluation:
        nonlocal information, last
        params = np.asarray(params)
        value, gradient, _ = jax.device_get(evaluate(information, params))
        if last is not None and information.band is None:
            step, change = params - last[0], gradient - last[1]
            pushed = information.dense @ step
            expected, found = step @ pushed, step @ change
            if 0 < expected / 10 < found < 10 * expected:  # or else it is rounding, or a wild trial
                dense = information.dense + np.outer(change, change / found) - np.outer(pushed, pushed / expected)
                information = Information(dense)
        last = params, gradient
        return Evaluation(value, gradient, information)

    return updated
