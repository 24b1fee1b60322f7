"""A streaming reply, as `solve` shows it to a person."""

from collections.abc import Callable

from surefoot.cli.shared.decisions import mark
from surefoot.cli.shared.terminal import show
from surefoot.control.events import Decision, Event, Outcome, Text
from surefoot.run.reply import Reply

_FINISHES = {"stop": "", "length": " It was cut off at the token limit.", "interrupted": " It did not finish."}


class Screen:
    """The stream as a person sees it: thinking dim, injected text and decisions in colour, the answer plain."""

    def __init__(self, explain: bool, between_lines: Callable[[], None]) -> None:
        self._explain, self._between_lines = explain, between_lines
        self._part = ""
        self._line_open = False
        self._unseen = 0  # characters that the unsteered reply shares with the steered one

    def steered(self, event: Event) -> None:
        if isinstance(event, Text):
            self._text(event)
        elif isinstance(event, Decision):
            self._end_line()
            mark(event, self._explain)
        elif isinstance(event, Outcome) and event.status != "applied":
            why = "the thought was already over" if event.status == "late" else "there was no room to go on"
            show(f"  [not applied] {why}", fg="cyan")

    def start_unsteered(self, steered: Reply) -> None:
        cuts = [outcome.decision.end for outcome in steered.outcomes if outcome.status == "applied"]
        self._unseen = cuts[0] if cuts else len(steered.text)
        if cuts:
            self._heading("== Unsteered, from the first cut ==")
            self._part = ""

    def unsteered(self, event: Event) -> None:
        if isinstance(event, Text):
            text, self._unseen = event.text[self._unseen :], max(0, self._unseen - len(event.text))
            self._text(Text(text, event.part))

    def summarise(self, reply: Reply) -> None:
        self._heading("== Tokens ==")
        for name, shown in (("Steered", reply), ("Unsteered", reply.base)):
            if shown:
                tokens = shown.tokens
                extras = [f"{tokens.injected} injected, {tokens.discarded} discarded"] * bool(tokens.injected)
                extras += [f"{tokens.probe} in probes"] * bool(tokens.probe)
                extra = f" ({', '.join(extras)})" if extras else ""
                about = "about " if tokens.estimated and tokens.injected else ""
                show(f"{name + ':':<11}{about}{tokens.total:,}{extra}.{_FINISHES[shown.finish]}")
        saved = reply.saved
        if saved is not None and not reply.answer and reply.tokens.injected:
            show("The steered reply has no answer, so there is no saving to report.", bold=True)
        elif saved is not None and reply.base and (reply.tokens.injected or reply.tokens.probe):
            share = abs(saved) / max(reply.base.tokens.total, 1)
            show(f"{'Saved:' if saved >= 0 else 'Lost:':<11}{abs(saved):,} ({share:.0%}), in this one run.", bold=True)
        elif saved is not None:
            show(f"{'Saved:':<11}0. Nothing was skipped, so the two replies are the same.", bold=True)

    def _text(self, event: Text) -> None:
        text = event.text
        if event.part != self._part:
            text = text.lstrip()
            if event.part == "markup" or not text:
                return
            self._heading(f"-- {event.part.capitalize()} --")
            self._part = event.part
        if text:
            style = {"fg": "yellow"} if event.injected else {"dim": True} if event.part == "thinking" else {}
            lines, newline, rest = text.rpartition("\n")
            if newline:
                show(lines + newline, end="", **style)
                self._between_lines()
            if rest:
                show(rest, end="", **style)
            self._line_open = not text.endswith("\n")

    def _heading(self, title: str) -> None:
        self._end_line()
        show(f"\n{title}", bold=True)

    def _end_line(self) -> None:
        if self._line_open:
            show("")
        self._line_open = False
