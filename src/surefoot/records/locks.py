"""One writer at a time, for a folder or a file. The second is refused."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.records.atomic import is_stream, private, target_of


@contextmanager
def locked_file(path: Path) -> Iterator[None]:
    target = target_of(path)
    with ExitStack() as stack:
        if not is_stream(path):
            stack.enter_context(holding(target.parent / f".{target.name}.surefoot.lock", path, "command"))
        yield


@contextmanager
def holding(lock: Path, path: Path, rival: str) -> Iterator[None]:
    """The lock's file is removed afterwards, so it must still be the same one once it is held. `path` is for errors."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        try:
            with open(lock, "ab", opener=private) as opened:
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
