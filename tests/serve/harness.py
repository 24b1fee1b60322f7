"""A proxy in this process, and a client that reads its replies strictly."""

import asyncio
import json
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import blocks
from openai import AsyncOpenAI

from surefoot.serve.app import Proxy
from surefoot.serve.settings import Settings
from surefoot.serve.workers import bind

CHAT = "/v1/chat/completions"
TRANSLATED = (blocks.MESSAGES, blocks.RESPONSES)
THOUGHT_FIELDS = ("reasoning", "reasoning_content", "thinking")


@dataclass
class Got:
    status: int
    headers: dict
    data: bytes = b""
    cut_off: bool = False
    chunks: list = field(default_factory=list)
    texts: dict = field(default_factory=lambda: defaultdict(lambda: defaultdict(str)))
    finishes: list = field(default_factory=list)
    usages: list = field(default_factory=list)
    errors: list = field(default_factory=list)
    reports: list = field(default_factory=list)
    done: int = 0
    calls: list = field(default_factory=list)
    whole: dict | None = None

    def read(self):
        streamed = self.headers.get("Content-Type", "").startswith(("text/event-stream", "application/x-ndjson"))
        for line in self.data.split(b"\n") if streamed else [self.data]:
            line = line.removeprefix(b"data: ")
            if line == b"[DONE]":
                self.done += 1
            elif line[:1] == b"{":
                assert not self.done and not self.errors, "something came after the ending"
                self._take(json.loads(line))
        return self

    def _take(self, chunk):
        self.chunks.append(chunk)
        for name, found in (("error", self.errors), ("usage", self.usages), ("surefoot", self.reports)):
            found += [chunk[name]] if chunk.get(name) else []
        if "eval_count" in chunk:
            self.usages.append({"prompt_tokens": chunk["prompt_eval_count"], "completion_tokens": chunk["eval_count"]})
        for choice in chunk.get("choices", [chunk]):
            bare = {"content": choice.get("text") or choice.get("response"), "thinking": choice.get("thinking")}
            delta = choice.get("delta") or choice.get("message") or bare
            for name in ("content", *THOUGHT_FIELDS):
                if delta.get(name):
                    self.texts[choice.get("index", 0)][name] += delta[name]
            self.finishes += filter(None, [choice.get("finish_reason"), choice.get("done_reason")])

    @property
    def thought(self):
        return next((self.texts[0][name] for name in THOUGHT_FIELDS if self.texts[0].get(name)), "")

    @property
    def content(self):
        return self.texts[0].get("content", "")

    @property
    def report(self):
        (report,) = self.reports
        return report

    @property
    def said(self):
        return self.headers["X-Surefoot-Status"], self.headers.get("X-Surefoot-Reason")


class Caller:
    def __init__(self, url, session, model="toy"):
        self.url, self.session, self.model = url, session, model
        self.proxy = self.log_file = None

    def openai(self, key="none"):
        return AsyncOpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def body(self, question="How many?", path=CHAT, **fields):
        if path in TRANSLATED:
            return {"model": self.model, **blocks.body_for(path, question), **fields}
        fields = {"prompt": question} | fields if path == "/api/generate" else fields
        messages = {} if "prompt" in fields else {"messages": [{"role": "user", "content": question}]}
        usage = {"stream_options": {"include_usage": True}} if fields.get("stream") and "/api/" not in path else {}
        return {"model": self.model, **messages, **usage, **fields}

    async def ask(self, question="How many?", path=CHAT, headers=None, **fields):
        return await self.send(path, json=self.body(question, path, **fields), headers=headers)

    async def send(self, path, method="POST", **options):
        async with self.session.request(method, self.url + path, **options) as response:
            got = Got(response.status, response.headers)
            try:
                async for data in response.content.iter_any():
                    got.data += data
            except aiohttp.ClientError:
                got.cut_off = True
        ours = path in TRANSLATED and got.said[0] not in ("forwarded", "shadow")
        return blocks.read(got, path) if ours else got.read()

    async def get(self, path, **options):
        return await self.send(path, "GET", **options)

    async def shown(self, route="overview", when=bool, **options):
        """What one of the proxy's own routes gives, once every worker has written what `when` waits for."""
        async with asyncio.timeout(10):
            while not when(told := json.loads((await self.get(f"/surefoot/{route}", **options)).data)):
                await asyncio.sleep(0.03)
        return told

    async def logged(self, event="request", count=1):
        def lines():
            return [line for line in map(json.loads, self.log_file.read_text().splitlines()) if line["event"] == event]

        await until(lambda: len(lines()) >= count)
        return lines()


async def until(condition, seconds=10):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


def session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))


@asynccontextmanager
async def serving(*upstreams, model="toy", idle=True, **options):
    """Each upstream is a URL, or a scripted one to start. On the way out, nothing may be left running."""
    async with AsyncExitStack() as stack:
        scripted = [await stack.enter_async_context(each) for each in upstreams if not isinstance(each, str)]
        log_file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "log"
        settings = Settings(upstream=tuple(getattr(each, "url", each) for each in upstreams), port=0, **options)
        listener = stack.enter_context(bind(settings))
        caller = Caller(
            f"http://127.0.0.1:{listener.getsockname()[1]}", await stack.enter_async_context(session()), model
        )
        log = stack.enter_context(log_file.open("ab"))
        caller.proxy, caller.log_file = Proxy(settings, listener, log=log.fileno()), log_file
        async with caller.proxy:
            yield caller
            replicas = caller.proxy.fleet.replicas if idle else []
            await until(lambda: not any(each.open for each in scripted) and not (idle and _busy()))
            await until(lambda: not any(replica.load or replica.http.exchanges for replica in replicas))
        assert [text for each in scripted for text in each.unfaithful] == []
        assert '"event": "bug"' not in log_file.read_text(), log_file.read_text()


def _busy():
    files = (frame.f_code.co_filename for task in asyncio.all_tasks() for frame in _frames(task.get_coro()))
    return any(Path(file).name in ("dispatch.py", "driver.py") for file in files)


def _frames(coroutine):
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
