"""The structure of the grouping factors, and batches that hold whole groups."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxordinal.model.batch import Batch, Groups, Modes, Noise
from jaxordinal.model.scaling import Scaling
from jaxordinal.model.tiles import by_code
from jaxordinal.runtime.tuning import rounded_up
from jaxordinal.sources.crossed import dense_cells, meetings
from jaxordinal.sources.packing import pack_rows, write_columns
from jaxordinal.sources.problem import Grouping, Problem, count_nested
from jaxordinal.sources.sizes import SMALL_BATCH, Shape


class Packed(NamedTuple):
    """Some batches.

    Attributes:
        members: each batch's rows.
        labels: for each batch and factor, the groups that its slots stand for.
        zero_modes: of any one batch.
    """

    batches: list[Batch]
    members: list[Any]
    labels: Sequence[Sequence[np.ndarray]] = ()
    zero_modes: Modes | None = None


def pack_groups(problem: Problem, scaling: Scaling, shape: Shape, *, iterative: bool) -> Packed:
    """Nested groups are split among batches. Crossed factors tie all rows together, and make one batch."""
    groupings, n_rows = problem.design.groupings, len(problem.y)
    nested = count_nested(groupings)
    crossed = len(groupings) - nested
    if crossed:
        members, size = [by_code(groupings[0].index)[0]], _bucket(n_rows, SMALL_BATCH)
    else:
        members, size = _whole_groups(groupings[-1], shape.rows)
    local = [[_renumbered(g.index[rows]) for g in groupings] for rows in members]
    most = np.max([[len(labels) for labels, _ in factors] for factors in local], axis=0).tolist()
    slots = [_bucket(count, 16) if crossed else _share_of(size, count) for count in most]

    shapes = [(len(grouping.columns), count) for grouping, count in zip(groupings, slots, strict=True)]
    batches = pack_rows(problem, scaling, members, shape._replace(rows=size))
    for number, (rows, factors) in enumerate(zip(members, local, strict=True)):
        index = [slot for _, slot in factors]
        z: list[Any] = [np.zeros((len(grouping.columns), size)) for grouping in groupings]
        for grouping, basis, target in zip(groupings, scaling.random, z, strict=True):
            write_columns(grouping.columns, rows, target[:, : len(rows)], basis)
        units = list(zip([np.arange(len(rows)), *index], [size, *slots], strict=True))
        parents = tuple(_by_unit(slot, *units[min(f, nested)]) for f, slot in enumerate(index))
        cross: Any = None
        if crossed:
            cross = meetings(parents[nested:]) if iterative else dense_cells(parents[nested:], shapes[nested:])
        of_row = parents if not nested else tuple(_by_unit(slot, *units[0]) for slot in index)
        groups = Groups(tuple(z), of_row, parents, cross, crossed)
        batches[number] = batches[number]._replace(groups=groups)
    zeros = Modes(tuple(map(np.zeros, shapes)), tuple(np.zeros((d, d, count)) for d, count in shapes))
    if crossed and iterative:
        zeros = zeros._replace(noise=Noise(np.zeros(()), np.zeros(sum(d for d, _ in shapes[nested:]))))
    return Packed(batches, members, [[labels for labels, _ in factors] for factors in local], zeros)


def _renumbered(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes that occur, and each row's place among them. Counting is faster than sorting, unless they lie apart."""
    lowest = codes.min()
    if codes.max() - lowest > 4 * len(codes):
        return np.unique(codes, return_inverse=True)
    present = np.bincount(codes - lowest) > 0
    return lowest + np.flatnonzero(present), (np.cumsum(present) - 1)[codes - lowest]


def _by_unit(values: np.ndarray, unit: np.ndarray, size: int) -> Any:
    """Values that are constant within units, by unit. Empty units get 0, to which they add nothing."""
    result = np.zeros(size, np.int32)
    result[unit] = values
    return result


def _whole_groups(grouping: Grouping, size: int) -> tuple[list[np.ndarray], int]:
    counts = np.bincount(grouping.index)
    size = max(size, _bucket(int(counts.max()), size))
    ends, cuts = np.cumsum(counts), [0]
    while cuts[-1] < ends[-1]:
        cuts.append(ends[np.searchsorted(ends, cuts[-1] + size, side="right") - 1])
    return np.split(by_code(grouping.index)[0], cuts[1:-1]), size


def _share_of(size: int, count: int) -> int:
    """One of three slot counts, so that data of another size seldom compiles anew."""
    return next(slots for slots in (size // 8, size // 2, size) if count <= slots)


def _bucket(count: int, least: int) -> int:
    return rounded_up(count, least, sizes=16)
