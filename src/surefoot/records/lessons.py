"""The folder of `serve --learn`: the replies that wait to be labelled, and a pool for each model."""

import re
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

MOST_WAITING = 256 << 20
"""Bytes, past which replies are dropped until the learner has caught up."""


@dataclass(frozen=True)
class Lessons:
    path: Path

    @property
    def waiting(self) -> Path:
        """Where the proxy appends."""
        return self.path / "waiting.jsonl"

    @property
    def batch(self) -> Path:
        """What that is renamed to, until it has been learned."""
        return self.path / "batch.jsonl"

    def pool(self, model: str) -> Path:
        """A model's name may be a path, and differ from another's only in case."""
        digest = blake2b(model.encode(errors="replace"), digest_size=4).hexdigest()
        return self.path / f"{re.sub(r'[^A-Za-z0-9.]+', '-', model)[-80:].strip('.-')}-{digest}.pool"

    def pools(self) -> list[Path]:
        return sorted(self.path.glob("*.pool"))
