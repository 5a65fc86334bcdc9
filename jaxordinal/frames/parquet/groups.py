"""The grouping factors of a stream, from one pass that counts the rows of each combination of their labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError
from jaxordinal.frames.groups import GroupFactor, combined_codes
from jaxordinal.frames.sampling import check_whole_groups
from jaxordinal.frames.tables.columns import Labels
from jaxordinal.frames.tables.selection import Selection
from jaxordinal.frames.units import coded_labels, looked_up
from jaxordinal.sources.problem import Grouping, elimination_order, lies_within

Counts = list[pd.Series]  # Rows by combination of labels, in parts that may overlap.
Reduce = Callable[[Callable[[Selection], Counts], Callable[[Counts, Counts], Counts]], Counts]


@dataclass(frozen=True)
class StreamedGroups:
    """Nested factors, in the order of elimination.

    Attributes:
        codes: for each column that they are made of, the code of every label.
        counts: the rows in each group of the last, which is the outermost.
    """

    factors: tuple[GroupFactor, ...]
    codes: dict[str, pd.Series]
    keys: tuple[pd.MultiIndex, ...]
    counts: np.ndarray

    @classmethod
    def of(cls, sampled: Sequence[GroupFactor], cluster: str | None, reduce: Reduce) -> "StreamedGroups":
        """`sampled` are the factors as some rows showed them."""
        names = list(
            dict.fromkeys([*(name for factor in sampled for name in factor.members), *filter(None, [cluster])])
        )
        cells = _merged(reduce(partial(_counted, names), partial(_joined, sampled)))
        codes, columns = {}, {}
        for name in names:
            found = cells.index.get_level_values(name)
            codes[name], levels = coded_labels(name, found.to_numpy())
            columns[name] = Labels(codes[name].reindex(found).to_numpy(), levels)

        nested = _nested(sampled, columns)
        factors, groupings = tuple(factor for factor, _ in nested), [grouping for _, grouping in nested]
        if cluster is not None:
            check_whole_groups([factor.name for factor in factors], groupings, columns[cluster].codes)
        keys = tuple(pd.MultiIndex.from_arrays(factor.keys.T) for factor in factors)
        return cls(factors, codes, keys, np.bincount(groupings[-1].index, cells).astype(int))

    def located(self, selection: Selection) -> list[tuple[np.ndarray, int]]:
        """For each factor, each row's group and the number of groups."""
        columns = {name: looked_up(self.codes[name], labels) for name, labels in selection.labels("group").items()}
        found = []
        for factor, keys in zip(self.factors, self.keys, strict=True):
            index, present = combined_codes([columns[name] for name in factor.members], sort=False)
            labels = Labels(index, pd.MultiIndex.from_arrays(present.T))
            found.append((looked_up(pd.Series(np.arange(len(keys)), keys), labels), len(keys)))
        return found


def _counted(names: list[str], selection: Selection) -> Counts:
    columns = selection.labels("cluster") | selection.labels("group")
    index, keys = combined_codes([columns[name].codes for name in names], sort=False)
    labels = [columns[name].levels[codes] for name, codes in zip(names, keys.T, strict=True)]
    return [pd.Series(np.bincount(index), pd.MultiIndex.from_arrays(labels, names=names))]


def _joined(sampled: Sequence[GroupFactor], first: Counts, second: Counts) -> Counts:
    parts = first + second
    if sum(map(len, parts[1:])) <= len(parts[0]):  # Waiting so long keeps the cost linear.
        return parts
    cells = _merged(parts)
    if len(sampled) > 1:  # The combinations of crossed factors would grow with the rows, so those are refused early.
        index = cells.index
        _nested(sampled, dict(zip(index.names, map(Labels, index.codes, index.levels), strict=True)))
    return [cells]


def _merged(parts: Counts) -> pd.Series:
    joined = pd.concat(parts)
    index, keys = combined_codes(joined.index.codes, sort=False)
    return pd.Series(np.bincount(index, joined), pd.MultiIndex(joined.index.levels, keys.T, names=joined.index.names))


def _nested(sampled: Sequence[GroupFactor], columns: dict[str, Labels]) -> list[tuple[GroupFactor, Grouping]]:
    """Each factor with all its groups, and the group of each combination of labels."""
    found = []
    for factor in sampled:
        index, keys = combined_codes([columns[name].codes for name in factor.members], sort=True)
        members = {name: columns[name].levels for name in factor.members}
        found.append(
            (replace(factor, members=members, keys=keys), Grouping(index, len(keys), [[index] * len(factor.effects)]))
        )
    found = [found[at] for at in elimination_order([grouping for _, grouping in found])]
    for (inner, grouping), (outer, next_grouping) in pairwise(found):
        if not lies_within(grouping, next_grouping.index):
            raise DataError(
                f"The groups of {inner.name!r} and {outer.name!r} are crossed, which ties all rows together, so they "
                "cannot stream. Read the columns into memory, as with pd.read_parquet. If one factor's labels restart "
                "within the other, write (1 | outer/inner)."
            )
    return found
