"""The penalties as users state them. Each is a pytree, so `jo.estimate` can be differentiated in its strengths."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import jax
import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.model.shrinkage import Shrinkage
from jaxordinal.runtime.control import surely

_STATIC = {"static": True}


class _Stated:
    """What the penalties' fields have in common."""

    def __post_init__(self) -> None:
        if (exempt := getattr(self, "exempt", None)) is not None:  # A static field must be hashable.
            is_list = np.iterable(exempt) and not isinstance(exempt, str)
            object.__setattr__(self, "exempt", tuple(exempt) if is_list else (exempt,))

    def checked(self) -> Self:
        """With plain numbers and truth values."""
        plain: dict[str, Any] = {}
        for name in (each.name for each in fields(self) if each.name != "exempt"):  # type: ignore[arg-type]
            value, subject = getattr(self, name), f"{type(self).__name__}({name}={getattr(self, name)!r})"
            if name in ("standardize", "grouped"):
                if not isinstance(value, bool | np.bool_):
                    raise DataError(f"{subject} must be True or False.")
                plain[name] = bool(value)
                continue
            is_number = isinstance(value, int | float | np.number | jax.Array) and not np.ndim(value)
            if name == "l1_ratio" and not (is_number and 0 <= value <= 1):
                raise DataError(f"{subject} must be a number from 0 to 1.")
            if not (is_number and 0 <= value < np.inf):
                raise DataError(f"{subject} must be a finite number that is 0 or more.")
            plain[name] = float(value)
        return replace(self, **plain)  # type: ignore[type-var]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ridge(_Stated):
    """A quadratic penalty, subtracted from the log-likelihood.

    With b = beta * sd(x), the slope per standard deviation of its column, it is

        slopes / 2 * sum(b^2) + differences / 2 * sum((b_{j+1} - b_j)^2).

    A cutpoint-specific column adds the mean of its b_j^2, so it costs what a shared one does
    when its slopes agree. Thresholds, scale slopes and variances are never penalised. With scale
    terms, beta is measured where they are at their means.

    Attributes:
        slopes: shrinks slopes towards 0, as a normal prior of variance 1 / slopes would.
        differences: shrinks cutpoint-specific slopes towards each other: towards proportional odds.
        standardize: with False, b is beta itself, so that no rare dummy or outlier changes its penalty.
        exempt: terms that go unpenalised. In `estimate`, positions of columns.
    """

    slopes: Any = 0.0
    differences: Any = 0.0
    standardize: bool = field(default=True, metadata=_STATIC)
    exempt: Any = field(default=(), metadata=_STATIC)

    def on(self, terms: Sequence[int]) -> Shrinkage:
        """For the engine. `terms` are as there."""
        return Shrinkage(self.slopes, self.differences, 0.0, self.standardize, tuple(terms))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ElasticNet(_Stated):
    """The lasso, or its mixture with a ridge. It sets slopes to exactly 0, and leaves a fit no standard errors.

    With b = beta * sd(x), it subtracts from the log-likelihood

        slopes * (l1_ratio * sum(|b|) + (1 - l1_ratio) / 2 * sum(b^2)),

    and `differences` times the same of b_{j+1} - b_j. As in `Ridge`, a cutpoint-specific column adds its mean over
    the cutpoints to the first. The log-likelihood is a sum, so `slopes` is the number of rows times glmnet's lambda.

    Attributes:
        differences: ties neighbouring cutpoints' slopes exactly, unless the data tell them apart.
        standardize, exempt: as in `Ridge`.
        grouped: a term adds sqrt(its columns) times the norm of its b in place of sum(|b|), and so enters or leaves
            whole; likewise its differences. In `estimate`, each block of x is a term.
    """

    slopes: Any = 0.0
    l1_ratio: Any = 1.0
    differences: Any = 0.0
    standardize: bool = field(default=True, metadata=_STATIC)
    exempt: Any = field(default=(), metadata=_STATIC)
    grouped: bool = field(default=False, metadata=_STATIC)

    def on(self, terms: Sequence[int]) -> Shrinkage:
        """For the engine. `terms` are as there."""
        smooth = Shrinkage(self.slopes, self.differences, self.l1_ratio, self.standardize, tuple(terms), self.grouped)
        return replace(smooth, selects=not (smooth.is_zero or surely(self.l1_ratio == 0)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Firth(_Stated):
    """Adds half the log-determinant of the expected information, which keeps estimates finite under separation.

    That is Jeffreys' penalty. It is Firth's reduction of bias for the binary, adjacent and multinomial logit models.
    Intervals and tests then default to the penalised likelihood's own.
    """

    slopes = differences = 0.0
    exempt = None

    def on(self, terms: Sequence[int]) -> Shrinkage:
        """It shrinks nothing by itself. As it needs the rows, it is part of the `Model`."""
        return Shrinkage()


StatedPenalty = Ridge | ElasticNet | Firth
