"""Pictures of means, and of any table of estimates."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxordinal.api.means import means
from jaxordinal.api.reference_grid import as_names, as_settings, typical_row
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import DataError, check_choice, listing
from jaxordinal.frames.domains.extents import check_names, describe_point
from jaxordinal.frames.tables.labels import label
from jaxordinal.plot.style import axes, few, forest_lines, legend_beside, places, shades, text, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 100
_NUMBERS = {"estimate", "odds_ratio", "se", "lower", "upper", "p_value", "statistic", "df", "z", "missing_information"}
_LEAST_WRITTEN = 0.12  # A narrower part of a bar has no room for its share.
_MOST_WRITTEN = 8  # Levels.


def probabilities(
    fit: Fit,
    variable: str,
    at: Mapping[str, Any] | None = None,
    *,
    by: str | None = None,
    random: str = "average",
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each level's probability, with its band, over the observed range of one variable.

    Args:
        at: values of other variables. The rest are held at their median or commonest level.
        by: a factor, or a number whose values `at` lists. Each of its values gets a style of line.
    """
    ax, x, groups = _panel(fit, variable, at, by, random, ax)
    shown, styles = few(len(fit.levels)), [("-", "o"), ("--", "s"), (":", "^"), ("-.", "D")]
    if len(groups) > len(styles):
        raise DataError(f"{by!r} has {len(groups)} values, and one panel can show {len(styles)}. List some in at=.")
    for number, rows in enumerate(groups.values()):
        bands = fit.predict(rows, random, interval=level, on_crossing="nan")
        for order, (column, shade) in enumerate(zip(shown, shades(len(shown)), strict=True)):
            lines = [bands[part].iloc[:, column] for part in ("estimate", "lower", "upper")]
            place = order * len(groups) + number, len(shown) * len(groups)
            _draw(ax, x, lines, place, shade, "" if number else text(fit.levels[column]), *styles[number])
    for name, (line, marker) in zip(groups if by else (), styles, strict=False):
        ax.plot([], [], line if x.dtype.kind == "f" else marker, color="0.3", label=wrapped(f"{by} = {name}"))
    ax.set(ylabel="probability", ylim=(0, None))
    legend_beside(ax, record_of(fit).schema.blueprint.response.name)
    return ax


def curves(
    fit: Fit,
    variable: str,
    at: Mapping[str, Any] | None = None,
    *,
    kind: str = "mean",
    by: str | None = None,
    q: float = 0.5,
    y: Any = None,
    random: str = "average",
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """The "mean", the "quantile" `q`, or the "exceedance" of a value `y`, over one variable, with its band.

    They are those of `jo.means`. `at` and `by` are as in `probabilities`, and each group gets a colour.
    """
    check_choice("kind", kind, ("mean", "quantile", "exceedance"))
    if kind == "exceedance" and (y is None or pd.api.types.is_list_like(y)):
        raise DataError("An exceedance curve needs one value of the response, as y=.")
    ax, x, groups = _panel(fit, variable, at, by, random, ax)
    for number, ((name, rows), shade) in enumerate(zip(groups.items(), shades(len(groups)), strict=True)):
        apart = f"each of the {len(rows)} rows"  # No variable is likely to have this name.
        each = rows.assign(**{apart: range(len(rows))})
        table = means(fit, kind=kind, by=apart, q=q, y=y, data=each, random=random, level=level)
        _draw(ax, x, [table.estimate, table.lower, table.upper], (number, len(groups)), shade, wrapped(name))
    response = record_of(fit).schema.blueprint.response.name
    names = {"mean": f"mean of {response}", "quantile": f"{q:g} quantile of {response}"}
    ax.set(ylabel=wrapped(names.get(kind, f"P({response} \N{GREATER-THAN OR EQUAL TO} {y})"), 45))
    if by:
        legend_beside(ax, by)
    return ax


def levels(fit: Fit, variables: str | Sequence[str], *, ax: "Axes | None" = None, **options: Any) -> "Axes":
    """Stacked bars of the levels' probabilities, one for each combination of the variables' values.

    The probabilities are those of `jo.means`, which takes the other arguments.
    """
    if refused := sorted(options.keys() & {"kind", "compare", "adjust"}):
        raise DataError(f"Stacked bars show probabilities, so they take no {refused[0]}=. Use plot.forest of jo.means.")
    table, ax = means(fit, variables, kind="probability", **options), axes(ax)
    count, keys = table.level.nunique(), _naming_columns(table.drop(columns="level"))
    shares, names = table.estimate.to_numpy().reshape(-1, count), table.level[:count]
    starts, bars, named = shares.cumsum(1) - shares, np.arange(len(shares)), set(few(count))
    for at, shade in enumerate(shades(count)):
        name = wrapped(names.iloc[at]) if at in named else ""
        drawn = ax.barh(bars, shares[:, at], left=starts[:, at], color=shade, label=name)
        if len(bars) <= 12 and count <= _MOST_WRITTEN:
            written = [f"{share:.0%}" if share >= _LEAST_WRITTEN else "" for share in shares[:, at]]
            ax.bar_label(drawn, written, label_type="center", color="white" if at < 0.6 * count else "black")
    places(ax, _row_labels(table[keys][::count]), upright=True)
    ax.set(xlim=(0, 1), xlabel="probability", ylabel=wrapped(", ".join(keys), 45), ylim=(len(bars) - 0.5, -0.5))
    legend_beside(ax, record_of(fit).schema.blueprint.response.name)
    return ax


def forest(table: pd.DataFrame, *, null: float | None = None, log: bool = False, ax: "Axes | None" = None) -> "Axes":
    """Any table with `estimate` or `odds_ratio`, `lower` and `upper`. Its other columns, or its index, name the rows.

    Args:
        null: where to draw a line, such as 0 for differences.
        log: whether the axis is logarithmic, as it always is for odds ratios.
    """
    from matplotlib import ticker

    columns = list(table.columns) if isinstance(table, pd.DataFrame) else []
    name = "odds_ratio" if "odds_ratio" in columns else "estimate"
    if absent := [column for column in (name, "lower", "upper") if column not in columns]:
        raise DataError(f"A forest plot needs a pandas DataFrame with the columns {listing(absent)}.")
    keys = _naming_columns(table)
    names, is_ratio = _row_labels(table[keys]) if keys else list(table.index), name == "odds_ratio"
    lines = (table[column].to_numpy(float)[::-1] for column in (name, "lower", "upper"))
    ax = forest_lines(axes(ax), names[::-1], *lines, null=1 if is_ratio and null is None else null)
    ax.set(xlabel=name.replace("_", " "), ylabel=wrapped(", ".join(map(str, keys)), 45))
    if log or is_ratio:
        ax.set(xscale="log")
        decades = np.log10(ax.get_xlim()[1] / ax.get_xlim()[0])
        ticks = ticker.LogLocator(subs=(1, 2, 5) if decades < 1.7 else (1,), numticks=5)
        ax.xaxis.set_major_locator(ticks if decades > 0.7 else ticker.MaxNLocator(4))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter(ticker.NullFormatter())
    return ax


def _naming_columns(table: pd.DataFrame) -> list[Any]:
    """Those that tell the rows apart, if any do."""
    keys = [column for column in table if column not in _NUMBERS]
    return [key for key in keys if table[key].nunique(dropna=False) > 1] or keys


def _row_labels(keys: pd.DataFrame) -> list[str]:
    return [", ".join(map(label, row)) for row in keys.astype(object).to_numpy()]


def _panel(
    fit: Fit, variable: str, at: Mapping[str, Any] | None, by: str | None, random: str, ax: "Axes | None"
) -> tuple["Axes", np.ndarray, dict[str, pd.DataFrame]]:
    """Labelled axes, the places on them, and each group's rows."""
    record, at = record_of(fit), as_settings(at)
    known = record.schema.blueprint.variables
    record.require_no_absorbed("A band", random)
    check_choice("variable", variable, known)
    check_names(record.schema.blueprint, at, "plot")

    def values_of(name: str) -> list[Any]:
        return [known[name].display(value) for value in known[name].all_values()]

    members = [None]
    if by is not None:
        check_choice("by", by, known.keys() - {variable})
        if not (members := np.atleast_1d(at[by]).tolist() if by in at else values_of(by)):
            raise DataError(f"{by!r} is a number, so say at which values, as in at={{{by!r}: [0, 1]}}.")
    held = {name: value for name, value in typical_row(record, at).items() if name not in (variable, *as_names(by))}
    if not all(map(pd.api.types.is_scalar, held.values())):
        raise DataError("at takes one value for each variable but that of by=. Draw a plot for each.")
    separate = values_of(variable)
    values = np.array(separate, object) if separate else np.linspace(*known[variable].bounds, _POINTS)
    rows, ax = pd.DataFrame({variable: values, **held}), axes(ax)
    ax.set(xlabel=text(variable))
    ax.set_title(text(f"at {describe_point(held)}") if held else "", fontsize="medium", wrap=True)
    return ax, places(ax, values), {label(one): rows.assign(**{by: one} if by else {}) for one in members}


def _draw(
    ax: "Axes", x: Any, lines: Any, place: tuple[int, int], shade: Any, name: str, style: str = "-", marker: str = "o"
) -> None:
    """A curve in its band, or at separate values, points that stand at their `place` among so many."""
    estimate, lower, upper = lines
    if x.dtype.kind == "f":
        ax.plot(x, estimate, style, color=shade, label=name)
        ax.fill_between(x, lower, upper, color=shade, alpha=0.18, lw=0)
    else:
        beside = x + 0.6 * ((place[0] + 0.5) / place[1] - 0.5)
        ax.plot(beside, estimate, marker, color=shade, label=name)
        ax.vlines(beside, lower, upper, colors=[shade])
