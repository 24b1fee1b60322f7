"""A request from a file: the route that it is for, and the same request as a chat."""

import json
from dataclasses import dataclass, replace
from typing import Any

from surefoot.engines.base import Body
from surefoot.engines.server import LIMIT_FIELDS
from surefoot.errors import SurefootError
from surefoot.run.capabilities import Unsteerable
from surefoot.serve.apis import STEERED
from surefoot.serve.errors import ProxyError

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
OLLAMA_CHAT, OLLAMA_GENERATE = OLLAMA = "/api/chat", "/api/generate"
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", "stop", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class FileRequest:
    where: str
    path: str
    body: Body
    """For one reply, with no model and no word of streaming."""
    model: str | None = None
    """That the file names."""
    had_reply: bool = False
    """Whether it ended with the assistant's turn, which was taken off."""
    instructed: bool = False
    """Whether it is a problem, which was given its task's instruction."""

    def limited(self, tokens: int | None) -> "FileRequest":
        if tokens is None:
            return self
        body = {name: each for name, each in self.body.items() if name not in LIMIT_FIELDS}
        if self.path in OLLAMA:
            return replace(self, body=body | {"options": (body.get("options") or {}) | {"num_predict": tokens}})
        return replace(self, body=body | {"max_output_tokens" if self.path == RESPONSES else "max_tokens": tokens})

    def as_chat(self) -> "FileRequest":
        if self.path == CHAT:
            return self
        try:
            if self.path == COMPLETIONS:
                raise Unsteerable("its prompt is in a template already")
            body = _of_ollama(self.body) if self.path in OLLAMA else _translated(self.path, self.body)
        except (Unsteerable, ProxyError) as why:
            raise SurefootError(f"{self.where}: this request for {self.path} can't be made a chat ({why}).") from None
        return replace(self, path=CHAT, body=body)


def _translated(path: str, body: Body) -> Body:
    """As the proxy does it, which needs a limit in Anthropic's messages."""
    unlimited = path == MESSAGES and body.get("max_tokens") is None
    STEERED[path].check(body)
    read = STEERED[path].read(path, "", body | ({"max_tokens": 1} if unlimited else {}))
    chat = {name: each for name, each in read.upstream.body.items() if not (unlimited and name == "max_tokens")}
    return chat | ({"stop": [*read.stops, *chat.get("stop", ())]} if read.stops else {})


def _of_ollama(body: Body) -> Body:
    options, shape, think = body.get("options") or {}, body.get("format"), body.get("think")
    asked = {"role": "user", "content": body.get("prompt"), "images": body.get("images")}
    messages = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    messages += body.get("messages") or [asked]
    if any(map(body.get, ("raw", "template", "context", "suffix"))) or any(each.get("images") for each in messages):
        raise Unsteerable("only Ollama takes it")
    chat: Body = {"messages": _with_call_ids(messages)}
    chat |= {name: options[name] for name in _SAMPLING if name in options}
    if body.get("tools"):
        chat["tools"] = body["tools"]
    if isinstance(limit := options.get("num_predict"), int) and limit > 0:
        chat["max_tokens"] = limit
    if shape:
        chat["response_format"] = response_format(shape)
    if think is False:
        chat["chat_template_kwargs"] = {"enable_thinking": False}
    return chat | ({"reasoning_effort": think} if isinstance(think, str) else {})


def _with_call_ids(messages: list[Body]) -> list[Body]:
    """Ollama pairs results with calls by their order, and has arguments as objects."""
    chat, waiting = list[Body](), list[str]()
    for at, message in enumerate(messages):
        turn = {"role": message["role"], "content": message.get("content") or ""}
        if calls := message.get("tool_calls"):
            waiting = [f"call{at:03}{number:02}" for number in range(len(calls))]
            turn["tool_calls"] = list(map(_call, waiting, calls))
        elif turn["role"] == "tool" and waiting:
            turn["tool_call_id"] = waiting.pop(0)
        chat.append(turn)
    return chat


def _call(name: str, call: Any) -> Body:
    match call:
        case {"function": {"name": str(tool), "arguments": given}}:
            function = {"name": tool, "arguments": given if isinstance(given, str) else json.dumps(given)}
            return {"id": name, "type": "function", "function": function}
    raise Unsteerable("a tool call has no name or no arguments")


def response_format(schema: object) -> Body:
    if isinstance(schema, dict) and schema:
        return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return {"type": "json_object"}
