"""The type that each column had in the table that was written, as far as its files still show it.

This module needs pyarrow.
"""

import base64
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import dataset

from jaxordinal.errors import DataError
from jaxordinal.frames.tables.labels import label
from jaxordinal.frames.tables.table import UNLISTED_LEVELS


class Unlisted(NamedTuple):
    """A categorical whose list of levels was not stored, as none of numbers and no partition key is.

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
    written = _written_types(fragment)
    for field in fragment.physical_schema:
        kind, pages = field.type, has_dictionary[field.name]
        if not pages and not pa.types.is_nested(kind):
            kind = pa.null()
        elif any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ()):
            kind = _values_of(kind)  # polars sorts a Categorical as text, whatever order it stores it in.
        elif pa.types.is_dictionary(own := written.get(field.name, kind)):
            kind = kind if pa.types.is_dictionary(kind) and all(pages) else Unlisted(_values_of(kind), own.ordered)
        yield field.name, kind


def key_types(fragment: Any) -> dict[str, Any]:
    """What pandas recorded of the columns that it turned into folders, where their names would mislead."""
    found: dict[str, Any] = {}
    for column in (fragment.physical_schema.pandas_metadata or {}).get("columns", ()):
        if column["pandas_type"] == "categorical":
            found[column["field_name"]] = Unlisted(None, column["metadata"]["ordered"])
        elif column["pandas_type"] == "unicode" or column["numpy_type"] in ("str", "string"):
            found[column["field_name"]] = pa.string()
        elif column["pandas_type"] == "bool":
            found[column["field_name"]] = pa.bool_()
    return found


def type_of_keys(values: Collection[str | None]) -> Any:
    """Numbers, if each folder's name is just how its number is written. So 001 and 1.10 stay text."""
    texts = [value for value in values if value is not None]
    for kind in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowException):
            numbers = pa.array(texts, pa.string()).cast(kind)
            pairs = zip(texts, numbers.to_pylist(), numbers.cast(pa.string()).to_pylist(), strict=True)
            if all(text in (label(number), repr(number), arrows) for text, number, arrows in pairs):
                return kind
    return pa.string()


def common_field(name: str, types: Iterable[Any]) -> Any:
    """One file may hold fractions where another has whole numbers, or text where another has categories."""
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


def _written_types(fragment: Any) -> dict[str, Any]:
    """Arrow stores the table's own schema in the file, but reads a dictionary of numbers back as plain numbers."""
    stored = (fragment.metadata.metadata or {}).get(b"ARROW:schema")
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))) if stored else ()
    return {field.name: field.type for field in schema}
