"""What some files hold: their pieces, and one type for each column. This module needs pyarrow."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import dataset, parquet

from jaxordinal.errors import DataError, listing

_PIECE_ROWS = 2**18
_BUFFER_BYTES = 2**20
_NO_KEY = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Piece:
    """Consecutive row groups of a Parquet file, or all of a fragment of another kind, which has no `stamp`.

    Attributes:
        keys: the values of the columns that the file's place gives.
        first: the position in the file of its first row.
    """

    name: str
    fragment: Any
    keys: dict[str, Any]
    n_rows: int
    first: int = 0
    row_groups: tuple[int, ...] = ()
    stamp: tuple[Any, ...] = ()

    def batches(self, schema: Any, height: int) -> Iterator[tuple[int, Any]]:
        """Tables of about `height` rows, each with the position of its first."""
        waiting, first, end = [], self.first, self.first
        for batch in self._read(schema.names, height):
            waiting.append(pa.record_batch([self._column(batch, field) for field in schema], schema=schema))
            end += len(batch)
            if 2 * (end - first) >= height:
                yield first, pa.Table.from_batches(waiting)
                waiting, first = [], end
        if end - self.first != self.n_rows:
            raise DataError(f"it gave {end - self.first:,} rows where it promised {self.n_rows:,}.")
        if end > first:
            yield first, pa.Table.from_batches(waiting)

    def _read(self, names: Sequence[str], height: int) -> Iterator[Any]:
        stored = [name for name in names if name in self.fragment.physical_schema.names]
        if lacking := [name for name in names if name not in stored and name not in self.keys]:
            raise DataError(f"it has no column {listing(lacking)}, as the other files do.")
        if not self.stamp:
            yield from self.fragment.to_batches(columns=stored, batch_size=height, batch_readahead=1)
            return
        if _stamp(self.fragment) != self.stamp:
            raise DataError("it was changed or removed while the fit was reading it.")
        # A dataset's own scanner would decode a whole row group, which may be the whole file.
        options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        with self.fragment.open() as file:
            reader = parquet.ParquetFile(file, metadata=self.fragment.metadata, **options)
            yield from reader.iter_batches(height, self.row_groups, stored, use_threads=False)

    def _column(self, batch: Any, field: Any) -> Any:
        stored = field.name in batch.schema.names
        column = batch[field.name] if stored else pa.repeat(self.keys[field.name], len(batch))
        return pa.nulls(len(batch), field.type) if column.null_count == len(batch) else column.cast(field.type)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Any failure as a `DataError` that says where it was."""
    try:
        yield
    except DataError as error:
        raise DataError(f"In {name}: {error}") from error
    except FileNotFoundError as error:
        raise DataError(f"{error.filename or error} does not exist.") from error
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{name} cannot be read as Parquet: {error}") from error


def discover(data: Any) -> tuple[list[Piece], dict[str, set[Any]], Any]:
    """The pieces, the types that each column has among them, and the first file's metadata."""
    given = isinstance(data, dataset.Dataset)
    paths: Any = data if given else list(map(os.fspath, data)) if isinstance(data, list | tuple) else os.fspath(data)
    with naming("the dataset" if given else listing(np.atleast_1d(paths).tolist())):
        source = data if given else dataset.dataset(paths, format="parquet")
        try:
            fragments = list(source.get_fragments())
        except ValueError as error:
            raise DataError(
                "a filter hides the files, which then cannot be checked. List the files you want."
            ) from error
        if not fragments:
            raise DataError("there are no files.")
        folder = isinstance(paths, str) and os.path.isdir(paths)
        for path in Path(paths).rglob("[!._]*") if folder else ():
            path.stat()  # pyarrow passes over a link whose target is gone

    pieces: list[Piece] = []
    types: dict[str, set[Any]] = {field.name: {field.type} for field in source.schema} if given else {}
    for fragment in fragments:
        keys = dataset.get_partition_keys(fragment.partition_expression)
        if folder:
            keys = _folder_keys(Path(os.path.relpath(fragment.path, paths)))
        with naming(name := repr(fragment.path) if hasattr(fragment, "path") else "the dataset"):
            pieces += _split(Piece(name, fragment, keys, fragment.count_rows()))
            for column, kind in _types(fragment):
                if not given or column in types:
                    types.setdefault(column, set()).add(kind)
    for column in dict.fromkeys(column for piece in pieces for column in piece.keys if column not in types):
        types[column] = {_key_type([piece.keys.get(column) for piece in pieces])}
    return pieces, types, source.schema.metadata


def common_type(name: str, types: Iterable[Any]) -> Any:
    """One file may hold fractions where another has whole numbers, or text where another has categories."""
    kinds = [kind for kind in types if not pa.types.is_null(kind)] or [pa.null()]
    coded = all(map(pa.types.is_dictionary, kinds))
    schemas = [pa.schema([(name, kind.value_type if pa.types.is_dictionary(kind) else kind)]) for kind in kinds]
    try:
        plain = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException as error:
        raise DataError(f"The files disagree about the type of column {name!r}: {error}") from error
    return pa.dictionary(pa.int32(), plain, all(kind.ordered for kind in kinds)) if coded else plain


def identities(pieces: Sequence[Piece]) -> list[tuple[Any, ...]]:
    """What tells two hosts that they see the same piece, under whatever folder each has it."""
    seen: Counter[Any] = Counter()
    found = []
    for piece in pieces:
        if not piece.stamp:
            raise DataError("Several hosts can share only Parquet files.")
        with naming(piece.name), piece.fragment.open() as file:
            ends = file.read_at(_BUFFER_BYTES, 0) + file.read_at(_BUFFER_BYTES, max(file.size() - _BUFFER_BYTES, 0))
        place = os.path.basename(piece.fragment.path), repr(piece.keys), piece.row_groups
        seen[identity := (*place, hashlib.sha256(ends).digest())] += 1
        found.append((*identity, seen[identity]))
    return found


def _is_parquet_file(fragment: Any) -> bool:
    return isinstance(fragment, dataset.ParquetFileFragment) and fragment.filesystem is not None


def _split(whole: Piece) -> list[Piece]:
    if not _is_parquet_file(fragment := whole.fragment):
        return [whole]
    sizes = np.array([fragment.metadata.row_group(at).num_rows for at in range(fragment.metadata.num_row_groups)])
    starts, stamp = np.cumsum([0, *sizes]), _stamp(fragment)
    runs: dict[int, list[int]] = {}
    for group in fragment.row_groups:
        runs.setdefault(starts[group.id] // _PIECE_ROWS, []).append(group.id)
    return [
        replace(whole, n_rows=int(sizes[run].sum()), first=int(starts[run[0]]), row_groups=tuple(run), stamp=stamp)
        for run in runs.values()
    ]


def _types(fragment: Any) -> Iterator[tuple[str, Any]]:
    """A column with no values has no type, and categories whose list was not stored have no order."""
    filled: dict[str, list[Any]] = {field.name: [] for field in fragment.physical_schema}
    for group in (group.metadata for group in fragment.row_groups) if _is_parquet_file(fragment) else ():
        for chunk in map(group.column, range(group.num_columns)):
            if not (chunk.is_stats_set and chunk.statistics.null_count == group.num_rows) and group.num_rows:
                filled.setdefault(chunk.path_in_schema, []).append(chunk.has_dictionary_page)
    for field in fragment.physical_schema:
        if _is_parquet_file(fragment) and not filled[field.name] and not pa.types.is_nested(field.type):
            yield field.name, pa.null()
        else:
            lost = pa.types.is_dictionary(field.type) and not all(filled[field.name])
            yield field.name, field.type.value_type if lost else field.type


def _folder_keys(path: Path) -> dict[str, Any]:
    """From folders named key=value. pyarrow's own reading fails where the files hold the key too."""
    pairs = (part.partition("=") for part in path.parent.parts if "=" in part)
    return {unquote(key): None if value == _NO_KEY else unquote(value) for key, _, value in pairs}


def _key_type(values: list[Any]) -> Any:
    for kind in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowException):
            return pa.array(values).cast(kind).type
    return pa.string()


def _stamp(fragment: Any) -> tuple[Any, ...]:
    info = fragment.filesystem.get_file_info(fragment.path)
    return info.size, info.mtime_ns
