"""A fit that streams from files is the fit of the same rows in memory."""

import os
import pickle

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from samples import B, C, assert_same_fit, rows, simulated

import jaxordinal as jo
from jaxordinal.frames.parquet import pieces, streaming


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(streaming, "_PART_NUMBERS", 1)
    monkeypatch.setattr(streaming, "_SAMPLE_NUMBERS", 3000)
    monkeypatch.setattr(streaming, "_LEARNING_ROWS", 100)
    monkeypatch.setattr(pieces, "_PIECE_ROWS", 1500)


def written(frame, folder, parts=3, **options):
    for number, part in enumerate(np.array_split(np.arange(len(frame)), parts)):
        frame.iloc[part].to_parquet(folder / f"part-{number}.parquet", **{"row_group_size": 700, **options})
    return folder


@pytest.fixture
def data():
    """Sorted, so that no batch sees every level of the factor or the response, or the range of a number."""
    frame = simulated(3, n=7001).sort_values(["arm", "y", "z"], ignore_index=True)
    frame.loc[6990:, "arm"] = "rare"
    frame.loc[6990:, "y"] = np.arange(11) % 4
    return frame.assign(flag=frame.g > 4, site="s" + frame.g.astype(str))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x * arm + flag + C(h)", {"weights": "w", "offset": "shift"}),
        ("y ~ center(x) + I(center(x) ** 2) + bs(z, df=6) + scale(shift):flag", {}),
        ("y ~ poly(z, 3) + cr(x, df=4, constraints='center') + bs(center(x * z), df=4)", {}),
        (
            "y ~ standardize(x, center=1) + bs(z, df=5, upper_bound=2.5, extrapolation='clip') + poly(h, 2, raw=True)",
            {},
        ),
        ("y ~ x + z", {"nonparallel": "x", "valid_on": {"x": (-90, 90)}, "cluster": "site"}),
        ("y ~ x + z + I(2 * z)", {"penalty": jo.Ridge(30.0), "weights": "w", "covariance": "sandwich"}),
        ("y ~ x + I(z + 1e4) + I((z + 1e4) ** 2)", {"scale": "flag", "link": "cauchit"}),
    ],
)
def test_the_same_optimum_and_errors(data, tmp_path, formula, options):
    streamed, held = jo.fit(formula, written(data, tmp_path), **options), jo.fit(formula, data, **options)
    assert_same_fit(streamed, held, 1e-6)
    assert_allclose(streamed.predict(data), held.predict(data), atol=1e-7)


def test_dropped_rows_do_not_shape_the_transforms(data, tmp_path):
    data = data.astype({"y": float})
    data.loc[:2500, "w"], data.loc[3000:3100, "z"], data.loc[4000, ["y", "arm"]] = 0, np.nan, [np.nan, "gone"]
    arguments = {"formula": "y ~ center(x) + z + arm", "weights": "w", "missing": "drop"}
    streamed = jo.fit(data=written(data, tmp_path), **arguments)
    assert_same_fit(streamed, jo.fit(data=data, **arguments))
    assert "102 with missing values, 2,501 of weight 0" in str(streamed.summary())
    with pytest.raises(jo.DataError, match=r"part-1.parquet.*'z' is missing in rows 666, 667"):
        jo.fit("w ~ z", tmp_path)


def test_every_kind_of_source(data, tmp_path):
    data["y"] = pd.Categorical.from_codes(data.y, ["none", "low", "high", "all", "unseen"], ordered=True)
    expected = jo.fit("y ~ x + arm", data)
    data.to_parquet(one := tmp_path / "one.parquet")
    data.to_parquet(hive := tmp_path / "hive", partition_cols=["arm"])
    for source in (one, str(one), [one], hive, ds.dataset(one), ds.dataset(pa.table(data))):
        fit = jo.fit("y ~ x + arm", source)
        assert_same_fit(fit, expected)
        assert fit.levels == expected.levels
    with pytest.raises(jo.DataError, match="a filter hides the files"):
        jo.fit("y ~ x", ds.dataset(one).filter(ds.field("z") > 2))


def test_partitions_as_each_library_writes_them(data, tmp_path):
    data = data[["y", "x", "arm"]].assign(share=(data.h + 1) / 4)
    expected = jo.fit("y ~ .", data)
    pl.from_pandas(data).write_parquet(tmp_path / "polars", partition_by=["arm", "share"])
    data.set_axis(pd.Index(data.x**2, name="id")).to_parquet(tmp_path / "run=1", partition_cols=["arm", "share"])
    for source in (tmp_path / "polars", tmp_path / "run=1"):
        assert_same_fit(jo.fit("y ~ .", source), expected)


def test_harmless_differences_between_files(data, tmp_path):
    data = data.sample(frac=1, random_state=0).assign(site=[f"s{row // 30}" for row in range(len(data))])
    parts = data[:3000].astype({"arm": "category", "h": str}), data[3000:6000], data[6000:].assign(arm=np.nan)
    for number, part in enumerate(parts):
        part.astype({"site": "category"}).to_parquet(tmp_path / f"{number}.parquet")
    assert_same_fit(*(jo.fit("y ~ arm", own, cluster="site", missing="drop") for own in (tmp_path, data[:6000])))


def test_an_order_that_the_file_lost_and_a_link_that_leads_nowhere(tmp_path):
    frame = rows(B).assign(y=lambda d: pd.Categorical.from_codes(d.y, ["low", "mid", "high"], ordered=True))
    frame[::-1].to_parquet(tmp_path / "0.parquet", use_dictionary=False)
    with pytest.raises(jo.DataError, match="order of the response 'y' is unknown"):
        jo.fit("y ~ x", tmp_path)
    (tmp_path / "1.parquet").symlink_to(tmp_path / "gone")
    with pytest.raises(jo.DataError, match=r"1.parquet does not exist"):
        jo.fit("y ~ x", tmp_path)


def test_files_whose_types_or_levels_differ(tmp_path):
    frame = rows(B)
    frame.astype({"x": int}).to_parquet(tmp_path / "a.parquet")
    (other := frame.assign(x=frame.x + 0.5)).to_parquet(tmp_path / "b.parquet")
    assert_same_fit(jo.fit("y ~ x", tmp_path), jo.fit("y ~ x", pd.concat([frame, other])))
    words = frame.y.map({0: "low", 1: "mid", 2: "top"})
    for name, order in {"a": ["low", "top"], "b": ["low", "mid", "top"]}.items():
        part = frame.assign(y=words)[words.isin(order)].astype({"y": pd.CategoricalDtype(order, ordered=True)})
        part.to_parquet(tmp_path / f"{name}.parquet")
    with pytest.raises(jo.DataError, match="parts list different levels"):
        jo.fit("y ~ x", tmp_path)


def test_constraints_and_failures_are_those_in_memory(tmp_path):
    assert_same_fit(*(jo.fit("y ~ x", own, nonparallel=True) for own in (written(rows(C), tmp_path), rows(C))))
    with pytest.raises(jo.SeparationError, match="separated by 'x'"):
        jo.fit("y ~ x", written(rows({0: (5, 5, 5), 1: (0, 0, 10)}), tmp_path))
    with pytest.raises(jo.DataError, match="linear combination of 'x'"):
        jo.fit("y ~ x + I(2 * x)", written(rows(B), tmp_path))


def test_tools_stream_too_or_say_that_they_cannot(data, tmp_path):
    streamed, held = pickle.loads(pickle.dumps(jo.fit("y ~ x + z", written(data, tmp_path)))), jo.fit("y ~ x + z", data)
    for tool in (
        jo.proportional_odds_test,
        lambda fit: jo.term_tests(fit, "lr"),
        lambda fit: fit.update(link="probit").params,
        lambda fit: jo.marginal_effects(fit, data=data[:50])[["estimate", "se"]],
    ):
        assert_allclose(tool(streamed), tool(held), rtol=1e-6, atol=1e-12)
    for tool in (jo.residuals, jo.bootstrap, jo.Fit.predict):
        with pytest.raises(jo.DataError, match="streamed them from files"):
            tool(streamed)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + (1 | g) + (1 | h)", {}, "crossed, which ties all rows together"),
        ("y ~ x", {"optimizer": optax.adam(0.1)}, "cannot read files"),
        ("y ~ I(x - x.mean())", {}, "depends on the other rows"),
        ("y ~ lag(x)", {}, "cannot stream|depends on the other rows"),
        ("y ~ C(x)", {}, "like an identifier"),
        ("y ~ X", {}, "Did you mean 'x'"),
    ],
)
def test_what_cannot_stream_is_refused(data, tmp_path, formula, options, message):
    with pytest.raises(jo.DataError, match=message):
        jo.fit(formula, written(data, tmp_path), **options)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def garble(path):
    content = bytearray(path.read_bytes())
    content[2000:2008] = b"garbled!"
    path.write_bytes(content)


def drop_column(path):
    pq.write_table(pq.read_table(path).drop_columns("x"), path)


@pytest.mark.parametrize("part", [0, 2])
@pytest.mark.parametrize("damage", [truncate, garble, drop_column, os.remove])
def test_a_damaged_or_missing_file_is_named(data, tmp_path, damage, part):
    paths = sorted(written(data[["x", "y"]], tmp_path, write_page_checksum=True).iterdir())
    damage(paths[part])
    with pytest.raises(jo.DataError, match=f"part-{part}.parquet"):
        jo.fit("y ~ x", paths, missing="drop")


@pytest.mark.parametrize("damage", [truncate, os.remove])
def test_a_file_that_changes_between_passes_is_named(data, tmp_path, damage):
    calls = []

    def watched(column):
        calls.append(len(column))
        if len(calls) == 12:
            damage(tmp_path / "part-1.parquet")
        return column

    with pytest.raises(jo.DataError, match=r"part-1.parquet"):
        jo.fit("y ~ watched(x)", written(data, tmp_path))


def test_an_empty_folder_and_a_csv_file(tmp_path):
    with pytest.raises(jo.DataError, match="no files"):
        jo.fit("y ~ x", tmp_path)
    rows(B).to_csv(tmp_path / "table.csv")
    with pytest.raises(jo.DataError, match=r"table.csv.*Parquet"):
        jo.fit("y ~ x", tmp_path / "table.csv")


def test_a_long_pass_shows_its_progress(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("jaxordinal.runtime.progress._QUIET_SECONDS", 0)
    jo.fit("y ~ x", written(data, tmp_path))
    assert "reading" in capsys.readouterr().err


def test_an_order_of_numbers_that_the_file_cannot_list(data, tmp_path):
    data = data.assign(y=pd.Categorical(4 - data.y, [4, 3, 2, 1], ordered=True), h=data.h.astype("category"))
    with pytest.raises(jo.DataError, match=r"order of the response 'y' is unknown.*levels="):
        jo.fit("y ~ x + h", written(data, tmp_path))
    assert_same_fit(jo.fit("y ~ x + h", tmp_path, levels=[4, 3, 2, 1]), jo.fit("y ~ x + h", data))
    with pytest.raises(jo.DataError, match=r"order of 'y' is unknown.*C\(y, levels="):
        jo.fit("w ~ y", tmp_path)
    pq.write_table(pa.table(data).replace_schema_metadata(), tmp_path / "arrow.parquet")
    with pytest.raises(jo.DataError, match="order of the response 'y' is unknown"):
        jo.fit("y ~ x", ds.dataset(tmp_path / "arrow.parquet"))


@pytest.mark.parametrize("keys", [["001", "002", "010"], ["1.1", "1.10", "1.2"], [f"{10**19 + n}" for n in range(3)]])
@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
def test_partition_keys_that_only_look_like_numbers(tmp_path, keys, library):
    frame = simulated(5).assign(key=lambda d: np.array(keys)[d.w - 1])
    if library == "pandas":
        frame.to_parquet(tmp_path, partition_cols=["key"])
    elif library == "polars":
        pl.from_pandas(frame).write_parquet(tmp_path, partition_by="key")
    else:
        pq.write_to_dataset(pa.table(frame).replace_schema_metadata(), tmp_path, ["key"])
    assert_same_fit(jo.fit("y ~ C(key)", tmp_path), jo.fit("y ~ C(key)", frame))
    with pytest.raises(jo.DataError, match="numbers as text"):
        jo.fit("y ~ key", tmp_path)


def test_a_partition_key_keeps_the_type_that_pandas_recorded(tmp_path):
    frame = simulated(5).assign(w=lambda d: d.w.astype("category"), flag=lambda d: d.x > 0)
    frame.to_parquet(tmp_path, partition_cols=["w", "flag"])
    assert_same_fit(jo.fit("y ~ w + flag", tmp_path), jo.fit("y ~ w + flag", frame))


def test_partition_folders_by_any_route(tmp_path, monkeypatch):
    frame, folder = simulated(6)[["y", "x", "arm"]], tmp_path / "run=1" / "table"
    frame.to_parquet(folder, partition_cols=["arm"])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "run=1")
    for source in (folder.as_uri(), "~/run=1/table", "table", sorted(folder.rglob("*.parquet"))):
        assert_same_fit(jo.fit("y ~ .", source), jo.fit("y ~ .", frame))


def test_long_identifiers_with_a_null_in_one_file(data, tmp_path):
    ids = pd.array(2**60 + np.arange(len(data), dtype=np.uint64) % 286, "UInt64")
    ids[5] = None
    arguments = {"formula": "y ~ x", "cluster": "id", "missing": "drop"}
    streamed = jo.fit(data=written(data.assign(id=ids), tmp_path), **arguments)
    assert "286 clusters" in streamed.summary().facts["Errors"]
    assert_same_fit(streamed, jo.fit(data=data.assign(id=ids), **arguments))


def test_polars_categoricals_string_views_and_floats_of_two_widths(tmp_path):
    frame = simulated(7).sort_values("arm", ascending=False).assign(dose=lambda d: d.w / 10)
    expected = jo.fit("y ~ arm + C(dose)", frame)
    pl.from_pandas(frame).cast({"arm": pl.Categorical}).write_parquet(polars := tmp_path / "polars.parquet")
    table = pa.table(frame)
    views = table.set_column(2, "arm", table["arm"].cast(pa.string_view()))
    pq.write_table(views, viewed := tmp_path / "views.parquet")
    widths = [tmp_path / "narrow.parquet", tmp_path / "wide.parquet"]
    frame[:150].astype({"dose": "float32"}).to_parquet(widths[0])
    frame[150:].to_parquet(widths[1])
    for source in (polars, ds.dataset(polars), viewed, ds.dataset(viewed), views, widths):
        assert_same_fit(jo.fit("y ~ arm + C(dose)", source), expected)


def test_rows_that_are_dead_or_doubled_are_refused(tmp_path):
    simulated(8).to_parquet(folder := tmp_path / "table", partition_cols=["arm"])
    files = sorted(folder.rglob("*.parquet"))
    (tmp_path / "link.parquet").symlink_to(files[0])
    for again in (files[0], tmp_path / "link.parquet"):
        with pytest.raises(jo.DataError, match="are one file"):
            jo.fit("y ~ x", [*files, again])
    again.unlink()
    (folder / "_delta_log").mkdir()
    for source in (folder, folder / "arm=a", tmp_path):
        with pytest.raises(jo.DataError, match=r"_delta_log.*deleted and replaced rows"):
            jo.fit("y ~ x", source)


def test_an_update_uses_its_new_mesh(tmp_path):
    fit, mesh = jo.fit("y ~ x", written(rows(B), tmp_path)), jax.make_mesh((1,), ("rows",))
    moved = fit.update(mesh=mesh)
    assert moved._record.source.devices.mesh is mesh
    assert_same_fit(moved, fit)


def write_with_pandas_record_only(frame, path):
    """As fastparquet writes a table: with pandas' metadata, and without Arrow's."""
    table = pa.table(frame)
    with pq.ParquetWriter(path, table.schema, store_schema=False) as writer:
        writer.write_table(table, row_group_size=100)
        writer.add_key_value_metadata({"pandas": table.schema.metadata[b"pandas"]})
    return path


def test_categoricals_that_only_pandas_recorded(tmp_path):
    frame = simulated(9).astype({"w": "category", "arm": pd.CategoricalDtype(["c", "a", "b"])})
    frame["words"] = pd.Categorical.from_codes(frame.y, ["none", "low", "high", "all"], ordered=True)
    frame["y"] = pd.Categorical(4 - frame.y, [4, 3, 2, 1], ordered=True)
    path = write_with_pandas_record_only(frame, tmp_path / "rows.parquet")
    for source in (path, ds.dataset(path)):
        with pytest.raises(jo.DataError, match="order of the response 'y' is unknown"):
            jo.fit("y ~ x", source)
        assert_same_fit(jo.fit("y ~ x + w + arm", source, levels=[4, 3, 2, 1]), jo.fit("y ~ x + w + arm", frame))
        assert_same_fit(jo.fit("words ~ x + w + arm", source), jo.fit("words ~ x + w + arm", frame))


def test_a_cast_outranks_what_pandas_recorded(tmp_path):
    frame = simulated(9)
    table = pa.table(frame.astype({"w": "category"}))
    pq.write_table(table.set_column(6, "w", table["w"].cast(pa.int64())), tmp_path / "rows.parquet")
    assert_same_fit(jo.fit("y ~ w", tmp_path), jo.fit("y ~ w", frame))


@pytest.mark.parametrize("route", ["hive", "dictionaries", "declared", "union", "directories"])
def test_a_dataset_reads_its_partition_keys_as_a_path_does(tmp_path, route):
    frame = simulated(10).assign(
        code=lambda d: np.array(["001", "01", "2"])[d.g % 3], w=lambda d: d.w.astype("category")
    )
    frame["y"] = pd.Categorical(4 - frame.y, [4, 3, 2, 1], ordered=True)
    keys = ["y", "code", "w"]
    flavor = None if route == "directories" else "hive"
    ds.write_dataset(pa.table(frame), tmp_path, format="parquet", partitioning=keys, partitioning_flavor=flavor)
    declared = pa.schema({"y": pa.int8(), "code": pa.string(), "w": pa.int64()})
    partitioning = {
        "dictionaries": ds.HivePartitioning.discover(infer_dictionary=True),
        "declared": ds.partitioning(declared, flavor="hive"),
        "directories": keys,
    }.get(route, "hive")
    source = ds.dataset(tmp_path, partitioning=partitioning)
    source = ds.dataset([source]) if route == "union" else source
    with pytest.raises(jo.DataError, match="order of the response 'y' is unknown"):
        jo.fit("y ~ x", source)
    fit, expected = (jo.fit("y ~ x + C(code) + w", own, levels=[4, 3, 2, 1]) for own in (source, frame))
    assert_same_fit(fit, expected)
    assert_same_fit(pickle.loads(pickle.dumps(fit)).update(), expected)


def test_a_dataset_keeps_the_type_that_was_declared_for_a_key(tmp_path):
    frame = simulated(10)
    frame.assign(w=frame.w.map("{:03}".format)).to_parquet(tmp_path, partition_cols=["w"])
    source = ds.dataset(tmp_path, partitioning=ds.partitioning(pa.schema({"w": pa.int32()}), flavor="hive"))
    fit = jo.fit("y ~ w", source)
    for own in (fit, pickle.loads(pickle.dumps(fit)).update()):
        assert_same_fit(own, jo.fit("y ~ w", frame))


@pytest.mark.parametrize("keys", [None, ["arm"]])
def test_a_table_with_a_log_is_refused_by_any_route(tmp_path, keys, monkeypatch):
    pq.write_to_dataset(pa.table(simulated(8)), folder := tmp_path / "table", keys)
    files = sorted(folder.rglob("*.parquet"))
    (folder / "_delta_log").mkdir()
    monkeypatch.chdir(files[0].parent)
    whole = ds.dataset(folder, partitioning="hive")
    for source in (files, files[0], [files[0].name], whole, ds.dataset([whole]), ds.dataset(files)):
        with pytest.raises(jo.DataError, match=r"_delta_log.*deleted and replaced rows"):
            jo.fit("y ~ x", source)


def test_every_use_of_a_lost_order_is_refused(tmp_path):
    frame = simulated(11).assign(k=lambda d: pd.Categorical(d.w, [2, 3, 1], ordered=True))
    written(frame, tmp_path)
    for terms in ("C(k)", "C(k, Poly)", "C(k, Treatment)", "C(k, levels=None)", "C(k, levels=[2, 3, 1]) + x:k"):
        with pytest.raises(jo.DataError, match="order of 'k' is unknown"):
            jo.fit(f"y ~ {terms}", tmp_path)
    with pytest.raises(jo.DataError, match="order of 'k' is unknown"):
        jo.fit("y ~ x", tmp_path, scale="C(k)")
    with pytest.raises(jo.DataError, match="order of the response 'k' is unknown"):
        jo.fit("k ~ x", tmp_path, family="multinomial")
    multinomial = jo.fit("k ~ x", tmp_path, family="multinomial", levels=[2, 3, 1])
    assert_same_fit(multinomial, jo.fit("k ~ x", frame, family="multinomial"))
    for terms in ("C(k, Poly, levels=[2, 3, 1])", "C(k, Treatment(3))", "I(k == 3)"):
        streamed, held = (jo.fit(f"y ~ {terms}", own).params for own in (tmp_path, frame))
        assert_allclose(streamed[held.index], held, atol=1e-8)


@pytest.mark.parametrize("route", ["folder", "list", "dataset"])
def test_a_pickle_holds_no_partition_values_and_no_attrs(tmp_path, route):
    frame = simulated(12).assign(site=lambda d: "SECRET" + d.arm)
    frame.attrs["note"] = "SECRET"
    frame.to_parquet(tmp_path, partition_cols=["site", "w"])
    files = sorted(tmp_path.rglob("*.parquet"))
    source = {"folder": tmp_path, "list": files, "dataset": ds.dataset(tmp_path, partitioning="hive")}[route]
    pickled = pickle.dumps(jo.fit("y ~ x + w", source))
    twin, expected = pickle.loads(pickled), jo.fit("y ~ x + w", frame, link="probit")
    assert_same_fit(twin.update(link="probit"), expected)
    assert_same_fit(twin.update(link="probit", mesh=jax.make_mesh((1,), ("rows",))), expected)
    assert b"SECRET" not in pickled + pickle.dumps(twin)
    files[0].unlink()
    twin = pickle.loads(pickled)
    assert twin.predict(frame).shape == (300, 4)
    with pytest.raises(jo.DataError, match="moved or removed"):
        twin.update(link="probit")


def test_a_fit_of_a_dataset_in_memory_is_pickled_without_its_rows():
    frame = simulated(12).assign(private="SECRET")
    pickled = pickle.dumps(jo.fit("y ~ x + arm", ds.dataset(pa.table(frame))))
    twin, expected = pickle.loads(pickled), jo.fit("y ~ x + arm", frame)
    assert b"SECRET" not in pickled
    assert_allclose(twin.predict(frame), expected.predict(frame), atol=1e-8)
    assert_same_fit(twin.update(data=frame), expected)
    with pytest.raises(jo.DataError, match="a pickle does not hold"):
        twin.update(link="probit")
