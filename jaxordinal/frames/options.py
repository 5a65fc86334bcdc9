"""The options of a fit, as one value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jaxordinal.frames.formula.adapter import Term
from jaxordinal.frames.survey import Survey
from jaxordinal.kernels.families import resolve
from jaxordinal.model.penalties import Ridge, StatedPenalty

Quadrature = int | Literal["auto"]


@dataclass(frozen=True)
class ParsedTerms:
    """Terms that a refit chose among the fit's own, where a user would write their text, and any of their scores."""

    terms: frozenset[Term]
    trends: Mapping[Term, Any]


@dataclass(frozen=True)
class Options:
    """Every argument of `fit` but the data. Its docstring says what they mean, and `checked_options` checks them.

    A finished fit keeps them without `optimizer` and `mesh`, which change only the path to it and cannot be pickled.
    """

    formula: str
    levels: Sequence[Any] | None = None
    family: str = "cumulative"
    link: str = "logit"
    nonparallel: bool | str | Sequence[str] | Mapping[str, Any] | ParsedTerms = ()
    scale: str | Sequence[str] = ()
    absorb: str | Sequence[str] = ()
    thresholds: str = "flexible"
    weights: str | None = None
    offset: str | None = None
    quadrature: Quadrature = "auto"
    valid_on: Any = None
    penalty: StatedPenalty = Ridge()  # noqa: RUF009
    cluster: str | None = None
    robust: bool = False
    covariance: str | None = None
    survey: Survey | None = None
    subset: str | None = None
    missing: str = "raise"
    optimizer: Any = None
    max_steps: int = 500
    progress: bool = True
    mesh: Any = None

    @property
    def weight_column(self) -> str | None:
        return self.weights if self.survey is None else self.survey.weights

    @property
    def row_columns(self) -> list[tuple[str, str]]:
        """The role and the name of each column that an option names."""
        survey = self.survey or Survey()
        roles = [("offset", self.offset), ("cluster", self.cluster), ("weights", self.weight_column)]
        roles += [("design", survey.strata), ("design", survey.psu), ("fpc", survey.fpc), ("subset", self.subset)]
        roles += [("replicate", name) for name in survey.replicates or ()]
        roles += [("absorbed", name) for name in self.absorb]
        return [(role, name) for role, name in roles if name is not None]

    @property
    def ordered(self) -> bool:
        """False for a family that shares no slopes and needs no order."""
        return resolve(self.family, self.link)[0].ordered
