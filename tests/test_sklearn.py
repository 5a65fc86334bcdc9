"""The scikit-learn estimator."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from samples import LN2, LN3, A, B, counts, simulated
from sklearn.compose import make_column_transformer
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxordinal as jo
from jaxordinal.sklearn import OrdinalRegression

WORDS = np.array(["none", "low", "high", "all"])


@pytest.mark.filterwarnings("ignore:The order of the classes")
@parametrize_with_checks([OrdinalRegression()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_known_answers_with_sample_weights():
    table = counts(A)
    model = OrdinalRegression(0).fit(table[["x"]], table.y, table.n / 7)
    assert_allclose([*model.thresholds_, *model.coef_], [-LN3, LN3, LN3], atol=1e-9)
    table = counts(B)
    model = OrdinalRegression(0, nonparallel=["x"]).fit(table[["x"]], table.y, table.n)
    assert_allclose(model.coef_, [[-LN2, LN2]], atol=1e-9)
    assert not jo.check_validity(model.fit_, {"x": (0, 2)}).valid
    with pytest.raises(jo.CrossingError):
        model.predict(pd.DataFrame({"x": [2.0]}))


def test_words_keep_their_order_and_metrics_get_theirs():
    data = simulated(1)
    x, words = data[["x", "z"]].rename(columns={"x": "y", "z": "weight"}), WORDS[data.y]
    expected = jo.fit("y ~ x + z", data, nonparallel="z")
    for y, levels in ((words, WORDS), (pd.Series(pd.Categorical(words, WORDS, ordered=True)), None)):
        model = OrdinalRegression(0, levels=levels, nonparallel=[1]).fit(x, y)
        assert model.levels_.tolist() == WORDS.tolist()
        assert_allclose(model.coef_[0], expected.params["x"])
        assert -300 * log_loss(words, model.predict_proba(x)) == pytest.approx(expected.loglik)
    with pytest.warns(jo.OrdinalWarning, match="multinomial"):
        model = OrdinalRegression(0).fit(x, words)
    assert model.fit_.loglik == pytest.approx(jo.fit("y ~ x + z", data, family="multinomial").loglik)


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.array, lambda y: pl.Series(y).cast(pl.Enum(["3", "1", "2"]))])
@pytest.mark.filterwarnings("ignore:A column-vector")
def test_the_order_that_any_library_declares(convert):
    data = simulated(3, levels=3)
    y = pd.Series(pd.Categorical.from_codes(data.y, ["3", "1", "2"], ordered=True))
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
