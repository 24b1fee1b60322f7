"""What surefoot would do on a recorded trace."""

import re

from surefoot.control.controller import BaseController
from surefoot.control.events import Decision, Event
from surefoot.experience.pool import Pool
from surefoot.presets import FilePath, Steering
from surefoot.text.thinking import HARMONY, TAGS

_OPENING = re.compile(r"<think>|^\s*<\|(?:channel|start)\|>(?!system|developer|user)|<\|channel\|>analysis")
_CLOSING = re.compile(r"</think>|<\|end\|>")


def shadow_events(text: str, steering: Steering, tools: bool = False) -> list[Event]:
    """`text` is raw output, or a thought whose opening marker was in the prompt, or a bare thought."""
    opening, closing = _OPENING.search(text), _CLOSING.search(text)
    # Whatever precedes an opening marker, such as the prompt, is not thinking. If a thought merely mentions the
    # marker, it does so in mid-line.
    before = text[: opening.start()] if opening else ""
    opens = opening and (not before.strip() or before.rstrip(" ").endswith(("\n", ">", ":", "assistant")))
    if opens and not (closing and closing[0] == "</think>" and closing.start() < len(before)):
        opened, text = None, " " * len(before) + text[len(before) :]
    else:
        opened = HARMONY if closing and closing[0] == "<|end|>" else TAGS
    controller = BaseController(*steering.parts(tools), opened=opened, shadow=True, strict=True)
    return controller.feed(text) + controller.close()


def replay(
    text: str,
    *,
    preset: str = "default",
    tau: float | None = None,
    pool: Pool | FilePath | None = None,
    detector: FilePath | None = None,
    tools: bool = False,
) -> list[Decision]:
    """The decision on each onset in a recorded trace, with or without its markers. Offsets index `text`."""
    events = shadow_events(text, Steering.of(preset, tau, pool, detector), tools)
    return [event for event in events if isinstance(event, Decision)]
