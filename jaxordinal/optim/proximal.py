"""Newton's method for a smooth function plus `Norms`, inside any cone.

Each step d is the exact minimum of Newton's quadratic model plus the norms (Lee, Sun and Saunders, SIAM Journal on
Optimization, 2014). As for a cone, it is handed back as the gradient -H d, from which the plain step is d.

That minimum needs no pass over the data. It is found by the proximal method of multipliers (Rockafellar, 1976).
With the entries z, their multipliers u and a stiffness s, each round puts in the place of a norm of cost c

    |v|^2 / 2s  where |v| <= c,    and    (c |v| - c^2 / 2) / s  beyond,    for v = u + s z.

That is smooth, so Newton's method minimises it. The new u is v, clipped to the length c. A growing stiffness makes
the rounds converge faster than linearly (Li, Sun and Toh, SIAM Journal on Optimization, 2018).
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxordinal.optim.active_set import TracedCone
from jaxordinal.optim.constrained import Cone
from jaxordinal.optim.information import Evaluation, Information, firmed
from jaxordinal.optim.loops import Evaluate, Minimum, minimize
from jaxordinal.optim.norms import Norms
from jaxordinal.runtime.control import is_traced, namespace, repeat

_GROWTH = 10.0  # Of the stiffness, after an easy round. The spring towards the last round's point weakens as fast.
_EASY_STEPS = 5  # A round that takes more has met many kinks, and a far stiffer one would meet far more.
_STIFFEST_POWER = -0.33  # Of the precision: 1e5 times the typical curvature.
_MOST_ROUNDS, _MOST_STEPS = 200, 100
_ROUNDINGS = 16


class _Warm(NamedTuple):
    """The smooth function's own warm state, the entries' multipliers, and any traced cone's face."""

    own: Any
    multipliers: Any
    face: Any


def minimize_with_norms(
    descend: Callable[[Evaluate, Any], Minimum],
    evaluate: Evaluate,
    norms: Norms,
    warm: Any,
    cone: Cone | TracedCone | None,
) -> Minimum:
    """`descend(evaluate, warm)` is Newton's loop, without constraints.

    In the result's information every penalised entry is firm, since the penalty bounds it.
    """
    face = cone.no_face(norms.costs.dtype) if isinstance(cone, TracedCone) else None
    minimum = descend(partial(_evaluated, evaluate, norms, cone), _Warm(warm, 0 * norms.costs, face))
    information, size = minimum.evaluation.information, len(minimum.params)
    springs = (norms.costs > 0).astype(norms.costs.dtype) * abs(information.diagonal()).mean()
    dense = information.dense + norms.hessian(springs, size, size - len(information.dense))
    evaluation = minimum.evaluation._replace(information=information._replace(dense=dense))
    return minimum._replace(evaluation=evaluation, warm=minimum.warm.own, face=minimum.warm.face)


def _evaluated(evaluate: Evaluate, norms: Norms, cone: Any, params: Any, warm: _Warm) -> tuple[Evaluation, _Warm]:
    smooth, own = evaluate(params, warm.own)
    traced = is_traced(params)
    params, smooth = (params, smooth) if traced else jax.tree.map(np.asarray, (params, smooth))
    xp, eps, value = namespace(params), float(np.finfo(params.dtype).eps), smooth.value + norms.value(params)
    if not traced and not np.isfinite(value + smooth.gradient.sum() + smooth.information.dense.sum()):
        return smooth, warm._replace(own=own)
    model = smooth._replace(information=firmed(smooth.information))
    typical = model.information.diagonal().mean()

    def advance(carry: tuple[Any, Any, Any, Any]) -> Any:
        anchor, multipliers, growth, rounds = carry
        stiffness, spring = typical * xp.minimum(growth, eps**_STIFFEST_POWER), typical / (_GROWTH * growth)
        smoothed = partial(_smoothed, model, params, norms, anchor, spring, multipliers, stiffness)
        end = minimize(smoothed, anchor, _MOST_STEPS, constrain=cone)
        following = norms.clipped(multipliers + stiffness * norms.entries(end.params))
        miss = xp.maximum(
            abs(following - multipliers).max(initial=0) / stiffness, abs(end.params - anchor).max() * spring / typical
        )
        # A step that is exact to its own square keeps Newton's pace, and surely descends.
        length = xp.minimum(abs(end.params - params).max(), 0.1)
        at_rest = end.converged | (end.state.idle_steps > 1)
        found = at_rest & (miss <= 1e-3 * length**2 + _ROUNDINGS * eps * (1 + abs(params).max()))
        factor = xp.where(at_rest, _GROWTH ** (_EASY_STEPS / xp.maximum(end.steps, _EASY_STEPS)), 0.5)
        growth = xp.minimum(growth * factor, 1 / eps).astype(params.dtype)
        again = ~found & (rounds < _MOST_ROUNDS) & xp.isfinite(end.state.value)
        return (end.params, xp.where(at_rest, following, multipliers), growth, rounds + 1), (found, end.face), again

    with np.errstate(all="ignore"):
        first = params, warm.multipliers, np.ones((), params.dtype), np.int32(0)
        (target, multipliers, *_), (found, face) = repeat(advance, first, traced=traced)
    gradient = xp.where(found, model.information.times(params - target), xp.nan)
    return Evaluation(value, gradient, model.information), _Warm(own, xp.where(found, multipliers, 0), face)


def _smoothed(
    model: Evaluation,
    centre: Any,
    norms: Norms,
    anchor: Any,
    spring: Any,
    multipliers: Any,
    stiffness: Any,
    params: Any,
    _: None,
) -> tuple[Evaluation, None]:
    """One round's objective: the quadratic `model` about a `centre`, the spring, and the smoothed norms."""
    params = params if is_traced(params) else np.asarray(params)
    xp, size, (dense, band) = namespace(params), len(params), model.information
    step, stretch = params - centre, params - anchor
    pushed, pulls = model.information.times(step), multipliers + stiffness * norms.entries(params)
    lengths, costs = norms.lengths(pulls), norms.costs
    inside = lengths < costs
    smoothed = (norms.shares() * xp.where(inside, lengths**2 / 2, costs * (lengths - costs / 2))).sum() / stiffness
    value = model.value + ((model.gradient + pushed / 2) * step).sum() + spring * (stretch**2).sum() / 2 + smoothed
    gradient = model.gradient + pushed + spring * stretch + norms.pulled_back(norms.clipped(pulls), size)

    # Beyond its ball, a norm curves only across the direction of its pull.
    lengths = xp.where(lengths > 0, lengths, 1)
    curvatures = stiffness * xp.where(inside, 1, costs / lengths)
    if norms.owners is None:
        bends = norms.hessian(xp.where(inside, curvatures, 0), size, size - len(dense))
    else:
        along = xp.where(inside, 0, xp.sqrt(curvatures) * pulls / lengths)
        bends = norms.hessian(curvatures, size, size - len(dense), along)
    return Evaluation(value, gradient, Information(dense + bends, band).shifted(spring + 0 * params)), None
