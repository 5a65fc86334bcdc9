"""What the engine asks of its rows, wherever they are: to fold a compiled function over their batches."""

from collections.abc import Callable
from operator import add
from typing import Any, NamedTuple, Protocol

import jax

from jaxordinal.model.batch import Batch


def add_trees(first: Any, second: Any) -> Any:
    return jax.tree.map(add, first, second)


class Pass(NamedTuple):
    """One kind of pass over the rows. Define it once, at a module's top level, as it keys the compiled program.

    Attributes:
        step: `total, state = step(model, total, constants, batch, state)`. Each batch has its own state.
        merge: joins the totals of different rows, in NumPy or JAX.
        in_place: the total is too large to copy at each step.
    """

    step: Callable[[Any, Any, Any, Batch, Any], tuple[Any, Any]]
    merge: Callable[[Any, Any], Any] = add_trees
    in_place: bool = False


class Source(Protocol):
    """Rows in internal units, as batches of one shape: `Resident`, `Streamed`, `Stacked` or `Sliced`."""

    @property
    def batch_rows(self) -> int:
        """The most rows in a batch."""

    @property
    def n_batches(self) -> int:
        """How many batches it holds. A stream holds none."""

    @property
    def n_location(self) -> int:
        """A batch's cutpoint-specific and shared columns, with any padding."""

    @property
    def allows_idle_cuts(self) -> bool:
        """Whether its batches of many levels have a `top`."""

    @property
    def zero_modes(self) -> Any:
        """States for a first evaluation: every batch's `Modes` at 0. None without random effects."""

    def fold(self, work: Pass, model: Any, empty: Any, constants: Any, states: Any = None) -> tuple[Any, Any]:
        """The total of all rows, and the batches' new states. `empty` is the total of no rows.

        A small total comes back as NumPy arrays, unless it is traced.
        """
