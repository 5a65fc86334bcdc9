"""Tables and formulas as people really write them."""

import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from samples import LN3, A, counts, rows, simulated

import jaxordinal as jo

WORDS = ["low", "mid", "high"]


def relabelled(labels):
    return rows(A).assign(y=lambda d: d.y.map(dict(enumerate(labels))))


def is_fit_a(fit):
    return np.allclose(fit.params, [-LN3, LN3, LN3])


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ([1, 2, 3], "1|2"),
        ([10, 20, 50], "10|20"),
        (["1", "2", "10"], "1|2"),
        ([1.0, 2.5, 1e5], "1|2.5"),
        ([" -1", "0 ", "+1"], "-1|0"),
    ],
)
@pytest.mark.parametrize("dtype", [None, "category"])
def test_numeric_labels_are_in_numeric_order(labels, names, dtype):
    data = relabelled(labels)
    fit = jo.fit("y ~ x", data.astype({"y": dtype}) if dtype else data)
    assert is_fit_a(fit)
    assert fit.params.index[0] == names


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_words_need_an_order(dtype):
    data = relabelled(WORDS).astype({"y": dtype})
    with pytest.raises(jo.DataError, match=r"order of the response 'y' is unknown.*levels="):
        jo.fit("y ~ x", data)
    assert is_fit_a(jo.fit("y ~ x", data, levels=WORDS))
    assert jo.fit("y ~ x", data, family="multinomial").params.index[:2].tolist() == ["high|low", "high|mid"]


def test_an_ordered_categorical_keeps_its_order():
    fit = jo.fit("y ~ x", relabelled([3, 1, 2]).astype({"y": pd.CategoricalDtype([3, 1, 2], ordered=True)}))
    assert is_fit_a(fit)
    assert fit.levels == fit.predict().columns.tolist() == [3, 1, 2]
    assert "3 (14) < 1 (36) < 2 (30)" in str(fit.summary())


@pytest.mark.parametrize("zero_weight", [False, True])
def test_a_declared_level_that_is_never_seen(zero_weight):
    data = counts(A).assign(y=lambda d: d.y.map({0: 1, 1: 2, 2: 4}))
    data = pd.concat([data, pd.DataFrame({"x": [0], "y": 3, "n": 0})]) if zero_weight else data
    fit = jo.fit("y ~ x", data, levels=[1, 2, 3, 4], weights="n")
    assert is_fit_a(fit)
    assert "Levels never observed: 3" in str(fit.summary())
    assert fit.predict({"x": 1}).iloc[0].to_dict() == pytest.approx({1: 0.1, 2: 0.4, 3: 0, 4: 0.5})
    assert_allclose(fit.predict({"x": 1}, kind="cumulative"), [[0.1, 0.5, 0.5, 1]])
    assert fit.predict({"x": 1}, kind="class").tolist() == [4]


def test_stray_spaces_merge_and_stray_capitals_are_named():
    data = relabelled(WORDS).assign(x=lambda d: d.x.map({0: "off", 1: "on"})).astype(object)
    data.loc[0], data.loc[1, "y"] = [" off", "low "], "Low"
    assert is_fit_a(jo.fit("y ~ x", data.rename(columns={"x": " x "}), levels=WORDS))
    with pytest.raises(jo.DataError, match="'Low', 'low'"):
        jo.fit("y ~ x", data, family="multinomial")
    data.loc[[2, 15, 35], "x"] = "Off"
    with pytest.raises(jo.DataError, match=r"'x' has levels that differ only in capitals.*'Off', 'off'"):
        jo.fit("y ~ x", data, levels=WORDS)
    with pytest.warns(jo.OrdinalWarning, match="'off', 'Off'"):
        jo.fit("y ~ x", data.astype({"x": "category"}), levels=WORDS)


@pytest.mark.parametrize("odd", ["1,5", "n/a", "1 200", "12%"])
@pytest.mark.parametrize("column", ["z", "w"])
def test_numbers_read_as_text_are_named(odd, column):
    data = simulated(1).astype({column: str})
    data.loc[7, column] = odd
    with pytest.raises(jo.DataError, match=f"'{column}' holds numbers as text, such as '{odd}'"):
        jo.fit(f"y ~ x + {column}", data)


def test_codes_are_a_factor_when_the_formula_says_so():
    data = simulated(1)
    by_text, by_number = (jo.fit("y ~ C(w)", frame) for frame in (data.astype({"w": str}), data))
    pd.testing.assert_series_equal(by_text.params, by_number.params)
    assert_allclose(by_text.predict({"w": [2.0, 3]}), by_number.predict({"w": ["2", "3"]}))


def test_empty_rows_are_skipped():
    text = relabelled(WORDS).assign(note="seen").to_csv(index=False) + ",,\n, , \n"
    fit = jo.fit("y ~ x", pd.read_csv(io.StringIO(text)), levels=WORDS)
    assert is_fit_a(fit)
    assert "2 empty" in str(fit.summary())
    with pytest.raises(jo.DataError, match="missing in row 82"):
        jo.fit("y ~ x", pd.read_csv(io.StringIO(text + ",,not empty\n")), levels=WORDS)


@pytest.mark.parametrize("column", ["y", "x", "arm", "w", "shift", "g"])
def test_missing_values_raise_or_are_dropped_and_counted(column):
    data = simulated(2, deviation=1)
    model = {"formula": "y ~ x + arm + (1 | g)", "weights": "w", "offset": "shift", "quadrature": 1}
    holed = data.assign(**{column: data[column].where(~data.index.isin([4, 9]))}, unused=np.nan)
    before = holed.copy()
    with pytest.raises(jo.DataError, match=f"'{column}' is missing in rows 4, 9.*missing='drop'"):
        jo.fit(data=holed, **model)
    fit = jo.fit(data=holed, missing="drop", **model)
    pd.testing.assert_series_equal(fit.params, jo.fit(data=data.drop([4, 9]), **model).params)
    assert "2 with missing values" in str(fit.summary())
    pd.testing.assert_frame_equal(holed, before)


def test_zero_weights_are_absent_rows_and_twos_double_them():
    data = simulated(3).assign(w=2)
    junk = pd.DataFrame({"y": [9, 0], "x": [np.inf, np.nan], "arm": ["unheard of", "A"], "w": 0})
    fit = jo.fit("y ~ scale(x) + arm", pd.concat([junk, data]), weights="w")
    plain = jo.fit("y ~ scale(x) + arm", data)
    pd.testing.assert_series_equal(fit.params, plain.params)
    assert_allclose([fit.loglik, *fit.se], [2 * plain.loglik, *plain.se / np.sqrt(2)])


def test_tiny_weights_give_the_same_estimates():
    assert is_fit_a(jo.fit("y ~ x", counts(A).assign(n=lambda d: d.n * 1e-9), weights="n"))


def test_a_warning_points_at_the_callers_line():
    data = rows(A).assign(arm=pd.Categorical(["a", "A"] * 40))
    with pytest.warns(jo.OrdinalWarning, match="kept apart") as caught:
        jo.fit("y ~ x + arm", data)
    assert caught[0].filename == __file__


def test_the_intercept_column_names_and_spaces():
    data = simulated(4).assign(**{"arm1": lambda d: d.x, "dose (mg)": lambda d: d.z, "réponse finale": lambda d: d.y})
    plain = jo.fit("y ~ arm + x + log(z)", data)
    for start in ("", "0 +", "-1 +"):
        fit = jo.fit(f"`réponse finale` ~ {start} arm + arm1 + log(`dose (mg)`)", data)
        assert_allclose(fit.params, plain.params)
        assert fit.params.index[3:].tolist() == ["arm[T.b]", "arm[T.c]", "arm1", "log(`dose (mg)`)"]


def test_nonparallel_terms_match_once_parsed():
    fit = jo.fit("y ~ x * z + I(x ** 2)", simulated(5), nonparallel=["z : x", "I(x**2)"])
    assert {"x:z@0|1", "I(x ** 2)@2|3", "x", "z"} < set(fit.params.index)


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.convert_dtypes(),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: pa.table(d).to_pandas(types_mapper=pd.ArrowDtype),
        lambda d: d.astype({"x": object, "flag": object}).set_axis(["same"] * len(d)).iloc[::-1, ::-1],
        lambda d: pl.from_pandas(d).with_columns(
            pl.col("y").cast(pl.String).cast(pl.Enum(WORDS)), pl.col("arm").cast(pl.Categorical)
        ),
        pa.table,
    ],
)
def test_every_frame_library_gives_the_same_fit(convert):
    data = simulated(6, levels=3).assign(
        flag=lambda d: d.z > 2, y=lambda d: pd.Categorical.from_codes(d.y, WORDS, ordered=True)
    )
    data.loc[3, "x"] = data.loc[5, "arm"] = None
    expected, fit = (
        jo.fit("y ~ x + arm + flag", frame, missing="drop", weights="w") for frame in (data, convert(data))
    )
    pd.testing.assert_series_equal(fit.params, expected.params)
    assert_allclose(np.sort(fit.predict(convert(data)), axis=0), np.sort(expected.predict(data), axis=0))


def test_formulas_see_the_callers_functions():
    def halved(values):
        return values / 2

    assert jo.fit("y ~ halved(np.abs(x))", rows(A)).params.iloc[2] == pytest.approx(2 * LN3)


def test_code_in_a_formula_sees_columns_as_the_caller_has_them():
    def scale(values):
        return 10 * values

    data = simulated(9).assign(
        grade=lambda d: pd.Categorical(d.arm, ordered=True), small=lambda d: (60 * d.w).astype("uint8")
    )
    coded = jo.fit(
        "y ~ arm.map({'a': 1, 'b': 2, 'c': 4}) + I(grade > 'a') + C(small):x + I(small ** 2) + scale(z)", data
    )
    plain = data.assign(score=data.arm.map({"a": 1, "b": 2, "c": 4}), later=data.arm != "a")
    expected = jo.fit("y ~ score + later + C(w):x + I((60.0 * w) ** 2) + I(10 * z)", plain)
    assert_allclose(coded.params, expected.params, rtol=1e-6)


def test_later_edits_of_the_table_do_not_reach_the_fit():
    data = rows(A)
    fit = jo.fit("y ~ x", data)
    data["x"] = 5.0
    assert_allclose(fit.predict().iloc[0], [0.25, 0.5, 0.25])


@pytest.mark.parametrize(
    ("formula", "change", "options", "message"),
    [
        ("y ~ x", {"y": 1}, {}, "always 1"),
        ("y ~ x", {"w": 0}, {"weights": "w"}, "No rows"),
        ("y ~ x", {"x": np.inf}, {}, "'x' is infinite in rows 0, 1"),
        ("y ~ x", {"y": lambda d: d.y.replace(3, np.inf)}, {}, "infinite"),
        ("y ~ x", {"w": -1}, {"weights": "w"}, "'w' are negative"),
        ("y ~ x", {}, {"weights": "arm"}, "must hold numbers, but has 'a'"),
        ("y ~ x", {}, {"weights": np.ones(300)}, "name of a column"),
        ("y ~ x", {}, {"levels": [0, 1, 2]}, "has 3, which levels does not list"),
        ("y ~ x", {}, {"levels": [0, 1, 1, 2, 3]}, "repeated"),
        ("y ~ x", {}, {"missing": "dorp"}, "Did you mean 'drop'"),
        ("y ~ x", {}, {"nonparallel": "z"}, "not a term of the formula"),
        ("y ~ x", {}, {"penalty": jo.Ridge(-1)}, "0 or more"),
        ("y ~ x", {}, {"penalty": jo.Ridge(differences=1)}, "nothing to shrink"),
        ("y ~ x", {}, {"family": "multinomial", "offset": "shift"}, "cannot take an offset"),
        ("y ~ x + z", {}, {"family": "multinomial", "nonparallel": "x"}, "Every slope"),
        ("y ~ x + arm", {"arm": "a"}, {}, "'arm' is constant"),
        ("y ~ x + id", {"id": lambda d: "p" + d.index.astype(str)}, {}, "like an identifier"),
        ("y ~ day", {"day": lambda d: pd.to_datetime(d.g, unit="D")}, {}, "dates"),
        ("y ~ log(x)", {}, {}, r"log\(x\) is nan in rows"),
        ("y ~ Arm", {}, {}, "Did you mean 'arm'"),
        ("y ~ x + y", {}, {}, "cannot also be a predictor"),
        ("y ~ factor(w)", {}, {}, r"write C\(x\)"),
        ("y ~ x^2", {}, {}, r"Write I\(x \*\* 2\)"),
        ("y ~ I(x^2)", {}, {}, r"Write \*\*"),
        ("y ~ sqrt(z)", {}, {}, "Write np.sqrt"),
        ("y ~ I(x - x.mean())", {}, {}, "depends on the other rows"),
        ("y ~ I(x > x.median())", {}, {}, "depends on the other rows"),
        ("y ~ I(w - np.min(w))", {}, {}, "depends on the other rows"),
        ("y ~ day", {"day": lambda d: pd.to_datetime(d.g, unit="D").dt.date}, {}, "dates"),
        ("y ~ C + C(w)", {"C": lambda d: d.x}, {}, "both a column and a function"),
        ("y ~ C(w, levels=[1, 2])", {}, {}, "takes the values 3"),
        ("x + z", {}, {}, "response ~ terms"),
        ("y ~ x + (z", {}, {}, "cannot be parsed"),
    ],
)
def test_bad_input_is_named(formula, change, options, message):
    with pytest.raises(jo.DataError, match=message):
        jo.fit(formula, simulated(7).assign(**change), **options)


def test_other_mistakes():
    with pytest.raises(jo.DataError, match="No rows"):
        jo.fit("y ~ x", rows(A).head(0))
    with pytest.raises(jo.DataError, match="2 columns named 'x'"):
        jo.fit("y ~ x", rows(A)[["x", "x", "y"]])
    with pytest.raises(jo.DataError, match=r"only column is 'x;y'.*sep="):
        jo.fit("y ~ x", pd.read_csv(io.StringIO(rows(A).to_csv(sep=";", index=False))))
    with pytest.raises(TypeError, match="weight"):
        jo.fit("y ~ x", counts(A), weight="n")


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.table])
def test_booleans_dates_and_accents(library):
    data = simulated(9, deviation=1).assign(flag=lambda d: 1.0 * (d.z > 2))
    expected = jo.fit("y ~ x + I(x ** 2) + flag + arm + (1 | g)", data, quadrature=1)
    # The second spelling of each accent is a letter and a combining mark, as macOS writes it.
    arm = data.arm.where(data.arm != "c", np.where(data.h > 3, "é", "e\u0301"))
    columns = {"qualite\u0301": data.y, "dose é": data.x, "\N{MICRO SIGN}g": data.x, "flag": data.flag > 0, "arm": arm}
    table = library(pd.DataFrame(columns | {"visit day": pd.to_datetime(data.g, unit="D")}))
    fit = jo.fit("qualité ~ `dose é` + I(\N{MICRO SIGN}g ** 2) + flag + arm + (1 | `visit day`)", table, quadrature=1)
    assert_allclose(fit.params, expected.params, atol=1e-8)
    assert_allclose(fit.predict(table), expected.predict(data), atol=1e-8)


def test_traps_of_formulaic():
    data = simulated(10).assign(**{"a b": lambda d: d.x, "a-b": lambda d: d.z, "c.d": lambda d: d.z})
    assert jo.fit("y ~ exp10(z)", data).loglik == pytest.approx(jo.fit("y ~ I(10 ** z)", data).loglik)
    assert jo.fit("y ~ np.log(`g` + 1)", data).loglik == jo.fit("y ~ np.log(g + 1)", data).loglik
    assert jo.fit("y ~ center(`a b`) + center(`a-b`)", data).loglik == pytest.approx(jo.fit("y ~ x + z", data).loglik)
    for formula, message in {
        "y ~ C()(.)": "cannot be",
        "y ~ center(`x`) + center(` x`)": "one spelling",
        "y ~ np.log(c.d)": "as in `c.d`",
    }.items():
        with pytest.raises(jo.DataError, match=message):
            jo.fit(formula, data)


def test_a_function_whose_meaning_changes_after_the_fit_is_noticed():
    settings, data = {"power": 2}, simulated(11)

    def raised(column):
        return column ** settings["power"]

    fit = jo.fit("y ~ raised(z)", data)
    settings["power"] = 3
    for tool in (fit.predict, fit.update, lambda: jo.check_validity(fit)):
        with pytest.raises(jo.DataError, match="Restore 'raised'"):
            tool()


def test_a_sentinel_that_would_overflow_and_complex_numbers():
    data = simulated(12)
    with pytest.raises(jo.DataError, match=r"1e\+300, too large to compute with, in row 7"):
        jo.fit("y ~ x", data.assign(x=data.x.where(data.index != 7, 1e300)))
    with pytest.raises(jo.DataError, match="complex"):
        jo.fit("y ~ x", data.assign(x=data.x * 1j))


def test_repeated_arrow_columns_lazy_frames_and_seeds(wine):
    with pytest.raises(jo.DataError, match="share a name"):
        jo.fit("y ~ x", pa.table([[0, 1]] * 3, ["y", "x", "x"]))
    with pytest.raises(jo.DataError, match="collect"):
        jo.fit("y ~ x", pl.from_pandas(simulated(0)).lazy())
    fit = jo.fit("rating ~ temp", wine)
    assert jo.simulate(fit, seed=jax.random.key(1)).equals(jo.simulate(fit, seed=jax.random.PRNGKey(1)))
    with pytest.raises(jo.DataError, match="seed='a'"):
        jo.simulate(fit, seed="a")


def test_a_dot_takes_columns_named_0_and_1_but_no_stored_index():
    data = simulated(13)[["y", "x", "z"]]
    expected = jo.fit("y ~ x + z", data).loglik
    for table in (data.set_axis(["y", 0, 1], axis=1), pa.table(data.set_axis(pd.Index(data.z**2, name="id")))):
        assert jo.fit("y ~ .", table).loglik == pytest.approx(expected)


def test_a_known_group_never_silently_becomes_a_new_one():
    data = simulated(14, deviation=1)
    days = pd.to_datetime(data.g, unit="D")
    for own in (days.dt.tz_localize("Europe/Oslo"), days.dt.date):
        fit = jo.fit("y ~ x + (1 | g)", data.assign(g=own), quadrature=1)
        assert_allclose(fit.predict(pl.from_pandas(data.assign(g=own))), fit.predict())
    for own, new in ((data.g.map("{:03}".format), data.g), ("Site " + data.g.astype(str), "site 1")):
        with pytest.raises(jo.DataError, match="looks like the fitted group"):
            jo.fit("y ~ x + (1 | g)", data.assign(g=own), quadrature=1).predict(data.assign(g=new))


def test_slips_of_notation_in_labels():
    data = simulated(15)
    expected = jo.fit("y ~ arm + C(h)", data)
    slipped = data.assign(h=1.0 * data.h, arm=data.arm.where(data.x < 1, data.arm + "\u200b"))
    pd.testing.assert_series_equal(jo.fit("y ~ arm + C(h)", slipped).params, expected.params)
    codes = data.arm.map({"a": "1.1", "b": "1.10", "c": "1.2"})
    assert jo.fit("y ~ C(arm) + C(h)", data.assign(arm=codes)).loglik == pytest.approx(expected.loglik)
    for column, message in (
        (data.arm.where(data.x < 1, data.arm + "."), "notation"),
        (data.arm.where(data.x < 1, "\N{FULLWIDTH LATIN SMALL LETTER A}"), "notation"),
        (data.z.round(1).astype(str) + " mg", "numbers as text"),
        (np.array(["0", "1", "?", ".", "?", ".", "?"])[data.h], "numbers as text"),
    ):
        with pytest.raises(jo.DataError, match=message):
            jo.fit("y ~ arm", data.assign(arm=column))
    with pytest.raises(jo.DataError, match="'g' is missing"):
        jo.fit("y ~ x + (1 | g)", data.assign(g=pd.arrays.ArrowExtensionArray(pa.array([np.nan, *data.g[1:] / 2]))))
