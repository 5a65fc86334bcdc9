"""Rows so far from the others that they swamp a column's mean and variance, as a code of 1e12 for "unknown" does.

Where the slope favours such a row, its response is certain, and it adds nothing to the likelihood
or its derivatives. The maximum is then that of the other rows, but it can be found and verified
only in units that those rows set. A remote row that contradicts the slope holds it next to 0.
"""

from dataclasses import replace
from functools import cache, partial
from operator import or_
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxordinal.fitting.standardizing import median
from jaxordinal.likelihood.derivatives import losses
from jaxordinal.model.batch import Batch
from jaxordinal.model.coding import CodedColumn, has_codes
from jaxordinal.model.model import Model
from jaxordinal.model.predictors import touched_predictors
from jaxordinal.model.scaling import Scaling
from jaxordinal.runtime.compilation import small_program
from jaxordinal.runtime.control import by_column, namespace, surely
from jaxordinal.sources.choice import Rows, single_batch
from jaxordinal.sources.problem import Problem, joined


class Fences(NamedTuple):
    """For each location column, its median, a typical distance from that, and the farthest. NumPy or JAX."""

    medians: Any
    typical: Any
    farthest: Any

    @classmethod
    def none(cls, count: int, dtype: Any) -> "Fences":
        return cls(np.zeros(count, dtype), np.ones(count, dtype), np.ones(count, dtype))

    @classmethod
    def of(cls, rows: Rows) -> "Fences":
        outline = rows.outline
        columns, present, xp = outline.design.location, outline.frequencies != 0, namespace(outline.y)
        if not len(columns):
            return cls.none(0, outline.frequencies.dtype)

        def middle(column: Any) -> Any:
            return 0.0 if isinstance(column, CodedColumn) else median(1.0 * column, present)

        def usual(column: Any, at: Any) -> Any:
            # Rows at the median are left out, or a column that is mostly zeros would have no typical distance.
            distances, counted = _distances(column, at, present)
            return median(distances, counted & (distances != 0))

        medians = by_column(middle, columns)
        typical = by_column(usual, columns, medians)

        def farthest(part: Problem) -> Any:
            there = part.frequencies != 0

            def of_column(column: Any, at: Any) -> Any:
                distances, counted = _distances(column, at, there)
                return xp.where(counted, distances, 0).max()

            return by_column(of_column, part.design.location, medians)

        return cls(medians, typical, rows.reduce(farthest, xp.maximum))

    @property
    def distances(self) -> Any:
        """From which a row is remote: 1e4 typical ones, or 58 in float32.

        A nearer row leaves the others half the digits of the variance. Rows are set aside only after a doubtful fit.
        """
        return float(np.finfo(self.typical.dtype).eps) ** -0.255 * self.typical

    @property
    def remote_columns(self) -> Any:
        """A mask of the columns in which some row is remote."""
        return self.farthest > self.distances

    def without(self, rows: Rows, columns: Any) -> Rows:
        """Without the rows that are remote in the columns of a mask."""
        return rows if not len(columns) or surely(~columns.any()) else rows.changed(partial(self._without, columns))

    def contradicted(self, model: Model, scaling: Scaling, params: Any, rows: Rows) -> Any:
        """Which columns are remote in some row whose response these internal parameters do not expect."""

        def in_part(part: Problem) -> Any:
            if not isinstance(part.y, jax.Array):  # Python can pick out the few rows that matter.
                part = part.take(np.append(0, np.flatnonzero(self._beyond(part).any(0))))
            loss = _row_losses(model, params, single_batch(part, scaling))
            unexpected = ~(loss < part.frequencies) & (part.frequencies != 0)  # Its probability is below 1 / e.
            return (self._beyond(part) & unexpected[None]).any(1)

        return rows.reduce(in_part, or_)

    def stretched(self, scaling: Scaling, columns: Any) -> Scaling:
        """With units in which the remote rows of a mask's columns have an information of about 1.

        A row at x balances the others' pull when its probability is about 1 / x short of 1. Its
        information is then x squared times that, so the unit is the square root of x.
        """
        if surely(~columns.any()):
            return scaling
        xp = namespace(columns)
        spread = scaling.location.spread * xp.sqrt(xp.where(columns, self.farthest / self.typical, 1))
        return replace(scaling, location=scaling.location._replace(spread=spread))

    def _beyond(self, part: Problem) -> Any:
        """(columns, rows)."""
        return by_column(
            lambda column, at, far: abs(column - at) > far, part.design.location, self.medians, self.distances
        )

    def _without(self, columns: Any, part: Problem) -> Problem:
        """A remote row stays, so that its group does, but at the medians and with no weight."""
        xp, remote = namespace(part.y), (self._beyond(part) & columns[:, None]).any(0)
        if has_codes(given := part.design.location):
            emptied = cache(
                lambda coding: replace(coding, codes=[np.where(remote, -1, codes) for codes in coding.codes])
            )
            location = [
                CodedColumn(emptied(column.coding), column.position)
                if isinstance(column, CodedColumn)
                else np.where(remote, at, column)
                for column, at in zip(given, self.medians, strict=True)
            ]
        else:
            location = joined(by_column(lambda column, at: xp.where(remote, at, column), given, self.medians))
        design, weights = part.design.with_location(location), xp.where(remote, 0, part.frequencies)
        return replace(part, design=design, y=xp.where(remote, 0, part.y), weights=weights)


def _distances(column: Any, median: Any, present: Any) -> tuple[Any, Any]:
    """From the median, and which count. A coded column's is taken as 0, so its entries and one 0 stand for all."""
    if not isinstance(column, CodedColumn):
        return abs(column - median), present
    rows, values = column.entries
    return np.append(np.abs(values), 0), np.append(present[rows], True)


@partial(small_program, static_argnums=0)
def _row_losses(model: Model, params: Any, batch: Batch) -> Any:
    """With every random effect at 0."""
    return losses(model, batch, touched_predictors(model, model.unpack(params), batch))
