"""A user's traced arrays as a problem, and as a batch. Bad values become NaN, since nothing can raise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.errors import DataError, check_count
from jaxordinal.kernels.arrays import as_array, as_codes, check_shape
from jaxordinal.model.batch import Batch, DenseCells, Groups
from jaxordinal.model.blocks import Dense
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.runtime.control import matmul
from jaxordinal.sources.problem import Design, Grouping, Problem


@dataclass(frozen=True)
class Layout:
    """What is static about some `Observations`.

    Attributes:
        order: the columns of x as the model has them, with the cutpoint-specific ones first.
        num_groups: of each grouping factor.
    """

    order: tuple[int, ...]
    num_groups: tuple[int, ...] = ()
    num_clusters: int = 0


class Observations(NamedTuple):
    """Arrays with a row for each observation. Those after the first two may be None.

    Attributes:
        x: blocks of columns, which stay apart so that `vmap` need not copy those that its members share.
        groups, z: an entry for each grouping factor.
    """

    x: tuple[Array, ...]
    y: Any
    weights: Any = None
    offset: Any = None
    scale: Any = None
    clusters: Any = None
    groups: tuple[Array, ...] = ()
    z: tuple[Any, ...] = ()

    @classmethod
    def checked(cls, x: Any, y: Any, **optional: Any) -> "Observations":
        """Without groups."""
        blocks = _column_blocks(x)
        others = {name: as_array(value, name) for name, value in optional.items() if value is not None}
        if not (n_rows := len(blocks[0])):
            raise DataError("x has no rows.")
        given = cls(blocks, as_array(y, "y"), **others)  # type: ignore[arg-type]
        for name in ("y", "weights", "offset", "clusters"):
            if (array := getattr(given, name)) is not None:
                check_shape(array, (n_rows,), f"{name} must have one entry for each row of x")
        if given.scale is not None:
            check_shape(given.scale, (n_rows, None), "scale must have shape (n, r)")
        return given

    def with_groups(self, groups: Any, num_groups: Any, z: Any) -> tuple["Observations", tuple[int, ...]]:
        """And each factor's number of groups. A sequence of those numbers says that there are several factors."""
        if groups is None:
            if num_groups is not None or z is not None:
                raise DataError("num_groups and z describe random effects, so they need groups.")
            return self, ()
        if not isinstance(num_groups, Sequence):
            groups, num_groups, z = [groups], [num_groups], [z]
        z = [None] * len(num_groups) if z is None else z
        if not all(isinstance(part, Sequence) and len(part) == len(num_groups) for part in (groups, z)):
            raise DataError("With several factors, groups, num_groups and z are lists with an entry for each.")
        groups = tuple(as_array(codes, "groups") for codes in groups)
        z = tuple(None if columns is None else as_array(columns, "z") for columns in z)
        for codes, count, columns in zip(groups, num_groups, z, strict=True):
            check_count("num_groups", count, 1)
            rule = "groups must have one entry for each row of x; for several factors, num_groups is a list too"
            check_shape(codes, self.y.shape, rule)
            if columns is not None:
                check_shape(columns, (len(self.y), None), "z must have shape (n, d)")
        return self._replace(groups=groups, z=z), tuple(map(int, num_groups))

    @property
    def width(self) -> int:
        return sum(block.shape[1] for block in self.x)

    @property
    def random(self) -> tuple[tuple[int, ...], ...]:
        """As in a `Model`."""
        return tuple((1 if z is None else z.shape[1],) for z in self.z)

    def dtype(self, *others: Array) -> Any:
        arrays = jax.tree.leaves((self.x, self.weights, self.offset, self.scale, self.z, others))
        dtype = jnp.result_type(*(array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)), float)
        return dtype if jnp.finfo(dtype).bits >= 32 else jnp.float32  # Half precision cannot hold a sum over rows.

    def columns(self, order: tuple[int, ...], dtype: Any) -> Array:
        """Some columns of x, (len(order), n)."""
        columns = jnp.concatenate([block.T.astype(dtype) for block in self.x])
        return columns if order == tuple(range(self.width)) else columns[np.array(order, int)]

    def as_problem(self, model: Model, layout: Layout, dtype: Any, *, keep_absent: bool = False) -> Problem:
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
        clusters: Any = None
        (y, known), groupings = as_codes(self.y, model.cutpoints + 1), []
        for codes, count, z in zip(self.groups, layout.num_groups, self.z, strict=True):
            index, known_group = as_codes(codes, count)
            groupings.append(Grouping(index, count, [blanked(jnp.ones((1, len(y)), dtype) if z is None else z.T)]))
            known &= known_group
        if self.clusters is not None:
            clusters, known_cluster = as_codes(self.clusters, layout.num_clusters)
            known &= known_cluster
        x, offset = blanked(self.columns(layout.order, dtype)), None if self.offset is None else blanked(self.offset)
        scale = blanked(self.scale.T) if model.scale else ()
        design = Design(len(y), x[: model.varying], x[model.varying :], scale, offset, groupings)
        weights = jnp.where(absent | (known & (weights > 0)), weights, jnp.nan)
        y = y if keep_absent else jnp.where(absent, 0, y)  # Category 0 cannot cross, and 0 times NaN is NaN.
        return Problem(design, y, model.cutpoints + 1, weights, clusters=clusters)


def as_batch(problem: Problem, scaling: Scaling | None = None, *, keep_absent: bool = False) -> Batch:
    """All the rows of a traced problem, in internal units or else the user's. `keep_absent` is as in `as_problem`."""
    design, q, means = problem.design, len(problem.design.varying), None
    x: Any = design.location
    scale: Any = design.scale if len(design.scale) else x[:0]
    z: list[Any] = [grouping.columns for grouping in design.groupings]
    offset = design.offset
    if scaling is not None:
        x, offset = scaling.location.applied(x), None if offset is None else offset - scaling.offset
        z = [basis.applied(columns) for basis, columns in zip(scaling.random, z, strict=True)]
    if scaling is not None and len(scale):
        # A blank may lie so far from the column's centre that its exponential overflows.
        scale = jnp.where(keep_absent | (problem.frequencies != 0)[None], scaling.scale.applied(scale), 0)
        if offset is not None:
            basis = scaling.scale
            centre = matmul(basis.slopes(jnp.eye(len(scale), dtype=scale.dtype)), basis.centre)
            means = jnp.broadcast_to(centre[:, None], scale.shape)
    groups = _groups(design.groupings, z) if z else None
    return Batch(
        x[:q], Dense(x[q:]), Dense(scale), offset, problem.y, problem.weights, means, groups, n_levels=problem.n_levels
    )


def _groups(groupings: Sequence[Grouping], z: Sequence[Any]) -> Groups:
    """Traced codes cannot show whether factors are nested, so several count as crossed, with a cell for each row."""
    index = tuple(grouping.index for grouping in groupings)
    if len(groupings) == 1:
        return Groups(tuple(z), index, index, None)
    lines, start = [], 0
    for grouping, columns in zip(groupings[1:], z[1:], strict=True):
        lines += [start + effect * grouping.size + grouping.index for effect in range(len(columns))]
        start += len(columns) * grouping.size
    dense = jnp.stack(lines)
    cells = jnp.arange(dense.size, dtype=jnp.int32).reshape(dense.shape)
    layout = DenseCells(dense, cells, jnp.tile(index[0], len(dense)), dense.ravel(), None)
    return Groups(tuple(z), index, index, layout, len(groupings))


def _column_blocks(x: Any) -> tuple[Array, ...]:
    """A list that holds a matrix is a list of blocks. Any other is the rows of one matrix."""
    if not (isinstance(x, tuple | list) and any(getattr(block, "ndim", 0) == 2 for block in x)):
        matrix = as_array(x, "x")
        check_shape(matrix, (None, None), "x must have shape (n, p); use jax.vmap for a batch")
        return (matrix,)
    blocks = [as_array(block, "x") for block in x]
    blocks = [block[:, None] if block.ndim == 1 else block for block in blocks]
    for block in blocks:
        check_shape(block, (*blocks[0].shape[:1], None), "each block of x must have shape (n,) or (n, columns)")
    return tuple(blocks)
