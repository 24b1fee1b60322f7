"""One writer at a time, for a folder or a file. The second is refused."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.records.atomic import is_stream, target_of


def locked_file(path: Path) -> AbstractContextManager[None]:
    target = target_of(path)
    lock = target.parent / f".{target.name}.surefoot.lock"
    return nullcontext() if is_stream(path) else holding(lock, path, "command")


@contextmanager
def holding(lock: Path, path: Path, rival: str) -> Iterator[None]:
    """The lock's file is removed afterwards, so it must still be the same one once it is held. `path` is for errors."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        try:
            with open(lock, "ab", opener=partial(os.open, mode=0o600)) as opened:
                stack.enter_context(FileLock(lock, timeout=0, mode=0o600))
                if not (lock.exists() and os.path.samestat(os.fstat(opened.fileno()), lock.stat())):
                    raise Timeout(str(lock))
        except Timeout as error:
            raise SurefootError(f"Another {rival} is writing to {path}.") from error
        except OSError as error:
            raise SurefootError(f"Can't write to {path}: {error.strerror}.") from error
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()
