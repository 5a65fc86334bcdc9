"""Validity in the user's own variables."""

import itertools

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from numpy.testing import assert_allclose
from samples import B, counts, rows, simulated
from scipy import special, stats

import jaxordinal as jo

CROSSING = np.log2(3)


@pytest.fixture(scope="module")
def fit_b():
    return jo.fit("y ~ x", rows(B), nonparallel=True)


def gaps_by_formulaic(fit, terms, training, points):
    """Each point's smallest gap, from the named estimates and a design that formulaic builds alone."""
    design = model_matrix(terms, training).model_spec.get_model_matrix(points).iloc[:, 1:]
    cuts = fit.params.index[: len(fit.levels) - 1]
    slopes = np.array([[fit.params[f"{column}@{cut}"] for cut in cuts] for column in design.columns])
    return np.diff(fit.params[cuts].to_numpy() - design.to_numpy() @ slopes).min(1)


def test_the_report_reads_like_a_sentence(fit_b):
    report = jo.check_validity(fit_b, {"x": (0, 3)})
    assert (report.valid, report.proven, report.pair, report.worst_point) == (False, True, ("0|1", "1|2"), {"x": 3})
    assert report.min_gap == pytest.approx(np.log(9 / 64))
    assert_allclose(report.safe_ranges["x"], [(0, CROSSING)], atol=1e-9)
    assert "valid for x 0 to 1.585; 1|2 crosses 0|1 for x above 1.585" in str(report)
    assert (fit_b.predict({"x": report.safe_ranges["x"][0]}) >= 0).all(axis=None)
    assert str(jo.check_validity(fit_b)).startswith("Valid for x 0 to 1 (proven).")


def test_infinite_bounds(fit_b):
    assert jo.check_validity(fit_b, {"x": (-np.inf, 1.5)}).valid
    report = jo.check_validity(fit_b, {"x": (-np.inf, np.inf)})
    assert (report.valid, report.proven, report.min_gap) == (False, True, -np.inf)
    assert_allclose(report.safe_ranges["x"], [(-np.inf, CROSSING)], atol=1e-6)


def exact_counts(gap):
    return counts({x: 1e9 * np.diff([0, *special.expit([-gap(x) / 2, gap(x) / 2]), 1]) for x in (-1, 0, 0.5, 1)}).round(
        {"n": 0}
    )


@pytest.mark.parametrize("terms", ["x + I(x ** 2)", "poly(x, 2)"])
def test_a_column_and_its_square_are_not_independent(terms):
    fit = jo.fit(f"y ~ {terms}", exact_counts(lambda x: 1 + x * x), weights="n", nonparallel=True)
    for bound in (2, 1e9, np.inf):
        report = jo.check_validity(fit, {"x": (-bound, bound)})
        assert (report.valid, report.proven) == (True, True)
        assert_allclose([report.min_gap, report.worst_point["x"]], [1, 0], atol=1e-6)


def test_a_crossing_narrower_than_any_grid_is_found():
    fit = jo.fit("y ~ x + I(x ** 2)", exact_counts(lambda x: (x - 2) ** 2 - 1e-4), weights="n", nonparallel=True)
    report = jo.check_validity(fit, {"x": (-1000, 1000)})
    assert not report.valid
    assert_allclose(report.safe_ranges["x"], [(-1000, 1.99), (2.01, 1000)], atol=1e-4)
    assert "for x above 1.99 and below 2.01" in str(report)


@pytest.mark.parametrize(
    "terms",
    [
        "arm + x + z",
        "arm * x * z",
        "arm * poly(x, 3) + z",
        "bs(x, df=6, extrapolation='extend') + arm * cr(z, df=3, constraints='center')",
        "z * bs(x, df=4, degree=2, extrapolation='clip') + arm",
        "arm + center(x) + I((x - 1) ** 2 / 3) + I(x * z)",
        "arm + np.sin(2 * x) + log(z)",
        "arm + poly(x, 2) * poly(z, 2)",
        "arm + z + bs(x, df=3, degree=0, extrapolation='clip')",
    ],
)
def test_agrees_with_a_fine_grid(terms):
    data = simulated(1, n=1500)
    fit = jo.fit(f"y ~ {terms}", data, nonparallel=True, penalty=jo.Ridge(1.0))
    domain = {"x": (-4.5, 3.0), "z": (0.5, 3.5), "arm": ["a", "c"]}
    grid = pd.MultiIndex.from_product(
        [np.linspace(-4.5, 3, 301), np.linspace(0.5, 3.5, 61), domain["arm"]], names=domain
    )
    grid = grid.to_frame(index=False)
    expected = gaps_by_formulaic(fit, terms, data, grid)

    report = jo.check_validity(fit, domain)
    assert report.proven
    assert expected.min() - 5e-3 <= report.min_gap <= expected.min() + 1e-10
    worst = report.worst_point
    assert worst["arm"] in domain["arm"]
    assert all(domain[name][0] <= worst[name] <= domain[name][1] for name in "xz")
    assert report.min_gap == pytest.approx(gaps_by_formulaic(fit, terms, data, pd.DataFrame([worst]))[0], abs=1e-10)

    by_x = pd.Series(expected).groupby(grid.x).min()
    safe = np.array([any(low <= x <= high for low, high in report.safe_ranges["x"]) for x in by_x.index])
    assert (by_x[safe] >= 0).all()
    assert (by_x[~safe] < 5e-3).all()
    assert report.safe_ranges["arm"] == [arm for arm in "ac" if expected[grid.arm == arm].min() >= 0]


def test_thirty_factors_cost_a_sum():
    rng = np.random.default_rng(2)
    data = pd.DataFrame(rng.choice(list("abc"), (4000, 30))).add_prefix("f").assign(y=rng.integers(3, size=4000))
    fit = jo.fit("y ~ .", data, nonparallel=True)
    changes = np.diff(fit.params.to_numpy()[2:].reshape(30, 2, 2))[..., 0]
    report = jo.check_validity(fit)
    assert report.proven
    assert report.min_gap == pytest.approx(np.diff(fit.params[:2])[0] - changes.max(1, initial=0).sum())


def test_a_grid_in_user_variables():
    data = simulated(3, n=600)
    fit = jo.fit("y ~ arm * x + z", data, nonparallel=True)
    report = jo.check_validity(fit, {"x": (-9, 9), "z": (0, 4)}, grid=21, first=50, map_axes=("x", "arm"))
    grid = pd.DataFrame(
        itertools.product("abc", np.linspace(-9, 9, 21), np.linspace(0, 4, 21)), columns=["arm", "x", "z"]
    )
    grid["gap"] = gaps_by_formulaic(fit, "arm * x + z", data, grid)
    assert (report.n_points, report.n_invalid, report.proven) == (len(grid), (grid.gap < 0).sum(), False)
    assert report.min_gap == pytest.approx(grid.gap.min())
    assert_allclose(report.gap_map, grid.pivot_table("gap", "x", "arm", "min"), atol=1e-12)
    assert len(report.invalid_points) == 50
    assert (gaps_by_formulaic(fit, "arm * x + z", data, report.invalid_points) < 0).all()


def test_a_table_of_patterns(fit_b):
    report = jo.check_validity(fit_b, pd.DataFrame({"x": [0, 2, 1.5, 4]}, index=list("pqrs")), first=5)
    assert (report.valid, report.proven, report.n_invalid, report.worst_point) == (False, True, 2, {"x": 4})
    assert report.invalid_points.x.to_dict() == {"q": 2, "s": 4}


@pytest.mark.parametrize("domain", [{"x": (1.2, 1.2)}, pd.DataFrame({"x": [1.2]})])
def test_the_uncertainty_at_one_point_is_normal(fit_b, domain):
    contrast = np.array([-1, 1, 1.2, -1.2])
    gap = stats.norm(contrast @ fit_b.params, np.sqrt(contrast @ fit_b.cov @ contrast))
    report = jo.check_validity(fit_b, domain, draws=40_000, level=0.9)
    assert_allclose(report.gap_interval, gap.interval(0.9), atol=0.01)
    assert report.crossing_share == pytest.approx(gap.cdf(0), abs=0.003)
    assert "90% interval" in str(report)


@pytest.mark.parametrize("options", [{}, {"family": "adjacent", "nonparallel": True}])
def test_models_that_cannot_cross(options):
    report = jo.check_validity(jo.fit("y ~ x", rows(B), **options), {"x": (-np.inf, np.inf)}, draws=10)
    assert (report.valid, report.proven, report.safe_ranges) == (True, True, {"x": [(-np.inf, np.inf)]})
    assert str(report).startswith("Valid everywhere")


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        ({"arms": ["a"]}, "Did you mean 'arm'"),
        ({"arm": ["a", "d"]}, "'d', but its levels are 'a', 'b', 'c'"),
        ({"arm": []}, "no levels"),
        ({"z": (2, 1)}, "reversed"),
        ({"z": (1, np.nan)}, "NaN"),
        ({"z": (1, 2, 3)}, r"\(lower, upper\)"),
        ({"z": (0, 2)}, r"log\(z\) is -inf at .*z = 0"),
        (pd.DataFrame({"z": [1.0]}), "no column 'arm'"),
        (pd.DataFrame({"z": [1.0, None], "arm": "a"}), "missing in row 1"),
    ],
)
def test_bad_domains(domain, message):
    model = {"formula": "y ~ arm + log(z)", "data": simulated(4), "nonparallel": True}
    with pytest.raises(jo.DataError, match=message):
        jo.check_validity(jo.fit(**model), domain)
    with pytest.raises(jo.DataError, match=message):
        jo.fit(**model, valid_on=domain)


def test_curvature_far_from_the_origin_is_not_taken_for_rounding():
    data = exact_counts(lambda x: 2 - x * x / 10).assign(x=lambda d: 1.7e9 + 3600 * d.x)
    report = jo.check_validity(
        jo.fit("y ~ x + I(x ** 2)", data, weights="n", nonparallel=True), {"x": (-np.inf, np.inf)}
    )
    assert (report.valid, report.min_gap) == (False, -np.inf)


def test_an_interval_of_a_numeric_factor_holds_every_level_in_it():
    fit = jo.fit("y ~ C(w) + x", simulated(5), nonparallel=True)
    assert jo.check_validity(fit, {"w": (1, 3), "x": 0}).safe_ranges["w"] == [1, 2, 3]
    assert jo.check_validity(fit, {"w": [1, 3], "x": 0}).safe_ranges["w"] == [1, 3]


def test_a_shared_spline_must_reach_across_the_domain():
    with pytest.raises(jo.DataError, match=r"defined for z from 1\.\d+ to 2\.\d+, not at 0"):
        jo.fit("y ~ bs(z, df=4) + x", simulated(5), nonparallel="x", valid_on={"z": (0, 2)})
