"""What a fit consists of, and the names of its parameters."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxordinal.estimation.optimum import Optimum
from jaxordinal.estimation.penalty import Ridge
from jaxordinal.frames.blueprint import Blueprint, Request
from jaxordinal.frames.columns import label
from jaxordinal.frames.selection import Tally
from jaxordinal.frames.table import Table
from jaxordinal.kernels.families import FAMILIES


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
    def reported(self) -> np.ndarray:
        """Flat positions of the thresholds, the slopes in the formula's order, and the scale slopes."""
        blueprint, n_cuts = self.blueprint, len(self.cutpoints)
        places, end = {}, n_cuts
        for encoding, copies in ((blueprint.varying, n_cuts), (blueprint.shared, 1)):
            for term, names in encoding.names.items():
                places[term] = range(end, end := end + copies * len(names))
        slopes = [place for term in blueprint.terms for place in places[term]]
        return np.array([*range(n_cuts), *slopes, *range(end, end + len(blueprint.scale.column_names))])

    def level_between(self, pair: int) -> str:
        response = self.blueprint.response
        return label(response.levels[response.seen][pair + 1])

    def crossing(self, pair: int) -> str:
        return f"{self.cutpoints[pair + 1]} crosses {self.cutpoints[pair]}"


@dataclass(frozen=True)
class Record:
    """A model, its optimum, and the rows behind it."""

    model: Model
    optimum: Optimum
    tally: Tally
    rows: Table

    def table(self, data: Any) -> Table:
        """New data, or the rows that were fitted."""
        return self.rows if data is None else Table(data)
