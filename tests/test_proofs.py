"""Proofs for functions: every bound against the function itself, and every verdict against a search."""

import os
from functools import partial
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import jaxordinal as jo
from jaxordinal.validity.bounds import elementwise
from jaxordinal.validity.bounds.cells import CellBounds
from jaxordinal.validity.sweep import skipping

TRIALS = int(os.environ.get("FUZZ", 150)) // 15
MATRIX = np.array([[0.3, -1.2, 0.8], [1.1, 0.4, -0.6], [-0.5, 0.9, 0.2]])
pytestmark = pytest.mark.usefixtures("x64")

FUNCTIONS = {
    "products": lambda x: x * x[::-1] * x.prod() - x @ MATRIX + jnp.outer(x, x) @ x / (2 + x**2),
    "powers": lambda x: x**3 + abs(x) ** 1.5 - jnp.sqrt(1 + x**2) + (4 + x) ** x[0] + jax.lax.rsqrt(4 + x),
    "exponentials": lambda x: jnp.exp(x) - jnp.log(3.5 + x) + jnp.log1p(x**2) * jnp.expm1(-x) + jnp.sin(3 * x),
    "activations": lambda x: jax.nn.gelu(x, False) - jax.nn.silu(2 * x) + jax.nn.elu(x) - jax.nn.leaky_relu(x),
    "extremes": lambda x: jnp.maximum(x, x[1]) - jnp.clip(x, -1, 0.5) + x.max() * jax.lax.cummin(x) + jax.nn.softmax(x),
    "choices": lambda x: jnp.where((x > 0.2) & ~(x[0] >= 1), jnp.log(x), -x) + (1 - 2 * (x < 0)) * x + jnp.floor(x),
    "copies": lambda x: (
        jnp.cumsum(jnp.pad(x, 1)[np.array([3, 1, 2])]).at[1].add(x[0]).at[np.array([0])].set(x[2])
        + jnp.stack(jnp.split(jnp.tile(x, 2), 2)).T.sum(1)
        + jnp.convolve(x, np.array([0.5, -1]))[1:]
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bounds_hold_and_close_in(name):
    rng = np.random.default_rng(0)

    def picked(x, weights):
        return (FUNCTIONS[name](x) @ weights)[None]

    bounds = CellBounds(picked, *[jax.ShapeDtypeStruct((3,), float)] * 2)
    widths = np.repeat([1, 0.1, 1e-3, 1e-7, 0], 50)[:, None] * rng.uniform(size=(250, 3))
    lower, weights = rng.uniform(-2, 1, (250, 3)), rng.normal(size=(250, 3))
    found = bounds.examine(lower, lower + widths, weights)
    points = lower + widths * rng.uniform(-0.5, 1.5, (400, 250, 3)).clip(0, 1)
    least = np.min(jax.jit(jax.vmap(jax.vmap(picked), (0, None)))(points, weights), axis=(0, 2))
    assert (np.nan_to_num(found.bound, nan=-np.inf) <= least).all()
    assert_allclose(found.bound[150:], least[150:], atol=1e-5)
    assert_allclose(found.bound[200:], least[200:], atol=1e-9)


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        *((name, getattr(mpmath, name)) for name in ("exp", "expm1", "tanh", "erf", "erfc", "atan", "sin", "cos")),
        *((name, getattr(mpmath, name)) for name in ("sinh", "cosh", "asinh", "log", "log1p", "sqrt")),
        ("logistic", mpmath.sigmoid),
        ("exp2", lambda x: 2**x),
        ("rsqrt", lambda x: x**-0.5),
    ],
)
def test_xla_is_as_accurate_as_the_rules_assume(name, exact):
    rng = np.random.default_rng(1)
    x = np.concatenate([10 ** rng.uniform(-12, 1.3, 300), rng.uniform(0, 20, 300)])
    x = x if name in ("log", "log1p", "sqrt", "rsqrt") else np.append(x, -x)
    with mpmath.workdps(40):
        expected = np.array([float(exact(mpmath.mpf(value))) for value in x])
    assert_allclose(getattr(jax.lax, name)(x), expected, rtol=2 * elementwise._FUNCTION_UNITS * np.finfo(float).eps)


def network(activation, weights, x):
    for matrix, bias in weights[:-1]:
        x = activation(x @ matrix + bias)
    return x @ weights[-1][0] + weights[-1][1]


def random_weights(rng, sizes):
    return [(1.5 * rng.normal(size=(a, b)) / a**0.5, rng.normal(size=b) / 2) for a, b in pairwise(sizes)]


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.relu, jax.nn.sigmoid, jax.nn.softplus, jax.nn.gelu])
def test_random_networks_get_the_verdict_of_a_search(activation, compilations):
    rng, box = np.random.default_rng(2), jo.Box(-np.ones(3), np.ones(3))
    gap_at = jax.jit(jax.vmap(lambda weights, x: jnp.diff(network(activation, weights, x)).min(), (None, 0)))
    for trial in range(TRIALS):
        weights, points = random_weights(rng, [3, 12, 12, 3]), rng.uniform(-1.3, 1.3, (20_000, 3)).clip(-1, 1)
        starts, objective = points[np.argsort(gap_at(weights, points))[:3]], partial(gap_at, weights)
        least = min(
            optimize.minimize(lambda x: objective(x[None])[0], start, method="Nelder-Mead", bounds=[(-1, 1)] * 3).fun  # noqa: B023
            for start in starts
        )
        wanted = (-1) ** trial * 10 ** rng.uniform(-2, 0)
        weights[-1] = weights[-1][0], weights[-1][1] + (wanted - least) * np.arange(3)
        before, proof = len(compilations), jo.certify(partial(network, activation, weights), box)
        assert trial == 0 or len(compilations) == before
        assert proof.proven
        assert proof.lower_bound <= wanted + 1e-12
        assert proof.min_gap == pytest.approx(gap_at(weights, proof.worst_point[None]).item(), abs=1e-12)
        assert bool(proof) == (proof.min_gap >= 0) == (proof.lower_bound >= 0)
        assert (abs(proof.worst_point) <= 1).all()


@pytest.mark.parametrize("width", [1, 3])
def test_a_dip_a_millionth_of_the_box_wide(width):
    rng, box = np.random.default_rng(3), jo.Box(np.zeros(width), np.ones(width))
    for depth in rng.choice([0.98, 1.02], TRIALS):
        centre = rng.uniform(size=width)
        for dip in (lambda d: jnp.exp(-(d**2).sum()), lambda d: jax.nn.relu(1 - abs(d).sum())):
            proof = jo.certify(lambda x: jnp.array([0, 1 - depth * dip(2e6 * (x - centre))]), box)  # noqa: B023
            assert (proof.valid, proof.proven) == (depth < 1, True)


def test_a_tolerance_brackets_the_smallest_gap():
    proof = jo.certify(lambda x: jnp.array([0, 5, 6 + x[0] * jnp.log(x[0])]), jo.Box([0.01], [3]), tolerance=1e-9)
    assert proof.lower_bound <= 1 - 1 / np.e <= proof.min_gap < proof.lower_bound + 1e-9
    assert (proof.pair, proof.probabilities.shape) == (1, (4,))


def test_what_is_not_proven_is_not_valid():
    touching = jo.certify(lambda x: jnp.array([0, (x @ x) - 2 * x[0] * x[1]]), jo.Box([1, 1], [2, 2.1]), max_cells=50)
    assert not touching
    assert touching.lower_bound < 0
    assert touching.proven == (touching.min_gap < 0)
    undefined = jo.certify(lambda x: jnp.array([0, 2 + jnp.tanh(jnp.sqrt(x[0]))]), jo.Box([-1e-9], [1]))
    assert (undefined.valid, undefined.proven, np.isnan(undefined.min_gap)) == (False, True, True)
    pole = jo.certify(lambda x: jnp.array([0, 1 + 1e-9 / (x[0] - 0.3)]), jo.Box([0], [1]))
    assert (pole.valid, pole.proven) == (False, True)


def test_rounding_cannot_make_a_proof():
    """In exact arithmetic the gap is 1e-17 - 2^-55, which float64 rounds to 1e-17."""
    assert not jo.certify(lambda x: jnp.array([0, (x[0] - 2.0**-55) - x[0] + 1e-17]), jo.Box([1], [1]), max_cells=9)


def test_modules_in_float32():
    with jax.enable_x64(False):
        head, box = jo.Head.init([1, 2, 3, 1], 2, nonparallel=True), jo.Box(-np.ones(2), np.ones(2))
        layers = nnx.Linear(2, 6, rngs=nnx.Rngs(0)), nnx.relu, nnx.Linear(6, 3, rngs=nnx.Rngs(1))
        for model in (eqx.nn.MLP(2, 3, 6, 1, key=jax.random.key(0)), nnx.Sequential(*layers), head.logits):
            swept = jo.sweep(model, jo.Grid(*[np.linspace(-1, 1, 400)] * 2))
            proof = jo.certify(model, box, tolerance=1e-4)
            assert proof.valid == swept.valid
            assert proof.min_gap == pytest.approx(swept.min_gap, abs=3e-3)


@pytest.mark.parametrize(
    ("function", "box", "message"),
    [
        (jnp.sort, jo.Box(np.zeros(3), 1), "'sort'"),
        (lambda x: x[(x[0] > 0).astype(int) + np.arange(2)], jo.Box(np.zeros(3), 1), "position that depends"),
        (lambda x: x.astype(int), jo.Box(np.zeros(3), 1), "to give int64"),
        (lambda x: x.at[0].apply(jnp.exp), jo.Box(np.zeros(3), 1), "a function to apply"),
        (jnp.tanh, jo.Box(0, 1), r"shape \(p,\)"),
        (jnp.tanh, jo.Box(np.zeros(3), np.inf), "finite Box"),
        (jnp.tanh, jo.Points(np.zeros((1, 3))), "on a Box"),
        (jnp.sum, jo.Box(np.zeros(3), 1), "cumulative logits"),
    ],
)
def test_refusals(function, box, message):
    with pytest.raises(jo.DataError, match=message):
        jo.certify(function, box)


def test_a_sweep_that_skips_blocks_counts_the_same(monkeypatch):
    rng = np.random.default_rng(4)
    grid = jo.Grid(np.linspace(-1, 1, 500), np.linspace(1, -1, 700), rng.permutation(np.linspace(0, 0.1, 11)))
    evaluated, scan = [], skipping.scan_share
    monkeypatch.setattr(skipping, "scan_share", lambda *given: evaluated.append(given[1].size) or scan(*given))
    for _ in range(3):
        model = jax.tree_util.Partial(partial(network, jnp.tanh), random_weights(rng, [3, 6, 3]))
        plain = jo.sweep(model, grid, first=20)
        with monkeypatch.context() as patch:
            patch.setattr(skipping, "_WORTHWHILE", 0)
            skipped = jo.sweep(model, grid, first=20)
        assert (skipped.n_invalid, skipped.pair) == (plain.n_invalid, plain.pair)
        assert skipped.min_gap == pytest.approx(plain.min_gap, abs=1e-14)
        assert_array_equal(skipped.invalid_points, plain.invalid_points)
        assert_array_equal(skipped.worst_point, plain.worst_point)
    assert 0 < sum(evaluated) < grid.size
