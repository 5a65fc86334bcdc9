"""The terms of some linked variables, as a `Surface` and the tables that take its functions to the design."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.domains.translation import Opaque, Translator, products, side_by_side
from jaxordinal.frames.formula.adapter import Term, evaluate, expression
from jaxordinal.sources.problem import stacked
from jaxordinal.validity.additive import check_cells
from jaxordinal.validity.surfaces import Surface

_AGREEMENT = 1e-8


class Linked(NamedTuple):
    """`tables` has for each term (functions, ...its other variables, columns), whose sum over the functions it is."""

    surface: Surface
    tables: dict[Term, np.ndarray]


def linked(
    blueprint: Blueprint,
    limits: Mapping[str, tuple[float, float]],
    nodes: Mapping[str, np.ndarray],
    sampled: Mapping[Term, np.ndarray],
) -> Linked:
    """The translation counts only if it gives what the formula does at the nodes. Otherwise it raises `Opaque`.

    Args:
        limits: the interval of each linked variable.
        nodes: a few values of those, and all the values of the others, in the order of the variables.
        sampled: the columns of the terms that hold linked variables, at those nodes.
    """
    encoding, scopes = blueprint.varying, blueprint.scopes(blueprint.varying)
    translator = Translator(list(limits), blueprint.variables, encoding.environment)
    factors = {
        term: {
            f.expr: translator.factor(f.expr, expression(f)) for f in term.factors if translator.moves(expression(f))
        }
        for term in sampled
    }

    def settings_at(values: Mapping[str, np.ndarray], count: int) -> np.ndarray:
        given = _decoded(blueprint, values), encoding.context, encoding.environment.states
        try:
            found = [np.broadcast_to(np.asarray(evaluate(node, *given), float), count) for node in translator.settings]
        except (TypeError, ValueError) as error:
            raise Opaque from error
        return np.reshape(found, (len(found), count)).T

    tables, sizes = {}, []
    for term, columns in sampled.items():
        values, count = _combinations(nodes, scopes[term])
        points, settings = np.column_stack([values[name] for name in limits]), settings_at(values, count)
        with np.errstate(all="ignore"):
            widths = {code: len(part(np, points[0], settings[0])) for code, part in factors[term].items()}
            functions = np.array([*map(partial(products([*factors[term].values()]), np), points, settings)])
        tables[term] = _unit_columns(blueprint, term, widths, nodes, [n for n in scopes[term] if n not in limits])
        shape = [1 if name in limits else len(nodes[name]) for name in scopes[term]]
        by_node = functions.T.reshape(-1, *columns.shape[:-1], 1)
        translated = (by_node * tables[term].reshape(len(by_node), *shape, columns.shape[-1])).sum(0)
        if not (abs(translated - columns) <= _AGREEMENT * (abs(columns) + np.median(abs(columns)) + _AGREEMENT)).all():
            raise Opaque
        sizes.append(np.maximum(abs(functions).max(0), 1))

    others = [name for name in nodes if name not in limits and any(name in scopes[term] for term in sampled)]
    settings = settings_at(*_combinations(nodes, others))
    surface = Surface(
        side_by_side([products([*parts.values()]) for parts in factors.values()]),
        settings.reshape(*(len(nodes[name]) for name in others), settings.shape[1]),
        np.array([*limits.values()], float).T,
        np.array([blueprint.variables[name].bounds for name in limits], float).T,
        np.concatenate(sizes),
        sorted(translator.jumps),
    )
    ends = np.cumsum([0, *map(len, sizes)])
    for (term, table), start, end in zip(tables.items(), ends, ends[1:], strict=False):
        tables[term] = np.pad(table, [(start, ends[-1] - end), *[(0, 0)] * (table.ndim - 1)])
    return Linked(surface, tables)


def _combinations(nodes: Mapping[str, np.ndarray], names: Sequence[str], repeats: int = 1) -> tuple[Any, int]:
    """Every combination of some variables' nodes, so many times over. The others stay at their first."""
    count = repeats * math.prod(len(nodes[name]) for name in names)
    check_cells(count)
    values = {name: np.full(count, at[0]) for name, at in nodes.items()}
    meshes = np.meshgrid(range(repeats), *(nodes[name] for name in names), indexing="ij")
    return values | {name: mesh.ravel() for name, mesh in zip(names, meshes[1:], strict=True)}, count


def _decoded(blueprint: Blueprint, values: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {name: blueprint.variables[name].decode(column) for name, column in values.items()}


def _unit_columns(
    blueprint: Blueprint, term: Term, widths: Mapping[str, int], nodes: Mapping[str, np.ndarray], others: Sequence[str]
) -> np.ndarray:
    """A term's columns when each of some factors is 1 in one column and 0 in the rest, for each such choice."""
    encoding, size = blueprint.varying.only([term]), math.prod(widths.values())
    shape = size, *(len(nodes[name]) for name in others), len(encoding.column_names)
    if encoding.encoder is None:  # The term is a bare number.
        return np.ones(shape)
    values, count = _combinations(nodes, others, size)
    choices = np.unravel_index(np.arange(count) // (count // size), tuple(widths.values()))
    units = {code: np.eye(width)[at] for (code, width), at in zip(widths.items(), choices, strict=True)}
    return stacked(encoding.columns(_decoded(blueprint, values), count, units), count).T.reshape(shape)
