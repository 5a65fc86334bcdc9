"""Ordinal regression on JAX, with proofs that the fitted probabilities are valid.

Names that need pandas, formulaic or SciPy load on first use, so array users never pay for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxordinal.errors import (
    ConvergenceError,
    CrossingError,
    DataError,
    OrdinalError,
    OrdinalWarning,
    SeparationError,
)
from jaxordinal.kernels.probabilities import category_probs, cumulative_logits, log_likelihood, log_prob
from jaxordinal.kernels.sampling import sample
from jaxordinal.model.penalties import ElasticNet, Firth, Ridge
from jaxordinal.validity.certificates import Certificate, certify
from jaxordinal.validity.domains import Box, Grid, Points, Polytope
from jaxordinal.validity.proofs import Proof
from jaxordinal.validity.sweep.sweep import Sweep, sweep

if TYPE_CHECKING:
    from jaxordinal import datasets, plot
    from jaxordinal.api.comparison import compare
    from jaxordinal.api.diagnostics import calibration, goodness_of_fit, residuals, scores
    from jaxordinal.api.effects import marginal_effects
    from jaxordinal.api.fit import fit, load
    from jaxordinal.api.functions import delta
    from jaxordinal.api.hypotheses import contrast_test, term_tests
    from jaxordinal.api.means import means
    from jaxordinal.api.parallelism import proportional_odds_test
    from jaxordinal.api.paths import Path, path
    from jaxordinal.api.resampling import Bootstrap, bootstrap
    from jaxordinal.api.result import Fit
    from jaxordinal.api.several_fits import pool, table
    from jaxordinal.api.simulation import simulate
    from jaxordinal.api.validity import check_validity
    from jaxordinal.api.validity_report import ValidityReport
    from jaxordinal.fitting.status import Status
    from jaxordinal.frames.survey import Survey
    from jaxordinal.kernels.head import Head
    from jaxordinal.likelihood.marginal import marginal_log_likelihood
    from jaxordinal.pipelines.estimate import Estimate, estimate
    from jaxordinal.pipelines.fitted import DesignRows, FittedModel
    from jaxordinal.pipelines.minibatches import GroupBatch, deal_groups

__version__ = "0.2.0.dev0"

__all__ = [
    "Bootstrap",
    "Box",
    "Certificate",
    "ConvergenceError",
    "CrossingError",
    "DataError",
    "DesignRows",
    "ElasticNet",
    "Estimate",
    "Firth",
    "Fit",
    "FittedModel",
    "Grid",
    "GroupBatch",
    "Head",
    "OrdinalError",
    "OrdinalWarning",
    "Path",
    "Points",
    "Polytope",
    "Proof",
    "Ridge",
    "SeparationError",
    "Status",
    "Survey",
    "Sweep",
    "ValidityReport",
    "bootstrap",
    "calibration",
    "category_probs",
    "certify",
    "check_validity",
    "compare",
    "contrast_test",
    "cumulative_logits",
    "datasets",
    "deal_groups",
    "delta",
    "estimate",
    "fit",
    "goodness_of_fit",
    "load",
    "log_likelihood",
    "log_prob",
    "marginal_effects",
    "marginal_log_likelihood",
    "means",
    "path",
    "plot",
    "pool",
    "proportional_odds_test",
    "residuals",
    "sample",
    "scores",
    "simulate",
    "sweep",
    "table",
    "term_tests",
]

_LAZY_MODULES = {
    "api.comparison": ["compare"],
    "api.diagnostics": ["calibration", "goodness_of_fit", "residuals", "scores"],
    "api.effects": ["marginal_effects"],
    "api.fit": ["fit", "load"],
    "api.functions": ["delta"],
    "api.means": ["means"],
    "api.several_fits": ["pool", "table"],
    "api.hypotheses": ["contrast_test", "term_tests"],
    "api.parallelism": ["proportional_odds_test"],
    "api.paths": ["Path", "path"],
    "api.resampling": ["Bootstrap", "bootstrap"],
    "api.result": ["Fit"],
    "api.simulation": ["simulate"],
    "api.validity": ["check_validity"],
    "api.validity_report": ["ValidityReport"],
    "pipelines.estimate": ["Estimate", "estimate"],
    "pipelines.fitted": ["DesignRows", "FittedModel"],
    "pipelines.minibatches": ["GroupBatch", "deal_groups"],
    "fitting.status": ["Status"],
    "frames.survey": ["Survey"],
    "kernels.head": ["Head"],
    "likelihood.marginal": ["marginal_log_likelihood"],
}
_LAZY = {name: module for module, names in _LAZY_MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name in ("datasets", "nnx", "numpyro", "plot", "sklearn"):
        return import_module(f"{__name__}.{name}")
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
