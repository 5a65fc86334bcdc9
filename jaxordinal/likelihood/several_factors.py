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

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.kernels.arrays import short_sum
from jaxordinal.kernels.families import Predictors
from jaxordinal.kernels.slots import pick, sum_by
from jaxordinal.likelihood.elimination import row_blocks
from jaxordinal.likelihood.joint import Effects, Joint, Located, hermite_rule, identities
from jaxordinal.likelihood.small_blocks import Steps, backward, eliminate, log_det, pivots
from jaxordinal.model.batch import Noise
from jaxordinal.model.model import MOST_INTEGRATED_EFFECTS


class _Integrated(NamedTuple):
    """What quadrature adds to one factor's Laplace approximation, and the rows' averaged derivatives."""

    correction: Array
    averages: list[Array]


def integrate_several(at_modes: Located, priors: Effects, probes: Any) -> tuple[Array, Noise | None]:
    """The negative marginal log-likelihood, which has first derivatives only, and any error of its log-determinant."""
    (joint, modes, point), value = at_modes, at_modes.value()
    curvatures = plain = joint.losses(point, 2)
    slopes = None
    for factor, u in enumerate(modes):
        if len(u) > MOST_INTEGRATED_EFFECTS:
            continue
        steps = _own_steps(joint, factor, u, plain)
        correction, averages = _integrated(joint, factor, u, point, steps, orders=() if factor else (1, 2))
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


def _integrated(
    joint: Joint, factor: int, u: Array, point: Predictors, steps: Steps, orders: tuple[int, ...]
) -> _Integrated:
    """One node at a time, so that memory does not grow with their number. No term is large, as h is least at u."""
    index, roots, at_modes = joint.groups.of_row[factor], jnp.sqrt(pivots(steps)), joint.losses(point)

    @jax.checkpoint
    def term(node: Array, log_weight: Array) -> tuple[Array, list[Array]]:
        move = backward(steps, roots * node[:, None])
        moved = point._replace(location=point.location + joint.shift(factor, move))
        rise = sum_by(joint.losses(moved) - at_modes, index, u.shape[1]) + short_sum(move * (u + move / 2))
        mass = jnp.exp(log_weight - rise)
        return mass, [pick(mass, index) * joint.losses(moved, order) for order in orders]

    def advance(total: tuple[Array, list[Array]], rule: tuple[Array, Array]) -> tuple[tuple[Array, list[Array]], None]:
        return jax.tree.map(jnp.add, total, term(*rule)), None

    empty = jnp.zeros_like(u[0]), [jnp.zeros_like(at_modes) for _ in orders]
    (mass, sums), _ = jax.lax.scan(advance, empty, hermite_rule(joint.model.nodes, len(u), u.dtype))
    return _Integrated(-jnp.log(mass).sum(), [part / pick(mass, index) for part in sums])
