"""Parquet files or a pyarrow dataset, read in batches on every core of every host."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jaxordinal.devices import Devices
from jaxordinal.errors import DataError, listing
from jaxordinal.estimation.threads import across_cores
from jaxordinal.frames.table import Table
from jaxordinal.progress import progress_bar

T = TypeVar("T")
_PIECE_ROWS = 2**18
_BUFFER_BYTES = 2**20


def names_files(data: Any) -> bool:
    datasets = sys.modules.get("pyarrow.dataset")
    paths = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(path, str | os.PathLike) for path in paths) or bool(
        datasets and isinstance(data, datasets.Dataset)
    )


@dataclass(frozen=True)
class Batch:
    """Some consecutive rows, as an Arrow table. `first` is the first one's position in its file."""

    arrow: Any
    first: int

    @property
    def table(self) -> Table:
        return Table(self.arrow, first=self.first)


@dataclass(frozen=True)
class _Piece:
    """Consecutive row groups of a Parquet file, or all of any other dataset, which has no `stamp`."""

    name: str
    source: Any
    n_rows: int
    first: int = 0
    row_groups: tuple[int, ...] = ()
    stamp: tuple[Any, ...] = ()

    def read(self, schema: Any, height: int) -> Iterator[Any]:
        import pyarrow as pa
        from pyarrow import dataset, parquet

        if not self.stamp:
            yield from self.source.to_batches(columns=schema.names, batch_size=height, fragment_readahead=1)
            return
        if _stamp(self.source) != self.stamp:
            raise DataError("it was changed or removed while the fit was reading it.")
        constants = dataset.get_partition_keys(self.source.partition_expression)
        stored = [name for name in schema.names if name in self.source.physical_schema.names or name not in constants]
        if lacking := set(stored) - set(self.source.physical_schema.names):
            raise DataError(f"it has no column {listing(sorted(lacking))}, as the other files do.")
        # A dataset's own scanner would decode a whole row group, which may be the whole file.
        options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        with self.source.open() as file:
            reader = parquet.ParquetFile(file, metadata=self.source.metadata, **options)
            for batch in reader.iter_batches(height, self.row_groups, stored, use_threads=False):
                columns = [batch[n] if n in stored else pa.repeat(constants[n], len(batch)) for n in schema.names]
                yield pa.record_batch(columns, schema.names).cast(schema)


class Files:
    """The rows of some files. Hosts may list the same files or their own: each distinct one is read once.

    Attributes:
        header: a table with the columns, and no rows.
        n_rows: on all hosts.
    """

    def __init__(self, data: Any, devices: Devices, progress: bool) -> None:
        self.devices, self._n_hosts, self._progress = devices, devices.n_hosts, progress
        pieces: list[_Piece] = []

        def listed() -> tuple[Any, dict[Any, int]]:
            schema, pieces[:] = _open(data)
            keys = _identities(pieces) if devices.n_hosts > 1 else range(len(pieces))
            return schema, {key: piece.n_rows for key, piece in zip(keys, pieces, strict=True)}

        schemas, listings = zip(*devices.share(listed), strict=True)
        self._schema = _unified(schemas)
        self.header = Table(self._schema.empty_table())
        rows = {key: count for own in listings for key, count in own.items()}
        readers = {}
        for number, key in enumerate(rows):
            able = [host for host, own in enumerate(listings) if key in own]
            readers[key] = able[number * len(able) // len(rows)]
        self._pieces = [
            p for p, key in zip(pieces, listings[devices.host], strict=True) if readers[key] == devices.host
        ]
        self.n_rows = sum(rows.values())

    def reduce(
        self, columns: Iterable[str], height: int, measure: Callable[[Batch], T | None], combine: Callable[[T, T], T]
    ) -> T | None:
        """`measure` of every batch of about `height` rows, combined in the files' order. None counts for nothing."""
        import pyarrow as pa

        if self.devices.n_hosts != self._n_hosts:
            raise DataError("The rows of this fit lie on several hosts, which a copy of it cannot reach. Fit it anew.")
        schema = pa.schema([self._schema.field(name) for name in dict.fromkeys(map(self.header.header, columns))])

        def combined(results: Iterable[T | None]) -> T | None:
            total = None
            for result in results:
                total = result if total is None else total if result is None else combine(total, result)
            return total

        def measured(numbers: Iterable[int], advance: Callable[[int], object]) -> Iterator[T | None]:
            for piece in (self._pieces[number] for number in numbers):
                with _naming(piece.name):
                    for batch in _batches(piece, schema, height):
                        yield measure(batch)
                        advance(len(batch.arrow))

        def on_host() -> T | None:
            with progress_bar("reading", "rows", self._progress, sum(piece.n_rows for piece in self._pieces)) as bar:
                return combined(across_cores(lambda own: combined(measured(own, bar.update)), len(self._pieces)))

        return combined(self.devices.share(on_host))


def _batches(piece: _Piece, schema: Any, height: int) -> Iterator[Batch]:
    import pyarrow as pa

    waiting, first, end = [], piece.first, piece.first
    for batch in piece.read(schema, height):
        waiting.append(batch)
        end += len(batch)
        if 2 * (end - first) >= height:
            yield Batch(pa.Table.from_batches(waiting), first)
            waiting, first = [], end
    if end - piece.first != piece.n_rows:
        raise DataError(f"it gave {end - piece.first:,} rows where it promised {piece.n_rows:,}.")
    if end > first:
        yield Batch(pa.Table.from_batches(waiting), first)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except DataError as error:
        raise DataError(f"In {name}: {error}") from error
    except FileNotFoundError as error:
        raise DataError(f"{error.filename or error} does not exist.") from error
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{name} cannot be read as Parquet: {error}") from error


def _open(data: Any) -> tuple[Any, list[_Piece]]:
    try:
        from pyarrow import dataset
    except ImportError as error:
        raise DataError("A path is read as Parquet, which needs pyarrow: install the parquet extra.") from error

    given = isinstance(data, dataset.Dataset)
    paths = data if given else list(map(os.fspath, data)) if isinstance(data, list | tuple) else os.fspath(data)
    name = "the dataset" if given else listing(np.atleast_1d(paths).tolist())
    with _naming(name):
        source = data if given else dataset.dataset(paths, format="parquet", partitioning="hive")
        try:
            fragments = list(source.get_fragments())
        except ValueError:  # a filtered dataset does not show its files
            fragments = [None]
        if not fragments:
            raise DataError("there are no files.")
        if not all(isinstance(f, dataset.ParquetFileFragment) and f.filesystem for f in fragments):
            return source.schema, [_Piece(name, source, source.count_rows())]
    pieces = [piece for fragment in fragments for piece in _split(fragment)]
    # pyarrow takes the first file's types, though another may hold fractions where that has whole numbers.
    return source.schema if given else _unified([source.schema, *(f.physical_schema for f in fragments)]), pieces


def _split(fragment: Any) -> list[_Piece]:
    with _naming(repr(fragment.path)):
        sizes = np.array([fragment.metadata.row_group(at).num_rows for at in range(fragment.metadata.num_row_groups)])
        starts, stamp = np.cumsum([0, *sizes]), _stamp(fragment)
        runs: dict[int, list[int]] = {}
        for group in fragment.row_groups:
            runs.setdefault(starts[group.id] // _PIECE_ROWS, []).append(group.id)
    return [
        _Piece(repr(fragment.path), fragment, int(sizes[run].sum()), int(starts[run[0]]), tuple(run), stamp)
        for run in runs.values()
    ]


def _stamp(fragment: Any) -> tuple[Any, ...]:
    info = fragment.filesystem.get_file_info(fragment.path)
    return info.size, info.mtime_ns


def _unified(schemas: Sequence[Any]) -> Any:
    import pyarrow as pa

    try:
        return pa.unify_schemas(list(schemas), promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"The files disagree about a column: {error}") from error


def _identities(pieces: Sequence[_Piece]) -> list[tuple[Any, ...]]:
    """What tells two hosts that they see the same piece, under whatever folder each has it."""
    seen: Counter[Any] = Counter()
    keys = []
    for piece in pieces:
        if not piece.stamp:
            raise DataError("Several hosts can share only Parquet files, with no filter.")
        with _naming(piece.name), piece.source.open() as file:
            ends = file.read_at(_BUFFER_BYTES, 0) + file.read_at(_BUFFER_BYTES, max(file.size() - _BUFFER_BYTES, 0))
        place = os.path.basename(piece.source.path), str(piece.source.partition_expression), piece.row_groups
        seen[key := (*place, hashlib.sha256(ends).digest())] += 1
        keys.append((*key, seen[key]))
    return keys
