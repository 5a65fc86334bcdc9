"""Separation, found by linear programming: a direction along which no row loses and some row gains.

A row's *margins* are linear in the parameters, and it loses no probability along a direction exactly
when none is negative there. So the likelihood has no finite maximum if the sum of all margins can
be positive while none is negative (Albert and Anderson, Biometrika, 1984; Konis, 2007).

It is asked only of a fit that failed or looks flat, so an ordinary fit pays nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxordinal.fitting.constraints import Region, as_oracle
from jaxordinal.model.coding import as_sparse, codings_in, numbers_held
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Basis, Scaling
from jaxordinal.sources.choice import Rows
from jaxordinal.sources.packing import spans
from jaxordinal.sources.problem import Problem

Violations = tuple[np.ndarray, Any, np.ndarray]  # Some rows' smallest margins, columns and responses' ends.
_TOLERANCE = 1e-8  # Of a margin, in standardised columns. It is ten times what the solver is asked for.
_LEAST_GAIN = 1e-6  # A gain, or a slope of a direction, that the tolerance could not account for.
_NEW_CONSTRAINTS = 2000
_MAX_ROUNDS = 500
_MAX_DIRECTIONS = 6
_SLAB_NUMBERS = 2**21


def separating_columns(
    model: Model, data: Rows, scaling: Scaling, regions: Sequence[Region], *, parallel: bool
) -> list[int]:
    """The columns whose slopes can grow without bound, cutpoint-specific ones first.

    Args:
        regions: where a direction must keep the curves in order.
        parallel: a penalty bounds the differences of cutpoint-specific slopes.
    """
    columns = data.outline.design.location
    if not columns:
        return []
    q = 0 if parallel else model.varying
    model = replace(model, varying=q, shared=len(columns) - q, scale=0, random=(), trends=model.trends if q else ())
    # Coded columns stay sparse. The thresholds can take up the shift that centring them would make.
    centre = np.where(np.isin(np.arange(len(columns)), codings_in(columns)[0]), scaling.location.centre, 0)
    scaling = replace(scaling, location=Basis(centre, scaling.location.spread))
    program = _Program(model, data, regions if q else (), scaling)

    # The direction is sparse, so look again without its columns for any others.
    owner = np.concatenate([model.cut_slots % (1 + q) - 1, np.arange(q, len(columns))])
    found: set[int] = set()
    for _ in range(_MAX_DIRECTIONS):
        direction = program.best_direction(owner >= 0, np.isin(owner, list(found)))
        if direction is None:
            break
        found |= set(owner[(np.abs(direction) > _LEAST_GAIN) & (owner >= 0)].tolist())
    return sorted(found)


class _Program:
    """Maximise the sum of the rows' margins with none negative, adding rows as they are violated."""

    def __init__(self, model: Model, data: Rows, regions: Sequence[Region], scaling: Scaling) -> None:
        self._model, self._data, self._basis = model, data, scaling.location
        self._oracles = [as_oracle(region, model, scaling) for region in regions]
        self._margins = model.family.margins(model.cutpoints + 1)
        self._touched = np.asarray(model.family.touched(jnp.arange(model.cutpoints + 1), model.cutpoints + 1)).T
        self._gain, self._largest = data.reduce(self._survey, lambda a, b: (a[0] + b[0], max(a[1], b[1])))
        self._known = sparse.csr_array((0, model.size))

    def best_direction(self, is_slope: np.ndarray, held: np.ndarray) -> np.ndarray | None:
        """Among directions whose slopes have absolute sum at most 1. None if no row can gain."""
        from scipy.optimize import linprog  # Slow to import, and seldom needed.

        size = len(held)
        upper = np.tile(np.where(held, 0, 1 + self._largest), 2)
        for _ in range(_MAX_ROUNDS):
            inequalities = sparse.vstack([sparse.hstack([-self._known, self._known]), np.tile(is_slope, (1, 2))])
            solution = linprog(
                np.concatenate([-self._gain, self._gain]) / self._data.n_rows**0.5,
                inequalities,
                np.append(np.zeros(self._known.shape[0]), 1),
                bounds=np.column_stack([np.zeros_like(upper), upper]),
                options={"primal_feasibility_tolerance": _TOLERANCE / 10},
            )
            if not solution.success:
                return None
            direction = solution.x[:size] - solution.x[size:]
            if self._gain @ direction <= _LEAST_GAIN:
                return None
            violated = self._violated(direction)
            if not violated.shape[0]:
                return direction
            self._known = sparse.vstack([self._known, violated], format="csr")
        return None

    def _survey(self, part: Problem) -> tuple[np.ndarray, float]:
        """The sum of all margins, and the largest entry of a column."""
        sums = [(self._constraints(x, y).sum(0), abs(x).max()) for x, y in self._slabs(part)]
        return sum((gain for gain, _ in sums), np.zeros(self._model.size)), max((r for _, r in sums), default=0)

    def _violated(self, direction: np.ndarray) -> sparse.csr_array:
        def thinned(*found: Violations) -> Violations:
            # The worst rows alone would all push the same way, so take them from the whole range.
            every_margin, every_x, every_y = zip(*found, strict=True)
            margins, x, y = np.concatenate(every_margin), sparse.vstack(every_x, "csr"), np.concatenate(every_y)
            rows = np.flatnonzero(margins < -_TOLERANCE)
            rows = rows[np.argsort(margins[rows])][:: 1 + len(rows) // (_NEW_CONSTRAINTS + self._model.cutpoints)]
            return margins[rows], x[rows], y[rows]

        def in_slab(x: Any, y: np.ndarray) -> Violations:
            return thinned(((self._constraints(x, y) @ direction).reshape(len(y), -1).min(1), x, y))

        _, x, y = self._data.reduce(lambda part: thinned(*(in_slab(*slab) for slab in self._slabs(part))), thinned)
        gaps = [sparse.csr_array(oracle(direction).sum(1)) for oracle in self._oracles]
        candidates = sparse.vstack([self._constraints(x, y), *gaps], format="csr")
        return candidates[candidates @ direction < -_TOLERANCE]

    def _slabs(self, part: Problem) -> Iterator[tuple[Any, np.ndarray]]:
        """Sparse standardised columns (rows, c), and the lowest and highest level of each response (rows, 2)."""
        part = part if part.weights is None or part.weights.all() else part.take(np.flatnonzero(part.weights))
        (centre, spread, _), columns = self._basis, part.design.location
        numbers_in_row = self._margins[0].size * (1 + self._model.varying) + len(self._margins[0]) * numbers_held(
            columns
        )
        for rows in spans(part.n_rows, max(_SLAB_NUMBERS // numbers_in_row, 1)):
            x = as_sparse(columns, rows.stop - rows.start, rows, centre=centre) @ sparse.diags_array(1 / spread)
            yield x, np.column_stack([part.y[rows], part.highest[rows]])

    def _constraints(self, x: Any, y: np.ndarray) -> sparse.csr_array:
        """Every margin of these rows, as a matrix that multiplies a direction."""
        model, q, margins, touched = self._model, self._model.varying, self._margins[y[:, 0]], self._touched[y[:, 0]]
        if model.family.touches_two:  # The upper cutpoint of a range is that of its highest level.
            margins[:, 1], touched[:, 1] = self._margins[y[:, 1], 1], self._touched[y[:, 1], 1]
        count = margins.shape[0] * margins.shape[1]
        values = margins[..., None] * np.column_stack([np.ones(len(y)), -x[:, :q].toarray()])[:, None, None]
        places = touched[:, None, :, None] * (1 + q) + np.arange(1 + q)
        starts = np.arange(count + 1) * margins.shape[2] * (1 + q)
        entries = values.ravel(), np.broadcast_to(places, values.shape).ravel(), starts
        cuts = sparse.csr_array(entries, shape=(count, model.cutpoints * (1 + q)))
        if model.thresholds != "flexible":
            cuts = cuts @ sparse.kron(model.cut_basis, sparse.eye_array(1 + q))
        if model.trends:
            cuts = cuts @ sparse.csr_array(model.on_trends(np.eye(cuts.shape[1])))
        shared = sparse.diags_array(-margins.sum(2).ravel()) @ x[np.arange(count) // margins.shape[1]][:, q:]
        return sparse.hstack([cuts, shared], format="csr")
