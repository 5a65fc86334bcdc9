import json
import pickle
from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import LINKS, assert_same_fit, simulated

import jaxordinal as jo

HERE = Path(__file__).parent / "reference"
ORM = json.loads((HERE / "designs.json").read_text())["continuous"]
INF = np.inf


def visits(seed, n=80, exact=0.0, digits=1):
    """Times that are known only to lie between two visits, or before the first, or after the last."""
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=n), rng.integers(10, size=n)
    time = np.round(3 + (x + rng.normal(size=10)[g] + rng.logistic(size=n)) / 2, digits)
    first = np.round(rng.uniform(1, 4, n), digits)
    second = np.round(first + rng.uniform(0.2, 2, n), digits)
    lo = np.select([time < first, time > second], [-INF, second], first)
    hi = np.select([time < first, time > second], [first, INF], second)
    seen = rng.random(n) < exact
    return pd.DataFrame({"lo": np.where(seen, time, lo), "hi": np.where(seen, time, hi), "x": x, "g": g})


def coarsened(seed=0, **arguments):
    """Levels 0 to 4, of which some answers give only a range."""
    data = simulated(seed, levels=5, **arguments)
    kind = np.random.default_rng(seed).integers(4, size=len(data))
    lo = np.select([kind == 1, kind == 2], [data.y // 2 * 2, np.array([0, 1, 1, 3, 3])[data.y]], data.y)
    hi = np.select([kind == 1, kind == 2], [np.minimum(lo + 1, 4), np.array([0, 2, 2, 4, 4])[data.y]], data.y)
    return data.assign(lo=lo, hi=hi)


def range_log_probs(eta, data, **model):
    inside = (data[["lo"]].to_numpy() <= np.arange(5)) & (np.arange(5) <= data[["hi"]].to_numpy())
    return np.log((oracle.probabilities(eta, **model) * inside).sum(-1))


@pytest.mark.parametrize(("name", "link"), [("censored", "logit"), ("censored_loglog", "cloglog")])
def test_right_censoring_agrees_with_orm(name, link):
    fit = jo.fit("interval(lo, hi) ~ x + arm", pd.read_csv(HERE / "continuous.csv"), link=link)
    assert fit.loglik == pytest.approx(ORM[name]["loglik"], abs=1e-4)
    assert_allclose(fit.params, ORM[name]["params"], atol=1e-5)
    assert_allclose(fit.se, ORM[name]["se"], rtol=1e-5)


@pytest.mark.parametrize(
    ("seed", "exact", "link"), [(0, 0, "logit"), (1, 0, "cloglog"), (2, 0.2, "probit"), (3, 0.1, "logit")]
)
def test_interval_censoring_finds_the_oracles_maximum(seed, exact, link):
    data = visits(seed, exact=exact)
    fit = jo.fit("interval(lo, hi) ~ x", data, link=link)
    loglik, slopes, n_masses = oracle.censored_fit(data.lo, data.hi, data[["x"]].to_numpy(), link)
    assert fit.loglik == pytest.approx(loglik, abs=1e-5)
    assert fit.params["x"] == pytest.approx(slopes[0], abs=1e-3)
    assert len(fit.levels) == n_masses
    assert (np.diff(fit.params[:-1]) > 0).all()
    assert "no estimated mass are merged" in " ".join(fit.summary().notes)
    assert fit.n_obs == len(data)


@pytest.mark.parametrize("n", [60, 3000])
def test_current_status_data_give_the_isotonic_regression(n):
    from scipy.optimize import isotonic_regression

    rng = np.random.default_rng(0)
    visit = np.sort(rng.uniform(0, 3, n))
    failed = rng.exponential(size=n) < visit
    fit = jo.fit("interval(lo, hi) ~ 1", {"lo": np.where(failed, -INF, visit), "hi": np.where(failed, visit, INF)})
    steps = np.unique(isotonic_regression(failed * 1.0).x.round(12))
    assert_allclose(fit.predict(kind="cumulative").iloc[0, :-1], steps[(steps > 0) & (steps < 1)], atol=1e-7)


def test_right_censoring_gives_kaplan_and_meiers_curve():
    fit = jo.fit("interval(lo, hi) ~ 1", {"lo": [0, 1, 2, 2, 3, 4, 5, 6], "hi": [INF, 1, 2, INF, INF, 4, 5, INF]})
    assert fit.levels == [1, 2, 4, 5, ">6"]
    survival = np.cumprod([6 / 7, 5 / 6, 2 / 3, 1 / 2])
    found = fit.predict(kind="exceedance", y=[1, 1.5, 3, 5, 6, 7]).iloc[0]
    assert_allclose(found, [1, *survival, np.nan])
    assert fit.predict(kind="quantile").iloc[0] == 4
    with pytest.raises(jo.DataError, match="where the mass of '>6' lies"):
        fit.predict(kind="mean")
    assert "4 exact, 4 censored above" in str(fit.summary())
    assert "'3 or more' is 3 to the top level" in " ".join(fit.summary().notes)


def test_a_detection_limit_is_a_level_below_it():
    data = simulated(0, levels=60)
    low = data.y < 20
    fit = jo.fit("interval(lo, hi) ~ x", data.assign(lo=data.y.mask(low, -INF), hi=data.y.mask(low, 20)))
    assert fit.levels[:2] == ["<20", 20]
    assert_allclose(fit.params, jo.fit("y ~ x", data.assign(y=data.y.mask(low, 0))).params)
    assert_same_fit(jo.fit("interval(y, y) ~ x", data), jo.fit("y ~ x", data))


@pytest.mark.parametrize("link", LINKS)
def test_coarsened_answers_with_the_familys_options(link):
    data = coarsened()
    fit = jo.fit("interval(lo, hi) ~ x + z", data, link=link, nonparallel="z", scale="x", offset="shift", weights="w")
    x, z, shift = data[["x", "z", "shift"]].to_numpy().T[..., None]

    def loglik(p):
        return data.w @ range_log_probs((p[:4] - p[4] * x - p[5:9] * z - shift) / np.exp(p[9] * x), data, link=link)

    params = fit.params.to_numpy()
    assert fit.loglik == pytest.approx(loglik(params))
    assert_allclose(oracle.gradient(loglik, params), 0, atol=1e-5)
    assert_allclose(fit.cov, np.linalg.inv(-oracle.hessian(loglik, params, 2e-4)), rtol=2e-3, atol=1e-5)


def test_coarsened_answers_with_structured_thresholds_and_clusters():
    data = coarsened(1)
    fit = jo.fit("interval(lo, hi) ~ x", data, thresholds="equidistant", cluster="g", covariance="sandwich")

    def by_cluster(p):
        return np.bincount(data.g, range_log_probs(p[0] + p[1] * np.arange(4) - p[2] * data[["x"]].to_numpy(), data))

    params = np.array([fit.params.iloc[0], np.diff(fit.params)[0], fit.params["x"]])
    moves = np.linalg.solve(oracle.hessian(lambda p: by_cluster(p).sum(), params), oracle.gradient(by_cluster, params))
    assert_allclose(moves.sum(1), 0, atol=1e-7)
    assert_allclose(fit.se.iloc[[0, -1]], np.linalg.norm(moves, axis=1)[[0, 2]], rtol=1e-4)


def test_coarsened_answers_with_a_random_intercept():
    data = coarsened(2, deviation=1)
    fit = jo.fit("interval(lo, hi) ~ x + (1 | g)", data, quadrature=15)
    eta = fit.params.to_numpy()[:4] - fit.params["x"] * data[["x"]].to_numpy()
    loadings = np.full((len(data), 1), np.sqrt(fit.random_cov["g"].iloc[0, 0]))
    exact = oracle.integrated(
        lambda shift: range_log_probs(eta - shift[..., None], data), loadings, data.g.to_numpy(), 201
    )
    assert fit.loglik == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize(
    "options", [{"nonparallel": "x"}, {"formula": "interval(lo, hi) ~ x + (1 | g)"}, {"cluster": "g"}, {"scale": "x"}]
)
def test_wider_models_choose_their_own_levels(options):
    data = visits(4, n=200, digits=0)
    data = pd.concat([data, visits(5, n=12)], ignore_index=True)
    plain = jo.fit("interval(lo, hi) ~ x", data)
    wider = plain.update(**options)
    assert wider.loglik >= plain.loglik - 1e-7
    assert (wider.predict(random="zero") >= 0).all(axis=None)
    if "scale" in options:
        assert jo.compare(plain, wider).df[1] == 1


def test_words_and_open_ends_on_a_declared_scale():
    data, words = coarsened(3), np.array(["never", "seldom", "sometimes", "often", "always"], object)
    expected = jo.fit("interval(lo, hi) ~ x", data)
    in_words = data.assign(lo=words[data.lo], hi=words[data.hi])
    or_more = (data.lo == 3) & (data.hi == 4)
    beyond = in_words.assign(lo=in_words.lo.mask(or_more, "sometimes"), hi=in_words.hi.mask(or_more, INF))
    ordered = in_words.astype(dict.fromkeys(["lo", "hi"], pd.CategoricalDtype(words, ordered=True)))
    for rows, levels in ((in_words, words), (beyond, words), (ordered, None)):
        fit = jo.fit("interval(lo, `hi`) ~ x", rows, levels=levels)
        assert fit.levels == list(words)
        assert_allclose(fit.params, expected.params)
    together = data.assign(lo=data.lo.mask(data.lo == 2, 1), hi=data.hi.mask(data.hi == 1, 2))
    assert jo.fit("interval(lo, hi) ~ x", together, levels=range(6)).levels == [0, "1 to 2", 3, 4, 5]


def test_ranges_stream_and_are_saved(tmp_path):
    data = visits(6, n=5000, digits=2)
    (tmp_path / "rows").mkdir()
    for number in range(3):
        data[number::3].to_parquet(tmp_path / "rows" / f"{number}.parquet")
    fit, streamed = (jo.fit("interval(lo, hi) ~ x", rows) for rows in (data, tmp_path / "rows"))
    assert_same_fit(streamed, fit, 1e-7)
    assert streamed.summary().facts["Responses"] == fit.summary().facts["Responses"]
    fit.save(tmp_path / "fit.json")
    for copy in (jo.load(tmp_path / "fit.json"), jo.load(tmp_path / "fit.json", data), pickle.loads(pickle.dumps(fit))):
        assert str(copy.summary()) == str(fit.summary())
        assert copy.predict(data[:3], kind="exceedance", y=[2, 3]).equals(
            fit.predict(data[:3], kind="exceedance", y=[2, 3])
        )
    assert_same_fit(copy.update(link="probit"), jo.fit("interval(lo, hi) ~ x", data, link="probit"))


def test_tools_work_or_say_why_not():
    fit = jo.fit("interval(lo, hi) ~ x + z", coarsened(4, n=600))
    smaller = fit.update(formula="interval(lo, hi) ~ x")
    assert jo.term_tests(fit, "lr").statistic["z"] == pytest.approx(jo.compare(smaller, fit).statistic[1])
    assert jo.proportional_odds_test(fit, "lr").df["overall"] == 6
    assert_allclose(jo.bootstrap(fit, 200).se, fit.se, rtol=0.2)
    for tool in (
        jo.residuals,
        jo.calibration,
        jo.scores,
        jo.proportional_odds_test,
        lambda fit: jo.bootstrap(fit, method="parametric"),
    ):
        with pytest.raises(jo.DataError, match="needs each row's exact response"):
            tool(fit)
    loose = jo.fit("interval(lo, hi) ~ x", visits(0))
    assert jo.bootstrap(loose, 5).n_failed == 0
    with pytest.raises(jo.DataError, match="under a restriction others may"):
        loose.confint(method="profile")


def test_structured_thresholds_need_a_level_for_each_value():
    data = coarsened(3)
    together = data.assign(lo=data.lo.mask(data.lo == 2, 1), hi=data.hi.mask(data.hi == 1, 2))
    never_alone = data.assign(lo=data.lo.mask(data.lo == 2, 1))
    for rows in (together, never_alone, visits(0)):
        for thresholds in ("equidistant", "symmetric"):
            with pytest.raises(jo.DataError, match="a level for each value"):
                jo.fit("interval(lo, hi) ~ x", rows).update(thresholds=thresholds)
    capped = data.assign(lo=data.y.clip(upper=3), hi=data.y.mask(data.y > 3, INF))
    assert_allclose(*(jo.fit(f"{y} ~ x", capped, thresholds="equidistant").params for y in ("interval(lo, hi)", "y")))


def test_uneven_weights_are_repeated_rows():
    data = visits(0, exact=0.1).assign(w=np.where(np.arange(80) % 7 == 0, 10**5, 1))
    fit = jo.fit("interval(lo, hi) ~ x", data, weights="w")
    halves = pd.concat([data.assign(w=data.w // 2), data.assign(w=data.w - data.w // 2)])
    assert fit.loglik == pytest.approx(fit.update(data=halves).loglik, abs=1e-2)


def test_separation_by_ranges_is_named():
    data = {"lo": [1, 1, 2, 1, 3, 4, 3], "hi": [1, 2, 2, 2, 4, 4, 3], "x": [0, 0, 0, 0, 1, 1, 1]}
    with pytest.raises(jo.SeparationError, match="separated by 'x'"):
        jo.fit("interval(lo, hi) ~ x", data)


@pytest.mark.parametrize(
    ("ends", "options", "message"),
    [
        ((3, 2), {}, "lower end above its upper end in row 5"),
        ((3, np.nan), {"missing": "drop"}, "lacks one of its ends in row 5"),
        ((np.nan, np.nan), {}, "is missing in row 5"),
        ((-INF, INF), {}, "no finite end"),
        ((INF, INF), {}, "no finite end"),
        ((4, INF), {"levels": range(5)}, "beyond the levels"),
        ((2, 7), {"levels": range(5)}, "which levels does not list"),
        ((2, 3), {"family": "adjacent"}, "needs the cumulative family"),
        ((2, 3), {"formula": "interval(lo, hi + 1) ~ x"}, "name two columns"),
        ((2, 3), {"formula": "interval(lo, hi) ~ lo"}, "cannot also be a predictor"),
    ],
)
def test_bad_ranges_are_refused(ends, options, message):
    data = coarsened().astype({"lo": float, "hi": float})
    data.loc[5, ["lo", "hi"]] = ends
    with pytest.raises(jo.DataError, match=message):
        jo.fit(**{"formula": "interval(lo, hi) ~ x", "data": data, **options})


def test_ends_that_differ_by_rounding_are_the_same():
    data = coarsened()
    assert_allclose(
        jo.fit("interval(lo, hi) ~ x", data.assign(lo=data.lo * 0.1, hi=data.hi / 10)).params,
        jo.fit("interval(lo, hi) ~ x", data).params,
    )
