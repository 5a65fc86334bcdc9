"""The likelihood with some of the user's parameters held: profile intervals and likelihood ratios.

A stiff quadratic penalty pulls them to a target. Wherever it leaves them, the other parameters
are at their best, so the point lies exactly on the profile.
"""

from functools import cache

import numpy as np

from jaxordinal.errors import ConvergenceError, DataError
from jaxordinal.estimation.curvature import user_jacobian
from jaxordinal.estimation.optimum import Optimum
from jaxordinal.estimation.search import Search
from jaxordinal.optim.information import Evaluation

_STIFFNESS = 1e3  # in units of the estimates' own information
_WIDENINGS = 14


class Restricted:
    """Refits of one problem, each under a restriction on `Parameters.flat()`."""

    def __init__(self, search: Search, optimum: Optimum) -> None:
        self._search, self._optimum, layout = search, optimum, search.layout
        self._band = layout.banded * layout.cutpoints
        self._directions = np.eye(layout.size, layout.size - self._band, -self._band)
        # A root of exactly 0 is stationary under any pull on its variance.
        self._start = search.padded(optimum.internal)
        roots = self._start[layout.slices[2].stop :]
        roots[np.abs(roots) < 1e-3] = 0.1

    def likelihood_ratio(self, rows: np.ndarray, target: np.ndarray) -> float:
        """Twice the log-likelihood lost under rows @ parameters = target. The rows' estimates have variance 1."""
        aim, start = target, self._start
        for _ in range(20):
            start, reached, deviance = self._pull(rows, aim, start)
            if np.abs(reached - target).max() < 1e-5:  # the pull is the profile's slope, which covers the rest
                return max(deviance + 2 * _STIFFNESS * (aim - reached) @ (target - reached), 0.0)
            aim = aim + target - reached
        raise ConvergenceError("The hypothesis could not be imposed: no valid model may satisfy it.")

    def interval(self, position: int, reach: float, *, variance: bool) -> tuple[float, float]:
        """Where the signed root of the deviance is -reach and +reach. An end that is never reached is infinite."""
        from scipy.optimize import brentq  # slow to import, and seldom needed

        flat, layout = self._optimum.parameters.flat(), self._search.layout
        error = np.sqrt(self._optimum.covariance.variances()[position])
        if variance:  # on the boundary its error is 0, so a tenth of a unit effect's variance stands in
            unit = self._search.scaling.to_user(layout.unpack(layout.start(np.zeros(layout.cutpoints)))).flat()
            error = error if flat[position] > 1e-3 * unit[position] else 0.4 * unit[position]
        if not np.isfinite(error):
            return np.nan, np.nan
        row, centre = np.eye(1, len(flat), position) / error, flat[position] / error

        solved = {centre: self._start}

        @cache
        def profile(aim: float) -> tuple[float, float]:
            if aim == centre:
                return centre, -reach
            nearest = min(solved, key=lambda other: abs(other - aim))
            params, reached, deviance = self._pull(row, np.array([aim]), solved[nearest])
            if not variance:  # a variance that was pulled to 0 could not leave it
                solved[aim] = params
            return reached[0], np.sqrt(deviance) - reach

        def end(side: int) -> float:
            inner, floor = centre, -1.0 if variance else -np.inf
            for widening in range(_WIDENINGS):
                outer = max(centre + side * reach * 1.05 * 1.6**widening, floor)
                if profile(outer)[1] > 0:
                    return error * profile(brentq(lambda aim: profile(aim)[1], inner, outer, xtol=1e-6))[0]
                if outer == floor:
                    return 0.0
                inner = outer
            return side * np.inf

        return end(-1), end(1)

    def _pull(self, rows: np.ndarray, aim: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The parameters, the values that `rows` reach, and the deviance."""
        search, layout = self._search, self._search.layout
        if rows[:, : self._band].any():
            raise DataError(f"With {layout.cutpoints + 1:,} levels, only slopes can be profiled, not thresholds.")

        def reached(params: np.ndarray) -> np.ndarray:
            return rows @ search.scaling.to_user(layout.unpack(params)).flat()

        def jacobian(params: np.ndarray) -> np.ndarray:
            return rows @ user_jacobian(layout, search.scaling, params, self._directions)

        def evaluate(params: np.ndarray) -> Evaluation:
            params = np.asarray(params)
            value, gradient, information = search.objective.on_host(params)
            miss, slope = reached(params) - aim, jacobian(params)
            bend = slope.T @ slope
            if layout.scale or layout.random:  # only these are curved, and this term changes only the speed
                bend += np.array([miss @ (jacobian(params + 1e-6 * e) - slope) for e in self._directions.T]) / 1e-6
            dense = information.dense + _STIFFNESS * (bend + bend.T) / 2
            gradient = gradient + _STIFFNESS * self._directions @ (miss @ slope)
            return Evaluation(value + _STIFFNESS * miss @ miss / 2, gradient, information._replace(dense=dense))

        minimum = search.descend(start, evaluate)
        if not (minimum.converged or minimum.state.flat > 1):
            raise ConvergenceError("A restricted fit did not converge, so the profile is unknown. Use method='wald'.")
        at = minimum.params
        value = float(minimum.state.value) - _STIFFNESS * np.square(reached(at) - aim).sum() / 2
        return at, reached(at), max(2 * (value + self._optimum.loglik), 0.0)
