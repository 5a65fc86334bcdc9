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
from jaxordinal.estimation.penalty import Ridge
from jaxordinal.kernels.probabilities import category_probs, cumulative_logits, log_likelihood, log_prob
from jaxordinal.kernels.sampling import sample
from jaxordinal.validity.certificates import Certificate, certify
from jaxordinal.validity.domains import Box, Grid, Points, Polytope
from jaxordinal.validity.sweeps import Sweep, sweep

if TYPE_CHECKING:
    from jaxordinal import datasets, plot
    from jaxordinal.api.fitting import fit
    from jaxordinal.api.result import Fit
    from jaxordinal.api.simulation import simulate
    from jaxordinal.api.validity import check_validity
    from jaxordinal.api.validity_report import ValidityReport
    from jaxordinal.estimation.estimate import Estimate, estimate

__version__ = "0.1.0.dev0"

__all__ = [
    "Box",
    "Certificate",
    "ConvergenceError",
    "CrossingError",
    "DataError",
    "Estimate",
    "Fit",
    "Grid",
    "OrdinalError",
    "OrdinalWarning",
    "Points",
    "Polytope",
    "Ridge",
    "SeparationError",
    "Sweep",
    "ValidityReport",
    "category_probs",
    "certify",
    "check_validity",
    "cumulative_logits",
    "datasets",
    "estimate",
    "fit",
    "log_likelihood",
    "log_prob",
    "plot",
    "sample",
    "simulate",
    "sweep",
]

_LAZY = {
    "Estimate": "estimation.estimate",
    "Fit": "api.result",
    "ValidityReport": "api.validity_report",
    "check_validity": "api.validity",
    "estimate": "estimation.estimate",
    "fit": "api.fitting",
    "simulate": "api.simulation",
}


def __getattr__(name: str) -> Any:
    if name in ("datasets", "plot"):
        return import_module(f"{__name__}.{name}")
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
