"""What a client says of steering, in the proxy's words, carried to where a logits processor can read it."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from surefoot.control.request import efforts_of, is_modest
from surefoot.presets import OFF, check_choice

HEADER = "x-surefoot"
PRESET, EFFORT = "surefoot", "surefoot_effort"
"""Keys of `vllm_xargs`, and of SGLang's `custom_params`."""
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")

_Message = dict[str, Any]
_Receive = Callable[[], Awaitable[_Message]]


def wishes_in(body: Mapping[str, Any], header: str | None) -> dict[str, str]:
    """A value that names no preset is passed on as text, to be refused."""
    high = [effort for effort in efforts_of(body) if not is_modest(effort)]
    wishes = {EFFORT: high[0]} if high else {}
    if (given := body.get(PRESET)) is None:
        given = header or None
    if given is False:
        wishes[PRESET] = OFF
    elif given is not None:
        wishes[PRESET] = given if given and isinstance(given, str) else json.dumps(given)
    return wishes


def wished(arguments: Mapping[str, Any] | None) -> str | None:
    """The preset that a request's extra arguments name, or "off". Raises SurefootError if there is no such preset."""
    given = (arguments or {}).get(PRESET)
    return None if given in (None, "") else OFF if given == 0 else check_choice(str(given).strip().lower())


class Wishes:
    """For `vllm serve --middleware surefoot.plugins.wishes.Wishes`. A body is read only once vLLM asks for it."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: _Message, receive: _Receive, send: object) -> None:
        unread = scope.get("method") == "POST" and scope["path"].endswith(_ROUTES)

        async def rewritten() -> _Message:
            nonlocal unread
            parts = []
            while (message := await receive())["type"] == "http.request" and unread:
                parts.append(message.get("body", b""))
                if not message.get("more_body"):
                    unread, header = False, dict(scope["headers"]).get(HEADER.encode(), b"").decode("latin-1")
                    return message | {"body": _with_wishes(b"".join(parts), header)}
            return message

        await self._app(scope, rewritten if unread else receive, send)


def _with_wishes(data: bytes, header: str) -> bytes:
    with suppress(ValueError, RecursionError):  # vLLM says what is wrong with it
        wishes = wishes_in(body, header) if isinstance(body := json.loads(data), dict) else {}
        if wishes and isinstance(own := body.get("vllm_xargs") or {}, dict):
            body.pop(PRESET, None)
            return json.dumps(body | {"vllm_xargs": wishes | own}).encode()
    return data
