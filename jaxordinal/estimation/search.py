"""The search for the maximum: where it starts, what constrains it, and the verdict on where it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxordinal.estimation.curvature import Curvature
from jaxordinal.estimation.grouping import pack_groups
from jaxordinal.estimation.layout import Layout
from jaxordinal.estimation.packing import chunk_rows, pack
from jaxordinal.estimation.penalty import Ridge, penalty_matrix
from jaxordinal.estimation.problem import FitFailure, Problem, stacked
from jaxordinal.estimation.regions import Region, as_oracle, observed_region
from jaxordinal.estimation.scaling import choose_scaling
from jaxordinal.estimation.separation import separating_columns
from jaxordinal.estimation.sums import Chunk, Objective, scan_chunks
from jaxordinal.optim.constrained import Cone
from jaxordinal.optim.first_order import descend
from jaxordinal.optim.information import Evaluation
from jaxordinal.optim.loops import Minimum, minimize
from jaxordinal.optim.newton import Status

_SAMPLE_SHARE = 16
_SAMPLE_STEPS = 10
_DOUBTFUL_CONDITION = 1e5
_SEPARATED_CONDITION = 1e9


@dataclass(frozen=True)
class Options:
    """How to fit.

    Attributes:
        valid_on: a region where the curves must not cross, beyond the observed rows.
        on_pass: called after each pass over the data.
    """

    penalty: Ridge
    valid_on: Region | None = None
    optimizer: Any = None
    max_steps: int = 100
    on_pass: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Peak:
    """A verified maximum, in internal parameters. `active` holds (region, pair) constraints."""

    minimum: Minimum
    curvature: Curvature
    active: frozenset[tuple[int, int]]


class Search:
    """A problem that is standardised, packed on the device and ready to be maximised."""

    def __init__(self, layout: Layout, problem: Problem, options: Options) -> None:
        self.layout, self.problem, self._options = layout, problem, options
        design, n_rows = problem.design, len(problem.y)
        self._chunk = chunk_rows(layout, n_rows)
        self._sample = problem
        if n_rows >= 4 * self._chunk:
            count = max(n_rows // _SAMPLE_SHARE // self._chunk, 1) * self._chunk
            strata = np.arange(count) * (n_rows / count)
            self._sample = problem.take(
                (strata + np.random.default_rng(0).random(count) * (n_rows // count)).astype(int)
            )
        ridge = options.penalty
        self.scaling = choose_scaling(design, self._sample.design, ridge)
        self.regions: list[Region] = []
        if layout.family.can_cross and layout.varying and layout.cutpoints > 1:
            self.regions = [observed_region(stacked(design.varying, n_rows))]
            self.regions += [options.valid_on] if options.valid_on else []
        self._oracles = [as_oracle(region, layout, self.scaling) for region in self.regions]
        self._cone = Cone(self._oracles)

        self.labels: Sequence[Sequence[np.ndarray]] = ()
        if layout.random:
            grouped = pack_groups(layout, problem, self.scaling)
            chunks, self.labels = grouped.chunks, grouped.labels
        else:
            chunks = pack(layout, problem, self.scaling, self._chunk)
        self.objective = Objective(layout, chunks, self._penalty(ridge))
        self.passes = 0

    def run(self) -> Peak:
        """Climb from the start, or from several where the likelihood may have several maxima."""
        null = self.layout.start(_null_thresholds(self.layout, self.problem.counts()))
        if self._options.optimizer is not None:
            start = self._by_optimizer(null)
        else:
            start = self._by_sample(null)
        best = self._descend(start)
        if best.state.status == Status.NOT_FINITE and start is not null:
            best = self._descend(null)
        if not self.layout.link.log_concave:
            rivals = [self._descend(other) for other in self._robust_starts(null)]
            best = self._descend(min([best, *rivals], key=lambda minimum: minimum.state.value).state.anchor)
        return self._verify(best)

    def run_with_nodes(self, nodes: int, start: np.ndarray) -> Peak:
        self.layout = self.objective.layout = replace(self.layout, nodes=nodes)
        return self._verify(self._descend(start))

    def _descend(self, start: np.ndarray) -> Minimum:
        def evaluate(params: np.ndarray) -> Evaluation:
            self.passes += 1
            self._options.on_pass()
            return self.objective(params)

        return minimize(evaluate, start, self._options.max_steps, self._cone if self._oracles else None)

    def _penalty(self, ridge: Ridge) -> np.ndarray:
        design, basis = self.problem.design, self.scaling.location
        columns, weights = [*design.varying, *design.shared], self.problem.weights
        deviations = np.zeros(len(columns))
        if ridge.slopes or ridge.differences:
            variances = [
                np.average((c - np.average(c, weights=weights)) ** 2, weights=weights) for c in columns
            ]
            deviations = np.sqrt(variances) / basis.spread
            deviations[deviations < 1e-12] = 1  # a constant column, whose slope is then held at 0
        return penalty_matrix(self.layout, ridge, deviations)

    def _fit_other(self, problem: Problem, start: np.ndarray, max_steps: int) -> Minimum:
        objective = Objective(
            self.layout, pack(self.layout, problem, self.scaling, self._chunk), self.objective.penalty
        )
        return minimize(objective, start, max_steps, self._cone if self._oracles else None)

    def _by_sample(self, null: np.ndarray) -> np.ndarray:
        """A sample's estimate is close enough for Newton's method to finish in about three passes."""
        sample = self._sample
        if (
            sample is self.problem
            or self.layout.random
            or np.bincount(sample.y, minlength=sample.n_categories).min() < 10
        ):
            return null
        weights = np.ones(len(sample.y)) if sample.weights is None else sample.weights
        minimum = self._fit_other(
            replace(sample, weights=weights * len(self.problem.y) / len(weights)), null, _SAMPLE_STEPS
        )
        return minimum.params if minimum.converged else null

    def _by_optimizer(self, null: np.ndarray) -> np.ndarray:
        total = self.problem.counts().sum()

        def mean_loss(params: Array, data: tuple[Chunk, Array]) -> tuple[Array, Array]:
            value, gradient, _ = scan_chunks(self.layout, params, *data)
            return value / total, gradient / total

        best, steps = descend(
            self._options.optimizer, mean_loss, null, (self.objective.stacked(), self.objective.penalty)
        )
        self.passes += int(steps)
        start = np.asarray(best)
        while not self._cone.contains(start):  # the optimiser knew nothing of the constraints
            start = (start + null) / 2
        return start

    def _robust_starts(self, null: np.ndarray) -> list[np.ndarray]:
        """Fits that all but ignore rows with outlying covariates, which are what make a second maximum."""
        design, weights = self._sample.design, self._sample.weights
        if np.bincount(self._sample.y, minlength=self._sample.n_categories).min() < 10:
            design, weights = self.problem.design, self.problem.weights
        problem = self._sample if design is self._sample.design else self.problem
        weights = np.ones(design.n_rows) if weights is None else weights
        distance = np.zeros(design.n_rows)
        for column in (*design.varying, *design.shared):
            low, middle, high = np.quantile(column, [0.25, 0.5, 0.75], weights=weights, method="inverted_cdf")
            distance += np.square((column - middle) / (high - low)) if high > low else 0
        typical = np.quantile(distance, 0.5, weights=weights, method="inverted_cdf") or 1.0
        damped = weights * len(self.problem.y) / design.n_rows / (1 + np.square(distance / typical / 4))
        robust = self._fit_other(replace(problem, weights=damped), null, 2 * _SAMPLE_STEPS).state.anchor
        return [np.asarray(robust), 3 * np.asarray(robust)]

    def _verify(self, minimum: Minimum) -> Peak:
        """The evidence that this is a unique finite maximum, or the failure that explains why not."""
        curvature = self._curvature(minimum)
        if minimum.converged and curvature.condition > _DOUBTFUL_CONDITION:
            minimum = self._descend(minimum.params)  # a singular Hessian shows only at the very optimum
            curvature = self._curvature(minimum)
        ridge = self._options.penalty
        if (not minimum.converged or curvature.condition > _SEPARATED_CONDITION) and not ridge.slopes:
            columns = separating_columns(
                self.layout, self.problem, self.scaling, self.regions, parallel=bool(ridge.differences)
            )
            if columns:
                raise FitFailure("separated", columns)

        state = minimum.state
        pinned = bool(self._cone.active) and state.damping == 0
        if not minimum.converged or (curvature.saddle and not pinned):
            direction = np.asarray(state.direction)[:, None]
            moving = curvature.moved_by(direction / (np.linalg.norm(direction) or 1), 0.1)
            raise FitFailure("unconverged", np.flatnonzero(moving).tolist(), _evidence(minimum))
        if curvature.flat.size and not pinned and (loose := curvature.moved_by(curvature.flat)).any():
            raise FitFailure("unidentified", np.flatnonzero(loose).tolist())
        return Peak(minimum, curvature, frozenset(self._cone.active))

    def _curvature(self, minimum: Minimum) -> Curvature:
        information = jax.tree.map(np.nan_to_num, minimum.evaluation.information)
        return Curvature(self.layout, self.scaling, minimum.params, information)


def _null_thresholds(layout: Layout, counts: np.ndarray) -> np.ndarray:
    return np.asarray(jax.jit(layout.family.null_thresholds, static_argnums=0)(layout.link, counts))


def _evidence(minimum: Minimum) -> str:
    if minimum.state.status == Status.NOT_FINITE:
        return "the log-likelihood is not finite at the starting values"
    if minimum.converged:
        return "it stopped at a saddle point"
    stop = "it stalled" if minimum.state.status == Status.STALLED else "it reached max_steps"
    return (
        f"{stop} after {minimum.steps} steps, with a Newton decrement of {float(minimum.state.decrement):.2g}"
    )
