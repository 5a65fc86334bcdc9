"""Proofs that a JAX function's cumulative logits cross nowhere in a box."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.errors import DataError, check_count
from jaxordinal.kernels.arrays import as_floats
from jaxordinal.kernels.probabilities import category_probs
from jaxordinal.runtime.compilation import explaining_exhaustion, trim
from jaxordinal.runtime.control import is_traced
from jaxordinal.validity.bounds.cells import CellBounds
from jaxordinal.validity.domains import Box, check_bounds
from jaxordinal.validity.prover import Prover


class Proof(NamedTuple):
    """What is known of a function's smallest gap on a box. Its truth value is that of `valid`.

    Attributes:
        valid: whether no gap is negative, which is true only when that is proven.
        proven: False if the budget ran out with neither a proof nor a point that crosses.
        min_gap: the smallest gap that was found, at `worst_point`. A NaN there counts as crossing.
        lower_bound: no gap in the box is smaller.
        pair, probabilities: as in a `Certificate`.
        cells: how many were bounded.
    """

    valid: bool
    proven: bool
    min_gap: float
    lower_bound: float
    worst_point: np.ndarray
    pair: int
    probabilities: np.ndarray
    cells: int

    def __bool__(self) -> bool:
        return self.valid


def prove(function: Callable[[Array], Array], box: object, link: str, max_cells: int, tolerance: float) -> Proof:
    lower, upper = _corners(box)
    check_count("max_cells", max_cells, 1)
    if not tolerance > 0:
        raise DataError(f"tolerance must be above 0, not {tolerance!r}.")
    trim()
    point = jax.ShapeDtypeStruct(lower.shape, jnp.result_type(float))
    bounds = CellBounds(partial(gaps_of, function), point)

    def is_settled(bound: np.ndarray, lowest: np.ndarray) -> np.ndarray:
        return ((bound >= 0) | (lowest < 0)) & (bound >= lowest - tolerance)

    with explaining_exhaustion("Free other arrays on it."):
        search = lower, upper, np.where(upper > lower, upper - lower, 1), bounds.batch, is_settled, max_cells
        found = Prover(lambda cells: bounds.examine(cells.lower, cells.upper), *search).bracket(1)
    bound, gap, worst = float(found.bound[0]), float(found.value[0]), found.point[0]
    eta = function(jnp.asarray(worst, point.dtype))
    probabilities, pair = np.asarray(category_probs(eta, link=link)), int(np.argmin(np.diff(np.asarray(eta, float))))
    return Proof(bound >= 0, bound >= 0 or not gap >= 0, gap, bound, worst, pair, probabilities, int(found.cells[0]))


def gaps_of(function: Callable[[Array], Array], point: Array) -> Array:
    (eta,) = as_floats(function(point))
    if eta.ndim != 1 or len(eta) < 2:
        raise DataError(f"The function must give one point's K - 1 >= 2 cumulative logits, not shape {eta.shape}.")
    return jnp.diff(eta)


def _corners(box: object) -> list[np.ndarray]:
    if not isinstance(box, Box):
        raise DataError(f"A function is certified on a Box, not a {type(box).__name__}. sweep takes a Grid or Points.")
    if any(map(is_traced, jax.tree.leaves(box))):
        raise DataError("The proof for a function is driven from Python, so it cannot run under jit, vmap or grad.")
    check_bounds(box)
    lower, upper = np.broadcast_arrays(np.asarray(box.lower, float), np.asarray(box.upper, float))
    if lower.ndim != 1 or not lower.size:
        raise DataError(f"The Box must give the function's input a shape (p,), but its bounds have {lower.shape}.")
    with np.errstate(over="ignore"):
        if not np.isfinite(upper - lower).all():
            raise DataError("A function is certified on a finite Box. Bound every column.")
    return [lower, upper]
