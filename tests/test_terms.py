"""Terms that Python or formulaic would evaluate to something that their author did not mean."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from samples import assert_same_fit, simulated

import jaxordinal as jo


@pytest.mark.parametrize("tie", [0, 2, 3])
@pytest.mark.parametrize("spline", ["bs(z, df=5)", "bs(z, df=12)", "bs(z, df=5, degree=1)"])
def test_a_spline_of_a_column_with_one_very_common_value(spline, tie, tmp_path):
    data = simulated(1, n=600).assign(z=lambda d: d.z.where(d.index % 5 > 2, tie))
    fit = jo.fit(f"y ~ {spline}", data)
    assert fit.params.notna().all()
    if tie == 2:
        assert np.ptp(fit.predict({"z": [2 - 1e-9, 2, 2 + 1e-9]}).to_numpy(), axis=0).max() < 1e-5
    data.to_parquet(tmp_path / "rows.parquet")
    assert_same_fit(jo.fit(f"y ~ {spline}", tmp_path), fit, 1e-6)


def test_knots_in_any_order(tmp_path):
    data = simulated(2)
    data.to_parquet(tmp_path / "rows.parquet")
    expected = jo.fit("y ~ bs(x, knots=[-1, 0, 1])", data)
    for table in (data, tmp_path):
        assert_allclose(jo.fit("y ~ bs(x, knots=[1, -1, 0])", table).predict(data), expected.predict(), atol=1e-9)
        with pytest.raises(jo.DataError, match=r"knots -9\.0 lie outside"):
            jo.fit("y ~ bs(x, knots=[-9, 0])", table)


@pytest.mark.parametrize(
    "term",
    [
        "I((x > 0) + (z > 2))",
        "I(p + q)",
        "np.add(p, x > 0)",
        "p.add(q)",
        "center(p + ~q + z)",
        "I(`is p` + z.between(1, 2))",
    ],
)
def test_a_sum_of_truth_values_is_never_a_logical_or(term):
    data = simulated(3).assign(p=lambda d: d.x > 0, q=lambda d: (d.z > 2).astype("boolean"))
    with pytest.raises(jo.DataError, match="adds truth values"):
        jo.fit(f"y ~ {term}", data.assign(**{"is p": data.p}))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("I(-(x > 0) * x)", "negates truth values"),
        ("I(z * -p)", "negates truth values"),
        ("center(-`is p`)", "negates truth values"),
        ("np.negative(p)", "negates truth values"),
        ("I((x > 0) - (z > 2))", "subtracts truth values"),
        ("np.subtract(p, q)", "subtracts truth values"),
        ("p.rsub(q)", "subtracts truth values"),
        ("I(True - p)", "subtracts truth values"),
        ("p.radd(other=q)", "adds truth values"),
        ("I(x * (p + True))", "adds truth values"),
        ("I(+p + q)", "adds truth values"),
        ("np.exp(p)", "only three digits"),
    ],
)
def test_other_arithmetic_on_truth_values(term, message):
    data = simulated(3).assign(p=lambda d: d.x > 0, q=lambda d: d.z > 2)
    with pytest.raises(jo.DataError, match=message):
        jo.fit(f"y ~ {term}", data.assign(**{"is p": data.p}))


@pytest.mark.parametrize(
    "term", ["I(-1 * (x > 0) * x)", "I(-x * (x > 0))", "I((1 * (x < 0) - (x != 0)) * x)", "I((~(x > 0) - 1) * x)"]
)
def test_arithmetic_that_counts_truth_values_as_0_and_1(term):
    data = simulated(3).assign(hinge=lambda d: -d.x.clip(0))
    assert_allclose(jo.fit(f"y ~ {term}", data).params, jo.fit("y ~ hinge", data).params)


def test_the_count_that_the_message_suggests():
    data = simulated(3).assign(count=lambda d: np.sum([d.x > 0, d.z > 2], axis=0))
    assert_allclose(jo.fit("y ~ I(1 * (x > 0) + (z > 2))", data).params, jo.fit("y ~ count", data).params)


@pytest.mark.parametrize("term", ["np.maximum(x, z, shift)", "np.log(z, shift)", "log(z, 2)", "np.abs(x, out=shift)"])
def test_an_argument_that_numpy_would_write_to_is_refused(term):
    with pytest.raises(jo.DataError, match="the place to write its result"):
        jo.fit(f"y ~ {term}", simulated(4))


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
def test_no_term_can_write_to_the_callers_table(library):
    writing = []

    def careless(column):
        values = column.to_numpy()
        if writing:
            values *= 2
        return column

    data = library(simulated(4))
    fit = jo.fit("y ~ careless(x)", data)
    writing.append(True)
    for tool in (lambda: fit.predict(data), lambda: fit.update(formula="y ~ careless(z)", data=data)):
        with pytest.raises(jo.DataError, match=r"read-only|Restore 'careless'"):
            tool()
    assert_allclose(data[["x", "z"]], simulated(4)[["x", "z"]])


@pytest.mark.parametrize(
    "term",
    [
        "I(x.groupby(pair).transform('mean'))",
        "I(x.cummax())",
        "I(x.clip(upper=x.mean() + 5 * x.std()))",
        "I(x.clip(lower=np.mean(x) - 500 * np.std(x)))",
        "np.minimum(z, 100 * z.median())",
        "winsorized(x)",
        "I(w.cummin())",
        "I(h.clip(upper=h.quantile(0.9)))",
        "I(g.clip(lower=g.quantile(0.1)))",
        "I(x.sort_values().to_numpy())",
        "I(x.rolling(2, min_periods=1).max())",
        "np.maximum.accumulate(x)",
        "C(pd.qcut(x, 3, labels=False))",
    ],
)
def test_a_term_that_depends_on_its_batch_is_refused(term):
    def winsorized(column):
        return column.clip(upper=column.mean() + 10 * column.std())

    data = simulated(5).assign(pair=lambda d: d.index.where(d.index != 200, 41))
    with pytest.raises(jo.DataError, match="depends on the other rows"):
        jo.fit(f"y ~ {term}", data)


def test_a_single_number_that_does_not_depend_on_the_rows():
    data = simulated(5)
    assert_allclose(jo.fit("y ~ I(x * np.ones(len(x)))", data).params, jo.fit("y ~ x", data).params)


@pytest.mark.parametrize(
    ("term", "column"),
    [
        ("I(center(x) * center(x))", lambda d, m: (d.x - m) ** 2),
        ("I(center(`the x`) * `the x`)", lambda d, m: (d.x - m) * d.x),
        ("I(`the x` * center(`the x`))", lambda d, m: (d.x - m) * d.x),
        ("np.abs(center(x))", lambda d, m: (d.x - m).abs()),
        ("center(data=x)", lambda d, m: d.x - m),
        ("center(Q('True'))", lambda d, m: d.x - m),
    ],
)
def test_a_transform_keeps_its_state_wherever_it_is_called(term, column):
    data = simulated(5).assign(**{"the x": lambda d: d.x, "True": lambda d: d.x})
    data["expected"] = column(data, data.x.mean())
    assert_allclose(jo.fit(f"y ~ {term}", data).predict(data[:3]), jo.fit("y ~ expected", data).predict(data[:3]))


@pytest.mark.parametrize(
    "term",
    [
        "C(h, levels=range(10**6))",
        "C(h, levels=range(10**12))",
        "C(pd.Categorical(h, range(10**6)))",
        "bs(x, knots=range(10**12))",
        "I(bs(x, df=10**9) + x)",
    ],
)
def test_too_many_columns_are_refused_before_any_is_made(term):
    with pytest.raises(jo.DataError, match=r"may have up to|the limit is"):
        jo.fit(f"y ~ {term}", simulated(5))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (". - G", "Did you mean 'g'"),
        (". - (x + G)", "no column 'G'"),
        (". - G - x:G", "Did you mean 'g'"),
        (". + x:z - (G + x:G)", "Did you mean 'g'"),
        (". + -G - z:(x + G)", "Did you mean 'g'"),
        (". - C(g) - x:C(g)", "subtracts C"),
        ("x + (x + z - Z | g)", "subtracts Z"),
        (". - C(g)", "subtracts C"),
        ("x * z - x:Z", "'Z'"),
    ],
)
def test_subtracting_what_is_not_there(terms, message):
    with pytest.raises(jo.DataError, match=message):
        jo.fit(f"y ~ {terms}", simulated(6)[["y", "x", "z", "g"]])


@pytest.mark.parametrize("option", ["scale", "nonparallel"])
def test_an_option_that_subtracts_what_is_not_there(option):
    with pytest.raises(jo.DataError, match="subtracts Z"):
        jo.fit("y ~ x * z", simulated(6), **{option: "x * z - x:Z"})


@pytest.mark.parametrize("terms", ["x * C(g) - C(g) - x:C(g)", "(x + log(z)) - log(z)", ". - z - g - x:g"])
def test_subtracting_what_was_added(terms):
    data = simulated(6)[["y", "x", "z", "g"]]
    assert_same_fit(jo.fit(f"y ~ {terms}", data), jo.fit("y ~ x", data))


def test_subtracting_a_column_that_has_another_role_and_options_as_people_write_them():
    data = simulated(6)[["y", "x", "z", "g", "w"]]
    expected = jo.fit("y ~ x + z", data, weights="w", nonparallel="x", covariance="sandwich")
    marked = {"x": True, "z": np.False_}
    assert_same_fit(
        jo.fit(
            "y ~ . - g - w", data, weights="w", nonparallel=marked, scale=None, robust=np.True_, covariance="sandwich"
        ),
        expected,
    )
    with pytest.raises(jo.DataError, match="True or False"):
        jo.fit("y ~ x", data, nonparallel={"x": 0})


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("as.factor(y) ~ x", "name alone"),
        ("ordered(y) ~ x", "name alone"),
        ("y ~ as.factor(g)", r"write C\(x\)"),
        ("y ~ C(as.factor(g))", r"write C\(x\)"),
        ("y ~ x + I(2 * as.numeric(g))", r"astype\(float\)"),
        ("y ~ is.na(x)", "beforehand"),
        ("y ~ I(as.Date(x))", "as.Date is R's"),
        ("y ~ np.log(h + 1, 10)", r"np\.log10"),
        ("y ~ log(z, base=2)", r"np\.log2"),
        ("y ~ rcs(x, 2)", "3 or more distinct knots"),
        ("y ~ relevel(arm, ref='b')", r"C\(x, Treatment\("),
        ("y ~ relevel(factor(arm), ref=b)", r"C\(x, Treatment\("),
        ("y ~ I(2 * ifelse(x > 0, 1, 0))", "np.where"),
        ("y ~ cr(x, df=4)", "constraints='center'"),
    ],
)
def test_rs_spellings_get_their_counterparts(formula, message):
    with pytest.raises(jo.DataError, match=message):
        jo.fit(formula, simulated(7))


def test_a_path_to_a_csv_file():
    with pytest.raises(jo.DataError, match=r"pd\.read_csv"):
        jo.fit("y ~ x", "ratings.CSV")
    with pytest.raises(jo.DataError, match=r"pd\.read_csv"):
        jo.fit("y ~ x", simulated(7)).predict("ratings.csv")


def test_big_endian_and_128_bit_columns():
    data = simulated(8)
    model = {"formula": "y ~ x + h + C(w)", "cluster": "g"}
    swapped = data.astype({"y": ">i4", "x": ">f8", "h": ">i2", "w": ">f4", "g": ">u8"})
    wide = pl.from_pandas(data).cast(dict.fromkeys("yhwg", pl.Int128)).with_columns(pl.col("g") + 2**100)
    for table in (swapped, wide):
        fit = jo.fit(data=table, **model)
        assert_same_fit(fit, jo.fit(data=data, **model))
        assert_allclose(fit.predict(table), fit.predict(data))


def test_a_long_plain_sum_is_parsed_as_any_other():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 120))).add_prefix("v ").assign(y=np.arange(400) % 3)
    assert_same_fit(jo.fit("y ~ `v 7` + .", data), jo.fit("y ~ `v 7` + . + 1", data))
