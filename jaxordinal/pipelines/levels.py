"""Between the cutpoints of all the response's levels, and those of the levels that a traced fit's rows have."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Parameters


class Levels(NamedTuple):
    """Which levels are fitted.

    Attributes:
        kept: (K,), a mask of them.
        limits: (K - 1,), as in a `Family`.
    """

    kept: Array
    limits: Array

    @classmethod
    def of(cls, model: Model, counts: Array | None) -> "Levels":
        """Without counts, all are fitted."""
        kept = jnp.ones(model.cutpoints + 1, bool) if counts is None else counts != 0
        return cls(kept, model.family.limits(kept))

    @property
    def sources(self) -> Array:
        """For each cutpoint, the fitted one that gives it its slopes, and its threshold unless that is infinite."""
        below = jnp.cumsum(self.kept, dtype=jnp.int32)
        return jnp.maximum(jnp.minimum(below[:-1], below[-1] - 1) - 1, 0)

    def spread(self, fitted: Parameters) -> Parameters:
        """From the fitted cutpoints to all."""
        thresholds = jnp.where(
            self.limits == 0, fitted.thresholds[self.sources], self.limits.astype(fitted.thresholds.dtype)
        )
        return fitted._replace(thresholds=thresholds, varying=fitted.varying[:, self.sources])

    def gathered(self, model: Model, given: Parameters) -> Parameters:
        """From all cutpoints to the fitted ones. Each goes with the level below it, or if unordered, the one above."""
        positions = jnp.argsort(~self.kept, stable=True)
        cuts = jnp.clip(positions[:-1] if model.family.ordered else positions[1:] - 1, 0, model.cutpoints - 1)
        return given._replace(thresholds=given.thresholds[cuts], varying=given.varying[:, cuts])
