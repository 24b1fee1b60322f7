"""The tokens of one choice. A leg that is aborted never tells its own, so the engine's tokenizer counts its text."""

import asyncio
import re
from contextlib import suppress

from surefoot.run.reply import Ledger
from surefoot.serve.chunks import Counts
from surefoot.serve.dialects.base import Dialect, Prompt, Written
from surefoot.serve.faults import Broken
from surefoot.serve.transcript import Transcript

_COUNT_SECONDS = 5.0
_WORD = re.compile(r"</?\w+>|<\|\w+\|>|[A-Za-z]{1,9}|\n+|\S")


def guess(text: str) -> int:
    """For engines that can't count. Each digit, sign and character outside ASCII is taken for a token."""
    return len(_WORD.findall(text))


class Tally:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.before = 0
        """Tokens of output that the current leg was given as part of its prompt."""
        self.thinking = 0
        self.resumed: Counts | None = None
        """What the engine told of the last leg, if that was a resume."""
        self._resumes = 0

    async def prompt(self, dialect: Dialect, prompt: Prompt) -> int:
        if prompt.tokens is None and (ids := await dialect.tokenize(prompt.text, start=True)) is not None:
            prompt.tokens = len(ids)
        return guess(prompt.text) if prompt.tokens is None else prompt.tokens

    async def measure(self, dialect: Dialect, written: Written, pieces: int) -> tuple[Written, int]:
        """`written` with its ids, and their number. Without a tokenizer, the current leg counts as `pieces`."""
        ids = await dialect.tokenize(written.opening + written.text)
        if ids is None:
            return written, (self.before or guess(written.opening)) + pieces
        return written._replace(ids=ids), len(ids)

    def resume(self, transcript: Transcript, written: Written, tokens: int) -> None:
        self.thinking = self.thinking + transcript.pieces_of_thought if transcript.answered else tokens
        self.before = tokens
        self.ledger.estimated |= not written.ids
        self._resumes += 1

    async def close(self, dialect: Dialect, prompt: Prompt, transcript: Transcript, counts: Counts) -> int:
        """Complete the ledger from what the last leg told. Returns the tokens of the output."""
        ledger, exact = self.ledger, False
        tokens = self.before + (counts.generated or transcript.pieces)
        ledger.prompt = max(1, counts.prompt - self.before) if counts.prompt else prompt.tokens or guess(prompt.text)
        if counts.prompt and counts.generated:
            exact = True
        else:
            with suppress(Broken, TimeoutError):
                async with asyncio.timeout(_COUNT_SECONDS):
                    ledger.prompt = ledger.prompt if counts.prompt else await self.prompt(dialect, prompt)
                    written, measured = await self.measure(dialect, transcript.written(), transcript.pieces)
                tokens, exact = tokens if counts.generated else measured, bool(written.ids)
        ledger.estimated |= not exact
        ledger.kept = max(0, tokens - ledger.injected)
        self.thinking = min(tokens, self.thinking + transcript.pieces_of_thought)
        if self._resumes:
            self.resumed = counts
            told = self._resumes == 1 and counts.prompt is not None and counts.cached is not None
            ledger.reread = (counts.prompt or 0) - (counts.cached or 0) if told else None
        return tokens
