"""The ordinal head as a Flax NNX module. It needs the `flax` extra."""

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxordinal.kernels import head

__all__ = ["Head"]


class Head(nnx.Module):
    """`jo.Head` with its arrays as `nnx.Param`s, which are all that NNX trains. It takes the arguments of `Head.init`.

    Calling it gives `logits`. It also has `thresholds`, `probs`, `log_prob` and `loss`.

    >>> import jax.numpy as jnp
    >>> [round(p, 3) for p in Head([10, 20, 10], features=2).probs(jnp.ones(2)).tolist()]
    [0.25, 0.5, 0.25]
    """

    def __init__(
        self,
        counts: ArrayLike,
        features: int,
        *,
        nonparallel: bool = False,
        family: str = "cumulative",
        link: str = "logit",
    ) -> None:
        start = head.Head.init(counts, features, nonparallel=nonparallel, family=family, link=link)
        self.first, self.slopes, self.steps = map(nnx.Param, (start.first, start.slopes, start.steps))
        self.step_slopes = None if start.step_slopes is None else nnx.Param(start.step_slopes)
        self.family, self.link = family, link

    def to_jax(self) -> head.Head:
        """The `jo.Head` of its present values."""
        step_slopes = None if self.step_slopes is None else self.step_slopes[...]
        return head.Head(self.first[...], self.slopes[...], self.steps[...], step_slopes, self.family, self.link)

    def __call__(self, features: ArrayLike) -> Array:
        return self.logits(features)

    @property
    def thresholds(self) -> Array:
        return self.to_jax().thresholds

    def logits(self, features: ArrayLike) -> Array:
        return self.to_jax().logits(features)

    def probs(self, features: ArrayLike) -> Array:
        return self.to_jax().probs(features)

    def log_prob(self, features: ArrayLike, y: ArrayLike) -> Array:
        return self.to_jax().log_prob(features, y)

    def loss(self, features: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None) -> Array:
        return self.to_jax().loss(features, y, weights)
