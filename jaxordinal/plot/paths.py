"""Pictures of a penalty's path."""

from typing import TYPE_CHECKING

import numpy as np

from jaxordinal.api.labels import short_names
from jaxordinal.api.paths import Path
from jaxordinal.errors import DataError
from jaxordinal.plot.style import GUIDE, INK, axes, legend_beside, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED = 10


def path(result: Path, *, ax: "Axes | None" = None) -> "Axes":
    """Each slope against the strength. The first ten to leave 0 are named."""
    ax = _over_strengths(result, ax)
    slopes = result.params.iloc[:, len(result._schema.cutpoints) :]
    slopes = slopes.loc[:, (slopes != 0).any()]
    order = np.lexsort([-slopes.iloc[-1].abs(), (slopes == 0).sum()])
    named, others = slopes.iloc[:, order[:_MOST_NAMED]], slopes.iloc[:, order[_MOST_NAMED:]]
    if others.size:
        ax.plot(result.strengths, others, color="0.8", lw=0.6)
    for name, line in zip(short_names(named.columns, result._schema), named.to_numpy().T, strict=True):
        ax.plot(result.strengths, line, label=wrapped(name))
    ax.set(ylabel="slope")
    if named.size:
        legend_beside(ax, "")
    return ax


def path_scores(result: Path, *, ax: "Axes | None" = None) -> "Axes":
    """The cross-validated score against the strength, within one standard error."""
    ax = _over_strengths(result, ax)
    if (scores := result.cv_scores) is None:
        raise DataError("The path has no scores. Pass folds= to jo.path.")
    ax.plot(result.strengths, scores, color=INK)
    ax.fill_between(result.strengths, scores - result.cv_errors, scores + result.cv_errors, color=INK, alpha=0.18, lw=0)
    ax.set(ylabel=f"cross-validated {str(scores.name).replace('_', ' ')} score")
    return ax


def _over_strengths(result: Path, ax: "Axes | None") -> "Axes":
    """With a line at any best strength."""
    if not isinstance(result, Path):
        raise DataError(f"The first argument must be a Path, as jo.path returns, not a {type(result).__name__}.")
    ax = axes(ax)
    ax.set(xscale="log", xlabel="strength of the penalty")
    ax.xaxis.set_inverted(True)
    if result.best_strength is not None:
        ax.axvline(result.best_strength, color=GUIDE, lw=1)
    return ax
