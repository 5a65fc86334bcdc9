"""How hosts send each other Arrow's and pandas' values: in Arrow's own format. This module needs pyarrow."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxordinal.runtime.messages import KINDS, Kind


def _table_bytes(table: Any) -> list[bytes]:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return [sink.getvalue().to_pybytes()]


def _as_table(series: pd.Series) -> list[Any]:
    names = [f"label {level}" for level in range(series.index.nlevels)]
    return [pa.Table.from_pandas(series.rename_axis(names).to_frame("value"), preserve_index=True)]


def add_kinds() -> None:
    KINDS.update(
        table=Kind(
            lambda value: isinstance(value, pa.Table), _table_bytes, lambda raw: pa.ipc.open_stream(raw).read_all()
        ),
        type=Kind(
            lambda value: isinstance(value, pa.DataType),
            lambda kind: [pa.schema([("column", kind)]).serialize().to_pybytes()],
            lambda raw: pa.ipc.read_schema(pa.py_buffer(raw)).field(0).type,
        ),
        series=Kind(lambda value: isinstance(value, pd.Series), _as_table, lambda table: table.to_pandas()["value"]),
        objects=Kind(
            lambda value: isinstance(value, np.ndarray),
            lambda labels: [pd.Series(labels)],
            lambda series: series.to_numpy(object),
        ),
    )
