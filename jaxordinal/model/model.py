"""The static shape of a model, and where each parameter sits in the flat vector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.kernels.families import Family
from jaxordinal.kernels.links import Link
from jaxordinal.runtime.control import matmul, namespace
from jaxordinal.runtime.tuning import rounded_up

THRESHOLDS = ("flexible", "equidistant", "symmetric")
MAX_DENSE_PARAMETERS = 10_000
MAX_COUPLED_CUTPOINTS = 500
MAX_SPANNED_CUTPOINTS = 2000
_MOST_JEFFREYS_CUTPOINTS = 100
MANY_CUTPOINTS = 32  # From here a scatter is faster than a product with a mask.
_MOST_DENSE_MIXED_CUTPOINTS = (
    96  # A mixed model's Hessian costs a product for each. It is a size of `padded_cutpoints`.
)
_KNOTS = 40
_START_DEVIATION = 0.5  # Not 0, where the likelihood is stationary whatever the data.
MOST_HERMITE_NODES = 150  # Rules with more nodes are Gauss-Legendre.
MAX_EFFECTS = 50  # Of one row, over all factors. Their elimination is compiled step by step.
_MOST_NODES = {1: 321, 2: 31, 3: 10}  # By the number of effects in a group.
MOST_INTEGRATED_EFFECTS = max(_MOST_NODES)


class Coefficients(NamedTuple):
    """The parameters as the objective uses them, with any leading axes.

    Attributes:
        cuts: (K - 1, 1 + q). Row j holds alpha_j, then the cutpoint-specific slopes beta_j.
        shared: (p,).
        scale: (r,).
        roots: for each grouping factor, L (d, d) with G = L L'.
        absorbed: any absorbed effects, where they are held and not profiled.
    """

    cuts: Any
    shared: Any
    scale: Any
    roots: tuple[Any, ...]
    absorbed: Any = None


class Positions(NamedTuple):
    """Where each named block of `Coefficients` lies in the flat vector. `roots` spans those of all factors."""

    cuts: slice
    shared: slice
    scale: slice
    roots: slice


@dataclass(frozen=True)
class Model:
    """What a compiled objective is specialised to.

    The flat vector holds the free rows of `cuts`, the shared slopes, the scale slopes, then the
    free entries of each root. A root's signs are free, so a variance of 0 is an interior point.

    Attributes:
        varying, shared, scale: the numbers of columns q, p and r.
        random: for each grouping factor, the sizes of its independent blocks of effects.
        nodes: quadrature nodes for each effect. 1 is the Laplace approximation.
        spanning: whether some row's response is a range of several levels that reaches neither end. Such a
            row ties together two thresholds that are not neighbours.
        allows_knots: whether the information may be held by `knots`, which only Python's loop can use.
        iterative: whether crossed factors get the iterative solver, and not the exact one.
        by_gradients: whether it is `differenced` though it has an exact Hessian, which saves compiling that.
        absorbed: whether it has absorbed effects, which are profiled out and so are no parameters.
        entries: the numbers that a row holds for its shared columns, if they are packed as codes. Otherwise 0.
        trends: the cutpoint-specific columns whose slopes are a line in some scores, each with those of `trend_of`.
        jeffreys: whether Firth's penalty is added to the log-likelihood.
    """

    family: Family
    link: Link
    cutpoints: int
    thresholds: str = "flexible"
    varying: int = 0
    shared: int = 0
    scale: int = 0
    random: tuple[tuple[int, ...], ...] = ()
    nodes: int = 1
    spanning: bool = False
    allows_knots: bool = False
    iterative: bool = False
    by_gradients: bool = False
    absorbed: bool = False
    entries: int = 0
    trends: tuple[tuple[int, tuple[float, ...]], ...] = ()
    jeffreys: bool = False

    @property
    def differenced(self) -> bool:
        """Whether its Hessian comes from differences of its gradient."""
        return self.by_gradients or self.iterative or (self.nodes > 1 and len(self.random) > 1)

    @property
    def sparse_cuts(self) -> bool:
        """Whether sums by cutpoint should scatter, because a row meets two thresholds of many."""
        return self.family.touches_two and not self.varying and self.cutpoints > MANY_CUTPOINTS and not self.jeffreys

    @property
    def banded(self) -> bool:
        """Whether the thresholds' information is held as a tridiagonal matrix."""
        knotted = self.allows_knots and self.cutpoints > _MOST_DENSE_MIXED_CUTPOINTS
        tied = self.spanning or self.absorbed or (self.random and not knotted)
        return self.sparse_cuts and self.thresholds == "flexible" and not tied

    @property
    def knots(self) -> int:
        """Random effects tie all thresholds together, but smoothly. Between so many knots, they are a band still."""
        return _KNOTS if self.banded and self.random else 0

    @property
    def padded_cutpoints(self) -> int:
        """With idle ones, so that responses of about as many levels share their compiled programs."""
        padded = self.sparse_cuts and self.thresholds == "flexible"
        return rounded_up(self.cutpoints, sizes=2) if padded else self.cutpoints

    @property
    def free_cuts(self) -> int:
        sizes = {"flexible": self.cutpoints, "equidistant": 2, "symmetric": self.cutpoints // 2 + 1}
        return min(sizes[self.thresholds], self.cutpoints)

    @property
    def band_size(self) -> int:
        """How many leading parameters, or departures from `knots`, have a tridiagonal information."""
        return self.cutpoints - self.knots if self.banded else 0

    @property
    def can_cross(self) -> bool:
        """Whether validity depends on the covariates."""
        return self.family.can_cross and self.varying > 0 and self.cutpoints > 1

    @cached_property
    def cut_basis(self) -> np.ndarray:
        """(K - 1, free_cuts). Every structure contains a shift and an even widening."""
        count = self.cutpoints
        if self.thresholds == "flexible":
            return np.eye(count)
        if self.thresholds == "equidistant":
            return np.vander(np.linspace(-1, 1, count), self.free_cuts, increasing=True)
        lower_half = np.eye(count, count // 2)
        return np.column_stack([np.ones(count), lower_half[::-1] - lower_half])

    @cached_property
    def constant_cuts(self) -> np.ndarray:
        """The free cuts that are 1 at every cutpoint."""
        if self.thresholds == "flexible":
            return np.ones(self.cutpoints)
        return np.linalg.lstsq(self.cut_basis, np.ones(self.cutpoints))[0]

    @cached_property
    def cut_slots(self) -> np.ndarray:
        """Which entries of the free rows of `cuts` are parameters. A column with a trend keeps only its first two."""
        kept = np.ones((self.free_cuts, 1 + self.varying), bool)
        kept[2:, [1 + column for column, _ in self.trends]] = False
        return np.flatnonzero(kept)

    @cached_property
    def _trend_basis(self) -> np.ndarray:
        """(entries, slots), with orthonormal columns. A trend's two slots multiply a constant and its scores."""
        width = 1 + self.varying
        basis = np.eye(self.free_cuts * width)
        for column, scores in self.trends:
            basis[1 + column :: width, 1 + column] = self.cutpoints**-0.5
            basis[1 + column :: width, width + 1 + column] = scores
        return basis[:, self.cut_slots]

    def on_trends(self, rows: Any) -> Any:
        """Rows that multiply all entries of the free rows of `cuts`, as rows that multiply their parameters."""
        return matmul(rows, self._trend_basis.astype(rows.dtype)) if self.trends else rows

    def along_location(self, slopes: np.ndarray) -> np.ndarray:
        """The directions (size, m) that add [1, x] @ slopes to each row's location, alike at every cutpoint."""
        constant, varying, shared = np.split(slopes, [1, 1 + self.varying])
        cuts = np.kron(self.constant_cuts[:, None], np.vstack([-constant, varying]))
        cuts = self.on_trends(cuts.T).T
        return np.pad(np.vstack([cuts, shared]), ((0, self.size - self.positions.shared.stop), (0, 0)))

    @cached_property
    def root_bases(self) -> tuple[np.ndarray, ...]:
        """For each factor, (free entries, d * d): the lower triangle of each of its blocks."""
        bases = []
        for sizes in self.random:
            block = np.repeat(np.arange(len(sizes)), sizes)
            free = np.tril(block[:, None] == block[None])
            bases.append(np.eye(free.size)[free.ravel()])
        return tuple(bases)

    @cached_property
    def positions(self) -> Positions:
        sizes = len(self.cut_slots), self.shared, self.scale, sum(map(len, self.root_bases))
        return Positions(*(slice(start, end) for start, end in pairwise([0, *accumulate(sizes)])))

    @property
    def size(self) -> int:
        return self.positions.roots.stop

    @property
    def threshold_mask(self) -> np.ndarray:
        """Which flat parameters are thresholds, and not slopes or roots."""
        return np.pad(self.cut_slots % (1 + self.varying) == 0, (0, self.size - self.positions.cuts.stop))

    @property
    def integrated_effects(self) -> int:
        """The most effects of a group that quadrature integrates. Factors with more are left to Laplace's method."""
        return max((count for count in map(sum, self.random) if count <= MOST_INTEGRATED_EFFECTS), default=0)

    @property
    def most_nodes(self) -> int:
        """For each effect of this model. 1 if it cannot use quadrature."""
        most = _MOST_NODES.get(self.integrated_effects, 1)
        return most if len(self.random) == 1 else min(most, MOST_HERMITE_NODES)

    def check(self, *, offset: bool, screened: bool = False) -> None:
        """Refuse a model that has no meaning, or that would exhaust the machine unless its columns are `screened`."""
        if self.jeffreys:
            self._check_jeffreys()
        if self.trends and self.thresholds != "flexible":
            raise DataError(
                f"With thresholds={self.thresholds!r}, cutpoint-specific slopes follow that pattern too. To give them "
                "scores, use flexible thresholds."
            )
        extras = {
            "random effects": self.random,
            "absorbed effects": self.absorbed,
            "an offset": offset,
            "scale terms": self.scale,
            "scores for its slopes": self.trends,
            "structured thresholds": self.thresholds != "flexible",
        }
        if not self.family.ordered and (refused := [name for name, used in extras.items() if used]):
            raise DataError(
                f"The {self.family.name} family cannot take {' or '.join(refused)}: the fit would depend on "
                "which level is the reference. Use the adjacent family with nonparallel=True."
            )
        if self.absorbed and not self.link.log_concave:
            raise DataError(
                f"The {self.link.name} link cannot take absorbed effects, as each can have several maxima. "
                "Use another link."
            )
        if self.absorbed and self.cutpoints > MAX_COUPLED_CUTPOINTS:
            raise DataError(
                f"The response has {self.cutpoints + 1:,} levels. Absorbed effects tie all thresholds together, "
                f"so with them it can have {MAX_COUPLED_CUTPOINTS + 1}. Merge levels."
            )
        if self.random and not self.link.log_concave:
            raise DataError(
                f"The {self.link.name} link cannot take random effects: a group can have several modes, "
                "so the marginal likelihood would be unreliable. Use another link."
            )
        if (effects := sum(map(sum, self.random))) > MAX_EFFECTS:
            raise DataError(
                f"The random terms give each row {effects:,} effects; the limit is {MAX_EFFECTS}. For a factor v with "
                "many levels, write (1 | g) + (1 | g:v) in place of (v | g)."
            )
        simple = self.sparse_cuts and self.thresholds != "symmetric" and (self.banded or not self.random)
        if self.spanning and self.cutpoints > (most := MAX_SPANNED_CUTPOINTS if simple else MAX_COUPLED_CUTPOINTS):
            raise DataError(
                f"The ends of the response's ranges make {self.cutpoints + 1:,} levels. With ranges that are bounded "
                f"on both sides, this model can have {most + 1:,}. Round the ends outwards."
            )
        if self.cutpoints > MAX_COUPLED_CUTPOINTS and not simple:
            raise DataError(
                f"The response has {self.cutpoints + 1:,} levels. Over {MAX_COUPLED_CUTPOINTS + 1} need the "
                "cumulative family with shared slopes, and thresholds that are not symmetric; with random effects, "
                "flexible thresholds and jo.fit. Use that model, or merge levels."
            )
        dense = self.size - self.band_size
        if dense > MAX_DENSE_PARAMETERS and not screened:
            raise DataError(
                f"The model has {dense:,} parameters, whose information matrix takes {8e-9 * dense**2:.1f} GB; "
                f"the limit is {MAX_DENSE_PARAMETERS:,}. Use fewer columns or cutpoint-specific terms."
            )

    def check_selectable(self) -> None:
        if self.random or self.absorbed:
            raise DataError("jo.ElasticNet cannot be used with random or absorbed effects. Use jo.Ridge, or cluster=.")

    def _check_jeffreys(self) -> None:
        reasons = {
            "cutpoint-specific slopes in the cumulative family, as the information diverges where a gap closes": (
                self.can_cross
            ),
            "scale terms, as the information diverges where a scale shrinks": self.scale,
            "random or absorbed effects": self.random or self.absorbed,
            f"more than {_MOST_JEFFREYS_CUTPOINTS + 1} levels": self.cutpoints > _MOST_JEFFREYS_CUTPOINTS,
        }
        for reason in (reason for reason, holds in reasons.items() if holds):
            raise DataError(f"Firth's penalty cannot be used with {reason}. Use penalty=jo.Ridge(1.0).")

    def with_trends(self, scores: Mapping[int, Any]) -> "Model":
        """`scores` are "linear" or numbers, by the position of a cutpoint-specific column."""
        trends = [(column, trend_of(scores[column], self.cutpoints)) for column in sorted(scores)]
        return replace(self, trends=tuple(trends) if self.cutpoints > 2 else ())

    def with_nodes(self, quadrature: Any) -> "Model":
        """The model under a number of nodes that a user asked for."""
        if isinstance(quadrature, bool) or not isinstance(quadrature, int | np.integer) or quadrature < 1:
            raise DataError(
                f"quadrature={quadrature!r} must be 'auto' (in jo.fit), 1 for Laplace, or a number of nodes."
            )
        if quadrature > 1 and self.most_nodes == 1:
            raise DataError(
                f"quadrature={quadrature} needs a grouping factor with at most three effects a group. "
                "Leave quadrature out."
            )
        if quadrature > self.most_nodes:
            raise DataError(
                f"quadrature={quadrature} is above the limit of {self.most_nodes} for {self.integrated_effects} "
                f"effects a group{' and several factors' if len(self.random) > 1 else ''}."
            )
        return replace(self, nodes=int(quadrature))

    def unpack(self, params: Any) -> Coefficients:
        """Split flat parameters (..., size), of NumPy or JAX. Any absorbed effects may follow them."""
        leading = params.shape[:-1]
        cuts, shared, scale, entries = (params[..., block] for block in self.positions)
        if self.trends:
            cuts = matmul(cuts, self._trend_basis.T.astype(params.dtype))
        cuts = cuts.reshape(*leading, self.free_cuts, 1 + self.varying)
        if self.thresholds != "flexible":
            cuts = matmul(self.cut_basis.astype(params.dtype), cuts)
        roots = []
        for basis in self.root_bases:
            free, entries, effects = entries[..., : len(basis)], entries[..., len(basis) :], math.isqrt(basis.shape[1])
            roots.append(matmul(free, basis.astype(params.dtype)).reshape(*leading, effects, effects))
        absorbed = params[..., self.size :] if self.absorbed and params.shape[-1] > self.size else None
        return Coefficients(cuts, shared, scale, tuple(roots), absorbed)

    def pack(self, coefficients: Coefficients) -> Any:
        """The inverse of `unpack`. Cuts that lack the model's structure give way to the nearest that have it."""
        cuts, dtype = coefficients.cuts, coefficients.cuts.dtype
        if self.thresholds != "flexible":
            cuts = matmul(np.linalg.pinv(self.cut_basis).astype(dtype), cuts)
        pairs = zip(self.root_bases, coefficients.roots, strict=True)
        roots = [matmul(basis.astype(dtype), root.ravel()) for basis, root in pairs]
        return namespace(cuts).concatenate(
            [self.on_trends(cuts.ravel()), coefficients.shared, coefficients.scale, *roots]
        )

    def start(self, thresholds: Any) -> Any:
        """Flat parameters with these thresholds, no slopes, and independent random effects."""
        xp, dtype = thresholds.__array_namespace__(), thresholds.dtype
        cuts = xp.concatenate([thresholds[:, None], np.zeros((len(thresholds), self.varying), dtype)], axis=1)
        roots = tuple(_START_DEVIATION * np.eye(sum(sizes), dtype=dtype) for sizes in self.random)
        return self.pack(Coefficients(cuts, np.zeros(self.shared, dtype), np.zeros(self.scale, dtype), roots))


def trend_of(scores: Any, n_cutpoints: int) -> tuple[float, ...]:
    """Scores of mean 0 and length 1, the same for all that make the same model."""
    values = np.arange(n_cutpoints) if isinstance(scores, str) and scores == "linear" else np.asarray(scores, object)
    is_usable = values.shape == (n_cutpoints,) and all(isinstance(v, Real) and math.isfinite(v) for v in values)
    if not is_usable or (n_cutpoints > 1 and not np.ptp(values)):
        raise DataError(
            f"nonparallel gives the scores {scores!r}. They must be 'linear', or a number for each of the "
            f"{n_cutpoints} cutpoints between the levels that occur, and not all the same."
        )
    if n_cutpoints == 1:
        return (0.0,)
    centred = values.astype(float) - values.mean()
    centred *= np.sign(centred[np.abs(centred) > 1e-9 * np.ptp(values)][0]) / np.linalg.norm(centred)
    return tuple(centred.tolist())
