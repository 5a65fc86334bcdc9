"""`ValidityReport`: the answer of `check_validity`, as fields and as a sentence."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.record import Schema
from jaxordinal.frames.domains.extents import Extents, describe_point
from jaxordinal.frames.domains.safe_ranges import Finding, Gaps
from jaxordinal.frames.tables.columns import rounded
from jaxordinal.frames.tables.labels import label
from jaxordinal.validity.sweep.sweep import Sweep

_MOST_NAMED = 6


@dataclass(frozen=True, repr=False)
class ValidityReport:
    """Whether a fit's probabilities are valid on a domain. Print it for a sentence.

    Attributes:
        gap_interval: with `draws`, the central `level` interval of the smallest gap over the draws.
        crossing_share: with `draws`, the share of them that cross somewhere in the domain.
    """

    _schema: Schema
    _gaps: Gaps
    _extents: Extents | None
    _finding: Finding
    _sweep: Sweep | None = None
    _invalid: tuple[dict[str, Any], pd.Index | None] | None = None
    gap_interval: tuple[float, float] | None = None
    crossing_share: float | None = None
    level: float | None = None

    @property
    def valid(self) -> bool:
        """Whether it is proven that no gap is negative, or on a grid, that none of its points crosses.

        The report's own truth value is the same.
        """
        return self._finding.gap >= 0 if self._sweep else self._finding.bound >= 0

    @property
    def proven(self) -> bool:
        """False for a grid, and where there is neither a proof nor a point that crosses."""
        if self._sweep:
            return self._extents is None
        return self.valid or self._finding.gap < 0

    @property
    def min_gap(self) -> float:
        """The smallest that was found: -inf if the gap falls without bound, and +inf for a model that has no gaps."""
        return self._finding.gap

    @property
    def lower_bound(self) -> float:
        """No gap in the domain is smaller. It is -inf after a search or a grid."""
        return self._finding.bound

    @property
    def pair(self) -> tuple[str, str] | None:
        """The two cutpoints with the smallest gap."""
        pair, names = self._finding.pair, self._schema.cutpoints
        return None if pair < 0 else (names[pair], names[pair + 1])

    @property
    def worst_point(self) -> dict[str, Any]:
        """Where the gap is smallest. A variable that cannot move it gets some value of its domain."""
        point = {}
        for name, variable in self._schema.blueprint.variables.items():
            extent = self._extents[name] if self._extents else (variable.example,) * 2
            some = np.clip(variable.example, *extent) if isinstance(extent, tuple) else extent[0]
            point[name] = variable.display(self._finding.point.get(name, some))
        return point

    @cached_property
    def safe_ranges(self) -> dict[str, list[Any]]:
        """For each variable, the intervals or levels at which all of the rest of the domain is valid."""
        return {name: self._safe(name) for name in self._extents or ()}

    @property
    def n_points(self) -> int | None:
        """Of a grid or a table of patterns."""
        return self._sweep.n_points if self._sweep else None

    @property
    def n_invalid(self) -> int | None:
        """How many of `n_points` cross."""
        return self._sweep.n_invalid if self._sweep else None

    @property
    def invalid_points(self) -> pd.DataFrame | None:
        """The `first` invalid points of a grid or a table."""
        return pd.DataFrame(*self._invalid) if self._invalid else None

    @property
    def gap_map(self) -> pd.DataFrame | None:
        """The smallest gap at each pair of values of `map_axes`."""
        if self._sweep is None or self._sweep.gap_map is None:
            return None
        axes = (pd.Index(v, name=n) for v, n in zip(self._sweep.map_values, self._sweep.map_names, strict=True))
        return pd.DataFrame(self._sweep.gap_map, *axes)

    def __bool__(self) -> bool:
        return self.valid

    def __repr__(self) -> str:
        if self.pair is None:
            reason = (
                "it has one cutpoint"
                if len(self._schema.cutpoints) == 1
                else f"the {self._schema.options.family} family cannot cross"
            )
            return f"Valid everywhere: {reason}."
        if not self._schema.can_cross:
            return "Valid everywhere: the slopes are shared and the thresholds are in order."
        return " ".join(filter(None, [self._verdict(), self._smallest_gap(), self._uncertainty()]))

    def _safe(self, name: str) -> list[Any]:
        assert self._extents is not None
        extent, variable = self._extents[name], self._schema.blueprint.variables[name]
        if isinstance(extent, tuple):
            return [extent] if self.valid and self.proven else self._gaps.safe_intervals(self._extents, name)
        codes = extent if self.valid and self.proven else self._gaps.safe_levels(self._extents, name)
        return [variable.display(code) for code in codes]

    def _verdict(self) -> str:
        if self._sweep is not None:
            points = f"{self._sweep.n_points:,} {'grid points' if self._extents else 'rows'}"
            return f"Valid at all {points}." if self.valid else f"Not valid at {self._sweep.n_invalid:,} of {points}."
        moving = list(self._finding.point)
        if self.min_gap >= 0:
            ranges = [self._range(name, [self._extents[name]] if self._extents else []) for name in moving]
            whole = _shortened(ranges, ", ")
            if self.valid:
                return f"Valid for {whole} (proven)."
            return f"No crossing found for {whole} ({why_unproven(self._finding)})."
        safe = [self._range(name, ranges) for name in moving[:_MOST_NAMED] if (ranges := self._safe(name))]
        partly = f"valid for {', or for '.join(safe)}; " if safe else ""
        return f"Not valid on this domain: {partly}{self._crossing()}."

    def _range(self, name: str, ranges: list[Any]) -> str:
        variable = self._schema.blueprint.variables[name]
        if variable.levels is None:
            return f"{name} {' and '.join(f'{rounded(lower)} to {rounded(upper)}' for lower, upper in ranges)}"
        levels = [variable.display(code) for code in ranges[0]] if isinstance(ranges[0], np.ndarray) else ranges
        return f"{name} {_shortened([label(level) for level in levels], '/')}"

    def _crossing(self) -> str:
        """Follow one numeric variable from the worst point to where the curves part again."""
        assert self._extents is not None
        finding, crossing = self._finding, self._schema.crossing(self._finding.pair)
        for name in finding.point:
            if isinstance(extent := self._extents[name], tuple):
                below, above = self._gaps.crossing_around(finding, name, extent)
                sides = [
                    f"{word} {rounded(edge)}" for word, edge in (("above", below), ("below", above)) if edge is not None
                ]
                if sides:
                    others = self._where(without=name)
                    return f"{f'at {others}, ' if others else ''}{crossing} for {name} {' and '.join(sides)}"
        return f"{crossing} at {self._where()}"

    def _where(self, without: str = "") -> str:
        point = self.worst_point
        return _shortened(
            [describe_point({name: point[name]}) for name in self._finding.point if name != without], ", "
        )

    def _smallest_gap(self) -> str:
        if np.isinf(self.min_gap):
            return "The gap falls without bound."
        assert self.pair is not None
        gap = 0.0 if 0 <= self.min_gap < 1e-9 else self.min_gap
        return f"The smallest gap is {gap:.4g}, between {self.pair[0]} and {self.pair[1]} at {self._where()}."

    def _uncertainty(self) -> str:
        if self.gap_interval is None:
            return ""
        lower, upper = self.gap_interval
        interval = f"Its {self.level:.0%} interval is {lower:.3g} to {upper:.3g}"
        return f"{interval}, and {self.crossing_share:.1%} of parameter draws cross."


def why_unproven(finding: Finding) -> str:
    if finding.searched:
        return f"searched, not proven, as a term in {_shortened(list(finding.searched), ', ')} cannot be bounded"
    return f"undecided, as the smallest gap is only known to lie from {finding.bound:.3g} to {finding.gap:.3g}"


def _shortened(items: list[str], joint: str) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return joint.join(items[:_MOST_NAMED]) + more
