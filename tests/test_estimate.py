"""`estimate` under JAX's transformations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from samples import LN2, LN3, MODELS, A, B, C, counts, simulated
from scipy import special, stats

import jaxordinal as jo

pytestmark = pytest.mark.usefixtures("x64", "strict_dtypes")


def arrays(table):
    frame = counts(table)
    return frame[["x"]].to_numpy(copy=True), frame.y.to_numpy(), 3, frame.n.to_numpy(float)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-5)])
def test_exact_answers_in_the_dtype_of_the_input(dtype, tolerance):
    x, y, k, w = arrays(A)
    fit = jo.estimate(x.astype(dtype), y, k, w.astype(dtype))
    assert fit.converged
    assert fit.valid
    assert fit.slopes.dtype == fit.thresholds.dtype == fit.loglik.dtype == dtype
    assert_allclose(np.append(fit.thresholds, fit.slopes), [-LN3, LN3, LN3], atol=tolerance)
    assert float(fit.loglik) == pytest.approx(-79.322767, rel=1e-6)


def test_half_precision_is_widened_and_an_empty_batch_is_empty():
    x, y, k, w = arrays(A)
    assert_allclose(jo.estimate(jnp.asarray(x, jnp.bfloat16), y, k, w.astype(int)).slopes, LN3, rtol=1e-5)
    assert jax.vmap(lambda w: jo.estimate(x, y, k, w))(np.ones((0, 6))).slopes.shape == (0, 1)


def test_cutpoint_specific_slopes():
    assert_allclose(jo.estimate(*arrays(B), nonparallel=True).slopes, [[-LN2, LN2]])


@pytest.mark.parametrize(
    "options", [{"link": "probit", "thresholds": "equidistant"}, {"family": "adjacent", "penalty": jo.Ridge(3, 20)}]
)
def test_agrees_with_fit(options):
    data = simulated(1, n=9001)
    expected = jo.fit("y ~ x + z", data, nonparallel="z", weights="w", offset="shift", **options)
    x = data[["x", "z"]].to_numpy()
    fit = jo.estimate(
        x, data.y.to_numpy(), 4, data.w.to_numpy(), offset=data["shift"].to_numpy(), nonparallel=[1], **options
    )
    assert_allclose(np.append(fit.thresholds, fit.slopes), expected.params.iloc[[0, 1, 2, 3, 3, 3, 4, 5, 6]], atol=1e-8)
    assert float(fit.loglik) == pytest.approx(expected.loglik)


def test_a_failing_member_of_a_batch_leaves_the_others_right():
    x, y, k, w = arrays(A)
    weights = np.array([w, [5, 5, 5, 0, 0, 10], [5, 0, 0, 4, 0, 0], -w, w, w, w, 2 * w])
    xs, ys = np.tile(x, (8, 1, 1)), np.tile(y, (8, 1))
    xs[4, 0], xs[5], ys[6, 0] = np.nan, 0.1, 3
    fits = jax.jit(jax.vmap(lambda x, y, w: jo.estimate(x, y, k, w)))(xs, ys, weights)
    assert fits.converged.tolist() == [True, False, False, False, False, False, False, True]
    assert_allclose(np.asarray(fits.slopes)[[0, 7]], LN3)


def test_collinear_columns_do_not_converge():
    x, y, k, w = arrays(A)
    assert not jo.estimate(np.hstack([x, 3 * x]), y, k, w).converged


def test_an_unconstrained_fit_says_when_it_crosses():
    fit = jo.estimate(*arrays({**B, 2: (12, 0, 12)}), nonparallel=True)
    assert fit.converged
    assert not fit.valid
    assert not jo.estimate(*arrays(C), nonparallel=True).converged


def test_an_absent_row_may_hold_anything():
    x, y, k, w = arrays({**B, 9: (0, 0, 0)})
    x[-1] = np.nan
    fit = jo.estimate(x, y, k, w, nonparallel=True)
    assert fit.valid
    assert_allclose(fit.slopes, [[-LN2, LN2]])


def test_derivatives_match_finite_differences_of_refits():
    data = simulated(2, n=60)
    x, y, w = data[["x", "z"]].to_numpy(), data.y.to_numpy(), data.w.to_numpy(float)

    @jax.jit
    def outcome(change):
        moved_x, moved_w = jnp.asarray(x).at[0, 0].add(change[0]), jnp.asarray(w).at[1].add(change[1])
        fit = jo.estimate(moved_x, y, 4, moved_w, nonparallel=[1], penalty=jo.Ridge(2 + change[2], 5 + change[3]))
        return fit.slopes[0, 0] + fit.slopes[1, 2] * fit.thresholds[0] + fit.loglik

    origin = np.zeros(4)
    assert_allclose(jax.jit(jax.grad(outcome))(origin), oracle.gradient(outcome, origin), atol=1e-7)
    assert_allclose(jax.jit(jax.hessian(outcome))(origin), oracle.hessian(outcome, origin), atol=1e-5)


def test_the_influence_of_an_absent_row():
    x, y, k, w = arrays({**A, 2: (0, 0, 0)})
    slope = jax.jit(lambda w: jo.estimate(x, y, k, w).slopes[0])
    assert_allclose(
        jax.jit(jax.grad(slope))(w), [(slope(w + 1e-6 * e) - slope(w)) / 1e-6 for e in np.eye(9)], atol=1e-6
    )


def test_bad_static_arguments_are_errors():
    x, y, k, w = arrays(A)
    with pytest.raises(jo.DataError, match="one entry for each row"):
        jo.estimate(x, y[:-1], k)
    with pytest.raises(jo.DataError, match="1 columns"):
        jo.estimate(x, y, k, w, nonparallel=[1])


def test_cauchit_finds_the_higher_of_two_maxima():
    fit = jo.estimate(*arrays({-1: (14, 3, 0), 0: (3, 10, 3), 1: (0, 3, 14), 12: (5, 0, 0)}), link="cauchit")
    assert_allclose([fit.slopes[0], fit.loglik], [2.0695, -56.14504], atol=1e-4)


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_every_model_has_the_derivatives_of_its_refits(family, link):
    data = simulated(5, n=80, levels=3)
    x, y, w = data[["x", "z"]].to_numpy(), data.y.to_numpy(), data.w.to_numpy(float)
    moves = np.random.default_rng(0).normal(size=(3, 80)) / 10

    def outcome(change):
        moved = jnp.asarray(x).at[:, 0].add(change[0] * moves[0])
        options = {"family": family, "link": link, "nonparallel": [0], "penalty": jo.Ridge(1 + change[2], 2.0)}
        fit = jo.estimate(moved, y, 3, w + change[1] * moves[1], **options)
        return jnp.concatenate([fit.thresholds, fit.slopes.ravel(), fit.loglik[None]]), fit.converged

    def with_tangents(change):
        return jax.jacfwd(lambda change: (outcome(change)[0], outcome(change)), has_aux=True)(change)

    compiled = jax.jit(with_tangents)
    jacobian, (_, converged) = compiled(np.zeros(3))
    differences = [(compiled(step)[1][0] - compiled(-step)[1][0]) / 2e-5 for step in 1e-5 * np.eye(3)]
    assert converged
    assert_allclose(jacobian.T, differences, atol=1e-7)


def test_a_batch_equals_a_loop():
    data = simulated(6, n=70 * 1000)
    x, y = data[["x", "z"]].to_numpy().reshape(70, 1000, 2)[:67], data.y.to_numpy().reshape(70, 1000)[:67]
    strengths = np.linspace(0, 50, 67)

    def fit(x, y, strength):
        return jo.estimate(x, y, 4, penalty=jo.Ridge(strength))

    looped = jax.tree.map(lambda *each: np.array(each), *map(fit, x, y, strengths))
    assert looped.converged.all()
    jax.tree.map(partial(assert_allclose, atol=1e-10), jax.jit(jax.vmap(fit))(x, y, strengths), looped)
    nested = jax.vmap(jax.vmap(fit, (None, None, 0)), (0, 0, None))(x[:2], y[:2], strengths[:3])
    assert_allclose(np.diagonal(nested.slopes).T, looped.slopes[:2], atol=1e-10)


def test_a_failing_member_does_not_spoil_a_shared_gradient():
    x, y, k, w = arrays(A)
    weights = np.array([w, [5, 5, 5, 0, 0, 10], -w])

    def total(x, weights):
        fits = jax.vmap(lambda w: jo.estimate(x, y, k, w))(weights)
        return jnp.where(fits.converged, fits.slopes[:, 0] + fits.loglik, 0).sum()

    assert_allclose(jax.jit(jax.grad(total))(x, weights), jax.jit(jax.grad(total))(x, weights[:1]), atol=1e-12)


@pytest.mark.parametrize(
    ("term", "options"),
    [("(1 + x | g)", {"quadrature": 1, "link": "probit"}), ("(1 | g)", {"quadrature": 7, "family": "adjacent"})],
)
def test_groups_agree_with_fit(term, options):
    data = simulated(7, n=600, groups=30, deviation=1)
    expected = jo.fit(f"y ~ x + z + {term}", data, weights="w", **options)
    z = np.column_stack([np.ones(600), data.x]) if "x" in term else None
    given = data[["x", "z"]].to_numpy(), data.y.to_numpy(), 4, data.w.to_numpy()
    fit = jo.estimate(*given, groups=data.g.to_numpy(), num_groups=31, z=z, **options)
    assert fit.converged
    assert_allclose(np.append(fit.thresholds, fit.slopes), expected.params, atol=1e-7)
    assert_allclose(fit.random_cov, expected.random_cov["g"], atol=1e-7)
    assert_allclose(fit.modes, np.pad(expected.modes["g"], ((0, 1), (0, 0))), atol=1e-6)  # to the last step of `fit`
    assert float(fit.loglik) == pytest.approx(expected.loglik, rel=1e-12)


def test_derivatives_and_batches_with_groups():
    data = simulated(8, n=120, groups=10, deviation=1.5)
    x, y, g = data[["x"]].to_numpy(), data.y.to_numpy(), data.g.to_numpy()
    moves = np.random.default_rng(0).normal(size=(3, 120)) / 10

    def outcome(change):
        moved = {"weights": 1 + change[1] * moves[1], "offset": change[2] * moves[2]}
        penalty = jo.Ridge(1 + change[3])
        fit = jo.estimate(x + change[0] * moves[:1].T, y, 4, groups=g, num_groups=10, penalty=penalty, **moved)
        return fit.slopes[0] + fit.random_cov[0, 0] + fit.modes[3, 0] + fit.loglik, fit.converged

    steps = np.concatenate([1e-5 * np.eye(4), -1e-5 * np.eye(4), np.zeros((1, 4)), np.full((1, 4), np.nan)])
    (values, converged), gradients = jax.jit(jax.vmap(jax.value_and_grad(outcome, has_aux=True)))(steps)
    assert converged.tolist() == [True] * 9 + [False]
    assert_allclose(gradients[8], (values[:4] - values[4:8]) / 2e-5, atol=1e-7)


def test_the_marginal_likelihood_is_the_integral_and_can_be_differentiated_twice():
    data = simulated(9, n=40, groups=5, deviation=1)
    x, y, g, w = data[["x"]].to_numpy(), data.y.to_numpy(), data.g.to_numpy(), data.w.to_numpy(float)

    def marginal(at, nodes):
        return jo.marginal_log_likelihood(at[:3], at[None, 3:6], at[6], x * at[7], y, g, 5, w, quadrature=nodes)

    point = np.array([-1.0, 0, 1.2, 0.5, 0.6, 0.55, 0.9, 1])
    b = np.linspace(-8, 8, 2001)
    curves = special.expit(point[None, None, :3] - (x * point[3:6])[None] - b[:, None, None])
    log_probs = w * np.log(np.diff(curves, prepend=0, append=1)[:, np.arange(40), y])
    integrals = [np.trapezoid(np.exp(log_probs[:, g == at].sum(1)) * stats.norm.pdf(b, 0, 0.9), b) for at in range(5)]
    assert float(marginal(point, 21)) == pytest.approx(np.log(integrals).sum(), rel=1e-10)

    laplace = partial(marginal, nodes=1)
    assert float(laplace(point)) == pytest.approx(np.log(integrals).sum(), abs=0.1)
    assert_allclose(jax.jit(jax.grad(laplace))(point), oracle.gradient(laplace, point), atol=1e-6)
    assert_allclose(jax.jit(jax.hessian(laplace))(point), oracle.hessian(laplace, point), atol=1e-4)
    assert np.isnan(laplace(point + 30 * np.eye(8)[4]))  # the curves cross


def test_float32_lands_within_a_hundredth_of_an_error_at_ten_million_rows():
    """Each of a few rows stands many times, in sorted order, so the float64 answer is that of their counts."""
    data = simulated(10, n=2000).sort_values("y").astype({"x": "float32", "z": "float32"}).assign(w=5000)
    expected = jo.fit("y ~ x + z", data, weights="w")
    fit = jo.estimate(np.repeat(data[["x", "z"]].to_numpy(), 5000, 0), np.repeat(data.y.to_numpy("int8"), 5000), 4)
    assert fit.converged
    assert fit.slopes.dtype == np.float32
    assert (np.abs(np.append(fit.thresholds, fit.slopes) - expected.params) / expected.se).max() < 0.01
    assert float(fit.loglik) == pytest.approx(expected.loglik, rel=1e-6)


@pytest.mark.parametrize("options", [{"nonparallel": [0], "thresholds": "symmetric"}, {"num_groups": 3}])
def test_every_matrix_product_states_its_precision(options):
    groups = np.arange(9) % 3 if "num_groups" in options else None

    def slope(x):
        return jo.estimate(x, np.arange(9) % 4, 4, groups=groups, penalty=jo.Ridge(1.0), **options).slopes.sum()

    lines = jax.jit(jax.grad(slope)).lower(np.ones((9, 2), np.float32)).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert [line for line in products if "HIGHEST" not in line] == []


@pytest.mark.parametrize("nonparallel", [(), (0,)])
def test_the_derivative_in_a_penalty_of_zero_on_columns_that_are_nearly_collinear(nonparallel):
    data = simulated(3, n=500)
    year = 300 + 5 * data.x.to_numpy()
    x, y = np.column_stack([year, year**2]), data.y.to_numpy()

    def slopes(strength):
        return jo.estimate(x, y, 4, nonparallel=nonparallel, penalty=jo.Ridge(strength)).slopes

    # Any positive strength is fitted in other internal columns, so its derivative is an independent one.
    derivative = jax.jit(jax.jacfwd(slopes))
    assert_allclose(derivative(0.0), derivative(1e-9), rtol=1e-3)


def test_large_arrays_do_not_rest_on_their_sample():
    rng, n = np.random.default_rng(0), 300_000
    x, offset = rng.normal(size=(n, 2)).astype("float32"), 50 + rng.normal(size=n).astype("float32")
    y = np.searchsorted([-1, 0, 1], x @ [1, -0.5] + offset - 50 + rng.logistic(size=n))
    contrary = np.where(np.arange(n)[:, None] == 1, np.float32([1e9, 0]), x), np.where(np.arange(n) == 1, 0, y)
    few = (np.arange(n) % 16 != np.arange(n) // 16 * 0x9E3779B9 % 2**32 // 2**28) & (np.arange(n) < 400)
    for columns, codes, weights in ((*contrary, np.ones(n)), (x, y, few), (x, y, np.arange(n) % 34 == 3)):
        table = {"a": columns[:, 0], "b": columns[:, 1], "y": codes, "o": offset, "w": 1.0 * weights}
        expected = jo.fit("y ~ a + b", table, weights="w", offset="o")
        fit = jo.estimate(columns, codes, 4, weights.astype("float32"), offset=offset)
        assert fit.converged
        assert_allclose(fit.slopes, expected.params[3:], atol=1e-3)


def test_nothing_needs_compiling():
    x, y, k, w = arrays(A)
    data = simulated(1, n=60)
    expected = jo.fit("y ~ x", data, cluster="g")
    with jax.disable_jit(), jax.numpy_dtype_promotion("standard"):
        assert_allclose(jax.vmap(lambda w: jo.estimate(x, y, k, w).slopes)(np.array([w, 2 * w])), LN3)
        assert_allclose(jo.fit("y ~ x", data, cluster="g").se, expected.se)
