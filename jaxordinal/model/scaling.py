"""Well-conditioned internal columns, and the way back to the user's parameters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add, attrgetter
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from jaxordinal.kernels.arrays import matmul
from jaxordinal.model.model import Coefficients
from jaxordinal.model.moments import Moments
from jaxordinal.model.penalty import Ridge
from jaxordinal.sources.problem import Columns, FitFailure, Problem
from jaxordinal.sources.stream import Data

_WELL_CONDITIONED = 1e-5  # the smallest eigenvalue of a correlation matrix that needs no rotation
DEPENDENT = 1e-7  # a column's share that the earlier columns leave unexplained
_SLAB = 2**21


class Parameters(NamedTuple):
    """Estimates in the user's units, with any leading batch axes.

    Attributes:
        thresholds: (K - 1,).
        varying: (q, K - 1), the cutpoint-specific slopes.
        shared: (p,).
        scale: (r,).
        random: the covariance G of each grouping factor.
    """

    thresholds: Any
    varying: Any
    shared: Any
    scale: Any
    random: tuple[Any, ...]

    def flat(self) -> np.ndarray:
        batch = self.thresholds.shape[:-1]
        parts = (*self[:-1], *self.random)
        return np.concatenate([p.reshape(*batch, np.prod(p.shape[len(batch) :], dtype=int)) for p in parts], -1)

    def unit_powers(self) -> np.ndarray:
        """The power of the latent scale's unit in each entry of `flat`: 0 for a scale slope, 2 for a variance."""
        sizes = [self.thresholds.size + self.varying.size + self.shared.size, self.scale.size]
        return np.repeat([1, 0, 2], [*sizes, sum(matrix.size for matrix in self.random)])

    def in_units_of(self, unit: float) -> "Parameters":
        random = tuple(matrix / unit**2 for matrix in self.random)
        return Parameters(self.thresholds / unit, self.varying / unit, self.shared / unit, self.scale, random)


class Basis(NamedTuple):
    """Internal columns (x - centre) / spread @ rotation.

    The rotation is upper triangular, so a column borrows only from those before it. With the
    cutpoint-specific columns first, that leaves the model as it was.
    """

    centre: Any
    spread: Any
    rotation: Any = None

    def write(self, columns: Columns, rows: Any, out: np.ndarray) -> None:
        """Fill `out`, (columns, len(rows))."""
        for column, centre, target in zip(columns, self.centre, out, strict=True):
            np.subtract(column[rows], centre, out=target)
        out *= 1 / self.spread[:, None]
        if self.rotation is not None:
            out[:] = self.rotation.T @ out

    def slopes(self, internal: Any) -> Any:
        """The user's slopes from internal ones, along the last axis."""
        rotated = internal if self.rotation is None else internal @ self.rotation.T
        return rotated / self.spread[(None,) * (internal.ndim - 1)]

    def at_centre(self, slopes: Any) -> Any:
        return (slopes * self.centre[(None,) * (slopes.ndim - 1)]).sum(-1)


@dataclass(frozen=True)
class Scaling:
    """The bases of every block of columns.

    The scale columns are centred at their weighted means m, which divides the whole latent scale by
    the *unit* exp(m'gamma). Parameters *at the mean scale* are those before that is undone. Unlike
    the user's, they do not depend on where a scale column has its origin.

    Attributes:
        at_mean_scale: whether `to_user` leaves the parameters there.
    """

    location: Basis
    scale: Basis
    random: tuple[Basis, ...] = ()
    offset: Any = 0.0
    at_mean_scale: bool = False

    def to_user(self, internal: Coefficients) -> Parameters:
        """Works on NumPy and JAX arrays. It is analytic, so a complex step differentiates it."""
        cuts, unit = internal.cuts, self._unit(internal)
        q = cuts.shape[-1] - 1
        p = len(self.location.centre) - q

        def with_shift(slopes: Any) -> tuple[Any, Any]:
            slopes = self.location.slopes(slopes)
            return unit * slopes, self.location.at_centre(slopes)

        shared, shift = with_shift(_padded(internal.shared[..., None, :p], q, 0))
        thresholds, varying = cuts[..., 0] + shift, cuts[..., 1:]
        if q:
            own, shift = with_shift(_padded(varying, 0, p))
            thresholds, varying = thresholds + shift, own[..., :q] + shared[..., :q]
        random = tuple(matmul(root, root.mT) for root in self.roots(internal))
        scale = self.scale.slopes(internal.scale)
        offset = self.offset
        if self.at_mean_scale and offset:
            offset = offset * np.exp(-self.log_unit(internal))[..., None]
        return Parameters(unit[..., 0] * thresholds + offset, varying.mT, shared[..., 0, q:], scale, random)

    def roots(self, internal: Coefficients) -> list[Any]:
        """For each factor, the matrix that takes spherical effects u to the user's b."""
        pairs = zip(self.random, internal.roots, strict=True)
        return [self._unit(internal) * basis.slopes(root.mT).mT for basis, root in pairs]

    def log_unit(self, internal: Coefficients) -> Any:
        return self.scale.at_centre(self.scale.slopes(internal.scale))

    def _unit(self, internal: Coefficients) -> Any:
        log_unit = 0 * self.log_unit(internal) if self.at_mean_scale else self.log_unit(internal)
        return internal.scale.__array_namespace__().exp(log_unit)[..., None, None]


def _padded(values: Any, before: int, after: int) -> Any:
    return values.__array_namespace__().pad(values, [(0, 0)] * (values.ndim - 1) + [(before, after)])


def choose_scaling(data: Data, sample: Problem, ridge: Ridge) -> Scaling:
    """Bases for a problem, from a sample of its rows wherever that is enough to show full rank.

    Raises:
        FitFailure: if columns are dependent, and no penalty on the slopes resolves that.
    """
    design = data.outline.design
    location = _basis(data, sample, attrgetter("design.location"), 0, check=not ridge.slopes)
    penalised = ridge.slopes or ridge.differences
    if penalised and location.rotation is not None:  # the penalty is stated for the user's own columns
        q = len(design.varying)
        location.rotation[:q, :q] = np.eye(q)
    scale = _basis(data, sample, attrgetter("design.scale"), len(design.location))
    if design.scale:
        moments = data.reduce(lambda part: Moments.of(part.design.scale, part.frequencies), Moments.joined)
        scale = scale._replace(centre=moments.mean)
    if not ridge.standardize:  # In a column's own units, a tiny spread would make its penalty dwarf all else.
        location = location._replace(spread=np.hypot(location.spread, np.sqrt(ridge.slopes / data.counts().sum())))
    first, random = len(design.location) + len(design.scale), []
    for grouping in design.groupings:
        rotations = []
        for block in grouping.blocks:
            rotations.append(_whitening(block, first))
            first += len(block)
        count = len(grouping.columns)
        random.append(Basis(np.zeros(count), np.ones(count), block_diag(*rotations)))
    scaling, offset = Scaling(location, scale, tuple(random)), sample.design.offset
    return scaling if offset is None else replace(scaling, offset=float(np.median(offset)))


def _basis(
    data: Data, sample: Problem, columns: Callable[[Problem], Columns], first: int, *, check: bool = True
) -> Basis:
    if not columns(sample):
        return Basis(np.zeros(0), np.ones(0))
    for rows in (sample, data):
        basis, constant = _standardizing(rows, columns)
        if not constant.any() and (not check or _least_eigenvalue(basis, rows, columns) > _WELL_CONDITIONED):
            return basis
    if not check:
        return basis
    basis, upper = standardized_triangle(data, columns)
    return basis._replace(rotation=_rotation(upper, first))


def standardized_triangle(data: Data, columns: Callable[[Problem], Columns]) -> tuple[Basis, np.ndarray]:
    """The columns' means and deviations, and the triangle R for which R'R is their correlation matrix."""
    basis, _ = _standardizing(data, columns)
    return basis, data.reduce(lambda part: _triangle(basis, columns(part)), _joined_triangles) / np.sqrt(data.n_rows)


def _standardizing(rows: Data, columns: Callable[[Problem], Columns]) -> tuple[Basis, np.ndarray]:
    """The basis of means and deviations, and which columns are constant."""
    _, centre, variance = rows.reduce(lambda part: Moments.of(columns(part)), Moments.joined)
    # A constant column keeps a rounding error of its mean, which must not be blown up.
    constant = np.sqrt(variance) <= 1e-14 * np.abs(centre)
    return Basis(centre, np.where(constant, 1 + np.abs(centre), np.sqrt(variance))), constant


def _least_eigenvalue(basis: Basis, rows: Data, columns: Callable[[Problem], Columns]) -> float:
    gram = rows.reduce(lambda part: sum(slab @ slab.T for slab in _slabs(basis, columns(part))), add)
    return np.linalg.eigvalsh(gram / rows.n_rows)[0]


def _whitening(columns: Columns, first: int) -> np.ndarray:
    """Correlated effects may be mixed freely but not centred, as they may have no intercept."""
    spread = np.array([np.sqrt(np.square(column).mean()) or 1.0 for column in columns])
    if len(columns) == 1 and columns[0].any():
        return 1 / spread[:, None]
    upper = _triangle(Basis(np.zeros(len(columns)), spread), columns)
    return _rotation(upper / np.sqrt(len(columns[0])), first) / spread[:, None]


def _triangle(basis: Basis, columns: Columns) -> np.ndarray:
    """R of the columns' QR factorisation: a Gram matrix would lose half the digits."""
    return reduce(_joined_triangles, (slab.T for slab in _slabs(basis, columns)), np.zeros((len(columns),) * 2))


def _joined_triangles(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.qr(np.concatenate([first, second]), mode="r"))


def _rotation(upper: np.ndarray, first: int) -> np.ndarray:
    """What makes the columns with this triangle orthonormal."""
    dependent = np.flatnonzero(np.abs(np.diag(upper)) < DEPENDENT)
    if dependent.size:
        last = int(dependent[0])
        recipe = solve_triangular(upper[:last, :last], upper[:last, last])
        raise FitFailure("collinear", [first + int(i) for i in (*np.flatnonzero(np.abs(recipe) > 1e-5), last)])
    return solve_triangular(upper, np.eye(len(upper)))


def _slabs(basis: Basis, columns: Columns) -> Iterator[np.ndarray]:
    n_rows, height = len(columns[0]), max(_SLAB // len(columns), len(columns))
    for start in range(0, n_rows, height):
        slab = np.empty((len(columns), min(height, n_rows - start)))
        basis.write(columns, slice(start, start + height), slab)
        yield slab
