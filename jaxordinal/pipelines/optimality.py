"""A traced optimum as a function of the data, through the equations that define it.

Let f be the penalised loss, and A the rows of the constraints that bind. With their multipliers m, the optimum solves

    gradient f(params, data) - A(data)' m = 0,        A(data) params = 0,

and the implicit function theorem differentiates that (Fiacco, Mathematical Programming, 1976). Under a lasso the
same holds among the parameters whose entries of 0 stay so, where the penalty is smooth.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.fitting.standardizing import internal_penalty, scale_means
from jaxordinal.fitting.traced_domain import TracedDomain
from jaxordinal.likelihood.derivatives import losses
from jaxordinal.likelihood.jeffreys import expected_information
from jaxordinal.likelihood.joint import Effects, row_inputs
from jaxordinal.likelihood.laplace import differentiable_marginal, find_modes
from jaxordinal.likelihood.objective import Objective
from jaxordinal.model.batch import Batch
from jaxordinal.model.blocks import Dense
from jaxordinal.model.model import Model
from jaxordinal.model.penalty import Penalty
from jaxordinal.model.predictors import touched_predictors
from jaxordinal.model.scaling import Scaling
from jaxordinal.model.shrinkage import Shrinkage
from jaxordinal.optim.active_set import Face
from jaxordinal.optim.implicit import implicit_solution, known_inverse
from jaxordinal.optim.information import Information, factorize
from jaxordinal.optim.norms import Norms
from jaxordinal.runtime.control import matmul
from jaxordinal.runtime.tuning import Tuning
from jaxordinal.sources.arrays import Arrays, Recomputed
from jaxordinal.sources.observations import Layout, Observations, as_batch
from jaxordinal.validity.domains import Box, Points

Unknowns = tuple[Array, Array]  # The parameters, and the multipliers.


@dataclass(frozen=True)
class Estimator:
    """The static side of a traced fit.

    Attributes:
        errors: the kind of covariance, or None for no errors.
        axes: those of the mesh over whose devices the rows are split.
    """

    model: Model
    layout: Layout
    errors: str | None
    max_steps: int
    tuning: Tuning
    axes: tuple[Any, ...]

    def rows(self, given: Observations, level_counts: Any = None) -> Arrays:
        rows = Arrays(given, self.model, self.layout, self.tuning, self.axes)
        return rows if level_counts is None else rows.without_empty_levels(level_counts)


class Inputs(NamedTuple):
    """All that an optimum is a function of."""

    given: Observations
    shrinkage: Shrinkage | None
    valid_on: Box | Points | None


class Found(NamedTuple):
    """What is kept of the engine's solution. It is constant.

    Attributes:
        level_counts: as in `Arrays`.
        inverse: of the information, if errors are wanted.
    """

    params: Array
    scaling: Scaling
    level_counts: Array | None
    modes: Effects
    face: Face | None
    inverse: Array | None
    converged: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AtOptimum:
    """The objective of some data, about the optimum that was found for them.

    Attributes:
        binding: A, with a row of zeros for each empty slot of the face.
    """

    estimator: Estimator = field(metadata={"static": True})
    found: Found
    given: Observations
    penalty: Penalty | None
    norms: Norms | None
    binding: Array | None

    @classmethod
    def of(cls, estimator: Estimator, found: Found, inputs: Inputs) -> "AtOptimum":
        model, (given, shrinkage, valid_on) = estimator.model, moving_if(found.converged, inputs)
        rows, binding = replace(estimator.rows(given, found.level_counts), keep_absent=True), None
        if found.face is not None:
            binding = TracedDomain.of(rows, valid_on).rows(model, found.scaling, found.face.labels)
            binding = jnp.pad(
                jnp.where(found.face.tight[:, None], binding, 0), ((0, 0), (0, model.size - len(binding)))
            )
        penalty, norms = internal_penalty(shrinkage or Shrinkage(), model, rows, found.scaling)
        optimum = cls(estimator, found, inputs.given, penalty, norms, binding)
        if not model.random:
            return optimum
        batch = optimum.whole_batch()[0]  # The search's modes are from before its last step.
        modes = find_modes(model, row_inputs(model, model.unpack(found.params), batch), batch, found.modes)
        return replace(optimum, found=found._replace(modes=modes))

    def params(self) -> Array:
        """Those that were found, with their derivatives in the data."""
        face, params = self.found.face, self.found.params
        return implicit_solution(
            _conditions, _newton_step, (params, params[:0] if face is None else face.multipliers), self
        )[0]

    @property
    def source(self) -> Recomputed:
        return replace(self.clustered_source, read=lambda given: (self._read(given)[0], None))

    @property
    def clustered_source(self) -> Recomputed:
        """Each batch has its rows' clusters as its state."""
        rows = self.estimator.rows(self.given)
        return Recomputed(rows, self.found.scaling, rows.n_batches(self.estimator.model), self._read)

    def whole_batch(self) -> tuple[Batch, Any]:
        return self._read(self.given)

    def loss(self, params: Array) -> tuple[Array, Effects]:
        """The negative log-likelihood, and the modes."""
        model = self.estimator.model
        if not model.random:
            return Objective(model, self.source).loss(params), ()
        batch = self.whole_batch()[0]
        return differentiable_marginal(model, row_inputs(model, model.unpack(params), batch), batch, self.found.modes)

    def gradient(self, params: Array) -> Array:
        if not self.estimator.model.random:
            gradient = self._objective.value_and_gradient(params)[0][1]
            return gradient if self.norms is None else gradient + jax.grad(self._smooth_norms)(params)
        gradient = jax.grad(self.loss, has_aux=True)(params)[0]
        return gradient if self.penalty is None else gradient + self.penalty.evaluate(params).gradient

    def information(self, params: Array) -> Information:
        if self.estimator.model.random or self.estimator.model.jeffreys:
            return Information(jax.jacfwd(self.gradient)(params))
        information = self._objective(params)[0].information
        if self.norms is None:
            return information
        return Information(information.matrix() + jax.hessian(self._smooth_norms)(params))

    def projected(self, vectors: Array) -> Array:
        """Along the last axis, onto the parameters that keep the lasso's entries of 0."""
        if self.norms is None:
            return vectors
        norms = jax.lax.stop_gradient(self.norms)
        return jnp.vectorize(
            lambda vector: norms.projected(vector, norms.zeros(self.found.params)), signature="(n)->(n)"
        )(vectors)

    def inverse_information(self, params: Array) -> Array | None:
        if (inverse := self.found.inverse) is None:
            return None
        jeffreys = self.estimator.model.jeffreys
        information = expected_information(self._objective, params) if jeffreys else self.information(params)
        return known_inverse(information.matrix() + self._drift(params), inverse)

    @property
    def _objective(self) -> Objective:
        return Objective(self.estimator.model, self.source, self.penalty)

    def _smooth_norms(self, params: Array) -> Array:
        assert self.norms is not None
        return self.norms.value(params, ~self.norms.zeros(self.found.params))

    def _drift(self, params: Array) -> Any:
        """How the information follows the scale columns' means, which the scaling holds still. Its value is 0.

        Moving those means by m multiplies the cuts by exp(m'gamma). That adds g m' + m g' to the Hessian, where the
        gradient g is not 0 if a constraint binds.
        """
        model = self.estimator.model
        if self.binding is None or not model.scale:
            return 0
        rows = replace(self.estimator.rows(moving_if(self.found.converged, self.given)), keep_absent=True)
        means = self.found.scaling.scale.slopes(jnp.eye(model.scale, dtype=params.dtype)) @ scale_means(rows)
        moves = jnp.zeros_like(params).at[model.positions.scale].set(means - jax.lax.stop_gradient(means))
        tilt = jnp.outer(self.gradient(params), moves)
        return tilt + tilt.T

    def _read(self, given: Observations) -> tuple[Batch, Any]:
        """An absent row keeps its values, for the derivative in its weight, unless it has no finite probability."""
        model, found = self.estimator.model, self.found
        # A failed fit's NaN must not reach what it shares with the other fits of a `vmap`.
        rows = self.estimator.rows(moving_if(found.converged, given), found.level_counts)
        problem = replace(rows, keep_absent=True).problem
        batch = as_batch(problem, found.scaling, keep_absent=True)
        if given.weights is not None:
            point = touched_predictors(model, model.unpack(found.params), batch)
            impossible = (batch.weights == 0) & ~jnp.isfinite(losses(model, batch, point))
            scale = Dense(jnp.where(impossible[None], 0, batch.scale.columns))
            batch = batch._replace(y=jnp.where(impossible, 0, batch.y), scale=scale)
        return batch, problem.clusters


def moving_if(condition: Array, tree: Any) -> Any:
    """The same values, with derivatives of exactly 0 unless the condition holds."""

    def guarded(leaf: Array) -> Array:
        moves = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.where(condition, leaf, jax.lax.stop_gradient(leaf)) if moves else leaf

    return jax.tree.map(guarded, tree)


def _conditions(unknowns: Unknowns, optimum: AtOptimum) -> Unknowns:
    (params, multipliers), binding = unknowns, optimum.binding
    gradient = optimum.gradient(params)
    if binding is not None:
        gradient, multipliers = gradient - matmul(multipliers, binding), -matmul(binding, optimum.projected(params))
    return optimum.projected(gradient), multipliers


def _newton_step(unknowns: Unknowns, optimum: AtOptimum, changes: Unknowns) -> Unknowns:
    """The inverse of the conditions' Jacobian times their changes."""
    params, binding, face = unknowns[0], optimum.binding, optimum.found.face
    information = optimum.information(params)
    # A threshold in a wide gap has no curvature at all. One rounding error of it keeps the solve finite.
    rounding = jnp.finfo(params.dtype).eps * jax.lax.stop_gradient(information.diagonal().max())
    information = information.shifted(jnp.where(optimum.estimator.model.threshold_mask, rounding, 0))
    if optimum.norms is not None:
        free, typical = optimum.projected(jnp.eye(len(params), dtype=params.dtype)), information.diagonal().mean()
        held = jnp.eye(len(params), dtype=params.dtype) - free
        information = Information(matmul(free, matmul(information.dense, free)) + typical * held)
    if binding is None or face is None:
        return factorize(information).solve(changes[0]), changes[1]
    binding = optimum.projected(binding)
    jacobian = jnp.block([[information.dense, -binding.T], [-binding, jnp.diag(~face.tight).astype(params.dtype)]])
    if optimum.norms is None:
        steps = jnp.linalg.solve(jacobian, jnp.concatenate(changes))
    else:  # Two constraints are one if they differ only in slopes that are tied.
        units = jnp.pad(jnp.full_like(params, typical**-0.5), (0, len(binding)), constant_values=typical**0.5)
        units = jnp.where(jnp.pad(face.tight, (len(params), 0), constant_values=True), units, 1)
        steps = units * matmul(jnp.linalg.pinv(jacobian * jnp.outer(units, units)), units * jnp.concatenate(changes))
    return steps[: len(params)], steps[len(params) :]
