"""The difference between two covariate profiles on the scale of the linear predictor."""

from dataclasses import replace

import numpy as np

from jaxordinal.estimation.curvature import Covariance
from jaxordinal.estimation.problem import Design, stacked
from jaxordinal.estimation.scaling import Parameters
from jaxordinal.inference.prediction import Latent


def log_odds_ratios(
    parameters: Parameters, covariance: Covariance, profile: Design, reference: Design
) -> tuple[np.ndarray, np.ndarray]:
    """eta(reference) - eta(profile) and its error: by cutpoint, or once if all cutpoints agree."""
    n_cuts = len(parameters.thresholds)
    shown = n_cuts if parameters.varying.size or parameters.scale.size else 1

    def eta_and_jacobian(design: Design) -> tuple[np.ndarray, np.ndarray]:
        latent = Latent.of(parameters, replace(design, groupings=()))
        eta, by_cut = latent.eta()[0, :shown], np.eye(shown, n_cuts)
        varying, shared, scale = (stacked(columns, 1).T for columns in (design.varying, design.shared, design.scale))
        location = np.hstack([by_cut, -np.kron(varying, by_cut), -np.repeat(shared, shown, axis=0)])
        return eta, np.hstack([location / latent.scale, -eta[:, None] * scale])

    estimate, jacobian = (a - b for a, b in zip(eta_and_jacobian(reference), eta_and_jacobian(profile), strict=True))
    used = np.flatnonzero(jacobian.any(0))
    jacobian = jacobian[:, used]
    return estimate, np.sqrt(((jacobian @ covariance.between(used)) * jacobian).sum(1))
