"""Pictures of how well a fit meets its data."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxordinal.api import diagnostics
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import seeded
from jaxordinal.frames.tables.columns import holds_numbers, read_labels, read_numbers
from jaxordinal.inference.assessment import equal_bins
from jaxordinal.plot.style import GUIDE, axes, few, legend_beside, places, shades, text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 5000


def calibration(
    fit: Fit, by: str | None = None, *, bins: int = 10, random: str = "average", ax: "Axes | None" = None
) -> "Axes":
    """Observed (dots) against fitted (lines) cumulative proportions. See `jo.calibration`."""
    table, response = (
        diagnostics.calibration(fit, by, bins=bins, random=random),
        record_of(fit).schema.blueprint.response,
    )
    levels, ax = response.seen_levels[:-1], axes(ax)
    x, shown = places(ax, table.iloc[:: len(levels), 0]), few(len(levels))
    for cut, shade in zip(shown, shades(len(shown)), strict=True):
        observed, fitted = table.iloc[cut :: len(levels), -2:].to_numpy().T
        ax.plot(x, fitted, color=shade, label=f"\N{LESS-THAN OR EQUAL TO} {text(levels[cut])}")
        ax.plot(x, observed, "o", color=shade, ms=4)
    ax.set(xlabel=text(by or "predicted mean rank"), ylabel="cumulative proportion", ylim=(-0.03, 1.03))
    ax.set_title("observed (dots) and fitted (lines)", fontsize="medium")
    legend_beside(ax, response.name)
    return ax


def residuals(
    fit: Fit,
    against: str,
    kind: str = "surrogate",
    *,
    random: str = "average",
    seed: Any = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """Residuals against any column, coloured by response, with a running mean that should stay flat."""
    record, generator = record_of(fit), seeded(seed)
    values, weights = diagnostics.residuals(fit, kind, random=random, seed=seed), record.problem.frequencies
    ax = axes(ax)
    if holds_numbers(record.rows[against]) and record.rows[against].nunique() > 2:
        x = spread = read_numbers(record.rows, against).values
    else:
        labels = read_labels(record.rows, against).without_unseen()
        x = np.append(places(ax, labels.levels.to_numpy(object)), np.nan)[labels.codes]
        spread = x + generator.uniform(-0.2, 0.2, len(x))
    known = np.flatnonzero(~np.isnan(x))
    drawn = generator.permutation(known)[:_MOST_POINTS]
    colours = shades(record.schema.n_categories)[record.problem.y[drawn]]
    ax.scatter(spread[drawn], values.iloc[drawn], s=10, c=colours, alpha=0.6, lw=0)

    x, weights, bin_values = x[known], weights[known], values.to_numpy()[known]
    bins = equal_bins(x, weights, 12) if len(np.unique(x)) > 12 else np.unique(x, return_inverse=True)[1]
    ax.axhline(np.average(bin_values, weights=weights), color=GUIDE, lw=1)
    ax.plot(
        *(np.bincount(bins, weights * part) / np.bincount(bins, weights) for part in (x, bin_values)),
        "o-",
        color="black",
        ms=4,
    )
    ax.set(xlabel=text(against), ylabel=values.name)
    return ax
