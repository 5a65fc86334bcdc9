"""The marginal likelihood of a chunk of whole groups, by Laplace's method or adaptive quadrature.

The effects are spherical, b = L u with u ~ N(0, I). Derivatives pass through the equation that
defines the conditional mode, by its Lagrangian, and never through the search for it.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxordinal.estimation.elimination import Elimination, Groups, backward, pick, sum_by
from jaxordinal.estimation.layout import Layout
from jaxordinal.estimation.rows import Rows, losses, predictors
from jaxordinal.kernels.arrays import matmul
from jaxordinal.optim.information import Evaluation, Information
from jaxordinal.optim.loops import Point, minimize_traced
from jaxordinal.optim.newton import Status

Effects = tuple[Array, ...]  # (d, groups) for each factor
_MODE_STEPS = 200


class Modes(NamedTuple):
    """The conditional modes of u, and their conditional covariances (d, d, groups)."""

    values: Effects
    covariances: Effects


class _Joint:
    """The negative log joint density of the responses and the effects, at given parameters."""

    def __init__(self, layout: Layout, params: Array, rows: Rows, groups: Groups) -> None:
        coefficients = layout.unpack(params)
        self._layout, self._rows, self._groups = layout, rows, groups
        self._fixed = predictors(layout, coefficients, rows)
        self._loadings = [
            (root[:, :, None] * z[:, None]).sum(0)
            for root, z in zip(coefficients.roots, groups.z, strict=True)
        ]

    def _shift(self, effects: Effects) -> Array:
        terms = zip(self._loadings, effects, self._groups.index, strict=True)
        return sum((loading * pick(u, index)).sum(0) for loading, u, index in terms)

    def _losses(self, shift: Array) -> Array:
        return losses(self._layout, self._fixed._replace(location=self._fixed.location + shift), self._rows)

    def expand(self, effects: Effects) -> tuple[Array, Effects, Array]:
        """The value, the gradient in the effects, and each row's share of the Hessian."""
        shift = self._shift(effects)
        ones = jnp.ones_like(shift)
        (loss, slope), (_, curvature) = jax.jvp(
            lambda at: jax.jvp(self._losses, (at,), (ones,)), (shift,), (ones,)
        )
        terms = zip(self._loadings, effects, self._groups.index, strict=True)
        gradient = tuple(u + sum_by(loading * slope[None], index, u.shape[1]) for loading, u, index in terms)
        loadings = jnp.concatenate(self._loadings)
        blocks = curvature[None, None] * loadings[:, None] * loadings[None]
        return loss.sum() + sum((u * u).sum() for u in effects) / 2, gradient, blocks

    def integrate(self, modes: Array, hessian: Elimination) -> Array:
        """What replaces the value at the mode under Gauss-Hermite quadrature, for one factor."""
        (steps,), (index,) = hessian.steps, self._groups.index
        roots = jnp.sqrt(jnp.stack([pivot for pivot, _ in steps]))

        def log_term(node: Array, log_weight: Array) -> Array:
            u = modes + backward(steps, roots * node[:, None], None)
            by_group = sum_by(self._losses(self._shift((u,))), index, u.shape[1])
            return log_weight - by_group - (u * u).sum(0) / 2

        nodes, log_weights = (
            part.astype(modes.dtype) for part in _hermite_rule(self._layout.nodes, len(modes))
        )
        return -jax.nn.logsumexp(jax.vmap(log_term)(nodes, log_weights), axis=0).sum()


def evaluate_marginal(
    layout: Layout, params: Array, rows: Rows, groups: Groups, start: Effects
) -> tuple[Evaluation, Modes]:
    """The negative marginal log-likelihood with its exact gradient and Hessian, and the modes."""
    priors = tuple(
        jnp.broadcast_to(jnp.eye(len(u), dtype=u.dtype)[..., None], (len(u), *u.shape)) for u in start
    )
    joint = _Joint(layout, params, rows, groups)
    modes, found = _find_modes(joint, priors, groups, start)

    def objective_and_condition(params: Array, effects: Effects) -> tuple[Array, Effects]:
        joint = _Joint(layout, params, rows, groups)
        value, condition, blocks = joint.expand(effects)
        hessian = Elimination(blocks, priors, groups)
        if layout.nodes > 1:
            value = joint.integrate(effects[0], hessian)
        return value + hessian.log_det / 2, condition

    blocks = joint.expand(modes)[2]
    solve = Elimination(blocks, priors, groups).solve
    value, gradient, hessian = _through_root(objective_and_condition, solve, params, modes)
    lower_parts = jax.grad(lambda priors: Elimination(blocks, priors, groups).log_det)(priors)
    covariances = tuple((part + part.swapaxes(0, 1)) / 2 for part in lower_parts)
    evaluation = Evaluation(jnp.where(found, value, jnp.nan), gradient, Information(hessian))
    return evaluation, Modes(tuple(jnp.where(found, u, 0) for u in modes), covariances)


def _find_modes(joint: _Joint, priors: Effects, groups: Groups, start: Effects) -> tuple[Effects, Array]:
    flat, split = ravel_pytree(start)

    def evaluate(flat: Array) -> Point:
        value, gradient, blocks = joint.expand(split(flat))
        return value, ravel_pytree(gradient)[0], Elimination(blocks, priors, groups)

    # The step after the last test squares the error, which leaves it near rounding.
    flat, state, _ = minimize_traced(evaluate, flat, _MODE_STEPS, float(jnp.finfo(flat.dtype).eps) ** 0.35)
    return split(flat), state.status == Status.CONVERGED


def _through_root(
    function: Callable[[Array, Effects], tuple[Array, Effects]],
    solve: Callable[[Effects], Effects],
    params: Array,
    root: Effects,
) -> tuple[Array, Array, Array]:
    """The value, gradient and Hessian of f(params, u) along condition(params, u) = 0.

    `function` returns (f, condition), and `solve` inverts the condition's symmetric Jacobian in u.
    """

    def against(vector: Effects) -> Effects:
        return tuple(-part for part in solve(vector))

    multipliers = against(jax.grad(lambda u: function(params, u)[0])(root))

    def lagrangian(params: Array, u: Effects) -> Array:
        value, condition = function(params, u)
        return value + sum((a * b).sum() for a, b in zip(multipliers, condition, strict=True))

    (value, (gradient, _)), second = jax.linearize(jax.value_and_grad(lagrangian, (0, 1)), params, root)
    _, condition_change = jax.linearize(lambda params: function(params, root)[1], params)

    def column(unit: Array) -> tuple[Array, Array, Array]:
        drift = against(condition_change(unit))
        direct, indirect = second(unit, drift)[1]
        return direct, ravel_pytree(indirect)[0], ravel_pytree(drift)[0]

    direct, indirect, drift = jax.lax.map(column, jnp.eye(len(params), dtype=params.dtype))
    hessian = direct + matmul(indirect, drift.T)
    return value, gradient, (hessian + hessian.T) / 2


def _hermite_rule(count: int, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes, and the logs of their weights against (2 pi)^(-d/2) du, for a standard normal shape."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    log_weights = np.log(weights / weights.sum()) + nodes**2 / 2
    choices = np.array(list(itertools.product(range(count), repeat=dimension)))
    return nodes[choices], log_weights[choices].sum(1)
