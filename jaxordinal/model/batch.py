"""A batch: some rows as a pytree of fixed shape, which is what every compiled pass works on."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxordinal.model.blocks import Block, Dense
from jaxordinal.model.tiles import Tiles
from jaxordinal.runtime.control import namespace

NO_TOP = 2**30
"""The `top` of a row that reaches the highest level. It leaves a model free to have idle cutpoints after its own."""


class DenseCells(NamedTuple):
    """For the exact solver: where the largest crossed factor meets the others' effects, which are dense columns.

    A cell is a (group, column) pair that occurs. Padding cells belong to nothing and stay 0.
    There are no pairs where the table is so full that a dense product is cheaper.
    """

    columns: Any  # (effects, units): the dense column of each of a unit's other effects.
    cells: Any  # (effects, units).
    cell_group: Any
    cell_column: Any
    pairs: Any  # (3, pairs): two cells of a group, and their place in the Schur complement. Or None.


class Meeting(NamedTuple):
    """For the iterative solver: the cells in which the groups of two crossed factors meet. Padding cells stay 0.

    Attributes:
        of_unit: each unit's cell.
        first, second: each cell's group of either factor.
        by_first, by_second: the cells as the entries of a matrix, and of its transpose.
    """

    of_unit: Any
    first: Any
    second: Any
    by_first: Tiles
    by_second: Tiles


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groups:
    """The random-effects design of a batch of whole groups, by factor in the order of elimination.

    Attributes:
        z: each factor's columns, (d, n).
        of_row: each row's group.
        parents: each unit's group. The units are the groups of the last nested factor before, or else the rows.
        cross: the layout of any crossed factors. The iterative solver's has a meeting for each pair of them.
    """

    z: tuple[Any, ...]
    of_row: tuple[Any, ...]
    parents: tuple[Any, ...]
    cross: DenseCells | tuple[Meeting, ...] | None
    n_crossed: int = field(default=0, metadata={"static": True})

    @property
    def n_nested(self) -> int:
        return len(self.z) - self.n_crossed


class Noise(NamedTuple):
    """The standard errors that the iterative solver's probes leave.

    Attributes:
        value: of the log-likelihood.
        scores: of its derivative in the log of a column of a root, for each effect of the crossed factors.
    """

    value: Any
    scores: Any


class Modes(NamedTuple):
    """For each factor, the conditional modes (d, groups) of its spherical effects, and covariances (d, d, groups).

    They are the warm state of a mixed model's objective: each evaluation starts from some, and returns better ones.
    """

    values: tuple[Any, ...]
    covariances: tuple[Any, ...]
    noise: Noise | None = None


class Batch(NamedTuple):
    """Rows run along the last axis. An absent row, such as padding, has weight 0, category 0 and finite columns.

    Attributes:
        varying: (q, n), the columns with cutpoint-specific slopes.
        y, weights: None in rows that are only predicted.
        scale_means: with both an offset and scale terms, the m by which those were centred, repeated
            for every row. The offset's slope of 1 is then exp(-m'gamma) at the mean scale.
        top: where the response is known only to lie in a range of levels, the highest; `y` is the lowest.
            Only the cumulative family reads it.
        absorbed: the `Sparse` columns of the absorbed effects.
        n_levels: in a traced fit, how many of the model's levels the rows have. The cutpoints after those are idle.
    """

    varying: Any
    shared: Block
    scale: Block
    offset: Any = None
    y: Any = None
    weights: Any = None
    scale_means: Any = None
    groups: Groups | None = None
    top: Any = None
    absorbed: Any = None
    n_levels: Any = None

    @property
    def cut_design(self) -> Any:
        """(1 + q, n): what multiplies a row of `Coefficients.cuts`."""
        xp = namespace(self.varying)
        return xp.concatenate([xp.ones((1, self.varying.shape[1]), self.varying.dtype), -self.varying])

    def with_varying(self, count: int) -> "Batch":
        """The same rows for a model that frees the first shared columns too, so that `count` are cutpoint-specific."""
        if not (freed := count - len(self.varying)):
            return self
        columns = self.shared.columns
        varying = namespace(columns).concatenate([self.varying, columns[:freed]])
        return self._replace(varying=varying, shared=Dense(columns[freed:]))
