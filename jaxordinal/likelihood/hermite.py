"""Adaptive Gauss-Hermite quadrature over one factor's effects, as a correction to Laplace's approximation.

A group's likelihood is the integral of exp(-h(u)) / (2 pi)^(d/2). Let h have its minimum at the mode m, with the
Hessian H = R'R there. Take the nodes t and weights w of the Gauss-Hermite rule for a standard normal. Then

    -log likelihood = h(m) + log det H / 2 - log sum of w exp(t't / 2 - h(m + R^-1 t) + h(m)),

whose last term is 0 for one node (Liu and Pierce, Biometrika, 1994). No term of the sum is large, as h is least at m.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.kernels.arrays import short_sum
from jaxordinal.kernels.slots import pick, sum_by
from jaxordinal.likelihood.joint import Located
from jaxordinal.likelihood.small_blocks import Steps, backward, pivots
from jaxordinal.model.model import MOST_HERMITE_NODES


class Rule(NamedTuple):
    """For one effect: the nodes t, the logs of w exp(t^2 / 2), and how many are in use.

    All rules have one shape, so that they share a compiled program.
    """

    nodes: Any
    log_weights: Any
    used: Any


class Integrated(NamedTuple):
    """What quadrature adds to Laplace's approximation, and some derivatives of each row's loss averaged over it."""

    correction: Array
    averages: list[Array]


@cache
def rule_of(count: int) -> Rule:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    log_weights, spare = np.log(weights / weights.sum()) + nodes**2 / 2, (0, MOST_HERMITE_NODES - count)
    return Rule(np.pad(nodes, spare), np.pad(log_weights, spare), np.int32(count))


def integrate(
    at_modes: Located, factor: int, steps: Steps, rule: Rule | None, orders: tuple[int, ...] = ()
) -> Integrated:
    """`steps` factor each group's H, and `orders` are those of the derivatives to average.

    A `rule` is taken a point at a time, so memory does not grow with it, and has first derivatives only. Without
    one, all the model's nodes are taken at once, with derivatives of any order.
    """
    joint, u = at_modes.joint, at_modes.effects[factor]
    index = joint.groups.of_row[factor]
    data = at_modes.point, joint.losses(at_modes.point), joint.loadings[factor], u, steps, jnp.sqrt(pivots(steps))
    nodes, log_weights, count = rule or rule_of(joint.model.nodes)

    def term(data: Any, number: Array) -> tuple[Array, list[Array]]:
        point, losses, loading, u, steps, roots = data
        digits = jnp.stack([number // count**effect % count for effect in range(len(u))])
        node, log_weight = jnp.asarray(nodes, u.dtype)[digits], jnp.asarray(log_weights, u.dtype)[digits].sum()
        move = backward(steps, roots * node[:, None])
        moved = point._replace(location=point.location + short_sum(loading * pick(move, index)))
        rise = sum_by(joint.losses(moved) - losses, index, u.shape[1]) + short_sum(move * (u + move / 2))
        mass = jnp.exp(log_weight - rise)
        return mass, [pick(mass, index) * joint.losses(moved, order) for order in orders]

    if rule is None:
        terms = jax.vmap(partial(term, data))(jnp.arange(count ** len(u), dtype=jnp.int32))
        mass, sums = jax.tree.map(lambda part: part.sum(0), terms)
    else:
        empty = jnp.zeros_like(u[0]), [jnp.zeros_like(at_modes.point.location) for _ in orders]
        mass, sums = _summed(term, empty, data, count ** len(u))
    return Integrated(-jnp.log(mass).sum(), [part / pick(mass, index) for part in sums])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(term: Callable[[Any, Array], Any], empty: Any, data: Any, count: Array) -> Any:
    """The sum of `term(data, number)`. JAX cannot reverse a loop of unknown length, so its gradient is another."""
    return _over(count, partial(term, data), empty)


def _summed_forward(term: Any, empty: Any, data: Any, count: Array) -> tuple[Any, Any]:
    return _over(count, partial(term, data), empty), (data, count)


def _summed_backward(term: Any, kept: tuple[Any, Array], cotangent: Any) -> tuple[None, Any, None]:
    data, count = kept

    def pulled_back(number: Array) -> Any:
        return jax.vjp(lambda data: term(data, number), data)[1](cotangent)[0]

    return None, _over(count, pulled_back, jax.tree.map(jnp.zeros_like, data)), None


_summed.defvjp(_summed_forward, _summed_backward)


def _over(count: Array, term: Callable[[Array], Any], empty: Any) -> Any:
    return jax.lax.fori_loop(0, count, lambda number, total: jax.tree.map(jnp.add, total, term(number)), empty)
