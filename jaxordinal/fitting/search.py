"""A problem made ready for Newton's method: standardised, packed in chunks, penalised and constrained."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from jaxordinal.fitting.constraints import Region, as_oracle, observed_region, rows_region
from jaxordinal.likelihood.objective import Objective, Resident, Streamed
from jaxordinal.model.model import Model
from jaxordinal.model.moments import Moments
from jaxordinal.model.penalty import Ridge, penalty_matrix
from jaxordinal.model.scaling import Scaling, choose_scaling
from jaxordinal.optim.constrained import Cone
from jaxordinal.optim.information import Evaluation, Information
from jaxordinal.optim.loops import Minimum, minimize
from jaxordinal.runtime.devices import Devices
from jaxordinal.sources.packing import chunk_rows
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.stream import Data, Stream


@dataclass(frozen=True)
class Options:
    """How to fit.

    Attributes:
        valid_on: a region where the curves must not cross, beyond the observed rows.
        rays: (rays, q), the directions in which that region is unbounded.
        on_pass: called for each pass over the data.
    """

    penalty: Ridge
    valid_on: Region | None = None
    rays: np.ndarray | None = None
    optimizer: Any = None
    max_steps: int = 500
    on_pass: Callable[[], object] = lambda: None
    devices: Devices = field(default_factory=Devices)


class Search:
    """The state of one fit.

    Attributes:
        sample: some rows of a large problem, or all of a small one.
    """

    def __init__(self, model: Model, data: Data, options: Options, scaling: Scaling | None) -> None:
        self.data, self.options, self.passes = data, options, 0
        self._chunk = chunk_rows(model, data.n_rows // options.devices.count)
        self.sample = data.sample(self._chunk)
        self.scaling = scaling or choose_scaling(data, self.sample, options.penalty)
        penalty = penalty_matrix(model, options.penalty, self._deviations())
        self.objective = Objective(model, self.chunks_of(model, data), penalty)

    def chunks_of(self, model: Model, data: Data, size: int = 0) -> Resident | Streamed:
        if isinstance(data, Stream):
            return Streamed(data, self.scaling, self.options.devices, size or self._chunk)
        return Resident(model, data, self.scaling, self.options.devices, size or self._chunk)

    @cached_property
    def regions(self) -> list[Region]:
        return self._regions(self.data)

    @cached_property
    def cone(self) -> Cone:
        return self._cone(self.regions)

    @property
    def model(self) -> Model:
        return self.objective.model

    @property
    def real(self) -> np.ndarray:
        """Which flat parameters are the model's own, and not padding."""
        return self.model.real(len(self.sample.design.shared))

    def padded(self, internal: np.ndarray) -> np.ndarray:
        params = np.zeros(self.model.size)
        params[self.real] = internal
        return params

    def use_nodes(self, nodes: int) -> None:
        """Switch to another quadrature, with smaller chunks if its nodes would not fit in the present ones."""
        model, chunks = replace(self.model, nodes=nodes), self.objective.chunks
        if (size := chunk_rows(model, self.data.n_rows // self.options.devices.count)) < self._chunk:
            self._chunk, chunks = size, self.chunks_of(model, self.data, size)
        self.objective = Objective(model, chunks, self.objective.penalty)

    def descend(
        self, start: np.ndarray, objective: Callable[[np.ndarray], Evaluation] | None = None, max_steps: int = 0
    ) -> Minimum:
        """Minimise the objective, or a stand-in for it that also passes over all rows."""

        def evaluate(params: np.ndarray) -> Evaluation:
            self.passes += 1
            self.options.on_pass()
            return (objective or self.objective)(params)

        return minimize(evaluate, start, max_steps or self.options.max_steps, self.cone if self.regions else None)

    def descend_on(self, rows: Problem, start: np.ndarray, max_steps: int) -> Minimum:
        """Fit other rows or weights under the same penalty and constraints, with no random effects."""
        model = replace(self.model, random=(), nodes=1)
        idle = self.model.size - model.size  # the variance parameters, which stay as they start
        kept = slice(len(self.objective.penalty) - idle)
        objective = Objective(model, self.chunks_of(model, rows), self.objective.penalty[kept, kept])

        def evaluate(params: Any) -> Evaluation:
            value, gradient, (dense, band) = objective.on_host(np.asarray(params)[: model.size])
            return Evaluation(value, np.pad(gradient, (0, idle)), Information(block_diag(dense, np.eye(idle)), band))

        # A stream's own rows would cost a pass at every step.
        cone = self._cone(self._regions(rows)) if isinstance(self.data, Stream) else self.cone
        return minimize(evaluate if idle else objective, start, max_steps, cone if self.regions else None)

    def descend_on_chunks(self, step: int, start: np.ndarray, max_steps: int) -> Minimum:
        """Fit the groups of every `step`-th chunk."""
        objective = Objective(self.model, self.objective.resident.thinned(step), self.objective.penalty / step)
        return minimize(objective, start, max_steps, self.cone if self.regions else None)

    def _regions(self, data: Data) -> list[Region]:
        model, valid_on = self.model, self.options.valid_on
        if not (model.family.can_cross and model.varying and model.cutpoints > 1):
            return []
        return [rows_region(data), *([valid_on] if valid_on else [])]

    def _cone(self, regions: list[Region]) -> Cone:
        oracles, rays = [as_oracle(region, self.model, self.scaling) for region in regions], self.options.rays
        if oracles and rays is not None and len(rays):
            oracles.append(as_oracle(observed_region(rays.T), self.model, self.scaling, of_rays=True))
        return Cone(oracles)

    def _deviations(self) -> np.ndarray:
        """What turns the slope of each internal column into the b that a ridge penalises."""
        ridge, spread = self.options.penalty, self.scaling.location.spread
        if not (ridge.slopes or ridge.differences):
            return np.zeros(len(spread))
        if not ridge.standardize:
            return 1 / spread
        moments = self.data.reduce(lambda part: Moments.of(part.design.location, part.frequencies), Moments.joined)
        deviations = np.sqrt(moments.variance) / spread
        return np.where(deviations > 1e-12, deviations, 1)  # a constant column's slope is held at 0
