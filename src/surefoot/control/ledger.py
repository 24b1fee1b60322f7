"""The one way to count a reply's tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from surefoot.control.legs import Delta, Prompt, Written

_WORD = re.compile(r"</?\w+>|<\|\w+\|>|[A-Za-z]{1,9}|\n+|\S")
_SAMPLES, _SAMPLE = 32, 4096
_FIELDS = ("prompt", "kept", "injected", "discarded", "probe", "reread", "estimated")  # as records store them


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
    """Whether some of these are guesses, because the engine can't count tokens."""

    @property
    def total(self) -> int:
        """Everything but the prompt. Savings are in these."""
        return self.kept + self.injected + self.discarded + self.probe

    def as_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS}


def added_up(ledgers: Sequence[Ledger]) -> Ledger:
    """For the choices of one request, which share their prompt."""
    kept, injected, discarded, probe = (sum(getattr(each, name) for each in ledgers) for name in _FIELDS[1:5])
    rereads = [each.reread for each in ledgers if each.reread is not None]
    reread = sum(rereads) if len(rereads) == len(ledgers) else None
    return Ledger(ledgers[0].prompt, kept, injected, discarded, probe, reread, any(each.estimated for each in ledgers))


def guess(text: str) -> int:
    """For engines that can't count. Each digit, sign and character outside ASCII is taken for a token.

    A very long text is sampled, since counting it would hold up the proxy's streams.
    """
    if len(text) <= _SAMPLES * _SAMPLE:
        return len(_WORD.findall(text))
    starts = (len(text) * number // _SAMPLES for number in range(_SAMPLES))
    return sum(guess(text[start : start + _SAMPLE]) for start in starts) * len(text) // (_SAMPLES * _SAMPLE)


def lean_size(prompt: Prompt) -> int:
    """Its tokens, or a guess on the low side, for where too high a one would refuse or flag a good prompt."""
    return len(prompt.ids) if prompt.ids else min(guess(prompt.text), len(prompt.text) // 3)


def missed(figures: Delta) -> int | None:
    """The tokens of a leg's prompt that were not in the cache, if the engine tells."""
    read, cached = figures.prompt_tokens, figures.cached_tokens
    return None if read is None or cached is None else max(0, read - cached)


class Meter:
    """Measures the output over its legs: by the engine's own count, else by its tokenizer, else a token a delta.

    A leg that is aborted never sends its usage, and only some routes have a running count.
    """

    def __init__(self) -> None:
        self.before = 0
        """Tokens of output that the current leg was given as part of its prompt."""
        self.made = 0
        self.counted = True
        self.figures = Delta()
        """What the engine has told of the current leg's prompt."""
        self.unreleased: list[tuple[int, int]] = []
        """The offset and the tokens of each delta that a cut could still take back."""

    def beyond(self, keep: int) -> int:
        """A token that straddles a cut is kept."""
        return sum(tokens for start, tokens in self.unreleased if start >= keep)

    def size(self, written: Written, change: int = 0) -> int:
        """The tokens of `written`, which has `change` more than the output so far."""
        if written.ids and not self.counted:
            return len(written.ids)
        return (self.before or guess(written.opening) * (not self.counted)) + self.made + change

    def restart(self, tokens: int) -> None:
        self.before, self.made, self.counted, self.figures = tokens, 0, True, Delta()
