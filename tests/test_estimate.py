"""`estimate` under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from samples import LN2, LN3, A, B, C, counts, simulated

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
    weights = np.array([w, [5, 5, 5, 0, 0, 10], [5, 0, 5, 4, 0, 9], -w, w, w, w, 2 * w])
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
