"""Rubin's rules for m imputations, with the degrees of freedom of Barnard and Rubin (Biometrika, 1999)."""

import numpy as np

from jaxordinal.inference.covariance import Errors
from jaxordinal.inference.freedom import Reference


def pooled(estimates: np.ndarray, se: np.ndarray, reference: Reference) -> tuple[np.ndarray, Errors, np.ndarray]:
    """From arrays (m, n): the estimates, their errors, and the fractions of missing information.

    With W the mean variance and B the variance between, T = W + (1 + 1/m) B, of which the share l is not W. If the
    complete data have v degrees of freedom,

        1 / df = l^2 / (m - 1) + (v + 3) / (v (v + 1) (1 - l)).
    """
    count = len(estimates)
    within, between = np.square(se).mean(0), (1 + 1 / count) * estimates.var(0, ddof=1)
    total = within + between
    share, inverse = between / total, (1 / reference.df).mean(0)
    with np.errstate(divide="ignore"):
        df = 1 / (share**2 / (count - 1) + inverse * (1 + 3 * inverse) / (1 + inverse) / (1 - share))
    inflation = ((np.square(se) * reference.inflation).mean(0) + between) / total
    return estimates.mean(0), Errors(np.sqrt(total), Reference(df, inflation)), share + 2 * (1 - share) / (df + 3)
