"""Writing a file so that it appears whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from jaxordinal.errors import DataError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A draft beside the file, which takes its place unless the block fails."""
    target = _ordinary_file(path)
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def _ordinary_file(path: str | os.PathLike[str]) -> Path:
    """The file that a path leads to. Renaming the draft would put a file in the place of anything else."""
    given, target = Path(path), Path(path).resolve()
    # A link such as /dev/fd/3 may open a pipe or a deleted file, and then resolves to a name that does not exist.
    if given.exists() and not target.is_file():
        raise DataError(
            f"{os.fspath(path)!r} is a folder, a pipe or a device. Only an ordinary file with a name can be written."
        )
    return target
