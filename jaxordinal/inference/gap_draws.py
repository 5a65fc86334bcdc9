"""How uncertain the smallest gap is, from draws of the parameters: normal, or t where degrees of freedom are few."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxordinal.errors import DataError, seeded
from jaxordinal.inference.covariance import Covariance
from jaxordinal.model.scaling import Parameters


def smallest_gaps(cuts: np.ndarray, lowest: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The smallest gap under each draw of the thresholds and the cutpoint-specific slopes, (draws, 1 + q, K - 1).

    Args:
        lowest: from slope differences (q, m) to the minimum of -row @ difference on the domain, (m,).
    """
    # An infinite threshold belongs to a level of no probability, whose gap is infinite everywhere.
    is_endless = np.isinf(cuts[:, 0, 1:]) | np.isinf(cuts[:, 0, :-1])
    differences = np.diff(np.where(np.isinf(cuts), 0, cuts)).swapaxes(0, 1)
    at_zero, tilt = differences[0], differences[1:].reshape(len(differences) - 1, differences[0].size)
    endless = np.where(cuts[:, 0, 1:] >= cuts[:, 0, :-1], np.inf, -np.inf)
    return np.where(is_endless, endless, at_zero + lowest(tilt).reshape(at_zero.shape)).min(1)


def drawn_cuts(
    parameters: Parameters, covariance: Covariance, draws: int, seed: int, step: int
) -> Iterator[np.ndarray]:
    """Such draws, `step` at a time."""
    estimate = np.vstack([parameters.thresholds, parameters.varying])
    covariance.check_complete()
    root, positions = covariance.root[: estimate.size], np.arange(estimate.size).reshape(estimate.shape)
    units = np.eye(estimate.size, len(covariance.root))
    reference = covariance.errors(units[positions[:, 1:].ravel()] - units[positions[:, :-1].ravel()]).reference
    df, inflation = np.min(reference.df), np.max(reference.inflation)
    if np.isnan(df):
        raise DataError("The clusters cannot support some cutpoint-specific slope, so it has no draws.")
    generator = seeded(seed)
    for start in range(0, draws, step):
        noise = generator.normal(size=(min(step, draws - start), root.shape[1])) @ root.T
        if np.isfinite(df):
            noise *= np.sqrt(inflation * df / generator.chisquare(df, (len(noise), 1)))
        yield estimate + noise.reshape(-1, *estimate.shape)
