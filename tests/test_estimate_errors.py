"""`estimate`'s errors, scale terms, warm start and several factors, against `fit` and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import simulated
from scipy import sparse

import jaxordinal as jo

pytestmark = pytest.mark.usefixtures("x64", "strict_dtypes")


def given(data, levels=4):
    return data[["x", "z"]].to_numpy(), data.y.to_numpy(), levels, data.w.to_numpy(float)


def assert_derivatives_are_differences(outcome, count, tolerance=1e-6):
    """`outcome` gives a number, and whether its fit converged."""
    compiled = jax.jit(jax.value_and_grad(outcome, has_aux=True))
    (_, converged), gradient = compiled(np.zeros(count))
    differences = [(compiled(step)[0][0] - compiled(-step)[0][0]) / 2e-5 for step in 1e-5 * np.eye(count)]
    assert converged
    assert (np.abs(gradient) > 10 * tolerance).all()
    assert_allclose(gradient, differences, atol=tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"link": "probit", "thresholds": "equidistant"},
        {"family": "continuation", "covariance": "sandwich"},
        {"family": "adjacent", "covariance": "sandwich", "cluster": "g", "penalty": jo.Ridge(2, 5)},
    ],
    ids=str,
)
def test_errors_and_scale_terms_are_those_of_fit(options):
    data, own = simulated(1, n=700), {name: value for name, value in options.items() if name != "cluster"}
    expected = jo.fit("y ~ x + z", data, weights="w", nonparallel="x", scale="z", offset="shift", **options)
    own |= {"clusters": data.g.to_numpy(), "num_clusters": 12} if "cluster" in options else {}
    columns = {"scale": data[["z"]].to_numpy(), "offset": data["shift"].to_numpy()}
    fit = jo.estimate(*given(data), nonparallel=[0], errors=True, **columns, **own)
    assert fit.converged
    assert_allclose(fit.cov, expected.cov, rtol=1e-5, atol=1e-9)
    for found, wanted in ((fit, expected.params), (fit.se, expected.se)):
        listed = np.concatenate([found.thresholds, found.slopes.ravel(), found.scale])
        assert_allclose(listed, wanted.iloc[[0, 1, 2, 3, 4, 5, 6, 6, 6, 7]], rtol=1e-5)


def test_the_errors_of_a_large_fit_and_of_a_multinomial_one():
    data = simulated(2, n=70_001)
    expected = jo.fit("y ~ x + z", data, weights="w", family="multinomial", covariance="sandwich")
    fit = jo.estimate(*given(data), family="multinomial", errors=True, covariance="sandwich")
    assert_allclose(fit.cov, expected.cov, rtol=1e-4, atol=1e-10)


def test_errors_and_scale_slopes_have_their_derivatives():
    data, moves = simulated(3, n=150), np.random.default_rng(0).normal(size=(3, 150)) / 5
    x, y, levels, w = given(data)

    def outcome(change):
        moved = x + change[0] * moves[:1].T, y, levels, w + change[1] * moves[1]
        options = {"scale": x[:, 1:] + change[2] * moves[2:].T, "clusters": data.g.to_numpy(), "num_clusters": 12}
        fit = jo.estimate(*moved, errors=True, covariance="sandwich", **options)
        return fit.scale[0] + fit.se.slopes[0] + fit.se.scale[0] + fit.cov[0, 1], fit.converged

    assert_derivatives_are_differences(outcome, 3)


@pytest.mark.parametrize("covariance", ["model", "sandwich"])
def test_the_errors_of_a_mixed_model(covariance):
    data = simulated(4, n=500, groups=40, deviation=1)
    robust = {"covariance": covariance} | ({"cluster": "g"} if covariance == "sandwich" else {})
    expected = jo.fit("y ~ x + z + (1 | g)", data, quadrature=5, **robust)
    options = {"groups": data.g.to_numpy(), "num_groups": 40, "quadrature": 5}
    fit = jo.estimate(*given(data)[:3], errors=True, covariance=covariance, **options)
    assert_allclose(fit.cov, expected.cov, rtol=1e-4, atol=1e-7)


def test_several_factors_are_those_of_fit_and_have_derivatives():
    data, move = simulated(5, n=300, deviation=1), np.random.default_rng(0).normal(size=300) / 5
    expected = jo.fit("y ~ x + z + (1 | h) + (1 | g)", data, quadrature=1)
    x, y, levels, _ = given(data)

    def outcome(change):
        factors = {"groups": [data.h.to_numpy(), data.g.to_numpy()], "num_groups": [7, 12]}
        fit = jo.estimate(x + change * move[:, None], y, levels, **factors)
        return fit.slopes[0] + fit.random_cov[0][0, 0] + fit.modes[1][2, 0], fit

    compiled = jax.jit(jax.value_and_grad(outcome, has_aux=True))
    (_, fit), derivative = compiled(0.0)
    assert_allclose(np.append(fit.thresholds, fit.slopes), expected.params, atol=1e-6)
    for at, name in enumerate("hg"):
        assert_allclose(fit.random_cov[at], expected.random_cov[name], atol=1e-6)
        assert_allclose(fit.modes[at], expected.modes[name], atol=1e-5)
    assert_allclose(derivative, (compiled(1e-4)[0][0] - compiled(-1e-4)[0][0]) / 2e-4, atol=1e-5)


def test_a_start_saves_steps_and_a_bad_one_does_no_harm():
    x, y, levels, w = given(simulated(6))
    fit_from = jax.jit(lambda *start: jo.estimate(x, y, levels, w, nonparallel=[1], start=start))
    cold = fit_from(np.full(3, np.nan), np.zeros((2, 3)))
    warm, crossed = fit_from(cold.thresholds, cold.slopes), fit_from(-cold.thresholds, 50 * cold.slopes)
    assert warm.steps <= 2 < cold.steps
    for fit in (warm, crossed):
        assert fit.converged
        assert_allclose(fit.slopes, cold.slopes, atol=1e-8)


def test_columns_that_all_fits_share_are_not_copied():
    def fit(shared, own, y):
        return jo.estimate((shared, own), y, 4, errors=True)

    mapped = jax.jit(jax.vmap(fit, (None, 0, None)))
    shapes = [
        jax.ShapeDtypeStruct(*spec) for spec in (((100_000, 20), float), ((256, 100_000), float), ((100_000,), int))
    ]
    assert mapped.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 256 * 100_000 * 21 * 8 / 10


def test_blocks_of_columns_are_the_matrix():
    data = simulated(7)
    x, y, levels, _ = given(data)
    own = np.stack([x[:, 1], data["shift"]])
    fits = jax.vmap(lambda column: jo.estimate((x[:, :1], column), y, levels, errors=True))(own)
    for at, formula in enumerate(["y ~ x + z", "y ~ x + shift"]):
        assert_allclose(fits.se.slopes[at], jo.fit(formula, data).se[3:], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": "sandwich"}, "needs errors=True"),
        ({"errors": True, "covariance": "jackknife"}, "jo.fit"),
        ({"errors": True, "clusters": np.zeros(300, int), "num_clusters": 2}, "ignore clusters"),
        ({"scale": np.ones(300)}, r"\(n, r\)"),
        ({"start": (np.zeros(2), np.zeros(2))}, "num_categories - 1 thresholds"),
        ({"valid_on": {"x": (0, 1)}}, "jo.Box or jo.Points"),
        ({"valid_on": jo.Box(np.ones(2), np.zeros(2))}, "reversed"),
        ({"groups": [np.zeros(300, int)] * 2, "num_groups": [9000, 9000]}, "jo.fit has no such limit"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(jo.DataError, match=message):
        jo.estimate(*given(simulated(1)), **options)


def test_a_sparse_array_is_refused():
    x, y, ones = sparse.eye_array(10**5, format="csr"), np.arange(10**5) % 2, jnp.ones(10**5)
    calls = [
        lambda: jo.estimate(x, y, 2),
        lambda: jo.cumulative_logits([0.0], ones, x),
        lambda: jo.log_likelihood([0.0], ones, x, y),
        lambda: jo.marginal_log_likelihood([0.0], ones, 1.0, x, y, y, 2),
        lambda: jo.Head.init([1, 1], 10**5).loss(x, y, ones),
        lambda: jo.certify([0.0], ones, jo.Points(x)),
    ]
    for call in calls:
        with pytest.raises(jo.DataError, match="is a sparse csr_array"):
            call()
