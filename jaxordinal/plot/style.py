"""What the plots share: axes, colours in the levels' order, and names that stay text."""

import re
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxordinal.frames.tables.labels import label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK, GUIDE = "#31688e", "0.55"
_MOST_CURVES = 10
_CROWD = 40
_LINE = 24  # Characters.
_GAP = 1.15  # Of a label's size, to the start of the next.


def axes(ax: "Axes | None") -> "Axes":
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def shades(count: int) -> Any:
    """From dark to light, so that they show an order also in grey."""
    from matplotlib import colormaps

    return colormaps["viridis"](np.linspace(0.05, 0.85, count))


def few(count: int) -> np.ndarray:
    """Evenly spread positions, no more than a legend can hold."""
    return np.unique(np.linspace(0, count - 1, _MOST_CURVES).round().astype(int))


def text(name: Any) -> str:
    """matplotlib reads a pair of dollar signs as mathematics, and leaves a label that starts with _ out of a legend."""
    return re.sub("^_", " _", label(name).replace("$", r"\$"))


def wrapped(name: Any, width: int = _LINE, lines: int = 2) -> str:
    """On a few short lines. What is too long loses its middle, since its ends tell it from its neighbours."""
    whole, keep = label(name), width * lines
    while len(parts := textwrap.wrap(whole, width, break_on_hyphens=False) or [whole]) > lines:
        keep -= 2
        whole = f"{label(name)[: keep // 2]}\N{HORIZONTAL ELLIPSIS}{label(name)[-(keep // 2) :]}"
    return text("\n".join(parts) if len(parts) > 1 else whole)


def legend_beside(ax: "Axes", title: str) -> None:
    ax.legend(title=wrapped(title), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def places(ax: "Axes", values: Any, *, upright: bool = False) -> np.ndarray:
    """Where values stand on the x axis, or `upright` on the y axis: floats at themselves, all else at labelled ticks.

    Labels that lack room take one line, then turn, and then only some are shown.
    """
    from matplotlib import rcParams
    from matplotlib.font_manager import FontProperties

    if not upright and np.asarray(values).dtype.kind == "f":
        return np.asarray(values)
    count, axis = len(values), ax.yaxis if upright else ax.xaxis
    size = FontProperties(size=rcParams["ytick.labelsize" if upright else "xtick.labelsize"]).get_size_in_points()
    # In lines of text, for each tick. A legend may yet take some of the width.
    room = (ax.bbox.height if upright else 0.7 * ax.bbox.width) * 72 / ax.figure.dpi / size / _GAP / max(count, 1)
    labels, step = [wrapped(value, max(min(int(1.6 * room), _LINE), 8), 3) for value in values], 1
    is_turned = not upright and any(
        len(line) > 1.6 * room or "\N{HORIZONTAL ELLIPSIS}" in line for name in labels for line in name.split("\n")
    )
    if upright or is_turned:
        lines, step = int(np.clip(room / 1.3, 1, 4 if upright else 2)), int(np.ceil(1.05 / room))
        labels = [wrapped(value, _LINE + 16 * upright, lines) for value in values]
    axis.set_ticks(np.arange(0, count, step), labels[::step], rotation=90 * is_turned)
    return np.arange(count)


def forest_lines(ax: "Axes", names: Any, estimate: Any, lower: Any, upper: Any, *, null: float | None) -> "Axes":
    y, crowded = places(ax, list(names), upright=True), len(names) > _CROWD
    if null is not None:
        ax.axvline(null, color=GUIDE, lw=1)
    ax.hlines(y, lower, upper, color=INK, lw=0.5 if crowded else 1.5, alpha=0.4 if crowded else 1)
    ax.plot(estimate, y, "o", color=INK, ms=2 if crowded else 5)
    ax.locator_params("x", nbins=4)
    ax.set_ylim(-0.7, len(y) - 0.3)
    return ax
