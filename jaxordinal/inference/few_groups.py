"""Which directions of a mixed model's slopes go by group, so that their errors rest on the number of groups.

A working linear model with the link's variance as its noise splits the information on [1, X] in two. With W the
rows' weights over that variance, and for each group D = Z'W Z and A = Z'W X,

    within = X'W X - sum of A' D^-1 A,        between = sum of A' (D + D G D)^-1 A.

The generalised eigenvalues of `between` against their sum are each direction's share that goes by group: 1 for the
intercept and for a group's treatment, and near 0 for a column that varies freely within groups. Unlike the fitted
variance itself, they do not vanish when G is estimated as 0.
"""

from typing import Any

import jax
import numpy as np
from scipy import linalg, sparse

from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import Solution
from jaxordinal.inference.freedom import ByGroups
from jaxordinal.inference.scores import membership
from jaxordinal.model.coding import as_sparse, codings_in, has_codes
from jaxordinal.model.scaling import Basis
from jaxordinal.optim.information import Information
from jaxordinal.sources.packing import write_columns
from jaxordinal.sources.problem import Grouping, Problem
from jaxordinal.sources.source import add_trees

_LEAST_SHARE = 1e-6
_RIDGE = 1e-10  # Of a matrix's size. It stands in for a pseudo-inverse, where rows are too few or columns aliased.


def by_groups(search: Search, solution: Solution) -> ByGroups:
    """In the internal parameters."""
    model, scaling, rows = search.model, solution.scaling, search.task.rows
    roots = model.unpack(solution.minimum.params).roots

    def of_part(part: Problem) -> tuple[np.ndarray, list[Any]]:
        x, weights = _design(part, scaling.location), part.frequencies / model.link.variance
        factors = zip(part.design.groupings, scaling.random, roots, strict=True)
        sums = [_between(x, weights, grouping, basis, root @ root.T) for grouping, basis, root in factors]
        return _dense((x * weights) @ x.T), sums

    total, sums = rows.reduce(of_part, add_trees)
    if has_codes(columns := rows.outline.design.location):
        to_internal = _to_internal(columns, scaling.location)
        total, sums = jax.tree.map(lambda matrix: to_internal.T @ matrix @ to_internal, (total, sums))
    probes, counts, residual = [], [], []
    for grouping, root, (of_means, between) in zip(rows.outline.design.groupings, roots, sums, strict=True):
        marginal = total - of_means + between
        shares, vectors = linalg.eigh(between, marginal + _RIDGE * np.diag(np.diag(total) + 1))
        order = np.flatnonzero(shares > _LEAST_SHARE)[::-1]
        directions = _orthonormal(model.along_location(vectors[:, order]), solution.minimum.evaluation.information)
        probes.append(directions * np.sqrt(np.minimum(shares[order], 1)))
        counts.append(grouping.size)
        residual.append(grouping.size - shares.sum() / len(root))
    owners = np.repeat(np.arange(len(probes)), [part.shape[1] for part in probes])
    return ByGroups(np.hstack(probes), owners, np.array(counts, float), np.array(residual))


def _design(part: Problem, basis: Basis) -> Any:
    """[1, X]' in the internal columns. With coded ones it is sparse, and `_to_internal` finishes the job."""
    if has_codes(columns := part.design.location):
        return as_sparse([np.ones(part.n_rows), *columns], part.n_rows, centre=np.append(0, basis.centre)).T
    x = np.ones((1 + len(columns), part.n_rows))
    write_columns(columns, slice(None), x[1:], basis)
    return x


def _to_internal(columns: Any, basis: Basis) -> np.ndarray:
    uncentred = np.delete(np.arange(len(columns)), codings_in(columns)[0])
    matrix = np.eye(1 + len(columns))
    matrix[0, 1 + uncentred] = -basis.centre[uncentred]
    matrix[:, 1:] = matrix[:, 1:] @ basis.slopes(np.eye(len(columns))).T
    return matrix


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _between(
    x: Any, weights: np.ndarray, grouping: Grouping, basis: Basis, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sums of A' D^-1 A and of A' (D + D G D)^-1 A."""
    z, identity = np.empty((len(covariance), len(weights))), np.eye(len(covariance))
    write_columns(grouping.columns, slice(None), z, basis)
    present = np.bincount(grouping.index) > 0
    index, count = (np.cumsum(present) - 1)[grouping.index], int(present.sum())
    summing = [membership(index, count, weights * column) for column in z]
    own, across = (np.stack([_dense(sums @ part.T) for sums in summing], axis=1) for part in (z, x))
    sizes = np.einsum("gii->g", own)[:, None, None]
    means = _solved(own + _RIDGE * np.where(sizes > 0, sizes, 1) * identity, across)
    shrunk = _solved(identity + own @ covariance, across)
    return np.tensordot(means, across, ((0, 1), (0, 1))), np.tensordot(means, shrunk, ((0, 1), (0, 1)))


def _solved(matrices: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """LAPACK's cost for each of a million groups would be that of a pass."""
    return columns / matrices if matrices.shape[1] == 1 else np.linalg.solve(matrices, columns)


def _orthonormal(directions: np.ndarray, information: Information) -> np.ndarray:
    """Gram and Schmidt's basis under the information, in which each direction borrows only from those before it."""
    values, vectors = np.linalg.eigh(information.between(directions, directions))
    lengths = np.sqrt(np.maximum(values, _RIDGE * values.max(initial=0)))
    return directions @ np.linalg.inv(np.linalg.qr((vectors * lengths).T, mode="r"))
