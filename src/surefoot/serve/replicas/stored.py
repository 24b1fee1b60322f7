"""Find the replica that keeps a stored response.

The replicas are asked, and nothing is remembered, so every worker agrees and a restart loses nothing.
"""

import asyncio
import re
from urllib.parse import quote

import msgspec

from surefoot.engines.http import CHECK_SECONDS, Headers
from surefoot.errors import EngineError
from surefoot.serve.replicas.replica import Replica

_ROUTE = re.compile(r"/v1/responses(?:/([^/]+)(/.+)?)?/?")
_LONGEST_ID = 512


class _Turn(msgspec.Struct):
    previous_response_id: str | None = None


def response_id(method: str, path: str, data: bytes) -> str | None:
    """The stored response that a request is about, or goes on from."""
    if not (route := _ROUTE.fullmatch(path)):
        return None
    found: str | None = route[1]
    if method == "POST" and not route[2]:  # a new turn, or a route such as /input_tokens
        try:
            found = msgspec.json.decode(data, type=_Turn).previous_response_id
        except (ValueError, RecursionError):
            return None
    return found if found and found.strip(".") and len(found) <= _LONGEST_ID else None


async def keeper(stored: str, replicas: list[Replica], headers: Headers) -> Replica | None:
    """None if all deny having it. If one can't say, its fault is raised, since the response may well be there."""

    async def ask(replica: Replica) -> Replica | EngineError | None:
        try:
            reply = await replica.http.ask(
                f"/v1/responses/{quote(stored, safe='')}", None, headers, patience=CHECK_SECONDS
            )
        except EngineError as fault:
            return None if fault.blames_request or isinstance(fault.__cause__, ValueError) else fault
        return replica if isinstance(reply, dict) and reply.get("id") == stored else None

    questions, fault = [asyncio.create_task(ask(replica)) for replica in replicas], None
    try:
        for question in asyncio.as_completed(questions):
            if isinstance(answer := await question, Replica):
                return answer
            fault = fault or answer
    finally:
        for task in questions:
            task.cancel()
    if fault:
        raise fault
    return None
