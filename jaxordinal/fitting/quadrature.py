"""`quadrature="auto"`: the cheapest rule for the integral over a group's effects that a finer one confirms.

A rule's accuracy depends on the *sharpness* of the fit: the deviation of the random effects over
that of the link's own noise. When it is large, a group whose responses all agree has an integrand
like a normal density cut off at a cliff, which a coarse rule steps over. That rule's likelihood
then has false maxima, so it is trusted only as far as a rule that resolves the cliff agrees.
"""

import math

import jax
import numpy as np

from jaxordinal.fitting.convergence import Peak, verify
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.starts import by_reused_hessian
from jaxordinal.model.model import MOST_HERMITE_NODES, Model
from jaxordinal.optim.loops import Minimum
from jaxordinal.optim.newton import NewtonStatus
from jaxordinal.sources.problem import FitFailure

# Nodes for each effect, by the number of effects in a group. The last rule only checks the one before it.
_LADDERS = {1: (13, 41, 241, 321), 2: (7, 15, 25, 35), 3: (5, 9, 11)}
_TOLERATED_MOVE = 0.25  # Standard errors.
_TOLERATED_LOGLIK, _TOLERATED_SHARE = 0.05, 1e-4
_LEAST_FALL = 0.05  # One standard error from a true maximum, a quadratic log-likelihood falls by 0.5.
# A rule beyond its sharpness is believed only if the deviation is known to this share, or a finer one agrees.
_LOOSE, _SAME_LOGLIK = 0.2, 1e-3
_START_SHARPNESS = 3.0
_STEPS_BETWEEN_LOOKS = 12


def node_ladder(model: Model) -> tuple[int, ...]:
    """The rules that can check this model's Laplace fit, coarsest first."""
    return _LADDERS.get(sum(model.random[0]), ()) if len(model.random) == 1 else ()


def refine(search: Search, minimum: Minimum) -> Peak:
    """From where Laplace's approximation led, refit with finer rules until one is confirmed."""
    ladder = node_ladder(search.model)
    while True:
        nodes, sharpness = search.model.nodes, _sharpness(search.model, minimum.params)
        try:
            peak = verify(search, minimum)
        except FitFailure as failure:
            if failure.kind == "separated" or sharpness <= _sharpest(1):
                raise
            if sharpness <= _sharpest(nodes):  # The rule is not to blame.
                raise _as_runaway(search.model, failure, sharpness) from None
            peak = None
        finer = [count for count in ladder if count > nodes]
        if ladder is _LADDERS[1]:  # With one effect a fine rule is cheap, so rules too coarse to tell are skipped.
            finer = [
                count for count in finer[:-1] if min(sharpness, _sharpest(ladder[-2])) <= _sharpest(count)
            ] + finer[-1:]
        if peak is not None and _is_confirmed(search, peak, finer[0], last=len(finer) == 1):
            return peak
        if len(finer) == 1:
            raise FitFailure("runaway" if ladder is _LADDERS[1] else "unsettled", [], f"{nodes} nodes")
        search.use_nodes(finer[0])
        minimum = _descend(search, _start(search, minimum, verified=peak is not None))


def _sharpness(model: Model, params: np.ndarray) -> float:
    """The internal columns of the effects have a mean square of 1, so their root is in units of the latent scale."""
    return float(np.linalg.norm(params[model.slices[-1]])) / math.sqrt(model.link.variance)


def _sharpest(nodes: int) -> float:
    """The sharpness up to which a rule is accurate, from trials against brute force on groups of two rows.

    Gauss-Hermite nodes lie about pi / sqrt(n) apart. Gauss-Legendre nodes crowd towards the cliff.
    """
    return math.sqrt(max(nodes, 13)) / 3 if nodes <= MOST_HERMITE_NODES else nodes / 8


def _start(search: Search, minimum: Minimum, *, verified: bool) -> np.ndarray:
    model, params = search.model, minimum.params
    shrinkage = _START_SHARPNESS / max(_sharpness(model, params), _START_SHARPNESS)
    if verified and shrinkage == 1:
        return by_reused_hessian(search, params, minimum.evaluation.information)
    # A coarse rule may have run far along the ridge on which everything but the scale slopes grows together.
    start = shrinkage * params
    start[model.slices[2]] = params[model.slices[2]]
    return start


def _descend(search: Search, start: np.ndarray) -> Minimum:
    """Newton's method, which stops once the variance has outgrown the rule."""
    model, left = search.model, search.options.max_steps
    while True:
        minimum = search.descend(start, max_steps=min(_STEPS_BETWEEN_LOOKS, left))
        start, left = np.asarray(minimum.state.anchor), left - minimum.steps
        outgrown = _sharpness(model, start) > 2 * max(_sharpest(model.nodes), _START_SHARPNESS)
        if minimum.state.status != NewtonStatus.RUNNING:
            return minimum
        if outgrown or not left:
            return minimum._replace(params=start, steps=search.options.max_steps - left)


def _is_confirmed(search: Search, peak: Peak, nodes: int, *, last: bool) -> bool:
    """Whether a finer rule agrees on the log-likelihood, on the estimates, and that they are a maximum."""
    (params, _, evaluation, _), root = peak.minimum, peak.curvature.root
    trial = search.objective.detached()

    def finer(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient, _ = jax.device_get(trial.with_information(None, point, nodes))
        return float(value), gradient

    # Newton's step under the finer rule, in units of the errors. The fit's own gradient is not 0 under a constraint.
    value, gradient = finer(params)
    step = (gradient - evaluation.gradient) @ root
    tolerance = _TOLERATED_LOGLIK + _TOLERATED_SHARE * abs(value)
    if not all(abs(own - evaluation.value) <= tolerance for own in (value, value - step @ step / 2)):
        return False
    reported = peak.curvature.at_mean_scale(root)
    if (np.abs(reported @ step) > _TOLERATED_MOVE * np.linalg.norm(reported, axis=1)).any():
        return False
    sharpness = _sharpness(search.model, params)
    if search.model.nodes > MOST_HERMITE_NODES:
        return sharpness <= _sharpest(search.model.nodes)

    # A false maximum has huge errors, which hide any move. So look one error further out in the variance.
    own = search.model.slices[-1]
    outwards = params[own] @ root[own]
    loose = np.linalg.norm(outwards) > _LOOSE * params[own] @ params[own]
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
    return FitFailure("runaway", []) if loose and sharpness > _START_SHARPNESS else failure
