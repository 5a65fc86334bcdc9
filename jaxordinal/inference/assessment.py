"""How well predicted distributions meet the observed responses."""

from typing import NamedTuple

import numpy as np

from jaxordinal.inference.prediction import Latent
from jaxordinal.inference.scores import sums_by_label
from jaxordinal.runtime.devices import check_memory


class RowFit(NamedTuple):
    """For each row: the probabilities below, at and above its response, its mean code, and its ranked score."""

    below: np.ndarray
    at_response: np.ndarray
    above: np.ndarray
    mean: np.ndarray
    ranked: np.ndarray


def row_fit(latent: Latent, y: np.ndarray, seen: np.ndarray | None = None) -> RowFit:
    """`seen` is a mask of the levels of `y` that the model has. Any other has no probability."""
    fields = np.zeros((len(RowFit._fields), len(y)))

    def fill(rows: slice, probs: np.ndarray) -> None:
        if seen is not None and not seen.all():
            probs = probs[:, np.cumsum(seen) - 1] * seen
        codes = np.arange(probs.shape[1])
        side = np.sign(codes - y[rows, None])
        ranked = np.square(probs.cumsum(1) - (side >= 0))[:, :-1].mean(1)
        fields[:, rows] = *((probs * (side == sign)).sum(1) for sign in (-1, 0, 1)), probs @ codes, ranked

    latent.summaries(fill)
    return RowFit(*fields)


def cumulative_shares(latent: Latent, y: np.ndarray, weights: np.ndarray, bins: np.ndarray) -> list[np.ndarray]:
    """Each bin's weight, and its observed and fitted cumulative proportions (bins, K - 1)."""
    shape = bins.max() + 1, len(latent.parameters.thresholds) + 1

    def by_bin(rows: slice, probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return sums_by_label(bins[rows], weights[rows, None] * probs)

    observed = np.bincount(bins * shape[1] + y, weights, shape[0] * shape[1]).reshape(shape)
    fitted = np.zeros(shape)
    for present, sums in latent.summaries(by_bin):
        fitted[present] += sums
    totals = observed.sum(1)
    return [totals, *(counts.cumsum(1)[:, :-1] / totals[:, None] for counts in (observed, fitted))]


def equal_bins(values: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` bins of about equal weight, numbered from 0. Ties stay together."""
    check_memory(f"{count:,} bins", 8 * count, "Ask for fewer.")
    edges = np.quantile(values, np.arange(1, count) / count, weights=weights, method="inverted_cdf")
    return np.unique(np.searchsorted(edges, values), return_inverse=True)[1]


def concordance(score: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """Among pairs with different responses, the share that the score orders rightly. A tie counts half.

    Two codes first differ at one binary digit, so each digit is one ranking problem: n log n log K in all.
    """
    distinct, rank = np.unique(score, return_inverse=True)
    right = 0.0
    for digit in range(int(y.max()).bit_length()):
        cells, cell = np.unique((y >> (digit + 1)) * len(distinct) + rank, return_inverse=True)
        higher = np.bincount(cell, weights * ((y >> digit) & 1))
        lower = np.bincount(cell, weights * (1 - ((y >> digit) & 1)))
        before, prefix = np.cumsum(lower) - lower, cells // len(distinct)
        right += higher @ (before - before[np.searchsorted(prefix, prefix)] + lower / 2)
    pairs = (weights.sum() ** 2 - np.square(np.bincount(y, weights)).sum()) / 2
    return right / pairs if pairs > 0 else np.nan
