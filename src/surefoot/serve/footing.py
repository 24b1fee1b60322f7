"""Where one choice runs, and what has been established about resuming it there."""

from dataclasses import dataclass

from surefoot.presets import Steering
from surefoot.serve.ask import Ask
from surefoot.serve.client import Client
from surefoot.serve.dialects.base import Dialect, Prompt
from surefoot.serve.faults import Broken, Unsteerable
from surefoot.serve.fleet import Place, Replica, least_loaded
from surefoot.serve.link import Headers
from surefoot.serve.probes import Filing, Style
from surefoot.serve.wires import Wire
from surefoot.text.thinking import HARMONY, left_closed, left_open


@dataclass(frozen=True)
class Job:
    """What the choices of one request share."""

    ask: Ask
    client: Client
    wire: Wire
    headers: Headers
    places: list[Place]
    """All of one kind of engine."""
    steering: Steering
    control: bool


class Footing:
    """It counts as load on its replica until it is released."""

    def __init__(self, job: Job, index: int, place: Place, like: "Footing | None" = None) -> None:
        self._job, self._index = job, index
        self._prompt: Prompt | None = like._prompt if like else None
        self.style: Style | None = like.style if like else None
        self.filing: Filing | None = like.filing if like else None
        """Where a resumed leg would put the thought, if that is up to the engine."""
        self.failed: list[Replica] = []
        self.probe_tokens = 0
        self._take(place)
        if like:
            self.dialect.rules = like.dialect.rules

    @property
    def prompt(self) -> Prompt:
        assert self._prompt
        return self._prompt

    def _take(self, place: Place) -> None:
        self.place = place
        self.replica, card = place
        self.replica.load += 1
        self.probes = self.replica.probes(card)
        job = self._job
        self.dialect: Dialect = job.wire.dialect(self.replica.link, card, job.ask, job.headers, self._index)
        self.dialect.can_move = lambda: bool(self.alternatives)

    def release(self) -> None:
        self.replica.load -= 1

    @property
    def alternatives(self) -> list[Replica]:
        """The other replicas that are up, and have not failed this choice."""
        tried = (*self.failed, self.replica)
        return [replica for replica, _ in self._job.places if replica.link.up and replica not in tried]

    def move(self) -> None:
        """Give up on this replica. If all have failed, one of them gets another try."""
        self.failed.append(self.replica)
        self.release()
        self._take(least_loaded(self._job.places, self.failed))

    async def prepare(self) -> None:
        """Establish that a cut could be resumed, or raise Unsteerable."""
        while True:
            try:
                return await self.establish()
            except Broken as fault:
                if self.alternatives and not fault.lasting:
                    self.move()
                elif fault.status == 504:  # forwarding it would only double the wait
                    raise
                else:
                    raise Unsteerable("cannot_resume") from fault

    async def establish(self) -> None:
        ask, dialect = self._job.ask, self.dialect
        if not self.style and ask.route != "completion" and self.probes.resting:
            raise Unsteerable("no_thinking")
        self._prompt = prompt = self._prompt or await dialect.render()
        if left_closed(prompt.text):
            raise Unsteerable("thinking_off")
        raw = ask.route == "completion"
        if raw and left_open(prompt.text) is HARMONY and ask.body.get("skip_special_tokens") is not False:
            raise Unsteerable("setting")  # the end of the thought would not show
        try:
            dialect.rules = await self.probes.rules(dialect)
            if raw:
                return
            self.style = self.style or await self.probes.style(dialect, prompt)
            if dialect.uses_chat_route():
                self.filing = await self.probes.filing(dialect, prompt, self.style, bool(ask.structured))
                if self.filing is None or (ask.constrained and self.filing != "field"):
                    raise Unsteerable(ask.structured or "cannot_resume")
        finally:
            self.probe_tokens += dialect.probe_tokens
            dialect.probe_tokens = 0
