"""Write a whole file, so that a reader finds either the old one or the new.

Most of what surefoot writes holds its users' text or is made from it, so a new file is its owner's alone.
"""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from surefoot.errors import SurefootError


def target_of(path: Path) -> Path:
    """Where its links lead. Unlike `resolve`, it leaves a loop of links to fail as an OSError."""
    return Path(os.path.realpath(path))


def is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, which has nothing to lose and must not be replaced."""
    return path.is_fifo() or path.is_char_device()


@contextmanager
def replacing(path: Path, name: str | None = None) -> Iterator[BinaryIO]:
    """A file that is there keeps its mode and its owner, and a link stays one. `name` is what an error calls it."""
    target = target_of(path)
    try:
        if is_stream(path):
            with path.open("wb") as stream:
                yield stream
            return
        descriptor, partial = tempfile.mkstemp(".partial", f".{target.name}.", target.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                _give_access(Path(partial), target.stat())
            Path(partial).replace(target)
        finally:
            with suppress(OSError):
                Path(partial).unlink()
    except OSError as error:
        raise SurefootError(f"Can't write {name or path}: {error.strerror}.") from error


def _give_access(path: Path, old: os.stat_result) -> None:
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(AttributeError, OSError):
            os.chown(path, owner, group)
    mode = stat.S_IMODE(old.st_mode)
    with suppress(PermissionError):  # some file systems have no modes
        path.chmod(mode if path.stat().st_gid == old.st_gid else mode & ~stat.S_IRWXG)


def write(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)
