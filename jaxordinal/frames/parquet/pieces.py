"""What some files hold: their pieces, and their columns. This module needs pyarrow."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import dataset, fs, parquet

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.parquet.column_types import Unlisted, is_parquet_file, key_types, stored_types, type_of_keys

_PIECE_ROWS = 2**18
_BUFFER_BYTES = 2**20
_TABLE_LOGS = ("_delta_log", ".hoodie", "_spark_metadata")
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
        if column.null_count == len(batch):
            return pa.nulls(len(batch), field.type)
        return column.cast(field.type)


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


class Columns(NamedTuple):
    """What one host's files hold.

    Attributes:
        types: those that each column has among the files.
        keys: the values that folders named key=value give each column that the files do not store.
        enclosing: the keys of folders that hold all the files, which may be no part of the table.
        metadata: of the first file.
    """

    types: dict[str, set[Any]]
    keys: dict[str, set[str | None]]
    enclosing: set[str]
    metadata: Any


def discover(data: Any) -> tuple[list[Piece], Columns]:
    given = isinstance(data, dataset.Dataset)
    paths: Any = data if given else list(map(os.fspath, data)) if isinstance(data, list | tuple) else os.fspath(data)
    with naming("the dataset" if given else listing(np.atleast_1d(paths).tolist())):
        source = data if given else dataset.dataset(paths, format="parquet")
        fragments = _fragments(source)
        folder = _folder(paths) if isinstance(paths, str) else ""

    pieces: list[Piece] = []
    types: dict[str, set[Any]] = {field.name: set() for field in source.schema} if given else {}
    keys: dict[str, set[str | None]] = {}
    for fragment in fragments:
        own = dataset.get_partition_keys(fragment.partition_expression) if given else _folder_keys(fragment.path)
        with naming(name := repr(fragment.path) if hasattr(fragment, "path") else "the dataset"):
            pieces += _split(Piece(name, fragment, own, fragment.count_rows()))
            stored = {column: kind for column, kind in stored_types(fragment) if not given or column in types}
            recorded = key_types(fragment) if own else {}
        own_keys = [] if given else [key for key in own if key not in stored]
        for column, kind in (stored | {key: recorded[key] for key in own_keys if key in recorded}).items():
            types.setdefault(column, set()).add(kind)
        for key in own_keys:
            keys.setdefault(key, set()).add(own[key])
    if given:  # A dataset's schema adds its partition keys, and any type that it casts a column to.
        stored_schema = fragments[0].physical_schema
        for field in source.schema:
            if field.name not in stored_schema.names or stored_schema.field(field.name).type != field.type:
                types[field.name].add(field.type)
    enclosing = set(_folder_keys(f"{folder}/file")) if folder else set(keys)
    return pieces, Columns(types, keys, enclosing, source.schema.metadata)


def joint_types(hosts: Sequence[Columns]) -> dict[str, list[Any]]:
    """The types that each column has among the files of all hosts."""
    names = dict.fromkeys(name for own in hosts for name in own.types if name not in own.keys)
    names |= dict.fromkeys(name for own in hosts for name in own.keys)
    types = {}
    for name in names:
        kinds = [kind for own in hosts for kind in own.types.get(name, ())]
        if values := {value for own in hosts for value in own.keys.get(name, ())}:
            if len(values) == 1 and not kinds and all(name in own.enclosing for own in hosts):
                continue
            judged = type_of_keys(values)
            kinds = [kind._replace(value_type=judged) if isinstance(kind, Unlisted) else kind for kind in kinds] or [
                judged
            ]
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


def _folder(path: str) -> str:
    """The folder that a path or URI names, as pyarrow spells it, or nothing if it names a file."""
    system, folder = fs.FileSystem.from_uri(path) if "://" in path else (fs.LocalFileSystem(), _absolute(path))
    if system.get_file_info(folder).type != fs.FileType.Directory:
        return ""
    for entry in Path(folder).rglob("[!._]*") if system.type_name == "local" else ():
        entry.stat()  # pyarrow passes over a link whose target is gone.
    # A table's log may also lie above the folder, which is then one of its partitions.
    place = PurePosixPath(folder)
    roots = [own.parent for own in takewhile(lambda own: "=" in own.name, (place, *place.parents))]
    entries = system.get_file_info(fs.FileSelector(folder, recursive=True))
    entries += system.get_file_info([f"{root}/{log}" for root in roots for log in _TABLE_LOGS])
    if logs := [
        entry.path for entry in entries if entry.base_name in _TABLE_LOGS and entry.type != fs.FileType.NotFound
    ]:
        raise DataError(
            f"{logs[0]!r} is the log of a table whose files also hold deleted and replaced rows. Read the table with "
            "its own library, and pass that, or write it out as plain Parquet."
        )
    return folder


def _absolute(path: str) -> str:
    return Path(path).expanduser().absolute().as_posix()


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


def _folder_keys(path: str) -> dict[str, Any]:
    """From folders named key=value. pyarrow's own reading fails where the files hold the key too."""
    pairs = (part.partition("=") for part in PurePosixPath(path).parent.parts if "=" in part)
    return {unquote(key): None if value == _NO_KEY else unquote(value) for key, _, value in pairs}


def _stamp(fragment: Any) -> tuple[Any, ...]:
    info = fragment.filesystem.get_file_info(fragment.path)
    return info.size, info.mtime_ns
