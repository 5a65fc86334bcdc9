"""Quadrature by the Gauss-Legendre rule, for one effect whose integrand may have a cliff.

The rule spans the interval outside which the integrand is negligible. Any cliff of a log-concave integrand lies next
to an end of that, where these nodes crowd. The rule is exact to rounding, so its ends are held constant in derivatives.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from scipy.special import roots_legendre

from jaxordinal.kernels.slots import sum_by
from jaxordinal.kernels.tails import LOG_SQRT_TWO_PI
from jaxordinal.likelihood.joint import Joint

_TAIL_RISE = 32.0  # exp(-32) is lost in the rounding of the integral.
_TAIL_BISECTIONS = 20


def integrate_between_tails(joint: Joint, modes: Array) -> Array:
    """The negative marginal log-likelihood."""
    lower, upper = _tails(joint.held(), jax.lax.stop_gradient(modes))
    nodes, weights = (jnp.asarray(part, modes.dtype) for part in roots_legendre(joint.model.nodes))

    def log_term(node: Array, weight: Array) -> Array:
        return jnp.log(weight) - _by_group(joint, (upper + lower + node * (upper - lower)) / 2)

    log_sums = jax.nn.logsumexp(jax.vmap(log_term)(nodes, weights), axis=0)
    return -(log_sums + jnp.log((upper - lower)[0] / 2) - LOG_SQRT_TWO_PI).sum()


def _tails(joint: Joint, modes: Array) -> Array:
    """Below and above each mode, where h has risen by `_TAIL_RISE`. The prior alone does that within `farthest`."""
    level, farthest = _by_group(joint, modes)[None] + _TAIL_RISE, math.sqrt(2 * _TAIL_RISE)

    def end(side: Array) -> Array:
        def bisect(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            near, far = bracket
            middle = jnp.sqrt(near * far)
            inside = _by_group(joint, modes + side * middle)[None] < level
            return jnp.where(inside, middle, near), jnp.where(inside, far, middle)

        bracket = jnp.full_like(modes, 1e-8), jnp.full_like(modes, farthest)
        return modes + side * jax.lax.fori_loop(0, _TAIL_BISECTIONS, bisect, bracket)[1]

    return jax.vmap(end)(jnp.array([-1, 1], modes.dtype))


def _by_group(joint: Joint, u: Array) -> Array:
    """h for each group."""
    return sum_by(joint.losses(joint.point((u,))), joint.groups.of_row[0], u.shape[1]) + (u * u).sum(0) / 2
