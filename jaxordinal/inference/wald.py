"""Wald intervals and tests, and the delta method for variance components."""

import numpy as np
from scipy.special import ndtr, ndtri

from jaxordinal.errors import DataError


def check_level(level: float) -> None:
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise DataError(f"level={level!r} must be a probability between 0 and 1, such as 0.95.")


def interval(estimate: np.ndarray, error: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    check_level(level)
    reach = ndtri((1 + level) / 2) * error
    return estimate - reach, estimate + reach


def p_value(z: np.ndarray) -> np.ndarray:
    return 2 * ndtr(-np.abs(z))


def deviation(matrix: np.ndarray, covariance: np.ndarray, i: int, level: float) -> tuple[float, float, float]:
    """sqrt(G_ii) with its interval, on the log scale. `covariance` is that of G's entries, row by row."""
    variance, at = matrix[i, i], i * (len(matrix) + 1)
    if variance == 0:
        return 0.0, np.nan, np.nan
    with np.errstate(over="ignore"):
        lower, upper = np.exp(interval(np.log(variance) / 2, np.sqrt(covariance[at, at]) / variance / 2, level))
    return float(np.sqrt(variance)), lower, upper


def correlation(matrix: np.ndarray, covariance: np.ndarray, i: int, j: int, level: float) -> tuple[float, float, float]:
    """The correlation of effects i and j with its interval, on Fisher's scale."""
    product = matrix[i, i] * matrix[j, j]
    if product == 0:
        return np.nan, np.nan, np.nan
    value = matrix[i, j] / np.sqrt(product)
    if abs(value) > 1 - 1e-12:
        return float(np.sign(value)), np.nan, np.nan
    gradient = np.zeros_like(matrix)
    gradient[i, j], gradient[i, i], gradient[j, j] = (
        product**-0.5,
        -value / matrix[i, i] / 2,
        -value / matrix[j, j] / 2,
    )
    error = np.sqrt(gradient.ravel() @ covariance @ gradient.ravel()) / (1 - value**2)
    lower, upper = np.tanh(interval(np.arctanh(value), error, level))
    return float(value), lower, upper
