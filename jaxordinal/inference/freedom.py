"""Degrees of freedom: how far an estimated variance can be trusted, contrast by contrast.

A contrast's estimated variance is taken to be its true one over an `inflation`, times a chi-squared variable
over its degrees of freedom (Satterthwaite, Biometrics Bulletin, 1946). Each kind of `Freedom` finds those two
from the contrast's *loadings*, which are its changes along some directions of the parameters, the `probes`.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc, ndtr, ndtri, stdtr, stdtrit

from jaxordinal.errors import DataError

# A contrast may owe this share of its variance to directions that no cluster replicates. That part is left out.
_UNSUPPORTED_SHARE = 0.01
_SLAB_NUMBERS = 2**20
_NORMAL_DF = 1e12
_LEAST_RESIDUAL = 0.5  # Groups. Columns that partly go by group make the count fractional.


def check_level(level: float) -> None:
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise DataError(f"level={level!r} must be a probability between 0 and 1, such as 0.95.")


class Reference(NamedTuple):
    """A Wald statistic of k restrictions, over k and the inflation, follows F(k, df). NaN says that nothing is known.

    In a balanced linear model with N = df * inflation groups, the likelihood ratio is N log(1 + k F / df).
    That relation carries the same allowance over to likelihood ratios.
    """

    df: Any = np.inf
    inflation: Any = 1.0

    def critical(self, level: float) -> Any:
        """How many standard errors an interval reaches to each side."""
        check_level(level)
        tail = (1 + level) / 2
        return (ndtri(tail) if np.isinf(self.df).all() else stdtrit(self._finite_df, tail)) * np.sqrt(self.inflation)

    def p_value(self, z: Any) -> Any:
        """Of an estimate over its standard error."""
        tail = -np.abs(z) / np.sqrt(self.inflation)
        return 2 * (ndtr(tail) if np.isinf(self.df).all() else stdtr(self._finite_df, tail))

    def joint_p_value(self, statistic: float, count: int) -> float:
        if self.df > _NORMAL_DF:
            return float(chdtrc(count, statistic / self.inflation))
        return float(fdtrc(count, self.df, statistic / self.inflation / count))

    def ratio_critical(self, level: float) -> float:
        """The root of the likelihood ratio at the ends of a profile interval."""
        units = self._finite_df * self.inflation
        return np.sqrt(units * np.log1p(self.critical(level) ** 2 / units)).item()

    def ratio_p_value(self, ratio: float, count: int) -> float:
        units = self._finite_df * self.inflation
        with np.errstate(over="ignore"):
            return self.joint_p_value(units * np.expm1(ratio / units), count)

    @property
    def _finite_df(self) -> Any:
        return np.minimum(self.df, _NORMAL_DF)


@dataclass(frozen=True)
class Even:
    """The same for every contrast: infinite, or that of a sandwich or a survey. Joint tests are Hotelling's.

    Attributes:
        probes, unsupported: as in `ByLeverage`, if some unit of a survey alone supports a direction.
    """

    df: float = np.inf
    inflation: float = 1.0
    probes: Any = None
    unsupported: Any = None

    @classmethod
    def of_sandwich(cls, n_units: float) -> "Even":
        """The plain sandwich divides by the units, where a sample's variance would divide by one fewer."""
        return cls(n_units - 1, n_units / (n_units - 1))

    @property
    def most_restrictions(self) -> float:
        """A test of more would need the inverse of a singular matrix."""
        return self.df

    def of_variances(self, factor: int) -> Reference:
        """For the variances of a factor's random effects."""
        return Reference(self.df, self.inflation)

    def supports(self, loadings: np.ndarray) -> Any:
        return self.probes is None or _avoids(loadings, self.unsupported)

    def reference(self, loadings: Any, variances: Any) -> Reference:
        return Reference(np.where(self.supports(loadings), self.df, np.nan), self.inflation)

    def joint(self, loadings: np.ndarray, parts: np.ndarray) -> Reference:
        """For uncorrelated contrasts whose variance under the model is 1, and their parts of the statistic."""
        return _hotelling(self.df if np.all(self.supports(loadings)) else np.nan, self.inflation, len(parts))


@dataclass(frozen=True)
class ByLeverage:
    """The jackknife's, after Bell and McCaffrey (Survey Methodology, 2002).

    Take coordinates in which the information is 1, of which cluster g holds B_g, and let M_g = B_g (1 - B_g)^-1.
    A contrast c has the variance c'c. If the model holds, the jackknife's terms for it are normal, and with
    b_g = M_g c the sum of their squares has

        mean = sum of c'b_g,        variance / 2 = sum of (c'b_g)^2 + sum over g != h of (b_g'b_h)^2.

    All of that is a sum over clusters of products of two M_g, or of two squares of them. So any orthogonal mixture
    of the clusters serves as well as they do, and none has to be kept.

    Attributes:
        probes: (parameters, m), those coordinates.
        unsupported: (m, u), the directions on which one cluster holds all the information.
        expected: (m, m), the sum of M_g.
        mixtures: (mixtures, 2, m, m), of M_g and its square, over the clusters of high leverage.
        overflow: (m, m), the sum of the squares of any further such M_g. (c'M c)^2 is at most c'c times c'M^2 c.
        pooled: (m, m), the sum of M_g over the other clusters, divided by the root of their effective number.
    """

    probes: np.ndarray
    n_clusters: int
    unsupported: np.ndarray
    expected: np.ndarray
    mixtures: np.ndarray
    overflow: np.ndarray
    pooled: np.ndarray

    @property
    def most_restrictions(self) -> float:
        return self.n_clusters - 1

    def of_variances(self, factor: int) -> Reference:
        return Reference(self.n_clusters - 1)

    def supports(self, loadings: np.ndarray) -> np.ndarray:
        return _avoids(loadings, self.unsupported)

    def reference(self, loadings: np.ndarray, variances: Any) -> Reference:
        flat, count = loadings.reshape(-1, loadings.shape[-1]), self.n_clusters
        largest = np.abs(flat).max(1, keepdims=True, initial=0)
        moves = largest[:, 0] > np.finfo(float).tiny
        units = flat[moves] / largest[moves]
        units /= np.linalg.norm(units, axis=1, keepdims=True)
        step = max(_SLAB_NUMBERS // max(self.mixtures[..., 0].size, 1), 1)
        halves = [self._half_variance(units[start : start + step]) for start in range(0, len(units), step)]
        mean, df, inflation = _form(self.expected, units), np.full(len(flat), count - 1.0), np.ones(len(flat))
        with np.errstate(divide="ignore", invalid="ignore"):
            df[moves] = np.clip(mean**2 / np.concatenate([np.zeros(0), *halves]), 1, count - 1)
            inflation[moves] = count / (count - 1) / mean
        known = self.supports(flat) & (inflation > 0)
        return Reference(*(np.where(known, part, np.nan).reshape(loadings.shape[:-1]) for part in (df, inflation)))

    def joint(self, loadings: np.ndarray, parts: np.ndarray) -> Reference:
        df, inflation = self.reference(loadings, None)
        parts = parts if parts.any() else np.ones(len(parts))
        return _hotelling(1 / np.mean(1 / df), parts.sum() / (parts / inflation).sum(), len(parts))

    def _half_variance(self, units: np.ndarray) -> np.ndarray:
        moved = np.tensordot(units, self.mixtures, (1, 3))
        forms, b = np.einsum("ngkm,nm->ngk", moved, units), moved[:, :, 0]
        products = b @ b.mT if b.shape[1] < b.shape[2] else b.mT @ b
        among = np.maximum(np.square(products).sum((1, 2)) - np.square(forms[..., 1]).sum(1), 0)
        return np.square(forms[..., 0]).sum(1) + among + _form(self.overflow, units) + _form(self.pooled, units) ** 2


@dataclass(frozen=True)
class ByGroups:
    """A mixed model's. Part of a contrast's variance rests on how much the groups of some factor differ.

    In a balanced linear model with G groups and q columns that go by group, maximum likelihood estimates that
    part as (G - q) / G of the truth, on G - q degrees of freedom. For a share s of the variance, then,

        inflation = 1 + s q / (G - q),        df = (G - q) (inflation / (s G / (G - q)))^2.

    With several factors, the most demanding decides.

    Attributes:
        probes: (parameters, k). The sum of the squares of a factor's loadings is that part of the variance.
        owners: (k,), the factor of each probe.
        n_groups, residual: for each factor, G and G - q.
    """

    probes: np.ndarray
    owners: np.ndarray
    n_groups: np.ndarray
    residual: np.ndarray
    most_restrictions: ClassVar[float] = np.inf

    def of_variances(self, factor: int) -> Reference:
        return Reference(self.residual[factor] if self.residual[factor] > _LEAST_RESIDUAL else np.nan)

    def supports(self, loadings: np.ndarray) -> bool:
        """The model itself gives every contrast an error."""
        return True

    def reference(self, loadings: np.ndarray, variances: Any) -> Reference:
        parts = np.square(loadings) @ (self.owners[:, None] == np.arange(len(self.n_groups)))
        shares = np.minimum(parts / np.where(variances > 0, variances, np.inf)[..., None], 1)
        return Reference(*self._of_shares(shares))

    def joint(self, loadings: np.ndarray, parts: np.ndarray) -> Reference:
        """The principal contrasts' references, averaged. Their errors rest on one variance, so F is not Hotelling's."""
        factors = range(len(self.n_groups))
        own = [loadings[:, self.owners == factor] for factor in factors]
        shares = np.clip(np.column_stack([np.linalg.eigvalsh(part @ part.T) for part in own]), 0, 1)
        df, inflation = self._of_shares(shares)
        with np.errstate(divide="ignore"):
            return Reference(1 / np.mean(1 / df), np.mean(inflation))

    def _of_shares(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With no group to spare, nothing is known of a contrast that goes by group."""
        spare = self.residual > _LEAST_RESIDUAL
        residual = np.where(spare, self.residual, self.n_groups)
        inflated = shares * self.n_groups / residual
        inflation = 1 - shares + inflated
        with np.errstate(divide="ignore", over="ignore"):
            df = residual * np.square(inflation / inflated)
        known = (spare | (shares < _UNSUPPORTED_SHARE)).all(-1)
        return np.where(known, df.min(-1), np.nan), np.where(known, inflation.max(-1), np.nan)


Freedom = Even | ByLeverage | ByGroups


def _avoids(loadings: np.ndarray, unsupported: np.ndarray) -> np.ndarray:
    return np.square(loadings @ unsupported).sum(-1) <= _UNSUPPORTED_SHARE * np.square(loadings).sum(-1)


def _hotelling(df: float, inflation: float, count: int) -> Reference:
    """Each further restriction costs an estimated covariance matrix one degree of freedom."""
    if np.isinf(df):
        return Reference(df, inflation)
    left = df - count + 1
    return Reference(left, inflation * df / left) if left > 0 else Reference(np.nan, np.nan)


def _form(matrix: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return ((vectors @ matrix) * vectors).sum(-1)
