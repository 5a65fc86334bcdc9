"""What the plots share: axes, colours in the levels' order, and names that stay text."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxordinal.frames.tables.labels import label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK, GUIDE = "#31688e", "0.55"
_MOST_CURVES = 10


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


def places(ax: "Axes", values: Any) -> np.ndarray:
    """Where values stand on the x axis: numbers at themselves, anything else at labelled ticks."""
    values = np.asarray(values)
    if values.dtype.kind == "f":
        return values
    ax.set_xticks(np.arange(len(values)), [text(value) for value in values])
    return np.arange(len(values))
