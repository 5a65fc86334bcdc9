"""Parquet files or a pyarrow dataset, read in batches on every core of every host."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from jaxordinal.errors import DataError
from jaxordinal.frames.tables.table import UNLISTED_LEVELS, Table
from jaxordinal.runtime.devices import Devices
from jaxordinal.runtime.progress import Bar, progress_bar
from jaxordinal.runtime.threads import across_cores

_OTHER_FORMATS = (".csv", ".csv.gz", ".tsv", ".txt", ".xls", ".xlsx", ".dta", ".sav", ".rds", ".json")


def names_files(data: Any) -> bool:
    datasets = sys.modules.get("pyarrow.dataset")
    paths = data if isinstance(data, list | tuple) and data else [data]
    is_dataset = datasets is not None and isinstance(data, datasets.Dataset)
    return is_dataset or all(isinstance(path, str | os.PathLike) for path in paths)


@dataclass(frozen=True)
class Part:
    """Some consecutive rows, as an Arrow table. `first` is the first one's position in its file."""

    arrow: Any
    first: int

    @property
    def table(self) -> Table:
        return Table(self.arrow, first=self.first)


class Files:
    """The rows of some files. Hosts may list the same files or their own: each distinct one is read once.

    Attributes:
        given: the path, paths or dataset, or what a pickle holds in their place.
        header: a table with the columns, and no rows.
        n_rows: the number of rows on all hosts together.
    """

    def __init__(self, data: Any, devices: Devices, progress: bool) -> None:
        self.given, self.devices, self._n_hosts, self._progress = data, devices, devices.n_hosts, progress
        try:
            import pyarrow as pa

            from jaxordinal.frames.parquet import pieces as parquet
            from jaxordinal.frames.parquet.column_types import index_metadata
            from jaxordinal.frames.parquet.messages import add_kinds
            from jaxordinal.frames.parquet.pickled import PickledPieces
        except ImportError as error:
            raise DataError("A path is read as Parquet, which needs pyarrow: install the parquet extra.") from error
        if isinstance(data, str | os.PathLike) and os.fspath(data).lower().endswith(_OTHER_FORMATS):
            raise DataError(
                f"{os.fspath(data)!r} is not Parquet. Read it first, as with pd.read_csv, and pass the table."
            )
        add_kinds()
        pa.array(pd.array([], "period[D]"))  # pandas tells Arrow of its periods and intervals only on their first use.
        pieces: list[parquet.Piece] = []

        def listed() -> tuple[parquet.Columns, dict[Any, int]]:
            pieces[:], columns = (
                (data.restored(), data.columns) if isinstance(data, PickledPieces) else parquet.discover(data)
            )
            keys = parquet.identities(pieces) if devices.n_hosts > 1 else range(len(pieces))
            return columns, {key: piece.n_rows for key, piece in zip(keys, pieces, strict=True)}

        columns, listings = zip(*devices.share(listed), strict=True)
        self._types = parquet.joint_types(columns)
        self._metadata = index_metadata(columns[0].metadata)
        self.header = Table(pa.table({name: [] for name in self._types}, metadata=self._metadata))
        rows = {key: count for listing_of_host in listings for key, count in listing_of_host.items()}
        mine = _dealt(rows, listings, devices.host)
        self._listed: list[parquet.Piece] | None = pieces
        self._mine = [position for position, key in enumerate(listings[devices.host]) if key in mine]
        self.n_rows = sum(rows.values())

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no value of any column, and finds the files again when it first needs them."""
        from jaxordinal.frames.parquet.pickled import PickledPieces

        given = self.given if self._listed is None else PickledPieces.of(self._listed, self._types, self._metadata)
        return vars(self) | {"given": given, "_listed": None}

    @property
    def _pieces(self) -> list[Any]:
        """The pieces that this host reads."""
        if self._listed is None:
            self._listed = self.given.restored()
        return [self._listed[position] for position in self._mine]

    def has_lost_order(self, name: str) -> bool:
        """Whether a column was an ordered categorical whose levels the files do not list."""
        return (self._field(self.header.header(name)).metadata or {}).get(UNLISTED_LEVELS) == b"ordered"

    def _field(self, header: str) -> Any:
        from jaxordinal.frames.parquet.column_types import common_field

        return common_field(header, self._types[header])

    def reduce[T](
        self,
        columns: Iterable[str],
        height: int,
        measure: Callable[[Part], T | None],
        combine: Callable[[T, T], T],
    ) -> T | None:
        """`measure` of every part of about `height` rows, combined in the files' order. None counts for nothing."""
        if self.devices.n_hosts != self._n_hosts:
            raise DataError("The rows of this fit lie on several hosts, which a copy of it cannot reach. Fit it anew.")
        schema = self._schema(columns)

        def combined(results: Iterable[T | None]) -> T | None:
            total = None
            for result in results:
                total = result if total is None else total if result is None else combine(total, result)
            return total

        def on_host() -> T | None:
            with self._bar() as bar:

                def of_share(numbers: Iterable[int]) -> T | None:
                    return combined(self._measured(numbers, schema, height, measure, bar))

                return combined(across_cores(of_share, len(self._pieces)))

        return combined(self.devices.share(on_host))

    def in_order[T](self, columns: Iterable[str], height: int, measure: Callable[[Part], T]) -> Iterator[T]:
        """`measure` of one part after another. Files with no rows have one empty part."""
        schema = self._schema(columns)
        if not self.n_rows:
            yield measure(Part(schema.empty_table(), 0))
        with self._bar() as bar:
            yield from self._measured(range(len(self._pieces)), schema, height, measure, bar)

    def includes(self, path: str | os.PathLike[str]) -> bool:
        """Whether a file at this path is one of these, or would be if they were listed again."""
        from jaxordinal.frames.parquet.paths import named_folder, table_root

        target, pieces = Path(path).resolve(), [piece for piece in self._listed or () if piece.stamp]
        # A file system may hide where its files lie, but not their size and time.
        if target.exists() and (target.stat().st_size, target.stat().st_mtime_ns) in (piece.stamp for piece in pieces):
            return True
        folders = [named_folder(os.fspath(self.given))] if isinstance(self.given, str | os.PathLike) else []
        folders += [
            table_root(piece.fragment)
            for piece in pieces
            if not isinstance(self.given, list | tuple | str | os.PathLike)
        ]
        return any(target.is_relative_to(Path(folder).resolve()) for folder in set(folders) if folder)

    def _schema(self, columns: Iterable[str]) -> Any:
        import pyarrow as pa

        return pa.schema(map(self._field, dict.fromkeys(map(self.header.header, columns))))

    def _bar(self) -> AbstractContextManager[Bar]:
        return progress_bar("reading", "rows", self._progress, sum(piece.n_rows for piece in self._pieces))

    def _measured[T](
        self, numbers: Iterable[int], schema: Any, height: int, measure: Callable[[Part], T], bar: Bar
    ) -> Iterator[T]:
        from jaxordinal.frames.parquet.pieces import naming

        pieces = self._pieces
        for piece in (pieces[number] for number in numbers):
            with naming(piece.name):
                for first, arrow in piece.batches(schema, height):
                    yield measure(Part(arrow, first))
                    bar.update(len(arrow))


def _dealt(keys: Collection[Any], listings: Sequence[Collection[Any]], host: int) -> set[Any]:
    """The pieces that a host reads. Those that several can see are shared among them, in runs."""
    mine = set()
    for number, key in enumerate(keys):
        able = [other for other, listing in enumerate(listings) if key in listing]
        if able[number * len(able) // len(keys)] == host:
            mine.add(key)
    return mine
