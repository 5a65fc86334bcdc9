"""Quadrature for several grouping factors, as a correction to Laplace's approximation.

Laplace's method errs where groups are tiny. Given the other factors' effects, one factor's groups are independent,
so each can be integrated by adaptive quadrature. The first factor has the most groups. Integrating it out leaves
a function Q(v) of the others' effects, which is expanded to second order about their joint modes:

    -log likelihood = Q + log det S / 2 - g'S^-1 g / 2.

Its gradient g comes from the rows' slopes, averaged over the nodes. Its Hessian S is taken to be the Schur complement
that the rows' averaged curvatures give; by Stein's identity that is right where a group's posterior is normal.
Without those averages, groups of two rows would shrink the other factors' deviations by a fifth.

Each later factor then adds the difference between its own groups' quadrature and their Laplace approximation.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.kernels.slots import sum_by
from jaxordinal.likelihood.elimination import row_blocks
from jaxordinal.likelihood.hermite import Rule, integrate
from jaxordinal.likelihood.joint import Effects, Joint, Located, identities
from jaxordinal.likelihood.small_blocks import Steps, eliminate, log_det
from jaxordinal.model.batch import Noise
from jaxordinal.model.model import MOST_INTEGRATED_EFFECTS


def integrate_several(at_modes: Located, priors: Effects, probes: Any, rule: Rule) -> tuple[Array, Noise | None]:
    """The negative marginal log-likelihood, which has first derivatives only, and any error of its log-determinant."""
    (joint, modes, point), value = at_modes, at_modes.value()
    curvatures = plain = joint.losses(point, 2)
    slopes = None
    for factor, u in enumerate(modes):
        if len(u) > MOST_INTEGRATED_EFFECTS:
            continue
        steps = _own_steps(joint, factor, u, plain)
        correction, averages = integrate(at_modes, factor, steps, rule, orders=() if factor else (1, 2))
        value += correction
        if not factor:  # The whole log-determinant will hold this factor's own under the averaged curvatures.
            slopes, curvatures = averages
            value += (log_det(steps) - log_det(_own_steps(joint, 0, u, curvatures))) / 2
    hessian = joint.hessian_from(curvatures, priors)
    whole, noise = hessian.log_det(probes)
    if slopes is None:
        return value + whole / 2, noise

    # The least of g'x + x'H x / 2 is -g'H^-1 g / 2, and its derivatives are those at a fixed x.
    gradient = jnp.zeros_like(modes[0]), *joint.gradient_from(modes, slopes)[1:]
    step = jax.lax.stop_gradient(hessian.solve(jax.lax.stop_gradient([-part for part in gradient])))
    moves = sum(joint.shift(factor, x) for factor, x in enumerate(step))
    gain = (
        sum((g * x + x * x / 2).sum() for g, x in zip(gradient, step, strict=True)) + (curvatures * moves**2).sum() / 2
    )
    return value + whole / 2 + gain, noise


def _own_steps(joint: Joint, factor: int, u: Array, curvatures: Array) -> Steps:
    """The factors of each group's Hessian, with the other factors' effects held."""
    blocks = sum_by(row_blocks(joint.loadings, curvatures, factor, factor), joint.groups.of_row[factor], u.shape[1])
    return eliminate(blocks + identities((u,))[0], len(u))[0]
