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
    schema, optimum = record.schema, record.optimum
    estimate, se, z, lower, upper = map(schema.as_reported, wald_estimates(optimum, record.critical(level)))
    columns = {"estimate": estimate, "se": se, "z": z, "p_value": wald.p_value(z**2, 1, optimum.clusters)}
    return pd.DataFrame(columns | {"lower": lower, "upper": upper}, schema.parameter_names)


def by_level(record: Record, values: Sequence[np.ndarray]) -> dict[str, pd.DataFrame]:
    pairs = zip(record.schema.blueprint.factors, values, strict=True)
    return {factor.name: pd.DataFrame(array, factor.levels, factor.effects, copy=True) for factor, array in pairs}


def variance_components(record: Record, level: float) -> pd.DataFrame:
    rows, start, critical = [], len(record.schema.reported), record.critical(level)
    for factor, matrix in zip(record.schema.blueprint.factors, record.optimum.parameters.random, strict=True):
        covariance = record.optimum.covariance.between(np.arange(start, start := start + matrix.size))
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
