"""Everything that defines a fit, and the setting in which it is worked on."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal

from jaxordinal.estimation.layout import Layout
from jaxordinal.estimation.packing import SMALL_DATA
from jaxordinal.estimation.problem import Problem
from jaxordinal.estimation.scaling import Scaling
from jaxordinal.estimation.search import Options, Search
from jaxordinal.estimation.stream import Data
from jaxordinal.estimation.threads import serial_blas
from jaxordinal.kernels.families import Family
from jaxordinal.kernels.links import Link
from jaxordinal.programs import in_float64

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
    def layout(self) -> Layout:
        design = self.data.outline.design
        random = tuple(tuple(map(len, grouping.blocks)) for grouping in design.groupings)
        counts = len(design.varying), len(design.shared), len(design.scale)
        return Layout(self.family, self.link, self.data.outline.n_categories - 1, self.thresholds, *counts, random)

    @contextmanager
    def search(self, nodes: int, scaling: Scaling | None = None) -> Iterator[Search]:
        """The problem on the device, in float64. An earlier fit's `scaling` keeps its parameters meaningful."""
        layout = replace(self.layout, nodes=nodes)
        layout.check(offset=self.data.outline.design.offset is not None, robust=self.data.outline.robust)
        if self.data.n_rows <= SMALL_DATA:  # here compiling costs more than idle columns do
            layout = replace(layout, shared=max(-(-layout.shared // 8), 1) * 8)
        # Crossed factors and very wide models factorise matrices that are large enough for every core.
        large_factors = len(layout.random) > 1 or layout.size - layout.banded * layout.cutpoints > _LARGE_FACTOR
        with in_float64(), nullcontext() if large_factors else serial_blas():
            yield Search(layout, self.data, self.options, scaling)
        gc.collect(0)  # JAX lets go of the NumPy arrays that it read only during a collection
