"""The type that each column had in the table that was written, as far as its files still show it.

This module needs pyarrow.
"""

import base64
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import dataset

from jaxordinal.errors import DataError
from jaxordinal.frames.tables.labels import label
from jaxordinal.frames.tables.table import UNLISTED_LEVELS


class Unlisted(NamedTuple):
    """A categorical whose list of levels cannot be read. That is so of numbers, and of every partition key.

    `value_type` is None for a partition key, whose type is judged from the values of all the folders.
    """

    value_type: Any
    ordered: bool


def is_parquet_file(fragment: Any) -> bool:
    return isinstance(fragment, dataset.ParquetFileFragment) and fragment.filesystem is not None


def stored_types(fragment: Any) -> Iterator[tuple[str, Any]]:
    """Each column's name, with its Arrow type or an `Unlisted`. A column with no values has the null type."""
    if not is_parquet_file(fragment):
        yield from ((field.name, field.type) for field in fragment.physical_schema)
        return
    has_dictionary: dict[str, list[bool]] = {field.name: [] for field in fragment.physical_schema}
    for group in (group.metadata for group in fragment.row_groups):
        for chunk in map(group.column, range(group.num_columns)):
            if group.num_rows and not (chunk.is_stats_set and chunk.statistics.null_count == group.num_rows):
                has_dictionary.setdefault(chunk.path_in_schema, []).append(chunk.has_dictionary_page)
    categoricals = _categoricals(fragment)
    for field in fragment.physical_schema:
        kind, pages = field.type, has_dictionary[field.name]
        if not pages and not pa.types.is_nested(kind):
            kind = pa.null()
        elif any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ()):
            kind = _values_of(kind)  # polars sorts a Categorical as text, whatever order it stores it in.
        elif field.name in categoricals:
            values, ordered = _values_of(kind), categoricals[field.name]
            # The dictionary pages list the levels, but pyarrow hands them over only if they are text.
            listed = all(pages) and (pa.types.is_dictionary(kind) or values in (pa.string(), pa.large_string()))
            kind = pa.dictionary(pa.int32(), values, ordered) if listed else Unlisted(values, ordered)
        yield field.name, kind


def key_types(fragment: Any) -> dict[str, Any]:
    """What pandas recorded of the columns that it turned into folders, where their names would mislead."""
    found: dict[str, Any] = {}
    for name, column in _pandas_columns(fragment).items():
        if column.get("pandas_type") == "categorical":
            found[name] = Unlisted(None, _is_ordered(column))
        elif column.get("pandas_type") == "unicode" or column.get("numpy_type") in ("str", "string"):
            found[name] = pa.string()
        elif column.get("pandas_type") == "bool":
            found[name] = pa.bool_()
        elif column.get("pandas_type") == "date":
            found[name] = pa.date32()
        elif column.get("pandas_type") in ("datetime", "datetimetz"):
            unit = re.search(r"\[(\w+)", str(column.get("numpy_type")))
            found[name] = pa.timestamp(unit[1] if unit else "ns", (column.get("metadata") or {}).get("timezone"))
    return found


def dataset_key_type(kind: Any, recorded: Any, guessed: bool) -> Any:
    """The type of a key to which a dataset gives the type `kind`, or None if it is to be judged from the folders.

    A type that the user declared says how to read the values. It does not say that a categorical was in sorted order.
    """
    categoricals = [candidate for candidate in (kind, recorded) if isinstance(candidate, Unlisted | pa.DictionaryType)]
    if categoricals:
        return Unlisted(None if guessed else _values_of(kind), any(candidate.ordered for candidate in categoricals))
    return recorded if guessed else kind


def index_metadata(metadata: Any) -> dict[bytes, bytes]:
    """Of a table's metadata, only the names of pandas' index columns. The rest may hold anything, such as attrs."""
    names = [name for name in _pandas_record(metadata).get("index_columns", ()) if isinstance(name, str)]
    return {b"pandas": json.dumps({"index_columns": names}).encode()}


def type_of_keys(values: Collection[str | None]) -> Any:
    """A numeric type if each folder's name is just how its number is written, so 001 and 1.10 stay text."""
    texts = [value for value in values if value is not None]
    for kind in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowException):
            numbers = pa.array(texts, pa.string()).cast(kind)
            pairs = zip(texts, numbers.to_pylist(), numbers.cast(pa.string()).to_pylist(), strict=True)
            if all(text in (label(number), repr(number), arrows) for text, number, arrows in pairs):
                return kind
    return pa.string()


def common_field(name: str, types: Iterable[Any]) -> Any:
    """The field that holds a column of every file.

    One file may hold fractions where another has whole numbers, or text where another has categories.
    """
    kinds = [kind for kind in types if kind != pa.null()] or [pa.null()]
    values = [pa.large_string() if _values_of(kind) == pa.string_view() else _values_of(kind) for kind in kinds]
    try:
        plain = pa.unify_schemas([pa.schema([(name, kind)]) for kind in values], promote_options="permissive")[0].type
    except pa.ArrowException as error:
        raise DataError(f"The files disagree about the type of column {name!r}: {error}") from error
    if not all(isinstance(kind, Unlisted | pa.DictionaryType) for kind in kinds):
        return pa.field(name, plain)
    ordered = all(kind.ordered for kind in kinds)
    if any(isinstance(kind, Unlisted) for kind in kinds):
        return pa.field(name, plain, metadata={UNLISTED_LEVELS: b"ordered" if ordered else b"unordered"})
    return pa.field(name, pa.dictionary(pa.int32(), plain, ordered))


def _values_of(kind: Any) -> Any:
    return kind.value_type if isinstance(kind, Unlisted | pa.DictionaryType) else kind


def _categoricals(fragment: Any) -> dict[str, bool]:
    """The columns that were categorical when they were written, and whether each was ordered.

    Arrow's record of the schema comes first, because pandas' record outlives a later cast of the column.
    """
    if stored := (fragment.metadata.metadata or {}).get(b"ARROW:schema"):
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))
        return {field.name: field.type.ordered for field in schema if pa.types.is_dictionary(field.type)}
    columns = _pandas_columns(fragment)
    return {name: _is_ordered(column) for name, column in columns.items() if column.get("pandas_type") == "categorical"}


def _pandas_columns(fragment: Any) -> dict[str, dict[str, Any]]:
    """What pandas recorded of each column. fastparquet lists the partition keys apart from the others."""
    record = _pandas_record(fragment.physical_schema.metadata)
    columns = [*record.get("columns", ()), *record.get("partition_columns", ())]
    return {str(column.get("field_name", column.get("name"))): column for column in columns if isinstance(column, dict)}


def _pandas_record(metadata: Any) -> dict[str, Any]:
    try:
        return dict(json.loads((metadata or {}).get(b"pandas", "{}")))
    except (ValueError, TypeError) as error:
        raise DataError(
            f"its pandas metadata, which says which columns are categorical, is damaged: {error}"
        ) from error


def _is_ordered(column: dict[str, Any]) -> bool:
    return bool((column.get("metadata") or {}).get("ordered"))
