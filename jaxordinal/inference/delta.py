"""The delta method, by autodiff, for probabilities, their averages and contrasts of linear predictors."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxordinal.errors import DataError
from jaxordinal.estimation.curvature import Covariance
from jaxordinal.estimation.scaling import Parameters
from jaxordinal.estimation.threads import across_cores, serial_blas
from jaxordinal.inference.prediction import Latent, Slab, averaged, compiled_by_model, count_nodes
from jaxordinal.programs import compiled, in_float64

MAX_LEVELS = 200


def dense_root(covariance: Covariance, n_levels: int) -> np.ndarray:
    """A matrix whose outer product is the covariance of `Parameters.flat()`."""
    if n_levels > MAX_LEVELS:
        raise DataError(f"Errors of probabilities are given for up to {MAX_LEVELS} levels, not {n_levels:,}.")
    return covariance.dense_root()


def weighted_sum(latent: Latent, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted sum of the rows' probabilities (K,), and its Jacobian in `Parameters.flat()`."""
    slabs = list(latent.slabs((len(latent.parameters.thresholds) + 1) ** 2))

    def work(numbers: Iterable[int]) -> list[tuple[np.ndarray, np.ndarray]]:
        sums = []
        for rows, slab in (slabs[number] for number in numbers):
            padded = np.pad(weights[rows], (0, len(slab.shift) - len(weights[rows])))
            nodes = _nodes(latent, slab)
            sums.append(_weighted_sum(latent.parameters, slab, padded, nodes, family=latent.family, link=latent.link))
        return jax.device_get(sums)

    with in_float64(), serial_blas():
        parts = [part for share in across_cores(work, len(slabs), device_work=True) for part in share]
    return np.sum([value for value, _ in parts], axis=0), np.sum([jacobian for _, jacobian in parts], axis=0)


def probability_changes(latent: Latent, root: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each slab, probabilities (rows, K), and their change (columns of `root`, rows, K)."""
    for rows, slab in latent.slabs((len(latent.parameters.thresholds) + 1) * root.shape[1]):
        with in_float64():
            found = _changes(
                latent.parameters, slab, root, _nodes(latent, slab), family=latent.family, link=latent.link
            )
        probs, changes = jax.device_get(found)
        yield probs[: rows.stop - rows.start], changes[:, : rows.stop - rows.start]


def bounded_interval(share: np.ndarray, error: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """A Wald interval on the logit scale, so inside [0, 1]."""
    with np.errstate(all="ignore"):
        factor = np.exp(np.minimum(reach * error / (share * (1 - share)), 700))
        lower, upper = (share / (share + (1 - share) * f) for f in (factor, 1 / factor))
    certain = (share <= 0) | (share >= 1)
    return np.where(certain, share, lower), np.where(certain, share, upper)


def log_odds_ratios(pair: Latent, covariance: Covariance) -> tuple[np.ndarray, np.ndarray]:
    """eta of the second row less eta of the first, and its error: by cutpoint, or once if all agree."""
    parameters, ((_, slab),) = pair.parameters, pair.slabs()
    shown = len(parameters.thresholds) if parameters.varying.size or parameters.scale.size else 1
    with in_float64():
        estimate, jacobian = jax.device_get(_difference(parameters, slab, np.arange(shown)))
    return estimate, covariance.errors_of(jacobian)


def _nodes(latent: Latent, slab: Slab) -> int | None:
    return count_nodes(slab.predictors(latent.parameters)[1]) if slab.unknown else None


@compiled
def _difference(parameters: Parameters, slab: Slab, cuts: Array) -> tuple[Array, Array]:
    flat, split = ravel_pytree(parameters)

    def difference(flat: Array) -> Array:
        eta = slab.predictors(split(flat))[0]
        return (eta[1] - eta[0])[cuts]

    return difference(flat), jax.jacrev(difference)(flat)


@compiled_by_model
def _changes(parameters: Parameters, slab: Slab, root: Array, nodes: Array | None, **model: Any) -> tuple[Array, Array]:
    flat, split = ravel_pytree(parameters)
    probs, change = jax.linearize(lambda flat: averaged(*slab.predictors(split(flat)), nodes, **model), flat)
    return probs, jax.vmap(change)(root.T)


@compiled_by_model
def _weighted_sum(
    parameters: Parameters, slab: Slab, weights: Array, nodes: Array | None, **model: Any
) -> tuple[Array, Array]:
    # Forward through each row's few predictors, then backward through the design, once for each level.
    flat, split = ravel_pytree(parameters)
    (eta, spread), pull_back = jax.vjp(lambda flat: slab.predictors(split(flat)), flat)

    def along(unit: Array) -> tuple[Array, Array]:
        tangents = jnp.broadcast_to(unit[None, :-1], eta.shape), jnp.broadcast_to(unit[-1], spread.shape)
        return jax.jvp(partial(averaged, nodes=nodes, **model), (eta, spread), tangents)

    probs, changes = jax.vmap(along, out_axes=(None, 0))(jnp.eye(eta.shape[1] + 1))
    jacobian = jax.vmap(lambda level: pull_back((level[:-1].T, level[-1]))[0], 2)(changes * weights[None, :, None])
    return weights @ probs, jacobian
