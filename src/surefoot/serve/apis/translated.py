"""What the APIs share that are steered as chats: their requests are translated, and their replies are made of blocks.

No engine can go on from the middle of a thought on these routes alike, but all can on the chat route.
"""

import secrets
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from surefoot.control.events import Text
from surefoot.control.legs import Delta
from surefoot.engines.base import Body
from surefoot.engines.server import ServerEngine
from surefoot.errors import RefusedError, broken
from surefoot.run.capabilities import Unsteerable
from surefoot.serve.apis.base import Api, ClientRequest, Ending, encode
from surefoot.serve.apis.chat import Chat
from surefoot.serve.errors import ProxyError

Kind = Literal["thought", "text", "call"]
_KINDS = {"thinking": "thought", "answer": "text"}
_AS_IN_A_CHAT = (
    *("model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "user", "parallel_tool_calls"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "chat_template_kwargs", "cache_salt", "priority"),
)


def require_known(fields: Body, known: tuple[str, ...]) -> None:
    """Any other might change the reply, and can't be sent."""
    if any(value is not None and name not in known for name, value in fields.items()):
        raise Unsteerable("setting")


def settings_of(body: Body, known: tuple[str, ...]) -> Body:
    """Those that a chat has too."""
    require_known(body, known + _AS_IN_A_CHAT)
    return {name: body[name] for name in _AS_IN_A_CHAT if body.get(name) is not None}


def texts_of(content: object, *kinds: str) -> list[str]:
    """Of a string, or of a list of parts of these kinds."""
    if isinstance(content, str):
        return [content]
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        raise Unsteerable("setting")
    if any(part.get("type") not in kinds for part in content):
        raise Unsteerable("media")
    if not all(isinstance(part.get("text"), str) for part in content):
        raise Unsteerable("setting")
    return [part["text"] for part in content]


def tools_of(functions: list[Body], choice: object, named: object) -> Body:
    """`named` is the tool that must be called, which not every engine's chat route can be held to among several."""
    if named is not None and [each["name"] for each in functions] != [named]:
        raise Unsteerable("tools")
    if (choice := choice if named is None else "required") not in (None, "auto", "none", "required"):
        raise Unsteerable("tools")
    if not functions and choice == "required":
        raise Unsteerable("setting")
    given = ({name: value for name, value in each.items() if value is not None} for each in functions)
    tools: Body = {"tools": [{"type": "function", "function": each} for each in given]}
    return tools | ({"tool_choice": choice} if choice else {}) if functions else {}


class History:
    """The messages of a chat. What the assistant thought, said and called in one turn is one of them."""

    def __init__(self) -> None:
        self._messages: list[Body] = []

    @property
    def messages(self) -> list[Body]:
        """A reply's texts are joined only here, since adding each to the rest would take quadratic time."""
        return [_joined(each) if each["role"] == "assistant" else each for each in self._messages]

    def say(self, role: str, texts: list[str]) -> None:
        if role == "assistant":
            if (said := self._reply()["content"]) or any(texts):
                said.append("".join(texts))
        else:
            parts = [{"type": "text", "text": text} for text in texts]
            self._messages.append({"role": role, "content": parts if len(texts) > 1 else "".join(texts)})

    def think(self, text: str) -> None:
        self._reply().setdefault("reasoning", []).append(text)

    def call(self, id: str, name: str, arguments: str) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._reply().setdefault("tool_calls", []).append(call)

    def result(self, id: str, texts: list[str]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": id, "content": "\n".join(texts)})

    def _reply(self) -> Body:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]


def _joined(reply: Body) -> Body:
    names = ("reasoning", "reasoning_content") if "reasoning" in reply else ()  # each engine reads one
    return reply | {"content": "\n".join(reply["content"])} | dict.fromkeys(names, "".join(reply.get("reasoning", ())))


@dataclass(slots=True)
class Block:
    """A thought, a stretch of the answer, or a tool call with its arguments as text."""

    kind: Kind
    index: int
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    call_id: str = ""
    name: str = ""
    data: bytearray = field(default_factory=bytearray)
    frame: bytes = b""
    """The event for its next words, once the client has been told of the block."""

    @property
    def text(self) -> str:
        return self.data.decode()


class Translated(Api):
    route = "chat"
    translated = True

    @classmethod
    def read(cls, path: str, query: str, body: Body) -> ClientRequest:
        request = Chat.read(Chat.paths[0], "", cls._as_chat(body))
        request.upstream.translated = path
        return replace(request, original=body)

    @classmethod
    @abstractmethod
    def _as_chat(cls, body: Body) -> Body:
        """Raises Unsteerable for what would not keep its meaning."""

    @classmethod
    @abstractmethod
    def heard(cls, event: Body) -> Delta:
        """What an event of the upstream's own route, or its whole reply, adds. `tokens` is of the reply so far."""

    def __init__(self, request: ClientRequest, engine: type[ServerEngine], pending: list[bytes]) -> None:
        super().__init__(request, engine, pending)
        self._id, self._blocks = secrets.token_hex(12), list[Block]()
        self._calls: dict[object, Block] = {}
        self._open: Block | None = None
        self._gap = ""  # which is no text of its own, if a call or nothing follows
        self._model = request.original.get("model")

    def learn(self, chunk: bytes) -> None:
        if not self.greeted:
            self._model = msgspec.json.decode(chunk).get("model") or self._model

    def write(self, index: int, events: list[Any], fields: tuple[str, ...]) -> None:
        event, block = events[0] if len(events) == 1 else None, self._open
        if fields and block and type(event) is Text and _KINDS.get(event.part) == block.kind and event.text:
            self._extend(block, event.text)  # as for most of a reply
        else:
            super().write(index, events, fields)

    def _delta(self, index: int, delta: Body) -> None:
        if thought := delta.get("reasoning") or delta.get("reasoning_content"):
            self._add("thought", thought)
        elif text := delta.get("content"):
            if (self._open and self._open.kind == "text") or not text.isspace():
                self._add("text", self._gap + text)
                self._gap = ""
            else:
                self._gap += text
        for part in delta.get("tool_calls", ()):
            self._take_call(part)

    def _add(self, kind: Kind, text: str) -> None:
        block = self._open
        self._extend(block if block and block.kind == kind else self._begin(kind), text)

    def _take_call(self, part: Body) -> None:
        block, given, function = self._calls.get(part.get("index")), part.get("id"), part.get("function") or {}
        if block is None or not self._engine.splits_calls or (given and given != block.call_id):
            block = self._calls[part.get("index")] = self._begin("call")
            block.call_id, self._gap = given or f"call_{block.id}", ""
        if block is not self._open and self._request.stream and any(function.values()):
            raise broken("went on with a tool call after it had begun the next")
        block.name += function.get("name") or ""
        if arguments := function.get("arguments"):
            self._extend(block, arguments)

    def _begin(self, kind: Kind) -> Block:
        self._close()
        self._blocks.append(block := Block(kind, len(self._blocks)))
        self._open = block
        return block

    def _extend(self, block: Block, text: str) -> None:
        if self._request.stream:
            self._words(block.frame or self._announce(block), text)
        block.data += text.encode()

    def _announce(self, block: Block) -> bytes:
        """A call's waits for its arguments, since its name may come in parts."""
        self._greet()
        block.frame = self._start(block)
        return block.frame

    def _greet(self) -> None:
        if not self.greeted:
            self.greeted.add(0)
            self._greeting()

    def _close(self, whole: bool = True) -> None:
        if (block := self._open) and self._request.stream:
            if not block.frame:
                self._announce(block)
            self._stop(block, whole)
        self._open = None

    def end(self, endings: list[Ending], report: Body) -> None:
        self._greet()
        self._close(whole=endings[0].finish != "length")
        self._farewell(endings[0], report)

    def _event(self, kind: str, **fields: Any) -> None:
        self._pending.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields})))

    @abstractmethod
    def _greeting(self) -> None: ...

    @abstractmethod
    def _start(self, block: Block) -> bytes:
        """Returns its frame."""

    @abstractmethod
    def _words(self, frame: bytes, text: str) -> None: ...

    @abstractmethod
    def _stop(self, block: Block, whole: bool) -> None: ...

    @abstractmethod
    def _farewell(self, ending: Ending, report: Body) -> None: ...


def words_of(error: ProxyError) -> str:
    """The upstream's own, where it had any."""
    said = error.upstream and error.upstream.said
    if isinstance(error.upstream, RefusedError):
        with suppress(ValueError, RecursionError):
            body = msgspec.json.decode(error.upstream.data, type=dict)
            said = body.get("error") or body
    said = said.get("message") if isinstance(said, dict) else said
    return said if isinstance(said, str) and said else str(error)


def cached_of(ending: Ending) -> int:
    """Prompt tokens. Only a first leg that ran to its end tells."""
    details = (ending.last.get("usage") or {}).get("prompt_tokens_details") if ending.whole else None
    return (details or {}).get("cached_tokens") or 0
