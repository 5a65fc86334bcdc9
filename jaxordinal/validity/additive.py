"""The minimum of a gap that is a sum of terms, each of a few variables.

Variables are eliminated one at a time from the terms that hold them, so 30 factors cost a sum of
their levels and not a product. A variable is a finite set of values, a `Curve` or a `Surface`; a gap that is
linear in it needs only its two ends. Without a `Surface`, the minimum is exact.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from jaxordinal.errors import DataError
from jaxordinal.validity.curves import Curve
from jaxordinal.validity.surfaces import TOLERANCE, Surface

MAX_CELLS = 2**22


@dataclass(frozen=True)
class Term:
    """Some design columns, tabulated over their variables.

    `table` has an axis for each of `variables`, then one for `columns`. A curved variable comes
    first, and takes two axes: its pieces and its polynomials' coefficients. A `Surface` has one piece.
    """

    variables: tuple[int, ...]
    columns: np.ndarray
    table: np.ndarray


@dataclass(frozen=True)
class Lowest:
    """For each of m gaps, where the design adds least to it.

    Attributes:
        places: for each variable, (m,) indices into its set or values on its curve, or (d, m) on its surface.
        least: (m,), what the design adds there. If that is -inf, the place is only a far one.
        doubt: (m,), by how much it may add less elsewhere.
    """

    places: list[np.ndarray]
    least: np.ndarray
    doubt: np.ndarray


class AdditiveGap:
    """Terms over variables. `axes` holds each variable's number of values, its `Curve` or its `Surface`.

    Attributes:
        parts: (parts, q), which columns belong together. Different parts share no variable.
        cells: the size of the largest table that one gap needs.
    """

    def __init__(self, axes: Sequence[int | Curve | Surface], terms: Sequence[Term], n_columns: int) -> None:
        self._axes, self._terms = axes, terms
        self._order, self.cells = self._elimination_order()
        linked = DisjointSet(range(len(axes)))
        for term in terms:
            for variable in term.variables:
                linked.merge(term.variables[0], variable)
        owners = [min(linked.subset(term.variables[0])) if term.variables else -1 for term in terms]
        self.parts = np.zeros((max(len(set(owners)), 1), n_columns), bool)
        for term, part in zip(terms, np.unique(owners, return_inverse=True)[1], strict=True):
            self.parts[part, term.columns] = True

    def minimize(self, differences: np.ndarray, tolerance: float = TOLERANCE) -> Lowest:
        """Minimise -row @ differences, for each column of `differences` (q, m)."""
        m = differences.shape[1]
        doubt = np.zeros(m)
        tables = [(term.variables, -term.table @ differences[term.columns]) for term in self._terms]
        choices: list[tuple[int, tuple[int, ...], list[np.ndarray]]] = []
        for variable in self._order:
            bucket = [entry for entry in tables if variable in entry[0]]
            tables = [entry for entry in tables if variable not in entry[0]]
            rest = tuple(sorted({other for scope, _ in bucket for other in scope} - {variable}))
            axis = self._axes[variable]
            total: Any = sum(_aligned(scope, table, (variable, *rest)) for scope, table in bucket)
            if isinstance(axis, Surface):
                least, bound, *choice = axis.minimize(total[0], tolerance)
                doubt += np.subtract(least, bound, where=least > bound, out=np.zeros_like(least)).reshape(-1, m).max(0)
            else:
                least, *choice = axis.minimize(total) if isinstance(axis, Curve) else (total.min(0), total.argmin(0))
            tables.append((rest, least))
            choices.append((variable, rest, choice))

        picked: dict[int, list[np.ndarray]] = {}
        for variable, rest, choice in reversed(choices):
            picked[variable] = [part[(*(picked[other][0] for other in rest), np.arange(m))] for part in choice]
        places = [_place(axis, picked[variable]) for variable, axis in enumerate(self._axes)]
        return Lowest(places, sum((table for _, table in tables), np.zeros(m)), doubt)

    def rows(self, lowest: Lowest) -> np.ndarray:
        """(m, q): the design at those places, if every variable is a finite set."""
        rows = np.zeros((len(lowest.least), self.parts.shape[1]))
        for term in self._terms:
            rows[:, term.columns] = term.table[tuple(lowest.places[variable] for variable in term.variables)]
        return rows

    def rays(self) -> np.ndarray:
        """(rays, q): unit directions in which the design runs to infinity, along which no gap may fall.

        As constraints they hold a leading coefficient at exactly 0, which far points do only roughly.
        """
        found = [np.zeros((0, self.parts.shape[1]))]
        for variable, axis in enumerate(self._axes):
            if isinstance(axis, int) or np.isfinite(axis.limits).all():
                continue
            terms = [term for term in self._terms if variable in term.variables]
            scope = variable, *sorted({other for term in terms for other in term.variables} - {variable})
            units = np.eye(self.parts.shape[1])
            design: Any = sum(_aligned(term.variables, term.table @ units[term.columns], scope) for term in terms)
            found.append(axis.rays(design.reshape(*design.shape[:2], -1, len(units))))
        return np.concatenate(found)

    def _elimination_order(self) -> tuple[list[int], int]:
        """Curves first, while their terms are still polynomials; then whichever makes the smallest table."""
        curved = [not isinstance(axis, int) for axis in self._axes]
        sizes = [axis if isinstance(axis, int) else axis.size for axis in self._axes]
        scopes = {variable: {variable} for variable in range(len(sizes))}
        for term in self._terms:
            for variable in term.variables:
                scopes[variable] |= set(term.variables)
        order, largest = list[int](), 1
        while scopes:
            _, cells, variable = min(
                (not curved[v], math.prod(sizes[w] for w in scope), v) for v, scope in scopes.items()
            )
            check_cells(cells)
            neighbours = scopes.pop(variable) - {variable}
            for other in neighbours:
                scopes[other] = (scopes[other] | neighbours) - {variable}
            order, largest = [*order, variable], max(largest, cells)
        return order, largest


def _place(axis: int | Curve | Surface, choice: list[np.ndarray]) -> np.ndarray:
    if isinstance(axis, Surface):
        return np.array(choice)
    return axis.value(*choice) if isinstance(axis, Curve) else choice[0]


def check_cells(cells: int) -> None:
    if cells > MAX_CELLS:
        raise DataError(
            f"The cutpoint-specific terms tie their variables into {cells:,} combinations; the limit is "
            f"{MAX_CELLS:,}. Fix some variables in the domain, or give it as a data frame of patterns."
        )


def _aligned(scope: tuple[int, ...], table: np.ndarray, wanted: tuple[int, ...]) -> np.ndarray:
    """The table with its variables in the wanted order, and unit axes for those it lacks."""
    extra = table.ndim - len(scope) - 1  # A curve has a second axis.
    order = [scope.index(variable) + extra for variable in wanted if variable in scope]
    table = table.transpose(*range(extra), *order, -1)
    return np.expand_dims(table, [at + extra for at, variable in enumerate(wanted) if variable not in scope])
