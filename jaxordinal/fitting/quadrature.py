"""`quadrature="auto"`: the cheapest rule for the integral over a group's effects that a finer one confirms.

A rule's accuracy depends on the *sharpness* of the fit: the deviation of the random effects over
that of the link's own noise. When it is large, a group whose responses all agree has an integrand
like a normal density cut off at a cliff, which a coarse rule steps over. That rule's likelihood
then has false maxima, so it is trusted only as far as a rule that resolves the cliff agrees.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxordinal.fitting.by_gradients import quickest
from jaxordinal.fitting.reliable import solve_reliably
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import Solution
from jaxordinal.fitting.starts import by_reused_hessian
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.fitting.structure import uniform_groups
from jaxordinal.model.model import MOST_HERMITE_NODES, MOST_INTEGRATED_EFFECTS, Model

# Nodes for each effect, by the number of effects in a group. The last rule only checks the one before it.
_LADDERS = {1: (13, 41, 241, 321), 2: (7, 15, 25, 35), 3: (5, 9, 11)}
_LADDERS_OF_SEVERAL = {1: (5, 13, 41, 101, 141), 2: (5, 11, 21, 31), 3: (3, 7, 9)}
_TOLERATED_MOVE = 0.25  # Standard errors.
_TOLERATED_LOGLIK, _TOLERATED_SHARE = 0.05, 1e-4  # Too little to change a test, and a share for large tables.
_LEAST_FALL = 0.05  # One standard error from a true maximum, a quadratic log-likelihood falls by 0.5.
# A rule beyond its sharpness is believed only if the deviation is known to this share, or a finer one agrees.
_LOOSE, _SAME_LOGLIK = 0.2, 1e-3
_START_SHARPNESS = 3.0  # Up to here every rule leads towards the true maximum.
_UNCHECKED_SHARPNESS = 2.0  # On pairs whose variance has no finite estimate, Laplace's can stop at 2.7.
_STEPS_BETWEEN_LOOKS = 12
_FEW_CLIFFS = 0.02  # The share of a factor's groups that hold one level of the response.


def refine(search: Search, solution: Solution) -> tuple[Solution, Search]:
    """From where Laplace's approximation led, refit with finer rules until one is confirmed."""
    model = search.model
    ladder = (_LADDERS if len(model.random) == 1 else _LADDERS_OF_SEVERAL).get(model.integrated_effects)
    if len(model.random) == 1 and ladder:
        return _climbed(search, solution, ladder, [0])
    shares = [np.divide(*uniform_groups(search.task.rows, factor)) for factor in range(len(model.random))]
    integrated = [factor for factor, sizes in enumerate(model.random) if sum(sizes) <= MOST_INTEGRATED_EFFECTS]
    if ladder:  # A factor of large groups has no cliffs, however sharp it is.
        solution, search = _climbed(search, solution, ladder, [at for at in integrated if shares[at] > _FEW_CLIFFS])
    if solution.failure and solution.failure.status in (Status.SEPARATED, Status.UNSOLVED):
        return solution, search
    for factor, share in enumerate(shares):
        # Only the first factor is integrated whole. The others get a correction, which a sharp one outgrows.
        finest = ladder[-2] if ladder and factor == 0 and factor in integrated else 1
        limit = max(_sharpest(finest), _UNCHECKED_SHARPNESS)
        if share > 0.5 and _sharpness(model, solution.minimum.params, [factor]) > limit:
            cause = "Laplace's approximation cannot be trusted, and quadrature cannot replace it"
            return solution.failed(FitFailure(Status.UNSETTLED, [factor], cause)), search
    return solution, search


def _climbed(
    search: Search, solution: Solution, ladder: Sequence[int], factors: Sequence[int]
) -> tuple[Solution, Search]:
    """`factors` are those whose sharpness matters."""
    one_effect = search.model.integrated_effects == 1
    while True:
        nodes, sharpness = search.model.nodes, _sharpness(search.model, solution.minimum.params, factors)
        if failure := solution.failure:
            if failure.status in (Status.SEPARATED, Status.UNSOLVED) or sharpness <= _trusted(1):
                return solution, search
            if sharpness <= _trusted(nodes):  # The rule is not to blame.
                return solution.failed(_as_runaway(search.model, failure, sharpness, factors[0])), search
        *finer, checker = (count for count in ladder if count > nodes)
        if one_effect:  # A fine rule is then cheap, so rules too coarse to tell are skipped.
            finer = [count for count in finer if min(sharpness, _sharpest(ladder[-2])) <= _sharpest(count)]
        if not failure and _is_confirmed(search, solution, sharpness, finer[0] if finer else checker, last=not finer):
            return solution, search
        if not finer:
            status = Status.RUNAWAY if ladder is _LADDERS[1] else Status.UNSETTLED
            return solution.failed(
                FitFailure(status, factors or [0], f"Quadrature has not settled at {nodes} nodes")
            ), search
        search, modes = _with_nodes(search, solution, finer[0], keep=True)
        search, start, modes = _start(search, solution, sharpness, modes)
        search = replace(search, give_up=partial(_has_outgrown, search.model, factors))
        solution, search = solve_reliably(search, start, modes)
        search = replace(search, give_up=None)


def _with_nodes(search: Search, solution: Solution, nodes: int, *, keep: bool) -> tuple[Search, Any]:
    """The search under another rule, and the solution's modes if they still fit its batches."""
    model = quickest(replace(search.task, model=replace(search.model, nodes=nodes)))
    finer = search.with_model(model, keep=keep)
    return finer, solution.minimum.warm if finer.objective.source is search.objective.source else None


def _sharpness(model: Model, params: np.ndarray, factors: Sequence[int]) -> float:
    """The internal columns of the effects have a mean square of 1, so their root is in units of the latent scale."""
    roots = model.unpack(params).roots
    return max((float(np.linalg.norm(roots[factor])) for factor in factors), default=0) / math.sqrt(model.link.variance)


def _sharpest(nodes: int) -> float:
    """The sharpness up to which a rule is accurate, from trials against brute force on groups of two rows.

    Gauss-Hermite nodes lie about pi / sqrt(n) apart. Gauss-Legendre nodes crowd towards the cliff.
    """
    return math.sqrt(nodes) / 3 if nodes <= MOST_HERMITE_NODES else nodes / 8


def _trusted(nodes: int) -> float:
    """The sharpness up to which a rule has no false maxima, accurate or not."""
    return _sharpest(max(nodes, 13))


def _start(search: Search, solution: Solution, sharpness: float, modes: Any) -> tuple[Search, np.ndarray, Any]:
    model, params, information = search.model, solution.minimum.params, solution.minimum.evaluation.information
    shrinkage = _START_SHARPNESS / max(sharpness, _START_SHARPNESS)
    if not solution.failure and shrinkage == 1:
        if model.differenced:
            return replace(search, guide=information), params, modes
        return search, *by_reused_hessian(search, params, information, modes)
    # A coarse rule may have run far along the ridge on which everything but the scale slopes grows together.
    start = shrinkage * params
    start[model.positions.scale] = params[model.positions.scale]
    return replace(search, guide=None), start, modes


def _has_outgrown(model: Model, factors: Sequence[int], params: np.ndarray, steps: int) -> bool:
    """Whether the variance is far beyond what the rule resolves. A few early steps may overshoot, and come back."""
    limit = 2 * max(_sharpest(model.nodes), _START_SHARPNESS)
    return steps % _STEPS_BETWEEN_LOOKS == 0 and _sharpness(model, params, factors) > limit


def _is_confirmed(search: Search, solution: Solution, sharpness: float, nodes: int, *, last: bool) -> bool:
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
    if search.model.nodes > MOST_HERMITE_NODES:
        return sharpness <= _sharpest(search.model.nodes)

    # A false maximum has huge errors, which hide any move. So look one error further out in the variance.
    roots = search.model.positions.roots
    outwards = params[roots] @ root[roots]
    loose = np.linalg.norm(outwards) > _LOOSE * params[roots] @ params[roots]
    resolved = sharpness <= _trusted(search.model.nodes)
    if last or sharpness < 1e-3 or not outwards.any() or (resolved and not loose):
        return True
    if loose and not resolved and abs(value - evaluation.value) > _SAME_LOGLIK:
        return False
    move = root @ outwards / np.linalg.norm(outwards)
    return not finer(params + move)[0] - value - evaluation.gradient @ move < _LEAST_FALL  # NaN is no valid model.


def _as_runaway(model: Model, failure: FitFailure, sharpness: float, factor: int) -> FitFailure:
    """A fit that fails with its variance loose and far beyond the noise is following that variance to infinity."""
    first_variance = model.cutpoints * (1 + model.varying)
    loose = any(at >= first_variance for at in failure.culprits)
    return FitFailure(Status.RUNAWAY, [factor]) if loose and sharpness > _START_SHARPNESS else failure
