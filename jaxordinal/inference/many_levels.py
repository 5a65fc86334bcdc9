"""Predictions of a cumulative model with many levels and shared slopes, at a cost that follows rows plus levels.

Two facts spare the table of every row's every level. A cumulative probability needs only its own threshold.
And where rows differ only in their location, a sum over the levels is a smooth function of that one number,
which is found on a grid and interpolated.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from jaxordinal.inference import delta
from jaxordinal.inference.covariance import Covariance
from jaxordinal.inference.prediction import Latent
from jaxordinal.model.model import MANY_CUTPOINTS
from jaxordinal.sources.problem import Design, Grouping, stacked

# Lagrange's polynomial through 8 nodes this far apart is right to 1e-12 for the logit link, and 1e-8 for cauchit.
_SPACING, _STENCIL = 1 / 16, np.arange(-3, 5)


def has_many_levels(latent: Latent) -> bool:
    parameters = latent.parameters
    return latent.family == "cumulative" and not parameters.varying.size and len(parameters.thresholds) > MANY_CUTPOINTS


def cumulative_at(latent: Latent, cuts: np.ndarray, covariance: Covariance | None, level: float) -> np.ndarray:
    """(1, rows, 2): each row's probabilities below and above its own cutpoint. A covariance adds their bounds."""
    parameters, design = latent.parameters, latent.design
    offset = (0 if design.offset is None else design.offset) - parameters.thresholds[cuts]
    single = parameters._replace(thresholds=np.zeros(1), varying=np.zeros((0, 1)))
    binary = replace(latent, parameters=single, design=replace(design, offset=offset))
    if covariance is None:
        return np.concatenate([np.zeros((0, 2)), *binary.summaries(lambda _, probs: probs)])[None]
    count = len(parameters.thresholds)
    directions = delta.directions_of(covariance, count)
    of_others = np.vstack([np.eye(1, directions.shape[1], directions.shape[1] - 1), directions[count:]])

    def bounded(rows: slice, probs: np.ndarray, changes: np.ndarray) -> np.ndarray:
        slope = changes[:, 0, -1]
        banded = 0 if covariance.band is None else slope**2 * covariance.band.variances[cuts[rows]]
        errors = covariance.errors_from(changes[:, 0, :-1] + slope[:, None] * directions[cuts[rows], :-1], banded)
        return np.stack([probs, *delta.bounded_interval(probs, probs[:, ::-1], errors.margin(level)[:, None])])

    return np.concatenate([np.zeros((3, 0, 2)), *delta.probability_changes(binary, of_others, bounded)], axis=1)


def first_reaching(latent: Latent, share: float, covariance: Covariance | None, level: float, line: int) -> np.ndarray:
    """For each row, the lowest level at which a `line` of `cumulative_at` reaches a share, by bisection."""
    count = len(latent.parameters.thresholds)
    low, high = np.zeros(latent.design.n_rows, int), np.full(latent.design.n_rows, count)
    unknown = np.zeros(len(low), bool)
    while (searching := low < high).any():
        middle = np.minimum((low + high) // 2, count - 1)
        values = cumulative_at(latent, middle, covariance, level)[line, :, 0]
        reached, unknown = values >= share, unknown | np.isnan(values)
        low, high = np.where(searching & ~reached, middle + 1, low), np.where(searching & reached, middle, high)
    return np.where(unknown, np.nan, low)


def means(latent: Latent, scores: np.ndarray) -> np.ndarray:
    grid = LocationGrid.of(latent)
    found = np.concatenate([np.zeros(0), *(grid.nodes if grid else latent).summaries(lambda _, probs: probs @ scores)])
    return grid.weights @ found if grid else found


def mean_margins(latent: Latent, scores: np.ndarray, covariance: Covariance, level: float) -> np.ndarray:
    """How far each row's Wald interval for its mean reaches to each side."""
    directions, count = delta.directions_of(covariance, len(scores) - 1)[:, :-1], len(scores) - 1
    scores, width = scores - np.median(scores), directions.shape[1]
    if not has_many_levels(latent):
        changes = delta.probability_changes(latent, directions, lambda _, __, changes: scores @ changes)
        return covariance.errors_from(np.concatenate([np.zeros((0, width)), *changes])).margin(level)

    def of_slab(_: slice, __: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """The changes along the directions' thresholds, the band's variance, and the elementary changes."""
        slopes = -delta.threshold_slopes(changes) * np.diff(scores)
        banded = np.zeros(len(slopes)) if covariance.band is None else covariance.band.variances_of(slopes)
        return np.column_stack([slopes @ directions[:count], banded, scores @ changes])

    grid = LocationGrid.of(latent)
    rows = grid.nodes if grid else latent
    elementary = _elementary(rows)
    parts = delta.probability_changes(rows, elementary, of_slab)
    found = np.concatenate([np.zeros((0, width + 1 + elementary.shape[1])), *parts])
    of_thresholds, banded, others = np.split(grid.weights @ found if grid else found, [width, width + 1], axis=1)
    if grid:
        others = np.hstack([-others[:, -1:] * grid.columns, others])
    return covariance.errors_from(of_thresholds + others[:, :-1] @ directions[count:], banded[:, 0]).margin(level)


def weighted_sum(latent: Latent, weights: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """As `delta.weighted_sum`, for a model with any number of levels."""
    if not has_many_levels(latent):
        return delta.weighted_sum(latent, weights, directions)
    grid, count = LocationGrid.of(latent), len(latent.parameters.thresholds)
    rows, of_rows = (grid.nodes, weights @ grid.weights) if grid else (latent, weights)
    moves = grid.weights.T @ (weights[:, None] * grid.columns) if grid else np.zeros((len(weights), 0))

    def of_slab(some: slice, probs: np.ndarray, changes: np.ndarray) -> np.ndarray:
        of_slopes = -changes[..., -1].T @ moves[some]
        return np.column_stack([of_rows[some] @ probs, of_slopes, np.einsum("n,nlk->lk", of_rows[some], changes)])

    total = np.sum(delta.probability_changes(rows, _elementary(rows), of_slab, summed=True), axis=0)
    of_thresholds = np.diff(delta.threshold_slopes(total)[:, None] * directions[:count], axis=0, prepend=0, append=0)
    return np.column_stack([total[:, 0], of_thresholds + total[:, 1:-1] @ directions[count:]])


def _elementary(latent: Latent) -> np.ndarray:
    """A direction for each parameter but the thresholds, and then their common shift. All others follow from these."""
    size, count = latent.parameters.flat().size, len(latent.parameters.thresholds)
    return np.column_stack([np.eye(size, size - count, -count), np.arange(size) < count])


@dataclass(frozen=True)
class LocationGrid:
    """Rows that stand in for many more. They have no columns, and their offset is their location.

    Attributes:
        columns: (rows, p), the rows' own. To move a row's location is to shift every threshold the other way.
        weights: (rows, nodes), sparse. It interpolates values at the nodes to the rows.
    """

    columns: np.ndarray
    nodes: Latent
    weights: Any

    @classmethod
    def of(cls, latent: Latent) -> "LocationGrid | None":
        """None unless the rows differ only in their location, and are far more than the nodes."""
        design, parameters = latent.design, latent.parameters
        if not has_many_levels(latent) or design.scale or design.n_rows < 2 * len(_STENCIL):
            return None
        x = stacked(design.shared, design.n_rows).T
        location = x @ parameters.shared + (0 if design.offset is None else design.offset)
        unknown = []
        for grouping, known in zip(design.groupings, latent.effects, strict=False):
            z, seen = np.column_stack(grouping.columns), grouping.index < len(known)
            location[seen] += (z[seen] * known[grouping.index[seen]]).sum(1)
            unknown.append(np.where(seen[:, None], 0, z))
        if any((z != z[0]).any() for z in unknown) or not (abs(location) < 1e9).all():
            return None

        cell, inside = np.divmod(location / _SPACING, 1)
        cells, cell = np.unique(cell, return_inverse=True)
        places = np.unique(cells[:, None] + _STENCIL)
        if 2 * len(places) > design.n_rows:
            return None
        others = [np.delete(_STENCIL, at) for at in range(len(_STENCIL))]
        lagrange = [
            ((inside - rest[:, None]) / (node - rest[:, None])).prod(0)
            for node, rest in zip(_STENCIL, others, strict=True)
        ]
        columns = np.searchsorted(places, cells[:, None] + _STENCIL)[cell]
        entries = np.column_stack(lagrange).ravel(), columns.ravel(), len(_STENCIL) * np.arange(design.n_rows + 1)

        count = len(places)
        groupings = [Grouping(np.zeros(count, int), 1, [list(np.outer(z[0], np.ones(count)))]) for z in unknown]
        nodes = replace(
            latent,
            parameters=parameters._replace(shared=np.zeros(0)),
            design=Design(count, offset=places * _SPACING, groupings=groupings),
            effects=[known[:0] for known in latent.effects],
        )
        return cls(x, nodes, sparse.csr_array(entries, (design.n_rows, count)))
