"""A transformers model in this process, on a GPU if there is one."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from surefoot.control.legs import Delta
from surefoot.control.request import Messages
from surefoot.engines.base import Body, Engine, EngineRequest, Sampling, Tools
from surefoot.engines.inprocess import hub
from surefoot.engines.inprocess.threads import run_abandonable
from surefoot.errors import EngineError

_PROMPT_STEP = 128  # tokens read between chances to cancel


class Transformers(Engine):
    """One request at a time. The key-value cache is kept between legs, and cropped to what they share."""

    kind = "transformers"
    slots = 1

    def __init__(self, name: str, network: Any, tokenizer: Any) -> None:
        self.model, self._network, self._tokenizer = name, network, tokenizer
        self.window = getattr(network.config.get_text_config(), "max_position_embeddings", None)
        stops = network.generation_config.eos_token_id
        self._stops = {tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])}
        # Releases of transformers differ in what they call it.
        self._cache_name = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
        self._cache: Any = None
        self._cached: list[int] = []
        self._turn = asyncio.Lock()
        self._worker = ThreadPoolExecutor(1)  # a cancelled leg's last step finishes before the next leg's first

    @classmethod
    async def start(cls, model: str, notify: hub.Notify) -> "Transformers":
        return cls(model, *await run_abandonable(lambda: _load(model, notify)))

    async def _render(self, messages: Messages, switches: Body, tools: Tools) -> str:
        template = self._tokenizer.apply_chat_template
        switches = switches | ({"tools": list(tools)} if tools else {})
        return str(template(list(messages), tokenize=False, add_generation_prompt=True, **switches))

    async def tokenize(self, text: str, request: EngineRequest | None = None, start: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[int | None]:
        async with self._turn:
            yield None

    async def complete(self, prompt: str, sampling: Sampling, slot: int | None = None) -> AsyncGenerator[Delta, None]:
        steps = self._steps(await self.tokenize(prompt), sampling)
        loop = asyncio.get_running_loop()
        piece = None
        while piece is None or piece.finish is None:
            try:
                piece = await loop.run_in_executor(self._worker, next, steps)
            except RuntimeError as error:  # out of memory, above all
                self._cache, self._cached = None, []
                raise EngineError(f"{self.model} failed: {_first_line(error)}.") from error
            if piece:
                yield piece

    def _steps(self, ids: list[int], sampling: Sampling) -> Iterator[Delta | None]:
        prompt_tokens, reused = len(ids), self._reuse(ids)
        for at in range(reused, len(ids), _PROMPT_STEP):
            logits = self._read(ids[at : at + _PROMPT_STEP])
            yield None
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
        # Text is decoded along with the tokens before it, since a token's spacing can depend on them.
        anchor, shown, counted = max(len(ids) - 4, 0), len(ids), 0
        chances: tuple[float, ...] = ()
        for made in range(1, sampling.max_tokens + 1):
            token = _sample(logits, sampling, generator)
            if sampling.logprobs:
                chances += (float(logits.log_softmax(0)[token]),)
            finish = "stop" if token in self._stops else "length" if made == sampling.max_tokens else None
            if finish != "stop":
                ids.append(token)
            text = self._decode(ids[anchor:])[len(self._decode(ids[anchor:shown])) :]
            if finish or not text.endswith("\ufffd"):  # or the rest of a character is still to come
                yield Delta(text, made - counted, finish, prompt_tokens, reused, chances)
                anchor, shown, counted, chances = shown, len(ids), made, ()
            logits = self._read([token])

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _reuse(self, ids: list[int]) -> int:
        """Crop the cache to the start that it shares with `ids`, leaving at least one token to read."""
        shared, most = 0, min(len(self._cached), len(ids) - 1)
        while shared < most and self._cached[shared] == ids[shared]:
            shared += 1
        if 0 < shared < len(self._cached):
            try:
                self._cache.crop(shared - len(self._cached))
            except (ValueError, AttributeError, RuntimeError):  # sliding-window and recurrent layers can't go back
                shared = 0
            if self._cache.get_seq_length() != shared:
                shared = 0
        if not shared:
            self._cache = None
        self._cached = ids[:shared]
        return shared

    def _read(self, ids: list[int]) -> Any:
        with torch.inference_mode():
            tensor = torch.tensor([ids], device=self._network.device)
            output = self._network(tensor, use_cache=True, logits_to_keep=1, **{self._cache_name: self._cache})
        self._cache = output[self._cache_name]
        self._cached += ids
        return output.logits[0, -1].float().cpu()

    async def close(self) -> None:
        await asyncio.to_thread(self._worker.shutdown, cancel_futures=True)
        self._network = self._cache = None


def _sample(logits: Any, sampling: Sampling, generator: Any) -> int:
    if sampling.banned:
        logits = logits.index_fill(0, torch.tensor(sampling.banned), -torch.inf)
    if sampling.temperature == 0:
        return int(logits.argmax())
    best, tokens = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    chances = (best / sampling.temperature).softmax(0)
    chances[chances.cumsum(0) - chances >= sampling.top_p] = 0
    return int(tokens[torch.multinomial(chances, 1, generator=generator)])


def _load(model: str, notify: hub.Notify) -> tuple[Any, Any]:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = hub.fetch_checkpoint(model, notify)
    device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    notify(f"Loading {model} on {device}.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not tokenizer.chat_template:
            raise EngineError(f"{model} has no chat template, so it is not a reasoning model.")
        network = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype="auto", use_safetensors=True, trust_remote_code=False
        )
        return network.to(device).eval(), tokenizer
    except EngineError:
        raise
    except Exception as error:  # of any type: a quantised model may ask for another library, say
        raise EngineError(f"transformers could not load {model}: {_first_line(error)}.") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".")
