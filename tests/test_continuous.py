import json
import tracemalloc
from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import simulated
from scipy import sparse, special

import jaxordinal as jo
from jaxordinal.inference import many_levels
from jaxordinal.inference.band_covariance import BandCovariance
from jaxordinal.model import model as model_module

HERE = Path(__file__).parent / "reference"
ORM = json.loads((HERE / "designs.json").read_text())["continuous"]
ROWS = pd.DataFrame({"x": [-1, 0.5], "arm": [0, 1]})


@pytest.fixture(scope="module")
def fit():
    return jo.fit("y ~ x + arm", pd.read_csv(HERE / "continuous.csv"))


@pytest.mark.parametrize(
    ("name", "options"),
    [("plain", {}), ("robcov", {"cluster": "id", "covariance": "sandwich"}), ("robcov_rows", {"robust": True})],
)
def test_every_error_agrees_with_orm(fit, name, options):
    fit = fit.update(**options)
    assert len(fit.levels) > 600
    assert_allclose(fit.params, ORM[name]["params"], atol=1e-6)
    assert_allclose(fit.se, ORM[name]["se"], rtol=1e-5)


def test_means_and_exceedance_agree_with_orm(fit):
    found, expected = fit.predict(ROWS, kind="mean", interval=0.95), ORM["mean"]
    assert_allclose(found.estimate, expected["estimate"], rtol=1e-7)
    # The interval is formed on the logit scale of the response's range, and orm's on the mean itself.
    least, span = fit.levels[0], np.ptp(fit.levels)
    share, upper = ((found[part] - least) / span for part in ("estimate", "upper"))
    assert_allclose(
        (special.logit(upper) - special.logit(share)) * share * (1 - share) * span, expected["margin"], rtol=1e-5
    )
    found = fit.predict(ROWS, kind="exceedance", y=ORM["exceedance"]["y"], interval=0.95)
    for part in ("estimate", "lower", "upper"):
        assert_allclose(found[part], ORM["exceedance"][part], rtol=1e-5)


def test_exceedance_at_any_value(fit):
    levels, below = np.array(fit.levels), fit.predict(ROWS, kind="cumulative").to_numpy()
    values = [-5, levels[0], levels[9], levels[9] * (1 + 2e-16), (levels[9] + levels[10]) / 2, levels[-1], 1e9]
    expected = np.column_stack([np.ones((2, 2)), 1 - below[:, [8, 8, 9, -2]], np.zeros(2)])
    assert_allclose(fit.predict(ROWS, kind="exceedance", y=values), expected, atol=1e-13)
    assert_allclose(fit.predict(ROWS, kind="exceedance").iloc[:, 1:], 1 - below[:, :-1], atol=1e-13)
    housing = jo.fit("sat ~ infl", jo.datasets.housing(), weights="freq")
    assert_allclose(housing.predict(kind="exceedance", y="High").squeeze(), housing.predict()["High"])


def test_a_band_is_the_dense_matrix():
    rng = np.random.default_rng(0)
    off = -rng.uniform(0.5, 2, 29) * (np.arange(29) != 12)
    diagonal = 0.1 - np.append(off, 0) - np.append(0, off)
    scores = sparse.random_array((40, 30), density=0.2, format="csr", rng=rng, data_sampler=rng.standard_normal)
    weights, less = rng.normal(size=40), rng.normal(size=(30, 2))
    inverse = np.linalg.inv(np.diag(diagonal) + np.diag(off, 1) + np.diag(off, -1))
    filled = inverse @ (scores.T.toarray() * weights) @ scores @ inverse - less @ less.T
    for band, whole in (
        (BandCovariance(diagonal, off), inverse),
        (BandCovariance(diagonal, off, scores, weights, less), filled),
    ):
        assert_allclose(band.variances, np.diag(whole))
        assert_allclose(band.covariances, np.diag(whole, 1), atol=1e-10)
        assert_allclose(band.between(np.eye(30)), whole, atol=1e-10)
        assert_allclose(band.times(3).variances_of(less.T), 9 * np.diag(less.T @ whole @ less))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"covariance": "sandwich", "weights": "w"},
        {"survey": jo.Survey("w", "h", "g"), "scale": "z"},
        {"survey": jo.Survey("w", "h")},
    ],
    ids=["model", "rows", "units", "strata"],
)
def test_many_levels_give_what_dense_matrices_do(monkeypatch, options):
    data = simulated(0, n=3000, levels=45, deviation=0.4)
    data["y"] = data.y**2

    def results():
        fit = jo.fit("y ~ x + arm", data, link="probit", offset="shift", **options)
        kinds = [{"kind": kind} for kind in ("probability", "cumulative", "exceedance", "quantile")]
        tables = [
            fit.predict(data[:5], interval=0.9, **kind) for kind in (*kinds, {"kind": "exceedance", "y": [3, 900]})
        ]
        effects = jo.marginal_effects(fit, ["x", "arm"])[["estimate", "se"]]
        return [fit.cov, fit.confint(), fit.predict(kind="mean", interval=0.9), *tables, effects]

    banded = results()
    for module in (model_module, many_levels):
        monkeypatch.setattr(module, "MANY_CUTPOINTS", 100)
    for found, expected in zip(banded, results(), strict=True):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-9)


def test_the_delta_method_holds_under_the_jackknife():
    data = simulated(1, n=500, levels=50, deviation=0.5)
    fit = jo.fit("y ~ x", data, cluster="g")

    def effect(p):
        eta = p[:-1] - p[-1] * data[["x"]].to_numpy()
        return (oracle.probabilities(eta - p[-1] * 1e-4) - oracle.probabilities(eta + p[-1] * 1e-4)).mean(0) / 2e-4

    jacobian = oracle.gradient(effect, fit.params.to_numpy()).T
    assert_allclose(jo.marginal_effects(fit).se ** 2, np.diag(jacobian @ fit.cov @ jacobian.T), rtol=1e-4)
    assert_allclose(fit.se**2, np.diag(fit.cov))


@pytest.mark.parametrize("options", [{}, {"cluster": "g", "covariance": "sandwich", "penalty": jo.Ridge(3.0)}])
def test_knots_give_the_exact_fit_of_a_random_intercept(monkeypatch, options):
    data = simulated(2, n=900, levels=500, groups=150, deviation=1.2)
    data["y"] = data.y.clip(lower=100).mask(data.y.between(250, 330), 250)  # Two large atoms among single values.

    def results():
        fit = jo.fit("y ~ x + arm + (1 | g)", data, quadrature=1, **options)
        return fit, fit.predict(data[:3], "average", kind="mean", interval=0.9)

    knotted, means = results()
    monkeypatch.setattr(model_module, "_MOST_DENSE_MIXED_CUTPOINTS", 1000)
    exact, exact_means = results()
    assert knotted._record.optimum.covariance.band is not None
    assert exact._record.optimum.covariance.band is None
    assert knotted.loglik == pytest.approx(exact.loglik, abs=1e-8)
    assert_allclose(knotted.params, exact.params, atol=1e-7)
    assert_allclose(knotted.se, exact.se, rtol=1e-4)
    assert_allclose(knotted.se[-3:], exact.se[-3:], rtol=1e-6)
    assert_allclose(knotted.variance_components().upper, exact.variance_components().upper, rtol=1e-4)
    assert_allclose(means, exact_means, rtol=1e-5)


def test_the_bootstrap_of_a_continuous_response(fit, compilations):
    jo.bootstrap(fit, 10)
    compilations.clear()
    result = jo.bootstrap(fit, 300)
    assert len(compilations) <= 2
    assert result.n_failed == 0
    middle = fit.params.index[[100, 300, 500, -2, -1]]
    assert_allclose(result.se[middle], fit.update(robust=True).se[middle], rtol=0.15)
    assert (result.draws.iloc[:, 1:-2].to_numpy() >= result.draws.iloc[:, :-3].to_numpy()).all()
    assert result.confint().iloc[0].lower == -np.inf


def test_memory_follows_rows_plus_levels():
    data = simulated(3, n=20_000, groups=2000)
    data["y"] = data.x + np.random.default_rng(0).logistic(size=len(data))
    tracemalloc.start()
    try:
        fit = jo.fit("y ~ x", data, cluster="g")
        tables = [fit.confint(), jo.marginal_effects(fit).se, fit.predict(kind="mean", interval=0.9)]
        tables += [
            fit.predict(data[:500], kind="quantile", interval=0.9),
            fit.predict(kind="exceedance", y=1, interval=0.9),
        ]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert all(np.isfinite(table.to_numpy()).all() for table in tables)
    assert peak < 8 * 20_000**2 / 20
