"""Batches of cells, examined on the device."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.devices import Devices
from jaxordinal.validity.bounds.enclosures import least
from jaxordinal.validity.bounds.interpreter import enclose
from jaxordinal.validity.bounds.programs import Program, program_of
from jaxordinal.validity.prover import Examined

_LIVE_COPIES = 8  # Of the largest array, which a cell may hold at one time.


class CellBounds:
    """Bounds the smallest entry of `function(point, *own)`, where each cell brings its own further arguments.

    The function is traced at once, in the caller's precision.
    """

    def __init__(self, function: Callable[..., Array], point: jax.ShapeDtypeStruct, *own: Any) -> None:
        self._program, constants = program_of(function, point, *own)
        self._point, self._own = point, own
        with jax.enable_x64(True):
            self._constants = jax.device_put(constants)

    @cached_property
    def batch(self) -> int:
        """How many cells one call takes. Finding it refuses an operation that cannot be bounded."""
        shapes = tuple(jax.ShapeDtypeStruct(part.shape, part.dtype) for part in (*self._own, *self._constants))
        tuning, numbers = Devices().tuning, _largest_array(self._program, self._point.shape, shapes)
        affordable = min(tuning.proof_numbers, tuning.budget // (8 * _LIVE_COPIES)) // numbers
        return min(2 ** max(affordable, 1).bit_length() // 2, tuning.proof_cells)

    def examine(self, lower: np.ndarray, upper: np.ndarray, *own: np.ndarray) -> Examined:
        return Examined(*self._in_batches(_examine, lower, upper, own))

    def span(self, lower: np.ndarray, upper: np.ndarray) -> list[np.ndarray]:
        """A lower and an upper bound that also hold for the function as its own precision rounds it."""
        return self._in_batches(_span, lower, upper, ())

    def _in_batches(self, kernel: Callable[..., Any], *cells: Any) -> list[np.ndarray]:
        count, parts = len(cells[0]), []
        with jax.enable_x64(True):
            for start in range(0, count, self.batch):
                rows = np.minimum(np.arange(start, start + self.batch), count - 1)
                batch = jax.tree.map(lambda part, rows=rows: part[rows], cells)
                parts.append(kernel(self._program, self._constants, np.False_, *batch))
        return [np.concatenate(field)[:count] for field in zip(*parts, strict=True)]


@lru_cache(maxsize=64)
def _largest_array(program: Program, shape: tuple[int, ...], given: tuple[jax.ShapeDtypeStruct, ...]) -> int:
    """Among those that depend on the cell."""
    with jax.enable_x64(True):
        corner = jax.ShapeDtypeStruct(shape, float)
        body = jax.make_jaxpr(partial(enclose, program))(corner, corner, given, False).jaxpr
    varying = set(body.invars[:2])
    for equation in body.eqns:
        if any(not hasattr(atom, "val") and atom in varying for atom in equation.invars):
            varying.update(equation.outvars)
    return max(1, *(math.prod(getattr(variable.aval, "shape", ())) for variable in varying))


@partial(compiled, static_argnums=0)
def _examine(program: Program, constants: Sequence[Any], never: Array, *cells: Any) -> tuple[Array, ...]:
    def of_cell(lower: Array, upper: Array, own: Sequence[Array]) -> tuple[Array, ...]:
        given = [*own, *constants]
        result, influence = enclose(program, lower, upper, given, never)
        # The centre finds a minimum inside the cell, and the corner to which the lowest bound falls one on its edge.
        tilt = result.generators[: len(lower), jnp.argmin(result.lower)]
        points = jnp.stack([lower / 2 + upper / 2, jnp.where(tilt < 0, upper, lower)])
        values = least(jax.vmap(program.run, (0, None))(points, given).astype(float).T)
        better = jnp.argmin(values)  # A NaN counts as the smallest.
        return least(result.lower), values[better], points[better], influence

    return jax.vmap(of_cell)(*cells)


@partial(compiled, static_argnums=0)
def _span(program: Program, constants: Sequence[Any], never: Array, *cells: Any) -> tuple[Array, ...]:
    def of_cell(lower: Array, upper: Array, _: Any) -> tuple[Array, ...]:
        result = enclose(program, lower, upper, constants, never, as_computed=True).result
        return least(result.lower), least(result.upper)

    return jax.vmap(of_cell)(*cells)
