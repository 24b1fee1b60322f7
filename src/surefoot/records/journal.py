"""Files that only grow, a line at a time, and that a kill or a full disk leaves readable."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from surefoot.errors import SurefootError

T = TypeVar("T")


def read(path: Path, kind: type[T], repair: bool = False) -> Iterator[tuple[int, T]]:
    """Each line's offset and value. A last line that was cut short is passed over, and with `repair` removed."""
    if not path.exists():
        return
    decoder, offset = msgspec.json.Decoder(kind), 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            whole = line.endswith(b"\n")
            try:
                if content := line.decode("utf-8-sig").strip():
                    yield offset, decoder.decode(content)
            except (msgspec.DecodeError, UnicodeError) as error:
                if whole:
                    raise SurefootError(f"{path}, line {number} is damaged ({error}): remove it.") from error
                if repair:
                    os.truncate(path, offset)
                return
            if repair and not whole:
                _write(path, b"\n")
                return
            offset += len(line)


def append(path: Path, *values: object) -> None:
    """Add all of the values, or none."""
    _write(path, lines(values))


def lines(values: Iterable[object]) -> bytes:
    return b"".join(msgspec.json.encode(value) + b"\n" for value in values)


def _write(path: Path, data: bytes) -> None:
    try:
        path.touch(0o600)
        with path.open("ab", buffering=0) as file:
            size, rest = file.tell(), memoryview(data)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(size)
                raise
    except OSError as error:
        raise SurefootError(f"Can't write {path}: {error.strerror}.") from error
