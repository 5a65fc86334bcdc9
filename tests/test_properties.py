"""Seeded properties of `fit` on random models, awkward tables and mangled formulas. Set FUZZ for a longer run."""

import os
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from samples import assert_same_fit, simulated
from scipy.special import log_expit

import jaxordinal as jo
from jaxordinal.api import table_to_record
from jaxordinal.frames.formula.syntax import parse
from jaxordinal.frames.new_rows import NewRows
from jaxordinal.frames.tables.table import Table

EFFORT = int(os.environ.get("FUZZ", 150)) // 150
MODELS = [
    ("y ~ x + z + arm", {"weights": "w", "offset": "shift"}),
    ("y ~ x * arm + bs(z, df=4, extrapolation='extend')", {"link": "probit", "cluster": "g"}),
    ("y ~ x + z + arm", {"nonparallel": "z", "penalty": jo.Ridge(1, 2)}),
    ("y ~ x + z", {"family": "adjacent", "scale": "z"}),
    ("y ~ x + z + (1 + z | g)", {"quadrature": 1}),
]


@pytest.mark.parametrize("seed", range(2 * EFFORT))
@pytest.mark.parametrize(("formula", "options"), MODELS)
def test_a_fit_does_not_depend_on_how_its_table_is_held(formula, options, seed, tmp_path):
    rng, data = np.random.default_rng(seed), simulated(seed, n=500, groups=25, deviation=1)
    fit = jo.fit(formula, data, **options)
    expected = fit.predict(data)

    shuffled = data.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
    labelled = shuffled.set_axis(pd.MultiIndex.from_arrays([shuffled.arm, shuffled.h], names=["x", None]))
    nullable, arrow = (shuffled.convert_dtypes(dtype_backend=backend) for backend in ("numpy_nullable", "pyarrow"))
    for table in (labelled, nullable, arrow, pl.from_pandas(shuffled), pa.table(shuffled)):
        other = jo.fit(formula, table, **options)
        assert_same_fit(other, fit, 1e-6)
        predicted = other.predict(table)
        assert_allclose(predicted, expected.loc[shuffled.index], atol=1e-6)
        assert predicted.index.equals(table.index if isinstance(table, pd.DataFrame) else pd.RangeIndex(500))

    unit = rng.choice([-1, 1]) * 10 ** rng.uniform(-6, 6)
    moved = data.assign(z=unit * (data.z + rng.uniform(-100, 100) * ("scale" not in options) + 3))
    other = jo.fit(formula, moved, **options)
    assert other.loglik == pytest.approx(fit.loglik, abs=1e-6)
    other.save(tmp_path / "fit.json")
    assert_allclose(jo.load(tmp_path / "fit.json").predict(moved), expected, atol=1e-6)


def _some(column, rng, value):
    return column.astype(object).where(rng.random(len(column)) > 0.1, value)


AWKWARD = [
    lambda c, rng: c.astype(str),
    lambda c, rng: " " + c.astype(str) + " ",
    lambda c, rng: c.astype(str).str.replace(".", ","),
    lambda c, rng: _some(c, rng, None),
    lambda c, rng: _some(c, rng, rng.choice(["", " ", "n/a", "A", "?"])),
    lambda c, rng: _some(c, rng, [np.inf, -1, 1e300, 1e-300, pd.NaT, pd.NA, True, b"a"][rng.integers(8)]),
    lambda c, rng: _some(c, rng, None).convert_dtypes(),
    lambda c, rng: c.astype("category"),
    lambda c, rng: c.astype("category").cat.set_categories(c.dropna().unique()[1:], ordered=True),
    lambda c, rng: c.map(lambda _: c.iloc[0]),
    lambda c, rng: c.map(lambda _: np.nan),
    lambda c, rng: c.map(lambda value: [value]),
    lambda c, rng: c.map(lambda value: (value, 1)),
    lambda c, rng: c == c.iloc[0],
    lambda c, rng: pd.Series(pd.to_datetime(pd.factorize(c)[0], unit="D")),
    lambda c, rng: pd.Series(pd.to_timedelta(pd.factorize(c)[0], unit="D")),
    lambda c, rng: pd.Series(pd.factorize(c)[0] * [1e-200, 1e200, 1j, 0.5][rng.integers(4)]),
    lambda c, rng: pd.Series(pd.factorize(c)[0].astype(rng.choice(["uint8", "float16", "uint64", "longdouble"]))),
    lambda c, rng: pd.Series(pd.arrays.SparseArray(pd.factorize(c)[0])),
    lambda c, rng: c.sort_values(key=pd.Series.isna if c.dtype == object else None, ignore_index=True),
]


def assert_no_step_is_better(record, rng):
    problem, found = record.problem, record.optimum.parameters
    change = 1e-4 * rng.normal(size=len(found.shared)) * found.shared
    for slopes in (found.shared + change, found.shared - change):
        location = slopes @ problem.design.shared + (0 if problem.design.offset is None else problem.design.offset)
        ends = np.array([-np.inf, *found.thresholds, np.inf])
        low, high = ends[problem.y] - location, ends[problem.y + 1] - location
        own = log_expit(high) + log_expit(-low) + np.log(-np.expm1(low - high))
        assert problem.frequencies @ own <= record.optimum.loglik * (1 - 1e-9)


def must_fit(changes, n_rows, options):
    """Whether these changes, by column, leave a table that means just what the clean one does."""
    unused = {
        column for column, option in (("w", "weights"), ("shift", "offset"), ("g", "cluster")) if option not in options
    }
    return n_rows == 60 and all(name in unused or name in HARMLESS.get(kind, ()) for name, kind in changes.items())


# For some kinds of change, the columns in which they must make no difference.
LABELS = ("arm", "y", "w", "shift", "g")
HARMLESS = {0: LABELS, 1: LABELS, 7: LABELS, 14: ["g"], 15: ["g"], 17: ["g"], 18: ["g"]}


def test_an_awkward_table_gives_a_verified_optimum_or_an_ordinal_error():
    """The optimum is checked apart from the fit: no small change of a slope raises the log-likelihood."""
    fitted = demanded = 0
    for seed in range(300 * EFFORT):
        rng = np.random.default_rng(seed)
        clean = simulated(seed, n=int(rng.choice([1, 4, 12, 60, 60, 60, 60])), levels=3, groups=5)
        names = rng.choice(["x", "arm", "y", "w", "shift", "g"], rng.integers(1, 3), replace=False)
        changes = {name: rng.choice(list(HARMLESS) if rng.random() < 0.3 else len(AWKWARD)) for name in names}
        data = clean.assign(**{name: AWKWARD[kind](clean[name], rng) for name, kind in changes.items()})
        choices = {"weights": "w", "offset": "shift", "cluster": "g", "missing": "drop", "nonparallel": "z"}
        options = {name: value for name, value in choices.items() if rng.random() < 0.5}
        if must_fit(changes, len(data), options):
            demanded += 1
            assert_same_fit(*(jo.fit("y ~ x + z + arm", own, **options) for own in (data, clean)), 1e-6)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", jo.OrdinalWarning)
            try:
                fit = jo.fit("y ~ x + z + arm", data, **options)
            except jo.OrdinalError:
                continue
        fitted += 1
        assert np.isfinite(fit._record.optimum.parameters.flat()).all(), seed
        assert np.isfinite(fit.params).all() or "Aliased" in str(fit.summary()), seed
        assert str(fit.summary())
        total_weight = fit._record.problem.frequencies.sum()
        assert -total_weight * jo.scores(fit).log == pytest.approx(fit.loglik, rel=1e-8), seed
        if "nonparallel" not in options:
            assert_no_step_is_better(fit._record, rng)
    assert fitted > demanded > 30 * EFFORT


PIECES = "x g h 1 0 2 ( ( ) ) | | || + + - : / ~ ` * (1|g) (x||g/h) C( . [ ] ' { } % ^ , é \\ # `a|b` %in%".split()  # noqa: SIM905
SOUND = ["x + ( 1 + x | g / h ) + z", "C( h ) * I( x ** 2 ) + np.log( z )", "bs( z , df= 4 ) : arm + center( x ) - 1"]


def test_a_mangled_formula_gives_a_design_that_can_be_repeated_or_a_data_error(monkeypatch):
    """Every term is evaluated on real rows. Only the optimiser is left out, which would compile each model."""

    class Reached(Exception):
        pass

    def stop(solve, model, rows, tally):
        raise Reached(model.blueprint, rows.design)

    monkeypatch.setattr(table_to_record, "_solve", stop)
    rng, data, evaluated = np.random.default_rng(8), simulated(8, n=60).assign(**{"é": 1.0, "a|b": lambda d: d.z}), 0
    for _ in range(1500 * EFFORT):
        pieces = list(rng.choice(PIECES, rng.integers(1, 8)))
        if rng.random() < 0.5:  # A slip in a sound formula reaches deeper than noise does.
            sound = SOUND[rng.integers(len(SOUND))].split()
            at = rng.integers(len(sound) + 1)
            pieces = sound[:at] + pieces[: rng.integers(3)] + sound[at + rng.integers(2) :]
        with pytest.raises((jo.DataError, Reached)) as outcome:
            jo.fit("y ~ " + rng.choice(["", " "]).join(pieces), data)
        if outcome.type is Reached:
            (blueprint, design), evaluated = outcome.value.args, evaluated + 1
            again = NewRows(blueprint, Table(data[::-1]), "groups").design()
            assert len(blueprint.column_names) == len(design.columns), pieces
            assert_allclose([column[::-1] for column in again.columns], design.columns, atol=1e-12, err_msg=str(pieces))
    assert evaluated > 100 * EFFORT


def test_random_terms_are_found_wherever_they_stand_and_however_they_are_spaced():
    rng = np.random.default_rng(9)
    fixed = ["x", "I(a | b)", "`(1 | c)`", "C(arm, Treatment('|'))", "(x + z) : arm", "{a | (b)}"]
    groups = {"g": [("g",)], "g / h": [("g",), ("g", "h")], "g : h": [("g", "h")], "`a)|b`": [("a)|b",)]}
    effects = {"1": 1, "x": 2, "0 + x": 1, "x - 1": 1, "(x + z)": 3, "I(a | b)": 2}
    for _ in range(300 * EFFORT):
        chosen = [(rng.choice(list(effects)), rng.choice(["|", "||"]), rng.choice(list(groups))) for _ in range(2)]
        terms = [f"( {e} {bar} {g} )" for e, bar, g in chosen] + list(rng.choice(fixed, 2))
        order = rng.permutation(4)
        formula = "y ~ " + " + ".join(terms[at] for at in order)
        formula = formula.replace(" ", rng.choice(["", " ", "  ", "\n", "\t"]))
        expected = [
            (group, effects[e], bar == "||")
            for e, bar, g in (chosen[at] for at in order if at < 2)
            for group in groups[g]
        ]
        assert [(term.group, len(term.effects), term.independent) for term in parse(formula).random] == expected, (
            formula
        )
