"""A domain in the user's own variables, read and checked."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError, listing, suggestion
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.formula.variables import Variable
from jaxordinal.frames.tables.columns import check_complete, rounded
from jaxordinal.frames.tables.labels import label, positions
from jaxordinal.frames.tables.table import Table
from jaxordinal.sources.problem import stacked

type Extent = tuple[float, float] | np.ndarray
"""An interval, or the codes of some levels."""
Extents = dict[str, Extent]


def read_extents(blueprint: Blueprint, domain: Mapping[str, Any]) -> Extents:
    """Every variable's extent. One that the domain leaves out keeps its observed range or levels."""
    check_names(blueprint, domain, "domain")
    blueprint.check_unchanged()
    variables = blueprint.variables
    extents = {name: _extent(v, domain[name]) if name in domain else _observed(v) for name, v in variables.items()}
    # Shared terms cannot move a gap, but a spline among them may end before the domain does.
    ends = {name: variable.decode(_finite_ends(variable, extents[name])) for name, variable in variables.items()}
    for encoding in (blueprint.shared, blueprint.scale):
        if len(encoding.knots):
            encoding.columns(ends, 2)
    return extents


def check_names(blueprint: Blueprint, names: Iterable[str], holder: str) -> None:
    variables = blueprint.variables
    others = {blueprint.offset, *(name for factor in blueprint.factors for name in factor.members)}
    for name in names:
        if name not in variables and name not in others:
            hint = suggestion(name, variables) or f" Its variables are {listing(variables, 12) or 'none'}."
            raise DataError(f"The {holder} names {name!r}, which is not a variable of the model.{hint}")


def read_patterns(blueprint: Blueprint, table: Table) -> np.ndarray:
    """The cutpoint-specific columns (q, n) of a table of covariate patterns."""
    if not table.n_rows:
        raise DataError("The domain has no rows.")
    blueprint.check_unchanged()
    values = {}
    for variable in blueprint.variables_of(blueprint.varying):
        column = variable.read(table)
        check_complete(f"The domain's column {variable.name!r}", column, table)
        values[variable.name] = column.array
    return varying_design(blueprint, values, table.n_rows)


def varying_design(
    blueprint: Blueprint, values: Mapping[str, np.ndarray], n_rows: int, *, must_be_finite: bool = True
) -> np.ndarray:
    """The cutpoint-specific columns (q, n) at these codes and numbers."""
    decoded = {name: blueprint.variables[name].decode(column) for name, column in values.items()}
    design = stacked(blueprint.complete.varying.columns(decoded, n_rows), n_rows)

    def point(row: int) -> str:
        return describe_point({name: blueprint.variables[name].display(at[row]) for name, at in values.items()})

    if must_be_finite and not np.isfinite(design).all():
        column, row = np.argwhere(~np.isfinite(design))[0]
        raise DataError(
            f"The term {blueprint.complete.varying.column_names[column]} is {design[column, row]} at {point(row)}, "
            "so the model is not defined on all of the domain. Narrow the domain."
        )
    if blueprint.dependence is None or not len(design):
        return design
    if (unknown := np.flatnonzero(blueprint.dependence.departures(list(design)).any(0))).size:
        raise DataError(
            f"The domain includes {point(unknown[0])}, where the data leave the gaps undetermined, as in an empty "
            "cell. Narrow the domain, or give it as a table of the patterns that matter."
        )
    return design[~blueprint.dependence.dropped[: len(design)]]


def describe_point(point: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} = {rounded(value) if isinstance(value, float) else label(value)}" for name, value in point.items()
    )


def _finite_ends(variable: Variable, extent: Extent) -> np.ndarray:
    """An extent's first and last value, with a typical one in place of an infinite one."""
    ends = np.take(extent, [0, -1])
    return np.where(np.isfinite(ends), ends, variable.example)


def _observed(variable: Variable) -> Extent:
    return variable.bounds if variable.levels is None else np.arange(len(variable.levels))


def _extent(variable: Variable, given: Any) -> Extent:
    name, items = variable.name, list(given) if pd.api.types.is_list_like(given) else [given]
    # A tuple of two is an interval also for a number that the formula treats as a factor.
    is_interval = isinstance(given, tuple) and len(given) == 2
    if variable.levels is not None and not (is_interval and variable.levels.dtype.kind in "iuf"):
        if not all(map(pd.api.types.is_scalar, items)):
            raise DataError(f"The domain of {name!r} must be a list of its levels, not {given!r}.")
        codes = positions(pd.Index(items), variable.levels)
        if not items or (codes < 0).any():
            unknown = listing(item for item, code in zip(items, codes, strict=True) if code < 0) or "no levels"
            raise DataError(f"The domain gives {name!r} {unknown}, but its levels are {listing(variable.levels, 12)}.")
        return np.unique(codes)
    try:
        lower, upper = map(float, items * 2 if len(items) == 1 else items)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{name!r} is numeric, so its domain is (lower, upper) or one number, not {given!r}."
        ) from error
    if not lower <= upper or lower == np.inf or upper == -np.inf:
        raise DataError(f"The domain of {name!r}, {given!r}, has reversed or NaN bounds.")
    if variable.levels is None:
        return lower, upper
    inside = np.flatnonzero((variable.levels >= lower) & (variable.levels <= upper))
    return _extent(variable, variable.levels[inside])
