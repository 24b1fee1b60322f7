"""Read a reply that is passed back untouched, and work out afterwards what steering would have done to it."""

from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from surefoot.control.events import Decision
from surefoot.control.policies import CLOSING
from surefoot.presets import Steering
from surefoot.run.replay import Answerer, always_sure, simulate
from surefoot.run.reply import Ledger
from surefoot.serve import chunks
from surefoot.serve.account import Account, Choice
from surefoot.serve.ask import MOST_CHOICES, Ask
from surefoot.serve.faults import Broken
from surefoot.serve.tally import guess
from surefoot.serve.transcript import MAX_OUTPUT
from surefoot.text.thinking import TAGS, left_open

_ACTS = ("suppress", "end")


@dataclass(slots=True)
class _Heard:
    thought: bytearray = field(default_factory=bytearray)
    content: bytearray = field(default_factory=bytearray)
    calls: int = 0
    """Characters."""
    finish: str | None = None


class Tap:
    """It never raises: a reply that it can't follow is left out of the estimate."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._lines: chunks.Lines | None = None
        self._whole: bytearray | None = None
        self._choices: dict[int, _Heard] = defaultdict(_Heard)
        self._counts = chunks.Counts(None, None, None)
        self._pieces = self._size = 0

    def begin(self, content_type: str) -> None:
        if content_type == "application/json" and not self._ask.stream:
            self._whole = bytearray()
        else:
            self._lines = chunks.Lines()

    @property
    def complete(self) -> bool:
        return bool(self._choices) and all(choice.finish for choice in self._choices.values())

    def feed(self, data: bytes) -> None:
        try:
            if self._lines:
                for payload in self._lines.feed(data):
                    if payload[0] != chunks.COMMENT:
                        self._take(payload)
            elif self._whole is not None:
                self._whole += data
                self._size += len(data)
                if not data:
                    self._size = 0
                    self._take(bytes(self._whole))
            if self._size > MAX_OUTPUT or len(self._choices) > MOST_CHOICES:
                raise Broken("sent too much")
        except Broken:
            self._lines = self._whole = None
            self._choices.clear()

    def _take(self, payload: bytes) -> None:
        for index, delta in chunks.read_all(payload) if self._ask.n > 1 else ((0, chunks.read(payload)),):
            if delta.finish is not None and (told := chunks.counts(msgspec.json.decode(payload))).generated:
                self._counts = told
            if delta.finish == "":
                continue
            heard, thought, content = self._choices[index], delta.thought.encode(), (delta.content or "").encode()
            heard.thought += thought
            heard.content += content
            heard.calls += sum(len(str(call.get("function", ""))) for call in delta.tool_calls or ())
            heard.finish = heard.finish or delta.finish
            self._size += len(thought) + len(content)
            self._pieces += bool(thought or content or delta.tool_calls)

    def estimate(self, steering: Steering, account: Account) -> None:
        """Only endings count as a saving, by their share of the text: what a signal saves can't be known from here.

        Nor can what a probe would find. So the lower estimate makes none, and the upper takes every one to be sure.
        """
        length, lower, upper = 0, list[int](), list[int]()
        for _, heard in sorted(self._choices.items()):
            choice = self._split(heard)
            decisions = self._decide(choice, steering, None)
            choice.decisions = [(each, "shadow" if each.action in _ACTS else None) for each in decisions]
            weighed = any(each.action != "abstain" for each in decisions)  # or else no probe would be made
            probes = weighed and steering.preset.calibrated and not self._ask.structured
            hopeful = self._decide(choice, steering, always_sure) if probes else decisions
            account.acted_upper |= any(each.action in _ACTS for each in hopeful)
            lower += _dropped(choice, decisions)
            upper += _dropped(choice, hopeful)
            length += len(choice.thinking) + len(choice.answer) + heard.calls
            account.choices.append(choice)
        counts = self._counts
        streamed = self._pieces if self._lines else sum(guess(c.thinking + c.answer) for c in account.choices)
        account.tokens = Ledger(counts.prompt or 0, counts.generated or streamed, estimated=not counts.generated)
        rate = account.tokens.kept / max(length, 1)
        account.skippable, account.skippable_upper = (
            max(0, round(rate * sum(dropped)) - guess(CLOSING) * len(dropped)) for dropped in (lower, upper)
        )

    def _decide(self, choice: Choice, steering: Steering, answerer: Answerer | None) -> list[Decision]:
        events = simulate(choice.thinking, TAGS, steering.parts(self._ask.request), answerer)
        return [event for event in events if isinstance(event, Decision)]

    def _split(self, heard: _Heard) -> Choice:
        content = heard.content.decode()
        if heard.thought:
            return Choice(heard.thought.decode(), content.lstrip(), heard.finish)
        prompt = self._ask.body.get("prompt")
        opened = left_open(prompt) if isinstance(prompt, str) else None
        if TAGS.closers[0] in content and not content.lstrip().startswith(TAGS.opener):
            opened = TAGS  # by the template
        choice = Choice.of(content, opened)
        choice.finish = heard.finish
        return choice


def _dropped(choice: Choice, decisions: list[Decision]) -> list[int]:
    """The characters after each ending. Without an answer, there is no telling what one would cost."""
    return [len(choice.thinking) - each.end for each in decisions if each.action == "end" and choice.answer]
