"""A scripted model behind every route that the proxy uses, in the shapes of the four engines.

The model goes on from whatever it is given, and notes a resumed prompt that is not a start of what it would have said.
"""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import web
from parts import RECHECK, SOLUTION, tokens

from surefoot.control.policy import CLOSING
from surefoot.control.probes import ANSWER_PROBE
from surefoot.presets import SIGNAL
from surefoot.run.capabilities import SAMPLE
from surefoot.settle.ending import CLOSINGS, NO_PROGRESS

KINDS = ("vllm", "sglang", "llama.cpp", "ollama")
FIELDS = {"vllm": ("reasoning",), "sglang": ("reasoning_content",), "llama.cpp": ("reasoning_content",)}
CHECK = " Four times 6 is 24, and Step 3 leaves 19. Yes, that's right."
AFTER_SIGNAL = " Nineteen it is."
ANSWER = "She has 19 left ∛. Step 3 was easy."
CALL = '<tool_call>{"name":"record","arguments":{"count":19}}</tool_call>'
TURN = "<|im_start|>assistant\n"
MARKS = dict.fromkeys(("<think>", "[THINK]", "<|channel>", "<|START_THINKING|>"), True) | dict.fromkeys(
    ("</think>", "[/THINK]", "<channel|>", "<|END_THINKING|>", "<|START_TEXT|>", "<|END_TEXT|>"), False
)
"""What a parser takes off, and whether what follows is thought."""
NO_LIMIT = 1 << 30
_VOCABULARY, _NUMBERS = [], {}  # of every replica


def script(answer=ANSWER, opener="<think>\n", ending="\n</think>\n\n", thought=SOLUTION + RECHECK, check=CHECK):
    """What the model writes from the start, and after each text that may be injected."""
    return {
        "": f"{opener}{thought}{check}{ending}{answer}",
        SIGNAL: f"{AFTER_SIGNAL}{ending}{answer}",
        ANSWER_PROBE: f"19}}{ending}{answer}",
        **dict.fromkeys((CLOSING, *CLOSINGS.values(), NO_PROGRESS), f"{ending}{answer}"),
    }


@dataclass
class Leg:
    path: str
    body: dict
    headers: dict
    question: str
    written: str
    sent: list = field(default_factory=list)
    rank: int = 0
    beside: int = 0
    """How many others were open when it came."""


class Upstream:
    def __init__(self, kind="vllm", texts=None, *, models=("toy",), opens="", fields=None, window=16384, key=None):
        self.kind, self.texts, self.models, self.opens = kind, texts or script(), list(models), opens
        self.fields, self.window, self.key = fields, window, key
        self.faults = {}  # by question: (leg, position, what); a leg of None is every one
        self.broken = {}  # by path: a status, or "stalls"
        self.pause = 3.0  # just after a recheck, which leaves a proxy the time to cut
        self.pause_after = RECHECK
        self.delay = 0.0
        self.logprob = -0.001  # of every token
        self.trials, self.trial_fault = [], (None, None)  # the default's probes, and a position and a fault for them
        self.limit, self.caps = None, False  # the server's own, and whether a request can't ask for more
        self.weights = "toy"
        self.stored, self.stores = {}, False
        self.native = b"{}"  # its reply on the messages route, and on the responses route if it stores none
        self.split = tokens
        self.takes_ids = True  # vLLM's chat route, which from 0.36 needs a flag for that
        self.drops = False  # whether Ollama's raw mode leaves out control tokens
        self.template = "verbatim"  # or one that "trims" the parts of a last message, or "strips" its thought
        self.bytewise = self.restarts = self.hides_usage = False
        self.requests, self.legs, self.probes, self.unfaithful, self.fired = [], [], [], [], []
        self.open = 0
        self.room, self.ranks, self.gauges = None, 1, False  # with a room, each rank has a queue
        self.running, self.waiting, self.queued = Counter(), Counter(), []
        self.waits_for = "capacity"  # or "deferred", as vLLM has it of those whose adapter can't be loaded yet
        self.cached = None  # given a prompt's tokens and the leg, tells how many of them were in the cache
        self.aborts = defaultdict(asyncio.Event)
        self._places = defaultdict(lambda: asyncio.Semaphore(self.room or NO_LIMIT))
        self._slots, self._turns = {}, Counter()

    async def __aenter__(self):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, auto_decompress=False)
        await self._runner.setup()
        await self.start(0)
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def start(self, port):
        self._site = web.TCPSite(self._runner, "127.0.0.1", port, backlog=1024)
        await self._site.start()

    async def die(self):
        await self._site.stop()
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()

    def ids(self, text):
        for token in tokens(text):
            if token not in _NUMBERS:
                _NUMBERS[token] = len(_VOCABULARY)
                _VOCABULARY.append(token)
        return [_NUMBERS[token] for token in tokens(text)]

    def text(self, prompt):
        return prompt if isinstance(prompt, str) else "".join(_VOCABULARY[number] for number in prompt)

    def render(self, body):
        if "messages" not in body:  # Ollama's /api/generate
            roles = {"system": body.get("system"), "user": body["prompt"]}
            messages = [{"role": role, "content": text} for role, text in roles.items() if text]
            return self.text(body.get("context") or ()) + self.render({"messages": messages})
        turns = [m for m in body["messages"] if m is not body["messages"][-1] or m["role"] != "assistant"]
        prompt = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in turns)
        return f"{json.dumps(body.get('chat_template_kwargs') or '')}{prompt}{TURN}{self.opens}"

    def _prefilled(self, body):
        """The prompt of a chat whose last message may be the start of the reply, on vLLM and Ollama."""
        last = body.get("messages", [{}])[-1]
        if self.restarts or last.get("role") != "assistant" or self.template == "strips":
            return self.render(body)
        trims, content = self.template == "trims", last["content"]
        if self.kind == "vllm":
            return self.render(body) + (content.rstrip() if trims else content)
        thought = last["thinking"] if "thinking" in last else last["reasoning"]
        thought, content = (f"\n{thought.strip()}\n", f"\n{content.strip()}") if trims else (thought, content)
        return f"{self.render(body).removesuffix(self.opens)}<think>{thought}</think>\n{content}"

    async def _handle(self, request):
        data = await request.read()
        self.requests.append((request.path_qs, data, request.headers))
        if request.method == "OPTIONS":
            return web.Response(headers={"Access-Control-Allow-Origin": "*"})
        keyless = (self.kind, request.path) == ("vllm", "/metrics")
        if self.key and not keyless and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "bad key"}, status=401)
        if self.broken.get(request.path) == "stalls":
            await asyncio.sleep(600)
        if request.path in self.broken:
            return web.json_response({"error": {"message": "not now"}}, status=self.broken[request.path])
        if request.path.startswith("/other") or request.headers.get("Content-Encoding"):
            return web.Response(body=data[::-1], status=201, headers={"X-Own": request.method})
        body = json.loads(data) if data else {}
        if request.path == "/metrics" and self.gauges:
            return web.Response(text=self._metrics())
        if body.get("model", self.models[0]).removesuffix(":latest") not in self.models and self.kind != "llama.cpp":
            return web.json_response({"error": {"message": "no such model"}}, status=404)
        if request.path == "/v1/messages" or (request.path == "/v1/responses" and not self.stores):
            kind = "text/event-stream" if body.get("stream") else "application/json"
            return web.Response(body=self.native, content_type=kind)
        if request.path.startswith("/v1/responses"):
            return self._respond(request, body)
        if "min_tokens" in body and body["min_tokens"] > (
            most := min(self._granted(body), self.window - len(tokens(self.render(body))))
        ):
            said = f"min_tokens must be less than or equal to max_tokens={most}, got {body['min_tokens']}."
            return web.json_response({"error": {"message": said}}, status=400)
        reply = self._describe(request.path, body)
        if reply is None and request.method == "POST":
            return await self._generate(request, body)
        return (
            web.Response(status=404)
            if reply is None
            else web.json_response(reply, headers={"Access-Control-Allow-Origin": "*"})
        )

    def _metrics(self):
        if self.kind == "llama.cpp":
            return f"#\nllamacpp:requests_processing {self.running[0]}\nllamacpp:requests_deferred {self.waiting[0]}\n"
        told = [("running", "", self.running), ("waiting", "", self.waiting)]
        for reason in ("capacity", "deferred"):
            told += [
                ("waiting_by_reason", f',reason="{reason}"', self.waiting if reason == self.waits_for else Counter())
            ]
        return "# HELP\n" + "".join(
            f'vllm:num_requests_{name}{{engine="{rank + 8}",model_name="toy"{label}}} {float(values[rank])}\n'
            for name, label, values in told
            for rank in range(self.ranks)
        )

    @asynccontextmanager
    async def _place(self, leg):
        """First come, first served. One that finds the place of a leg that is just leaving has not been queued."""
        rank = int(leg.headers.get("X-Data-Parallel-Rank", len(self.requests) % self.ranks))
        leg.rank = rank
        self.queued += [leg] * bool(self.waiting[rank] and self._places[rank].locked())
        self.waiting[rank] += 1
        try:
            await self._places[rank].acquire()
        finally:
            self.waiting[rank] -= 1
        self.running[rank] += 1
        try:
            yield
        finally:
            self.running[rank] -= 1
            self._places[rank].release()

    def _respond(self, request, body):
        wanted = body.get("previous_response_id") or "".join(request.path.split("/")[3:4])
        if wanted and wanted not in self.stored:
            return web.json_response({"error": {"message": "no such response"}}, status=404)
        if request.path == "/v1/responses":
            wanted = f"resp_{self.port}_{len(self.requests)}"
            self.stored[wanted] = {"id": wanted, "object": "response", "output": []}
        return web.json_response((self.stored.pop if request.method == "DELETE" else self.stored.get)(wanted))

    def _granted(self, options, default=None):
        names = ("num_predict", "n_predict", "max_completion_tokens", "max_tokens")
        asked, own = next((options[name] for name in names if options.get(name)), default), self.limit or NO_LIMIT
        if asked is None or asked < 0:
            return NO_LIMIT if asked and self.kind == "ollama" else own
        return min(asked, own) if self.caps else asked

    def _describe(self, path, body):
        suffix = ":latest" * (self.kind == "ollama")
        match self.kind, path:
            case _, "/v1/models":
                entry = {"owned_by": self.kind, "max_model_len": self.window}
                entry |= {"vllm": {"root": self.weights}, "llama.cpp": {"meta": {"size": self.weights}}}.get(
                    self.kind, {}
                )
                return {"object": "list", "data": [entry | {"id": name + suffix} for name in self.models]}
            case "llama.cpp", "/props":
                return {"total_slots": self.room or 256, "default_generation_settings": {"n_ctx": self.window}}
            case "llama.cpp", "/completion" if "grammar" in body:
                limit = self._granted(body)
                return {"tokens_predicted": 1, "generation_settings": {"n_predict": -1 if limit == NO_LIMIT else limit}}
            case "sglang", "/v1/loads" if self.gauges:
                told = {"num_running_reqs": self.running, "num_waiting_reqs": self.waiting}
                ranks = [{"dp_rank": rank} | {name: told[name][rank] for name in told} for rank in range(self.ranks)]
                return {"loads": [each | {"max_running_requests": self.room or 4096} for each in ranks]}
            case "sglang", "/abort_request":
                self.aborts[body["rid"]].set()
                return {}
            case "sglang", "/model_info":
                return {"model_path": self.weights}
            case "ollama", "/api/show":
                return {"parameters": f"top_k   20\nnum_predict   {self.limit or -1}"}
            case "llama.cpp", "/slots":
                return [{"id": slot, "params": {"mirostat_eta": mark}} for mark, slot in self._slots.items()]
            case "llama.cpp", "/apply-template":
                return {"prompt": self.render(body)}
            case "llama.cpp", "/tokenize":
                return {"tokens": self.ids(body["content"])}
            case "ollama", "/api/tags" | "/api/ps":
                entry = {"context_length": self.window, "digest": self.weights}
                return {"models": [entry | {"name": name + suffix} for name in self.models]}
            case "ollama", _ if body.get("_debug_render_only"):
                return {"_debug_info": {"rendered_template": self._prefilled(body)}}
            case "ollama", "/api/generate" if body.get("template") and not body["raw"]:
                over = body["prompt"].endswith(self.texts[""][-9:])  # or the model writes on
                reason = "stop" if over else "length"
                return {"context": self.ids(body["prompt"] + " So" * (not over)), "done_reason": reason}
            case "vllm", "/tokenize" if body.get("continue_final_message"):
                return {"tokens": self.ids(self._prefilled(body))}
            case "vllm" | "sglang", "/tokenize":
                return {"tokens": self.ids(body["prompt"] if "prompt" in body else self.render(body))}
            case "vllm" | "sglang", "/detokenize":
                return {"prompt" if self.kind == "vllm" else "text": self.text(body["tokens"])}
        return None

    def _prompt(self, body):
        if "messages" not in body and (self.kind != "ollama" or body.get("raw")):
            return self.text(body["prompt"])
        ids = body.get("input_ids") or (self.takes_ids and body.get("kv_transfer_params", {}).get("prompt_token_ids"))
        if self.kind == "ollama" or (self.kind == "vllm" and not ids and body.get("continue_final_message")):
            return self._prefilled(body)
        if self.restarts or not (ids or body.get("continue_final_message")):
            return self.render(body)
        if ids:
            return self.text(ids)
        ending = "\n</think>\n\n" * (body["continue_final_message"] == "content")
        return self.render(body) + "<think>\n" * (not self.opens) + body["messages"][-1]["reasoning_content"] + ending

    def _continue(self, written):
        if written.endswith(SAMPLE):
            return " how many there are, one step at a time."
        if SAMPLE in written:
            return "There are 19 of them."
        at, marker = max(((written.rfind(m) + len(m), m) for m in self.texts if m and m in written), default=(0, ""))
        whole = written[:at] + self.texts[marker]
        if not whole.startswith(written):
            self.unfaithful.append(written)
        return whole[len(written) :]

    async def _generate(self, request, body):
        prompt, options = self._prompt(body), body.get("options", body)
        head, _, written = prompt.rpartition(TURN + self.opens)
        leg = Leg(request.path, body, request.headers, head.rpartition("user\n")[2].split("<|im_end|>")[0], written)
        default = 16 if request.path == "/v1/completions" and self.kind != "llama.cpp" else None
        limit = self._granted(options, default)
        position = what = None
        if limit <= 8 and options.get("temperature") == 0:
            self.probes.append(leg)
        elif written.endswith(ANSWER_PROBE):
            self.trials.append(leg)
            position, what = self.trial_fault
        else:
            self.legs.append(leg)
            if (fault := self.faults.get(leg.question)) and fault[0] in (None, self._turns[leg.question]):
                _, position, what = fault
            self._turns[leg.question] += 1
        if isinstance(what, int):
            self.fired.append(leg.question)
            return web.json_response({"error": {"message": "no room"}}, status=what, headers={"Retry-After": "7"})
        self._slots.setdefault(body.get("mirostat_eta"), 2)
        self.open += 1
        try:
            reply = _Reply(self, request, body, prompt, self._continue(written), limit)
            reply.cached = self.cached and self.cached(reply.read, leg)
            leg.beside = self.open - 1
            if not body.get("stream", request.path.startswith("/api/")):
                if what == "invalid":
                    return web.json_response({"error": {"message": "bad schema", "code": 400}}, status=400)
                async with self._place(leg):
                    return web.json_response(reply.whole())
            return await self._stream(request, leg, reply, position, what)
        finally:
            self.open -= 1

    async def _stream(self, request, leg, reply, position, what):
        kind = "application/x-ndjson" if request.path.startswith("/api/") else "text/event-stream"
        response = web.StreamResponse(headers={"Content-Type": kind, "X-Own": "yes"})

        async def send(chunk):
            text = chunk if isinstance(chunk, str) else json.dumps(chunk, ensure_ascii=False)
            data = (f"{text}\n" if "ndjson" in kind else f"data: {text}\n\n").encode()
            leg.sent.append(data)
            for part in [data[at : at + 1] for at in range(len(data))] if self.bytewise else [data]:
                await response.write(part)
                await asyncio.sleep(self.delay)

        try:
            await response.prepare(request)
            said, aborted = "", self.aborts[leg.body["rid"]] if "rid" in leg.body else asyncio.Event()
            async with self._place(leg):
                for number, (token, chunk) in enumerate(reply.chunks()):
                    if number == position:
                        self.fired.append(leg.question)
                        await self._misbehave(request, send, what)
                        break
                    if aborted.is_set():
                        await send(reply._shape({}, "abort"))
                        break
                    await send(chunk)
                    if token and (said or leg.written).endswith(self.pause_after):
                        with suppress(TimeoutError):
                            await asyncio.wait_for(aborted.wait(), self.pause)
                    said = (said + token)[-200:]
        except ConnectionError:
            pass
        return response

    async def _misbehave(self, request, send, what):
        match what:
            case "dies":
                request.transport.close()
            case "stalls":
                await asyncio.sleep(600)
            case "rubbish":
                await send("<html>")
            case "invalid":
                await send({"error": {"message": "bad schema", "code": 400}})
            case "error":
                await send({"error": "out of memory" if self.kind == "ollama" else {"message": "out of memory"}})
                await send("[DONE]")
            case _:
                assert what == "stops"


class _Reply:
    """One generation, parsed and shaped as its route would."""

    cached = None

    def __init__(self, server, request, body, prompt, text, limit):
        self.server, self.path, self.body = server, request.path, body
        stops = body.get("options", body).get("stop") or []
        stopped = min(
            (text.find(stop) for stop in ([stops] if isinstance(stops, str) else stops) if stop in text), default=None
        )
        self.pieces = server.split(text[:stopped])
        self.finish = "length" if len(self.pieces) >= limit else "stop"
        self.pieces = self.pieces[:limit]
        self.read, self.made = len(tokens(prompt)), len(self.pieces)
        self.chat = "messages" in body
        self.native = self.path.startswith("/api/")
        templated = self.native and not self.chat and not body.get("raw")
        self.context = {"context": server.ids(prompt + "".join(self.pieces))} if templated else {}
        default = ("thinking",) if self.native else FIELDS.get(server.kind, ("reasoning",))
        parses = templated or (self.chat and body.get("separate_reasoning", True))
        self.fields = (default if server.fields is None else server.fields) if parses else ()
        self.keeps = (
            self.fields or (server.kind == "ollama" and not server.drops) or body.get("skip_special_tokens") is False
        )
        self.thinking = (
            prompt.rfind("<think>") > prompt.rfind("</think>")
            or prompt.rfind("[THINK]") > prompt.rfind("[/THINK]")
            or "analysis" in prompt.rpartition("<|channel|>")[2][:8]
            or prompt.endswith("<|channel>thought\n")
        )
        self.trimming = server.kind in ("llama.cpp", "ollama") and (
            prompt.endswith(TURN + server.opens) or not self.thinking
        )

    def _prints(self, token):
        special = token.startswith("<|") or (token in MARKS and "think>" not in token)
        return self.keeps or not special or token in self.body.get("preserved_tokens", ())

    def deltas(self):
        call, header, named = None, False, False
        for token in self.pieces:
            if not self.fields:
                yield token, {"content": token if self._prints(token) else ""}
            elif token in MARKS or (token == "thought" and named):
                self.thinking, self.trimming = MARKS.get(token, True), self.server.kind in ("llama.cpp", "ollama")
                named = token == "<|channel>"
            elif token.startswith("<|") or header:
                self.thinking = token == "analysis" or (self.thinking and token == "<|message|>")
                header = token != "<|message|>"
            elif self.trimming and token.isspace():
                continue
            elif self.thinking:
                self.trimming = False
                yield token, dict.fromkeys(self.fields, token)
            elif call is not None or (token == "<" and self.body.get("tools")):
                call = (call or "") + token
            else:
                self.trimming = False
                yield token, {"content": token}
        if call and self.server.kind == "ollama":  # which sends each call whole
            for number, each in enumerate(call.split("</tool_call>")[:-1], 1):
                function = json.loads(each.removeprefix("<tool_call>"))
                whole = {"id": f"call-{number}", "function": function}
                if not self.native:
                    self.finish, function["arguments"] = "tool_calls", json.dumps(function["arguments"])
                    whole |= {"index": 0, "type": "function"}
                yield "", {"tool_calls": [whole]}
        elif call and call.endswith("</tool_call>"):
            self.finish = "tool_calls"
            parsed = json.loads(call.removeprefix("<tool_call>").removesuffix("</tool_call>"))
            start = {"index": 0, "id": "call-1", "type": "function", "function": {"name": parsed["name"]}}
            yield "", {"tool_calls": [start]}
            for part in tokens(json.dumps(parsed["arguments"])):
                yield "", {"tool_calls": [{"index": 0, "function": {"arguments": part}}]}

    def _usage(self):
        usage = {"prompt_tokens": self.read, "completion_tokens": self.made, "total_tokens": self.read + self.made}
        usage |= {} if self.cached is None else {"prompt_tokens_details": {"cached_tokens": self.cached}}
        return usage | {"completion_tokens_details": {"reasoning_tokens": 0}}

    def _shape(self, delta, finish=None, key="delta"):
        if self.path == "/completion":
            figures = {
                "tokens_evaluated": self.read,
                "tokens_predicted": self.made,
                "timings": {"cache_n": self.read - 1 if self.cached is None else self.cached},
            }
            ending = figures | {"stop_type": "limit" if finish == "length" else "eos"} if finish else {}
            return {"content": delta.get("content", ""), "stop": bool(finish), **ending}
        if self.path.startswith("/api/"):
            said = (
                {"message": {"role": "assistant", "content": ""} | delta}
                if self.chat
                else {"response": delta.get("content", "")} | {name: delta[name] for name in delta.keys() & self.fields}
            )
            ending = {"done_reason": finish, "prompt_eval_count": self.read, "eval_count": self.made} if finish else {}
            ending |= self.context if finish else {}
            return {
                "model": self.body["model"],
                "created_at": "2026-01-01T00:00:00Z",
                **said,
                "done": bool(finish),
                **ending,
            }
        said = {key: delta} if self.chat else {"text": delta.get("content", "")}
        kind = "text_completion" if not self.chat else "chat.completion.chunk" if key == "delta" else "chat.completion"
        envelope = {"id": f"reply-{id(self)}", "object": kind, "created": 1, "model": self.server.models[0]}
        return envelope | {"choices": [{"index": 0, **said, "finish_reason": finish}]}

    def _with_logprob(self, chunk):
        entries = [{"logprob": self.server.logprob}]
        if self.server.logprob is None:
            pass
        elif self.path == "/completion" and self.body.get("n_probs"):
            chunk["completion_probabilities"] = entries
        elif self.path == "/v1/completions" and type(self.body.get("logprobs")) is int:
            chunk["choices"][0]["logprobs"] = {"token_logprobs": [self.server.logprob]}
        elif self.path == "/v1/chat/completions" and self.body.get("logprobs") is True:
            chunk["choices"][0]["logprobs"] = {"content": entries}
        elif self.path == "/api/generate" and self.body.get("logprobs") is True:
            chunk["logprobs"] = entries
        return chunk

    def chunks(self):
        openai = self.path.startswith("/v1/")
        if openai and self.chat:
            yield "", self._shape({"role": "assistant", "content": ""})
        for token, delta in self.deltas():
            yield token, self._with_logprob(self._shape(delta))
        yield "", self._shape({}, self.finish)
        if openai and self.body.get("stream_options", {}).get("include_usage") and not self.server.hides_usage:
            yield "", self._shape({}) | {"choices": [], "usage": self._usage()}
        if openai:
            yield "", "[DONE]"

    def whole(self):
        message = defaultdict(str, role="assistant")
        for _, delta in self.deltas():
            for name, value in delta.items():
                message[name] += value if isinstance(value, str) else ""
        return self._shape(dict(message), self.finish, "message") | {"usage": self._usage()}
