"""Whether a fit's gaps stay non-negative on a domain, and for which values of each variable."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.domains.extents import Extents, varying_design
from jaxordinal.frames.domains.gaps import GapDomain, search_grid
from jaxordinal.model.scaling import Parameters

_ROOT_POINTS = 257
_ROOT_ZOOMS = 5
_MAX_CUTS = 200
_EDGE_DOUBT = 1e-9


@dataclass(frozen=True)
class Finding:
    """The smallest gap that was found, its pair, and its point as codes and numbers.

    Attributes:
        bound: no gap in the domain is smaller.
        searched: the variables that were only searched, so that there is no bound.
        is_exact: whether no variable needed the prover.
    """

    gap: float
    pair: int
    point: dict[str, Any]
    bound: float
    searched: tuple[str, ...] = ()
    is_exact: bool = True

    @property
    def seems_valid(self) -> bool:
        """By a proof where one can be had, and else by the search."""
        return self.bound >= 0 or (bool(self.searched) and self.gap >= 0)


@dataclass(frozen=True)
class Gaps:
    """The gaps `unit * (at_zero - row @ differences)` of one fit, as functions of the user's variables."""

    blueprint: Blueprint
    at_zero: np.ndarray
    differences: np.ndarray
    unit: float

    @classmethod
    def of(cls, blueprint: Blueprint, parameters: Parameters, log_unit: float) -> "Gaps":
        """Tolerances assume gaps near 1, which a scale term's distant origin upsets. A power of two rounds nothing."""
        unit = 2.0 ** round(log_unit / np.log(2))
        parameters = parameters.in_units_of(unit)
        return cls(blueprint, np.diff(parameters.thresholds), np.diff(parameters.varying), unit)

    def smallest(self, extents: Extents) -> Finding:
        domain = GapDomain(self.blueprint, extents)
        worst = domain.worst(self.differences)
        gaps = np.where(worst.unbounded, -np.inf, self.at_zero - (worst.rows * self.differences.T).sum(1))
        pair = int(gaps.argmin())
        point = {name: values[pair] for name, values in worst.point.items()}
        bound = -np.inf if domain.searched else self.unit * float((gaps - worst.doubt).min())
        return Finding(
            self.unit * float(gaps[pair]), pair, point, bound, tuple(sorted(domain.searched)), not domain.bracketed
        )

    def safe_levels(self, extents: Extents, name: str) -> np.ndarray:
        """The codes at which the model is valid whatever the other variables are."""
        codes = np.asarray(extents[name])
        while codes.size and not (worst := self.smallest(extents | {name: codes})).seems_valid:
            codes = codes[codes != worst.point[name]] if name in worst.point else codes[:0]
        return codes

    def safe_intervals(self, extents: Extents, name: str) -> list[tuple[float, float]]:
        """The intervals on which the model is valid whatever the other variables are.

        The crossing around the worst point is cut out until what remains is certified.
        """
        pending, safe = [(float(extents[name][0]), float(extents[name][1]))], []
        for _ in range(_MAX_CUTS):
            if not pending:
                break
            lower, upper = interval = pending.pop()
            worst = self.smallest(extents | {name: interval})
            if worst.seems_valid:
                safe.append(interval)
            elif worst.gap < 0 and name in worst.point:
                below, above = self.crossing_around(worst, name, interval)
                if below is not None:
                    pending.append((lower, below))
                if above is not None:
                    pending.append((above, upper))
        return sorted(safe)

    def crossing_around(
        self, worst: Finding, name: str, interval: tuple[float, float]
    ) -> tuple[float | None, float | None]:
        """The nearest valid values below and above the worst point, along one variable. None if there is none."""
        variable, start = self.blueprint.variables[name], float(worst.point[name])
        below = search_grid(variable, (interval[0], start), _ROOT_POINTS)[::-1]
        above = search_grid(variable, (start, interval[1]), _ROOT_POINTS)
        return self._first_valid(worst, name, below), self._first_valid(worst, name, above)

    def _first_valid(self, worst: Finding, name: str, path: np.ndarray) -> float | None:
        found, doubt = None, 0.0 if worst.is_exact else _EDGE_DOUBT
        for _ in range(_ROOT_ZOOMS):
            values = {other: np.full(len(path), value) for other, value in worst.point.items()} | {name: path}
            with np.errstate(all="ignore"):  # Far along an infinite interval, a term may overflow.
                design = varying_design(self.blueprint, values, len(path), must_be_finite=False)
                terms = design * self.differences[:, worst.pair, None]
                # This leaves a sliver of margin, so that predict accepts the ends of a safe range.
                valid = self.at_zero[worst.pair] - terms.sum(0) > (1e-13 + doubt) * (1 + np.abs(terms).sum(0))
            if not valid.any():
                break
            at = int(valid.argmax())
            found, path = float(path[at]), np.linspace(path[max(at - 1, 0)], path[at], _ROOT_POINTS)
        return found
