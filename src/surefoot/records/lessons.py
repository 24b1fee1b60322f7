"""The folder of `serve --learn`: the replies that wait to be labelled, and a pool and doubts for each model.

The user may keep other files there, under any name that doesn't look like one of these.
"""

import json
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

from surefoot.records import atomic

MOST_WAITING = 256 << 20
"""Bytes, past which new replies are dropped until the learner has caught up."""
_EARLIER = ("batch.jsonl", "waiting.jsonl")  # as the first release called them
_RECORD = b'{"format":"surefoot.record"'


@dataclass(frozen=True)
class LearnFolder:
    path: Path

    @property
    def waiting(self) -> Path:
        """Where the proxy appends."""
        return self.path / "surefoot-waiting.jsonl"

    def batches(self) -> list[Path]:
        """The files of replies that have yet to be learned, oldest first."""
        earlier = [self.path / name for name in _EARLIER if _holds_only_lessons(self.path / name)]
        return earlier + sorted(self.path.glob(f"surefoot-batch-{'[0-9]' * 20}.jsonl"))

    def take(self) -> bool:
        """Make a batch of what waits, if there is anything, and room for it."""
        if not (self.waiting.exists() and self.waiting.stat().st_size):
            return False
        if sum(batch.stat().st_size for batch in self.batches()) > MOST_WAITING:
            return False
        self.waiting.rename(self.path / f"surefoot-batch-{time.time_ns():020}.jsonl")
        return True

    def pool(self, model: str) -> Path:
        """A model's name may be a path, and differ from another's only in case."""
        digest = blake2b(model.encode(errors="replace"), digest_size=4).hexdigest()
        return self.path / f"{re.sub(r'[^A-Za-z0-9.]+', '-', model)[-80:].strip('.-')}-{digest}.pool"

    def untried(self, model: str) -> Path:
        """The units that have been learned, and have yet to make its pool better."""
        return self.pool(model).with_suffix(".units")

    def doubts(self, model: str) -> Path:
        return self.pool(model).with_suffix(".doubts")

    def learned(self, suffix: str) -> list[Path]:
        """Of every model."""
        return sorted(self.path.glob(f"*-{'[0-9a-f]' * 8}{suffix}"))


def starts_record(line: bytes) -> bool:
    """Whether the proxy may have written it, though a crash may have cut it short anywhere."""
    return _RECORD.startswith(b"".join(line[:100].split())[: len(_RECORD)])


def lessons_in(batch: Path) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Each line's number and fields, which a broken line has none of."""
    with batch.open("rb") as file:
        for number, line in enumerate(file, 1):
            fields = _parsed(line)
            yield number, fields if _is_lesson(fields) else None


def drop(batch: Path, numbers: Collection[int]) -> None:
    """Remove those lines, and the file with the last of them."""
    with batch.open("rb") as file:
        kept = [line for number, line in enumerate(file, 1) if number not in numbers]
    if not kept:
        batch.unlink()
    elif numbers:
        atomic.write(batch, b"".join(kept))


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_lesson(fields: Any) -> bool:
    match fields:
        case {"model": str(), "files": dict(files)}:
            return all(isinstance(file, str | None) for file in files.values())
    return False


def _holds_only_lessons(path: Path) -> bool:
    """A record's lines start alike, but name no files."""
    if not path.is_file():
        return False
    found = False
    try:
        with path.open("rb") as file:
            while start := file.readline(100):
                if not starts_record(start):
                    return False
                fields = _parsed(start if start.endswith(b"\n") else start + file.readline())
                if not (fields is None or _is_lesson(fields)):
                    return False
                found |= fields is not None
    except PermissionError:
        return False
    return found
