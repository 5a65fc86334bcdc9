"""A domain in user variables, compiled through the formula into a search for the smallest gap."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.domains.extents import Extent, Extents, varying_design
from jaxordinal.frames.formula.polynomial_degree import degree_in
from jaxordinal.frames.formula.variables import Variable
from jaxordinal.validity.additive import AdditiveGap, Term, check_cells
from jaxordinal.validity.curves import Curve

_SEARCH_POINTS = 2**16  # A term's searched variables share this many points.
_FINEST_SEARCH = 513
_ZOOMS = 3


@dataclass(frozen=True)
class Worst:
    """For each of m gaps: the point, as codes and numbers (m,), and the fields of a `Lowest`."""

    point: dict[str, np.ndarray]
    rows: np.ndarray
    unbounded: np.ndarray


class GapDomain:
    """The cutpoint-specific terms over a domain.

    Attributes:
        searched: the variables for which the minimum is only searched for, not proven.
        stretch: by how many times a variable's finite bounds magnify its terms, beyond the observed range.
    """

    def __init__(self, blueprint: Blueprint, extents: Extents, searched: frozenset[str] = frozenset()) -> None:
        self._blueprint, self._extents = blueprint, extents
        self._variables = blueprint.variables_of(blueprint.varying)
        self._scopes = blueprint.scopes(blueprint.varying)
        self.searched = searched
        self.stretch: dict[str, float] = {}
        while True:
            self._axes = self._choose_axes()
            nodes = {name: axis.nodes if isinstance(axis, Curve) else axis for name, axis in self._axes.items()}
            terms = [self._with_polynomials(term) for term in tabulate(blueprint, nodes)]
            if all(terms):
                break
        sizes = [axis if isinstance(axis, Curve) else len(axis) for axis in self._axes.values()]
        self.gap = AdditiveGap(sizes, [term for term in terms if term], len(blueprint.varying.column_names))

    def __call__(self, differences: np.ndarray) -> np.ndarray:
        """The rows at which the gaps are smallest, which makes this a `Region` for a constrained fit."""
        return self.worst(differences).rows[:, None] * self.gap.parts

    def worst(self, differences: np.ndarray, zooms: int = _ZOOMS) -> Worst:
        """Where each gap is smallest, for slope differences (q, m)."""
        lowest = self.gap.minimize(differences)
        point = {
            name: place if isinstance(axis, Curve) else axis[place]
            for (name, axis), place in zip(self._axes.items(), lowest.places, strict=True)
        }
        rows = lowest.rows
        if any(isinstance(axis, Curve) for axis in self._axes.values()):
            # The formula itself has the last word, so that the answer is what predict would find.
            rows = varying_design(self._blueprint, point, len(rows)).T
        worst = Worst(point, rows, lowest.unbounded)
        for pair in range(differences.shape[1] if self.searched and zooms else 0):
            near = {name: _around(self._axes[name], point[name][pair]) for name in self.searched}
            closer = GapDomain(self._blueprint, self._extents | near, self.searched)
            found = closer.worst(differences[:, pair, None], zooms - 1)
            if (found.rows[0] - worst.rows[pair]) @ differences[:, pair] > 0:
                worst.rows[pair] = found.rows[0]
                for name, values in point.items():
                    values[pair] = found.point[name][0]
        return worst

    def _choose_axes(self) -> dict[str, Curve | np.ndarray]:
        """For each variable, a `Curve` or the values that suffice, or else a grid to search."""
        axes: dict[str, Curve | np.ndarray] = {}
        for variable in self._variables:
            name, extent = variable.name, self._extents[variable.name]
            if not isinstance(extent, tuple) or extent[0] == extent[1]:
                axes[name] = np.unique(extent)
                continue
            shapes = [
                degree_in(term, name, self._blueprint.varying.context)
                for term, scope in self._scopes.items()
                if name in scope
            ]
            known = [shape for shape in shapes if shape is not None]
            degree, has_knots = max((d for d, _ in known), default=1), any(knots for _, knots in known)
            centre, width = sum(variable.bounds) / 2, variable.bounds[1] - variable.bounds[0] or 1
            reach = max((abs(end - centre) / width for end in extent if np.isfinite(end)), default=1)
            self.stretch[name] = min(reach, 1e20) ** min(degree, 12)
            partners = {other for scope in self._scopes.values() if name in scope for other in scope}
            if len(known) < len(shapes) or name in self.searched:
                self.searched |= {name}
            elif degree <= 1 and not has_knots and np.isfinite(extent).all():
                axes[name] = np.array(extent)
            elif any(isinstance(axes.get(other), Curve) for other in partners):
                self.searched |= {name}
            else:
                knots = self._blueprint.varying.knots if has_knots else np.zeros(0)
                axes[name] = Curve.over(extent, variable.bounds, knots, max(degree, 1))
        crowd = max((len(self.searched.intersection(scope)) for scope in self._scopes.values()), default=1)
        count = min(max(int(_SEARCH_POINTS ** (1 / max(crowd, 1))), 3), _FINEST_SEARCH)
        return {
            v.name: axes[v.name] if v.name in axes else search_grid(v, self._extents[v.name], count)
            for v in self._variables
        }

    def _with_polynomials(self, term: Term) -> Term | None:
        """The term with a curve's values turned into coefficients. If they are none, that variable is searched."""
        for position, number in enumerate(term.variables):
            name = self._variables[number].name
            if isinstance(curve := self._axes[name], Curve):
                table = curve.coefficients(np.moveaxis(term.table, position, 0))
                if table is None:
                    self.searched |= {name}
                    return None
                return Term((number, *(other for other in term.variables if other != number)), term.columns, table)
        return term


def tabulate(blueprint: Blueprint, nodes: Mapping[str, np.ndarray]) -> list[Term]:
    """Each cutpoint-specific term at every combination of its variables' nodes, in one evaluation."""
    scopes, order = blueprint.scopes(blueprint.varying), list(nodes)
    shapes = [[len(nodes[name]) for name in scope] for scope in scopes.values()]
    ends = np.cumsum([0, *map(math.prod, shapes)])
    check_cells(int(ends[-1]))
    values = {name: np.full(ends[-1], at[0]) for name, at in nodes.items()}
    for scope, start, end in zip(scopes.values(), ends, ends[1:], strict=False):
        for name, mesh in zip(scope, np.meshgrid(*(nodes[name] for name in scope), indexing="ij"), strict=True):
            values[name][start:end] = mesh.ravel()
    design = varying_design(blueprint, values, int(ends[-1]))

    terms, first = [], 0
    for (term, scope), shape, start, end in zip(scopes.items(), shapes, ends, ends[1:], strict=False):
        columns = np.arange(first, first := first + len(blueprint.varying.names[term]))
        table = design[columns, start:end].T.reshape(*shape, len(columns))
        terms.append(Term(tuple(order.index(name) for name in scope), columns, table))
    return terms


def search_grid(variable: Variable, extent: Extent, count: int) -> np.ndarray:
    """Evenly spaced values. On a long or infinite interval, they thin out away from the observed range."""
    lower, upper = extent
    centre, width = sum(variable.bounds) / 2, variable.bounds[1] - variable.bounds[0] or 1
    if upper - lower <= 10 * width:
        return np.linspace(lower, upper, count)
    far = abs(centre) + 1e6 * width + max((abs(end) for end in extent if np.isfinite(end)), default=0)
    lower, upper = max(lower, -2 * far), min(upper, 2 * far)
    first, last = np.arcsinh((np.array([lower, upper]) - centre) / width)
    return np.array([lower, *(centre + width * np.sinh(np.linspace(first, last, count)[1:-1])), upper])


def _around(grid: Curve | np.ndarray, value: float) -> tuple[float, float]:
    """The neighbours of a value in the grid of a searched variable."""
    assert not isinstance(grid, Curve)
    at = int(np.searchsorted(grid, value))
    return float(grid[max(at - 1, 0)]), float(grid[min(at + 1, len(grid) - 1)])
