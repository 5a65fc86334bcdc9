"""The covariance of the estimates, in the user's parameters, with its degrees of freedom.

Every interval, test and effect reads it through `Covariance`. So a new kind is one function that
makes such a value from a solution, and `inference/optimum.py` chooses among them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.fitting.curvature import moved_by
from jaxordinal.fitting.solve import Solution
from jaxordinal.inference.band_covariance import BandCovariance
from jaxordinal.inference.freedom import Even, Freedom, Reference
from jaxordinal.model.model import Model


class Errors(NamedTuple):
    """The standard errors of some estimates, and what their ratios to those are referred to."""

    se: np.ndarray
    reference: Reference

    def margin(self, level: float) -> np.ndarray:
        """How far a Wald interval reaches to each side."""
        return self.reference.critical(level) * self.se


@dataclass(frozen=True)
class Covariance:
    """root @ root.T, plus a `band` in the leading block if there is one.

    A parameter that the information leaves loose has NaN in its row of `root`.
    """

    root: np.ndarray
    band: BandCovariance | None = None
    freedom: Freedom = Even()  # noqa: RUF009

    @property
    def directions(self) -> np.ndarray:
        """(parameters, k). A quantity's changes along these give its errors, apart from those of any band."""
        return self.root if self.freedom.probes is None else np.hstack([self.root, self.freedom.probes])

    def variances(self) -> np.ndarray:
        variances = np.square(self.root).sum(1)
        if self.band is not None:
            variances[: len(self.band)] += self.band.variances
        probes = self.freedom.probes
        return variances if probes is None else np.where(self.freedom.supports(probes), variances, np.nan)

    def errors(self, rows: np.ndarray | None = None) -> Errors:
        """Of rows @ parameters, or of every parameter."""
        if rows is None:
            banded = np.zeros(0) if self.band is None else self.band.variances
            return self.errors_from(self.directions, np.pad(banded, (0, len(self.root) - len(banded))))
        used = np.flatnonzero(rows.any(0))
        directions = self.directions[used]
        loose = used[np.isnan(directions).any(1)]
        changes = rows[:, used] @ np.nan_to_num(directions)
        changes[rows[:, loose].any(1)] = np.nan
        return self.errors_from(changes, 0 if self.band is None else self.band.variances_of(rows[:, : len(self.band)]))

    def errors_from(self, changes: np.ndarray, banded: Any = 0) -> Errors:
        """From changes (..., k) along `directions`, and the variances that the band gives the same quantities."""
        along_root, loadings = np.split(changes, [self.root.shape[1]], axis=-1)
        variances = np.abs(np.einsum("...k,...k->...", along_root, along_root) + banded)
        reference = self.freedom.reference(loadings, variances)
        return Errors(np.sqrt(np.where(self.freedom.supports(loadings), variances, np.nan)), reference)

    def loadings(self, rows: np.ndarray) -> np.ndarray:
        """Of rows @ parameters, for the `freedom`."""
        return rows[:, :0] if self.freedom.probes is None else rows @ self.freedom.probes

    def check_complete(self) -> None:
        if np.isnan(self.root).any():
            raise DataError(
                "Some parameters have no standard error, as under jo.ElasticNet, so nothing that depends on them has "
                "one. Use predict for the estimates, and jo.bootstrap for their spread."
            )

    def between(self, positions: np.ndarray) -> np.ndarray:
        """The covariance matrix of the parameters at these positions, whether or not the clusters support them."""
        matrix = self.root[positions] @ self.root[positions].T
        if self.band is not None and (inside := np.flatnonzero(positions < len(self.band))).size:
            matrix[np.ix_(inside, inside)] += self.band.between(
                1.0 * (positions[inside, None] == np.arange(len(self.band)))
            )
        return matrix

    def moved(self, change: Callable[[np.ndarray], np.ndarray], unit: float) -> "Covariance":
        """For other parameters. `change` maps directions linearly, and multiplies the band's thresholds by `unit`."""
        freedom = self.freedom
        # Products round by their operands' layout, and a saved fit must give the very same numbers.
        if freedom.probes is not None:
            freedom = replace(freedom, probes=np.ascontiguousarray(change(freedom.probes)))
        return Covariance(
            np.ascontiguousarray(change(self.root)), None if self.band is None else self.band.times(unit), freedom
        )


def internal_covariance(solution: Solution) -> Covariance:
    """The inverse of the observed information, in the internal parameters."""
    band = solution.curvature.band
    return Covariance(solution.curvature.root, None if band is None else BandCovariance.of(band))


def in_user_units(model: Model, solution: Solution, internal: Covariance) -> Covariance:
    """J V J', where J is the Jacobian of the user's parameters. One that a flat direction moves has no error."""
    params, curvature, scaling = solution.minimum.params, solution.curvature, solution.scaling
    unit = 1.0 if internal.band is None else scaling.jacobian(model, params, np.eye(model.size, 1))[0, 0]
    covariance = internal.moved(lambda directions: scaling.jacobian(model, params, directions), unit)
    if not curvature.firm.all():
        covariance.root[moved_by(model, scaling, params, curvature.flat)] = np.nan
    return covariance
