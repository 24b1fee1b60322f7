"""A judge on an OpenAI-compatible endpoint: cached, paced, retried, and held to a spending cap."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic
from typing import Any, Protocol
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from surefoot.control.request import Messages
from surefoot.engines.http import Http
from surefoot.engines.network import is_this_machine, server_root
from surefoot.errors import EngineError, RefusedError, SurefootError, UnansweredError, UnreachableError, is_rejection
from surefoot.jobs.progress import Progress
from surefoot.records.replies import CachedReply, digest
from surefoot.text.splitter import answer_of

PAUSES = (1, 2, 4, 8, 16, 32, 60)
"""Seconds before each new try, unless the server names a longer wait."""
CHARACTERS_A_TOKEN = 3
MAX_COST = 10.0
ASSUMED_PRICE = (5.0, 25.0)
"""For the cap on a judge that may be paid for, and whose price was not given."""
_LONGEST_WAIT = 600
_TEMPLATE_TOKENS = 512  # that a server may add to a request
_MOST_USELESS = 24  # new replies in a row
_DECLINES = re.compile(r"\W*(?:(?:i'm |i am )?(?:sorry|unable|not able)|i (?:can't|cannot|won't|must decline|apologi))")
_TOO_LONG = re.compile(r"too (?:large|long|high|many)|context|exceed|at most|less than|maximum")


@dataclass(frozen=True, kw_only=True)
class JudgeSettings:
    url: str
    model: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    """More fields for each request."""
    window: int = 12_000
    """Characters of a thought that are searched for onsets at once."""
    by_step: bool = True
    """Whether it is given the two tasks on steps."""
    reply_tokens: int = 4096
    concurrency: int = 8
    per_minute: float | None = None
    price: tuple[float, float] | None = None
    """Of a million tokens read, and of a million written."""
    max_cost: float = MAX_COST

    @property
    def key(self) -> str | None:
        parts = server_root(self.url)
        openai = parts and (parts.scheme, parts.hostname) == ("https", "api.openai.com")
        return os.environ.get("SUREFOOT_JUDGE_KEY") or (os.environ.get("OPENAI_API_KEY") if openai else None)

    @cached_property
    def rates(self) -> tuple[float, float]:
        """With no price, only a judge on this machine that needs no key is taken to be free."""
        parts = server_root(self.url)
        free = parts and is_this_machine(parts) and not (self.key or parts.username)
        return self.price or ((0.0, 0.0) if free else ASSUMED_PRICE)

    @property
    def assumption(self) -> str:
        """What follows a cost in a message."""
        return "" if self.price else " at an assumed price of {:g},{:g}".format(*self.rates)

    def cost(self, read: float, written: float) -> float:
        return (read * self.rates[0] + written * self.rates[1]) / 1e6


class OverCapError(SurefootError):
    """Its words hold nothing that the judge was asked or said."""


class Replies(Protocol):
    @property
    def replies(self) -> dict[str, CachedReply]: ...

    def add_reply(self, reply: CachedReply) -> CachedReply: ...

    def every_reply(self) -> Iterator[CachedReply]: ...


class Judge:
    """With no store, it keeps nothing of what it was asked."""

    def __init__(
        self, settings: JudgeSettings, http: Http, root: str, model: str, store: Replies | None, progress: Progress
    ) -> None:
        self.settings, self.model = settings, model
        self._http, self._root, self._store, self._progress = http, root, store, progress
        self._room = asyncio.Semaphore(settings.concurrency)
        self._asking = WeakValueDictionary[str, asyncio.Lock]()
        self._asked: set[str] = set()  # in this run
        self._useless = 0
        # No two servers take the same. `max_tokens` is first, since some ignore the newer name and would never stop.
        self._forms = [
            {limit: settings.reply_tokens, **greedy}
            for limit in ("max_tokens", "max_completion_tokens")
            for greedy in ({"temperature": 0}, {})
        ]
        self._reached = False
        self._not_before = 0.0
        self._fault: SurefootError | None = None
        self._stopped = asyncio.Event()
        paid = [(reply.read, reply.written) for reply in store.every_reply() if reply.paid] if store else []
        self.spent = sum(self.settings.cost(*tokens) for tokens in paid)
        """On this folder, by earlier runs too."""
        self._reserved: list[float] = []
        self._settled = asyncio.Event()

    async def ask(self, messages: Messages, parses: Callable[[str], object] = bool) -> str:
        """What follows the judge's own thinking. A reply that is of no use is asked for again in the next run.

        Raises UnansweredError if the reply is empty, cut short or a refusal.
        """
        key = digest("judge", self.model, self.settings.extra, messages)

        def useful(reply: CachedReply) -> bool:
            return bool(reply.text and not reply.cut_at and parses(reply.text))

        async with self._asking.setdefault(key, asyncio.Lock()):
            reply = earlier = self._store.replies.get(key) if self._store else None
            if reply is None or not (key in self._asked or useful(reply)):
                async with self._room:
                    reply = await self._fetch(key, messages)
                    if self._store:
                        self._asked.add(key)
                    # Those that failed before don't count, or a few that always do would stop every run at its start.
                    self._useless = 0 if useful(reply) else self._useless + (earlier is None)
                    if self._useless >= _MOST_USELESS:
                        last = _lack(reply) or f"The judge replied {reply.text[:80]!r}."
                        self._stop(SurefootError(f"{_MOST_USELESS} replies in a row were of no use. {last}"))
        if not useful(reply) and (lack := _lack(reply)):
            raise UnansweredError(lack)
        return reply.text

    def resume(self) -> None:
        """After a fault, for a caller that outlives it. The spending cap still holds."""
        self._fault, self._useless = None, 0
        self._stopped.clear()

    def _stop(self, fault: SurefootError) -> None:
        """After this, nothing more is sent."""
        self._fault = self._fault or fault
        self._stopped.set()

    async def _fetch(self, key: str, messages: Messages) -> CachedReply:
        pauses = iter(PAUSES)
        while True:
            try:
                return await self._in_any_form(key, messages)
            except SurefootError as error:
                if is_rejection(error):
                    raise
                if self._fault or not self._may_pass(error) or not (pause := next(pauses, 0)):
                    self._stop(error)
                    raise
                wait = min(max(pause, getattr(error, "retry_after", 0)), _LONGEST_WAIT)
                if monotonic() >= self._not_before:
                    self._progress.say(f"{error} Trying again in {wait:g} s.")
                self._not_before = max(self._not_before, monotonic() + wait)

    def _may_pass(self, error: SurefootError) -> bool:
        if not isinstance(error, EngineError) or error.lasting:
            return False
        if isinstance(error, RefusedError):
            return error.status >= 500 or error.status in (408, 409, 429)
        return self._reached  # or else its address is wrong

    async def _in_any_form(self, key: str, messages: Messages) -> CachedReply:
        """Until a form of request has been taken, a rejection is met with the next, whatever its wording."""
        forms, rejections = list(self._forms), []
        while forms:
            form = forms.pop(0)
            try:
                reply = await self._send(key, messages, form)
            except RefusedError as error:
                if not is_rejection(error):
                    raise
                said = str(error).lower()
                if _TOO_LONG.search(said):  # the limit's other name might only lift it
                    forms = [each for each in forms if ("max_tokens" in each) == ("max_tokens" in form)]
                blamed = {name for name in form if name in said}
                forms.sort(key=lambda each: len(blamed & each.keys()))
                rejections.append((len(blamed), error))
            else:
                self._forms = [form]
                return reply
        raise min(rejections, key=lambda each: each[0])[1]

    async def _send(self, key: str, messages: Messages, form: dict[str, int]) -> CachedReply:
        body = form | self.settings.extra | {"model": self.model, "messages": messages}
        most = CachedReply(key, "", _most_read(messages), self.settings.reply_tokens, paid=True)
        async with self._reserving(self.settings.cost(most.read, most.written)):
            try:
                reply = self._read(await self._http.call(f"{self._root}/chat/completions", body), most)
            except EngineError as error:
                self._reached |= not isinstance(error, UnreachableError)
                if not (error.lasting or isinstance(error, RefusedError | UnreachableError)):
                    self._pay(most)  # its reply was lost on the way, and may be billed all the same
                raise
            self._reached = True
            self._progress.count(reply.written)
            return self._pay(reply)

    def _pay(self, reply: CachedReply) -> CachedReply:
        self.spent += self.settings.cost(reply.read, reply.written)
        return self._store.add_reply(reply) if self._store else reply

    def _read(self, data: Any, most: CachedReply) -> CachedReply:
        with self._http.expecting("a chat completion"):
            choice, usage = data["choices"][0], data.get("usage") or {}
            message, finish = choice.get("message") or {}, choice.get("finish_reason")
            refused = message.get("refusal") or finish in ("content_filter", "refusal")
            text = answer_of("" if refused else message.get("content") or "").strip().encode(errors="replace").decode()
            # With no count, the cap must assume the most.
            read = usage.get("prompt_tokens") or most.read
            # Some servers count a judge's thinking in the total only.
            written = max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - read) or most.written
            cut_at = self.settings.reply_tokens if finish == "length" else None
            return CachedReply(most.key, text, int(read), int(written), cut_at, paid=True)

    @asynccontextmanager
    async def _reserving(self, most: float) -> AsyncIterator[None]:
        """Set aside the most that a request can cost, and wait for its turn."""
        while not self._fault and self.spent + sum(self._reserved) + most > self.settings.max_cost:
            if self._reserved:
                self._settled.clear()
                await self._settled.wait()
            else:
                self._stop(self._over_cap())
        self._reserved.append(most)
        try:
            await self._pace()
            if self._fault:
                raise self._fault
            yield
        finally:
            self._reserved.remove(most)
            self._settled.set()

    def _over_cap(self) -> SurefootError:
        advice = "raise --max-cost" if self.settings.price else "give --price (0,0 if it is free) and --max-cost"
        return OverCapError(
            f"The judge has cost {self.spent:,.4f}{self.settings.assumption}, and one more request could pass "
            f"the cap of {self.settings.max_cost:g}. What is done is kept: {advice} to go on."
        )

    async def _pace(self) -> None:
        while not self._fault and (wait := self._not_before - monotonic()) > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopped.wait(), wait)
        if self.settings.per_minute:
            self._not_before = monotonic() + 60 / self.settings.per_minute


def _lack(reply: CachedReply) -> str | None:
    """Why a reply is no answer at all."""
    if reply.cut_at:
        return f"The judge's reply was cut at {reply.cut_at:,} tokens: raise --reply-tokens."
    if not reply.text:
        return "The judge's reply was empty, or it refused."
    declines = _DECLINES.match(reply.text.lower().replace("’", "'"))
    return f"The judge refused: {reply.text[:80]!r}." if declines else None


def _most_read(messages: Messages) -> int:
    """No token is shorter than a byte."""
    return sum(len(each["content"].encode()) for each in messages) + _TEMPLATE_TOKENS


@asynccontextmanager
async def open_judge(settings: JudgeSettings, store: Replies | None, progress: Progress) -> AsyncIterator[Judge]:
    """The URL is a base as OpenAI's client takes it, or a bare server's address."""
    if server_root(settings.url) is None:
        raise SurefootError("The judge must be a URL, such as https://api.openai.com/v1.")
    given = urlsplit(settings.url if "://" in settings.url else f"//{settings.url}").path.rstrip("/")
    root = "/v1" if given.endswith("/v1") or not given else ""
    http = Http(settings.url, settings.key, role="judge", key_name="SUREFOOT_JUDGE_KEY")
    try:
        model = settings.model
        if not model:
            with http.expecting("a list of models"):
                served = [str(each["id"]) for each in (await http.find(f"{root}/models") or {"data": []})["data"]]
            if len(served) != 1:
                raise SurefootError(f"The judge at {http.name} lists {len(served)} models: give --judge-model.")
            model = served[0]
        yield Judge(settings, http, root, model, store, progress)
    finally:
        await http.close()
