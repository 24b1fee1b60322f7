"""Generate a Controller's probe on an upstream: a few greedy tokens, with their log-probabilities."""

import asyncio
from dataclasses import replace
from typing import Any

import msgspec

from surefoot.control.events import FAILED, Probe, Probed
from surefoot.control.probing import has_logprobs
from surefoot.serve import chunks
from surefoot.serve.dialects.base import Dialect, Order
from surefoot.serve.faults import Broken
from surefoot.serve.link import expecting

SECONDS = 10.0
_ASKING: dict[str, dict[str, Any]] = {"/completion": {"n_probs": 1}, "/v1/completions": {"logprobs": 1}}


class Trial:
    def __init__(self, dialect: Dialect, probe: Probe) -> None:
        self._dialect, self._probe, self._leg = dialect, probe, dialect.leg()
        self.tokens = 0
        """Those generated, even if it fails."""
        self.unable = False
        """Whether the engine refused it, or gave no log-probabilities."""

    async def run(self, order: Order) -> Probed:
        order = replace(order, body=order.body | _ASKING.get(order.path, {"logprobs": True}))
        try:
            async with asyncio.timeout(SECONDS):
                await self._dialect.send(self._leg, self._dialect.greedy(order))
                probed = await self._read()
        except (Broken, TimeoutError) as fault:
            self.unable = isinstance(fault, Broken) and fault.status in (400, 422)
            return FAILED
        finally:
            self._leg.close()
        self.unable = bool(probed.text and not has_logprobs(probed))
        return probed

    async def _read(self) -> Probed:
        lines, text, logprobs, enough = chunks.Lines(), "", list[float](), self._probe.enough
        while not lines.done:
            for payload in lines.feed(await self._leg.read()):
                if payload[0] == chunks.COMMENT:
                    continue
                words, chances = chunks.read(payload).content or "", _logprobs(payload)
                text, logprobs = text + words, logprobs + chances
                self.tokens += len(chances) or bool(words)
                if self.tokens >= self._probe.max_tokens or (enough and enough(text)):
                    return Probed(text, tuple(logprobs))
        return Probed(text, tuple(logprobs))


def _logprobs(payload: bytes) -> list[float]:
    with expecting("log-probabilities"):
        chunk = msgspec.json.decode(payload)
        given = (chunk.get("choices") or [chunk])[0].get("logprobs") or chunk.get("completion_probabilities") or ()
        if isinstance(given, dict):
            given = given.get("token_logprobs") or given.get("content") or ()
        return [float(each["logprob"] if isinstance(each, dict) else each) for each in given]
