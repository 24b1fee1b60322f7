"""A reply that is kept, so that it need not be asked for again."""

from hashlib import blake2b

import msgspec
from msgspec import Struct


class CachedReply(Struct, omit_defaults=True):
    """What a judge or a probe answered."""

    key: str
    text: str
    read: int
    written: int
    """Tokens."""
    cut_at: int | None = None
    """The limit, if the reply ran into it."""
    confidence: float | None = None
    paid: bool = False
    """Whether it counts towards a spending cap."""


def digest(*parts: object) -> str:
    return blake2b(msgspec.json.encode(parts), digest_size=12).hexdigest()
