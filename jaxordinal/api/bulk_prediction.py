"""`Fit.predict` from Parquet files or to one, part by part, in memory that does not grow with the rows."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.prediction import Request, columns_read, predict, result_columns
from jaxordinal.api.record import Record
from jaxordinal.errors import DataError, listing
from jaxordinal.frames.parquet.files import Files, Part, names_files
from jaxordinal.frames.response import Response
from jaxordinal.frames.tables.labels import label
from jaxordinal.runtime.devices import Devices, check_memory
from jaxordinal.runtime.drafts import replacing
from jaxordinal.sources.packing import spans

_PART_NUMBERS, _MOST_ROWS = 2**23, 2**18  # Of a part's design and results together.


def from_files(record: Record, data: Any, request: Request) -> Any:
    """The predictions for all the files' rows, in their order."""
    files = Files(data, Devices(), progress=True)
    check_memory(f"{files.n_rows:,} predictions", 2 * files.n_rows * _width(record, request), "Write them with to=.")
    return pd.concat([found for found, _ in _of_files(record, files, request, [])], ignore_index=True)


def to_file(record: Record, data: Any, request: Request, path: Any, keep: str | Sequence[str]) -> None:
    try:
        import pyarrow as pa
        from pyarrow import parquet
    except ImportError as error:
        raise DataError("to= writes Parquet, which needs pyarrow: install the parquet extra.") from error
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"to must be the path of a Parquet file, not a {type(path).__name__}.")
    names = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep))
    if names_files(data):
        files = Files(data, Devices(), progress=True)
        if files.includes(path):
            raise DataError(f"{os.fspath(path)!r} is or would be among the files to predict. Write elsewhere.")
        parts = _of_files(record, files, request, names)
    else:
        parts = _of_table(record, data, request, names)

    with replacing(path) as file, ExitStack() as stack:
        writer = None
        for found, kept in parts:
            results = dict(_as_arrow(found, record.schema.blueprint.response, request))
            if clashes := results.keys() & names:
                raise DataError(f"keep names {listing(clashes)}, which is also a column of the predictions. Rename it.")
            table = pa.table(dict(zip(names, kept, strict=True)) | results)
            if writer is None:  # Probabilities seldom repeat, so a dictionary of them only costs time.
                labelled = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
                writer = stack.enter_context(parquet.ParquetWriter(file, table.schema, use_dictionary=labelled))
            writer.write_table(table)


def _of_files(record: Record, files: Files, request: Request, keep: list[str]) -> Iterator[tuple[Any, list[Any]]]:
    """Each part's predictions, and its columns to keep."""

    def predicted(part: Part) -> tuple[Any, list[Any]]:
        return predict(record, part.table, request), [part.arrow[files.header.header(name)] for name in keep]

    # A model of thresholds alone reads no column, but its rows must still be counted.
    columns = [*columns_read(record, request.random), *keep] or files.header.names[:1]
    return files.in_order(columns, _height(record, request), predicted)


def _of_table(record: Record, data: Any, request: Request, keep: list[str]) -> Iterator[tuple[Any, list[Any]]]:
    import pyarrow as pa

    table = record.table(data)
    try:  # Whole, since a part may be too blank to show its type.
        kept = [pa.array(table[name], from_pandas=True) for name in keep]
    except pa.ArrowException as error:
        raise DataError(f"A column of keep={keep!r} cannot be written as Parquet: {error}") from error
    for rows in spans(table.n_rows, _height(record, request)) or [slice(0, 0)]:
        yield predict(record, table.take(np.arange(rows.start, rows.stop)), request), [column[rows] for column in kept]


def _as_arrow(found: Any, response: Response, request: Request) -> Iterator[tuple[str, Any]]:
    """Each column under a name of plain text, and of a type that does not depend on which rows are blank."""
    import pyarrow as pa

    for name, column in pd.DataFrame(found).items():
        text = ":".join(map(label, name)) if isinstance(name, tuple) else label(name)
        if isinstance(column.dtype, pd.CategoricalDtype):
            yield text, pa.array(column.cat.rename_categories(label))
        else:
            dtype = response.levels.dtype if request.kind in ("class", "quantile") else np.float64
            yield text, pa.array(column, pa.from_numpy_dtype(dtype), from_pandas=True)


def _width(record: Record, request: Request) -> int:
    columns = result_columns(record.schema.blueprint.response, request)
    return (1 if columns is None else len(columns)) * (1 if request.interval is None else 3)


def _height(record: Record, request: Request) -> int:
    return min(
        max(_PART_NUMBERS // (_width(record, request) + len(record.schema.blueprint.column_names)), 1), _MOST_ROWS
    )
