"""What can be reported of an average distribution, from its `sums`.

Those are (K, 1 + k + 1): the levels' probabilities, their changes along the covariance's directions, and their
change when every threshold shifts. The sums of a derivative, or of a difference, have the same form.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxordinal.errors import DataError
from jaxordinal.inference.covariance import Covariance
from jaxordinal.inference.delta import threshold_slopes
from jaxordinal.inference.quantities import Quantities
from jaxordinal.runtime.compilation import compiled, in_float64

_SECANT_ERRORS = 1.96


@dataclass(frozen=True)
class Kind:
    """One kind of report.

    Attributes:
        below: for "cumulative" and "exceedance", how many levels lie below each boundary.
        scores, share: the levels' values for "mean" and "quantile", and the latter's probability.
    """

    name: str
    covariance: Covariance
    below: Any = None
    scores: Any = None
    share: float = 0.5

    @property
    def is_linear(self) -> bool:
        return self.name not in ("quantile", "win")

    @property
    def limits(self) -> tuple[float, float] | None:
        """Of a value that has some, if its intervals are to stay within them."""
        if self.name == "mean":
            return self.scores.min(), self.scores.max()
        return None if self.name in ("latent", "quantile") else (0.0, 1.0)

    def of(self, sums: np.ndarray) -> Quantities:
        if self.name == "latent":  # It has one row, to which every threshold adds alike.
            return Quantities(sums[:, 0], sums[:, 1:-1], self._band(lambda: np.outer(sums[:, -1], self.scores)))
        if self.name in ("cumulative", "exceedance"):
            return self._tails(sums)
        levels = self._levels(sums)
        if self.name == "mean":
            return levels.through(self.scores @ levels.values, self.scores - np.median(self.scores))
        return self._quantile(sums) if self.name == "quantile" else levels

    def between(self, sums: np.ndarray, reference: np.ndarray) -> Quantities:
        """The difference from a reference, or for "win" the chance of being above it."""
        return self._through(_win, sums, reference) if self.name == "win" else self.of(sums) - self.of(reference)

    def slope(self, derivative: np.ndarray, sums: Callable[[], np.ndarray]) -> Quantities:
        """Its rate of change, as the distribution moves from `sums()` along a derivative."""
        if self.is_linear:
            return self.of(derivative)
        if self.name == "quantile" and self.covariance.band is not None:
            raise DataError(
                "With so many levels, a quantile's derivative rests on two neighbouring responses and is mostly "
                "noise. Compare two values: means(fit, 'x', kind='quantile', at={'x': [0, 1]}, compare='reference')."
            )
        return self._through(_win_slope if self.name == "win" else _quantile_slope, sums(), derivative)

    def _quantile(self, sums: np.ndarray) -> Quantities:
        """Its error is that of its cumulative probability, times the slope of the quantile function.

        Between close levels that slope is noise, so it is taken across the probability's interval (Woodruff, 1952).
        """
        at_share, below = partial(_with_gradient, _quantile, sums[None, :, 0], self.scores), sums[:-1, 0].cumsum()
        # Within an end level the quantile stands still, so the nearest cumulative probability is the one that counts.
        margin = 1e-9 * (below[-1] - below[0])
        moving = np.clip(self.share, below[0] + margin, below[-1] - margin) if len(below) > 1 else self.share
        with in_float64(), np.errstate(invalid="ignore", divide="ignore"):
            value, (_, gradient, slope) = at_share(self.share)[0].item(), jax.device_get(at_share(float(moving)))
            cumulative = self._levels(sums).through(value, gradient[0] / slope)
            reach = np.maximum(_SECANT_ERRORS * cumulative.errors(self.covariance).se[0], 1e-9)
            low, high = np.clip(self.share + np.array([-reach, reach]), 0, 1).tolist()
            secant = (at_share(high)[0].item() - at_share(low)[0].item()) / (high - low)
        return cumulative.through(value + 0 * sums[:, 0].sum(), np.array([secant]))

    def _band(self, make: Callable[[], Any]) -> Any:
        return None if self.covariance.band is None else sparse.csr_array(make())

    def _levels(self, sums: np.ndarray) -> Quantities:
        slopes, shape = threshold_slopes(sums), (len(sums), len(sums) - 1)
        banded = self._band(lambda: sparse.diags_array([slopes, -slopes], offsets=[0, -1], shape=shape))
        return Quantities(sums[:, 0], sums[:, 1:-1], banded)

    def _tails(self, sums: np.ndarray) -> Quantities:
        """Each is summed from its own end, which keeps a small one's digits."""
        above, count = self.name == "exceedance", len(sums)
        totals = np.pad((sums[::-1] if above else sums).cumsum(0), ((1, 0), (0, 0)))
        totals[-1, 1:] = 0 * totals[-1, 1:]  # The whole is certain.
        totals = totals[::-1] if above else totals
        slopes = -threshold_slopes(sums) if above else threshold_slopes(sums)
        banded = self._band(lambda: sparse.diags_array([slopes], offsets=[-1], shape=(count + 1, count - 1)))
        return Quantities(totals[:, 0], totals[:, 1:-1], banded).take(self.below)

    def _through(self, function: Callable[..., Array], *given: np.ndarray) -> Quantities:
        levels = Quantities.joined([*map(self._levels, given)])
        with in_float64():
            value, gradient, _ = _with_gradient(
                function, levels.values.reshape(len(given), -1), self.scores, self.share
            )
        return levels.through(float(value) + 0 * levels.values.sum(), np.ravel(gradient))


@partial(compiled, static_argnums=0)
def _with_gradient(function: Callable[..., Array], probs: Array, scores: Any, share: Any) -> tuple[Array, ...]:
    """The value, and its derivatives in the probabilities and in the share."""
    value, gradients = jax.value_and_grad(lambda probs, share: function(*probs, scores, share), (0, 1))(probs, share)
    return value, *gradients


def _quantile(probs: Array, scores: Array, share: Array) -> Array:
    """It interpolates, after Liu, Shepherd, Li and Harrell (Statistics in Medicine, 2017).

    At the cumulative probability F_j it lies between levels j and j + 1, by the share (F_j - F_1) / (F_{K-1} - F_1).
    """
    below = jnp.cumsum(probs)[:-1]
    onward = (below - below[0]) / (below[-1] - below[0]) if len(below) > 1 else 0.5
    places = jnp.concatenate([scores[:1], scores[:-1] + onward * jnp.diff(scores), scores[-1:]])
    return jnp.interp(share, jnp.pad(below, 1, constant_values=(0, 1)), places)


def _quantile_slope(probs: Array, derivative: Array, scores: Array, share: Array) -> Array:
    return jax.jvp(lambda probs: _quantile(probs, scores, share), (probs,), (derivative,))[1]


def _win(probs: Array, reference: Array, *_: Any) -> Array:
    """P(Y > Y') + P(Y = Y') / 2, for independent draws."""
    return (probs * (jnp.cumsum(reference) - reference / 2)).sum()


def _win_slope(probs: Array, derivative: Array, *_: Any) -> Array:
    return _win(derivative, probs)
