"""Means, effects, tests, pooling and tables, against R's stored answers and against mathematics."""

import json
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import MODELS, assert_same_fit
from scipy import stats

import jaxordinal as jo
from jaxordinal.frames.formula.restricted_spline import chosen_knots

FOLDER = Path(__file__).parent / "reference"
R = json.loads((FOLDER / "reports.json").read_text())
DATA = pd.read_csv(FOLDER / "reports.csv")
FORMULA = "y ~ arm * site + x"
NUMBERS = ["estimate", "se", "lower", "upper", "p_value"]


@pytest.fixture(scope="module")
def fit():
    return jo.fit(FORMULA, DATA)


@pytest.fixture(scope="module")
def mixed():
    return jo.fit(f"{FORMULA} + (1 | g)", DATA, quadrature=1)


def assert_agrees(table, expected, first="level", tolerance=1e-6, columns=("estimate", "se")):
    """R's tables run through the levels slowest."""
    table = table.sort_values(first, kind="stable") if "level" in table else table
    for column in columns:
        assert_allclose(table[column], expected[column], rtol=tolerance, atol=tolerance / 10, err_msg=column)


COMPARISONS = {
    "tukey": {"compare": "pairwise", "adjust": "tukey"},
    "holm": {"compare": "pairwise", "adjust": "holm"},
    "fdr": {"compare": "pairwise", "adjust": "fdr"},
    "bonferroni": {"compare": "reference", "adjust": "bonferroni"},
    "sidak": {"compare": "consecutive", "adjust": "sidak"},
    "probability_tukey": {"compare": "pairwise", "adjust": "tukey", "kind": "probability"},
    "by_site": {"compare": "pairwise", "adjust": "tukey", "by": "site"},
}


@pytest.mark.parametrize("case", ["latent", "probability", "cumulative", "exceedance", "mean", *COMPARISONS])
def test_emmeans(fit, mixed, case):
    options = {"kind": "latent", **COMPARISONS.get(case, {"kind": case})}
    columns = ("estimate", "se", "p_value", "upper")[: 4 if case in COMPARISONS else 2]
    assert_agrees(jo.means(fit, "arm", over="grid", **options), R["fixed"][case], tolerance=2e-5, columns=columns)
    # clmm's Hessian is a difference quotient, and its intervals ignore the number of groups.
    assert_agrees(jo.means(mixed, "arm", over="grid", random="zero", **options), R["mixed"][case], tolerance=2e-3)


def test_marginaleffects(fit):
    assert_agrees(jo.means(fit, "arm"), R["effects"]["predictions"], tolerance=1e-5)
    assert_agrees(jo.means(fit, "arm", compare="reference"), R["effects"]["comparisons"], tolerance=1e-5)
    assert_agrees(jo.marginal_effects(fit, "arm"), R["effects"]["comparisons"], tolerance=1e-5)
    assert_agrees(jo.marginal_effects(fit, "arm", by="site"), R["effects"]["by_site"], ["site", "level"], 1e-5)
    assert_agrees(jo.marginal_effects(fit, "x"), R["effects"]["slopes"], tolerance=1e-3)


@pytest.mark.parametrize("arm", ["arm", "C(arm, Sum)", "C(arm, Treatment('c'))", "C(arm, Helmert)"])
def test_types_2_and_3_do_not_depend_on_the_contrasts(arm):
    fit = jo.fit(f"y ~ {arm} * site * x", DATA)
    order = [f"{arm}{rest}" if head else rest[1:] for head, rest in [(1, ""), (0, ":site"), (0, ":x"), (1, ":site")]]
    order += [f"{arm}:x", "site:x", f"{arm}:site:x"]
    for method, kind, name in (("wald", 2, "wald_2"), ("wald", 3, "wald_3"), ("lr", 3, "ratio_3")):
        assert_allclose(jo.term_tests(fit, method, kind).statistic[order], R["tests"][name], rtol=1e-5)


def test_type_3_with_cutpoint_specific_slopes_and_a_spline():
    found, expected = (
        jo.term_tests(model := jo.fit(f"y ~ {site} * rcs(x, 3)", DATA, nonparallel=True, family="adjacent"), type=3)
        for site in ("site", "C(site, Sum)")
    )
    own = model.params.index[model.params.index.str.startswith("rcs")]
    statistic = model.params[own] @ np.linalg.solve(model.cov.loc[own, own], model.params[own])
    assert_allclose(found, expected, rtol=1e-7)
    assert_allclose(found.loc["rcs(x, 3)"][:2], [statistic, 6])


def test_rms_with_restricted_splines(tmp_path):
    fit, rms = jo.fit("y ~ rcs(x, 4) * site + rcs(dose, 5)", DATA), R["splines"]
    assert_allclose(fit.params * np.repeat([-1, 1], [3, 11]), rms["params"], rtol=1e-5)
    assert_allclose(fit.se, rms["se"], rtol=1e-5)
    assert_allclose(jo.term_tests(fit, of="variables").statistic[["x", "site", "dose"]], rms["variables"], rtol=1e-5)
    nonlinear = jo.term_tests(fit, of="nonlinear")
    assert_allclose(nonlinear[["statistic", "df"]].T, [rms["nonlinear"], [4, 3]], rtol=1e-5)
    facts = fit.summary().facts
    assert f"{rms['overall'][0]:.2f} on 11 df" in facts["Overall"]
    assert f"Nagelkerke {rms['r2'][0]:.3f}" in facts["Pseudo-R2"]

    fit.save(tmp_path / "fit.json")
    assert jo.load(tmp_path / "fit.json").predict(DATA).equals(fit.predict(DATA))
    DATA.to_parquet(tmp_path / "rows.parquet", row_group_size=90)
    assert_same_fit(fit.update(data=tmp_path / "rows.parquet"), fit, 1e-7)
    for terms in ("rcs(x, [-1, 1, 2])", "rcs(np.exp(x / 2), 3)"):
        bound = jo.fit(f"y ~ {terms}", DATA, nonparallel=True, valid_on={"x": (-np.inf, 9)})
        assert jo.check_validity(bound, {"x": (-np.inf, 9)})


def test_harrells_knots():
    for key, knots in R["splines"].items():
        if " " in key:
            name, rows, count = key.split()
            assert_allclose(chosen_knots(int(count), *np.unique(DATA[name][: int(rows)], return_counts=True)), knots)


def test_the_nonlinear_part_is_the_same_in_any_basis():
    straight = jo.fit("y ~ x * site", DATA)
    for curve in ("bs(x, df=5)", "cr(x, df=3, constraints='center')", "poly(x, 3)"):
        curved = jo.fit(f"y ~ {curve} * site", DATA)
        test = jo.term_tests(curved, "lr", of="nonlinear").loc["x"]
        assert_allclose(test[:2], [2 * (curved.loglik - straight.loglik), curved.n_params - straight.n_params])
    assert jo.term_tests(straight, of="nonlinear").empty


def test_quantiles_interpolate_as_in_rms():
    fit = jo.fit("value ~ arm", DATA)
    for share, name in ((0.5, "median"), (0.9, "decile")):
        assert_allclose(jo.means(fit, "arm", kind="quantile", q=share).estimate, R["splines"][name], rtol=1e-6)


VARIANTS = [
    *({"family": family, "link": link} for family, link in MODELS if family == "cumulative" or link == "logit"),
    {"formula": "value ~ arm + x"},
    {"formula": "value ~ arm + x", "cluster": "g"},
    {"formula": "y ~ arm + x + (1 + x | g)", "quadrature": 1},
    {"nonparallel": "arm", "scale": "x", "cluster": "g"},
    {"survey": jo.Survey(weights="w", psu="g")},
]


@pytest.mark.parametrize("options", VARIANTS)
def test_each_kind_is_the_delta_method_of_its_definition(options):
    data = DATA.assign(w=1.5 + DATA.dose)
    fit = jo.fit(**{"formula": "y ~ arm + x", "data": data} | options)
    scores, weights = np.asarray(fit.levels, float), data.w.to_numpy() if "survey" in options else np.ones(len(data))
    tables = data.assign(arm="a"), data.assign(arm="c"), data.assign(x=data.x - 1e-5), data.assign(x=data.x + 1e-5)
    rows = [fit.design(table, "average") for table in tables]

    def defined(model):
        a, c, before, after = (weights @ model.probs(some) / weights.sum() for some in rows)
        above = (scores[:, None] > scores) + 0.5 * np.eye(len(scores))
        sums = {"mean": (c - a) @ scores, "top": (c - a)[2:].sum(), "low": (c - a)[:2].sum(), "second": (c - a)[1]}
        return sums | {"win": c @ above @ a, "slope": (after - before) @ scores / 2e-5}

    expected = jo.delta(fit, defined)[NUMBERS]
    found = [
        jo.means(fit, "arm", kind="mean", compare="reference").iloc[1],
        jo.means(fit, "arm", kind="exceedance", y=fit.levels[2], compare="pairwise").iloc[1],
        jo.marginal_effects(fit, "arm", kind="cumulative").query("contrast == 'c - a'").iloc[1],
        jo.means(fit, "arm", at={"arm": ["a", "c"]}, compare="consecutive").iloc[1],
        jo.marginal_effects(fit, "arm", kind="win").iloc[1],
        jo.marginal_effects(fit, "x", kind="mean").iloc[0],
    ]
    found = pd.DataFrame(found, expected.index)[NUMBERS].astype(float)
    assert_allclose(found.drop("win"), expected.drop("win"), rtol=2e-5, atol=1e-9)
    assert_allclose(found.loc["win"][:2], expected.loc["win"][:2], rtol=1e-6)


def test_slopes_of_quantiles_and_differences_between_groups(fit):
    slope = jo.marginal_effects(fit, "x", kind="quantile", at={"x": 1.0})
    step = jo.means(fit, "x", kind="quantile", at={"x": [1 - 1e-5, 1 + 1e-5]}, compare="reference")
    assert_allclose(slope[["estimate", "se"]], step[["estimate", "se"]] / 2e-5, rtol=1e-4)
    between = jo.marginal_effects(fit, "arm", kind="latent", by="site", compare="pairwise")
    assert between.comparison.tolist() == ["q - p"] * 2
    names = ["arm[T.b]:site[T.q]", "arm[T.c]:site[T.q]"]
    assert_allclose(between[["estimate", "se"]].T, [fit.params[names], fit.se[names]])


def test_what_an_empty_cell_leaves_unknown_is_nan():
    fit = jo.fit("y ~ arm * site", DATA.query("arm != 'c' or site != 'q'"))
    for kind in ("latent", "mean", "quantile"):
        table = jo.means(fit, "arm", kind=kind, over="grid", compare="pairwise", adjust="tukey")
        assert table[NUMBERS].isna().all(axis=1).tolist() == table[NUMBERS].isna().any(axis=1).tolist() == [0, 1, 1]
    assert jo.means(fit, ["arm", "site"], kind="mean").estimate.isna().tolist() == [0, 0, 0, 0, 0, 1]


def test_a_statistic_of_the_bootstrap(fit):
    def ratio(model):
        return {"ratio": model.slopes[0] / model.slopes[-1], "cuts": model.thresholds[:2]}

    plain, found = (jo.bootstrap(fit, 20, statistic=statistic).draws for statistic in (None, ratio))
    assert list(found) == ["ratio", "cuts[0]", "cuts[1]"]
    assert_allclose(found.T, [plain["arm[T.b]"] / plain.iloc[:, -1], plain["1|2"], plain["2|3"]])
    assert_allclose(jo.delta(fit, lambda model: jnp.exp(model.slopes)).se, (np.exp(fit.params) * fit.se)[3:])


@pytest.mark.parametrize("options", [{}, {"survey": jo.Survey(psu="g")}])
def test_rubins_rules(options):
    rng, m = np.random.default_rng(0), 4
    tables = [DATA.assign(x=DATA.x.mask(DATA.index < 150, rng.normal(1, 1, len(DATA)))) for _ in range(m)]
    fits = [jo.fit("y ~ arm + x", table, **options) for table in tables]
    estimates, within = np.array([fit.params for fit in fits]), np.mean([fit.se**2 for fit in fits], 0)
    total = within + (1 + 1 / m) * estimates.var(0, ddof=1)
    df = (m - 1) / (1 - within / total) ** 2
    if options:
        df = 1 / (1 / df + 1 / (80 / 82 * 79 * within / total))
    expected = [estimates.mean(0), total**0.5, df, estimates.mean(0) + stats.t.ppf(0.975, df) * total**0.5]
    assert_allclose(jo.pool(fits)[["estimate", "se", "df", "upper"]].T, expected, rtol=1e-7)
    with pytest.raises(jo.DataError, match=r"what rcs\(x, 3\) learned"):
        jo.pool([jo.fit("y ~ rcs(x, 3)", table) for table in tables])
    assert len(jo.pool([jo.fit("y ~ rcs(x, [0, 1, 2])", table) for table in tables])) == 5


def test_a_table_and_a_comparison_say_what_differs(fit, mixed):
    long = jo.fit("y ~ bs(x, df=3, lower_bound=-9, upper_bound=9)", DATA)
    table = jo.table(fit, mixed, long, names=["a", "b", "c"])
    assert table.loc["x", "a"] == "{:.2f} ({:.2f}, {:.2f})".format(fit.params["x"], *fit.confint().loc["x"])
    assert (table.loc[["x", "sd(Intercept | g)", "bs(x)[1]"]] != "").to_numpy().tolist() == [
        [1, 1, 0],
        [0, 1, 0],
        [0, 0, 1],
    ]
    assert "bs(x)[3]" in long.summary().tables["Slopes"].index
    assert jo.compare(fit, fit.update(nonparallel="x")).options.tolist() == ["nonparallel=None", "nonparallel=x"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: jo.means(fit, "x"), "at which values"),
        (lambda fit: jo.means(fit, "arm", compare="reference", adjust="tukey"), "all pairs"),
        (lambda fit: jo.means(fit, compare="pairwise"), "two or more"),
        (lambda fit: jo.means(fit, "arm", kind="win"), "kind"),
        (lambda fit: jo.means(fit, "arm", by="arm"), "two columns"),
        (lambda fit: jo.means(fit.update(nonparallel="x"), "arm", kind="latent"), "no one latent"),
        (lambda fit: jo.marginal_effects(fit, compare="pairwise"), "needs by="),
        (lambda fit: jo.delta(fit, lambda model: np.exp(model.slopes)), "jax.numpy"),
        (lambda fit: jo.term_tests(fit, type=1), "2 or 3"),
        (lambda fit: jo.pool([fit]), "two or more"),
        (lambda fit: jo.pool([fit, fit.update(link="probit")]), "link"),
    ],
)
def test_refusals(fit, call, message):
    with pytest.raises(jo.DataError, match=message):
        call(fit)


def test_no_tick_labels_overlap():
    names = [f"a rather long name for clinic number {number}" for number in range(60)]
    fit = jo.fit("y ~ clinic + site + x", DATA.assign(clinic=np.take(names, DATA.index % 25)))
    plots = [
        jo.plot.probabilities(fit, "clinic"),
        jo.plot.curves(fit, "clinic", by="site"),
        jo.plot.levels(fit, ["clinic", "site"]),
        jo.plot.odds_ratios(fit),
        jo.plot.forest(jo.means(fit, "clinic", kind="mean", compare="reference"), null=0),
    ]
    for ax in plots:
        ax.figure.canvas.draw()
        for labels in (ax.get_xticklabels(), ax.get_yticklabels()):
            boxes = [label.get_window_extent() for label in labels if label.get_text()]
            assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    plt.close("all")


def test_the_plots_show_the_means(fit):
    bars = jo.plot.levels(fit, "arm").patches
    assert_allclose([bar.get_width() for bar in bars], jo.means(fit, "arm").estimate.to_numpy().reshape(3, 4).T.ravel())
    x, y = jo.plot.curves(fit, "x", {"site": "q"}, kind="exceedance", y=3, by="arm").lines[2].get_data()
    assert_allclose(y, fit.predict({"x": x, "site": "q", "arm": "c"}, kind="exceedance", y=3).iloc[:, 0])
    assert len(jo.plot.probabilities(fit, "x", by="site").collections) == 8
    plt.close("all")


def test_a_continuous_quantile_has_a_steady_error():
    """The median of n logistic draws has the error 2 / sqrt(n). The gap between two neighbours says nothing of it."""
    for seed in range(8):
        fit = jo.fit("y ~ 1", {"y": np.random.default_rng(seed).logistic(size=2500)})
        assert jo.means(fit, kind="quantile").se[0] == pytest.approx(0.04, rel=0.3)
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["x", "y"])
    with pytest.raises(jo.DataError, match="Compare two values"):
        jo.marginal_effects(jo.fit("y ~ x", data), kind="quantile")


def test_a_quantile_in_an_end_level_has_an_error_if_it_could_leave_it(wine):
    fit = jo.fit("rating ~ temp + contact", wine)
    table = jo.means(fit, ["temp", "contact"], kind="quantile", q=0.1)
    assert table.estimate[0] == table.lower[0] == 1 < table.upper[0] < 2
    assert np.isfinite(jo.means(fit, ["temp", "contact"], kind="quantile", q=0.9).se).all()


def test_a_function_cannot_take_absorbed_effects_as_known():
    fit = jo.fit("y ~ arm + x", DATA, absorb="site")
    rows, average = fit.design(DATA[:1]), fit.design(DATA[:1], "zero")
    with pytest.raises(jo.DataError, match="absorbed effect as known"):
        jo.delta(fit, lambda model: model.probs(rows))
    assert_allclose(
        jo.delta(fit, lambda model: model.probs(average)[0]).se, jo.means(fit, data=DATA[:1], random="zero").se
    )


def test_a_statistic_that_is_undefined_in_some_replicates_is_reported(fit):
    with pytest.warns(jo.OrdinalWarning, match="statistic is NaN in"):
        jo.bootstrap(fit, 20, statistic=lambda model: jnp.log(model.slopes[0] - fit.params.iloc[3] + 1e-3))
