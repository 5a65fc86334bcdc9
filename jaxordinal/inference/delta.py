"""The delta method, by autodiff, for probabilities, their averages and contrasts of linear predictors."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxordinal.errors import DataError
from jaxordinal.inference.averaging import Rule, averaged
from jaxordinal.inference.covariance import Covariance
from jaxordinal.inference.prediction import Latent, Slab, compiled_by_model, in_row_order
from jaxordinal.model.scaling import Parameters
from jaxordinal.runtime.compilation import compiled, in_float64

T = TypeVar("T")
MAX_LEVELS = 200


def dense_root(covariance: Covariance, n_levels: int) -> np.ndarray:
    """A matrix whose outer product is the covariance of `Parameters.flat()`."""
    if n_levels > MAX_LEVELS:
        raise DataError(f"Errors of probabilities are given for up to {MAX_LEVELS} levels, not {n_levels:,}.")
    return covariance.dense_root()


def weighted_sum(latent: Latent, weights: np.ndarray) -> np.ndarray:
    """(K, 1 + parameters): the weighted sum of the rows' probabilities, then its Jacobian in `Parameters.flat()`."""

    def work(rows: slice, slab: Slab) -> np.ndarray:
        total: Any = 0
        for positions, part, rule in latent.by_cost(rows, slab):
            padded = np.pad(weights[rows][positions], (0, part.height - len(positions)))
            total += np.asarray(
                _weighted_sum(latent.parameters, part, padded, rule, family=latent.family, link=latent.link)
            )
        return total

    return np.sum(latent.by_slab(work, (len(latent.parameters.thresholds) + 1) ** 2), axis=0)


def probability_changes(latent: Latent, root: np.ndarray, summarize: Callable[[np.ndarray, np.ndarray], T]) -> list[T]:
    """Summaries of each slab's probabilities (rows, K), and their change (columns of `root`, rows, K)."""

    def work(rows: slice, slab: Slab) -> T:
        probs, changes = [], []
        for positions, part, rule in latent.by_cost(rows, slab):
            found = _changes(latent.parameters, part, root, rule, family=latent.family, link=latent.link)
            probs.append((positions, found[0]))
            changes.append((positions, found[1]))
        return summarize(in_row_order(probs), in_row_order(changes))

    return latent.by_slab(work, (len(latent.parameters.thresholds) + 1) * root.shape[1])


def bounded_interval(share: np.ndarray, error: np.ndarray, critical: float) -> tuple[np.ndarray, np.ndarray]:
    """A Wald interval on the logit scale, so inside [0, 1]."""
    with np.errstate(all="ignore"):
        factor = np.exp(np.minimum(critical * error / (share * (1 - share)), 700))
        lower, upper = (share / (share + (1 - share) * f) for f in (factor, 1 / factor))
    certain = (share <= 0) | (share >= 1)
    return np.where(certain, share, lower), np.where(certain, share, upper)


def log_odds_ratios(pair: Latent, covariance: Covariance) -> tuple[np.ndarray, np.ndarray]:
    """eta of the second row less eta of the first, and its error: by cutpoint, or once if all agree."""
    parameters, (slab,) = pair.parameters, pair.by_slab(lambda _, slab: slab)
    shown = len(parameters.thresholds) if parameters.varying.size or parameters.scale.size else 1
    with in_float64():
        estimate, jacobian = jax.device_get(_difference(parameters, slab, np.arange(shown)))
    return estimate, covariance.errors_of(jacobian)


@compiled
def _difference(parameters: Parameters, slab: Slab, cuts: Array) -> tuple[Array, Array]:
    flat, split = ravel_pytree(parameters)

    def difference(flat: Array) -> Array:
        eta = slab.predictors(split(flat))[0]
        return (eta[1] - eta[0])[cuts]

    return difference(flat), jax.jacrev(difference)(flat)


@compiled_by_model
def _changes(parameters: Parameters, slab: Slab, root: Array, rule: Rule | None, **model: Any) -> tuple[Array, Array]:
    flat, split = ravel_pytree(parameters)
    probs, change = jax.linearize(lambda flat: averaged(*slab.predictors(split(flat)), rule, **model), flat)
    return probs, jax.vmap(change)(root.T)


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
