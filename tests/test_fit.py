"""Fixed-effects fits: exact answers, identities, and the ways in which a fit can fail."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import LN2, LN3, MODELS, A, B, counts, rows, simulated
from scipy import optimize, special

import jaxordinal as jo


def test_parallel_data():
    fit = jo.fit("y ~ x", rows(A))
    assert fit.params.to_dict() == pytest.approx({"0|1": -LN3, "1|2": LN3, "x": LN3}, abs=1e-10)
    assert fit.loglik == pytest.approx(-79.322767, abs=1e-6)
    assert (fit.n_params, fit.n_obs, fit.levels) == (3, 80, [0, 1, 2])
    assert_allclose([fit.aic, fit.bic], [6 + 2 * 79.322767, 3 * np.log(80) + 2 * 79.322767])
    assert_allclose(fit.confint(0.9).loc["x"], LN3 + np.array([-1, 1]) * 1.6448536 * fit.se["x"], rtol=1e-6)


def test_nonparallel_data():
    fit = jo.fit("y ~ x", rows(B), nonparallel="x")
    assert fit.params.to_dict() == pytest.approx({"0|1": -LN3, "1|2": LN3, "x@0|1": -LN2, "x@1|2": LN2})
    assert fit.loglik == pytest.approx(-83.785638, abs=1e-6)


def test_thresholds_alone():
    fit = jo.fit("y ~ 1", rows({0: (10, 20, 10)}))
    assert_allclose([fit.params, fit.se], [[-LN3, LN3], [0.3651, 0.3651]], atol=5e-5)
    even = jo.fit("y ~ 1", rows({0: (10, 10, 10, 10)}), thresholds="equidistant")
    assert_allclose(even.params, [-LN3, 0, LN3], atol=1e-10)
    assert even.n_params == 2
    assert np.isfinite(even.se).all()


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_the_optimum_and_its_covariance_match_finite_differences(family, link):
    data, rich = simulated(3), family != "multinomial"
    options = {"nonparallel": "z", "scale": "x", "offset": "shift"} if rich else {}
    fit = jo.fit("y ~ z + x", data, family=family, link=link, weights="w", **options)
    x, z, shift = (data[[name]].to_numpy() for name in ("x", "z", "shift"))

    def loglik(p):
        eta = (p[:3] - z * p[3:6] - x * p[6] - shift) / np.exp(x * p[7]) if rich else p[:3] - z * p[3:6] - x * p[6:]
        return data.w.to_numpy() @ oracle.log_probs(eta, data.y.to_numpy(), family=family, link=link)

    params = fit.params.to_numpy()
    assert fit.loglik == pytest.approx(loglik(params), abs=1e-8)
    assert_allclose(oracle.gradient(loglik, params), 0, atol=1e-5)
    assert_allclose(np.linalg.inv(fit.cov), -oracle.hessian(loglik, params, 1e-4), rtol=1e-4, atol=1e-3)

    repeated = jo.fit("y ~ z + x", data.loc[data.index.repeat(data.w)], family=family, link=link, **options)
    assert_allclose([repeated.params, repeated.se], [fit.params, fit.se], atol=1e-7)
    assert repeated.bic == pytest.approx(fit.bic)
    predicted = fit.predict(data).to_numpy()
    assert data.w @ np.log(predicted[data.index, data.y]) == pytest.approx(fit.loglik)


@pytest.mark.parametrize("family", ["cumulative", "continuation", "adjacent", "multinomial"])
def test_two_categories_give_logistic_regression(family):
    data = simulated(4, levels=2)
    design, beta = np.column_stack([-np.ones(len(data)), data.x, data.z]), np.zeros(3)
    for _ in range(10):
        p = special.expit(design @ beta)
        information = design.T @ (design * (p * (1 - p))[:, None])
        beta += np.linalg.solve(information, design.T @ (data.y - p))
    fit = jo.fit("y ~ x + z", data, family=family)
    assert_allclose(fit.params, beta, atol=1e-9)
    assert_allclose(fit.cov, np.linalg.inv(information), atol=1e-7)


@pytest.mark.parametrize(
    ("family", "link", "mirror"),
    [
        *(("cumulative", link, link) for link in ("logit", "probit", "cauchit")),
        ("adjacent", "logit", "logit"),
        ("cumulative", "cloglog", "loglog"),
    ],
)
def test_reversing_the_levels_mirrors_the_fit(family, link, mirror):
    options = {"family": family, "nonparallel": "z", "scale": "x"}
    up = jo.fit("y ~ z + x", simulated(5), link=link, **options)
    down = jo.fit("y ~ z + x", simulated(5), link=mirror, levels=[3, 2, 1, 0], **options)
    assert_allclose(down.params, up.params.iloc[[2, 1, 0, 5, 4, 3, 6, 7]] * ([-1] * 7 + [1]), atol=1e-7)


@pytest.mark.parametrize("family", ["cumulative", "adjacent"])
def test_structured_thresholds_structure_the_slopes_too(family):
    data = simulated(6, n=900, levels=6)
    even = jo.fit("y ~ x", data, family=family, nonparallel=True, thresholds="equidistant")
    assert_allclose(np.diff(even.params.to_numpy().reshape(2, 5), 2), 0, atol=1e-12)
    mirrored = jo.fit("y ~ x", data, family=family, nonparallel=True, thresholds="symmetric")
    table = mirrored.params.to_numpy().reshape(2, 5)
    assert_allclose(np.diff(table + table[:, ::-1]), 0, atol=1e-12)
    assert (even.n_params, mirrored.n_params) == (4, 6)
    assert even.loglik < mirrored.loglik


@pytest.mark.parametrize(("factor", "origin"), [(1e9, 0), (1e-9, 0), (1, 1e6), (-3, 1e9)])
def test_units_and_origin_do_not_matter(factor, origin):
    data = rows(A).assign(x=lambda d: d.x * factor + origin)
    fit = jo.fit("y ~ x", data)
    assert fit.loglik == pytest.approx(-79.322767, abs=1e-6)
    assert fit.params["x"] * factor == pytest.approx(LN3)
    assert_allclose(fit.predict(data.tail(1)), [[0.1, 0.4, 0.5]], atol=1e-7)


def test_powers_of_a_year_fit_like_orthogonal_polynomials():
    data = simulated(7).assign(year=lambda d: 2000 + (10 * d.z).round())
    raw = jo.fit("y ~ x + year + I(year ** 2) + I(year ** 3)", data, nonparallel="x")
    orthogonal = jo.fit("y ~ x + poly(year, 3)", data, nonparallel="x")
    assert raw.loglik == pytest.approx(orthogonal.loglik, abs=1e-6)
    assert_allclose(raw.predict(), orthogonal.predict(), atol=1e-6)
    assert abs(raw.params / raw.se).iloc[-1] == pytest.approx(abs(orthogonal.params / orthogonal.se).iloc[-1], rel=1e-5)


def test_the_origin_of_a_scale_column_does_not_matter():
    data = simulated(8)
    near, far = (jo.fit("y ~ x", data.assign(z=data.z + origin), scale="z") for origin in (0, 300))
    assert far.loglik == pytest.approx(near.loglik)
    assert_allclose([far.params["scale:z"], far.se["scale:z"]], [near.params["scale:z"], near.se["scale:z"]], rtol=1e-6)
    assert_allclose(far.predict(), near.predict(), atol=1e-9)


def test_a_far_outlier_keeps_its_weight():
    data = pd.concat([counts(A).assign(n=lambda d: 1000 * d.n), counts({900: (1, 0, 0)})])
    fit = jo.fit("y ~ x", data, weights="n")
    assert_allclose([fit.params["x"], fit.loglik], [0.92670, -80234.99595], rtol=0, atol=1e-5)


@pytest.mark.parametrize("weights", [None, "n"])
def test_cauchit_finds_the_higher_of_two_maxima(weights):
    table = {-1: (14, 3, 0), 0: (3, 10, 3), 1: (0, 3, 14), 12: (5, 0, 0)}
    fit = jo.fit("y ~ x", counts(table) if weights else rows(table), link="cauchit", weights=weights)
    assert fit.params["x"] == pytest.approx(2.0695, abs=1e-4)
    assert fit.loglik == pytest.approx(-56.14504, abs=1e-5)


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.adam(0.1), optax.sgd(1e6), optax.set_to_zero()])
def test_any_optimizer_ends_at_the_same_verified_optimum(optimizer):
    assert_allclose(jo.fit("y ~ x", rows(A), optimizer=optimizer).params, [-LN3, LN3, LN3], atol=1e-9)


def test_the_optimizer_really_runs():
    assert jo.fit("y ~ x", rows(A), optimizer=optax.lbfgs(), max_steps=2).params["x"] == pytest.approx(LN3)
    with pytest.raises(jo.ConvergenceError, match="max_steps after 2 steps"):
        jo.fit("y ~ x", rows(A), optimizer=optax.set_to_zero(), max_steps=2)


def test_a_scale_that_runs_off_is_not_a_success():
    with pytest.raises(jo.OrdinalError, match="scale:x"):
        jo.fit("y ~ 1", rows({0: (10, 20, 10), 1: (0, 30, 0)}), scale="x")


def test_parameters_that_are_not_identified_are_named():
    with pytest.raises(jo.DataError, match=r"not identified: 'x@0\|1', 'x@1\|2', 'scale:x'"):
        jo.fit("y ~ x", rows(B), nonparallel="x", scale="x")


def test_a_curved_ridge_is_found_wherever_rounding_leaves_the_fit_on_it():
    rng = np.random.default_rng(0)
    for _ in range(200):
        table = counts({x: rng.integers(1, 60, 3) for x in rng.normal(size=2)})
        with pytest.raises((jo.DataError, jo.ConvergenceError), match=r"not identified|did not converge"):
            jo.fit("y ~ x", table, weights="n", nonparallel="x", scale="x")


@pytest.mark.parametrize(
    ("formula", "n", "message"),
    [
        ("y ~ x + z + arm + I(x - 2 * z)", 300, r"'I\(x - 2 \* z\)' is a linear combination of 'x', 'z', so"),
        ("y ~ x + tenth", 300, "'tenth' is constant"),
        ("y ~ x + z + shift + poly(x, 2):z + x:shift", 5, "6 columns for only 5 rows"),
    ],
)
def test_dependent_columns_are_named_and_a_ridge_fits_them(formula, n, message):
    data = simulated(9, n).assign(tenth=0.1)
    with pytest.raises(jo.DataError, match=message):
        jo.fit(formula, data)
    fit = jo.fit(formula, data, penalty=jo.Ridge(1.0))
    assert np.isfinite(fit.se).all()
    assert abs(fit.params.get("tenth", 0)) < 1e-9


def test_ridge_minimises_its_stated_objective():
    data = simulated(10)
    fit = jo.fit("y ~ z + x", data, nonparallel="z", weights="w", penalty=jo.Ridge(30, 200))
    x, z = data[["x"]].to_numpy(), data[["z"]].to_numpy()
    var_x, var_z = (np.cov(column.ravel(), fweights=data.w, ddof=0) for column in (x, z))

    def loglik(p):
        return data.w @ oracle.log_probs(p[:3] - z * p[3:6] - x * p[6], data.y.to_numpy())

    def objective(p):
        return (
            15 * (var_x * p[6] ** 2 + var_z * np.mean(p[3:6] ** 2))
            + 100 * var_z * np.sum(np.diff(p[3:6]) ** 2)
            - loglik(p)
        )

    assert_allclose(oracle.gradient(objective, fit.params.to_numpy()), 0, atol=1e-5)
    assert fit.loglik == pytest.approx(loglik(fit.params.to_numpy()), abs=1e-7)
    with pytest.raises(jo.DataError, match="no AIC"):
        fit.aic  # noqa: B018


def test_a_penalty_on_differences_shrinks_towards_proportional_odds():
    data = simulated(10)
    shrunk = jo.fit("y ~ z + x", data, nonparallel="z", penalty=jo.Ridge(differences=1e8))
    assert_allclose(shrunk.params.iloc[3:6], jo.fit("y ~ z + x", data).params["z"], atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"link": "cloglog", "scale": "z"}, {"thresholds": "equidistant"}])
def test_many_levels_match_the_definition(options):
    data = simulated(11, n=400, levels=40)
    fit = jo.fit("y ~ x", data, **options)
    x, z, params = data[["x"]].to_numpy(), data[["z"]].to_numpy(), fit.params.to_numpy()
    free = np.eye(len(params))
    if "thresholds" in options:
        free = np.column_stack([np.append(np.ones(39), 0), np.append(np.linspace(-1, 1, 39), 0), free[-1]])

    def loglik(step):
        p = params + free @ step
        return oracle.log_probs(
            (p[:39] - x * p[39]) / np.exp(z * p[40:].sum()), data.y.to_numpy(), link=options.get("link", "logit")
        ).sum()

    origin = np.zeros(free.shape[1])
    assert_allclose(oracle.gradient(loglik, origin, 1e-6), 0, atol=1e-5)
    # Richardson's extrapolation allows steps that are long enough to drown no digit in rounding.
    hessian = (4 * oracle.hessian(loglik, origin, 2e-4) - oracle.hessian(loglik, origin, 4e-4)) / 3
    assert_allclose(fit.cov, free @ np.linalg.inv(-hessian) @ free.T, atol=1e-4)
    assert_allclose(fit.se**2, np.diag(fit.cov))


def test_a_continuous_response_never_forms_a_matrix_of_levels():
    rng = np.random.default_rng(12)
    data = pd.DataFrame({"x": rng.normal(size=30_000)}).assign(y=lambda d: 2 * d.x + rng.logistic(size=len(d)))
    fit = jo.fit("y ~ x", data)  # a dense information would take 7 GB
    assert len(fit.se) == 30_000
    assert abs(fit.params["x"] - 2) < 4 * fit.se["x"] < 0.1
    new = pd.DataFrame({"x": [1.0]})
    assert_allclose(
        [fit.predict(new, kind="mean"), fit.predict(new, kind="quantile", q=0.75)], [[2], [2 + LN3]], atol=0.06
    )
    assert "9 of 29,999" in str(fit.summary())
    with pytest.raises(jo.DataError, match="30,000 levels"):
        jo.fit("y ~ x", data, nonparallel=True)


def test_large_sorted_data_with_a_rare_level_reach_the_optimum():
    data = simulated(13, n=40_000).sort_values("y", ignore_index=True)
    data["rare"] = data.index.isin([5, 15_000, 25_000, 39_000]).astype(float)
    fit = jo.fit("y ~ x + rare", data)
    x = data[["x", "rare"]].to_numpy()

    def loglik(p):
        return oracle.log_probs(p[:3] - (x @ p[3:])[:, None], data.y.to_numpy()).sum()

    assert_allclose(oracle.gradient(loglik, fit.params.to_numpy()), 0, atol=1e-4)
    assert_allclose(np.linalg.inv(fit.cov), -oracle.hessian(loglik, fit.params.to_numpy()), rtol=1e-4, atol=1e-4)


def test_wide_data_have_the_exact_information():
    rng = np.random.default_rng(14)
    x = rng.normal(size=(33_000, 130))
    y = (x[:, :5].sum(1) / 3 + rng.logistic(size=len(x)) > 0).astype(int)
    fit = jo.fit("y ~ .", pd.DataFrame(x).add_prefix("x").assign(y=y))
    design = np.column_stack([-np.ones(len(x)), x])
    p = special.expit(design @ fit.params.to_numpy())
    assert_allclose(design.T @ (y - p), 0, atol=1e-7)
    assert_allclose(np.linalg.inv(fit.cov), design.T @ (design * (p * (1 - p))[:, None]), atol=0.01)


@pytest.mark.parametrize(("formula", "sizes"), [("y ~ x + z", (40_000, 47_001)), ("y ~ x + z + arm", (200, 777))])
def test_another_row_count_compiles_nothing(formula, sizes, compilations):
    jo.fit(formula, simulated(15, sizes[0])).summary()
    compilations.clear()
    jo.fit(formula, simulated(16, sizes[1])).summary()
    assert not compilations
    jax.jit(lambda x: x + 1)(0)
    assert compilations


def test_fits_from_threads_equal_fits_in_sequence():
    def params(seed):
        return jo.fit("y ~ x + arm", simulated(seed)).params

    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(params, range(8))), [params(seed) for seed in range(8)])
    assert not jax.config.jax_enable_x64


def test_a_fit_survives_pickle_and_copy():
    fit = jo.fit("y ~ bs(x, df=4) + arm", simulated(17))
    for twin in (pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)):
        pd.testing.assert_frame_equal(twin.predict(), fit.predict())
        assert str(twin.summary()) == str(fit.summary())


def test_an_offset_is_a_slope_of_one():
    data = simulated(18)
    free = jo.fit("y ~ x + z", data)
    held = jo.fit("y ~ x", data.assign(fixed=free.params["z"] * data.z + 500), offset="fixed")
    assert_allclose(held.params, free.params.iloc[:4] + np.array([500, 500, 500, 0]), atol=1e-8)
    best = optimize.minimize_scalar(lambda b: -jo.fit("y ~ x", data.assign(o=b * data.z), offset="o").loglik)
    assert best.x == pytest.approx(free.params["z"], abs=1e-5)


@pytest.mark.parametrize("levels", [4, None])
def test_a_threshold_in_a_wide_gap_does_not_spoil_the_slope(levels):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        x = np.append(rng.normal(size=50), 25 + rng.normal(size=50))
        y = x + rng.normal(size=100)
        data = pd.DataFrame({"x": x, "y": np.digitize(y, [0, 12, 25]) if levels else y})
        fit = jo.fit("y ~ x", data, link="probit")
        # Nothing links the two clusters but the slope, so their own likelihoods add up.
        halves = (data.iloc[:50], data.iloc[50:])

        def loglik(slope, halves=halves):
            return sum(jo.fit("y ~ 1", d.assign(o=slope[0] * d.x), link="probit", offset="o").loglik for d in halves)

        slope = fit.params[["x"]].to_numpy()
        assert fit.loglik == pytest.approx(loglik(slope), abs=1e-7)
        assert fit.se["x"] ** -2 == pytest.approx(-oracle.hessian(loglik, slope).item(), rel=1e-3)


def test_a_constant_offset_beside_a_distant_scale_column():
    data = simulated(19).assign(year=lambda d: 100 + d.z, three=3.0)
    plain, shifted = (jo.fit("y ~ x", data, scale="year", offset=offset) for offset in (None, "three"))
    assert shifted.loglik == pytest.approx(plain.loglik)
    assert_allclose(shifted.predict(), plain.predict(), atol=1e-6)


def test_extreme_penalties_and_ill_conditioned_shared_columns():
    data = simulated(20).assign(year=lambda d: 2000 + (10 * d.z).round())
    formula = "y ~ x + year + I(year ** 2) + I(year ** 3)"
    shrunk = jo.fit(formula, data, nonparallel="x", penalty=jo.Ridge(differences=1e9))
    assert shrunk.loglik == pytest.approx(jo.fit(formula, data).loglik, abs=1e-5)
    assert jo.fit("y ~ x", data, penalty=jo.Ridge(1e14)).loglik == pytest.approx(300 * np.log(1 / 4))
