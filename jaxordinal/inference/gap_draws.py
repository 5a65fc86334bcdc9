"""How uncertain the smallest gap is, from draws of the parameters: normal, or t where degrees of freedom are few."""

from collections.abc import Callable

import numpy as np

from jaxordinal.errors import DataError, seeded
from jaxordinal.inference.covariance import Covariance
from jaxordinal.model.scaling import Parameters


def smallest_gap_draws(
    parameters: Parameters,
    covariance: Covariance,
    lowest: Callable[[np.ndarray], np.ndarray],
    draws: int,
    seed: int,
    batch: int,
) -> np.ndarray:
    """The smallest gap under each draw.

    Args:
        lowest: from slope differences (q, m) to the minimum of -row @ difference on the domain, (m,).
        batch: how many gaps `lowest` can afford at once.
    """
    estimate = np.vstack([parameters.thresholds, parameters.varying])
    covariance.check_complete()
    root, positions = covariance.root[: estimate.size], np.arange(estimate.size).reshape(estimate.shape)
    units = np.eye(estimate.size, len(covariance.root))
    reference = covariance.errors(units[positions[:, 1:].ravel()] - units[positions[:, :-1].ravel()]).reference
    df, inflation = np.min(reference.df), np.max(reference.inflation)
    if np.isnan(df):
        raise DataError("The clusters cannot support some cutpoint-specific slope, so it has no draws.")
    generator, step = seeded(seed), max(batch // estimate.shape[1], 1)
    gaps = []
    for start in range(0, draws, step):
        noise = generator.normal(size=(min(step, draws - start), root.shape[1])) @ root.T
        if np.isfinite(df):
            noise *= np.sqrt(inflation * df / generator.chisquare(df, (len(noise), 1)))
        differences = np.diff(estimate + noise.reshape(-1, *estimate.shape)).swapaxes(0, 1)
        at_zero, tilt = differences[0], differences[1:].reshape(len(differences) - 1, differences[0].size)
        gaps.append((at_zero + lowest(tilt).reshape(at_zero.shape)).min(1))
    return np.concatenate(gaps)
