"""Factors that are held as codes, and sparse matrices, against the same columns made by hand and held densely."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from numpy.testing import assert_allclose
from samples import assert_same_fit, simulated
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import jaxordinal as jo
from jaxordinal.api import matrices
from jaxordinal.model.coded_block import Coded
from jaxordinal.sklearn import OrdinalRegression
from jaxordinal.sources import choice


def table(seed=0, levels=4):
    frame = simulated(seed, n=5000, levels=levels, groups=24, deviation=0.5)
    return frame.assign(
        f=frame.g.map("f{:02}".format), year=2000 + 5 * frame.z, unit=frame.index % 50, k=frame.index % 6
    )


@pytest.fixture
def densely(monkeypatch):
    """Calls a function with every dummy held as a column."""

    def call(function, *arguments, **options):
        with monkeypatch.context() as patch:
            for module in ("encoding", "adapter.encoder"):
                patch.setattr(f"jaxordinal.frames.formula.{module}.MOST_DENSE_DUMMIES", 10**6)
            return function(*arguments, **options)

    return call


def is_packed_as_codes():
    return isinstance(choice._latest._entry[-1].rounds[0].shared, Coded)


@pytest.mark.parametrize(
    "terms",
    [
        "f",
        "C(g)",
        "x * f",
        "f:x",
        "bs(z, df=4):f",
        "arm * C(g) * x",
        "C(k) * C(h)",
        "C(f, Treatment('f07')):arm",
        "C(g, contr.sum) + f:x",
    ],
)
def test_coded_columns_are_formulaics(terms):
    frame = table()
    fit = jo.fit(f"y ~ {terms}", frame, penalty=jo.Ridge(1))
    expected, design = model_matrix(terms, frame).drop(columns="Intercept"), fit._record.problem.design
    assert is_packed_as_codes()
    assert sorted(fit.params.index[3:]) == sorted(expected.columns)
    assert_allclose(np.array(design.shared).T, expected[fit.params.index[3:]], atol=1e-12)


CASES = [
    ("y ~ x + f", {}),
    ("y ~ C(g) * x + z", {"link": "probit", "weights": "w", "offset": "shift"}),
    ("y ~ x + f + z", {"nonparallel": "x", "valid_on": {"x": (-50, 50)}}),
    ("y ~ f + x", {"family": "continuation", "scale": "z", "offset": "shift"}),
    ("y ~ f * year", {"thresholds": "equidistant"}),
    ("y ~ f + x", {"cluster": "unit"}),
    ("y ~ x + f", {"survey": jo.Survey("z", psu="unit"), "penalty": jo.Ridge(3)}),
    ("y ~ x + f + (1 | h)", {"quadrature": 1}),
    ("y ~ x + f", {"absorb": "h"}),
    ("y ~ x + f + C(g // 4)", {}),
]


@pytest.mark.parametrize("seed", range(len(CASES) + 1))
def test_coded_fit_equals_the_dense_one(seed, densely):
    frame, (formula, options) = table(seed, 4 if seed < len(CASES) else 120), CASES[seed % len(CASES)]
    fit = jo.fit(formula, frame, **options)
    assert is_packed_as_codes()
    dense = densely(jo.fit, formula, frame, **options)
    assert not is_packed_as_codes()
    assert_same_fit(fit, dense, 1e-7)
    assert_allclose(fit.confint(), dense.confint(), rtol=1e-5, atol=1e-6)
    assert_allclose(fit.predict(frame[:600], "average"), densely(dense.predict, frame[:600], "average"), atol=1e-8)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + f", {"nonparallel": "f", "family": "adjacent"}),
        ("y ~ f + poly(year, 3, raw=True)", {}),
        ("y ~ x", {"scale": "f"}),
    ],
)
def test_codes_are_filled_in_where_they_must_be(formula, options, densely):
    frame = table().assign(year=lambda d: d.year - 1800)
    assert_same_fit(jo.fit(formula, frame, **options), densely(jo.fit, formula, frame, **options), 1e-6)


def test_tools_give_the_dense_answers(densely, tmp_path):
    frame = table()

    def answers():
        fit = jo.fit("y ~ x * f + z", frame)
        fit.save(tmp_path / "fit.json")
        found = [jo.term_tests(fit, "lr").statistic, jo.proportional_odds_test(fit).statistic, jo.goodness_of_fit(fit)]
        found += [jo.marginal_effects(fit, ["x", "z"]).se, jo.bootstrap(fit, 3, seed=0).draws]
        found += [jo.compare(fit.update(formula="y ~ x + f"), fit).p_value, fit.predict(frame[:9], interval=0.9)]
        copies = jo.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))
        return found + [each.predict(frame[:9]) for each in copies]

    for ours, theirs in zip(answers(), densely(answers), strict=True):
        assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("formula", ["y ~ x * f", "y ~ x:C(g) + (1 | h)"])
def test_coded_columns_stream(formula, tmp_path):
    frame = table()
    for number in range(2):
        frame[number::2].to_parquet(tmp_path / f"{number}.parquet")
    assert_same_fit(jo.fit(formula, tmp_path, quadrature=1), jo.fit(formula, frame, quadrature=1), 1e-7)


def test_faults_of_coded_columns_are_named():
    frame = table()
    with pytest.raises(jo.SeparationError, match=r"separated by 'f\[T.f05\]'"):
        jo.fit("y ~ x + f", frame.assign(y=frame.y.where(frame.g != 5, 0)))
    with pytest.raises(jo.DataError, match="'of_g' is a linear combination"):
        jo.fit("y ~ f + of_g", frame.assign(of_g=np.sin(frame.g)))
    with pytest.raises(jo.DataError, match=r"np.log\(w - 1\).* is -inf in"):
        jo.fit("y ~ f:np.log(w - 1)", frame)
    remote = pd.concat([frame, frame[frame.y == 3][:1].assign(x=1e12)], ignore_index=True)
    assert_allclose(jo.fit("y ~ f + f:x", remote).params, jo.fit("y ~ f + f:x", frame).params, atol=1e-6)


def test_memory_follows_the_rows_and_not_the_levels():
    frame = simulated(0, n=200_000, groups=400)
    tracemalloc.start()
    jo.fit("y ~ x * C(g)", frame).predict(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000 * 800  # A byte for each dummy.


def features(seed, n=5000, width=40):
    rng = np.random.default_rng(seed)
    matrix = sparse.random_array((n, width), density=0.1, rng=rng, format="csr") @ sparse.diags_array(
        np.geomspace(0.01, 100, width)
    )
    latent = matrix @ (rng.normal(size=width) / np.geomspace(0.01, 100, width)) + rng.logistic(size=n)
    return matrix, np.digitize(latent, [-1, 0, 1]), rng.integers(3, size=n) / 2


SETTINGS = [
    {},
    {"alpha": 0, "link": "probit"},
    {"alpha": 5, "standardize": True, "family": "adjacent"},
    {"nonparallel": [3, 1], "alpha_differences": 2},
    {"nonparallel": True, "family": "continuation"},
    {"family": "multinomial"},
]


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("seed", range(len(SETTINGS)))
def test_sparse_fit_equals_the_dense_one(seed, wide, monkeypatch):
    matrix, y, weights = features(seed)
    monkeypatch.setattr(matrices, "_MOST_CODED_COLUMNS", 0 if wide else 1000)
    given = [sparse.csr_matrix, sparse.coo_array, sparse.csc_array][seed % 3](matrix)
    found, dense = (OrdinalRegression(**SETTINGS[seed]).fit(x, y, weights) for x in (given, matrix.toarray()))
    assert_allclose(found.coef_, dense.coef_, rtol=1e-5, atol=1e-7)
    assert_allclose(found.thresholds_, dense.thresholds_, atol=1e-6)
    assert_allclose(found.fit_.loglik, dense.fit_.loglik, rtol=1e-8)
    assert_allclose(found.fit_.se[:3], dense.fit_.se[:3], rtol=1e-5)
    expected = dense.fit_.predict(pd.DataFrame(matrix.toarray()).add_prefix("x"))
    for model in (found, dense):
        assert_allclose(model.predict_proba(given), expected, atol=1e-6)
    assert_allclose(found.predict_proba(matrix.toarray()), expected, atol=1e-6)


def test_a_wide_matrix_may_hold_dates():
    rng = np.random.default_rng(0)
    x, y = np.column_stack([rng.normal(size=300), 20240101.0 + rng.integers(30, size=300)]), rng.integers(3, size=300)
    wide = sparse.hstack([sparse.csr_array(x), sparse.csr_array((300, 1100))])
    found, dense = OrdinalRegression().fit(wide, y), OrdinalRegression().fit(x, y)
    assert_allclose(found.coef_, np.pad(dense.coef_, (0, 1100)), atol=1e-8)
    assert_allclose(found.predict_proba(wide), dense.predict_proba(x), atol=1e-8)


def test_a_wide_matrix_gives_logistic_regressions_fit():
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(3000, size=30_000) ** 2 // 3000, rng.integers(20_000, size=30_000)
    order = np.argsort(rows, kind="stable")
    # Rows are ragged, some are empty, and entries repeat.
    matrix = sparse.csr_array(
        (rng.normal(size=30_000), columns[order], np.searchsorted(rows[order], np.arange(3001))), (3000, 50_000)
    )
    y, before = rng.integers(2, size=3000), matrix.data.copy()
    found, expected = (
        OrdinalRegression(2).fit(matrix, y),
        LogisticRegression(C=0.5, tol=1e-12, solver="newton-cg").fit(matrix.copy(), y),
    )
    assert_allclose(found.coef_, expected.coef_[0], atol=1e-6)
    assert_allclose(found.predict_proba(matrix), expected.predict_proba(matrix), atol=1e-6)
    assert (matrix.data == before).all()
    with pytest.raises(jo.DataError, match="need alpha above 0"):
        OrdinalRegression(0).fit(matrix, y)
