"""What `estimate` compiles: standardise, climb, and attach the derivatives of the optimum."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.fitting.rough import ROUGH_STEPS, SAMPLE_SHARE, discount_outliers, rival_starts
from jaxordinal.kernels.arrays import matmul
from jaxordinal.kernels.slots import sum_into
from jaxordinal.likelihood.derivatives import Batch, losses, ordered_rows, predictors
from jaxordinal.likelihood.elimination import Groups
from jaxordinal.likelihood.laplace import Effects, Modes, differentiable_marginal, find_modes, row_inputs
from jaxordinal.likelihood.sums import Chunk, quadratic, scan_chunks
from jaxordinal.model.model import Model
from jaxordinal.model.penalty import Ridge, penalty_matrix
from jaxordinal.model.scaling import Basis, Parameters, Scaling
from jaxordinal.optim.batching import in_small_batches
from jaxordinal.optim.implicit import implicit_solution
from jaxordinal.optim.information import Evaluation, Information, factorize
from jaxordinal.optim.loops import minimize_traced
from jaxordinal.optim.newton import NewtonState, NewtonStatus
from jaxordinal.sources.arrays import Observations
from jaxordinal.sources.packing import SMALL_DATA, chunk_rows

_CACHED_ROWS = 2**14
_SAMPLED_ROWS = 2**18  # from here, a start from a sample saves more than it takes to compile


class Solution(NamedTuple):
    parameters: Parameters
    modes: tuple[Array, ...]
    loglik: Array
    converged: Array
    valid: Array
    steps: Array


class _Data(NamedTuple):
    """All that the optimum is a function of, in internal columns."""

    rows: Batch
    groups: Groups | None
    penalty: Array
    modes: Effects = ()


@dataclass(frozen=True)
class Solver:
    """The static side of a fit. `axes` are those of the mesh over whose devices the rows are split."""

    model: Model
    num_groups: int
    max_steps: int
    axes: tuple[Any, ...]

    def solve(self, given: Observations, ridge: Ridge) -> Solution:
        model = self.model
        fixed_given, fixed_ridge = jax.lax.stop_gradient((given, ridge))
        climb = in_small_batches(self._climb, max(_CACHED_ROWS // len(given.x), 1))
        params, converged, steps = climb(self._prepared(fixed_given, fixed_ridge)[0])

        # A failed fit has no derivative. Its NaN must not reach what it shares with the rest of a batch.
        data, scaling = self._prepared(*_moving_if(converged, (given, ridge)))
        rows, absent = data.rows, data.rows.weights == 0
        if given.weights is not None:  # absent rows stay where they are sound, for derivatives in their weights
            unsound = ~jnp.isfinite(losses(model, rows, predictors(model, model.unpack(params), rows)))
            data = data._replace(rows=rows._replace(y=jnp.where(absent & unsound, 0, rows.y)))
        if data.groups is not None:
            inputs = row_inputs(model, model.unpack(params), data.rows, data.groups)
            data = data._replace(modes=find_modes(model, inputs, data.rows, data.groups, self._zero_modes(data)))
        params = implicit_solution(self._gradient, self._newton_step, params, data)

        loss, effects = self._loss(params, data)
        coefficients = model.unpack(params)
        modes = tuple(matmul(root, u).T for root, u in zip(scaling.roots(coefficients), effects, strict=True))
        crossings = self._total((~(ordered_rows(model, coefficients, rows) | absent)).sum())
        user, modes, loglik = _moving_if(converged, (scaling.to_user(coefficients), modes, -loss))
        return Solution(user, modes, loglik, converged, jnp.isfinite(loss) & (crossings == 0), steps)

    def _total(self, sums: Any) -> Any:
        return jax.lax.psum(sums, self.axes) if self.axes else sums

    def _prepared(self, given: Observations, ridge: Ridge) -> tuple[_Data, Scaling]:
        """The rows with centred and scaled columns, and the way back."""
        model = self.model
        rows, groups = given.as_rows(model, self.num_groups, given.dtype())
        share = rows.weights / self._total(rows.weights.sum())

        def mean(values: Array) -> Array:
            return self._total(matmul(values, share))

        x = jnp.concatenate([rows.varying, rows.shared])
        centre, shift = jax.lax.stop_gradient((mean(x), mean(rows.offset)))
        centred = x - centre[:, None]
        variance = mean(centred**2) - mean(centred) ** 2
        varies = variance > (16 * jnp.finfo(x.dtype).eps * centre) ** 2
        deviation = jnp.sqrt(jnp.where(varies, variance, 1))
        spread = jax.lax.stop_gradient(deviation)
        deviation = deviation if ridge.standardize else jnp.ones_like(spread)
        x = jnp.where(varies[:, None], centred / spread[:, None], 0)
        rows = rows._replace(offset=rows.offset - shift, varying=x[: model.varying], shared=x[model.varying :])

        random: tuple[Basis, ...] = ()
        if groups is not None:
            size = jax.lax.stop_gradient(jnp.sqrt(mean(groups.z[0] ** 2)))
            groups, random = groups._replace(z=(groups.z[0] / size[:, None],)), (Basis(0 * size, size),)
        ridge = jax.tree.map(lambda strength: jnp.where(strength < 0, jnp.nan, strength), ridge)
        scaling = Scaling(Basis(centre, spread), Basis(centre[:0], spread[:0]), random, shift)
        return _Data(rows, groups, penalty_matrix(model, ridge, deviation / spread)), scaling

    def _climb(self, data: _Data) -> tuple[Array, Array, Array]:
        """The parameters, whether they are a strict minimum, and the number of steps."""
        model, rows = self.model, data.rows
        # An absent row may cross, and 0 times NaN is NaN. Category 0 cannot cross.
        data = data._replace(rows=rows._replace(y=jnp.where(rows.weights == 0, 0, rows.y)))
        start = model.start(model.family.null_thresholds(model.link, self._counts(rows)))
        sample = data
        if len(rows.y) >= _SAMPLED_ROWS and data.groups is None:
            rows = jax.tree.map(lambda array: array[..., :: SAMPLE_SHARE + 1], data.rows)  # odd: tables repeat evenly
            sample = data._replace(rows=rows._replace(weights=(SAMPLE_SHARE + 1) * rows.weights))
            rough, state, _ = self._descend(sample, start, ROUGH_STEPS)
            # With cutpoint-specific slopes, a row outside the sample may be impossible there.
            sound = jnp.isfinite(self._loss(rough, data)[0]) if model.varying else True
            start = jnp.where((state.status == NewtonStatus.CONVERGED) & sound, rough, start)
        if model.link.log_concave:
            params, state, steps = self._descend(data, start, self.max_steps)
        else:
            rows = sample.rows
            weights = discount_outliers(jnp.concatenate([rows.varying, rows.shared]), rows.weights)
            robust = self._descend(data._replace(rows=rows._replace(weights=weights)), start, 2 * ROUGH_STEPS)[1].anchor
            starts = jnp.stack([start, *rival_starts(robust)])
            ends = jax.lax.map(partial(self._descend, data, max_steps=self.max_steps), starts)
            params, state, steps = jax.tree.map(lambda each: each[jnp.argmin(ends[1].value)], ends)
        return params, (state.status == NewtonStatus.CONVERGED) & (state.damping == 0), steps

    def _counts(self, rows: Batch) -> Array:
        return self._total(sum_into(rows.weights, rows.y, self.model.cutpoints + 1))

    def _descend(self, data: _Data, start: Array, max_steps: int) -> tuple[Array, NewtonState, Array]:
        return minimize_traced(partial(self._evaluate, self._chunks(data), data.penalty), start, max_steps)

    def _evaluate(self, chunks: Chunk, penalty: Array, params: Array) -> Evaluation:
        return self._total(scan_chunks(self.model, params, chunks, penalty / self._total(1)))

    def _loss(self, params: Array, data: _Data) -> tuple[Array, Effects]:
        """The negative log-likelihood at the optimum, and the modes."""
        if data.groups is None:
            return self._evaluate(self._chunks(data), jnp.zeros_like(data.penalty), params).value, ()
        inputs = row_inputs(self.model, self.model.unpack(params), data.rows, data.groups)
        return differentiable_marginal(self.model, inputs, data.rows, data.groups, data.modes)

    def _gradient(self, params: Array, data: _Data) -> Array:
        if data.groups is None:
            return self._evaluate(self._chunks(data), data.penalty, params).gradient
        penalty = quadratic(data.penalty, params)
        return jax.grad(self._loss, has_aux=True)(params, data)[0] + penalty.gradient

    def _newton_step(self, params: Array, data: _Data, gradient: Array) -> Array:
        if data.groups is None:
            information = self._evaluate(self._chunks(data), data.penalty, params).information
        else:
            information = Information(jax.jacfwd(self._gradient)(params, data))
        return factorize(information).solve(gradient)

    def _zero_modes(self, data: _Data) -> Effects:
        return (jnp.zeros((self.model.random[0][0], self.num_groups), data.penalty.dtype),)

    def _chunks(self, data: _Data) -> Chunk:
        if data.groups is None:
            return Chunk(self._in_chunks(data.rows))
        whole = Chunk(data.rows, data.groups, Modes(self._zero_modes(data), ()))
        return jax.tree.map(lambda array: array[None], whole)

    def _in_chunks(self, rows: Batch) -> Batch:
        n_rows = len(rows.y)
        count = -(-n_rows // chunk_rows(self.model, max(n_rows, 2 * SMALL_DATA)))
        size = -(-n_rows // count)

        def split(array: Array) -> Array:
            padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count * size - n_rows)])
            return jnp.moveaxis(padded.reshape(*array.shape[:-1], count, size), -2, 0)

        return jax.tree.map(split, rows)


def _moving_if(condition: Array, tree: Any) -> Any:
    """The same values, with derivatives of exactly 0 unless the condition holds."""
    return jax.tree.map(lambda leaf: jnp.where(condition, leaf, jax.lax.stop_gradient(leaf)), tree)
