"""Random effects that can imitate the link's own noise, which is all that sets the latent scale.

In a cumulative model, the latent values of a group's rows have the covariance Z G Z' + v I. If one
symmetric A has Z A Z' = I in every group, then G + t A with v - t is the same covariance, so
nothing says how much of it is noise. The probit likelihood is then exactly flat along a ridge on
which all the parameters grow together, and under another link only the shape of its tails tilts that ridge.
"""

import numpy as np
from scipy.linalg import block_diag

from jaxordinal.sources.problem import Grouping, stacked


def imitates_noise(grouping: Grouping, weights: np.ndarray | None) -> bool:
    """By least squares for A. With M = Z'Z, a group adds tr(A M A M) - 2 tr(A M) + rows to the squared error."""
    n_rows, n_effects = len(grouping.index), len(grouping.columns)
    if np.bincount(grouping.index, weights).max() > n_effects or (weights is not None and (weights != 1).any()):
        return False
    z = np.hstack([np.linalg.qr(stacked(block, n_rows).T)[0] for block in grouping.blocks]) * np.sqrt(n_rows)
    products = [np.bincount(grouping.index, left * right) for left in z.T for right in z.T]
    moments = np.reshape(products, (n_effects, n_effects, -1))
    free = block_diag(*(np.ones((len(block),) * 2) for block in grouping.blocks)).ravel() > 0
    gram = np.einsum("ikg,jlg->ijkl", moments, moments, optimize=True).reshape(len(free), -1)[np.ix_(free, free)]
    target = moments.sum(2).ravel()[free]
    # One group that no A can satisfy leaves an error of about 1.
    return bool(n_rows - target @ np.linalg.lstsq(gram, target)[0] < 1e-9 * n_rows)
