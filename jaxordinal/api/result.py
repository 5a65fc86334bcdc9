"""`Fit`: a fitted model with the user's names."""

__lazy_modules__ = ["jaxordinal.api", "jaxordinal.api.saving", "jaxordinal.api.summary"]  # A fit needs none of them.

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api import bulk_prediction, likelihood, odds, prediction, pytrees, tables
from jaxordinal.api.record import Record
from jaxordinal.api.saving import file
from jaxordinal.api.summary import Summary, summarize
from jaxordinal.api.table_to_record import caller_names, refit
from jaxordinal.errors import DataError
from jaxordinal.frames.parquet.files import names_files
from jaxordinal.pipelines.fitted import DesignRows, FittedModel
from jaxordinal.runtime.devices import check_memory


class Fit:
    """A converged ordinal regression, as `fit` returns it.

    Parameters are named "1|2" (thresholds), "x" (shared slopes), "x@1|2" (cutpoint-specific
    slopes) and "scale:x". Errors come from the observed information, the jackknife or a sandwich. A
    parameter that the data cannot estimate, as for an empty cell, is NaN.
    """

    def __init__(self, record: Record) -> None:
        self._record = record

    def __reduce__(self) -> Any:
        return Fit, (self._record.with_fitted_rows_only(),)

    def __copy__(self) -> "Fit":
        return Fit(self._record)

    def __deepcopy__(self, memo: Any) -> "Fit":
        return Fit(self._record)  # Nothing changes a record, and a copy stays in this process.

    def __repr__(self) -> str:
        schema = self._record.schema
        return (
            f"<Fit {schema.options.formula!r}: {schema.options.family} {schema.options.link}, loglik {self.loglik:.3f}>"
        )

    @property
    def params(self) -> pd.Series:
        """The thresholds, the slopes in the formula's order, then the scale slopes."""
        return tables.estimates(self._record)

    @property
    def se(self) -> pd.Series:
        """The standard errors of `params`."""
        return tables.errors(self._record)

    @property
    def cov(self) -> pd.DataFrame:
        """The covariance of `params`, formed on each request."""
        names = self.params.index
        check_memory(f"The covariance of {len(names):,} parameters", 3 * len(names) ** 2, "Use se or contrast_test.")
        matrix = self._record.optimum.covariance.between(np.maximum(self._record.schema.sources, 0))
        unknown = self.se.isna().to_numpy()
        matrix[unknown] = matrix[:, unknown] = np.nan
        return pd.DataFrame(matrix, names, names)

    @property
    def levels(self) -> list[Any]:
        """The response's levels in order, with any that were declared but never seen."""
        return self._record.schema.blueprint.response.levels.tolist()

    @property
    def loglik(self) -> float:
        """Without any penalty. Under sampling weights it is a pseudo-likelihood."""
        return self._record.optimum.loglik

    @property
    def loglik_error(self) -> float:
        """The standard error that the iterative solver of large crossed factors leaves in `loglik`. Otherwise 0."""
        return self._record.optimum.loglik_error

    @property
    def n_params(self) -> int:
        """Free parameters, variance components and finite absorbed effects included."""
        return self._record.n_params

    @property
    def n_obs(self) -> float:
        """The rows used, or the sum of their frequency weights."""
        return self._record.n_obs

    @property
    def quadrature(self) -> int:
        """The nodes for each random effect that the fit ended with. 1 is Laplace."""
        return self._record.optimum.nodes

    @property
    def aic(self) -> float:
        """2 `n_params` - 2 `loglik`. A penalty or sampling weights leave a fit none."""
        return self._criterion(2)

    @property
    def bic(self) -> float:
        """log(`n_obs`) `n_params` - 2 `loglik`. A penalty or sampling weights leave a fit none."""
        return self._criterion(np.log(self.n_obs))

    @property
    def random_cov(self) -> dict[str, pd.DataFrame]:
        """G, by group."""
        pairs = zip(self._record.schema.blueprint.factors, self._record.optimum.parameters.random, strict=True)
        return {f.name: pd.DataFrame(matrix, f.effects, f.effects, copy=True) for f, matrix in pairs}

    @property
    def modes(self) -> dict[str, pd.DataFrame]:
        """The conditional modes of b, by group, with a row for each level."""
        return tables.by_level(self._record, [effects.modes for effects in self._record.optimum.effects])

    @property
    def mode_variances(self) -> dict[str, pd.DataFrame]:
        """The conditional variances of b, given the data and the estimates, laid out as `modes`."""
        variances = [np.einsum("gii->gi", effects.covariances) for effects in self._record.optimum.effects]
        return tables.by_level(self._record, variances)

    @property
    def absorbed(self) -> dict[str, pd.Series]:
        """The effects of each factor of `absorb=`, by level. Their mean over the fitted rows, with any weights, is 0.

        A level whose responses are all lowest or all highest has an infinite effect.
        """
        factors, effects = self._record.schema.blueprint.absorbed, self._record.optimum.absorbed
        if factors is None or effects is None:
            return {}
        pairs = zip(factors.levels.items(), factors.by_level(effects), strict=True)
        return {name: pd.Series(values, levels.rename(name), name="effect") for (name, levels), values in pairs}

    def confint(
        self, level: float = 0.95, *, method: str | None = None, names: str | Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Intervals for `params`, or those of `names`, in columns `lower` and `upper`.

        Args:
            method: "wald", or "profile" for the likelihood's own, which is the default under Firth's penalty.
                That adds the random effects' standard deviations, as "sd(Intercept | g)".
        """
        likelihood.require_errors(self._record, "An interval")
        method = likelihood.chosen_method(self._record, method, "profile")
        names = [names] if isinstance(names, str) else names
        if method == "profile":
            return likelihood.profile_intervals(self._record, names, level)
        table = tables.coefficients(self._record, level)[["lower", "upper"]]
        return (
            table
            if names is None
            else table.iloc[likelihood.positions_of(names, {n: at for at, n in enumerate(table.index)})]
        )

    def update(self, **options: Any) -> "Fit":
        """A new fit, with some arguments of `fit` changed. `optimizer` is not carried over."""
        return Fit(refit(self._record, options, caller_names()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit as plain data, for `load`. The file holds no training rows, and appears whole or not at all.

        Raises:
            DataError: the formula runs code that `load` would refuse.
        """
        file.save(self._record, path)

    def variance_components(self, level: float = 0.95) -> pd.DataFrame:
        """The random effects' standard deviations and correlations, with Wald intervals.

        Intervals are formed for log(sd) and atanh(correlation), and are NaN on the boundary.
        """
        return tables.variance_components(self._record, level)

    def odds_ratios(self, profile: Any = None, reference: Any = None, *, level: float = 0.95) -> pd.DataFrame:
        """Odds ratios with intervals. The table's heading says which odds they are.

        With no arguments, exp(slope) for each coefficient, as in `confint`. With two mappings of variables to
        values, the odds at `profile` over those at `reference`, which is the meaningful ratio
        under interactions, splines and scale terms. `profile` takes what it leaves out from `reference`.
        """
        return odds.odds_ratios(self._record, profile, reference, level)

    def predict(
        self,
        data: Any = None,
        random: str = "fitted",
        *,
        kind: str = "probability",
        q: float = 0.5,
        y: Any = None,
        interval: float | None = None,
        on_crossing: str = "raise",
        on_unknown: str = "raise",
        to: str | os.PathLike[str] | None = None,
        keep: str | Sequence[str] | None = None,
    ) -> Any:
        """Predictions for each row of `data`, or of the fitted rows. A row with a missing value gets NaN.

        Args:
            data: a table, or Parquet files as for `fit`.
            random: "fitted" uses a known group's mode and integrates over a new group; "zero" sets
                the effects to 0; "average" integrates over them all. Absorbed effects enter unless it is "zero".
            kind: "probability", "cumulative" (P(Y <= y)) or "exceedance" (P(Y >= y)) give a DataFrame with a
                column for each level.
                "class" (the most probable level), "mean" and "quantile" give a Series.
            q: the quantile: the lowest level whose cumulative probability reaches it.
            y: for "exceedance", any values in place of the levels.
            interval: a confidence level. The result then holds "estimate", "lower" and "upper",
                each shaped like the plain prediction. The bounds stay inside the possible range.
            on_crossing: "raise", or "nan" to blank the rows where a probability would be negative.
            on_unknown: "raise", or "nan" to blank the rows with a factor's level that the fit never saw.
            to: a Parquet file to write the predictions to, part by part, in place of returning them.
            keep: columns of `data` to copy into that file, such as identifiers.

        Raises:
            CrossingError: cumulative curves cross at some row.
        """
        request = prediction.Request(random, kind, q, y, interval, on_crossing, on_unknown).checked()
        if to is not None:
            return bulk_prediction.to_file(self._record, data, request, to, () if keep is None else keep)
        if keep is not None:
            raise DataError("keep= names columns to copy into the file of to=. Pass that, or leave keep out.")
        if names_files(data):
            return bulk_prediction.from_files(self._record, data, request)
        return prediction.predict(self._record, self._record.table(data), request)

    def to_jax(self) -> FittedModel:
        """The model as a pytree, in float64 if JAX has that enabled, and otherwise in float32.

        In float32, gaps that rounding could close are widened by that much, so the fit stays valid where it was.
        """
        return pytrees.fitted_model(self._record)

    def design(self, data: Any = None, random: str = "fitted", *, on_unknown: str = "raise") -> DesignRows:
        """The rows of `data`, or the fitted rows, as NumPy arrays in float64 for the model of `to_jax`.

        The arguments are those of `predict`. A row with a missing value holds NaN.
        """
        return pytrees.design_rows(self._record, self._record.table(data), random, on_unknown)

    def summary(self, level: float = 0.95) -> Summary:
        """A report that prints in a terminal and displays in a notebook."""
        has_none = self._record.schema.penalised or self._record.optimum.weighted
        criteria = {} if has_none else {"AIC": self.aic, "BIC": self.bic}
        return summarize(self._record, criteria, level)

    def _criterion(self, price: float) -> float:
        if self._record.schema.penalised:
            raise DataError("A penalised fit has no AIC or BIC, as it has no whole number of free parameters.")
        if self._record.optimum.weighted:
            raise DataError(
                "Sampling weights make a pseudo-likelihood, which changes with their scale, so it has no AIC or BIC. "
                "Use jo.term_tests; or, if the weights are frequencies, pass covariance='model'."
            )
        return float(price * self.n_params - 2 * self.loglik)


def record_of(fit: Fit) -> Record:
    """What the functions that take a fit work from."""
    if not isinstance(fit, Fit):
        raise DataError(f"The first argument must be a Fit, as jo.fit returns, not a {type(fit).__name__}.")
    return fit._record
