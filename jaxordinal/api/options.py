"""The checks of `fit`'s options that need no table."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.regions import Withheld
from jaxordinal.errors import DataError, check_choice, check_count
from jaxordinal.frames.options import Options
from jaxordinal.frames.survey import Survey
from jaxordinal.frames.tables.table import Table
from jaxordinal.model.model import THRESHOLDS
from jaxordinal.model.penalties import Ridge, StatedPenalty
from jaxordinal.pipelines.arguments import plain_marks


def checked_options(given: Options) -> Options:
    """The options as a fit keeps them, safe from the caller's later edits."""
    options = vars(given) | {name: _term_list(name, getattr(given, name)) for name in ("nonparallel", "scale")}
    options = {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}
    options["absorb"] = _column_list(given.absorb)
    check_choice("thresholds", options["thresholds"], THRESHOLDS)
    check_choice("missing", options["missing"], ("raise", "drop"))
    check_count("max_steps", options["max_steps"], 1)
    column: tuple[Any, str] = str | None, "the name of a column"
    for option, (kind, wanted) in {
        "formula": (str, "text such as 'y ~ x'"),
        "weights": column,
        "offset": column,
        "cluster": column,
        "subset": column,
        "survey": (Survey | None, "a jo.Survey"),
        "robust": (bool, "True or False"),
        "penalty": (StatedPenalty | None, "a jo.Ridge, a jo.ElasticNet or jo.Firth()"),
        "optimizer": (tuple | None, "an Optax transformation, such as optax.lbfgs()"),
    }.items():
        if not isinstance(value := options[option], kind):
            shown = repr(value) if isinstance(value, int | float | str) else f"a {type(value).__name__}"
            raise DataError(f"{option} must be {wanted}, not {shown}.")
    copies: dict[str, Any] = {
        name: deepcopy(value) for name, value in options.items() if isinstance(value, list | dict)
    }
    if not isinstance(options["valid_on"], Mapping | Withheld | None):
        domain = options["valid_on"]
        copies["valid_on"] = domain if isinstance(domain, Table) else Table(domain).snapshot()
    copies["penalty"] = (options["penalty"] or Ridge()).checked()
    copies["survey"] = options["survey"] and options["survey"].checked()
    _check_errors(checked := Options(**options | copies))
    return checked


def _check_errors(options: Options) -> None:
    """Each of these options says how the rows were drawn, so they must agree."""
    if options.covariance is not None:
        check_choice("covariance", options.covariance, ("jackknife", "sandwich", "model"))
    given = [name for name in ("weights", "cluster", "robust", "covariance") if getattr(options, name)]
    if options.survey is not None and given:
        raise DataError(
            f"survey= decides the weights and the errors, so leave {given[0]}= out. In a jo.Survey, name the "
            "sampling weights as weights= and the clusters as psu=."
        )
    if options.covariance == "model" and (ignored := [name for name in given if name in ("cluster", "robust")]):
        raise DataError(
            f"covariance='model' takes the rows as independent, against {ignored[0]}=. Leave one of them out; in "
            f"update, pass covariance=None or {ignored[0]}={'None' if ignored[0] == 'cluster' else 'False'}."
        )


def _column_list(names: Any) -> tuple[str, ...]:
    listed = () if names is None else tuple(names) if isinstance(names, list | tuple | pd.Index) else (names,)
    if not all(isinstance(name, str) for name in listed):
        raise DataError(f"absorb must be the name of a column or a list of them, not a {type(names).__name__}.")
    return tuple(dict.fromkeys(listed))


def _term_list(option: str, terms: Any) -> Any:
    """None names no term. A mapping names those that it marks as True, or for `nonparallel`, with scores."""
    if isinstance(terms, Mapping):
        marks = plain_marks(terms)
        if all(mark is True for mark in marks.values()):
            return list(marks)
        if option != "nonparallel" or not all(mark is True or isinstance(mark, str | list) for mark in marks.values()):
            scores = ", or give it 'linear' or a list of scores" * (option == "nonparallel")
            raise DataError(f"{option}={terms!r} must mark each term as True or False{scores}; or be a list of terms.")
        return marks
    return () if terms is None else terms
