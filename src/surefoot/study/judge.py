"""A judge on an OpenAI-compatible endpoint: cached, paced, retried, and held to a spending cap."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from surefoot.engines.base import Messages
from surefoot.engines.http import Http, server_root
from surefoot.errors import EngineError, RefusedError, SurefootError, is_rejection
from surefoot.evaluate.progress import Progress
from surefoot.grading.grader import answer_of
from surefoot.study.store import Reply, Store, digest

PAUSES = (1, 2, 4, 8, 16, 32, 60)
"""Seconds before each new try, unless the server names a longer wait."""
CHARACTERS_A_TOKEN = 3
_LONGEST_WAIT = 600
_TEMPLATE_TOKENS = 512  # that a server may add to a request
_OPTIONAL = ("temperature", "max_tokens", "max_completion_tokens")  # no two servers take the same ones


@dataclass(frozen=True, kw_only=True)
class Terms:
    url: str
    model: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    """More fields for each request."""
    reply_tokens: int = 4096
    concurrency: int = 8
    per_minute: float | None = None
    price: tuple[float, float] | None = None
    """Of a million tokens read, and of a million written."""
    max_cost: float | None = None

    def cost(self, read: float, written: float) -> float:
        return (read * self.price[0] + written * self.price[1]) / 1e6 if self.price else 0.0


class Judge:
    def __init__(self, terms: Terms, http: Http, root: str, model: str, store: Store, progress: Progress) -> None:
        self.terms, self.model = terms, model
        self._http, self._root, self._store, self._progress = http, root, store, progress
        self._room = asyncio.Semaphore(terms.concurrency)
        self._asking = WeakValueDictionary[str, asyncio.Lock]()
        self._refused: set[str] = set()
        self._not_before = 0.0
        self._fault: SurefootError | None = None
        paid = [(reply.read, reply.written) for reply in store.every_reply() if reply.paid]
        self.spent = sum(terms.cost(*tokens) for tokens in paid)
        """On this folder, by earlier runs too."""
        self._reserved: list[float] = []
        self._settled = asyncio.Event()

    async def ask(self, messages: Messages) -> str | None:
        """What follows the judge's own thinking. None if its reply was cut short."""
        key = digest("judge", self.model, self.terms.extra, messages)
        async with self._asking.setdefault(key, asyncio.Lock()):
            reply = self._store.replies.get(key)
            if reply is None or (reply.cut_at or self.terms.reply_tokens) < self.terms.reply_tokens:
                async with self._room, self._paying(messages):
                    reply = await self._fetch(key, messages)
                    self.spent += self.terms.cost(reply.read, reply.written)
                    self._progress.count(reply.written)
                    self._store.add_reply(reply)
        return None if reply.cut_at else reply.text

    @asynccontextmanager
    async def _paying(self, messages: Messages) -> AsyncIterator[None]:
        """Set aside the most that a request can cost. After a fault, nothing more is sent."""
        cap = self.terms.max_cost
        most = self.terms.cost(_most_read(messages), self.terms.reply_tokens)
        while not self._fault and cap is not None and self.spent + sum(self._reserved) + most > cap:
            if self._reserved:
                self._settled.clear()
                await self._settled.wait()
            else:
                self._fault = SurefootError(
                    f"The judge has cost {self.spent:,.4f}, and one more request could pass the cap of "
                    f"{cap:g}. What is done is kept: raise --max-cost to go on."
                )
        if self._fault:
            raise self._fault
        self._reserved.append(most)
        try:
            yield
        except SurefootError as error:
            self._fault = self._fault if is_rejection(error) else error
            raise
        finally:
            self._reserved.remove(most)
            self._settled.set()

    async def _fetch(self, key: str, messages: Messages) -> Reply:
        limit = self.terms.reply_tokens
        wanted = dict(zip(_OPTIONAL, (0, limit, limit), strict=True))
        data, pauses = None, iter(PAUSES)
        while data is None:
            await self._pace()
            optional = {name: value for name, value in wanted.items() if name not in self._refused}
            body = optional | self.terms.extra | {"model": self.model, "messages": messages}
            try:
                data = await self._http.call(f"{self._root}/chat/completions", body) or {}
            except EngineError as error:
                status = error.status if isinstance(error, RefusedError) else None
                if is_rejection(error):
                    self._refuse(optional, error)
                elif (status and status < 500 and status not in (408, 409, 429)) or not (pause := next(pauses, 0)):
                    raise
                else:
                    wait = min(max(pause, getattr(error, "retry_after", 0)), _LONGEST_WAIT)
                    if monotonic() >= self._not_before:
                        self._progress.say(f"{error} Trying again in {wait:g} s.")
                    self._not_before = max(self._not_before, monotonic() + wait)
        with self._http.expecting("a chat completion"):
            choice, usage = data["choices"][0], data.get("usage") or {}
            text, cut = (choice.get("message") or {}).get("content") or "", choice.get("finish_reason") == "length"
            # With no count, the cap must assume the most.
            read = usage.get("prompt_tokens") or _most_read(messages)
            # Some servers count a judge's thinking in the total only.
            written = max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - read) or limit
            text = answer_of(text).strip().encode(errors="replace").decode()
            return Reply(key, text, int(read), int(written), limit if cut else None, paid=True)

    def _refuse(self, sent: dict[str, Any], error: EngineError) -> None:
        """Stop sending the parameter that an error names first, but never the last limit on a reply's length."""
        message = str(error).lower()
        named = sorted((name for name in sent if name in message), key=message.index)
        unknown = any(word in message for word in ("support", "unknown", "unrecogni", "permit", "both", "allowed"))
        if not (named and unknown and sent.keys() - {"temperature", named[0]}):
            raise error
        self._refused.add(named[0])

    async def _pace(self) -> None:
        while (wait := self._not_before - monotonic()) > 0:
            await asyncio.sleep(wait)
        if self.terms.per_minute:
            self._not_before = monotonic() + 60 / self.terms.per_minute


def _most_read(messages: Messages) -> int:
    """No token is shorter than a byte."""
    return sum(len(each["content"].encode()) for each in messages) + _TEMPLATE_TOKENS


@asynccontextmanager
async def open_judge(terms: Terms, store: Store, progress: Progress) -> AsyncIterator[Judge]:
    async with _connected(terms) as (http, root, model):
        yield Judge(terms, http, root, model, store, progress)


async def check_judge(terms: Terms) -> None:
    """That it can be reached and takes the key, before hours go into the traces that it is to judge."""
    async with _connected(terms) as (http, root, _):
        await http.find(f"{root}/models")


@asynccontextmanager
async def _connected(terms: Terms) -> AsyncIterator[tuple[Http, str, str]]:
    """The URL is a base as OpenAI's client takes it, or a bare server's address."""
    parts = server_root(terms.url)
    if parts is None:
        raise SurefootError("The judge must be a URL, such as https://api.openai.com/v1.")
    key = os.environ.get("SUREFOOT_JUDGE_KEY")
    if not key and (parts.scheme, parts.hostname) == ("https", "api.openai.com"):
        key = os.environ.get("OPENAI_API_KEY")
    given = urlsplit(terms.url if "://" in terms.url else f"//{terms.url}").path.rstrip("/")
    root = "/v1" if given.endswith("/v1") or not given else ""
    http = Http(terms.url, key, role="judge", key_name="SUREFOOT_JUDGE_KEY")
    try:
        model = terms.model
        if not model:
            with http.expecting("a list of models"):
                served = [str(each["id"]) for each in (await http.find(f"{root}/models") or {"data": []})["data"]]
            if len(served) != 1:
                raise SurefootError(f"The judge at {http.name} lists {len(served)} models: give --judge-model.")
            model = served[0]
        yield http, root, model
    finally:
        await http.close()
