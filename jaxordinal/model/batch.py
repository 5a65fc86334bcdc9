"""A batch: some rows as a pytree of fixed shape, which is what every compiled pass works on."""

from typing import Any, NamedTuple

from jaxordinal.model.blocks import Block, Dense
from jaxordinal.runtime.control import namespace

NO_TOP = 2**30
"""The `top` of a row that reaches the highest level. It leaves a model free to have idle cutpoints after its own."""


class CrossedCells(NamedTuple):
    """Where the largest crossed factor meets the effects of the others, which are the dense columns.

    A cell is a (group, column) pair that occurs. Padding cells belong to nothing and stay 0.
    There are no pairs where the table is so full that a dense product is cheaper.
    """

    columns: Any  # (effects, units): the dense column of each of a unit's other effects.
    cells: Any  # (effects, units).
    cell_group: Any
    cell_column: Any
    pairs: Any  # (3, pairs): two cells of a group, and their place in the Schur complement. Or None.


class Groups(NamedTuple):
    """The random-effects design of a batch of whole groups, by factor in the order of elimination.

    Attributes:
        z: each factor's columns, (d, n).
        of_row: each row's group.
        parents: for each factor that is eliminated by groups, the group of each preceding unit.
    """

    z: tuple[Any, ...]
    of_row: tuple[Any, ...]
    parents: tuple[Any, ...]
    cross: CrossedCells | None


class Modes(NamedTuple):
    """For each factor, the conditional modes (d, groups) of its spherical effects, and covariances (d, d, groups).

    They are the warm state of a mixed model's objective: each evaluation starts from some, and returns better ones.
    """

    values: tuple[Any, ...]
    covariances: tuple[Any, ...]


class Batch(NamedTuple):
    """Rows run along the last axis. An absent row, such as padding, has weight 0, category 0 and finite columns.

    Attributes:
        varying: (q, n), the columns with cutpoint-specific slopes.
        y, weights: None in rows that are only predicted.
        scale_means: with both an offset and scale terms, the m by which those were centred, repeated
            for every row. The offset's slope of 1 is then exp(-m'gamma) at the mean scale.
        top: where the response is known only to lie in a range of levels, the highest; `y` is the lowest.
            Only the cumulative family reads it.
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
