"""Sandwiches, tests, profile intervals and comparisons."""

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import A, B, C, counts, rows, simulated
from scipy import optimize, special, stats

import jaxordinal as jo


def overall(fit, method="score"):
    return jo.proportional_odds_test(fit, method).loc["overall"]


@pytest.mark.parametrize("nonparallel", [False, True])
def test_known_statistics_of_proportional_odds(nonparallel):
    as_rows, as_counts = jo.fit("y ~ x", rows(B), nonparallel=nonparallel), jo.fit("y ~ x", counts(B), weights="n")
    for method, expected in {"brant": 7.774, "wald": 7.774, "lr": 8.107}.items():
        for fit in (as_rows, as_counts):
            assert_allclose(overall(fit, method), [expected, 1, stats.chi2.sf(expected, 1)], atol=5e-4)
    assert_allclose(overall(as_rows), overall(as_counts))
    assert overall(jo.fit("y ~ x", rows(A))).statistic == pytest.approx(0, abs=1e-12)


def test_rows_repeated_as_clusters():
    data = rows(B).reset_index().iloc[np.repeat(np.arange(80), 5)]
    naive, clustered = jo.fit("y ~ x", data), jo.fit("y ~ x", data, cluster="index", covariance="sandwich")
    assert overall(naive, "wald").statistic == pytest.approx(38.87, abs=5e-3)
    for method in ("wald", "brant"):
        assert_allclose(overall(clustered, method), [7.774, 1, stats.f.sf(7.774 * 79 / 80, 1, 79)], atol=5e-4)
    robust = jo.fit("y ~ x", counts(B), weights="n", covariance="sandwich")
    assert_allclose(clustered.cov, robust.cov)
    assert_allclose(overall(clustered), overall(robust))
    assert "sandwich over 80 clusters of 'index'" in str(clustered.summary())


@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize("model", [{"link": "probit"}, {"family": "adjacent"}])
def test_the_score_test_and_sandwich_match_finite_differences(model, cluster):
    data = simulated(1, n=1500, levels=3, groups=25)
    fit = jo.fit(
        "y ~ x + z", data, scale="shift", weights="w", cluster=cluster, covariance=cluster and "sandwich", **model
    )
    x, z, s = (data[[name]].to_numpy() for name in ("x", "z", "shift"))

    def by_cluster(p):
        eta = (p[:2] - x * (p[2] + [0, p[5]]) - z * (p[3] + [0, p[6]])) / np.exp(s * p[4])
        return np.bincount(data.g, data.w * oracle.log_probs(eta, data.y.to_numpy(), **model))

    params = np.append(fit.params, [0, 0])
    scores, information = oracle.gradient(by_cluster, params), -oracle.hessian(lambda p: by_cluster(p).sum(), params)
    bread = np.linalg.inv(information[:5, :5])
    filling = scores @ scores.T if cluster else information
    assert_allclose(fit.cov, bread @ filling[:5, :5] @ bread, rtol=1e-3, atol=1e-8)

    if not cluster:

        def log_probs(p):
            eta = (p[:2] - x * (p[2] + [0, p[5]]) - z * (p[3] + [0, p[6]])) / np.exp(s * p[4])
            return np.log(oracle.probabilities(eta, **model))

        by_level = oracle.gradient(log_probs, params)
        filling = information = np.einsum("n,nk,ank,bnk->ab", data.w, np.exp(log_probs(params)), by_level, by_level)
        bread = np.linalg.inv(information[:5, :5])
    found = jo.proportional_odds_test(fit)
    for name, tested in {"x": [0], "z": [1], "overall": [0, 1]}.items():
        efficient = np.hstack([-information[5:, :5] @ bread, np.eye(2)])[tested]
        score, df = efficient @ scores.sum(1), len(tested)
        t = score @ np.linalg.solve(efficient @ filling @ efficient.T, score)
        p = stats.f.sf((25 - df) * t / (df * (25 - t)), df, 25 - df) if cluster else stats.chi2.sf(t, df)
        assert_allclose(found.loc[name], [t, df, p], rtol=1e-3)


def test_the_score_test_and_sandwich_of_a_mixed_model_use_the_marginal_likelihood():
    data = simulated(2, n=240, levels=3, deviation=1)
    fit = jo.fit("y ~ x + (1 | g)", data, quadrature=13)

    def by_group(p):
        def of(own):
            cuts = p[:2] - own[["x"]].to_numpy() * (p[2] + np.array([0, p[4]]))
            loadings = np.full((len(own), 1), p[3])
            return oracle.integrated(
                lambda shift: oracle.log_probs(cuts - shift[..., None], own.y.to_numpy()),
                loadings,
                own.g.to_numpy(),
                81,
            )

        return np.array([of(own) for own in groups])

    groups = [own for _, own in data.groupby("g")]
    params = np.array([*fit.params, fit.variance_components().estimate[0], 0])
    scores, information = oracle.gradient(by_group, params), -oracle.hessian(lambda p: by_group(p).sum(), params)
    half = np.linalg.solve(information[:4, :4], scores[:4])
    efficient, robust = scores[4] - information[4, :4] @ half, fit.update(robust=True)
    assert_allclose(robust.cov, (half @ half.T)[:3, :3], rtol=1e-3)
    assert overall(robust).statistic == pytest.approx(efficient.sum() ** 2 / (efficient @ efficient), rel=1e-3)

    # The model's own variance is the information, less the rows' noise averaged over each group's exact posterior.
    u = np.linspace(-6, 6, 61)[:, None, None]
    for own in groups:

        def log_probs(p, own=own):
            return np.log(
                oracle.probabilities(p[:2] - own[["x"]].to_numpy() * (p[2] + np.array([0, p[4]])) - params[3] * u)
            )

        seen = own.y.to_numpy()[:, None] == np.arange(3)
        posterior = special.softmax((log_probs(params) * seen).sum((1, 2)) - u.ravel() ** 2 / 2)
        surprise = posterior[:, None, None] * (seen - np.exp(log_probs(params)))
        information += oracle.hessian(lambda p, surprise=surprise, of=log_probs: (surprise * of(p)).sum(), params)
    assert overall(fit).statistic == pytest.approx(
        scores.sum(1) @ np.linalg.solve(information, scores.sum(1)), rel=1e-2
    )


def test_the_score_test_keeps_its_size_with_few_rows_a_level():
    p_values = [overall(jo.fit("y ~ x + z", simulated(seed, n=80, levels=8))).p_value for seed in range(150)]
    assert np.mean(np.less(p_values, 0.05)) < 0.09
    assert min(p_values) > 1e-4


def test_contradictions_and_singular_sandwiches_are_refused():
    data = simulated(11)
    with pytest.raises(jo.DataError, match="contradict"):
        jo.contrast_test(jo.fit("y ~ x", data), [{"x": 1}, {"x": 2}], [0.5, 2.2])
    with pytest.raises(jo.DataError, match="sandwich is singular"):
        jo.term_tests(jo.fit("y ~ x + C(h)", data.assign(y=data.y > 1), cluster="h", covariance="sandwich"))
    survey = jo.fit("y ~ x", data.assign(w=1 / 300), weights="w", cluster="g")
    assert_allclose(jo.bootstrap(survey, 50).draws, jo.bootstrap(survey.update(weights=None), 50).draws, atol=1e-7)


def test_a_new_formula_sees_the_callers_names_as_they_are_now():
    data, knot = simulated(12), 0.0
    fit = jo.fit("y ~ np.maximum(x, knot)", data)
    knot += 1
    assert fit.update(link="logit").loglik == fit.loglik
    assert fit.update(formula="y ~ np.maximum(x, knot)").loglik == jo.fit("y ~ np.maximum(x, 1)", data).loglik


@pytest.mark.parametrize("options", [{}, {"thresholds": "symmetric"}, {"nonparallel": "x"}, {"family": "continuation"}])
def test_the_methods_agree_on_large_samples(options):
    data = (
        simulated(3, n=4000, levels=5)
        .rename(columns={"z": "a year"})
        .assign(**{"a year": lambda d: 2000 + d["a year"]})
    )
    fit = jo.fit("y ~ x + arm + `a year` + I(`a year` ** 2)", data, **options)
    score, *others = (
        jo.proportional_odds_test(fit, method).drop(["overall"]).loc[["arm"]] for method in ("score", "lr", "wald")
    )
    for other in others:
        assert_allclose(other.df, score.df)
        assert_allclose(other.statistic, score.statistic, rtol=0.1, atol=0.4)


@pytest.mark.parametrize(
    ("options", "method", "message"),
    [
        ({"cluster": "two"}, "score", "needs more than 2 clusters, but there are 2"),
        ({"cluster": "g"}, "lr", "treat the rows as independent"),
        ({"formula": "y ~ x + (1 | g)", "quadrature": 1}, "brant", "rows of a group as independent"),
        ({"link": "probit"}, "brant", "cumulative logit"),
        ({"family": "multinomial"}, "score", "shares no slope"),
        ({"penalty": jo.Ridge(1)}, "score", "penalised"),
        ({"data": rows(C)}, "wald", "method='lr'"),
        ({"formula": "y ~ 1"}, "score", "nothing to test"),
    ],
)
def test_tests_that_would_mislead_are_refused(options, method, message):
    fit = jo.fit(**{"formula": "y ~ x", "data": simulated(4).assign(two=lambda d: d.g % 2), **options})
    with pytest.raises(jo.DataError, match=message):
        jo.proportional_odds_test(fit, method)


def test_clusters_must_be_enough_and_hold_whole_groups():
    data = simulated(4).assign(two=lambda d: d.g % 2)
    with pytest.raises(jo.DataError, match="3 restrictions needs more than 3 clusters"):
        jo.contrast_test(jo.fit("y ~ x + z + shift", data, cluster="two"), [{"x": 1}, {"z": 1}, {"shift": 1}])
    for random, options in (
        ("(1 | g)", {"cluster": "h"}),
        ("(1 | g) + (1 | h)", {"cluster": "g"}),
        ("(1 | g) + (1 | h)", {"robust": True}),
    ):
        with pytest.raises(jo.DataError, match="span several clusters"):
            jo.fit(f"y ~ x + {random}", data, **options)


def test_tests_of_terms_and_contrasts():
    data = simulated(5)
    fit = jo.fit("y ~ x + arm", data, scale="z", nonparallel="x", thresholds="equidistant")
    by_lr, by_wald = jo.term_tests(fit, "lr"), jo.term_tests(fit)
    smaller = fit.update(formula="y ~ arm", nonparallel=()), fit.update(formula="y ~ x"), fit.update(scale=())
    assert by_lr.df.to_dict() == {"x": 2, "arm": 2, "scale:z": 1}
    assert_allclose(by_lr.statistic, [2 * (fit.loglik - other.loglik) for other in smaller], atol=1e-5)
    arms = ["arm[T.b]", "arm[T.c]"]
    centred = fit.update(scale="center(z)")
    assert by_wald.statistic["arm"] == pytest.approx(
        centred.params[arms] @ np.linalg.solve(centred.cov.loc[arms, arms], centred.params[arms])
    )

    merged = fit.update(data=data.replace({"arm": {"c": "b"}}))
    found = jo.contrast_test(fit, [{"arm[T.b]": 1, "arm[T.c]": -1}, {"arm[T.c]": 2}], method="lr")
    assert_allclose(found.statistic.iloc[[0, 2]], [2 * (fit.loglik - merged.loglik), by_lr.statistic["arm"]], atol=1e-5)
    assert_allclose(found.iloc[1, :2], [2 * fit.params["arm[T.c]"], 2 * fit.se["arm[T.c]"]])
    with pytest.raises(jo.DataError, match="fixes this contrast"):
        jo.contrast_test(fit, {"0|1": 1, "1|2": -2, "2|3": 1})


def test_a_profile_interval_of_a_threshold_is_the_binomial_one():
    def excess(logit):
        return (
            2 * (stats.binom.logpmf(3, 40, 3 / 40) - stats.binom.logpmf(3, 40, 1 / (1 + np.exp(-logit)))) - 1.6448536**2
        )

    found = jo.fit("y ~ 1", rows({0: (3, 20, 17)})).confint(0.9, method="profile").loc["0|1"]
    assert_allclose(found, [optimize.brentq(excess, -9, -2.6), optimize.brentq(excess, -2.5, 0)], atol=1e-5)


def test_profiles_of_many_levels_of_constraints_and_of_a_zero_variance():
    data = simulated(6, levels=60)
    lower, _ = jo.fit("y ~ x", data).confint(method="profile").loc["x"]
    held = jo.fit("y ~ 1", data.assign(o=lower * data.x), offset="o")
    assert 2 * (jo.fit("y ~ x", data).loglik - held.loglik) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-4)

    bound = jo.fit("y ~ x", rows(C), nonparallel=True)
    upper = bound.confint(method="profile", names="x@0|1").iloc[0, 1]
    assert jo.contrast_test(bound, {"x@0|1": 1}, upper, method="lr").p_value.item() == pytest.approx(0.05, abs=1e-5)

    flat = jo.fit("y ~ (1 | x)", rows(dict.fromkeys(range(10), (1, 2, 1))), quadrature=13)
    lower, upper = flat.confint(method="profile").loc["sd(Intercept | x)"]

    def loss(alpha):
        y = np.array([0, 1, 1, 2])
        return -10 * oracle.integrated(
            lambda b: oracle.log_probs(np.array([-alpha, alpha]) - b[..., None], y), np.full((4, 1), upper), 0 * y, 101
        )

    assert lower == 0
    assert 2 * (flat.loglik + optimize.minimize_scalar(loss, bounds=(0.5, 3)).fun) == pytest.approx(3.841459, abs=1e-4)


def test_compare_finds_what_is_nested():
    data = simulated(7)
    fits = [
        jo.fit("y ~ poly(x, 2) + z", data),
        jo.fit("y ~ x", data),
        jo.fit("y ~ arm + z", data, link="probit"),
        jo.fit("y ~ x", data, family="adjacent", thresholds="equidistant"),
        jo.fit("y ~ x + z", data, family="multinomial"),
    ]
    table = jo.compare(*fits)
    assert table.against.dropna().to_dict() == {0: 1, 4: 3}
    ratio = 2 * (fits[0].loglik - fits[1].loglik)
    assert_allclose(
        table.loc[0, ["aic", "statistic", "df", "p_value"]].astype(float),
        [fits[0].aic, ratio, 2, stats.chi2.sf(ratio, 2)],
    )
    assert jo.compare(jo.fit("y ~ z", data), jo.fit("y ~ x + arm", data)).p_value.isna().all()


def test_compare_corrects_for_a_variance_and_uses_one_quadrature():
    data = simulated(8, deviation=0.7)
    plain, intercept = jo.fit("y ~ x", data), jo.fit("y ~ x + (1 | g)", data, quadrature=13)
    crossed = jo.fit("y ~ x + (1 | g) + (1 | h)", data, quadrature=1)
    table = jo.compare(plain, intercept, crossed)
    assert table.loglik[2] == crossed.update(quadrature=13).loglik != crossed.loglik
    assert_allclose(table.p_value[1:], stats.chi2.sf(table.statistic[1:], 1) / 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": simulated(9).head(299)}, "other rows"),
        ({"weights": "w"}, "other rows or weights"),
        ({"formula": "h ~ x"}, "another response"),
        ({"penalty": jo.Ridge(1)}, "penalised"),
        ({"cluster": "g"}, "independent"),
    ],
)
def test_compare_refuses_what_cannot_be_compared(change, message):
    fit = jo.fit("y ~ x", simulated(9))
    with pytest.raises(jo.DataError, match=message):
        jo.compare(fit, fit.update(**change))


def test_update_keeps_the_other_options():
    data = simulated(10)
    updated = jo.fit("y ~ x", data, link="probit", weights="w").update(formula="y ~ z")
    pd.testing.assert_series_equal(updated.params, jo.fit("y ~ z", data, link="probit", weights="w").params)
    with pytest.raises(TypeError, match="Did you mean 'link'"):
        updated.update(lnik="logit")


def test_a_likelihood_ratio_of_many_observations():
    data = simulated(1).assign(w=lambda d: 10**6 * d.w)
    fit, without = (jo.fit(formula, data, weights="w") for formula in ("y ~ x + arm", "y ~ x"))
    assert jo.term_tests(fit, "lr").statistic["arm"] == pytest.approx(2 * (fit.loglik - without.loglik), rel=1e-9)


def two_arms(seed, spread, n=100):
    noise = np.random.default_rng(seed).logistic(size=2 * n)
    return pd.DataFrame({"arm": np.repeat([0, 1], n), "y": noise * np.repeat([1, spread], n) + np.repeat([0, 0.5], n)})


@pytest.mark.parametrize("method", ["score", "wald", "lr", "brant"])
def test_proportional_odds_of_a_continuous_response_is_tested_between_its_fifths(method, tmp_path):
    data = two_arms(0, 3, n=300)
    found = overall(jo.fit("y ~ arm", data), method)
    assert_allclose(found, overall(jo.fit("y ~ arm", data.assign(y=pd.qcut(data.y, 5, labels=False))), method))
    assert found.p_value < 1e-9
    if method != "brant":
        data.to_parquet(tmp_path / "rows.parquet")
        assert_allclose(overall(jo.fit("y ~ arm", tmp_path), method), found)


def test_that_test_holds_its_level_and_has_power():
    null, spread = (
        [overall(jo.fit("y ~ arm", two_arms(s, k))).p_value for s in range(n)] for k, n in ((1, 200), (3, 20))
    )
    assert stats.kstest(null, "uniform").pvalue > 0.01
    assert max(spread) < 1e-3


def test_many_levels_with_a_spike_or_in_another_family():
    data = two_arms(1, 3, n=600)
    assert overall(jo.fit("y ~ arm", data.assign(y=data.y.clip(lower=data.y.quantile(0.8))))).df == 3
    ranks = data.assign(y=pd.qcut(data.y, 20, labels=False))
    found = overall(jo.fit("y ~ arm", ranks, family="continuation"))
    assert found.df < 5
    assert found.p_value < 1e-9


@pytest.mark.parametrize("method", ["wald", "lr"])
def test_a_main_effect_is_tested_apart_from_its_interactions(method):
    data = simulated(6, n=500).assign(flag=lambda d: (d.h > 2).astype("category"))
    found = jo.term_tests(jo.fit("y ~ arm * flag + arm * z", data), method)
    recoded = data.assign(arm=data.arm.replace("a", "zzz"), flag=(data.h <= 2).astype("category"), z=data.z + 50)
    assert_allclose(jo.term_tests(jo.fit("y ~ arm * flag + arm * z", recoded), method), found, rtol=1e-4)
    if method == "lr":
        small, large = (jo.fit(f"y ~ arm * z{more}", data) for more in ("", " + flag"))
        assert found.statistic["flag"] == pytest.approx(2 * (large.loglik - small.loglik), abs=1e-6)


def test_bootstrap_of_many_columns_does_not_hang():
    """Batched factorisations of this size made XLA's threads all wait for each other."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(5000, 48))).add_prefix("x").assign(y=rng.integers(4, size=5000))
    assert jo.bootstrap(jo.fit("y ~ .", frame), 12, seed=0).n_failed == 0


def test_refits_of_a_large_mixed_model_by_gradients_are_those_from_scratch():
    data = simulated(2, n=5000, groups=400, deviation=0.8)
    fit = jo.fit("y ~ x + z + (1 | g)", data, quadrature=7)
    assert_allclose(
        jo.term_tests(fit, "lr").statistic["z"], 2 * (fit.loglik - fit.update(formula="y ~ x + (1 | g)").loglik)
    )
    for end in fit.confint(method="profile", names="z").iloc[0]:
        held = fit.update(formula="y ~ x + (1 | g)", offset="known", data=data.assign(known=end * data.z))
        assert 2 * (fit.loglik - held.loglik) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=0.02)
    draws = jo.bootstrap(fit, 30, progress=False)
    assert (draws.n_failed, draws.se["z"]) == (0, pytest.approx(fit.se["z"], rel=0.4))
