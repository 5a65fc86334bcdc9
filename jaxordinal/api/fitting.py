"""`fit`: from a formula and a table to a `Fit`."""

import sys
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from jaxordinal.api.failures import explain
from jaxordinal.api.record import Model, Record
from jaxordinal.api.result import Fit
from jaxordinal.errors import DataError, check_choice, listing
from jaxordinal.estimation.layout import THRESHOLDS
from jaxordinal.estimation.optimum import Quadrature, maximize
from jaxordinal.estimation.penalty import Ridge
from jaxordinal.estimation.problem import FitFailure
from jaxordinal.estimation.regions import Region, observed_region
from jaxordinal.estimation.search import Options
from jaxordinal.frames.blueprint import Request, learn
from jaxordinal.frames.domain import read_extents, read_patterns
from jaxordinal.frames.gaps import GapDomain
from jaxordinal.frames.table import Table
from jaxordinal.kernels.families import resolve
from jaxordinal.progress import progress_bar

_LONGEST_STRETCH = 1e7


def fit(
    formula: str,
    data: Any,
    *,
    levels: Sequence[Any] | None = None,
    family: str = "cumulative",
    link: str = "logit",
    nonparallel: bool | str | Sequence[str] = (),
    scale: str | Sequence[str] = (),
    thresholds: str = "flexible",
    weights: str | None = None,
    offset: str | None = None,
    quadrature: Quadrature = "auto",
    valid_on: Any = None,
    penalty: Ridge | None = None,
    missing: str = "raise",
    optimizer: Any = None,
    max_steps: int = 500,
    progress: bool = True,
) -> Fit:
    """Fit an ordinal regression by maximum likelihood, in float64.

        eta_j = (alpha_j - x'beta_j - z'b - offset) / exp(s'gamma),    b ~ N(0, G)

    so a positive slope moves mass to higher levels.

    Args:
        formula: such as "rating ~ temp + contact + (1 | judge)". It is evaluated as Python code.
        data: a pandas, polars or pyarrow table. It is not changed.
        levels: the response's levels, lowest first. Needed unless it is numeric or an ordered categorical.
        family: "cumulative", "continuation", "adjacent" or "multinomial".
        link: "logit", "probit", "cloglog", "loglog" or "cauchit".
        nonparallel: terms of the formula whose slopes vary by cutpoint, or True for all.
        scale: terms of the scale model.
        thresholds: "flexible", "equidistant" or "symmetric".
        weights: a column of frequencies.
        offset: a column that enters with slope 1.
        quadrature: 1 for Laplace, more for adaptive Gauss-Hermite nodes, or "auto" to use them if they matter.
        valid_on: a domain, as for `check_validity`, on which the probabilities must be valid.
            The observed rows are always included.
        penalty: a `Ridge`.
        missing: "raise", or "drop" to leave incomplete rows out.
        optimizer: any Optax transformation. It runs first, and Newton's method finishes.
        max_steps: of Newton's method.
        progress: whether a long fit shows a progress bar.

    Raises:
        DataError: the table or an option cannot be used, or a parameter is not identified.
        SeparationError: no finite estimate exists.
        ConvergenceError: the maximum was not reached.

    >>> from jaxordinal.datasets import wine
    >>> round(fit("rating ~ temp + contact", wine()).loglik, 3)
    -86.492
    """
    distribution = resolve(family, link)
    check_choice("thresholds", thresholds, THRESHOLDS)
    check_choice("missing", missing, ("raise", "drop"))
    _check_types(formula, weights, offset, penalty, optimizer, max_steps)
    penalty = Ridge() if penalty is None else penalty.checked()
    frame = sys._getframe(1)
    request = Request(formula, levels, nonparallel, scale, weights, offset, missing)
    caller = ChainMap(dict(frame.f_locals), frame.f_globals)
    blueprint, problem, selection = learn(request, Table(data), caller, ordered=distribution[0].ordered)
    model = Model(request, blueprint, family, link, thresholds, penalty, valid_on, quadrature)
    if penalty.differences and not blueprint.varying.names:
        raise DataError(
            "Ridge(differences=...) has nothing to shrink: no slope is cutpoint-specific. Pass nonparallel=."
        )

    with progress_bar("fit", "passes", progress) as bar:
        options = Options(penalty, *_region(model), optimizer, max_steps, bar.update)
        try:
            optimum = maximize(problem, *distribution, thresholds, quadrature, options)
        except FitFailure as failure:
            raise explain(failure, model, selection.tally) from None
    return Fit(Record(model, optimum, selection.tally, selection.table.snapshot()))


def _check_types(formula: Any, weights: Any, offset: Any, penalty: Any, optimizer: Any, max_steps: Any) -> None:
    for option, value, sound, wanted in (
        ("formula", formula, isinstance(formula, str), "text such as 'y ~ x'"),
        ("weights", weights, isinstance(weights, str | None), "the name of a column"),
        ("offset", offset, isinstance(offset, str | None), "the name of a column"),
        ("penalty", penalty, isinstance(penalty, Ridge | None), "a jo.Ridge"),
        ("optimizer", optimizer, optimizer is None or hasattr(optimizer, "init"), "such as optax.lbfgs()"),
        ("max_steps", max_steps, isinstance(max_steps, int) and max_steps > 0, "a positive integer"),
    ):
        if not sound:
            given = repr(value) if isinstance(value, int | float | str) else f"a {type(value).__name__}"
            raise DataError(f"{option} must be {wanted}, not {given}.")


def _region(model: Model) -> tuple[Region | None, Any]:
    """`valid_on` and its rays. It is read even where nothing can cross, so that a mistake in it shows."""
    domain, blueprint = model.valid_on, model.blueprint
    if domain is None:
        return None, None
    if not resolve(model.family, model.link)[0].can_cross:
        raise DataError(f"The {model.family} family gives valid probabilities everywhere. Leave valid_on out.")
    if not isinstance(domain, Mapping):
        return observed_region(read_patterns(blueprint, Table(domain))), None
    extents = read_extents(blueprint, domain)
    if not model.can_cross:
        return None, None
    region = GapDomain(blueprint, extents)
    if too_far := [name for name, stretch in region.stretch.items() if stretch > _LONGEST_STRETCH]:
        raise DataError(
            f"valid_on reaches so far beyond the observed {listing(too_far)} that rounding would decide whether "
            "the curves cross. Narrow the bounds, or make them infinite."
        )
    return region, region.gap.rays()
