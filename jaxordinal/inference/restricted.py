"""The likelihood with some of the user's parameters held: profile intervals and likelihood ratios.

A stiff quadratic penalty pulls them to a target. Wherever it leaves them, the other parameters
are at their best, so the point lies exactly on the profile.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxordinal.errors import ConvergenceError, DataError
from jaxordinal.fitting.by_gradients import Carried, quickest
from jaxordinal.fitting.search import Search
from jaxordinal.inference.optimum import Optimum
from jaxordinal.model.scaling import directional_derivatives
from jaxordinal.optim.information import Evaluation
from jaxordinal.optim.loops import Minimum

Measure = Callable[[np.ndarray], np.ndarray]
"""An analytic function from internal parameters (..., size) to quantities (..., m) whose errors are about 1."""

_STIFFNESS = 1e3  # In units of the estimates' own information.
_WIDENINGS = 14  # Each by 1.6, which reaches 450 times as far as Wald's interval.
_MOST_PULLS = 40
_SECANT_STEPS = 40
_NEAR = 1e-5  # In standard errors, and as a share of a deviance.


class Restricted:
    """Refits of one problem, each under a restriction on `Parameters.flat()`."""

    def __init__(self, search: Search, optimum: Optimum) -> None:
        search = search.with_model(quickest(search.task))
        self._search, self._optimum, model = search, optimum, search.model
        self._band = model.cutpoints if model.banded else 0
        self._directions = np.eye(model.size, model.size - model.band_size, -model.band_size)
        self._start = optimum.warm_start(search.task)
        self._modes: Any = None  # Each refit starts from the modes of the last.
        self._least, self._guide = -optimum.loglik, None
        if model.jeffreys:
            self._least = float(search.objective(optimum.internal)[0].value)
        if model.differenced:  # The fit's own log-likelihood may have had more probes.
            evaluation, self._modes = search.objective.by_differences(optimum.internal, None, None)
            self._least, self._guide = float(evaluation.value), evaluation.information

    def likelihood_ratio(self, rows: np.ndarray, target: np.ndarray, *, at_mean_scale: bool) -> float:
        """Twice the log-likelihood lost under rows @ parameters = target, whose estimates have variance 1.

        This is the method of multipliers: the aim moves by each miss. A high-leverage row can make the
        likelihood far steeper at the target than at the estimates, so the pull stiffens until it gains.
        """
        measure, start = self._linear(rows, at_mean_scale=at_mean_scale), self._start
        stiffness, force, last_miss = _STIFFNESS, np.zeros_like(target), np.inf
        for _ in range(_MOST_PULLS):
            start, deviance = self._pull(measure, target + force / stiffness, start, stiffness)
            miss = target - measure(start)
            force = force + stiffness * miss
            # The force is the profile's slope. It covers the rest of the way, unless a cliff lies between.
            deviance += 2 * force @ miss
            if np.abs(miss).max() < _NEAR and self._deviance_at(measure, target, start) - deviance < _NEAR * (
                1 + deviance
            ):
                return max(deviance, 0.0)
            stiffness *= 1 if np.abs(miss).max() < last_miss / 4 else 10
            last_miss = np.abs(miss).max()
        raise ConvergenceError("The hypothesis could not be imposed: no valid model may satisfy it.")

    def interval(self, position: int, level: float) -> tuple[float, float]:
        """Where the signed root of the deviance reaches its critical values. An end never reached is infinite."""
        centred, model = self._optimum.at_mean_scale(), self._search.model
        flat, power = centred.parameters.flat(), centred.parameters.unit_powers()[position]
        (error,), reference = centred.covariance.errors(np.eye(1, len(flat), position))
        critical, variance = reference.ratio_critical(level), power == 2
        if variance:  # On the boundary its error is 0, so a tenth of a unit effect's variance stands in.
            unit = self._search.scaling.to_user(model.unpack(model.start(np.zeros(model.cutpoints)))).flat()
            error = error if flat[position] > 1e-3 * unit[position] else 0.4 * unit[position]
        if not np.isfinite(error + critical):
            return np.nan, np.nan
        measure = self._linear(np.eye(1, len(flat), position) / error, at_mean_scale=True)

        def end(side: int) -> float:
            found, params = self._end(measure, flat[position] / error, self._start, side, critical, variance=variance)
            if power and self._optimum.scale_means.any() and 0 < abs(found) < np.inf:
                return error * self._end_in_user_units(measure, params, power, side, critical)
            return error * found

        return end(-1), end(1)

    def _end_in_user_units(self, centred: Measure, params: np.ndarray, power: int, side: int, critical: float) -> float:
        """The end for a parameter times the unit's power, from the `params` at the end for the parameter alone.

        Both ends have the same sign. The unit may be uncertain by many orders, so this one is sought in logs.
        """
        sign, search = np.sign(centred(params)[0]), self._search
        # A point a little inside the interval, which has that sign too.
        inside = centred(params)[0] - side * min(abs(centred(params)[0]) / 2, critical / 2)
        params = self._pull(centred, np.array([inside]), params)[0]

        def log_size(params: np.ndarray) -> np.ndarray:
            with np.errstate(invalid="ignore"):  # The line search refuses a point of the other sign.
                return (
                    np.log(sign * centred(params))
                    + power * search.scaling.log_unit(search.model.unpack(params))[..., None]
                )

        is_scale = self._optimum.parameters.unit_powers() == 0
        unit_error = np.linalg.norm(self._optimum.scale_means @ self._optimum.covariance.root[is_scale])
        error = np.hypot(1 / max(abs(inside), 1), power * unit_error)
        centre = log_size(params)[0] / error
        found, _ = self._end(
            lambda at: log_size(at) / error, centre, params, int(side * sign), critical, variance=False
        )
        with np.errstate(over="ignore"):
            return float(sign * np.exp(error * found))

    def _end(
        self, measure: Measure, centre: float, start: np.ndarray, side: int, critical: float, *, variance: bool
    ) -> tuple[float, np.ndarray]:
        """One end of a measure's interval, and the parameters there. At `start` it is `centre`, inside the interval."""
        from scipy.optimize import brentq  # Slow to import, and seldom needed.

        solved = {centre: start}

        @cache
        def profile(aim: float) -> tuple[np.ndarray, float]:
            if aim == centre:
                return start, -critical
            nearest = min(solved, key=lambda other: abs(other - aim))
            params, deviance = self._pull(measure, np.array([aim]), solved[nearest])
            if not variance:  # A variance that was pulled to 0 could not leave it.
                solved[aim] = params
            return params, np.sqrt(deviance) - critical

        inner, floor = centre, -1.0 if variance else -np.inf
        for widening in range(_WIDENINGS):
            outer = max(centre + side * critical * 1.05 * 1.6**widening, floor)
            if profile(outer)[1] > 0:
                params = profile(brentq(lambda aim: profile(aim)[1], inner, outer, xtol=1e-6))[0]
                return measure(params)[0], params
            if outer == floor:
                return 0.0, start
            inner = outer
        return side * np.inf, start

    def _descended(self, pulled: Callable[..., tuple[Evaluation, Any]], start: np.ndarray) -> Minimum:
        """`pulled(objective, params, warm)` adds the restriction to any form of the objective."""
        search = self._search
        if search.model.differenced:
            warm, has_exact = Carried.first(self._modes, self._guide, start), search.model.by_gradients
            max_steps = _SECANT_STEPS if has_exact else search.task.max_steps
            minimum = search.descend(start, warm, evaluate=partial(pulled, search.carrying()), max_steps=max_steps)
            if minimum.converged or not has_exact:
                self._modes = minimum.warm.secant.warm
                return minimum
            self._search = search = search.with_exact_hessian()
            self._modes = None
        minimum = search.descend(start, self._modes, evaluate=partial(pulled, search.objective))
        self._modes = minimum.warm
        return minimum

    def _deviance_at(self, measure: Measure, target: np.ndarray, params: np.ndarray) -> float:
        """At the point next to `params` where the measure is on its target. It bounds the profile from above."""
        slope = directional_derivatives(measure, params, self._directions)
        point = params + self._directions @ np.linalg.lstsq(slope, target - measure(params))[0]
        return 2 * (float(self._search.objective.value_and_gradient(point, self._modes)[0][0]) - self._least)

    def _linear(self, rows: np.ndarray, *, at_mean_scale: bool) -> Measure:
        model, scaling = self._search.model, replace(self._search.scaling, at_mean_scale=at_mean_scale)
        if rows[:, : self._band].any():
            raise DataError(f"With {model.cutpoints + 1:,} levels, only slopes can be profiled, not thresholds.")
        return lambda params: scaling.to_user(model.unpack(params)).flat() @ rows.T

    def _pull(
        self, measure: Measure, aim: np.ndarray, start: np.ndarray, stiffness: float = _STIFFNESS
    ) -> tuple[np.ndarray, float]:
        """The parameters, and the deviance."""
        model = self._search.model

        def jacobian(params: np.ndarray) -> np.ndarray:
            return directional_derivatives(measure, params, self._directions)

        def pulled(objective: Any, params: np.ndarray, modes: Any) -> tuple[Evaluation, Any]:
            params = np.asarray(params)
            evaluation, modes = objective(params, modes)
            value, gradient, information = jax.tree.map(np.asarray, evaluation)
            miss, slope = measure(params) - aim, jacobian(params)
            bend = slope.T @ slope
            if model.scale or model.random:  # Only these are curved, and this term changes only the speed.
                bend += np.array([miss @ (jacobian(params + 1e-6 * e) - slope) for e in self._directions.T]) / 1e-6
            dense = information.dense + stiffness * (bend + bend.T) / 2
            gradient = gradient + stiffness * self._directions @ (miss @ slope)
            return Evaluation(value + stiffness * miss @ miss / 2, gradient, information._replace(dense=dense)), modes

        minimum = self._descended(pulled, start)
        if not (minimum.converged or minimum.state.idle_steps > 1):
            raise ConvergenceError("A restricted fit did not converge, so the profile is unknown. Use method='wald'.")
        least = float(minimum.state.value - minimum.converged * minimum.state.decrement / 2)  # After the last step.
        value = least - stiffness * np.square(measure(minimum.params) - aim).sum() / 2
        return minimum.params, max(2 * (value - self._least), 0.0)
