"""An ordinal output layer that belongs to no framework."""

import math
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxordinal.errors import DataError, check_count
from jaxordinal.kernels.arrays import as_array, as_codes, as_floats, check_shape, running_sums, widened
from jaxordinal.kernels.families import Predictors, resolve
from jaxordinal.kernels.probabilities import category_probs, log_prob, weighted_total
from jaxordinal.kernels.tails import log1mexp, log_sigmoid
from jaxordinal.runtime.control import matmul, surely

_LOG_SLIVER = -36.0  # Below this a gap's mass is proportional to it, and softplus is exp, to 16 digits.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Head:
    """The last layer of a network, as a pytree of unconstrained parameters. Make one with `Head.init`.

    For features h, the first logit is `first - h @ slopes`, and each later one adds a gap of
    `softplus(steps + h @ step_slopes)`. So no step of an optimiser, and no input, makes curves cross.
    Families that cannot cross leave the softplus out.

    >>> head = Head.init([10, 20, 10], features=2, nonparallel=True)
    >>> [round(p, 3) for p in head.probs(jnp.ones(2)).tolist()]
    [0.25, 0.5, 0.25]
    """

    first: Array
    slopes: Array
    steps: Array
    step_slopes: Array | None
    family: str = field(metadata={"static": True})
    link: str = field(metadata={"static": True})

    def __post_init__(self) -> None:
        if "flax.serialization" in sys.modules:  # Flax is an extra, which only its own users may load.
            _register_with_flax()

    @classmethod
    def init(
        cls,
        counts: ArrayLike,
        features: int,
        *,
        nonparallel: bool = False,
        family: str = "cumulative",
        link: str = "logit",
    ) -> "Head":
        """A head that predicts the categories' frequencies, whatever its features are.

        Args:
            counts: (K,), how often each category occurs. All must be positive.
            features: the width of the layer before it.
            nonparallel: whether the features also move the gaps between cutpoints.
        """
        chosen, latent = resolve(family, link)
        check_count("features", features)
        (counts,) = as_floats(counts)
        check_shape(counts, (None,), "counts must have one entry for each category")
        positive = ((counts > 0) & jnp.isfinite(counts)).all()
        if len(counts) < 2 or surely(~positive):
            raise DataError("counts must be positive, for two categories or more. Add 1 to each if one was never seen.")
        thresholds = chosen.null_thresholds(latent, counts)
        gaps = jnp.diff(thresholds)
        step_slopes = jnp.zeros((features, len(gaps)), gaps.dtype) if nonparallel or not chosen.ordered else None
        steps = gaps + log1mexp(gaps) if chosen.can_cross else gaps
        return cls(thresholds[0], jnp.zeros(features, gaps.dtype), steps, step_slopes, family, link)

    @property
    def thresholds(self) -> Array:
        """The logits where the features are 0, (K - 1,)."""
        return self.logits(jnp.zeros_like(self.slopes))

    def logits(self, features: ArrayLike) -> Array:
        """eta (..., K - 1), of features (..., p)."""
        first, steps = self._predictors(features)
        if not resolve(self.family, self.link)[0].can_cross:
            return jnp.cumsum(jnp.concatenate([first[..., None], steps], -1), -1)
        return first[..., None] + running_sums(_softplus(steps), -1)

    def probs(self, features: ArrayLike) -> Array:
        """The categories' probabilities, (..., K)."""
        return category_probs(self.logits(features), family=self.family, link=self.link)

    def log_prob(self, features: ArrayLike, y: ArrayLike) -> Array:
        """log P(Y = y), for codes y (...). It is NaN where `y` is out of range."""
        chosen, latent = resolve(self.family, self.link)
        eta, steps = self.logits(features), self._predictors(features)[1]
        check_shape(jnp.asarray(y), eta.shape[:-1], "y must have the shape of the features, less their last axis")
        if not chosen.can_cross or not steps.shape[-1]:
            return log_prob(jnp.zeros(eta.shape[-1], eta.dtype), -eta, y, family=self.family, link=self.link)

        # The gap is taken from its own parameter: as a difference of logits it could round to 0.
        n_categories = eta.shape[-1] + 1
        y, defined = as_codes(y, n_categories)
        below = jnp.maximum(y - 1, 0)[..., None]
        low, step = (jnp.take_along_axis(values, below, -1, mode="clip")[..., 0] for values in (eta, steps))
        inner = (y > 0) & (y < n_categories - 1)
        sliver = inner & (step < _LOG_SLIVER)
        gap = jnp.where(sliver, math.exp(_LOG_SLIVER), jnp.where(inner, _softplus(step), 0))
        value = chosen.log_prob(latent, Predictors((jnp.zeros_like(gap), gap), -low), y, n_categories)
        return jnp.where(defined, value + jnp.where(sliver, step - _LOG_SLIVER, 0), jnp.nan)

    def loss(self, features: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None) -> Array:
        """The mean of -`log_prob`. A row of weight 0 is absent, whatever it holds, and no rows cost 0."""
        if weights is None:
            return -self.log_prob(features, y).mean() if jnp.size(jnp.asarray(y)) else self.log_prob(features, y).sum()
        features, y, weights = map(as_array, (features, y, weights))
        check_shape(weights, y.shape, "weights must have the shape of y")
        shares = widened(weights, self.first)[0]
        total = shares.sum()
        # With no weight at all, every share is a constant 0, so that no gradient is NaN either.
        shares = jnp.where(
            total == 0, jnp.where(shares == 0, 0, jnp.nan), shares / jnp.where(total == 0, 1, jnp.abs(total))
        )
        loss = -weighted_total(lambda *row: widened(self.log_prob(*row))[0], features, y, shares)
        return loss.astype(as_floats(features, weights, self.first)[0].dtype)

    def _predictors(self, features: ArrayLike) -> tuple[Array, Array]:
        """The first logit (...), and the unconstrained steps (..., K - 2)."""
        features, slopes = as_floats(features, self.slopes)
        check_shape(features, (..., len(slopes)), "features must have shape (..., p), one column for each slope")
        first = self.first - matmul(features, slopes)
        # Zeros like `first` carry its sharding.
        moves = jnp.zeros_like(first)[..., None] if self.step_slopes is None else matmul(features, self.step_slopes)
        return first, jax.lax.broadcast_to_rank(self.steps, features.ndim) + moves


@cache
def _register_with_flax() -> None:
    """Linen's checkpoints know only the containers that were registered with them."""
    from flax import serialization

    def arrays_of(head: Head) -> dict[str, Any]:
        return {name: getattr(head, name) for name in ("first", "slopes", "steps", "step_slopes")}

    def restored(head: Head, state: dict[str, Any]) -> Head:
        return replace(head, **serialization.from_state_dict(arrays_of(head), state))

    serialization.register_serialization_state(
        Head, lambda head: serialization.to_state_dict(arrays_of(head)), restored, override=True
    )


def _softplus(t: Array) -> Array:
    return -log_sigmoid(-t)
