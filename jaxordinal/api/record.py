"""What a fit consists of, and the names of its parameters."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxordinal.api.regions import compile_domain
from jaxordinal.errors import DataError
from jaxordinal.estimation.optimum import Optimum
from jaxordinal.estimation.penalty import Ridge
from jaxordinal.estimation.problem import Design, Problem
from jaxordinal.estimation.search import Options
from jaxordinal.estimation.task import Quadrature, Task
from jaxordinal.frames.blueprint import Blueprint, Request
from jaxordinal.frames.columns import label
from jaxordinal.frames.selection import Tally, read_weights
from jaxordinal.frames.table import Table
from jaxordinal.inference import wald
from jaxordinal.inference.prediction import Latent
from jaxordinal.kernels.families import FAMILIES, resolve


@dataclass(frozen=True)
class Model:
    """A model as the user asked for it and as its table defined it."""

    request: Request
    blueprint: Blueprint
    family: str
    link: str
    thresholds: str
    penalty: Ridge
    valid_on: Any
    quadrature: int | str

    @property
    def can_cross(self) -> bool:
        """Whether validity depends on the covariates."""
        return FAMILIES[self.family].can_cross and bool(self.blueprint.varying.names) and len(self.cutpoints) > 1

    @property
    def penalised(self) -> bool:
        return bool(self.penalty.slopes or self.penalty.differences)

    @cached_property
    def cutpoints(self) -> list[str]:
        return self.blueprint.response.cutpoint_names(FAMILIES[self.family].ordered)

    @cached_property
    def flat_names(self) -> list[str]:
        """In the order of `Parameters.flat()`."""
        blueprint = self.blueprint
        return [
            *self.cutpoints,
            *(f"{column}@{cut}" for column in blueprint.varying.column_names for cut in self.cutpoints),
            *blueprint.shared.column_names,
            *(f"scale:{column}" for column in blueprint.scale.column_names),
            *(
                f"var({a} | {factor.name})" if a == b else f"cov({a}, {b} | {factor.name})"
                for factor in blueprint.factors
                for a in factor.effects
                for b in factor.effects
            ),
        ]

    @cached_property
    def term_positions(self) -> dict[str, range]:
        """The flat positions of each term's slopes: in the formula's order, then the scale terms."""
        blueprint, places, end = self.blueprint, {}, len(self.cutpoints)
        for encoding, copies, prefix in (
            (blueprint.varying, end, ""),
            (blueprint.shared, 1, ""),
            (blueprint.scale, 1, "scale:"),
        ):
            for term, names in encoding.names.items():
                places[f"{prefix}{term}"] = range(end, end := end + copies * len(names))
        return {str(term): places[str(term)] for term in blueprint.terms} | places

    @cached_property
    def reported(self) -> np.ndarray:
        """The flat positions of `Fit.params`."""
        return np.array([*range(len(self.cutpoints)), *(at for own in self.term_positions.values() for at in own)])

    @property
    def parameter_positions(self) -> dict[str, int]:
        return {self.flat_names[at]: at for at in self.reported}

    @property
    def deviation_positions(self) -> dict[str, int]:
        """Where the variance behind each random effect's standard deviation lies."""
        names = list(enumerate(self.flat_names))[len(self.reported) :]
        return {f"sd{name.removeprefix('var')}": at for at, name in names if name.startswith("var(")}

    def task(self, problem: Problem, quadrature: Quadrature, max_steps: int) -> Task:
        family, link = resolve(self.family, self.link)
        options = Options(self.penalty, *compile_domain(self.valid_on, self.blueprint, family), max_steps=max_steps)
        return Task(problem, family, link, self.thresholds, quadrature, options)

    def level_between(self, pair: int) -> str:
        response = self.blueprint.response
        return label(response.levels[response.seen][pair + 1])

    def crossing(self, pair: int) -> str:
        return f"{self.cutpoints[pair + 1]} crosses {self.cutpoints[pair]}"


@dataclass(frozen=True)
class Record:
    """A model, its optimum, and what it was fitted to.

    Attributes:
        rows: those of the table that were used.
        source: the whole table.
        options: the arguments of `fit`.
    """

    model: Model
    optimum: Optimum
    problem: Problem
    tally: Tally
    rows: Table
    source: Table
    options: dict[str, Any]

    def table(self, data: Any) -> Table:
        """New data, or the rows that were fitted."""
        return self.rows if data is None else Table(data)

    def weights_in(self, table: Table) -> np.ndarray:
        """The fit's column of weights if the table has it, and else ones."""
        name = self.model.request.weights
        weights = read_weights(table, name) if name is not None and name in table else np.ones(table.n_rows)
        if not weights.sum() > 0:
            raise DataError(f"The weights {name!r} are missing in some row, or all 0.")
        return weights

    def task(self) -> Task:
        """The fit's own task, held to the quadrature that it ended with."""
        return self.model.task(self.problem, self.optimum.nodes, self.options["max_steps"])

    def latent(self, design: Design) -> Latent:
        modes = [effects.modes for effects in self.optimum.effects]
        return Latent(self.model.family, self.model.link, self.optimum.parameters, design, modes)

    def reach(self, level: float) -> float:
        """How many standard errors a Wald interval spans to each side."""
        return wald.critical(level, self.optimum.clusters)
