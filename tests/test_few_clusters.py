import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import simulated
from scipy import special, stats

import jaxordinal as jo
from jaxordinal.inference import leverages


def trial(seed, sizes, n_treated, levels=4, deviation=1.0):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(len(sizes)), sizes)
    x, treated = rng.normal(size=len(g)), 1.0 * (g < n_treated)
    latent = 0.5 * x + 0.3 * treated + deviation * rng.normal(size=len(sizes))[g] + rng.logistic(size=len(g))
    y = np.searchsorted(np.quantile(latent, np.arange(1, levels) / levels), latent)
    return pd.DataFrame({"y": y, "x": x, "treated": treated, "g": g, "w": rng.integers(1, 4, len(g))})


def cluster_terms(data, params, **model):
    """Each cluster's score and information, for y ~ x + treated with any scale slope of x last."""
    cuts = data.y.max()

    def by_cluster(p):
        eta = p[:cuts] - (data[["x", "treated"]].to_numpy() @ p[cuts : cuts + 2])[:, None]
        eta = eta / np.exp(p[cuts + 2 :].sum() * data[["x"]].to_numpy())
        return np.bincount(data.g, data.w * oracle.log_probs(eta, data.y.to_numpy(), **model))

    return oracle.gradient(by_cluster, params).T, -oracle.hessian(by_cluster, params).transpose(2, 0, 1)


def bell_mccaffrey(parts, contrast):
    """The jackknife's mean over the model's variance, and its degrees of freedom, from its terms' covariance."""
    whole, count = parts.sum(0), len(parts)
    a = np.array([np.linalg.solve(whole - part, contrast) for part in parts])
    b = np.einsum("gij,gj->gi", parts, a)
    terms = np.diag((a * b).sum(1)) - b @ np.linalg.solve(whole, b.T)
    ratio = (count - 1) / count * np.trace(terms) / (contrast @ np.linalg.solve(whole, contrast))
    return ratio, np.trace(terms) ** 2 / np.square(terms).sum()


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize(
    ("model", "scale"),
    [({}, ()), ({"link": "probit"}, "x"), ({"family": "adjacent"}, ())],
    ids=["plain", "scale", "adjacent"],
)
def test_the_jackknife_and_its_intervals_follow_their_definitions(monkeypatch, model, scale, by_rows):
    monkeypatch.setattr(leverages, "_CHEAP_DIFFERENCES", 0 if by_rows else np.inf)
    data = trial(0, [8, 60, 15, 30, 22, 45, 10, 12, 50, 25], 3)
    data["x"] -= np.average(data.x, weights=data.w)  # The step is taken where the scale terms are at their means.
    fit = jo.fit("y ~ x + treated", data, cluster="g", weights="w", scale=scale, **model)
    scores, parts = cluster_terms(data, fit.params.to_numpy(), **model)
    moves = np.array([np.linalg.solve(parts.sum(0) - part, score) for score, part in zip(scores, parts, strict=True)])
    assert_allclose(fit.cov, 0.9 * moves.T @ moves, rtol=1e-3, atol=1e-6)
    if scale:
        return
    contrasts = [*np.eye(5), np.array([1, 0, 0, -2, 1.0])]
    found = jo.contrast_test(fit, [dict(zip(fit.params.index, contrasts[-1], strict=True))])
    margins = [*(fit.confint().upper - fit.params), *(found.upper - found.estimate)]
    for contrast, margin, se in zip(contrasts, margins, [*fit.se, *found.se], strict=True):
        ratio, df = bell_mccaffrey(parts, contrast)
        assert margin == pytest.approx(stats.t.ppf(0.975, df) * se / np.sqrt(ratio), rel=1e-4)
    assert found.p_value.iloc[0] == pytest.approx(
        2 * stats.t.sf(abs(found.estimate.iloc[0]) / se * np.sqrt(ratio), df), rel=1e-3
    )


@pytest.mark.parametrize("by_rows", [False, True])
def test_two_treated_among_many_small_clusters(monkeypatch, by_rows):
    monkeypatch.setattr(leverages, "_CHEAP_DIFFERENCES", 0 if by_rows else np.inf)
    data = trial(1, np.full(700, 6), 2, deviation=0.5)
    fit = jo.fit("y ~ x + treated", data, cluster="g", weights="w")
    scores, parts = cluster_terms(data, fit.params.to_numpy())
    moves = np.array([np.linalg.solve(parts.sum(0) - part, score) for score, part in zip(scores, parts, strict=True)])
    assert_allclose(fit.se**2, 699 / 700 * np.square(moves).sum(0), rtol=1e-4)
    for name, contrast in zip(fit.params.index, np.eye(5), strict=True):
        ratio, df = bell_mccaffrey(parts, contrast)
        expected = stats.t.ppf(0.975, df) * fit.se[name] / np.sqrt(ratio)
        assert fit.confint().upper[name] - fit.params[name] == pytest.approx(expected, rel=5e-3)
    assert df < 1.1


def test_the_jackknife_is_close_to_real_refits():
    for formula, levels in (("y ~ x + treated", 4), ("y ~ x + treated", 60), ("y ~ x + treated + (1 | g)", 4)):
        data = trial(2, np.full(30, 40), 15, levels)
        fit = jo.fit(formula, data, cluster="g", quadrature=1)
        refits = np.array([jo.fit(formula, data[data.g != g], quadrature=1).params for g in range(30)])
        assert_allclose(
            fit.se[-2:], np.sqrt(29 / 30 * np.square(refits - fit.params.to_numpy()).sum(0))[-2:], rtol=0.02
        )


@pytest.mark.parametrize(
    ("levels", "random", "options"),
    [
        (4, "", {"cluster": "g"}),
        (100, "", {"cluster": "g"}),
        (4, " + (1 | g)", {"cluster": "g"}),
        (4, "", {"cluster": "g", "penalty": jo.Ridge(1.0)}),
        (4, "", {"survey": jo.Survey("w", psu="g")}),
    ],
)
def test_one_treated_cluster_supports_no_error(tmp_path, levels, random, options):
    data = trial(3, np.full(20, 30), 1, levels)
    fit = jo.fit("y ~ x + treated" + random, data, quadrature=1, **options)
    fit.save(tmp_path / "fit.json")
    assert jo.load(tmp_path / "fit.json").confint().equals(fit.confint())
    assert fit.se.isna().tolist() == [False] * levels + [True]
    assert fit.confint().loc["treated"].isna().all()
    assert fit.cov["treated"].isna().all()
    assert "'treated': each rests on a single cluster" in " ".join(fit.summary().notes)
    with pytest.warns(jo.OrdinalWarning, match="too few clusters"):
        assert jo.term_tests(fit).p_value.isna().tolist() == [False, True]
    rows = pd.DataFrame({"x": 0.0, "treated": [0, 1]})
    for kind in ("mean", "quantile"):
        assert fit.predict(rows, "zero", kind=kind, interval=0.9)["lower"].isna().tolist() == [False, True]
    effects = jo.marginal_effects(fit).query("level == 0").set_index("variable")
    assert effects.se.isna().to_dict() == {"x": False, "treated": True}


@pytest.mark.parametrize(
    "options", [{"cluster": "g"}, {"cluster": "g", "covariance": "sandwich"}, {"survey": jo.Survey(psu="g")}]
)
def test_two_sites_cannot_be_compared(options):
    fit = jo.fit("y ~ g", trial(4, [40, 50], 1, levels=2), **options)
    assert fit.se.isna().all()
    assert "single cluster" in str(fit.summary())


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize(
    ("n", "response", "random"), [(33, "y", ""), (200, "interval(lo, hi)", ""), (240, "y", " + (1 | g)")]
)
def test_levels_of_one_row_do_not_run_away(monkeypatch, n, response, random, by_rows):
    monkeypatch.setattr(leverages, "_CHEAP_DIFFERENCES", 0 if by_rows else np.inf)
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=n), "g": np.arange(n) % 15})
    data["y"] = data["lo"] = data["hi"] = data.x + rng.normal(size=15)[data.g] + rng.logistic(size=n)
    data.loc[0, ["lo", "hi"]] = -0.5, 0.5
    fit = jo.fit(f"{response} ~ x{random}", data, cluster="g", quadrature=1)
    assert (fit.se / fit.update(covariance="sandwich").se).between(0.9, 1.4).all()


def test_other_tools_do_not_outrun_the_clusters():
    fit = jo.fit("y ~ x + treated", trial(3, np.full(20, 30), 1), cluster="g")
    with pytest.warns(jo.OrdinalWarning, match="too few clusters"):
        assert jo.proportional_odds_test(fit, "brant").p_value.isna().tolist() == [False, True, True]
    with pytest.warns(jo.OrdinalWarning, match="draws of 'treated' are NaN|replicates"):
        assert jo.bootstrap(fit, 20).se.isna().equals(fit.se.isna())


def test_slopes_within_clusters_survive_the_clusters_own_effects():
    fit = jo.fit("y ~ x + C(g)", trial(5, np.full(8, 40), 0), cluster="g")
    assert fit.se.dropna().index.tolist() == ["x"]
    assert np.isfinite(jo.contrast_test(fit, {"0|1": 1, "1|2": -1}).p_value).all()


def test_many_equal_clusters_have_the_sandwichs_intervals():
    fit = jo.fit("y ~ x + treated", trial(6, np.full(200, 20), 100), cluster="g")
    widths = [np.diff(each.confint()) for each in (fit, fit.update(covariance="sandwich"))]
    assert_allclose(*widths, rtol=0.015)


def test_a_joint_test_does_not_depend_on_the_reference_level():
    data = trial(7, np.arange(10, 46, 3), 0)
    data["arm"] = np.array(list("abc"))[data.g % 3]
    for options in ({"cluster": "g"}, {}):
        random = "" if options else " + (1 | g)"
        tests = [
            jo.term_tests(jo.fit(f"y ~ x + C(arm, Treatment('{first}')){random}", data, **options)) for first in "ac"
        ]
        assert_allclose(*tests, rtol=1e-4)
        assert tests[0].p_value.iloc[1] > stats.chi2.sf(tests[0].statistic.iloc[1], 2)


def test_balanced_groups_give_the_linear_models_exact_interval():
    """With no slope of x, a treatment's variance is all between the groups, and that of x is all within them."""
    data = trial(8, np.full(8, 40), 4).assign(x=np.tile([-1.0, 1.0], 160))
    fit = jo.fit("y ~ x + treated + (1 | g)", data, quadrature=1)
    multiples = (fit.confint().upper - fit.params) / fit.se
    assert multiples["treated"] == pytest.approx(stats.t.ppf(0.975, 6) * np.sqrt(8 / 6), rel=0.01)
    assert multiples["x"] == pytest.approx(special.ndtri(0.975), rel=0.001)

    ratio = jo.term_tests(fit, "lr").loc["treated"]
    assert ratio.p_value == pytest.approx(stats.f.sf(6 * np.expm1(ratio.statistic / 8), 1, 6), rel=0.01)
    assert jo.compare(fit.update(formula="y ~ x + (1 | g)"), fit).p_value[1] == pytest.approx(ratio.p_value, rel=1e-3)
    end = fit.confint(method="profile", names="treated").upper.iloc[0]
    assert jo.contrast_test(fit, {"treated": 1}, end, method="lr").p_value.iloc[0] == pytest.approx(0.05, rel=1e-3)
    odds = fit.odds_ratios({"treated": 1}, {"treated": 0})
    assert_allclose(np.log(odds.iloc[0, 1:]), fit.confint().loc["treated"])


def test_a_variance_of_zero_does_not_hide_the_few_groups():
    data = pd.concat([trial(9, [40], 0).assign(g=g, treated=g % 2) for g in range(6)], ignore_index=True)
    fit = jo.fit("y ~ x + treated + (1 | g)", data, quadrature=1)
    assert fit.random_cov["g"].iloc[0, 0] == 0
    assert fit.confint().upper["treated"] / fit.se["treated"] == pytest.approx(
        stats.t.ppf(0.975, 4) * 1.5**0.5, rel=0.01
    )


def test_a_random_slope_makes_its_column_go_by_group():
    data = simulated(0, n=2000, groups=8, deviation=1)
    fit = jo.fit("y ~ x + z + (1 + x | g)", data, quadrature=1)
    multiples = (fit.confint().upper - fit.params) / fit.se
    assert multiples["x"] == pytest.approx(stats.t.ppf(0.975, 7) * np.sqrt(8 / 7), rel=0.02)
    assert multiples["z"] == pytest.approx(1.96, rel=0.005)


def test_groups_with_none_to_spare_give_no_interval():
    fit = jo.fit("y ~ x + treated + (1 | g)", trial(10, [50, 60], 1), quadrature=1)
    assert np.isfinite(fit.se).all()
    assert fit.confint().lower.isna()[["x", "treated"]].tolist() == [False, True]
    assert "no group to spare" in " ".join(fit.summary().notes)


@pytest.mark.parametrize(
    ("random", "options"), [("", {"cluster": "g", "scale": "x"}), (" + (1 | g)", {"quadrature": 1})]
)
def test_a_saved_fit_keeps_its_degrees_of_freedom(tmp_path, random, options):
    data = trial(11, np.arange(10, 46, 5), 2)
    fit = jo.fit("y ~ x + treated" + random, data, **options)
    fit.save(tmp_path / "fit.json")
    loaded = jo.load(tmp_path / "fit.json")
    assert str(loaded.summary()) == str(fit.summary())
    assert jo.marginal_effects(loaded, data=data).equals(jo.marginal_effects(fit))
