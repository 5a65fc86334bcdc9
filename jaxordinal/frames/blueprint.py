"""From a formula and a table to a problem of arrays, and the blueprint that repeats it on new rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from formulaic.parser.types import Term

from jaxordinal.errors import DataError, listing, suggestion, warn
from jaxordinal.estimation.problem import Design, Grouping, Problem, elimination_order, lies_within
from jaxordinal.frames.columns import Labels, Numbers, check_not_numbers, check_spelling, read_labels, read_numbers
from jaxordinal.frames.encoding import Encoding, with_intercept
from jaxordinal.frames.formula import (
    expand_dot,
    expression,
    named_terms,
    names_in,
    parse,
    parse_terms,
    without_intercept,
)
from jaxordinal.frames.groups import GroupFactor, learn_groups
from jaxordinal.frames.response import Response, read_response
from jaxordinal.frames.selection import Column, Key, Selection, select_rows
from jaxordinal.frames.table import Table
from jaxordinal.frames.variables import Usage, Variable, find_usage

MAX_FACTOR_LEVELS = 5000


@dataclass(frozen=True)
class Request:
    """The options of `fit` that concern the table."""

    formula: str
    levels: Sequence[Any] | None
    nonparallel: bool | str | Sequence[str]
    scale: str | Sequence[str]
    weights: str | None
    offset: str | None
    cluster: str | None
    robust: bool
    missing: str


@dataclass(frozen=True)
class Blueprint:
    """Everything that a fit knows about its table.

    Attributes:
        terms: the fixed terms' column names, in the formula's order.
        varying, shared, scale: the encodings of the three kinds of slope.
        factors: in the order of elimination.
    """

    response: Response
    variables: dict[str, Variable]
    terms: dict[Term, list[str]]
    varying: Encoding
    shared: Encoding
    scale: Encoding
    offset: str | None
    factors: tuple[GroupFactor, ...]

    def scopes(self, encoding: Encoding) -> dict[Term, list[str]]:
        """The variables of each term."""
        names = {term: [n for factor in term.factors for n in names_in(expression(factor))] for term in encoding.names}
        return {term: [name for name in dict.fromkeys(own) if name in self.variables] for term, own in names.items()}

    def variables_of(self, *encodings: Encoding) -> list[Variable]:
        used = {name for encoding in encodings for scope in self.scopes(encoding).values() for name in scope}
        return [variable for name, variable in self.variables.items() if name in used]

    @property
    def term_codes(self) -> dict[Term, str]:
        """Each term as text that parses back to it."""
        codes = {
            f: f"`{f.expr}`" if f.expr in self.variables else f"{{{f.expr}}}" for t in self.terms for f in t.factors
        }
        return {term: ":".join(codes[factor] for factor in term.factors) for term in self.terms}

    @property
    def column_names(self) -> list[str]:
        """Cutpoint-specific, shared, scale, then random columns."""
        scale = [f"scale:{name}" for name in self.scale.column_names]
        random = [f"({effect} | {factor.name})" for factor in self.factors for effect in factor.effects]
        return [*self.varying.column_names, *self.shared.column_names, *scale, *random]

    def check_finite(self, design: Design, table: Table) -> None:
        for name, column in zip(self.column_names, design.columns, strict=False):
            if name not in self.variables and (rows := np.flatnonzero(~np.isfinite(column))).size:
                raise DataError(
                    f"The term {name} is {column[rows[0]]} in {table.describe(rows)}. Remove those rows, "
                    "or use a transform that is defined there."
                )


def learn(
    request: Request, table: Table, caller: Mapping[str, Any], *, ordered: bool
) -> tuple[Blueprint, Problem, Selection]:
    """Read a table for fitting. `ordered` is False for a family that shares no slopes and needs no order."""
    parsed = parse(request.formula)
    group_names = list(dict.fromkeys(name for term in parsed.random for name in term.group))
    reserved = {parsed.response, request.weights, request.offset, request.cluster, *group_names}
    others = (str(name).strip() for name in table.names if str(name).strip() not in reserved)
    fixed = without_intercept(parse_terms(expand_dot(parsed.fixed, others)))
    scale = named_terms("scale", request.scale)
    varying = _nonparallel_terms(fixed, request.nonparallel, ordered)
    usage = find_usage([*fixed, *scale, *(t for term in parsed.random for t in term.effects)], table, caller)
    if parsed.response in (*usage.columns, *group_names):
        raise DataError(f"The response {parsed.response!r} cannot also be a predictor or a group.")

    readers: dict[Key, Callable[[Table, str], Column]] = {("response", parsed.response): read_labels}
    readers |= {("variable", name): usage.read for name in usage.columns}
    readers |= {("group", name): read_labels for name in group_names}
    readers |= {("offset", name): read_numbers for name in [request.offset] if name is not None}
    readers |= {("cluster", name): read_labels for name in [request.cluster] if name is not None}
    selection = select_rows(table, readers, request.weights, request.missing)
    columns, n_rows = _checked(selection.columns, usage), selection.table.n_rows

    labels = _labels(columns, "response")[parsed.response]
    response, y = read_response(parsed.response, labels, request.levels, selection.weights, ordered=ordered)
    variables = {name: Variable.of(name, columns["variable", name], name in usage.computed) for name in usage.columns}
    values = _decoded(variables, columns)
    location, location_columns = Encoding.learn(with_intercept(fixed), values, n_rows, usage.context)
    spread, spread_columns = Encoding.learn(with_intercept(scale), values, n_rows, usage.context)
    groups = learn_groups(parsed.random, _labels(columns, "group"), values, y, usage.context)
    groups = [groups[at] for at in elimination_order([grouping for _, grouping in groups])]

    shared = [term for term in fixed if term not in set(varying)]
    blocks = [(varying, location_columns), (shared, location_columns), (scale, spread_columns)]
    v, x, s = ([column for term in terms for column in encoded[term]] for terms, encoded in blocks)
    design = Design(n_rows, v, x, s, _offset(columns), [grouping for _, grouping in groups])
    encodings = location.only(varying), location.only(shared), spread.only(scale)
    terms = {term: location.names[term] for term in fixed}
    blueprint = Blueprint(response, variables, terms, *encodings, request.offset, tuple(f for f, _ in groups))
    blueprint.check_finite(design, selection.table)
    robust, clusters = request.robust or request.cluster is not None, _clusters(request, columns, groups)
    if request.cluster is None and selection.weights is not None and (selection.weights % 1).any():
        if robust and clusters is None:
            raise DataError(
                f"robust=True counts each unit of {request.weights!r} as an observation, but the weights are not whole "
                "numbers. For survey weights, pass the sampling unit, or a column that numbers the rows, as cluster=."
            )
        warn(
            f"The weights {request.weights!r} are not whole numbers. They are treated as frequencies, not as survey "
            "weights, so the standard errors depend on their sum. For survey weights, pass cluster=."
        )
    return blueprint, Problem(design, y, int(response.seen.sum()), selection.weights, robust, clusters), selection


def _clusters(
    request: Request, columns: Mapping[Key, Column], groups: Sequence[tuple[GroupFactor, Grouping]]
) -> np.ndarray | None:
    """Each row's cluster. A robust mixed model without one takes its outermost groups."""
    if request.cluster is not None:
        clusters = _labels(columns, "cluster")[request.cluster].codes
    elif request.robust and groups:
        clusters = groups[-1][1].index
    else:
        return None
    if split := [factor.name for factor, grouping in groups if not lies_within(grouping, clusters)]:
        raise DataError(
            f"The groups of {listing(split)} span several clusters, which are then not independent. A sandwich needs "
            "clusters that hold whole groups, so crossed factors have none."
        )
    if not clusters.any():
        raise DataError(f"Column {request.cluster!r} has one cluster, but a sandwich needs several.")
    return clusters


def _nonparallel_terms(fixed: Sequence[Term], nonparallel: bool | str | Sequence[str], ordered: bool) -> list[Term]:
    if isinstance(nonparallel, bool | np.bool_):
        chosen = tuple(fixed) if nonparallel else ()
    else:
        chosen = named_terms("nonparallel", nonparallel)
    for term in chosen:
        if term not in fixed:
            hint = suggestion(term, map(str, fixed)) or f" Its terms are {listing(map(str, fixed), 12) or 'none'}."
            raise DataError(f"nonparallel names {str(term)!r}, which is not a term of the formula.{hint}")
    if not ordered and chosen and len(chosen) < len(fixed):
        raise DataError("Every slope of the multinomial family is cutpoint-specific. Leave nonparallel out.")
    return [term for term in fixed if term in chosen or not ordered]


def _checked(columns: Mapping[Key, Column], usage: Usage) -> dict[Key, Column]:
    """Predictors and groups keep only the levels that their rows have, and must look intended."""
    checked = dict(columns)
    for (role, name), column in columns.items():
        if isinstance(column, Numbers) or role == "response":
            continue
        checked[role, name] = column = column.without_unseen()
        if role == "variable" and name not in usage.wrapped and column.levels.dtype.kind != "b":
            check_not_numbers(name, column)
        check_spelling(name, column)
        count = len(column.levels)
        if role == "variable" and count == 1:
            raise DataError(
                f"Column {name!r} is constant, always {listing(column.levels)}. Remove it from the formula."
            )
        if role == "variable" and (count > MAX_FACTOR_LEVELS or count == len(column.codes) > 50):
            raise DataError(
                f"Column {name!r} has {count:,} levels in {len(column.codes):,} rows, like an identifier; a factor may "
                f"have up to {MAX_FACTOR_LEVELS:,}, and fewer than the rows. Remove it, or use (1 | {name})."
            )
    return checked


def _decoded(variables: Mapping[str, Variable], columns: Mapping[Key, Column]) -> dict[str, Any]:
    return {
        name: variables[name].decode(column.array) for (role, name), column in columns.items() if role == "variable"
    }


def _labels(columns: Mapping[Key, Column], role: str) -> dict[str, Labels]:
    return {key[1]: column for key, column in columns.items() if key[0] == role and isinstance(column, Labels)}


def _offset(columns: Mapping[Key, Column]) -> np.ndarray | None:
    return next((c.values for key, c in columns.items() if key[0] == "offset" and isinstance(c, Numbers)), None)
