import subprocess
import sys

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from samples import LINKS, MODELS

import jaxordinal as jo

pytestmark = pytest.mark.usefixtures("x64", "strict_dtypes")
DTYPES = [np.float64, np.float32]

CDF_AND_SURVIVAL = {
    "logit": (lambda t: 1 / (1 + mp.exp(-t)), lambda t: 1 / (1 + mp.exp(t))),
    "probit": (mp.ncdf, lambda t: mp.ncdf(-t)),
    "cloglog": (lambda t: -mp.expm1(-mp.exp(t)), lambda t: mp.exp(-mp.exp(t))),
    "loglog": (lambda t: mp.exp(-mp.exp(-t)), lambda t: -mp.expm1(-mp.exp(-t))),
    "cauchit": (lambda t: mp.atan2(1, -t) / mp.pi, lambda t: mp.atan2(1, t) / mp.pi),
}


def exact_log_prob(link, thresholds, y, location):
    cdf, survival = CDF_AND_SURVIVAL[link]
    low, high = (mp.mpf(float(threshold)) - location for threshold in thresholds)
    if y == 0:
        return mp.log(cdf(low)) if low < 0 else mp.log1p(-survival(low))
    if y == 2:
        return mp.log(survival(high)) if high > 0 else mp.log1p(-cdf(high))
    return mp.log(cdf(high) - cdf(low) if low < 0 else survival(low) - survival(high))


@pytest.mark.parametrize("link", LINKS)
def test_values_and_two_derivatives_match_mpmath_far_into_the_tails(link):
    far = {"logit": 800, "probit": 800, "cauchit": 2**14}.get(link, 12)
    locations = [0, 0.375, -0.375, 2.5, -2.5, 5.5, -7.5, 11, -11, far, -far]
    cases = [(t, y, at) for t in ((-1, 1), (0, 2**-20), (0, 2**-6)) for y in range(3) for at in locations]
    with mp.workdps(80):
        expected = [
            [float(d) for d in mp.diffs(lambda at, t=t, y=y: exact_log_prob(link, t, y, at), mp.mpf(at), 2)]
            for t, y, at in cases
        ]

    def value(location, thresholds, y):
        return jo.log_prob(thresholds, location, y, link=link)

    orders = jax.jit(jax.vmap(lambda *row: jnp.stack([value(*row), jax.grad(value)(*row), jax.hessian(value)(*row)])))
    thresholds, y, location = map(np.array, zip(*cases, strict=True))
    for dtype, tolerance in ((np.float64, 1e-9), (np.float32, 1e-3)):
        found = np.asarray(orders(location.astype(dtype), thresholds.astype(dtype), y))
        assert found.dtype == dtype
        # An interval's derivatives are differences of those at its ends, so they carry an absolute error.
        floor = np.where(y == 1, 100 * np.finfo(dtype).eps, 1e4 * np.finfo(dtype).tiny)[:, None]
        assert (np.abs(found - np.array(expected)) <= tolerance * np.abs(expected) + floor).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("link", "thresholds", "location", "y", "expected"),
    [
        ("logit", (-1, 1), -800, 1, -799.145413),
        ("probit", (-1, 0), -40, 2, -804.608442),
        ("probit", (-1, 1), 30, 1, -424.787420),
        ("logit", (0, 2**-20), 30, 1, -43.862943),
    ],
)
def test_known_tail_values(dtype, link, thresholds, location, y, expected):
    for at in (dtype(location), np.full(2, location, dtype)):
        found = jo.log_prob(np.array(thresholds, dtype), at, y, link=link)
        assert float(found) == pytest.approx(expected, abs=1e-6, rel=4 * float(np.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradient_does_not_vanish_when_the_model_is_very_wrong(dtype):
    assert float(jax.grad(lambda at: jo.log_prob(np.array([-1, 1], dtype), at, 1))(dtype(-800))) == pytest.approx(1)


def test_known_values_of_the_other_families():
    assert_allclose(jo.log_prob([0, 0], np.full(3, 1000.0), np.arange(3), family="adjacent"), [-2000, -1000, 0])
    assert_allclose(jo.category_probs(np.zeros(4), family="continuation"), [1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 16])


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_probabilities_and_gradients_match_the_definitions(family, link):
    rng, model = np.random.default_rng(1), {"family": family, "link": link}
    x, y, w = rng.normal(size=(40, 2)), rng.integers(4, size=40), rng.uniform(size=40)
    params = np.append([-1, 0, 1], 0.1 * rng.normal(size=6))

    def eta(params):
        return params[:3] - x @ params[3:].reshape(2, 3)

    def expected(params):
        return w @ oracle.log_probs(eta(params), y, **model)

    probs = jo.category_probs(jo.cumulative_logits(params[:3], params[3:].reshape(2, 3), x), **model)
    assert_allclose(probs, oracle.probabilities(eta(params), **model), rtol=1e-11)
    assert_allclose(probs.sum(1), 1, rtol=1e-13)
    found = jax.jit(jax.value_and_grad(lambda p: jo.log_likelihood(p[:3], p[3:].reshape(2, 3), x, y, w, **model)))(
        params
    )
    assert_allclose(found[0], expected(params), rtol=1e-12)
    assert_allclose(found[1], oracle.gradient(expected, params), atol=1e-7)


@pytest.mark.parametrize("link", LINKS)
def test_crossed_and_touching_curves_give_signed_differences(link):
    eta = np.array([1.0, -0.5, -0.5, 2.0])
    assert_allclose(jo.category_probs(eta, link=link), oracle.probabilities(eta, link=link), atol=1e-15)
    jacobian = jax.jit(jax.jacfwd(lambda eta: jo.category_probs(eta, link=link)))(eta)
    assert_allclose(jacobian.T, oracle.gradient(lambda at: oracle.probabilities(at, link=link), eta), atol=1e-9)


def test_infinite_and_nan_predictors():
    found = jo.category_probs(np.array([[-np.inf, 0, np.inf], [np.inf] * 3, [0, np.nan, 1]]))
    assert_allclose(found[:2], [[0, 0.5, 0.5, 0], [1, 0, 0, 0]])
    assert np.isnan(found[2, 1:3]).all()


@pytest.mark.parametrize("y", [[-1, 1, 3], [0.5, 1, np.nan], np.array([255, 1, 3], np.uint8), [2**32, 1, 2**32 + 1]])
def test_a_code_out_of_range_is_nan(y):
    found = jax.jit(jo.log_prob)(np.array([-1.0, 1]), np.zeros(3), np.array(y))
    assert np.isnan(found).tolist() == [True, False, True]


def test_a_row_that_crosses_anywhere_is_nan():
    location = np.array([[0, 0, 0], [0, 0, 5.0]])
    assert np.isnan(jo.log_prob([-1, 0, 1], location, [0, 0])).tolist() == [False, True]
    assert np.isnan(jo.log_prob([-1, 1, 0], 0.0, 0))


def test_a_row_of_weight_zero_is_absent():
    x, y, w = np.array([[1], [np.nan], [2.0], [0]]), np.array([1, 1, 7, 2]), np.array([2.0, 0, 0, 0])
    value, (by_slope, by_weight) = jax.value_and_grad(jo.log_likelihood, (1, 4))(
        np.array([-1.0, 1]), np.ones(1), x, y, w
    )
    assert float(value) == pytest.approx(2 * np.log(0.5 - 1 / (1 + np.e**2)))
    assert np.isfinite(by_slope).all()
    assert float(by_weight[3]) == pytest.approx(-np.log(1 + np.e))


@pytest.mark.parametrize(
    "call",
    [
        lambda: jo.log_prob(np.arange(3.0), np.zeros((5, 1)), np.zeros(5, int)),
        lambda: jo.log_prob(np.arange(3.0), np.zeros(5), np.zeros((5, 1), int)),
        lambda: jo.cumulative_logits(np.arange(3.0), np.zeros((2, 2)), np.zeros((5, 2))),
        lambda: jo.cumulative_logits(np.arange(3.0), np.zeros(2), np.zeros((5, 3))),
        lambda: jo.log_likelihood(np.arange(3.0), np.zeros(2), np.zeros((5, 2)), np.zeros(5, int), np.ones((5, 1))),
    ],
)
def test_shapes_never_broadcast_by_accident(call):
    with pytest.raises(jo.DataError, match="must have"):
        call()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"link": "probitt"}, "Did you mean 'probit'"),
        ({"family": "adjacent", "link": "probit"}, "no meaning"),
        ({"family": "multinomial"}, "shares no slope"),
    ],
)
def test_meaningless_models_are_refused(model, message):
    with pytest.raises(jo.DataError, match=message):
        jo.log_prob([0.0, 1.0], 0.0, 0, **model)


@pytest.mark.parametrize("slope_shape", [(3, 3), (3, 3, 2)])
def test_a_batch_equals_a_loop_when_every_size_is_three(slope_shape):
    rng = np.random.default_rng(2)
    thresholds, slopes = np.array([-2.0, 2]) + rng.uniform(size=(3, 2)), rng.normal(size=slope_shape) / 5
    batch = thresholds, slopes, rng.normal(size=(3, 3, 3)), rng.integers(3, size=(3, 3))
    expected = [oracle.log_probs(t - (x @ s).reshape(3, -1), y).sum() for t, s, x, y in zip(*batch, strict=True)]
    assert_allclose(jax.vmap(jo.log_likelihood)(*batch), expected)


@pytest.mark.parametrize("family", ["cumulative", "continuation", "adjacent", "multinomial"])
def test_samples_follow_the_probabilities(family):
    eta = np.array([-1.0, 0.2, 1.5])
    draws = jo.sample(jax.random.key(0), np.tile(eta, (40_000, 1)), family=family)
    assert_allclose(np.bincount(draws) / 40_000, oracle.probabilities(eta, family), atol=0.01)


def test_importing_loads_no_frame_library_and_changes_no_setting():
    code = (
        "import sys, jax; before = dict(jax.config.values); import jaxordinal as jo; jo.estimate;"
        "assert not {'pandas', 'formulaic', 'narwhals', 'matplotlib'} & set(sys.modules);"
        "assert all(jax.config.values[name] == value for name, value in before.items())"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_a_missing_location_has_no_probabilities(family, link):
    names, missing = {"family": family, "link": link}, np.full((4, 3), np.nan)
    assert np.isnan(jo.category_probs(missing, **names)).all()
    assert np.isnan(jo.log_prob(jnp.arange(3.0), missing, np.arange(4), **names)).all()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(("cuts", "n"), [(3, 50), (3, 9000), (14, 50)])
def test_levels_of_no_probability_leave_the_others_as_they_were(link, cuts, n):
    rng, kept = np.random.default_rng(0), np.array([2, *range(4, cuts + 4)])
    thresholds, location, y = np.linspace(-2, 2, cuts), rng.normal(size=n), rng.integers(cuts + 1, size=n)

    def padded(thresholds, location, y):
        spread = jnp.concatenate(
            [jnp.full(2, -jnp.inf, float), thresholds[:1], thresholds, jnp.full(1, jnp.inf, float)]
        )
        return jo.log_prob(spread, location, y, link=link)

    def by_probabilities(thresholds, location):
        return jnp.log(jo.category_probs(thresholds[None] - location[:, None], link=link)[np.arange(n), y]).sum()

    def total(thresholds, location):
        return padded(thresholds, location, kept[y]).sum()

    for derivative in (lambda f: jax.value_and_grad(f, (0, 1)), jax.hessian):
        found, expected = (jax.jit(derivative(f))(thresholds, location) for f in (total, by_probabilities))
        jax.tree.map(lambda *pair: assert_allclose(*pair, rtol=1e-8, atol=1e-9), found, expected)
    assert (padded(thresholds, np.zeros(4), np.array([0, 1, 3, cuts + 4])) == -np.inf).all()
