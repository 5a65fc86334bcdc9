"""The response: its levels, their order, and each row's code."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.ranges import Censoring, Ranges, levels_of
from jaxordinal.frames.tables.columns import Labels, check_complete, read_labels
from jaxordinal.frames.tables.labels import as_numbers, label, positions
from jaxordinal.frames.tables.order import checked_levels, places_among
from jaxordinal.frames.tables.rounding import representatives
from jaxordinal.frames.tables.spelling import check_spelling
from jaxordinal.frames.tables.table import Table


@dataclass(frozen=True)
class Response:
    """The declared levels in order, and the weight of each. Only those that were seen are modelled.

    Attributes:
        counts: a range counts at its lowest level.
        censoring: if the formula has interval(lo, hi).
    """

    name: str
    levels: pd.Index
    counts: np.ndarray
    censoring: Censoring | None = None

    @property
    def seen(self) -> np.ndarray:
        return self.counts > 0

    @property
    def seen_levels(self) -> pd.Index:
        return self.levels[self.seen]

    def codes(self, table: Table) -> np.ndarray:
        """The response of new rows, as codes into the seen levels."""
        labels = read_labels(table, self.name)
        check_complete(f"The response {self.name!r}", labels, table)
        return self.matched(labels)

    def matched(self, labels: Labels) -> np.ndarray:
        labels, seen = labels.without_unseen(), self.seen_levels
        codes = positions(labels.levels, seen)
        return (_in_given_order(self.name, labels, seen) if (codes < 0).any() else labels.recoded(codes, seen)).codes

    def places(self, values: np.ndarray) -> np.ndarray:
        """Where each of some distinct values is among the declared levels."""
        return _in_given_order(self.name, Labels(np.arange(len(values)), pd.Index(values)), self.levels).codes

    def first_at_least(self, values: Sequence[Any]) -> np.ndarray:
        """For each value, the code of the lowest seen level that is not below it. -1 if it splits a level."""
        numbers, wanted = as_numbers(self.levels), as_numbers(pd.Index(values))
        bounds = self.censoring.bounds if self.censoring else np.column_stack([numbers, numbers])
        if bounds is None or not (np.diff(bounds[:, 0]) > 0).all() or np.isnan(wanted).any():
            places = positions(pd.Index(values), self.levels)
            if (places < 0).any():
                raise DataError(
                    f"y has {listing(pd.Index(values)[places < 0])}, which is not among the levels "
                    f"{listing(self.levels)}. It may be any number, if the levels are numbers in order."
                )
            return (np.cumsum(self.seen) - self.seen)[places]
        # A value that differs from a level only by rounding is that level.
        exact = pd.Index(numbers).dropna().unique()
        twins = positions(pd.Index(wanted), exact)
        wanted = np.where(twins < 0, wanted, np.append(exact, 0)[twins])
        first, below = (np.searchsorted(ends, wanted) for ends in bounds[self.seen].T)
        return np.where(first == below, first, -1)

    def without_empty(self, kept: np.ndarray) -> "Response":
        """`kept` is a mask of the seen levels that a fit to ranges gives any mass."""
        assert self.censoring is not None
        counts, censoring = np.zeros(len(self.levels)), self.censoring
        counts[np.flatnonzero(self.seen)[kept]] = np.bincount(np.cumsum(kept) - kept, self.counts[self.seen])
        listed = (counts > 0) | censoring.declared
        bounds = None if censoring.bounds is None else censoring.bounds[listed]
        censoring = censoring._replace(bounds=bounds, merged=censoring.merged + int((~kept).sum()))
        return replace(self, levels=self.levels[listed].infer_objects(), counts=counts[listed], censoring=censoring)

    def merged(self, bins: np.ndarray) -> "Response":
        """`bins` is the new category of each seen level. Each is named after its highest."""
        highest = np.flatnonzero(np.diff(bins, append=-1))
        return Response(self.name, self.seen_levels[highest], np.bincount(bins, self.counts[self.seen]))

    def cutpoint_names(self, ordered: bool) -> list[str]:
        labels = [label(level) for level in self.seen_levels.tolist()]
        return [f"{low if ordered else labels[0]}|{high}" for low, high in pairwise(labels)]


def read_response(
    name: str, labels: Labels, levels: Sequence[Any] | None, weights: np.ndarray | None, *, ordered: bool
) -> tuple[Response, np.ndarray, np.ndarray | None]:
    """The response, and codes 0..K-1 into its seen levels. For ranges, of the lowest level and of the highest."""
    censoring, top = None, None
    if isinstance(labels, Ranges):
        found, censoring, lowest, top = levels_of(labels.without_unseen(), weights)
        labels = Labels(lowest, found)
    elif levels is not None:
        labels = _in_given_order(name, labels, levels)
    else:
        labels = (labels if labels.declared else labels.without_unseen()).merged()
        check_spelling(name, labels)
        labels = labels if labels.ordered else _in_natural_order(name, labels, ordered)
    counts = np.bincount(labels.codes, weights, len(labels.levels)).astype(float)
    response = Response(name, labels.levels, counts, censoring)
    if response.seen.sum() < 2:
        always = "could always be" if censoring else "is always"
        raise DataError(f"The response {name!r} {always} {listing(response.seen_levels)}. A model needs two levels.")
    y = labels.without_unseen().codes
    if top is None or (top == labels.codes).all():
        return response, y, None
    return response, y, (np.cumsum(response.seen) - 1)[top]


def _in_given_order(name: str, labels: Labels, levels: Sequence[Any]) -> Labels:
    given, labels = checked_levels(levels), labels.without_unseen()
    return labels.recoded(places_among(name, labels.levels, given), given)


def _in_natural_order(name: str, labels: Labels, order_matters: bool) -> Labels:
    numbers = as_numbers(labels.levels)
    if np.isinf(numbers).any():
        raise DataError(f"The response {name!r} has infinite values. Correct or remove them.")
    if np.isnan(numbers).any():
        if not order_matters:
            return labels
        raise DataError(
            f"The order of the response {name!r} is unknown, as it has {listing(labels.levels[np.isnan(numbers)])}. "
            "Pass levels=[lowest, ..., highest], or make it numeric or an ordered categorical."
        )
    if not order_matters and labels.declared:
        return labels
    order = np.argsort(numbers, kind="stable")
    as_text = labels.levels.dtype.kind not in "iuf"
    if as_text and (twins := np.flatnonzero(np.diff(numbers[representatives(numbers)][order]) == 0)).size:
        raise DataError(
            f"The response {name!r} writes one number in two ways: {listing(labels.levels[order[twins[0] :][:2]])}. "
            "Convert it with pd.to_numeric."
        )
    return labels.recoded(np.argsort(order), labels.levels[order])
