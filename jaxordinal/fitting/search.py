"""A task made ready for Newton's method: packed in internal units, penalised and constrained."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxordinal.fitting.by_gradients import carrying_hessian, descend_by_gradients, is_checked, slack_of
from jaxordinal.fitting.constraints import Region, as_oracle, oracles_of, rows_oracle, rows_region
from jaxordinal.fitting.stand_in import descend_from_stand_in
from jaxordinal.fitting.standardizing import internal_penalty
from jaxordinal.fitting.task import Task
from jaxordinal.likelihood.absorbed import Absorption
from jaxordinal.likelihood.objective import Objective
from jaxordinal.model.model import Model
from jaxordinal.model.penalty import Leading, Penalty, Scaled
from jaxordinal.model.scaling import Scaling
from jaxordinal.optim.active_set import TracedCone
from jaxordinal.optim.constrained import Cone
from jaxordinal.optim.information import Information
from jaxordinal.optim.loops import Evaluate, Minimum, minimize
from jaxordinal.optim.norms import Norms
from jaxordinal.optim.proximal import minimize_with_norms
from jaxordinal.runtime.devices import check_memory
from jaxordinal.sources.choice import Rows, kept_source_of, source_of, suits
from jaxordinal.sources.packing import keeps_codes
from jaxordinal.sources.resident import Resident, Streamed
from jaxordinal.sources.source import Source


@dataclass(frozen=True)
class Search:
    """A task's objective under one scaling, with its constraints.

    Attributes:
        cone: the parameters that keep curves from crossing, if any could cross. A traced fit has one only
            with `valid_on`.
        norms: the part of the penalty that is not smooth, and so is no part of the objective.
        counts, sample: the weight of each level and some of the rows, for the plan of starts.
        give_up: may end a descent early, as in `minimize`.
        guide: for a `differenced` model, the information of a like one near the start.
    """

    task: Task
    scaling: Scaling
    objective: Objective
    cone: Cone | TracedCone | None
    norms: Norms | None
    counts: Any
    sample: Rows
    give_up: Callable[[np.ndarray, int], bool] | None = None
    guide: Information | None = None

    @classmethod
    def of(cls, task: Task, scaling: Scaling, counts: Any = None, sample: Rows | None = None) -> "Search":
        """An earlier fit's `scaling` keeps its parameters meaningful, and lets its packed rows serve again."""
        if task.model.entries and not keeps_codes(scaling, task.model.varying):
            task = replace(task, model=replace(task.model, entries=0))
        source = kept_source_of(task.model, task.rows, scaling, task.devices)
        smooth, norms = internal_penalty(task.penalty, task.model, task.rows, scaling)
        objective = _objective(task, source, smooth)
        counts = task.rows.counts() if counts is None else counts
        return cls(task, scaling, objective, _cone(task, scaling, source), norms, counts, sample or task.rows)

    @property
    def model(self) -> Model:
        return self.task.model

    @property
    def resident(self) -> Resident:
        """The source, for the work that only rows in memory allow."""
        assert isinstance(self.objective.source, Resident)
        return self.objective.source

    @cached_property
    def regions(self) -> list[Region]:
        """Where the curves must not cross, in the user's units."""
        valid_on = [] if self.task.valid_on is None else [self.task.valid_on.region]
        return [] if self.cone is None else [rows_region(self.task.rows), *valid_on]

    def descend(
        self,
        start: Any,
        warm: Any = None,
        ceiling: Any = np.inf,
        *,
        evaluate: Evaluate | None = None,
        max_steps: int = 0,
    ) -> Minimum:
        """Minimise the objective, or a stand-in for it that also passes over all rows."""
        model, max_steps = self.model, max_steps or self.task.max_steps

        def descent(evaluate: Evaluate, start: Any, warm: Any, max_steps: int) -> Minimum:
            def counted(params: Any, warm: Any) -> Any:
                self.task.on_passes(1)
                return evaluate(params, warm)

            limits: Any = {
                "constrain": self.cone if self.norms is None else None,
                "give_up": self.give_up,
                "slack": slack_of(model),
            }
            return minimize(counted, start, max_steps, warm, ceiling, **limits)

        warm = self.objective.source.zero_modes if warm is None else warm
        if evaluate is None and model.differenced:
            minimum = descend_by_gradients(descent, self.carrying(), start, warm, self.guide, max_steps)
        elif model.jeffreys:
            minimum = descend_from_stand_in(descent, evaluate or self.objective, start, max_steps)
        elif self.norms is not None:
            minimum = minimize_with_norms(
                lambda stepping, warm: descent(stepping, start, warm, max_steps),
                evaluate or self.objective,
                self.norms,
                warm,
                self.cone,
            )
        else:
            minimum = descent(evaluate or self.objective, start, warm, max_steps)
        return minimum._replace(active=tuple(sorted(self.cone.active))) if isinstance(self.cone, Cone) else minimum

    def carrying(self) -> Evaluate:
        """The objective of a `differenced` model, which carries its Hessian from step to step."""
        return carrying_hessian(self.objective, self.task.on_passes)

    def with_model(self, model: Model, *, keep: bool = True) -> "Search":
        """The same rows under a dearer model. They are packed again only if their batches are too large for it.

        Args:
            keep: whether such new batches replace the old, for the fit's later tools.
        """
        task, source = replace(self.task, model=model), self.objective.source
        if not suits(source, model, task.rows, task.devices) or model.iterative != self.model.iterative:
            source = (kept_source_of if keep else source_of)(model, task.rows, self.scaling, task.devices)
        return replace(self, task=task, objective=_objective(task, source, self.objective.penalty))

    def with_exact_hessian(self) -> "Search":
        return self.with_model(replace(self.model, by_gradients=False))

    def with_probes(self, probes: int) -> "Search":
        return replace(self, task=replace(self.task, probes=probes)).with_model(self.model)

    def over(self, rows: Rows) -> "Search":
        """Other rows or weights under the same penalty and constraints, with no random effects."""
        model = replace(self.model, random=(), nodes=1, iterative=False, by_gradients=False)
        task = replace(self.task, model=model, rows=rows, on_passes=lambda count: None)
        source = source_of(model, rows, self.scaling, task.devices, self.task.rows.n_rows)
        penalty = self.objective.penalty
        if penalty is not None and self.model.random:
            penalty = Leading(penalty, self.model.size - model.size, model.band_size)
        cone = self.cone
        if isinstance(self.objective.source, Streamed):  # Its own rows would cost a pass at every step.
            cone = _cone(task, self.scaling, source)
        elif self.model.random:
            cone = _cone(task, self.scaling, self.objective.source)
        return replace(self, task=task, objective=_objective(task, source, penalty), cone=cone)

    def thinned(self, step: int) -> "Search":
        """The groups of every `step`-th batch, under that share of the penalty."""
        task, penalty = replace(self.task, on_passes=lambda count: None), self.objective.penalty
        penalty = None if penalty is None else Scaled(penalty, 1 / step)
        return replace(self, task=task, objective=Objective(self.model, self.resident.thinned(step), penalty))


def _objective(task: Task, source: Source, penalty: Penalty | None) -> Objective:
    probes = task.probes if task.model.iterative else None
    absorption = _absorption(task) if task.model.absorbed else None
    return Objective(task.model, source, penalty, probes, absorption, is_checked(task))


def _absorption(task: Task) -> Absorption:
    problem = task.problem
    if (features := problem.design.features) is not None:
        absorption = Absorption(np.array([0, len(features.costs)]), None, task.penalty.slopes * features.costs)
    else:
        weights = [np.bincount(factor.index, problem.weights, factor.size) for factor in problem.design.absorbed]
        absorption = Absorption(np.cumsum([0, *map(len, weights)]), np.concatenate(weights).astype(float))
    subject = f"{absorption.ends[-1]:,} absorbed effects, each tied to {task.model.size:,} parameters,"
    check_memory(subject, 12.0 * absorption.slots * task.model.size, "Absorb more of the factors, or merge levels.")
    return absorption


def _cone(task: Task, scaling: Scaling, source: Source) -> Cone | TracedCone | None:
    """Its oracles are the observed rows, then `valid_on`, then that region's rays."""
    model = task.model
    if not model.can_cross:
        return None
    if task.traced:
        return None if task.domain is None else task.domain.cone(model, scaling)
    oracles = [
        rows_oracle(model, source) if task.valid_at is None else as_oracle(rows_region(task.valid_at), model, scaling)
    ]
    oracles += [] if task.valid_on is None else oracles_of(task.valid_on, model, scaling)
    return Cone(oracles, last_leads=len(oracles) == 3)
