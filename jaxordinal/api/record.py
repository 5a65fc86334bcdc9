"""What a fit consists of, and the names of its parameters."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxordinal.api.regions import compile_domain
from jaxordinal.errors import DataError, listing
from jaxordinal.fitting.aliasing import Aliases
from jaxordinal.fitting.constraints import ValidOn
from jaxordinal.fitting.task import Task, model_of
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.formula.syntax import expand_dot, parse, removed_factors
from jaxordinal.frames.options import Options, Quadrature
from jaxordinal.frames.parquet.files import Files
from jaxordinal.frames.plan import terms_among, trends_of
from jaxordinal.frames.tables.labels import label
from jaxordinal.frames.tables.selection import Tally, read_weights
from jaxordinal.frames.tables.table import Table
from jaxordinal.inference.optimum import Optimum
from jaxordinal.inference.prediction import Latent
from jaxordinal.kernels.families import FAMILIES, resolve
from jaxordinal.model.penalties import Firth
from jaxordinal.model.shrinkage import EXEMPT, Shrinkage
from jaxordinal.runtime.devices import Devices
from jaxordinal.sources.problem import Design, Problem
from jaxordinal.sources.stream import NOT_IN_MEMORY, Data

_NOT_HELD = (
    "This needs the rows that were fitted, which this fit does not hold. Pass them as data=, to this function "
    "if it takes that, or else to jo.load."
)


@dataclass(frozen=True)
class Schema:
    """A model as the user asked for it and as its table defined it."""

    options: Options
    blueprint: Blueprint

    @property
    def n_categories(self) -> int:
        """The levels that are modelled."""
        return len(self.cutpoints) + 1

    @property
    def can_cross(self) -> bool:
        """Whether validity depends on the covariates."""
        return (
            FAMILIES[self.options.family].can_cross and bool(self.blueprint.varying.names) and len(self.cutpoints) > 1
        )

    @property
    def penalised(self) -> bool:
        return self.by_firth or not self.shrinkage.is_zero

    @property
    def by_firth(self) -> bool:
        return isinstance(self.options.penalty, Firth)

    @cached_property
    def shrinkage(self) -> Shrinkage:
        penalty, blueprint = self.options.penalty, self.blueprint
        exempt = set(terms_among(list(blueprint.terms), "exempt", penalty.exempt)) if penalty.exempt else ()
        terms = enumerate((blueprint.varying.names | blueprint.shared.names).items())
        return penalty.on([EXEMPT if term in exempt else number for number, (term, names) in terms for _ in names])

    @cached_property
    def cutpoints(self) -> list[str]:
        return self.blueprint.response.cutpoint_names(FAMILIES[self.options.family].ordered)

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
        """The flat positions of the thresholds and slopes, in the order of `Fit.params`."""
        return np.array(
            [*range(len(self.cutpoints)), *(at for positions in self.term_positions.values() for at in positions)]
        )

    @property
    def complete(self) -> "Schema":
        """The model with every column of its formula, whose parameters are those that the user sees."""
        return self._with_aliased or self

    @cached_property
    def _with_aliased(self) -> "Schema | None":
        return None if self.blueprint.dependence is None else replace(self, blueprint=self.blueprint.complete)

    @cached_property
    def aliases(self) -> Aliases:
        """How the flat parameters of the `complete` model bear on the fitted ones."""
        whole, size = self.blueprint.complete, len(self.complete.flat_names)
        if self.blueprint.dependence is None:
            return Aliases.none(size)
        n_varying, n_shared = len(whole.varying.column_names), len(whole.shared.column_names)
        return self.blueprint.dependence.of_parameters(n_varying, n_varying + n_shared, len(self.cutpoints), size)

    @cached_property
    def parameter_names(self) -> list[str]:
        """The index of `Fit.params`."""
        return [self.complete.flat_names[at] for at in self.complete.reported]

    @cached_property
    def sources(self) -> np.ndarray:
        """The flat position of each of `Fit.params`, or -1 for one that the data cannot estimate."""
        if self.blueprint.dependence is None:
            return self.reported
        aliases, positions = self.aliases, np.full(len(self.complete.flat_names), -1)
        positions[~aliases.dropped] = np.where(aliases.estimable, np.arange(len(self.flat_names)), -1)
        return positions[self.complete.reported]

    def as_reported(self, flat: np.ndarray) -> np.ndarray:
        """Values for the flat parameters, along the last axis, as those for `Fit.params`."""
        return np.where(self.sources < 0, np.nan, flat[..., self.sources])

    @property
    def parameter_positions(self) -> dict[str, int | None]:
        return {name: None if at < 0 else at for name, at in zip(self.parameter_names, self.sources, strict=True)}

    @property
    def deviation_positions(self) -> dict[str, int]:
        """Where the variance behind each random effect's standard deviation lies."""
        names = list(enumerate(self.flat_names))[len(self.reported) :]
        return {f"sd{name.removeprefix('var')}": at for at, name in names if name.startswith("var(")}

    @cached_property
    def region(self) -> ValidOn | None:
        return compile_domain(self.options.valid_on, self.blueprint, FAMILIES[self.options.family])

    def task(self, data: Data, quadrature: Quadrature, devices: Devices) -> Task:
        model = model_of(data.outline, *resolve(self.options.family, self.options.link), self.options.thresholds)
        response = self.blueprint.response
        if response.censoring and model.thresholds not in response.censoring.structures:
            raise DataError(
                f"thresholds={model.thresholds!r} needs a level for each value, but {response.name} does not tell "
                f"all values apart: it makes the levels {listing(response.seen_levels)}. Use flexible "
                "thresholds, or code the ends as the positions of levels that you choose."
            )
        refines = quadrature == "auto"
        model = model if refines else model.with_nodes(quadrature)
        trends, owners = trends_of(self.options), self.blueprint.varying.names.items()
        columns = enumerate(term for term, names in owners for _ in names)
        model = model.with_trends({column: trends[term] for column, term in columns if term in trends})
        model, penalty = replace(model, jeffreys=self.by_firth), self.shrinkage
        if self.options.survey is not None:  # So that the weights' scale does not matter.
            penalty = penalty.times(float(data.counts().sum() / data.n_rows))
        return Task(
            model,
            data,
            penalty,
            self.options.max_steps,
            refines=refines,
            valid_on=self.region,
            devices=devices,
        )

    def level_between(self, pair: int) -> str:
        return label(self.blueprint.response.seen_levels[pair + 1])

    def crossing(self, pair: int) -> str:
        return f"{self.cutpoints[pair + 1]} crosses {self.cutpoints[pair]}"


@dataclass(frozen=True)
class Record:
    """A model, its optimum, and what it was fitted to, which a loaded fit lacks.

    Attributes:
        used: the rows of `source` that were fitted, if they are in memory.
        devices: those that its later tools use.
        profiled: under Firth's penalty, what is known so far of each parameter: by (name, level), its interval; and
            by (name, None), its p-value.
    """

    schema: Schema
    optimum: Optimum
    tally: Tally
    data: Data | None = None
    used: Table | None = None
    source: Table | Files | None = None
    devices: Devices = field(default_factory=Devices)
    profiled: dict[tuple[str, float | None], Any] = field(default_factory=dict)

    def with_fitted_rows_only(self) -> "Record":
        """Without the columns that the model does not use and the rows that it left out."""
        if self.used is None:
            return self
        options, blueprint = self.schema.options, self.schema.blueprint
        groups = [name for factor in blueprint.factors for name in factor.members]
        names = [*parse(options.formula).response_columns, *blueprint.variables, *groups]
        names += [name for _, name in options.row_columns]
        # A refit reads the formula again, so a column that it subtracts keeps its name.
        subtracted = [factor.expr for factor in removed_factors(expand_dot(parse(options.formula).fixed, ()))]
        table = self.used.only(names, subtracted, parse(options.formula).response_columns)
        schema = self.schema
        if isinstance(patterns := schema.options.valid_on, Table):
            schema = replace(
                schema,
                options=replace(
                    options, valid_on=patterns.only([name for name in blueprint.variables if name in patterns])
                ),
            )
        # A new fit may need the rows that were left out: for a survey's design, or for another subset.
        left_out = self.tally.n_rows - self.tally.used - self.tally.empty
        whole = not (left_out if self.optimum.weighted else self.tally.outside + self.tally.infinite)
        return replace(self, schema=schema, used=table, source=table if whole else None)

    @property
    def problem(self) -> Problem:
        if self.data is None:
            raise DataError(_NOT_HELD)
        return self.data.in_memory

    @property
    def rows(self) -> Table:
        if self.used is None:
            raise DataError(_NOT_HELD if self.data is None else NOT_IN_MEMORY)
        return self.used

    @property
    def held_source(self) -> Table | Files:
        if self.source is None:
            raise DataError(_NOT_HELD)
        return self.source

    @property
    def robust(self) -> bool:
        return self.optimum.errors != "model"

    @property
    def n_params(self) -> int:
        absorbed = self.schema.blueprint.absorbed
        return self.optimum.n_params + (absorbed.n_free if absorbed else 0)

    @property
    def n_obs(self) -> float:
        """Sampling weights do not count observations."""
        return float(self.tally.used if self.optimum.weighted else self.schema.blueprint.response.counts.sum())

    def require_exact(self, tool: str, instead: str = "") -> None:
        """Refuse a tool that needs each row's own level of the response."""
        censoring = self.schema.blueprint.response.censoring
        if censoring is not None:
            name = self.schema.blueprint.response.name
            raise DataError(f"{tool} needs each row's exact response, but {name} gives only a range. {instead}".strip())

    def require_no_absorbed(self, tool: str, random: str) -> None:
        """Refuse errors that would need those of the absorbed effects."""
        if self.schema.blueprint.absorbed and random != "zero":
            raise DataError(
                f"{tool} would take each absorbed effect as known. Pass random='zero' for a level of average effect, "
                "or put the factor in the formula."
            )

    def table(self, data: Any) -> Table:
        """New data, or the rows that were fitted."""
        return self.rows if data is None else Table(data)

    def weights_in(self, table: Table) -> np.ndarray:
        """The fit's column of weights if the table has it, and else ones."""
        name = self.schema.options.weight_column
        weights = read_weights(table, name).values if name is not None and name in table else np.ones(table.n_rows)
        if not weights.sum() > 0:
            raise DataError(f"The weights {name!r} are missing in some row, or all 0.")
        return weights

    def task(self) -> Task:
        """The fit's own task, held to the quadrature and the solver that it ended with."""
        if self.data is None:
            raise DataError(_NOT_HELD)
        task, probes = self.schema.task(self.data, self.optimum.nodes, self.devices), self.optimum.probes
        return replace(task, model=replace(task.model, iterative=probes > 0), probes=probes or task.probes)

    def latent(self, design: Design) -> Latent:
        if design.absorbed:
            design = self.schema.blueprint.absorbed.in_offset(design, self.optimum.absorbed)  # type: ignore[union-attr]
        modes = [effects.modes for effects in self.optimum.effects]
        return Latent(self.schema.options.family, self.schema.options.link, self.optimum.parameters, design, modes)
