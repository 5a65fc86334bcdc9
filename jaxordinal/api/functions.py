"""`delta`: any function of a fit, with its interval."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree

from jaxordinal.api.pytrees import model_at
from jaxordinal.api.record import Record
from jaxordinal.api.reports import Line, estimates_of
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import DataError
from jaxordinal.inference.multiplicity import check_comparison
from jaxordinal.inference.quantities import Quantities
from jaxordinal.pipelines.fitted import FittedModel
from jaxordinal.runtime.compilation import in_float64

_FEW_PARAMETERS = 200  # Up to here forward mode is always taken, as it keeps one result's NaN out of the others.


def delta(
    fit: Fit, function: Callable[[FittedModel], Any], *, level: float = 0.95, adjust: str | None = None
) -> pd.DataFrame:
    """Errors and Wald intervals for any JAX function of the model of `Fit.to_jax`, which gets it in float64.

    Args:
        function: it returns a number, an array, or a mapping from names to either. Modes count as known.
        adjust: as in `means`, over all the results.

    >>> import jaxordinal as jo
    >>> fit = jo.fit("rating ~ temp + contact", jo.datasets.wine())
    >>> jo.delta(fit, lambda model: {"ratio": model.slopes[0] / model.slopes[1]}).se.round(2).to_dict()
    {'ratio': 0.56}
    """
    record = record_of(fit)
    check_comparison(None, adjust)
    with in_float64():
        statistic, flat = Statistic(record, function), record.optimum.parameters.flat()
        by_autodiff = jax.jacfwd if len(flat) <= max(_FEW_PARAMETERS, len(statistic.labels)) else jax.jacrev
        try:
            jacobian = np.asarray(by_autodiff(statistic)(flat))
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise DataError("delta differentiates the function, so write it with jax.numpy and not NumPy.") from error
    jacobian = np.where(np.isnan(statistic.values)[:, None], np.nan, jacobian)
    whole = Quantities.of(statistic.values, jacobian, record.optimum.covariance)
    lines = [Line({}, whole.take([at])) for at in range(len(whole.values))] if adjust else [Line({}, whole)]
    return pd.DataFrame(estimates_of(lines, record.optimum.covariance, level, adjust), statistic.labels)


class Statistic:
    """A user's function of the model, as one from the flat parameters to a vector. It needs float64.

    Attributes:
        values, labels: of that vector, at the estimates.
    """

    def __init__(self, record: Record, function: Callable[[FittedModel], Any]) -> None:
        if not callable(function):
            raise DataError(f"Pass a function of the model of fit.to_jax(), not a {type(function).__name__}.")
        self._record, self._function = record, function
        flat, self._split = ravel_pytree(record.optimum.parameters)
        results = self._results(flat)
        self.values = np.concatenate([np.zeros(0), *map(np.ravel, results.values())])
        if not len(self.values):
            raise DataError("The function returns no numbers.")
        places = [(name, place) for name, result in results.items() for place in np.ndindex(result.shape)]
        if list(results) == [None]:
            self.labels = pd.Index([place if len(place) > 1 else sum(place) for _, place in places])
        else:
            self.labels = pd.Index([f"{name}{list(place)}" if place else name for name, place in places])

    def __call__(self, flat: Any) -> Any:
        return jnp.concatenate([result.ravel() for result in self._results(flat).values()])

    def _results(self, flat: Any) -> dict[Any, Any]:
        found = self._function(model_at(self._record, self._split(flat)).replace(for_errors=True))
        named = found if isinstance(found, Mapping) else {None: found}
        try:
            return {name: jnp.asarray(result, float) for name, result in named.items()}
        except (TypeError, ValueError) as error:
            raise DataError("The function must return a number, an array, or a mapping from names to those.") from error
