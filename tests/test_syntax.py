"""The parser of formulas, against formulaic's and on seeded random text. Set FUZZ for a longer run."""

import os
import random
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from formulaic import Formula, model_matrix
from formulaic.errors import FormulaicError
from numpy.testing import assert_allclose

import jaxordinal as jo
from jaxordinal.api.table_to_record import prepared
from jaxordinal.frames.formula.algebra import read_terms
from jaxordinal.frames.formula.expressions import MOST_NESTING
from jaxordinal.frames.formula.syntax import parse, parse_terms
from jaxordinal.frames.formula.tokens import read_tokens
from jaxordinal.frames.options import Options

TRIALS = int(os.environ.get("FUZZ", 150))
NUMBERS = ["x", "z", "a b", "a b c", "a-b", "x.1", "é", "lambda", "x:z", "I(x)", "1", "2", ".", "+", "it's", "a`b"]
OPERANDS = ["x", "z", "f", "`a b`", "`z`", "x.1", "é", "C(g)", "np.exp( x )", "{x*z}", "poly(`a b`,2)", "I(f=='a')"]
PIECES = [*"+-*/:^|~()[]{}`'\"\\,.%01 \n", "**", "||", "%in%", "2", "x", "g", "y", "(1|g)", "rcs(", "interval(", "I("]


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 90
    y = rng.integers(4, size=n)
    labels = {"f": rng.choice(list("abc"), n), "s": rng.choice(["`u`", "(", "}"], n)}
    codes = {"y": y, "y.hi": y + rng.integers(2, size=n), "g": rng.integers(4, size=n), "h": rng.integers(3, size=n)}
    return pd.DataFrame({name: rng.normal(size=n) for name in NUMBERS} | labels | codes)


def columns_of(formula, data, **options):
    """The design's shared columns by name, without a fit."""
    _, read = prepared(data, {}, Options(formula, **options))
    return dict(zip(read.blueprint.shared.column_names, read.rows.design.shared, strict=True))


def random_terms(rng, depth=3):
    if not depth or rng.random() < 0.2:
        return rng.choice(OPERANDS) if rng.random() < 0.93 else rng.choice("012")
    left, right = random_terms(rng, depth - 1), random_terms(rng, depth - 1)
    text = f"{left}{rng.choice(['+', ' + ', '+', '-', ' + -', '- -', ':', '*', '/', ' %in% '])}{right}"
    return rng.choice([text, text, f"({text})", f"(-{text})", f"({text})^2", f"[{text}] ** 3"])


def mutated(rng, text):
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", rng.choice(PIECES)]) + text[at + rng.randrange(2) :]
    return text


def spelled(terms):
    return [[factor.expr for factor in term.factors] for term in terms]


def test_tokens():
    text = "`a b` ~ log(x)[0] + -(1 || g) + {x * 2}:."
    assert [(token.text, token.role, text[token.start : token.end]) for token in read_tokens(text)] == [
        *[("a b", "name", "`a b`"), ("~", "operator", "~"), ("log(x)[0]", "code", "log(x)[0]")],
        *[("+-", "operator", "+ -"), ("(", "bracket", "("), ("1", "number", "1"), ("||", "operator", "||")],
        *[("g", "name", "g"), (")", "bracket", ")"), ("+", "operator", "+"), ("x * 2", "code", "{x * 2}")],
        *[(":", "operator", ":"), (".", "dot", ".")],
    ]


def test_parsing_runs_no_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read_terms("scale(open('m', 'w'))")
    with pytest.raises(jo.DataError, match="stray"):
        read_terms("scale(open('m', 'w')) ~ x")
    assert not list(tmp_path.iterdir())


def test_the_terms_are_those_of_formulaic_in_the_same_order():
    rng, compared = random.Random(0), 0
    for _ in range(5 * TRIALS):
        text = random_terms(rng)
        try:
            expected = spelled(Formula(text))
        except (FormulaicError, TypeError):  # The second comes from nesting within no terms.
            with pytest.raises(jo.DataError, match="cannot be parsed"):
                parse_terms(text)
            continue
        # formulaic drops the term 0:x, and keeps both of 2:a:b and b:a.
        has_twins = len({frozenset(names) - {"1", "2"} for names in expected}) < len(expected)
        if not has_twins and not re.search(r"0 ?[:*/%]", text):
            assert spelled(parse_terms(text)) == expected, text
            compared += 1
    assert compared > 2 * TRIALS


def test_any_text_gives_formulaics_columns_or_a_clear_error(data):
    rng, compared = random.Random(1), 0
    for _ in range(TRIALS):
        response = rng.choice(["y", "y", "interval(y, y.hi)"])
        extra = rng.choice(["", "", "+ (1 | g)", "+ (0 + z || g/h)", "+ rcs(`a-b`, 4)", "+ rcs(z, [0, 1, 2]):f"])
        formula = mutated(rng, f"{response} ~ {random_terms(rng, 2)} {extra}")
        options = rng.choice([{}, {}, {"absorb": mutated(rng, "h")}, {"scale": mutated(rng, random_terms(rng, 1))}])
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", SyntaxWarning)
                found = columns_of(formula, data, **options)
        except jo.OrdinalError:
            continue
        fixed = parse(formula).fixed
        try:
            expected = model_matrix(f"1 + {fixed} + 1", data.drop(columns=["1", "2"])).drop(columns="Intercept")
        except FormulaicError:  # It has no rcs, and does not forgive spaces around a quoted name.
            continue
        if not parse(formula).has_dot:
            assert list(found) == list(expected), formula
            for name, column in found.items():
                assert_allclose(column, expected[name], atol=1e-12, err_msg=formula)
            compared += 1
    assert compared > TRIALS / 10


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(s == '`u`')", lambda data: data.s == "`u`"),
        ("I(s == '(')", lambda data: data.s == "("),
        ("{s == '}'}", lambda data: data.s == "}"),
        ("I(`a b c` - `a b`)", lambda data: data["a b c"] - data["a b"]),
        ("I(`a-b` - `a b`)", lambda data: data["a-b"] - data["a b"]),
        ("I(`é` * `é` + `lambda`)", lambda data: data["é"] ** 2 + data["lambda"]),
        ("I(`it's` * `it's`)", lambda data: data["it's"] ** 2),
        ("`.`", lambda data: data["."]),
        ("`1`", lambda data: data["1"]),
        (f"I({' + '.join(['x'] * (MOST_NESTING - 5))})", lambda data: (MOST_NESTING - 5) * data.x),
        (f"{'abs(' * (MOST_NESTING // 2 - 2)}x{')' * (MOST_NESTING // 2 - 2)}", lambda data: abs(data.x)),
        (f"{'(' * MOST_NESTING}x{')' * MOST_NESTING}", lambda data: data.x),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_strings_and_quoted_names_are_taken_literally(data, term, expected):
    (column,) = columns_of(f"y ~ {term}", data).values()
    assert_allclose(column, expected(data))


def test_a_dot_stands_for_columns_of_any_name(data):
    found = columns_of("y ~ .", data[["y", *NUMBERS]])
    assert_allclose(np.column_stack(list(found.values())), data[NUMBERS])


def test_long_sums_and_high_powers():
    names = [f"v{number}" for number in range(9000)]
    assert spelled(parse_terms(f"({' + '.join(names)}) - v0 + log(v0) - 1")) == [[n] for n in (*names[1:], "log(v0)")]
    assert set(parse_terms("(a + b + c)^999")) == set(parse_terms("a * b * c"))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (" * ".join(f"v{number}" for number in range(40)), "too many terms"),
        (f"({' + '.join(f'v{number}' for number in range(40))})^9", "too many terms"),
        (f"I({' + '.join(['x'] * 5000)})", "operations within one another"),
        (f"I({'-' * 9000}x)", "operations within one another"),
        (f"{'(' * 2000}x{')' * 2000}", "nested over"),
        ("z + 0:x", "0 cannot be part of a product"),
        ("x + 2", "only 0 and 1"),
        ("x + 2:x", "differ only by a number"),
        ("x + (1 | g]", "closes no bracket"),
        ("(x + (1 | g))", "must be added"),
        ("(. | g)", "only among a formula's fixed terms"),
        ("x + ((0 + x) | g)", "only within inner brackets"),
        ("x + (z + (x - 1) || g)", "only within inner brackets"),
        ("(x - x) / z", "within none"),
        ("x + ``", "no name"),
        ("I(x) + `I(x)`", "both a column's name and code"),
        ("x:z + `x:z`", "both make a column named"),
        ("x + C(z > 100)", "makes no column"),
        ("poly(x, 0)", "makes no column"),
        ("I(1j * x)", "complex"),
        ("rcs(x, 4.5)", "whole number"),
        ("rcs(x, [[0, 1], [2, 3]])", "whole number"),
        ("rcs(x, g)", "a knot twice"),
        ("rcs(x, df=4)", r"rcs\(\) got an unexpected keyword"),
        ("rcs(poly(x, 2))", "one column"),
    ],
    ids=lambda value: value[:30],
)
def test_a_refusal_names_its_cause(data, terms, message):
    with pytest.raises(jo.DataError, match=message):
        columns_of(f"y ~ {terms}", data)
