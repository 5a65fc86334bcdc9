"""Fits under validity constraints."""

import itertools

import numpy as np
import optax
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import LN2, LN3, B, C, rows, simulated

import jaxordinal as jo


def test_prediction_beyond_a_crossing_raises_or_blanks():
    fit, new = jo.fit("y ~ x", rows(B), nonparallel=True), pd.DataFrame({"x": [1, 2]}, index=["near", "far"])
    with pytest.raises(jo.CrossingError, match=r"row 'far': 1\|2 crosses 0\|1.*valid_on"):
        fit.predict(new)
    assert_allclose(fit.predict(new, on_crossing="nan"), [[0.4, 0.2, 0.4], [np.nan] * 3])
    with pytest.raises(jo.CrossingError):
        jo.simulate(fit, new)


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.3)])
def test_an_optimum_on_the_boundary(optimizer):
    fit = jo.fit("y ~ x", rows(C), nonparallel=True, optimizer=optimizer)
    assert_allclose(fit.params, [-LN3, LN3, -LN3, LN3], atol=1e-9)
    assert fit.loglik == pytest.approx(-69.314718, abs=1e-6)
    assert 0 <= fit.predict({"x": 1}).iloc[0, 1] < 1e-11
    assert "Active constraint: 1|2 touches 0|1 at an observed row" in " ".join(fit.summary().notes)
    # The unprojected information: each cutpoint at x = 1 sees 20 rows at probability 1/2, so 1/5 + 2/15.
    assert_allclose(fit.se[2:] ** 2, 1 / 3)


@pytest.mark.parametrize("domain", [{"x": (0, 3)}, pd.DataFrame({"x": [3]})])
def test_valid_on_a_wider_range(domain):
    fit = jo.fit("y ~ x", rows(B), nonparallel=True, valid_on=domain)
    assert_allclose([*fit.params, fit.loglik], [-0.89706, 0.89706, -0.29902, 0.29902, -85.149150], rtol=0, atol=5e-6)
    assert jo.check_validity(fit, domain).valid
    assert "on the domain of valid_on, where level 1" in " ".join(fit.summary().notes)


def test_thresholds_may_be_reversed_outside_the_data():
    data = rows(B).assign(x=lambda d: d.x - 2)
    fit = jo.fit("y ~ x", data, nonparallel=True)
    assert fit.params["0|1"] > fit.params["1|2"]
    assert 2 * (fit.loglik - jo.fit("y ~ x", data).loglik) == pytest.approx(8.107, abs=5e-4)


def test_validity_on_a_half_line_and_on_the_whole_line():
    def fitted(bounds):
        fit = jo.fit("y ~ x", rows(B), nonparallel=True, valid_on={"x": bounds})
        assert jo.check_validity(fit, {"x": bounds}).valid
        return fit

    assert_allclose(fitted((-np.inf, 1)).params[2:], [-LN2, LN2])
    for bounds in ((0, np.inf), (-np.inf, np.inf)):
        assert_allclose(fitted(bounds).params, np.log([13 / 27, 27 / 13, 1, 1]), atol=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_boxes_agree_with_a_general_solver(seed):
    data, link = simulated(seed, n=150), ["logit", "probit", "cloglog"][seed % 3]
    box = {"x": (-6, 5), "z": (-3, 8), "shift": (-3, 4)}
    fit = jo.fit("y ~ x + z + shift", data, nonparallel=True, valid_on=box, link=link)
    corners = pd.DataFrame(itertools.product(*box.values()), columns=box)
    expected = oracle.constrained_fit(data[[*box]].to_numpy(), data.y.to_numpy(), 4, corners.to_numpy(), link=link)
    assert fit.loglik == pytest.approx(expected, abs=1e-6)
    assert 0 <= jo.check_validity(fit, box).min_gap < 1e-9
    assert (fit.predict(corners) >= 0).all(axis=None)


@pytest.mark.parametrize("seed", range(4))
def test_observed_rows_agree_with_a_general_solver(seed):
    data = simulated(seed, n=60, levels=5)
    x = data[["x", "z", "shift"]].to_numpy()
    fit = jo.fit("y ~ x + z + shift", data, nonparallel=True)
    assert fit.loglik == pytest.approx(oracle.constrained_fit(x, data.y.to_numpy(), 5, x), abs=1e-6)
    assert 0 <= fit.predict().min(axis=None) < 1e-9


@pytest.mark.parametrize(("term", "function"), [("I(z ** 2)", np.square), ("np.exp(z)", np.exp)])
def test_a_curve_that_touches_inside_the_domain(term, function):
    data = rows({1: (10, 30, 10), 1.5: (20, 3, 25), 2.5: (25, 1, 20), 3: (12, 30, 10)}).rename(columns={"x": "z"})
    fit = jo.fit(f"y ~ z + {term}", data, nonparallel=True, valid_on={"z": (1, 3)})
    z, grid = data.z.to_numpy(), np.linspace(1, 3, 1001)
    expected = oracle.constrained_fit(np.c_[z, function(z)], data.y.to_numpy(), 3, np.c_[grid, function(grid)])
    assert fit.loglik == pytest.approx(expected, abs=1e-4)
    report = jo.check_validity(fit, {"z": (1, 3)})
    assert 0 <= report.min_gap < 1e-9
    assert 1.5 < report.worst_point["z"] < 2.5
    assert (fit.predict({"z": report.worst_point["z"] + np.linspace(-1e-4, 1e-4, 2001)}) >= 0).all(axis=None)


def test_two_empty_levels_are_pinned_by_the_constraints():
    fit = jo.fit("y ~ x", rows({0: (10, 10, 10, 10), 1: (10, 0, 0, 30)}), nonparallel=True)
    assert_allclose(fit.predict({"x": [0, 1]}), [[0.25] * 4, [0.25, 0, 0, 0.75]], atol=1e-9)
    assert fit.se.index[fit.se.isna()].tolist() == ["x@1|2"]
    assert "No standard error exists for 'x@1|2'" in " ".join(fit.summary().notes)


@pytest.mark.parametrize(
    "options", [{"thresholds": "symmetric"}, {"scale": "z"}, {"link": "cauchit"}, {"penalty": jo.Ridge(1, 1)}]
)
def test_constraints_combine_with_other_options(options):
    data, domain = simulated(7, levels=5).assign(x=lambda d: 1e6 + 1e3 * d.x), {"x": (0.95e6, 1.05e6)}
    model = {"formula": "y ~ x + arm", "data": data, **options}
    fit = jo.fit(**model, nonparallel=True, valid_on=domain)
    assert 0 <= jo.check_validity(fit, domain).min_gap < 1e-8
    assert jo.fit(**model, nonparallel=True).loglik > fit.loglik


def test_a_box_of_many_variables_meets_the_optimality_conditions():
    rng = np.random.default_rng(8)
    x, y = rng.uniform(-1, 1, size=(1500, 30)), rng.integers(3, size=1500)
    data = pd.DataFrame(x).add_prefix("x")
    fit = jo.fit("y ~ .", data.assign(y=y), nonparallel=True, valid_on=dict.fromkeys(data, (-3, 3)))
    params = fit.params.to_numpy()
    slope = oracle.gradient(lambda p: oracle.log_probs(p[:2] - x @ p[2:].reshape(30, 2), y).sum(), params).reshape(
        31, 2
    )
    differences, multiplier = np.diff(params.reshape(31, 2))[:, 0], slope[0, 0]
    assert multiplier > 0
    assert differences[0] == pytest.approx(3 * np.abs(differences[1:]).sum())
    assert_allclose(slope.sum(1), 0, atol=1e-5)
    free = np.abs(differences[1:]) > 1e-9
    assert 0 < free.sum() < 30
    assert_allclose(slope[1:, 1][free], 3 * multiplier * np.sign(differences[1:][free]), atol=1e-5)
    assert (np.abs(slope[1:, 1]) <= 3 * multiplier + 1e-5).all()


def test_valid_on_is_refused_where_nothing_can_cross():
    with pytest.raises(jo.DataError, match="valid probabilities everywhere"):
        jo.fit("y ~ x", rows(B), family="adjacent", nonparallel=True, valid_on={"x": (0, 3)})


@pytest.mark.parametrize("terms", ["poly(x, 2)", "poly(x, 3)", "x + I(x ** 2) + I(x ** 3)"])
def test_polynomials_on_the_whole_line_are_the_limit_of_wide_intervals(terms):
    for seed in range(6):
        model = {"formula": f"y ~ {terms}", "data": simulated(seed), "nonparallel": True}
        everywhere, wide = (jo.fit(**model, valid_on={"x": (-end, end)}) for end in (np.inf, 1000))
        assert jo.check_validity(everywhere, {"x": (-np.inf, np.inf)}).valid
        assert wide.loglik - 0.05 < everywhere.loglik < wide.loglik + 1e-6
        assert np.log(everywhere.predict().to_numpy()[np.arange(300), model["data"].y]).sum() == pytest.approx(
            everywhere.loglik
        )


def test_a_domain_that_rounding_would_decide_is_taken_as_infinite():
    model = {"formula": "y ~ poly(x, 3)", "data": simulated(0), "nonparallel": True}
    wide, everywhere = (jo.fit(**model, valid_on={"x": (-end, end)}) for end in (1e9, np.inf))
    assert_allclose(wide.params, everywhere.params)
    assert "valid out to infinity" in " ".join(str(wide.summary()).split())
    assert (wide.predict({"x": [-1e9, -1e4, 1e4, 1e9]}) >= 0).all(axis=None)


@pytest.mark.parametrize("terms", ["poly(x, 2)", "bs(x, df=4, extrapolation='extend')"])
def test_a_domain_far_from_the_origin_is_accepted(terms):
    domain = {"x": (2_459_990, 2_460_015)}
    for seed in range(3):
        fit = jo.fit(
            f"y ~ {terms}", simulated(seed).assign(x=lambda d: d.x + 2_460_000), nonparallel=True, valid_on=domain
        )
        assert jo.check_validity(fit, domain).valid
        assert (fit.predict({"x": np.linspace(*domain["x"], 999)}) >= 0).all(axis=None)
