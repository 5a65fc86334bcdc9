"""Pictures of what a fit estimates, with intervals."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxordinal.api.result import Fit, record_of
from jaxordinal.api.table_to_record import refit
from jaxordinal.errors import DataError, check_choice
from jaxordinal.frames.domains.extents import check_names, describe_point
from jaxordinal.frames.options import ParsedTerms
from jaxordinal.frames.tables.columns import read_numbers
from jaxordinal.inference.freedom import Reference
from jaxordinal.plot.style import GUIDE, INK, axes, few, places, shades, text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 100
_MOST_LABELS = 40


def probabilities(
    fit: Fit,
    variable: str,
    at: Mapping[str, Any] | None = None,
    *,
    random: str = "average",
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each level's probability, with its band, over the observed range of one variable.

    Args:
        at: values of other variables. The rest are held at their median or commonest level.
    """
    record = record_of(fit)
    blueprint, weights = record.schema.blueprint, record.problem.frequencies
    record.require_no_absorbed("A band", random)
    check_choice("variable", variable, blueprint.variables)
    check_names(blueprint, at or {}, "plot")
    if not all(map(pd.api.types.is_scalar, (at or {}).values())):
        raise DataError("at takes one value for each variable. Draw a plot for each.")
    held = {}
    for name, other in blueprint.variables.items():
        column = other.read(record.rows).array
        held[name] = other.display(
            _median(column, weights) if other.levels is None else np.bincount(column, weights).argmax()
        )
    if blueprint.offset:
        held[blueprint.offset] = _median(read_numbers(record.rows, blueprint.offset).values, weights)
    held = {name: value for name, value in {**held, **(at or {})}.items() if name != variable}
    known_variable = blueprint.variables[variable]
    separate = [known_variable.display(value) for value in known_variable.all_values()]
    values = np.array(separate, object) if separate else np.linspace(*known_variable.bounds, _POINTS)
    bands = fit.predict(pd.DataFrame({variable: values, **held}), random, interval=level, on_crossing="nan")

    ax = axes(ax)
    x, shown = places(ax, values), few(len(fit.levels))
    for order, (column, shade) in enumerate(zip(shown, shades(len(shown)), strict=True)):
        estimate, lower, upper = (bands[part].iloc[:, column] for part in ("estimate", "lower", "upper"))
        if not separate:
            ax.plot(x, estimate, color=shade, label=text(fit.levels[column]))
            ax.fill_between(x, lower, upper, color=shade, alpha=0.18, lw=0)
        else:
            beside = x + 0.5 * (order / (len(shown) - 1) - 0.5)
            ax.plot(beside, estimate, "o", color=shade, label=text(fit.levels[column]))
            ax.vlines(beside, lower, upper, colors=[shade])
    ax.set(xlabel=text(variable), ylabel="probability", ylim=(0, None))
    ax.set_title(text(f"at {describe_point(held)}") if held else "", fontsize="medium", wrap=True)
    ax.legend(title=text(blueprint.response.name), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def slopes(fit: Fit, column: str, *, level: float = 0.95, ax: "Axes | None" = None) -> "Axes":
    """One column's slope at each cutpoint, against its shared slope. It refits whichever of the two the fit lacks."""
    record = record_of(fit)
    blueprint = record.schema.blueprint
    owners = {name: term for term, names in blueprint.terms.items() for name in names}
    owners = {str(term): term for term, names in blueprint.terms.items() if len(names) == 1} | owners
    check_choice("column", column, owners)
    if record.schema.options.family == "multinomial":
        raise DataError("The multinomial family has no shared slope. Fit family='adjacent', and plot that.")
    term = owners[column]
    name = column if column in blueprint.terms[term] else blueprint.terms[term][0]
    toggled = frozenset(blueprint.varying.names) ^ {term}
    penalty = record.schema.options.penalty if toggled else replace(record.schema.options.penalty, differences=0)
    other = Fit(
        refit(record, {"nonparallel": ParsedTerms(toggled), "quadrature": record.optimum.nodes, "penalty": penalty})
    )
    free, shared = (fit, other) if term in blueprint.varying.names else (other, fit)

    ax, cutpoints = axes(ax), record_of(free).schema.cutpoints
    names, x = [f"{name}@{cut}" for cut in cutpoints], places(ax, cutpoints)
    ax.axhspan(*shared.confint(level).loc[name], color=GUIDE, alpha=0.2, lw=0)
    ax.axhline(shared.params[name], color=GUIDE, label="shared slope")
    bounds = free.confint(level).loc[names]
    ax.vlines(x, bounds.lower, bounds.upper, colors=shades(len(x)))
    ax.scatter(x, free.params[names], c=shades(len(x)), zorder=3, label="slope at the cutpoint")
    ax.set(xlabel=f"cutpoint of {text(blueprint.response.name)}", ylabel=f"slope of {text(name)}")
    ax.legend(frameon=False)
    return ax


def odds_ratios(fit: Fit, *, level: float = 0.95, ax: "Axes | None" = None) -> "Axes":
    """Each coefficient's odds ratio and its interval, on a log axis."""
    table = fit.odds_ratios(level=level)[::-1]
    ax = _forest(axes(ax), table.index, *table.to_numpy().T, null=1)
    meaning = "\n".join(filter(None, [table.index.name, table.columns.name]))
    ax.set(xscale="log", xlabel=f"ratio of the {meaning}")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
    return ax


def modes(
    fit: Fit, group: str | None = None, effect: str | None = None, *, level: float = 0.95, ax: "Axes | None" = None
) -> "Axes":
    """A caterpillar plot of one random effect's conditional modes; by default the first group's first effect."""
    if not fit.modes:
        raise DataError("The fit has no random effects.")
    group = group or next(iter(fit.modes))
    check_choice("group", group, fit.modes)
    effect = effect or fit.modes[group].columns[0]
    check_choice("effect", effect, list(fit.modes[group].columns))
    estimate = fit.modes[group][effect].sort_values()
    critical = Reference().critical(level) * np.sqrt(fit.mode_variances[group][effect].loc[estimate.index])
    ax = _forest(axes(ax), estimate.index, estimate, estimate - critical, estimate + critical, null=0)
    ax.set(xlabel=f"conditional mode of {text(effect)}", ylabel=text(group))
    return ax


def _forest(ax: "Axes", names: pd.Index, estimate: Any, lower: Any, upper: Any, *, null: float) -> "Axes":
    y, crowded = np.arange(len(names)), len(names) > _MOST_LABELS
    ax.axvline(null, color=GUIDE, lw=1)
    ax.hlines(y, lower, upper, color=INK, lw=0.5 if crowded else 1.5, alpha=0.4 if crowded else 1)
    ax.plot(estimate, y, "o", color=INK, ms=2 if crowded else 5)
    labels = [] if crowded else [text(name) for name in names]
    ax.set_yticks(y[: len(labels)], labels)
    ax.set_ylim(-0.7, len(y) - 0.3)
    return ax


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
