"""The iterative solver of crossed factors against the exact one, and quadrature for several factors."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize, special, stats

import jaxordinal as jo
from jaxordinal.fitting import probes
from jaxordinal.model.tiles import Tiles
from jaxordinal.optim.conjugate import conjugate_gradients
from jaxordinal.optim.probing import traced_by_probes
from jaxordinal.sources.crossed import Costs

ROWS, USERS, ITEMS = 6000, 600, 150
TWO = "y ~ x + trait + (1 | user) + (1 | item)"


@pytest.fixture
def iterative(monkeypatch):
    """Calls a function with the iterative solver, on tables so small that the exact one would be chosen."""

    def call(function, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(Costs, "of", classmethod(lambda cls, design: cls(math.inf, design.n_rows)))
            return function(*arguments, **options)

    return call


def ratings(design, seed=0):
    rng = np.random.default_rng(seed)
    user = rng.permutation(np.arange(ROWS) % USERS)
    anywhere = rng.integers(ITEMS, size=ROWS)
    near = {"weakly connected": user % 30 * 5 + anywhere % 5, "nearly nested": user % ITEMS}.get(design, anywhere)
    item = np.where(rng.random(ROWS) < 0.01, anywhere, near)
    frame = pd.DataFrame(
        {"user": user, "item": item, "x": rng.normal(size=ROWS), "trait": rng.normal(size=ITEMS)[item]}
    )
    frame = frame.assign(genre=item % 12, week=rng.integers(3, size=ROWS))
    effects = rng.normal(size=(4, USERS))
    latent = frame.x + 0.5 * frame.trait + effects[0, user] + 0.8 * effects[1, item] + rng.logistic(size=ROWS)
    latent += 0.6 * effects[2, frame.genre] * (design == "three factors")
    latent += 0.5 * (effects[2, user] + effects[3, item]) * frame.x * (design == "slopes")
    latent += 0.8 * rng.normal(size=(USERS, 3))[user, frame.week] * (design == "nested within")
    return frame.assign(y=np.digitize(latent, [-1.5, 0, 1.5]))


DESIGNS = {
    "well mixed": TWO,
    "weakly connected": TWO,
    "nearly nested": TWO,
    "three factors": TWO + " + (1 | genre)",
    "slopes": "y ~ x + (x | user) + (x | item)",
    "nested within": "y ~ x + (1 | user / week) + (1 | item)",
}


@pytest.mark.parametrize("design", DESIGNS)
def test_iterative_fit_agrees_with_the_exact_one(design, iterative):
    frame = ratings(design)
    exact, found = jo.fit(DESIGNS[design], frame, quadrature=1), iterative(jo.fit, DESIGNS[design], frame, quadrature=1)
    assert exact.loglik_error == 0 < found.loglik_error
    assert abs(found.loglik - exact.loglik) < 4 * found.loglik_error
    # The flat parameters hold the variances too.
    ours, theirs = found._record.optimum, exact._record.optimum
    errors = np.sqrt(theirs.covariance.variances())
    assert (np.abs(ours.parameters.flat() - theirs.parameters.flat()) < 0.1 * errors).all()
    assert_allclose(np.sqrt(ours.covariance.variances()), errors, rtol=0.02)
    for name, variances in exact.mode_variances.items():
        assert (np.abs(found.modes[name] - exact.modes[name]) < 0.05 * np.sqrt(variances)).all(axis=None)
        assert np.sqrt(np.mean(np.square(found.mode_variances[name] / variances - 1).to_numpy())) < 0.05


def test_iterative_fit_is_deterministic_whatever_the_order_of_the_rows(iterative):
    frame = ratings("well mixed")
    first, again, shuffled = (
        iterative(jo.fit, TWO, table, quadrature=1) for table in (frame, frame, frame.sample(frac=1, random_state=0))
    )
    assert_array_equal(again.params, first.params)
    assert_allclose(shuffled.params, first.params, atol=1e-6)
    assert_allclose(shuffled.loglik, first.loglik, atol=1e-6)


def test_tools_work_on_an_iterative_fit(iterative, tmp_path):
    frame = ratings("well mixed")
    exact, found = jo.fit(TWO, frame, quadrature=1), iterative(jo.fit, TWO, frame, quadrature=1)
    names = ["trait", "sd(Intercept | item)"]
    assert_allclose(
        found.confint(method="profile", names=names), exact.confint(method="profile", names=names), atol=5e-3
    )
    assert_allclose(jo.term_tests(found, "lr").statistic, jo.term_tests(exact, "lr").statistic, rtol=0.01)
    tests = [jo.proportional_odds_test(fit).statistic for fit in (found, exact)]
    assert_allclose(*tests, rtol=0.02)
    assert f"+- {found.loglik_error:.2g}" in str(found.summary())
    found.save(tmp_path / "fit.json")
    assert jo.load(tmp_path / "fit.json").loglik_error == found.loglik_error
    # A file finds its rows again, whichever solver made it and whichever checks them.
    assert jo.load(tmp_path / "fit.json", frame).loglik == found.loglik
    exact.save(tmp_path / "fit.json")
    assert iterative(jo.load, tmp_path / "fit.json", frame).loglik == exact.loglik
    with pytest.raises(jo.DataError, match="not the rows"):
        iterative(jo.load, tmp_path / "fit.json", frame.assign(y=frame.y.where(frame.index > 20, 0)))


def test_compare_allows_for_the_error_of_the_log_likelihood(iterative):
    frame = ratings("weakly connected")
    small = iterative(jo.fit, TWO, frame, quadrature=1)
    fits = small, iterative(small.update, nonparallel="x")
    assert jo.compare(*fits).loglik_error.tolist() == [fit.loglik_error for fit in fits]
    table = jo.compare(
        *(jo.Fit(replace(f._record, optimum=replace(f._record.optimum, loglik_error=0.5))) for f in fits)
    )
    error, row = 2 * np.hypot(0.5, 0.5), table.loc[1]
    draws = np.random.default_rng(0)
    simulated = draws.chisquare(row.df, 10**6) + error * draws.normal(size=10**6) >= row.statistic
    assert_allclose(row.p_value, simulated.mean(), atol=2e-3)
    assert "loglik_error" not in jo.compare(jo.fit("y ~ 1", frame), jo.fit("y ~ x", frame))


def test_a_design_that_needs_too_many_probes_is_solved_exactly_or_refused(iterative, monkeypatch):
    frame = ratings("weakly connected")
    exact = jo.fit(TWO, frame, quadrature=1)
    monkeypatch.setattr(probes, "_MOST_PROBES", 8)
    with pytest.raises(jo.ConvergenceError, match="iterative one failed: 8 probes would not be enough"):
        iterative(jo.fit, TWO, frame, quadrature=1)
    monkeypatch.setattr(Costs, "favour_probes", lambda self, count: True)
    assert_allclose(jo.fit(TWO, frame, quadrature=1).loglik, exact.loglik, rtol=1e-12)


def test_factors_that_are_crossed_within_clusters_get_their_jackknife(iterative):
    frame = ratings("well mixed").assign(school=lambda d: d.user % 30, item=lambda d: d.user % 30 * 5 + d.item % 5)
    options = {"cluster": "school", "quadrature": 1}
    found = iterative(jo.fit, TWO, frame, **options)
    assert found.loglik_error > 0
    assert_allclose(found.se, jo.fit(TWO, frame, **options).se, rtol=0.02)


def test_the_options_work_iteratively(iterative):
    frame = ratings("well mixed").assign(w=lambda d: 1 + d.index % 2)
    options = {"weights": "w", "scale": "trait", "nonparallel": "x", "valid_on": {"x": (-90, 90)}, "quadrature": 1}
    options["penalty"] = jo.Ridge(2)
    exact, found = jo.fit(TWO, frame, **options), iterative(jo.fit, TWO, frame, **options)
    assert (np.abs(found.params - exact.params) < 0.1 * exact.se).all()
    assert_allclose(found.se, exact.se, rtol=0.02)
    frame["y"] = (40 * (frame.y + np.random.default_rng(0).random(ROWS))).round()
    exact, found = jo.fit(TWO, frame, quadrature=1), iterative(jo.fit, TWO, frame, quadrature=1)
    assert (np.abs(found.params - exact.params) < 0.1 * exact.se).all()
    assert_allclose(found.se, exact.se, rtol=0.02)


def test_a_variance_of_zero_is_reached_iteratively(iterative):
    frame = ratings("well mixed")
    frame = frame.sort_values("y").assign(item=np.arange(len(frame)) % ITEMS)  # Every item has the same responses.
    found = iterative(jo.fit, "y ~ (1 | user) + (1 | item)", frame, quadrature=1)
    assert found.random_cov["item"].iloc[0, 0] == 0
    assert_allclose(found.params, jo.fit("y ~ (1 | user)", frame, quadrature=1).params, atol=1e-6)


def pairs(seed, users, items, *, nested=False):
    """Two binary rows a user, whose deviation is 2. That of the items is 0.7."""
    rng, user = np.random.default_rng(seed), np.repeat(np.arange(users), 2)
    item = user % items if nested else rng.integers(items, size=len(user))
    x, of_items = rng.normal(size=len(user)), stats.zscore(rng.normal(size=items))
    latent = x + 2 * rng.normal(size=users)[user] + 0.7 * of_items[item] + rng.logistic(size=len(user))
    return pd.DataFrame({"user": user, "item": item, "x": x, "y": 1 * (latent > 0)})


@pytest.mark.parametrize("items", [200, 3000])
def test_the_default_recovers_a_deviation_from_two_binary_rows_a_group(items):
    frame, formula = pairs(1, 30_000, items), "y ~ x + (1 | user) + (1 | item)"
    fit = jo.fit(formula, frame)
    assert jo.fit(formula, frame, quadrature=1).variance_components().estimate[0] < 1.65
    assert_allclose([*fit.variance_components().estimate, fit.params["x"]], [2, 0.7, 1], rtol=0.07)


def test_nested_quadrature_is_near_the_exact_integral():
    frame = pairs(2, 600, 100, nested=True)
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    weights, sign = weights / weights.sum(), (2 * frame.y.to_numpy() - 1)[:, None, None]

    def loss(at):
        location = (at[1] * frame.x.to_numpy() - at[0])[:, None, None] + at[2] * nodes + at[3] * nodes[:, None]
        users = special.expit(sign * location).reshape(600, 2, 40, 40).prod(1) @ weights
        return -np.log(users.reshape(6, 100, 40).prod(0) @ weights).sum()

    best = optimize.minimize(loss, [0, 1, 2, 0.7], method="BFGS", jac="3-point")
    fit = jo.fit("y ~ x + (1 | item) + (1 | user)", frame)
    found, errors = [*fit.params, *fit.variance_components().estimate], np.sqrt(np.diag(best.hess_inv))
    assert (np.abs(found - best.x) < 0.25 * errors).all()
    assert abs(fit.loglik + best.fun) < abs(fit.update(quadrature=1).loglik + best.fun) / 10


@pytest.mark.parametrize("seed", range(3))
def test_tiles_multiply_as_their_matrix_does(seed, x64):
    rng = np.random.default_rng(seed)
    count = 40 * 10**seed
    lines, columns, values = rng.geometric(0.1, count), rng.integers(9, size=count), rng.normal(size=count)
    matrix, vectors, tiles = np.zeros((lines.max() + 1, 9)), rng.normal(size=(9, 3)), Tiles.of(lines, columns)
    np.add.at(matrix, (lines, columns), values)
    sums = tiles.tile_sums(tiles.arranged(values), vectors)
    assert_allclose(np.eye(len(matrix))[tiles.lines].T @ sums, matrix @ vectors, atol=1e-12)


def test_conjugate_gradients_solve_and_give_logarithms(x64):
    rng = np.random.default_rng(0)
    axes, right = stats.ortho_group.rvs(50, random_state=0), rng.normal(size=(50, 3))
    matrix = (axes * np.geomspace(1e-4, 3, 50)) @ axes.T
    right[:, 0] = axes[:, 0]  # It converges in one step, and must then stay.
    solved = conjugate_gradients(lambda x: matrix @ x, jnp.asarray(right), 1e-20 * (right**2).sum(0))
    assert_allclose(solved.solution, np.linalg.solve(matrix, right), rtol=1e-6)
    assert_allclose(solved.log_forms(), np.diag(right.T @ linalg.logm(matrix) @ right) / (right**2).sum(0), rtol=1e-7)


@pytest.mark.parametrize("rank", [0, 5, 200])
def test_probes_state_their_error(rank, x64):
    axes = stats.ortho_group.rvs(200, random_state=0)
    matrix = (axes * np.where(np.arange(200) < rank, np.linspace(0.9, -0.3, 200), 0)) @ axes.T

    def measure(vectors, weight):
        forms = (vectors * (matrix @ vectors)).sum(0)
        return weight * forms.sum(), forms

    estimate, error = traced_by_probes(measure, lambda x: matrix @ x, 200, jnp.asarray(64))
    assert abs(estimate - np.trace(matrix)) <= 3 * error + 1e-9
    assert (error < 1e-6) == (rank < 32)
