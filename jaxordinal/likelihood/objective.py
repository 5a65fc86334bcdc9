"""The penalised negative log-likelihood of a source, as a pure function of the parameters and the modes."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from jaxordinal.likelihood.fixed import evaluate_fixed
from jaxordinal.likelihood.laplace import evaluate_marginal
from jaxordinal.model.batch import Batch, Modes
from jaxordinal.model.model import Model
from jaxordinal.model.penalty import Penalty
from jaxordinal.optim.information import Band, Evaluation, Information
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.control import is_traced, namespace
from jaxordinal.sources.source import Pass, Source, add_trees


@dataclass(frozen=True)
class Objective:
    """Evaluating it changes nothing: modes go in, and better ones come out. None stands for modes of 0.

    The batches of a small table have idle columns, so that many models share one compiled program.
    Those columns get slopes of 0 on the way in, and are cut from the results, so no caller sees them.
    """

    model: Model
    source: Source
    penalty: Penalty | None = None

    def __call__(self, params: Any, modes: Any = None) -> tuple[Evaluation, Any]:
        """The value, the gradient and the Hessian."""
        return self._total(_no_evaluation(self.padded_model.size, self.model.band_size, params.dtype), params, modes)

    def value_and_gradient(self, params: Any, modes: Any = None) -> tuple[tuple[Any, Any], Any]:
        """Without the Hessian, which is most of the cost of a wide or a mixed model."""
        return self._total((np.zeros((), params.dtype), np.zeros(self.padded_model.size, params.dtype)), params, modes)

    @cached_property
    def padded_model(self) -> Model:
        shared = self.source.n_location - self.model.varying
        return self.model if shared == self.model.shared else replace(self.model, shared=shared)

    @cached_property
    def real(self) -> np.ndarray:
        """The positions of the model's own parameters among those of `padded_model`."""
        places = np.arange(self.model.size)
        return places + (self.padded_model.size - self.model.size) * (places >= self.model.positions.shared.stop)

    def padded(self, params: Any) -> Any:
        if self.padded_model is self.model:
            return params
        params, end = params if is_traced(params) else np.asarray(params), self.model.positions.shared.stop
        idle = np.zeros(self.padded_model.size - self.model.size, params.dtype)
        return namespace(params).concatenate([params[:end], idle, params[end:]])

    def _total(self, empty: Any, params: Any, modes: Any) -> tuple[Any, Any]:
        """A total of the form of `empty`. It is traced, or small and on the host, or large and on the device."""
        modes = self.source.zero_modes if modes is None else modes
        total, modes = self.source.fold(_EVALUATION, self.padded_model, empty, self.padded(params), modes)
        if self.padded_model is not self.model:
            total = self._unpadded(
                total if is_traced(params) or isinstance(total[1], np.ndarray) else jax.device_get(total)
            )
        if self.penalty is not None:
            on_device = isinstance(total[1], jax.Array) and not is_traced(total[1])
            total = (_penalised_on_device if on_device else _penalised)(total, self.penalty, params)
        return total, modes if self.model.random else None

    def _unpadded(self, total: Any) -> Any:
        value, gradient = total[0], total[1][self.real]
        if not isinstance(total, Evaluation):
            return value, gradient
        (dense, band), kept = total.information, self.real[self.model.band_size :] - self.model.band_size
        band = band and band._replace(border=band.border[:, kept])
        return Evaluation(value, gradient, Information(dense.take(kept, 0).take(kept, 1), band))


@lru_cache(maxsize=2)
def _no_evaluation(size: int, band: int, dtype: Any) -> Evaluation:
    """That of no rows."""
    shapes = band, band - 1, (band, size - band)
    empty = Band(*(np.zeros(shape, dtype) for shape in shapes)) if band else None
    return Evaluation(
        np.zeros((), dtype), np.zeros(size, dtype), Information(np.zeros((size - band,) * 2, dtype), empty)
    )


def _add_batch(model: Model, total: Any, params: Any, batch: Batch, modes: Modes | None) -> tuple[Any, Modes | None]:
    """`total` is an `Evaluation`, or only its value and gradient. The compiler then drops the Hessian."""
    batch, whole = batch.with_varying(model.varying), isinstance(total, Evaluation)
    if modes is None:
        evaluation = evaluate_fixed(model, params, batch)
    else:
        evaluation, modes = evaluate_marginal(model, params, batch, modes.values, with_hessian=whole)
    return add_trees(total, evaluation if whole else (evaluation.value, evaluation.gradient)), modes


def _penalised(total: Any, penalty: Penalty, params: Any) -> Any:
    term = penalty.evaluate(params if is_traced(params) else np.asarray(params))
    return add_trees(total, term if isinstance(total, Evaluation) else (term.value, term.gradient))


_EVALUATION = Pass(_add_batch)
_penalised_on_device = compiled(_penalised)
