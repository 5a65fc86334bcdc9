"""A penalty that is not smooth: a weighted sum of the lengths of groups of linear functions of the parameters."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxordinal.runtime.control import matmul, namespace

_ZERO_POWER = 0.65  # Of the precision: 7e-11. A solver leaves an entry of 0 far nearer than this.


class Norms(NamedTuple):
    """The sum over groups g of cost_g |z_g|, where the *entries* are z = D params. It holds NumPy or JAX arrays.

    D is block diagonal: `leading` multiplies the first parameters, `units` scale the next, and any others are free.

    Attributes:
        costs: for each entry, that of its group.
        ridges: for each entry, the curvature of the smooth penalty that goes with it. It is no part of the sum.
        owners: each entry's group. None if each is its own.
    """

    leading: Any
    units: Any
    costs: Any
    ridges: Any
    owners: Any = None

    def times(self, factor: Any) -> "Norms":
        return self._replace(costs=factor * self.costs, ridges=factor * self.ridges)

    def entries(self, params: Any) -> Any:
        start = self.leading.shape[1]
        scaled = self.units * params[start : start + len(self.units)]
        return namespace(params, self.units).concatenate([matmul(self.leading, params[:start]), scaled])

    def pulled_back(self, by_entry: Any, size: int) -> Any:
        """by_entry D, along the last axis, for `size` parameters."""
        xp, count = namespace(by_entry, self.units), len(self.leading)
        scaled = by_entry[..., count:] * self.units[(None,) * (by_entry.ndim - 1)]
        free = xp.zeros((*by_entry.shape[:-1], size - self.leading.shape[1] - len(self.units)), scaled.dtype)
        return xp.concatenate([matmul(by_entry[..., :count], self.leading), scaled, free], axis=-1)

    def hessian(self, diagonal: Any, size: int, band: int = 0, less: Any = None) -> Any:
        """D'(diag(diagonal) - less less' within each group) D, without a leading `band` that no entry depends on."""
        xp, own = namespace(diagonal), self._replace(leading=self.leading[:, band:])
        if self.owners is None:
            count, after = len(self.leading), size - self.leading.shape[1] - len(self.units)
            diagonal = diagonal if less is None else diagonal - less**2
            matrix = xp.diag(xp.pad(diagonal[count:] * self.units**2, (own.leading.shape[1], after)))
            if not count:
                return matrix
            among_leading = matmul(own.leading.T * diagonal[None, :count], own.leading)
            return matrix + xp.pad(among_leading, (0, len(matrix) - len(among_leading)))
        matrix = xp.diag(diagonal)
        if less is not None:
            matrix -= xp.where(self.owners[:, None] == self.owners[None], xp.outer(less, less), 0)
        return own.pulled_back(own.pulled_back(matrix, size - band).T, size - band)

    def lengths(self, by_entry: Any) -> Any:
        """For each entry, the length of its group. At 0 its derivative is 0."""
        if self.owners is None:
            return abs(by_entry)
        xp, squares = namespace(by_entry), group_sums(by_entry**2, self.owners)
        return xp.where(squares > 0, xp.sqrt(xp.where(squares > 0, squares, 1)), 0)

    def shares(self) -> Any:
        """For each entry, one over the size of its group."""
        return 1 if self.owners is None else 1 / group_sums(0 * self.costs + 1, self.owners)

    def value(self, params: Any, among: Any = True) -> Any:
        """Of the entries in a mask."""
        by_entry = self.costs * self.shares() * self.lengths(self.entries(params))
        return namespace(by_entry).where(among, by_entry, 0).sum()

    def clipped(self, pulls: Any) -> Any:
        """The nearest pulls that the penalty can exert: in each group, no longer than its cost."""
        xp, lengths = namespace(pulls), self.lengths(pulls)
        return pulls * xp.where(lengths > self.costs, self.costs / xp.where(lengths > 0, lengths, 1), 1)

    def zeros(self, params: Any) -> Any:
        """A mask of the entries that the penalty holds at 0."""
        return (self.costs > 0) & (
            self.lengths(self.entries(params)) < float(np.finfo(params.dtype).eps) ** _ZERO_POWER
        )

    def projected(self, params: Any, zeros: Any) -> Any:
        """The nearest parameters, along the last axis, whose entries in a mask are 0."""
        xp, (count, start) = namespace(params, zeros), self.leading.shape
        params = xp.where(xp.pad(zeros[count:], (start, params.shape[-1] - start - len(self.units))), 0, params)
        if not count:
            return params
        rows = xp.where(zeros[:count, None], self.leading, 0)
        onto_rows = matmul(xp.linalg.pinv(rows, rtol=float(np.finfo(params.dtype).eps) ** 0.6), rows)
        head = params[..., :start]
        return xp.concatenate([head - matmul(head, onto_rows), params[..., start:]], axis=-1)

    def factor_that_balances(self, gradient: np.ndarray) -> float:
        """A multiple of the penalty that can balance a gradient where all its entries are 0.

        It is the least one unless the entries are linearly dependent.
        """
        (count, start), reach = self.leading.shape, self.costs[len(self.leading) :] * self.units
        of_leading = np.linalg.lstsq(self.leading.T * self.costs[:count], gradient[:start])[0] if count else reach[:0]
        of_units = np.divide(gradient[start : start + len(reach)], reach, out=np.zeros_like(reach), where=reach > 0)
        return float(self.lengths(np.append(of_leading, of_units)).max(initial=0))


def group_sums(values: Any, owners: Any) -> Any:
    """For each value, the sum over its group."""
    if namespace(values, owners) is np:
        return np.bincount(owners, values)[owners]
    return jax.ops.segment_sum(values, owners, len(values))[owners]
