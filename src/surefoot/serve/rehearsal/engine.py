"""The engine that an audit is of, and the settings that decide what comes out of it."""

import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from hashlib import file_digest
from pathlib import Path
from typing import Any

from surefoot import __version__, presets
from surefoot.engines import connect
from surefoot.engines.discover import identify
from surefoot.engines.http import Http
from surefoot.engines.server import ServerEngine
from surefoot.errors import masked_url
from surefoot.records.replies import digest
from surefoot.serve.settings import Settings
from surefoot.text.formats import OWN


@dataclass(frozen=True)
class Target:
    engine: ServerEngine
    url: str
    key: str | None = field(repr=False)


@asynccontextmanager
async def open_target(
    url: str | None, model: str | None, named: set[str], notify: Callable[[str], None], **options: Any
) -> AsyncIterator[Target]:
    """With no `url` it is the embedded engine. Of a server's several models, the one `named` in the file will do."""
    key = os.environ.get("SUREFOOT_API_KEY") or None
    if url and named and not model:
        http = Http(url, key)
        try:
            cards = (await identify(http)).cards
        finally:
            await http.close()
        served = {cards[name].name: name for name in named if name in cards}
        model = next(iter(served.values())) if len(served) == 1 else None
    async with connect(url, model, notify=notify, **options) as engine:
        assert isinstance(engine, ServerEngine)
        own = engine.http.headers.get("Authorization", "").removeprefix("Bearer ")
        yield Target(engine, url, key) if url else Target(engine, engine.http.base, own)


def identity(engine: ServerEngine, settings: Settings, max_tokens: int | None) -> dict[str, Any]:
    """Two runs may be added up only if they agree in all of this. The engine may have moved."""
    given: Mapping[str, Any] = settings.steering
    steering, judge = presets.Steering.of(**given), settings.judge
    files = {name: given[name] for name in ("pool", "detector")} | {"policy": presets.policy_file(given["policy"])}
    shipped = {"pool": presets.POOL, "detector": presets.DETECTOR, "policy": presets.FIT}
    return {
        "surefoot": __version__,
        "engine": engine.kind,
        "model": engine.model,
        "weights": digest(engine.card.weights),
        "window": engine.window,
        "preset": steering.preset.name,
        "max_loss": steering.max_loss,
        "tau": steering.tau,
        **{name: _digest(files[name] or shipped[name]) for name in files},
        "chat_template": settings.chat_template and _digest(settings.chat_template),
        "families": [each.name for each in OWN],
        "max_tokens": max_tokens,
        "judge": judge and masked_url(judge.url),
        "judge_model": judge and judge.model,
    }


def _digest(file: str | Path) -> str:
    with Path(file).expanduser().open("rb") as opened:
        return file_digest(opened, "sha256").hexdigest()[:12]
