"""From options and a table to the record of a fit. `fit`, `update` and every refit come through here."""

import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxordinal.api.failures import explain
from jaxordinal.api.options import checked_options
from jaxordinal.api.record import Record, Schema
from jaxordinal.errors import DataError, suggestion
from jaxordinal.fitting.aliasing import find_dependence
from jaxordinal.fitting.status import FitFailure, Status
from jaxordinal.fitting.support import open_levels, supported_levels
from jaxordinal.fitting.task import Task
from jaxordinal.frames.aliasing import avoidable_columns
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.design_matrix import learn
from jaxordinal.frames.options import Options, ParsedTerms
from jaxordinal.frames.parquet.files import Files, names_files
from jaxordinal.frames.parquet.streaming import learn_stream
from jaxordinal.frames.plan import Plan, nonparallel_terms
from jaxordinal.frames.sampling import with_sampling
from jaxordinal.frames.tables.selection import Tally
from jaxordinal.frames.tables.table import Table
from jaxordinal.frames.units import Cells
from jaxordinal.inference.optimum import Optimum, maximize
from jaxordinal.model.scaling import Parameters
from jaxordinal.runtime.devices import Devices, digest
from jaxordinal.runtime.progress import progress_bar
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.stream import Data

# A refit that changes only these has the columns that the fit had, though perhaps in another order.
_KEEPING_COLUMNS = {"link", "thresholds", "nonparallel", "quadrature", "valid_on", "penalty", "optimizer", "max_steps"}


def fit_record(data: Any, caller: Mapping[str, Any], options: Options) -> Record:
    return fitted(*prepared(data, caller, options))


def refit(
    record: Record,
    changes: Mapping[str, Any],
    caller: Mapping[str, Any] | None = None,
    *,
    bins: np.ndarray | None = None,
) -> Record:
    """The same table, or `changes["data"]`, under some other options, and on the fit's own devices.

    Args:
        bins: merge the response's levels, into this category for each.
    """
    known, blueprint = vars(record.schema.options), record.schema.blueprint
    for name in changes.keys() - {*known, "data"}:
        raise TypeError(f"update() got an unknown option {name!r}.{suggestion(name, known)}")
    if "formula" not in changes:
        blueprint.check_unchanged()
    options = replace(record.schema.options, mesh=record.devices.mesh)
    options = replace(options, **{name: changes[name] for name in changes.keys() & known})
    censoring = blueprint.response.censoring
    whole = blueprint.dependence is None and not (censoring and censoring.merged)
    if changes.keys() <= _KEEPING_COLUMNS and record.data is not None and whole:
        options, read = _rearranged(record, options)
    else:
        data = record.held_source if changes.get("data") is None else changes["data"]
        # A new formula means what the caller's names mean now, and an old one what they meant then.
        layers = [dict(blueprint.shared.context), dict(caller or {})]
        options, read = prepared(
            data, ChainMap(*(layers[::-1] if changes.keys() & {"formula", "scale"} else layers)), options
        )
    if bins is not None:
        merged = replace(read.blueprint, response=read.blueprint.response.merged(bins))
        read = read._replace(blueprint=merged, rows=read.rows.with_merged_levels(bins))
    return fitted(options, read)


class Read(NamedTuple):
    """A table, made ready to be fitted. The fields are those of a `Record`."""

    blueprint: Blueprint
    rows: Data
    tally: Tally
    used: Table | None
    source: Table | Files | None
    devices: Devices


def prepared(data: Any, caller: Mapping[str, Any], options: Options) -> tuple[Options, Read]:
    options, devices = _agreed(options)
    source = _opened(data, devices, options.progress)
    if isinstance(source, Files):
        _check_streams(options)
        blueprint, stream, tally = learn_stream(Plan.of(options, source.header, caller), source)
        read = Read(blueprint, stream, tally, None, source, source.devices)
    else:
        plan = Plan.of(options, source, caller)
        blueprint, rows, selection = learn(plan, plan.select(source))
        cells = Cells.of(options.survey, source, selection)
        rows = with_sampling(options, rows, selection, cells, [factor.name for factor in blueprint.factors])
        devices.agree("tables", lambda: digest(rows.arrays()), "Pass each the whole table, or its own Parquet files.")
        read = Read(blueprint, rows, selection.tally, selection.table, source, devices)
    return options, read


def _rearranged(record: Record, options: Options) -> tuple[Options, Read]:
    """The fit's own rows. If no column moves they are the very same object, so their packed copy serves again."""
    (options, devices), blueprint, rows = _agreed(options), record.schema.blueprint, record.data
    assert rows is not None
    if isinstance(record.source, Files):
        _check_streams(options)
    if (varying := nonparallel_terms(list(blueprint.terms), options)) != list(blueprint.varying.names):
        blueprint, order = blueprint.with_varying(varying)
        rows = rows.changed(partial(_with_location, order, len(blueprint.varying.column_names)))
    return options, Read(blueprint, rows, record.tally, record.used, record.source, devices)


def _with_location(order: list[int], n_varying: int, part: Problem) -> Problem:
    location = part.design.location
    columns = [location[column] for column in order]
    return replace(part, design=replace(part.design, varying=columns[:n_varying], shared=columns[n_varying:]))


def _agreed(options: Options) -> tuple[Options, Devices]:
    """The checked options, which every host must have been given alike."""
    options, devices = checked_options(options), Devices(options.mesh)
    valid_on = None if isinstance(options.valid_on, Table) else options.valid_on
    nonparallel = options.nonparallel
    if isinstance(nonparallel, ParsedTerms):  # A set prints in another order in each process.
        nonparallel = sorted(f"{term} {nonparallel.trends.get(term)}" for term in nonparallel.terms)
    shown = replace(options, valid_on=valid_on, nonparallel=nonparallel, optimizer=None, mesh=None, progress=True)
    devices.agree("options", lambda: repr(shown), "Pass each the same.")
    return options, devices


def _check_streams(options: Options) -> None:
    if options.absorb:
        raise DataError("absorb= passes over the rows many times, so it needs them in memory. Read the files first.")
    if options.optimizer is not None:
        raise DataError("optimizer= runs in one compiled loop, which cannot read files. Leave it out.")


def checked_schema(options: Options, read: Read) -> Schema:
    schema = Schema(replace(options, optimizer=None, mesh=None), read.blueprint)
    if options.absorb and options.optimizer is not None:
        raise DataError("optimizer= runs in one compiled loop, which cannot find absorbed effects. Leave it out.")
    if options.penalty.differences and not read.blueprint.varying.names:
        name = type(options.penalty).__name__
        raise DataError(f"{name}(differences=...) has nothing to shrink, as no slope is cutpoint-specific.")
    if schema.by_firth and (read.blueprint.response.censoring or read.rows.outline.sampling.robust):
        raise DataError(
            "Firth's penalty is the information of independent rows with exact responses, so it cannot be used with "
            "ranges, clusters, robust errors or sampling weights. Use penalty=jo.Ridge(1.0)."
        )
    return schema


def fitted(options: Options, read: Read, start: Parameters | None = None) -> Record:
    schema, devices = checked_schema(options, read), read.devices
    with progress_bar("fit", "passes", options.progress) as bar:

        def task_of(schema: Schema, rows: Data) -> Task:
            task = schema.task(rows, options.quadrature, devices)
            return replace(task, optimizer=options.optimizer, on_passes=bar.update, start=start)

        schema, rows, optimum = _solve(task_of, schema, read.rows, read.tally)
    if devices.n_hosts > 1 and not isinstance(read.source, Files):
        devices = Devices(devices.local)  # Each host holds the whole table, so a later tool needs no other.
    return Record(schema, optimum, read.tally, rows, read.used, read.source, devices)


def caller_names() -> Mapping[str, Any]:
    """What the code that called this function's caller can see, which a formula may use."""
    frame = sys._getframe(2)
    return ChainMap(dict(frame.f_locals), frame.f_globals)


def _solve(
    task_of: Callable[[Schema, Data], Task], schema: Schema, rows: Data, tally: Tally
) -> tuple[Schema, Data, Optimum]:
    """The model and rows that could be fitted, and their optimum.

    They lack any levels that have no mass, and any aliased columns, which only a failure brings to light.
    """
    try:
        kept = supported_levels(task := task_of(schema, rows))
        while True:
            if not kept.all():
                blueprint = replace(schema.blueprint, response=schema.blueprint.response.without_empty(kept))
                schema, rows = replace(schema, blueprint=blueprint), rows.with_levels(kept)
                task = task_of(schema, rows)
            optimum = maximize(task)
            if (kept := open_levels(task, optimum.parameters)).all():
                return schema, rows, optimum
    except FitFailure as error:
        failure = error
    if failure.status is Status.COLLINEAR and schema.blueprint.dependence is None:
        dependence = find_dependence(rows, in_location=not schema.shrinkage.bounds_slopes)
        if culprits := avoidable_columns(schema.blueprint, dependence):
            failure = FitFailure(Status.COLLINEAR, culprits)
        elif dependence.dropped.any():
            schema = replace(schema, blueprint=schema.blueprint.without_aliased(dependence))
            return _solve(task_of, schema, rows.changed(dependence.reduced), tally)
    raise explain(failure, schema, tally)


def _opened(data: Any, devices: Devices, progress: bool) -> Table | Files:
    if isinstance(data, Files) and devices.mesh is not None and devices != data.devices:  # It may span other hosts.
        return Files(data.given, devices, progress)
    if isinstance(data, Table | Files):
        return data
    return Files(data, devices, progress) if names_files(data) else Table(data).snapshot()
