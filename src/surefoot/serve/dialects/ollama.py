"""Ollama, which can go on from raw text on its own /api/generate only, and has no tokenizer route."""

import re
from dataclasses import replace
from typing import ClassVar

from surefoot.serve.ask import Body
from surefoot.serve.dialects.base import Dialect, Order, Prompt, Rules, Written
from surefoot.serve.faults import Broken
from surefoot.serve.link import expecting

# All that its OpenAI-style route makes of a request's sampling, with what it puts in for the missing.
_FROM_OPENAI = {"temperature": 1.0, "top_p": 1.0} | dict.fromkeys(("seed", "frequency_penalty", "presence_penalty"))


class Ollama(Dialect):
    name = "Ollama"
    routes = ("chat", "ollama")  # its completions route puts the prompt through the chat template
    has_choices = False
    calls_tools = False
    trims = True
    blank_delta: ClassVar[Body] = {"role": "assistant", "content": ""}

    def first(self) -> Order:
        return Order(self._ask.path, self._body | {"stream": True}, first=True) if self._native else super().first()

    @property
    def _native(self) -> bool:
        return self._ask.route == "ollama"

    def _limit_fields(self) -> tuple[str, ...]:
        return ("num_predict",) if self._native else ("max_tokens",)

    @property
    def limit(self) -> int | None:
        return None if (self._asked_limit or 0) < 0 else super().limit  # which lifts the Modelfile's

    async def find_rules(self) -> Rules:
        shown = await self._enquire("/api/show", {"model": self._card.name})
        with expecting("a model's parameters"):
            found = re.search(r"^num_predict +([1-9]\d*) *$", shown.get("parameters") or "", re.MULTILINE)
        return Rules(int(found[1]) if found else None)

    async def _render_chat(self) -> Prompt:
        # A release without this field would answer the chat, so it is allowed one token.
        short = {"options": self._options() | {"num_predict": 1}} if self._native else {"max_tokens": 1}
        body = {name: value for name, value in self._body.items() if name not in ("stream_options", "keep_alive")}
        reply = await self._call(self._ask.path, body | short | {"stream": False, "_debug_render_only": True})
        with expecting("a prompt"):
            return Prompt(reply["_debug_info"]["rendered_template"] + "")

    async def tokenize(self, text: str, start: bool = False) -> None:
        return None

    async def window(self) -> int:
        """The one in effect, which is not always the one that was asked for."""
        running = await self._call("/api/ps")
        with expecting("its running models"):
            windows = {entry["name"]: entry.get("context_length") for entry in running["models"] or ()}
        if window := windows.get(self._card.name) or self._options().get("num_ctx"):
            return int(window)
        raise Broken("does not tell its window")

    def uses_chat_route(self) -> bool:
        return False

    def resume(self, prompt: Prompt, written: Written, limit: int | None) -> Order | None:
        # Raw text is not parsed for calls, and a format holds it from its first token.
        if self._ask.tools or (self._ask.constrained and not written.ended):
            return None
        order = self.bare(prompt, written, limit)
        return replace(order, body=order.body | {"format": self._format()}) if self._ask.constrained else order

    def bare(self, prompt: Prompt, written: Written, limit: int | None) -> Order:
        body: Body = {name: self._body[name] for name in ("keep_alive", "shift") if self._native and name in self._body}
        body |= {
            "model": self._body["model"],
            "prompt": prompt.text + written.opening + written.text,
            "raw": True,
            "think": False,  # or it would look for a thought that starts afresh
            "truncate": False,
            "options": self._options() | ({} if limit is None else {"num_predict": limit}),
        }
        return Order("/api/generate", body, raw=True)

    def greedy(self, order: Order) -> Order:
        if order.path.startswith("/v1/"):
            return super().greedy(order)
        return replace(order, body=order.body | {"options": order.body["options"] | {"temperature": 0}})

    def shortened(self, limit: int) -> Order:
        if not self._native:
            return super().shortened(limit)
        return Order(self._ask.path, self._body | {"stream": True, "options": self._options() | {"num_predict": limit}})

    def _options(self) -> Body:
        if self._native:
            return dict(self._body.get("options") or {})
        given = {name: self._body[name] for name in (*_FROM_OPENAI, "stop") if self._body.get(name) is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        given["num_predict"] = self._asked_limit
        return {name: value for name, value in (_FROM_OPENAI | given).items() if value is not None}

    def _format(self) -> object:
        if self._native:
            return self._body.get("format")
        wanted = self._body.get("response_format") or {}
        if str(wanted.get("type")).strip().lower() == "json_object":
            return "json"
        return schema.get("schema") if isinstance(schema := wanted.get("json_schema"), dict) else None
