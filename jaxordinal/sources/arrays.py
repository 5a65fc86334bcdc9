"""A user's traced arrays as a problem, and as batches. Bad values become NaN, since nothing can raise."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.errors import DataError, check_count
from jaxordinal.kernels.arrays import as_codes, check_shape
from jaxordinal.kernels.slots import sum_into
from jaxordinal.model.batch import Batch, Groups, Modes
from jaxordinal.model.blocks import Dense
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.runtime.devices import core_count
from jaxordinal.runtime.tuning import Tuning
from jaxordinal.sources.problem import SAMPLE_SHARE, Design, Grouping, Problem
from jaxordinal.sources.sizes import SMALL_DATA, most_rows
from jaxordinal.sources.source import Pass, add_trees
from jaxordinal.sources.stacked import Stacked, across_devices, scan_batches

T = TypeVar("T")
_SAMPLED_ROWS = 2**18  # From here, a start from a sample saves more than it takes to compile.
_BATCHES_IN_LANE, _MOST_LANES = 4, 4  # Each lane is compiled apart, so it must have work enough to repay that.


class Observations(NamedTuple):
    """Arrays with a row for each observation. All but the first two may be None."""

    x: Any
    y: Any
    weights: Any
    offset: Any
    groups: Any
    z: Any

    @classmethod
    def checked(cls, *arrays: Any, num_groups: int | None) -> "Observations":
        given = cls(*(None if array is None else jnp.asarray(array) for array in arrays))
        check_shape(given.x, (None, None), "x must have shape (n, p); use jax.vmap for a batch")
        if not len(given.x):
            raise DataError("x has no rows.")
        for name in ("y", "weights", "offset", "groups"):
            if (array := getattr(given, name)) is not None:
                check_shape(array, (len(given.x),), f"{name} must have one entry for each row of x")
        if given.groups is not None:
            check_count("num_groups", num_groups, 1)
        elif num_groups is not None or given.z is not None:
            raise DataError("num_groups and z describe random effects, so they need groups.")
        if given.z is not None:
            check_shape(given.z, (len(given.x), None), "z must have shape (n, d)")
        return given

    @property
    def random(self) -> tuple[tuple[int, ...], ...]:
        """As in a `Model`."""
        return () if self.groups is None else ((1 if self.z is None else self.z.shape[1],),)

    def dtype(self, *others: Array) -> Any:
        arrays = [array for array in (self.x, self.weights, self.offset, self.z, *others) if array is not None]
        dtype = jnp.result_type(*(array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)), float)
        return dtype if jnp.finfo(dtype).bits >= 32 else jnp.float32  # Half precision cannot hold a sum over rows.

    def as_problem(self, model: Model, num_groups: int, dtype: Any, *, keep_absent: bool = False) -> Problem:
        """A row of weight 0 is absent, and is blanked. Any other that cannot be used makes the likelihood NaN.

        Args:
            keep_absent: blank only what is not finite, so that such a row has a derivative in its weight.
        """
        weights: Any = jnp.ones(len(self.y), dtype) if self.weights is None else self.weights.astype(dtype)
        absent = weights == 0

        def blanked(values: Array) -> Any:
            values = values.astype(dtype)
            if self.weights is None:
                return values
            unused = jnp.broadcast_to(absent, values.shape)
            return jnp.where(unused & ~jnp.isfinite(values) if keep_absent else unused, 0, values)

        y: Any
        index: Any
        (y, known), groupings = as_codes(self.y, model.cutpoints + 1), []
        if self.groups is not None:
            index, known_group = as_codes(self.groups, num_groups)
            z = blanked(jnp.ones((1, len(y)), dtype) if self.z is None else self.z.T)
            known, groupings = known & known_group, [Grouping(index, num_groups, [z])]
        x, offset = blanked(self.x.T), None if self.offset is None else blanked(self.offset)
        design = Design(len(y), x[: model.varying], x[model.varying :], (), offset, groupings)
        weights = jnp.where(absent | (known & (weights > 0)), weights, jnp.nan)
        y = y if keep_absent else jnp.where(absent, 0, y)  # Category 0 cannot cross, and 0 times NaN is NaN.
        return Problem(design, y, model.cutpoints + 1, weights)


def as_batch(problem: Problem, scaling: Scaling | None = None) -> Batch:
    """All the rows of a traced problem, in internal units or else the user's."""
    design, groups, q = problem.design, None, len(problem.design.varying)
    x: Any = design.location if scaling is None else scaling.location.applied(design.location)
    offset = design.offset if scaling is None or design.offset is None else design.offset - scaling.offset
    if design.groupings:
        (grouping,) = design.groupings
        z = grouping.columns if scaling is None else scaling.random[0].applied(grouping.columns)
        groups = Groups((z,), (grouping.index,), (grouping.index,), None)
    return Batch(x[:q], Dense(x[q:]), Dense(x[:0]), offset, problem.y, problem.weights, None, groups)


def _cut_off(rows: Array) -> Array:
    """Some rows of an array, behind a barrier. XLA would otherwise transpose the whole array, and so copy it."""
    return jax.lax.optimization_barrier(rows.ravel()).reshape(rows.shape)


@dataclass(frozen=True)
class Arrays:
    """What a `Problem` offers a fit, for traced arrays.

    Like a stream, it makes its problem anew for each use. XLA then fuses that work into the use,
    where a stored problem would be a copy of the design.

    Attributes:
        axes: those of a `shard_map` in which `given` is one device's share of the rows.
        keep_absent: as in `as_problem`, for the rows that are differentiated.
    """

    given: Observations
    model: Model
    num_groups: int
    tuning: Tuning
    axes: tuple[Any, ...] = ()
    keep_absent: bool = False
    changes: tuple[Callable[[Problem], Problem], ...] = ()

    @property
    def n_rows(self) -> int:
        return len(self.given.y)

    @property
    def problem(self) -> Problem:
        problem = self.given.as_problem(self.model, self.num_groups, self.given.dtype(), keep_absent=self.keep_absent)
        for change in self.changes:
            problem = change(problem)
        return problem

    @property
    def outline(self) -> Problem:
        """A sample, which is the same on every device."""
        sample = self.sample(0)
        if not self.axes:
            return sample.problem

        def gathered(array: Array) -> Array:
            if not array.size:  # XLA cannot gather an array of no columns.
                return jnp.zeros((len(array) * jax.lax.axis_size(self.axes), 0), array.dtype)
            return jax.lax.all_gather(array, self.axes, tiled=True)

        return replace(sample, given=jax.tree.map(gathered, sample.given)).problem

    def counts(self) -> Any:
        """As they were before any change."""
        problem: Any = replace(self, changes=()).problem
        return across_devices(sum_into(problem.weights, problem.y, problem.n_categories), add_trees, self.axes)

    def sample(self, batch_rows: int) -> "Arrays":
        """It is compiled apart in any case, so it need not fill whole batches."""
        if self.n_rows < _SAMPLED_ROWS:
            return self
        # One row from each stretch. Multiples of the golden ratio choose it, so no period of the table is followed.
        stretches = jnp.arange(self.n_rows // SAMPLE_SHARE, dtype=jnp.uint32)
        chosen = SAMPLE_SHARE * stretches + stretches * np.uint32(0x9E3779B9) // np.uint32(2**32 // SAMPLE_SHARE)
        return replace(self, given=jax.tree.map(lambda array: _cut_off(array[chosen]), self.given))

    def is_shown_by(self, sample: Any) -> bool:
        return True  # That cannot be known here. A sample that lacks a level has no fit, and is then ignored.

    def changed(self, change: Callable[[Problem], Problem]) -> "Arrays":
        return replace(self, changes=(*self.changes, change))

    def reduce(self, measure: Callable[[Problem], T], combine: Callable[[T, T], T]) -> T:
        """Part by part, so that no temporary is as large as the design, unless the result is to be differentiated."""
        count = 1 if self.keep_absent else self.n_batches(self.model)
        if count == 1:
            return across_devices(measure(self.problem), combine, self.axes)
        measured = jax.jit(lambda number: measure(self.part(number, count)))

        def advance(total: T, number: Array) -> tuple[T, None]:
            result = measured(number)
            return jax.tree.map(partial(jnp.where, number == 0), result, combine(total, result)), None

        numbers = jnp.arange(count)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(measured, numbers[0]))
        return across_devices(jax.lax.scan(advance, blank, numbers)[0], combine, self.axes)

    def part(self, number: Array, count: int) -> Problem:
        """One of `count` equal slices. The last is moved back to fit, and the rows that it repeats are absent."""
        length = -(-self.n_rows // count)
        start = jnp.minimum(number * length, self.n_rows - length)
        given = jax.tree.map(lambda array: _cut_off(jax.lax.dynamic_slice_in_dim(array, start, length)), self.given)
        part = replace(self, given=given).problem
        fresh = start + jnp.arange(length, dtype=start.dtype) >= number * length
        weights: Any = jnp.where(fresh, part.frequencies, 0)
        return replace(part, weights=weights)

    def n_batches(self, model: Model) -> int:
        """Groups may have their rows anywhere, so a mixed model is one batch."""
        return 1 if model.random else -(-self.n_rows // most_rows(model, self.tuning, max(self.n_rows, 2 * SMALL_DATA)))

    def source(self, model: Model, scaling: Scaling) -> "Stacked | Sliced":
        count = self.n_batches(model)
        return self.stacked(model, scaling) if count == 1 else Sliced(self, scaling, count)

    def stacked(self, model: Model, scaling: Scaling) -> Stacked:
        """A copy in internal units, which can be differentiated at the cost of one more pass."""
        batch, zeros, count = as_batch(self.problem, scaling), None, self.n_batches(model)
        if model.random:
            effects = sum(model.random[0])
            blank = partial(jnp.zeros, dtype=batch.weights.dtype)
            zeros = Modes((blank((1, effects, self.num_groups)),), (blank((1, effects, effects, self.num_groups)),))
        else:
            batch = batch._replace(groups=None)
        length = -(-self.n_rows // count)

        def split(array: Array) -> Array:
            padded = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, count * length - self.n_rows)])
            return jnp.moveaxis(padded.reshape(*array.shape[:-1], count, length), -2, 0)

        return Stacked(jax.tree.map(split, batch), zeros, self.axes)


@dataclass(frozen=True)
class Sliced:
    """A `Source` that cuts each batch from the user's arrays when it is needed, and so never copies the design."""

    rows: Arrays
    scaling: Scaling
    n_batches: int
    zero_modes = None
    allows_idle_cuts = False

    @property
    def batch_rows(self) -> int:
        return -(-self.rows.n_rows // self.n_batches)

    @property
    def n_location(self) -> int:
        return int(self.rows.given.x.shape[1])

    def fold(self, work: Pass, model: Any, empty: Any, constants: Any, states: Any = None) -> tuple[Any, Any]:
        # XLA runs separate loops side by side, so on a CPU each core gets a lane of the batches.
        lanes = min(core_count(), _MOST_LANES, self.n_batches // _BATCHES_IN_LANE) if self.rows.tuning.threads else 1
        lanes = max(lanes, 1)
        numbers = np.arange(-(-self.n_batches // lanes) * lanes).reshape(lanes, -1)
        lane = jax.jit(lambda some: scan_batches(work, model, empty, constants, self._batch, some)[0])
        return across_devices(reduce(work.merge, map(lane, numbers)), work.merge, self.rows.axes), None

    def _batch(self, number: Array) -> tuple[Batch, None]:
        return as_batch(self.rows.part(number, self.n_batches), self.scaling)._replace(groups=None), None
