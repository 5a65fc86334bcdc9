"""What a fit knows about its table: enough to build the same columns from any rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from jaxordinal.errors import DataError, listing
from jaxordinal.fitting.aliasing import Dependence
from jaxordinal.frames.absorbed import Absorbed
from jaxordinal.frames.formula.adapter import Term, names_used
from jaxordinal.frames.formula.encoding import Encoding
from jaxordinal.frames.formula.variables import Variable
from jaxordinal.frames.groups import GroupFactor
from jaxordinal.frames.response import Response
from jaxordinal.frames.tables.table import Table
from jaxordinal.model.coding import CodedColumn
from jaxordinal.sources.problem import Design

# Saved fits hold the columns at these shares of each variable's range.
_PROBES = np.array([0, 0.11, 0.29, 0.43, 0.57, 0.71, 0.89, 1])


@dataclass(frozen=True)
class Blueprint:
    """Everything that a fit knows about its table.

    Attributes:
        terms: the fixed terms' column names, in the formula's order.
        location: the encoding of all those terms together.
        varying, shared, scale: the encodings of the three kinds of slope.
        factors: in the order of elimination.
        dot: the columns that a '.' in the formula stood for.
        probed: what `probe` gave when the fit was made, if the formula uses objects of the caller's.
        dependence: among the fixed columns, if some are aliased. The encodings then leave those out.
    """

    response: Response
    variables: dict[str, Variable]
    terms: dict[Term, list[str]]
    location: Encoding
    varying: Encoding
    shared: Encoding
    scale: Encoding
    offset: str | None
    factors: tuple[GroupFactor, ...]
    dot: tuple[str, ...]
    probed: np.ndarray | None = None
    dependence: Dependence | None = None
    absorbed: Absorbed | None = None
    _complete: "Blueprint | None" = None

    @property
    def complete(self) -> "Blueprint":
        """The blueprint with every column of the formula, aliased or not."""
        return self._complete or self

    def without_aliased(self, dependence: Dependence) -> "Blueprint":
        ends = np.cumsum([len(self.varying.column_names), len(self.shared.column_names)])
        varying, shared, scale = map(Encoding.without, self.fixed, np.split(dependence.dropped, ends))
        return replace(self, varying=varying, shared=shared, scale=scale, dependence=dependence, _complete=self)

    @property
    def fixed(self) -> list[Encoding]:
        return [self.varying, self.shared, self.scale]

    @property
    def encodings(self) -> list[Encoding]:
        return [*self.fixed, *(e for factor in self.factors for e, _ in factor.encodings)]

    def scopes(self, encoding: Encoding) -> dict[Term, list[str]]:
        """The scope of each term, which is the variables that it uses."""
        return {term: [name for name in names_used(term.factors) if name in self.variables] for term in encoding.names}

    def variables_of(self, *encodings: Encoding) -> list[Variable]:
        used = {name for encoding in encodings for scope in self.scopes(encoding).values() for name in scope}
        return [variable for name, variable in self.variables.items() if name in used]

    def with_varying(self, terms: Sequence[Term]) -> tuple["Blueprint", list[int]]:
        """With other terms cutpoint-specific, and where each of its location columns lies among the present ones.

        No column may be aliased, since which ones are dropped depends on their order.
        """
        shared = [term for term in self.terms if term not in terms]
        owners = [term for term in (*self.varying.names, *self.shared.names) for _ in self.terms[term]]
        rank = {term: place for place, term in enumerate((*terms, *shared))}
        moved = replace(self, varying=self.location.only(terms), shared=self.location.only(shared))
        moved = moved if self.probed is None else replace(moved, probed=moved.probe())
        return moved, sorted(range(len(owners)), key=lambda column: rank[owners[column]])

    @property
    def column_names(self) -> list[str]:
        """Cutpoint-specific, shared, scale, then random columns."""
        scale = [f"scale:{name}" for name in self.scale.column_names]
        random = [f"({effect} | {factor.name})" for factor in self.factors for effect in factor.effects]
        return [*self.varying.column_names, *self.shared.column_names, *scale, *random]

    def design(
        self,
        values: Mapping[str, np.ndarray],
        offset: np.ndarray | None,
        groups: Sequence[tuple[np.ndarray, int]],
        table: Table,
    ) -> Design:
        """The design of a table's rows, from their codes and numbers, and each factor's groups and their count.

        A row that the fit cannot estimate, such as one in an empty cell, has NaN as its offset, and so in every result.
        """
        if self.dependence is not None:
            design = self.complete.design(values, offset, groups, table)
            unknown = self.dependence.departures([*design.location, *design.scale]).any(0)
            offset = np.where(unknown, np.nan, 0 if offset is None else offset)
            return replace(self.dependence.kept_columns(design), offset=offset)
        decoded = {name: self.variables[name].decode(column) for name, column in values.items()}
        groupings = [
            factor.grouping(index, size, decoded) for factor, (index, size) in zip(self.factors, groups, strict=False)
        ]
        varying, shared, scale = (encoding.columns(decoded, table.n_rows) for encoding in self.fixed)
        design = Design(table.n_rows, varying, shared, scale, offset, groupings)
        self.check_finite(design, table)
        return design

    def probe(self) -> np.ndarray:
        """Every column at a few made-up rows, from which a change of a term's meaning shows."""
        values = {name: variable.decode(variable.spread(_PROBES)) for name, variable in self.variables.items()}
        columns = [np.zeros(0)]
        for encoding in self.complete.encodings:
            with suppress(DataError):  # A term need not be defined there.
                columns += encoding.columns(values, len(_PROBES))
        return np.concatenate(columns)

    def check_unchanged(self) -> None:
        if self.probed is None:
            return
        now = self.probe()
        if now.shape != self.probed.shape or not np.allclose(now, self.probed, 1e-9, 1e-12, equal_nan=True):
            objects = listing(self.shared.context)
            raise DataError(
                "The formula's terms no longer give the values that were fitted."
                + (f" Restore {objects}, and any global that it reads, or fit again." if objects else "")
            )

    def check_finite(self, design: Design, table: Table) -> None:
        is_finite = cache(lambda coding: all(np.isfinite(values).all() for values in coding.values or ()))
        for name, column in zip(self.column_names, design.columns, strict=False):
            if isinstance(column, CodedColumn) and is_finite(column.coding):
                continue
            if name not in self.variables and (rows := np.flatnonzero(~np.isfinite(column))).size:
                raise DataError(
                    f"The term {name} is {column[rows[0]]} in {table.describe(rows)}. Remove those rows, "
                    "or use a transform that is defined there."
                )
