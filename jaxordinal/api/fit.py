"""The two ways to a `Fit`: from a formula and a table, or from a file."""

__lazy_modules__ = ["jaxordinal.api.saving"]  # A fit does not need it.

import os
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from jaxordinal.api.result import Fit
from jaxordinal.api.saving import file
from jaxordinal.api.table_to_record import caller_names, fit_record
from jaxordinal.frames.options import Options, Quadrature
from jaxordinal.frames.survey import Survey
from jaxordinal.model.penalties import ElasticNet, Firth, Ridge


def fit(
    formula: str,
    data: Any,
    *,
    levels: Sequence[Any] | None = None,
    family: str = "cumulative",
    link: str = "logit",
    nonparallel: bool | str | Sequence[str] | Mapping[str, Any] = (),
    scale: str | Sequence[str] = (),
    absorb: str | Sequence[str] = (),
    thresholds: str = "flexible",
    weights: str | None = None,
    offset: str | None = None,
    quadrature: Quadrature = "auto",
    valid_on: Any = None,
    penalty: Ridge | ElasticNet | Firth | None = None,
    cluster: str | None = None,
    robust: bool = False,
    covariance: str | None = None,
    survey: Survey | None = None,
    subset: str | None = None,
    missing: str = "raise",
    optimizer: Any = None,
    max_steps: int = 500,
    progress: bool = True,
    mesh: Mesh | None = None,
) -> Fit:
    """Fit an ordinal regression by maximum likelihood, in float64.

        eta_j = (alpha_j - x'beta_j - z'b - offset) / exp(s'gamma),    b ~ N(0, G)

    so a positive slope moves mass to higher levels.

    Args:
        formula: such as "rating ~ temp + contact + (1 | judge)". It is evaluated as Python code. A censored
            response is "interval(lo, hi)": a closed range, or with one end infinite, strictly beyond the other.
        data: a pandas, polars or pyarrow table, which is not changed. Or, to stream them: a Parquet
            file or folder, a list of such files, or a pyarrow dataset.
        levels: the response's levels, lowest first. Needed unless it is numeric or an ordered categorical.
        family: "cumulative", "continuation", "adjacent" or "multinomial".
        link: "logit", "probit", "cloglog", "loglog" or "cauchit".
        nonparallel: terms of the formula whose slopes vary by cutpoint, or True for all. A mapping can give a term
            "linear", or a score for each cutpoint: its slopes are then a line in those.
        scale: terms of the scale model.
        absorb: columns that are factors of up to millions of levels. Their effects are fitted, but stay out of
            `params`; see `Fit.absorbed`.
        thresholds: "flexible", "equidistant" or "symmetric".
        weights: a column of frequencies. If they are not whole numbers, they get the errors of sampling weights.
        offset: a column that enters with slope 1.
        quadrature: 1 for Laplace, more for adaptive Gauss-Hermite nodes, or "auto" to use them if they matter.
        valid_on: a domain, as for `check_validity`, on which the probabilities must be valid.
            The observed rows are always included.
        penalty: a `Ridge`, an `ElasticNet` or `Firth()`.
        cluster: a column of independent clusters. Errors then come from their jackknife, in every later result.
        robust: use the sandwich with each observation, or each outermost group, as a cluster.
        covariance: "jackknife", "sandwich" or "model", in place of the default. The last two take `weights` as
            frequencies, whole or not.
        survey: a `Survey`, which gives the weights and the errors.
        subset: a column that is true in the rows to fit. A survey keeps its whole design for their errors.
        missing: "raise", or "drop" to leave incomplete rows out.
        optimizer: any Optax transformation. It runs first, and Newton's method finishes.
        max_steps: of Newton's method.
        progress: whether a long fit shows a progress bar.
        mesh: devices to shard the rows over. If it spans hosts, each must make this call.

    Raises:
        DataError: the table or an option cannot be used, or a parameter is not identified.
        SeparationError: no finite estimate exists.
        ConvergenceError: the maximum was not reached.

    >>> from jaxordinal.datasets import wine
    >>> round(fit("rating ~ temp + contact", wine()).loglik, 3)
    -86.492
    """
    options = Options(**{name: value for name, value in locals().items() if name != "data"})
    return Fit(fit_record(data, caller_names(), options))


def load(path: str | os.PathLike[str], data: Any = None, *, functions: Mapping[str, Any] | None = None) -> Fit:
    """Open a file that `Fit.save` wrote. No code from the file is run.

    Args:
        data: the rows that were fitted, for the tools that need them. They are fitted again, to check that.
        functions: the caller's own objects that the formula names, such as {"dose_curve": f, "pd.cut": pd.cut}.

    Raises:
        DataError: the file is damaged, altered or from a newer version, or it needs a function.
    """
    record = file.load(path, functions or {})
    return Fit(record if data is None else file.with_rows(record, data))
