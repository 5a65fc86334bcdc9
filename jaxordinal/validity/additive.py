"""The exact minimum of a gap that is a sum of terms, each of a few variables.

Variables are eliminated one at a time from the terms that hold them, so 30 factors cost a sum of
their levels and not a product. A variable is a finite set of values or a `Curve`; a gap that is
linear in it needs only its two ends.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from jaxordinal.errors import DataError
from jaxordinal.validity.curves import Curve

MAX_CELLS = 2**22


@dataclass(frozen=True)
class Term:
    """Some design columns, tabulated over their variables.

    `table` has an axis for each of `variables`, then one for `columns`. A curved variable comes
    first, and takes two axes: its pieces and its polynomials' coefficients.
    """

    variables: tuple[int, ...]
    columns: np.ndarray
    table: np.ndarray


@dataclass(frozen=True)
class Lowest:
    """For each of m gaps, where the design adds least to it.

    Attributes:
        places: for each variable, (m,) indices into its set, or values on its curve.
        rows: (m, q), the design there.
        unbounded: (m,). The gap falls for ever, and the place is only a far one.
    """

    places: list[np.ndarray]
    rows: np.ndarray
    unbounded: np.ndarray


class AdditiveGap:
    """Terms over variables. `axes` holds each variable's number of values, or its `Curve`.

    Attributes:
        parts: (parts, q), which columns belong together. Different parts share no variable.
        cells: the size of the largest table that one gap needs.
    """

    def __init__(self, axes: Sequence[int | Curve], terms: Sequence[Term], n_columns: int) -> None:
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

    def minimize(self, differences: np.ndarray) -> Lowest:
        """Minimise -row @ differences, for each column of `differences` (q, m)."""
        m = differences.shape[1]
        tables = [(term.variables, -term.table @ differences[term.columns]) for term in self._terms]
        choices: list[tuple[int, tuple[int, ...], list[np.ndarray]]] = []
        for variable in self._order:
            bucket = [entry for entry in tables if variable in entry[0]]
            tables = [entry for entry in tables if variable not in entry[0]]
            rest = tuple(sorted({other for scope, _ in bucket for other in scope} - {variable}))
            axis = self._axes[variable]
            total: Any = sum(_aligned(scope, table, (variable, *rest)) for scope, table in bucket)
            least, *choice = axis.minimize(total) if isinstance(axis, Curve) else (total.min(0), total.argmin(0))
            tables.append((rest, least))
            choices.append((variable, rest, choice))

        picked: dict[int, list[np.ndarray]] = {}
        for variable, rest, choice in reversed(choices):
            picked[variable] = [part[(*(picked[other][0] for other in rest), np.arange(m))] for part in choice]
        rows = np.zeros((m, self.parts.shape[1]))
        for term in self._terms:
            rows[:, term.columns] = self._row(term, picked)
        places = [
            axis.value(*picked[variable]) if isinstance(axis, Curve) else picked[variable][0]
            for variable, axis in enumerate(self._axes)
        ]
        return Lowest(places, rows, np.isinf(sum((table for _, table in tables), np.zeros(m))))

    def rays(self) -> np.ndarray:
        """(rays, q): unit directions in which the design runs to infinity, along which no gap may fall.

        As constraints they hold a leading coefficient at exactly 0, which far points do only roughly.
        """
        found = [np.zeros((0, self.parts.shape[1]))]
        for variable, axis in enumerate(self._axes):
            if not isinstance(axis, Curve) or np.isfinite(axis.limits).all():
                continue
            terms = [term for term in self._terms if variable in term.variables]
            scope = tuple(dict.fromkeys(other for term in terms for other in term.variables))
            units = np.eye(self.parts.shape[1])
            design: Any = sum(_aligned(term.variables, term.table @ units[term.columns], scope) for term in terms)
            cells = design.reshape(*design.shape[:2], -1, len(units))
            found += [axis.rays(cells[:, :, cell]) for cell in range(cells.shape[2])]
        return np.concatenate(found)

    def _row(self, term: Term, picked: dict[int, list[np.ndarray]]) -> np.ndarray:
        indices = [picked[variable][0] for variable in term.variables]
        if not indices or not isinstance(self._axes[term.variables[0]], Curve):
            return term.table[tuple(indices)]
        coefficients = np.moveaxis(term.table, 1, -1)[tuple(indices)]
        t = picked[term.variables[0]][1]
        return np.polynomial.polynomial.polyval(t[:, None], np.moveaxis(coefficients, -1, 0), tensor=False)

    def _elimination_order(self) -> tuple[list[int], int]:
        """Curves first, while their terms are still polynomials; then whichever makes the smallest table."""
        curved = [isinstance(axis, Curve) for axis in self._axes]
        sizes = [len(axis.nodes) if isinstance(axis, Curve) else axis for axis in self._axes]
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
