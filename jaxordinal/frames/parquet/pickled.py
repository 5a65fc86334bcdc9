"""What a pickled fit keeps of its files. This module needs pyarrow."""

import hashlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

from pyarrow import fs

from jaxordinal.errors import DataError
from jaxordinal.frames.parquet.paths import folder_keys, full_path
from jaxordinal.frames.parquet.pieces import Columns, Piece, naming


class _HiddenPiece(NamedTuple):
    """A piece without its path. Its file is the one under `root` whose path has this digest."""

    piece: Piece
    root: str
    digest: bytes
    filesystem: Any
    format: Any


@dataclass(frozen=True)
class PickledPieces:
    """What a pickle holds of some files: enough to find them again, but none of their values.

    A path such as table/patient=Smith/0.parquet spells out a column's value, so only its digest is kept.

    Attributes:
        hidden: None if some rows lie in memory, and not in a file.
    """

    hidden: list[_HiddenPiece] | None
    columns: Columns

    @classmethod
    def of(cls, pieces: Sequence[Piece], types: dict[str, list[Any]], metadata: Any) -> "PickledPieces":
        columns = Columns({name: set(kinds) for name, kinds in types.items()}, {}, set(), metadata)
        if any(getattr(piece.fragment, "filesystem", None) is None for piece in pieces):
            return cls(None, columns)
        return cls([_hidden(piece, types) for piece in pieces], columns)

    def restored(self) -> list[Piece]:
        if self.hidden is None:
            raise DataError("The rows of this fit were a dataset in memory, which a pickle does not hold. Fit it anew.")
        paths: dict[bytes, str] = {}
        pieces = []
        for hidden in self.hidden:
            with naming(repr(hidden.root)):
                if hidden.digest not in paths:
                    paths |= {_digest(path): path for path in _paths_at(hidden.filesystem, hidden.root)}
                if (path := paths.get(hidden.digest)) is None:
                    raise DataError("a file that the fit read has since been moved or removed.")
            fragment, keys = hidden.format.make_fragment(path, hidden.filesystem), folder_keys(path) | hidden.piece.keys
            pieces.append(replace(hidden.piece, name=repr(path), fragment=fragment, keys=keys))
        return pieces


def _hidden(piece: Piece, columns: Collection[str]) -> _HiddenPiece:
    path = full_path(fragment := piece.fragment)
    in_path = folder_keys(path)
    keys = {key: value for key, value in piece.keys.items() if key in columns}
    keys = {key: value for key, value in keys.items() if key not in in_path or str(in_path[key]) != str(value)}
    is_column = {key for key in in_path if key in columns}
    above = takewhile(lambda part: not folder_keys(f"{part}/file").keys() & is_column, path.split("/"))
    bare = replace(piece, name="", fragment=None, keys=keys)
    return _HiddenPiece(bare, "/".join(above), _digest(path), fragment.filesystem, fragment.format)


def _paths_at(system: Any, root: str) -> list[str]:
    if system.get_file_info(root).type == fs.FileType.File:
        return [root]
    return [entry.path for entry in system.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))]


def _digest(path: str) -> bytes:
    return hashlib.sha256(os.fsencode(path)).digest()
