"""Write a whole file, so that a reader finds either the old one or the new.

Most of what surefoot writes holds its users' text or is made from it, so a new file is its owner's alone.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from surefoot.errors import SurefootError


def private(path: str | os.PathLike[str], flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, 0o600)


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
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        if is_stream(path):
            with path.open("wb") as stream:
                yield stream
            return
        with open(partial, "xb", opener=private) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            _give_access(partial, target.stat())
        partial.replace(target)
    except OSError as error:
        raise SurefootError(f"Can't write {name or path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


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
