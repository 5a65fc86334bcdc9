"""Each internal of formulaic that the adapter relies on. After an upgrade of formulaic, look here first."""

import inspect
import re

import numpy as np
import pandas as pd
import pytest
from formulaic import Formula, ModelSpec, model_matrix
from formulaic.errors import FormulaicError
from formulaic.materializers import PandasMaterializer
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS, stateful_transform
from formulaic.utils import stateful_transforms
from numpy.testing import assert_allclose, assert_array_equal

from jaxordinal.errors import DataError
from jaxordinal.frames.formula import adapter
from jaxordinal.frames.formula.adapter import Encoder
from jaxordinal.frames.formula.adapter.built_in import from_stored, to_stored
from jaxordinal.frames.formula.algebra import read_terms
from jaxordinal.frames.formula.states import (
    STATE_TYPES,
    BSpline,
    ByColumn,
    CubicSpline,
    Custom,
    Recurrence,
    Standardization,
)

X = np.array([0.0, 1, 2, 3, 5, 8, 9, 12])
VALUES = {"x": X, "arm": pd.Categorical(list("abcabcab"))}


def learn(text, context=None, categories=None, values=VALUES):
    return Encoder.learn(read_terms(text), values, len(X), context or {}, {}, categories or {})


def matrix(columns):
    return np.column_stack(list(columns.values())) if isinstance(columns, dict) else np.asarray(columns)


def round_trip(name, **arguments):
    """What formulaic stores, and our state. Ours must give a few rows the values that they had among all."""
    stored = {}
    whole = matrix(TRANSFORMS[name](X, **arguments, _state=stored))
    state = from_stored(name, stored)
    assert_allclose(matrix(TRANSFORMS[name](X[2:4], **arguments, _state=to_stored(state))), whole[2:4], atol=1e-15)
    return stored, state


def test_every_reliance_has_its_test():
    named = re.findall(r"^- (\w+):", adapter.__doc__, re.MULTILINE)
    assert len(named) == 21
    assert not [name for name in named if f"test_{name}" not in globals()]


def test_term_values():
    intercept, main, interaction = read_terms("1 + a:b + a")
    assert [term.degree for term in (intercept, main, interaction)] == [0, 1, 2]
    assert {interaction} == set(read_terms("b:a"))
    assert str(interaction) == "a:b"
    assert adapter.factors_of([main, interaction]) == list(interaction.factors)


def test_factor_values():
    factors = adapter.factors_of(read_terms("1 + `a b` + bs( `a b`,df = 4) + {x}"))
    assert [factor.expr for factor in factors] == ["1", "a b", "bs(`a b`, df=4)", "x"]
    assert [adapter.is_column(factor) for factor in factors] == [False, True, False, False]


def test_transform_names():
    """A new name needs a decision on whether it learns from the rows, may stream, and may be in a saved file."""
    assert {*TRANSFORMS, "rcs"} == {
        *STATE_TYPES,
        *("np", "log", "log2", "log10", "exp", "exp2", "exp10", "lag", "hashed", "C", "I", "Q"),
        *("contr", "Treatment", "Poly", "Sum", "Helmert", "Diff"),
    }
    assert {name for name in TRANSFORMS if hasattr(TRANSFORMS[name], "__is_stateful_transform__")} == {
        *STATE_TYPES.keys() - {"rcs"},
        "Q",
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("center", ""),
        ("scale", "center scale ddof"),
        ("standardize", "center rescale ddof"),
        ("poly", "degree raw"),
        ("bs", "df knots degree include_intercept lower_bound upper_bound extrapolation"),
        *((name, "df knots lower_bound upper_bound constraints cyclic extrapolation") for name in ("cr", "cs", "cc")),
        ("C", "contrasts levels spans_intercept"),
        ("hashed", "levels contrasts hash_func spans_intercept"),
    ],
)
def test_transform_signatures(name, expected):
    _, *arguments = inspect.signature(TRANSFORMS[name]).parameters
    assert [argument for argument in arguments if argument != "_state"] == expected.split()


@pytest.mark.parametrize(("name", "scale"), [("center", None), ("scale", X.std(ddof=1)), ("standardize", X.std())])
def test_standardization_state(name, scale):
    stored, state = round_trip(name)
    assert stored.keys() == {"ddof", "center", "scale"}
    assert state == Standardization(X.mean(), pytest.approx(scale))


def test_recurrence_state():
    stored, state = round_trip("poly", degree=2)
    assert {key: sorted(stored[key]) for key in stored} == {"alpha": [0, 1], "norms2": [0, 1, 2]}
    assert isinstance(state, Recurrence)
    (a0, a1), (n0, n1, n2) = state.centres, state.squared_norms
    first, second = X - a0, (X - a1) * (X - a0) - n1 / n0
    assert_allclose(TRANSFORMS["poly"](X, 2), np.column_stack([first / n1**0.5, second / n2**0.5]), atol=1e-15)
    assert learn("poly(x, 2, raw=True)")[0].states == {}


def test_b_spline_state():
    stored, state = round_trip("bs", knots=[6, 4], degree=1)
    assert stored == {"lower_bound": 0, "upper_bound": 12, "knots": [0, 0, 6, 4, 12, 12]}
    assert state == BSpline(stored["knots"])
    assert list(learn("bs(x, knots=[6, 4], degree=1)")[0].states.values()) == [BSpline([0, 0, 4, 6, 12, 12])]


@pytest.mark.parametrize(("name", "n_free"), [("cr", 4), ("cs", 4), ("cc", 3)])
def test_cubic_spline_state(name, n_free):
    stored, state = round_trip(name, knots=[4, 6])
    assert stored.keys() == {"lower_bound", "upper_bound", "knots", "constraints", "cyclic"}
    assert state == CubicSpline([0, 4, 6, 12], None)
    assert round_trip(name, knots=[4, 6], constraints="center")[1].constraints.shape == (1, n_free)


def test_state_by_column():
    stored = {}
    TRANSFORMS["center"]({"a": X, "b": 2 * X}, _state=stored)
    state = from_stored("center", stored)
    assert state == ByColumn({"a": Standardization(5, None), "b": Standardization(10, None)})
    assert TRANSFORMS["center"]({"a": [0], "b": [0]}, _state=to_stored(state)) == {"a": -5, "b": -10}


def test_factor_metadata():
    from_nothing, _ = Encoder.learn(read_terms("hashed(arm, 3)"), {"arm": VALUES["arm"][:0]}, 0, {}, {}, {})
    assert from_nothing.names == learn("hashed(arm, 3)")[0].names


def test_stateful_protocol():
    @stateful_transform
    def from_first(column, _state=None, _metadata=None, _spec=None, _context=None):
        assert isinstance(_spec, ModelSpec)
        return column - _state.setdefault("first", _context["x"][0] + 1)

    context = {"from_first": from_first}
    encoder, _ = learn("from_first(x)", context)
    assert encoder.states == {"from_first(x)": Custom({"first": 1})}
    assert_array_equal(*encoder.columns({"x": X[-2:]}, 2, context).values(), [[8, 11]])


def test_evaluate_hook(monkeypatch):
    """If formulaic ran a term's code anywhere else, it would run text that was never vetted."""
    calls = []
    monkeypatch.setattr(stateful_transforms, "sanitize_variable_names", lambda *_: pytest.fail("formulaic ran it."))
    context = {"counted": lambda column: calls.append(len(column)) or column, "x": 0}
    encoder, columns = learn("1 + center(counted(x)) + arm", context)
    encoder.only(read_terms("center(counted(x))")).columns({"x": X[:2]}, 2, context)
    assert calls == [8, 2]
    assert_array_equal(columns["center(counted(x))"], [X - 5])


def test_evaluate_factor_hook():
    encoder, columns = learn("C(x)", values={"x": np.array([0.3, 0.1 + 0.2, 1, 1] * 2)})
    assert encoder.categories == {"C(x)": [0.3, 1]}
    assert_array_equal(columns["C(x)"], [[1, 1, 0, 0] * 2, [0, 0, 1, 1] * 2])
    with pytest.raises(DataError, match="takes the values 2"):
        encoder.columns({"x": np.array([2.0])}, 1, {})


def test_columns_hook():
    with pytest.raises(DataError, match="would make 1,000,000 columns"):
        learn("hashed(x, 1000):hashed(arm, 1000)")


def test_error_causes():
    def failing(column):
        raise DataError("Our own words.")

    with pytest.raises(FormulaicError) as caught:
        PandasMaterializer(pd.DataFrame(VALUES), {"failing": failing}).get_model_matrix(Formula("failing(x)"))
    assert isinstance(caught.value.__cause__, DataError)
    with pytest.raises(DataError, match=r"^Our own words"):
        learn("failing(x)", {"failing": failing})


def test_encoder_state():
    kind, state = model_matrix("C(arm)", pd.DataFrame(VALUES)).model_spec.encoder_state["C(arm)"]
    assert (kind, state["categories"]) == (Factor.Kind.CATEGORICAL, ["a", "b", "c"])
    encoder, _ = learn("1 + C(arm) + x", categories={"C(arm)": list("cbad")})
    assert encoder.names["C(arm)"] == ["C(arm)[T.b]", "C(arm)[T.a]", "C(arm)[T.d]"]
    assert encoder.categories == {"C(arm)": list("cbad")}


def test_structure():
    encoder, columns = learn("1 + x + x:arm")
    (interaction,) = read_terms("x:arm")
    assert encoder.names[interaction] == ["x:arm[T.b]", "x:arm[T.c]"]
    alone = encoder.only([interaction])
    assert alone.terms == [interaction]
    assert_array_equal(alone.columns(VALUES, len(X), {})[interaction], columns[interaction])


def test_dummy_names():
    expected = [adapter.INTERCEPT_NAME, adapter.dummy_name("arm", "b"), adapter.dummy_name("arm", "c")]
    assert list(model_matrix("arm", pd.DataFrame(VALUES)).columns) == expected


def test_encode_hook(monkeypatch):
    monkeypatch.setattr("jaxordinal.frames.formula.adapter.encoder.MOST_DENSE_DUMMIES", 1)
    _, columns = learn("1 + C(arm) + C(arm, contr.sum)")
    kinds = [{type(column).__name__ for column in found} for found in columns.values()]
    assert kinds == [{"ndarray"}, {"CodedColumn"}, {"ndarray"}]


def test_product_order(monkeypatch):
    monkeypatch.setattr("jaxordinal.frames.formula.adapter.encoder.MOST_DENSE_DUMMIES", 1)
    text = "arm:poly(x, 2):C(x > 4)"
    encoder, columns = learn(text)
    expected = model_matrix(f"0 + {text}", pd.DataFrame(VALUES))
    assert list(encoder.names.values()) == [list(expected.columns)]
    assert_allclose(np.array(*columns.values()).T, expected)


def test_combine_hook():
    class Joining(PandasMaterializer):
        @PandasMaterializer.override
        def _combine_columns(self, cols, spec, drop_rows):
            return dict(cols)

    assert list(Joining(pd.DataFrame(VALUES)).get_model_matrix(Formula("x")).__wrapped__) == ["Intercept", "x"]
