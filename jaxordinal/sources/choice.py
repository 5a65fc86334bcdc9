"""The source that suits some rows, and the packed rows that a fit leaves for its later tools."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxordinal.model.batch import Batch
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.runtime.devices import Devices
from jaxordinal.sources.arrays import Arrays
from jaxordinal.sources.observations import as_batch
from jaxordinal.sources.packing import pack_rows
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.resident import Resident, Streamed
from jaxordinal.sources.sizes import Shape, most_rows
from jaxordinal.sources.source import Source
from jaxordinal.sources.stream import Stream

Rows = Problem | Stream | Arrays
"""Rows in the user's units. Each kind offers `reduce`, `changed`, `sample`, `outline` and `counts`."""


def source_of(model: Model, rows: Rows, scaling: Scaling, devices: Devices, n_rows: int | None = None) -> Source:
    """`n_rows` is that of the table from which the rows were sampled, whose compiled programs they then share."""
    if isinstance(rows, Arrays):
        return rows.source(model, scaling)
    if isinstance(rows, Stream):
        return Streamed(model, rows, scaling, devices)
    return Resident.of(model, rows, scaling, devices, n_rows or rows.n_rows)


def kept_source_of(model: Model, rows: Rows, scaling: Scaling, devices: Devices) -> Source:
    """As `source_of`, but rows in memory are packed only if they were not the last to be.

    They are kept until `rows` is dropped or others are packed, so any number of fits hold one copy between them.
    """
    if not isinstance(rows, Problem):
        return source_of(model, rows, scaling, devices)
    setting = bool(model.random), model.iterative, devices, devices.tuning, jax.default_device.value
    if (source := _latest.find(rows, scaling, setting)) is not None and suits(source, model, rows, devices):
        return source
    del source
    _latest.forget()  # So that its memory is free before more is taken.
    source = source_of(model, rows, scaling, devices)
    _latest.keep(rows, scaling, setting, source)
    return source


def suits(source: Source, model: Model, rows: Rows, devices: Devices) -> bool:
    """Whether a source's batches are small enough for a model."""
    return source.batch_rows <= most_rows(model, devices.tuning, rows.n_rows // devices.count)


def single_batch(part: Problem, scaling: Scaling) -> Batch:
    """A few rows, of NumPy or JAX, for their fixed effects alone."""
    if isinstance(part.y, jax.Array):
        return as_batch(part, scaling)
    shape = Shape(part.n_rows, len(part.design.shared), part.design.offset is not None)
    return pack_rows(part, scaling, [slice(None)], shape)[0]


def _same(first: Scaling, second: Scaling) -> bool:
    """A refit chooses its scaling anew, and finds the same one unless its penalty changes that."""
    (first_arrays, first_form), (second_arrays, second_form) = jax.tree.flatten(first), jax.tree.flatten(second)
    return first_form == second_form and all(map(np.array_equal, first_arrays, second_arrays))  # type: ignore[operator]


class _LatestSource:
    """The source that was last packed, for as long as its rows live. It is one value, so threads may share it."""

    def __init__(self) -> None:
        self._entry: tuple[Callable[[], Problem | None], Scaling, Any, Source] | None = None

    def find(self, rows: Problem, scaling: Scaling, setting: Any) -> Source | None:
        if (entry := self._entry) is None:
            return None
        kept_rows, kept_scaling, kept_setting, source = entry
        return source if kept_rows() is rows and kept_setting == setting and _same(kept_scaling, scaling) else None

    def keep(self, rows: Problem, scaling: Scaling, setting: Any, source: Source) -> None:
        self._entry = weakref.ref(rows, lambda _: self.forget()), scaling, setting, source

    def forget(self) -> None:
        self._entry = None


_latest = _LatestSource()
