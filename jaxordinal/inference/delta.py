"""The delta method, by autodiff, for probabilities, their averages and contrasts of linear predictors.

A quantity's errors follow from its changes along the covariance's `directions`. With a band of thresholds one more
direction, which shifts them all, gives each cumulative probability's slope in the only threshold that it depends on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxordinal.inference.averaging import Rule, averaged
from jaxordinal.inference.covariance import Covariance, Errors
from jaxordinal.inference.prediction import Latent, Slab, compiled_by_model, in_row_order
from jaxordinal.kernels.links import LINKS
from jaxordinal.model.scaling import Parameters
from jaxordinal.runtime.compilation import compiled, in_float64


def directions_of(covariance: Covariance, n_cutpoints: int) -> np.ndarray:
    """(parameters, k + 1). The last shifts every threshold."""
    covariance.check_complete()
    return np.column_stack([covariance.directions, np.arange(len(covariance.root)) < n_cutpoints])


def level_errors(covariance: Covariance, changes: np.ndarray) -> Errors:
    """Of probabilities, or their weighted sums over rows, from their changes (..., K, k + 1)."""
    if (band := covariance.band) is None:
        return covariance.errors_from(changes[..., :-1])
    slopes, edges = threshold_slopes(changes), [(0, 0)] * (changes.ndim - 2) + [(1, 1)]
    own, joint = np.pad(slopes**2 * band.variances, edges), slopes[..., :-1] * slopes[..., 1:] * band.covariances
    return covariance.errors_from(changes[..., :-1], own[..., :-1] + own[..., 1:] - 2 * np.pad(joint, edges))


def cumulative_errors(covariance: Covariance, changes: np.ndarray) -> Errors:
    """Of the K - 1 cumulative probabilities, from the same changes."""
    banded = 0 if covariance.band is None else threshold_slopes(changes) ** 2 * covariance.band.variances
    return covariance.errors_from(changes[..., :-1, :-1].cumsum(-2), banded)


def threshold_slopes(changes: np.ndarray) -> np.ndarray:
    """Of the cumulative probabilities, from the levels' changes (..., K, k), the last of them along the shift."""
    return changes[..., :-1, -1].cumsum(-1)


def weighted_sum(latent: Latent, weights: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """(K, 1 + k): the weighted sum of the rows' probabilities, then its changes along the directions."""
    n_levels, by_curves = len(latent.parameters.thresholds) + 1, latent.family == "cumulative"
    add_up = _curve_sums if by_curves else _weighted_sum

    def work(rows: slice, slab: Slab) -> np.ndarray:
        total: Any = 0
        for positions, part, rule in latent.by_cost(rows, slab):
            padded = np.pad(weights[rows][positions], (0, part.height - len(positions)))
            total += np.asarray(add_up(latent.parameters, part, padded, rule, family=latent.family, link=latent.link))
        return total

    total = np.sum(latent.by_slab(work, n_levels ** (2 - by_curves), summed=True), axis=0)
    if not by_curves:
        return np.column_stack([total[:, 0], total[:, 1:] @ directions])
    below, above, whole = total[:, 0], total[:, 1], total[0, :2].sum()
    # Each level is a difference of its smaller tails, which keeps a rare one's digits.
    is_low = np.append(below, whole) < np.append(whole, above)
    probs = np.where(is_low, np.diff(below, prepend=0, append=whole), -np.diff(above, prepend=whole, append=0))
    return np.column_stack([probs, np.diff(total[:, 2:] @ directions, axis=0, prepend=0, append=0)])


def latent_sum(latent: Latent, weights: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """As `weighted_sum`, with one row, for the location less the mean threshold."""

    def work(rows: slice, slab: Slab) -> np.ndarray:
        padded = np.pad(weights[rows], (0, slab.height - len(weights[rows])))
        return np.asarray(_latent_sum(latent.parameters, slab, padded))

    total = np.sum(latent.by_slab(work, 1, summed=True), axis=0)
    return np.append(total[0], total[1:] @ directions + 0 * total[0])[None]


def probability_changes[T](
    latent: Latent,
    directions: np.ndarray,
    summarize: Callable[[slice, np.ndarray, np.ndarray], T],
    *,
    summed: bool = False,
) -> list[T]:
    """Summaries of each slab's rows, their probabilities (rows, K), and their changes (rows, K, k)."""

    def work(rows: slice, slab: Slab) -> T:
        probs, changes = [], []
        for positions, part, rule in latent.by_cost(rows, slab):
            found = _changes(latent.parameters, part, directions, rule, family=latent.family, link=latent.link)
            probs.append((positions, found[0]))
            changes.append((positions, found[1]))
        return summarize(rows, in_row_order(probs), np.moveaxis(in_row_order(changes), 0, -1))

    return latent.by_slab(work, (len(latent.parameters.thresholds) + 1) * directions.shape[1], summed=summed)


def bounded_interval(share: np.ndarray, rest: np.ndarray, margin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A Wald interval on the logit scale, so inside [0, 1]. `rest` is 1 - share, to its own precision."""
    with np.errstate(all="ignore"):
        factor = np.exp(np.minimum(margin / (share * rest), 700))
        lower, upper = (share / (share + rest * f) for f in (factor, 1 / factor))
    certain = (share <= 0) | (rest <= 0)
    return np.where(certain, share, lower), np.where(certain, share, upper)


def log_odds_ratios(pair: Latent, covariance: Covariance) -> tuple[np.ndarray, Errors]:
    """eta of the second row less eta of the first, and its errors: by cutpoint, or once if all agree."""
    parameters, (slab,) = pair.parameters, pair.by_slab(lambda _, slab: slab)
    shown = len(parameters.thresholds) if parameters.varying.size or parameters.scale.size else 1
    with in_float64():
        estimate, jacobian = jax.device_get(_difference(parameters, slab, np.arange(shown)))
    return estimate, covariance.errors(jacobian)


@compiled
def _difference(parameters: Parameters, slab: Slab, cuts: Array) -> tuple[Array, Array]:
    flat, split = ravel_pytree(parameters)

    def difference(flat: Array) -> Array:
        eta = slab.predictors(split(flat))[0]
        return (eta[1] - eta[0])[cuts]

    return difference(flat), jax.jacrev(difference)(flat)


@compiled
def _latent_sum(parameters: Parameters, slab: Slab, weights: Array) -> Array:
    def total(parameters: Parameters) -> Array:
        return weights @ (slab.latent(parameters)[0].location - parameters.thresholds.mean())

    return ravel_pytree(jax.value_and_grad(total)(parameters))[0]


@compiled_by_model
def _changes(parameters: Parameters, slab: Slab, root: Array, rule: Rule | None, **model: Any) -> tuple[Array, Array]:
    flat, split = ravel_pytree(parameters)
    probs, change = jax.linearize(lambda flat: averaged(*slab.predictors(split(flat)), rule, **model), flat)
    return probs, jax.vmap(change)(root.T)


@compiled_by_model
def _curve_sums(parameters: Parameters, slab: Slab, weights: Array, rule: Rule | None, **model: Any) -> Array:
    """(K - 1, 2 + parameters): the sums of the probabilities below and above each cutpoint, and the former's gradient.

    A cumulative curve depends on no other cutpoint, so each costs what a binary model does.
    """
    link = LINKS[model["link"]]

    def of_cutpoint(unit: Array) -> Array:
        def predictors(parameters: Parameters) -> tuple[Array, Array]:
            alone = parameters._replace(thresholds=parameters.thresholds @ unit, varying=parameters.varying @ unit)
            eta, spread = slab.predictors(alone)
            return eta[:, 0], spread

        (eta, spread), pull_back = jax.vjp(predictors, parameters)
        is_low = eta < 0

        def smaller_tail(eta: Array) -> Array:
            if link.mirror == link.name:
                return link.cdf(jnp.where(is_low, eta, -eta))
            return jnp.where(is_low, link.cdf(eta), LINKS[link.mirror].cdf(-eta))

        def at_shift(t: Any) -> Array:
            tail, slope = jax.jvp(smaller_tail, (eta - t * spread,), (jnp.where(is_low, 1.0, -1.0),))
            return jnp.stack([tail, slope, -t * slope]).T

        tail, by_eta, by_spread = weights[None] * (at_shift(0) if rule is None else rule.mean(at_shift, eta.dtype)).T
        sums = jnp.where(is_low, tail, weights - tail).sum(), jnp.where(is_low, weights - tail, tail).sum()
        return ravel_pytree((sums, pull_back((by_eta, by_spread))))[0]

    return jax.vmap(of_cutpoint)(jnp.eye(len(parameters.thresholds))[..., None])


@compiled_by_model
def _weighted_sum(parameters: Parameters, slab: Slab, weights: Array, rule: Rule | None, **model: Any) -> Array:
    # Forward through each row's few predictors, then backward through the design, once for each level.
    flat, split = ravel_pytree(parameters)
    (eta, spread), pull_back = jax.vjp(lambda flat: slab.predictors(split(flat)), flat)

    def along(unit: Array) -> tuple[Array, Array]:
        tangents = jnp.broadcast_to(unit[None, :-1], eta.shape), jnp.broadcast_to(unit[-1], spread.shape)
        return jax.jvp(partial(averaged, rule=rule, **model), (eta, spread), tangents)

    probs, changes = jax.vmap(along, out_axes=(None, 0))(jnp.eye(eta.shape[1] + 1))
    jacobian = jax.vmap(lambda level: pull_back((level[:-1].T, level[-1]))[0], 2)(changes * weights[None, :, None])
    return jnp.column_stack([weights @ probs, jacobian])
