"""Generate a Controller's probe on an upstream: a few greedy tokens, with their log-probabilities."""

from dataclasses import replace
from typing import Any

import msgspec

from surefoot.control.events import Probe, Probed
from surefoot.serve import chunks
from surefoot.serve.dialects.base import Dialect, Order
from surefoot.serve.link import expecting

_ASKING: dict[str, dict[str, Any]] = {"/completion": {"n_probs": 1}, "/v1/completions": {"logprobs": 1}}


def with_logprobs(order: Order) -> Order:
    return replace(order, body=order.body | _ASKING.get(order.path, {"logprobs": True}))


class Trial:
    def __init__(self, dialect: Dialect, probe: Probe) -> None:
        self._dialect, self._probe, self._leg = dialect, probe, dialect.leg()
        self.tokens = 0
        """Those generated, even if it fails."""

    async def run(self, order: Order) -> Probed:
        lines, text, logprobs, enough = chunks.Lines(), "", list[float](), self._probe.enough
        try:
            await self._dialect.send(self._leg, with_logprobs(self._dialect.greedy(order)))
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
        finally:
            self._leg.close()


def _logprobs(payload: bytes) -> list[float]:
    with expecting("log-probabilities"):
        chunk = msgspec.json.decode(payload)
        given = (chunk.get("choices") or [chunk])[0].get("logprobs") or chunk.get("completion_probabilities") or ()
        if isinstance(given, dict):
            given = given.get("token_logprobs") or given.get("content") or ()
        return [float(each["logprob"] if isinstance(each, dict) else each) for each in given]
