"""What surefoot would do on a recorded trace."""

import re

from surefoot.control.controller import BaseController
from surefoot.control.events import Decision, Event
from surefoot.experience.pool import Pool
from surefoot.presets import FilePath, Steering
from surefoot.text.thinking import HARMONY, TAGS, Format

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


def shadow_events(text: str, steering: Steering, tools: bool = False) -> list[Event]:
    text, opened = reply_in(text)
    controller = BaseController(*steering.parts(tools), opened=opened, shadow=True, strict=True)
    return controller.feed(text) + controller.close()


def replay(
    text: str,
    *,
    preset: str = "default",
    tau: float | None = None,
    risk: float | None = None,
    pool: Pool | FilePath | None = None,
    detector: FilePath | None = None,
    tools: bool = False,
) -> list[Decision]:
    """The decision on each onset in a recorded trace, with or without its markers. Offsets index `text`."""
    events = shadow_events(text, Steering.of(preset, tau, pool, detector, risk), tools)
    return [event for event in events if isinstance(event, Decision)]
