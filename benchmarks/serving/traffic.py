"""A scripted vLLM or Ollama that plays SmolLM3's recorded tokens, and its clients, on one clock and with little CPU."""

import asyncio
import itertools
import json
import re
import secrets
from bisect import bisect_left
from collections import Counter, deque
from pathlib import Path
from time import perf_counter

import msgspec

TRACES = Path(__file__).parents[1] / "data" / "smollm3-tokens.jsonl"
TURN = "<|im_start|>assistant\n"
KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM does not start without one
ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
ROUTES["generate"] = "/api/generate"
_OLLAMAS = ("generate", "raw")
_LAST = {"messages": b"message_stop", "responses": b"response.completed"}
_ENDS = (b"data: [DONE]", b"event: response.incomplete", *(b"event: " + name for name in _LAST.values()))
PHASES = 16  # streams are spread over the interval between two tokens
_TOKEN = re.compile(r"</?think>|<\|\w+\|>| ?[A-Za-z]+| ?\S|\s")
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_encode = msgspec.json.encode


def visible(text):
    return len("".join(text.replace("<think>", "").replace("</think>", "").split()))


def _event(choices, chat, **more):
    kind = "chat.completion.chunk" if chat else "text_completion"
    chunk = {"id": "chatcmpl-8c53d1f7e909f137", "object": kind, "created": 1798209962, "model": "m", "choices": choices}
    return b"data: %b\n\n" % _encode(chunk | more)


def _own_event(route, text, field):
    """As an engine's own route for that API would send it."""
    if route == "messages":
        name = "thinking" if field == "reasoning" else "text"
        event = {"type": "content_block_delta", "index": 0, "delta": {"type": f"{name}_delta", name: text}}
    else:
        place = {"item_id": "8c53d1f7e909f137", "output_index": 0, "content_index": 0, "sequence_number": 123}
        event = {"type": f"response.{field.replace('content', 'output')}_text.delta", "delta": text, **place}
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _encode(event))


def _line(**fields):
    return b"%b\n" % _encode({"model": "m", "created_at": "2026-12-25T14:46:02.123456789Z", "done": False} | fields)


def _words(event):
    """Of an event of any route."""
    if "done" in event:
        return event.get("thinking") or event["response"]
    delta = event["choices"][0]["delta"] if event.get("choices") else event.get("delta", "")
    if isinstance(delta, str):
        return delta
    return next(filter(None, map(delta.get, ("reasoning", "reasoning_content", "content", "thinking", "text"))), "")


def _framed(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def _choice(chat, text, field="content", finish=None):
    said = {"delta": {field: text}} if chat else {"text": text}
    return [{"index": 0, **said, "logprobs": None, "finish_reason": finish, "token_ids": None}]


class Trace:
    def __init__(self, row, lump):
        self.finish, self.chunks = row["finish"], {each: [] for each in (True, False, *_LAST, *_OLLAMAS)}
        field, pieces = "reasoning", []
        for marker, run in itertools.groupby((text for text, _ in row["pieces"] if text), lambda t: "think>" in t):
            run = list(run)
            pieces += run if marker else ["".join(run[at : at + lump]) for at in range(0, len(run), lump)]
        self.text = "".join(pieces)
        self.seen = list(itertools.accumulate(map(visible, pieces)))
        self.answer = pieces.index("</think>") + 1 if "</think>" in pieces else len(pieces)
        for text in pieces:
            field = "content" if text == "</think>" else field
            for chat in (True, False):
                data = b"" if chat and "think>" in text else _framed(_event(_choice(chat, text, field), chat))
                self.chunks[chat].append((data, visible(text)))
            for route in _LAST:
                data = b"" if "think>" in text else _framed(_own_event(route, text, field))
                self.chunks[route].append((data, visible(text)))
            parsed = _line(response="", thinking=text) if field == "reasoning" else _line(response=text)
            self.chunks["generate"].append((b"" if "think>" in text else _framed(parsed), visible(text)))
            self.chunks["raw"].append((_framed(_line(response=text)), visible(text)))

    def after(self, written):
        """The chunk that goes on from it."""
        thought, ended, answer = written.partition("</think>")
        if ended:
            return max(self.answer, bisect_left(self.seen, self.seen[self.answer - 1] + visible(answer)) + 1)
        kept = thought.rpartition(" This result does not")[0] or thought  # with no signal, it follows a probe
        return bisect_left(self.seen, visible(kept)) + bool(written)


class Traffic:
    """After a signal a trace goes on as recorded, and after an ending it jumps to its answer. Probes are sure."""

    def __init__(self, rate, lump=1, route="chat"):
        self.route, self.lump = route, lump
        self.traces = [Trace(json.loads(line), lump) for line in TRACES.read_text("utf-8").splitlines()]
        self.rate, self.phases = rate, [set() for _ in range(PHASES)]
        self.numbers, self.words, self.counter = {}, [], itertools.count()
        self.timelines = {}  # by request: when each token with something visible in it was sent
        self.resumes = self.finished = self.failed = 0
        self.delays, self.replicas, self.causes = [], {}, Counter()
        self.check = None  # is given a whole reply's trace and text, and tells whether they agree

    async def __aenter__(self):
        self.port = await self.add_replica()
        self.clock = asyncio.create_task(self._tick())
        return self

    async def __aexit__(self, *_):
        self.clock.cancel()
        for server, _ in self.replicas.values():
            server.close()

    async def add_replica(self):
        loop, connections = asyncio.get_running_loop(), set()
        server = await loop.create_server(lambda: _Engine(self, connections), "127.0.0.1", 0, backlog=4096)
        self.replicas[port := server.sockets[0].getsockname()[1]] = server, connections
        return port

    def kill(self, port):
        """Returns how many streams were broken off."""
        server, connections = self.replicas.pop(port)
        server.close()
        for each in connections:
            each.transport.abort()
        return sum(each in each.phase for each in connections)

    async def _tick(self):
        due = perf_counter()
        for phase in itertools.cycle(self.phases):
            due = max(due + 1 / self.rate / PHASES, perf_counter() - 0.05)
            await asyncio.sleep(max(0, due - perf_counter()))
            for leg in list(phase):
                leg.step()

    def ids(self, text):
        words = _TOKEN.findall(text)
        for word in set(words) - self.numbers.keys():
            self.numbers[word] = len(self.words)
            self.words.append(word)
        return [self.numbers[word] for word in words]

    async def ask(self, port, leave_after=None):
        number, loop = next(self.counter), asyncio.get_running_loop()
        messages = [{"role": "user", "content": f"What is #{number}?"}]
        body = {
            "chat": {"messages": messages, "stream_options": {"include_usage": True}},
            "messages": {"messages": messages, "max_tokens": 30_000},
            "responses": {"input": messages, "store": False},
            "generate": {"prompt": messages[0]["content"]},
        }[self.route]
        self.timelines[number] = timeline = deque()
        client = _Client(self, _encode(body | {"model": "m", "stream": True}), timeline, leave_after)
        transport, _ = await loop.create_connection(lambda: client, "127.0.0.1", port)
        try:
            whole = await client.over
            self.finished += 1
            trace = self.traces[number % len(self.traces)]
            if not whole or (self.check and not self.check(trace, "".join(client.words))):
                self.failed += 1
                self.causes["wrong text" if whole else client.cause] += 1
        finally:
            transport.abort()
            del self.timelines[number]


class _Engine(asyncio.Protocol):
    def __init__(self, traffic, connections):
        self.connections = connections
        self.traffic, self.data, self.phase, self.paused = traffic, b"", set(), False

    def connection_made(self, transport):
        self.transport = transport
        self.connections.add(self)

    def connection_lost(self, _):
        self.connections.discard(self)
        self.phase.discard(self)

    def pause_writing(self):
        self.paused = True

    def resume_writing(self):
        self.paused = False

    def data_received(self, data):
        self.data += data
        head, found, body = self.data.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if found and len(body) >= int(length[1] if length else 0):
            self.data = b""
            self._answer(head.split()[1].decode(), msgspec.json.decode(body or b"{}"))

    def _answer(self, path, body):
        traffic = self.traffic
        if traffic.route == "generate":
            self._answer_as_ollama(path, body)
            return
        if messages := body.get("messages") or body.get("input"):
            prompt = f"<|im_start|>user\n{messages[0]['content']}<|im_end|>\n{TURN}"
        else:
            prompt = body.get("prompt", body.get("tokens", ""))
            prompt = prompt if isinstance(prompt, str) else "".join([traffic.words[number] for number in prompt])
        if (route := path.removeprefix("/v1/")) in _LAST:
            self._begin(prompt, route, None)
            return
        if path.endswith("completions") and prompt.endswith("\\boxed{") and "logprobs" in body:  # or it is a resume
            (sure,) = _choice(False, "7}\n</think>")
            data = _event([sure | {"logprobs": {"token_logprobs": [0.0, 0.0]}}], False) + b"data: [DONE]\n\n"
            self.transport.write(_HEAD + _framed(data) + b"0\r\n\r\n")
            return
        if path.endswith("completions") and "min_tokens" not in body:  # which asks for a limit, and there is none
            self._begin(prompt, "messages" in body, body.get("max_tokens"))
            return
        reply = {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 32768}]}
        self._send({"tokens": traffic.ids(prompt)} if path == "/tokenize" else reply | {"prompt": prompt})

    def _answer_as_ollama(self, path, body):
        prompt, done = body.get("prompt", ""), {"done": True, "done_reason": "length"}
        prompt = prompt if body.get("raw") else f"<|im_start|>user\n{prompt}<|im_end|>\n{TURN}"
        if path != "/api/generate":
            self._send({"data": [{"id": "m"}], "models": [{"name": "m", "digest": "m", "context_length": 32768}]})
        elif body.get("stream") is False:
            self._send(done | {"_debug_info": {"rendered_template": prompt}, "context": self.traffic.ids(prompt)})
        elif prompt.endswith("\\boxed{"):
            data = _line(response="7}\n</think>", logprobs=[{"logprob": 0.0}] * 2) + _line(response="", **done)
            self.transport.write(_HEAD + _framed(data) + b"0\r\n\r\n")
        else:
            self._begin(prompt, "raw" if body.get("raw") else "generate", body.get("options", {}).get("num_predict"))

    def _send(self, reply):
        self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(data := _encode(reply)), data))

    def _begin(self, prompt, chat, limit):
        traffic, number = self.traffic, int(re.search(r"#(\d+)", prompt)[1])
        written = prompt.partition(TURN)[2]
        self.trace = trace = traffic.traces[number % len(traffic.traces)]
        self.chat, self.seen, self.read, self.made = chat, visible(written), len(written) // 4 + 9, 0
        self.rest = iter(trace.chunks[chat][trace.after(written) :][: limit and 1 + -(-(limit - 1) // traffic.lump)])
        self.timeline = traffic.timelines.get(number, deque()) if limit != 8 else deque()  # 8 is a probe
        if written:
            traffic.resumes += 1
            for leg in [leg for leg in traffic.phases[number % PHASES] if leg.timeline is self.timeline]:
                leg.timeline = deque()
            self.timeline.clear()
        greeting = _framed(_event(_choice(chat, "assistant", "role"), chat)) if chat is True else b""
        self.transport.write(_HEAD + greeting)
        self.phase = traffic.phases[number % PHASES]
        self.phase.add(self)

    def step(self):
        if self.paused:
            return
        if chunk := next(self.rest, None):
            self.made += 1
            if chunk[1]:
                self.timeline.append((self.seen + 1, perf_counter()))
                self.seen += chunk[1]
            self.transport.write(chunk[0])
            return
        usage = {"prompt_tokens": self.read, "completion_tokens": self.made, "total_tokens": self.read + self.made}
        last = _event(_choice(self.chat, "", finish=self.trace.finish), self.chat) + _event([], self.chat, usage=usage)
        last = b"event: %b\ndata: {}\n\n" % _LAST[self.chat] if self.chat in _LAST else last + b"data: [DONE]\n\n"
        if self.chat in _OLLAMAS:
            figures = {"prompt_eval_count": self.read, "eval_count": self.made}
            last = _line(response="", done=True, done_reason=self.trace.finish, **figures)
        self.transport.write(_framed(last) + b"0\r\n\r\n")
        self.phase.discard(self)


class _Client(asyncio.Protocol):
    def __init__(self, traffic, body, timeline, leave_after):
        self.traffic, self.body, self.timeline, self.leave_after = traffic, body, timeline, leave_after
        self.over = asyncio.get_running_loop().create_future()
        self.data, self.seen, self.words, self.cause = b"", 0, [], "closed"

    def connection_made(self, transport):
        head = f"POST {ROUTES[self.traffic.route]} HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\n".encode()
        head += b"Host: 127.0.0.1\r\nContent-Type: application/json\r\n"
        transport.write(head + b"Content-Length: %d\r\n\r\n%b" % (len(self.body), self.body))

    def connection_lost(self, _):
        self._end(False)

    def _end(self, whole):
        if not self.over.done():
            self.over.set_result(whole)

    def data_received(self, data):
        now = perf_counter()
        *lines, self.data = (self.data + data).split(b"\n")
        for line in lines:
            if line.startswith((b"data: {", b"{")):
                self.seen += visible(words := _words(event := msgspec.json.decode(line.removeprefix(b"data: "))))
                if self.traffic.check:
                    self.words.append(words)
                if event.get("done") or event.get("error"):
                    self.cause = str(event.get("error"))
                    self._end(not event.get("error"))
            elif line.startswith(_ENDS) or (self.leave_after and self.seen > self.leave_after):
                self._end(True)
            elif line.startswith(b"X-Surefoot-Reason"):
                self.cause += f", {line.decode().strip()}"
            elif line.startswith(b"HTTP/1.1") and b" 200" not in line:
                self.cause = line.decode().strip()
                self._end(False)
        while self.timeline and self.timeline[0][0] <= self.seen:
            self.traffic.delays.append(now - self.timeline.popleft()[1])
