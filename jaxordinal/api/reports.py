"""What `means` and `marginal_effects` share: a kind of quantity, its averages over a grid, and the table of results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.prediction import Request, level_scores, sound_rows
from jaxordinal.api.record import Record
from jaxordinal.api.reference_grid import ReferenceGrid
from jaxordinal.errors import DataError, check_choice, listing
from jaxordinal.frames.tables.labels import as_numbers, label
from jaxordinal.inference import delta, many_levels
from jaxordinal.inference.covariance import Covariance
from jaxordinal.inference.freedom import Reference, check_level
from jaxordinal.inference.kinds import Kind
from jaxordinal.inference.multiplicity import adjusted
from jaxordinal.inference.quantities import Quantities
from jaxordinal.kernels.families import FAMILIES
from jaxordinal.sources.problem import Design

KINDS = ("latent", "probability", "cumulative", "exceedance", "mean", "quantile")
_OWN_COLUMNS = ("variable", "contrast", "comparison", "level", "estimate", "se", "lower", "upper", "p_value")


@dataclass(frozen=True)
class Line:
    """The rows of a result that differ only in their level.

    Attributes:
        family: lines with the same one are adjusted together, level by level.
        limits: what their intervals stay within.
        null: the value that their p-values test.
    """

    label: Mapping[str, Any]
    quantities: Quantities
    family: Any = None
    limits: tuple[float, float] | None = None
    null: float = 0.0


class Report:
    """A kind of quantity for one fit. `levels` labels its entries, if it has several."""

    def __init__(self, record: Record, kind: str, q: float, y: Any, *, kinds: Sequence[str] = KINDS) -> None:
        check_choice("kind", kind, kinds)
        schema, response = record.schema, record.schema.blueprint.response
        self._record, self._directions = record, delta.directions_of(record.optimum.covariance, len(schema.cutpoints))
        seen, count = response.seen_levels, schema.n_categories
        self.levels: Any = {"probability": seen, "cumulative": seen[:-1], "exceedance": seen[1:]}.get(kind)
        below = np.arange(1, count)
        scores: Any = None
        if y is not None:
            if kind != "exceedance":
                raise DataError(f"y= gives the values for kind='exceedance', and has no meaning for kind={kind!r}.")
            self.levels = pd.Index(Request("zero", kind, q, y, None, "raise", "raise").checked().y)
            if ((below := response.first_at_least(self.levels)) < 0).any():
                raise DataError(f"y has {listing(self.levels[below < 0])}, which lies inside a level of the response.")
        if kind == "latent":
            if schema.blueprint.varying.names or not FAMILIES[schema.options.family].ordered:
                raise DataError("With cutpoint-specific slopes there is no one latent mean. Ask for another kind.")
            scores = np.full(count - 1, 1 / (count - 1))
        elif kind in ("mean", "quantile"):
            if kind == "quantile" and response.censoring and np.isnan(as_numbers(seen)).any():
                raise DataError(
                    "This quantile interpolates, which a level that is a range does not allow. Use "
                    "kind='exceedance', or predict(kind='quantile', interval=0.95)."
                )
            scores = level_scores(response, ranks=kind == "mean")
        if kind == "quantile" and not (isinstance(q, float | np.floating) and 0 < q < 1):
            raise DataError(f"q={q!r} must be one probability between 0 and 1.")
        if kind == "quantile" and not (np.diff(scores) > 0).all():
            raise DataError("A quantile interpolates between the levels, so they must be increasing numbers.")
        self.kind = Kind(kind, record.optimum.covariance, below, scores, float(q))

    def check_sound(self, grid: ReferenceGrid, design: Design) -> None:
        sound_rows(self._record.schema, self._record.latent(design), grid.rows.table, "raise")

    def sums(self, grid: ReferenceGrid, design: Design, scale: Any = 1.0) -> np.ndarray:
        """For each subgroup, the `Kind`'s sums of `scale` times the rows' values."""
        latent, scale = self._record.latent(design), np.broadcast_to(scale, design.n_rows)
        add_up = delta.latent_sum if self.kind.name == "latent" else many_levels.weighted_sum
        parts = (
            (latent, shares * scale) if rows is None else (latent.take(rows), shares * scale[rows])
            for _, rows, shares in grid.subgroups
        )
        return np.array([add_up(*part, self._directions) for part in parts])

    def table(self, lines: Sequence[Line], level: float, adjust: str | None) -> pd.DataFrame:
        numbers = estimates_of(lines, self._record.optimum.covariance, level, adjust)
        width = len(lines[0].quantities.values)
        repeated = np.repeat(np.arange(len(lines)), width)
        labels = {name: pd.Index([line.label[name] for line in lines])[repeated] for name in lines[0].label}
        labels |= {} if self.levels is None else {"level": np.tile(self.levels, len(lines))}
        return pd.DataFrame(labels | numbers)


def estimates_of(lines: Sequence[Line], covariance: Covariance, level: float, adjust: str | None) -> dict[str, Any]:
    """The numeric columns of a table of estimates."""
    check_level(level)
    whole, shape = Quantities.joined([line.quantities for line in lines]), (len(lines), -1)
    with np.errstate(invalid="ignore", divide="ignore"):
        se, reference = whole.errors(covariance)
        reference = Reference(*(np.broadcast_to(part, se.shape).reshape(shape) for part in reference))
        estimate, se = whole.values.reshape(shape), se.reshape(shape)
        z = (estimate - np.array([[line.null] for line in lines])) / se
        p_value, critical = reference.p_value(z), np.array(reference.critical(level))
        families: dict[Any, list[int]] = {}
        for number, line in enumerate(lines if adjust not in (None, "none") else ()):
            families.setdefault(line.family, []).append(number)
        for at in ((members, column) for members in families.values() for column in range(se.shape[1])):
            own = Reference(reference.df[at], reference.inflation[at])
            p_value[at], critical[at] = adjusted(z[at], own, str(adjust), level)
    margin = critical * se
    lower, upper = estimate - margin, estimate + margin
    for number, line in enumerate(lines):
        if line.limits is not None:
            least, span = line.limits[0], line.limits[1] - line.limits[0]
            share = np.clip((estimate[number] - least) / span, 0, 1)
            ends = delta.bounded_interval(share, 1 - share, margin[number] / span)
            lower[number], upper[number] = (least + span * end for end in ends)
    columns = {"estimate": estimate, "se": se, "lower": lower, "upper": upper, "p_value": p_value}
    return {name: column.ravel() for name, column in columns.items()}


def check_columns(names: Sequence[str]) -> None:
    if clashes := [name for name in names if name in _OWN_COLUMNS or names.count(name) > 1]:
        raise DataError(
            f"{listing(dict.fromkeys(clashes))} would name two columns of the result. Use a copy under another name."
        )


def versus(later: Mapping[str, Any], earlier: Mapping[str, Any], joint: str = " - ") -> str:
    return joint.join(" ".join(map(label, cell.values())) for cell in (later, earlier))
