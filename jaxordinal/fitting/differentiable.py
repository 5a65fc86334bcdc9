"""What `estimate` compiles: the engine's fit, and the derivatives of its optimum.

The search itself is never differentiated. Its end satisfies gradient(params, data) = 0, and that
equation alone gives the derivatives.
"""

from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.fitting.maximize import find_maximum
from jaxordinal.fitting.standardizing import internal_penalty
from jaxordinal.fitting.status import Status
from jaxordinal.fitting.task import Task
from jaxordinal.kernels.arrays import matmul
from jaxordinal.likelihood.derivatives import losses
from jaxordinal.likelihood.laplace import Effects, differentiable_marginal, find_modes, row_inputs
from jaxordinal.likelihood.objective import Objective
from jaxordinal.model.batch import Batch
from jaxordinal.model.model import Model
from jaxordinal.model.penalty import Penalty, Ridge
from jaxordinal.model.predictors import ordered_rows, touched_predictors
from jaxordinal.model.scaling import Parameters, Scaling
from jaxordinal.optim.implicit import implicit_solution
from jaxordinal.optim.information import Information, factorize
from jaxordinal.optim.mapping import mapped_few_at_a_time, most_mapped
from jaxordinal.runtime.tuning import Tuning
from jaxordinal.sources.arrays import Arrays, Observations, as_batch
from jaxordinal.sources.source import add_trees
from jaxordinal.sources.stacked import Stacked


class TracedFit(NamedTuple):
    """The fields of an `Estimate`, with the parameters in the model's order."""

    parameters: Parameters
    modes: tuple[Array, ...]
    loglik: Array
    status: Array
    valid: Array
    steps: Array


class _Found(NamedTuple):
    """What is kept of the engine's solution. `value` includes the penalty."""

    params: Array
    scaling: Scaling
    value: Array
    modes: Effects
    status: Array
    steps: Array


class _Data(NamedTuple):
    """All that the optimum is a function of, in internal units."""

    source: Stacked
    penalty: Penalty | None
    modes: Effects


@dataclass(frozen=True)
class Estimator:
    """The static side of a traced fit. `axes` are those of the mesh over whose devices the rows are split."""

    model: Model
    num_groups: int
    max_steps: int
    tuning: Tuning
    axes: tuple[Any, ...]

    def fit(self, given: Observations, ridge: Ridge | None) -> TracedFit:
        model = self.model
        search = mapped_few_at_a_time(self._search, most_mapped(self.tuning, len(given.x), model.size))
        found: _Found = search(*jax.lax.stop_gradient((given, ridge)))
        converged, scaling = found.status == Status.CONVERGED.value, found.scaling

        # A failed fit has no derivative. Its NaN must not reach what it shares with the other fits of a `vmap`.
        data = self._data(_moving_if(converged, given), _moving_if(converged, ridge), found)
        params = implicit_solution(self._gradient, self._newton_step, found.params, data)
        loss, effects = self._loss(params, data)
        penalty = 0 if data.penalty is None else jax.lax.stop_gradient(data.penalty.evaluate(found.params).value)
        loss = _already_known(found.value - penalty, loss)

        coefficients = model.unpack(params)
        modes = tuple(matmul(root, u).T for root, u in zip(scaling.roots(coefficients), effects, strict=True))
        parameters, modes, loglik = _moving_if(converged, (scaling.to_user(coefficients), modes, -loss))

        def crossings(part: Any) -> Array:
            return (~ordered_rows(model, parameters.coefficients(), as_batch(part)) & (part.weights != 0)).sum()

        valid = jnp.isfinite(loss) & (self._rows(given).reduce(crossings, add_trees) == 0)
        return TracedFit(parameters, modes, loglik, found.status, valid, found.steps)

    def _rows(self, given: Observations, *, keep_absent: bool = False) -> Arrays:
        return Arrays(given, self.model, self.num_groups, self.tuning, self.axes, keep_absent)

    def _search(self, given: Observations, ridge: Ridge | None) -> _Found:
        solution, _ = find_maximum(Task(self.model, self._rows(given), ridge or Ridge(), self.max_steps))
        minimum = solution.minimum
        modes = tuple(stacked[0] for stacked in minimum.warm.values) if self.model.random else ()
        return _Found(minimum.params, solution.scaling, minimum.state.value, modes, solution.status, minimum.steps)

    def _data(self, given: Observations, ridge: Ridge | None, found: _Found) -> _Data:
        """Where nothing is differentiated, the compiler drops all of this but the modes and the penalty."""
        model, rows = self.model, self._rows(given, keep_absent=True)
        source, coefficients = rows.stacked(model, found.scaling), model.unpack(found.params)

        def possible(batch: Batch) -> Batch:
            """An absent row keeps its response, for the derivative in its weight, unless the curves cross there."""
            impossible = ~jnp.isfinite(losses(model, batch, touched_predictors(model, coefficients, batch)))
            return batch._replace(y=jnp.where((batch.weights == 0) & impossible, 0, batch.y))

        if given.weights is not None:
            source = replace(source, batches=jax.vmap(possible)(source.batches))
        penalty = None if ridge is None else internal_penalty(ridge, model, rows, found.scaling)
        modes = found.modes
        if model.random:  # Those that were found are from before the last step.
            batch = _only_batch(source)
            modes = find_modes(model, row_inputs(model, coefficients, batch), batch, modes)
        return _Data(source, penalty, modes)

    def _loss(self, params: Array, data: _Data) -> tuple[Array, Effects]:
        """The negative log-likelihood, and the modes."""
        if not self.model.random:
            return Objective(self.model, data.source).value_and_gradient(params)[0][0], ()
        batch = _only_batch(data.source)
        inputs = row_inputs(self.model, self.model.unpack(params), batch)
        return differentiable_marginal(self.model, inputs, batch, data.modes)

    def _gradient(self, params: Array, data: _Data) -> Array:
        if not self.model.random:
            return Objective(self.model, data.source, data.penalty).value_and_gradient(params)[0][1]
        gradient = jax.grad(self._loss, has_aux=True)(params, data)[0]
        return gradient if data.penalty is None else gradient + data.penalty.evaluate(params).gradient

    def _newton_step(self, params: Array, data: _Data, gradient: Array) -> Array:
        if self.model.random:
            information = Information(jax.jacfwd(self._gradient)(params, data))
        else:
            information = Objective(self.model, data.source, data.penalty)(params)[0].information
        # A threshold in a wide gap has no curvature at all. One rounding error of it keeps the solve finite.
        rounding = jnp.finfo(params.dtype).eps * jax.lax.stop_gradient(information.diagonal().max())
        return factorize(information.shifted(jnp.where(self.model.threshold_mask, rounding, 0))).solve(gradient)


def _only_batch(source: Stacked) -> Batch:
    return jax.tree.map(itemgetter(0), source.batches)


def _moving_if(condition: Array, tree: Any) -> Any:
    """The same values, with derivatives of exactly 0 unless the condition holds."""
    return jax.tree.map(lambda leaf: jnp.where(condition, leaf, jax.lax.stop_gradient(leaf)), tree)


@jax.custom_jvp
def _already_known(value: Array, recomputed: Array) -> Array:
    """`value`, with the derivatives of another way to compute it, which then runs only if they are wanted."""
    return value


@_already_known.defjvp
def _already_known_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _already_known(*primals), tangents[1]
