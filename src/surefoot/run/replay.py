"""What surefoot would do on a recorded trace."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from surefoot.control.controller import BaseController, Parts
from surefoot.control.events import Decision, Event, TrialAnswer
from surefoot.control.policy import overrides
from surefoot.control.probes import ANSWER_PROBE, Probe, trial_answer
from surefoot.control.request import Messages, Request
from surefoot.experience.pool import Pool
from surefoot.policy_loader import PolicyName
from surefoot.presets import DEFAULT, FilePath, Steering
from surefoot.records.traces import DEER, RecordedProbe
from surefoot.text.formats import Format
from surefoot.text.splitter import reply_in

REACH = 300
"""Characters before a probe in which a recorded one may stand for it."""
Answerer = Callable[[Probe], TrialAnswer | None]
_WORD = re.compile(r"\s*\S+|\s+")


def recorded_answers(probes: Sequence[RecordedProbe]) -> Answerer | None:
    """None if no trial answer has a confidence, as from an engine without log-probabilities."""
    scored = [probe for probe in probes if probe.kind == DEER and probe.confidence is not None]

    def answer(probe: Probe) -> TrialAnswer | None:
        if probe.text != ANSWER_PROBE:
            return None
        at = probe.at or 0
        near, any_kind = (each[: bisect_right(each, at, key=lambda p: p.at)][-1:] for each in (scored, probes))
        if near and at - near[0].at <= REACH:
            return _trial(near[0].answer, near[0].confidence or 0.0)
        # A live probe would have had a confidence. Since there is no telling which, it must not end the thought.
        return _trial(any_kind[0].answer if any_kind else "", 0.0)

    return answer if scored else None


def always_sure(probe: Probe) -> TrialAnswer:
    return _trial("?", 1.0)


def _trial(answer: str, confidence: float) -> TrialAnswer:
    return trial_answer(f"{answer}}}", (math.log(min(confidence, 1)) if confidence else -math.inf,))


def shadow_events(text: str, steering: Steering, request: Request, answerer: Answerer | None = None) -> list[Event]:
    """If the request is not known, a transcript's own prompt stands for it."""
    reply, opened = reply_in(text)
    if not request.turns and (prompt := text[: len(reply) - len(reply.lstrip())]).strip():
        read = Request.of(prompt=re.sub(r"(?i)(?<=\s)assistant\W*$", "", prompt))
        request = replace(request, turns=read.turns, tools=request.tools or read.tools)
    return simulate(reply, opened, steering.parts(request), answerer)


def simulate(output: str, opened: Format | None, parts: Parts, answerer: Answerer | None) -> list[Event]:
    controller = BaseController(parts, opened=opened, shadow=True, strict=True, probes=bool(answerer))
    events: list[Event] = []
    pieces = _WORD.findall(output) if overrides(parts.policy, "on_text") else [output]
    for piece in (*pieces, None):
        events += controller.close() if piece is None else controller.feed(piece)
        while answerer and events and isinstance(probe := events[-1], Probe):
            events[-1:] = controller.reply(answerer(probe))
    return events


def replay(
    text: str,
    *,
    preset: str = DEFAULT,
    tau: float | None = None,
    risk: float | None = None,
    pool: Pool | FilePath | None = None,
    detector: FilePath | None = None,
    policy: PolicyName | None = None,
    messages: str | Messages | None = None,
    tools: object = False,
    schema: Mapping[str, Any] | None = None,
    effort: str | None = None,
) -> list[Decision]:
    """The decision on each onset in a recorded trace, with or without its markers. Offsets index `text`."""
    request = Request.of(messages, tools=tools, schema=schema, effort=effort)
    events = shadow_events(text, Steering.of(preset, tau, pool, detector, risk, policy), request)
    return [event for event in events if isinstance(event, Decision)]
