"""The structure of the grouping factors, and batches that hold whole groups."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.model.batch import Batch, CrossedCells, Groups, Modes
from jaxordinal.model.scaling import Scaling
from jaxordinal.runtime.tuning import rounded_up
from jaxordinal.sources.packing import pack_rows, write_columns
from jaxordinal.sources.problem import Grouping, Problem, lies_within
from jaxordinal.sources.sizes import SMALL_BATCH, Shape

MAX_DENSE_EFFECTS = 10_000
_MAX_CROSSED_NUMBERS = 2**28
_PAIR_COST = 400  # The multiplications of a dense product that take as long as one scattered pair.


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


def pack_groups(problem: Problem, scaling: Scaling, shape: Shape) -> Packed:
    """Nested groups are split among batches. Crossed factors tie all rows together, and make one batch."""
    groupings, n_rows = problem.design.groupings, len(problem.y)
    nested = _count_nested(groupings)
    crossed = nested < len(groupings)
    if crossed:
        _check_dense_size(groupings[nested + 1 :])
        members, size = [np.argsort(groupings[0].index, kind="stable")], _bucket(n_rows, SMALL_BATCH)
    else:
        members, size = _whole_groups(groupings[-1], shape.rows)
    local = [[np.unique(g.index[rows], return_inverse=True) for g in groupings] for rows in members]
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
        parents = [_by_unit(index[f], *units[f]) for f in range(nested + crossed)]
        others = [_by_unit(slot, *units[nested]) for slot in index[nested + 1 :]]
        cross = _crossed_cells(parents[-1], others, shapes[nested:]) if crossed else None
        groups = Groups(tuple(z), tuple(_by_unit(slot, *units[0]) for slot in index), tuple(parents), cross)
        batches[number] = batches[number]._replace(groups=groups)
    zeros = Modes(tuple(map(np.zeros, shapes)), tuple(np.zeros((d, d, count)) for d, count in shapes))
    return Packed(batches, members, [[labels for labels, _ in factors] for factors in local], zeros)


def _count_nested(groupings: Sequence[Grouping]) -> int:
    """How many leading factors are each nested in all that follow."""
    for number, inner in enumerate(groupings):
        if not all(lies_within(inner, outer.index) for outer in groupings[number + 1 :]):
            return number
    return len(groupings)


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
    return np.split(np.argsort(grouping.index, kind="stable"), cuts[1:-1]), size


def _share_of(size: int, count: int) -> int:
    """One of three slot counts, so that data of another size seldom compiles anew."""
    return next(slots for slots in (size // 8, size // 2, size) if count <= slots)


def _bucket(count: int, least: int) -> int:
    return rounded_up(count, least, sizes=16)


def _check_dense_size(groupings: Sequence[Grouping]) -> None:
    size = sum(grouping.size * len(grouping.columns) for grouping in groupings)
    if size > MAX_DENSE_EFFECTS:
        raise DataError(
            f"The crossed factors other than the largest have {size:,} random effects. Their Schur complement "
            f"would be a {size:,} x {size:,} matrix of {8e-9 * size**2:.1f} GB, with about ten copies in use; "
            f"the limit is {MAX_DENSE_EFFECTS:,} effects. Merge rare groups, or drop a factor or a random slope."
        )


def _crossed_cells(group: np.ndarray, others: list[np.ndarray], shapes: list[tuple[int, int]]) -> CrossedCells:
    (depth, n_groups), size, columns = shapes[0], 0, []
    for slot, (d, count) in zip(others, shapes[1:], strict=True):
        columns.append(size + count * np.arange(d)[:, None] + slot)
        size += d * count
    column = np.concatenate(columns)
    keys, cells = np.unique(group.astype(np.int64) * size + column, return_inverse=True)
    cell_group, cell_column = np.divmod(keys, size)

    later = np.cumsum(np.bincount(cell_group))[cell_group] - np.arange(len(keys)) - 1
    n_pairs, n_dense = int(later.sum()), depth * n_groups * size
    if min(n_pairs, n_dense) > _MAX_CROSSED_NUMBERS:
        raise DataError(
            f"The crossed factors meet in {n_pairs:,} pairs of cells, which would take over "
            f"{12e-9 * min(n_pairs, n_dense):.0f} GB to hold. Fit a sample of the largest factor's groups."
        )
    pairs = None
    if n_dense > _MAX_CROSSED_NUMBERS or (n_pairs * _PAIR_COST < n_dense * size and n_pairs <= _MAX_CROSSED_NUMBERS):
        first = np.repeat(np.arange(len(keys), dtype=np.int32), later)
        second = first + 1 + np.arange(n_pairs, dtype=np.int32) - np.repeat(np.cumsum(later) - later, later)
        pairs = np.full((3, _bucket(n_pairs, SMALL_BATCH)), len(keys), np.int32)  # Padding is an empty cell.
        pairs[2] = 0
        pairs[:, :n_pairs] = first, second, cell_column[first] * size + cell_column[second]
    spare = (0, _bucket(len(keys) + 1, SMALL_BATCH) - len(keys))
    arrays = column, cells.reshape(column.shape), np.pad(cell_group, spare), np.pad(cell_column, spare)
    return CrossedCells._make([*(array.astype(np.int32) for array in arrays), pairs])
