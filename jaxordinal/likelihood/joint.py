"""The joint density of a batch's responses and its groups' spherical effects, and the modes of that.

The effects are b = L u with u ~ N(0, I), and h(u) is the rows' loss plus u'u / 2.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxordinal.kernels.arrays import short_sum
from jaxordinal.kernels.families import Predictors
from jaxordinal.kernels.slots import pick, sum_by
from jaxordinal.likelihood.derivatives import losses, row_derivatives, to_second_order
from jaxordinal.likelihood.elimination import Elimination
from jaxordinal.likelihood.fixed import band_sums
from jaxordinal.model.batch import Batch
from jaxordinal.model.model import Coefficients, Model
from jaxordinal.model.predictors import loadings, touched_predictors
from jaxordinal.optim.loops import Point, minimize_structured

Effects = tuple[Array, ...]  # (d, groups) for each factor.
Inputs = tuple[Predictors, list[Array]]  # Each row's fixed predictors, and its L'z for each factor.
_MODE_STEPS = 200
_ITERATIVE_TOLERANCE = 2e-4  # Its square is below the iterative solver's other errors.


def row_inputs(model: Model, coefficients: Coefficients, batch: Batch) -> Inputs:
    """All that the parameters mean to each row."""
    return touched_predictors(model, coefficients, batch), loadings(coefficients, batch)


class Joint:
    """h at given inputs. With `stored`, each row's derivatives are kept, for a Hessian along many directions."""

    def __init__(self, model: Model, inputs: Inputs, batch: Batch, *, stored: bool = False) -> None:
        assert batch.groups is not None
        self.model, self._batch, self.groups = model, batch, batch.groups
        self._apply: Any = to_second_order if stored else operator.call
        self._fixed, self.loadings = inputs

    def held(self) -> "Joint":
        """The same as a constant, which derivatives do not enter."""
        return Joint(self.model, *jax.lax.stop_gradient(((self._fixed, self.loadings), self._batch)))

    def point(self, effects: Effects) -> Predictors:
        shift = sum(self.shift(factor, u) for factor, u in enumerate(effects))
        return self._fixed._replace(location=self._fixed.location + shift)

    def shift(self, factor: int, u: Array) -> Array:
        """How far one factor's effects move each row's location."""
        return short_sum(self.loadings[factor] * pick(u, self.groups.of_row[factor]))

    def losses(self, point: Predictors, order: int = 0) -> Array:
        """Each row's loss, or a derivative of that in its location."""
        function = partial(losses, self.model, self._batch)
        for _ in range(order):
            function = partial(_along_location, function)
        return self._apply(function, point)

    def at(self, effects: Effects) -> "Located":
        return Located(self, effects, self.point(effects))

    def gradient_from(self, effects: Effects, slopes: Array) -> Effects:
        terms = zip(self.loadings, effects, self.groups.of_row, strict=True)
        return tuple(u + sum_by(loading * slopes[None], index, u.shape[1]) for loading, u, index in terms)

    def hessian_from(self, curvatures: Array, priors: Effects) -> Elimination:
        return Elimination(self.loadings, curvatures, priors, self.groups)

    def threshold_band(self, effects: Effects) -> tuple[Array, Array]:
        """The thresholds' diagonal and the entries beside it, with the effects held."""
        row = row_derivatives(partial(losses, self.model, self._batch), self.point(effects))
        return band_sums(self.model, self._batch, row)[1:]

    def find_modes(self, start: Effects) -> tuple[Effects, Array]:
        """The modes, and whether they were found."""
        flat, split = ravel_pytree(start)

        def evaluate(flat: Array) -> Point:
            here = self.at(split(flat))
            return here.value(), ravel_pytree(here.gradient())[0], here.hessian()

        # The step after the last test squares the error, which leaves it near rounding.
        tolerance = _ITERATIVE_TOLERANCE if self.model.iterative else float(jnp.finfo(flat.dtype).eps) ** 0.35
        flat, found = minimize_structured(evaluate, flat, _MODE_STEPS, tolerance)
        return split(flat), found


class Located(NamedTuple):
    """h about some effects. Its terms share the rows' predictors, so that their derivatives do too."""

    joint: Joint
    effects: Effects
    point: Predictors

    def value(self) -> Array:
        return self.joint.losses(self.point).sum() + sum((u * u).sum() for u in self.effects) / 2

    def gradient(self) -> Effects:
        return self.joint.gradient_from(self.effects, self.joint.losses(self.point, 1))

    def hessian(self, priors: Effects | None = None) -> Elimination:
        return self.joint.hessian_from(self.joint.losses(self.point, 2), priors or identities(self.effects))


def identities(effects: Effects) -> Effects:
    return tuple(jnp.broadcast_to(jnp.eye(len(u), dtype=u.dtype)[..., None], (len(u), *u.shape)) for u in effects)


def _along_location(function: Callable[[Predictors], Array], point: Predictors) -> Array:
    ones = jnp.ones_like(point.location)
    return jax.jvp(lambda location: function(point._replace(location=location)), (point.location,), (ones,))[1]
