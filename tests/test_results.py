"""Predictions, odds ratios, simulation, summaries and plots."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import A, B, counts, rows, simulated

import jaxordinal as jo


@pytest.fixture(scope="module")
def fit():
    return jo.fit("y ~ bs(z, df=4) + x * arm", simulated(1), offset="shift")


def test_new_rows_are_matched_by_name_and_keep_their_index(fit):
    data, everything = simulated(1), fit.predict()
    pd.testing.assert_frame_equal(fit.predict(data.iloc[[7, 3], ::-1]), everything.loc[[7, 3]])
    pd.testing.assert_frame_equal(fit.predict(data.tail(1).drop(columns="y")), everything.tail(1))
    assert fit.predict(data.head(0)).shape == (0, 4)


@pytest.mark.parametrize("kind", ["probability", "cumulative", "class", "mean", "quantile"])
def test_rows_with_missing_values_stay_aligned(fit, kind):
    data = simulated(1).head(4)
    data.loc[0, "x"] = data.loc[2, "arm"] = None
    found = fit.predict(data, kind=kind)
    assert found.loc[[0, 2]].isna().to_numpy().all()
    assert_allclose(found.loc[[1, 3]], fit.predict(kind=kind).loc[[1, 3]])
    assert fit.predict(data.head(1), kind=kind).isna().to_numpy().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.drop(columns="shift"), "no column 'shift'"),
        (lambda d: d.assign(arm="d"), "'arm' has 'd' in rows 0, 1.*levels are 'a', 'b', 'c'"),
        (lambda d: d.assign(x="1,5"), "'x' must hold numbers, but has '1,5'"),
        (lambda d: d.assign(z=9), "extrapolation"),
    ],
)
def test_bad_new_rows(fit, change, message):
    with pytest.raises(jo.DataError, match=message):
        fit.predict(change(simulated(1)))


def test_kinds_of_prediction():
    fit, new = jo.fit("y ~ x", rows(A).assign(y=lambda d: 10 * d.y)), {"x": [0, 1]}
    assert_allclose(fit.predict(new, kind="cumulative"), [[0.25, 0.75, 1], [0.1, 0.5, 1]])
    assert_allclose(fit.predict(new, kind="mean"), [10, 14])
    assert fit.predict(new, kind="class").tolist() == [10, 20]
    assert fit.predict(new, kind="quantile", q=0.2).tolist() == [0, 10]


def test_words_have_a_class_but_no_mean():
    fit = jo.fit("sat ~ infl", jo.datasets.housing(), weights="freq")
    assert fit.predict({"infl": ["Low", "High"]}, kind="class").tolist() == ["Low", "High"]
    with pytest.raises(jo.DataError, match="no mean"):
        fit.predict(kind="mean")


def test_odds_ratios_by_coefficient():
    fit = jo.fit("y ~ x", rows(A))
    table = fit.odds_ratios()
    assert_allclose(table.loc["x"], [3, *np.exp(fit.confint().loc["x"])])
    assert "odds of Y > j against Y <= j" in str(table)
    with pytest.raises(jo.DataError, match="not log odds"):
        jo.fit("y ~ x", rows(A), link="probit").odds_ratios()


def test_odds_ratios_between_profiles(fit):
    with pytest.raises(jo.DataError, match="no column 'x'"):
        fit.odds_ratios({"arm": "b"}, {"arm": "a"})
    found = fit.odds_ratios({"arm": "b"}, {"x": 1, "arm": "a"})
    contrast = fit.params.index.isin(["arm[T.b]", "x:arm[T.b]"]).astype(float)
    error = np.sqrt(contrast @ fit.cov @ contrast)
    assert_allclose(
        np.log(found.iloc[0]), contrast @ fit.params + np.array([0, -1.959964, 1.959964]) * error, atol=1e-6
    )


@pytest.mark.parametrize("options", [{"nonparallel": True}, {"scale": "x"}])
def test_saturated_odds_ratios_are_those_of_the_two_by_two_tables(options):
    found = jo.fit("y ~ x", rows(B), **options).odds_ratios({"x": 1}, {"x": 0})
    woolf = np.sqrt(1 / 10 + 1 / 30 + 1 / 16 + 1 / 24)
    assert_allclose(found.odds_ratio, [0.5, 2])
    assert_allclose(np.log(found.upper / found.odds_ratio), 1.959964 * woolf, rtol=1e-6)


def test_simulated_responses_follow_the_fit_and_the_seed():
    fit, new = jo.fit("y ~ x", rows(A)), pd.DataFrame({"x": np.ones(20_000)})
    drawn = jo.simulate(fit, new, draws=2, seed=1)
    assert_allclose(drawn[0].value_counts(normalize=True).sort_index(), [0.1, 0.4, 0.5], atol=0.012)
    assert drawn[0].tolist() == jo.simulate(fit, new, seed=1).tolist() != drawn[1].tolist()


def test_the_summary_states_the_model_and_names_sparse_levels():
    text = str(jo.fit("y ~ x", counts({0: (10, 1, 10), 1: (6, 2, 20)}), weights="n", link="probit").summary())
    for part in (
        "probit P(Y <= j) = alpha_j - x'beta",
        "0 (16) < 1 (3) < 2 (30)",
        "summing to 49",
        "fewer than 5 observations: 1",
    ):
        assert part in text


def test_names_stay_text_in_html():
    data = rows(A).assign(x=lambda d: d.x.map({0: "<a>", 1: "<b>"}))
    html = jo.fit("y ~ x", data).summary()._repr_html_()
    assert "x[T.&lt;b&gt;]" in html
    assert "<b>" not in html


def test_the_cumulative_plot_shades_the_crossing():
    ax = jo.plot.cumulative(jo.fit("y ~ x", rows(B), nonparallel=True), "x", {"x": (0, 3)})
    lower, upper, observed = ax.get_lines()
    assert_allclose([lower.get_ydata()[0], upper.get_ydata()[0], *observed.get_xdata()], [0.25, 0.75, 0, 1])
    (shade,) = ax.patches
    assert_allclose([shade.get_x(), shade.get_x() + shade.get_width()], [np.log2(3), 3], atol=0.01)
    plt.close(ax.figure)


def test_plots_of_factors_and_maps_draw():
    fit = jo.fit("y ~ x + arm", simulated(2).replace({"arm": {"a": "$1 to $_"}}), nonparallel=True)
    figure, (left, right) = plt.subplots(1, 2)
    assert len(jo.plot.cumulative(fit, "arm", ax=left).get_lines()) == 3
    report = jo.check_validity(fit, grid=9, map_axes=("x", "arm"))
    assert_allclose(jo.plot.validity(report, ax=right).collections[0].get_array(), report.gap_map.T)
    assert (right.get_xlabel(), right.get_ylabel()) == ("x", "arm")
    figure.canvas.draw()
    plt.close(figure)


def test_the_plots_of_estimates_and_checks_show_the_fit(wine):
    fit = jo.fit("rating ~ temp + contact + (1 | judge)", wine, quadrature=1)
    figure, grid = plt.subplots(2, 3)
    bands, slopes, odds, modes, observed, residuals = grid.flat
    jo.plot.probabilities(fit, "temp", {"contact": "yes"}, ax=bands)
    expected = fit.predict({"temp": ["cold", "warm"], "contact": "yes"}, "average")
    assert_allclose([line.get_ydata() for line in bands.get_lines()], expected.T)
    jo.plot.slopes(fit, "contact", ax=slopes)
    assert_allclose(slopes.collections[-1].get_offsets()[:, 1], fit.update(nonparallel="contact").params.iloc[-4:])
    assert_allclose(jo.plot.odds_ratios(fit, ax=odds).get_lines()[-1].get_xdata(), np.exp(fit.params[:3:-1]))
    assert_allclose(jo.plot.modes(fit, ax=modes).get_lines()[-1].get_xdata(), np.sort(fit.modes["judge"].Intercept))
    jo.plot.calibration(fit, "temp", ax=observed)
    assert_allclose(observed.get_lines()[1].get_ydata(), [5 / 36, 0])
    assert len(jo.plot.residuals(fit, "temp", ax=residuals).collections[0].get_offsets()) == 72
    figure.canvas.draw()
    plt.close(figure)


def test_names_stay_text_in_every_plot():
    """Read as mathematics, none of these could be drawn. A legend would drop the one that starts with _."""
    x, y, g, levels = r"$\x_$", r"$\y^$", r"$g^$", ["_low", r"$\mid$ <", r"$\top_$", "all"]
    data = simulated(0, deviation=1).assign(y=lambda d: np.array(levels)[d.y], arm=lambda d: "$_" + d.arm + "_$")
    data = data.assign(g="$^" + data.g.astype(str) + "^$").rename(columns={"x": x, "y": y, "g": g})
    fit = jo.fit(f"`{y}` ~ `{x}` + arm + (1 | `{g}`)", data, levels=levels, quadrature=1)
    crossing = fit.update(formula=f"`{y}` ~ `{x}` + arm", nonparallel=True)
    figure, grid = plt.subplots(3, 3)
    ax = iter(grid.flat)
    legend = jo.plot.probabilities(fit, x, ax=next(ax)).get_legend()
    assert len(legend.get_texts()) == 4
    jo.plot.cumulative(crossing, "arm", ax=next(ax))
    jo.plot.validity(jo.check_validity(crossing, grid=3, map_axes=[x, "arm"]), ax=next(ax))
    jo.plot.slopes(crossing, x, ax=next(ax))
    for plot in (jo.plot.odds_ratios, jo.plot.modes):
        plot(fit, ax=next(ax))
    for plot in (jo.plot.calibration, jo.plot.residuals):
        plot(fit, "arm", ax=next(ax))
    figure.canvas.draw()
    plt.close(figure)
