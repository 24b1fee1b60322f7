"""What a model was asked, in the one form that a policy reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from surefoot.errors import SurefootError
from surefoot.text.turns import UNREADABLE, Turn, shows_tools, turns_in

T = TypeVar("T")
Messages = Sequence[Mapping[str, Any]]
LONGEST = 200_000
"""Characters of a conversation. Of a longer one, only the start and the end are searched for markers."""
_HALF = LONGEST // 2
_ORDERING = ("system", "developer")


@dataclass(frozen=True, slots=True)
class Request:
    turns: tuple[Turn, ...] = ()
    """Empty if the request is not known."""
    tools: bool = False
    schema: Mapping[str, Any] | None = None
    """The JSON schema that the answer must fit. Empty if the answer is constrained in some other way."""
    effort: str | None = None
    _readings: dict[object, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def read_once(self, reader: Callable[["Request"], T]) -> T:
        """For a slow reading, which every choice and policy of the request can share."""
        if reader not in self._readings:
            self._readings[reader] = reader(self)
        reading: T = self._readings[reader]
        return reading

    @classmethod
    def of(
        cls,
        messages: str | Messages | None = None,
        *,
        prompt: str = "",
        tools: object = None,
        schema: Mapping[str, Any] | None = None,
        effort: str | None = None,
    ) -> "Request":
        """`messages` may be one question. Without any, they are read from the rendered `prompt`."""
        if not (schema is None or isinstance(schema, Mapping)):
            raise SurefootError("The schema must be a JSON schema, as a dict.")
        given: Any = messages
        if not given:
            turns = _turns_of(prompt)
        elif isinstance(given, str):
            turns = [Turn("user", given)]
        elif isinstance(given, Sequence) and all(isinstance(message, Mapping) for message in given):
            turns = [Turn(str(message.get("role")).lower(), _text(message)) for message in given]
            tools = tools or any(message.get("tools") or message.get("tool_calls") for message in given)
        else:
            raise SurefootError("The messages must be a list of objects with `role` and `content`.")
        tools = tools or _shows_tools("\n".join(turn.text for turn in turns) if given else prompt)
        request = cls(tuple(turns), bool(tools), schema, None if effort is None else str(effort).lower())
        return request.as_rendered(prompt) if given and prompt else request

    def as_rendered(self, prompt: str) -> "Request":
        """With the tools and system prompt that a template or a server may have added. With no turns, all are read."""
        if not self.turns:
            return replace(self, turns=tuple(_turns_of(prompt)), tools=self.tools or _shows_tools(prompt))
        known = {turn for turn in self.turns if turn.role in _ORDERING}
        added = [turn for turn in _turns_of(prompt) if turn.role in _ORDERING and turn not in known]
        return replace(self, turns=(*added, *self.turns), tools=self.tools or _shows_tools(prompt))

    @classmethod
    def of_body(cls, body: Mapping[str, Any]) -> "Request":
        """From the fields of an OpenAI-style or Ollama request, or of a trace that keeps them."""
        prompt, template = body.get("prompt"), body.get("chat_template_kwargs")
        prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
        template = template if isinstance(template, Mapping) else {}
        request = cls.of(
            body.get("messages"),
            prompt=prompt if isinstance(prompt, str) else "",
            tools=body.get("tools") or body.get("functions") or any(template[k] for k in template if "tools" in k),
            schema=_schema(body),
            effort=min(efforts_of(body), key=is_modest, default=None),  # a high one counts, where they disagree
        )
        orders = (body.get("system"), template.get("custom_instructions"), body.get("documents"))
        added = (Turn("system", _text({"content": each})) for each in orders if each)
        return replace(request, turns=(*added, *request.turns)) if request.turns else request


def _turns_of(prompt: str) -> list[Turn]:
    if len(prompt) <= LONGEST:
        return turns_in(prompt)
    start, end = turns_in(prompt[:_HALF]), turns_in(prompt[-_HALF:])
    # A last turn that began in between has lost its role. It is what the model is to reply to.
    return start + ([Turn("user", end[0].text)] if len(end) == 1 else end)


def _shows_tools(text: str) -> bool:
    return shows_tools(text if len(text) <= LONGEST else text[:_HALF] + text[-_HALF:])


def _text(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    parts = [_words(part) if isinstance(part, Mapping) else part for part in _listed(content)]
    parts += [None] * bool(message.get("images"))
    return "\n".join(part if isinstance(part, str) else UNREADABLE for part in parts)


def _words(part: Mapping[str, Any]) -> object:
    """Mistral's clients send what is between its markers as a part of its own."""
    return _text({"content": part.get("thinking")}) if part.get("type") == "thinking" else part.get("text")


def _listed(content: object) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _inside(value: Any, *names: str) -> Any:
    for name in names:
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def _schema(body: Mapping[str, Any]) -> Mapping[str, Any] | None:
    given: list[Any] = [
        _inside(body, "response_format", "json_schema", "schema"),
        _inside(body, "response_format", "schema"),
        _inside(body, "structured_outputs", "json"),
        *map(body.get, ("schema", "json_schema", "format", "structured_outputs")),
        None if _inside(body, "response_format", "type") in (None, "text") else {},
    ]
    found = next((each for each in given if each not in (None, "")), None)
    return found if found is None or isinstance(found, Mapping) else {}


def efforts_of(body: Mapping[str, Any]) -> list[str]:
    """All that it gives, since engines read different fields."""
    given = [
        *map(body.get, ("effort", "reasoning_effort", "think")),
        *(_inside(body, name, "effort") for name in ("reasoning", "output_config", "thinking")),
        *(_inside(body, name, "reasoning_effort") for name in ("reasoning", "chat_template_kwargs")),
    ]
    return [str(each).lower() for each in given if each not in (None, "") and not isinstance(each, bool)]


def is_modest(effort: str | None) -> bool:
    return effort in (None, "none", "minimal", "low", "medium", "auto", "default")
