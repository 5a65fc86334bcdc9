"""From checked options and a table to the record of a fit. `fit`, `update` and every refit come through here."""

import sys
from collections import ChainMap
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import fields, replace
from typing import Any

from jaxordinal.api.failures import explain
from jaxordinal.api.record import Model, Record
from jaxordinal.errors import DataError, check_choice, check_count, suggestion
from jaxordinal.estimation.layout import THRESHOLDS
from jaxordinal.estimation.optimum import Optimum, maximize
from jaxordinal.estimation.penalty import Ridge
from jaxordinal.estimation.problem import FitFailure
from jaxordinal.estimation.task import Task
from jaxordinal.frames.blueprint import Request, learn
from jaxordinal.frames.selection import Tally
from jaxordinal.frames.table import Table
from jaxordinal.kernels.families import resolve
from jaxordinal.progress import progress_bar


def fit_record(table: Table, caller: Mapping[str, Any], options: dict[str, Any]) -> Record:
    """`options` holds every argument of `fit` but the data."""
    _check(options)
    if isinstance(options["valid_on"], Mapping):  # refits must not see the caller's later edits
        options = options | {"valid_on": deepcopy(dict(options["valid_on"]))}
    family, _ = resolve(options["family"], options["link"])
    penalty = Ridge() if options["penalty"] is None else options["penalty"].checked()
    request = Request(**{field.name: options[field.name] for field in fields(Request)})
    blueprint, problem, selection = learn(request, table, caller, ordered=family.ordered)
    settings = {name: options[name] for name in ("family", "link", "thresholds", "valid_on", "quadrature")}
    model = Model(request, blueprint, penalty=penalty, **settings)
    if penalty.differences and not blueprint.varying.names:
        raise DataError("Ridge(differences=...) has nothing to shrink, as no slope is cutpoint-specific.")

    task = model.task(problem, options["quadrature"], options["max_steps"])
    with progress_bar("fit", "passes", options["progress"]) as bar:
        task = replace(task, options=replace(task.options, optimizer=options["optimizer"], on_pass=bar.update))
        optimum = _solve(task, model, selection.tally)
    # An optimiser changes only the path, and could not be pickled.
    return Record(model, optimum, problem, selection.tally, selection.table, table, options | {"optimizer": None})


def refit(record: Record, changes: Mapping[str, Any], caller: Mapping[str, Any] | None = None) -> Record:
    """The same table, or `changes["data"]`, under some other options."""
    for name in changes.keys() - {*record.options, "data"}:
        raise TypeError(f"update() got an unknown option {name!r}.{suggestion(name, record.options)}")
    table = Table(changes["data"]).snapshot() if "data" in changes else record.source
    options = {name: changes.get(name, value) for name, value in record.options.items()}
    # A new formula means what the caller's names mean now, and an old one what they meant then.
    layers = [dict(record.model.blueprint.shared.context), dict(caller or {})]
    return fit_record(table, ChainMap(*(layers[::-1] if changes.keys() & {"formula", "scale"} else layers)), options)


def caller_names() -> Mapping[str, Any]:
    """What the code that called this function's caller can see, which a formula may use."""
    frame = sys._getframe(2)
    return ChainMap(dict(frame.f_locals), frame.f_globals)


def _solve(task: Task, model: Model, tally: Tally) -> Optimum:
    try:
        return maximize(task)
    except FitFailure as failure:
        raise explain(failure, model, tally) from None


def _check(options: Mapping[str, Any]) -> None:
    check_choice("thresholds", options["thresholds"], THRESHOLDS)
    check_choice("missing", options["missing"], ("raise", "drop"))
    check_count("max_steps", options["max_steps"], 1)
    column: tuple[Any, str] = str | None, "the name of a column"
    for option, (kind, wanted) in {
        "formula": (str, "text such as 'y ~ x'"),
        "weights": column,
        "offset": column,
        "cluster": column,
        "robust": (bool, "True or False"),
        "penalty": (Ridge | None, "a jo.Ridge"),
        "optimizer": (tuple | None, "an Optax transformation, such as optax.lbfgs()"),
    }.items():
        if not isinstance(value := options[option], kind):
            given = repr(value) if isinstance(value, int | float | str) else f"a {type(value).__name__}"
            raise DataError(f"{option} must be {wanted}, not {given}.")
