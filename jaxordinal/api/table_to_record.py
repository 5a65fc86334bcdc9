"""From checked options and a table to the record of a fit. `fit`, `update` and every refit come through here."""

import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxordinal.api.failures import explain
from jaxordinal.api.options import checked_options
from jaxordinal.api.record import Record, Schema, request_of
from jaxordinal.errors import DataError, suggestion, warn
from jaxordinal.fitting.aliasing import find_dependence
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.frames.aliasing import avoidable_columns
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.design_matrix import learn
from jaxordinal.frames.parquet.files import Files, names_files
from jaxordinal.frames.parquet.streaming import learn_stream
from jaxordinal.frames.plan import Plan
from jaxordinal.frames.tables.selection import Selection, Tally
from jaxordinal.frames.tables.table import Table
from jaxordinal.inference.optimum import Optimum, maximize
from jaxordinal.kernels.families import resolve
from jaxordinal.runtime.devices import Devices, digest
from jaxordinal.runtime.progress import progress_bar
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.stream import Data

_ONE_FIT_ONLY = {"optimizer": None, "mesh": None}  # they change only the path, and could not be pickled


def fit_record(
    data: Any,
    caller: Mapping[str, Any],
    options: dict[str, Any],
    *,
    quiet: bool = False,
    bins: np.ndarray | None = None,
) -> Record:
    """`options` holds every argument of `fit` but the data.

    Args:
        quiet: take fractional weights as meant.
        bins: merge the response's levels, into this category for each.
    """
    options, devices = checked_options(options), Devices(options["mesh"])
    shown = {name: value for name, value in options.items() if not isinstance(value, Table)}
    devices.agree("options", lambda: repr(shown | _ONE_FIT_ONLY | {"progress": None}), "Pass each the same.")
    source = _opened(data, devices, options["progress"])
    if isinstance(source, Files):
        devices = source.devices
        if options["optimizer"] is not None:
            raise DataError("optimizer= runs in one compiled loop, which cannot read files. Leave it out.")
    request, (family, _) = request_of(options), resolve(options["family"], options["link"])
    plan = Plan.of(request, source.header if isinstance(source, Files) else source, caller, ordered=family.ordered)
    blueprint, rows, selection = _read(plan, source, devices)
    if selection.fractional and request.cluster is None and not quiet:
        warn(
            f"The weights {request.weights!r} are not whole numbers. They are treated as frequencies, not as survey "
            "weights, so the standard errors depend on their sum. For survey weights, pass cluster=."
        )
    if bins is not None:
        blueprint, rows = replace(blueprint, response=blueprint.response.merged(bins)), rows.with_merged_levels(bins)
    schema = Schema.of(options, blueprint)
    if schema.penalty.differences and not blueprint.varying.names:
        raise DataError("Ridge(differences=...) has nothing to shrink, as no slope is cutpoint-specific.")

    with progress_bar("fit", "passes", schema.progress) as bar:

        def solve(schema: Schema, rows: Data) -> Optimum:
            task = schema.task(rows, schema.quadrature, devices)
            return maximize(replace(task, optimizer=options["optimizer"], on_passes=bar.update))

        schema, rows, optimum = _solve(solve, schema, rows, selection.tally)
    if isinstance(source, Files):
        return Record(schema, optimum, selection.tally, rows, None, source, devices)
    # Each host holds the whole table, so a later tool need not be called on all of them.
    return Record(
        schema,
        optimum,
        selection.tally,
        rows,
        selection.table,
        source,
        Devices(devices.local) if devices.n_hosts > 1 else devices,
    )


def refit(
    record: Record,
    changes: Mapping[str, Any],
    caller: Mapping[str, Any] | None = None,
    *,
    bins: np.ndarray | None = None,
) -> Record:
    """The same table, or `changes["data"]`, under some other options."""
    options = record.schema.options | _ONE_FIT_ONLY
    for name in changes.keys() - {*options, "data"}:
        raise TypeError(f"update() got an unknown option {name!r}.{suggestion(name, options)}")
    if "formula" not in changes:
        record.schema.blueprint.check_unchanged()
    data = record.held_source if changes.get("data") is None else changes["data"]
    # A new formula means what the caller's names mean now, and an old one what they meant then.
    layers = [dict(record.schema.blueprint.shared.context), dict(caller or {})]
    names = ChainMap(*(layers[::-1] if changes.keys() & {"formula", "scale"} else layers))
    return fit_record(data, names, {name: changes.get(name, value) for name, value in options.items()}, bins=bins)


def caller_names() -> Mapping[str, Any]:
    """What the code that called this function's caller can see, which a formula may use."""
    frame = sys._getframe(2)
    return ChainMap(dict(frame.f_locals), frame.f_globals)


def _read(plan: Plan, source: Table | Files, devices: Devices) -> tuple[Blueprint, Data, Selection]:
    if isinstance(source, Files):
        return learn_stream(plan, source)
    selection = plan.select(source)
    blueprint, rows = learn(plan, selection)
    devices.agree("tables", partial(_digest, rows), "Pass each the whole table, or its own Parquet files.")
    return blueprint, rows, selection


def _digest(rows: Problem) -> bytes:
    design = rows.design
    arrays = rows.y, rows.weights, rows.clusters, design.offset, *design.columns, *(g.index for g in design.groupings)
    return digest(array for array in arrays if array is not None)


def _solve(
    solve: Callable[[Schema, Data], Optimum], schema: Schema, rows: Data, tally: Tally
) -> tuple[Schema, Data, Optimum]:
    """The model and rows that could be fitted: without any aliased columns, which only a failure brings to light."""
    try:
        return schema, rows, solve(schema, rows)
    except FitFailure as error:
        failure = error
    if failure.status is Status.COLLINEAR and schema.blueprint.dependence is None:
        dependence = find_dependence(rows, in_location=not schema.penalty.slopes)
        if culprits := avoidable_columns(schema.blueprint, dependence):
            failure = FitFailure(Status.COLLINEAR, culprits)
        elif dependence.dropped.any():
            schema = replace(schema, blueprint=schema.blueprint.without_aliased(dependence))
            return _solve(solve, schema, rows.changed(dependence.reduced), tally)
    raise explain(failure, schema, tally)


def _opened(data: Any, devices: Devices, progress: bool) -> Table | Files:
    if isinstance(data, Files) and devices.mesh is not None:  # Another mesh may span other hosts.
        return Files(data.given, devices, progress)
    if isinstance(data, Table | Files):
        return data
    return Files(data, devices, progress) if names_files(data) else Table(data).snapshot()
