"""Newton steps that stay inside a convex cone, in arrays of fixed shape, for a traced loop.

It does for `jo.estimate` what `constrained.py` does from Python, where the constraints can be a growing list. With
the Hessian H = L L', the step d from a point x is y = L'd, and the constraint a'(x + d) >= 0 has the normal
n = L^-1 a. The step is then the projection of Newton's y0 = -L^-1 g, which is

    y = y0 + N m,        with multipliers m >= 0 that make their own constraints tight.

They are found by Lawson and Hanson's active-set method (Solving Least Squares Problems, 1974, chapter 23), which
only ever asks for the most violated constraint. Tight normals stay independent, so there is a slot for each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxordinal.optim.information import Evaluation, Information, damped_factor, factorize
from jaxordinal.runtime.control import matmul, repeat

_SLACK = 32  # Rounding errors of a constraint's terms. A smaller violation does not count.
_NOVELTY_POWER = 0.75  # Of the precision. A normal that leaves the others' span by less is one of them.
_STIFFNESS = 100  # Times the mean curvature.
_ROUNDS_IN_SLOT = 50


class Face(NamedTuple):
    """The constraints that hold back a step. A slot whose multiplier is 0 is empty.

    Attributes:
        rows: (slots, slots), each of which multiplies the leading parameters.
        labels: a pytree that says which constraint each slot holds.
    """

    rows: Array
    multipliers: Array
    labels: Any

    @property
    def tight(self) -> Array:
        return self.multipliers > 0


@dataclass(frozen=True)
class TracedCone:
    """The feasible set of the first `size` parameters.

    Attributes:
        candidates: from those parameters to some constraints' rows and labels, among which is the most violated.
    """

    size: int
    candidates: Callable[[Array], tuple[Array, Any]]

    def no_face(self, dtype: Any) -> Face:
        labels = jax.eval_shape(self.candidates, jnp.zeros(self.size, dtype))[1]
        labels = jax.tree.map(lambda label: jnp.zeros((self.size, *label.shape[1:]), label.dtype), labels)
        return Face(jnp.zeros((self.size,) * 2, dtype), jnp.zeros(self.size, dtype), labels)

    def contains(self, params: Any) -> Array:
        return ~self._worst(params)[0]

    def lagrangian(self, params: Array, evaluation: Evaluation, face: Face) -> tuple[Evaluation, Face]:
        """The evaluation from which Newton's plain step is the constrained one. `face` is that of the last step."""
        information = _stiffened(evaluation.information, face)
        lower = damped_factor(information)[0].lower
        whiten = partial(solve_triangular, lower, lower=True)
        newton, spare, limits = -whiten(evaluation.gradient), len(params) - self.size, jnp.finfo(params.dtype)

        def normals_of(rows: Array) -> Array:
            return whiten(jnp.pad(rows.T, ((0, spare), (0, 0))))

        def advance(carry: tuple[Face, Array, Array]) -> Any:
            face, held, rounds = carry
            normals = normals_of(jnp.where(held[:, None], face.rows, 0))
            # An empty slot gets a normal of its own, in dimensions that are added for it.
            basis, triangle = jnp.linalg.qr(jnp.concatenate([normals, jnp.diag(~held).astype(params.dtype)]))
            basis = basis[: len(params)]
            misses = jnp.where(held, matmul(face.rows, params[: self.size]) + matmul(newton, normals), 0)
            along = solve_triangular(triangle, -misses, trans="T")
            wanted, step = jnp.where(held, solve_triangular(triangle, along), 0), newton + matmul(basis, along)

            # Where a multiplier would turn negative, go only as far as its 0, and let that constraint go.
            blocking = held & (wanted <= 0)
            shares = jnp.where(blocking, face.multipliers / jnp.maximum(face.multipliers - wanted, limits.tiny), 2)
            share, blocked = jnp.minimum(shares.min(), 1), blocking.any()
            multipliers = jnp.where(shares == share, 0, face.multipliers + share * (wanted - face.multipliers))
            face = face._replace(multipliers=jnp.maximum(multipliers, 0))

            violated, row, label = self._worst(params + whiten(step, trans="T"))
            normal = normals_of(row[None])[:, 0]
            novelty = jnp.linalg.norm(normal - matmul(basis, matmul(normal, basis))) / jnp.linalg.norm(normal)
            adds = ~blocked & violated & (novelty > float(limits.eps) ** _NOVELTY_POWER)
            slot = adds & (jnp.arange(self.size) == face.tight.argmin())
            face = face._replace(
                rows=_put(slot, row, face.rows), labels=jax.tree.map(partial(_put, slot), label, face.labels)
            )
            # Only rounding can block a constraint that was just added, and it would be added again.
            finished = (~blocked & ~adds) | (share == 0)
            sound = finished & jnp.isfinite(row).all()
            return (face, face.tight | slot, rounds + 1), (step, sound), ~finished & (rounds < most_rounds)

        most_rounds = _ROUNDS_IN_SLOT * self.size
        (face, _, _), (step, sound) = repeat(advance, (face, face.tight, jnp.int32(0)), traced=True)
        gradient = jnp.where(face.tight.any(), -matmul(lower, step), evaluation.gradient)
        # A trial that is out of bounds leaves NaN, which must not reach the next step.
        face = face._replace(multipliers=jnp.where(jnp.isfinite(face.multipliers), face.multipliers, 0))
        return Evaluation(evaluation.value, jnp.where(sound, gradient, jnp.nan), information), face

    def _worst(self, params: Array) -> tuple[Array, Array, Any]:
        """Whether some constraint is violated, and the row and the label of the one that most is."""
        params = params[: self.size]
        rows, labels = self.candidates(params)
        sizes = matmul(abs(rows), 1 + abs(params))
        shares = matmul(rows, params) / jnp.where(sizes == 0, 1, sizes)
        worst = shares.argmin()  # A NaN counts as the smallest.
        violated = shares[worst] < -_SLACK * jnp.finfo(params.dtype).eps
        return violated, rows[worst], jax.tree.map(lambda label: label[worst], labels)


def _put(slot: Array, entry: Array, entries: Array) -> Array:
    return jnp.where(slot.reshape(-1, *[1] * entry.ndim), entry[None], entries)


def _stiffened(information: Information, face: Face) -> Information:
    """Curvature across the face changes no step along it, and can spare the damping of a Hessian that is not firm."""
    hessian, rows = information.dense, jnp.where(face.tight[:, None], face.rows, 0)
    lengths = jnp.linalg.norm(rows, axis=1, keepdims=True)
    rows = jnp.pad(rows / jnp.where(lengths == 0, 1, lengths), ((0, 0), (0, len(hessian) - len(rows))))
    firm = factorize(information).firmness > jnp.finfo(hessian.dtype).eps ** 0.5
    stiffness = jnp.where(firm, 0, _STIFFNESS * abs(jnp.diagonal(hessian)).mean())
    return Information(hessian + stiffness * matmul(rows.T, rows))
