"""Well-conditioned internal columns, and the way back to the user's parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxordinal.model.model import Coefficients, Model
from jaxordinal.runtime.control import is_traced, matmul, namespace, when

_COMPLEX_STEP = 1e-30
_LEAST_VARIANCE = 1e-3
_BLOCK_NUMBERS = 2**19  # Of directions at once. Each has several complex temporaries.


class Parameters(NamedTuple):
    """Estimates in the user's units, with any leading axes.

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

    def flat(self) -> Any:
        leading = self.thresholds.shape[:-1]
        parts = self.thresholds, self.varying, self.shared, self.scale, *self.random
        rows = [part.reshape(*leading, math.prod(part.shape[len(leading) :])) for part in parts]
        return namespace(*rows).concatenate(rows, -1)

    def slopes(self, *, by_cutpoint: bool = False) -> Any:
        """The cutpoint-specific slopes and then the shared: (q + p, K - 1), or (p,) if all are shared."""
        if not (len(self.varying) or by_cutpoint):
            return self.shared
        xp = namespace(self.shared, self.varying)
        return xp.concatenate([self.varying, xp.tile(self.shared[:, None], (1, len(self.thresholds)))])

    def with_slopes(self, slopes: Any, n_varying: int) -> "Parameters":
        """The inverse of `slopes`. A shared column takes its slope from the first cutpoint."""
        slopes = slopes[:, None] if slopes.ndim == 1 else slopes
        varying = namespace(slopes).broadcast_to(slopes[:n_varying], (n_varying, len(self.thresholds)))
        return self._replace(varying=varying, shared=slopes[n_varying:, 0])

    def coefficients(self) -> Coefficients:
        """For the linear predictor of columns in the user's units. The random effects are left out."""
        cuts = namespace(self.thresholds).concatenate([self.thresholds[:, None], self.varying.T], axis=1)
        return Coefficients(cuts, self.shared, self.scale, ())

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

    def write(self, columns: Any, rows: Any, out: np.ndarray) -> None:
        """Fill `out`, (columns, len(rows)), from a list of columns on the host."""
        for column, centre, target in zip(columns, self.centre, out, strict=True):
            np.subtract(column[rows], centre, out=target)
        out *= 1 / self.spread[:, None]
        if self.rotation is not None:
            out[:] = self.rotation.T @ out

    def applied(self, columns: Any) -> jax.Array:
        """The same for a JAX matrix (columns, rows). A traced rotation is there even when it does nothing."""
        scaled = (columns - self.centre[:, None]) * (1 / self.spread[:, None])
        if self.rotation is None:
            return scaled
        rotates = (self.rotation != jnp.eye(len(columns), dtype=columns.dtype)).any()
        return when(rotates, lambda: matmul(self.rotation.T, scaled), scaled)

    def slopes(self, internal: Any) -> Any:
        """The user's slopes from internal ones, along the last axis."""
        rotated = internal if self.rotation is None else matmul(internal, self.rotation.T)
        return rotated / self.spread[(None,) * (internal.ndim - 1)]

    def internal_slopes(self, slopes: Any) -> Any:
        """The inverse of `slopes`, for rows (m, columns)."""
        scaled = slopes * self.spread[None]
        if self.rotation is None:
            return scaled
        return (solve_triangular if is_traced(scaled) else np.linalg.solve)(self.rotation, scaled.T).T

    def only(self, kept: np.ndarray) -> "Basis":
        """For the columns of a mask, where there is no rotation."""
        return Basis(self.centre[kept], self.spread[kept])

    def at_centre(self, slopes: Any) -> Any:
        return (slopes * self.centre[(None,) * (slopes.ndim - 1)]).sum(-1)


@jax.tree_util.register_dataclass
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
    at_mean_scale: bool = field(default=False, metadata={"static": True})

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
            of_cutpoints, shift = with_shift(_padded(varying, 0, p))
            thresholds, varying = thresholds + shift, of_cutpoints[..., :q] + shared[..., :q]
        random = tuple(matmul(root, root.mT) for root in self.roots(internal))
        scale = self.scale.slopes(internal.scale)
        offset = self.offset
        if self.at_mean_scale and offset:
            offset = offset * np.exp(-self.log_unit(internal))[..., None]
        return Parameters(unit[..., 0] * thresholds + offset, varying.mT, shared[..., 0, q:], scale, random)

    def to_internal(self, user: Parameters) -> Coefficients:
        """The inverse of `to_user`. Each root's diagonal is moved off 0, where it would stay."""
        xp = namespace(user.thresholds, self.location.centre)
        q, unit = len(user.varying), xp.exp(self.scale.at_centre(user.scale))
        slopes = xp.concatenate([user.varying.T, xp.tile(user.shared[None], (len(user.thresholds), 1))], 1) / unit
        thresholds = (user.thresholds - self.offset) / unit - self.location.at_centre(slopes)
        internal, roots = self.location.internal_slopes(slopes), []
        for basis, matrix in zip(self.random, user.random, strict=True):
            spherical = basis.internal_slopes(basis.internal_slopes(matrix).T) / unit**2
            roots.append(xp.linalg.cholesky(spherical + _LEAST_VARIANCE * xp.eye(len(matrix), dtype=matrix.dtype)))
        cuts = xp.concatenate([thresholds[:, None], internal[:, :q]], 1)
        return Coefficients(cuts, internal[0, q:], self.scale.internal_slopes(user.scale[None])[0], tuple(roots))

    def jacobian(self, model: Model, params: Any, directions: Any) -> Any:
        """The Jacobian of `Parameters.flat()` in the flat internal parameters, times `directions` (size, m)."""
        return directional_derivatives(lambda at: self.to_user(model.unpack(at)).flat(), params, directions)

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
    """With zeros along the last axis. NumPy's own `pad` would take a twentieth of a small fit."""
    if isinstance(values, jax.Array):
        return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(before, after)])
    left, right = (np.zeros((*values.shape[:-1], count), values.dtype) for count in (before, after))
    return np.concatenate([left, values, right], -1)


def directional_derivatives(function: Callable[[Any], Any], point: Any, directions: Any) -> Any:
    """The Jacobian of an analytic function of (..., size) times `directions` (size, m).

    On the host it takes a complex step: f(x + i h d) = f(x) + i h f'(x) d to second order, so the imaginary
    part is the derivative, with no cancellation and nothing to compile (Squire and Trapp, SIAM Review, 1998).
    """
    if is_traced(point):
        return jax.vmap(lambda direction: jax.jvp(function, (point,), (direction,))[1], 1, 1)(directions)
    blocks = np.array_split(directions.T, 1 + directions.size // _BLOCK_NUMBERS)
    return np.concatenate([function(point + 1j * _COMPLEX_STEP * block).imag / _COMPLEX_STEP for block in blocks]).T
