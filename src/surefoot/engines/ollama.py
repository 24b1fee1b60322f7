"""Ollama, which can go on from raw text on its own /api/generate only, and has no tokenizer route."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from surefoot.control.legs import Leg, Prompt
from surefoot.control.request import Messages
from surefoot.engines.base import Body, Call, EngineRequest, Sampling, ServerRules, Tools
from surefoot.engines.server import ServerEngine

# All that its OpenAI-style route makes of a request's sampling, with what it puts in for the missing.
_FROM_OPENAI = {"temperature": 1.0, "top_p": 1.0} | dict.fromkeys(("seed", "frequency_penalty", "presence_penalty"))


class Ollama(ServerEngine):
    kind = "Ollama"
    window_advice = "Start Ollama with a larger OLLAMA_CONTEXT_LENGTH, or set num_ctx in the Modelfile."
    routes = ("chat", "ollama")  # its completions route puts the prompt through the chat template
    has_choices = False
    trims = True
    no_penalties: ClassVar[Body] = ServerEngine.no_penalties | {"repeat_penalty": 1.0}
    blank_delta: ClassVar[Body] = {"role": "assistant", "content": ""}

    async def prepare(self, notify: Callable[[str], None]) -> None:
        # The window in effect is known only once the model is loaded. Asking for another would reload it for everyone.
        if not (window := await self._window_in_effect(None)):
            notify(f"Waiting for Ollama to load {self.model}.")
            await self.http.call("/api/generate", {"model": self.model, "stream": False})
        self.window = window or await self._window_in_effect(None)

    async def _window_in_effect(self, request: EngineRequest | None) -> int | None:
        running = await self._ask(request, "/api/ps")
        with self.http.expecting("its running models"):
            return {entry["name"]: entry.get("context_length") for entry in running["models"] or ()}.get(self.model)

    async def window_for(self, request: EngineRequest) -> int | None:
        """For a client's request that may change with each, and it is not always the one that was asked for."""
        if request.sampling:
            return self.window
        if window := await self._window_in_effect(request) or self._options(request).get("num_ctx"):
            return int(window)
        raise self.http.fault("does not tell its window")

    def _limit_fields(self, request: EngineRequest) -> tuple[str, ...]:
        return ("num_predict",) if request.route == "ollama" else ("max_tokens",)

    def limit(self, request: EngineRequest) -> int | None:
        return None if (self._asked_limit(request) or 0) < 0 else super().limit(request)  # which lifts the Modelfile's

    async def find_rules(self, request: EngineRequest) -> ServerRules:
        shown = await self._enquire(request, "/api/show", {"model": self.model})
        with self.http.expecting("a model's parameters"):
            found = re.search(r"^num_predict +([1-9]\d*) *$", shown.get("parameters") or "", re.MULTILINE)
        return ServerRules(int(found[1]) if found else None)

    async def _render(self, messages: Messages, switches: Body, tools: Tools) -> str:
        body = {"model": self.model, "messages": list(messages), "truncate": False}
        body |= {"tools": list(tools)} if tools else {}
        request = EngineRequest(route="ollama", path="/api/chat", body=body | ({"think": True} if switches else {}))
        return (await self._render_chat(request)).text

    async def _render_chat(self, request: EngineRequest) -> Prompt:
        # A release without this field would answer the chat, so it is allowed one token.
        body = self.shortened(request, Leg(limit=1)).body | {"stream": False, "_debug_render_only": True}
        body = {name: value for name, value in body.items() if name not in ("stream_options", "keep_alive")}
        reply = await self._ask(request, request.path, body)
        with self.http.expecting("a rendered prompt, so upgrade it"):
            return Prompt(reply["_debug_info"]["rendered_template"] + "")

    async def request(self, prompt: str, sampling: Sampling, slot: int | None = None) -> EngineRequest:
        return replace(await super().request(prompt, sampling, slot), route="ollama")

    def _own_body(self, shared: Body, sampling: Sampling) -> Body:
        options = shared | {"repeat_penalty": 1.0, "seed": -1 if sampling.seed is None else sampling.seed}
        return {"model": self.model, "shift": False, "options": options}

    def forwards(self, request: EngineRequest) -> str | None:
        return super().forwards(request) or ("tools" if request.tools else None)  # raw text is not parsed for calls

    def uses_chat_route(self, request: EngineRequest) -> bool:
        return False

    def first(self, request: EngineRequest, leg: Leg) -> Call:
        if request.route != "ollama":
            return super().first(request, leg)
        return Call(leg, request.path, request.body | {"stream": True}, raw=False)

    def shortened(self, request: EngineRequest, leg: Leg) -> Call:
        if request.route != "ollama":
            return super().shortened(request, leg)
        options = self._options(request) | {"num_predict": leg.limit}
        return Call(leg, request.path, request.body | {"stream": True, "options": options}, raw=False)

    def resume(self, request: EngineRequest, leg: Leg) -> Call | None:
        if request.constrained and not leg.written.ended:  # a format holds raw text from its first token
            return None
        call = self.bare(request, leg)
        return replace(call, body=call.body | {"format": _format(request)}) if request.constrained else call

    def bare(self, request: EngineRequest, leg: Leg) -> Call:
        kept = ("model", "keep_alive", "shift") if request.route == "ollama" else ("model",)
        body = {name: request.body[name] for name in kept if name in request.body} | {
            "prompt": request.prompt.text + leg.written.whole,
            "raw": True,
            "think": False,  # or it would look for a thought that starts afresh, and move it to a field of its own
            "truncate": False,
            "options": self._options(request) | ({} if leg.limit is None else {"num_predict": leg.limit}),
        }
        return Call(leg, "/api/generate", body)

    def _options(self, request: EngineRequest) -> Body:
        body = request.body
        if request.route == "ollama":
            return dict(body.get("options") or {})
        given = {name: body[name] for name in (*_FROM_OPENAI, "stop") if body.get(name) is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        given["num_predict"] = self._asked_limit(request)
        return {name: value for name, value in (_FROM_OPENAI | given).items() if value is not None}


def _format(request: EngineRequest) -> object:
    if request.route == "ollama":
        return request.body.get("format")
    wanted = request.body.get("response_format") or {}
    if str(wanted.get("type")).strip().lower() == "json_object":
        return "json"
    return schema.get("schema") if isinstance(schema := wanted.get("json_schema"), dict) else None
