"""Standardised columns of which some are coded, for linear algebra on the host that never fills them in."""

from typing import Any, NamedTuple

import numpy as np

from jaxordinal.model.coding import as_sparse, codings_in
from jaxordinal.model.scaling import Basis
from jaxordinal.sources.packing import spans

_SLAB_NUMBERS = 2**22


class CentredCodes(NamedTuple):
    """The matrix Z - presence shift', where Z is `coded` plus the columns `dense` at their `places`."""

    coded: Any
    dense: np.ndarray
    places: list[int]
    shift: np.ndarray
    presence: np.ndarray

    @classmethod
    def of(cls, columns: Any, basis: Basis, presence: np.ndarray | None) -> "CentredCodes":
        """The basis must have no rotation. Absent rows are 0."""
        (places, _), n_rows = codings_in(columns), len(columns[0])
        presence = np.ones(n_rows) if presence is None else presence
        dense, shift = np.empty((len(places), n_rows)), basis.centre / basis.spread
        Basis(basis.centre[places], basis.spread[places]).write([columns[at] for at in places], slice(None), dense)
        shift[places] = 0
        coded = as_sparse(columns, n_rows)
        coded.data *= np.repeat(presence, np.diff(coded.indptr)) / basis.spread[coded.indices]
        return cls(coded, dense * presence, places, shift, presence)

    def gram(self) -> np.ndarray:
        whole, across = (self.coded.T @ self.coded).toarray(), self._transposed(self.dense.T, slice(None))
        half = self._transposed(self.presence[:, None], slice(None))[:, 0] + self.presence.sum() * self.shift / 2
        whole -= np.outer(half, self.shift)
        whole -= np.outer(self.shift, half)
        whole[:, self.places], whole[self.places] = across, across.T
        return whole

    def gram_times(self, directions: np.ndarray) -> np.ndarray:
        """X'(X directions), which keeps the digits of a direction that X all but annihilates."""
        total = np.zeros_like(directions)
        for rows in spans(len(self.presence), _SLAB_NUMBERS // max(directions.shape[1], 1)):
            moved = self.coded[rows] @ directions + self.dense[:, rows].T @ directions[self.places]
            total += self._transposed(moved - np.outer(self.presence[rows], self.shift @ directions), rows)
        return total

    def _transposed(self, values: np.ndarray, rows: slice) -> np.ndarray:
        """X' values, over some rows."""
        total = self.coded[rows].T @ values - np.outer(self.shift, self.presence[rows] @ values)
        total[self.places] = self.dense[:, rows] @ values
        return total
