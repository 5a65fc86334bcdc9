"""Families. Each is one function: the log-probability of a row's category, given its predictors.

Cutpoints run along the first axis here, so that rows stay contiguous.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxordinal.errors import DataError, check_choice
from jaxordinal.kernels.links import LINKS, Link, interval


class Predictors(NamedTuple):
    """What a row's log-probability depends on: eta_j = (cuts_j - location) / exp(log_scale).

    `cuts` is (touched, *rows), and holds alpha_j - x'beta_j for the cutpoint-specific slopes. A
    family that touches two also takes them as a pair, whose derivatives need no slow padding.
    """

    cuts: Any
    location: Array
    log_scale: Array | None = None

    def rescaled(self, values: Array) -> Array:
        if self.log_scale is None:
            return values
        return values * jnp.broadcast_to(jnp.exp(-self.log_scale), values.shape)

    @property
    def eta(self) -> Array:
        return self.rescaled(self.cuts - self.location[None])


@dataclass(frozen=True)
class Family:
    """A way to turn K - 1 linear predictors into K probabilities.

    Attributes:
        log_prob: of (link, predictors, y, K). K may be traced, and less than the predictors allow. One that
            touches two also takes `top`, as in `Batch`.
        null_thresholds: of (link, counts): the maximum-likelihood thresholds with no covariates.
        limits: of a mask of the levels that have rows: each threshold's limit as the others lose all probability.
            It is 0 where the threshold stays finite, and NaN where no thresholds can state the fit.
        margins: of K: an array (K, m, touched). Category k loses no probability along a change of
            its touched predictors, however far it goes, exactly when `margins[k] @ change >= 0`.
        equation: what eta_j equals, for reports.
        odds: the odds that exp(slope) multiplies under the logit link.
        touches_two: a row's probability depends only on the two cutpoints around its category.
        logit_only: the family is defined by its logits, and takes no other link.
        ordered: False if it ignores the order of the levels, so that no slope can be shared.
    """

    name: str
    log_prob: Callable[..., Array] = field(repr=False)
    null_thresholds: Callable[[Link, Array], Array] = field(repr=False)
    limits: Callable[[Array], Array] = field(repr=False)
    margins: Callable[[int], np.ndarray] = field(repr=False)
    equation: str
    odds: str
    touches_two: bool = False
    logit_only: bool = False
    ordered: bool = True

    @property
    def can_cross(self) -> bool:
        """Whether a probability is a difference of two curves, which must then be in order."""
        return self.touches_two

    def touched(self, y: Array, n_categories: int, top: Array | None = None) -> Array:
        """The indices (touched, *rows) of the cutpoints that each row's probability depends on."""
        if self.touches_two:
            ends = y[None] - 1 + _positions(2, y) if top is None else jnp.stack([y - 1, top])
            return jnp.clip(ends, 0, n_categories - 2)
        return _positions(n_categories - 1, y)


def _positions(count: int, y: Array) -> Array:
    return jax.lax.broadcasted_iota(y.dtype, (count, *y.shape), 0)


def between_cuts(link: Link, predictors: Predictors, has_low: Array, has_high: Array, log_share: Any = None) -> Array:
    """The log-probability between a pair of cuts, either of which may be missing. `log_share` is as in `Interval`."""
    (below, above), location = predictors.cuts, predictors.location
    low, high, gap = map(predictors.rescaled, (below - location, above - location, above - below))
    span = interval(low, high, gap, has_low, has_high)._replace(known_log_share=log_share)
    return jnp.where(span.width < 0, jnp.nan, link.log_mass(span))


def _cumulative(link: Link, predictors: Predictors, y: Array, n_categories: int, top: Array | None = None) -> Array:
    return between_cuts(link, predictors, y > 0, (y if top is None else top) < n_categories - 1)


def _continuation(link: Link, predictors: Predictors, y: Array, n_categories: int) -> Array:
    eta, stage = predictors.eta, _positions(len(predictors.cuts), y)
    passes, stops, endless = stage < y[None], (stage == y[None]) & (stage < n_categories - 1), jnp.isinf(eta)
    log_probs = link.log_mass(interval(eta, eta, jnp.ones_like(eta), passes & ~endless, stops & ~endless))
    return jnp.where(endless & jnp.where(eta > 0, passes, stops), -jnp.inf, log_probs).sum(0)


def _against_first(log_ratios: Array, y: Array, n_categories: int, first: Any = 0) -> Array:
    """log P(Y = y) from log(P(Y = j + 1) / P(Y = 1)). A `first` of -inf takes the first level away."""
    levels = _positions(len(log_ratios), y) + 1
    log_ratios = jnp.where(levels < n_categories, log_ratios, -jnp.inf)
    top = jax.lax.stop_gradient(jnp.maximum(log_ratios.max(0), first))
    chosen = jnp.where(y == 0, first, jnp.where(levels == y[None], log_ratios, 0).sum(0))
    return chosen - top - jnp.log(jnp.exp(first - top) + jnp.exp(log_ratios - top[None]).sum(0))


def _adjacent(link: Link, predictors: Predictors, y: Array, n_categories: int) -> Array:
    eta = predictors.eta
    absent = eta == -jnp.inf  # Such a cutpoint leaves nothing to the level below it.
    log_ratios = -jnp.cumsum(jnp.where(absent, 0, eta), axis=0)
    log_ratios = jnp.where(jnp.concatenate([absent[1:], jnp.zeros_like(absent[:1])]), -jnp.inf, log_ratios)
    return _against_first(log_ratios, y, n_categories, jnp.where(absent[0], -jnp.inf, jnp.zeros_like(eta[0])))


def _multinomial(link: Link, predictors: Predictors, y: Array, n_categories: int) -> Array:
    return _against_first(-predictors.eta, y, n_categories)


def _outer_limits(kept: Array) -> Array:
    """-inf below the lowest level that has rows, and inf above the highest."""
    below, above = jnp.cumsum(kept)[:-1], jax.lax.cumsum(kept.astype(int), reverse=True)[1:]
    return jnp.where(above == 0, jnp.inf, jnp.where(below == 0, -jnp.inf, 0.0))


def _continuation_limits(kept: Array) -> Array:
    limits = _outer_limits(kept)
    return jnp.where((limits == 0) & ~kept[:-1], -jnp.inf, limits)


def _adjacent_limits(kept: Array) -> Array:
    """Two infinite thresholds around an inner level would lose the odds between its neighbours."""
    limits = _outer_limits(kept)
    return jnp.where((limits == 0) & ~kept[:-1], jnp.nan, limits)


def _multinomial_limits(kept: Array) -> Array:
    return jnp.where(kept[0], jnp.where(kept[1:], 0.0, jnp.inf), jnp.nan)


def _cumulative_margins(n_categories: int) -> np.ndarray:
    margins = np.tile(np.diag([-1.0, 1.0]), (n_categories, 1, 1))
    margins[0, 0] = margins[-1, 1] = 0
    return margins


def _continuation_margins(n_categories: int) -> np.ndarray:
    shape = n_categories, n_categories - 1
    return (np.eye(*shape) - np.tri(*shape, k=-1))[:, :, None] * np.eye(n_categories - 1)


def _logit_margins(logits: np.ndarray) -> np.ndarray:
    """A category's logit, `logits @ eta`, must keep up with every other."""
    return logits[:, None] - logits[None]


FAMILIES = {
    family.name: family
    for family in (
        Family(
            "cumulative",
            _cumulative,
            lambda link, counts: link.quantile(jnp.cumsum(counts)[:-1] / counts.sum()),
            _outer_limits,
            _cumulative_margins,
            equation="{link} P(Y <= j)",
            odds="Y > j against Y <= j",
            touches_two=True,
        ),
        Family(
            "continuation",
            _continuation,
            lambda link, counts: link.quantile((counts / jax.lax.cumsum(counts, reverse=True))[:-1]),
            _continuation_limits,
            _continuation_margins,
            equation="{link} P(Y = j | Y >= j)",
            odds="Y > j against Y = j",
        ),
        Family(
            "adjacent",
            _adjacent,
            lambda link, counts: jnp.log(counts[:-1] / counts[1:]),
            _adjacent_limits,
            lambda k: _logit_margins(-np.tri(k, k - 1, k=-1)),
            equation="log(P(Y = j) / P(Y = j + 1))",
            odds="Y = j + 1 against Y = j",
            logit_only=True,
        ),
        Family(
            "multinomial",
            _multinomial,
            lambda link, counts: jnp.log(counts[0] / counts[1:]),
            _multinomial_limits,
            lambda k: _logit_margins(-np.eye(k, k - 1, k=-1)),
            equation="log(P(Y = 1) / P(Y = j + 1))",
            odds="Y = j + 1 against the first level",
            logit_only=True,
            ordered=False,
        ),
    )
}


@cache
def in_expectation(family: Family) -> Family:
    """A family whose log-probability is this one's mean over the response, so that its Hessian is the expected one."""

    def log_prob(link: Link, predictors: Predictors, y: Array, n_categories: int) -> Array:
        def term(category: Array) -> Array:
            touched = predictors.cuts[family.touched(category, n_categories)]
            value = family.log_prob(link, predictors._replace(cuts=touched), jnp.full_like(y, category), n_categories)
            return jax.lax.stop_gradient(jnp.exp(value)) * value

        return jax.vmap(term)(jnp.arange(n_categories, dtype=y.dtype)).sum(0)

    return replace(family, name=f"expected {family.name}", log_prob=log_prob, touches_two=False)


def resolve(family: str, link: str) -> tuple[Family, Link]:
    """The family and link of these names, if they go together."""
    check_choice("family", family, FAMILIES)
    check_choice("link", link, LINKS)
    if FAMILIES[family].logit_only and link != "logit":
        raise DataError(
            f"The {family} family is defined by log odds, so link={link!r} has no meaning for it. "
            "Leave the link out, or use the cumulative or continuation family."
        )
    return FAMILIES[family], LINKS[link]
