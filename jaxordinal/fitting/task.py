"""Everything that defines a fit, and the setting in which it is worked on."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal

from jaxordinal.fitting.search import Options, Search
from jaxordinal.kernels.families import Family
from jaxordinal.kernels.links import Link
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.runtime.compilation import in_float64
from jaxordinal.runtime.threads import serial_blas
from jaxordinal.sources.packing import SMALL_DATA
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.stream import Data

Quadrature = int | Literal["auto"]
_LARGE_FACTOR = 1000


@dataclass(frozen=True)
class Task:
    """A problem and its model. Grouping factors must come in `elimination_order`."""

    data: Data
    family: Family
    link: Link
    thresholds: str
    quadrature: Quadrature
    options: Options

    @property
    def problem(self) -> Problem:
        """For the tools that need all rows at once."""
        return self.data.in_memory

    @property
    def model(self) -> Model:
        design = self.data.outline.design
        random = tuple(tuple(map(len, grouping.blocks)) for grouping in design.groupings)
        counts = len(design.varying), len(design.shared), len(design.scale)
        return Model(self.family, self.link, self.data.outline.n_categories - 1, self.thresholds, *counts, random)

    @contextmanager
    def search(self, nodes: int, scaling: Scaling | None = None) -> Iterator[Search]:
        """The problem on the device, in float64. An earlier fit's `scaling` keeps its parameters meaningful."""
        model = replace(self.model, nodes=nodes)
        model.check(offset=self.data.outline.design.offset is not None, robust=self.data.outline.robust)
        if self.data.n_rows <= SMALL_DATA:  # here compiling costs more than idle columns do
            model = replace(model, shared=max(-(-model.shared // 8), 1) * 8)
        # Crossed factors and very wide models factorise matrices that are large enough for every core.
        large_factors = len(model.random) > 1 or model.size - model.banded * model.cutpoints > _LARGE_FACTOR
        with in_float64(), nullcontext() if large_factors else serial_blas():
            yield Search(model, self.data, self.options, scaling)
        gc.collect(0)  # JAX lets go of the NumPy arrays that it read only during a collection
