"""Pictures of what a fit estimates, with intervals."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxordinal.api.labels import short_names
from jaxordinal.api.result import Fit, record_of
from jaxordinal.api.table_to_record import refit
from jaxordinal.errors import DataError, check_choice
from jaxordinal.frames.options import ParsedTerms
from jaxordinal.frames.plan import trends_of
from jaxordinal.inference.freedom import Reference
from jaxordinal.plot.reports import forest
from jaxordinal.plot.style import GUIDE, axes, forest_lines, places, shades, text

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    options: Any = record.schema.options
    penalty = (
        replace(options.penalty, differences=0) if options.penalty.differences and not toggled else options.penalty
    )
    changes = {"nonparallel": ParsedTerms(toggled, trends_of(options)), "quadrature": record.optimum.nodes}
    other = Fit(refit(record, changes | {"penalty": penalty}))
    free, shared = (fit, other) if term in blueprint.varying.names else (other, fit)

    ax, cutpoints = axes(ax), record_of(free).schema.cutpoints
    names, x = [f"{name}@{cut}" for cut in cutpoints], places(ax, cutpoints)
    ax.axhspan(*shared.confint(level).loc[name], color=GUIDE, alpha=0.2, lw=0)
    ax.axhline(shared.params[name], color=GUIDE, label="shared slope")
    bounds = free.confint(level).loc[names]
    ax.vlines(x, bounds.lower, bounds.upper, colors=shades(len(x)))
    ax.scatter(x, free.params[names], c=shades(len(x)), zorder=3, label="slope at the cutpoint")
    ax.set(
        xlabel=f"cutpoint of {text(blueprint.response.name)}",
        ylabel=f"slope of {text(*short_names([name], record.schema))}",
    )
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return ax


def odds_ratios(fit: Fit, *, level: float = 0.95, ax: "Axes | None" = None) -> "Axes":
    """Each coefficient's odds ratio and its interval, on a log axis."""
    table = fit.odds_ratios(level=level)
    ax = forest(table.set_axis(short_names(table.index, record_of(fit).schema)), ax=ax)
    ax.set(xlabel="ratio of the " + "\n".join(filter(None, [table.index.name, table.columns.name])))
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
    ax = forest_lines(axes(ax), estimate.index, estimate, estimate - critical, estimate + critical, null=0)
    ax.set(xlabel=f"conditional mode of {text(effect)}", ylabel=text(group))
    return ax
