"""A problem made ready for Newton's method: standardised, packed in chunks, penalised and constrained."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from jaxordinal.estimation.grouping import pack_groups
from jaxordinal.estimation.layout import Layout
from jaxordinal.estimation.packing import chunk_rows, pack
from jaxordinal.estimation.penalty import Ridge, penalty_matrix
from jaxordinal.estimation.problem import Problem, stacked
from jaxordinal.estimation.regions import Region, as_oracle, observed_region
from jaxordinal.estimation.scaling import Scaling, choose_scaling
from jaxordinal.estimation.sums import Objective
from jaxordinal.optim.constrained import Cone
from jaxordinal.optim.information import Evaluation, Information
from jaxordinal.optim.loops import Minimum, minimize

_SAMPLE_SHARE = 16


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


class Search:
    """The state of one fit.

    Attributes:
        sample: some rows of a large problem, or all of a small one.
        members: each chunk's rows.
        labels: for each chunk and factor, the groups that its slots stand for.
    """

    def __init__(self, layout: Layout, problem: Problem, options: Options, scaling: Scaling | None) -> None:
        self.problem, self.options, self.passes = problem, options, 0
        design = problem.design
        self._chunk = chunk_rows(layout, design.n_rows)
        self.sample = _sample(problem, self._chunk)
        self.scaling = scaling or choose_scaling(design, self.sample.design, options.penalty)
        self.labels: Sequence[Sequence[np.ndarray]] = ()
        if layout.random:
            chunks, self.members, self.labels = pack_groups(layout, problem, self.scaling)
        else:
            chunks, self.members = pack(layout, problem, self.scaling, self._chunk)
        self.objective = Objective(layout, chunks, penalty_matrix(layout, options.penalty, self._deviations()))

    @cached_property
    def regions(self) -> list[Region]:
        layout, design, valid_on = self.layout, self.problem.design, self.options.valid_on
        if not (layout.family.can_cross and layout.varying and layout.cutpoints > 1):
            return []
        return [observed_region(stacked(design.varying, design.n_rows)), *([valid_on] if valid_on else [])]

    @cached_property
    def cone(self) -> Cone:
        oracles, rays = [as_oracle(region, self.layout, self.scaling) for region in self.regions], self.options.rays
        if oracles and rays is not None and len(rays):
            oracles.append(as_oracle(observed_region(rays.T), self.layout, self.scaling, of_rays=True))
        return Cone(oracles)

    @property
    def layout(self) -> Layout:
        return self.objective.layout

    @property
    def real(self) -> np.ndarray:
        """Which flat parameters are the model's own, and not padding."""
        return self.layout.real(len(self.problem.design.shared))

    def padded(self, internal: np.ndarray) -> np.ndarray:
        params = np.zeros(self.layout.size)
        params[self.real] = internal
        return params

    def use_nodes(self, nodes: int) -> None:
        self.objective.layout = replace(self.layout, nodes=nodes)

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
        layout = replace(self.layout, random=(), nodes=1)
        idle = self.layout.size - layout.size  # the variance parameters, which stay as they start
        kept = slice(len(self.objective.penalty) - idle)
        objective = Objective(
            layout, pack(layout, rows, self.scaling, self._chunk)[0], self.objective.penalty[kept, kept]
        )

        def evaluate(params: np.ndarray) -> Evaluation:
            value, gradient, (dense, band) = objective(params[: layout.size])
            return Evaluation(value, np.pad(gradient, (0, idle)), Information(block_diag(dense, np.eye(idle)), band))

        return minimize(evaluate, start, max_steps, self.cone if self.regions else None)

    def _deviations(self) -> np.ndarray:
        """Of the internal columns, for a ridge penalty."""
        design, weights, ridge = self.problem.design, self.problem.weights, self.options.penalty
        columns = [*design.varying, *design.shared]
        if not (ridge.slopes or ridge.differences):
            return np.zeros(len(columns))
        variances = [np.average((c - np.average(c, weights=weights)) ** 2, weights=weights) for c in columns]
        deviations = np.sqrt(variances) / self.scaling.location.spread
        return np.where(deviations > 1e-12, deviations, 1)  # a constant column's slope is held at 0


def _sample(problem: Problem, chunk: int) -> Problem:
    """Whole chunks of rows, one drawn from each stretch of the table, so that its order does not matter."""
    n_rows = len(problem.y)
    if n_rows < 4 * chunk:
        return problem
    count = max(n_rows // _SAMPLE_SHARE // chunk, 1) * chunk
    within = np.random.default_rng(0).integers(n_rows // count, size=count)
    return problem.take(np.arange(count) * n_rows // count + within)
