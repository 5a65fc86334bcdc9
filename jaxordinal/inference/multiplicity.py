"""Comparisons among several estimates, and intervals and p-values that allow for their number."""

from itertools import combinations, pairwise

import numpy as np

from jaxordinal.errors import DataError, check_choice
from jaxordinal.inference.freedom import Reference

_ADJUSTMENTS = ("none", "tukey", "holm", "bonferroni", "sidak", "fdr")
_MOST_COMPARISONS = 10_000


def check_comparison(compare: str | None, adjust: str | None) -> None:
    if compare is not None:
        check_choice("compare", compare, ("pairwise", "reference", "consecutive"))
    check_choice("adjust", adjust or "none", _ADJUSTMENTS)
    if adjust == "tukey" and compare != "pairwise":
        raise DataError("Tukey's adjustment is for all pairs. Pass compare='pairwise', or adjust='holm'.")


def compared_pairs(compare: str, count: int) -> list[tuple[int, int]]:
    """Each is an earlier position and a later one."""
    if count < 2:
        raise DataError(f"compare={compare!r} needs two or more things to compare, and there is one.")
    if compare != "pairwise":
        return list(pairwise(range(count))) if compare == "consecutive" else [(0, at) for at in range(1, count)]
    if count * (count - 1) // 2 > _MOST_COMPARISONS:
        raise DataError(f"{count:,} things make over {_MOST_COMPARISONS:,} pairs. Use compare='reference', or by=.")
    return list(combinations(range(count), 2))


def adjusted(z: np.ndarray, reference: Reference, adjust: str, level: float) -> tuple[np.ndarray, np.ndarray]:
    """For one family of estimates over their errors: the p-values, and how many errors the intervals reach.

    Holm's method and the false discovery rate have no intervals of their own, and take Bonferroni's.
    """
    from scipy import stats  # Slow to import, and seldom needed.

    plain = reference.p_value(z)
    known = np.flatnonzero(~np.isnan(plain))
    count, p_value = max(len(known), 1), np.full(len(z), np.nan)
    critical = reference.critical(level ** (1 / count) if adjust == "sidak" else 1 - (1 - level) / count)
    if adjust == "holm":
        order = known[np.argsort(plain[known])]
        p_value[order] = np.maximum.accumulate(plain[order] * (count - np.arange(len(order))))
    elif adjust == "fdr":
        p_value[known] = stats.false_discovery_control(plain[known])
    elif adjust == "sidak":
        p_value = -np.expm1(count * np.log1p(-plain))
    else:
        p_value = count * plain
    if adjust == "tukey" and count > 1:
        # The number of means that makes so many pairs need not be whole, if some pairs cannot be estimated.
        means, spread = (1 + np.sqrt(1 + 8 * count)) / 2, np.sqrt(np.broadcast_to(reference.inflation, z.shape) / 2)
        df = np.broadcast_to(reference.df, z.shape)[known]
        # SciPy's far tail is rounding error, so the plain and Bonferroni's p-values bound it.
        ranges = stats.studentized_range.sf(abs(z[known]) / spread[known], means, df)
        p_value[known] = np.clip(ranges, plain[known], p_value[known])
        distinct, codes = np.unique(df.round(2), return_inverse=True)
        critical = np.full(len(z), np.nan)
        critical[known] = stats.studentized_range.ppf(level, means, distinct)[codes] * spread[known]
    return np.minimum(p_value, 1), np.broadcast_to(critical, z.shape)
