"""Mixed models of tiny groups with large variances, where Laplace's approximation and coarse quadrature mislead."""

import os

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from paired import brute_force, loglik, pairs, simulated_pairs
from samples import simulated
from scipy import integrate, special, stats

import jaxordinal as jo
from jaxordinal.inference import prediction

FORMULA = "y ~ post + (1 | id)"


def deviation(fit):
    return fit.random_cov["id"].iloc[0, 0] ** 0.5


@pytest.mark.parametrize(
    ("cells", "expected_deviation", "expected_loglik"),
    [
        ({(1, 1): 3, (2, 1): 1, (2, 2): 6, (2, 3): 1, (3, 3): 1}, 6.323, -17.2335),
        ({(1, 1): 4, (2, 2): 4, (3, 3): 4, (1, 2): 1, (3, 2): 1}, 9.893, -21.6985),
    ],
)
def test_the_default_reaches_the_exact_maximum(cells, expected_deviation, expected_loglik, tmp_path):
    fit = jo.fit(FORMULA, pairs(cells))
    assert deviation(fit) == pytest.approx(expected_deviation, abs=1e-3)
    assert fit.loglik == pytest.approx(expected_loglik, abs=1e-4)
    fit.save(tmp_path / "fit.json")
    assert jo.term_tests(jo.load(tmp_path / "fit.json", pairs(cells)), "lr").df.tolist() == [1]


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize("cells", [{(1, 1): 1, (2, 2): 3, (2, 3): 1, (3, 3): 7}, {(0, 0): 20, (1, 1): 20, (0, 1): 5}])
def test_a_variance_that_grows_for_ever_is_an_error(cells, link):
    assert brute_force(pairs(cells), link)[1] == np.inf
    with pytest.raises(jo.ConvergenceError, match="keeps rising as the variance of 'id' grows"):
        jo.fit(FORMULA, pairs(cells), link=link)


def test_upward_moves_alone_can_have_a_finite_maximum():
    data = pairs({(1, 1): 4, (1, 2): 3, (2, 2): 4, (2, 3): 3, (3, 3): 4, (1, 3): 2})
    best, peak = brute_force(data, "logit")
    fit = jo.fit(FORMULA, data)
    assert fit.loglik == pytest.approx(best, abs=0.01)
    assert deviation(fit) == pytest.approx(peak, abs=0.1)


@pytest.mark.parametrize("seed", range(int(os.environ.get("PAIRED", 16))))
def test_simulated_pairs_agree_with_brute_force(seed):
    """PAIRED=500 runs the full simulation."""
    data, link = simulated_pairs(seed)
    best, peak = brute_force(data, link)
    try:
        fit = jo.fit(FORMULA, data, link=link)
    except jo.OrdinalError:
        assert peak >= 20
        return
    exact = loglik(data, link, fit.params.iloc[:-1], fit.params.iloc[-1], deviation(fit))
    assert_allclose(fit.loglik, [best, exact], rtol=0, atol=0.06)


def visits(times, seed=0):
    rng, count = np.random.default_rng(seed), 150
    data = pd.DataFrame({"id": np.repeat(np.arange(count), len(times)), "t": np.tile(times, count)})
    effects = rng.normal(size=(count, 2))[data.id]
    latent = effects[:, 0] + (0.5 + 0.6 * effects[:, 1]) * data.t + rng.normal(size=len(data))
    return data.assign(y=np.searchsorted([-0.5, 0.7, 2], latent))


@pytest.mark.parametrize("options", [{"link": "probit"}, {"quadrature": 1}])
@pytest.mark.parametrize("term", ["(t | id)", "(0 + C(t) || id)", "(C(t) | id)"])
def test_effects_that_can_imitate_the_noise_are_refused(term, options):
    for data in (visits([0, 1]), visits([0, 1]).assign(t=lambda d: 2019 + 4 * d.t)[3:]):
        with pytest.raises(jo.DataError, match="cannot be told from the noise"):
            jo.fit(f"y ~ t + {term}", data, **options)


def test_the_noise_is_identified_by_what_the_responses_can_show():
    data = visits([0, 1]).assign(free=np.random.default_rng(0).normal(size=300), high=lambda d: d.y > 1)
    data["spanned"] = 0.3 * data.t
    for formula, offset in (("y ~ t + (t | id)", "spanned"), ("high ~ t + (t || id)", None)):
        with pytest.raises(jo.DataError, match="cannot be told from the noise"):
            jo.fit(formula, data, link="probit", offset=offset, quadrature=1)
    for formula, offset in (("y ~ t + (t | id)", "free"), ("y ~ t + (t || id)", None)):
        assert jo.fit(formula, data, link="probit", offset=offset, quadrature=1).se.notna().all()


@pytest.mark.parametrize(
    "cells", [{(1, 1): 3, (2, 1): 1, (2, 2): 6, (2, 3): 1, (3, 3): 1}, {(0, 0): 20, (1, 1): 20, (0, 1): 5}]
)
def test_a_second_factor_does_not_let_a_sharp_laplace_fit_through(cells):
    data = pairs(cells).assign(site=lambda d: d.id % 3)
    with pytest.raises(jo.ConvergenceError, match="groups of 'id' are tiny"):
        jo.fit(f"{FORMULA} + (1 | site)", data)


def test_a_third_visit_identifies_a_random_slope():
    fit = jo.fit("y ~ t + (t | id)", visits([0, 1, 2]), link="probit")
    assert abs(fit.params["t"] - 0.5) < 3 * fit.se["t"] < 0.5


def test_a_singular_covariance_is_described_by_its_rank():
    rng, data = np.random.default_rng(5), simulated(5, n=900, groups=30)
    first, second = rng.normal(size=(2, 30))[:, data.g]
    latent = first + second * data.x + 0.7 * (first + second) * data["shift"] * 3 + rng.logistic(size=900)
    data["y"] = np.searchsorted([-1, 1], latent)
    fit = jo.fit("y ~ x + (x + shift | g)", data, quadrature=1)
    assert np.linalg.matrix_rank(fit.random_cov["g"], 1e-9) == 2
    assert fit.variance_components().estimate[3:].abs().max() < 0.99
    notes = " ".join(fit.summary().notes)
    assert "rank 2 of 3" in notes
    assert "perfectly" not in notes
    assert "as well" not in notes


@pytest.fixture(scope="module")
def sloped():
    data = simulated(5, n=400, deviation=1)
    return data, jo.fit("y ~ x + (x | g)", data, quadrature=1)


@pytest.fixture
def evaluations(monkeypatch):
    """How many probabilities each compiled call works out: its rows times its nodes."""
    found, original = [], prediction._probabilities

    def counted(parameters, slab, rule, **model):
        found.append(slab.height * (rule.count if rule else 1))
        return original(parameters, slab, rule, **model)

    monkeypatch.setattr(prediction, "_probabilities", counted)
    return found


@pytest.mark.parametrize("outlier", [300, 9999, -1e9])
def test_one_wide_row_is_averaged_exactly_and_cheaply(sloped, evaluations, outlier):
    data, fit = sloped
    expected, usual = fit.predict(data, "average"), sum(evaluations)
    evaluations.clear()
    found = fit.predict(data.assign(x=data.x.where(data.index != 7, outlier)), "average", kind="cumulative")
    assert sum(evaluations) < 2 * usual
    assert_allclose(found.drop(7), expected.cumsum(axis=1).drop(7), atol=1e-12)

    spread = np.sqrt([1, outlier] @ fit.random_cov["g"].to_numpy() @ [1, outlier])
    for threshold, own in zip(fit.params[:3], found.loc[7], strict=False):
        eta = threshold - outlier * fit.params["x"]
        exact = integrate.quad(lambda e, eta=eta: stats.logistic.pdf(e) * special.ndtr((eta - e) / spread), -50, 50)
        assert own == pytest.approx(exact[0], abs=1e-9)


def test_a_few_new_groups_cost_only_their_own_rows(sloped, evaluations):
    data, fit = sloped
    many = data.loc[np.arange(40_000) % 400].reset_index(drop=True)
    new = many.index % 5000 == 17
    found = fit.predict(many.assign(g=many.g.where(~new, 999)))
    assert sum(evaluations) < 1.5 * len(many)
    assert_allclose(found[new], fit.predict(many[new], "average"), atol=1e-12)
    assert_allclose(found[~new], fit.predict(many)[~new], atol=1e-15)
