"""A fit's numbers as labelled tables."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations

import numpy as np
import pandas as pd

from jaxordinal.api.record import Record
from jaxordinal.inference import wald
from jaxordinal.inference.intervals import wald_estimates


def estimates(record: Record) -> pd.Series:
    return _named(record, record.optimum.parameters.flat(), "estimate")


def errors(record: Record) -> pd.Series:
    return _named(record, np.sqrt(record.optimum.covariance.variances()), "se")


def coefficients(record: Record, level: float) -> pd.DataFrame:
    schema, estimates = record.schema, wald_estimates(record.optimum, level)
    return pd.DataFrame(
        {name: schema.as_reported(part) for name, part in estimates._asdict().items()}, schema.parameter_names
    )


def by_level(record: Record, values: Sequence[np.ndarray]) -> dict[str, pd.DataFrame]:
    pairs = zip(record.schema.blueprint.factors, values, strict=True)
    return {factor.name: pd.DataFrame(array, factor.levels, factor.effects, copy=True) for factor, array in pairs}


def variance_components(record: Record, level: float) -> pd.DataFrame:
    rows, start, optimum = [], len(record.schema.reported), record.optimum
    for number, (factor, matrix) in enumerate(
        zip(record.schema.blueprint.factors, optimum.parameters.random, strict=True)
    ):
        covariance = optimum.covariance.between(np.arange(start, start := start + matrix.size))
        critical = optimum.covariance.freedom.of_variances(number).critical(level)
        block, effects = np.repeat(np.arange(len(factor.block_sizes)), factor.block_sizes), factor.effects
        for i, effect in enumerate(effects):
            rows.append((factor.name, f"sd({effect})", *wald.deviation(matrix, covariance, i, critical)))
        for i, j in combinations(range(len(effects)), 2):
            if block[i] == block[j]:
                name = f"cor({effects[i]}, {effects[j]})"
                rows.append((factor.name, name, *wald.correlation(matrix, covariance, i, j, critical)))
    return pd.DataFrame(rows, columns=["group", "term", "estimate", "lower", "upper"])


@lru_cache(maxsize=16)
def _index(names: tuple[str, ...]) -> pd.Index:
    """Making an index of text takes a twentieth of a small fit, and loops of fits repeat theirs."""
    return pd.Index(names)


def _named(record: Record, flat: np.ndarray, name: str) -> pd.Series:
    return pd.Series(record.schema.as_reported(flat), _index(tuple(record.schema.parameter_names)).copy(), name=name)
