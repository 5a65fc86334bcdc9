"""Joint Wald tests, and the delta method for variance components."""

from typing import NamedTuple

import numpy as np

from jaxordinal.errors import DataError, warn
from jaxordinal.inference.freedom import Freedom, Reference

_SINGULAR = 1e-12  # Of the model's variance. A score of 0 is known to about 1e-8.


class Test(NamedTuple):
    statistic: float
    df: float
    p_value: float


NOTHING_TO_TEST = Test(np.nan, 0, np.nan)  # As for a term whose columns are all aliased.


def likelihood_ratio_test(statistic: float, df: int, reference: Reference) -> Test:
    """Rounding can leave the ratio just below 0."""
    return Test(max(statistic, 0), df, reference.ratio_p_value(max(statistic, 0), df)) if df else NOTHING_TO_TEST


def check_enough_clusters(df: int, freedom: Freedom) -> None:
    if df > freedom.most_restrictions:
        raise DataError(
            f"A joint test of {df} restrictions needs more than {df} clusters, but there are "
            f"{freedom.most_restrictions + 1:g}, counting one fewer for each further stratum: "
            "their covariance is singular. Test fewer terms at once."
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


def joint_test(
    estimate: np.ndarray, covariance: np.ndarray, freedom: Freedom, loadings: np.ndarray, *, quiet: bool = False
) -> Test:
    """For estimates that are uncorrelated and of variance 1 under the model."""
    if not (count := len(estimate)):
        return NOTHING_TO_TEST
    values, vectors = np.linalg.eigh(np.nan_to_num(covariance))
    parts = np.square(estimate @ vectors) / np.maximum(values, _SINGULAR)
    reference = freedom.joint(vectors.T @ loadings, parts)
    if np.isnan(reference.df) or np.isnan(covariance).any():
        if not quiet:
            warn("A test is NaN, because too few clusters or groups bear on its slopes to show how much those vary.")
        return Test(np.nan, count, np.nan)
    if not values[0] > _SINGULAR * max(values[-1], 1):
        raise DataError(
            "The sandwich is singular for this test, as when a term gives clusters their own slopes: "
            "the clusters hold no replication of it. Test fewer slopes, or make that term random."
        )
    return Test(float(parts.sum()), count, reference.joint_p_value(parts.sum(), count))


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
