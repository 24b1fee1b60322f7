"""vLLM and SGLang, which share the OpenAI completions route and differ in how they render a chat."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, ClassVar

from surefoot.control.request import Messages
from surefoot.engines.base import Engine, Finish, Piece, Sampling
from surefoot.engines.http import Http
from surefoot.errors import EngineError

_PROMPT_MARGIN = 6  # tokens by which SGLang's longest prompt falls short of its longest request


class _Completions(Engine):
    _detokenize_options: ClassVar[dict[str, Any]] = {}
    _detokenize_field: str
    _completion_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, http: Http, model: str, window: int | None, parent: str | None = None) -> None:
        self._http, self.model, self.window, self._parent = http, model, window, parent

    def _requested(self) -> str:
        return self.model

    async def _tokenize(self, **what: Any) -> list[int]:
        reply = await self._http.call("/tokenize", {"model": self.model, **what})
        with self._http.expecting("tokens"):
            return list(reply["tokens"])

    async def render(self, messages: Messages) -> str:
        tokens = await self._tokenize(messages=list(messages))
        reply = await self._http.call(
            "/detokenize", {"model": self.model, "tokens": tokens, **self._detokenize_options}
        )
        with self._http.expecting("a prompt"):
            return str(reply[self._detokenize_field])

    async def tokenize(self, text: str) -> list[int]:
        return await self._tokenize(prompt=text, add_special_tokens=False)

    async def complete(self, prompt: str, sampling: Sampling, slot: int | None = None) -> AsyncGenerator[Piece, None]:
        body = {
            "model": self._requested(),
            # As ids: the rendered text has its BOS already, and SGLang can't be told not to add another.
            "prompt": await self.tokenize(prompt),
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "seed": sampling.seed,
            "skip_special_tokens": False,
            **self._completion_options,
        }
        if sampling.logprobs:
            body["logprobs"] = 1
        if sampling.banned:
            body["logit_bias"] = dict.fromkeys(sampling.banned, -100)  # the least that the route takes
        seen, cached = 0, None
        finish: Finish | None = None
        async with aclosing(self._http.stream("/v1/completions", body)) as chunks:
            async for chunk in chunks:
                with self._http.expecting("a completion"):
                    choice: dict[str, Any] = chunk["choices"][0] if chunk["choices"] else {"text": ""}
                    if choice.get("finish_reason") in ("stop", "length"):  # "abort" and "error" are no finish
                        finish = choice["finish_reason"]
                    usage = chunk.get("usage") or {}
                    total = max(seen, usage.get("completion_tokens") or seen + bool(choice["text"]))
                    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", cached)
                    chances = tuple(map(float, (choice.get("logprobs") or {}).get("token_logprobs") or ()))
                    read = usage.get("prompt_tokens")
                    piece = Piece(choice["text"] + "", total - seen, finish, read, cached, chances)
                seen = total
                yield piece

    async def close(self) -> None:
        await self._http.close()


class Vllm(_Completions):
    kind = "vLLM"
    cache_advice = "Start it with --enable-prefix-caching, and --enable-prompt-tokens-details to have hits reported."
    _detokenize_field = "prompt"
    _completion_options: ClassVar[dict[str, Any]] = {"spaces_between_special_tokens": False}


class SGLang(_Completions):
    kind = "SGLang"
    cache_advice = "Start it without --disable-radix-cache, and with --enable-cache-report to have hits reported."
    _detokenize_field = "text"
    _detokenize_options: ClassVar[dict[str, Any]] = {"skip_special_tokens": False}

    def _requested(self) -> str:
        # It lists a LoRA adapter by its own name, but answers to that with the base model.
        return f"{self._parent}:{self.model}" if self._parent else self.model

    async def narrow_window(self) -> None:
        """A small KV cache or speculative decoding leaves less than it lists, and it refuses a limit beyond that."""
        with suppress(EngineError), self._http.expecting("its settings"):
            most = (await self._http.find("/server_info"))["max_req_input_len"] + _PROMPT_MARGIN
            self.window = min(self.window or most, most)
