"""Read a request's JSON without holding up the streams.

A parser keeps the interpreter to itself, even in a thread, and may need sixty times the body's size. So a body is
first measured, a slice at a time, and only a modest one is parsed whole.
"""

import asyncio
import json
import re
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import numpy as np

from surefoot.engines.base import Body
from surefoot.serve.errors import ProxyError

DEEPEST = 128
MOST_VALUES = 4_000_000
"""Past those two a request is refused, and past the next three it is forwarded."""
STEERED_BYTES = 2 << 20
"""For all of its choices together, since each sends the prompt again."""
STEERED_VALUES = 100_000
STEERED_CONTAINERS = 20_000
_SLICE = 1 << 17
_LONGEST_NAME = 4096
_JSON = re.compile(rb'\s{0,999}(?:\{\s{0,999}"|\[\s{0,999}[\[{"])')
_OTHERS = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


@dataclass(slots=True)
class _Shape:
    """Counts by the commas and brackets outside strings."""

    values: int = 0
    containers: int = 0
    fields: int = 0
    """Of the outermost object."""
    depth: int = 0
    quoted: bool = False
    escaping: bool = False

    def add(self, piece: bytes) -> None:
        piece = piece[self.escaping :].replace(b"\\\\", b"")
        self.escaping = piece.endswith(b"\\")
        marks = np.frombuffer(piece.replace(b'\\"', b"").translate(None, _OTHERS), np.uint8)
        if not marks.size:
            return
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ self.quoted
        steps, commas = _STEPS[marks] * ~quoted, (marks == ord(",")) & ~quoted
        depths, opened = steps.cumsum() + self.depth, int(np.count_nonzero(steps > 0))
        self.quoted, self.depth = bool(quoted[-1]), int(depths[-1])
        self.containers += opened
        self.values += opened + int(np.count_nonzero(commas))
        self.fields += int(np.count_nonzero(commas & (depths == 1)))
        if depths.max() > DEEPEST:
            raise ProxyError(400, "invalid_json", f"The request is nested too deeply: the limit is {DEEPEST} levels.")
        if self.values > MOST_VALUES:
            raise ProxyError(413, "request_too_large", f"The request is over the limit of {MOST_VALUES:,} values.")


@dataclass(frozen=True, slots=True)
class Received:
    data: bytes
    """To forward: without the field `surefoot`."""
    fields: Body
    whole: bool = False
    """If not, `fields` has at most `model`, `stream` and `surefoot`."""
    large: bool = False


async def receive(data: bytes, steerable: bool) -> Received:
    """Raises ProxyError past a limit, and on a route that is `steerable` for what is plainly no JSON object."""
    if not (steerable or _JSON.match(data)):
        return Received(data, {})
    shape = _Shape()
    if len(data) > STEERED_VALUES or data.count(b"[") + data.count(b"{") > DEEPEST:
        for start in range(0, len(data), _SLICE):
            shape.add(data[start : start + _SLICE])
            await asyncio.sleep(0)
    large = len(data) > STEERED_BYTES or shape.values > STEERED_VALUES or shape.containers > STEERED_CONTAINERS
    if steerable and not large:
        return _parsed(data)
    raw: dict[str, msgspec.Raw] = {}
    fields: Body = {}
    with suppress(ValueError):  # which is then the upstream's to judge
        raw = msgspec.json.decode(data, type=dict[str, msgspec.Raw]) if shape.fields <= STEERED_CONTAINERS else {}
        for name in raw.keys() & ("model", "stream", "surefoot"):
            fields[name] = msgspec.json.decode(raw[name]) if len(raw[name]) <= _LONGEST_NAME else []
    if steerable and raw.pop("surefoot", None) is not None:
        await asyncio.sleep(0)
        data = msgspec.json.encode(raw)
    return Received(data, fields, large=large)


def _parsed(data: bytes) -> Received:
    try:
        body = msgspec.json.decode(data)
    except ValueError:
        try:
            json.loads(data.decode("utf-8-sig", "surrogatepass"))
        except ValueError as error:
            raise ProxyError(400, "invalid_json", f"The request is not valid JSON: {error}.") from error
        return Received(data, {})  # only an engine might take it, as with a lone surrogate
    if not isinstance(body, dict):
        raise ProxyError(400, "invalid_json", "The request must be a JSON object.")
    if "surefoot" in body:
        data = msgspec.json.encode({name: value for name, value in body.items() if name != "surefoot"})
    return Received(data, body, whole=True)
