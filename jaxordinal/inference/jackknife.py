"""The cluster jackknife, linearised so that it needs no refit (MacKinnon, Nielsen and Webb, arXiv 2406.00650).

Without cluster g, one Newton step moves the estimates by d_g = (H - H_g)^-1 U_g, where H_g and U_g are that
cluster's information and score. The covariance is (G - 1) / G times the sum of d_g d_g'. In coordinates where H
is 1, H_g is the cluster's *leverage* B_g, whose eigenvalues are its shares of the information.

The thresholds of a band, and the variances of random effects, are not jackknifed: each cluster holds too little
on the first, and can hold less than nothing on the second. Their part of a move is the sandwich's, H^-1 U_g.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg

from jaxordinal.errors import ConvergenceError
from jaxordinal.fitting.search import Search
from jaxordinal.fitting.solve import Solution
from jaxordinal.inference.covariance import Covariance, internal_covariance
from jaxordinal.inference.freedom import ByLeverage
from jaxordinal.inference.leverages import Leverages, leverages_of
from jaxordinal.inference.sandwich import Meat, cut_scores, sandwich
from jaxordinal.inference.scores import Scores

# A cluster that leaves the others less of some direction holds it all. The information itself is good to 1e-6.
_LEAST_LEFT = 1e-4
_LOW_LEVERAGE = 0.02  # Clusters below it have 50 degrees of freedom or more, so their number need not be exact.
_HIGH_LEVERAGE = 0.5  # Above it, the series for (1 - B)^-1 may be too slow.
_MOST_KEPT, _KEPT_NUMBERS = 256, 2**19
_SERIES_ERROR, _MOST_TERMS = 1e-6, 200


def jackknife(search: Search, solution: Solution) -> Covariance:
    """In the internal parameters."""
    plain = internal_covariance(solution)
    jackknifed, of_band, others = _coordinates(search, solution, plain.root)
    directions, size = np.hstack([jackknifed, others]), jackknifed.shape[1]
    scores = Scores(search, solution.minimum.params, directions, solution.minimum.warm)
    leverages = leverages_of(scores, size)
    moves, freedom = _moves(leverages, jackknifed)

    # Along the band's own directions, the band already makes the sandwich's move.
    moves[:, size - of_band :] -= leverages.scores[:, size - of_band : size]
    count = len(moves)
    meat = Meat.of(np.hstack([moves, leverages.scores[:, size:]]), cut_scores(scores), np.full(count, 1 - 1 / count))
    return replace(sandwich(directions, plain.band, meat), freedom=freedom)


def _coordinates(search: Search, solution: Solution, root: np.ndarray) -> tuple[np.ndarray, int, np.ndarray]:
    """The directions to jackknife, how many of their last lie in the band, and the rest of the root's directions.

    All are orthonormal under the information. The first span every slope's own direction and a shift of all
    thresholds, since a cluster that alone supports a slope holds all the information on some mixture of those.
    """
    model, information = search.model, solution.minimum.evaluation.information
    n_roots = model.size - model.positions.roots.start
    rotation = np.linalg.svd(root[model.positions.roots])[2].T if n_roots else np.eye(root.shape[1])
    others, held = np.split(root @ rotation, [n_roots], axis=1)
    if not model.banded:
        return held, 0, others
    slopes = np.eye(model.size, model.shared + model.scale, -model.positions.shared.start)
    wanted = np.column_stack([model.threshold_mask, slopes])
    wanted /= np.sqrt(np.diag(information.between(wanted, wanted)))
    wanted -= root @ information.between(root, wanted)
    values, vectors = np.linalg.eigh(information.between(wanted, wanted))
    new = values > _LEAST_LEFT**2
    return np.hstack([held, wanted @ (vectors[:, new] / np.sqrt(values[new]))]), int(new.sum()), others


def _moves(leverages: Leverages, probes: np.ndarray) -> tuple[np.ndarray, ByLeverage]:
    """Each cluster's (1 - B)^-1 U, and the degrees of freedom."""
    size, traces = probes.shape[1], leverages.traces
    moves, order = leverages.scores[:, :size].copy(), np.argsort(-traces, kind="stable")
    n_kept = min(int((traces > _LOW_LEVERAGE).sum()), _MOST_KEPT, _KEPT_NUMBERS // size**2)
    high, low = np.split(order, [max(n_kept, int((traces > _HIGH_LEVERAGE).sum()))])

    kept, unsupported = list[np.ndarray](), [np.zeros((size, 0))]
    expected, overflow, left = np.zeros((size, size)), np.zeros((size, size)), np.eye(size)
    for cluster, leverage in zip(high, leverages.matrices(high), strict=True):
        shares, vectors = np.linalg.eigh(leverage)
        alone = shares > 1 - _LEAST_LEFT
        gains = np.where(alone, 0, 1 / np.where(alone, 1, 1 - shares))
        moves[cluster] = vectors @ (gains * (moves[cluster] @ vectors))
        matrix = (vectors * (gains * shares)) @ vectors.T
        expected, left = expected + matrix, left - leverage
        unsupported.append(vectors[:, alone])
        if len(kept) < n_kept:
            kept.append(np.append(matrix, matrix @ matrix))
        else:
            overflow += matrix @ matrix
    moves[low] = _by_series(leverages, low, moves)

    count = len(traces)
    effective = traces[low].sum() ** 2 / np.square(traces[low]).sum() if traces[low].any() else count
    pooled = left * count / (count - 1)
    # The triangle of a QR factorisation depends on the clusters only through their sums of products.
    mixtures = np.linalg.qr(np.reshape(kept, (-1, 2 * size**2))).R.reshape(-1, 2, size, size)
    blind = np.hstack(unsupported)
    blind = linalg.orth(blind, _LEAST_LEFT**0.5) if blind.size else blind
    return moves, ByLeverage(probes, count, blind, expected + pooled, mixtures, overflow, pooled / np.sqrt(effective))


def _by_series(leverages: Leverages, clusters: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """U + B U + B^2 U + ..., for all these clusters at once. Each term is one pass, and most tables need one."""
    term = np.zeros_like(scores)
    total = term[clusters] = scores[clusters]
    for _ in range(_MOST_TERMS):
        if not (before := np.linalg.norm(term)):
            return total
        term = leverages.times(term)
        total = total + term[clusters]
        if np.linalg.norm(term) ** 2 / before <= _SERIES_ERROR * np.linalg.norm(total):
            return total
    raise ConvergenceError("The jackknife's estimates without each cluster did not settle. Pass covariance='sandwich'.")
