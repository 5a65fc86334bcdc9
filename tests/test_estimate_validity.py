"""`estimate` under `valid_on`, and on rows that lack a level."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import simulated
from test_estimate_errors import assert_derivatives_are_differences, given

import jaxordinal as jo

pytestmark = pytest.mark.usefixtures("x64", "strict_dtypes")
SEEDS, INF = range(12), np.inf


def stacked_tables(**options):
    tables = [simulated(seed, **options) for seed in SEEDS]
    return tables, *(np.stack([given(table)[at] for table in tables]) for at in (0, 1, 3))


def test_constrained_optima_and_their_errors_are_those_of_fit():
    tables, x, y, w = stacked_tables(n=120)

    def fit(x, y, w, box):
        return jo.estimate(x, y, 4, w, nonparallel=True, valid_on=box, errors=True)

    mapped = jax.jit(jax.vmap(fit, (0, 0, 0, None)))
    for lower, upper in ([-6, -2], [6, 9]), ([0, 2], [0.5, 2]), ([-3, 0], [3, INF]), ([-INF, -INF], [INF, 4]):
        box = jo.Box(np.array(lower, float), np.array(upper, float))
        fits, domain = mapped(x, y, w, box), dict(zip("xz", zip(lower, upper, strict=True), strict=True))
        assert fits.converged.all()
        assert fits.valid.all()
        assert jax.vmap(jo.certify, (0, 0, None))(fits.thresholds, fits.slopes, box).valid.all()
        for at, table in enumerate(tables):
            expected = jo.fit("y ~ x + z", table, weights="w", nonparallel=True, valid_on=domain)
            assert_allclose(np.append(fits.thresholds[at], fits.slopes[at]), expected.params, atol=1e-6)
            assert_allclose(np.append(fits.se.thresholds[at], fits.se.slopes[at]), expected.se, rtol=1e-4)


def test_points_in_float32_with_a_shared_column_and_a_scale():
    tables, x, y, _ = stacked_tables(n=200)
    points = np.array([[-9, 0], [12, 0]], np.float32)

    def fit(x, y):
        return jo.estimate(x, y, 4, nonparallel=[0], scale=x[:, 1:] - 2, valid_on=jo.Points(points), link="probit")

    fits = jax.jit(jax.vmap(fit))(x.astype(np.float32), y)
    assert fits.converged.all()
    for at, table in enumerate(tables):
        options = {"nonparallel": "x", "scale": "I(z - 2)", "link": "probit"}
        expected = jo.fit("y ~ x + z", table, valid_on=pd.DataFrame(points, columns=["x", "z"]), **options)
        assert_allclose(fits.slopes[at, 0], expected.params[3:6], atol=2e-3)
        assert (jo.category_probs(jo.cumulative_logits(fits.thresholds[at], fits.slopes[at], points)) >= 0).all()


def test_derivatives_pass_through_constraints_that_bind():
    x, y, levels, w = given(simulated(3, n=120))
    moves = np.random.default_rng(0).normal(size=(2, 120)) / 5

    def outcome(change):
        box = jo.Box(jnp.array([-20.0, -9]) + change[2], jnp.array([20.0, 30]) + 2 * change[2])
        moved = x + change[0] * moves[:1].T, y, levels, w + change[1] * moves[1]
        fit = jo.estimate(*moved, nonparallel=True, valid_on=box, errors=True, penalty=jo.Ridge(1 + change[3]))
        binds = jo.certify(fit.thresholds, fit.slopes, box).min_gap < 1e-9
        return fit.slopes[0, 1] + fit.thresholds[2] + fit.loglik + fit.se.slopes[1, 0], fit.converged & binds

    assert_derivatives_are_differences(outcome, 4)


@pytest.mark.parametrize(
    ("options", "lacking"),
    [
        ({}, [[0], [2], [4], [0, 1, 4], [1, 2]]),
        ({"nonparallel": True, "link": "cloglog", "valid_on": jo.Points(np.array([[0.0, 2]]))}, [[0], [2], [3, 4]]),
        ({"family": "continuation", "link": "probit"}, [[0], [2], [4], [1, 3, 4]]),
        ({"family": "adjacent"}, [[0], [3, 4]]),
        ({"family": "multinomial"}, [[2], [1, 4]]),
    ],
    ids=str,
)
def test_rows_that_lack_a_level_get_the_fit_of_the_others(options, lacking):
    data = simulated(8, n=900, levels=5)
    x, y, levels, _ = given(data, 5)
    names = {name: options[name] for name in ("family", "link") if name in options}

    def outcome(x, w):
        fit = jo.estimate(x, y, levels, w, errors=True, **options)
        return jo.log_likelihood(fit.thresholds, fit.slopes, x, y, w, **names) + fit.slopes.ravel()[0], fit

    compiled, move = jax.jit(jax.value_and_grad(outcome, has_aux=True)), np.random.default_rng(0).normal(size=x.shape)
    for absent in lacking:
        w = 1.0 * ~np.isin(y, absent)
        expected = jo.fit("y ~ x + z", data[w > 0], **options | {"valid_on": None})
        (value, fit), gradient = compiled(x, w)
        assert fit.converged
        assert fit.status == jo.Status.LACKS_LEVELS
        assert_allclose([fit.loglik, value - fit.slopes.ravel()[0]], expected.loglik)
        probs = np.asarray(jo.category_probs(jo.cumulative_logits(fit.thresholds, fit.slopes, x[w > 0]), **names))
        assert (probs[:, absent] == 0).all()
        assert_allclose(np.delete(probs, absent, 1), expected.predict(), atol=1e-7)
        errors = np.append(fit.se.thresholds, fit.se.slopes)
        assert_allclose(np.unique(errors[~np.isnan(errors)]), np.sort(expected.se), rtol=1e-5)
        difference = (compiled(x + 1e-6 * move, w)[0][0] - compiled(x - 1e-6 * move, w)[0][0]) / 2e-6
        assert_allclose((gradient * move).sum(), difference, rtol=1e-5)


def test_small_minibatches_all_fit_and_stay_valid():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 64, 2)).astype(np.float32)
    y = np.searchsorted([-4, -1, -0.9, 1, 4], 0.5 * x[..., 0] + rng.logistic(size=(200, 64)))
    box, ridge = jo.Box(np.float32(-4), np.float32(4)), jo.Ridge(1.0, 1.0)
    fits = jax.vmap(lambda x, y: jo.estimate(x, y, 6, nonparallel=True, valid_on=box, penalty=ridge))(x, y)
    lacks = np.array([len(set(codes)) < 6 for codes in y])
    assert lacks.mean() > 0.3
    assert fits.status.tolist() == np.where(lacks, jo.Status.LACKS_LEVELS, jo.Status.CONVERGED).tolist()
    assert jax.vmap(jo.certify, (0, 0, None))(fits.thresholds, fits.slopes, box).valid.all()


@pytest.mark.usefixtures("x64")
def test_the_errors_of_a_constrained_scale_model_follow_the_scale_columns_mean():
    rng = np.random.default_rng(2)
    x, scale = rng.uniform(-1, 1, (120, 2)), rng.normal(size=(120, 1)) / 2
    y = np.digitize(x @ [1, -0.5] + rng.logistic(size=120), [-1, -0.2, 0.2, 1])

    def errors(c):
        options = {"nonparallel": [1], "scale": scale + c, "valid_on": jo.Box(-6.0, 6.0), "errors": True}
        return jnp.diagonal(jo.estimate(x, y, 5, 1 + c * scale[:, 0], **options).cov)

    with_slope = jax.jit(lambda c: jax.jvp(errors, (c,), (1.0,)))
    assert_allclose(with_slope(0.0)[1], (with_slope(1e-5)[0] - with_slope(-1e-5)[0]) / 2e-5, atol=1e-6)
