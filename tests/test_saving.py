"""Saved fits: the same answers, no training rows, no code, and a clear error for any other file."""

import base64
import copy
import datetime
import decimal
import json
import math
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from samples import simulated
from saved import write
from scipy.special import expit

import jaxordinal as jo
from jaxordinal.api.saving.file import VERSION, checksum
from jaxordinal.api.saving.json_values import decoded, encoded

SAVED = Path(__file__).with_name("saved")
RELEASE = SAVED / "release-0.1.0"


@pytest.fixture
def data():
    frame = simulated(1, n=400, deviation=1)
    return frame.assign(**{"dose (mg)": frame.z**2, "flag": frame.h > 2, "band": pd.cut(frame.z, 3)})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.json"


def reloaded(fit, path, **options):
    fit.save(path)
    return jo.load(path, **options)


def forge(path, change):
    document = json.loads(path.read_text())
    change(document["fit"])
    path.write_text(json.dumps(document | {"sha256": checksum(document["fit"])}))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ 1", {"levels": range(5)}),
        ("y ~ . - band - flag - g - h", {"weights": "w", "offset": "shift", "covariance": "sandwich"}),
        ("y ~ bs(`dose (mg)`, df=4) + poly(x, 2) * flag + C(arm, Treatment('b')) + C(x > 1)", {"cluster": "g"}),
        ("y ~ cr(z, df=3, constraints='center') + C(band, contr.sum) + C(h) + x.clip(0, 1)", {"scale": "scale(x)"}),
        ("y ~ x + np.log(z) + arm", {"nonparallel": ["x", "arm"], "valid_on": {"x": (-np.inf, 9), "arm": {"a", "b"}}}),
        ("y ~ x + z", {"family": "multinomial", "penalty": jo.Ridge(1, 2)}),
        ("y ~ x + (1 + center(x) || g) + (1 | h:arm)", {"link": "probit"}),
        ("y ~ scale(bs(x, df=4)) + I(center(`dose (mg)`) * scale(`dose (mg)`))", {}),
        ("y ~ hashed(h, 3):x", {}),
        ("shift ~ x + arm", {}),
        ("y ~ x + C(g) + C(g // 3)", {"scale": "z", "penalty": jo.Ridge(0, 1, standardize=False), "nonparallel": "x"}),
        ("y ~ rcs(x, 4) * arm + rcs(z, [1.2, 2, 2.8])", {}),
        ("y ~ x + z", {"nonparallel": {"x": [0, 1, 3], "z": "linear"}, "penalty": jo.Ridge(1, exempt="z")}),
    ],
)
def test_a_loaded_fit_answers_exactly_as_the_original(data, path, formula, options):
    fit = jo.fit(formula, data, **options)
    for twin in (reloaded(fit, path), pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)):
        assert_frame_equal(twin.predict(data), fit.predict(data), check_exact=True)
        assert_frame_equal(twin.cov, fit.cov, check_exact=True)
        assert str(twin.summary()) == str(fit.summary())
        assert str(jo.check_validity(twin, draws=5)) == str(jo.check_validity(fit, draws=5))
        assert all(twin.modes[group].equals(modes) for group, modes in fit.modes.items())
    text = path.read_text()
    jo.load(path).save(path)
    assert path.read_text() == text


@pytest.mark.parametrize(
    "relabel",
    [
        lambda g: pd.Timestamp("2020-03-01", tz="Europe/Oslo") + pd.to_timedelta(5 * g, "D"),
        lambda g: g.map(lambda day: datetime.date(2020, 1, day + 1)),
        lambda g: g.map(lambda month: pd.Period("2020-01", "M") + month),
        lambda g: pd.to_timedelta(g, "h"),
        lambda g: g.map(lambda number: decimal.Decimal(number) / 4),
        lambda g: (g / 10).astype("float32"),
        lambda g: (g + 2**60).astype("int64[pyarrow]"),
        lambda g: "é$\n" + g.astype(str),
    ],
)
def test_labels_of_any_kind_come_back(data, path, relabel):
    data["g"] = relabel(data.g)
    fit = jo.fit("y ~ x + (1 | g)", data, quadrature=1)
    loaded = reloaded(fit, path)
    assert loaded.modes["g"].index.tolist() == fit.modes["g"].index.tolist()
    assert_frame_equal(loaded.predict(data), fit.predict(data), check_exact=True)
    fit = jo.fit("y ~ x + C(g)", data)
    assert_frame_equal(reloaded(fit, path).predict(data), fit.predict(data), check_exact=True)


def test_the_file_holds_no_row_and_tools_ask_for_them(data, path):
    fit = jo.fit("y ~ x + z", data, nonparallel="x", valid_on=data[:5])
    loaded, text = reloaded(fit, path), path.read_text()
    inner = data.x[data.x.between(data.x.min(), data.x.max(), inclusive="neither")]
    assert not any(repr(value) in text for value in inner)
    assert not any(base64.b64encode(inner.to_numpy()[at:].tobytes()[:6]).decode() in text for at in range(9))
    assert len(text) < 5000
    for tool in (jo.Fit.predict, jo.Fit.update, jo.residuals, jo.bootstrap, jo.proportional_odds_test):
        with pytest.raises(jo.DataError, match="needs the rows"):
            tool(loaded)
    assert_frame_equal(jo.marginal_effects(loaded, data=data), jo.marginal_effects(fit))
    with pytest.raises(jo.DataError, match="valid_on was a table"):
        loaded.update(data=data)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.table])
def test_a_pickle_holds_only_the_columns_and_rows_that_were_fitted(data, library):
    private = [f"SECRET {number}" for number in range(400)]
    data = data[["y", "x", "arm"]].assign(private=private, x=data.x.where(data.index > 9, 0.123456789))
    data.loc[:9, ["y", "arm"]] = np.nan, "SECRET arm"
    for table in (data, data.astype({"arm": "category"})):
        options = {"missing": "drop", "nonparallel": "x", "valid_on": library(table[10:20])}
        fit = jo.fit("y ~ . - private", library(table), **options)
        pickled = pickle.dumps(fit)
        assert b"SECRET" not in pickled
        assert np.float64(0.123456789).tobytes() not in pickled
        twin = pickle.loads(pickled)
        assert_frame_equal(twin.predict(), fit.predict())
        assert_frame_equal(*(jo.proportional_odds_test(own, "lr") for own in (twin, fit)))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="This system has no named pipes.")
def test_a_pipe_is_not_replaced_by_a_file(data, path):
    os.mkfifo(path)
    path.with_name("link").symlink_to(path)
    for target in (path, path.with_name("link")):
        with pytest.raises(jo.DataError, match="a pipe or a device"):
            jo.fit("y ~ x", data).save(target)
    assert path.is_fifo()


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="This system does not show descriptors as links.")
def test_a_descriptor_of_a_pipe_or_of_a_nameless_file_is_refused(wine, tmp_path):
    fit, (reading, writing) = jo.fit("rating ~ temp", wine), os.pipe()
    with open(reading), open(writing, "w"), tempfile.TemporaryFile(dir=tmp_path) as nameless:
        for descriptor in (writing, nameless.fileno()):
            with pytest.raises(jo.DataError, match="Only an ordinary file"):
                fit.save(f"/dev/fd/{descriptor}")
    assert not list(tmp_path.iterdir())


def test_the_rows_can_be_given_back(data, path):
    fit = jo.fit("y ~ x + arm", data)
    loaded = reloaded(fit, path, data=data)
    assert_frame_equal(jo.proportional_odds_test(loaded), jo.proportional_odds_test(fit))
    assert_frame_equal(loaded.predict(), fit.predict())
    for x in (data.x[::-1].to_numpy(), 10 * data.x, data.x + 5):
        with pytest.raises(jo.DataError, match="not the rows that were fitted"):
            jo.load(path, data.assign(x=x))
    jo.fit("y ~ x + (1 | g)", data, quadrature=1).save(path)
    with pytest.raises(jo.DataError, match="not the rows that were fitted"):
        jo.load(path, data.assign(g=11 - data.g))


def test_a_column_given_as_a_domain_is_saved_as_its_levels(data, path):
    jo.fit("y ~ arm", data, nonparallel=True, valid_on={"arm": data.arm}).save(path)
    assert json.loads(path.read_text())["fit"]["valid_on"] == {"arm": ["a", "b", "c"]}


@pytest.mark.parametrize("term", ["exec.__call__(code)", "code.tofile('m')", "exec(code)"])
@pytest.mark.parametrize("dotted", [{}, {"exec.__call__": 0, "code.tofile": 0}])
def test_a_file_cannot_vouch_for_its_own_names(data, path, monkeypatch, term, dotted):
    monkeypatch.chdir(path.parent)
    jo.fit("y ~ x", data).save(path)
    code = {"$array": ["<f8", [0], ""]} if "tofile" in term else "open('m', 'w')"

    def change(fit):
        fit.update(functions=["exec"], constants={"code": code, **dotted})
        fit["options"]["formula"] = f"y ~ x + I({term})"

    forge(path, change)
    with pytest.raises(jo.DataError, match=r"caller's names|If you trust"):
        jo.load(path)
    assert os.listdir() == ["fit.json"]


def test_the_callers_objects_must_be_passed_and_be_the_same(data, path):
    knots, bend = [1.5, 2.5], np.tanh  # noqa: F841
    fit = jo.fit("y ~ bend(x * math.e) + bs(z, knots=knots)", data)
    with pytest.raises(jo.DataError, match=r"functions=\{'bend': bend, 'math.e': math.e\}"):
        reloaded(fit, path)
    for twin in (jo.load(path, functions={"bend": np.tanh, "math.e": math.e}), pickle.loads(pickle.dumps(fit))):
        assert_frame_equal(twin.predict(data), fit.predict(data))
    with pytest.raises(jo.DataError, match="no longer give the values"):
        jo.load(path, functions={"bend": np.sin, "math.e": math.e})


def test_a_formula_that_could_not_be_loaded_is_not_saved(data, path):
    with pytest.raises(jo.DataError, match=r"uses arm.str.upper"):
        jo.fit("y ~ arm.str.upper()", data).save(path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    "term",
    [
        "I(open(MARK, 'w'))",
        "I(__import__('os').mkdir(MARK))",
        "{np.save(MARK, x)}",
        "x.to_csv(MARK)",
        "I(x.clip(0).to_csv(MARK))",
        "I(np.log.__class__)",
        "I([open(MARK, 'w') for _ in [1]])",
        "I((lambda: open(MARK, 'w'))())",
        "I(f'{open(MARK, chr(119))}')",
        "I(`open`(MARK, 'w'))",
        "I(\N{FULLWIDTH LATIN SMALL LETTER O}pen(MARK, 'w'))",
        "I(['`', open(MARK, 'w'), '`'])",
        "center(x, '\"+str(open(chr(109),chr(119)))+\"')",
        "``0{ + scale(open(MARK, 'w')) ~ x }",
        "scale(open(MARK, 'w')) + `~` + x",
        "I(x * 9 ** 9 ** 9)",
        "I([0] * 10 ** 12)",
        "bend(open, MARK)",
        "I(bend.__globals__)",
        "I(Q('open')(MARK, 'w'))",
        "I(Q('<bind>')(Q('open'), '', '')(MARK, 'w'))",
        "I(Q('<names>')['np'].save(MARK, x))",
        "(open(MARK, 'w') | g)",
    ],
)
@pytest.mark.parametrize("place", ["formula", "scale", "dot"])
def test_loading_runs_no_code(data, path, monkeypatch, term, place):
    monkeypatch.chdir(path.parent)
    jo.fit("y ~ .", data[["y", "x"]]).save(path)
    term = term.replace("MARK", "'m'")

    def change(fit):
        fit["functions"] = ["bend", "open", "np"][: 1 + ("np.save" in term) * 2]
        if place == "dot":
            fit["dot"] = [f"x` + {term} + `x"]
        else:
            fit["options"][place] = f"y ~ x + {term}" if place == "formula" else term

    forge(path, change)
    with pytest.raises(jo.DataError, match=r"may not|If you trust|cannot be parsed|stray|not a variable"):
        jo.load(path, functions={"bend": lambda function, name: function(name, "w")})
    assert os.listdir() == ["fit.json"]


def test_truncated_altered_foreign_and_newer_files(wine, path):
    jo.fit("rating ~ temp", wine).save(path)
    text = path.read_text()
    for content, message in {
        text[:-20]: "cut short",
        "": "cut short",
        "[" * 100_000: "cut short",
        "[1]": "not a file that Fit.save wrote",
        text.replace('"logit"', '"probit"'): "altered",
        text.replace(f'"version": {VERSION}', f'"version": {VERSION + 1}'): "Upgrade jaxordinal",
    }.items():
        path.write_text(content)
        with pytest.raises(jo.DataError, match=message):
            jo.load(path)


def test_a_failed_save_leaves_the_old_file(wine, path, monkeypatch):
    path.write_text("old")

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*fit.json"):
        jo.fit("rating ~ temp", wine).save(path)
    assert [(own.name, own.read_text()) for own in path.parent.iterdir()] == [("fit.json", "old")]


def places(node):
    for key, child in list(node.items() if isinstance(node, dict) else enumerate(node)):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_forged_files_load_and_work_or_raise_a_data_error(path, version):
    """Each mutation keeps a true checksum, so it reaches the parser. Set FUZZ for a longer run."""
    rng, new = np.random.default_rng(0), pd.DataFrame({"x": [0.0], "z": 2.0, "arm": "a", "g": 1, "shift": 0.0})
    for _ in range(int(os.environ.get("FUZZ", 150))):
        path.write_bytes((SAVED / f"version-{version}.json").read_bytes())

        def mutate(fit):
            everywhere = list(places(fit))
            (node, key), (other, at) = (everywhere[at] for at in rng.integers(len(everywhere), size=2))
            choices = [None, True, -1, 0, 7, 0.5, "", "x", [], {}, [[]], {"$float": ["nan"]}, copy.deepcopy(other[at])]
            if (choice := rng.integers(len(choices) + 6)) == len(choices):
                del node[key]
            else:
                node[key] = choices[min(choice, len(choices) - 1)]

        forge(path, mutate)
        try:
            fit = jo.load(path)
            assert_allclose(fit.predict(new).sum(axis=1), 1)
            assert "Formula" in str(fit.summary())
        except jo.OrdinalError:
            continue


def test_the_file_of_each_format_version_still_opens():
    """The expected probabilities come from the definition, with the estimates that the file states."""
    assert sorted(own.name for own in SAVED.glob("*.json")) == [f"version-{n}.json" for n in range(1, VERSION + 1)]
    for file in SAVED.glob("*.json"):
        fit, data = jo.load(file), simulated(1, n=400, deviation=1)
        p, new = fit.params, data[:20]
        shared = p["center(z)"] * (new.z - data.z.mean()) + new.arm.map(
            {"a": 0, "b": p["arm[T.b]"], "c": p["arm[T.c]"]}
        )
        location = (shared + new["shift"] + fit.modes["g"].Intercept[new.g].to_numpy()).to_numpy()
        eta = np.array([p[cut] - p[f"x@{cut}"] * new.x - location for cut in ("0|1", "1|2", "2|3")]).T
        assert_allclose(fit.predict(new), np.diff(expit(eta), prepend=0, append=1), atol=1e-12)
        assert jo.check_validity(fit, {"x": (-5, 5)}).valid
        assert f"{'sandwich' if file.stem == 'version-1' else 'jackknife'} over 12 clusters" in str(fit.summary())
        assert_allclose(fit.se, jo.load(file, data).update().se, rtol=1e-5)


@pytest.mark.parametrize("ending", ["(1 | g]", "`` + (1 | g)", "0:arm + (1 | g)"])
def test_slips_that_the_first_release_accepted_still_open(ending, path):
    path.write_bytes((SAVED / "version-1.json").read_bytes())
    edited(path, "options.formula", lambda formula: formula.replace("(1 | g)", ending))
    new = simulated(1)[:20]
    assert_allclose(jo.load(path).predict(new), jo.load(SAVED / "version-1.json").predict(new), rtol=0)


def test_a_long_range_of_the_callers_is_saved(data, path):
    early = range(-(10**7), 3)  # noqa: F841
    fit = jo.fit("y ~ x + I(h >= early[-1])", data)
    assert_allclose(reloaded(fit, path).predict(data), fit.predict(data), rtol=0)


@pytest.mark.parametrize("name", write.RELEASED)
def test_a_fit_that_the_first_release_saved_predicts_as_it_did(name, path):
    file, new, functions = RELEASE / f"{name}.json", write.table()[:5], {"from_lowest": write.from_lowest}
    assert json.loads(file.read_text())["version"] == 1
    expected = json.loads((RELEASE / "predictions.json").read_text())[name]
    migrated = jo.load(file, functions=functions)
    for fit in (migrated, reloaded(migrated, path, functions=functions)):
        assert_allclose(fit.predict(new), expected, atol=1e-13, rtol=0)
        assert_allclose(fit.predict(new[:1]), expected[:1], atol=1e-13, rtol=0)


def test_labels_that_floats_have_rounded_are_still_refused_by_other_fits(data):
    fit = jo.fit("y ~ x + (1 | g)", data.assign(g=data.g + 2**60), quadrature=1)
    with pytest.raises(jo.DataError, match="too long for that type"):
        fit.predict(data.assign(g=data.g + 2.0**60))


def test_the_file_holds_the_documented_state_of_each_transform(data, path):
    from_lowest = write.from_lowest  # noqa: F841
    terms = "scale(Q('dose (mg)')) + poly(x, 1) + bs(z, knots=[2], degree=1) + cr(h, df=3):x + from_lowest(shift)"
    jo.fit(f"y ~ {terms}", data, penalty=jo.Ridge(1)).save(path)
    dose, lower, upper = data["dose (mg)"], data.z.min(), data.z.max()
    assert json.loads(path.read_text())["fit"]["transforms"] == {
        "scale(`dose (mg)`)": {
            "kind": "standardization",
            "centre": pytest.approx(dose.mean()),
            "scale": pytest.approx(dose.std()),
        },
        "poly(x, 1)": {
            "kind": "polynomial",
            "centres": pytest.approx([data.x.mean()]),
            "squared_norms": pytest.approx([400, 399 * data.x.var()]),
        },
        "bs(z, knots=[2], degree=1)": {"kind": "b_spline", "knots": [lower, lower, 2, upper, upper]},
        "cr(h, df=3)": {"kind": "cubic_spline", "knots": [0, 3, 6], "constraints": None},
        "from_lowest(shift)": {"kind": "custom", "stored": {"lowest": data["shift"].min()}},
    }


@pytest.mark.parametrize(
    ("call", "change"),
    [
        ("scale(x)", {"centre": "0"}),
        ("scale(x)", {"centre": {"$float": ["nan"]}}),
        ("scale(x)", {"scale": 0}),
        ("scale(x)", {"kind": "b_spline", "knots": [0, 1]}),
        ("scale(x)", {"kind": "custom", "stored": {"center": 0}}),
        ("scale(x)", {"kind": "unknown"}),
        ("poly(shift, 2)", {"centres": [0]}),
        ("poly(shift, 2)", {"squared_norms": [1, -1, 1]}),
        ("bs(z, df=4)", {"knots": []}),
        ("bs(z, df=4)", {"knots": [3, 1]}),
        ("cr(h, df=2, constraints='center')", {"knots": [0, 0, 6]}),
        ("cr(h, df=2, constraints='center')", {"constraints": "center"}),
    ],
)
def test_a_state_that_its_transform_cannot_have(data, path, call, change):
    jo.fit(f"y ~ {call}", data).save(path)
    forge(path, lambda fit: fit["transforms"][call].update(change))
    with pytest.raises(jo.DataError, match="not one that this transform can have"):
        jo.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda states: states.clear(), "the formula's columns"),
        (lambda states: states.update({"center(z)": states["center(x)"]}), "does not call"),
        (lambda states: states["center(x)"].update(centre=5), "no longer give the values"),
    ],
)
@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_a_state_that_is_missing_stray_or_changed(data, path, change, message):
    jo.fit("y ~ center(x)", data).save(path)
    forge(path, lambda fit: change(fit["transforms"]))
    with pytest.raises(jo.DataError, match=message):
        jo.load(path)


def edited(path, place, change):
    """Forge the file, with a function of the decoded value at a dotted place."""

    def edit(node):
        *parents, last = (int(key) if key.isdigit() else key for key in place.split("."))
        for key in parents:
            node = node[key]
        node[last] = encoded(change(decoded(node[last])))

    forge(path, edit)


@pytest.mark.parametrize(
    ("formula", "options", "edits"),
    [
        (
            "interval(y, y) ~ rcs(x, 3) + C(h, contr.helmert)",
            {"penalty": jo.Ridge(1, exempt="rcs(x, 3)")},
            [
                ("censoring", lambda _: []),
                ("censoring.structures", lambda _: "flexible"),
                ("probe", lambda _: None),
                ("penalty.exempt", lambda _: ("z",)),
                ("response.counts", lambda counts: counts * np.inf),
                ("categories", lambda old: {code: pd.Index(np.arange(50_000)) for code in old}),
                ("dot", lambda _: range(10**10)),
                ("covariance.freedom.unsupported", lambda _: np.zeros((10**9, 0))),
                ("nodes", lambda _: -1),
                ("loglik", lambda _: np.nan),
            ],
        ),
        (
            "y ~ x",
            {"absorb": ["g", "h"], "nonparallel": {"x": "linear"}},
            [
                ("absorbed", lambda _: []),
                ("absorbed.limits.0", lambda limits: np.append(limits[1:], 3.0)),
                ("absorbed.components.0", lambda pair: (pair[0] * np.nan, pair[1])),
                ("absorbed_effects", lambda effects: effects * np.nan),
                ("options.nonparallel.x", lambda _: [1, 2]),
                ("profiled", lambda _: [["x", None, 0.5]]),
            ],
        ),
        (
            "y ~ x",
            {"penalty": jo.Firth()},
            [
                ("valid_on", lambda _: {"x": (5, -5)}),
                ("profiled.0.0", lambda _: "z"),
                ("profiled.0.2", lambda _: 7.0),
                ("profiled.1.2", lambda ends: ends[::-1]),
            ],
        ),
        (
            "y ~ arm * I(flag & (arm != 'c')) + (1 | g)",
            {"quadrature": 1},
            [
                ("groups.0.covariance", np.negative),
                ("groups.0.modes", lambda modes: modes * np.nan),
                ("groups.0.keys", np.zeros_like),
                ("aliased.recipes", lambda recipes: recipes * np.nan),
            ],
        ),
    ],
)
def test_a_value_that_no_fit_can_have_is_refused_on_loading(data, path, formula, options, edits):
    reloaded(jo.fit(formula, data, **options), path)
    text = path.read_text()
    for place, change in edits:
        path.write_text(text)
        edited(path, place, change)
        with pytest.raises(jo.DataError, match=r"cannot be loaded|does not describe a fit"):
            jo.load(path)


@pytest.mark.parametrize("call", ["bs(x, degree=3)", "poly(x, degree=3)", "rcs(x, knots=3)"])
def test_a_state_does_not_excuse_a_transform_from_its_limits(data, path, call):
    jo.fit(f"y ~ {call}", data).save(path)
    forge(path, lambda fit: fit.update(json.loads(json.dumps(fit).replace("=3)", "=1000000000)"))))
    with pytest.raises(jo.DataError, match="the limit is"):
        jo.load(path)


def test_a_callers_transform_may_hide_a_built_in_one_and_must_store_plain_data(data, path):
    center = write.from_lowest
    fit = jo.fit("y ~ center(x)", data)
    assert_frame_equal(reloaded(fit, path, functions={"center": center}).predict(data[:2]), fit.predict(data[:2]))

    @write.stateful_transform
    def opaque(column, _state=None):
        return _state.setdefault("function", np.tanh)(column)

    with pytest.raises(jo.DataError, match="cannot be saved as plain data"):
        jo.fit("y ~ opaque(x)", data).save(path)
