"""Drawing responses from a model."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxordinal.kernels.probabilities import category_probs, jit_by_model


@jit_by_model
def sample(key: Array, eta: ArrayLike, *, family: str = "cumulative", link: str = "logit") -> Array:
    """One category code for each row of linear predictors (..., K - 1).

    A row that crosses or holds NaN has no distribution to draw from, and gets -1.

    >>> sample(jax.random.key(0), [[-50.0, 50.0], [1.0, -1.0]]).tolist()
    [1, -1]
    """
    probs = category_probs(eta, family=family, link=link)
    running = jnp.cumsum(probs, axis=-1)
    level = jax.random.uniform(key, (*probs.shape[:-1], 1), probs.dtype) * running[..., -1:]
    codes = (running[..., :-1] <= level).sum(-1)
    return jnp.where((probs >= 0).all(-1), codes, -1)
