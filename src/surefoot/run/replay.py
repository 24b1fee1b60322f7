"""What surefoot would do on a recorded trace."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from surefoot.control.controller import BaseController
from surefoot.control.events import Decision, Event, Probe, Probed
from surefoot.control.protocols import Detector, Estimator, Policy
from surefoot.control.request import Messages, Request
from surefoot.experience.pool import Pool
from surefoot.presets import DEFAULT, FilePath, Steering
from surefoot.records.traces import DEER, RecordedProbe
from surefoot.text.thinking import HARMONY, TAGS, Format, Splitter

REACH = 300
"""Characters before a probe in which a recorded one may stand for it."""
Answerer = Callable[[Probe], Probed]

_MARKED = re.compile(r"\s*(?:<think>|<\|channel\|>|<\|start\|>assistant)")
_AFTER_A_PROMPT = re.compile(r"assistant\W{0,3}\s*(?=<think>|<\|channel\|>analysis)", re.IGNORECASE)
_ON_ITS_OWN_LINE = re.compile(r"\n(?=<think>)")


def reply_in(text: str) -> tuple[str, Format | None]:
    """`text` is raw output, a thought with no opening marker, or a transcript, of which the last reply is taken.

    Returns it with the format of the thought that it starts in, if that is open.
    """
    opened = None
    if not _MARKED.match(text):
        if prompts := list(_AFTER_A_PROMPT.finditer(text)) or list(_ON_ITS_OWN_LINE.finditer(text))[:1]:
            text = text[prompts[-1].end() :].rjust(len(text))  # blanks in the prompt's place keep the offsets
        else:
            opened = HARMONY if "<|end|>" in text else TAGS
    return text, opened


def thought_start(text: str) -> int:
    reply, opened = reply_in(text)
    return sum(len(text) for _, text in takewhile(lambda pair: pair[0] != "thinking", Splitter(opened).feed(reply)))


def recorded_answers(probes: Sequence[RecordedProbe]) -> Answerer | None:
    """None if no trial answer has a confidence, as from an engine without log-probabilities."""
    scored = [probe for probe in probes if probe.kind == DEER and probe.confidence is not None]

    def answer(probe: Probe) -> Probed:
        near, any_kind = (each[: bisect_right(each, probe.keep, key=lambda p: p.at)][-1:] for each in (scored, probes))
        if near and probe.keep - near[0].at <= REACH:
            return _probed(near[0].answer, near[0].confidence or 0.0)
        # A live probe would have had a confidence. Since there is no telling which, it must not end the thought.
        return _probed(any_kind[0].answer if any_kind else "", 0.0)

    return answer if scored else None


def always_sure(probe: Probe) -> Probed:
    return _probed("?", 1.0)


def _probed(answer: str, confidence: float) -> Probed:
    return Probed(f"{answer}}}", (math.log(min(confidence, 1)) if confidence else -math.inf,))


def shadow_events(text: str, steering: Steering, request: Request, answerer: Answerer | None = None) -> list[Event]:
    """If the request is not known, a transcript's own prompt stands for it."""
    reply, opened = reply_in(text)
    if not request.turns and (prompt := text[: len(reply) - len(reply.lstrip())]).strip():
        read = Request.of(prompt=re.sub(r"(?i)(?<=\s)assistant\W*$", "", prompt))
        request = replace(request, turns=read.turns, tools=request.tools or read.tools)
    return simulate(reply, opened, steering.parts(request), answerer)


def simulate(
    output: str, opened: Format | None, parts: tuple[Detector, Estimator, Policy], answerer: Answerer | None
) -> list[Event]:
    controller = BaseController(*parts, opened=opened, shadow=True, strict=True, probes=bool(answerer))
    events: list[Event] = []
    for step in (partial(controller.feed, output), controller.close):
        events += step()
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
    messages: str | Messages | None = None,
    tools: object = False,
    schema: Mapping[str, Any] | None = None,
    effort: str | None = None,
) -> list[Decision]:
    """The decision on each onset in a recorded trace, with or without its markers. Offsets index `text`."""
    request = Request.of(messages, tools=tools, schema=schema, effort=effort)
    events = shadow_events(text, Steering.of(preset, tau, pool, detector, risk), request)
    return [event for event in events if isinstance(event, Decision)]
