"""Traced rows, and the sources that cut them into batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.kernels.arrays import as_codes
from jaxordinal.kernels.slots import look_up, sum_into
from jaxordinal.model.batch import Batch, Modes
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.runtime.devices import core_count
from jaxordinal.runtime.tuning import Tuning
from jaxordinal.sources.observations import Layout, Observations, as_batch
from jaxordinal.sources.problem import SAMPLE_SHARE, Problem
from jaxordinal.sources.sizes import SMALL_DATA, most_rows
from jaxordinal.sources.source import Pass, add_trees
from jaxordinal.sources.stacked import Stacked, across_devices, scan_batches

_SAMPLED_ROWS = 2**18  # From here, a start from a sample saves more than it takes to compile.
_STORED_NUMBERS = 2**20  # A design up to this size is standardised once and kept, which spares each pass a quarter.
_BATCHES_IN_LANE, _MOST_LANES = 4, 4  # Each lane is compiled apart, so it must have work enough to repay that.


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
        level_counts: after `without_empty_levels`, the weight of each level that was given.
    """

    given: Observations
    model: Model
    layout: Layout
    tuning: Tuning
    axes: tuple[Any, ...] = ()
    keep_absent: bool = False
    changes: tuple[Callable[[Problem], Problem], ...] = ()
    level_counts: Any = None

    @property
    def n_rows(self) -> int:
        return len(self.given.y)

    @property
    def problem(self) -> Problem:
        problem = self.given.as_problem(self.model, self.layout, self.given.dtype(), keep_absent=self.keep_absent)
        if self.level_counts is not None:
            problem = replace(problem, n_levels=self._n_levels)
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
        if self.level_counts is not None:
            empty = self.level_counts == 0
            return self.level_counts[jnp.argsort(empty, stable=True)]
        problem: Any = replace(self, changes=()).problem
        return across_devices(sum_into(problem.weights, problem.y, problem.n_categories), add_trees, self.axes)

    def without_empty_levels(self, counts: Any) -> "Arrays":
        """With the levels that have weight numbered from 0. Shapes are fixed, so the last cutpoints fall idle."""
        y, known = as_codes(self.given.y, len(counts))
        ranks = jnp.maximum(jnp.cumsum(counts != 0, dtype=jnp.int32) - 1, 0)
        return replace(self, given=self.given._replace(y=jnp.where(known, look_up(ranks, y), -1)), level_counts=counts)

    @property
    def used_cuts(self) -> Any:
        """A mask of the cutpoints that are not idle, or None if none can be."""
        if self.level_counts is None:
            return None
        return jnp.arange(1, self.model.cutpoints + 1, dtype=jnp.int32) < self._n_levels

    @property
    def _n_levels(self) -> Any:
        return (self.level_counts != 0).sum(dtype=jnp.int32)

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

    def reduce[T](self, measure: Callable[[Problem], T], combine: Callable[[T, T], T]) -> T:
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
        if count > 1:
            sliced = Sliced(self, scaling, count)
            if self.n_rows * self.given.width > _STORED_NUMBERS or count >= 2 * _BATCHES_IN_LANE:
                return sliced
            return Stacked(jax.lax.map(sliced.batch, np.arange(count))[0], None, self.axes)
        batch = as_batch(self.problem, scaling)
        if not model.random:
            return Stacked(jax.tree.map(lambda array: array[None], batch._replace(groups=None)), None, self.axes)
        shapes = [(sum(sizes), count) for sizes, count in zip(model.random, self.layout.num_groups, strict=True)]
        blank = partial(jnp.zeros, dtype=batch.weights.dtype)
        zeros = Modes(tuple(map(blank, shapes)), tuple(blank((shape[0], *shape)) for shape in shapes))
        batches, modes = jax.tree.map(lambda array: array[None], (batch, zeros))
        return Stacked(batches, modes, self.axes)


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
        return self.rows.given.width

    def fold(self, work: Pass, model: Any, empty: Any, constants: Any, states: Any = None) -> tuple[Any, Any]:
        # XLA runs separate loops side by side, so on a CPU each core gets a lane of the batches.
        lanes = min(core_count(), _MOST_LANES, self.n_batches // _BATCHES_IN_LANE) if self.rows.tuning.threads else 1
        lanes = max(lanes, 1)
        numbers = np.arange(-(-self.n_batches // lanes) * lanes).reshape(lanes, -1)
        lane = jax.jit(lambda some: scan_batches(work, model, empty, constants, self.batch, some)[0])
        return across_devices(reduce(work.merge, map(lane, numbers)), work.merge, self.rows.axes), None

    def batch(self, number: Array) -> tuple[Batch, None]:
        return as_batch(self.rows.part(number, self.n_batches), self.scaling)._replace(groups=None), None


@dataclass(frozen=True)
class Recomputed(Sliced):
    """A `Sliced` source for derivatives in the data. The backward pass makes each batch again, and so stores none.

    Attributes:
        read: makes a batch and its state from some of the rows.
    """

    read: Callable[[Observations], tuple[Batch, Any]]

    def fold(self, work: Pass, model: Any, empty: Any, constants: Any, states: Any = None) -> tuple[Any, Any]:
        def step(_: Any, total: Any, constants: Any, given: Observations, state: None) -> tuple[Any, None]:
            return work.step(model, total, constants, *self.read(given))[0], None

        given, count = self.rows.given, self.n_batches
        if count == 1:
            total = step(None, empty, constants, given, None)[0]
        else:
            # The transpose of a moving slice would write a whole array for each batch, and that of a scan does not.
            parts = jax.tree.map(lambda a: a.reshape(count, len(a) // count, *a.shape[1:]), padded(given, count))
            work_again = work._replace(step=jax.checkpoint(step, prevent_cse=False))
            total = scan_batches(work_again, None, empty, constants, lambda part: (part, None), parts)[0]
        return across_devices(total, work.merge, self.rows.axes), None


def padded(given: Observations, multiple: int) -> Observations:
    """With absent rows, up to a multiple of some number."""
    if not (spare := -len(given.y) % multiple):
        return given
    given = given._replace(weights=jnp.ones(len(given.y), int) if given.weights is None else given.weights)
    return jax.tree.map(lambda array: jnp.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1)), given)
