"""Keeping a constrained fit valid far from the data, where a slope's rounding error outweighs any threshold."""

from typing import Any

import numpy as np

from jaxordinal.fitting.constraints import RAY_MARGIN, ValidOn, gap_rounding, held_equal, inward, to_internal
from jaxordinal.model.scaling import Parameters, Scaling
from jaxordinal.optim.constrained import shortest_move

_TOLERATED = 1e-7  # Of the latent scale. Wider thresholds make up a smaller shortfall.
_MOST_ROUNDS = 60


def safe_far_out(parameters: Parameters, valid_on: ValidOn, scaling: Scaling, largest: Any, unit: float) -> Parameters:
    """Move the slopes inside the region's rays, and then by the least that clears its worst rows' rounding.

    Args:
        largest: each column's largest magnitude among the observed rows.
    """
    basis = to_internal(scaling, len(parameters.varying))
    centre, rays = scaling.location.centre[: len(basis)], valid_on.rays @ basis
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)

    def moved(parameters: Parameters, moves: np.ndarray) -> Parameters:
        """Each pair's gap rises by (1, -internal row) @ its move."""
        slopes = basis @ moves[:, 1:].T
        cuts = np.pad(np.cumsum(np.vstack([moves[:, 0] + centre @ slopes, slopes]), 1), ((0, 0), (1, 0)))
        cuts -= cuts.mean(1, keepdims=True)
        return parameters._replace(thresholds=parameters.thresholds + cuts[0], varying=parameters.varying + cuts[1:])

    is_near = (rays @ np.linalg.solve(basis, np.diff(parameters.varying)) > -RAY_MARGIN * unit).any(0)
    parameters = moved(parameters, unit * np.outer(is_near, np.append(0, inward(rays))))
    parameters = _with_equal_slopes(parameters, valid_on.rays)
    known: list[list[np.ndarray]] = [[] for _ in is_near]
    for _ in range(_MOST_ROUNDS):
        at_zero, differences = np.diff(parameters.thresholds), np.diff(parameters.varying)

        def lacking(rows: np.ndarray, pairs: Any) -> np.ndarray:
            gaps = at_zero[pairs] - (rows * differences.T[pairs]).sum(1)  # noqa: B023
            return gap_rounding(parameters, rows[None], largest, unit, np.float64)[0] - gaps  # noqa: B023

        worst, moves = valid_on.region(differences).sum(1), np.zeros((len(at_zero), 1 + len(basis)))
        for pair in np.flatnonzero(lacking(worst, slice(None)) > _TOLERATED * unit):
            known[pair].append(worst[pair])
            rows = np.array(known[pair])
            normals = np.block([[np.ones((len(rows), 1)), (centre - rows) @ basis], [0 * rays[:, :1], -rays]])
            needs = lacking(rows, [pair])
            moves[pair] = shortest_move(normals, np.append(np.maximum(2 * needs, needs), np.zeros(len(rays))))
        if not moves.any():
            break
        parameters = _with_equal_slopes(moved(parameters, moves), valid_on.rays)
    return parameters


def _with_equal_slopes(parameters: Parameters, rays: np.ndarray) -> Parameters:
    """To the last digit."""
    slopes = parameters.varying
    return parameters._replace(varying=np.where(held_equal(rays)[:, None], slopes.mean(1, keepdims=True), slopes))
