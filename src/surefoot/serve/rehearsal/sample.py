"""The requests of a file that are to be audited."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.records.replies import digest
from surefoot.records.rows import OnError
from surefoot.serve.workloads.bodies import FileRequest
from surefoot.serve.workloads.files import requests_in
from surefoot.serve.workloads.rows import LeftOut


@dataclass
class Drawn:
    requests: dict[str, FileRequest] = field(default_factory=dict)
    """By a hash of each, in whose order they are drawn and sent: any first part of them is a fair sample."""
    keys: set[str] = field(default_factory=set)
    """Of all that the file has."""
    repeats: set[str] = field(default_factory=set)
    """Of those that are the same as an earlier one."""
    wishes: set[str] = field(default_factory=set)
    """Of those that chose their own steering or seed, which was taken out."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Rows, by the reason."""


def draw(path: Path, most: int, on_broken: OnError) -> Drawn:
    drawn = Drawn()

    def note(error: SurefootError) -> None:
        drawn.left_out[error.why if isinstance(error, LeftOut) else "it can't be read"] += 1
        if not isinstance(error, LeftOut):
            on_broken(error)

    def keyed() -> Iterator[tuple[str, FileRequest]]:
        seen = Counter[str]()
        for given in requests_in(path, note):
            request = _unwished(given)
            seen[content := digest(request.path, request.body)] += 1
            drawn.keys.add(key := digest(content, seen[content]))
            if seen[content] > 1:
                drawn.repeats.add(key)
            if request.body != given.body:
                drawn.wishes.add(key)
            yield key, request

    drawn.requests = dict(heapq.nsmallest(most, keyed(), key=lambda pair: pair[0]))
    if not drawn.requests:
        why = "".join(f" Of its rows, {count:,} went unused: {why}." for why, count in drawn.left_out.items())
        raise SurefootError(f"{path} has no requests to send.{why}")
    return drawn


def _unwished(request: FileRequest) -> FileRequest:
    """Its own preset would take the place of the one that is audited, and with a seed its repeats would be one draw."""
    body = {name: each for name, each in request.body.items() if name not in ("surefoot", "seed", "id_slot")}
    if "options" in body:
        body["options"] = {name: each for name, each in body["options"].items() if name != "seed"}
    return replace(request, body=body)
