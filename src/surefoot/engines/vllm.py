"""vLLM."""

import re
from array import array
from functools import partial
from typing import ClassVar

from surefoot.control.legs import Leg, Prompt
from surefoot.engines.base import Body, Call, EngineRequest, ServerRules
from surefoot.engines.server import GREETING, UNTOLD
from surefoot.engines.token_ids import TokenIdEngine
from surefoot.errors import RefusedError
from surefoot.text.formats import HARMONY

_GRANTED = re.compile(rb"max_tokens=(\d+), got")


class Vllm(TokenIdEngine):
    kind = "vLLM"
    cache_advice = "Start it with --enable-prefix-caching, and --enable-prompt-tokens-details to have hits reported."
    stop_field = "stop_reason"
    blank_message: ClassVar[Body] = dict.fromkeys(
        ("content", "refusal", "annotations", "audio", "function_call", "reasoning")
    )
    blank_choice: ClassVar[Body] = dict.fromkeys(("logprobs", "stop_reason", "token_ids"))
    overlap = 2.0  # its headers come before the request is queued
    _keep_markers: ClassVar[Body] = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    _text_field = "prompt"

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
            (await self.open(request, Call(Leg(), "/v1/chat/completions", body))).close()
        except RefusedError as refusal:
            if refusal.status not in UNTOLD:
                raise
            return int(found[1]) if (found := _GRANTED.search(refusal.data)) else None
        return None

    def _chat_to_render(self, body: Body) -> Body:
        """/tokenize lacks some of what the chat route does to a request before the template sees it."""
        extra = {name: body[name] for name in ("documents", "reasoning_effort") if body.get(name)}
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

    async def prompt_of(self, request: EngineRequest) -> Prompt:
        prompt = await super().prompt_of(request)
        if request.route != "chat" or not prompt.text.endswith(f"{HARMONY.turn}assistant"):
            return prompt
        # For gpt-oss, /tokenize uses the chat template and the chat route does not. Only that can tell its prompt.
        body = self._again(request, 1, stream=False, stream_options=None, return_token_ids=True)
        reply = await self._ask(request, request.path, body)
        request.spent += 1
        with self.http.expecting("a prompt"):
            return Prompt(prompt.text, array("i", reply["prompt_token_ids"]))

    def _resume_chat(self, request: EngineRequest, leg: Leg) -> Call:
        if not request.structured:
            return self.bare(request, leg)
        # Made for disaggregated serving: the chat route takes these ids for its prompt, and parses the rest as ever.
        ids = self._ids(request, leg)
        body = self._again(
            request, leg.limit and self._room(ids, leg.limit), kv_transfer_params={"prompt_token_ids": ids}
        )
        return Call(leg, request.path, body, raw=False, overlap=self.overlap)
