"""Where a traced fit must be valid, as constraints whose rows can be differentiated in the data and the domain.

A gap is linear in x. So it is positive on a box if it is at every corner, and does not fall along any endless axis.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.optim.active_set import TracedCone
from jaxordinal.runtime.control import matmul
from jaxordinal.sources.arrays import Arrays
from jaxordinal.validity.domains import Box, Points

_CORNER, _RAY = -1, -2


class Labels(NamedTuple):
    """Some constraints, each of which is the gap of a pair at a place.

    Attributes:
        point: its position among `TracedDomain.points`, or `_CORNER` or `_RAY`.
        sides: (q,) for each. A corner has 1 at its upper bounds; a ray is this direction.
    """

    pair: Array
    point: Array
    sides: Array


class TracedDomain(NamedTuple):
    """The observed rows and `valid_on`, in the user's cutpoint-specific columns.

    Attributes:
        points: (n, q), the rows and any `Points`.
        present: which of them count.
        bounds: (2, q) for a box, or None. They are NaN if it is empty.
        used_pairs: which pairs are between cutpoints that are not idle.
    """

    points: Array
    present: Array
    bounds: Array | None
    used_pairs: Array

    @classmethod
    def of(cls, rows: Arrays, valid_on: Box | Points) -> "TracedDomain":
        given, varying, dtype, bounds = rows.given, rows.layout.order[: rows.model.varying], rows.given.dtype(), None
        present = jnp.ones(rows.n_rows, bool) if given.weights is None else given.weights != 0
        points = jnp.where(present[:, None], given.columns(varying, dtype).T, 0)
        if rows.axes:
            points, present = jax.lax.all_gather((points, present), rows.axes, tiled=True)
        if isinstance(valid_on, Points):
            added = jnp.asarray(valid_on.x, dtype)[:, np.array(varying)]
            points, present = jnp.concatenate([points, added]), jnp.pad(present, (0, len(added)), constant_values=True)
        else:
            ends = [jnp.broadcast_to(jnp.asarray(end, dtype), given.width) for end in (valid_on.lower, valid_on.upper)]
            holds_some = (ends[0] <= ends[1]) & (ends[0] < jnp.inf) & (ends[1] > -jnp.inf)
            bounds = jnp.where(holds_some.all(), jnp.stack(ends)[:, np.array(varying)], jnp.nan)
        used = jnp.ones(rows.model.cutpoints, bool) if rows.used_cuts is None else rows.used_cuts
        return cls(points, present, bounds, used[1:])

    def cone(self, model: Model, scaling: Scaling) -> TracedCone:
        def candidates(params: Array) -> tuple[Array, Labels]:
            cuts = model.unpack(jnp.pad(params, (0, model.size - len(params)))).cuts
            labels = self._worst(matmul(_to_internal(model, scaling), jnp.diff(cuts[:, 1:], axis=0).T))
            return self.rows(model, scaling, labels), labels

        return TracedCone(model.positions.cuts.stop, candidates)

    def rows(self, model: Model, scaling: Scaling, labels: Labels) -> Array:
        """The constraints as rows that multiply the free cuts. Along a ray, only a gap's slope counts."""
        is_ray = (labels.point == _RAY)[:, None]
        places = self._places(labels) - jnp.where(is_ray, 0, scaling.location.centre[None, : model.varying])
        design = jnp.concatenate([(~is_ray).astype(places.dtype), -matmul(places, _to_internal(model, scaling))], 1)
        steps = jnp.where(self.used_pairs[:, None], np.diff(model.cut_basis, axis=0).astype(places.dtype), 0)
        return model.on_trends((steps[labels.pair][:, :, None] * design[:, None]).reshape(len(design), -1))

    def worst_places(self, differences: Array) -> list[Array]:
        """For slope differences (q, pairs), each pair's worst point and worst corner, (pairs, q)."""
        places = self._places(self._worst(differences))
        return jnp.split(places, len(places) // differences.shape[1])[:2]

    def bounded_slopes(self, slopes: Array) -> Array:
        """Slopes (q, K - 1) from which no rounding error makes a gap fall along an endless axis."""
        if self.bounds is None:
            return slopes
        below, above = jnp.isinf(self.bounds)[:, :, None]
        one_sided = jnp.where(above, jax.lax.cummin(slopes, 1), jnp.where(below, jax.lax.cummax(slopes, 1), slopes))
        return jnp.where(below & above, slopes[:, :1], one_sided)

    def _worst(self, differences: Array) -> Labels:
        """For each pair, its worst point; then for a box its worst corner, and its worst ray."""
        pairs, signs = jnp.arange(differences.shape[1], dtype=jnp.int32), jnp.sign(differences.T)
        falls = jnp.where(self.present[None], matmul(differences.T, self.points.T), -jnp.inf)
        kinds: list[tuple[Any, Array]] = [(falls.argmax(1).astype(jnp.int32), jnp.zeros_like(signs))]
        if self.bounds is not None:
            endless = jnp.isinf(jnp.where(signs > 0, self.bounds[1:], self.bounds[:1]))
            steepest = jnp.where(endless, abs(differences.T), 0).argmax(1)
            ray = jnp.where(endless & (jnp.arange(len(differences))[None] == steepest[:, None]), signs, 0)
            kinds += [(jnp.full_like(pairs, _CORNER), signs), (jnp.full_like(pairs, _RAY), ray)]
        return Labels(jnp.tile(pairs, len(kinds)), *map(jnp.concatenate, zip(*kinds, strict=True)))

    def _places(self, labels: Labels) -> Array:
        places, point = self.points[jnp.maximum(labels.point, 0)], labels.point[:, None]
        if self.bounds is None:
            return places
        # A corner takes the other bound in place of an infinite one. If both are, any value will do.
        finite = jnp.where(jnp.isinf(self.bounds), self.bounds[::-1], self.bounds)
        finite = jnp.where(jnp.isinf(finite), jax.lax.stop_gradient(self.points[self.present.argmax()])[None], finite)
        corners = jnp.where(labels.sides > 0, finite[1:], finite[:1])
        return jnp.where(point == _RAY, labels.sides, jnp.where(point == _CORNER, corners, places))


def _to_internal(model: Model, scaling: Scaling) -> Array:
    """The matrix that takes centred cutpoint-specific columns to internal ones."""
    q, basis = model.varying, scaling.location
    rotation = jnp.eye(q, dtype=basis.spread.dtype) if basis.rotation is None else basis.rotation[:q, :q]
    return rotation / basis.spread[:q, None]
