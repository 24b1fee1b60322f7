"""Drive a Controller from the tokens of one sequence. Inside an engine there are no legs, so it needs no Generation.

All state follows from the tokens that were really produced, never from the number of calls. So a sampled token may be
thrown away, and a request that comes back after preemption is steered on from the same point by a new TokenDriver.
Drafted tokens, which may yet be rejected, are read by a copy.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from surefoot.control.controller import BaseController
from surefoot.control.events import Decision, Event, Failure, Outcome, Steer, Text
from surefoot.control.ledger import Ledger
from surefoot.control.request import Request
from surefoot.plugins.forking import fork
from surefoot.plugins.tally import PluginTally
from surefoot.plugins.vocabulary import Vocabulary
from surefoot.presets import Steering
from surefoot.text.formats import formats_after, left_closed, left_open

PATIENCE = 32
"""Placeholders in a row after which real ids are taken to be missing."""
_LONGEST_CHARACTER = 8  # tokens; a model may also write bytes that are no character
_RECALL = 32
_JSON = ("{", "[", '"')
_MAY_DECIDE = re.compile("[.?!\n。？！\ufffd]").search  # after a token with none of these, it is too late to write

_log = logging.getLogger("surefoot")


class TokenDriver:
    def __init__(
        self,
        steering: Steering | None,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        *,
        tools: bool | None = None,
        schema: Mapping[str, Any] | None = None,
        effort: str | None = None,
        limit: int | None = None,
        stops: Sequence[str] = (),
        log: logging.Logger = _log,
        tally: PluginTally | None = None,
    ) -> None:
        """With no steering it only counts. An empty schema is a grammar that is not JSON's."""
        self._vocabulary, self._limit, self._stops, self._log = vocabulary, limit, stops, log
        self._controller: BaseController | None = None
        self._read = 0
        self._recent: list[int] = []
        self._partial: list[int] = []  # of a character
        self._forcing: list[int] = []  # what is to follow the tokens that have been read
        self._warned = self._begun = False
        self.applied: list[Steer] = []
        self.decisions: list[Decision] = []
        self._prompt_tokens, self._injected = len(prompt), 0
        self._proposal: Steer | None = None
        self._tally = tally
        self._scout: tuple[int, list[int], TokenDriver] | None = None  # with the length and the drafts that it read
        # Such a grammar may hold the thought too, and take an ending's words before it refuses the marker.
        if steering is None or (schema == {} and steering.preset.signal is None):
            return
        try:
            if not left_closed(tail := vocabulary.tail(prompt)):
                request = Request.of(prompt=(whole := vocabulary.whole(prompt)), schema=schema, effort=effort)
                parts = steering.parts(request if tools is None else replace(request, tools=tools))
                self._shared = vocabulary, parts.detector, parts.estimator, tally
                self._controller = BaseController(parts, opened=left_open(tail), can_cut=False)
                self._controller.expect(formats_after(whole))
        except Exception as error:
            self._fail(f"{type(error).__name__}: {error}")

    @property
    def done(self) -> bool:
        return self._controller is None

    @property
    def compared(self) -> bool:
        """Whether its tokens are counted to the end of the reply."""
        return bool(self._tally and self._tally.compared)

    @property
    def idle(self) -> bool:
        """Whether there is nothing left to steer or to count."""
        return self.done and not (self._tally and self._tally.wanted)

    def ledger(self, output: Sequence[int]) -> Ledger:
        """Nothing is generated beyond a cut, read again or probed."""
        return Ledger(self._prompt_tokens, len(output) - self._injected, self._injected)

    def continues(self, output: Sequence[int]) -> bool:
        """Whether `output` goes on from what has been read."""
        return list(output[self._read - len(self._recent) : self._read]) == self._recent

    def next(self, output: Sequence[int], drafted: Sequence[int] = ()) -> int | None:
        """The token that must follow `output` and then `drafted`, if any. Never raises.

        Drafted tokens leave no trace. An id below 0 is a placeholder.
        """
        if self._tally:
            self._tally.grown_to(len(output))
        try:
            token = self._next(output)
            return self._after(output, list(drafted)) if drafted else token
        except Exception as error:  # which would take the whole engine down
            self._fail(f"{type(error).__name__}: {error}")
            return None

    def _after(self, output: Sequence[int], drafted: list[int]) -> int | None:
        if self._controller is None or min(drafted) < 0:
            return None
        if forcing := self._forcing[len(output) - self._read :]:
            if any(token != forced for token, forced in zip(drafted, forcing, strict=False)):
                return None  # the engine will reject this draft
            if len(drafted) < len(forcing):
                return forcing[len(drafted)]
        elif not any(_MAY_DECIDE(self._vocabulary.text([token])) for token in drafted):
            return None
        known, self._scout = self._scout, None
        if known and known[0] == len(output) and drafted[: len(known[1])] == known[1]:
            scout = known[2]
        else:
            scout = fork(self, self._shared)
            scout._tally = None
        self._scout = len(output), drafted, scout
        return scout.next([*output, *drafted])

    def _next(self, output: Sequence[int]) -> int | None:
        while (controller := self._controller) and self._read < len(output):
            if self._forcing:
                made = output[self._read : self._read + len(self._forcing)]
                taken = next((at for at, token in enumerate(made) if 0 <= token != self._forcing[at]), None)
                if taken and min(made) >= 0 and self._has_closed(taken):
                    del self._forcing[taken:]
                    self._accept(controller)
                elif taken is not None:
                    self._forcing = []  # a grammar or another processor had its way, or the proposal came too late
                    self._take(controller.decline())
                elif len(made) < len(self._forcing):
                    return self._forcing[len(made)]
                elif min(made) < 0:
                    return self._wait(output)
                else:
                    self._accept(controller)
                continue
            if (token := output[self._read]) < 0:
                return self._wait(output)
            self._pass([token])
            self._partial.append(token)
            text = self._vocabulary.text(self._partial)
            if not text.endswith("\ufffd") or len(self._partial) >= _LONGEST_CHARACTER:
                self._partial = []
                self._take(controller.feed(text))
                if self._forcing and min(output[self._read :], default=0) < 0:  # an unknown token is in the way
                    self._forcing = []
                    self._take(controller.decline())
                    self._warn("token ids reach the logits processor a step late")
        return self._forcing[0] if self._forcing and self._controller else None

    def _has_closed(self, taken: int) -> bool:
        """Whether an ending lacks only the blank line after its marker, which an answer's grammar may refuse."""
        ends = self._proposal is not None and self._proposal.decision.action == "end"
        return ends and self._vocabulary.text(self._forcing[taken:]).isspace()

    def _pass(self, tokens: list[int]) -> None:
        self._read += len(tokens)
        self._recent += tokens
        del self._recent[:-_RECALL]

    def _wait(self, output: Sequence[int]) -> int | None:
        if len(output) - self._read > PATIENCE + len(self._forcing):
            self._warn("the logits processor gets placeholders in place of token ids")
        return None

    def _accept(self, controller: BaseController) -> None:
        assert self._proposal
        self._pass(self._forcing)
        self._injected += len(self._forcing)
        self._count("injected_tokens", by=len(self._forcing))
        self._forcing = []
        self.applied.append(self._proposal)
        self._take(controller.accept())
        if self._proposal.decision.action == "end":
            self._controller = None

    def _take(self, events: list[Event]) -> None:
        for event in events:
            if type(event) is Text and event.part == "answer" and event.text.strip():
                self._controller = None
            elif type(event) is Text and not self._begun and event.part == "thinking" and event.text.strip():
                self._begun = True
                if event.text.lstrip().startswith(_JSON):  # a grammar has put the answer in the thought's place
                    self._controller = None
            elif type(event) is Decision:
                self.decisions.append(event)
            elif type(event) is Outcome:
                self._count("decisions", event.decision.action, event.status)
            elif type(event) is Failure:
                self._fail(event.message)
            elif type(event) is Steer and self._controller:
                ids = self._vocabulary.ids(event.text)
                no_room = self._limit is not None and self._read + len(ids) >= self._limit
                if no_room or any(stop in event.text for stop in self._stops):
                    self._take(self._controller.decline())
                else:
                    self._proposal, self._forcing = event, ids

    def _count(self, name: str, *labels: str, by: int = 1) -> None:
        if self._tally:
            self._tally.count(name, *labels, at=self._read, by=by)

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            self._log.warning("surefoot can't steer this request: %s. Try --no-async-scheduling.", what)

    def _fail(self, message: str) -> None:
        self._controller = None
        self._count("failures")
        self._log.warning("surefoot failed, so the rest of this request runs unsteered: %s", message)
