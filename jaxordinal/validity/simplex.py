"""The simplex method in exact fractions, for the few polytopes whose floating-point answer cannot be verified.

It maximises c'x over a x <= b through the dual, min b'y over a'y = c and y >= 0, whose tableau has
only a row for each coordinate. Bland's rule, the lowest index at every choice, cannot cycle
(Bland, Mathematics of Operations Research, 1977).
"""

from fractions import Fraction
from typing import Any

import numpy as np

_exact = np.vectorize(Fraction, otypes=[object])


def maximize_exactly(c: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, bool] | None:
    """A maximising x and False, or a ray along which c'x grows for ever and True. None if no x is feasible.

    A ray says nothing of whether any x is feasible, and with c = 0 there is none.
    """
    n_constraints, size = a.shape
    signs = np.where(c < 0, -1, 1)
    # The unit columns are the first phase's artificial variables. They go on to hold the basis's inverse.
    tableau = _exact(np.column_stack([signs[:, None] * a.T, np.eye(size), signs * c]))
    basis = n_constraints + np.arange(size)

    def prices(costs: np.ndarray) -> np.ndarray:
        return signs * (costs[basis] @ tableau[:, n_constraints:-1])

    def pivot(row: Any, column: Any) -> None:
        unit_row = tableau[row] / tableau[row, column]
        for other in np.flatnonzero(tableau[:, column]):
            tableau[other] -= tableau[other, column] * unit_row
        tableau[row], basis[row] = unit_row, column

    def minimize(costs: np.ndarray) -> bool:
        """False if the costs fall without bound."""
        while (gains := np.flatnonzero(costs[basis] @ tableau[:, :n_constraints] > costs[:n_constraints])).size:
            column = tableau[:, gains[0]]
            if not (rows := np.flatnonzero(column > 0)).size:
                return False
            pivot(min(rows, key=lambda row: (tableau[row, -1] / column[row], basis[row])), gains[0])
        return True

    infeasibility = _exact(np.append(np.zeros(n_constraints), np.ones(size)))
    minimize(infeasibility)
    if infeasibility[basis] @ tableau[:, -1] > 0:  # By Farkas' lemma the prices then have a x <= 0 < c'x.
        return prices(infeasibility), True
    for row in np.flatnonzero(basis >= n_constraints):
        for column in np.flatnonzero(tableau[row, :n_constraints])[:1]:
            pivot(row, column)
    costs = _exact(np.append(b, np.zeros(size)))
    return (prices(costs), False) if minimize(costs) else None
