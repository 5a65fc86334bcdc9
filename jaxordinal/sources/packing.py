"""From columns on the host to chunks of a few fixed shapes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxordinal.likelihood.derivatives import Batch
from jaxordinal.likelihood.sums import Chunk
from jaxordinal.model.model import MOST_HERMITE_NODES, Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.runtime.devices import on_cpu
from jaxordinal.runtime.threads import across_cores
from jaxordinal.sources.problem import Problem

SMALL_CHUNK = 1024
SMALL_DATA = 4 * SMALL_CHUNK
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**13, 2**20
_FINE_RULE_CHUNK = 128  # With hundreds of nodes a row, even a small chunk's padding would be most of the work.
_WIDE = 64  # columns, from which a full chunk leaves the cache, until adding up Hessians costs more
_CPU_NUMBERS, _ACCELERATOR_NUMBERS = 2**22, 2**27


def chunk_rows(model: Model, n_rows: int) -> int:
    """Rows in a chunk: few enough for a CPU's cache, or enough to fill an accelerator."""
    touched = 2 if model.family.can_cross else model.cutpoints
    by_cut = 1 if model.sparse_cuts else model.cutpoints * (1 + model.varying)
    numbers_in_row = model.shared + touched * by_cut + model.nodes ** sum(map(sum, model.random)) * touched
    if on_cpu() and model.nodes > MOST_HERMITE_NODES:
        return _FINE_RULE_CHUNK
    if on_cpu():
        wanted, numbers = _CPU_CHUNK >> (2 * (_WIDE < model.shared < 10 * _WIDE)), _CPU_NUMBERS
    else:
        wanted, numbers = (_ACCELERATOR_CHUNK >> (3 * (n_rows <= _ACCELERATOR_CHUNK // 4)), _ACCELERATOR_NUMBERS)
    affordable = 2 ** max(numbers // numbers_in_row, 16).bit_length() // 2
    return min(SMALL_CHUNK if n_rows <= SMALL_DATA else wanted, affordable)


def pack(
    model: Model, problem: Problem, scaling: Scaling, size: int, *, threaded: bool = True
) -> tuple[list[Chunk], list[Any]]:
    """Chunks of a fixed-effects problem, and their rows."""
    members = [slice(start, start + size) for start in range(0, len(problem.y), size)]
    return [Chunk(rows) for rows in pack_rows(model, problem, scaling, members, size, threaded=threaded)], members


def pack_rows(
    model: Model, problem: Problem, scaling: Scaling, members: Sequence[Any], size: int, *, threaded: bool = True
) -> list[Batch]:
    """One `Batch` of `size` rows for each slice or index array in `members`."""
    design, q = problem.design, model.varying
    columns = design.location
    store = _aligned_zeros((len(members), 2 + q + model.shared + model.scale, size))
    codes = np.zeros((len(members), size), np.int32)
    packed: list[Any] = [None] * len(members)
    means = None
    if model.scale and design.offset is not None:
        means = np.outer(scaling.scale.at_centre(scaling.scale.slopes(np.eye(model.scale))), np.ones(size))

    def fill(numbers: Iterable[int]) -> None:
        for number in numbers:
            rows = members[number]
            y = problem.y[rows]
            codes[number, : len(y)] = y
            weights, offset, location, scale = np.split(store[number], [1, 2, 2 + q + model.shared])
            weights[0, : len(y)] = 1 if problem.weights is None else problem.weights[rows]
            if design.offset is not None:
                offset[0, : len(y)] = design.offset[rows] - scaling.offset
            scaling.location.write(columns, rows, location[: len(columns), : len(y)])
            scaling.scale.write(design.scale, rows, scale[:, : len(y)])
            packed[number] = codes[number], weights[0], offset[0], location[:q], location[q:], scale, means

    if threaded:
        across_cores(fill, len(members))
    else:
        fill(range(len(members)))
    return [Batch(*arrays) for arrays in packed]


def _aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """XLA's CPU backend uses a buffer in place only if it starts on a 64-byte boundary."""
    count = int(np.prod(shape))
    raw = np.zeros(count + 8)
    start = -raw.ctypes.data % 64 // 8
    return raw[start : start + count].reshape(shape)
