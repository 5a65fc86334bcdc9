import gc
import pickle
import tempfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import assert_same_fit, simulated

import jaxordinal as jo
from jaxordinal.frames.parquet import streaming


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(streaming, "_height", lambda width: 512)
    monkeypatch.setattr(streaming, "_SAMPLE_NUMBERS", 4000)


def table(seed=0, n=3000, **arguments):
    data = simulated(seed, n=n, groups=150, deviation=1, **arguments)
    return data.assign(school=[f"s{g % 20}" for g in data.g], room=data.g // 20, hi=data.y + (data.h == 0))


def written(data, folder):
    (folder / "rows").mkdir()
    for number in range(3):
        data[number::3].to_parquet(folder / "rows" / f"{number}.parquet")
    return folder / "rows"


@pytest.mark.parametrize(
    ("formula", "options", "levels"),
    [
        ("y ~ x + arm + (1 | g)", {"weights": "w", "offset": "shift", "cluster": "school"}, 4),
        ("y ~ x + arm + (1 | school/room)", {"quadrature": 1, "robust": True}, 4),
        ("y ~ x + (1 + center(x) | g)", {"quadrature": 1, "nonparallel": "x"}, 3),
        ("interval(y, hi) ~ x + (1 | g)", {"quadrature": 1}, 4),
        ("y ~ x + (1 | g)", {"quadrature": 1}, 120),
    ],
    ids=["auto", "nested", "slopes", "ranges", "levels"],
)
def test_groups_in_any_order_stream_to_the_same_fit(tmp_path, formula, options, levels):
    data = table(levels=levels)
    data.loc[::97, "x"] = np.nan
    streamed, expected = (jo.fit(formula, rows, missing="drop", **options) for rows in (written(data, tmp_path), data))
    assert_same_fit(streamed, expected, 1e-7)
    assert streamed.quadrature == expected.quadrature
    assert_allclose(streamed.confint(), expected.confint(), atol=1e-6)
    assert list(streamed.modes) == list(expected.modes)
    for name, modes in expected.modes.items():
        pd.testing.assert_frame_equal(streamed.modes[name], modes, atol=1e-6)
        assert_allclose(streamed.mode_variances[name], expected.mode_variances[name], atol=1e-6)
    assert_allclose(streamed.predict(data[:50]), expected.predict(data[:50]), atol=1e-6)


def test_later_tools_and_copies_find_the_rows_again(tmp_path, monkeypatch):
    files, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: files.append(make()) or files[-1])
    data = table(1)
    streamed, expected = (jo.fit("y ~ x + z + (1 | g)", rows, quadrature=1) for rows in (written(data, tmp_path), data))
    assert_allclose(jo.term_tests(streamed, "lr"), jo.term_tests(expected, "lr"), rtol=1e-5)
    assert len(files) == 1
    assert_allclose(jo.term_tests(pickle.loads(pickle.dumps(streamed)), "lr"), jo.term_tests(expected, "lr"), rtol=1e-5)
    with pytest.raises(jo.DataError, match="Use method='wald'"):
        jo.proportional_odds_test(streamed)
    del streamed
    gc.collect()
    assert [file.closed for file in files] == [True, True]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + (1 | school) + (1 | room)", {}, r"crossed.*outer/inner"),
        ("y ~ x + (1 | g)", {"cluster": "h"}, "span several clusters"),
        ("y ~ x + (1 | y_again)", {}, "only one level of the response"),
        ("y ~ x + (1 | g)", {"weights": "z"}, "cannot take sampling weights"),
    ],
)
def test_what_a_table_refuses_a_stream_does(tmp_path, formula, options, message):
    with pytest.raises(jo.DataError, match=message):
        jo.fit(formula, written(table().assign(y_again=lambda data: data.y), tmp_path), **options)
