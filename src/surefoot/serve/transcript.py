"""One choice's output over all of its legs. Chunks go in, the Controller reads the thought, and deltas go out.

An engine may file the thought in a field or leave it in the content, and a resumed leg may differ from the first.
The client sees the first leg's way throughout. Nothing here does I/O.
"""

from collections.abc import Callable
from typing import Literal

from surefoot.control.controller import BaseController
from surefoot.control.events import Decision, Event, Failure, Outcome, Probe, Question, Steer, Text
from surefoot.serve.chunks import THOUGHT_FIELDS, Delta
from surefoot.serve.dialects.base import Written
from surefoot.serve.faults import Broken
from surefoot.serve.probes import Filing, Style
from surefoot.serve.stops import Stops
from surefoot.serve.wires import Wire
from surefoot.text.thinking import HARMONY, TAGS, Format, left_open

MAX_OUTPUT = 16 << 20
"""Bytes of one choice."""

Waiting = Steer | Question | Probe
"""What a Controller can wait on."""
_Reading = Literal["nothing", "field", "raw", "answer"]


class Transcript:
    def __init__(
        self,
        wire: Wire,
        index: int,
        controller: Callable[[Format | None], BaseController],
        prompt: str,
        style: Style | None,
        stops: tuple[str, ...],
        *,
        trims: bool,
        inline: bool,
    ) -> None:
        """`inline` is whether content may be a thought that the prompt opened."""
        self._wire, self._index, self._make_controller = wire, index, controller
        self._prompt, self._style, self._trims, self._inline = prompt[-400:], style, trims, inline
        self._stops = Stops(stops) if stops else None
        self._reading: _Reading = "nothing"
        self._controller: BaseController
        self._raw = bytearray()  # all that was read or injected. A list of tokens would take ten times the memory.
        self._opening = ""
        self._ended = ""
        self._fields: tuple[str, ...] = ()
        self._before_answer = False  # between a thought and the first word after it
        self.thought = False
        self.answered = False
        self.pieces = 0
        """Chunks of the current leg that had something in them."""
        self.pieces_of_thought = 0
        self.decisions: list[Decision] = []
        self.statuses: dict[int, str] = {}
        """What became of each proposal, by where its sentence starts."""
        self.failure: str | None = None

    @property
    def begun(self) -> bool:
        return self._reading != "nothing"

    @property
    def filing(self) -> Filing:
        return "field" if self._fields else "inline"

    @property
    def in_thought(self) -> bool:
        return self._reading == "field"

    @property
    def stop(self) -> str | None:
        return self._stops.hit if self._stops else None

    def written(self, steer: Steer | None = None) -> Written:
        """The output so far, or as it would be if `steer` were accepted."""
        text = self._raw.decode()
        if steer is None:
            return Written(self._opening, text, self._ended)
        return Written(self._opening, text[: steer.keep] + steer.text, self._ending(steer))

    def branch(self, probe: Probe) -> Written:
        return Written(self._opening, self._raw.decode()[: probe.keep] + probe.text)

    def holds(self, steer: Steer) -> bool:
        """Whether anything was read beyond the cut."""
        return len(self._raw.decode()) > steer.keep

    def _ending(self, steer: Steer) -> str:
        endings = (format.ending for format in (TAGS, HARMONY) if steer.text.endswith(format.ending))
        return next(endings, "")

    def closes(self, deltas: list[Delta]) -> bool:
        """Whether the thought is over somewhere in these chunks, which have come but have not been taken."""
        if any(delta.finish or delta.tool_calls for delta in deltas):
            return True
        content = "".join(delta.content or "" for delta in deltas)
        if self._reading == "field":
            return bool(content)
        return any(closer in content for closer in (*TAGS.closers, *HARMONY.closers))

    def take(self, delta: Delta, payload: bytes | None) -> Waiting | None:
        """`payload` is the chunk, if it may be passed on as it came. Returns what the Controller is waiting on."""
        thought = delta.reasoning or delta.reasoning_content or delta.thinking
        content = delta.content
        if not (thought or content or delta.tool_calls):
            if payload:
                self._wire.echo(payload)
            return None
        self.pieces += 1
        if len(self._raw) > MAX_OUTPUT:
            raise Broken(f"sent a reply of over {MAX_OUTPUT >> 20} MB")
        if self._reading == "nothing":
            self._begin(delta)
            if content and (echo := self._echo()) and content.startswith(echo):
                self._wire.delta(self._index, {"content": echo})
                content, payload = content[len(echo) :], None
        reading = self._reading
        if not delta.tool_calls and not (thought and content):
            text = thought if reading == "field" else content if reading == "raw" else None
            if text:
                self._raw += text.encode()
                events = self._controller.feed(text)
                if len(events) == 1 and type(event := events[0]) is Text and event.part == "thinking":
                    self.thought, self._before_answer, self.pieces_of_thought = True, True, self.pieces
                    if payload and event.text == text:  # most chunks end here
                        self._wire.echo(payload)
                        return None
                return self.pass_on(events)
            if payload and content and reading == "answer" and not (self._stops or self._before_answer):
                self._raw += content.encode()
                self._wire.echo(payload)
                return None
        self._take_mixed(thought, content, delta)
        return None

    def _begin(self, delta: Delta) -> None:
        opened = left_open(self._prompt)
        if delta.thought:
            style = self._style or Style(opened or TAGS, "")
            self._style = style
            self._fields = tuple(name for name in THOUGHT_FIELDS if getattr(delta, name))
            self._opening = style.opening(self._prompt, delta.thought)
            self._reading, self._controller = "field", self._make_controller(style.format)
        elif opened and not self._inline:  # the thought was empty
            self._reading, self._opening = "answer", opened.ending
        elif self._style and self._style.format is HARMONY and not (delta.content or "").startswith("<"):
            self._reading, self._opening = "answer", "" if opened else HARMONY.opener
            self._opening += HARMONY.ending
        else:
            self._reading, self._controller = "raw", self._make_controller(opened)

    def _echo(self) -> str:
        """The end of a prompt that opens the thought. llama.cpp repeats it if it leaves the thought in the content."""
        opened = left_open(self._prompt) if self._style and self._reading == "raw" else None
        return self._prompt[self._prompt.rindex(opened.opener) :] if opened else ""

    def _take_mixed(self, thought: str | None, content: str | None, delta: Delta) -> None:
        """A chunk with which the thought is over, or that follows it. It is too late to steer."""
        if thought and self._reading == "field":
            self._feed_late(thought)
        elif thought and self._ended:  # the engine's parser does not know that the proxy closed the thought
            content = thought + (content or "")
        elif thought:
            self._wire.delta(self._index, {name: thought for name in THOUGHT_FIELDS if getattr(delta, name)})
        if content and self._reading == "raw":
            self._feed_late(content)
        elif content:
            self._leave_thought(content)
            self._raw += content.encode()
            self._answer(content)
        if delta.tool_calls and self.stop is None:
            self.close()
            self._wire.delta(self._index, {"tool_calls": delta.tool_calls})

    def _feed_late(self, text: str) -> None:
        self._raw += text.encode()
        self.drain(self.pass_on(self._controller.feed(text)))

    def drain(self, waiting: Waiting | None) -> None:
        """Go on where there can be no cut. Slow work is passed over, since it would stop every other stream."""
        while waiting:
            waiting = self.decline(waiting, "late") if isinstance(waiting, Steer) else self.reply(None)

    def _leave_thought(self, following: str = "") -> None:
        if self._reading in ("field", "raw"):
            self.drain(self.pass_on(self._controller.close()))
        if self._reading == "field" and self._style and not self._ended:
            closer = self._style.format.ending
            closer = closer.lstrip() if self._raw[-1:].isspace() else closer
            self._raw += (closer.rstrip() if following[:1].isspace() else closer).encode()
        self._reading = "answer"

    def close(self) -> None:
        """Release everything that is held."""
        if self.begun:
            self._leave_thought()
        if self._stops and (held := self._stops.flush()):
            self._wire.delta(self._index, {"content": held})

    def reply(self, result: object) -> Waiting | None:
        return self.pass_on(self._controller.reply(result))

    def decline(self, steer: Steer, why: str) -> Waiting | None:
        self.statuses[steer.decision.start] = why
        return self.pass_on(self._controller.decline())

    def accept(self, steer: Steer) -> None:
        written = self.written(steer)
        self._raw, self._ended = bytearray(written.text.encode()), written.ended
        self.pass_on(self._controller.accept())

    def resume(self, raw: bool) -> None:
        """A new leg begins, which is bare text or else like the first."""
        self.pieces = self.pieces_of_thought = 0
        if self._reading in ("field", "raw") and self._fields:
            self._reading = "raw" if raw else "field"
            if self._ended and not raw:
                self._leave_thought()

    def pass_on(self, events: list[Event]) -> Waiting | None:
        parts: list[str] = []  # for one field, since a chunk for each of them would cost more
        for event in events:
            if type(event) is Text:
                # While the engine's parser says that this is thought, it is, whatever it holds.
                if event.part == "thinking" or (self._reading == "field" and not event.injected):
                    self.thought, self._before_answer, self.pieces_of_thought = True, True, self.pieces
                    parts.append(event.text)
                    continue
                self._think(parts)
                if event.part == "answer" or (not self.thought and event.text.isspace()):
                    self._answer(event.text)
                elif not self._fields and self.stop is None:
                    self._wire.delta(
                        self._index, {"content": (self._stops.flush() if self._stops else "") + event.text}
                    )
            elif type(event) is Decision:
                self.decisions.append(event)
            elif type(event) is Outcome:
                self.statuses.setdefault(event.decision.start, event.status)
            elif type(event) is Failure:
                self.failure = event.message
            elif isinstance(event, Waiting):
                self._think(parts)
                return event
        self._think(parts)
        return None

    def _think(self, parts: list[str]) -> None:
        if parts and self.stop is None:
            self._wire.delta(self._index, dict.fromkeys(self._fields or ("content",), "".join(parts)))
        parts.clear()

    def _answer(self, text: str) -> None:
        lead = ""
        if self._before_answer:  # no stop string is looked for in the gap
            words = text.lstrip()
            lead = "" if self._fields and self._trims and self._reading != "answer" else text[: len(text) - len(words)]
            text, self._before_answer = words, not words
        self.answered |= bool(text.strip())
        if text := lead + (self._stops.feed(text) if self._stops else text):
            self._wire.delta(self._index, {"content": text})
