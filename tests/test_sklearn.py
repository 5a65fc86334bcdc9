"""The scikit-learn estimator."""

import pickle
from contextlib import nullcontext
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from samples import LN2, LN3, A, B, counts, simulated
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import BaggingClassifier, StackingClassifier, VotingClassifier
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxordinal as jo
from jaxordinal.sklearn import OrdinalRegression

MIXED = np.array(["none", "mild", "severe", "fatal"])  # Neither sorted nor its reverse.
WORDS = np.array(["none", "low", "high", "all"])


@pytest.mark.filterwarnings("ignore:The order of the classes")
@parametrize_with_checks([OrdinalRegression(), OrdinalRegression(0.5, l1_ratio=0.5)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_known_answers_with_sample_weights():
    table = counts(A)
    model = OrdinalRegression(0).fit(table[["x"]], table.y, table.n / 7)
    assert_allclose([*model.thresholds_, *model.coef_], [-LN3, LN3, LN3], atol=1e-9)
    table = counts(B)
    model = OrdinalRegression(0, nonparallel=["x"]).fit(table[["x"]], table.y, table.n)
    assert_allclose(model.coef_, [[-LN2], [LN2]], atol=1e-9)
    assert not jo.check_validity(model.fit_, {"x": (0, 2)}).valid
    with pytest.raises(jo.CrossingError):
        model.predict(pd.DataFrame({"x": [2.0]}))


def test_words_keep_their_order_and_metrics_get_theirs():
    data = simulated(1)
    x, words = data[["x", "z"]].rename(columns={"x": "y", "z": "weight"}), WORDS[data.y]
    expected = jo.fit("y ~ x + z", data, nonparallel="z")
    for y, levels in ((words, WORDS), (pd.Series(pd.Categorical(words, WORDS, ordered=True)), None)):
        with pytest.warns(jo.OrdinalWarning, match="pass levels=") if levels is None else nullcontext():
            model = OrdinalRegression(0, levels=levels, nonparallel=[1]).fit(x, y)
        assert model.levels_.tolist() == WORDS.tolist()
        assert_allclose(model.coef_[:, 0], expected.params["x"])
        assert -300 * log_loss(words, model.predict_proba(x)) == pytest.approx(expected.loglik)
    with pytest.warns(jo.OrdinalWarning, match="multinomial"):
        model = OrdinalRegression(0).fit(x, words)
    assert model.fit_.loglik == pytest.approx(jo.fit("y ~ x + z", data, family="multinomial").loglik)


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.array, lambda y: pl.Series(y).cast(pl.Enum(["3", "1", "2"]))])
@pytest.mark.filterwarnings("ignore:A column-vector")
def test_the_order_that_any_library_declares(convert):
    data = simulated(3, levels=3)
    y = pd.Series(pd.Categorical.from_codes(data.y, ["3", "1", "2"], ordered=True))
    with pytest.warns(jo.OrdinalWarning, match=r"pass levels=\['3', '1', '2'\]"):
        assert OrdinalRegression().fit(data[["x"]], convert(y)).levels_.tolist() == ["3", "1", "2"]


def test_classes_of_no_weight_and_classes_spelt_in_two_ways():
    data = simulated(4)
    probs = OrdinalRegression().fit(data[["x"]], data.y, data.y != 1).predict_proba(data[["x"]])
    assert_allclose([probs[:, 1], probs.sum(1)], [[0] * 300, [1] * 300])
    with pytest.raises(jo.DataError, match="spellings of one level"):
        OrdinalRegression(levels=WORDS).fit(data[["x"]], ["Low", *WORDS[data.y[1:]]])


def test_a_grid_search_over_a_pipeline():
    data = simulated(2, n=600)
    encoder = make_column_transformer((OneHotEncoder(), ["arm"]), ("passthrough", ["x", "z"]))
    pipeline = make_pipeline(encoder, OrdinalRegression())
    search = GridSearchCV(pipeline, {"ordinalregression__alpha": [1, 1e5]}, scoring="neg_log_loss", cv=3)
    search.fit(data, data.y, ordinalregression__sample_weight=data.w)
    assert search.best_params_ == {"ordinalregression__alpha": 1}
    assert len(pickle.dumps(search.best_estimator_[-1])) < data[["x", "z"]].to_numpy().nbytes  # it keeps no rows


@pytest.mark.parametrize("labels", [MIXED, np.array([30, 10, 40, 20]), np.array(["1", "2", "10", "20"])])
def test_wrappers_that_recode_the_classes_keep_their_order(labels):
    data = simulated(5, n=400)
    x, y, model = data[["x", "z"]], labels[data.y], OrdinalRegression(levels=labels.tolist())
    expected = clone(model).fit(x, y).predict_proba(x)
    assert_allclose(VotingClassifier([("only", model)], voting="soft").fit(x, y).predict_proba(x), expected)
    assert_allclose(BaggingClassifier(model, 2, bootstrap=False).fit(x, y).predict_proba(x), expected)
    assert_allclose(StackingClassifier([("only", model)], cv=2).fit(x, y).transform(x), expected)
    folds = cross_val_predict(model, x, y, cv=KFold(2), method="predict_proba")
    assert_allclose(folds[:200], clone(model).fit(x[200:], y[200:]).predict_proba(x[:200]))


def test_codes_that_cannot_be_traced_to_their_levels_are_refused():
    data = simulated(5, levels=3)
    with pytest.raises(jo.DataError, match="unknown which is absent"):
        VotingClassifier([("only", OrdinalRegression(levels=MIXED))]).fit(data[["x"]], MIXED[data.y])


@pytest.mark.parametrize("selector", [partial(RFE, n_features_to_select=1), partial(SelectFromModel, max_features=1)])
def test_feature_selection_with_cutpoint_specific_slopes(selector):
    data = simulated(6, n=1500)
    x = data[["shift", "w", "h", "g", "x"]].apply(lambda column: column / column.std())
    chosen = selector(OrdinalRegression(nonparallel=True, family="adjacent")).fit(x, data.y)
    assert chosen.get_feature_names_out().tolist() == ["x"]


def test_the_default_penalty_is_that_of_logistic_regression():
    """So rare dummies are shrunk, and an outlier does not crush its feature."""
    rng = np.random.default_rng(7)
    level, x = rng.integers(100, size=800), np.append(rng.normal(size=799), 999)
    y = 1 * (0.5 * rng.normal(size=100)[level] + x + rng.logistic(size=800) > 0)
    features = np.column_stack([x, 1e-9 * rng.normal(size=800), np.eye(100)[level]])
    expected = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(features, y)
    assert_allclose(OrdinalRegression().fit(features, y).coef_, expected.coef_[0], atol=1e-6)
    with jax.enable_x64(True):
        arrays = jo.estimate(features, y, 2, penalty=jo.Ridge(1.0, standardize=False))
    assert arrays.converged
    assert_allclose(arrays.slopes, expected.coef_[0], atol=1e-6)
    standardized = OrdinalRegression(standardize=True).fit(features[:, :1], y)
    assert_allclose(standardized.coef_, jo.fit("y ~ x", {"x": x, "y": y}, penalty=jo.Ridge(1.0)).params["x"])


@pytest.mark.parametrize("levels", [[1, 2, 3, 0], ["1", "2", "3", "0"], [3, 0, 1, 2]])
def test_classes_that_may_be_levels_or_codes_are_refused_if_the_order_depends_on_it(levels):
    data = simulated(5, levels=3)
    y = np.array([level for level in levels if int(level)])[data.y]
    with pytest.raises(jo.DataError, match="unknown which is absent"):
        VotingClassifier([("only", OrdinalRegression(levels=levels))]).fit(data[["x"]], y)


@pytest.mark.parametrize(
    ("levels", "classes"), [([0, 1, 2, 3], [1, 2, 3]), ([3, 2, 1, 0], [3, 2, 1]), ([1, 2, 3, 4], [1, 2, 3])]
)
def test_an_absent_class_is_harmless_if_every_reading_gives_one_order(levels, classes):
    data = simulated(5, levels=3)
    x, y = data[["x"]], np.array(classes)[data.y]
    model = OrdinalRegression(0, levels=levels)
    wrapped = VotingClassifier([("only", model)]).fit(x, y).estimators_[0]
    assert_allclose(wrapped.coef_, jo.fit("y ~ x", data).params["x"])


def test_codes_passed_directly_are_positions_among_the_sorted_levels():
    data = simulated(5, levels=3)
    model = OrdinalRegression(0, levels=["low", "mid", "high"]).fit(data[["x"]], np.array([1, 2, 0])[data.y])
    assert_allclose(model.coef_, jo.fit("y ~ x", data).params["x"])
