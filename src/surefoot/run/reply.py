"""What a run produced, and what it cost."""

from dataclasses import dataclass, field
from typing import Literal

from surefoot.control.events import Decision, Outcome


@dataclass(slots=True)
class Ledger:
    """Tokens of one request, over all of its legs."""

    prompt: int = 0
    """The first prompt. A thought that is sent again to resume it is not counted here."""
    kept: int = 0
    injected: int = 0
    discarded: int = 0
    """Received from the engine, but lying beyond a cut."""
    probe: int = 0
    """Written or generated on side branches."""
    reread: int | None = 0
    """Prompt tokens that resumed legs did not find in the cache. None if the engine doesn't say."""
    estimated: bool = False
    """Whether `prompt` and `injected` are guesses, because the engine can't count tokens."""

    @property
    def total(self) -> int:
        """Everything but the prompt. Savings are in these, and limits too, but for the probes."""
        return self.kept + self.injected + self.discarded + self.probe


@dataclass(slots=True)
class Reply:
    model: str
    preset: str | None = None
    """None if unsteered."""
    text: str = ""
    """The raw output, with markers and injected text. Offsets in decisions index it."""
    thinking: str = ""
    answer: str = ""
    finish: Literal["stop", "length", "interrupted"] = "interrupted"
    tokens: Ledger = field(default_factory=Ledger)
    decisions: list[Decision] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    base: "Reply | None" = None
    """The unsteered reply, if a comparison was asked for."""

    @property
    def saved(self) -> int | None:
        """Tokens saved against `base`, with everything counted. None unless both replies finished."""
        if self.base is None or "interrupted" in (self.finish, self.base.finish):
            return None
        return self.base.tokens.total - self.tokens.total


def does_not_think(model: str) -> str:
    return f"{model} answered without thinking, so there is nothing to steer: use a reasoning model, with thinking on."
