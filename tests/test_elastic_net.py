"""The lasso and its path: the conditions of optimality worked out apart, glmnet's answers, and every interface."""

import json
from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import MODELS, simulated
from scipy import optimize, sparse
from sklearn.model_selection import GroupKFold

import jaxordinal as jo
from jaxordinal.sklearn import OrdinalRegression, OrdinalRegressionCV

R = json.loads((Path(__file__).parent / "reference" / "penalties.json").read_text())


def sample(seed, n=150, p=5, levels=4):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(n, p)) + 0.6 * rng.normal(size=(n, 1))) * rng.uniform(0.5, 3, p) + rng.normal(size=p)
    latent = x[:, 0] / x[:, 0].std() - x[:, 1] / x[:, 1].std() + rng.logistic(size=n) * np.exp(0.1 * x[:, 0])
    return x, np.searchsorted(np.quantile(latent, np.arange(1, levels) / levels), latent)


def frame(x, y):
    return pd.DataFrame(x, columns=[f"x{at}" for at in range(x.shape[1])]).assign(y=y)


def gradient_of_loss(x, y, thresholds, slopes, **model):
    """In the thresholds, and in slopes (p, K - 1), from each row's differences in its own predictors."""
    eta, step = thresholds - x @ slopes, 1e-6
    moved = [[oracle.log_probs(eta + side * step * e, y, **model) for side in (-1, 1)] for e in np.eye(len(thresholds))]
    by_eta = np.array([(low - high) / (2 * step) for low, high in moved]).T
    return by_eta.sum(0), -x.T @ by_eta


def assert_optimal(x, y, params, penalty, *, varying=False, points=None, **model):
    """Some subgradient of the penalty, and some multipliers of the gaps that are closed, cancel the gradient."""
    n_cuts, (strength, ratio, p) = y.max(), (penalty.slopes, penalty.l1_ratio, x.shape[1])
    thresholds, slopes = params[:n_cuts], params[n_cuts:].reshape(p, -1)
    by_threshold, by_slope = gradient_of_loss(x, y, thresholds, slopes * np.ones(n_cuts), **model)
    gradient = np.append(by_threshold, by_slope if varying else by_slope.sum(1))
    units, count = np.diag(x.std(0) if penalty.standardize else np.ones(p)), slopes.shape[1]
    rows = np.pad(
        np.vstack([np.kron(units, np.eye(count)), np.kron(units, np.diff(np.eye(count), axis=0))]),
        ((0, 0), (n_cuts, 0)),
    )
    costs = np.repeat([strength / count, penalty.differences], [p * count, p * (count - 1)])
    entries = np.append(units @ slopes, units @ np.diff(slopes))
    gradient += costs * (ratio * np.sign(entries) + (1 - ratio) * entries) @ rows
    free = (entries == 0) & (costs > 0)
    pulls, lower, upper = (ratio * costs[:, None] * rows)[free], -np.ones(free.sum()), np.ones(free.sum())
    if points is not None:
        steps = np.diff(np.eye(n_cuts), axis=0)
        gaps = np.vstack([np.hstack([steps, -np.kron(point, steps)]) for point in points])
        assert (gaps @ params >= 0).all()
        closed = gaps[gaps @ params < 1e-8]
        pulls, lower, upper = (
            np.vstack([pulls, -closed]),
            np.pad(lower, (0, len(closed))),
            np.append(upper, np.full(len(closed), np.inf)),
        )
    if not penalty.differences and points is None:  # Each slope then has a condition of its own.
        gradient -= np.clip(gradient, -pulls.sum(0), pulls.sum(0))
    elif len(pulls):
        gradient += optimize.lsq_linear(pulls.T, -gradient, (lower, upper), "bvls").x @ pulls
    assert_allclose(gradient, 0, atol=2e-6 * len(y))


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_every_family_meets_the_conditions(family, link):
    zeros = 0
    for seed in range(4):
        (x, y), rng = sample(seed), np.random.default_rng(seed)
        penalty = jo.ElasticNet(rng.uniform(2, 12), rng.choice([1, 0.5]), standardize=bool(seed % 2))
        fit = jo.fit("y ~ .", frame(x, y), family=family, link=link, penalty=penalty)
        assert_optimal(x, y, fit.params.to_numpy(), penalty, varying=family == "multinomial", family=family, link=link)
        zeros += (fit.params == 0).sum()
    assert zeros


@pytest.mark.parametrize("seed", range(12))
def test_differences_are_tied_and_the_fit_stays_valid(seed):
    (x, y), rng = sample(seed, 100, 3), np.random.default_rng(seed)
    penalty = jo.ElasticNet(rng.choice([0, 3.0]), rng.choice([1, 0.7]), rng.choice([0.2, 1, 4]))
    box = {f"x{at}": (-25, 25) for at in range(3)} if seed % 2 else None
    fit = jo.fit("y ~ .", frame(x, y), nonparallel=True, penalty=penalty, valid_on=box)
    points = x if box is None else np.array([*product((-25, 25), repeat=3)])
    assert_optimal(x, y, fit.params.to_numpy(), penalty, varying=True, points=points)
    assert box is None or jo.check_validity(fit, box).valid


def test_a_strong_penalty_on_differences_gives_proportional_odds():
    data = frame(*sample(0))
    tied = jo.fit("y ~ .", data, nonparallel=True, penalty=jo.ElasticNet(differences=200, grouped=True))
    slopes = tied.params[3:].to_numpy().reshape(5, 3)
    assert (slopes == slopes[:, :1]).all()
    assert_allclose(slopes[:, 0], jo.fit("y ~ .", data).params[3:], atol=1e-8)


@pytest.mark.parametrize(
    ("family", "n", "p"), [("cumulative", 40, 100), ("cumulative", 150, 900), ("multinomial", 60, 400)]
)
def test_more_columns_than_rows(family, n, p):
    (x, y), penalty = sample(1, n, p), jo.ElasticNet(1.5)
    x[:, 3], x[:, 4] = x[:, 0], 2.0
    fit = jo.fit("y ~ .", frame(x, y), family=family, penalty=penalty)
    assert_optimal(x, y, fit.params.to_numpy(), penalty, varying=family == "multinomial", family=family)


def test_many_levels():
    (x, y), penalty = sample(2, 300, levels=60), jo.ElasticNet(9.0)
    assert_optimal(x, y, jo.fit("y ~ .", frame(x, y), penalty=penalty).params.to_numpy(), penalty)
    found = jo.path("y ~ .", frame(x, y), num_strengths=12)
    assert_optimal(x, y, found.params.iloc[6].to_numpy(), jo.ElasticNet(found.strengths[6]))


@pytest.mark.parametrize("extra", [0, 400])
def test_terms_enter_whole_and_exempt_ones_are_free(extra):
    data = simulated(3).join(frame(*sample(3, 300, extra + 2)).iloc[:, 2:-1])
    formula = " + ".join(["y ~ z + arm + bs(x, df=4) + C(h)", *data.columns[8:]])
    states = set()
    for strength in (40, 14, 4):
        fit = jo.fit(formula, data, penalty=jo.ElasticNet(strength, exempt="z", grouped=True))
        x, slopes = fit.design().x, fit.params[3:].to_numpy()
        gradient = gradient_of_loss(x, data.y.to_numpy(), fit.params[:3].to_numpy(), np.outer(slopes, np.ones(3)))[1]
        pulls, b = gradient.sum(1) / x.std(0), slopes * x.std(0)
        assert abs(pulls[0]) < 1e-5
        for term in np.split(np.arange(len(b)), [1, 3, 7, *range(13, len(b))])[1:]:
            cost, length = strength * np.sqrt(len(term)), np.linalg.norm(b[term])
            states.add((len(term) > 1, length > 0))
            if length:
                assert_allclose(pulls[term], -cost * b[term] / length, atol=1e-5)
            else:
                assert np.linalg.norm(pulls[term]) <= cost
    assert states >= {(True, True), (True, False)}


@pytest.mark.parametrize("answer", R["glmnet"])
def test_glmnet(answer):
    data = frame(np.array(R["x"]), np.array(R["y"]) > 1)
    for strength, expected in zip(answer["lambda"], answer["coef"], strict=True):
        penalty = jo.ElasticNet(len(data) * strength, answer["l1_ratio"], standardize=answer["standardize"])
        found = jo.fit("y ~ .", data, penalty=penalty).params.to_numpy() * np.append(-1, np.ones(8))
        assert_allclose(found, expected, atol=1e-6)
        assert ((found == 0) == (np.array(expected) == 0)).all()
    template = jo.ElasticNet(1, standardize=answer["standardize"])
    first = jo.path("y ~ .", data, answer["l1_ratio"], 2, penalty=template).strengths[0]
    assert_allclose(first, len(data) * answer["first"], rtol=1e-7)


def test_no_lasso_is_a_ridge(wine):
    options = {"nonparallel": "contact", "formula": "rating ~ temp + contact", "data": wine}
    ridge = jo.fit(**options, penalty=jo.Ridge(3, 2, exempt="temp"))
    assert_allclose(jo.fit(**options, penalty=jo.ElasticNet(3, 0, 2, exempt=["temp"])).se, ridge.se)
    assert_allclose(
        jo.fit(**options, penalty=jo.ElasticNet(3, 1e-12, 2, exempt="temp")).params, ridge.params, atol=1e-7
    )
    alone = jo.fit("rating ~ temp", wine).params
    assert_allclose(jo.fit(**options, penalty=jo.Ridge(1e12, exempt="temp")).params[alone.index], alone, atol=1e-7)


@pytest.mark.parametrize(
    ("n", "p", "ratio", "options"),
    [
        (200, 6, 1, {}),
        (200, 6, 0, {"link": "probit"}),
        (60, 500, 1, {}),
        (400, 320, 0.5, {"family": "continuation"}),
        (80, 120, 1, {"family": "multinomial"}),
    ],
)
def test_every_point_of_a_path_is_optimal(n, p, ratio, options):
    x, y = sample(4, n, p)
    found = jo.path("y ~ .", frame(x, y), ratio, 25, 0.02, **options)
    assert_allclose(found.strengths[-1], 0.02 * found.strengths[0] / (1 if ratio else 100))
    if ratio:
        assert (found.params.iloc[0, 3:] == 0).all()
        assert (found.fit(0.999 * found.strengths[0]).params[3:] != 0).any()
    for strength, params in found.params.iloc[::3].iterrows():
        varying = options.get("family") == "multinomial"
        assert_optimal(x, y, params.to_numpy(), jo.ElasticNet(strength, ratio), varying=varying, **options)
    assert_allclose(found.fit(strength).loglik, found.loglik[strength], rtol=1e-5)


def test_a_path_of_differences_stays_valid():
    (x, y), box = sample(5, 100, 3), {f"x{at}": (-25, 25) for at in range(3)}
    template = jo.ElasticNet(differences=1)
    found = jo.path("y ~ .", frame(x, y), num_strengths=15, folds=3, nonparallel=True, valid_on=box, penalty=template)
    assert not np.diff(found.params.iloc[0, 3:].to_numpy().reshape(3, 3)).any()
    for strength, params in found.params.iterrows():
        corners = np.array([*product((-25, 25), repeat=3)])
        assert_optimal(x, y, params.to_numpy(), jo.ElasticNet(differences=strength), varying=True, points=corners)
    assert np.isfinite(found.cv_scores).all()


@pytest.mark.parametrize("score", ["log", "ranked_probability"])
def test_cross_validation_is_fitting_without_each_cluster(score):
    data = simulated(6, groups=3).assign(shift=lambda rows: rows["shift"] / 2)
    options = {"weights": "w", "offset": "shift"}
    found = jo.path("y ~ x + z + arm", data, num_strengths=6, folds=3, cluster="g", score=score, **options)
    for strength, mean in found.cv_scores.iloc[1::2].items():
        total = 0
        for _, held_out in data.groupby("g"):
            rest = data.drop(held_out.index)
            fit = jo.fit(
                "y ~ x + z + arm", rest, penalty=jo.ElasticNet(strength * rest.w.sum() / data.w.sum()), **options
            )
            total += jo.scores(fit, held_out)[score] * held_out.w.sum()
        assert_allclose(mean, total / data.w.sum(), rtol=1e-6)
    assert_allclose(found.best.params, found.params.loc[found.cv_scores.idxmin()], atol=1e-6)
    assert len(jo.plot.path(found).lines) > 2
    assert jo.plot.path_scores(found).get_xscale() == "log"
    plt.close("all")


def test_folds_that_lose_a_level():
    data = frame(*sample(7, 60))
    data.loc[0, "y"] = 9
    with pytest.raises(jo.DataError, match="infinite log score"):
        jo.path("y ~ .", data, num_strengths=5, folds=4)
    assert np.isfinite(jo.path("y ~ .", data, num_strengths=5, folds=4, score="ranked_probability").cv_scores).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: jo.fit("y ~ x", d, penalty=jo.ElasticNet(-1)), "0 or more"),
        (lambda d: jo.fit("y ~ x", d, penalty=jo.ElasticNet(1, 1.5)), "from 0 to 1"),
        (lambda d: jo.fit("y ~ x", d, penalty=jo.ElasticNet(1, exempt="xx")), "not a term"),
        (lambda d: jo.fit("y ~ x + (1 | g)", d, penalty=jo.ElasticNet(1)), "random or absorbed"),
        (lambda d: jo.fit("y ~ x", d, penalty=jo.ElasticNet(1)).confint(), "same data chose"),
        (lambda d: jo.term_tests(jo.fit("y ~ x", d, penalty=jo.ElasticNet(1))), "same data chose"),
        (lambda d: jo.path("y ~ x", d, -0.1), "from 0 to 1"),
        (lambda d: jo.path("y ~ x", d, smallest=0), "between 0 and 1"),
        (lambda d: jo.path("y ~ x", d, folds=13, cluster="g"), "leaves a fold empty"),
        (lambda d: jo.path("y ~ 1", d), "no path"),
        (lambda d: jo.path("y ~ x", d, penalty=jo.Ridge(1)), "needs a jo.ElasticNet"),
        (
            lambda d: jo.estimate(d[["x"]].to_numpy(), d.y.to_numpy(), 4, penalty=jo.ElasticNet(1), errors=True),
            "no valid",
        ),
        (lambda d: OrdinalRegression(l1_ratio=2).fit(d[["x"]], d.y), "from 0 to 1"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(jo.DataError, match=message):
        call(simulated(0))


@pytest.mark.parametrize("kind", [jo.Ridge, jo.ElasticNet])
def test_exempt_columns_need_full_rank(kind):
    with pytest.raises(jo.DataError, match="'twin' is a linear combination of 'z'"):
        jo.fit("y ~ x + z + twin", simulated(0).eval("twin = 2 * z"), penalty=kind(2, exempt=["z", "twin"]))


def test_an_exempt_column_can_still_separate():
    data = simulated(0).assign(tell=lambda rows: rows.y + 0.0)
    for kind in (jo.Ridge, jo.ElasticNet):
        with pytest.raises(jo.SeparationError, match="'tell'"):
            jo.fit("y ~ x + tell", data, penalty=kind(2, exempt="tell"))


def test_a_selection_is_saved_whole_and_prints_no_errors(tmp_path):
    data, penalty = simulated(1), jo.ElasticNet(20, 0.9, 3, False, ["z"], True)
    fit = jo.fit("y ~ x + z + arm", data, nonparallel="x", cluster="g", penalty=penalty)
    assert fit.se.isna().all()
    assert [list(table) for table in fit.summary().tables.values()] == [["estimate"]] * 2
    fit.save(tmp_path / "fit")
    assert str(jo.load(tmp_path / "fit").summary()) == str(fit.summary())
    assert_allclose(jo.load(tmp_path / "fit", data).update().params, fit.params)
    assert jo.bootstrap(fit, 5).draws.notna().all(axis=None)
    assert "(" not in jo.table(fit).iloc[0, 0]


def test_streams(tmp_path):
    data, penalty = frame(*sample(8, 200, 330)), jo.ElasticNet(12)
    data.to_parquet(tmp_path / "rows.parquet")
    expected = jo.fit("y ~ .", data, penalty=penalty).params
    assert_allclose(jo.fit("y ~ .", tmp_path / "rows.parquet", penalty=penalty).params, expected, atol=1e-8)


@pytest.mark.parametrize("case", ["shared", "grouped", "valid"])
def test_estimate_agrees_and_is_differentiable_in_the_strength(x64, case):
    x, y = sample(9, 100, 3)
    box = {"valid_on": jo.Box(-25 * np.ones(3), 25 * np.ones(3)), "nonparallel": True} if case == "valid" else {}

    def estimated(strength):
        penalty = jo.ElasticNet(strength, 0.9, 0.05 * strength * bool(box), grouped=case == "grouped")
        return jo.estimate((x[:, :2], x[:, 2]), y, 4, penalty=penalty, **box)

    found, change = jax.jvp(lambda strength: estimated(strength).slopes, (6.0,), (1.0,))
    assert (found == 0).any()
    assert_allclose(change, (estimated(6.0001).slopes - estimated(5.9999).slopes) / 2e-4, atol=1e-7)
    assert abs(change).max() > 1e-3
    if case != "grouped":
        params, points = np.append(estimated(6.0).thresholds, found), np.array([*product((-25, 25), repeat=3)])
        penalty = jo.ElasticNet(6.0, 0.9, 0.3 * bool(box))
        assert_optimal(x, y, params, penalty, varying=bool(box), points=points if box else None)


def test_estimate_in_float32_over_a_batch_of_strengths():
    (x, y), strengths = sample(10, 60, 80), jnp.array([-1.0, 2, 6, 100])
    found = jax.vmap(lambda strength: jo.estimate(x, y, 4, penalty=jo.ElasticNet(strength)))(strengths)
    assert found.converged.tolist() == [False, True, True, True]
    for strength, slopes in zip(strengths[1:], found.slopes[1:], strict=True):
        expected = jo.fit("y ~ .", frame(x, y), penalty=jo.ElasticNet(float(strength))).params[3:]
        assert_allclose(slopes, expected, atol=1e-3)
        assert ((np.asarray(slopes) == 0) == (expected == 0)).all()


@pytest.mark.parametrize("width", [30, 12_000])
def test_sparse_features(width):
    rng = np.random.default_rng(0)
    x = sparse.hstack(
        [rng.random((300, 3)) < 0.3, sparse.random_array((300, width), density=6 / width, rng=rng)], "csr"
    )
    y = np.digitize(2 * x[:, :3].sum(1).ravel() + rng.logistic(size=300), [1, 2.5]).ravel()
    model = OrdinalRegression(0.8, l1_ratio=1).fit(x, y)
    pulls = gradient_of_loss(x, y, model.thresholds_, np.outer(model.coef_, np.ones(2)))[1].sum(1)
    assert (np.abs(pulls) < 0.8 + 1e-6).all()
    assert_allclose(pulls[model.coef_ != 0], -0.8 * np.sign(model.coef_[model.coef_ != 0]), atol=1e-6)
    assert (OrdinalRegressionCV(num_strengths=8, smallest=0.1, cv=3).fit(x, y).coef_[:3] > 0).all()


def test_the_cross_validating_estimator_is_the_path():
    (x, y), groups = sample(11), np.arange(150) % 3
    found = jo.path("y ~ .", frame(x, y).assign(g=groups), num_strengths=8, folds=3, cluster="g")
    for cv in (3, GroupKFold(3), [(groups != group, groups == group) for group in range(3)]):
        model = OrdinalRegressionCV(num_strengths=8, cv=cv, standardize=True).fit(x, y, groups=groups)
        assert_allclose(model.cv_scores_, found.cv_scores, rtol=1e-6)
        assert_allclose(model.predict_proba(x), found.best.predict(), atol=1e-6)
