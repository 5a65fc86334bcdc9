"""A domain in user variables, compiled through the formula into a search for the smallest gap."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.domains.extents import Extent, Extents, varying_design
from jaxordinal.frames.domains.linking import linked
from jaxordinal.frames.domains.translation import Opaque
from jaxordinal.frames.formula.polynomial_degree import degree_in
from jaxordinal.frames.formula.variables import Variable
from jaxordinal.validity.additive import AdditiveGap, Term, check_cells
from jaxordinal.validity.curves import Curve
from jaxordinal.validity.surfaces import TOLERANCE, Surface

_SEARCH_POINTS = 2**16  # A term's searched variables share this many points.
_TRIAL_POINTS = 2**7  # And its linked variables these, at which their translation is tried.
_FINEST_SEARCH = 513
_READING_ERROR = 1e-12  # Of a gap's terms. A spline's pieces are read off its values to within it.
_ZOOMS = 3


@dataclass(frozen=True)
class Worst:
    """For each of m gaps, where it is smallest.

    Attributes:
        point, rows: as codes and numbers (m,), and as the design (m, q).
        unbounded: whether the gap falls for ever, so that the point is only a far one.
        doubt: by how much the gap may be smaller elsewhere, leaving searched variables aside.
    """

    point: dict[str, np.ndarray]
    rows: np.ndarray
    unbounded: np.ndarray
    doubt: np.ndarray


class GapDomain:
    """The cutpoint-specific terms over a domain.

    A variable is *curved* unless its levels, or the two ends of its interval, suffice. Curved variables that share a
    term are *linked*. A lone one is a `Curve` if its terms are piecewise polynomials. Any other linked set is a
    `Surface`, unless its code cannot be translated. Then it is searched, on grids that close in on the lowest point.

    Attributes:
        searched: the variables for which the minimum is only searched for, not proven.
        bracketed: those of the surfaces.
        stretch: by how many times each finite end of a polynomial's variable magnifies its terms, beyond the data.
    """

    def __init__(self, blueprint: Blueprint, extents: Extents, searched: frozenset[str] = frozenset()) -> None:
        self._blueprint, self.extents = blueprint, extents
        self._variables = {variable.name: variable for variable in blueprint.variables_of(blueprint.varying)}
        self._scopes = blueprint.scopes(blueprint.varying)
        self.searched, self.bracketed = searched, frozenset[str]()
        self.stretch: dict[str, np.ndarray] = {}
        while (gap := self._compile()) is None:
            pass
        self.gap: AdditiveGap = gap

    def __call__(self, differences: np.ndarray) -> np.ndarray:
        """The rows at which the gaps are smallest, which makes this a `Region` for a constrained fit."""
        return self.worst(differences).rows[:, None] * self.gap.parts

    def doubt(self, differences: np.ndarray) -> np.ndarray:
        """By how much each gap must be above 0 where it is smallest, for a later check to prove that it is valid."""
        return 2 * (self.worst(differences).doubt + len(self.bracketed) * TOLERANCE)

    def worst(self, differences: np.ndarray, *, zooms: int = _ZOOMS, tolerance: float = TOLERANCE) -> Worst:
        """Where each gap is smallest, for slope differences (q, m)."""
        lowest = self.gap.minimize(differences, tolerance)
        found: dict[str, np.ndarray] = {}
        for (names, axis), place in zip(self._axes.items(), lowest.places, strict=True):
            values = axis[place] if isinstance(axis, np.ndarray) else place
            found |= dict(zip(names, np.atleast_2d(values), strict=True))
        point, doubt = {name: found[name] for name in self._variables}, lowest.doubt
        if all(isinstance(axis, np.ndarray) for axis in self._axes.values()):
            rows = self.gap.rows(lowest)
        else:  # The formula itself has the last word, so that the answer is what predict would find.
            rows = varying_design(self._blueprint, point, len(doubt)).T
        if self.bracketed:
            terms = rows * differences.T
            doubt = doubt + np.maximum(-terms.sum(1) - lowest.least, 0) + _READING_ERROR * abs(terms).sum(1)
        worst = Worst(point, rows, np.isinf(lowest.least), doubt)
        for pair in range(differences.shape[1] if self.searched and zooms else 0):
            near = {name: _around(self._axes[name,], point[name][pair]) for name in self.searched}
            closer = GapDomain(self._blueprint, self.extents | near, self.searched)
            nearer = closer.worst(differences[:, pair, None], zooms=zooms - 1)
            if (nearer.rows[0] - worst.rows[pair]) @ differences[:, pair] > 0:
                worst.rows[pair] = nearer.rows[0]
                for name, values in point.items():
                    values[pair] = nearer.point[name][0]
        return worst

    def _compile(self) -> AdditiveGap | None:
        """None if some variables turn out to need a more general method, which the next attempt gives them."""
        curves, linked_sets, nodes = self._choose_methods()
        terms = dict(zip(self._scopes, tabulate(self._blueprint, nodes), strict=True))
        order = list(nodes)
        self._axes: dict[tuple[str, ...], Curve | Surface | np.ndarray] = {
            (name,): curves.get(name, nodes[name]) for name in order if name not in self.bracketed
        }
        tables = {term: tabulated.table for term, tabulated in terms.items()}
        for name, curve in curves.items():
            for term in self._terms_with([name]):
                if (table := curve.coefficients(np.moveaxis(tables[term], self._scopes[term].index(name), 0))) is None:
                    self.bracketed |= {name}
                    return None
                tables[term] = table
        for names in linked_sets:
            limits: Any = {name: self.extents[name] for name in names}
            try:
                surface, own = linked(self._blueprint, limits, nodes, {t: tables[t] for t in self._terms_with(names)})
            except Opaque:
                self.searched, self.bracketed = self.searched | set(names), self.bracketed - set(names)
                return None
            self._axes[names] = surface
            tables |= {term: table[None] for term, table in own.items()}

        numbers = {name: number for number, names in enumerate(self._axes) for name in names}

        def variables(scope: Sequence[str]) -> tuple[int, ...]:
            curved_first = sorted(scope, key=lambda name: name not in curves and name not in self.bracketed)
            return tuple(dict.fromkeys(numbers[name] for name in curved_first))

        return AdditiveGap(
            [len(axis) if isinstance(axis, np.ndarray) else axis for axis in self._axes.values()],
            [Term(variables(scope), terms[term].columns, tables[term]) for term, scope in self._scopes.items()],
            len(self._blueprint.varying.column_names),
        )

    def _choose_methods(self) -> tuple[dict[str, Curve], list[tuple[str, ...]], dict[str, np.ndarray]]:
        """The curves, the linked sets of the surfaces, and the values of every variable to evaluate the terms at."""
        nodes, shapes = {}, {}
        for name in self._variables:
            extent = self.extents[name]
            if not isinstance(extent, tuple) or extent[0] == extent[1]:
                nodes[name] = np.unique(extent)
            elif (shape := self._shape(name)) == (1, False) and np.isfinite(extent).all():
                nodes[name] = np.array(extent)
            else:
                shapes[name] = shape
        links = DisjointSet(shapes)
        for curved in ([name for name in scope if name in shapes] for scope in self._scopes.values()):
            for name in curved:
                links.merge(curved[0], name)

        curves, linked_sets = {}, []
        for members in sorted(links.subsets(), key=min):
            names = tuple(name for name in shapes if name in members)
            crowd = max(len(members.intersection(scope)) for scope in self._scopes.values())
            if members & self.searched:
                self.searched |= members
                count = min(max(int(_SEARCH_POINTS ** (1 / crowd)), 3), _FINEST_SEARCH)
                nodes |= {name: search_grid(self._variables[name], self.extents[name], count) for name in names}
            elif len(names) == 1 and (shape := shapes[name := names[0]]):
                knots = self._blueprint.varying.knots if shape[1] else np.zeros(0)
                curves[name] = Curve.over(self.extents[name], self._variables[name].bounds, knots, shape[0])
                nodes[name] = curves[name].nodes
            else:
                self.bracketed |= members
                linked_sets.append(names)
                count = max(int(_TRIAL_POINTS ** (1 / crowd)), 2)
                nodes |= {name: _trial_grid(self._variables[name], self.extents[name], count) for name in names}
        return curves, linked_sets, {name: nodes[name] for name in self._variables}

    def _shape(self, name: str) -> tuple[int, bool] | None:
        """The degree in a variable and whether there are knots, if its terms are piecewise polynomials."""
        shapes = [degree_in(term, name, self._blueprint.varying.context) for term in self._terms_with([name])]
        known = [shape for shape in shapes if shape is not None]
        degree, (lower, upper) = max((d for d, _ in known), default=1), self._variables[name].bounds
        reach = (np.array(self.extents[name]) - (lower + upper) / 2) * [-1, 1] / (upper - lower or 1)
        if len(known) == len(shapes):
            self.stretch[name] = np.where(np.isfinite(reach), np.clip(reach, 1, 1e20), 1) ** min(degree, 12)
        if len(known) < len(shapes) or name in self.searched | self.bracketed:
            return None
        return max(degree, 1), any(knots for _, knots in known)

    def _terms_with(self, names: Sequence[str]) -> list[Any]:
        return [term for term, scope in self._scopes.items() if any(name in scope for name in names)]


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


def _trial_grid(variable: Variable, extent: Extent, count: int) -> np.ndarray:
    """As for a search, but with an infinite end replaced by one near the data, where nothing overflows."""
    low, high = np.clip(variable.bounds, *extent)
    width = np.ptp(variable.bounds) or 1
    return search_grid(variable, tuple(np.where(np.isinf(extent), [low - width, high + width], extent)), count)


def _around(grid: Curve | Surface | np.ndarray, value: float) -> tuple[float, float]:
    """The neighbours of a value in the grid of a searched variable."""
    assert isinstance(grid, np.ndarray)
    at = int(np.searchsorted(grid, value))
    return float(grid[max(at - 1, 0)]), float(grid[min(at + 1, len(grid) - 1)])
