"""vLLM."""

import re
from array import array
from contextlib import suppress
from functools import partial
from typing import ClassVar

from surefoot.control.legs import Leg, Prompt
from surefoot.engines.base import Body, Call, EngineRequest, ServerRules
from surefoot.engines.http import Headers, Http
from surefoot.engines.server import GREETING, UNTOLD, Load
from surefoot.engines.token_ids import TokenIdEngine
from surefoot.errors import RefusedError
from surefoot.text.formats import HARMONY, format_of_prompt

_CHAT = "/v1/chat/completions"
_PRIORITY = "X-Vllm-Priority"
_GAUGES = ("running", "waiting", 'waiting_by_reason reason="capacity"')
_GRANTED = re.compile(rb"max_tokens=(\d+), got")
_CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


class Vllm(TokenIdEngine):
    kind = "vLLM"
    cache_advice = "Start it with --enable-prefix-caching, and --enable-prompt-tokens-details to have hits reported."
    rewind_advice = "Start it with --prefix-cache-retention-interval None."
    resume_advice = (
        "Start vLLM with --enable-prompt-token-ids. Without it, a thought with tools or a schema can only be ended,"
        " and only if the chat template keeps it."
    )
    stop_field = "stop_reason"
    budget_field = "thinking_token_budget"
    blank_message: ClassVar[Body] = dict.fromkeys(
        ("content", "refusal", "annotations", "audio", "function_call", "reasoning")
    )
    blank_choice: ClassVar[Body] = dict.fromkeys(("logprobs", "stop_reason", "token_ids"))
    overlap = 2.0  # its headers come before the request is queued
    _keep_markers: ClassVar[Body] = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    _text_field = "prompt"

    @classmethod
    async def loads(cls, http: Http, headers: Headers | None = None) -> list[Load]:
        """The header counts ranks from this server's first, whatever number that has among all."""
        running, waiting, for_room = await http.gauges(headers, *(f"vllm:num_requests_{name}" for name in _GAUGES))
        waiting = for_room or waiting  # the rest wait for an adapter, a grammar or a transfer, and keep no one out
        return [Load(int(running[rank]), int(waiting.get(rank, 0))) for rank in sorted(running, key=int)]

    def _routing(self, request: EngineRequest, call: Call) -> dict[str, str]:
        """Under --scheduling-policy priority, a reply that has begun goes before its equals. Otherwise it's ignored."""
        routing = super()._routing(request, call)
        if request.spare:
            routing[_PRIORITY] = str(2**62)
        elif request.headers and call.leg.written.text:
            given = (value for name, value in request.headers.items() if name.lower() == _PRIORITY.lower())
            with suppress(ValueError, TypeError, OverflowError):
                routing[_PRIORITY] = str(max(-(2**62), int(next(given, request.body.get("priority") or 0)) - 1))
        return routing

    def forwards(self, request: EngineRequest) -> str | None:
        # A flag may keep unused tools out of the chat route's prompt, and not out of the one that /tokenize renders.
        return "tools" if request.tools and request.body.get("tool_choice") == "none" else super().forwards(request)

    async def find_rules(self, request: EngineRequest) -> ServerRules:
        rules = await self._limit_rules(partial(self._granted, request))
        if rules.limit and rules.limit + len(await self._tokenize(request, {"messages": GREETING})) == self.window:
            return ServerRules()  # that is only what the window leaves
        return rules

    async def _granted(self, request: EngineRequest, fields: Body) -> int | None:
        """No route that is on by default shows max_new_tokens, but the refusal of too high a minimum names it."""
        body = {"model": self.card.name, "messages": GREETING, "min_tokens": 1 << 30, "stream": True} | fields
        try:
            (await self.open(request, Call(Leg(), _CHAT, body))).close()
        except RefusedError as refusal:
            if refusal.status not in UNTOLD:
                raise
            return int(found[1]) if (found := _GRANTED.search(refusal.data)) else None
        return None

    async def unlocks(self) -> str | None:
        request = EngineRequest()
        ids = [*await self._tokenize(request, {"messages": GREETING})] * 2  # twice, to tell them from the chat
        body = {"model": self.card.name, "messages": GREETING, "max_tokens": 1}
        reply = await self._enquire(request, _CHAT, body | {"kv_transfer_params": {"prompt_token_ids": ids}})
        with self.http.expecting("a chat completion"):
            return self.resume_advice if reply and reply["usage"]["prompt_tokens"] != len(ids) else None

    def _chat_to_render(self, body: Body) -> Body:
        """Older releases' /tokenize lacks some of what the chat route does before the template sees a request."""
        extra = {name: body[name] for name in ("documents", "reasoning_effort") if body.get(name)}
        switch = {"enable_thinking": True} if "reasoning_effort" in extra else {}
        messages = [
            message | {"reasoning": message["reasoning_content"]}
            if message.get("reasoning_content") and message.get("reasoning") is None
            else message
            for message in body["messages"]
        ]
        kept = ("tools", "chat_template", "add_special_tokens", "reasoning_effort", "response_format")
        return {name: body[name] for name in kept if body.get(name)} | {
            "messages": messages,
            "chat_template_kwargs": switch | (body.get("chat_template_kwargs") or {}) | extra,
        }

    async def prompt_of(self, request: EngineRequest) -> Prompt:
        prompt = await super().prompt_of(request)
        if request.route != "chat" or not _only_chat_can_tell(request.body, prompt):
            return prompt
        body = self._again(request, 1, stream=False, stream_options=None, return_token_ids=True)
        reply = await self._ask(request, request.path, body)
        request.spent += 1
        with self.http.expecting("a prompt"):
            return Prompt(prompt.text, array("i", reply["prompt_token_ids"]))

    def _resume_chat(self, request: EngineRequest, leg: Leg) -> Call:
        if not request.structured:
            return self.bare(request, leg)
        # Made for disaggregated serving: the chat route takes these ids for its prompt, and parses the rest as ever.
        # From 0.36 it ignores them without a word, unless it is started for that.
        ids = self._ids(request, leg)
        body = self._again(
            request, leg.limit and self._room(ids, leg.limit), kv_transfer_params={"prompt_token_ids": ids}
        )
        return Call(leg, request.path, body, raw=False, overlap=self.overlap)

    def prefilled(self, request: EngineRequest, leg: Leg) -> Call:
        messages = [*request.body["messages"], {"role": "assistant", "content": leg.written.whole}]
        limit = leg.limit and self._room(self._ids(request, leg), leg.limit)
        body = self._again(request, limit, messages=messages, **_CONTINUED)
        return Call(leg, request.path, body, raw=False, overlap=self.overlap)

    async def keeps(self, request: EngineRequest, call: Call) -> bool:
        if not request.prefills:
            return True
        ids, prompt = await self._tokenize(request, self._chat_to_render(call.body) | _CONTINUED), request.prompt.ids
        if not prompt or ids[: len(prompt)] != prompt:
            return False
        # A template may trim the whitespace after the marker, which the model then writes itself.
        whole = call.leg.written.whole
        return await self._text_of(request, [*ids[len(prompt) :]]) in (whole, whole.rstrip())


def _only_chat_can_tell(body: Body, prompt: Prompt) -> bool:
    """Whether /tokenize may have rendered another prompt than the chat route would.

    In older releases it has gpt-oss's template where the chat route has none. And it takes no rules for calls, which
    the renderers of some families with special markers write into the prompt.
    """
    rules = body.get("tool_choice") not in (None, "auto") or body.get("parallel_tool_calls") is False
    shown = body.get("tools") and rules and format_of_prompt(prompt.text).special
    return bool(shown) or prompt.text.endswith(f"{HARMONY.turn}assistant")
