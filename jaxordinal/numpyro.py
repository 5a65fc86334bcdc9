"""An ordinal distribution for NumPyro, and a transform to valid coefficients. They need the `numpyro` extra."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import Transform, biject_to
from numpyro.distributions.util import validate_sample

from jaxordinal.errors import DataError
from jaxordinal.kernels.arrays import as_array, as_floats, check_shape, running_sums
from jaxordinal.kernels.families import resolve
from jaxordinal.kernels.probabilities import category_probs, log_prob
from jaxordinal.kernels.sampling import sample
from jaxordinal.kernels.tails import log1mexp, log_sigmoid
from jaxordinal.runtime.control import is_traced
from jaxordinal.validity.domains import Box, check_bounds

__all__ = ["Ordinal", "ValidOnBox"]


class Ordinal(Distribution):
    """The category 0..K-1 under the linear predictors eta_j = thresholds_j - location.

    For cutpoint-specific slopes, pass `thresholds - x @ slopes` and no location. Where curves cross, `log_prob` is
    NaN and `sample` is -1.

    Args:
        thresholds: (..., K - 1).
        location: (...), which is broadcast against the thresholds' leading axes.

    >>> Ordinal(jnp.array([-1.0, 1.0]), jnp.zeros(5), link="probit").batch_shape
    (5,)
    """

    arg_constraints = {"thresholds": constraints.dependent(event_dim=1), "location": constraints.real}  # noqa: RUF012
    pytree_aux_fields = ("family", "link")
    has_enumerate_support = True

    def __init__(
        self,
        thresholds: ArrayLike,
        location: ArrayLike = 0,
        *,
        family: str = "cumulative",
        link: str = "logit",
        validate_args: bool | None = None,
    ) -> None:
        resolve(family, link)
        self.thresholds, self.location = as_floats(thresholds, location)
        self.family, self.link = family, link
        check_shape(self.thresholds, (..., None), "thresholds must have shape (..., K - 1)")
        if not self.thresholds.shape[-1]:
            raise DataError("thresholds is empty, but a model of K >= 2 categories has K - 1 of them.")
        if not resolve(family, link)[0].ordered and self.location.ndim:
            raise DataError(f"The {family} family shares no slope: pass thresholds - x @ slopes, and no location.")
        super().__init__(self.batch_shape, validate_args=validate_args)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(self.thresholds.shape[:-1], self.location.shape)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.thresholds.shape[-1])

    @property
    def probs(self) -> Array:
        """The categories' probabilities, (..., K)."""
        return category_probs(self._eta(self.batch_shape), family=self.family, link=self.link)

    @property
    def mean(self) -> Array:
        return self._expected(self._codes)

    @property
    def variance(self) -> Array:
        return self._expected((self._codes - self.mean[..., None]) ** 2)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return sample(key, self._eta((*sample_shape, *self.batch_shape)), family=self.family, link=self.link)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        value = as_array(value)
        shape = jnp.broadcast_shapes(value.shape, self.batch_shape)
        if self.thresholds.ndim == 1 and resolve(self.family, self.link)[0].ordered:
            thresholds, location = self.thresholds, jnp.broadcast_to(self.location, shape)
        else:
            thresholds, location = jnp.zeros(self.thresholds.shape[-1], self.thresholds.dtype), -self._eta(shape)
        return log_prob(thresholds, location, jnp.broadcast_to(value, shape), family=self.family, link=self.link)

    def enumerate_support(self, expand: bool = True) -> Array:
        values = jnp.arange(self.thresholds.shape[-1] + 1).reshape(-1, *[1] * len(self.batch_shape))
        return jnp.broadcast_to(values, (len(values), *self.batch_shape)) if expand else values

    def _eta(self, shape: tuple[int, ...]) -> Array:
        shape = *shape, self.thresholds.shape[-1]
        return jnp.broadcast_to(self.thresholds, shape) - jnp.broadcast_to(self.location[..., None], shape)

    @property
    def _codes(self) -> Array:
        shape = *self.batch_shape, self.thresholds.shape[-1] + 1
        return jax.lax.broadcasted_iota(self.thresholds.dtype, shape, len(shape) - 1)

    def _expected(self, values: Array) -> Array:
        return (self.probs * values).sum(-1)


class ValidOnBox(Transform):
    """From any real (..., 1 + p, K - 1) to thresholds, in row 0, and slopes whose curves cross nowhere in a finite box.

    The slopes and the first threshold stay as they are. Each later threshold lies above the last by the most that
    x'(beta_{j+1} - beta_j) reaches in the box, plus the softplus of its own entry, which is thus the smallest gap.
    Every valid model is reached once, apart from those whose smallest gap is within rounding of 0.

    >>> ValidOnBox(Box(0.0, 2.0))(jnp.array([[-1.0, -20.0], [0.0, 1.5]]))[0].round().tolist()
    [-1.0, 2.0]
    """

    domain = constraints.real_matrix

    def __init__(self, box: Box) -> None:
        if not isinstance(box, Box):
            raise DataError(f"ValidOnBox takes a jo.Box, not a {type(box).__name__}.")
        if not any(map(is_traced, jax.tree.leaves(box))):
            check_bounds(box)
            if not (np.isfinite(box.lower).all() and np.isfinite(box.upper).all()):
                raise DataError("ValidOnBox needs finite bounds. Give a column that has none a shared slope.")
        self.box = box

    @property
    def codomain(self) -> constraints.Constraint:
        return _Valid(self.box)

    def __call__(self, x: Any) -> Array:
        (free,) = as_floats(x)
        falls, slack = _falls(self.box, free), -log_sigmoid(-free[..., 0, 1:])
        # The slack is kept above the rounding error of a gap, so that each result can be certified as it is stored.
        ends = jnp.maximum(*map(abs, _bounds(self.box, free)))
        terms = abs(free[..., 0, :1]) + (abs(falls) + slack).sum(-1, keepdims=True)
        terms += (ends * abs(free[..., 1:, :])).max(-1).sum(-1, keepdims=True)
        rounding = jax.lax.stop_gradient((sum(free.shape[-2:]) + 4) * jnp.finfo(free.dtype).eps * terms)
        return free.at[..., 0, :].set(free[..., 0, :1] + running_sums(falls + jnp.maximum(slack, rounding), -1))

    def _inverse(self, y: Any) -> Array:
        (coefficients,) = as_floats(y)
        slack = _smallest_gaps(self.box, coefficients)
        return coefficients.at[..., 0, 1:].set(slack + log1mexp(slack))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        """The Jacobian is triangular, and only the softplus puts anything but 1 on its diagonal."""
        return log_sigmoid(x[..., 0, 1:]).sum(-1)

    def tree_flatten(self) -> Any:
        return (self.box,), (("box",), {})


class _Valid(constraints.Constraint):
    """What `ValidOnBox` reaches."""

    event_dim = 2

    def __init__(self, box: Box) -> None:
        self.box = box

    def __call__(self, x: Any) -> Array:
        return (_smallest_gaps(self.box, *as_floats(x)) >= 0).all(-1)

    def feasible_like(self, prototype: Any) -> Array:
        return ValidOnBox(self.box)(jnp.zeros_like(prototype))

    def tree_flatten(self) -> Any:
        return (self.box,), (("box",), {})


biject_to.register(_Valid, lambda valid: ValidOnBox(valid.box))


def _smallest_gaps(box: Box, coefficients: Array) -> Array:
    return jnp.diff(coefficients[..., 0, :]) - _falls(box, coefficients)


def _falls(box: Box, coefficients: Array) -> Array:
    """(..., K - 2): the most that the slopes take from each gap."""
    (lower, upper), tilt = _bounds(box, coefficients), jnp.diff(coefficients[..., 1:, :])
    return jnp.maximum(lower * tilt, upper * tilt).sum(-2)


def _bounds(box: Box, coefficients: Array) -> list[Array]:
    """In the shape that multiplies the slopes."""
    check_shape(coefficients, (..., None, None), "the coefficients must have shape (..., 1 + p, K - 1)")
    width, bounds = coefficients.shape[-2] - 1, [jnp.asarray(end, coefficients.dtype) for end in (box.lower, box.upper)]
    for bound in bounds:
        check_shape(bound, (width,) if bound.ndim else (), "a Box needs one bound for each row after the thresholds")
    return [jax.lax.broadcast_to_rank(bound.reshape(-1, 1), coefficients.ndim) for bound in bounds]
