"""SGLang."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import ClassVar

from surefoot.control.legs import Leg
from surefoot.engines.base import Body, Call, EngineRequest, ServerRules
from surefoot.engines.http import Exchange, Headers, Http
from surefoot.engines.server import GREETING, Load
from surefoot.engines.stream import HttpStream
from surefoot.engines.token_ids import TokenIdEngine
from surefoot.errors import EngineError
from surefoot.text.formats import SWITCHES

ABORT_SECONDS = 1.0
_PROMPT_MARGIN = 6  # tokens by which its longest prompt falls short of its longest request
_UNSAFE_HEADERS = ("x-sglext-return-", "x-override-bootstrap-")  # each stands for a field that rules out steering


class SGLang(TokenIdEngine):
    kind = "SGLang"
    summarises = "if asked"
    cache_advice = "Start it without --disable-radix-cache, and with --enable-cache-report to have hits reported."
    stop_field = "matched_stop"
    thinking_in_usage = "reasoning_tokens"
    blank_message: ClassVar[Body] = dict.fromkeys(("content", "reasoning_content", "tool_calls"))
    blank_choice: ClassVar[Body] = dict.fromkeys(("logprobs", "matched_stop"))
    rewind_advice = (
        "With recurrent layers, lower --mamba-track-interval. With a window, try --disable-hybrid-swa-memory."
    )
    shares_cache, caches_when_over = False, True
    overlap = 0.0
    _detokenize: ClassVar[Body] = {"skip_special_tokens": False}
    _text_field = "text"

    async def prepare(self, notify: Callable[[str], None]) -> None:
        """A small KV cache or speculative decoding leaves less than it lists, and it refuses a limit beyond that."""
        await super().prepare(notify)
        self.model = self.card.extra.get("listed", self.model)
        with suppress(EngineError), self.http.expecting("its settings"):
            most = (await self.http.find("/server_info"))["max_req_input_len"] + _PROMPT_MARGIN
            self.window = min(self.window or most, most)

    @classmethod
    async def loads(cls, http: Http, headers: Headers | None = None) -> list[Load]:
        reply = await http.find("/v1/loads?include=core", headers)
        with http.expecting("its loads"):
            ranks = {each.get("dp_rank", 0): each for each in reply["loads"]} if reply else {}
            told = [ranks[rank] for rank in range(len(ranks))]
            names = ("num_running_reqs", "num_waiting_reqs", "max_running_requests")
            return [Load(*(int(each.get(name, 0)) for name in names)) for each in told]

    async def open(self, request: EngineRequest, call: Call) -> HttpStream:
        """Only a leg with an id of surefoot's own is aborted by it, since a client's may be the start of another's."""
        overridden = call.leg.first and any(name.lower() == "x-override-rid" for name in request.headers or ())
        if "rid" in call.body or overridden:
            return await super().open(request, call)
        rid = secrets.token_hex(16)
        stream = await super().open(request, replace(call, body=call.body | {"rid": rid}))
        return _Abortable(stream.exchange, partial(self._ask, request, "/abort_request", {"rid": rid}))

    def _chat_to_render(self, body: Body) -> Body:
        # The chat route ignores add_generation_prompt, and /tokenize would render in another way for it.
        dropped = ("stream", "stream_options", "add_generation_prompt", "n", "best_of", "rid")
        return {name: value for name, value in body.items() if name not in dropped}

    async def find_rules(self, request: EngineRequest) -> ServerRules:
        """Its own default limit does not apply on these routes."""
        info = await self._enquire(request, "/server_info")
        if not (isinstance(info, dict) and info.get("enable_strict_thinking")):
            return ServerRules()
        chats = ({"messages": GREETING, "chat_template_kwargs": dict.fromkeys(SWITCHES, on)} for on in (False, True))
        off, on = [await self._tokenize(request, chat) for chat in chats]
        return ServerRules(must_think=off == on)

    def forwards(self, request: EngineRequest) -> str | None:
        unsafe = any(name.lower().startswith(_UNSAFE_HEADERS) for name in request.headers or ())
        return "setting" if unsafe else super().forwards(request)

    def uses_chat_route(self, request: EngineRequest) -> bool:
        return request.route == "chat"

    def _resume_chat(self, request: EngineRequest, leg: Leg) -> Call | None:
        if leg.written.ended and (request.structured or request.rules.must_think):
            return None  # its grammar waits for the model to close the thought
        if not request.structured:
            return self.bare(request, leg)
        # The ids are the prompt. The message only tells the reasoning parser that a thought is open.
        messages = [*request.body["messages"], {"role": "assistant", "content": leg.written.whole}]
        body = self._again(request, leg.limit, messages=messages, continue_final_message=True)
        return Call(leg, request.path, body | {"input_ids": self._ids(request, leg)}, raw=False, overlap=self.overlap)

    def bare(self, request: EngineRequest, leg: Leg) -> Call:
        if request.sampling:
            return super().bare(request, leg)
        # A client's chat can't go to the completions route, which has other defaults for what the client left unsaid.
        body = self._again(request, leg.limit, chat=False, messages=request.body["messages"], **self._keep_markers)
        body |= {"input_ids": self._ids(request, leg), "separate_reasoning": False}
        if leg.written.answering:
            # With --enable-strict-thinking, a leg that is taken to begin in a thought may not end before it closes one.
            body.pop("thinking", None)
            body["chat_template_kwargs"] = dict.fromkeys(SWITCHES, False)
        return Call(leg, request.path, body, overlap=self.overlap)


class _Abortable(HttpStream):
    def __init__(self, exchange: Exchange, abort: Callable[[], Awaitable[object]]) -> None:
        super().__init__(exchange)
        self._abort = abort

    async def stop(self) -> None:
        """The stream's end shows that the request is over, and so that its tokens are cached."""
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(ABORT_SECONDS):
                if not (self._reader.done or self._fault):
                    await self._abort()
                while not (self._reader.done or self._fault):
                    self._add(await self.exchange.read())
