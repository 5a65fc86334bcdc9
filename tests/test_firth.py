"""Firth's penalty, likelihood ratios under separation, and slopes that follow scores."""

import json
from pathlib import Path

import jax
import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import MODELS, counts, separated, simulated
from scipy import optimize, stats

import jaxordinal as jo

R = json.loads((Path(__file__).parent / "reference" / "penalties.json").read_text())


def penalised_loglik(params, x, y, **model):
    def probs(params):
        n_cuts = y.max()
        return oracle.probabilities(params[:n_cuts] - x @ params[n_cuts:].reshape(x.shape[1], -1), **model)

    slopes = oracle.gradient(probs, params, 1e-4)
    information = np.einsum("ank,bnk->ab", slopes / probs(params), slopes)
    return np.log(probs(params)[np.arange(len(y)), y]).sum() + np.linalg.slogdet(information)[1] / 2


def test_known_values(wine):
    def firth(table):
        return jo.fit("y ~ x", counts(table), weights="n", penalty=jo.Firth()).params

    assert_allclose(firth({0: (5, 5, 5), 1: (0, 0, 10)}), [-0.6420, 0.6420, 3.6362], atol=5e-5)
    assert_allclose(firth({0: (5, 5), 1: (0, 10)}), [0, np.log(21)], atol=1e-6)
    assert_allclose(jo.fit("rating ~ temp + contact", wine, penalty=jo.Firth()).params[4:], [2.4008, 1.4636], atol=5e-5)


@pytest.mark.parametrize(("family", "link"), MODELS)
def test_every_family_is_at_the_penalised_maximum(family, link):
    data = simulated(0, n=40, levels=3).assign(z=lambda rows: 1.0 * ((rows.y == 2) & (rows.z > 2)))
    fit = jo.fit("y ~ x + z", data, family=family, link=link, penalty=jo.Firth())
    x, y, model = data[["x", "z"]].to_numpy(), data.y.to_numpy(), {"family": family, "link": link}
    assert_allclose(
        oracle.gradient(lambda at: penalised_loglik(at, x, y, **model), fit.params.to_numpy(), 1e-4), 0, atol=2e-5
    )
    assert_allclose(fit.loglik, np.log(fit.predict().to_numpy()[np.arange(40), y]).sum())


def test_a_step_that_one_arm_never_reaches():
    """The model is saturated. Nothing but the penalty bears on that step, and it favours even odds."""
    data = counts({0: (5, 5, 5), 1: (10, 0, 0)})
    fit = jo.fit("y ~ x", data, weights="n", family="continuation", nonparallel=True, penalty=jo.Firth())
    assert_allclose(fit.params, [-np.log(2), 0, -np.log(21), 0], atol=1e-6)


def test_it_is_finite_on_separated_tables():
    rng = np.random.default_rng(0)
    for _ in range(150):
        fit = jo.fit("y ~ .", separated(rng), penalty=jo.Firth())
        assert np.isfinite(fit.params).all()
        assert np.isfinite(fit.se).all()


@pytest.mark.parametrize("link", ["logit", "probit", "loglog", "cloglog"])
def test_a_remote_row_does_not_trap_the_fit_at_its_own_maximum(link):
    """That one, at a slope near 0, gains about log(999) from the penalty. These rows' likelihood gains far more."""
    data = simulated(1, n=300, levels=3)[["x", "y"]]
    remote = pd.concat([data, pd.DataFrame({"x": [999.0], "y": [2]})])
    found, expected = (jo.fit("y ~ x", rows, link=link, penalty=jo.Firth()) for rows in (remote, data))
    assert_allclose(found.params, expected.params, atol=1e-5)


def test_intervals_and_tests_are_those_of_the_profile(tmp_path):
    data = pd.DataFrame({"x": np.repeat([0.0, 1], [15, 10]), "y": np.repeat([0, 1, 2], [5, 5, 15])})
    fit, x, y = jo.fit("y ~ x", data, penalty=jo.Firth()), data[["x"]].to_numpy(), data.y.to_numpy()

    def deviance(slope):
        best = optimize.minimize(
            lambda cuts: -penalised_loglik(np.append(cuts, slope), x, y), [-1, 0.5], method="Nelder-Mead", tol=1e-9
        )
        return 2 * (penalised_loglik(fit.params.to_numpy(), x, y) + best.fun)

    ends = fit.confint().loc["x"]
    assert_allclose([*map(deviance, ends)], stats.chi2.ppf(0.95, 1), atol=1e-4)
    assert_allclose(jo.term_tests(fit).statistic["x"], deviance(0), atol=1e-4)
    assert_allclose(fit.odds_ratios().iloc[0, 1:], np.exp(ends))
    fit.save(tmp_path / "fit")
    loaded = jo.load(tmp_path / "fit")
    assert str(loaded.summary()) == str(fit.summary())
    assert_allclose(loaded.confint(), fit.confint())


def test_estimate_agrees_and_is_differentiable(x64):
    data = simulated(2, n=30, levels=3).assign(z=lambda rows: 1.0 * (rows.y == 2))
    fit, x, y = jo.fit("y ~ x + z", data, penalty=jo.Firth()), data[["x", "z"]].to_numpy(), data.y.to_numpy()

    def estimated(weight):  # The fourth level has no rows.
        found = jo.estimate(x, y, 4, 1 + weight * (y == 1), penalty=jo.Firth(), errors=True)
        return jax.numpy.append(found.slopes, found.se.slopes)

    found, change = jax.jvp(estimated, (0.0,), (1.0,))
    assert_allclose(found, [*fit.params[2:], *fit.se[2:]], rtol=1e-5)
    assert_allclose(change, (estimated(0.01) - estimated(-0.01)) / 0.02, atol=2e-4)


@pytest.mark.parametrize("options", [{"nonparallel": "x"}, {"scale": "x"}, {"cluster": "g"}, {"absorb": "g"}])
def test_refusals_point_to_the_ridge(options):
    with pytest.raises(jo.DataError, match=r"Firth.*jo\.Ridge"):
        jo.fit("y ~ x", simulated(0), penalty=jo.Firth(), **options)


def test_separation_points_to_it():
    with pytest.raises(jo.SeparationError, match=r"jo\.Firth"):
        jo.fit("y ~ x", counts({0: (5, 5), 1: (0, 10)}), weights="n")


def test_a_separated_alternative_is_tested_at_its_supremum(wine):
    fit = jo.fit("rating ~ temp + contact", wine)
    assert_allclose(jo.proportional_odds_test(fit, "lr").loc["temp", ["statistic", "df"]], [3.175, 3], atol=1e-4)
    # With one factor the limit is the saturated model.
    alone, table = jo.fit("rating ~ temp", wine), pd.crosstab(wine.temp, wine.rating).to_numpy()
    saturated = -table.sum(1) @ stats.entropy(table, axis=1)
    assert_allclose(jo.proportional_odds_test(alone, "lr").statistic, 2 * (saturated - alone.loglik), atol=1e-6)


@pytest.mark.parametrize(
    ("family", "answer"), [(family, a) for family in ("cumulative", "continuation") for a in R[family]]
)
def test_scores_agree_with_vgam(family, answer, x64):
    x, y = np.array(R["x"])[:, :2], np.array(R["y"])
    data = {"x1": x[:, 0], "x2": x[:, 1], "y": y}
    fit = jo.fit("y ~ x2 + x1", data, family=family, nonparallel={"x1": answer["scores"]})
    assert_allclose(fit.params.filter(like="x1"), answer["slopes"], atol=1e-6)
    assert (fit.loglik, fit.n_params) == (pytest.approx(answer["loglik"]), 7)
    found = jo.estimate(x, y, 5, family=family, nonparallel={0: answer["scores"]}, errors=True)
    assert_allclose([found.slopes[0], found.se.slopes[0]], [answer["slopes"], fit.se.filter(like="x1")], atol=1e-6)


def test_scores_work_with_every_tool(tmp_path):
    data = simulated(3, levels=5, deviation=0.5).assign(near=lambda rows: rows.x + 1e-4 * rows["shift"])
    fit = jo.fit("y ~ x + near + z + arm", data, nonparallel={"x": "linear", "arm": np.array([0, 0, 1, 1]), "z": False})
    assert_allclose(np.diff(fit.params.filter(like="x@"), 2), 0, atol=1e-8)
    ladder = jo.compare(fit.update(nonparallel=()), fit, fit.update(nonparallel=["x", "arm"]))
    assert ladder.df.tolist()[1:] == [3, 6]
    assert jo.compare(fit.update(nonparallel={"x": [0, 1, 1, 1]}), fit).against.isna().all()
    score, ratio = (jo.proportional_odds_test(fit, method).loc["z"] for method in ("score", "lr"))
    assert (score.df, score.statistic) == (ratio.df, pytest.approx(ratio.statistic, rel=0.2))
    assert jo.term_tests(fit, "lr").df.tolist() == [2, 1, 1, 4]
    assert fit.update(formula="y ~ x + z + arm + (1 | g)", quadrature=1).n_params == fit.n_params
    fit.save(tmp_path / "fit")
    assert_allclose(jo.load(tmp_path / "fit", data).params, fit.params)


def test_scores_under_a_constraint():
    data, reach = simulated(4, levels=5), 60
    fit = jo.fit("y ~ x", data, nonparallel={"x": "linear"}, valid_on={"x": (-reach, reach)})
    assert jo.check_validity(fit, {"x": (-reach, reach)}).valid

    def eta(params, x):
        return params[:4] - np.outer(x, params[4] + params[5] * np.arange(4))

    best = optimize.minimize(
        lambda at: -oracle.log_probs(eta(at, data.x), data.y.to_numpy()).mean(),
        [-1.5, -0.5, 0.5, 1.5, 0.5, 0],
        constraints={"type": "ineq", "fun": lambda at: np.diff(eta(at, [-reach, reach])).ravel()},
        tol=1e-13,
    )
    assert_allclose(fit.loglik, -best.fun * len(data), atol=1e-6)
    assert fit.loglik < fit.update(valid_on=None).loglik - 1e-3


@pytest.mark.parametrize("scores", ["quadratic", [1, 2], [1, 1, 1], [0, 1, np.nan], ["a", "b", "c"]])
def test_bad_scores(scores):
    with pytest.raises(jo.DataError, match="each of the 3 cutpoints"):
        jo.fit("y ~ x", simulated(0), nonparallel={"x": scores})
