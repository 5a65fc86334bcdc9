"""Odds ratios, by coefficient or between two profiles."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.likelihood import default_estimates
from jaxordinal.api.record import Record
from jaxordinal.errors import DataError, listing
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.domains.extents import check_names
from jaxordinal.frames.new_rows import NewRows
from jaxordinal.frames.tables.table import Table
from jaxordinal.inference.delta import log_odds_ratios
from jaxordinal.kernels.families import FAMILIES
from jaxordinal.sources.problem import Design


def odds_ratios(record: Record, profile: Any, reference: Any, level: float) -> pd.DataFrame:
    schema = record.schema
    if schema.options.link != "logit":
        raise DataError(
            f"Slopes of the {schema.options.link} link are not log odds ratios. Use confint(), or compare predictions."
        )
    if profile is None and reference is None:
        if schema.blueprint.scale.names:
            raise DataError(
                "With scale terms, an odds ratio depends on the cutpoint and on the other covariates. "
                "Compare two profiles: odds_ratios(profile, reference)."
            )
        logs = default_estimates(record, level).iloc[len(schema.cutpoints) :][["estimate", "lower", "upper"]]
    else:
        logs = _between_profiles(record, profile, reference, level)
    with np.errstate(over="ignore"):
        table = np.exp(logs.rename(columns={"estimate": "odds_ratio"}))
    conditional = "conditional on the group" if schema.blueprint.factors else None
    return table.rename_axis(index=f"odds of {FAMILIES[schema.options.family].odds}", columns=conditional)


def _between_profiles(record: Record, profile: Any, reference: Any, level: float) -> pd.DataFrame:
    if not isinstance(profile, Mapping) or not isinstance(reference, Mapping):
        raise DataError("odds_ratios compares two mappings, such as ({'dose': 10}, {'dose': 0, 'arm': 'drug'}).")
    optimum, cutpoints = record.optimum, record.schema.cutpoints
    reference = {**_cancelling(record.schema.blueprint, profile), **reference}
    blueprint, pair = record.schema.blueprint, pd.DataFrame([{**reference, **profile}, reference])
    check_names(blueprint, pair.columns, "profile")
    rows = NewRows(blueprint, Table(pair), "none")
    if len(rows.rows) < 2:
        raise DataError(f"The reference or the profile has no value for {listing(pair.columns[pair.isna().any()])}.")
    estimate, errors = log_odds_ratios(record.latent(_comparable(blueprint, rows, pair)), optimum.covariance)
    names = cutpoints if len(estimate) == len(cutpoints) else ["every cutpoint"]
    margin = errors.margin(level)
    return pd.DataFrame({"estimate": estimate, "lower": estimate - margin, "upper": estimate + margin}, names)


def _comparable(blueprint: Blueprint, rows: NewRows, pair: pd.DataFrame) -> Design:
    """The two profiles' design. What the fit cannot estimate of them may still cancel from their ratio."""
    if blueprint.dependence is None or blueprint.scale.names:
        return rows.design()
    design = NewRows(blueprint.complete, Table(pair), "none").design()
    first, second = blueprint.dependence.departures(design.location).T
    return blueprint.dependence.kept_columns(design) if np.allclose(first, second, 1e-9, 0) else rows.design()


def _cancelling(blueprint: Blueprint, profile: Mapping[str, Any]) -> dict[str, Any]:
    """Some value for each variable that cancels from the ratio, and so need not be given."""
    if blueprint.scale.names:
        return {}
    scopes = [*blueprint.scopes(blueprint.varying).values(), *blueprint.scopes(blueprint.shared).values()]
    involved = {name for scope in scopes if profile.keys() & scope for name in scope}
    idle = {name: v.display(v.example) for name, v in blueprint.variables.items() if name not in involved}
    return idle | ({blueprint.offset: 0.0} if blueprint.offset and blueprint.offset not in profile else {})
