"""What a design of deficient rank can estimate.

If column d is a combination of others, x_d = c + sum of r_j x_j, then moving its slope by t, each
slope j by -t r_j and the thresholds by t c changes no fitted probability. Column d is *aliased*:
the model is fitted without it. A quantity is *estimable* if that move leaves it alone (Searle,
Linear Models, 1971, section 5.4). Predictions, parameters and hypotheses are all judged by that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy.linalg import null_space, orth, solve_triangular

from jaxordinal.fitting.remote import Fences
from jaxordinal.fitting.standardizing import LOCATION, SCALE, dependent_share, standardized_triangle
from jaxordinal.sources.problem import Columns, Design, Problem
from jaxordinal.sources.stream import Data

DEPENDENT = dependent_share(float)
# The share of its terms by which a sum may miss 0. A recipe is only as exact as the test that found it.
_SLACK = 10 * DEPENDENT


@dataclass(frozen=True)
class Aliases:
    """Coefficients of which some were dropped. Each kept one then estimates itself plus `recipes @ dropped ones`.

    Attributes:
        dropped: a mask of all the coefficients.
        recipes: (kept, dropped).
    """

    dropped: np.ndarray
    recipes: np.ndarray

    @classmethod
    def none(cls, size: int) -> "Aliases":
        return cls(np.zeros(size, bool), np.zeros((size, 0)))

    @property
    def estimable(self) -> np.ndarray:
        """A mask of the kept coefficients that mean what their names say."""
        return np.logical_not(self.recipes.any(1))

    def is_estimable(self, contrasts: np.ndarray) -> np.ndarray:
        """For each row of multipliers of all the coefficients."""
        return np.logical_not(self._misses(contrasts).any(1))

    def testable_part(self, contrasts: np.ndarray) -> np.ndarray:
        """Rows over the kept coefficients that span every estimable combination of these contrasts."""
        misses, kept = self._misses(contrasts), contrasts[:, ~self.dropped]
        if not misses.any():
            return kept[kept.any(1)]
        return null_space(_unit_columns(misses).T, _SLACK).T @ kept

    def span(self, positions: Sequence[int]) -> np.ndarray:
        """Columns over the kept coefficients that span every move that the ones at these positions can make."""
        chosen = np.isin(np.arange(len(self.dropped)), positions)
        is_chosen = chosen[~self.dropped]
        units = 1.0 * (np.arange(len(is_chosen))[:, None] == np.flatnonzero(is_chosen))
        return np.hstack(
            [units, orth(_unit_columns(self.recipes[:, chosen[self.dropped]] * ~is_chosen[:, None]), _SLACK)]
        )

    def _misses(self, contrasts: np.ndarray) -> np.ndarray:
        kept, dropped = contrasts[:, ~self.dropped], contrasts[:, self.dropped]
        misses = dropped - kept @ self.recipes
        return misses * (np.abs(misses) > _SLACK * (np.abs(dropped) + np.abs(kept) @ np.abs(self.recipes)))


@dataclass(frozen=True)
class Dependence(Aliases):
    """Among the fixed columns of a design: each dropped one is its constant plus the kept ones times its recipe.

    Attributes:
        spreads: of the dropped columns in the fitted rows.
    """

    constants: np.ndarray
    spreads: np.ndarray

    def departures(self, columns: Columns) -> np.ndarray:
        """(dropped, rows): by how much each row breaks each recipe, or 0. A row that breaks none is estimable.

        `columns` may be only the first ones, and then only their recipes are followed.
        """
        kept, dropped = list(compress(columns, ~self.dropped)), list(compress(columns, self.dropped))
        found = []
        for column, recipe, constant, spread in zip(
            dropped, self.recipes.T, self.constants, self.spreads, strict=False
        ):
            terms = [recipe[at] * kept[at] for at in np.flatnonzero(recipe)]
            miss = column - constant - sum(terms)
            found.append(miss * (np.abs(miss) > _SLACK * spread + 1e-12 * sum(map(np.abs, terms))))
        return np.reshape(found, (len(dropped), len(columns[0])))

    def kept_columns(self, design: Design) -> Design:
        ends = np.cumsum([len(design.varying), len(design.shared)])
        blocks = zip((design.varying, design.shared, design.scale), np.split(~self.dropped, ends), strict=True)
        varying, shared, scale = (list(compress(columns, kept)) for columns, kept in blocks)
        return replace(design, varying=varying, shared=shared, scale=scale)

    def reduced(self, part: Problem) -> Problem:
        return replace(part, design=self.kept_columns(part.design))

    def of_parameters(self, n_varying: int, n_location: int, n_cutpoints: int, size: int) -> Aliases:
        """The same for `Parameters.flat()`, whose length is `size` with all the columns."""
        counts = np.where(np.arange(len(self.dropped)) < n_varying, n_cutpoints, 1)
        # Each parameter's column, with the thresholds as a column of -1, and its cutpoint, or -1 if it is shared.
        column = np.repeat(np.arange(-1, len(counts)), [n_cutpoints, *counts])
        cutpoint = np.where(column < n_varying, np.arange(len(column)) % n_cutpoints, -1)
        dropped = np.append(self.dropped, False)[column]

        by_column = np.zeros((len(counts) + 1, len(counts)))
        by_column[np.ix_(np.flatnonzero(~self.dropped), np.flatnonzero(self.dropped))] = self.recipes
        by_column[-1, self.dropped] = -self.constants
        by_column[-1, n_location:] = 0
        reaches = (cutpoint[dropped] < 0) | (cutpoint[dropped] == cutpoint[~dropped, None])
        recipes, variances = by_column[np.ix_(column[~dropped], column[dropped])] * reaches, size - len(column)
        return Aliases(np.pad(dropped, (0, variances)), np.pad(recipes, ((0, variances), (0, 0))))


def find_dependence(data: Data, *, in_location: bool) -> Dependence:
    """Drop each column that earlier ones of its block, and a constant, can make. A ridge needs none `in_location`."""
    design, fences = data.outline.design, Fences.of(data)
    near = fences.without(data, fences.remote_columns)  # A remote row would make any two of its columns look alike.
    n_location, size = len(design.location), len(design.location) + len(design.scale)
    dropped, recipes, constants, spreads = np.zeros(size, bool), np.zeros((size, size)), np.zeros(size), np.ones(size)
    blocks = [(SCALE, slice(n_location, size))]
    if in_location:
        blocks.append((LOCATION, slice(n_location)))
    for columns, block in blocks:
        if columns(data.outline):
            (centre, spread, _), upper = standardized_triangle(near, columns)
            dropped[block], standardized = _in_order(upper)
            recipes[block, block], spreads[block] = standardized * spread / spread[:, None], spread
            constant = centre - centre @ recipes[block, block]
            constants[block] = constant * (np.abs(constant) > DEPENDENT * spread)
    return Dependence(dropped, recipes[np.ix_(~dropped, dropped)], constants[dropped], spreads[dropped])


def _in_order(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which columns the earlier ones can make, and a square matrix with their recipes as its columns.

    This is Gram-Schmidt, done twice for accuracy. A pivoted QR would choose for itself which to drop.
    """
    size = len(columns)
    basis, dropped, rank = np.zeros((size, size)), np.zeros(size, bool), 0
    for at, rest in enumerate(columns.T):
        for _ in range(2):
            rest = rest - (basis[:rank] @ rest) @ basis[:rank]
        dropped[at] = (length := np.linalg.norm(rest)) < DEPENDENT
        if not dropped[at]:
            basis[rank], rank = rest / length, rank + 1
    coordinates, recipes = basis[:rank] @ columns, np.zeros((size, size))
    recipes[np.ix_(~dropped, dropped)] = solve_triangular(coordinates[:, ~dropped], coordinates[:, dropped])
    return dropped, np.triu(recipes * (np.abs(recipes) > DEPENDENT))


def _unit_columns(matrix: np.ndarray) -> np.ndarray:
    used = matrix[:, matrix.any(0)]
    return used / np.abs(used).max(0, initial=0)
