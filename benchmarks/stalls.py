"""The longest that one outsized request keeps the proxy's event loop to itself, before a scripted engine.

It is in CPU seconds of the loop's thread, so other work on the machine hardly counts. Give names to run only those.
"""

import asyncio
import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import aiohttp

sys.path += [str(Path(__file__).parents[1] / name) for name in ("tests", "tests/serve")]
from upstream import Upstream

from surefoot.serve.app import Proxy
from surefoot.serve.settings import Settings
from surefoot.serve.workers import bind

CHAT, MB = "/v1/chat/completions", 1_000_000


def chat(text="How many?", earlier=(), **fields):
    return json.dumps({"model": "toy", "messages": [*earlier, {"role": "user", "content": text}], **fields}).encode()


def spliced(values):
    return chat()[:-1] + b',"more":[' + values + b"0]}"


def long_chat(text):
    return chat(text[:5900], [{"role": "user", "content": text[:5900]}, {"role": "assistant", "content": "19"}] * 8)


TOOL = {"type": "function", "function": {"name": "record", "parameters": {"type": "object"}}}
CASES = {
    "30MB-n32": lambda: (CHAT, chat("word " * 6 * MB, n=32)),
    "30MB-lists": lambda: (CHAT, spliced(b"[]," * 10 * MB)),
    "30MB-escapes": lambda: (CHAT, chat('"' * 15 * MB, surefoot="off")),
    "30MB-ids": lambda: (CHAT, spliced(b"1234567," * 3_750_000)),
    "2MB-prompt": lambda: (CHAT, chat("1 " * MB)),
    "2MB-completion": lambda: (
        "/v1/completions",
        json.dumps({"prompt": "q:1\n" * 400_000, "max_tokens": 500}).encode(),
    ),
    "60KB-n32": lambda: (CHAT, chat("1 " * 30_000, n=32)),
    "messages": lambda: (CHAT, chat(earlier=[{"role": "user", "content": "1"}] * 19_900)),
    "tools": lambda: (CHAT, chat(tools=[TOOL] * 6000)),
    "parts": lambda: (CHAT, chat([1] * 99_000)),
    "replies": lambda: (
        "/v1/messages",
        chat(earlier=[{"role": "assistant", "content": "a" * 70}] * 19_000, max_tokens=500),
    ),
    "chat-prose": lambda: (CHAT, long_chat("She has 4 apples, and buys 6 more. How many are left? " * 200)),
    "chat-signs": lambda: (CHAT, long_chat("$1. a) \\( ? " * 600)),
    "chat-lines": lambda: (CHAT, long_chat("a?\n" * 2000)),
}


async def watched(settings, listener, gaps, done):
    with open(os.devnull, "wb") as log:  # noqa: PTH123
        async with Proxy(settings, listener, log=log.fileno()):
            while not done.is_set():
                before = time.thread_time()
                await asyncio.sleep(0.002)
                gaps.append(time.thread_time() - before)


async def measure(kind, names):
    async with Upstream(kind, window=1 << 24) as upstream, aiohttp.ClientSession() as session:
        upstream.pause = 0.3
        with tempfile.TemporaryDirectory() as folder:
            settings, gaps = Settings(upstream=(upstream.url,), port=0, record=f"{folder}/record"), []
            listener, done = bind(settings), threading.Event()
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            proxy = asyncio.create_task(asyncio.to_thread(asyncio.run, watched(settings, listener, gaps, done)))
            try:
                await (await session.post(url + CHAT, data=chat())).read()
                for name in names:
                    path, data = CASES[name]()
                    # The scripted engine is slow over these, and would hardly be steered on them.
                    upstream.broken = dict.fromkeys((CHAT, "/tokenize", "/apply-template") * (len(data) > 9 * MB), 400)
                    gaps.clear()
                    async with session.post(url + path, data=data) as reply:
                        await reply.read()
                    await asyncio.sleep(0.05)
                    said = " ".join(reply.headers.get(f"X-Surefoot-{each}", "") for each in ("Status", "Reason"))
                    print(f"{kind:10}{name:16}{max(gaps, default=0):6.3f} s  {reply.status} {said}", flush=True)
                    upstream.requests.clear()
            finally:
                done.set()
                await proxy


if __name__ == "__main__":
    for engine in ("vllm", "llama.cpp"):
        asyncio.run(measure(engine, sys.argv[1:] or CASES))
