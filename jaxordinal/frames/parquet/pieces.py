"""What some files hold: their pieces, and their columns. This module needs pyarrow."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import dataset, parquet

from jaxordinal.errors import CrossingError, DataError, listing
from jaxordinal.frames.parquet.column_types import (
    Unlisted,
    dataset_key_type,
    is_parquet_file,
    key_types,
    stored_types,
    type_of_keys,
)
from jaxordinal.frames.parquet.paths import check_no_log, folder_keys, named_folder

_PIECE_ROWS = 2**18
_BUFFER_BYTES = 2**20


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
        for batch in self._read(schema, height):
            waiting.append(pa.record_batch([self._column(batch, field) for field in schema], schema=schema))
            end += len(batch)
            if 2 * (end - first) >= height:
                yield first, pa.Table.from_batches(waiting)
                waiting, first = [], end
        if end - self.first != self.n_rows:
            raise DataError(f"it gave {end - self.first:,} rows where it promised {self.n_rows:,}.")
        if end > first:
            yield first, pa.Table.from_batches(waiting)

    def _read(self, schema: Any, height: int) -> Iterator[Any]:
        names = schema.names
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
        # Without Arrow's own record of the schema, a categorical would be read as plain text.
        listed = [name for name in stored if pa.types.is_dictionary(schema.field(name).type)]
        with self.fragment.open() as file:
            reader = parquet.ParquetFile(file, metadata=self.fragment.metadata, read_dictionary=listed, **options)
            yield from reader.iter_batches(height, self.row_groups, stored, use_threads=False)

    def _column(self, batch: Any, field: Any) -> Any:
        stored = field.name in batch.schema.names
        column = batch[field.name] if stored else pa.repeat(self.keys[field.name], len(batch))
        if column.null_count == len(batch):
            return pa.nulls(len(batch), field.type)
        return column.cast(field.type)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Turn any failure into a `DataError` that says where it was."""
    try:
        yield
    except (DataError, CrossingError) as error:
        raise type(error)(f"In {name}: {error}") from error
    except FileNotFoundError as error:
        raise DataError(f"{error.filename or error} does not exist.") from error
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{name} cannot be read as Parquet: {error}") from error


class Columns(NamedTuple):
    """What one host's files hold.

    Attributes:
        types: those that each column has among the files.
        keys: the values that folders named key=value give each column that the files do not store.
        enclosing: the keys of folders that hold all the files, which may be no part of the table.
        metadata: the schema metadata of the first file.
    """

    types: dict[str, set[Any]]
    keys: dict[str, set[str | None]]
    enclosing: set[str]
    metadata: Any


def discover(data: Any) -> tuple[list[Piece], Columns]:
    """The pieces and the columns of a path, a list of paths, or a dataset."""
    given = isinstance(data, dataset.Dataset)
    paths: Any = data if given else list(map(os.fspath, data)) if isinstance(data, list | tuple) else os.fspath(data)
    with naming("the dataset" if given else listing(np.atleast_1d(paths).tolist())):
        source = data if given else dataset.dataset(paths, format="parquet")
        fragments = _fragments(source)
        folder = named_folder(paths) if isinstance(paths, str) else ""
        check_no_log(fragments, folder)

    pieces: list[Piece] = []
    types: dict[str, set[Any]] = {field.name: set() for field in source.schema} if given else {}
    keys: dict[str, set[str | None]] = {}
    for fragment in fragments:
        with naming(name := repr(fragment.path) if hasattr(fragment, "path") else "the dataset"):
            stored = {column: kind for column, kind in stored_types(fragment) if not given or column in types}
            if given:
                file_keys, texts, kinds = _dataset_keys(fragment, source.schema, getattr(source, "partitioning", None))
            else:
                file_keys = texts = folder_keys(fragment.path)
                kinds = key_types(fragment) if file_keys else {}
            pieces += _split(Piece(name, fragment, file_keys, fragment.count_rows()))
        for column, kind in ({key: kinds[key] for key in file_keys if kinds.get(key) is not None} | stored).items():
            types.setdefault(column, set()).add(kind)
        for key in (key for key in texts if key not in stored):
            keys.setdefault(key, set()).add(texts[key])
    if given:  # A dataset's schema may also cast a column, or add one.
        stored_schema = fragments[0].physical_schema
        for field in source.schema:
            is_stored = field.name in stored_schema.names
            is_cast = is_stored and stored_schema.field(field.name).type != field.type
            if is_cast or not (types[field.name] or field.name in keys):
                types[field.name].add(field.type)
    enclosing = set() if given else set(folder_keys(f"{folder}/file")) if folder else set(keys)
    return pieces, Columns(types, keys, enclosing, source.schema.metadata)


def _dataset_keys(
    fragment: Any, schema: Any, partitioning: Any
) -> tuple[dict[str, Any], dict[str, str | None], dict[str, Any]]:
    """A file's keys in a dataset, the text of those whose type pyarrow only guessed, and their types.

    pyarrow's guess reads 001 as 1 and ignores what pandas recorded, so such keys are judged as a path's are.
    """
    keys = dataset.get_partition_keys(fragment.partition_expression)
    keys = {key: value for key, value in keys.items() if key in schema.names}
    texts = _guessed_keys(fragment, keys, schema, partitioning) if keys and hasattr(fragment, "path") else {}
    recorded = key_types(fragment) if keys else {}
    kinds = {key: dataset_key_type(schema.field(key).type, recorded.get(key), key in texts) for key in keys}
    return keys | texts, texts, kinds


def _guessed_keys(fragment: Any, keys: dict[str, Any], schema: Any, partitioning: Any) -> dict[str, str | None]:
    """The keys whose type pyarrow guessed, as the file's path spells them."""
    if partitioning is None:  # A union, a cast or a pickle of a dataset has forgotten it, so only the type can tell.
        named = folder_keys(fragment.path)
        return {key: named[key] for key in keys if key in named and schema.field(key).type == pa.int32()}
    # pyarrow lists a key's values if it inspected the folders, and its only guesses are int32 and string.
    guessed = [
        field.name
        for field, values in zip(partitioning.schema, partitioning.dictionaries, strict=True)
        if field.name in keys
        and values is not None
        and values.type in (pa.int32(), pa.string())
        and schema.field(field.name).type == field.type
    ]
    texts = {key: None if keys[key] is None else str(keys[key]) for key in guessed}
    as_text = type(partitioning)(pa.schema([(name, pa.string()) for name in partitioning.schema.names]))
    # The dataset does not say where its root is. It is above the shortest end of the path that gives these keys.
    parts = PurePosixPath(fragment.path).parts
    for end in ("/".join(parts[start:]) for start in reversed(range(len(parts)))):
        with suppress(pa.ArrowException):
            if partitioning.parse(end).equals(fragment.partition_expression):
                spelt = dataset.get_partition_keys(as_text.parse(end))
                return texts | {key: spelt[key] for key in guessed if isinstance(keys[key], int)}
    return texts


def joint_types(hosts: Sequence[Columns]) -> dict[str, list[Any]]:
    """The types that each column has among the files of all hosts."""
    names = dict.fromkeys(name for host in hosts for name in host.types if name not in host.keys)
    names |= dict.fromkeys(name for host in hosts for name in host.keys)
    types = {}
    for name in names:
        kinds = [kind for host in hosts for kind in host.types.get(name, ())]
        if values := {value for host in hosts for value in host.keys.get(name, ())}:
            if len(values) == 1 and not kinds and all(name in host.enclosing for host in hosts):
                continue
            judged = type_of_keys(values)
            kinds = [kind._replace(value_type=judged) if isinstance(kind, Unlisted) else kind for kind in kinds]
            kinds = kinds or [judged]
        types[name] = kinds
    return types


def _fragments(source: Any) -> list[Any]:
    try:
        fragments = list(source.get_fragments())
    except ValueError as error:
        raise DataError("a filter hides the files, which then cannot be checked. List the files you want.") from error
    if not fragments:
        raise DataError("there are no files.")
    seen: dict[tuple[str, int], str] = {}
    for fragment in filter(is_parquet_file, fragments):
        place = os.path.realpath(fragment.path) if fragment.filesystem.type_name == "local" else fragment.path
        for group in fragment.row_groups:
            if (place, group.id) in seen:
                raise DataError(f"{seen[place, group.id]!r} and {fragment.path!r} are one file. List it once.")
            seen[place, group.id] = fragment.path
    return fragments


def identities(pieces: Sequence[Piece]) -> list[tuple[Any, ...]]:
    """For each piece, a value that is equal on two hosts that see it, under whatever folder each has it."""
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


def _split(whole: Piece) -> list[Piece]:
    if not is_parquet_file(fragment := whole.fragment):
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


def _stamp(fragment: Any) -> tuple[Any, ...]:
    info = fragment.filesystem.get_file_info(fragment.path)
    return info.size, info.mtime_ns
