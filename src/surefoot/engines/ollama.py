"""A running Ollama server, through its native routes: the OpenAI-style ones can't continue raw text."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from surefoot.control.request import Messages
from surefoot.engines.base import Engine, Finish, Piece, Sampling
from surefoot.engines.http import Http
from surefoot.errors import EngineError


class Ollama(Engine):
    kind = "Ollama"
    window_advice = "Start Ollama with a larger OLLAMA_CONTEXT_LENGTH, or set num_ctx in the Modelfile."

    def __init__(self, http: Http, model: str) -> None:
        self._http, self.model = http, model

    @classmethod
    async def start(cls, http: Http, model: str, notify: Callable[[str], None]) -> "Ollama":
        # The window in effect is known only once the model is loaded. Asking for another would reload it for everyone.
        engine = cls(http, model)
        if not await engine._read_window():
            notify(f"Waiting for Ollama to load {model}.")
            await http.call("/api/generate", {"model": model, "stream": False})
            await engine._read_window()
        return engine

    async def _read_window(self) -> int | None:
        running = await self._http.call("/api/ps")
        with self._http.expecting("its running models"):
            windows = {entry["name"]: entry.get("context_length") for entry in running["models"] or ()}
        self.window = windows.get(self.model)
        return self.window

    async def render(self, messages: Messages) -> str:
        body = {"model": self.model, "messages": list(messages), "stream": False, "truncate": False}
        reply = await self._http.call("/api/chat", body | {"_debug_render_only": True, "options": {"num_predict": 1}})
        with self._http.expecting("a prompt"):
            prompt = reply.get("_debug_info", {}).get("rendered_template")
        if not prompt:
            raise EngineError(f"The Ollama at {self._http.name} can't show a rendered prompt: upgrade it.")
        return str(prompt)

    async def complete(self, prompt: str, sampling: Sampling, slot: int | None = None) -> AsyncGenerator[Piece, None]:
        body = {
            "model": self.model,
            "prompt": prompt,
            "raw": True,
            "think": False,  # or it would move the thought to a field of its own, trimmed and without its tags
            "truncate": False,
            "shift": False,
            "options": {
                "num_predict": sampling.max_tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k,
                "repeat_penalty": 1.0,
                "seed": -1 if sampling.seed is None else sampling.seed,
            },
        }
        if sampling.logprobs:
            body["logprobs"] = True
        seen = 0
        async with aclosing(self._http.stream("/api/generate", body)) as chunks:
            async for chunk in chunks:
                with self._http.expecting("a completion"):
                    finish: Finish | None = None
                    if chunk["done"] and chunk.get("done_reason") in ("stop", "length"):
                        finish = chunk["done_reason"]
                    # A chunk is one token, or the few that make up one character. The last has the true count.
                    total = max(seen, chunk.get("eval_count") or seen + bool(chunk["response"]))
                    chances = tuple(float(token["logprob"]) for token in chunk.get("logprobs") or ())
                    read = chunk.get("prompt_eval_count")
                    piece = Piece(chunk["response"] + "", total - seen, finish, read, None, chances)
                seen = total
                yield piece

    async def close(self) -> None:
        await self._http.close()
