"""Wald and likelihood-ratio tests of linear hypotheses about the user's parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.inference import wald
from jaxordinal.inference.freedom import Even, Reference
from jaxordinal.inference.optimum import Optimum
from jaxordinal.inference.restricted import Restricted


class Hypothesis(NamedTuple):
    """That rows @ `Parameters.flat()` = target.

    Attributes:
        granted: combinations of `rows` that are 0 under the alternative too, as an interaction is in
            the type II test of a main effect.
    """

    rows: np.ndarray
    target: np.ndarray | float = 0.0
    granted: np.ndarray | None = None

    def is_free_of_unit(self, optimum: Optimum) -> bool:
        """Whether it says the same at the mean scale, as any claim that slopes are 0 or equal does."""
        is_scale = optimum.parameters.unit_powers() == 0
        in_units = self.rows[:, ~is_scale].any(1)
        return not (in_units & (self.rows[:, is_scale].any(1) | (self.target != 0))).any()


def _tested(optimum: Optimum, hypothesis: Hypothesis) -> tuple[Optimum, np.ndarray, np.ndarray]:
    """The fit in the units that suit a hypothesis, and the standardised rows and target of what it adds."""
    optimum = optimum.at_mean_scale() if hypothesis.is_free_of_unit(optimum) else optimum
    rows, target = _standardized(optimum, hypothesis.rows, hypothesis.target)
    used = np.flatnonzero(rows.any(0))
    if hypothesis.granted is not None and len(hypothesis.granted):
        # What is left to test is uncorrelated with what is granted (Fox, Applied Regression Analysis, type II tests).
        granted = _standardized(optimum, hypothesis.granted, 0.0)[0]
        overlap = granted[:, used] @ optimum.model_covariance.between(used) @ rows[:, used].T
        rest = np.linalg.svd(overlap)[2][len(granted) :]
        rows, target = rest @ rows, rest @ target
    return optimum, rows, target


def wald_test(optimum: Optimum, hypothesis: Hypothesis, *, quiet: bool = False) -> wald.Test:
    """Unless it is `quiet`, it warns of a result that is NaN."""
    optimum, rows, target = _tested(optimum, hypothesis)
    used = np.flatnonzero(rows.any(0))
    covariance = rows[:, used] @ optimum.covariance.between(used) @ rows[:, used].T
    estimate = rows @ optimum.parameters.flat() - target
    wald.check_enough_clusters(len(rows), optimum.covariance.freedom)
    return wald.joint_test(
        estimate, covariance, optimum.covariance.freedom, optimum.covariance.loadings(rows), quiet=quiet
    )


def ratio_reference(optimum: Optimum, hypothesis: Hypothesis) -> Reference:
    """What the likelihood ratio of a hypothesis is referred to. Only few groups make that other than chi-squared."""
    if isinstance(optimum.covariance.freedom, Even):
        return Reference()
    optimum, rows, _ = _tested(optimum, hypothesis)
    return (
        optimum.covariance.freedom.joint(optimum.covariance.loadings(rows), np.ones(len(rows)))
        if len(rows)
        else Reference()
    )


def ratio_tests(refits: Restricted, optimum: Optimum, hypotheses: Sequence[Hypothesis]) -> list[wald.Test]:
    losses: dict[bytes, tuple[float, int]] = {}

    def loss(hypothesis: Hypothesis) -> tuple[float, int]:
        """Twice the log-likelihood that a hypothesis costs, and its degrees of freedom. Terms share their refits."""
        key = hypothesis.rows.tobytes() + np.asarray(hypothesis.target, float).tobytes()
        if key not in losses:
            centred = hypothesis.is_free_of_unit(optimum)
            rows, target = _standardized(optimum.at_mean_scale() if centred else optimum, *hypothesis[:2])
            losses[key] = refits.likelihood_ratio(rows, target, at_mean_scale=centred) if len(rows) else 0.0, len(rows)
        return losses[key]

    tests = []
    for hypothesis in hypotheses:
        ratio, df = loss(hypothesis)
        granted_ratio, granted_df = (0.0, 0) if hypothesis.granted is None else loss(Hypothesis(hypothesis.granted))
        tests.append(
            wald.likelihood_ratio_test(ratio - granted_ratio, df - granted_df, ratio_reference(optimum, hypothesis))
        )
    return tests


def _standardized(optimum: Optimum, rows: np.ndarray, target: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """The same hypothesis with no redundant row, and estimates that are uncorrelated and of variance 1."""
    if not len(rows):
        return rows, np.zeros(0)
    used, target = np.flatnonzero(rows.any(0)), np.zeros(len(rows)) + target
    involved, covariance = rows[:, used], optimum.model_covariance.between(used)
    among = involved @ covariance @ involved.T
    mix = wald.independent_rows(among, np.abs(involved) @ np.sqrt(np.diag(covariance)))
    # Redundant rows drop out, so what the kept ones imply for them must be what was asked.
    miss = rows @ optimum.parameters.flat() - target
    if not np.allclose(among @ mix.T @ (mix @ miss), miss, rtol=1e-4, atol=1e-4 * np.sqrt(np.abs(among).max())):
        raise DataError("The hypotheses contradict each other, or the structure of the model.")
    return mix @ rows, mix @ target
