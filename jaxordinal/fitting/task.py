"""Everything that defines a fit, and the setting in which Python works on it."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from jaxordinal.fitting.constraints import ValidOn
from jaxordinal.fitting.traced_domain import TracedDomain
from jaxordinal.model.coding import has_codes, numbers_held
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Parameters
from jaxordinal.model.shrinkage import Shrinkage
from jaxordinal.optim.probing import WIDTH
from jaxordinal.runtime.compilation import in_float64
from jaxordinal.runtime.devices import Devices
from jaxordinal.runtime.threads import serial_blas
from jaxordinal.sources.arrays import Arrays
from jaxordinal.sources.choice import Rows
from jaxordinal.sources.crossed import starts_iterative
from jaxordinal.sources.problem import Problem

_LARGE_MATRIX = 1000  # Rows. From here a factorisation has work for every core.
_FEWEST_SCREENED = 300  # Parameters.


@dataclass(frozen=True)
class Task:
    """A model, its rows, and how to fit it. Grouping factors must come in `elimination_order`.

    Traced rows make the whole fit a JAX function, which alone has a `domain`, and has no use for the fields after
    `start`.

    Attributes:
        domain: where the curves must not cross.
        start: estimates in the user's units. If they cannot be used, the plan of starts is.
        refines: whether quadrature checks the model's Laplace approximation, and replaces it if need be.
        probes: those with which an iterative model starts.
        valid_at: the rows at which the curves must not cross, if they are more than `rows`.
        optimizer: an Optax transformation that runs first.
        on_passes: told of passes over the rows, by their number.
    """

    model: Model
    rows: Rows
    penalty: Shrinkage = field(default_factory=Shrinkage)
    max_steps: int = 500
    domain: TracedDomain | None = None
    start: Parameters | None = None
    refines: bool = False
    probes: int = WIDTH
    valid_at: Rows | None = None
    valid_on: ValidOn | None = None
    optimizer: Any = None
    on_passes: Callable[[int], object] = lambda count: None
    devices: Devices = field(default_factory=Devices)

    @property
    def traced(self) -> bool:
        return isinstance(self.rows, Arrays)

    @property
    def problem(self) -> Problem:
        """For the tools that need all rows at once."""
        return self.rows.problem if isinstance(self.rows, Arrays) else self.rows.in_memory

    @property
    def screenable(self) -> np.ndarray:
        """A mask of the location columns that a fit may leave out, as long as their gradient shows them to be 0."""
        model, penalty = self.model, self.penalty
        count = model.varying + model.shared
        if not (penalty.selects and penalty.bounds_slopes and model.size >= _FEWEST_SCREENED):
            return np.zeros(count, bool)
        # A constraint, or a pattern among the slopes, would add to a cutpoint-specific column's gradient.
        is_plain = model.thresholds == "flexible" and not (model.can_cross or model.trends)
        return ~penalty.exempt & (is_plain | (np.arange(count) >= model.varying))

    def with_columns(self, kept: np.ndarray) -> "Task":
        """With only the location columns of a mask. If it leaves out a cutpoint-specific one, `valid_on` goes too."""
        if kept.all():
            return self
        model, places, change = self.model, np.cumsum(kept) - 1, partial(_with_columns, kept)
        varying, rows = int(kept[: model.varying].sum()), self.rows.changed(change)
        trends = tuple((int(places[column]), scores) for column, scores in model.trends if kept[column])
        entries = _entries(rows.outline) if model.entries else 0
        return replace(
            self,
            model=replace(model, varying=varying, shared=int(kept.sum()) - varying, entries=entries, trends=trends),
            rows=rows,
            penalty=replace(self.penalty, terms=tuple(np.array(self.penalty.terms)[kept].tolist())),
            valid_at=self.valid_at and self.valid_at.changed(change),
            valid_on=self.valid_on if varying == model.varying else None,
        )

    @contextmanager
    def setting(self) -> Iterator[None]:
        """For work on this task that Python drives: float64, and no idle BLAS threads."""
        model, outline = self.model, self.rows.outline
        model.check(offset=outline.design.offset is not None, screened=bool(self.screenable.any()))
        if self.penalty.selects:
            model.check_selectable()
        large_matrices = (len(model.random) > 1 and not model.iterative) or model.size - model.band_size > _LARGE_MATRIX
        # The lasso makes many small factorisations, between which idle threads would spin.
        with in_float64(), nullcontext() if large_matrices and not self.penalty.selects else serial_blas():
            yield
        gc.collect(0)  # JAX lets go of the NumPy arrays that it read only during a collection.


def model_of(problem: Problem, family: Any, link: Any, thresholds: str) -> Model:
    """The model that has a problem's columns, under Laplace's approximation."""
    design = problem.design
    random = tuple(tuple(map(len, grouping.blocks)) for grouping in design.groupings)
    counts = len(design.varying), len(design.shared), len(design.scale)
    absorbed = bool(design.absorbed) or design.features is not None
    model = Model(family, link, problem.n_categories - 1, thresholds, *counts, random, spanning=problem.spanning)
    entries = _entries(problem)
    return replace(model, allows_knots=True, entries=entries, iterative=starts_iterative(design), absorbed=absorbed)


def _entries(problem: Problem) -> int:
    return numbers_held(problem.design.shared) if has_codes(problem.design.shared) else 0


def _with_columns(kept: np.ndarray, part: Problem) -> Problem:
    design, count = part.design, len(part.design.varying)
    varying, shared = list(compress(design.varying, kept[:count])), list(compress(design.shared, kept[count:]))
    return replace(part, design=replace(design, varying=varying, shared=shared))
