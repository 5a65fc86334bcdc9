"""The verdict on a fit, as a code. `jo.estimate` returns it, and `jo.fit` puts it into words."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxordinal.runtime.control import is_traced


class Status(IntEnum):
    """Why a fit ended. Only `CONVERGED` and `LACKS_LEVELS` give estimates.

    Attributes:
        CONVERGED: the maximum is finite and unique, and it was reached.
        NOT_FINITE: the likelihood is not finite at the start, as with NaN, a negative weight or a code out of range.
        EMPTY_LEVEL: so many levels of the response have no weight, or such ones, that no thresholds state a fit.
        COLLINEAR: some column is constant, or a linear combination of others.
        DEGENERATE_GROUPS: a factor has one group, or a random intercept and one level of the response a group.
        CONFOUNDED: the random effects cannot be told from the link's own noise.
        UNIDENTIFIED: the likelihood is flat in some direction that moves more than a threshold.
        UNCONVERGED: the estimates were still moving, or rested on a saddle point.
        SEPARATED: some slopes grow without bound. Only `jo.fit` looks for this cause of the last two.
        RUNAWAY: in `jo.fit`, the likelihood keeps rising as a variance grows.
        UNSETTLED: in `jo.fit`, no finer quadrature can confirm the fit.
        OVERFLOWING: in `jo.fit`, the scale columns lie so far from 0 that the estimates are beyond any float.
        UNSOLVED: in `jo.fit`, crossed factors are too many for the exact solver, and defeat the iterative one.
        LACKS_LEVELS: in `jo.estimate`, the fit converged, to that of the levels that have weight. The thresholds of
            the others are tied or infinite.
    """

    CONVERGED = 0
    NOT_FINITE = 1
    EMPTY_LEVEL = 2
    COLLINEAR = 3
    DEGENERATE_GROUPS = 4
    CONFOUNDED = 5
    UNIDENTIFIED = 6
    UNCONVERGED = 7
    SEPARATED = 8
    RUNAWAY = 9
    UNSETTLED = 10
    OVERFLOWING = 11
    UNSOLVED = 12
    LACKS_LEVELS = 13


def first_failure(*checks: tuple[Any, Any]) -> Any:
    """The status of the first (condition, status) pair whose condition holds, or else `CONVERGED`."""
    found: Any = np.int32(Status.CONVERGED)
    for condition, status in reversed(checks):
        code = np.int32(status) if isinstance(status, Status) else status
        if is_traced(condition):
            found = jnp.where(condition, code, found)
        elif condition:
            found = code
    return found


class FitFailure(Exception):
    """A fit that cannot be returned. The caller, who has the names, words the error.

    Attributes:
        culprits: for `COLLINEAR` and `SEPARATED`, positions in `Design.columns`; for `UNIDENTIFIED`
            and `UNCONVERGED`, in `Parameters.flat()`; for a fault of random effects, the factor.
        supremum: under separation, if the search came to rest, the log-likelihood's limit and the model's size.
    """

    def __init__(
        self, status: Status, culprits: Sequence[int] = (), detail: str = "", supremum: tuple[float, int] | None = None
    ) -> None:
        super().__init__(status, culprits, detail, supremum)
        self.status, self.culprits, self.detail, self.supremum = status, list(culprits), detail, supremum
