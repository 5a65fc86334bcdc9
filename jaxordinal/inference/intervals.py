"""Wald intervals and statistics that do not depend on where a scale column has its origin.

With scale terms, a slope is its value at the mean scale times the unit exp(m'gamma). The unit is
very uncertain when m is far from 0, and so is the slope, but not its sign. So the normal
approximation is applied to the two factors, and not to their product.
"""

from typing import NamedTuple

import numpy as np

from jaxordinal.inference.optimum import Optimum

_ANGLES, _ZOOMS = 17, 6


class Estimates(NamedTuple):
    """Linear combinations of the parameters. `z` and `p_value` are for the hypothesis that each is 0."""

    estimate: np.ndarray
    se: np.ndarray
    df: np.ndarray
    z: np.ndarray
    p_value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def wald_estimates(optimum: Optimum, level: float, rows: np.ndarray | None = None) -> Estimates:
    """Of `rows @ Parameters.flat()`, or of every parameter."""

    def combined(values: np.ndarray) -> np.ndarray:
        return values if rows is None else rows @ values

    def as_they_stand(fit: Optimum) -> tuple[Estimates, np.ndarray]:
        estimate, (se, reference) = combined(fit.parameters.flat()), fit.covariance.errors(rows)
        z, critical, df = estimate / se, reference.critical(level), np.broadcast_to(reference.df, se.shape)
        return Estimates(
            estimate, se, df, z, reference.p_value(z), estimate - critical * se, estimate + critical * se
        ), critical

    with np.errstate(divide="ignore", invalid="ignore"):
        plain, _ = as_they_stand(optimum)
        if not optimum.scale_means.any():
            return plain
        powers, centred = optimum.parameters.unit_powers(), optimum.at_mean_scale()
        at_mean, critical = as_they_stand(centred)
        value, error = at_mean.estimate, at_mean.se
        unit_root = optimum.scale_means @ centred.covariance.root[powers == 0]
        unit_error = np.linalg.norm(unit_root)
        correlation = np.clip(combined(centred.covariance.root @ unit_root) / error / unit_error, -1, 1)
        lower, upper = (
            side
            * np.exp(optimum.log_unit)
            * _largest(side * value, critical * error, critical * unit_error, side * correlation)
            for side in (-1, 1)
        )
        in_units = powers == 1 if rows is None else ~rows[:, powers != 1].any(1)
        return Estimates(*plain[:2], *np.where(in_units, at_mean._replace(lower=lower, upper=upper)[2:], plain[2:]))


def _largest(value: np.ndarray, critical: np.ndarray, unit_margin: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """The largest value times exp(change of the log unit), on the confidence ellipse of the two.

    It is 0 just when the value is `reach` below 0, so the interval agrees with the test.
    """
    tilt, centre, width = np.arccos(correlation), np.zeros_like(value), np.pi
    # The ends of the value's own interval are among the first angles tried, which fixes the sign.
    for _ in range(_ZOOMS):
        angles = centre + width * np.linspace(-1, 1, _ANGLES)[:, None]
        with np.errstate(over="ignore"):
            products = (value + critical * np.cos(angles)) * np.exp(unit_margin * np.cos(angles - tilt))
        centre, width = np.take_along_axis(angles, products.argmax(0)[None], 0)[0], 2 * width / (_ANGLES - 1)
    return products.max(0)
