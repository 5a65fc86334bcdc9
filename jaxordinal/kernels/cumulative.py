"""The cumulative family's log-probability under a user's thresholds, which may be tied or infinite.

A level between equal thresholds has no probability. Its rows get -inf, with derivatives of 0.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxordinal.kernels.families import Predictors, between_cuts
from jaxordinal.kernels.links import Link
from jaxordinal.kernels.slots import look_up
from jaxordinal.kernels.tails import log1mexp

_FEW_CUTPOINTS = 10  # Up to here, masked sums beat a scatter.
_MOST_SUMMED = 2**21  # Rows. Over more, XLA's plain sum loses digits in float32.
_MANY_ROWS = 8192  # From here, a chain of selections beats a gather.


def with_shared_location(link: Link, thresholds: Array, location: Array, log_scale: Array | None, y: Array) -> Array:
    """For locations and scales of the shape of `y`. A code that is out of range must be K."""
    y = jnp.where((threshold_gaps(thresholds) >= 0).all(), y, len(thresholds) + 1)
    if log_scale is None and len(thresholds) <= _FEW_CUTPOINTS and _can_be_summed(y, location.dtype):
        return _of_few_levels(link, thresholds, location, y)
    below, above, barrier = _barred(*_ends_of_rows(thresholds, y))
    if log_scale is None:
        return _between(link, below, above, location) + barrier
    has_low, has_high = below != -jnp.inf, above != jnp.inf
    cuts = jnp.where(has_low, below, 0), jnp.where(has_high, above, 0)  # An infinity would spoil the scale's gradient.
    return between_cuts(link, Predictors(cuts, location, log_scale), has_low, has_high) + barrier


def with_own_locations(link: Link, thresholds: Array, locations: Array, y: Array) -> Array:
    """For a location at each cutpoint, along the last axis. A code that is out of range must be K."""
    rises = jnp.where(locations[..., 1:] == locations[..., :-1], 0, jnp.diff(locations))  # Equal infinities too.
    ordered = jax.lax.broadcast_to_rank(threshold_gaps(thresholds), locations.ndim) >= rises
    y = jnp.where(ordered.all(-1), y, len(thresholds) + 1)
    below, above = _ends_of_rows(thresholds, y)
    low, high = (
        jnp.take_along_axis(locations, at[..., None], -1, mode="clip")[..., 0] for at in (jnp.maximum(y - 1, 0), y)
    )
    # Only the departures from one of the row's locations meet the thresholds, which keeps the gap exact.
    origin = jax.lax.stop_gradient(jnp.where(jnp.isinf(low), jnp.where(jnp.isinf(high), 0, high), low))
    ends = (jnp.where(jnp.isinf(end), end, end - (own - origin)) for end, own in ((below, low), (above, high)))
    below, above, barrier = _barred(*ends)
    return _between(link, below, above, origin) + barrier


def threshold_gaps(thresholds: Array) -> Array:
    """Their differences. Two equal infinities are in order too, and count as infinitely far apart."""
    endless = jnp.isinf(thresholds[1:]) & (thresholds[1:] == thresholds[:-1])
    return jnp.where(endless, jnp.inf, jnp.diff(thresholds))


def _ends(thresholds: Array) -> tuple[Array, Array]:
    """Of each level, and then NaN for the rows that have none."""
    low, high, none = (jnp.full(1, value, thresholds.dtype) for value in (-jnp.inf, jnp.inf, jnp.nan))
    return jnp.concatenate([low, thresholds, none]), jnp.concatenate([thresholds, high, none])


def _barred(below: Array, above: Array) -> tuple[Array, Array, Array]:
    """Ends that are safe to differentiate, and a barrier to add to the log-probability: 0, -inf or NaN."""
    is_open = above > below
    barrier = jnp.where(is_open, jnp.zeros_like(below), jnp.where(above == below, -jnp.inf, jnp.nan))
    return jnp.where(is_open, below, -jnp.inf), jnp.where(is_open, above, jnp.inf), barrier


def _ends_of_rows(thresholds: Array, y: Array) -> tuple[Array, ...]:
    """One look-up of a level's pair makes one sum of its gradient."""
    return jnp.unstack(look_up(jnp.stack(_ends(thresholds), -1), y), axis=-1)


def _between(link: Link, below: Array, above: Array, location: Array, log_share: Any = None) -> Array:
    return between_cuts(link, Predictors((below, above), location), below != -jnp.inf, above != jnp.inf, log_share)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _of_few_levels(link: Link, thresholds: Array, location: Array, y: Array) -> Array:
    below, above, barrier, log_share, _ = _from_levels(thresholds, y)
    return _between(link, below, above, location, log_share) + barrier


@_of_few_levels.defjvp
def _of_few_levels_jvp(link: Link, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """Each row's few derivatives are found first, so that the thresholds' gradient is one masked sum of them."""
    thresholds, location, y = primals
    below, above, barrier, log_share, slope = _from_levels(thresholds, y)
    values, pull_back = jax.vjp(partial(_between, link), below, above, location, log_share)
    by_below, by_above, by_location, by_log_share = pull_back(jnp.ones_like(values))
    by_below, by_above = by_below - slope * by_log_share, by_above + slope * by_log_share
    cut = jax.lax.broadcasted_iota(y.dtype, (len(thresholds), *y.shape), 0)
    is_below, is_above = cut + 1 == y[None], cut == y[None]
    if _are_few(y):  # A product is the quickest, but in float32 it would lose terms of a long sum.
        moves = partial(jnp.tensordot, tangents[0], axes=1, precision="highest")
        change = by_below * moves(is_below.astype(values.dtype)) + by_above * moves(is_above.astype(values.dtype))
    else:
        by_threshold = jnp.where(is_below, by_below[None], jnp.where(is_above, by_above[None], 0))
        change = (by_threshold * tangents[0].reshape(-1, *[1] * y.ndim)).sum(0)
    return values + barrier, by_location * tangents[1] + change


def _from_levels(thresholds: Array, y: Array) -> list[Array]:
    """Each row's ends, barrier and `log_share`, and the slope of that in the width. Each level's are found once."""
    below, above, barrier = _barred(*_ends(thresholds))
    widths = jnp.where(jnp.isinf(above - below), 1, above - below)
    tables = below, above, barrier, *jax.jvp(log1mexp, (widths,), (jnp.ones_like(widths),))
    tables = jax.lax.optimization_barrier(tables)  # XLA would otherwise work them out again for each row.
    return [look_up(table, y) if _are_few(y) else _selected(table, y) for table in tables]


def _can_be_summed(y: Array, dtype: Any) -> bool:
    return dtype == jnp.float64 or (isinstance(y.size, int) and y.size <= _MOST_SUMMED)


def _are_few(y: Array) -> bool:
    return isinstance(y.size, int) and y.size < _MANY_ROWS  # An exported function's size is a symbol.


def _selected(table: Array, y: Array) -> Array:
    """table[y], in a form that XLA fuses into whatever uses it."""
    values = table[-1]
    for code in range(len(table) - 1):
        values = jnp.where(y == code, table[code], values)
    return values
