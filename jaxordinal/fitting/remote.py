"""Rows so far from the others that they swamp a column's mean and variance, as a code of 1e12 for "unknown" does.

Where the slope favours such a row, its response is certain, and it adds nothing to the likelihood
or its derivatives. The maximum is then that of the other rows, but it can be found and verified
only in units that those rows set. A remote row that contradicts the slope holds it next to 0.
"""

from dataclasses import dataclass, replace

import numpy as np

from jaxordinal.likelihood.derivatives import losses, predictors
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.runtime.compilation import in_float64
from jaxordinal.sources.packing import pack_rows
from jaxordinal.sources.problem import Design, Problem
from jaxordinal.sources.stream import Data

_REMOTE = 1e4  # Typical distances from the median. Nearer rows leave the others 8 digits of the variance.


@dataclass(frozen=True)
class Fences:
    """For each location column, its median, a typical distance from that, and the farthest."""

    medians: np.ndarray
    typical: np.ndarray
    farthest: np.ndarray

    @classmethod
    def of(cls, data: Data) -> "Fences":
        columns = data.outline.design.location
        medians = np.array([np.median(column) for column in columns])
        # Rows at the median are left out, or a column that is mostly zeros would have no typical distance.
        apart = [np.abs(column - median)[column != median] for column, median in zip(columns, medians, strict=True)]
        typical = np.array([np.quantile(own, 0.5, method="lower") if own.size else np.inf for own in apart])

        def farthest(part: Problem) -> np.ndarray:
            return np.array([np.abs(c - median).max() for c, median in zip(part.design.location, medians, strict=True)])

        return cls(medians, typical, data.reduce(farthest, lambda first, second: np.maximum(first, second)))

    @property
    def any_remote(self) -> bool:
        return bool((self.farthest > _REMOTE * self.typical).any())

    def beyond(self, design: Design) -> np.ndarray:
        """(columns, rows)."""
        triples = zip(design.location, self.medians, _REMOTE * self.typical, strict=True)
        return np.array([np.abs(column - median) > distance for column, median, distance in triples])

    def contradicted(self, model: Model, scaling: Scaling, params: np.ndarray, part: Problem) -> np.ndarray:
        """Which columns are remote in some row whose response these internal parameters do not expect."""
        beyond, model = self.beyond(part.design), replace(model, random=())
        rows = np.flatnonzero(beyond.any(0))
        (packed,) = pack_rows(model, part, scaling, [rows], max(len(rows), 1))
        with in_float64():
            own = np.asarray(losses(model, packed, predictors(model, model.unpack(params), packed)))
        unexpected = ~(own[: len(rows)] < part.frequencies[rows])  # Its probability is below 1 / e.
        return np.asarray(beyond[:, rows[unexpected]].any(1))

    def admitting(self, columns: np.ndarray, scaling: Scaling) -> tuple["Fences", Scaling]:
        """With no row remote in the columns of a mask, and units in which their information is about 1.

        A row at x balances the others' pull when its probability is about 1 / x short of 1. Its
        information is then x squared times that, so the unit is the square root of x.
        """
        stretch = np.sqrt(np.where(columns, self.farthest / self.typical, 1))
        location = scaling.location._replace(spread=scaling.location.spread * stretch)
        return replace(self, typical=np.where(columns, np.inf, self.typical)), replace(scaling, location=location)

    def without_remote(self, part: Problem) -> Problem:
        """A remote row stays, so that its group does, but at the medians and with no weight."""
        design, remote = part.design, self.beyond(part.design).any(0)
        columns = [np.where(remote, median, c) for c, median in zip(design.location, self.medians, strict=True)]
        design = replace(design, varying=columns[: len(design.varying)], shared=columns[len(design.varying) :])
        return replace(part, design=design, weights=part.frequencies * ~remote, robust=False, clusters=None)
