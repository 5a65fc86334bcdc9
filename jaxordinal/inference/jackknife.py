"""The cluster jackknife, linearised so that it needs no refit (MacKinnon, Nielsen and Webb, arXiv 2406.00650).

Without cluster g, one Newton step moves the estimates by d_g = (H - H_g)^-1 U_g, where H_g and U_g are that
cluster's information and score. The covariance is (G - 1) / G times the sum of d_g d_g'. In coordinates where H
is 1, H_g is the cluster's *leverage* B_g, whose eigenvalues are its shares of the information.

Some parameters are eliminated first, and their part of a move is the sandwich's, H^-1 U_g. One kind is the variances
of random effects, on which a cluster can hold less than no information. The other is the gaps between thresholds, if
levels are many or one lies in a single cluster: without that cluster its gap only closes, but Newton's step runs on.
"""

from dataclasses import replace
from typing import Any, NamedTuple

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
_NEW = 1e-8  # The squared distance from some directions at which another adds to them.
_LOW_LEVERAGE = 0.02  # Clusters below it have 50 degrees of freedom or more, so their number need not be exact.
_HIGH_LEVERAGE = 0.5  # Above it, the series for (1 - B)^-1 may be too slow.
_MOST_KEPT, _KEPT_NUMBERS = 256, 2**19
_SERIES_ERROR, _MOST_TERMS = 1e-6, 200


class _Coordinates(NamedTuple):
    """Directions that are orthonormal under the information, of which the first `size` are jackknifed.

    Attributes:
        outside_band: (m, m), the projection that leaves out the part of a move that a band makes by itself.
    """

    directions: np.ndarray
    size: int
    outside_band: np.ndarray

    @property
    def probes(self) -> np.ndarray:
        return self.directions[:, : self.size]


def jackknife(search: Search, solution: Solution) -> Covariance:
    """In the internal parameters."""
    coordinates = _coordinates(search, solution)
    (directions, size, outside_band), probes = coordinates, coordinates.probes
    scores = Scores(search, solution.minimum.params, directions, solution.minimum.warm)
    leverages = leverages_of(scores, size)
    jackknifed, freedom = _moves(leverages, probes, _unsupported(search, solution, leverages, probes))

    moves, count = leverages.scores @ outside_band, len(jackknifed)
    moves[:, :size] += jackknifed - leverages.scores[:, :size]
    meat = Meat.of(moves, cut_scores(scores), np.full(count, 1 - 1 / count))
    return replace(sandwich(directions, internal_covariance(solution).band, meat), freedom=freedom)


def unsupported_directions(search: Search, solution: Solution, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `probes` and `unsupported` of `ByLeverage` alone, for the clusters of a mask."""
    probes = _coordinates(search, solution).probes
    leverages = leverages_of(Scores(search, solution.minimum.params, probes, solution.minimum.warm), probes.shape[1])
    return probes, _unsupported(search, solution, leverages, probes, drawn)


def _unsupported(
    search: Search, solution: Solution, leverages: Leverages, probes: np.ndarray, drawn: Any = True
) -> np.ndarray:
    """An orthonormal basis of the directions on which one cluster holds all that the rows say. A penalty is no row."""
    of_rows, penalty = np.eye(probes.shape[1]), search.objective.penalty
    if penalty is not None:
        of_rows = of_rows - penalty.evaluate(solution.minimum.params).information.between(probes, probes)
    values, vectors = np.linalg.eigh(of_rows)
    whitening = vectors[:, values > _LOW_LEVERAGE] / np.sqrt(values[values > _LOW_LEVERAGE])
    least = (1 - _LEAST_LEFT) * values[values > _LOW_LEVERAGE].min(initial=1)
    found = [np.zeros((len(of_rows), 0))]
    for leverage in leverages.matrices(np.flatnonzero((leverages.traces > least) & drawn)):
        shares, directions = np.linalg.eigh(whitening.T @ leverage @ whitening)
        found.append(whitening @ directions[:, shares > 1 - _LEAST_LEFT])
    blind = np.hstack(found)
    return linalg.orth(blind / np.linalg.norm(blind, axis=0), _LEAST_LEFT**0.5).copy() if blind.size else blind


def _coordinates(search: Search, solution: Solution) -> _Coordinates:
    """Whatever is eliminated, the jackknifed directions span each slope's own and a shift of all thresholds.

    A cluster that alone supports a slope holds all the information on some mixture of those.
    """
    model, information, root = search.model, solution.minimum.evaluation.information, solution.curvature.root
    n_roots = model.size - model.positions.roots.start
    wanted = root @ np.linalg.svd(root[model.positions.roots])[2][n_roots:].T if n_roots else root
    if model.sparse_cuts or (model.family.touches_two and _has_lone_level(search.task.rows)):
        of_scale = np.eye(model.size, model.scale, -model.positions.scale.start)
        own = np.hstack([model.along_location(np.eye(1 + model.varying + model.shared)), of_scale])
        # Along these others, each slope moves while the thresholds stay at their best.
        wanted = np.hstack([own, wanted @ (wanted.T @ own[:, 1:])])
    wanted = wanted / np.sqrt(np.abs(np.diag(information.between(wanted, wanted))) + np.finfo(float).tiny)

    directions = root
    if model.banded:
        rest = wanted - root @ information.between(root, wanted)
        values, vectors = np.linalg.eigh(information.between(rest, rest))
        directions = np.hstack([root, rest @ (vectors[:, values > _NEW] / np.sqrt(values[values > _NEW]))])
    rotation, lengths, _ = np.linalg.svd(information.between(directions, wanted))
    directions, size, of_root = directions @ rotation, int((lengths**2 > _NEW).sum()), rotation[: root.shape[1]]
    directions[model.positions.roots, :size] = 0  # Their rounding would pass for a variance's loadings.
    return _Coordinates(directions, size, of_root.T @ of_root)


def _has_lone_level(rows: Any) -> bool:
    """Whether some level is the whole response of rows of only one cluster, or of none."""

    def extreme_clusters(part: Any) -> np.ndarray:
        exact, ends = part.y == part.highest, np.full((2, part.n_categories), -np.inf)
        for end, sign in zip(ends, (-1.0, 1.0), strict=True):
            np.maximum.at(end, part.y[exact], sign * part.clusters[exact])
        return ends

    return bool((rows.reduce(extreme_clusters, np.maximum).sum(0) <= 0).any())


def _moves(leverages: Leverages, probes: np.ndarray, unsupported: np.ndarray) -> tuple[np.ndarray, ByLeverage]:
    """Each cluster's (1 - B)^-1 U, and the degrees of freedom."""
    size, traces = probes.shape[1], leverages.traces
    moves, order = leverages.scores[:, :size].copy(), np.argsort(-traces, kind="stable")
    n_kept = min(int((traces > _LOW_LEVERAGE).sum()), _MOST_KEPT, _KEPT_NUMBERS // size**2)
    high, low = np.split(order, [max(n_kept, int((traces > _HIGH_LEVERAGE).sum()))])

    kept: list[np.ndarray] = []
    expected, overflow, left = np.zeros((size, size)), np.zeros((size, size)), np.eye(size)
    for cluster, leverage in zip(high, leverages.matrices(high), strict=True):
        shares, vectors = np.linalg.eigh(leverage)
        alone = shares > 1 - _LEAST_LEFT
        gains = np.where(alone, 0, 1 / np.where(alone, 1, 1 - shares))
        moves[cluster] = vectors @ (gains * (moves[cluster] @ vectors))
        matrix = (vectors * (gains * shares)) @ vectors.T
        expected, left = expected + matrix, left - leverage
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
    return moves, ByLeverage(
        probes, count, unsupported, expected + pooled, mixtures, overflow, pooled / np.sqrt(effective)
    )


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
