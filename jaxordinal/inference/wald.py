"""Wald intervals and tests, and the delta method for variance components.

`clusters` is the number G of independent units behind a sandwich, or None. A sandwich from few
units is noisy and too small, so its statistics are referred to Hotelling's distribution.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc, ndtri, stdtrit

from jaxordinal.errors import DataError


class Test(NamedTuple):
    statistic: float
    df: float
    p_value: float


NOTHING_TO_TEST = Test(np.nan, 0, np.nan)  # As for a term whose columns are all aliased.


def check_level(level: float) -> None:
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise DataError(f"level={level!r} must be a probability between 0 and 1, such as 0.95.")


def critical(level: float, clusters: float | None) -> float:
    """How many standard errors an interval reaches to each side."""
    check_level(level)
    if clusters is None:
        return float(ndtri((1 + level) / 2))
    return float(stdtrit(clusters - 1, (1 + level) / 2) * np.sqrt(clusters / (clusters - 1)))


def p_value(statistic: np.ndarray | float, df: int, clusters: float | None) -> np.ndarray:
    """Of a Wald or likelihood-ratio statistic."""
    if clusters is None:
        return chdtrc(df, statistic)
    check_enough_clusters(df, clusters)
    return fdtrc(df, clusters - df, statistic * (clusters - df) / (df * clusters))


def chi_squared_test(statistic: float, df: int) -> Test:
    """Of a likelihood ratio, which rounding can leave just below 0."""
    return Test(max(statistic, 0), df, float(chdtrc(df, max(statistic, 0)))) if df else NOTHING_TO_TEST


def check_enough_clusters(df: int, clusters: float | None) -> None:
    if clusters is not None and clusters <= df:
        raise DataError(
            f"A joint test of {df} restrictions needs more than {df} clusters, but there are {clusters:g}: "
            "their sandwich is singular. Test fewer terms at once."
        )


def independent_rows(covariance: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A matrix that takes estimates with this covariance to uncorrelated ones of variance 1.

    Redundant estimates drop out, as do those that the model fixes: their error is rounding beside `sizes`.
    """
    if np.isnan(covariance).any():
        raise DataError("The test involves a parameter that has no standard error.")
    errors = np.sqrt(np.abs(np.diag(covariance)))
    scales = np.where(errors > 1e-7 * sizes, 1 / np.where(errors > 0, errors, 1), 0)
    values, vectors = np.linalg.eigh(covariance * scales * scales[:, None])
    kept = values > 1e-11
    if not kept.any():
        raise DataError("The model itself fixes this contrast, so there is nothing to test.")
    return (vectors[:, kept] / np.sqrt(values[kept])).T * scales


def joint_test(estimate: np.ndarray, covariance: np.ndarray, clusters: float | None) -> Test:
    """For standardised estimates, whose variance under the model is not far below 1."""
    if not len(estimate):
        return NOTHING_TO_TEST
    check_enough_clusters(len(estimate), clusters)
    if clusters is not None and not np.linalg.eigvalsh(covariance)[0] > 1e-9:
        raise DataError(
            "The sandwich is singular for this test, as when a term gives clusters their own slopes: "
            "the clusters hold no replication of it. Use a random term instead."
        )
    statistic = float(estimate @ np.linalg.solve(covariance, estimate))
    return Test(statistic, len(estimate), float(p_value(statistic, len(estimate), clusters)))


def deviation(matrix: np.ndarray, covariance: np.ndarray, i: int, critical: float) -> tuple[float, float, float]:
    """sqrt(G_ii) with its interval, on the log scale. `covariance` is that of G's entries, row by row."""
    variance, at = matrix[i, i], i * (len(matrix) + 1)
    if variance == 0:
        return 0.0, np.nan, np.nan
    with np.errstate(over="ignore"):
        value, factor = np.sqrt(variance), np.exp(critical * np.sqrt(covariance[at, at]) / variance / 2)
    return value, value / factor, value * factor


def correlation(
    matrix: np.ndarray, covariance: np.ndarray, i: int, j: int, critical: float
) -> tuple[float, float, float]:
    """The correlation of effects i and j with its interval, on Fisher's scale."""
    product = matrix[i, i] * matrix[j, j]
    if product == 0:
        return np.nan, np.nan, np.nan
    value = matrix[i, j] / np.sqrt(product)
    if abs(value) > 1 - 1e-12:
        return float(np.sign(value)), np.nan, np.nan
    gradient = np.zeros_like(matrix)
    gradient[i, j] = product**-0.5
    gradient[[i, j], [i, j]] = -value / matrix[[i, j], [i, j]] / 2
    step = critical * np.sqrt(gradient.ravel() @ covariance @ gradient.ravel()) / (1 - value**2)
    return float(value), np.tanh(np.arctanh(value) - step), np.tanh(np.arctanh(value) + step)
