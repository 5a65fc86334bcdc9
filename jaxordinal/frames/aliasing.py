"""Dependent columns in terms of the formula: whether it could avoid them, and which cells cause them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxordinal.fitting.aliasing import Dependence
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.formula.adapter import Term
from jaxordinal.frames.formula.encoding import Encoding

_MOST_NUMBERS = 2**24  # This limits the design of the combinations that are tried for empty cells.


def avoidable_columns(blueprint: Blueprint, dependence: Dependence) -> list[int]:
    """Some dependent columns that another formula would avoid, with the one to blame last. Otherwise none.

    A number that other terms make redundant can be removed, and a spline that holds a constant can
    be centred. An empty cell, or a factor nested in another, is a fact of the data.
    """
    relations, terms = _relations(dependence), list(_terms(blueprint))
    for encoding, term, positions in reversed(terms):
        if encoding.has_factor(term):
            continue
        marginal = any(set(term.factors) < set(other.factors) for _, other, _ in terms)
        if not marginal and np.linalg.matrix_rank(relations[positions] / dependence.spreads) == len(positions):
            involved = np.flatnonzero(relations[:, relations[positions].any(0).argmax()]).tolist()
            return sorted(involved, key=lambda at: at in positions)
        alone = (
            ~np.delete(relations, positions, axis=0).any(0) & relations[positions].all(0) & (dependence.constants != 0)
        )
        if alone.any() and len(positions) > 1:
            return positions
    # With no rows in its reference cell, a scale model leaves the unit of all the other parameters open.
    n_location = len(blueprint.varying.column_names) + len(blueprint.shared.column_names)
    unanchored = (np.flatnonzero(dependence.dropped) >= n_location) & (dependence.constants != 0)
    return np.flatnonzero(relations[:, unanchored.argmax()]).tolist() if unanchored.any() else []


def empty_cells(blueprint: Blueprint) -> Iterator[dict[str, Any]]:
    """The combinations of factors' levels that no row has, and about which the model therefore says nothing."""
    dependence, complete = blueprint.dependence, blueprint.complete
    assert dependence is not None
    scopes = [(positions, complete.scopes(encoding)[term]) for encoding, term, positions in _terms(complete)]
    by_variables: dict[tuple[str, ...], list[int]] = {}
    for number, relation in enumerate(_relations(dependence).T):
        used = {name for positions, scope in scopes if relation[positions].any() for name in scope}
        by_variables.setdefault(tuple(name for name in complete.variables if name in used), []).append(number)

    for names, numbers in by_variables.items():
        if any(set(names) < set(other) for other in by_variables):
            continue
        options = {name: complete.variables[name].all_values() for name in names}
        count = math.prod(map(len, options.values()))
        if not 0 < count * len(dependence.dropped) <= _MOST_NUMBERS:
            continue
        cells = dict(zip(names, map(np.ravel, np.meshgrid(*options.values(), indexing="ij")), strict=True))
        values = {name: v.decode(cells.get(name, np.full(count, v.example))) for name, v in complete.variables.items()}
        columns = [column for encoding in complete.fixed for column in encoding.columns(values, count)]
        numbers = [at for other, found in by_variables.items() if set(other) <= set(names) for at in found]
        for row in np.flatnonzero(dependence.departures(columns)[numbers].any(0)):
            yield {name: complete.variables[name].display(cells[name][row]) for name in names}


def _relations(dependence: Dependence) -> np.ndarray:
    """The combinations of all the columns that are constant, as a matrix of shape (columns, dropped)."""
    relations = np.zeros((len(dependence.dropped), len(dependence.constants)))
    relations[~dependence.dropped], relations[dependence.dropped] = -dependence.recipes, np.eye(relations.shape[1])
    return relations


def _terms(blueprint: Blueprint) -> Iterator[tuple[Encoding, Term, list[int]]]:
    """Each fixed term, with the positions of its columns."""
    end = 0
    for encoding in blueprint.fixed:
        for term, names in encoding.names.items():
            yield encoding, term, list(range(end, end := end + len(names)))
