"""The response: its levels, their order, and each row's code."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.tables.columns import Labels, check_complete, read_labels
from jaxordinal.frames.tables.labels import as_numbers, distinct, label, lookalikes, positions
from jaxordinal.frames.tables.rounding import representatives
from jaxordinal.frames.tables.spelling import check_spelling
from jaxordinal.frames.tables.table import Table


@dataclass(frozen=True)
class Response:
    """The declared levels in order, and the weight of each. Only those that were seen are modelled."""

    name: str
    levels: pd.Index
    counts: np.ndarray

    @property
    def seen(self) -> np.ndarray:
        return self.counts > 0

    def codes(self, table: Table) -> np.ndarray:
        """The response of new rows, as codes into the seen levels."""
        labels = read_labels(table, self.name)
        check_complete(f"The response {self.name!r}", labels, table)
        return self.matched(labels)

    def matched(self, labels: Labels) -> np.ndarray:
        labels, seen = labels.without_unseen(), self.levels[self.seen]
        codes = positions(labels.levels, seen)
        return (_in_given_order(self.name, labels, seen) if (codes < 0).any() else labels.recoded(codes, seen)).codes

    def places(self, values: np.ndarray) -> np.ndarray:
        """Where each of some distinct values is among the declared levels."""
        return _in_given_order(self.name, Labels(np.arange(len(values)), pd.Index(values)), self.levels).codes

    def merged(self, bins: np.ndarray) -> "Response":
        """`bins` is the new category of each seen level. Each is named after its highest."""
        highest = np.flatnonzero(np.diff(bins, append=-1))
        return Response(self.name, self.levels[self.seen][highest], np.bincount(bins, self.counts[self.seen]))

    def cutpoint_names(self, ordered: bool) -> list[str]:
        labels = [label(level) for level in self.levels[self.seen].tolist()]
        return [f"{low if ordered else labels[0]}|{high}" for low, high in pairwise(labels)]


def read_response(
    name: str, labels: Labels, levels: Sequence[Any] | None, weights: np.ndarray | None, *, ordered: bool
) -> tuple[Response, np.ndarray]:
    """The response, and codes 0..K-1 into its seen levels."""
    if levels is not None:
        labels = _in_given_order(name, labels, levels)
    else:
        labels = (labels if labels.declared else labels.without_unseen()).merged()
        check_spelling(name, labels)
        labels = labels if labels.ordered else _in_natural_order(name, labels, ordered)
    response = Response(name, labels.levels, np.bincount(labels.codes, weights, len(labels.levels)).astype(float))
    if response.seen.sum() < 2:
        raise DataError(
            f"The response {name!r} is always {listing(response.levels[response.seen])}. A model needs two levels."
        )
    return response, labels.without_unseen().codes


def _in_given_order(name: str, labels: Labels, levels: Sequence[Any]) -> Labels:
    if isinstance(levels, str | set | frozenset | dict) or not np.iterable(levels):
        raise DataError(f"levels={levels!r} must be a list of the response's levels, lowest first.")
    given = pd.Index(list(levels))
    if given.hasnans or not given.is_unique or len(distinct(given)[1]) < len(given):
        raise DataError(f"levels has a repeated or missing entry: {listing(given, 12)}.")
    labels = labels.without_unseen()
    codes = positions(labels.levels, given)
    if (codes < 0).any():
        alike = lookalikes(labels.levels[codes < 0], given)
        codes[codes < 0] = [twins[0] if len(twins) == 1 else -1 for twins in alike]
    if (codes < 0).any():
        raise DataError(
            f"The response {name!r} has {listing(labels.levels[codes < 0])}, which levels does not list "
            f"({listing(given, 12)}). Add them, or set them to missing."
        )
    return labels.recoded(codes, given)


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
