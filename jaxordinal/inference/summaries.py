"""What a user can ask of each row's distribution, with or without its confidence interval.

Each result has a leading axis of lines: the estimate, and with a covariance its lower and upper bounds.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxordinal.inference import delta, many_levels
from jaxordinal.inference.covariance import Covariance
from jaxordinal.inference.prediction import Latent

_TIE = 1e-12  # A cumulative probability that rounding leaves just short of a quantile's share still reaches it.
_FEW_CUTS = 0.1  # Below this share of many cutpoints, it is quicker to predict each by itself.


@dataclass(frozen=True)
class Summaries:
    """Of the modelled levels, at some rows.

    Attributes:
        covariance, level: of the intervals, if there are to be any.
    """

    latent: Latent
    covariance: Covariance | None = None
    level: float = 0.95

    def probabilities(self) -> np.ndarray:
        def bounds(covariance: Covariance, probs: np.ndarray, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return delta.bounded_interval(probs, 1 - probs, delta.level_errors(covariance, changes).margin(self.level))

        return self._lines(lambda probs: probs, bounds)

    def classes(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *self.latent.summaries(lambda _, probs: probs.argmax(1))])[None]

    def tails(self, cuts: np.ndarray, *, above: bool) -> np.ndarray:
        """(lines, rows, cuts): the probability below or above each of some cutpoints."""
        n_rows = self.latent.design.n_rows
        if many_levels.has_many_levels(self.latent) and 0 < len(cuts) < _FEW_CUTS * self._n_levels:
            each = (
                many_levels.cumulative_at(self.latent, np.full(n_rows, cut), self.covariance, self.level)
                for cut in cuts
            )
            return np.stack([found[..., int(above)] for found in each], axis=-1)

        def bounds(covariance: Covariance, probs: np.ndarray, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            margin = delta.cumulative_errors(covariance, changes).margin(self.level)[:, cuts]
            return delta.bounded_interval(_tail(probs, above)[:, cuts], _tail(probs, not above)[:, cuts], margin)

        return self._lines(lambda probs: _tail(probs, above)[:, cuts], bounds)

    def means(self, scores: np.ndarray) -> np.ndarray:
        estimate, least, span = many_levels.means(self.latent, scores), scores.min(), np.ptp(scores)
        if self.covariance is None:
            return estimate[None]
        share, margin = (
            (estimate - least) / span,
            many_levels.mean_margins(self.latent, scores, self.covariance, self.level),
        )
        return np.stack(
            [estimate, *(least + span * end for end in delta.bounded_interval(share, 1 - share, margin / span))]
        )

    def quantiles(self, share: float) -> np.ndarray:
        """The lowest level whose cumulative probability reaches a share. Its bounds are where that's own bounds do."""
        share -= _TIE
        if many_levels.has_many_levels(self.latent):
            lines = [(None, 0)] if self.covariance is None else [(None, 0), (self.covariance, 2), (self.covariance, 1)]
            return np.stack(
                [many_levels.first_reaching(self.latent, share, cov, self.level, line) for cov, line in lines]
            )

        def first(cumulative: np.ndarray) -> np.ndarray:
            return np.where(np.isnan(cumulative).any(1), np.nan, (cumulative < share).sum(1))

        def bounds(covariance: Covariance, probs: np.ndarray, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            margin = delta.cumulative_errors(covariance, changes).margin(self.level)
            lower, upper = delta.bounded_interval(_tail(probs, False), _tail(probs, True), margin)
            return first(upper), first(lower)

        return self._lines(lambda probs: first(_tail(probs, False)), bounds)

    @property
    def _n_levels(self) -> int:
        return len(self.latent.parameters.thresholds) + 1

    def _lines(
        self, estimate: Callable[[np.ndarray], np.ndarray], bounds: Callable[..., tuple[np.ndarray, ...]]
    ) -> np.ndarray:
        """`bounds` takes the covariance, a slab's probabilities and their changes."""
        nothing = estimate(np.zeros((0, self._n_levels)))
        if (covariance := self.covariance) is None:
            return np.concatenate([nothing, *self.latent.summaries(lambda _, probs: estimate(probs))])[None]
        slabs = delta.probability_changes(
            self.latent,
            delta.directions_of(covariance, self._n_levels - 1),
            lambda _, probs, changes: np.stack([estimate(probs), *bounds(covariance, probs, changes)]),
        )
        return np.concatenate([np.stack([nothing] * 3), *slabs], axis=1)


def _tail(probs: np.ndarray, above: bool) -> np.ndarray:
    """(rows, K - 1). It is summed from its own end, which keeps a small one's digits, and cannot round above 1."""
    sums = (probs[:, ::-1] if above else probs).cumsum(1)
    shares = sums[:, :-1] / sums[:, -1:]
    return shares[:, ::-1] if above else shares
