"""When two values or labels are one level."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from samples import assert_same_fit, simulated

import jaxordinal as jo
from jaxordinal.frames.tables.rounding import representatives

BASELINES = np.round(np.random.default_rng(0).uniform(20, 900, 80), 1)
SPELLINGS = {
    "sum": lambda y: np.where(y == 0.3, 0.1 + 0.2, y),
    "change": lambda y: (BASELINES + y) - BASELINES,
    "rescaled change": lambda y: ((BASELINES + 3 * y) - BASELINES) / 3,
    "float32": lambda y: y.astype(np.float32).astype(float),
    "float32 change": lambda y: ((BASELINES + y).astype(np.float32) - BASELINES.astype(np.float32)).astype(float),
}


@pytest.mark.parametrize("levels", [[0.1, 0.3, 0.5], [-0.3, 0, 0.3]])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_values_that_differ_by_rounding_are_one_level(spelling, levels, tmp_path):
    y = np.repeat(levels, [10, 60, 10])
    data = pd.DataFrame({"arm": np.repeat([0, 1], 80), "y": [*y, *SPELLINGS[spelling](y)]})[::-1]
    assert data.y.nunique() > 3
    for number, half in enumerate((data[:80], data[80:])):
        half.to_parquet(tmp_path / f"{number}.parquet")
    fits = [
        jo.fit("y ~ arm", table) for table in (data, pl.from_pandas(data), data.astype({"y": "category"}), tmp_path)
    ]
    for fit in (*fits, jo.fit("y ~ arm", data, levels=levels)):
        assert fit.levels == levels
        assert fit.params["arm"] == pytest.approx(0, abs=1e-9)
        assert -160 * jo.scores(fit, data).log == pytest.approx(fit.loglik)


def test_factors_groups_clusters_and_subgroups_follow_the_same_rule(tmp_path):
    clean = simulated(1, deviation=1).assign(dose=lambda d: d.h / 10)
    noisy = clean.assign(dose=(clean.dose + clean.g * 1.1) - clean.g * 1.1)
    assert noisy.dose.nunique() > 14
    for formula, options in [
        ("y ~ C(dose)", {}),
        ("y ~ C(2 * dose)", {}),
        ("y ~ x + (1 | dose)", {"quadrature": 1}),
        ("y ~ x", {"cluster": "dose"}),
    ]:
        fit, expected = (jo.fit(formula, data, **options) for data in (noisy, clean))
        assert_same_fit(fit, expected)
        assert_allclose(expected.predict(noisy), fit.predict(clean), atol=1e-8)
    noisy.to_parquet(tmp_path / "rows.parquet")
    assert_same_fit(jo.fit("y ~ x", tmp_path, cluster="dose"), expected)
    assert len(jo.marginal_effects(fit, by="dose")) == 7 * 4


@pytest.mark.parametrize(
    "values",
    [
        [1e15, 1e15 + 1, 5e15],
        [0, 1e-20, 1e-15, 0.5],
        [0, 1 / 3e20, 1 / 3e15, 0.5],
        [0.001, 0.002, 1e9],
        [1 / 65536, 1 / 32768, 1 / 256],
        [0, 2**-15, 1],
        [0, 3 * 1e-15, 1],
        [0, np.float32(1e-15), 1],
        [0, *2.0 ** -np.arange(30)],
        [1.7e9 + 0.123, 1.7e9 + 0.124, 1.7e9 + 500],
        np.arange(2**16) / 2**16,
        np.random.default_rng(0).normal(size=200_000),
        np.unique(np.random.default_rng(0).normal(size=20_000).astype(np.float32)),
        np.exp(30 * np.random.default_rng(0).normal(size=50)),
    ],
)
def test_values_that_really_differ_stay_apart(values):
    assert representatives(np.array(values, float)).tolist() == list(range(len(values)))


@pytest.mark.parametrize("seed", range(20))
def test_change_scores_of_any_precision_get_their_true_levels(seed):
    rng = np.random.default_rng(seed)
    digits, dtype = rng.integers(1, 3), [np.float32, np.float64][seed % 2]
    before = rng.integers(10 ** rng.integers(2, 5), size=400)
    change = rng.integers(-6, 7, 400)
    scores = ((before + change) / 10**digits).astype(dtype) - (before / 10**digits).astype(dtype)
    values, codes = np.unique(scores, return_inverse=True)
    assert (np.unique(representatives(values)[codes], return_inverse=True)[1] == change + 6).all()


@pytest.mark.parametrize(("start", "dtype"), [(2**55, "float64"), (10**18, "float64"), (2**25, "float32")])
def test_identifiers_that_floats_have_rounded_are_refused(start, dtype, tmp_path):
    data = simulated(2, groups=20).assign(g=lambda d: start + 2 * d.g * (1 + start // 10**17))
    rounded = data.astype({"g": dtype})
    rounded.to_parquet(tmp_path / "rows.parquet")
    for formula, table, options in [
        ("y ~ x + (1 | g)", rounded, {}),
        ("y ~ C(g)", rounded, {}),
        ("y ~ x", rounded, {"cluster": "g"}),
        ("y ~ x", tmp_path, {"cluster": "g"}),
    ]:
        with pytest.raises(jo.DataError, match=r"'g' holds labels as float.*dtype='Int64'"):
            jo.fit(formula, table, **options)
    fit = jo.fit("y ~ x + (1 | g)", data, quadrature=1)
    assert len(fit.modes["g"]) == 20
    with pytest.raises(jo.DataError, match="holds labels as float"):
        fit.predict(rounded)


def test_huge_round_quantities_are_levels_like_any_others():
    data = simulated(3)
    assert jo.fit("y ~ C(w)", data.assign(w=data.w * 1e18)).loglik == pytest.approx(jo.fit("y ~ C(w)", data).loglik)


def test_a_list_of_levels_settles_every_kind_of_lookalike():
    data = simulated(4, levels=3)
    words = np.array([["low", "LOW."], ["mid point", "Mid  point"], ["3", "\N{FULLWIDTH DIGIT THREE}.0"]])
    fit = jo.fit("y ~ x", data.assign(y=words[data.y, data.g % 2]), levels=words[:, 0])
    assert_allclose(fit.params, jo.fit("y ~ x", data).params)


def assert_levels_are(values, truth):
    distinct, codes = np.unique(values, return_inverse=True)
    found = representatives(distinct.astype(float))[codes]
    assert np.unique(found, return_inverse=True)[1].tolist() == np.unique(truth, return_inverse=True)[1].tolist()


@pytest.mark.parametrize("scale", [1, 100, 2.2, 1 / 3])
def test_a_rescaled_remainder_is_zero_and_blocks_no_other_merge(scale):
    assert_levels_are(np.array([0, 0.1 + 0.2 - 0.3, 0.1]) * scale, [0, 0, 1])
    assert_levels_are(np.array([0, 0.1 + 0.2 - 0.3, 0.3, 0.1 + 0.2, 0.5]) * scale, [0, 0, 3, 3, 5])


def test_tiny_doses_block_no_other_merge():
    assert_levels_are([0, 1e-20, 1e-15, 0.3, 0.1 + 0.2, 0.7, float(np.float32(0.7))], [0, 1, 2, 3, 3, 4, 4])


@pytest.mark.parametrize("seed", range(40))
def test_rescaled_scores_get_the_levels_of_their_exact_arithmetic(seed):
    rng = np.random.default_rng(seed)
    scale, unit = [100, 25, 2.2, 1 / 3, np.pi][seed % 5], 10.0 ** rng.integers(1, 3)
    before, change = rng.integers(10 ** rng.integers(2, 5), size=400), rng.integers(-6, 7, 400)
    assert_levels_are((before / unit + change / unit + 0.1 - before / unit - 0.1) * scale, change)
    narrow = ((before + change) / unit).astype(np.float32) - (before / unit).astype(np.float32)
    assert_levels_are(narrow.astype(float) * scale, change)
    assert_levels_are(narrow * np.float32(scale), change)
    n_items = rng.integers(3, 13)
    first, second = rng.integers(1, 6, (2, 400, n_items))
    assert_levels_are((first.mean(1) - second.mean(1)) * 25, (first - second).sum(1))
    assert_levels_are(((first / n_items).sum(1) - (second / n_items).sum(1)) * scale, (first - second).sum(1))


@pytest.mark.parametrize("seed", range(40))
def test_columns_that_rounding_has_not_split_keep_their_values(seed):
    rng = np.random.default_rng(seed)
    noise, whole = rng.normal(size=(size := [30, 300, 3000][seed % 3])), rng.integers(4, size=size)
    for values in (
        noise,
        noise.astype(np.float32),
        np.exp(30 * noise),
        np.append(noise, [0, 1e15]),
        1.7e9 + noise,
        whole + 1e-4 * noise,
        (1 + whole + rng.integers(3, size=size) / 1000).astype(np.float32),
        rng.integers(2**16, size=size) / 2**16,
        np.append(0, 2.0 ** -rng.integers(21, size=3)),
        np.append([0, 1], 10.0 ** -rng.integers(30, size=3) * 3),
    ):
        assert_levels_are(values, values)


def test_a_few_rows_find_the_levels_that_the_whole_column_has(tmp_path):
    clean = simulated(5).assign(y=lambda d: d.y * 0.1 * 2.2, dose=lambda d: d.w * 0.1 * 2.2)
    before = np.resize(BASELINES, len(clean))
    changes = {
        name: ((before + clean[name] / 2.2).astype(np.float32) - before.astype(np.float32)).astype(float) * 2.2
        for name in ("y", "dose")
    }
    noisy = clean.assign(**changes)
    for number in range(10):
        noisy[number::10].to_parquet(tmp_path / f"{number}.parquet")
    expected = jo.fit("y ~ x + C(dose)", clean)
    for table in (noisy, tmp_path):
        fit = jo.fit("y ~ x + C(dose)", table)
        assert_allclose(fit.params, expected.params, atol=1e-8)
        assert_allclose(fit.predict(noisy[:1]), expected.predict(clean[:1]), atol=1e-8)
