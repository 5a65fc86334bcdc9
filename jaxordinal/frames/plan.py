"""What a formula and its options ask of a table, before any row is read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jaxordinal.errors import DataError, listing, suggestion
from jaxordinal.frames.formula.adapter import Term, is_column
from jaxordinal.frames.formula.syntax import (
    RandomTerm,
    check_intercept,
    expand_dot,
    named_terms,
    parse,
    parse_terms,
    removed_factors,
    without_intercept,
)
from jaxordinal.frames.formula.variables import Usage, find_usage
from jaxordinal.frames.options import Options, ParsedTerms
from jaxordinal.frames.ranges import read_ranges
from jaxordinal.frames.tables.columns import read_groups, read_labels, read_numbers
from jaxordinal.frames.tables.selection import Column, Key, Selection, read_truths, read_weights, select_rows
from jaxordinal.frames.tables.table import Table

Reader = Callable[[Table, str], Column]
_READERS: dict[str, Reader] = {
    **dict.fromkeys(("offset", "fpc", "replicate"), read_numbers),
    **dict.fromkeys(("cluster", "design", "absorbed"), read_groups),
    "weights": read_weights,
    "subset": read_truths,
}


@dataclass(frozen=True)
class Terms:
    """The parsed terms of a fit. `varying` are those of `fixed` with cutpoint-specific slopes."""

    fixed: tuple[Term, ...]
    varying: tuple[Term, ...]
    scale: tuple[Term, ...]
    random: tuple[RandomTerm, ...]

    @classmethod
    def of(cls, options: Options, dot: Sequence[str]) -> "Terms":
        """`dot` are the columns that '.' stands for. Nothing is evaluated."""
        parsed = parse(options.formula)
        fixed = without_intercept(parse_terms(expand_dot(parsed.fixed, dot)))
        varying = nonparallel_terms(fixed, options)
        return cls(fixed, tuple(varying), named_terms("scale", options.scale), parsed.random)

    @property
    def all(self) -> list[Term]:
        return [*self.fixed, *self.scale, *(effect for term in self.random for effect in term.effects)]


@dataclass(frozen=True)
class Plan:
    """A fit's options, matched to a table's column names.

    Attributes:
        dot: the columns that a '.' in the formula stands for.
    """

    options: Options
    dot: tuple[str, ...]
    terms: Terms
    usage: Usage

    @classmethod
    def of(cls, options: Options, table: Table, caller: Mapping[str, Any]) -> "Plan":
        parsed = parse(options.formula)
        roles = [*parsed.response_columns, *(name for _, name in options.row_columns), *parsed.groups]
        taken = {table.header(name) for name in roles}
        dot: tuple[str, ...] = ()
        if parsed.has_dot:
            taken |= set(table.index_columns)
            dot = tuple(str(name).strip() for name in table.names if name not in taken)
        terms = Terms.of(options, dot)
        _check_removals(expand_dot(parsed.fixed, dot), table, dot)
        _check_other_removals([options.scale, *(term.written for term in parsed.random)])
        for term in parsed.random:
            check_intercept(term)
        usage = find_usage(terms.all, table, caller)
        for name in parsed.response_columns:
            if table.header(name) in map(table.header, (*usage.columns, *parsed.groups, *options.absorb)):
                raise DataError(f"The response {name!r} cannot also be a predictor or a group.")
        if parsed.ends and options.family != "cumulative":
            raise DataError(
                f"{parsed.response} needs the cumulative family, in which a range has one probability of its own."
            )
        if options.absorb and parsed.random:
            raise DataError(
                "absorb= cannot be combined with random effects. Make those factors random too, as in "
                f"(1 | {options.absorb[0]}), or put them in the formula, as in C({options.absorb[0]})."
            )
        if options.survey is not None and parsed.random:
            raise DataError(
                "A survey's weights and errors have no meaning inside the integral over random effects. Leave the "
                "random terms out: the errors already allow for the units of psu=."
            )
        return cls(options, dot, terms, usage)

    @property
    def response(self) -> str:
        return parse(self.options.formula).response

    @property
    def readers(self) -> dict[Key, Reader]:
        options = self.options
        ends = parse(options.formula).ends
        read_response: Reader = partial(read_ranges, ends, options.levels) if ends else read_labels
        readers: dict[Key, Reader] = {("response", self.response): read_response}
        readers |= {("variable", name): self.usage.read for name in self.usage.columns}
        readers |= {("group", name): read_groups for name in parse(options.formula).groups}
        return readers | {(role, name): _READERS[role] for role, name in options.row_columns}

    @property
    def columns(self) -> list[str]:
        """Those that `select` reads."""
        return [
            *parse(self.options.formula).response_columns,
            *(name for role, name in self.readers if role != "response"),
        ]

    def select(self, table: Table) -> Selection:
        return select_rows(table, self.readers, self.options.missing)


def _check_removals(text: str, table: Table, dot: Sequence[str]) -> None:
    """To subtract a misspelt term would keep the very one that was to go. A column that was never in is harmless."""
    in_dot = set(map(table.header, dot))
    for factor in removed_factors(text):
        if not is_column(factor) or table.header(factor.expr) in in_dot:
            raise DataError(
                f"The formula subtracts {factor.expr}, which it does not contain. Name the term as it was added: "
                "under '.', that is the column's name alone."
            )


def _check_other_removals(parts: Sequence[str | Sequence[str]]) -> None:
    """The options that name terms, and random effects, have no '.', so they can subtract only what they add."""
    for part in parts:
        text = part if isinstance(part, str) else " + ".join(part)
        if removed := removed_factors(text):
            raise DataError(f"{text.strip()!r} subtracts {removed[0].expr}, which it does not contain.")


def nonparallel_terms(fixed: Sequence[Term], options: Options) -> list[Term]:
    """Those that have cutpoint-specific slopes, in the formula's order."""
    nonparallel, ordered = options.nonparallel, options.ordered
    if isinstance(nonparallel, bool | np.bool_):
        chosen = tuple(fixed) if nonparallel else ()
    elif isinstance(nonparallel, ParsedTerms):
        chosen = tuple(nonparallel.terms)
    else:
        chosen = terms_among(
            fixed, "nonparallel", list(nonparallel) if isinstance(nonparallel, Mapping) else nonparallel
        )
    if not ordered and chosen and len(chosen) < len(fixed):
        raise DataError("Every slope of the multinomial family is cutpoint-specific. Leave nonparallel out.")
    wanted = set(chosen)
    return [term for term in fixed if term in wanted or not ordered]


def trends_of(options: Options) -> dict[Term, Any]:
    """The scores of the terms that `nonparallel` gives some."""
    if isinstance(given := options.nonparallel, ParsedTerms):
        return {term: scores for term, scores in given.trends.items() if term in given.terms}
    marks = given.items() if isinstance(given, Mapping) else ()
    return {term: mark for name, mark in marks if mark is not True for term in named_terms("nonparallel", name)}


def terms_among(fixed: Sequence[Term], option: str, names: str | Sequence[str]) -> tuple[Term, ...]:
    """The terms of the formula that an option names."""
    chosen = named_terms(option, names)
    _check_other_removals([names])
    known = set(fixed)
    for term in chosen:
        if term not in known:
            hint = suggestion(term, map(str, fixed)) or f" Its terms are {listing(map(str, fixed), 12) or 'none'}."
            raise DataError(f"{option} names {str(term)!r}, which is not a term of the formula.{hint}")
    return chosen
