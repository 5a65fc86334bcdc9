"""Columns that are mostly 0, such as a factor's dummies, held on the host as each row's few entries.

A `CodedColumn` can stand wherever an array does, at the cost of one number for each row. Code that meets all the
columns at once calls `codings_in`, and so costs only the entries.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add, or_
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import sparse

MOST_DENSE_DUMMIES = 16  # Up to here, a product with a term's dummies is faster than a scatter.


@dataclass(frozen=True, eq=False)
class Coding:
    """A matrix of `width` columns, as some *slots* that each give a row one entry. No two share a row's column.

    Attributes:
        codes: for each slot, each row's column, or -1 for none.
        values: for each slot, each row's value. None if all are 1.
    """

    width: int
    codes: Sequence[np.ndarray]
    values: Sequence[np.ndarray] | None = None

    @classmethod
    def of_matrix(cls, matrix: Any) -> "Coding":
        """From a SciPy CSR matrix that has no duplicate entries."""
        counts = np.diff(matrix.indptr)
        rows = np.repeat(np.arange(len(counts)), counts)
        slots, shape = np.arange(len(rows)) - matrix.indptr[rows], (counts.max(initial=1), len(counts))
        codes, values = np.full(shape, -1, np.int32), np.zeros(shape)
        codes[slots, rows], values[slots, rows] = matrix.indices, matrix.data
        return cls(matrix.shape[1], list(codes), list(values))

    @property
    def columns(self) -> list[Any]:
        return [CodedColumn(self, position) for position in range(self.width)]

    def slots(self, rows: Any = slice(None)) -> Iterator[tuple[np.ndarray, Any]]:
        """The codes and the values of some rows."""
        for at, codes in enumerate(self.codes):
            yield codes[rows], 1.0 if self.values is None else self.values[at][rows]

    def with_arrays(self, change: Callable[[np.ndarray], Any]) -> "Coding":
        return Coding(self.width, list(map(change, self.codes)), self.values and list(map(change, self.values)))

    def sums(self, weights: np.ndarray | None, terms: Callable[[np.ndarray, Any], Any]) -> np.ndarray:
        """For each column, the sum over its entries of the row's weight times a function of their codes and values."""
        weights = np.ones(len(self.codes[0])) if weights is None else weights
        parts = (
            np.bincount(codes + 1, weights * terms(codes, values), self.width + 1) for codes, values in self.slots()
        )
        return sum(parts, np.zeros(self.width + 1))[1:]

    @cached_property
    def by_column(self) -> Any:
        """As a SciPy CSC matrix."""
        return as_sparse(self.columns, len(self.codes[0])).tocsc()


class CodedColumn(NDArrayOperatorsMixin):
    """One column of a `Coding`. Indexing it, or any use as an array, gives plain numbers."""

    def __init__(self, coding: Coding, position: int) -> None:
        self.coding, self.position = coding, position

    def __len__(self) -> int:
        return len(self.coding.codes[0])

    def __getitem__(self, rows: Any) -> Any:
        if self.coding.values is None:
            return reduce(or_, (codes[rows] == self.position for codes in self.coding.codes)).view(np.int8)
        return reduce(add, (np.where(codes == self.position, values, 0) for codes, values in self.coding.slots(rows)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = (given[:] if isinstance(given, CodedColumn) else given for given in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    @property
    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows in which it is not 0, and its values there."""
        matrix = self.coding.by_column
        span = slice(*matrix.indptr[self.position : self.position + 2])
        return matrix.indices[span], matrix.data[span]


def codings_in(columns: Any) -> tuple[list[int], dict[Coding, np.ndarray]]:
    """The places of the plain columns; and for each coding, its columns' places among these, or -1.

    Those places end with a further -1, which is what a code of -1 finds.
    """
    plain, places = [], dict[Coding, np.ndarray]()
    for place, column in enumerate(columns):
        if not isinstance(column, CodedColumn):
            plain.append(place)
            continue
        if column.coding not in places:
            places[column.coding] = np.full(column.coding.width + 1, -1, np.int32)
        places[column.coding][column.position] = place
    return plain, places


def has_codes(columns: Any) -> bool:
    return isinstance(columns, list) and any(isinstance(column, CodedColumn) for column in columns)


def numbers_held(columns: Any) -> int:
    """For each row."""
    plain, places = codings_in(columns)
    return len(plain) + sum(len(coding.codes) for coding in places)


def coded_entries(columns: Any, rows: Any = slice(None)) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each slot of the coded columns, some rows' places among all the columns and their values, which may be 0."""
    for coding, places in codings_in(columns)[1].items():
        for codes, values in coding.slots(rows):
            found = places[codes]
            yield np.maximum(found, 0), np.where(found < 0, 0.0, values)


def as_sparse(columns: Any, n_rows: int, rows: Any = slice(None), *, centre: np.ndarray | None = None) -> Any:
    """`n_rows` rows as a SciPy CSR matrix, in which the plain columns are less their `centre`, or without that 0."""
    slots = list(coded_entries(columns, rows))
    if centre is not None:
        slots += [(np.full(n_rows, at, np.int32), columns[at][rows] - centre[at]) for at in codings_in(columns)[0]]
    places, values = (np.ravel(np.column_stack(part)) for part in zip(*slots, strict=True))
    matrix = sparse.csr_array((values, places, len(slots) * np.arange(n_rows + 1)), (n_rows, len(columns)), float)
    matrix.eliminate_zeros()
    return matrix
