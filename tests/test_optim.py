"""The optimisers, on problems that have nothing to do with ordinal models and whose answers are known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from jaxordinal.optim.constrained import Cone
from jaxordinal.optim.first_order import descend
from jaxordinal.optim.implicit import AlongSolution, implicit_solution
from jaxordinal.optim.information import Band, Evaluation, Information, damped_factor, factorize
from jaxordinal.optim.loops import minimize
from jaxordinal.optim.mapping import mapped_few_at_a_time
from jaxordinal.optim.newton import NewtonStatus
from jaxordinal.optim.secant import Secant, with_secant_updates
from jaxordinal.runtime.control import repeat, when

pytestmark = pytest.mark.usefixtures("x64")


def objective(function):
    """With a warm state that counts its calls."""
    parts = jax.jit(lambda x: Evaluation(function(x), jax.grad(function)(x), Information(jax.hessian(function)(x))))
    return lambda x, calls: (parts(x), calls + 1)


def run(function, start, traced, max_steps=200):
    def search(start):
        return minimize(objective(function), start, max_steps, np.int32(0))

    return (jax.jit(search) if traced else search)(np.array(start, float))


def rosenbrock(x):
    return 1 + (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def positive_definite(rng, size):
    root = rng.normal(size=(size, 2 * size))
    return root @ root.T / size


@pytest.mark.parametrize("start", [[-1.2, 1], [0, 3], np.full(70, 2.0)], ids=["classic", "indefinite", "large"])
def test_both_loops_take_the_same_path_to_the_minimum(start):
    python, compiled = (run(rosenbrock, start, traced) for traced in (False, True))
    for minimum in (python, compiled):
        assert minimum.converged
        assert_allclose(minimum.params, 1, atol=1e-10)
        assert minimum.warm == minimum.steps
    assert abs(python.steps - compiled.steps) <= 2


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("function", "start", "max_steps", "status"),
    [
        (lambda x: (x - jnp.log(x)).sum(), [30.0], 200, NewtonStatus.CONVERGED),  # Its first step leaves the domain.
        (lambda x: (x - jnp.log(x)).sum(), [-1.0], 200, NewtonStatus.NOT_FINITE),
        (lambda x: 1 + jnp.exp(-x).sum(), [0.0], 200, NewtonStatus.STALLED),  # It flattens, but has no minimum.
        (rosenbrock, [-1.2, 1], 3, NewtonStatus.RUNNING),
    ],
)
def test_the_status_says_why_it_stopped(function, start, max_steps, status, traced):
    minimum = run(function, start, traced, max_steps)
    assert minimum.state.status == status
    if status == NewtonStatus.CONVERGED:
        assert_allclose(minimum.params, 1)


def test_a_banded_matrix_is_solved_as_the_dense_one():
    rng = np.random.default_rng(0)
    band = Band(rng.uniform(3, 4, 9), rng.uniform(-1, 1, 8), rng.normal(size=(9, 3)) / 5)
    tridiagonal = np.diag(band.diagonal) + np.diag(band.off_diagonal, 1) + np.diag(band.off_diagonal, -1)
    dense, vector = positive_definite(rng, 3) + np.eye(3), rng.normal(size=12)
    whole = np.block([[tridiagonal, band.border], [band.border.T, dense]])
    assert_allclose(factorize(Information(dense, band)).solve(vector), np.linalg.solve(whole, vector))
    on_device = jax.tree.map(jnp.asarray, Information(dense, band))
    assert_allclose(factorize(on_device).solve(jnp.asarray(vector)), np.linalg.solve(whole, vector))


def test_only_a_matrix_that_is_not_positive_definite_is_damped():
    assert damped_factor(Information(np.array([[2.0, 1], [1, 2]])))[1] == 0
    factor, damping = damped_factor(Information(np.array([[1.0, 2], [2, 1]])))
    assert damping > 1  # Its smallest eigenvalue is -1.
    assert_allclose(factor.lower @ factor.lower.T, [[1 + damping, 2], [2, 1 + damping]])


@pytest.mark.parametrize("seed", range(5))
def test_a_cone_gives_the_answer_of_non_negative_least_squares(seed):
    rng = np.random.default_rng(seed)
    matrix, target = rng.normal(size=(20, 6)), rng.normal(size=20)

    def evaluate(x, _):
        miss = matrix @ x - target
        return Evaluation(miss @ miss / 2, miss @ matrix, Information(matrix.T @ matrix)), None

    cone, expected = Cone([lambda x: np.eye(6)[:, None]]), optimize.lsq_linear(matrix, target, (0, np.inf), "bvls").x
    minimum = minimize(evaluate, np.ones(6), 50, constrain=cone)
    assert minimum.converged
    assert_allclose(minimum.params, expected, atol=1e-10)
    assert cone.active == {(0, at) for at in np.flatnonzero(expected < 1e-12)}


@pytest.mark.parametrize("size", [5, 80])
def test_secant_updates_mend_a_borrowed_hessian(size):
    rng = np.random.default_rng(size)
    matrix, target, start = positive_definite(rng, size) + np.eye(size), rng.normal(size=size), np.zeros(size)
    evaluate = with_secant_updates(lambda x, _: ((50 + x @ matrix @ x / 2 - target @ x, matrix @ x - target), None))
    minimum = minimize(evaluate, start, 60, Secant.first(None, Information(np.diag(np.diag(matrix))), start))
    assert minimum.converged
    assert_allclose(minimum.params, np.linalg.solve(matrix, target), atol=1e-6)


def test_an_optax_optimizer_returns_its_best_point():
    best, _ = descend(optax.lbfgs(), lambda x, _: jax.value_and_grad(rosenbrock)(x), jnp.array([-1.2, 1]), None)
    assert_allclose(best, 1, atol=1e-5)


def test_a_solution_has_the_derivatives_of_its_equation():
    def cube_root(a):
        found = jnp.cbrt(jax.lax.stop_gradient(a))
        return implicit_solution(lambda x, a: x**3 - a, lambda x, a, vector: vector / (3 * x**2), found, a)

    assert_allclose([jax.grad(cube_root)(8.0), jax.hessian(cube_root)(8.0)], [1 / 12, -1 / 144])


def test_derivatives_along_a_solution():
    def located(params, unknowns, _):
        (u,) = unknowns
        return lambda: ((jnp.sin(u) * params).sum(), None), lambda: (jnp.exp(u) - params**2,)

    def explicit(params):
        return (jnp.sin(2 * jnp.log(params)) * params).sum()

    params = jnp.array([0.7, 2.0])
    along = AlongSolution(located, lambda vector: (vector[0] / params**2,), params, (2 * jnp.log(params),))
    assert_allclose(along.gradient, jax.grad(explicit)(params))
    assert_allclose(along.hessian(), jax.hessian(explicit)(params), atol=1e-12)


@pytest.mark.parametrize("size", [None, 1, 4])
def test_mapped_control_flow_is_each_members_own(size):
    def collatz_steps(start):
        def step(carry):
            number, count = carry
            following = when(number % 2 == 1, lambda: 3 * number + 1, number // 2)
            return (following, count + 1), count + 1, following != 1

        return repeat(step, (start, 0 * start), traced=isinstance(start, jax.Array))[1]

    expected = [1, 7, 2, 5, 8, 16, 3, 19, 6, 14, 9]  # Of 2 to 12.
    assert [collatz_steps(start) for start in range(2, 13)] == expected
    assert jax.vmap(mapped_few_at_a_time(collatz_steps, size))(jnp.arange(2, 13)).tolist() == expected
