"""A running llama.cpp server."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import PureWindowsPath
from typing import Any

from surefoot.control.request import Messages
from surefoot.engines.base import Engine, Finish, Piece, Sampling
from surefoot.engines.http import Http
from surefoot.errors import EngineError
from surefoot.text.thinking import SPECIAL_TOKENS


class LlamaCpp(Engine):
    kind = "llama.cpp"

    def __init__(self, http: Http, props: dict[str, Any]) -> None:
        self._http = http
        with http.expecting("llama.cpp's properties"):
            self.model = PureWindowsPath(props.get("model_alias") or props["model_path"]).name  # splits at / and \
            self.window = int(props["default_generation_settings"]["n_ctx"])
            self._free = list(range(props["total_slots"]))
        self.slots = len(self._free)
        self._room = asyncio.Semaphore(self.slots)

    async def render(self, messages: Messages) -> str:
        reply = await self._http.call("/apply-template", {"messages": list(messages)})
        with self._http.expecting("a prompt"):
            return str(reply["prompt"])

    async def tokenize(self, text: str) -> list[int]:
        reply = await self._http.call("/tokenize", {"content": text})
        with self._http.expecting("tokens"):
            return list(reply["tokens"])

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[int | None]:
        # Left to itself, the server resumes on another slot, since the aborted one still looks busy.
        async with self._room:
            busy = await self._busy_slots() if len(self._free) > 1 else set()
            slot = next((slot for slot in self._free if slot not in busy), self._free[0])
            self._free.remove(slot)
            try:
                yield slot
            finally:
                self._free.insert(0, slot)

    async def _busy_slots(self) -> set[int]:
        try:
            with self._http.expecting("slots"):
                return {slot["id"] for slot in await self._http.find("/slots") or () if slot["is_processing"]}
        except EngineError:  # only a hint: the route may be off, or slow while a prompt is being read
            return set()

    async def complete(self, prompt: str, sampling: Sampling, slot: int | None = None) -> AsyncGenerator[Piece, None]:
        body = {
            "prompt": prompt,
            "stream": True,
            "n_predict": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": 0,
            "seed": -1 if sampling.seed is None else sampling.seed,
            "id_slot": -1 if slot is None else slot,
            "cache_prompt": True,
            "timings_per_token": True,  # an aborted leg never gets the final report
            "preserved_tokens": SPECIAL_TOKENS,
        }
        if sampling.logprobs:
            body["n_probs"] = 1
        if sampling.banned:
            body["logit_bias"] = [[token, False] for token in sampling.banned]
        seen = 0
        async with aclosing(self._http.stream("/completion", body)) as chunks:
            async for chunk in chunks:
                with self._http.expecting("a completion"):
                    finish: Finish | None = None
                    if chunk["stop"]:
                        finish = "length" if chunk.get("stop_type") == "limit" else "stop"
                    # Not len(chunk["tokens"]): ids go missing where a character spans tokens.
                    total = max(seen, chunk["tokens_predicted"])
                    cached = chunk.get("timings", {}).get("cache_n")
                    chances = tuple(float(token["logprob"]) for token in chunk.get("completion_probabilities") or ())
                    read = chunk["tokens_evaluated"]
                    piece = Piece(chunk["content"] + "", total - seen, finish, read, cached, chances)
                seen = total
                yield piece

    async def close(self) -> None:
        await self._http.close()
