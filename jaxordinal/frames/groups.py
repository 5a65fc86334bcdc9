"""Grouping factors: their levels, their effects, and finding both again in new rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.formula.adapter import Values
from jaxordinal.frames.formula.encoding import Encoding, Environment
from jaxordinal.frames.formula.syntax import RandomTerm
from jaxordinal.frames.tables.columns import Labels, check_identifiers, read_groups, read_labels
from jaxordinal.frames.tables.labels import label, lookalikes, positions
from jaxordinal.frames.tables.table import Table
from jaxordinal.sources.problem import Grouping


@dataclass(frozen=True)
class GroupFactor:
    """All the random terms of one group.

    Attributes:
        members: the levels of each column that the group is the interaction of.
        keys: (groups, columns), each group's codes into those levels.
        encodings: one for each term, with whether its effects are independent.
    """

    members: dict[str, pd.Index]
    keys: np.ndarray
    encodings: tuple[tuple[Encoding, bool], ...]

    @property
    def name(self) -> str:
        return ":".join(self.members)

    @property
    def effects(self) -> list[str]:
        return [name for encoding, _ in self.encodings for name in encoding.column_names]

    @property
    def block_sizes(self) -> list[int]:
        counts = [(len(encoding.column_names), independent) for encoding, independent in self.encodings]
        return [size for count, independent in counts for size in ([1] * count if independent else [count])]

    @property
    def levels(self) -> pd.Index:
        parts = [levels[codes] for levels, codes in zip(self.members.values(), self.keys.T, strict=True)]
        if len(parts) == 1:
            return parts[0].rename(self.name)
        return pd.Index([":".join(map(label, key)) for key in zip(*parts, strict=True)], name=self.name)

    def grouping(self, index: np.ndarray, size: int, values: Values) -> Grouping:
        columns = iter([c for encoding, _ in self.encodings for c in encoding.columns(values, len(index))])
        return Grouping(index, size, [[next(columns) for _ in range(count)] for count in self.block_sizes])

    def read(self, table: Table) -> dict[str, Labels]:
        """The group's columns in new rows."""
        return {name: _read_member(table, name, levels) for name, levels in self.members.items()}

    def locate(self, columns: Mapping[str, Labels]) -> tuple[np.ndarray, int]:
        """Each row's group, and the number of groups. New groups are numbered after the known ones."""
        codes = []
        for name, levels in self.members.items():
            known = positions(columns[name].levels, levels)
            _check_new(name, columns[name].levels[(known < 0) & columns[name].seen()], levels)
            codes.append(np.where(known < 0, len(levels) + np.arange(len(known)), known)[columns[name].codes])
        index, keys = combined_codes(
            [np.concatenate(pair) for pair in zip(self.keys.T, codes, strict=True)], sort=False
        )
        return index[len(self.keys) :], len(keys)


def learn_groups(
    terms: Sequence[RandomTerm], columns: Mapping[str, Labels], values: Values, y: np.ndarray, environment: Environment
) -> list[tuple[GroupFactor, Grouping]]:
    found = []
    for group_terms in by_group(terms).values():
        labels = {name: columns[name].without_unseen() for name in group_terms[0].group}
        index, keys = combined_codes([column.codes for column in labels.values()], sort=True)
        members = {name: column.levels for name, column in labels.items()}
        factor = GroupFactor(members, keys, encode_effects(group_terms, values, len(y), environment))
        _check_effects(factor)
        found.append((factor, factor.grouping(index, len(keys), values)))
    return found


def by_group(terms: Sequence[RandomTerm]) -> dict[frozenset[str], list[RandomTerm]]:
    grouped: dict[frozenset[str], list[RandomTerm]] = {}
    for term in terms:
        grouped.setdefault(frozenset(term.group), []).append(term)
    return grouped


def encode_effects(
    terms: Sequence[RandomTerm], values: Values, n_rows: int, environment: Environment
) -> tuple[tuple[Encoding, bool], ...]:
    return tuple((Encoding.learn(term.effects, values, n_rows, environment)[0], term.independent) for term in terms)


def _read_member(table: Table, name: str, fitted: pd.Index) -> Labels:
    """Release 0.1.0 took floats that are too long to be labels, so a fit that it saved must take them still."""
    try:
        return read_groups(table, name)
    except DataError:
        if _are_sound_labels(name, fitted):
            raise
    return read_labels(table, name)


def _are_sound_labels(name: str, levels: pd.Index) -> bool:
    try:
        check_identifiers(name, Labels(np.arange(len(levels)), levels))
    except DataError:
        return False
    return True


def _check_new(name: str, new: pd.Index, known: pd.Index) -> None:
    """A known group under another spelling would silently lose its effect."""
    if not len(new) or (new.dtype.kind in "iu" and known.dtype.kind in "iu"):
        return
    for level, twins in zip(new.tolist(), lookalikes(new, known), strict=True):
        if twins:
            twin = known[twins].tolist()[0]
            raise DataError(
                f"Column {name!r} has the group {level!r}, which looks like the fitted group {twin!r}. "
                "Spell it as in the fit, or give a new group a name of its own."
            )


def combined_codes(codes: Sequence[np.ndarray], *, sort: bool) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct combinations of codes, in sorted order or by first appearance."""
    index = np.zeros(len(codes[0]), np.int64)
    for column in codes:
        index = pd.factorize(index * (int(column.max(initial=0)) + 1) + column, sort=sort)[0]
    keys = np.zeros((index.max() + 1, len(codes)), np.int64)
    keys[index] = np.column_stack(codes)
    return index, keys


def _check_effects(factor: GroupFactor) -> None:
    name, effects = factor.name, factor.effects
    if len(set(effects)) < len(effects) or not effects:
        raise DataError(
            f"The random terms of {name!r} must give each effect once, but give {listing(effects) or 'none'}. "
            f"A slope without its own intercept is (0 + x | {name})."
        )
