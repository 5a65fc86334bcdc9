"""Exact answers to whether a cumulative model is valid on a set of design rows.

The gap of pair j at x is (alpha_{j+1} - alpha_j) - x'(beta_{j+1} - beta_j).
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxordinal.errors import DataError
from jaxordinal.kernels.arrays import as_floats, check_parameters, check_shape
from jaxordinal.kernels.cumulative import threshold_gaps
from jaxordinal.kernels.probabilities import category_probs, cumulative_logits
from jaxordinal.runtime.control import is_traced, matmul
from jaxordinal.validity.domains import Box, Points, Polytope, check_bounds
from jaxordinal.validity.proofs import Proof, prove


class Certificate(NamedTuple):
    """The smallest gap on a domain, and where it is.

    Attributes:
        valid: whether every gap is at least 0 everywhere. Never true of NaN parameters.
        min_gap: -inf if it falls without bound; +inf with two categories, which have no gap.
        worst_point: (p,), a point of the domain with that gap. If the gap is unbounded, a finite
            point where it is -1 or less.
        pair: j, for the gap between cutpoints j and j + 1, counted from 0. It is category j + 1
            that goes negative. -1 with two categories.
        probabilities: (K,), signed, at `worst_point`.
    """

    valid: Array
    min_gap: Array
    worst_point: Array
    pair: Array
    probabilities: Array


def certify(
    thresholds: Any,
    slopes: Any = None,
    domain: Box | Points | Polytope | None = None,
    *,
    link: str = "logit",
    max_cells: int = 200_000,
    tolerance: float = np.inf,
) -> Certificate | Proof:
    """Prove or refute that no cumulative curves cross on a domain.

    `certify(thresholds, slopes, domain)` gives an exact `Certificate`. Over a `Box` or `Points` it works under `jit`
    and `vmap`, and `min_gap` can be differentiated. A `Polytope` is solved by linear programming, outside JAX. Outside
    a JAX transformation the answer is worked out in float64, and returned as NumPy.

    `certify(function, box)` gives a `Proof`, by branch and bound. It takes a JAX function, or an Equinox or NNX
    module, from one point (p,) to its cumulative logits (K - 1,). It is driven from Python.

    Args:
        link: it affects only `probabilities`.
        max_cells: for a function, about how many cells to bound before giving up.
        tolerance: for a function, go on until the smallest gap is known this closely. By default only its sign is.

    >>> certificate = certify([-2.0, 0.0], [[0.2, 0.8]], Box([0.0], [2.0]))
    >>> bool(certificate.valid), round(float(certificate.min_gap), 6), certificate.worst_point.tolist()
    (True, 0.8, [2.0])
    >>> certify(lambda x: jnp.array([0.0, 1.5]) - jnp.tanh(x[0] * x[1]) * jnp.arange(2), Box([-3, -3], [3, 3])).valid
    True
    """
    if callable(thresholds):
        return prove(thresholds, slopes if domain is None else domain, link, max_cells, tolerance)
    if domain is None and isinstance(slopes, Box):
        raise DataError(f"A {type(thresholds).__name__} is not a function. For a jo.Head, certify its logits method.")
    if not isinstance(domain, Box | Points | Polytope):
        raise DataError(f"certify takes a Box, Points or Polytope, not {type(domain).__name__}. A Grid is for sweep.")
    kernel: Any = {Box: _certify_box, Points: _certify_points, Polytope: _certify_polytope}[type(domain)]
    inputs = thresholds, slopes, *vars(domain).values()
    if isinstance(domain, Box) and not _is_traced(domain):  # Under a trace the kernel answers NaN instead.
        check_bounds(domain)
    if _is_traced(inputs):
        return kernel(*inputs, link)
    # JAX's default float32 would round a narrow crossing away, and wrap a large integer.
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        exact = (part.astype(float) if isinstance(part, jax.Array) else np.asarray(part, float) for part in inputs)
        return jax.device_get(kernel(*exact, link))


def gap_coefficients(thresholds: Array, slopes: Array) -> tuple[Array, Array]:
    """The gaps are `first - x @ second`. Both are NaN if a slope is not finite, or a threshold is NaN.

    Infinite thresholds at an end belong to levels of no probability, whose gaps are infinite wherever x is.
    """
    check_parameters(thresholds, slopes)
    by_cutpoint = jnp.broadcast_to(slopes[:, None], (len(slopes), len(thresholds))) if slopes.ndim == 1 else slopes
    spoilt = jnp.where(~jnp.isnan(thresholds).any() & jnp.isfinite(slopes).all(), 0, jnp.nan)
    if len(thresholds) == 1:
        return jnp.full_like(thresholds, jnp.inf) + spoilt, jnp.zeros_like(by_cutpoint)
    at_zero = threshold_gaps(thresholds)
    return at_zero + spoilt, jnp.where(jnp.isinf(at_zero)[None], 0, jnp.diff(by_cutpoint))


def _is_traced(tree: object) -> bool:
    return any(map(is_traced, jax.tree.leaves(tree)))


@partial(jax.jit, static_argnames="link")
def _certify_box(thresholds: Array, slopes: Array, lower: Array, upper: Array, link: str) -> Certificate:
    thresholds, slopes, lower, upper = as_floats(thresholds, slopes, lower, upper)
    at_zero, tilt = gap_coefficients(thresholds, slopes)
    for bound in (lower, upper):
        check_shape(bound, (len(slopes),) if bound.ndim else (), "a Box needs one bound for each slope")
    lower, upper = (jnp.broadcast_to(bound, (len(slopes),))[:, None] for bound in (lower, upper))

    inside = jnp.clip(0, lower, upper)
    corner = jnp.where(tilt > 0, upper, jnp.where(tilt < 0, lower, inside))
    endless = jnp.isinf(corner)
    corner = jnp.where(endless, inside, corner)
    gaps = jnp.where((lower <= upper).all(), at_zero - (corner * tilt).sum(0), jnp.nan)

    pull = jnp.where(endless, jnp.abs(tilt), 0).sum(0)
    distance = 2 * (1 + jnp.abs(gaps)) / jnp.where(pull > 0, pull, 1)
    points = jnp.where(endless, corner + jnp.sign(tilt) * jax.lax.stop_gradient(distance)[None], corner)
    return _certificate(thresholds, slopes, jnp.where((pull > 0) & ~jnp.isnan(gaps), -jnp.inf, gaps), points.T, link)


@partial(jax.jit, static_argnames="link")
def _certify_points(thresholds: Array, slopes: Array, x: Array, link: str) -> Certificate:
    thresholds, slopes, x = as_floats(thresholds, slopes, x)
    at_zero, tilt = gap_coefficients(thresholds, slopes)
    check_shape(x, (None, len(slopes)), "Points must have shape (n, p), one column for each slope")
    if not len(x):
        raise DataError("Points has no rows, so there is nothing to certify.")
    points = x[jnp.argmax(matmul(x, tilt), axis=0)]
    return _certificate(thresholds, slopes, at_zero - (points * tilt.T).sum(1), points, link)


def _certify_polytope(thresholds: ArrayLike, slopes: ArrayLike, a: Any, b: Any, link: str) -> Certificate:
    from jaxordinal.validity.polytopes import minimize_gap  # SciPy's optimisers are slow to import

    thresholds, slopes = as_floats(thresholds, slopes)
    if _is_traced((thresholds, slopes, a, b)):
        raise DataError("A Polytope is solved outside JAX, so it cannot be certified under jit, vmap or grad.")
    at_zero, tilt = (np.asarray(part, float) for part in gap_coefficients(thresholds, slopes))
    a, b = np.asarray(a), np.asarray(b)
    if a.ndim != 2 or a.shape[1] != len(slopes) or b.shape != a.shape[:1]:
        raise DataError(f"A Polytope needs a of shape (m, {len(slopes)}) and b (m,), not {a.shape} and {b.shape}.")
    if not np.isfinite(a).all() or np.isnan(b).any():
        raise DataError("The Polytope holds NaN, or an infinite entry of a.")
    gaps, points = zip(*(minimize_gap(*pair, a, b) for pair in zip(at_zero, tilt.T, strict=True)), strict=True)
    gaps, points = (jnp.asarray(np.array(part), thresholds.dtype) for part in (gaps, points))
    return _certificate(thresholds, slopes, gaps, points, link)


@partial(jax.jit, static_argnames="link")
def _certificate(thresholds: Array, slopes: Array, gaps: Array, points: Array, link: str) -> Certificate:
    pair = jnp.argmin(gaps)  # A NaN counts as the smallest.
    probabilities = category_probs(cumulative_logits(thresholds, slopes, points[pair]), link=link)
    return Certificate(gaps[pair] >= 0, gaps[pair], points[pair], pair - int(len(thresholds) == 1), probabilities)
