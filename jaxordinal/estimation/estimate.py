"""The fit as a JAX function."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxordinal.errors import DataError, check_choice
from jaxordinal.estimation.layout import THRESHOLDS, Layout
from jaxordinal.estimation.packing import chunk_rows
from jaxordinal.estimation.penalty import Ridge, penalty_matrix
from jaxordinal.estimation.rows import Rows, losses, predictors
from jaxordinal.estimation.scaling import Basis, Scaling
from jaxordinal.estimation.sums import Chunk, scan_chunks
from jaxordinal.kernels.arrays import as_codes, as_floats, check_shape, matmul
from jaxordinal.kernels.families import resolve
from jaxordinal.optim.implicit import as_minimizer
from jaxordinal.optim.information import Evaluation
from jaxordinal.optim.loops import minimize_traced
from jaxordinal.optim.newton import NewtonState, Status


class Estimate(NamedTuple):
    """A maximum-likelihood fit, as a pytree.

    Attributes:
        thresholds: (K - 1,).
        slopes: (p,), or (p, K - 1) if any column is cutpoint-specific.
        loglik: without the penalty.
        converged: False if there is no unique finite maximum, or it was not reached. The other
            fields are then only the last iterate.
        valid: whether no curves cross at a row of positive weight.
        steps: passes over the data.
    """

    thresholds: Array
    slopes: Array
    loglik: Array
    converged: Array
    valid: Array
    steps: Array


def estimate(
    x: ArrayLike,
    y: ArrayLike,
    num_categories: int,
    weights: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    nonparallel: bool | Sequence[int] = (),
    family: str = "cumulative",
    link: str = "logit",
    thresholds: str = "flexible",
    penalty: Ridge | None = None,
    max_steps: int = 100,
) -> Estimate:
    """Fit a model to arrays, without constraints. It composes with `jit`, `vmap` and `grad`.

    Derivatives in `x`, `weights`, `offset` and `penalty` come from the optimality condition.
    Failure is reported by `converged`, never raised.

    Args:
        x: (n, p), with no intercept column.
        y: (n,), category codes 0..K-1.
        num_categories: K. It is static, as are the strings and `nonparallel`.
        weights: (n,), frequencies. A row of weight 0 is absent.
        nonparallel: the columns with cutpoint-specific slopes, as indices or a mask, or True for all.

    >>> x, y = jnp.repeat(jnp.array([[0.0], [1.0]]), 3, axis=0), jnp.array([0, 1, 2, 0, 1, 2])
    >>> fit = estimate(x, y, 3, weights=jnp.array([10.0, 20, 10, 4, 16, 20]))
    >>> bool(fit.converged), round(float(jnp.exp(fit.slopes[0])), 3)
    (True, 3.0)
    """
    model, latent = resolve(family, link)
    check_choice("thresholds", thresholds, THRESHOLDS)
    if num_categories < 2:
        raise DataError(f"num_categories is {num_categories}, but a model needs at least 2.")
    x, y = jnp.asarray(x), jnp.asarray(y)
    check_shape(x, (None, None), "x must have shape (n, p); use jax.vmap for a batch of fits")
    varying = _varying_columns(nonparallel if model.ordered else True, x.shape[1])
    layout = Layout(model, latent, int(num_categories) - 1, thresholds, len(varying), x.shape[1] - len(varying))
    layout.check(offset=offset is not None)
    return _estimate(layout, varying, max_steps, x, y, weights, offset, penalty or Ridge())


def _varying_columns(nonparallel: bool | Sequence[int], n_columns: int) -> tuple[int, ...]:
    chosen = np.asarray(nonparallel)
    try:
        return tuple(np.unique(np.arange(n_columns)[chosen]).tolist()) if chosen.size else ()
    except IndexError as error:
        raise DataError(f"nonparallel={nonparallel!r} does not pick from the {n_columns} columns of x.") from error


@partial(jax.jit, static_argnums=(0, 1, 2))
def _estimate(
    layout: Layout,
    varying: tuple[int, ...],
    max_steps: int,
    x: Array,
    y: Array,
    weights: ArrayLike | None,
    offset: ArrayLike | None,
    ridge: Ridge,
) -> Estimate:
    order = np.array([*varying, *(column for column in range(x.shape[1]) if column not in varying)], int)
    rows, scaling, deviations = _standardized(layout, x[:, order] if varying else x, y, weights, offset)
    ridge = jax.tree.map(lambda strength: jnp.asarray(strength, deviations.dtype), ridge)
    penalty = penalty_matrix(layout, ridge, deviations)

    def evaluate(params: Array, data: tuple[Chunk, Array]) -> Evaluation:
        return scan_chunks(layout, params, *data)

    # An absent row may cross, and 0 times NaN is NaN. Category 0 cannot cross.
    absent = rows.weights == 0
    fixed = jax.lax.stop_gradient((_in_chunks(layout, rows._replace(y=jnp.where(absent, 0, rows.y))), penalty))
    counts = jax.ops.segment_sum(jax.lax.stop_gradient(rows.weights), rows.y, layout.cutpoints + 1)
    start = layout.start(layout.family.null_thresholds(layout.link, counts))
    params, state, steps = _climb(layout, *fixed, start, max_steps)

    # Absent rows that are sound at the optimum return, so that derivatives in their weights are right.
    unsound = ~jnp.isfinite(losses(layout, rows, predictors(layout, layout.unpack(params), rows)))
    chunks = _in_chunks(layout, rows._replace(y=jnp.where(absent & unsound, 0, rows.y)))
    params = as_minimizer(evaluate, params, (chunks, penalty))

    coefficients = layout.unpack(params)
    user = scaling.to_user(coefficients)
    slopes = user.shared
    if varying or not layout.family.ordered:
        shared = jnp.broadcast_to(user.shared[:, None], (layout.shared, layout.cutpoints))
        slopes = jnp.concatenate([user.varying, shared])[np.argsort(order)]
    steps_up = jnp.diff(coefficients.cuts, axis=0)
    ordered = ((matmul(steps_up, rows.cut_design) >= 0) | absent[None] if varying else steps_up >= 0).all()
    loglik = -scan_chunks(layout, params, chunks, jnp.zeros_like(penalty)).value
    converged = (state.status == Status.CONVERGED) & (state.damping == 0)
    valid = jnp.isfinite(loglik) & (ordered | (not layout.family.can_cross))
    return Estimate(user.thresholds, slopes, loglik, converged, valid, steps)


def _climb(
    layout: Layout, chunks: Chunk, penalty: Array, start: Array, max_steps: int
) -> tuple[Array, NewtonState, Array]:
    def descend(chunks: Chunk, start: Array) -> tuple[Array, NewtonState, Array]:
        return minimize_traced(lambda params: scan_chunks(layout, params, chunks, penalty), start, max_steps)

    if layout.link.log_concave:
        return descend(chunks, start)
    # Rows with outlying covariates can make a second maximum, so also start from a fit that discounts them.
    rows = chunks.rows
    distance = jnp.square(jnp.concatenate([rows.varying, rows.shared], axis=1)).max(1, initial=0)
    robust = descend(Chunk(rows._replace(weights=rows.weights / (1 + (distance / 2) ** 4))), start)[1].anchor
    ends = jax.lax.map(partial(descend, chunks), jnp.stack([start, robust]))
    return jax.tree.map(lambda both: both[jnp.argmin(ends[1].value)], ends)


def _standardized(
    layout: Layout, x: Array, y: Array, weights: ArrayLike | None, offset: ArrayLike | None
) -> tuple[Rows, Scaling, Array]:
    """The rows with centred and scaled columns, the way back, and those columns' deviations."""
    n_rows = len(x)
    weights = jnp.ones(n_rows, int) if weights is None else weights
    x, weights, offset = as_floats(x, weights, jnp.zeros(n_rows, int) if offset is None else offset)
    for name, array in {"y": y, "weights": weights, "offset": offset}.items():
        check_shape(array, (n_rows,), f"{name} must have one entry for each row of x")
    y, in_range = as_codes(y, layout.cutpoints + 1)
    sound = in_range & jnp.isfinite(x).all(1) & jnp.isfinite(offset)
    weights = jnp.where((weights == 0) | (sound & (weights > 0)), weights, jnp.nan)
    x, offset = jnp.where(sound[None], x.T, 0), jnp.where(sound, offset, 0)

    share = weights / weights.sum()
    centre = matmul(x, share)
    centred = x - jax.lax.stop_gradient(centre)[:, None]
    variance = matmul(centred**2, share) - matmul(centred, share) ** 2
    varies = variance > (16 * jnp.finfo(x.dtype).eps * centre) ** 2
    deviation = jnp.sqrt(jnp.where(varies, variance, 1))
    centre, spread, shift = jax.lax.stop_gradient((centre, deviation, matmul(offset, share)))
    x = jnp.where(varies[:, None], centred / spread[:, None], 0)
    rows = Rows(y, weights, offset - shift, x[: layout.varying], x[layout.varying :], x[:0])
    return (rows, Scaling(Basis(centre, spread), Basis(centre[:0], spread[:0]), offset=shift), deviation / spread)


def _in_chunks(layout: Layout, rows: Rows) -> Chunk:
    n_rows = len(rows.y)
    count = max(-(-n_rows // chunk_rows(layout, max(n_rows, 2**13))), 1)
    size = -(-n_rows // count)

    def split(array: Array) -> Array:
        padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count * size - n_rows)])
        return jnp.moveaxis(padded.reshape(*array.shape[:-1], count, size), -2, 0)

    return Chunk(jax.tree.map(split, rows))
