"""Marginal effects, prediction intervals, the bootstrap and diagnostics."""

import itertools

import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import A, B, counts, rows, simulated
from scipy import special, stats

import jaxordinal as jo

Z = 1.959964


def test_a_saturated_model_has_binomial_errors():
    fit = jo.fit("y ~ C(x)", rows(B), scale="C(x)")
    found = fit.predict({"x": 1}, interval=0.95)
    error = np.log(found["upper"][0] / (1 - found["upper"][0]) * 1.5) * 0.24 / Z
    assert_allclose([found["estimate"][0], error], [[0.4], [0.0775]], atol=5e-5)
    effects = jo.marginal_effects(fit)
    before, after = np.array([0.25, 0.5, 0.25]), np.array([0.4, 0.2, 0.4])
    assert_allclose(effects.estimate, [0.15, -0.30, 0.15])
    assert_allclose(effects.se, np.sqrt((before * (1 - before) + after * (1 - after)) / 40), rtol=1e-5)


@pytest.mark.parametrize("kind", ["probability", "cumulative", "mean"])
def test_intervals_stay_in_range_and_aligned(kind):
    fit = jo.fit("y ~ x", rows({0: (10, 10, 10, 10), 1: (2, 9, 12, 17)}), thresholds="equidistant")
    found = fit.predict({"x": [0, 30, None, -300]}, kind=kind, interval=0.99)
    assert found.loc[2].isna().all()
    lower, estimate, upper = (found.drop(2)[part].to_numpy() for part in ("lower", "estimate", "upper"))
    assert (
        (lower >= 0)
        & (lower <= estimate + 1e-15)
        & (estimate <= upper + 1e-15)
        & (upper <= (3 if kind == "mean" else 1))
    ).all()
    assert_allclose(estimate, fit.predict({"x": [0, 30, -300]}, kind=kind))


def test_a_cumulative_interval_is_that_of_its_logit():
    fit = jo.fit("y ~ x", simulated(1, levels=40))
    found = fit.predict({"x": 0}, kind="cumulative", interval=0.95)
    assert_allclose(found["lower"].iloc[0, :-1], special.expit(fit.confint().lower[:-1]), rtol=1e-6)


@pytest.mark.parametrize("family", ["cumulative", "continuation", "adjacent", "multinomial"])
def test_effects_go_through_the_formula(family):
    data = simulated(2, levels=3)
    fit = jo.fit(
        "y ~ x * z + log(z)", data, family=family, nonparallel=True, weights="w", cluster="g", covariance="sandwich"
    )

    def average(params, z):
        design = np.column_stack([data.x, z, np.log(z), data.x * z])
        return np.average(oracle.probabilities(params[:2] - design @ params[2:].reshape(4, 2), family), 0, data.w)

    for at, z in ((None, data.z), ({"z": 2}, np.full(300, 2.0))):

        def effect(params, z=z):
            return (average(params, z + 1e-4) - average(params, z - 1e-4)) / 2e-4

        jacobian = oracle.gradient(effect, fit.params.to_numpy(), 1e-4)
        found = jo.marginal_effects(fit, "z", at=at)
        assert_allclose(found.estimate, effect(fit.params.to_numpy()), atol=1e-7)
        assert_allclose(found.se, np.sqrt(np.diag(jacobian.T @ fit.cov.to_numpy() @ jacobian)), rtol=1e-4)
        assert_allclose(found.upper - found.estimate, stats.t.ppf(0.975, 11) * np.sqrt(12 / 11) * found.se)


def test_effects_of_a_spline_stay_inside_its_range():
    data = simulated(3)
    spline, cubic = (jo.marginal_effects(jo.fit(f"y ~ {term}", data)) for term in ("bs(x, df=3)", "poly(x, 3)"))
    pd.testing.assert_frame_equal(spline, cubic, atol=1e-6)


def test_population_averaged_effects_carry_the_variance_and_its_error():
    data = simulated(4, n=240, levels=3, deviation=1.5).assign(treated=lambda d: d.x > 0)
    fit = jo.fit("y ~ treated + (1 | g)", data, quadrature=13)
    u = np.linspace(-7, 7, 141)

    def effect(p):
        probs = oracle.probabilities(p[:2] - np.array([0, p[2]])[:, None, None] - p[3] * u[:, None])
        return special.softmax(-u * u / 2) @ (probs[1] - probs[0])

    def loglik(p):
        cuts = p[:2] - data[["treated"]].to_numpy() * p[2]
        return oracle.integrated(
            lambda b: oracle.log_probs(cuts - b[..., None], data.y.to_numpy()),
            np.full((240, 1), p[3]),
            data.g.to_numpy(),
            141,
        )

    params = np.append(fit.params, fit.variance_components().estimate)
    jacobian, found = oracle.gradient(effect, params), jo.marginal_effects(fit)
    assert_allclose(found.estimate, effect(params), atol=1e-8)
    assert_allclose(
        found.se**2, np.diag(jacobian.T @ np.linalg.solve(-oracle.hessian(loglik, params), jacobian)), rtol=1e-3
    )
    assert_allclose(jo.marginal_effects(fit, random="zero").estimate, effect(params * [1, 1, 1, 0]))
    with pytest.raises(jo.DataError, match="mode as known"):
        fit.predict(interval=0.9)


@pytest.mark.parametrize("term", ["I(w >= 2)", "I(w == 2)", "w + np.floor(w / 2)", "np.sqrt(w - 1)"])
def test_a_term_without_a_derivative_is_refused(term):
    with pytest.raises(jo.DataError, match="no derivative in 'w'"):
        jo.marginal_effects(jo.fit(f"y ~ {term}", simulated(3)))


def test_effects_of_a_skewed_logarithm_and_of_an_offset():
    data = simulated(3, levels=2).assign(income=lambda d: np.exp(4 * d.x))
    fit = jo.fit("y ~ log(income)", data)
    density = fit.predict().prod(axis=1)
    assert jo.marginal_effects(fit).estimate[1] == pytest.approx((density * fit.params.iloc[1] / data.income).mean())
    free, shifted = (jo.marginal_effects(jo.fit("y ~ x", data, offset=offset)) for offset in (None, "x"))
    pd.testing.assert_frame_equal(free, shifted, atol=1e-7)


def test_effects_refuse_a_crossing():
    with pytest.raises(jo.CrossingError):
        jo.marginal_effects(jo.fit("y ~ x", rows(B), nonparallel=True), at={"x": 2})


@pytest.mark.parametrize("method", ["rows", "parametric"])
def test_the_bootstrap_recovers_known_errors(method):
    fit = jo.fit("y ~ x", counts(A).assign(n=lambda d: 10 * d.n), weights="n")
    result = jo.bootstrap(fit, 1500, method=method, seed=1)
    assert result.n_failed == 0
    assert_allclose(result.se, fit.se, rtol=0.06)
    assert_allclose(result.confint(), fit.confint(), atol=0.03)


def test_batched_replicates_equal_single_refits_and_keep_to_the_constraints():
    data = simulated(5, n=70)
    fit = jo.fit("y ~ x + z", data, nonparallel="x", scale="z")
    draws, generator, touched = jo.bootstrap(fit, 25, seed=3).draws, np.random.default_rng(3), 0
    for number in range(25):
        single = fit.update(data=data.assign(n=np.bincount(generator.integers(70, size=70), minlength=70)), weights="n")
        assert_allclose(draws.loc[number], single.params, rtol=1e-5, atol=1e-6)
        touched += "Active constraint" in str(single.summary())
    assert 0 < touched < 25


def test_the_cluster_bootstrap_sees_repeated_rows():
    data = simulated(6).reset_index().iloc[np.repeat(np.arange(300), 4)]
    fit = jo.fit("y ~ x", data, cluster="index")
    assert_allclose(jo.bootstrap(fit, 800).se, fit.se, rtol=0.1)
    with pytest.raises(jo.DataError, match="ignore the dependence"):
        jo.bootstrap(fit, method="rows")


@pytest.mark.parametrize("method", ["clusters", "parametric"])
def test_the_bootstrap_of_a_mixed_model(method):
    fit = jo.fit("y ~ z + (1 | g)", simulated(7, n=600, groups=50, deviation=1), quadrature=1)
    result = jo.bootstrap(fit, 100, method=method)
    assert_allclose(result.se.iloc[:4], fit.se, rtol=0.3)
    assert result.draws["sd(Intercept | g)"].mean() == pytest.approx(fit.variance_components().estimate[0], abs=0.06)


def test_failed_replicates_are_counted_and_kept():
    fit = jo.fit("y ~ x", rows({0: (5, 1, 5), 1: (1, 0, 10)}), family="continuation")
    with pytest.warns(jo.OrdinalWarning, match=r"200 replicates, \d+ failed.*absent"):
        result = jo.bootstrap(fit, 200)
    assert result.draws.index[result.draws.isna().any(axis=1)].tolist() == result.failures.index.tolist()
    assert set(result.failures) == {"separated", "a level of the response is absent"}


def test_residuals():
    fit = jo.fit("y ~ x", rows(A))
    assert_allclose(jo.residuals(fit).iloc[[0, 10, 30, 79]], [-0.75, 0, 0.75, 0.5], atol=1e-9)
    rng = np.random.default_rng(8)
    data = pd.DataFrame({"x": rng.normal(size=4000)})
    data["y"] = np.digitize(data.x - rng.gumbel(size=4000), [-1, 0, 1])
    fit = jo.fit("y ~ x", data, link="cloglog")
    surrogate = jo.residuals(fit, "surrogate")
    assert stats.kstest(surrogate, stats.gumbel_l.cdf).pvalue > 0.01
    assert (np.digitize(surrogate + fit.params["x"] * data.x, fit.params[:3]) == data.y).all()


def test_observed_against_fitted():
    fit = jo.fit("y ~ x", counts(B), weights="n")
    table = jo.calibration(fit, "x")
    assert table.iloc[:, :3].to_numpy().tolist() == [[0, "0|1", 40], [0, "1|2", 40], [1, "0|1", 40], [1, "1|2", 40]]
    assert_allclose([table.observed, table.fitted], [[0.25, 0.75, 0.4, 0.6], [0.325, 0.675] * 2])
    assert jo.calibration(jo.fit("y ~ x", simulated(9)), "z", bins=4).n.tolist() == [75] * 12


@pytest.mark.parametrize("options", [{}, {"cluster": "index"}, {"family": "multinomial"}])
def test_goodness_of_fit_sees_a_missing_curve(options):
    data = simulated(10, n=2000).reset_index()
    assert jo.goodness_of_fit(jo.fit("y ~ x + z + arm", data, **options)).p_value > 0.05
    assert jo.goodness_of_fit(jo.fit("y ~ np.exp(x)", data, **options)).p_value < 1e-6


def test_scores_match_their_definitions():
    fit, new = jo.fit("y ~ arm + C(h)", simulated(11, levels=6), weights="w"), simulated(12, n=80, levels=6)
    probs, y, w = fit.predict(new).to_numpy(), new.y.to_numpy(), new.w.to_numpy()
    ranked = np.square(probs.cumsum(1) - (y[:, None] <= np.arange(6))).sum(1) / 5
    mean = probs @ np.arange(6)
    low, high = np.array([pair for pair in itertools.permutations(range(80), 2) if y[pair[0]] < y[pair[1]]]).T
    concordance = np.average((1 + np.sign(mean[high] - mean[low])) / 2, weights=w[low] * w[high])
    expected = [np.average(ranked, weights=w), -np.average(np.log(probs[np.arange(80), y]), weights=w), concordance]
    assert_allclose(jo.scores(fit, new), expected)
    assert jo.scores(fit)["log"] == pytest.approx(-fit.loglik / fit.n_obs)


@pytest.mark.parametrize(("low", "high", "contrast"), [(0, 1, "1 - 0"), (1, 2, "2 - 1"), (-0.5, 0.5, "0.5 - -0.5")])
def test_a_number_with_two_values_gets_their_difference(low, high, contrast, tmp_path):
    data = rows(A).assign(x=lambda d: np.where(d.x, high, low))
    data[:40].to_parquet(tmp_path / "0.parquet")
    data[40:].to_parquet(tmp_path / "1.parquet")
    fit, streamed = jo.fit("y ~ x", data), jo.fit("y ~ x", tmp_path)
    fit.save(tmp_path / "fit.json")
    for own in (fit, streamed, jo.load(tmp_path / "fit.json")):
        effects = jo.marginal_effects(own, data=data[:1])
        assert effects.contrast.tolist() == [contrast] * 3
        assert_allclose(effects.estimate, [-0.15, -0.10, 0.25])
    for plot in (jo.plot.probabilities, jo.plot.cumulative):
        ax = plot(fit, "x")
        assert [tick.get_text() for tick in ax.get_xticklabels()] == [str(low), str(high)]
        assert {len(line.get_xdata()) for line in ax.lines} == {2}


def test_a_third_value_anywhere_makes_a_number_continuous(tmp_path):
    data = rows(A).assign(x=lambda d: d.x.where(d.index != 70, 0.5))
    data.to_parquet(tmp_path / "0.parquet")
    for source in (data, tmp_path):
        assert jo.marginal_effects(jo.fit("y ~ x", source), data=rows(A)).contrast[0] == "derivative"


def test_effects_by_several_columns():
    data = simulated(4)
    fit = jo.fit("y ~ x * arm + w", data)
    found = jo.marginal_effects(fit, "x", by=["arm", "w"]).query("arm == 'b' and w == 2")
    assert_allclose(found.estimate, jo.marginal_effects(fit, "x", data=data.query("arm == 'b' and w == 2")).estimate)
    with pytest.raises(jo.DataError, match="name of one column"):
        jo.calibration(fit, ["arm", "w"])


def test_a_derivative_of_exactly_zero_is_an_effect():
    data = simulated(1).assign(t=lambda d: d.h % 3)
    for formula, at in (("y ~ t + x:t", {"t": 0}), ("y ~ I(x ** 2)", {"x": 0})):
        assert_allclose(jo.marginal_effects(jo.fit(formula, data), "x", at=at).estimate, 0, atol=1e-12)


def test_rounding_gives_a_treatment_no_third_value():
    data = simulated(1).assign(dose=lambda d: np.array([0, 0.3, 0.1 + 0.2])[d.h % 3])
    found, expected = (jo.marginal_effects(jo.fit("y ~ dose", own)) for own in (data, data.round(9)))
    assert_allclose(found.estimate, expected.estimate)
