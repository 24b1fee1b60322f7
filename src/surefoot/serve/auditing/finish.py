"""Let the model finish a reply unsteered, from where it was first cut. It has no client, so no tool is ever run."""

from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import NamedTuple

from surefoot.audit.compare import Answer
from surefoot.control.controller import BaseController
from surefoot.control.generation import Generation, Terms
from surefoot.control.legs import Delta, Leg, Written
from surefoot.control.transcript import Parser, Transcript
from surefoot.engines.base import Body, Call, EngineRequest
from surefoot.engines.server import ServerEngine
from surefoot.engines.stream import GeneratorStream, Stream
from surefoot.run.driver import Driver
from surefoot.serve.auditing.answers import Gathered
from surefoot.text.formats import left_open
from surefoot.text.splitter import split_output


class Fork(NamedTuple):
    """A thought to go on from. With no text, the reply is made afresh."""

    request: EngineRequest
    parser: Parser | None
    stops: tuple[str, ...]
    filed: bool = False
    """Whether the engine had the thought in a field of its own."""
    text: str = ""
    tokens: int = 0

    def within(self, engine: ServerEngine) -> "Fork":
        """Some requests can't be resumed in an open thought, and a budget of thinking would start again."""
        resumes = self.request.budget is None and engine.call(self.request, Leg(Written(text=self.text)))
        return self if resumes else self._replace(text="", tokens=0)


def unseeded(request: EngineRequest) -> EngineRequest:
    """So that each finish is a new draw, and runs in whichever slot is free."""

    def without(fields: Body) -> Body:
        return {name: value for name, value in fields.items() if name not in ("seed", "id_slot")}

    body = without(request.body)
    if isinstance(body.get("options"), dict):
        body["options"] = without(body["options"])
    return replace(request, body=body, choice=1, spare=True, spent=0, slot=None, mark=None, can_move=bool)


class Finisher(Driver):
    def __init__(self, engine: ServerEngine, fork: Fork, rank: int | None) -> None:
        super().__init__(engine)
        self._fork, self._gathered = fork, Gathered(engine)
        self.request = request = replace(fork.request, slot=rank)
        self._transcript = Transcript(
            request.prompt.text,
            lambda opened: BaseController(None, opened=opened),
            self._gathered.take,
            fork.parser,
            fork.stops,
        )
        terms = Terms(limit=engine.limit(request), structured=request.structured, forked=bool(fork.text))
        self.generation = Generation(request.prompt, self._transcript, terms)
        self.reached = fork
        """Where to go on from, if this is stopped."""

    @property
    def spent(self) -> int:
        return max(0, self.generation.tokens - self._fork.tokens) + self.request.spent

    async def _cancel(self) -> None:
        if self._fork.text and self._transcript.begun and not (written := self._transcript.written()).answering:
            self.reached = self._fork._replace(text=written.text, tokens=self.generation.tokens)
        await super()._cancel()

    async def _open(self, call: Call) -> Stream:
        if call.leg.first and self._fork.text:
            return GeneratorStream(self._recorded())
        return await super()._open(call)

    async def _recorded(self) -> AsyncGenerator[Delta, None]:
        fork = self._fork
        yield Delta(thought=fork.text, tokens=fork.tokens) if fork.filed else Delta(fork.text, fork.tokens)

    def answer(self) -> Answer:
        return self._gathered.answer(self.generation.finish, self.generation.tokens)

    def thought(self) -> str:
        return split_output(self._transcript.written().whole, left_open(self.request.prompt.text))[0]

    def thought_after(self, fork: Fork) -> str:
        thought, written = self.thought().strip(), self._transcript.written()
        before = split_output(written.opening + fork.text, left_open(self.request.prompt.text))[0].strip()
        return thought.removeprefix(before).strip() if fork.text else thought
