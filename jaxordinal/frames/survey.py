"""`Survey`: the columns that say how a sample was drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from jaxordinal.errors import DataError, check_choice

_MULTIPLIERS = {
    "jk1": lambda count: (count - 1) / count,
    "brr": lambda count: 1 / count,
    "bootstrap": lambda count: 1 / (count - 1),
    "sdr": lambda count: 4 / count,
}


@dataclass(frozen=True)
class Survey:
    """A sampling design, by the names of its columns, for `fit(survey=)`.

    Attributes:
        weights: sampling weights, on any scale.
        strata: the strata.
        psu: the primary sampling units, whose labels may restart in each stratum. By default, the rows.
        fpc: for each row, the number of units in its stratum's population, or else the share of them that was drawn.
        replicates: full weights for each replicate, in place of `strata`, `psu` and `fpc`.
        multiplier: of the R replicates' squared departures from their mean. It is a number, one for each
            replicate, or the name of a scheme: "jk1" is (R - 1) / R, "brr" 1 / R, "bootstrap" 1 / (R - 1) and
            "sdr" 4 / R. For Fay's method with the coefficient k, pass 1 / (R (1 - k)^2).
    """

    weights: str | None = None
    strata: str | None = None
    psu: str | None = None
    fpc: str | None = None
    replicates: Sequence[str] | None = None
    multiplier: str | float | Sequence[float] | None = None

    @property
    def multipliers(self) -> np.ndarray:
        """One for each replicate."""
        count, given = len(self.replicates or ()), self.multiplier
        return np.zeros(count) + (_MULTIPLIERS[given](count) if isinstance(given, str) else np.asarray(given))

    def checked(self) -> "Survey":
        """As plain data, safe from the caller's later edits."""
        columns = {name: getattr(self, name) for name in ("weights", "strata", "psu", "fpc")}
        for name, column in columns.items():
            if not isinstance(column, str | None):
                hint = " Name the first stage alone, or combine several columns into one." * isinstance(
                    column, list | tuple
                )
                raise DataError(f"Survey({name}=) must be the name of a column, not a {type(column).__name__}.{hint}")
        if self.replicates is not None:
            return self._with_checked_replicates()
        if self.multiplier is not None:
            raise DataError("Survey(multiplier=) belongs to replicate weights. Pass replicates=, or leave it out.")
        if not any(columns.values()):
            raise DataError("Survey() names no column. Pass weights=, strata=, psu=, fpc= or replicates=.")
        return self

    def _with_checked_replicates(self) -> "Survey":
        given: Any = self.replicates
        names = list(given) if np.ndim(given) == 1 else []
        if not all(isinstance(name, str) for name in names) or not 1 < len(names) == len(set(names)):
            raise DataError("Survey(replicates=) must list the names of two or more different columns.")
        if self.weights is None or self.strata or self.psu or self.fpc:
            raise DataError(
                "Replicate weights stand for the strata, units and fpc, and need the full sample's weights. Pass "
                "Survey(weights=, replicates=, multiplier=) alone."
            )
        if self.multiplier is None:
            raise DataError(
                "Replicate weights do not say how they were made, and the errors depend on that. From the survey's "
                "documentation, pass multiplier='jk1', 'brr', 'bootstrap' or 'sdr', or the number that multiplies "
                "the sum of the squared departures, or one such number for each replicate."
            )
        survey = replace(self, replicates=tuple(map(str, names)))
        if isinstance(self.multiplier, str):
            check_choice("multiplier", self.multiplier, _MULTIPLIERS)
            return survey
        entries = np.asarray(self.multiplier, object)
        usable = entries.shape in ((), (len(names),)) and all(isinstance(entry, Real) for entry in entries.flat)
        numbers = entries.astype(float) if usable else entries
        if not (usable and ((numbers >= 0) & np.isfinite(numbers)).all() and numbers.any()):
            raise DataError(
                f"Survey(multiplier=) must be a positive number, or one for each of {len(names)} replicates."
            )
        return replace(survey, multiplier=tuple(map(float, numbers)) if numbers.ndim else float(numbers))
