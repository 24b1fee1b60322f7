"""The one reader of replies: server-sent events or JSON Lines, of any engine and route, into Deltas."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec
from msgspec import Struct

from surefoot.control.legs import Delta
from surefoot.engines.http import Exchange
from surefoot.errors import EngineError, broken

COMMENT = ord(":")
"""The first byte of a chunk that only keeps the connection alive."""
MAX_LINE = 16 << 20  # the last line of a stream may repeat the whole prompt
_USAGE_SECONDS = 5.0  # for the figures that follow a finish
_NO_FINISH = ("abort", "error", "load", "unload")
_RUBBISH = "sent something that is not part of a reply"

Blame = Callable[..., EngineError]
Work = Callable[[deque[Delta]], bool]
"""Takes deltas off the left, and returns whether it wants more."""


class _Message(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _Choice(Struct, gc=False):
    index: int = 0
    delta: _Message | None = None
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Any = None


class _Cached(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Cached | None = None


class _Timings(Struct, gc=False):
    predicted_n: int | None = None
    cache_n: int | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    # Ollama's own routes
    status: Any = None
    message: _Message | None = None
    response: str | None = None
    thinking: str | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    prompt_eval_cached_count: int | None = None
    eval_count: int | None = None
    logprobs: Any = None
    # llama.cpp's /completion
    content: str | None = None
    stop: bool | None = None
    stop_type: str | None = None
    tokens_evaluated: int | None = None
    tokens_predicted: int | None = None  # not len(tokens): ids go missing where a character spans tokens
    timings: _Timings | None = None
    completion_probabilities: Any = None


class _Words(Struct, frozen=True, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: None = None
    tool_calls: tuple[()] | None = None


class _UsualChoice(Struct, gc=False):
    delta: _Words = _Words()
    text: str | None = None
    finish_reason: None = None
    logprobs: None = None


class _UsualChunk(Struct, gc=False):
    """Any other fails to be decoded as this."""

    choices: tuple[_UsualChoice]
    usage: None = None
    timings: None = None
    error: None = None


class _UsualLine(Struct, gc=False):
    """Of Ollama's /api/generate."""

    response: str
    done: bool
    thinking: str = ""
    logprobs: None = None
    error: None = None


_decode_line = msgspec.json.Decoder(_UsualLine).decode
_decode, _decode_usual = msgspec.json.Decoder(_Chunk).decode, msgspec.json.Decoder(_UsualChunk).decode
_NO_USAGE, _NO_TIMINGS = _Usage(), _Timings()


def _delta(said: _Message, finish: str | None, logprobs: Any, data: bytes) -> Delta:
    content, thought = said.content or "", said.reasoning or said.reasoning_content or said.thinking or ""
    tokens = 1 if content or thought or said.tool_calls else 0
    delta = Delta(content, tokens, finish, None, None, (), False, thought, said.tool_calls or None, data)
    if logprobs:
        given = logprobs.get("token_logprobs") or logprobs.get("content") if isinstance(logprobs, dict) else logprobs
        delta.logprobs = tuple(float(each["logprob"] if isinstance(each, dict) else each) for each in given or ())
        delta.tokens = len(delta.logprobs) or tokens
    return delta


def thought_fields(data: bytes) -> tuple[str, ...]:
    """The names under which a chunk that has been read has its thought."""
    chunk = _decode(data)
    said = chunk.choices[0].delta or chunk.choices[0].message if chunk.choices else chunk.message or chunk
    return tuple(name for name in ("reasoning", "reasoning_content", "thinking") if getattr(said, name, None))


class DeltaReader:
    """Cuts a reply into its chunks wherever the network splits it, and reads each."""

    def __init__(self, blame: Blame = broken) -> None:
        self._blame, self._rest, self._made = blame, bytearray(), 0
        self.done = False

    def usual(self, data: bytes) -> Delta | None:
        """A shortcut for one whole event with the next words and nothing else, which is most of all traffic."""
        if self._rest:
            return None
        if data[:7] != b"data: {" or data[-2:] != b"\n\n":
            return self._usual_line(data) if data[-2:] == b"}\n" and b'"response":' in data else None
        try:
            (choice,) = _decode_usual(data := data[6:-2]).choices
        except (ValueError, RecursionError):
            return None
        said = choice.delta
        content, thought = said.content or choice.text or "", said.reasoning or said.reasoning_content or ""
        if not (content or thought):
            return None
        self._made += 1
        return Delta(content, 1, None, None, None, (), False, thought, None, data)

    def _usual_line(self, data: bytes) -> Delta | None:
        try:
            line = _decode_line(data := data[:-1])
        except (ValueError, RecursionError):
            return None
        if line.done or not (line.response or line.thinking):
            return None
        self._made += 1
        return Delta(line.response, 1, None, None, None, (), False, line.thinking, None, data)

    def chunks(self, data: bytes) -> list[bytes]:
        """Empty `data` is the end. A comment comes out as it is, with its colon."""
        self._rest += data
        if data and b"\n" not in data:
            if len(self._rest) > MAX_LINE:
                raise self._blame(f"sent a line of over {MAX_LINE >> 20} MB")
            return []
        lines = bytes(self._rest).split(b"\n")
        self._rest = bytearray(lines.pop() if data else b"")
        chunks = []
        for line in lines:
            line = line.removeprefix(b"data:").strip()
            if line == b"[DONE]":
                self.done = True
                break
            if line and not line.startswith((b"event:", b"id:", b"retry:")):
                chunks.append(b'{"error":%b}' % line[6:] if line.startswith(b"error:") else line)
        self.done |= not data
        return chunks

    def read(self, data: bytes) -> Delta:
        """The first choice of a chunk, or of a whole reply."""
        if data[0] == COMMENT:
            return Delta(counted=False, chunk=data)
        try:
            chunk = _decode(data)
            delta = self._first_choice(chunk, data)
        except (ValueError, RecursionError, LookupError, TypeError) as error:
            raise self._blame(_RUBBISH) from error
        if delta.finish in _NO_FINISH:
            raise self._blame("gave up the reply")
        if chunk.usage or chunk.timings or chunk.tokens_predicted or chunk.eval_count:
            usage, timings = chunk.usage or _NO_USAGE, chunk.timings or _NO_TIMINGS
            if made := usage.completion_tokens or chunk.tokens_predicted or chunk.eval_count or timings.predicted_n:
                delta.tokens, delta.counted = made - self._made, True
            delta.prompt_tokens = usage.prompt_tokens or chunk.tokens_evaluated or chunk.prompt_eval_count
            cached = (usage.prompt_tokens_details or _Cached(chunk.prompt_eval_cached_count)).cached_tokens
            delta.cached_tokens = timings.cache_n if cached is None else cached
        self._made += delta.tokens
        return delta

    def _first_choice(self, chunk: _Chunk, data: bytes) -> Delta:
        if chunk.error:
            # An engine may check a request only once its stream has begun, and give the status here.
            code = chunk.error.get("code") if isinstance(chunk.error, dict) else chunk.status
            status = code if type(code) is int and 400 <= code < 600 else 502
            raise self._blame("failed in mid-reply", status, chunk.error)
        if chunk.choices:
            each = chunk.choices[0]
            return _delta(
                each.delta or each.message or _Message(each.text), each.finish_reason or None, each.logprobs, data
            )
        if chunk.done is not None:
            finish = (chunk.done_reason or "stop") if chunk.done else None
            said = chunk.message or _Message(chunk.response, thinking=chunk.thinking)
            return _delta(said, finish, chunk.logprobs, data)
        if chunk.stop is not None:
            finish = ("length" if chunk.stop_type == "limit" else "stop") if chunk.stop else None
            return _delta(_Message(chunk.content), finish, chunk.completion_probabilities, data)
        if chunk.choices is None:
            raise ValueError("it has no text")
        return Delta(finish="", counted=False, chunk=data)

    def choices(self, data: bytes) -> list[tuple[int, Delta]]:
        """Every choice of a chunk that has been read, with its index."""
        return [
            (
                each.index,
                _delta(each.delta or each.message or _Message(each.text), each.finish_reason or None, None, data),
            )
            for each in _decode(data).choices or ()
        ]


class Stream(ABC):
    """A running leg. Whoever opens one closes it, which aborts it."""

    def __init__(self) -> None:
        self.backlog: deque[Delta] = deque()

    @abstractmethod
    async def read(self, work: Work, eager: bool = False) -> bool:
        """Give `work` some deltas. Returns whether the leg is over. If `eager`, it may be called outside any task."""

    def ahead(self) -> list[Delta]:
        """What has come and not been taken, without waiting. It stays in the backlog."""
        return list(self.backlog)

    async def stop(self) -> None:  # noqa: B027
        """Before the next leg, where closing is not enough: have the engine end this one. What comes is kept."""

    def close(self) -> None:  # noqa: B027
        """Abort it at once, if that needs no waiting."""

    async def aclose(self) -> None:
        self.close()

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Closing the generator closes the stream."""
        try:
            while not await self.read(lambda _: False):
                while self.backlog:
                    yield self.backlog.popleft()
        finally:
            await self.aclose()


class HttpStream(Stream):
    def __init__(self, exchange: Exchange, reader: type[DeltaReader] = DeltaReader) -> None:
        super().__init__()
        self.exchange, self._reader = exchange, reader(exchange.http.fault)
        self._fault: EngineError | None = None  # raised once all before it has been taken
        self._work: Work

    async def read(self, work: Work, eager: bool = False) -> bool:
        self._work = work
        if self.backlog:
            work(self.backlog)
        elif self._fault:
            raise self._fault
        elif self._reader.done:
            return True
        elif eager:
            await self.exchange.listen(self._take)
        else:
            self._take(await self.exchange.read())
        return False

    def _take(self, data: bytes) -> bool:
        if delta := self._reader.usual(data):
            self.backlog.append(delta)
            self.exchange.http.streamed += 1
            return self._work(self.backlog)
        self._add(data)
        return self._work(self.backlog) and not (self._reader.done or self._fault)

    def _add(self, data: bytes) -> None:
        reader = self._reader
        try:
            for chunk in reader.chunks(data):
                self.backlog.append(delta := reader.read(chunk))
                self.exchange.http.streamed += 1
                if delta.finish:
                    self.exchange.patience = min(self.exchange.patience, _USAGE_SECONDS)
        except EngineError as fault:
            self._fault = fault

    def ahead(self) -> list[Delta]:
        if not (self._reader.done or self._fault) and (data := self.exchange.unread()):
            self._add(data)
        return list(self.backlog)

    def close(self) -> None:
        self.exchange.close()


class GeneratorStream(Stream):
    def __init__(self, source: AsyncGenerator[Delta, None]) -> None:
        super().__init__()
        self._source = source

    async def read(self, work: Work, eager: bool = False) -> bool:
        async for delta in self._source:
            self.backlog.append(delta)
            if not work(self.backlog):
                return False
        return True

    async def aclose(self) -> None:
        await self._source.aclose()
