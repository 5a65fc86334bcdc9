"""A factor's dummies as codes, and their products with other columns, in formulaic's order and with its names."""

import math
from functools import reduce
from itertools import product
from operator import mul
from typing import Any

import numpy as np

from jaxordinal.model.coding import CodedColumn, Coding

Named = dict[str, Any]  # A factor's columns.


def as_codes(dummies: Named, levels: np.ndarray) -> Named:
    """From dummies that have a row for each level, and each real row's level."""
    column_of_level = np.full(levels.max(initial=0) + 1, -1, np.int32)
    for position, dummy in enumerate(dummies.values()):
        column_of_level[np.flatnonzero(dummy)] = position
    return dict(zip(dummies, Coding(len(dummies), [column_of_level[levels]]).columns, strict=True))


def is_coded(factor: Named) -> bool:
    return isinstance(next(iter(factor.values()), None), CodedColumn)


def coded_product(factors: list[Named], scale: float) -> Named:
    """The coded factors make one code, and each product of the others' columns gives that its values."""
    coded, plain = (
        [factor for factor in factors if is_coded(factor)],
        [factor for factor in factors if not is_coded(factor)],
    )
    codes: Any = 0
    for factor in reversed(coded):
        (own,) = next(iter(factor.values())).coding.codes
        codes = np.where((own < 0) | (codes < 0), -1, codes * len(factor) + own)
    width, columns = math.prod(map(len, coded)), {}
    for names in _combinations(plain):
        parts = [np.asarray(factor[name], float) for factor, name in zip(plain, names, strict=True)]
        values = [reduce(mul, parts, np.full(len(codes), float(scale)))] if parts or scale != 1 else None
        for levels, column in zip(_combinations(coded), Coding(width, [codes], values).columns, strict=True):
            columns[levels, names] = column

    def column_of(names: tuple[str, ...]) -> CodedColumn:
        levels = tuple(name for name, factor in zip(names, factors, strict=True) if is_coded(factor))
        return columns[levels, tuple(name for name, factor in zip(names, factors, strict=True) if not is_coded(factor))]

    return {":".join(names): column_of(names) for names in _combinations(factors)}


def _combinations(factors: list[Named]) -> list[tuple[str, ...]]:
    """Of their columns' names. The first factor varies fastest."""
    return [names[::-1] for names in product(*reversed(factors))]
