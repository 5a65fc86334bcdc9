"""The fit as a JAX function: its arguments and its result."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxordinal.errors import DataError, check_choice, check_count
from jaxordinal.fitting.differentiable import Estimator
from jaxordinal.fitting.status import Status
from jaxordinal.kernels.families import resolve
from jaxordinal.model.model import THRESHOLDS, Model
from jaxordinal.model.penalty import Ridge
from jaxordinal.runtime.compilation import compiled, explaining_exhaustion, trim
from jaxordinal.runtime.control import is_traced
from jaxordinal.runtime.devices import WHOLE, Devices, check_mesh
from jaxordinal.runtime.tuning import tuning_for
from jaxordinal.sources.arrays import Observations


class Estimate(NamedTuple):
    """A maximum-likelihood fit, as a pytree.

    Attributes:
        thresholds: (K - 1,).
        slopes: (p,), or (p, K - 1) if any column is cutpoint-specific.
        loglik: without the penalty.
        converged: False if there is no unique finite maximum, or it was not reached. The other
            fields are then only the last iterate, and their derivatives are 0.
        valid: whether no curves cross at a row of positive weight.
        steps: passes over the data.
        random_cov: G (d, d), or None without groups.
        modes: the conditional modes of b (num_groups, d), or None without groups.
        status: the code of a `Status`, which says why a fit did not converge.
    """

    thresholds: Array
    slopes: Array
    loglik: Array
    converged: Array
    valid: Array
    steps: Array
    random_cov: Array | None = None
    modes: Array | None = None
    status: Array | None = None


def estimate(
    x: ArrayLike,
    y: ArrayLike,
    num_categories: int,
    weights: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    nonparallel: bool | Sequence[int] = (),
    groups: ArrayLike | None = None,
    num_groups: int | None = None,
    z: ArrayLike | None = None,
    quadrature: int = 1,
    family: str = "cumulative",
    link: str = "logit",
    thresholds: str = "flexible",
    penalty: Ridge | None = None,
    max_steps: int = 100,
    mesh: Mesh | None = None,
) -> Estimate:
    """Fit a model to arrays, without constraints. It composes with `jit`, `vmap`, `grad` and `jacfwd`.

    Derivatives in `x`, `weights`, `offset`, `z` and `penalty` come from the optimality condition.
    Failure is reported by `converged` and `status`, never raised.

    Args:
        x: (n, p), with no intercept column.
        y: (n,), category codes 0..K-1.
        num_categories: K. It is static, like all that is not an array or the penalty.
        weights: (n,), frequencies. A row of weight 0 is absent.
        nonparallel: the columns with cutpoint-specific slopes, as indices or a mask, or True for all.
        groups: (n,), codes 0..num_groups-1 of one factor with random effects.
        z: (n, d), the columns of its correlated effects. By default an intercept.
        quadrature: 1 for Laplace's approximation, more for adaptive Gauss-Hermite nodes.
        mesh: devices to shard the rows over, along all of its axes.

    >>> x, y = jnp.repeat(jnp.array([[0.0], [1.0]]), 3, axis=0), jnp.array([0, 1, 2, 0, 1, 2])
    >>> fit = estimate(x, y, 3, weights=jnp.array([10.0, 20, 10, 4, 16, 20]))
    >>> bool(fit.converged), round(float(jnp.exp(fit.slopes[0])), 3)
    (True, 3.0)
    """
    chosen, latent = resolve(family, link)
    check_choice("thresholds", thresholds, THRESHOLDS)
    check_count("num_categories", num_categories, 2)
    check_count("max_steps", max_steps, 1)
    if not isinstance(penalty, Ridge | None):
        raise DataError(f"penalty must be a jo.Ridge, not a {type(penalty).__name__}.")
    if any(np.ndim(strength) for strength in jax.tree.leaves(penalty)):
        raise DataError("A Ridge holds one number for all slopes. Use jax.vmap for a batch of penalties.")
    given = Observations.checked(x, y, weights, offset, groups, z, num_groups=num_groups)
    width = given.x.shape[1]
    varying = _varying_columns(nonparallel if chosen.ordered else True, width)
    counts = len(varying), width - len(varying), 0
    model = Model(chosen, latent, int(num_categories) - 1, thresholds, *counts, given.random).with_nodes(quadrature)
    model.check(offset=offset is not None)
    if mesh is not None:
        check_mesh(mesh)
        if groups is not None:
            raise DataError("estimate cannot shard groups, as a device must hold whole ones. jo.fit(mesh=...) can.")
    trim()
    axes = () if mesh is None else mesh.axis_names
    estimator = Estimator(model, int(num_groups or 0), int(max_steps), tuning_for(_platform(given.x, mesh)), axes)
    with explaining_exhaustion("Use float32, map fewer fits at once, or pass mesh=. jo.fit can also stream the rows."):
        return _estimate(estimator, varying, mesh, given, penalty)


def _platform(x: Array, mesh: Mesh | None) -> str:
    """A traced array does not say where it will lie, so it is taken to be on the default device."""
    return Devices(mesh).platform if mesh is not None or is_traced(x) else next(iter(x.devices())).platform


def _varying_columns(nonparallel: bool | Sequence[int], n_columns: int) -> tuple[int, ...]:
    chosen = np.asarray(nonparallel)
    try:
        return tuple(np.unique(np.arange(n_columns)[chosen]).tolist()) if chosen.size else ()
    except IndexError as error:
        raise DataError(f"nonparallel={nonparallel!r} does not pick from the {n_columns} columns of x.") from error


@partial(compiled, quick=False, static_argnums=(0, 1, 2))
def _estimate(
    estimator: Estimator, varying: tuple[int, ...], mesh: Mesh | None, given: Observations, ridge: Ridge | None
) -> Estimate:
    model = estimator.model
    order = np.array([*varying, *(column for column in range(given.x.shape[1]) if column not in varying)], int)
    given = given._replace(x=given.x[:, order] if varying else given.x)
    # Nothing can raise here, so a negative strength makes the likelihood NaN.
    ridge = jax.tree.map(lambda strength: jnp.where(strength < 0, jnp.nan, jnp.asarray(strength, given.dtype())), ridge)
    fit = estimator.fit(given, ridge) if mesh is None else _sharded(estimator, mesh, given, ridge)
    user, converged = fit.parameters, fit.status == Status.CONVERGED.value
    slopes = user.shared
    if varying or not model.family.ordered:
        shared = jnp.broadcast_to(user.shared[:, None], (model.shared, model.cutpoints))
        slopes = jnp.concatenate([user.varying, shared])[np.argsort(order)]
    random_cov, modes = (user.random[0], fit.modes[0]) if model.random else (None, None)
    return Estimate(user.thresholds, slopes, fit.loglik, converged, fit.valid, fit.steps, random_cov, modes, fit.status)


def _sharded(estimator: Estimator, mesh: Mesh, given: Observations, ridge: Ridge | None) -> Any:
    """Each device runs the whole solver on its own rows, and only sums pass between them."""
    if jax.sharding.get_abstract_mesh().empty and all(
        jax.typeof(a).sharding.mesh.empty for a in jax.tree.leaves(given)
    ):
        mesh = Mesh(mesh.devices, mesh.axis_names)  # Explicit axes would need the caller to have set the mesh.
    if spare := -len(given.x) % mesh.size:
        given = given._replace(weights=jnp.ones(len(given.x), int) if given.weights is None else given.weights)
        given = jax.tree.map(lambda array: jnp.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1)), given)
    rows = PartitionSpec(mesh.axis_names)
    given = (jax.reshard if mesh.explicit_axes else jax.device_put)(given, NamedSharding(mesh, rows))
    return jax.shard_map(estimator.fit, mesh=mesh, in_specs=(rows, WHOLE), out_specs=WHOLE, check_vma=False)(
        given, ridge
    )
