"""Cumulative curves with their crossings, and the map of the smallest gap."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxordinal.api.prediction import read_rows
from jaxordinal.api.result import Fit, record_of
from jaxordinal.api.validity import check_validity
from jaxordinal.api.validity_report import ValidityReport
from jaxordinal.errors import DataError
from jaxordinal.frames.domains.extents import check_names, describe_point
from jaxordinal.frames.tables.labels import label
from jaxordinal.frames.tables.table import Table
from jaxordinal.plot.style import axes, few, places, shades, text
from jaxordinal.validity.sweep.sweep import Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 400
_CROSSING_COLOUR = "#c0392b"


def cumulative(fit: Fit, variable: str, domain: Mapping[str, Any] | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """P(Y <= level) against one variable, with crossings shaded and its observed range marked.

    The other variables are held where the gap is smallest in `domain`, so a crossing cannot hide.
    Random effects and any offset are 0.

    Args:
        domain: a mapping, as for `check_validity`. It gives the variable's range, and can fix the others.
    """
    record = record_of(fit)
    schema, blueprint = record.schema, record.schema.blueprint
    check_names(blueprint, [variable], "plot")
    if variable not in blueprint.variables:
        raise DataError(f"{variable!r} is a group or the offset; plot against a predictor.")
    if not isinstance(domain, Mapping | None):
        raise DataError("A plot needs its domain as a mapping from variables to intervals or levels.")
    report, known_variable = check_validity(fit, domain), blueprint.variables[variable]
    extent = (report._extents or {})[variable]
    if not np.isfinite(extent).all():
        raise DataError(f"A plot needs finite bounds, but {variable!r} has {extent}.")
    if known_variable.two_valued and variable not in (domain or {}):
        extent = known_variable.all_values()
    continuous = isinstance(extent, tuple)
    values = np.linspace(*extent, _POINTS) if isinstance(extent, tuple) else extent
    others = [other.name for other in blueprint.variables_of(*blueprint.fixed) if other.name != variable]
    held = {name: report.worst_point[name] for name in others}
    rows = pd.DataFrame(
        {variable: known_variable.decode(values), **held, **({blueprint.offset: 0.0} if blueprint.offset else {})}
    )
    latent = record.latent(read_rows(record, Table(rows), "zero").design())
    curves = np.concatenate(latent.summaries(lambda _, probs: probs.cumsum(1)[:, :-1]))

    ax = axes(ax)
    response, x = blueprint.response, values if continuous else np.arange(len(values))
    shown = few(curves.shape[1])
    for cut, shade in zip(shown, shades(len(shown)), strict=True):
        name = text(f"{response.name} \N{LESS-THAN OR EQUAL TO} {label(response.seen_levels[cut])}")
        ax.plot(x, curves[:, cut], color=shade, marker="" if continuous else "o", label=name)
    crossed = latent.crossed_pairs() >= 0 if schema.can_cross else np.zeros(len(x), bool)
    half_step = 0.0 if continuous else 0.5
    for number, (start, end) in enumerate(np.flatnonzero(np.diff(crossed, prepend=False, append=False)).reshape(-1, 2)):
        name = "" if number else "curves cross"
        ax.axvspan(x[start] - half_step, x[end - 1] + half_step, color=_CROSSING_COLOUR, alpha=0.15, lw=0, label=name)
    if continuous:
        ax.plot(
            known_variable.bounds,
            [-0.025] * 2,
            color="0.3",
            lw=4,
            solid_capstyle="butt",
            label="observed range",
            scalex=False,
        )
    else:
        places(ax, [label(known_variable.display(code)) for code in values])
    ax.set(xlabel=text(variable), ylabel="cumulative probability", ylim=(-0.05, 1.02))
    ax.set_title(text(f"at {describe_point(held)}") if held else "", fontsize="medium", wrap=True)
    ax.legend(frameon=False)
    return ax


def validity(result: ValidityReport | Sweep, *, ax: "Axes | None" = None) -> "Axes":
    """The smallest gap over two variables, red where curves cross.

    Args:
        result: of `check_validity(fit, domain, grid=n, map_axes=...)` or `sweep(..., map_axes=...)`.
    """
    from matplotlib.colors import CenteredNorm

    scan = result._sweep if isinstance(result, ValidityReport) else result
    if not isinstance(scan, Sweep) or scan.gap_map is None:
        raise DataError("There is no map to draw. It needs map_axes=, and a model whose curves can cross.")
    ax, gaps, centres = axes(ax), scan.gap_map, []
    for axis, values in enumerate(scan.map_values):
        if values.dtype.kind in "iuf":
            gaps = gaps.take(values.argsort(), axis)
            centres.append(np.sort(values))
        else:
            centres.append(places(ax, [*map(label, values)], upright=bool(axis)))
    mesh = ax.pcolormesh(*centres, gaps.T, cmap="RdBu", norm=CenteredNorm(), shading="nearest")
    if (
        all(values.dtype.kind in "iuf" and len(values) > 2 for values in scan.map_values)
        and gaps.min() < 0 < gaps.max()
    ):
        ax.contour(*centres, gaps.T, levels=[0], colors="black", linewidths=1)
    ax.figure.colorbar(mesh, ax=ax, label="smallest gap (below 0, curves cross)")
    ax.set(xlabel=text(scan.map_names[0]), ylabel=text(scan.map_names[1]))
    return ax
