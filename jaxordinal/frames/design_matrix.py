"""From the rows of a table to a problem of arrays, and the blueprint that repeats it on new rows."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.absorbed import learn_absorbed
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.formula.adapter import Values, expression
from jaxordinal.frames.formula.encoding import Encoding, Environment, with_intercept
from jaxordinal.frames.formula.expressions import names_in
from jaxordinal.frames.formula.transforms import MAX_FACTOR_LEVELS, check_width
from jaxordinal.frames.formula.variables import Usage, Variable
from jaxordinal.frames.groups import learn_groups
from jaxordinal.frames.plan import Plan
from jaxordinal.frames.response import Response, read_response
from jaxordinal.frames.tables.columns import Labels, check_identifiers
from jaxordinal.frames.tables.selection import Selection
from jaxordinal.frames.tables.spelling import check_not_numbers, check_spelling
from jaxordinal.sources.problem import Design, Problem, elimination_order


def learn(
    plan: Plan, selection: Selection, environment: Environment | None = None
) -> tuple[Blueprint, Problem, Selection]:
    """With the rows that can be fitted. The problem has no sampling yet.

    `environment` may bring the transforms' state, or else these rows define it.
    """
    selection.tally.check()
    given, environment = selection, environment or Environment(plan.usage.context)
    selection = _checked(selection, plan.usage)
    response, y, top = _response(plan, selection)
    absorbed, codes, finite = learn_absorbed(selection, response, y, top) if plan.options.absorb else (None, [], None)
    if finite is not None:
        given = given.with_finite_effects(finite)
        selection = _checked(given, plan.usage)
        response, y, top = _response(plan, selection)
    variables = learn_variables(plan, selection)
    _check_size(plan, variables)
    values = {name: variable.decode(selection.columns["variable", name].array) for name, variable in variables.items()}
    groups = learn_groups(plan.terms.random, selection.labels("group"), values, y, environment)
    groups = [groups[at] for at in elimination_order([grouping for _, grouping in groups])]
    blueprint, design = encode(plan, response, variables, values, len(y), environment)
    blueprint = replace(blueprint, factors=tuple(factor for factor, _ in groups), absorbed=absorbed)
    design = replace(design, offset=selection.offset, groupings=[grouping for _, grouping in groups], absorbed=codes)
    blueprint.check_finite(design, selection.table)
    if environment.context:
        blueprint = replace(blueprint, probed=blueprint.probe())
    count = int(response.seen.sum())
    spanning = top is not None and bool(((y > 0) & (y < top) & (top < count - 1)).any())
    return blueprint, Problem(design, y, count, selection.weights, top, spanning), given


def _response(plan: Plan, selection: Selection) -> tuple[Response, np.ndarray, np.ndarray | None]:
    labels, options = selection.labels("response")[plan.response], plan.options
    return read_response(plan.response, labels, options.levels, selection.weights, ordered=options.ordered)


def learn_variables(plan: Plan, selection: Selection) -> dict[str, Variable]:
    usage = plan.usage
    return {
        name: Variable.of(name, selection.columns["variable", name], name in usage.computed) for name in usage.columns
    }


def encode(
    plan: Plan,
    response: Response,
    variables: dict[str, Variable],
    values: Values,
    n_rows: int,
    environment: Environment,
) -> tuple[Blueprint, Design]:
    """The blueprint and the columns of the fixed terms."""
    terms = plan.terms
    location, location_columns = Encoding.learn(with_intercept(terms.fixed), values, n_rows, environment)
    spread, spread_columns = Encoding.learn(with_intercept(terms.scale), values, n_rows, environment)
    varying = set(terms.varying)
    shared = [term for term in terms.fixed if term not in varying]
    blueprint = Blueprint(
        response=response,
        variables=variables,
        terms={term: location.names[term] for term in terms.fixed},
        location=location,
        varying=location.only(terms.varying),
        shared=location.only(shared),
        scale=spread.only(terms.scale),
        offset=plan.options.offset,
        factors=(),
        dot=plan.dot,
    )
    return blueprint, Design(
        n_rows,
        varying=[column for term in terms.varying for column in location_columns[term]],
        shared=[column for term in shared for column in location_columns[term]],
        scale=[column for term in terms.scale for column in spread_columns[term]],
    )


def check_level_count(name: str, count: int, n_rows: int | None = None) -> None:
    """`n_rows` is left out for a part of the rows, which may well hold each level once."""
    if count > MAX_FACTOR_LEVELS or (count == n_rows and count > 50):
        raise DataError(
            f"Column {name!r} has {count:,} levels or more, like an identifier; a factor may have up to "
            f"{MAX_FACTOR_LEVELS:,}, and fewer than the rows. Remove it, or use absorb={name!r} or (1 | {name})."
        )


def _check_size(plan: Plan, variables: Mapping[str, Variable]) -> None:
    """Factors and their interactions can ask for any number of columns, so count those before any is made."""
    contrasts = {
        name: len(variable.levels) - 1
        for name, variable in variables.items()
        if variable.levels is not None and name not in plan.usage.computed
    }
    widths = {
        term: math.prod(contrasts.get(name, 1) for factor in term.factors for name in names_in(expression(factor)))
        for term in plan.terms.all
    }
    if widths:
        widest = max(widths, key=widths.__getitem__)
        check_width("The formula", sum(widths.values()), 0, f", {widths[widest]:,} of them for {widest}")


def _checked(selection: Selection, usage: Usage) -> Selection:
    """Predictors and groups keep only the levels that their rows have, and must look intended."""
    selection = selection.settled()
    for (role, name), column in selection.columns.items():
        if not isinstance(column, Labels) or role == "response":
            continue
        if role == "variable" and name not in usage.wrapped and column.levels.dtype.kind != "b":
            check_not_numbers(name, column)
        if role == "variable":
            check_level_count(name, len(column.levels), selection.tally.used)
            check_identifiers(name, column)
        check_spelling(name, column)
        if role == "variable" and len(column.levels) == 1:
            raise DataError(
                f"Column {name!r} is constant, always {listing(column.levels)}. Remove it from the formula."
            )
    return selection
