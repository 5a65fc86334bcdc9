"""What is to be fitted, in the user's units: a design, with its responses and weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxordinal.model.coding import CodedColumn, Coding, numbers_held
from jaxordinal.runtime.control import namespace
from jaxordinal.sources.sampling import Sampling

Columns = Sequence[Any]
"""On the host each is an array or a `CodedColumn`, so that a frame's own are never copied. Traced, a matrix (c, n)."""

SAMPLE_SHARE = 16  # A large fit starts from that of one row in this many.
_FEWEST_IN_LEVEL = 10  # With fewer rows of some level, a sample's thresholds are a poor start.


@dataclass(frozen=True)
class Grouping:
    """One grouping factor. Each block holds the columns of effects that may be correlated."""

    index: np.ndarray
    size: int
    blocks: Sequence[Columns]

    @property
    def columns(self) -> Columns:
        return joined(*self.blocks)


class Features(NamedTuple):
    """A SciPy CSR matrix, and what multiplies the ridge's strength for each of its columns."""

    matrix: Any
    costs: np.ndarray


@dataclass(frozen=True)
class Design:
    """The covariates of some rows.

    Attributes:
        absorbed: factors whose effects are fitted, but are no parameters. They have no blocks.
        features: in place of those, sparse columns whose slopes are absorbed under a ridge.
    """

    n_rows: int
    varying: Columns = ()
    shared: Columns = ()
    scale: Columns = ()
    offset: np.ndarray | None = None
    groupings: Sequence[Grouping] = ()
    absorbed: Sequence[Grouping] = ()
    features: Features | None = None

    @property
    def location(self) -> Columns:
        """Cutpoint-specific columns, then shared ones."""
        return joined(self.varying, self.shared)

    @property
    def columns(self) -> list[np.ndarray]:
        """Cutpoint-specific, shared, scale, then random."""
        return [*self.location, *self.scale, *(c for grouping in self.groupings for c in grouping.columns)]

    @property
    def numbers_held(self) -> int:
        """For each row, once it is packed. Only the shared columns stay coded."""
        return len(self.columns) - len(self.shared) + numbers_held(self.shared)

    @property
    def estimable(self) -> np.ndarray:
        """A mask of the rows. Where an aliased fit can say nothing, the offset is NaN."""
        return np.ones(self.n_rows, bool) if self.offset is None else ~np.isnan(self.offset)

    def with_location(self, columns: Columns) -> "Design":
        return replace(self, varying=columns[: len(self.varying)], shared=columns[len(self.varying) :])

    def take(self, rows: np.ndarray) -> "Design":
        return self.with_arrays(itemgetter(rows), len(rows))

    def with_arrays(self, change: Callable[[np.ndarray], Any], n_rows: int) -> "Design":
        """With every array that has an entry for each row changed, always in the same order."""

        coding_of = cache(partial(Coding.with_arrays, change=change))

        def of(columns: Columns) -> Columns:
            return [
                CodedColumn(coding_of(column.coding), column.position)
                if isinstance(column, CodedColumn)
                else change(column)
                for column in columns
            ]

        offset = None if self.offset is None else change(self.offset)
        groupings, absorbed = (
            [Grouping(change(g.index), g.size, [of(block) for block in g.blocks]) for g in factors]
            for factors in (self.groupings, self.absorbed)
        )
        features = self.features and self.features._replace(matrix=change(self.features.matrix))
        return Design(n_rows, of(self.varying), of(self.shared), of(self.scale), offset, groupings, absorbed, features)


@dataclass(frozen=True)
class Problem:
    """A design with its responses, coded 0..K-1, and weights. A `Stream` can stand in for it.

    Attributes:
        top: if a response may be a range of levels, each row's highest. `y` is its lowest.
        spanning: as in `Model`, for all the rows of which these may be a part.
        sampling: how the rows were drawn, which decides their errors.
        clusters: each row's cluster under `sampling`, if it has any.
        replicates: a survey's replicate weights.
        n_levels: as in a `Batch`.
    """

    design: Design
    y: np.ndarray
    n_categories: int
    weights: np.ndarray | None = None
    top: np.ndarray | None = None
    spanning: bool = False
    sampling: Sampling = Sampling()  # noqa: RUF009
    clusters: np.ndarray | None = None
    replicates: Columns = ()
    n_levels: Any = None

    @property
    def n_rows(self) -> int:
        return len(self.y)

    @property
    def highest(self) -> np.ndarray:
        """The highest level that each row's response may have."""
        return self.y if self.top is None else self.top

    @property
    def in_memory(self) -> "Problem":
        return self

    @property
    def outline(self) -> "Problem":
        """Some rows, which show what columns there are."""
        return self

    @property
    def frequencies(self) -> np.ndarray:
        return np.ones(len(self.y)) if self.weights is None else self.weights

    @property
    def presence(self) -> Any:
        """1 for each row that has weight, and 0 for each absent one. None if all are known to be there."""
        if self.weights is None or (isinstance(self.weights, np.ndarray) and self.weights.all()):
            return None
        return (self.weights != 0).astype(self.weights.dtype)

    def take(self, rows: np.ndarray) -> "Problem":
        return self.with_arrays(itemgetter(rows), len(rows))

    def with_arrays(self, change: Callable[[np.ndarray], Any], n_rows: int) -> "Problem":
        """As `Design.with_arrays`."""
        arrays = {name: getattr(self, name) for name in ("y", "top", "weights", "clusters")}
        changed = {name: change(array) for name, array in arrays.items() if array is not None}
        design, replicates = self.design.with_arrays(change, n_rows), list(map(change, self.replicates))
        return replace(self, design=design, replicates=replicates, **changed)

    def arrays(self) -> list[np.ndarray]:
        """Those that have an entry for each row, in the order of `with_arrays`."""
        found: list[Any] = []
        self.with_arrays(found.append, self.n_rows)
        return found

    def independent(self) -> "Problem":
        """The same rows for a fit whose errors nobody reads."""
        return replace(self, sampling=Sampling(), clusters=None, replicates=())

    def counts(self) -> np.ndarray:
        """The weight of each level. A range counts at its lowest."""
        return np.bincount(self.y, self.weights, self.n_categories).astype(float)

    def sample(self, batch_rows: int) -> "Problem":
        """Whole batches of rows, one drawn from each stretch of the table, so that its order does not matter."""
        if self.n_rows < 4 * batch_rows:
            return self
        count = max(self.n_rows // SAMPLE_SHARE // batch_rows, 1) * batch_rows
        within = np.random.default_rng(0).integers(self.n_rows // count, size=count)
        return self.take(np.arange(count) * self.n_rows // count + within)

    def is_shown_by(self, sample: Any) -> bool:
        """Whether a sample holds every level often enough to stand in for these rows."""
        return bool(np.bincount(sample.y, minlength=self.n_categories).min() >= _FEWEST_IN_LEVEL)

    def changed(self, change: Callable[["Problem"], "Problem"]) -> "Problem":
        """With other columns, which `change` must make row by row."""
        return change(self)

    def with_merged_levels(self, bins: np.ndarray) -> "Problem":
        """`bins` is the new category of each old one."""
        return replace(self, y=bins[self.y], n_categories=int(bins[-1]) + 1)

    def with_levels(self, kept: np.ndarray) -> "Problem":
        """Without the levels outside a mask, which have no mass. Each row's range must hold one that is kept."""
        so_far = np.cumsum(kept)
        top = None if self.top is None else so_far[self.top] - 1
        return replace(self, y=(so_far - kept)[self.y], top=top, n_categories=int(so_far[-1]))

    def reduce[T](self, measure: Callable[["Problem"], T], combine: Callable[[T, T], T]) -> T:
        """`measure` of every part of the rows, combined. Here there is one part."""
        return measure(self)


def joined(*parts: Any) -> Any:
    """Several sets of columns as one, of the same form."""
    matrices = [part for part in parts if isinstance(part, jax.Array)]
    return namespace(*matrices).concatenate(matrices) if matrices else [column for part in parts for column in part]


def elimination_order(groupings: Sequence[Grouping]) -> list[int]:
    """Finest first: a factor that is nested in another has at least as many groups."""
    return sorted(range(len(groupings)), key=lambda i: (-groupings[i].size, -len(groupings[i].columns)))


def lies_within(inner: Grouping, outer: np.ndarray) -> bool:
    """Whether each group has a single value of `outer`."""
    some = np.zeros(inner.size, outer.dtype)
    some[inner.index] = outer
    return bool((some[inner.index] == outer).all())


def count_nested(groupings: Sequence[Grouping]) -> int:
    """How many leading factors are each nested in all that follow. The others are crossed."""
    for number, inner in enumerate(groupings):
        if not all(lies_within(inner, outer.index) for outer in groupings[number + 1 :]):
            return number
    return len(groupings)


def outermost_groups(groupings: Sequence[Grouping]) -> np.ndarray | None:
    """Each row's group of the last factor, if that holds all the others' groups whole."""
    nested = groupings and all(lies_within(inner, groupings[-1].index) for inner in groupings)
    return groupings[-1].index if nested else None


def stacked(columns: Columns, n_rows: int) -> Any:
    """The columns as one (columns, rows) array, also when there are none."""
    return columns if isinstance(columns, jax.Array) else np.array(columns, float).reshape(len(columns), n_rows)
