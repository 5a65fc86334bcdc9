"""From columns on the host to batches: the one place where rows are sliced, scaled and padded."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxordinal.model.batch import NO_TOP, Batch
from jaxordinal.model.blocks import Block, Dense, Sparse
from jaxordinal.model.coded_block import Coded
from jaxordinal.model.coding import coded_entries, codings_in
from jaxordinal.model.model import MANY_CUTPOINTS
from jaxordinal.model.scaling import Basis, Scaling
from jaxordinal.model.tiles import Tiles, tile_height
from jaxordinal.runtime.devices import check_memory
from jaxordinal.runtime.threads import across_cores
from jaxordinal.runtime.tuning import rounded_up
from jaxordinal.sources.problem import Columns, Design, Problem
from jaxordinal.sources.sizes import Shape

_SLAB_NUMBERS = 2**21
_LARGEST_CODED_ROTATION = 1e4  # Rotating a Gram matrix multiplies its rounding by the square of this.
_FEWER_COLUMNS = (
    "A factor is held as codes only if its slopes are shared, and no columns are nearly collinear. Centre the numbers, "
    "absorb a large factor or make it a random effect, or stream the rows from Parquet."
)


def spans(n_rows: int, length: int) -> list[slice]:
    """Consecutive runs of rows, all but the last of this length."""
    return [slice(start, min(start + length, n_rows)) for start in range(0, n_rows, length)]


def pack_rows(
    problem: Problem, scaling: Scaling, members: Sequence[Any], shape: Shape, *, threads: bool = True
) -> list[Batch]:
    """One batch for each slice or index array in `members`. Its groups are left to `pack_groups`."""
    design = problem.design
    height = _height(design, shape)
    check_memory(f"{problem.n_rows:,} rows of {height:,} columns", len(members) * shape.rows * height, _FEWER_COLUMNS)
    store = _aligned_zeros((len(members), 1 + height, shape.rows))
    codes = np.zeros((len(members), shape.rows), np.int32)
    highest = problem.n_categories - 1
    tops = np.zeros_like(codes) if problem.top is not None or highest > MANY_CUTPOINTS else None
    means, absorbed = None, _absorbed_packer(design, members, shape.rows)
    if design.scale and design.offset is not None:
        means = np.outer(scaling.scale.at_centre(scaling.scale.slopes(np.eye(len(design.scale)))), np.ones(shape.rows))

    def pack(number: int) -> Batch:
        rows, weights = members[number], store[number, 0]
        y = problem.y[rows]
        codes[number, : len(y)] = y
        weights[: len(y)] = 1 if problem.weights is None else problem.weights[rows]
        batch = pack_design(design, rows, len(y), shape, scaling, store[number, 1:])
        if tops is not None:
            top = y if problem.top is None else problem.top[rows]
            tops[number, : len(y)] = np.where(top == highest, NO_TOP, top)
            batch = batch._replace(top=tops[number])
        return batch._replace(y=codes[number], weights=weights, scale_means=means, absorbed=absorbed(rows))

    def pack_share(numbers: Iterable[int]) -> list[Batch]:
        return [pack(number) for number in numbers]

    return [batch for share in across_cores(pack_share, len(members), threads=threads) for batch in share]


def pack_design(
    design: Design, rows: Any, count: int, shape: Shape, scaling: Scaling | None = None, store: Any = None
) -> Batch:
    """A batch of `count` rows of a design, in internal units or else the user's, written into a `store` of zeros."""
    store = _aligned_zeros((_height(design, shape), shape.rows)) if store is None else store
    q, basis = len(design.varying), scaling.location if scaling else None
    location, scale = np.split(store[: len(store) - shape.offset], [_location_height(design, shape)])
    shared: Block = Dense(location[q:])
    if shape.coded:
        shared = _coded(design, rows, count, basis, location)
    else:
        write_columns(design.location, rows, location[:, :count], basis)
    write_columns(design.scale, rows, scale[:, :count], scaling.scale if scaling else None)
    if design.offset is not None:
        store[-1, :count] = design.offset[rows] - (scaling.offset if scaling else 0)
    return Batch(location[:q], shared, Dense(scale), store[-1] if shape.offset else None)


def keeps_codes(scaling: Scaling, n_varying: int) -> bool:
    """Whether a `Coded` block can make these internal columns, to enough digits."""
    rotation = scaling.location.rotation
    return rotation is None or (not n_varying and np.abs(rotation).max() < _LARGEST_CODED_ROTATION)


def _coded(design: Design, rows: Any, count: int, basis: Basis | None, out: np.ndarray) -> Coded:
    """`out` takes the cutpoint-specific columns, and then the plain ones among the shared."""
    q, size, plain = len(design.varying), len(design.location), np.array(codings_in(design.shared)[0], np.int32)
    centre, spread, rotation = basis or (np.zeros(size), np.ones(size), None)
    written, location = [*range(q), *(q + plain).tolist()], design.location
    Basis(centre[written], spread[written]).write([location[at] for at in written], rows, out[:, :count])
    entries = list(coded_entries(design.shared, rows))
    codes, values = np.zeros((len(entries), out.shape[1]), np.int32), _aligned_zeros((len(entries), out.shape[1]))
    for at, (places, found) in enumerate(entries):
        codes[at, :count], values[at, :count] = places, found / spread[q:][places]
    shift = (centre / spread)[q:]
    shift[plain] = 0
    return Coded(out[q:], plain, codes, values, shift, rotation)


def write_columns(columns: Columns, rows: Any, out: np.ndarray, basis: Basis | None = None) -> None:
    """Fill the leading lines of `out` with some rows of the columns, in a basis if one is given."""
    if basis is not None:
        basis.write(columns, rows, out[: len(columns)])
        return
    for column, line in zip(columns, out, strict=False):
        line[:] = column[rows]


def slabs(basis: Basis, columns: Any) -> Iterator[tuple[slice, Any]]:
    """Runs of rows with their columns in a basis, (columns, rows), for linear algebra that needs no fixed shape."""
    if isinstance(columns, jax.Array):
        yield slice(None), basis.applied(columns)
        return
    length = max(_SLAB_NUMBERS // len(columns), len(columns))
    for rows in spans(len(columns[0]), length):
        slab = np.empty((len(columns), rows.stop - rows.start))
        write_columns(columns, rows, slab, basis)
        yield rows, slab


def _absorbed_packer(design: Design, members: Sequence[Any], n_rows: int) -> Callable[[Any], Sparse | None]:
    """What gives a batch the columns of its absorbed effects, in a shape that serves all the `members`."""

    def of_factors(rows: Any) -> Sparse | None:
        columns, start = np.zeros((len(design.absorbed), n_rows), np.int32), 0
        for factor, line in zip(design.absorbed, columns, strict=True):
            index = factor.index[rows]
            line[: len(index)], start = start + index, start + factor.size
        return Sparse(columns) if design.absorbed else None

    if design.features is None:
        return of_factors
    matrix = design.features.matrix
    counts = np.diff(matrix.indptr)
    height = tile_height(counts)
    size = rounded_up(max(int((-(-counts[rows] // height)).sum()) for rows in members), 64, sizes=16)

    def of_features(rows: Any) -> Sparse:
        entries = matrix[rows].tocoo()
        # A last entry of 0 is what the padding finds.
        tiles = Tiles.of(entries.row, np.append(entries.col, 0), height, size)
        return Sparse(tiles.columns, np.append(entries.data, 0.0)[tiles.entries], tiles.lines)

    return of_features


def _height(design: Design, shape: Shape) -> int:
    return _location_height(design, shape) + len(design.scale) + shape.offset


def _location_height(design: Design, shape: Shape) -> int:
    return len(design.varying) + (len(codings_in(design.shared)[0]) if shape.coded else shape.shared)


def _aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """XLA's CPU backend uses a buffer in place only if it starts on a 64-byte boundary."""
    count = math.prod(shape)
    raw = np.zeros(count + 8)
    start = -raw.ctypes.data % 64 // 8
    return raw[start : start + count].reshape(shape)
