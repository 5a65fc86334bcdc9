"""The fit as a JAX function: its arguments and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxordinal.errors import DataError, check_choice, check_count
from jaxordinal.kernels.families import resolve
from jaxordinal.model.model import THRESHOLDS, Model
from jaxordinal.model.penalties import ElasticNet, Firth, Ridge
from jaxordinal.model.scaling import Parameters
from jaxordinal.pipelines import arguments
from jaxordinal.pipelines.differentiable import TracedFit, fit_traced, gives_estimates
from jaxordinal.pipelines.optimality import Estimator, Inputs
from jaxordinal.runtime.compilation import compiled, explaining_exhaustion, trim
from jaxordinal.runtime.control import is_traced
from jaxordinal.runtime.devices import WHOLE, Devices, check_mesh
from jaxordinal.runtime.tuning import tuning_for
from jaxordinal.sources.arrays import padded
from jaxordinal.sources.observations import Layout, Observations
from jaxordinal.validity.domains import Box, Points


class StandardErrors(NamedTuple):
    """Each field has the shape of the same one in the `Estimate`."""

    thresholds: Array
    slopes: Array
    scale: Array | None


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
        random_cov: G (d, d), or None without groups. With several factors, a tuple of them.
        modes: the conditional modes of b (num_groups, d), laid out as `random_cov`.
        status: the code of a `Status`, which says why a fit did not converge, or that it lacks some levels.
        scale: (r,), the slopes of the scale columns, or None.
        cov: with `errors=True`, that of the thresholds, each column's slope or slopes in turn, and the scale slopes.
        se: with `errors=True`, the fields `thresholds`, `slopes` and `scale`. What has no error is NaN.
    """

    thresholds: Array
    slopes: Array
    loglik: Array
    converged: Array
    valid: Array
    steps: Array
    random_cov: Any = None
    modes: Any = None
    status: Array | None = None
    scale: Array | None = None
    cov: Array | None = None
    se: StandardErrors | None = None


def estimate(
    x: ArrayLike | Sequence[ArrayLike],
    y: ArrayLike,
    num_categories: int,
    weights: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    nonparallel: bool | Sequence[int] | Mapping[int, Any] = (),
    scale: ArrayLike | None = None,
    valid_on: Box | Points | None = None,
    groups: ArrayLike | Sequence[ArrayLike] | None = None,
    num_groups: int | Sequence[int] | None = None,
    z: ArrayLike | Sequence[ArrayLike | None] | None = None,
    quadrature: int = 1,
    family: str = "cumulative",
    link: str = "logit",
    thresholds: str = "flexible",
    penalty: Ridge | ElasticNet | Firth | None = None,
    start: Any = None,
    errors: bool = False,
    covariance: str = "model",
    clusters: ArrayLike | None = None,
    num_clusters: int | None = None,
    max_steps: int = 100,
    mesh: Mesh | None = None,
) -> Estimate:
    """Fit a model to arrays. It composes with `jit`, `vmap`, `grad` and `jacfwd`.

    Derivatives in `x`, `weights`, `offset`, `scale`, `z`, `valid_on` and `penalty` come from the optimality
    conditions. Failure is reported by `converged` and `status`, never raised.

    Args:
        x: (n, p), with no intercept column. Or a tuple of blocks of its columns, each (n, c) or (n,), so that `vmap`
            need not copy those that all fits share.
        y: (n,), category codes 0..K-1.
        num_categories: K. It is static, like all that is not an array, a domain, the start or the penalty.
        weights: (n,), frequencies. A row of weight 0 is absent.
        nonparallel: the columns with cutpoint-specific slopes, as indices or a mask, or True for all. A mapping
            from indices can give them scores, as in `fit`.
        scale: (n, r), the columns of the log of the latent scale.
        valid_on: a `Box` or `Points` in the columns of x. The curves then cross neither there nor at any row.
            Without it the fit is unconstrained.
        groups: (n,), codes 0..num_groups-1 of a factor with random effects. For several factors, `groups`,
            `num_groups` and any `z` are lists.
        z: (n, d), the columns of its correlated effects. By default an intercept.
        quadrature: 1 for Laplace's approximation. With one factor, more for adaptive Gauss-Hermite nodes.
        start: an earlier `Estimate`, or a pair (thresholds, slopes). One that cannot be used is ignored.
        errors: whether to give `cov` and `se`.
        covariance: "model" for the inverse of the observed information, or "sandwich".
        clusters: (n,), codes 0..num_clusters-1, for the sandwich.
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
    given = Observations.checked(x, y, weights=weights, offset=offset, scale=scale, clusters=clusters)
    given, sizes = given.with_groups(groups, num_groups, z)
    # The factor with most groups is eliminated first.
    factors = tuple(sorted(range(len(sizes)), key=lambda at: -sizes[at]))
    given = given._replace(groups=tuple(given.groups[at] for at in factors), z=tuple(given.z[at] for at in factors))
    varying = arguments.picked_columns("nonparallel", nonparallel if chosen.ordered else True, given.width)
    counts = len(varying), given.width - len(varying), 0 if given.scale is None else given.scale.shape[1]
    model = Model(chosen, latent, int(num_categories) - 1, thresholds, *counts, given.random).with_nodes(quadrature)
    model = model.with_trends(arguments.trends_in(nonparallel, varying, given.width))
    model = replace(model, jeffreys=isinstance(penalty, Firth))
    model.check(offset=offset is not None)
    arguments.check_errors(model, errors, covariance, clusters, num_clusters)
    order = (*varying, *(column for column in range(given.width) if column not in varying))
    layout = Layout(order, tuple(sizes[at] for at in factors), int(num_clusters or 0))
    arguments.check_factors(model, layout.num_groups)
    if mesh is not None:
        check_mesh(mesh)
        if groups is not None:
            raise DataError("estimate cannot shard groups, as a device must hold whole ones. jo.fit(mesh=...) can.")
    trim()
    tuning, axes = tuning_for(_platform(given.x[0], mesh)), () if mesh is None else mesh.axis_names
    estimator = Estimator(model, layout, covariance if errors else None, int(max_steps), tuning, axes)
    shrinkage = arguments.checked_shrinkage(penalty, [block.shape[1] for block in given.x], order, estimator.errors)
    if shrinkage.selects:
        model.check_selectable()
    inputs = Inputs(given, shrinkage if shrinkage.terms else None, arguments.checked_domain(valid_on, model))
    with explaining_exhaustion("Use float32, map fewer fits at once, or pass mesh=. jo.fit can also stream the rows."):
        fit = _estimate(estimator, mesh, inputs, arguments.checked_start(start, model, factors))

    def by_factor(values: tuple[Array, ...]) -> Any:
        ordered = tuple(values[at] for at in np.argsort(factors))
        return None if not ordered else ordered if isinstance(num_groups, Sequence) else ordered[0]

    return fit._replace(random_cov=by_factor(fit.random_cov), modes=by_factor(fit.modes))


def _platform(x: Array, mesh: Mesh | None) -> str:
    """A traced array does not say where it will lie, so it is taken to be on the default device."""
    return Devices(mesh).platform if mesh is not None or is_traced(x) else next(iter(x.devices())).platform


@partial(compiled, quick=False, static_argnums=(0, 1))
def _estimate(estimator: Estimator, mesh: Mesh | None, inputs: Inputs, start: Parameters | None) -> Estimate:
    model, order, dtype = estimator.model, np.array(estimator.layout.order, int), inputs.given.dtype()
    if (shrinkage := inputs.shrinkage) is not None:
        # Nothing can raise here, so a strength or a ratio that is out of range makes the likelihood NaN.
        is_sound = (shrinkage.slopes >= 0) & (shrinkage.differences >= 0) & (abs(shrinkage.l1_ratio - 0.5) <= 0.5)
        shrinkage = jax.tree.map(lambda number: jnp.where(is_sound, jnp.asarray(number, dtype), jnp.nan), shrinkage)
        inputs = inputs._replace(shrinkage=shrinkage)
    if start is not None:
        start = jax.tree.map(lambda part: part.astype(dtype), start)
        start = start.with_slopes(start.varying[order], model.varying)
    fit = fit_traced(estimator, inputs, start) if mesh is None else _sharded(estimator, mesh, inputs, start)

    def in_users_order(parameters: Parameters) -> tuple[Array, Array, Array | None]:
        slopes = parameters.slopes(by_cutpoint=not model.family.ordered)[np.argsort(order)]
        return parameters.thresholds, slopes, parameters.scale if model.scale else None

    parameters, modes, loglik, cov = fit.results
    thresholds, slopes, scale = in_users_order(fit.levels.spread(parameters))
    verdict = gives_estimates(fit.status), fit.valid, fit.steps
    found = Estimate(thresholds, slopes, loglik, *verdict, parameters.random, modes, fit.status, scale)
    if cov is None:
        return found

    # The place of each estimate in `cov`, or -1 where its threshold is infinite.
    places = ravel_pytree(parameters._replace(random=()))[1](jnp.arange(len(cov), dtype=dtype))
    places = jax.tree.map(lambda part: part.astype(jnp.int32), places)
    finite, sources = fit.levels.limits == 0, fit.levels.sources
    by_cutpoint = (jnp.where(finite[None], part[:, sources], -1) for part in (places.thresholds[None], places.varying))
    places = places._replace(thresholds=next(by_cutpoint)[0], varying=next(by_cutpoint))
    by_column = [*places.varying, *places.shared[:, None]]
    listed = jnp.concatenate([places.thresholds, *(by_column[at] for at in np.argsort(order)), places.scale])
    known, variances = listed >= 0, jnp.diagonal(cov)
    # The root of an unknown variance would put NaN into every gradient.
    errors = jnp.where(variances > 0, jnp.sqrt(jnp.where(variances > 0, variances, 1)), jnp.nan)
    se = jax.tree.map(lambda at: jnp.where(at >= 0, errors[at], jnp.nan), in_users_order(places))
    cov = jnp.where(known[:, None] & known[None], cov[listed][:, listed], jnp.nan)
    return found._replace(cov=cov, se=StandardErrors(*se))


def _sharded(estimator: Estimator, mesh: Mesh, inputs: Inputs, start: Parameters | None) -> TracedFit:
    """Each device runs the whole solver on its own rows, and only sums pass between them."""
    if jax.sharding.get_abstract_mesh().empty and all(
        jax.typeof(a).sharding.mesh.empty for a in jax.tree.leaves(inputs.given)
    ):
        mesh = Mesh(mesh.devices, mesh.axis_names)  # Explicit axes would need the caller to have set the mesh.
    rows: Any = PartitionSpec(mesh.axis_names)
    place = jax.reshard if mesh.explicit_axes else jax.device_put
    inputs = inputs._replace(given=place(padded(inputs.given, mesh.size), NamedSharding(mesh, rows)))
    specs = Inputs(rows, WHOLE, WHOLE), WHOLE  # type: ignore[arg-type]
    fit = jax.shard_map(partial(fit_traced, estimator), mesh=mesh, in_specs=specs, out_specs=WHOLE, check_vma=False)
    return fit(inputs, start)
