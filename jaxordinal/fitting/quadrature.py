"""`quadrature="auto"`: the cheapest rule for the integral over a group's effects that a finer one confirms.

A rule's accuracy depends on the *sharpness* of the fit: the deviation of the random effects over
that of the link's own noise. When it is large, a group whose responses all agree has an integrand
like a normal density cut off at a cliff, which a coarse rule steps over. That rule's likelihood
then has false maxima, so it is trusted only as far as a rule that resolves the cliff agrees.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import Solution, solve
from jaxordinal.fitting.starts import by_reused_hessian
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.fitting.structure import uniform_groups
from jaxordinal.model.model import MOST_HERMITE_NODES, Model

# Nodes for each effect, by the number of effects in a group. The last rule only checks the one before it.
_LADDERS = {1: (13, 41, 241, 321), 2: (7, 15, 25, 35), 3: (5, 9, 11)}
_TOLERATED_MOVE = 0.25  # Standard errors.
_TOLERATED_LOGLIK, _TOLERATED_SHARE = 0.05, 1e-4  # Too little to change a test, and a share for large tables.
_LEAST_FALL = 0.05  # One standard error from a true maximum, a quadratic log-likelihood falls by 0.5.
# A rule beyond its sharpness is believed only if the deviation is known to this share, or a finer one agrees.
_LOOSE, _SAME_LOGLIK = 0.2, 1e-3
_START_SHARPNESS = 3.0  # Up to here every rule leads towards the true maximum.
_UNCHECKED_SHARPNESS = 2.0  # On pairs whose variance has no finite estimate, Laplace's can stop at 2.7.
_STEPS_BETWEEN_LOOKS = 12


def refine(search: Search, solution: Solution) -> tuple[Solution, Search]:
    """From where Laplace's approximation led, refit with finer rules until one is confirmed."""
    random = search.model.random
    if len(random) > 1 or sum(random[0]) not in _LADDERS:
        return _without_ladder(search, solution), search
    ladder = _LADDERS[sum(random[0])]
    while True:
        nodes, sharpness = search.model.nodes, _sharpness(search.model, solution.minimum.params)
        if failure := solution.failure:
            if failure.status is Status.SEPARATED or sharpness <= _sharpest(1):
                return solution, search
            if sharpness <= _sharpest(nodes):  # The rule is not to blame.
                return solution.failed(_as_runaway(search.model, failure, sharpness)), search
        *finer, checker = (count for count in ladder if count > nodes)
        if ladder is _LADDERS[1]:  # With one effect a fine rule is cheap, so rules too coarse to tell are skipped.
            finer = [count for count in finer if min(sharpness, _sharpest(ladder[-2])) <= _sharpest(count)]
        if not failure and _is_confirmed(search, solution, finer[0] if finer else checker, last=not finer):
            return solution, search
        if not finer:
            status = Status.RUNAWAY if ladder is _LADDERS[1] else Status.UNSETTLED
            return solution.failed(FitFailure(status, [0], f"Quadrature has not settled at {nodes} nodes")), search
        search, modes = _with_nodes(search, solution, finer[0], keep=True)
        start, modes = _start(search, solution, modes)
        solution = solve(replace(search, give_up=partial(_has_outgrown, search.model)), start, modes)


def _without_ladder(search: Search, solution: Solution) -> Solution:
    """No rule can check these effects. Refuse the fit where Laplace's approximation is known to mislead.

    That is where a factor is sharp, and most of its groups hold one level of the response, so have a cliff.
    """
    if solution.failure and solution.failure.status is Status.SEPARATED:
        return solution
    model = search.model
    for factor in range(len(model.random)):
        if _sharpness(model, solution.minimum.params, factor) > _UNCHECKED_SHARPNESS:
            uniform, total = uniform_groups(search.task.rows, factor)
            if 2 * uniform > total:
                cause = "Laplace's approximation cannot be trusted, and quadrature cannot replace it"
                return solution.failed(FitFailure(Status.UNSETTLED, [factor], cause))
    return solution


def _with_nodes(search: Search, solution: Solution, nodes: int, *, keep: bool) -> tuple[Search, Any]:
    """The search under another rule, and the solution's modes if they still fit its batches."""
    finer = search.with_model(replace(search.model, nodes=nodes), keep=keep)
    return finer, solution.minimum.warm if finer.objective.source is search.objective.source else None


def _sharpness(model: Model, params: np.ndarray, factor: int = 0) -> float:
    """The internal columns of the effects have a mean square of 1, so their root is in units of the latent scale."""
    return float(np.linalg.norm(model.unpack(params).roots[factor])) / math.sqrt(model.link.variance)


def _sharpest(nodes: int) -> float:
    """The sharpness up to which a rule is accurate, from trials against brute force on groups of two rows.

    Gauss-Hermite nodes lie about pi / sqrt(n) apart. Gauss-Legendre nodes crowd towards the cliff.
    """
    return math.sqrt(max(nodes, 13)) / 3 if nodes <= MOST_HERMITE_NODES else nodes / 8


def _start(search: Search, solution: Solution, modes: Any) -> tuple[np.ndarray, Any]:
    model, params = search.model, solution.minimum.params
    shrinkage = _START_SHARPNESS / max(_sharpness(model, params), _START_SHARPNESS)
    if not solution.failure and shrinkage == 1:
        return by_reused_hessian(search, params, solution.minimum.evaluation.information, modes)
    # A coarse rule may have run far along the ridge on which everything but the scale slopes grows together.
    start = shrinkage * params
    start[model.positions.scale] = params[model.positions.scale]
    return start, modes


def _has_outgrown(model: Model, params: np.ndarray, steps: int) -> bool:
    """Whether the variance is far beyond what the rule resolves. A few early steps may overshoot, and come back."""
    limit = 2 * max(_sharpest(model.nodes), _START_SHARPNESS)
    return steps % _STEPS_BETWEEN_LOOKS == 0 and _sharpness(model, params) > limit


def _is_confirmed(search: Search, solution: Solution, nodes: int, *, last: bool) -> bool:
    """Whether a finer rule agrees on the log-likelihood, on the estimates, and that they are a maximum."""
    params, evaluation, root = solution.minimum.params, solution.minimum.evaluation, solution.curvature.root
    trial, modes = _with_nodes(search, solution, nodes, keep=False)

    def finer(point: np.ndarray) -> tuple[float, np.ndarray]:
        (value, gradient), _ = trial.objective.value_and_gradient(point, modes)
        return float(value), np.asarray(gradient)

    # Newton's step under the finer rule, in units of the errors. The fit's own gradient is not 0 under a constraint.
    value, gradient = finer(params)
    step = (gradient - evaluation.gradient) @ root
    tolerance = _TOLERATED_LOGLIK + _TOLERATED_SHARE * abs(value)
    if not all(abs(other - evaluation.value) <= tolerance for other in (value, value - step @ step / 2)):
        return False
    reported = replace(search.scaling, at_mean_scale=True).jacobian(search.model, params, root)
    if (np.abs(reported @ step) > _TOLERATED_MOVE * np.linalg.norm(reported, axis=1)).any():
        return False
    sharpness = _sharpness(search.model, params)
    if search.model.nodes > MOST_HERMITE_NODES:
        return sharpness <= _sharpest(search.model.nodes)

    # A false maximum has huge errors, which hide any move. So look one error further out in the variance.
    roots = search.model.positions.roots
    outwards = params[roots] @ root[roots]
    loose = np.linalg.norm(outwards) > _LOOSE * params[roots] @ params[roots]
    resolved = sharpness <= _sharpest(search.model.nodes)
    if last or sharpness < 1e-3 or not outwards.any() or (resolved and not loose):
        return True
    if loose and not resolved and abs(value - evaluation.value) > _SAME_LOGLIK:
        return False
    move = root @ outwards / np.linalg.norm(outwards)
    return not finer(params + move)[0] - value - evaluation.gradient @ move < _LEAST_FALL  # NaN is no valid model.


def _as_runaway(model: Model, failure: FitFailure, sharpness: float) -> FitFailure:
    """A fit that fails with its variance loose and far beyond the noise is following that variance to infinity."""
    first_variance = model.cutpoints * (1 + model.varying)
    loose = any(at >= first_variance for at in failure.culprits)
    return FitFailure(Status.RUNAWAY, [0]) if loose and sharpness > _START_SHARPNESS else failure
