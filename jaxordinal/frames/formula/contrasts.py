"""Combinations of a design's slopes that mean the same however its factors and splines are coded.

They are read off the design at made-up rows. Each is a row over some terms' columns.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.linalg import orth

from jaxordinal.errors import DataError
from jaxordinal.frames.formula.adapter import Factor, Term, names_used
from jaxordinal.frames.formula.encoding import Encoding
from jaxordinal.frames.formula.variables import Variable
from jaxordinal.runtime.devices import check_memory
from jaxordinal.sources.problem import stacked

Variables = Mapping[str, Variable]
_POINTS = 41  # Evenly over a number's range.
_NEGLIGIBLE = 1e-8


def averaged_term(encoding: Encoding, variables: Variables, term: Term) -> dict[Term, np.ndarray]:
    """A term's slopes as they would be with every other factor coded to sum to 0, which is what type III tests.

    Each interaction of the term with factors is averaged over their levels, and what is left is written in the
    columns of the term and of those within it. Interactions with numbers vanish where those are 0.
    """
    own, width = set(term.factors), len(encoding.names[term])
    within = [other for other in encoding.names if set(other.factors) < own]
    found = {term: np.eye(width)}
    for larger in (other for other in encoding.names if own < set(other.factors)):
        extra = [factor for factor in larger.factors if factor not in own]
        if not all(_is_discrete(encoding, variables, factor) for factor in extra):
            continue
        averaged = _names(extra, variables)
        inner = [name for name in _names(term.factors, variables) if name not in averaged]
        values, count = _made_up(encoding, variables, [*averaged, *inner], 4 * width)
        cells = math.prod(len(variables[name].all_values()) for name in averaged)
        basis, wanted = (
            _design(encoding, variables, terms, values, count).reshape(cells, count // cells, -1).mean(0)
            for terms in ([term, *within], [larger])
        )
        sizes = np.maximum(abs(basis).max(0), np.finfo(float).tiny)
        shares = np.linalg.lstsq(np.column_stack([basis / sizes, np.ones(len(basis))]), wanted)[0][:width]
        found[larger] = np.where(abs(shares) > _NEGLIGIBLE * abs(wanted).max(0), shares, 0) / sizes[:width, None]
    return found


def bends(encoding: Encoding, variables: Variables, name: str) -> dict[Term, np.ndarray]:
    """The combinations that are all 0 just when the design is straight in a number, whatever the others are."""
    terms = [term for term in encoding.names if name in _names(term.factors, variables)]
    if not terms:
        return {}
    line, blocks = _along(encoding, variables[name]), []
    straight = orth(np.column_stack([np.ones(len(line)), (line - line.mean()) / np.ptp(line)]))
    for term in terms:
        others = [other for other in _names(term.factors, variables) if other != name]
        values, count = _made_up(encoding, variables, others, 0, most=2 * len(encoding.names[term]) + 8)
        values = {other: np.repeat(column, len(line)) for other, column in values.items()} | {
            name: np.tile(line, count)
        }
        blocks.append(_design(encoding, variables, terms, values, count * len(line)).reshape(count, len(line), -1))
    design = np.concatenate(blocks)
    sizes = np.maximum(abs(design).max((0, 1)), np.finfo(float).tiny)
    bent = ((design - straight @ (straight.T @ design)) / sizes).reshape(-1, len(sizes))
    _, strengths, rows = np.linalg.svd(bent, full_matrices=False)
    rows = np.where(abs(rows) > 1e-13, rows, 0)[strengths > _NEGLIGIBLE] * sizes
    ends = np.cumsum([len(encoding.names[term]) for term in terms])
    return dict(zip(terms, np.split(rows, ends[:-1], axis=1), strict=True))


def _names(factors: Sequence[Factor], variables: Variables) -> list[str]:
    return [name for name in names_used(factors) if name in variables]


def _is_discrete(encoding: Encoding, variables: Variables, factor: Factor) -> bool:
    has_levels = all(variables[name].levels is not None for name in _names([factor], variables))
    if not has_levels and factor.expr in encoding.environment.categories:
        raise DataError(f"A type III test averages over the levels of {factor.expr}. Make that a column of the table.")
    return has_levels


def _along(encoding: Encoding, variable: Variable) -> np.ndarray:
    """Values of a number that reach every piece of its splines, also those of its logarithm."""
    lower, upper = variable.bounds
    edges = np.unique(np.clip([lower, *encoding.knots, upper], lower, upper))
    parts = [np.linspace(lower, upper, _POINTS), np.linspace(edges[:-1], edges[1:], 5).ravel()]
    parts += [np.geomspace(lower, upper, _POINTS)] if lower > 0 else []
    return np.unique(np.concatenate(parts).clip(lower, upper))


def _made_up(
    encoding: Encoding, variables: Variables, names: Sequence[str], least: int, most: int | None = None
) -> tuple[dict[str, np.ndarray], int]:
    """Every combination of the named factors' levels, the first slowest, each with the same draws of the named numbers.

    There are `least` draws beyond one for each value of `_along`, or else `most`. Other variables take any value.
    """
    generator = np.random.default_rng(0)
    axes = {name: variables[name].all_values() for name in names if variables[name].levels is not None}
    lines = {name: _along(encoding, variables[name]) for name in names if name not in axes}
    draws = (most or least + max(map(len, lines.values()))) if lines else 1
    count = draws * math.prod(map(len, axes.values()))
    check_memory(f"A test on {count:,} made-up rows", 4 * count * len(encoding.column_names), "Test fewer terms.")
    values = {name: variable.spread(generator.uniform(size=count)) for name, variable in variables.items()}
    values |= zip(axes, map(np.ravel, np.meshgrid(*axes.values(), range(draws), indexing="ij")), strict=False)
    for name, line in lines.items():
        values[name] = np.resize(generator.permutation(np.resize(generator.permutation(line), draws)), count)
    return values, count


def _design(
    encoding: Encoding, variables: Variables, terms: Sequence[Term], values: Mapping[str, np.ndarray], count: int
) -> np.ndarray:
    decoded = {name: variables[name].decode(column) for name, column in values.items()}
    return stacked(encoding.only(terms).columns(decoded, count), count).T
