"""How many rows and columns a batch gets."""

from typing import NamedTuple

import numpy as np

from jaxordinal.model.model import MOST_HERMITE_NODES, Model
from jaxordinal.runtime.devices import Devices
from jaxordinal.runtime.tuning import Tuning, rounded_up
from jaxordinal.sources.problem import Problem

# On a small table, compiling costs more than idle rows and columns do, so all such tables get a few shapes.
SMALL_BATCH = 1024
SMALL_DATA = 4 * SMALL_BATCH
_COLUMN_STEP = 8
_WIDE_DESIGNS = range(65, 640)


class Shape(NamedTuple):
    """A batch's rows, its shared columns with any padding, whether it has room for an offset, and holds codes."""

    rows: int
    shared: int
    offset: bool
    coded: bool = False


def batch_shape(model: Model, part: Problem, n_rows: int, devices: Devices) -> Shape:
    """For some part of a table of `n_rows`."""
    design, tuning, workers = part.design, devices.tuning, devices.count * devices.n_hosts
    rows = most_rows(model, tuning, n_rows // devices.count)
    if n_rows <= SMALL_DATA:
        return Shape(rows, max(-(-len(design.shared) // _COLUMN_STEP), 1) * _COLUMN_STEP, True)
    if tuning.splits_evenly:
        # A batch of whole groups may fall short of its share by almost the largest group.
        shortfall = int(np.bincount(design.groupings[-1].index).max()) if model.random else 0
        count = workers * -(-part.n_rows // (workers * max(rows - shortfall, rows // 2)))
        rows = min(rounded_up(-(-part.n_rows // count) + shortfall, SMALL_BATCH // 4), rows)
    if model.entries and not model.random:  # Such batches are large, so a small part does not get a whole one.
        rows = min(rows, rounded_up(part.n_rows, SMALL_DATA, sizes=2))
    return Shape(rows, len(design.shared), design.offset is not None, model.entries > 0)


def most_rows(model: Model, tuning: Tuning, n_rows: int) -> int:
    """The power of two that suits the device, or a lower one if that is all that its budget affords."""
    # With only a few of the larger batches, a wider design would spend much of each pass on padding.
    is_wide = model.shared in _WIDE_DESIGNS or (model.shared > _WIDE_DESIGNS[-1] and n_rows < 4 * tuning.batch_rows)
    wanted = tuning.wide_batch_rows if is_wide else tuning.batch_rows
    if model.nodes > MOST_HERMITE_NODES:
        wanted = tuning.fine_rule_batch_rows
    budget, coded = tuning.budget, model.entries and not model.random
    if model.absorbed or coded:
        wanted = tuning.scattering_batch_rows
    if coded:  # Each batch adds up a whole information matrix, so it needs about as many rows as that has entries.
        wanted, budget = max(wanted, 2 ** (model.shared**2).bit_length()), max(budget, 64 * model.shared**2)
    affordable = 2 ** max(budget // bytes_in_row(model), 16).bit_length() // 2
    return min(wanted, affordable, SMALL_BATCH if n_rows <= SMALL_DATA else wanted)


def bytes_in_row(model: Model) -> int:
    """A bound on the temporaries that one row adds to an evaluation with its Hessian.

    The multiples are from XLA's `memory_analysis`, against which tests/test_accelerator.py holds them.
    """
    touched = 2 if model.family.touches_two else model.cutpoints
    by_cut = 1 if model.sparse_cuts else model.cutpoints * (1 + model.varying)
    effects = sum(map(sum, model.random))
    numbers = (
        2 * ((model.entries or model.shared) + model.scale)
        + (model.entries > 0) * 2 * by_cut
        + 3 * touched * by_cut
        + 64
    )
    numbers *= 1 + 2 * model.jeffreys
    if model.absorbed:
        numbers += (touched + 4) * model.size
    if model.differenced:
        numbers += 32 + 6 * effects**2
    elif model.random:
        # Each node keeps a row's Hessian in its predictors, and each parameter moves every group's modes.
        predictors = touched + 1 + (model.scale > 0)
        numbers += model.nodes**effects * (3 * predictors**2 + 8) + effects * (
            16 * effects + 2 * (model.size - model.band_size)
        )
    return 8 * numbers
