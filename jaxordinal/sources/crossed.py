"""Where crossed factors meet, laid out for the exact solver or the iterative one, and what each of those costs."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from jaxordinal.model.batch import DenseCells, Meeting
from jaxordinal.model.tiles import Tiles
from jaxordinal.optim.probing import WIDTH
from jaxordinal.runtime.devices import check_memory
from jaxordinal.runtime.tuning import rounded_up
from jaxordinal.sources.problem import Design, count_nested
from jaxordinal.sources.sizes import SMALL_BATCH

_MOST_DENSE_EFFECTS = 10_000  # Their matrix takes 0.8 GB, and about ten copies are in use.
_MOST_CROSSED_NUMBERS = 2**28
_MOST_EXACT_ENTRIES = 2**23  # Rows times the square of their effects. The exact Hessian holds 500 bytes for each.
_PAIR_COST = 400  # The multiplications of a dense product that take as long as one scattered pair.

# Seconds in a whole fit on two cores, from benchmarks/run.py: for each entry of a row's block, and each multiplication.
_EXACT_ENTRY, _MULTIPLICATION, _ITERATIVE_ENTRY, _PROBED_ENTRY = 3e-6, 1.2e-9, 1e-6, 4e-8
_AFFORDABLE = 1.0  # Seconds that exactness is worth.


class Costs(NamedTuple):
    """Rough seconds for a fit: by the exact solver, infinite if it would not fit in memory; and by the other."""

    exact: float
    entries: int

    @classmethod
    def of(cls, design: Design) -> "Costs | None":
        """None if no factors are crossed."""
        if not (crossed := design.groupings[count_nested(design.groupings) :]):
            return None
        (largest, *others), effects = crossed, sum(len(grouping.columns) for grouping in design.groupings)
        entries, size = design.n_rows * effects**2, sum(g.size * len(g.columns) for g in others)
        cells = np.minimum(np.bincount(largest.index) * sum(len(g.columns) for g in others), size)
        n_pairs, n_dense = float(np.square(cells, dtype=float).sum() / 2), len(largest.columns) * largest.size * size
        if size > _MOST_DENSE_EFFECTS or entries > _MOST_EXACT_ENTRIES or min(n_pairs, n_dense) > _MOST_CROSSED_NUMBERS:
            return cls(math.inf, entries)
        products = size**3 + min(n_pairs * _PAIR_COST, n_dense * size)
        return cls(_EXACT_ENTRY * entries + _MULTIPLICATION * products, entries)

    def favour_probes(self, probes: int) -> bool:
        """Whether the iterative solver, with so many probes, saves enough to be worth its error."""
        return self.entries * (_ITERATIVE_ENTRY + probes * _PROBED_ENTRY) + _AFFORDABLE < self.exact


def starts_iterative(design: Design) -> bool:
    if (costs := Costs.of(design)) is None:
        return False
    check_memory(f"Crossed random effects on {design.n_rows:,} rows", 12 * costs.entries, "Drop a random slope.")
    return costs.favour_probes(WIDTH)


def meetings(parents: Sequence[np.ndarray]) -> tuple[Meeting, ...]:
    """From each unit's group of each crossed factor."""
    found = []
    for first, second in combinations(parents, 2):
        cells, left, right = _cells(first, second)
        found.append(Meeting(cells, _padded(left), _padded(right), Tiles.of(left, right), Tiles.of(right, left)))
    return tuple(found)


def dense_cells(parents: Sequence[np.ndarray], shapes: Sequence[tuple[int, int]]) -> DenseCells:
    """`shapes` are each factor's effects and slots."""
    (depth, n_groups), size, columns = shapes[0], 0, []
    for slot, (d, count) in zip(parents[1:], shapes[1:], strict=True):
        columns.append(size + count * np.arange(d)[:, None] + slot)
        size += d * count
    column = np.concatenate(columns).astype(np.int32)
    cells, cell_group, cell_column = _cells(parents[0], column)

    n_cells = len(cell_group)
    later = np.cumsum(np.bincount(cell_group))[cell_group] - np.arange(n_cells) - 1
    n_pairs, n_dense, pairs = int(later.sum()), depth * n_groups * size, None
    if n_dense > _MOST_CROSSED_NUMBERS or (n_pairs * _PAIR_COST < n_dense * size and n_pairs <= _MOST_CROSSED_NUMBERS):
        first = np.repeat(np.arange(n_cells, dtype=np.int32), later)
        second = first + 1 + np.arange(n_pairs, dtype=np.int32) - np.repeat(np.cumsum(later) - later, later)
        pairs = np.full((3, rounded_up(n_pairs, SMALL_BATCH, sizes=16)), n_cells, np.int32)  # Padding is an empty cell.
        pairs[2] = 0
        pairs[:, :n_pairs] = first, second, cell_column[first] * size + cell_column[second]
    return DenseCells(column, cells, _padded(cell_group), _padded(cell_column), pairs)


def _cells(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The number of each pair of codes, in sorted order; and each distinct pair's first and second."""
    size = int(second.max()) + 1
    keys, cells = np.unique(first.astype(np.int64) * size + second, return_inverse=True)
    return cells.reshape(second.shape).astype(np.int32), (keys // size).astype(np.int32), (keys % size).astype(np.int32)


def _padded(by_cell: np.ndarray) -> np.ndarray:
    """With at least one empty cell."""
    return np.pad(by_cell, (0, rounded_up(len(by_cell) + 1, SMALL_BATCH, sizes=16) - len(by_cell)))
