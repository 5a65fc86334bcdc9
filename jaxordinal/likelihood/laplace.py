"""The marginal likelihood of a batch of whole groups, by Laplace's method or adaptive quadrature.

The effects are spherical, b = L u with u ~ N(0, I). Derivatives pass through the equation that
defines the conditional mode, by its Lagrangian, and never through the search for it.

A group's likelihood is the integral of exp(-h(u)) / (2 pi)^(d/2), where h(u) is its rows' loss plus u'u / 2.
Let h have its minimum at the mode m, with the Hessian H = R'R there. Laplace's approximation is

    -log likelihood = h(m) + log det H / 2.

Adaptive quadrature takes the nodes t and weights w of the Gauss-Hermite rule for a standard normal, and

    -log likelihood = -log sum of w exp(t't / 2 - h(m + R^-1 t)) + log det H / 2,

which with one node is Laplace's (Liu and Pierce, Biometrika, 1994).
"""

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from scipy.special import roots_legendre

from jaxordinal.kernels.families import Predictors
from jaxordinal.kernels.tails import LOG_SQRT_TWO_PI
from jaxordinal.likelihood.derivatives import losses, row_derivatives, to_second_order
from jaxordinal.likelihood.elimination import Elimination, backward, pick, sum_by
from jaxordinal.likelihood.fixed import band_sums
from jaxordinal.model.batch import Batch, Modes
from jaxordinal.model.model import MOST_HERMITE_NODES, Coefficients, Model
from jaxordinal.model.predictors import loadings, touched_predictors
from jaxordinal.optim.implicit import AlongSolution, implicit_solution
from jaxordinal.optim.information import Evaluation, Information
from jaxordinal.optim.loops import Point, minimize_structured

Effects = tuple[Array, ...]  # (d, groups) for each factor.
Inputs = tuple[Predictors, list[Array]]  # Each row's fixed predictors, and its L'z for each factor.
_MODE_STEPS = 200
_TAIL_RISE = 32.0  # exp(-32) is lost in the rounding of the integral.
_TAIL_BISECTIONS = 20


class Products(NamedTuple):
    """What stands in for an `Evaluation` of a model with knots.

    Attributes:
        products: the exact Hessian times some directions, a row for each.
        diagonal, off_diagonal: the thresholds' information with the effects held at their modes.
    """

    value: Any
    gradient: Any
    products: Any
    diagonal: Any
    off_diagonal: Any


def row_inputs(model: Model, coefficients: Coefficients, batch: Batch) -> Inputs:
    """All that the parameters mean to each row."""
    return touched_predictors(model, coefficients, batch), loadings(coefficients, batch)


class _Joint:
    """The negative log joint density of the responses and the effects, at given inputs.

    With `stored`, each row's derivatives are kept, for a Hessian along many directions.
    """

    def __init__(self, model: Model, inputs: Inputs, batch: Batch, *, stored: bool = False) -> None:
        assert batch.groups is not None
        self._model, self._batch, self.groups = model, batch, batch.groups
        self._losses = partial(losses, model, batch)
        self._apply: Any = to_second_order if stored else operator.call
        self._fixed, self._loadings = inputs

    def _point(self, effects: Effects) -> Predictors:
        terms = zip(self._loadings, effects, self.groups.of_row, strict=True)
        shift = sum((loading * pick(u, index)).sum(0) for loading, u, index in terms)
        return self._fixed._replace(location=self._fixed.location + shift)

    def expand(self, effects: Effects) -> tuple[Array, Effects, Array]:
        """The value, the gradient in the effects, and each row's share of the Hessian."""
        point, first = self._point(effects), _along_location(self._losses)
        loss, slope, curvature = (self._apply(f, point) for f in (self._losses, first, _along_location(first)))
        terms = zip(self._loadings, effects, self.groups.of_row, strict=True)
        gradient = tuple(u + sum_by(loading * slope[None], index, u.shape[1]) for loading, u, index in terms)
        loadings = jnp.concatenate(self._loadings)
        blocks = curvature[None, None] * loadings[:, None] * loadings[None]
        return loss.sum() + sum((u * u).sum() for u in effects) / 2, gradient, blocks

    def threshold_band(self, effects: Effects) -> tuple[Array, Array]:
        return band_sums(self._model, self._batch, row_derivatives(self._losses, self._point(effects)))[1:]

    def hessian(self, effects: Effects) -> Elimination:
        return Elimination(self.expand(effects)[2], _priors(effects), self.groups)

    def marginal(self, modes: Effects) -> tuple[Array, Effects]:
        """The negative marginal log-likelihood, and the gradient that vanishes at the modes."""
        value, condition, blocks = self.expand(modes)
        if self._model.nodes > MOST_HERMITE_NODES:
            return self._integrate_between_tails(modes[0]), condition
        hessian = Elimination(blocks, _priors(modes), self.groups)
        if self._model.nodes > 1:
            value = self._integrate(modes[0], hessian)
        return value + hessian.log_det / 2, condition

    def find_modes(self, start: Effects) -> tuple[Effects, Array]:
        """The modes, and whether they were found."""
        flat, split = ravel_pytree(start)

        def evaluate(flat: Array) -> Point:
            value, gradient, blocks = self.expand(split(flat))
            return value, ravel_pytree(gradient)[0], Elimination(blocks, _priors(start), self.groups)

        # The step after the last test squares the error, which leaves it near rounding.
        flat, found = minimize_structured(evaluate, flat, _MODE_STEPS, float(jnp.finfo(flat.dtype).eps) ** 0.35)
        return split(flat), found

    def _integrate(self, modes: Array, hessian: Elimination) -> Array:
        """What replaces the value at the mode under Gauss-Hermite quadrature, for one factor."""
        (steps,) = hessian.steps
        roots = jnp.sqrt(jnp.stack([pivot for pivot, _ in steps]))

        def log_term(node: Array, log_weight: Array) -> Array:
            return log_weight - self._by_group(modes + backward(steps, roots * node[:, None], None))

        nodes, log_weights = (jnp.asarray(part, modes.dtype) for part in _hermite_rule(self._model.nodes, len(modes)))
        return -jax.nn.logsumexp(jax.vmap(log_term)(nodes, log_weights), axis=0).sum()

    def _integrate_between_tails(self, modes: Array) -> Array:
        """The negative marginal log-likelihood for one effect, by the Gauss-Legendre rule.

        It spans the interval outside which the integrand is negligible. Any cliff of a log-concave
        integrand lies next to an end of that, where these nodes crowd. The rule is exact to rounding,
        so its ends are held constant in derivatives.
        """
        fixed = _Joint(self._model, *jax.lax.stop_gradient(((self._fixed, self._loadings), self._batch)))
        lower, upper = fixed._tails(jax.lax.stop_gradient(modes))
        nodes, weights = (jnp.asarray(part, modes.dtype) for part in roots_legendre(self._model.nodes))

        def log_term(node: Array, weight: Array) -> Array:
            return jnp.log(weight) - self._by_group((upper + lower + node * (upper - lower)) / 2)

        log_sums = jax.nn.logsumexp(jax.vmap(log_term)(nodes, weights), axis=0)
        return -(log_sums + jnp.log((upper - lower)[0] / 2) - LOG_SQRT_TWO_PI).sum()

    def _tails(self, modes: Array) -> Array:
        """Below and above each mode, where h has risen by `_TAIL_RISE`. The prior alone does that within `farthest`."""
        level, farthest = self._by_group(modes)[None] + _TAIL_RISE, math.sqrt(2 * _TAIL_RISE)

        def end(side: Array) -> Array:
            def bisect(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
                near, far = bracket
                middle = jnp.sqrt(near * far)
                inside = self._by_group(modes + side * middle)[None] < level
                return jnp.where(inside, middle, near), jnp.where(inside, far, middle)

            bracket = jnp.full_like(modes, 1e-8), jnp.full_like(modes, farthest)
            return modes + side * jax.lax.fori_loop(0, _TAIL_BISECTIONS, bisect, bracket)[1]

        return jax.vmap(end)(jnp.array([-1, 1], modes.dtype))

    def _by_group(self, u: Array) -> Array:
        """h for each group of the only factor."""
        losses = self._apply(self._losses, self._point((u,)))
        return sum_by(losses, self.groups.of_row[0], u.shape[1]) + (u * u).sum(0) / 2


def evaluate_marginal(
    model: Model, params: Array, batch: Batch, start: Effects, *, with_hessian: bool
) -> tuple[Evaluation, Modes]:
    """The negative marginal log-likelihood with its exact gradient and Hessian, and the modes.

    Leaving the Hessian out, as zeros, saves most of the time to compile.
    """

    def inputs(params: Array) -> Inputs:
        return row_inputs(model, model.unpack(params), batch)

    along, modes, found = _at_modes(model, inputs, params, batch, start, stored=with_hessian)
    hessian = along.hessian() if with_hessian else jnp.zeros((len(params),) * 2, params.dtype)
    return Evaluation(jnp.where(found, along.value, jnp.nan), along.gradient, Information(hessian)), modes


def marginal_products(
    model: Model, params: Array, directions: Array, batch: Batch, start: Effects
) -> tuple[Products, Modes]:
    """As `evaluate_marginal`, at a cost that follows the directions and not the thresholds."""

    def inputs(params: Array) -> Inputs:
        return row_inputs(model, model.unpack(params), batch)

    along, modes, found = _at_modes(model, inputs, params, batch, start, stored=True)
    band = _Joint(model, inputs(params), batch).threshold_band(modes.values)
    return Products(
        jnp.where(found, along.value, jnp.nan), along.gradient, along.hessian_times(directions), *band
    ), modes


def marginal_sensitivities(model: Model, inputs: Inputs, batch: Batch, start: Effects) -> Inputs:
    """The gradient of the negative marginal log-likelihood in each row's inputs."""
    return _at_modes(model, lambda same: same, inputs, batch, start, stored=False)[0].gradient


def find_modes(model: Model, inputs: Inputs, batch: Batch, start: Effects) -> Effects:
    """The modes as constants, NaN if they were not found."""
    modes, found = _Joint(model, *jax.lax.stop_gradient((inputs, batch))).find_modes(start)
    return tuple(jnp.where(found, u, jnp.nan) for u in modes)


def differentiable_marginal(model: Model, inputs: Inputs, batch: Batch, modes: Effects) -> tuple[Array, Effects]:
    """The negative marginal log-likelihood and its `modes`, with derivatives of any order in all the data.

    It takes one grouping factor. `evaluate_marginal` is faster where only the parameters change.
    """
    modes = implicit_solution(
        lambda modes, data: _Joint(model, *data).expand(modes)[1],
        lambda modes, data, vector: _Joint(model, *data).hessian(modes).solve(vector),
        modes,
        (inputs, batch),
    )
    return _Joint(model, inputs, batch).marginal(modes)[0], modes


def _at_modes(
    model: Model,
    inputs: Callable[[Any], Inputs],
    point: Any,
    batch: Batch,
    start: Effects,
    *,
    stored: bool,
) -> tuple[AlongSolution, Modes, Array]:
    """The objective as a function of `point`, the modes, and whether they were found."""
    joint = _Joint(model, inputs(point), batch)
    modes, found = joint.find_modes(start)

    def marginal(point: Any, modes: Effects) -> tuple[Array, Effects]:
        return _Joint(model, inputs(point), batch, stored=stored).marginal(modes)

    blocks, priors = joint.expand(modes)[2], _priors(modes)
    along = AlongSolution(marginal, Elimination(blocks, priors, joint.groups).solve, point, modes)
    # The gradient of log det H in a diagonal block of H is that block of H^-1, the conditional covariance.
    lower_parts = jax.grad(lambda priors: Elimination(blocks, priors, joint.groups).log_det)(priors)
    covariances = tuple((part + part.swapaxes(0, 1)) / 2 for part in lower_parts)
    return along, Modes(tuple(jnp.where(found, u, 0) for u in modes), covariances), found


def _along_location(function: Callable[[Predictors], Array]) -> Callable[[Predictors], Array]:
    def derivative(point: Predictors) -> Array:
        ones = jnp.ones_like(point.location)
        return jax.jvp(lambda location: function(point._replace(location=location)), (point.location,), (ones,))[1]

    return derivative


def _priors(effects: Effects) -> Effects:
    return tuple(jnp.broadcast_to(jnp.eye(len(u), dtype=u.dtype)[..., None], (len(u), *u.shape)) for u in effects)


def _hermite_rule(count: int, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes, and the logs of their weights against (2 pi)^(-d/2) du, for a standard normal shape."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    log_weights = np.log(weights / weights.sum()) + nodes**2 / 2
    choices = np.array(list(itertools.product(range(count), repeat=dimension)))
    return nodes[choices], log_weights[choices].sum(1)
