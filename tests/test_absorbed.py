"""`absorb=` against the same factors in the formula, whose fits other tests hold to R's."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import simulated
from scipy.optimize import linprog

import jaxordinal as jo
from jaxordinal.fitting.absorbing import support_of
from jaxordinal.sources.problem import Design, Grouping, Problem

FORMULA, DENSE = "y ~ x + z + arm", "y ~ x + z + arm + C(g) + C(h)"


def panel(seed=0, n=1500, **options):
    frame = simulated(seed, n=n, groups=25, deviation=0.7, **options)
    return frame.assign(k=frame.index % 4, share=frame.w / 2.5, unit=frame.index % 40, stratum=frame.index % 5)


def assert_same_slopes(fit, dense, errors=1e-5):
    names = [name for name in fit.params.index if "|" not in name or "@" in name]
    assert fit.n_params == dense.n_params
    assert_allclose(fit.loglik, dense.loglik, rtol=1e-10)
    assert_allclose(fit.params[names], dense.params[names], atol=1e-7)
    assert_allclose(fit.se[names], dense.se[names], rtol=errors)


OPTIONS = [
    {},
    {"link": "probit", "weights": "w", "offset": "shift"},
    {"link": "cloglog", "thresholds": "equidistant"},
    {"family": "continuation", "nonparallel": "x"},
    {"family": "adjacent"},
    {"nonparallel": "x", "valid_on": {"x": (-60, 60)}},
    {"scale": "z", "offset": "shift"},
    {"cluster": "unit", "covariance": "sandwich"},
    {"robust": True},
    {"survey": jo.Survey("share", "stratum", "unit")},
]


@pytest.mark.parametrize("seed", range(len(OPTIONS)))
def test_absorbed_fit_equals_the_dense_one(seed):
    frame, options = panel(seed), OPTIONS[seed]
    absorb = [["g", "h"], ["g"], ["h", "g", "k"]][seed % 3]
    fit = jo.fit(FORMULA, frame, absorb=absorb, **options)
    dense = jo.fit(" + ".join([FORMULA, *(f"C({name})" for name in absorb)]), frame, **options)
    assert_same_slopes(fit, dense)
    assert_allclose(fit.predict(frame), dense.predict(frame), atol=1e-7)
    effects = fit.absorbed["g"]
    assert_allclose((effects - effects[0])[1:], dense.params.filter(like="C(g)"), atol=1e-6)
    weights = frame[options.get("weights", "share" if "survey" in options else "k")] if seed in (1, 9) else None
    assert abs(np.average(effects[frame.g], weights=weights)) < 1e-9


def test_thresholds_are_those_of_the_mean_effect_with_its_error():
    frame = panel()
    fit, dense = jo.fit(FORMULA, frame, absorb=["g", "h"]), jo.fit(DENSE, frame)
    shares = pd.concat([frame[name].value_counts(normalize=True).rename(f"C({name})[T.{{}}]".format) for name in "gh"])
    contrasts = np.eye(3, len(dense.params)) - shares.reindex(dense.params.index, fill_value=0).to_numpy()
    assert_allclose(fit.params[:3], contrasts @ dense.params, atol=1e-7)
    assert_allclose(fit.cov.iloc[:3, :3], contrasts @ dense.cov.to_numpy() @ contrasts.T, rtol=1e-5)


@pytest.mark.parametrize("cluster", ["g", "unit"])
def test_jackknife_is_near_that_of_real_refits(cluster):
    frame = panel(n=3000)
    fit = jo.fit("y ~ x + z", frame, absorb="g", cluster=cluster)
    moves = [
        jo.fit("y ~ x + z", frame[frame[cluster] != at], absorb="g").params - fit.params for at in set(frame[cluster])
    ]
    errors = np.sqrt(np.square(moves).sum(0) * (1 - 1 / len(moves)))
    assert_allclose(fit.se[3:], errors[3:], rtol=0.02)


def test_replicate_weights_equal_the_dense_ones():
    frame = panel()
    names = [f"r{at}" for at in range(10)]
    frame = frame.assign(**{name: frame.share * (frame.unit % 10 != at) / 0.9 for at, name in enumerate(names)})
    survey = jo.Survey("share", replicates=names, multiplier=0.9)
    assert_same_slopes(jo.fit(FORMULA, frame, absorb=["g", "h"], survey=survey), jo.fit(DENSE, frame, survey=survey))


def test_ranges_and_many_levels_equal_the_dense_fit():
    frame = panel(levels=40)
    assert_same_slopes(jo.fit(FORMULA, frame, absorb=["g", "h"]), jo.fit(DENSE, frame))
    frame = panel(levels=6).assign(hi=lambda d: np.where(d.index % 3 == 0, np.minimum(d.y + 1, 5), d.y))
    formula = "interval(y, hi) ~ x"
    assert_same_slopes(jo.fit(formula, frame, absorb="g"), jo.fit(formula + " + C(g)", frame))


def test_tests_and_intervals_equal_the_dense_ones():
    frame = panel()
    fit, dense = jo.fit(FORMULA, frame, absorb=["g", "h"]), jo.fit(DENSE, frame)
    assert_allclose(fit.confint(method="profile", names="x"), dense.confint(method="profile", names="x"), atol=1e-5)
    assert_allclose(jo.term_tests(fit, "lr").statistic, jo.term_tests(dense, "lr").statistic[:3], rtol=1e-4)
    ours, theirs = (jo.proportional_odds_test(each).statistic[["x", "z", "arm"]] for each in (fit, dense))
    assert_allclose(ours, theirs, rtol=1e-5)
    ours = jo.compare(fit.update(absorb="g"), fit)
    theirs = jo.compare(dense.update(formula=FORMULA + " + C(g)"), dense)
    assert_allclose(ours.loc[1, ["statistic", "df"]].astype(float), theirs.loc[1, ["statistic", "df"]].astype(float))
    ours, theirs = (jo.bootstrap(each, 5, seed=0).draws[["x", "z"]] for each in (fit, dense))
    assert_allclose(ours, theirs, atol=1e-6)
    assert_allclose(jo.goodness_of_fit(fit), jo.goodness_of_fit(dense), rtol=1e-5)
    assert jo.compare(fit.update(formula="y ~ x"), dense).df[1] == 3
    assert_allclose(jo.residuals(fit), jo.residuals(dense), atol=1e-7)


@pytest.mark.parametrize(
    ("family", "link"), [("cumulative", "probit"), ("continuation", "cloglog"), ("adjacent", "logit")]
)
def test_levels_at_one_end_have_infinite_effects(family, link, tmp_path):
    frame = panel()
    frame.loc[frame.g == 3, "y"], frame.loc[frame.g == 4, "y"] = 0, 3
    frame.loc[(frame.h == 2) & (frame.g != 3), "y"] = 3  # It is all highest only once the rows of g = 3 are gone.
    rest = frame[~frame.g.isin([3, 4]) & (frame.h != 2)]
    fit = jo.fit(FORMULA, frame, absorb=["g", "h"], family=family, link=link)
    assert_same_slopes(fit, jo.fit(DENSE, rest, family=family, link=link))
    assert [*fit.absorbed["g"][[3, 4]], fit.absorbed["h"][2]] == [-np.inf, np.inf, np.inf]
    text = " ".join(str(fit.summary()).split())
    assert f"{len(frame) - len(rest)} with an infinite absorbed effect" in text
    assert f"g (23 levels, {len(rest) / 23:.1f} rows a level; 2 more" in text
    assert "(1 | g)" in text
    new = pd.DataFrame({"x": 0.0, "z": 2.0, "arm": "a", "g": [3, 4, 3, 99], "h": [0, 0, 2, 0]})
    fit.save(tmp_path / "fit.json")
    for each in (
        fit,
        jo.load(tmp_path / "fit.json"),
        jo.load(tmp_path / "fit.json", frame),
        pickle.loads(pickle.dumps(fit)),
    ):
        assert_array_equal(each.predict(new, on_unknown="nan"), [[1, 0, 0, 0], [0, 0, 0, 1], *[[np.nan] * 4] * 2])
        assert each.n_params == fit.n_params
    with pytest.raises(jo.DataError, match="'g' has 99"):
        fit.predict(new)


@pytest.mark.parametrize("seed", range(20))
def test_the_rows_that_drop_out_are_those_that_a_linear_programme_separates(seed):
    rng = np.random.default_rng(seed)
    n, sizes = rng.integers(15, 400), rng.integers(3, 9, 2)
    first = rng.integers(sizes[0], size=n)
    second = (first + rng.integers(2, size=n)) % sizes[1]
    y = np.digitize(
        3 * rng.normal(size=sizes[0])[first] + 3 * rng.normal(size=sizes[1])[second] + rng.normal(size=n), [0, 0.1]
    )
    design = Design(n, absorbed=[Grouping(first, sizes[0], []), Grouping(second, sizes[1], [])])
    z = np.hstack([np.eye(sizes[0])[first], np.eye(sizes[1])[second]])
    # Each row's gain, up to 1, is at most its move towards its own end. A middle row may not move.
    toward, middle = (y - 1)[:, None] * z, z[y == 1]
    gains = linprog(
        np.append(np.zeros(sizes.sum()), -np.ones(n)),
        np.hstack([-toward, np.eye(n)]),
        np.zeros(n),
        np.pad(middle, ((0, 0), (0, n))),
        np.zeros(len(middle)),
        [(None, None)] * sizes.sum() + [(0, 1)] * n,
    ).x[-n:]
    assert_array_equal(support_of(Problem(design, y, 3)).rows, gains < 0.5)


def test_disconnected_and_nested_factors_count_their_real_parameters():
    frame = panel().assign(h=lambda d: d.h + 7 * (d.g > 11), region=lambda d: d.g // 5)
    fit = jo.fit(FORMULA, frame, absorb=["g", "h"])
    assert_same_slopes(fit, jo.fit(DENSE, frame))
    assert fit.predict(frame[:2].assign(g=0, h=[0, 7])).isna().all(axis=1).tolist() == [False, True]
    assert "parts that share no rows" in " ".join(str(fit.summary()).split())
    assert_same_slopes(fit.update(absorb=["region", "g"]), fit.update(absorb="g"))


def test_tiny_levels_have_their_known_bias():
    """With two binary rows a level, at x = 0 and 1, the estimate is twice the conditional one (Andersen, 1973)."""
    pairs = [(0, 1)] * 30 + [(1, 0)] * 10 + [(0, 0)] * 7 + [(1, 1)] * 5
    frame = pd.DataFrame({"y": np.ravel(pairs), "x": [0.0, 1.0] * len(pairs), "id": np.arange(2 * len(pairs)) // 2})
    assert_allclose(jo.fit("y ~ x", frame, absorb="id").params["x"], 2 * np.log(3), rtol=1e-9)


def test_a_ridge_leaves_the_effects_alone():
    frame = panel().assign(of_g=lambda d: d.g % 3)
    fit = jo.fit("y ~ x + of_g", frame, absorb="g", penalty=jo.Ridge(1e-6))
    assert_allclose(fit.params[["x", "of_g"]], [jo.fit("y ~ x + C(g)", frame).params["x"], 0], atol=1e-6)


@pytest.mark.parametrize(
    ("formula", "options", "error", "message"),
    [
        ("y ~ x + of_g", {}, jo.DataError, "can stand in for 'of_g'"),
        ("y ~ x + I(of_g + h / 3)", {"absorb": ["g", "h"]}, jo.DataError, "can stand in for 'I"),
        ("y ~ x + (1 | h)", {}, jo.DataError, "cannot be combined with random"),
        ("y ~ x", {"link": "cauchit"}, jo.DataError, "cannot take absorbed"),
        ("y ~ x", {"family": "multinomial"}, jo.DataError, "cannot take absorbed"),
        ("y ~ x", {"absorb": "gg"}, jo.DataError, "no column 'gg'"),
        ("y ~ x", {"absorb": 3}, jo.DataError, "absorb must be"),
        ("y ~ x", {"absorb": "y"}, jo.DataError, "cannot also be"),
        ("y ~ x", {"absorb": "lowest"}, jo.SeparationError, "only where the effects"),
        ("top ~ x", {"absorb": "row"}, jo.SeparationError, "Every effect"),
        ("y ~ x + copy", {}, jo.SeparationError, "separated by 'copy'"),
        ("y ~ x + hidden", {}, jo.ConvergenceError, "together separate"),
        ("split ~ x", {"absorb": "h"}, jo.OrdinalError, "separate the responses"),
    ],
)
def test_refusals(formula, options, error, message):
    frame = panel(n=400).assign(of_g=lambda d: np.sin(d.g), lowest=lambda d: d.y == 0, top=lambda d: 1 * (d.y == 3))
    frame = frame.assign(row=frame.index, copy=1.0 * frame.y, hidden=frame.y + 10.0 * np.sin(frame.g))
    frame["split"] = 1 * (frame.y > 1) + (frame.h > 1)  # No level has responses on both sides of the middle one.
    with pytest.raises(error, match=message):
        jo.fit(formula, frame, **{"absorb": "g"} | options)


def test_errors_that_would_need_those_of_the_effects_are_refused(tmp_path):
    frame = panel()
    fit = jo.fit(FORMULA, frame, absorb="g")
    for tool in (lambda **given: fit.predict(interval=0.9, **given), lambda **given: jo.marginal_effects(fit, **given)):
        with pytest.raises(jo.DataError, match="random='zero'"):
            tool()
        assert np.isfinite(tool(random="zero")["lower"]).all(axis=None)
    frame.to_parquet(tmp_path / "rows.parquet")
    assert_allclose(fit.predict(tmp_path / "rows.parquet"), fit.predict(frame))
    with pytest.raises(jo.DataError, match="in memory"):
        fit.update(data=tmp_path / "rows.parquet")
