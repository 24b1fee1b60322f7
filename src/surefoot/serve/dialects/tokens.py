"""vLLM and SGLang, which both render a chat to token ids and take ids back."""

import re
from abc import abstractmethod
from array import array
from collections.abc import Sequence
from contextlib import closing
from typing import Any, ClassVar

from surefoot.control.request import LONGEST
from surefoot.control.scope import why_open
from surefoot.serve.ask import Body
from surefoot.serve.dialects.base import GREETING, UNTOLD, Dialect, Order, Prompt, Rules, Written
from surefoot.serve.faults import Refused, Unsteerable
from surefoot.serve.link import expecting
from surefoot.text.thinking import HARMONY, TAGS

_TAIL = 6  # tokens that show whether the template has opened or closed the thinking
_MOST_TAILS = 1024
_HARMONY_TURN = "<|start|>assistant"
_GRANTED = re.compile(rb"max_tokens=(\d+), got")
_NO_THINKING = {"enable_thinking": False, "thinking": False}


class _Tokens(Dialect):
    completion_limit = 16
    shares_cache = True
    _overlap: ClassVar[float]
    _detokenize: ClassVar[Body] = {}
    _text_field: ClassVar[str]

    def _limit_fields(self) -> tuple[str, ...]:
        return ("max_completion_tokens", "max_tokens") if self._ask.route == "chat" else ("max_tokens",)

    @abstractmethod
    def _chat_to_render(self) -> Body: ...

    async def _render_chat(self) -> Prompt:
        ids = await self._tokenize(self._chat_to_render())
        # Only a thought that might be ended needs the whole text, to see what the template has added to the request.
        whole = len(ids) <= LONGEST and not why_open(self._ask.request)
        tail, known = tuple(ids if whole else ids[-_TAIL:]), self._card.tails
        if (text := known.get(tail)) is None:
            reply = await self._call("/detokenize", self._named({"tokens": tail} | self._detokenize))
            with expecting("a prompt"):
                text = reply[self._text_field] + ""
            if len(known) < _MOST_TAILS and not whole:
                known[tail] = text
        return Prompt(text, ids, len(ids))

    async def tokenize(self, text: str, start: bool = False) -> Sequence[int]:
        special = start and self._body.get("add_special_tokens", True)
        return await self._tokenize({"prompt": text, "add_special_tokens": special})

    async def _tokenize(self, body: Body) -> Sequence[int]:
        reply = await self._call("/tokenize", self._named(body))
        with expecting("tokens"):
            return array("i", reply["tokens"])

    def _named(self, body: Body) -> Body:
        return body | {"model": self._card.name}

    def _completion(self, prompt: Prompt, written: Written, limit: int | None) -> Order:
        return Order(self._ask.path, self._again(limit, prompt=prompt.text + written.text), overlap=self._overlap)

    @staticmethod
    def _ids(prompt: Prompt, written: Written) -> list[int]:
        return [*(prompt.ids or ()), *written.ids]


class Vllm(_Tokens):
    name = "vLLM"
    stop_field = "stop_reason"
    blank_message: ClassVar[Body] = dict.fromkeys(
        ("content", "refusal", "annotations", "audio", "function_call", "reasoning")
    )
    blank_choice: ClassVar[Body] = dict.fromkeys(("logprobs", "stop_reason", "token_ids"))
    _overlap = 2.0  # its headers come before the request is queued
    _text_field = "prompt"

    async def find_rules(self) -> Rules:
        rules = await self._limit_rules(self._granted)
        if rules.limit and rules.limit + len(await self._tokenize({"messages": GREETING})) == self._card.window:
            return Rules()  # that is only what the window leaves
        return rules

    async def _granted(self, fields: Body) -> int | None:
        """No route that is on by default shows max_new_tokens, but the refusal of too high a minimum names it."""
        body = self._named({"messages": GREETING, "min_tokens": 1 << 30, "stream": True} | fields)
        with closing(self.leg()) as leg:
            try:
                await self.send(leg, Order("/v1/chat/completions", body))
            except Refused as refusal:
                if refusal.status not in UNTOLD:
                    raise
                return int(found[1]) if (found := _GRANTED.search(refusal.data)) else None
        return None

    def _room(self, ids: Sequence[int], limit: int | None) -> int:
        """It refuses a limit that the window has no room for, which the server's own may be."""
        room = self._card.window - len(ids) if self._card.window else limit or 32768
        return min(room, limit or room)

    def _chat_to_render(self) -> Body:
        """/tokenize lacks some of what the chat route does to a request before the template sees it."""
        body = self._body
        extra: dict[str, Any] = {name: body[name] for name in ("documents", "reasoning_effort") if body.get(name)}
        switch = {"enable_thinking": True} if "reasoning_effort" in extra else {}
        messages = [
            message | {"reasoning": message["reasoning_content"]}
            if message.get("reasoning_content") and message.get("reasoning") is None
            else message
            for message in body["messages"]
        ]
        return {name: body[name] for name in ("tools", "chat_template", "add_special_tokens") if body.get(name)} | {
            "messages": messages,
            "chat_template_kwargs": switch | (body.get("chat_template_kwargs") or {}) | extra,
        }

    async def _render_chat(self) -> Prompt:
        if self._ask.tools and self._body.get("tool_choice") == "none":
            raise Unsteerable("tools")  # a flag may keep them out of the chat route's prompt, and not out of this one
        prompt = await super()._render_chat()
        if not prompt.text.endswith(_HARMONY_TURN):
            return prompt
        # For gpt-oss, /tokenize uses the chat template and the chat route does not. Only that can tell its prompt.
        body = self._again(1, stream=False, stream_options=None, return_token_ids=True)
        reply = await self._call(self._ask.path, body)
        self.probe_tokens += 1
        with expecting("a prompt"):
            ids = array("i", reply["prompt_token_ids"])
        return Prompt(prompt.text, ids, len(ids))

    def resume(self, prompt: Prompt, written: Written, limit: int | None) -> Order | None:
        if self._ask.route == "completion":
            return self._completion(prompt, written, limit)
        if not self._ask.structured:
            return self.bare(prompt, written, limit)
        # Made for disaggregated serving: the chat route takes these ids for its prompt, and parses the rest as ever.
        ids = self._ids(prompt, written)
        reuse, limit = {"prompt_token_ids": ids}, limit and self._room(ids, limit)
        return Order(self._ask.path, self._again(limit, kv_transfer_params=reuse), overlap=self._overlap)

    def bare(self, prompt: Prompt, written: Written, limit: int | None) -> Order:
        ids = self._ids(prompt, written)
        limit = self._room(ids, limit)  # left out, it would be 16
        body = self._again(
            limit, chat=False, prompt=ids, skip_special_tokens=False, spaces_between_special_tokens=False
        )
        body.pop("structured_outputs", None)
        return Order("/v1/completions", body, raw=True, overlap=self._overlap)


class SGLang(_Tokens):
    name = "SGLang"
    stop_field = "matched_stop"
    thinking_in_usage = "reasoning_tokens"
    blank_message: ClassVar[Body] = dict.fromkeys(("content", "reasoning_content", "tool_calls"))
    blank_choice: ClassVar[Body] = dict.fromkeys(("logprobs", "matched_stop"))
    _overlap = 0.1  # its headers come with the first token, which may need the old leg's place
    _detokenize: ClassVar[Body] = {"skip_special_tokens": False}
    _text_field = "text"

    def _chat_to_render(self) -> Body:
        # The chat route ignores add_generation_prompt, and /tokenize would render in another way for it.
        dropped = ("stream", "stream_options", "add_generation_prompt")
        return {name: value for name, value in self._body.items() if name not in dropped}

    async def find_rules(self) -> Rules:
        """Its own default limit does not apply on these routes."""
        info = await self._enquire("/server_info")
        if not (isinstance(info, dict) and info.get("enable_strict_thinking")):
            return Rules()
        switches = _NO_THINKING, dict.fromkeys(_NO_THINKING, True)
        off, on = [await self._tokenize({"messages": GREETING, "chat_template_kwargs": each}) for each in switches]
        return Rules(must_think=off == on)

    def uses_chat_route(self) -> bool:
        return self._ask.route == "chat"

    def resume(self, prompt: Prompt, written: Written, limit: int | None) -> Order | None:
        if self._ask.route == "completion":
            return self._completion(prompt, written, limit)
        if written.ended and (self._ask.structured or self.rules.must_think):
            return None  # its grammar waits for the model to close the thought
        if not self._ask.structured:
            return self.bare(prompt, written, limit)
        # The ids are the prompt. The message only tells the reasoning parser that a thought is open.
        messages = [*self._body["messages"], {"role": "assistant", "content": written.opening + written.text}]
        body = self._again(limit, messages=messages, continue_final_message=True, input_ids=self._ids(prompt, written))
        return Order(self._ask.path, body, overlap=self._overlap)

    def bare(self, prompt: Prompt, written: Written, limit: int | None) -> Order:
        # Not on the completions route, which has other sampling defaults than a chat.
        body = self._again(limit, chat=False, messages=self._body["messages"], input_ids=self._ids(prompt, written))
        body |= {"separate_reasoning": False, "skip_special_tokens": False}
        if any(closer in written.opening + written.text for closer in (*TAGS.closers, *HARMONY.closers)):
            # With --enable-strict-thinking, a leg that is taken to begin in a thought may not end before it closes one.
            body.pop("thinking", None)
            body["chat_template_kwargs"] = _NO_THINKING
        return Order(self._ask.path, body, raw=True, overlap=self._overlap)
