"""Single values far from all the others."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import log_probs, probabilities
from samples import simulated
from scipy import optimize

import jaxordinal as jo


def with_row(data, **values):
    return pd.concat([data, data[:1].assign(**values)], ignore_index=True)


@pytest.mark.parametrize("size", [1e6, 1e8, 1e12, 1e30])
@pytest.mark.parametrize(
    "options",
    [{}, {"link": "probit"}, {"link": "cloglog"}, {"family": "adjacent"}, {"family": "continuation"}],
    ids=str,
)
def test_a_remote_row_that_the_slope_favours_changes_nothing(size, options):
    data = simulated(1)
    expected = jo.fit("y ~ x + z + arm", data, **options)
    for row in ({"x": size, "y": 3}, {"x": -size, "y": 0}, {"x": size, "z": -size, "y": 3}):
        fit = jo.fit("y ~ x + z + arm", with_row(data, **row), **options)
        assert_allclose(
            [fit.loglik, *fit.params, *fit.se], [expected.loglik, *expected.params, *expected.se], rtol=1e-6
        )


def test_remote_rows_in_streams_mixed_models_and_later_tools(tmp_path):
    data = simulated(1, deviation=1)
    remote = with_row(data, x=1e12, y=3)
    remote.to_parquet(tmp_path / "rows.parquet")
    assert_allclose(jo.fit("y ~ x", tmp_path / "rows.parquet").params, jo.fit("y ~ x", data).params, rtol=1e-8)
    assert_allclose(*(jo.fit("y ~ x + (1 | g)", own).params for own in (remote, data)), rtol=1e-5)
    for tool in (jo.proportional_odds_test, lambda fit: fit.confint(method="profile")):
        assert_allclose(*(tool(jo.fit("y ~ x + z", own)) for own in (remote, data)), rtol=1e-5)


def test_a_remote_row_against_the_slope_holds_it_at_zero():
    data = simulated(1)
    fit = jo.fit("y ~ x + z", with_row(with_row(data, x=1e12, y=3), z=1e12, y=3))
    expected = jo.fit("y ~ x", data)
    assert fit.params["x"] == pytest.approx(expected.params["x"], rel=1e-6)
    assert 0 < fit.params["z"] < 1e-10


def test_real_separation_is_still_found_beside_a_remote_row():
    data = with_row(simulated(1), x=1e12, y=3).assign(flag=lambda d: 1.0 * (d.y == 0))
    with pytest.raises(jo.SeparationError, match="separated by 'flag':"):
        jo.fit("y ~ x + flag", data)


def mean_derivative(fit, location, slope):
    """Of the cumulative logit model's probabilities, from each row's location and its derivative."""
    below = probabilities(fit.params.to_numpy()[:3] - np.asarray(location)[:, None]).cumsum(1)[:, :3]
    return -(np.diff(np.pad(below * (1 - below), ((0, 0), (1, 1)))) * np.asarray(slope)[:, None]).mean(0)


@pytest.mark.parametrize("outlier", [9_999_999, 1e12])
def test_a_marginal_effect_beside_an_outlier(outlier):
    data = with_row(simulated(1), x=outlier, y=3)
    fit = jo.fit("y ~ x", data)
    with np.errstate(over="ignore"):
        expected = mean_derivative(fit, data.x * fit.params["x"], np.full(301, fit.params["x"]))
    assert_allclose(jo.marginal_effects(fit).estimate, expected, rtol=1e-6)


@pytest.mark.parametrize("term", ["np.log1p(income)", "np.log(income + 1)"])
def test_a_marginal_effect_through_a_logarithm_with_zeros(term):
    data = simulated(1).assign(income=lambda d: np.exp(10 + 1.5 * d.x) * (d.x > -0.8))
    fit = jo.fit(f"y ~ {term}", data)
    slope = fit.params.iloc[3]
    expected = mean_derivative(fit, slope * np.log1p(data.income), slope / (1 + data.income))
    assert_allclose(jo.marginal_effects(fit).estimate, expected, rtol=1e-5)


def with_outliers(seed, n=80):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.standard_t(2, n), "z": rng.standard_t(2, n)})
    latent = 1.5 * data.x - data.z + np.exp(0.3 * data.z.clip(-3, 3)) * rng.standard_cauchy(n)
    data["y"] = np.searchsorted(np.quantile(latent, [0.25, 0.5, 0.75]), latent)
    data.loc[rng.choice(n, 3), "x"] *= -10
    data.loc[rng.choice(n, 2), "z"] *= 8
    return data


@pytest.mark.parametrize(("link", "seed"), [("cauchit", 32), ("logit", 12), ("logit", 26)])
def test_a_scale_model_with_outliers_reaches_its_highest_maximum(link, seed, tmp_path):
    data, rng = with_outliers(seed), np.random.default_rng(0)
    x, y = data[["x", "z"]].to_numpy(), data.y.to_numpy()

    def loss(point):
        eta = (np.cumsum([point[0], *np.exp(point[1:3])]) - (x @ point[3:5])[:, None]) / np.exp(
            point[5] * x[:, :1] / 10
        )
        return np.nan_to_num(-log_probs(eta, y, link=link).sum(), nan=1e9, posinf=1e9)

    with np.errstate(all="ignore"):
        maxima = np.array([-optimize.minimize(loss, rng.normal(size=6) / 2).fun for _ in range(20)])
    data.to_parquet(tmp_path / "rows.parquet")
    found = [jo.fit("y ~ x + z", own, link=link, scale="x").loglik for own in (data, data[::-1], tmp_path)]
    assert_allclose(found, found[0], atol=1e-8)
    assert found[0] > maxima.max() - 1e-6


def test_a_cauchit_scale_model_with_outliers_in_both_parts():
    rng = np.random.default_rng(11)
    data = pd.DataFrame({"x": rng.normal(size=80), "s": rng.normal(size=80)})
    data["y"] = np.searchsorted([-1, 0, 1], 2 * data.x + np.exp(0.5 * data.s) * rng.standard_cauchy(80) * 0.5)
    data.loc[:3, "x"], data.loc[2:5, "s"] = rng.normal(size=4) * 30, rng.normal(size=4) * 8
    x, s, y = data.x.to_numpy()[:, None], data.s.to_numpy()[:, None], data.y.to_numpy()

    def loss(point):
        eta = (np.cumsum([point[0], *np.exp(point[1:3])]) - point[3] * x) / np.exp(point[4] * s)
        return np.nan_to_num(-log_probs(eta, y, link="cauchit").sum(), nan=1e9, posinf=1e9)

    with np.errstate(all="ignore"):
        best = max(-optimize.minimize(loss, rng.normal(size=5) * [1, 1, 1, 3, 0.3]).fun for _ in range(20))
    assert jo.fit("y ~ x", data, link="cauchit", scale="s").loglik > best - 1e-6


def test_a_remote_row_does_not_make_columns_look_dependent():
    data = simulated(1).assign(b=lambda d: np.where(d.h < 3, "u", "v")).query("not (arm == 'c' and b == 'v')")
    for formula, row in (("y ~ x * arm + arm * b", {"arm": "b"}), ("y ~ x + z + arm * b", {"z": -1e12})):
        expected = jo.fit(formula, data)
        fit = jo.fit(formula, with_row(data, x=1e12, y=3, **row))
        assert_allclose([fit.loglik, *fit.params], [expected.loglik, *expected.params], rtol=1e-6)


@pytest.mark.parametrize("size", [999, 1e5, 1e7])
def test_likelihood_ratios_beside_a_row_of_high_leverage(size):
    data = with_row(simulated(1), x=size, y=3, arm="b")
    formulas = "x * arm", "x + arm", "x", "arm"
    whole, additive, x_only, arm_only = (jo.fit(f"y ~ {formula}", data) for formula in formulas)
    expected = 2 * np.array(
        [additive.loglik - arm_only.loglik, additive.loglik - x_only.loglik, whole.loglik - additive.loglik]
    )
    assert_allclose(jo.term_tests(whole, "lr").statistic, expected, atol=1e-4)


def test_brants_test_beside_a_remote_row():
    data = simulated(1)
    found, expected = (
        jo.proportional_odds_test(jo.fit("y ~ x + z", own), "brant") for own in (with_row(data, x=1e12, y=3), data)
    )
    assert_allclose(found, expected, rtol=1e-5)
