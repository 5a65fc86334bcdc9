"""The benchmark's workloads, and the seeded data behind them."""

from dataclasses import dataclass, field, replace

import numpy as np

FILE_ROWS = 1_000_000
_TRUE_SLOPES = 20
CANDIDATES = 2000
CHECKED_CANDIDATES = 100  # R fits only these, and its time is scaled up to all.


@dataclass(frozen=True)
class Workload:
    """A job, its data, and who else runs it.

    Attributes:
        job: the function of `contenders.py` that runs it with jaxordinal.
        random: the formula's random terms. Groups are `g`, and `h` is crossed with it.
        terms: further terms. `f` is a column of text with `factor` levels.
        skew: of the groups' sizes, as the inverse of a gamma shape. None makes them lognormal.
        deviations: of the effects of `g` and `h`.
        entries: in each row of a sparse matrix of `columns`.
        clusters: of the column `id`, which has no effect on the response.
        strata: of a survey whose units are those clusters, and whose weights are `w`.
        censored: the share of the responses that `lo` and `hi` censor on the right.
        library: of the table.
        real: in place of simulated data, R code that gives a data frame with the workload's columns.
        baseline: another workload whose time it is stated against, where no peer can run it.
        optional: run only when asked for by name.
    """

    rows: int = 0
    columns: int = 0
    peers: tuple[str, ...] = ()
    job: str = "fit"
    levels: int = 5
    options: dict = field(default_factory=dict)
    random: str = ""
    groups: tuple[int, ...] = ()
    terms: str = ""
    factor: int = 0
    skew: float | None = 0.5
    deviations: tuple[float, ...] = (1.0,)
    entries: int = 0
    clusters: int = 0
    strata: int = 0
    censored: float = 0.0
    library: str = "pandas"
    real: str = ""
    baseline: str = ""
    optional: bool = False

    @property
    def formula(self):
        return ("interval(lo, hi) ~ " if self.censored else "y ~ ") + " + ".join(
            [*(f"x{i + 1}" for i in range(self.columns)), *filter(None, [self.terms, self.random])]
        )


_LAPLACE = {"quadrature": 1}
_INTERCEPT = Workload(100_000, 5, ("edi_mixed", "glmmTMB"), options=_LAPLACE, random="(1 | g)", groups=(5000,))
_SLOPE = replace(_INTERCEPT, peers=("glmmTMB",), random="(1 + x1 | g)")
_INSTEVAL = "with(lme4::InstEval, data.frame(y, x1 = as.integer(service) - 1, g = as.integer(s), h = as.integer(d)))"
_CROSSED = Workload(
    73_421, 1, ("gpboost", "glmmTMB"), options=_LAPLACE, random="(1 | g) + (1 | h)", groups=(2972, 1128)
)
_CROSSED = replace(_CROSSED, deviations=(0.35, 0.5))
_HUGE = replace(_CROSSED, rows=1_000_000, columns=5, peers=("gpboost",), groups=(100_000, 20_000))
_HUGE = replace(_HUGE, skew=None, deviations=(1.0, 0.7))
_ABSORBED = replace(_HUGE, peers=("fixest",), options={"absorb": ["g", "h"]}, random="", groups=(5000, 200))
_BOX = {"nonparallel": True, "valid_on": {f"x{i + 1}": (-4, 4) for i in range(50)}}
_SWEEP = Workload(10, 8, ("numpy_sweep",), job="sweep", levels=6)
_DRAWS = replace(_SWEEP, rows=100, columns=3, peers=("numpy_draws",), options={"draws": 4000, "reach": 1})
_PATH = Workload(10_000, 1000, ("glmnet",), job="path")
_STREAM = Workload(5_000_000, 20, job="stream")

WORKLOADS = {
    "tall": Workload(1_000_000, 20, ("edi", "statgpu", "orm", "clm")),
    "wide": Workload(100_000, 200, ("statgpu", "orm")),
    "levels": Workload(100_000, 10, ("orm",), levels=5000),
    "nonparallel": Workload(200_000, 10, ("clm",), options={"nonparallel": True}),
    "small": Workload(1000, 5, ("clm",)),
    "batch": Workload(1000 * 1000, 5, ("edi_batch",), job="batch"),
    "screen": Workload(20_000, 10, ("clm_screen",), job="screen", options={"warm": True}),
    "screen_cold": Workload(20_000, 10, job="screen", options={"warm": False}, baseline="screen"),
    "screen_by_fit": Workload(20_000, 10, job="screen_by_fit", baseline="screen"),
    "tall_polars": Workload(1_000_000, 20, library="polars", baseline="tall"),
    "tall_sklearn": Workload(1_000_000, 20, job="sklearn", baseline="tall"),
    "tall_arrays": Workload(1_000_000, 20, job="arrays", baseline="tall"),
    "tall_gram": Workload(1_000_000, 20, job="gram", baseline="tall"),
    "tall_jackknife": Workload(1_000_000, 20, options={"cluster": "id"}, clusters=10_000, baseline="tall"),
    "tall_jackknife_50": Workload(1_000_000, 20, options={"cluster": "id"}, clusters=50, baseline="tall"),
    "survey": Workload(100_000, 10, ("svyolr",), job="survey", clusters=400, strata=50),
    "censored": Workload(100_000, 10, ("orm_censored",), levels=4000, censored=0.25),
    "tall_10m": Workload(10_000_000, 20, baseline="tall"),
    "factor": Workload(100_000, 3, ("clm", "orm_formula"), terms="f", factor=200),
    "factor_polars": Workload(100_000, 3, terms="f", factor=200, library="polars", baseline="factor"),
    "factor_5000": Workload(1_000_000, 3, terms="f", factor=5000),
    "splines": Workload(300_000, 3, ("clm", "orm_formula"), terms="f * bs(s, df=6)", factor=3),
    "small_factor": Workload(500, 2, ("clm",), terms="f", factor=4),
    "small_splines": Workload(500, 2, ("clm",), terms="f + bs(s, df=4)", factor=4),
    "binary": Workload(500_000, 12, ("edi", "orm"), levels=2),
    "eleven": Workload(500_000, 12, ("edi", "orm"), levels=11),
    "predict_one": Workload(500, 2, ("clm_predict",), job="predict", terms="f", factor=4),
    "predict_many": Workload(500_000, 12, ("clm_predict",), job="predict", terms="f", factor=4),
    **{
        link: Workload(200_000, 10, ("vglm",), options={"link": link})
        for link in ("probit", "cloglog", "loglog", "cauchit")
    },
    **{
        family: Workload(200_000, 10, ("vglm",), options={"family": family})
        for family in ("continuation", "adjacent", "multinomial")
    },
    "box_free": Workload(20_000, 50, options={"nonparallel": True}),
    "box_bound": Workload(20_000, 50, options=_BOX, baseline="box_free"),
    "intercept": _INTERCEPT,
    "intercept_auto": replace(_INTERCEPT, options={}),
    "mixed_small": replace(_INTERCEPT, rows=3000, columns=3, groups=(150,), options={}, peers=("clmm",)),
    "intercept_levels": replace(_INTERCEPT, levels=5000, peers=(), baseline="intercept"),
    "intercept_million": replace(_INTERCEPT, rows=1_000_000, groups=(50_000,), peers=(), baseline="intercept"),
    "uneven": replace(_INTERCEPT, rows=150_000, columns=3, groups=(20_000,), skew=30, peers=("glmmTMB",)),
    "slope": _SLOPE,
    "slope_small": replace(_SLOPE, rows=10_000, groups=(500,), peers=("clmm",)),
    "crossed": replace(_CROSSED, real=_INSTEVAL),
    "crossed_auto": replace(_CROSSED, real=_INSTEVAL, options={}, peers=(), baseline="crossed"),
    "crossed_huge": _HUGE,
    "crossed_huge_auto": replace(_HUGE, options={}, peers=(), baseline="crossed_huge"),
    "crossed_10m": replace(_HUGE, rows=10_000_000, groups=(500_000, 50_000), peers=(), baseline="crossed_huge"),
    "absorbed": _ABSORBED,
    "absorbed_sparsely": replace(_ABSORBED, groups=(100_000, 20_000)),
    "absorbed_million": replace(_ABSORBED, rows=10_000_000, groups=(1_000_000, 200)),
    "sparse": Workload(1_000_000, 100_000, ("multinomial",), job="sklearn", entries=30),
    "crossed_clmm": replace(_CROSSED, real=_INSTEVAL, peers=("clmm",), optional=True),
    "crossed_simulated": replace(_CROSSED, optional=True),
    "tall_test": Workload(1_000_000, 20, job="score_test", baseline="tall"),
    "small_test": Workload(1000, 5, job="score_test", baseline="small"),
    "intercept_test": replace(_INTERCEPT, peers=(), job="score_test", baseline="intercept"),
    "effects": Workload(100_000, 5, ("marginaleffects",), job="effects"),
    "bootstrap": Workload(1000, 5, ("clm_loop",), job="bootstrap"),
    "means": Workload(100_000, 3, ("avg_comparisons",), job="means", terms="f", factor=3),
    "path": _PATH,
    "path_continuation": replace(_PATH, options={"family": "continuation"}),
    "path_small": replace(_PATH, rows=1000, columns=200),
    "firth_plain": Workload(100_000, 10),
    "firth": Workload(100_000, 10, job="firth", baseline="firth_plain"),
    "sweep": _SWEEP,
    "sweep_1e10": replace(_SWEEP, columns=10, peers=(), baseline="sweep"),
    "sweep_fine": replace(_SWEEP, rows=1000, columns=4, peers=(), options={"reach": 3}),
    "sweep_draws": _DRAWS,
    "sweep_draws_crossing": replace(_DRAWS, rows=32, columns=4, options={"draws": 4000, "reach": 4}),
    "proof": Workload(64, 4, job="proof"),
    "sweep_1e12": replace(_SWEEP, columns=12, peers=(), baseline="sweep", optional=True),
    "log_prob": Workload(100_000, 1, ("numpyro",), job="log_prob"),
    "log_prob_minibatch": Workload(256, 1, ("numpyro",), job="log_prob"),
    "stream": _STREAM,
    "stream_50m": replace(_STREAM, rows=50_000_000, baseline="stream"),
    "stream_groups": Workload(20_000_000, 5, job="stream", options=_LAPLACE, random="(1 | g)", groups=(500_000,)),
    "score_files": replace(_STREAM, job="score_files"),
    "score_files_50m": replace(_STREAM, rows=50_000_000, job="score_files", baseline="score_files"),
    "resident": Workload(100_000_000, 20, job="resident", optional=True),
}


def write_parquet(workload, folder):
    """A file for each million rows, all from one model."""
    import pandas as pd

    for number in range(workload.rows // FILE_ROWS):
        pd.DataFrame(simulate(replace(workload, rows=FILE_ROWS, job="fit"), part=number)).to_parquet(
            f"{folder}/{number}.parquet"
        )


def simulate(workload, seed=0, part=None):
    """Columns by name: correlated normal predictors, logistic noise, equally common levels, uneven groups."""
    rng = np.random.default_rng(seed)
    n, p = workload.rows, workload.columns
    if workload.job in ("resident", "stream", "score_files", "proof"):
        return {}
    if workload.job == "sweep":
        cuts = workload.levels - 1
        slopes = rng.normal(size=(p, 1)) + 0.5 / np.sqrt(p) * rng.normal(size=(p, cuts))
        thresholds, reach = np.linspace(-2, 2, cuts), workload.options.get("reach", 1)
        if draws := workload.options.get("draws"):
            thresholds = thresholds + 0.1 * rng.normal(size=(draws, cuts))
            slopes = slopes + 0.1 * rng.normal(size=(draws, p, cuts))
        return {"thresholds": thresholds, "slopes": slopes, "axes": np.tile(np.linspace(-reach, reach, n), (p, 1))}
    if workload.entries:
        return _sparse(workload, rng)
    if part is not None:
        slopes, rng = rng.normal(size=p), np.random.default_rng([seed, part + 1])
    common = rng.normal(size=n)
    shared = 0.25 if workload.job == "path" else 0.3
    data = {f"x{i + 1}": np.sqrt(1 - shared) * rng.normal(size=n) + np.sqrt(shared) * common for i in range(p)}
    slopes = rng.normal(size=p) if part is None else slopes
    if workload.job == "path":
        slopes *= (np.arange(p) < _TRUE_SLOPES) * np.sqrt(p / _TRUE_SLOPES)
    latent = sum(slope * x for slope, x in zip(slopes / np.sqrt(p), data.values(), strict=True))
    latent += rng.logistic(size=n)
    for name, count, deviation in zip("gh", workload.groups, workload.deviations, strict=False):
        group = _popular(rng, count, n, workload.skew)
        data[name] = group + 1
        of_groups = rng if part is None else np.random.default_rng([seed, 0])  # Every file has the same groups.
        latent += deviation * of_groups.normal(size=count)[group]
        if "x1 |" in workload.random:
            latent += 0.5 * rng.normal(size=count)[group] * data["x1"]
    if workload.factor:
        data["f"] = rng.integers(workload.factor, size=n)
        latent += 0.5 * rng.normal(size=workload.factor)[data["f"]]
    if "bs(s" in workload.terms:
        data["s"] = rng.uniform(0, 6, n)
        latent += np.sin(data["s"])
    data["y"] = _levels(latent, workload.levels)
    if workload.job.startswith("screen"):
        data["candidates"] = rng.binomial(2, 0.3, (CANDIDATES, n)).astype(np.int8)
    if workload.clusters:
        data["id"] = _popular(rng, workload.clusters, n)
    if workload.strata:
        data["stratum"], data["w"] = data["id"] % workload.strata, rng.lognormal(3, 0.5, n)
    if workload.censored:
        # Twice that share are followed only to a time that falls among the responses, and half of those outlast it.
        end = np.where(rng.random(n) < 2 * workload.censored, rng.permutation(data["y"]), np.inf)
        data["lo"], data["hi"] = np.minimum(data["y"], end), np.where(data["y"] <= end, data["y"], np.inf)
    return data


def _popular(rng, count, n, skew=None):
    """Codes of uneven popularity, each of which occurs."""
    shares = rng.lognormal(size=count) if skew is None else rng.gamma(1 / skew, size=count)
    return rng.permutation(np.append(np.arange(count), rng.choice(count, n - count, p=shares / shares.sum())))


def _sparse(workload, rng):
    """The columns and values of each row's entries. Columns have lognormal popularity."""
    shape = workload.rows, workload.entries
    columns = _popular(rng, workload.columns, np.prod(shape)).reshape(shape).astype(np.int32)
    values, slopes = rng.uniform(size=shape), 0.5 * rng.normal(size=workload.columns)
    latent = (values * slopes[columns]).sum(1) + rng.logistic(size=workload.rows)
    return {"columns": columns, "values": values, "y": _levels(latent, workload.levels)}


def _levels(latent, count):
    return 1 + np.searchsorted(np.quantile(latent, np.arange(1, count) / count), latent)
