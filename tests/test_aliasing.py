"""Designs of deficient rank: empty cells and nested factors."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import LN3, simulated

import jaxordinal as jo

CELLS = {("a0", "b0"): (10, 20, 10), ("a1", "b0"): (4, 16, 20), ("a0", "b1"): (20, 16, 4)}
THREE_CELLS = pd.DataFrame(
    [(*cell, y, n) for cell, row in CELLS.items() for y, n in enumerate(row)], columns=["a", "b", "y", "n"]
)
EVERY_CELL = {"a": ["a0", "a1", "a0", "a1"], "b": ["b0", "b0", "b1", "b1"]}


@pytest.mark.parametrize("terms", ["a * b", "a / b", "a:b", "C(a, Treatment('a1')) * C(b, Treatment('b1'))"])
def test_an_empty_cell_leaves_the_others_their_fit(terms, tmp_path):
    fit = jo.fit(f"y ~ {terms}", THREE_CELLS, weights="n")
    assert (fit.loglik, fit.n_params) == (pytest.approx(-117.0567, abs=1e-4), 4)
    assert "Empty cells, with no rows: (a = a1, b = b1)." in fit.summary().notes
    fit.save(tmp_path / "fit.json")
    THREE_CELLS.to_parquet(tmp_path / "rows.parquet")
    streamed = jo.fit(f"y ~ {terms}", tmp_path / "rows.parquet", weights="n")
    for own in (fit, jo.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(streamed))):
        assert_allclose(own.predict(EVERY_CELL), [*np.array([*CELLS.values()]) / 40, [np.nan] * 3])
        assert own.predict(EVERY_CELL, kind="class").isna().tolist() == [False, False, False, True]
        assert_allclose(own.params, fit.params, atol=1e-9)
    assert jo.simulate(fit, EVERY_CELL).isna().tolist() == [False, False, False, True]


def test_what_depends_on_the_empty_cell_is_nan_or_an_error():
    fit = jo.fit("y ~ a * b", THREE_CELLS, weights="n")
    assert_allclose(fit.params, [-LN3, LN3, LN3, -LN3, np.nan])
    for table in (fit.se, fit.cov, fit.confint(), fit.confint(method="profile"), jo.bootstrap(fit, 20).draws.T):
        assert pd.DataFrame(table).isna().all(axis=1).tolist() == [False] * 4 + [True]
    effects = jo.marginal_effects(fit, "a", by="b")
    assert_allclose(effects.estimate, [-0.15, -0.1, 0.25, *[np.nan] * 3])
    assert jo.marginal_effects(fit).estimate.isna().all()
    assert fit.odds_ratios({"a": "a1"}, {"a": "a0", "b": "b0"}).odds_ratio.item() == pytest.approx(3)
    assert np.isnan(fit.odds_ratios({"a": "a1"}, {"a": "a0", "b": "b1"}).odds_ratio.item())
    assert fit.predict(EVERY_CELL, interval=0.9).isna().all(axis=1).tolist() == [False, False, False, True]
    with pytest.raises(jo.DataError, match="cannot estimate"):
        jo.contrast_test(fit, {"a[T.a1]:b[T.b1]": 1})
    with pytest.raises(jo.DataError, match="cannot predict row 3"):
        jo.scores(fit, EVERY_CELL | {"y": 0})
    # When the empty cell is the reference, no parameter means what its name says.
    assert jo.fit("y ~ C(a, Treatment('a1')) * C(b, Treatment('b1'))", THREE_CELLS, weights="n").params.isna().all()


@pytest.fixture
def holed():
    data = simulated(4, n=900).assign(site=lambda d: "s" + (d.h % 3).astype(str))
    data = data[~((data.arm == "a") & (data.site == "s0") | (data.arm == "c") & (data.site == "s1"))]
    return data.assign(cell=data.arm + data.site)


def ratio(data, small, large, **options):
    first, second = (jo.fit(f"y ~ {terms}", data, **options) for terms in (small, large))
    return 2 * (second.loglik - first.loglik), second.n_params - first.n_params


@pytest.mark.parametrize("options", [{}, {"family": "multinomial"}, {"scale": "z", "link": "probit"}])
def test_term_tests_count_real_degrees_of_freedom(holed, options):
    fit = jo.fit("y ~ x + arm * site", holed, **options)
    expected = {
        "x": ratio(holed, "cell", "x + cell", **options),
        "arm": ratio(holed, "x + site", "x + site + arm", **options),
        "arm:site": ratio(holed, "x + arm + site", "x + cell", **options),
    }
    ratios, walds = (jo.term_tests(fit, method).loc[list(expected)] for method in ("lr", "wald"))
    assert_allclose(ratios[["statistic", "df"]], list(expected.values()), atol=1e-5)
    assert walds.df.tolist() == ratios.df.tolist()
    assert_allclose(walds.statistic[1:], ratios.statistic[1:], rtol=0.1)


@pytest.mark.parametrize("terms", ["arm + cell", "cell + arm", "arm / cell"])
def test_a_factor_nested_in_another(holed, terms):
    fit, plain = jo.fit(f"y ~ x + {terms}", holed), jo.fit("y ~ x + cell", holed)
    assert (fit.loglik, fit.n_params) == (pytest.approx(plain.loglik), plain.n_params)
    assert_allclose([fit.params["x"], fit.se["x"]], [plain.params["x"], plain.se["x"]])
    assert_allclose(fit.predict(), plain.predict(), atol=1e-9)
    assert_allclose(*(jo.marginal_effects(own, "x").estimate for own in (fit, plain)), rtol=1e-6)
    assert_allclose(*(own.odds_ratios({"x": 1}, {"x": 0}) for own in (fit, plain)))
    assert jo.term_tests(fit).df.tolist()[1:] == {"+ cell": [0, 4], " + arm": [4, 0], "/ cell": [2, 4]}[terms[-6:]]
    for method in ("score", "wald", "lr", "brant"):
        found, expected = (jo.proportional_odds_test(own, method).loc["overall"] for own in (fit, plain))
        assert_allclose(found, expected, rtol=1e-5)


def test_a_contrast_within_one_outer_level_is_estimable(holed):
    fit, plain = jo.fit("y ~ arm + cell", holed), jo.fit("y ~ cell", holed)
    contrast = {"cell[T.bs2]": 1, "cell[T.bs0]": -1}
    assert fit.params[list(contrast)].isna().all()
    assert_allclose(jo.contrast_test(fit, contrast), jo.contrast_test(plain, contrast))


def test_validity_is_not_claimed_for_an_empty_cell(holed):
    fit = jo.fit("y ~ x + arm * site", holed, nonparallel=["arm", "site", "arm:site"])
    plain = jo.fit("y ~ x + cell", holed, nonparallel="cell")
    assert fit.loglik == pytest.approx(plain.loglik)
    with pytest.raises(jo.DataError, match="leave the gaps undetermined"):
        jo.check_validity(fit)
    assert jo.check_validity(fit, holed).min_gap == pytest.approx(jo.check_validity(plain).min_gap)
    assert jo.check_validity(fit, {"arm": ["b"]}).proven
    assert jo.check_validity(jo.fit("y ~ x + arm * site", holed, nonparallel="x")).proven


def test_aliasing_in_scale_terms_numbers_by_factors_and_mixed_models(holed):
    holed = holed.assign(arm=holed.arm.map({"a": "c", "b": "a", "c": "b"}), z=holed.z.where(holed.arm != "b", 2))
    assert jo.fit("y ~ x", holed, scale="arm * site").loglik == pytest.approx(
        jo.fit("y ~ x", holed, scale="cell").loglik
    )
    slopes = jo.fit("y ~ arm * z", holed)
    assert slopes.predict({"arm": ["a", "a", "b"], "z": [2, 2.5, 2.5]}).isna().all(axis=1).tolist() == [
        False,
        True,
        False,
    ]
    assert jo.marginal_effects(slopes, "z", by="arm").estimate.isna().tolist() == [True] * 4 + [False] * 8
    mixed, plain = (jo.fit(f"y ~ {terms} + (1 | g)", holed, quadrature=1) for terms in ("arm * site", "cell"))
    assert mixed.loglik == pytest.approx(plain.loglik)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("size + arm", "'size' is a linear combination of 'arm"),
        ("arm + size", "'size' is a linear combination of 'arm"),
        ("arm * site + x + bs(x, df=4)", "'x' is a linear combination of"),
        ("cr(x, df=4)", "constraints='center'"),
    ],
)
def test_dependence_that_a_formula_can_avoid_is_still_an_error(holed, terms, message):
    with pytest.raises(jo.DataError, match=message):
        jo.fit(f"y ~ {terms}", holed.assign(size=holed.arm.map({"a": 1.0, "b": 2.5, "c": 7.0})))
