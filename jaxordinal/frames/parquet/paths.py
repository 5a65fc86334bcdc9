"""What the folders around some files say: their keys, and whether a log governs them. This module needs pyarrow."""

import posixpath
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from pyarrow import fs

from jaxordinal.errors import DataError

_TABLE_LOGS = ("_delta_log", ".hoodie", "_spark_metadata")
_NO_KEY = "__HIVE_DEFAULT_PARTITION__"


def named_folder(path: str) -> str:
    """The folder that a path or URI names, as pyarrow spells it, or nothing if it names a file."""
    system, folder = fs.FileSystem.from_uri(path) if "://" in path else (fs.LocalFileSystem(), _absolute(path))
    if system.get_file_info(folder).type != fs.FileType.Directory:
        return ""
    for entry in Path(folder).rglob("[!._]*") if system.type_name == "local" else ():
        entry.stat()  # pyarrow passes over a link whose target is gone.
    return folder


def check_no_log(fragments: Sequence[Any], folder: str) -> None:
    """Refuse the files of a table that keeps a log, however they were named."""
    on_disk = [fragment for fragment in fragments if getattr(fragment, "filesystem", None) is not None]
    for system, group in groupby(on_disk, lambda fragment: fragment.filesystem):
        if type(getattr(system, "handler", None)).__module__.startswith("deltalake"):
            continue  # The table's own library has read the log, and lists only the live files.
        holders = {PurePosixPath(full_path(fragment)).parent for fragment in group}
        logs = [str(place / log) for place in _possible_roots(holders, folder) for log in _TABLE_LOGS]
        if found := [entry.path for entry in system.get_file_info(logs) if entry.type != fs.FileType.NotFound]:
            raise DataError(
                f"{found[0]!r} is the log of a table whose files also hold deleted and replaced rows. Read the table "
                "with its own library, and pass that, or write it out as plain Parquet."
            )


def _possible_roots(holders: set[PurePosixPath], folder: str) -> list[PurePosixPath]:
    """Each folder from those that hold the files up to the one that holds them all, or to the one that was named.

    If that is itself a partition, named key=value, the table's root lies further up.
    """
    lines = [[holder, *holder.parents] for holder in holders]
    shared = set(lines[0]).intersection(*lines)
    top = next((place for place in lines[0] if place in shared), lines[0][-1])
    if folder and (named := PurePosixPath(posixpath.normpath(folder))) in shared:
        top = named
    while "=" in top.name:
        top = top.parent
    return sorted({place for line in lines for place in line} - set(top.parents))


def table_root(fragment: Any) -> str:
    """The folder above a file's own folders named key=value, or nothing if it lies in none."""
    holder = root = PurePosixPath(full_path(fragment)).parent
    while "=" in root.name:
        root = root.parent
    return "" if root == holder else str(root)


def full_path(fragment: Any) -> str:
    """A path that does not depend on the working directory."""
    is_local = fragment.filesystem.type_name == "local"
    return posixpath.normpath(_absolute(fragment.path)) if is_local else fragment.path


def _absolute(path: str) -> str:
    return Path(path).expanduser().absolute().as_posix()


def folder_keys(path: str) -> dict[str, Any]:
    """The keys that folders named key=value give. pyarrow's own reading fails where the files hold the key too."""
    pairs = (part.partition("=") for part in PurePosixPath(path).parent.parts if "=" in part)
    return {unquote(key): None if value == _NO_KEY else unquote(value) for key, _, value in pairs}
