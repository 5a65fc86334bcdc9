"""`Fit.predict` from Parquet files or to one, part by part, in memory that does not grow with the rows."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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


def to_file(record: Record, data: Any, request: Request, path: Any, keep: Any) -> None:
    try:
        import pyarrow as pa
        from pyarrow import parquet
    except ImportError as error:
        raise DataError("to= writes Parquet, which needs pyarrow: install the parquet extra.") from error
    if not isinstance(path, str | os.PathLike) or os.fspath(path).endswith(("/", os.sep)):
        raise DataError(f"to must be the path of a Parquet file, not {path!r}.")
    names = list(dict.fromkeys(keep if pd.api.types.is_list_like(keep) else [keep]))
    files = Files(data, Devices(), progress=True) if names_files(data) else None
    if any(isinstance(inputs, Files) and inputs.includes(path) for inputs in (files, record.source)):
        raise DataError(
            f"{os.fspath(path)!r} is or would be among the files to predict, or that were fitted. Write elsewhere."
        )
    parts = _of_table(record, data, request, names) if files is None else _of_files(record, files, request, names)

    with replacing(path) as file, ExitStack() as stack:
        writer = None
        for found, kept in parts:
            results = _as_arrow(found, record.schema.blueprint.response, request)
            columns = [*zip(map(str, names), kept, strict=True), *results]
            if repeated := [name for name, count in Counter(name for name, _ in columns).items() if count > 1]:
                raise DataError(f"{listing(repeated)} would name two columns of the file. Rename or leave out one.")
            table = pa.table(dict(columns))
            with _storing(names):
                if writer is None:  # Probabilities seldom repeat, so a dictionary of them only costs time.
                    labelled = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
                    writer = stack.enter_context(parquet.ParquetWriter(file, table.schema, use_dictionary=labelled))
                writer.write_table(table)


@contextmanager
def _storing(keep: list[str]) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(
            f"A column of keep={keep!r} cannot be written as Parquet. Convert it to text. {error}"
        ) from error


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
    with _storing(keep):  # Whole, since a part may be too blank to show its type.
        kept = [pa.array(table[name], from_pandas=True) for name in keep]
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
