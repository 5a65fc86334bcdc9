import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pyarrow import dataset, fs
from samples import B, counts, simulated

import jaxordinal as jo
from jaxordinal.api import bulk_prediction


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """A table, and a folder that holds it. Its first parts are blank, so that they cannot show a column's type."""
    monkeypatch.setattr(bulk_prediction, "_MOST_ROWS", 64)
    data = simulated(1, deviation=1).assign(name=lambda data: "n" + data.index.astype(str))
    data.loc[:70, ["x", "name"]] = np.nan
    (tmp_path / "rows").mkdir()
    for number, start in enumerate(range(0, 300, 130)):
        data[start : start + 130].to_parquet(tmp_path / "rows" / f"{number}.parquet")
    return data, tmp_path / "rows"


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["0", "1", "2", "3"]),
        ({"kind": "class"}, ["y"]),
        ({"kind": "quantile", "interval": 0.9, "random": "zero"}, ["estimate", "lower", "upper"]),
        (
            {"kind": "exceedance", "y": 1.5, "interval": 0.9, "random": "average"},
            ["estimate:1.5", "lower:1.5", "upper:1.5"],
        ),
    ],
)
def test_files_and_tables_give_the_same_predictions(rows, tmp_path, options, names):
    data, folder = rows
    fit = jo.fit("y ~ x + arm + (1 | g)", simulated(0, groups=9, deviation=1), offset="shift", quadrature=1)
    expected = fit.predict(data, **options)
    found = fit.predict(folder, **options)
    assert found.index.equals(expected.index)
    assert_allclose(found, expected, rtol=1e-12)
    for source in (folder, data):
        assert fit.predict(source, to=tmp_path / "out.parquet", keep=["name", "g"], **options) is None
        written = pd.read_parquet(tmp_path / "out.parquet")
        assert written.columns.tolist() == ["name", "g", *names]
        assert written.name.fillna("").tolist() == data.name.fillna("").tolist()
        assert_allclose(written[names], pd.DataFrame(expected), rtol=1e-12)


def test_words_no_columns_and_no_rows(rows, tmp_path):
    data, folder = rows
    fit = jo.fit("arm ~ 1", data, levels=["c", "a", "b"])
    fit.predict(folder, kind="quantile", to=tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet").arm.tolist() == ["a"] * 300
    data[:0].to_parquet(tmp_path / "none.parquet")
    for source in (tmp_path / "none.parquet", data[:0]):
        jo.fit("y ~ z + arm", data).predict(source, to=tmp_path / "out.parquet", keep="g")
        assert pd.read_parquet(tmp_path / "out.parquet").shape == (0, 5)


def test_unseen_levels_are_blanked_on_request():
    data = simulated(0)
    fit = jo.fit("y ~ x + arm + C(h) + C(z // 1)", data)
    new = data[:6].assign(x=[np.nan, 0, 0, 0, 0, 0], arm=list("abcdab"), h=[0, 1, 2, 3, 99, 5], z=[1, 1, 7, 2, 2, 2.5])
    found = fit.predict(new, on_unknown="nan")
    assert found.notna().all(axis=1).tolist() == [False, True, False, False, False, True]
    assert_allclose(found.dropna(), fit.predict(new.iloc[[1, 5]]))
    assert fit.predict(new[2:5], on_unknown="nan").isna().all(axis=None)
    for row in (2, 3, 4):
        with pytest.raises(jo.DataError, match="on_unknown='nan'"):
            fit.predict(new.iloc[[row]])


@pytest.mark.parametrize("kind", ["timestamp", "zoned", "date", "period"])
def test_groups_that_are_times_are_known_again_in_files(tmp_path, kind):
    data = simulated(0, deviation=1)
    days = pd.to_datetime(data.g, unit="D").dt
    times = {"timestamp": days.normalize(), "zoned": days.tz_localize("Europe/Oslo"), "date": days.date}
    data = data.assign(g=(times | {"period": days.to_period("D")})[kind], row=data.index)
    data.to_parquet(tmp_path / "rows", partition_cols=None if kind == "period" else ["g"])
    fit = jo.fit("y ~ x + (1 | g)", data, quadrature=1)
    fit.predict(tmp_path / "rows", to=tmp_path / "out.parquet", keep="row")
    assert_allclose(pd.read_parquet(tmp_path / "out.parquet").set_index("row").sort_index(), fit.predict())
    if kind != "period":
        with pytest.raises(jo.DataError, match="Write elsewhere"):
            fit.predict(dataset.dataset(tmp_path / "rows", partitioning="hive"), to=tmp_path / "rows" / "new.parquet")


def test_a_failure_leaves_every_file_as_it_was(rows, tmp_path):
    data, folder = rows
    fit, target = jo.fit("y ~ x", counts(B), weights="n", nonparallel=True), tmp_path / "out.parquet"
    target.write_text("earlier")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.parquet")}
    with pytest.raises(jo.CrossingError, match=r"In .*\.parquet"):
        fit.predict(folder, to=target)
    for source, path in (
        (folder, folder / "0.parquet"),
        (folder, folder / "new.parquet"),
        ([folder / "1.parquet"], folder / "1.parquet"),
    ):
        with pytest.raises(jo.DataError, match="Write elsewhere"):
            fit.predict(source, to=path)
    with pytest.raises(jo.DataError, match="'y' would name two columns"):
        fit.predict(folder, to=target, kind="mean", keep="y", on_crossing="nan")
    with pytest.raises(jo.DataError, match="'2' would name two columns"):
        fit.predict(folder, to=target, kind="exceedance", y=[2, 2.0], on_crossing="nan")
    with pytest.raises(jo.DataError, match="Convert it to text"):
        fit.predict(data.assign(bin=pd.cut(data.z, 3)), to=target, keep="bin", on_crossing="nan")
    with pytest.raises(jo.DataError, match="Write elsewhere"):
        jo.fit("y ~ z", folder).predict(data, to=folder / "2.parquet")
    hidden = dataset.dataset("0.parquet", filesystem=fs.SubTreeFileSystem(str(folder), fs.LocalFileSystem()))
    for source, path in ((hidden, folder / "0.parquet"), (folder.as_uri(), folder / "new.parquet")):
        with pytest.raises(jo.DataError, match="Write elsewhere"):
            fit.predict(source, to=path)
    with pytest.raises(jo.DataError, match="leave keep out"):
        fit.predict(data, keep="name")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
