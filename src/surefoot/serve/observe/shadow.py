"""Read a reply that is passed back untouched, and work out afterwards what steering would have done to it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from surefoot.control.events import Decision, TrialAnswer
from surefoot.control.ledger import Ledger, guess
from surefoot.control.legs import Delta
from surefoot.control.probes import Probe
from surefoot.control.scope import need_of
from surefoot.control.transcript import MAX_OUTPUT
from surefoot.engines.stream import COMMENT, DeltaReader
from surefoot.errors import EngineError, broken
from surefoot.presets import Steering
from surefoot.run.capabilities import Unsteerable
from surefoot.run.replay import always_sure, simulate
from surefoot.serve.apis.base import MOST_CHOICES, Api, ClientRequest
from surefoot.serve.apis.translated import Translated
from surefoot.serve.needs import usual_closing
from surefoot.serve.observe.request_record import ChoiceRecord, RequestRecord
from surefoot.text.formats import FORMATS, left_open
from surefoot.text.splitter import opened_before, split_output

_ACTS = ("suppress", "end")


@dataclass(slots=True)
class _Heard:
    thought: bytearray = field(default_factory=bytearray)
    content: bytearray = field(default_factory=bytearray)
    calls: int = 0
    """Characters."""
    finish: str | None = None


class _Run(NamedTuple):
    """A policy's way through one thought."""

    decisions: list[Decision]
    closing: int
    """Tokens that an ending would write."""
    probed: bool


class ShadowReader:
    """It never raises: a reply that it can't follow is left out of the estimate."""

    def __init__(self, request: ClientRequest, api: type[Api]) -> None:
        self._request, self._reader = request, DeltaReader()
        self._hear = api.heard if issubclass(api, Translated) else None
        self._whole: bytearray | None = None
        self._lost = False
        self._choices: dict[int, _Heard] = defaultdict(_Heard)
        self._figures = Delta(counted=False)
        self._tokens = self._size = 0

    def begin(self, content_type: str) -> None:
        if content_type == "application/json" and not self._request.stream:
            self._whole = bytearray()

    @property
    def complete(self) -> bool:
        return not self._lost and bool(self._choices) and all(choice.finish for choice in self._choices.values())

    def feed(self, data: bytes) -> None:
        if self._lost:
            return
        try:
            if self._whole is None:
                for chunk in self._reader.chunks(data):
                    self._take(chunk)
            elif data:
                self._whole += data
            elif self._whole:
                self._take(bytes(self._whole))
            if max(self._size, len(self._whole or ())) > MAX_OUTPUT or len(self._choices) > MOST_CHOICES:
                raise broken("sent too much")
        except (EngineError, RecursionError):
            self._lost, self._whole = True, None

    def _read(self, chunk: bytes) -> Delta:
        if not self._hear or chunk[0] == COMMENT:
            return self._reader.read(chunk)
        try:
            heard = self._hear(msgspec.json.decode(chunk))
            heard.tokens = heard.tokens - self._tokens if heard.counted else int(bool(heard.thought or heard.content))
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError, Unsteerable) as error:
            raise broken("sent something that is not part of a reply") from error
        heard.prompt_tokens = self._figures.prompt_tokens = heard.prompt_tokens or self._figures.prompt_tokens
        return heard

    def _take(self, chunk: bytes) -> None:
        first = self._read(chunk)
        self._tokens += first.tokens
        self._figures = first if first.counted else self._figures
        if first.finish == "" or chunk[0] == COMMENT:
            return
        for index, delta in (self._request.n > 1 and self._reader.choices(chunk)) or [(0, first)]:
            heard, thought, content = self._choices[index], delta.thought.encode(), delta.content.encode()
            heard.thought += thought
            heard.content += content
            heard.calls += sum(len(str(call.get("function", ""))) for call in delta.calls or ())
            heard.finish = heard.finish or delta.finish
            self._size += len(thought) + len(content)

    def estimate(self, steering: Steering, record: RequestRecord) -> None:
        """Only endings count as a saving, by their share of the text: what a signal saves can't be known from here.

        Nor can what a probe would find. So the lower estimate makes none, and the upper takes every one to be sure.
        """
        length, lower, upper = 0, list[tuple[int, int]](), list[tuple[int, int]]()
        for _, heard in sorted(self._choices.items()):
            choice = self._split(heard)
            hopeful = self._run(choice, steering, probes=not self._request.upstream.structured)
            plain = self._run(choice, steering, probes=False) if hopeful.probed else hopeful
            choice.decisions = [(each, "shadow" if each.action in _ACTS else None) for each in plain.decisions]
            record.acted_upper |= any(each.action in _ACTS for each in hopeful.decisions)
            if choice.answer or heard.calls:  # or there is no telling what an answer would cost
                lower += _dropped(choice, plain)
                upper += _dropped(choice, hopeful)
            length += len(choice.thinking) + len(choice.answer) + heard.calls
            record.choices.append(choice)
        record.kind = need_of(self._request.asked).kind
        counted, tokens = self._figures.counted, self._tokens
        if self._whole and not counted:
            tokens = sum(guess(choice.thinking + choice.answer) for choice in record.choices)
        record.tokens = Ledger(self._figures.prompt_tokens or 0, tokens, estimated=not counted)
        rate = record.tokens.kept / max(length, 1)
        record.skippable, record.skippable_upper = (
            max(0, round(sum(rate * dropped - closing for dropped, closing in each))) for each in (lower, upper)
        )

    def _run(self, choice: ChoiceRecord, steering: Steering, probes: bool) -> _Run:
        parts, asked = steering.parts(self._request.asked), list[Probe]()

        def answer(probe: Probe) -> TrialAnswer:
            asked.append(probe)
            return always_sure(probe)

        events = simulate(choice.thinking, FORMATS[0], parts, answer if probes else None)
        decisions = [event for event in events if isinstance(event, Decision)]
        return _Run(decisions, guess(usual_closing(parts.policy, parts.request)), bool(asked))

    def _split(self, heard: _Heard) -> ChoiceRecord:
        content = heard.content.decode()
        if heard.thought:
            return ChoiceRecord(heard.thought.decode(), content.lstrip(), heard.finish)
        prompt = self._request.upstream.body.get("prompt")
        opened = (left_open(prompt) if isinstance(prompt, str) else None) or opened_before(content)
        thinking, answer = split_output(content, opened)
        return ChoiceRecord(thinking, answer.lstrip(), heard.finish)


def _dropped(choice: ChoiceRecord, run: _Run) -> list[tuple[int, int]]:
    """For each ending, the characters after it and its own tokens."""
    return [(len(choice.thinking) - each.end, run.closing) for each in run.decisions if each.action == "end"]
