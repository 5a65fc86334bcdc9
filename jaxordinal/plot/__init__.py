"""Pictures of a fit. Each takes and returns matplotlib axes, and needs the `plot` extra."""

from jaxordinal.plot.checks import calibration, residuals
from jaxordinal.plot.crossings import cumulative, validity
from jaxordinal.plot.estimates import modes, odds_ratios, slopes
from jaxordinal.plot.paths import path, path_scores
from jaxordinal.plot.reports import curves, forest, levels, probabilities

__all__ = [
    "calibration",
    "cumulative",
    "curves",
    "forest",
    "levels",
    "modes",
    "odds_ratios",
    "path",
    "path_scores",
    "probabilities",
    "residuals",
    "slopes",
    "validity",
]
