"""The penalised negative log-likelihood of a source, as a pure function of the parameters and the modes."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxordinal.likelihood.absorbed import Absorption, profile
from jaxordinal.likelihood.fixed import evaluate_fixed
from jaxordinal.likelihood.hermite import rule_of
from jaxordinal.likelihood.jeffreys import evaluate_jeffreys
from jaxordinal.likelihood.laplace import Effort, Products, evaluate_marginal, marginal_products
from jaxordinal.model.batch import Batch, Modes
from jaxordinal.model.model import Model
from jaxordinal.model.penalty import Penalty
from jaxordinal.optim.differences import BLIND_STEP, Gradients, hessian_by_differences, products_by_differences
from jaxordinal.optim.information import Band, Evaluation, Information
from jaxordinal.optim.knots import Knots
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.control import is_traced
from jaxordinal.sources.source import Pass, Source, add_trees

# In standard errors. The iterative solver's gradient has fewer digits, so its differences need a longer step.
_EXACT_STEP, _ITERATIVE_STEP = 3e-6, 3e-3


@dataclass(frozen=True)
class Objective:
    """Evaluating it changes nothing: modes go in, and better ones come out. None stands for modes of 0.

    The batches of a small table have idle columns, and a model of many levels has idle cutpoints, so that many
    models share one compiled program. Those get parameters of 0 on the way in, and are cut from the results, so
    no caller sees them.

    Attributes:
        probes: how many an iterative model uses. Any number shares one compiled program.
        absorption: for a model with absorbed effects. Those then take the place of the modes.
        checked: whether Laplace's approximation should share its program with the quadrature that will check it.
    """

    model: Model
    source: Source
    penalty: Penalty | None = None
    probes: int | None = None
    absorption: Absorption | None = None
    checked: bool = False

    def __call__(self, params: Any, modes: Any = None) -> tuple[Evaluation, Any]:
        """The value, the gradient and the Hessian."""
        if self.model.absorbed:
            evaluation, modes = profile(self, params, modes)
            return self.with_penalty(evaluation, params), modes
        if self.model.jeffreys:
            return self.with_penalty(evaluate_jeffreys(self, params), params), modes
        if self.model.knots:
            return self._by_knots(Knots.among(params[: self.model.cutpoints], self.model.knots), params, modes)
        if self.model.differenced:
            rough, modes = self.by_differences(params, modes, None)
            return self.by_differences(params, modes, rough.information)
        return self._total(self.no_evaluation(params.dtype), params, modes)

    def value_and_gradient(self, params: Any, modes: Any = None) -> tuple[tuple[Any, Any], Any]:
        """Without the Hessian, which is most of the cost of a wide or a mixed model."""
        if self.model.absorbed or self.model.jeffreys:
            (value, gradient, _), modes = self(params, modes)
            return (value, gradient), modes
        return self._total((np.zeros((), params.dtype), np.zeros(self.padded_model.size, params.dtype)), params, modes)

    def loss(self, params: Any) -> Any:
        """The negative log-likelihood of a fixed-effects model, without any penalty."""
        return Objective(replace(self.model, jeffreys=False), self.source).value_and_gradient(params)[0][0]

    def losses_and_gradients(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `loss`, at each row of `points`, in one pass."""
        padded = np.ascontiguousarray(self.padded(points.T).T)
        total, _ = self.source.fold(_AT_POINTS, self.padded_model, (np.zeros(len(points)), 0 * padded), padded)
        return np.asarray(total[0]), np.asarray(total[1])[:, self.real]

    def by_differences(self, params: Any, modes: Any, guide: Information | None) -> tuple[Evaluation, Any]:
        """The evaluation of a `differenced` model. Its Hessian is rough, unless an earlier one is the `guide`."""
        params = np.asarray(params)
        if self.model.knots:
            return self(params, modes)
        (value, gradient), modes = jax.device_get(self.value_and_gradient(params, modes))
        known = None if guide is None else np.asarray(guide.dense)
        hessian = np.full((len(params),) * 2, np.nan)
        if np.isfinite(value) and (known is None or np.isfinite(known).all()):
            step = _ITERATIVE_STEP if self.model.iterative else _EXACT_STEP
            changes = self._changes(params, gradient, modes)
            if guide is None and self.model.iterative:  # A rough Hessian can do without what the probes add.
                plain = replace(self, probes=0)
                changes = plain._changes(params, np.asarray(plain.value_and_gradient(params, modes)[0][1]), modes)
            hessian = hessian_by_differences(changes, len(params), known, step)
        return Evaluation(value, gradient, Information(hessian)), modes

    def _changes(self, params: np.ndarray, gradient: np.ndarray, modes: Any) -> Gradients:
        def changes(moves: np.ndarray) -> np.ndarray:
            totals = (self.value_and_gradient(params + move, modes)[0] for move in moves)
            return np.array([np.where(np.isfinite(value), moved - gradient, np.nan) for value, moved in totals])

        return changes

    @cached_property
    def effort(self) -> Effort:
        model = self.model
        # For one factor, a rule of one node costs little more than Laplace's approximation does alone.
        is_wanted = model.nodes > 1 or self.checked or len(model.random) == 1
        is_ruled = is_wanted and model.differenced and model.most_nodes > 1
        return Effort(self.probes, rule_of(model.nodes) if is_ruled else None)

    @cached_property
    def padded_model(self) -> Model:
        model, shared = self.model, self.source.n_location - self.model.varying
        if self.effort.rule is not None:
            model = replace(model, nodes=1, by_gradients=False)
        cutpoints = model.padded_cutpoints if self.source.allows_idle_cuts else model.cutpoints
        if (shared, cutpoints) == (model.shared, model.cutpoints):
            return model
        return replace(model, shared=shared, cutpoints=cutpoints)

    @cached_property
    def real(self) -> np.ndarray:
        """The positions of the model's own parameters among those of `padded_model`."""
        blocks = zip(self.model.positions, self.padded_model.positions, strict=True)
        return np.concatenate([padded.start + np.arange(own.stop - own.start) for own, padded in blocks])

    def padded(self, params: Any) -> Any:
        """Parameters, or directions of them, along the first axis."""
        if self.padded_model is self.model:
            return params
        shape = self.padded_model.size, *params.shape[1:]
        if is_traced(params):
            return jnp.zeros(shape, params.dtype).at[self.real].set(params)
        padded = np.zeros(shape, params.dtype)
        padded[self.real] = params
        return padded

    def no_evaluation(self, dtype: Any = float) -> Evaluation:
        """That of no rows, for `padded_model`."""
        return _no_evaluation(self.padded_model.size, self.padded_model.band_size, dtype)

    def _total(self, empty: Any, params: Any, modes: Any) -> tuple[Any, Any]:
        """A total of the form of `empty`. It is traced, or on the host, or large and dense and on the device."""
        modes = self.source.zero_modes if modes is None else modes
        total, modes = self.source.fold(
            _EVALUATION, self.padded_model, empty, (self.padded(params), self.effort), modes
        )
        padded = self.padded_model is not self.model
        if (padded or self.model.banded) and not (is_traced(params) or isinstance(total[1], np.ndarray)):
            total = jax.device_get(total)
        total = self.unpadded(total) if padded else total
        return self.with_penalty(total, params), modes if self.model.random else None

    def with_penalty(self, total: Any, params: Any) -> Any:
        if self.penalty is None:
            return total
        on_device = isinstance(total[1], jax.Array) and not is_traced(total[1])
        return (_penalised_on_device if on_device else _penalised)(total, self.penalty, params)

    def unpadded(self, total: Any) -> Any:
        value, gradient = total[0], total[1][self.real]
        if not isinstance(total, Evaluation):
            return value, gradient
        (dense, band), size = total.information, self.model.band_size
        kept = self.real[size:] - self.padded_model.band_size
        band = band and Band(band.diagonal[:size], band.off_diagonal[: size - 1], band.border[:size, kept])
        return Evaluation(value, gradient, Information(dense.take(kept, 0).take(kept, 1), band))

    def _by_knots(self, knots: Knots, params: np.ndarray, modes: Any) -> tuple[Evaluation, Any]:
        """The information is exact along the knots and the other parameters, and across to the departures.

        Among the departures it is that of the rows at their modes. The gradient is exact, and so is the optimum.
        """
        size, padded = self.model.band_size, self.padded_model
        directions = knots.to_parameters(np.eye(self.model.size, self.model.size - size, -size))
        exact = self.padded(directions[:, :0] if self.model.differenced else directions).T
        shapes: Any = (), padded.size, exact.shape, padded.cutpoints, padded.cutpoints - 1
        empty = Products(*map(np.zeros, shapes))
        constants = self.padded(params), np.ascontiguousarray(exact), self.effort
        total, modes = self.source.fold(_PRODUCTS, padded, empty, constants, modes or self.source.zero_modes)
        total = jax.device_get(total)
        products = total.products.T[self.real]
        if self.model.differenced and np.isfinite(total.value):
            changes = replace(self, penalty=None)._changes(params, total.gradient[self.real], modes)
            products = products_by_differences(changes, directions.T, np.full(directions.shape[1], BLIND_STEP)).T
        elif self.model.differenced:
            products = np.zeros_like(directions)

        border, dense = np.split(knots.pull_back(products), [size])
        off_diagonal = np.where(np.diff(knots.between) == 1, total.off_diagonal[knots.between[:-1]], 0)
        information = Information((dense + dense.T) / 2, Band(total.diagonal[knots.between], off_diagonal, border))
        value, gradient, (dense, band) = self.with_penalty(
            Evaluation(total.value, total.gradient[self.real], information), params
        )
        return Evaluation(value, gradient, Information(dense, band._replace(knots=knots))), modes


@lru_cache(maxsize=2)
def _no_evaluation(size: int, band: int, dtype: Any) -> Evaluation:
    information = Information(np.zeros((size - band,) * 2, dtype), Band.zeros(band, size - band, dtype))
    return Evaluation(np.zeros((), dtype), np.zeros(size, dtype), information)


def _add_batch(model: Model, total: Any, constants: Any, batch: Batch, modes: Modes | None) -> tuple[Any, Modes | None]:
    """`total` is an `Evaluation`, or only its value and gradient. The compiler then drops the Hessian."""
    (params, effort), batch, whole = constants, batch.with_varying(model.varying), isinstance(total, Evaluation)
    if modes is None:
        evaluation = evaluate_fixed(model, params, batch)
    else:
        evaluation, modes = evaluate_marginal(model, params, batch, modes.values, effort, with_hessian=whole)
    return add_trees(total, evaluation if whole else (evaluation.value, evaluation.gradient)), modes


def _add_at_points(model: Model, total: Any, points: Any, batch: Batch, _: None) -> tuple[Any, None]:
    return add_trees(total, jax.vmap(lambda params: evaluate_fixed(model, params, batch)[:2])(points)), None


def _add_products(model: Model, total: Products, constants: Any, batch: Batch, modes: Modes) -> tuple[Products, Modes]:
    params, directions, effort = constants
    products, modes = marginal_products(model, params, directions, batch, modes.values, effort)
    return add_trees(total, products), modes


def _penalised(total: Any, penalty: Penalty, params: Any) -> Any:
    term = penalty.evaluate(params if is_traced(params) else np.asarray(params))
    return add_trees(total, term if isinstance(total, Evaluation) else (term.value, term.gradient))


_EVALUATION, _AT_POINTS, _PRODUCTS = Pass(_add_batch), Pass(_add_at_points), Pass(_add_products)
_penalised_on_device = compiled(_penalised)
