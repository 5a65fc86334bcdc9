"""The source that suits some rows, and the packed rows that a fit leaves for its later tools."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxordinal.model.batch import Batch
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.runtime.devices import Devices
from jaxordinal.sources.arrays import Arrays, as_batch
from jaxordinal.sources.packing import pack_rows
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.resident import Resident, Streamed
from jaxordinal.sources.sizes import Shape, most_rows
from jaxordinal.sources.source import Source
from jaxordinal.sources.stream import Stream

Rows = Problem | Stream | Arrays
"""Rows in the user's units. Each kind offers `reduce`, `changed`, `sample`, `outline` and `counts`."""

_latest: dict[str, Any] = {}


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
    setting = bool(model.random), devices, devices.tuning, jax.default_device.value
    kept = _latest.pop("kept", None)
    if not (kept and kept.rows() is rows and kept.setting == setting and _same(kept.scaling, scaling)):
        kept = None
    if kept is None or not suits(kept.source, model, rows, devices):
        kept = None  # Its memory is freed before more is taken.
        source = source_of(model, rows, scaling, devices)
        kept = _Kept(weakref.ref(rows, lambda _: _latest.clear()), scaling, setting, source)
    _latest["kept"] = kept
    return kept.source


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


class _Kept(NamedTuple):
    rows: Callable[[], Problem | None]
    scaling: Scaling
    setting: tuple[Any, ...]
    source: Source
