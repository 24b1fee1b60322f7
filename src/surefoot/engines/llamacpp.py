"""llama.cpp, whose cache lives in the slot that a leg ran on."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import PureWindowsPath
from typing import Any, ClassVar

from surefoot.control.legs import Leg, Prompt
from surefoot.engines.base import Body, Call, EngineRequest, Ids, Sampling, ServerRules
from surefoot.engines.http import CHECK_SECONDS, Headers, Http
from surefoot.engines.server import Card, Load, ServerEngine
from surefoot.errors import EngineError
from surefoot.text.formats import SPECIAL_TOKENS

_OVERLAP = 0.02  # the new leg only has to be queued for the slot before the old one leaves it
_SIZES = ("n_vocab", "n_embd", "n_ctx_train", "n_params", "size")
# Each of these samplers can pass over the likeliest token, even at a temperature of 0.
_GREEDY = {"xtc_probability": 0.0, "typical_p": 1.0, "dynatemp_range": 0.0}


def cards_of(props: Body, listed: Body) -> dict[str, Card]:
    """Its one model, by each of its names."""
    defaults, name = props["default_generation_settings"], listed.get("id") or props["model_path"]
    file = PureWindowsPath(props.get("model_alias") or props.get("model_path") or name).name  # splits at / and \
    extra = {"slots": int(props["total_slots"]), "mirostat": defaults.get("params", {}).get("mirostat"), "file": file}
    short, told = name, [props.get("chat_template"), *map((listed.get("meta") or {}).get, _SIZES)]
    if name.endswith(".gguf"):  # no one chose this name, and two tunings of a model differ in nothing but their paths
        short = PureWindowsPath(name).name
        told.append(props.get("model_path") or name)
    card = Card(short, int(defaults["n_ctx"]), extra, repr(told))
    return dict.fromkeys((short, name, *listed.get("aliases", ())), card)


class LlamaCpp(ServerEngine):
    """Every leg of a reply goes to one slot. Left to itself the server would take another, as the first looks busy.

    surefoot's own requests reserve theirs. For a client's, the server picks the first leg's slot, as it would without
    a proxy, since it knows which has the chat so far. No chunk names that slot. So the leg carries a number in a
    setting that is not in use, and /slots shows where that number is. A leg that asks for a slot jumps the queue.
    """

    kind = "llama.cpp"
    trims = has_timings = True
    budget_field = "thinking_budget_tokens"
    rewind_advice = "With a sliding window, start it with --swa-full. With recurrent layers, raise --ctx-checkpoints."
    no_penalties: ClassVar[Body] = ServerEngine.no_penalties | {"repeat_penalty": 1.0, "dry_multiplier": 0.0} | _GREEDY

    def __init__(self, http: Http, card: Card) -> None:
        super().__init__(http, card)
        self.model, self.slots = card.extra["file"], card.extra["slots"]
        self._free, self._room = list(range(card.extra["slots"])), asyncio.Semaphore(card.extra["slots"])

    @classmethod
    async def loads(cls, http: Http, headers: Headers | None = None) -> list[Load]:
        running, waiting = await http.gauges(headers, "llamacpp:requests_processing", "llamacpp:requests_deferred")
        return [Load(int(running["0"]), int(waiting["0"]))] if "0" in running and "0" in waiting else []

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[int | None]:
        async with self._room:
            busy = await self._slots(None, lambda slot: slot["is_processing"]) if len(self._free) > 1 else []
            slot = next((slot for slot in self._free if slot not in busy), self._free[0])
            self._free.remove(slot)
            try:
                yield slot
            finally:
                self._free.insert(0, slot)

    async def locate(self, request: EngineRequest) -> None:
        given, mark = request.body.get("id_slot"), request.mark
        if self.slots == 1 or (type(given) is int and given >= 0):
            request.slot = 0 if self.slots == 1 else given
        elif request.slot is None and mark:
            ours = await self._slots(request, lambda slot: slot.get("params", {}).get("mirostat_eta") == mark)
            request.slot = next(iter(ours), None)

    async def _slots(self, request: EngineRequest | None, wanted: Any) -> list[int]:
        """Only a hint: the route may be off, or slow while a prompt is being read."""
        with suppress(EngineError), self.http.expecting("slots"):
            return [slot["id"] for slot in await self._ask(request, "/slots", None, CHECK_SECONDS) if wanted(slot)]
        return []

    def _placed(self, request: EngineRequest, call: Call) -> Call:
        if request.slot is not None:
            return replace(call, body=call.body | {"id_slot": request.slot}, overlap=_OVERLAP, queues=False)
        if self.slots == 1 or request.sampling or request.body.get("mirostat", self.card.extra["mirostat"]):
            return call
        request.mark = request.mark or random.randrange(2, 1 << 24)  # exact in a float32
        return replace(call, body=call.body | {"mirostat_eta": request.mark})

    def forwards(self, request: EngineRequest) -> str | None:
        # The server then keeps the stream for the client to come back to, and does not stop when it is closed.
        kept = any(name.lower() == "x-conversation-id" and value for name, value in (request.headers or {}).items())
        return "stored" if kept else super().forwards(request)

    async def find_rules(self, request: EngineRequest) -> ServerRules:
        return await self._limit_rules(partial(self._granted, request))

    async def _granted(self, request: EngineRequest, fields: Body) -> int | None:
        """/props does not show --predict, but a completion tells its own limit. The grammar ends it at once."""
        body = {"prompt": "Hi", "grammar": 'root ::= "."', "stop": ["."]}
        reply = await self._enquire(request, "/completion", body | fields)
        with self.http.expecting("a completion"):
            request.spent += reply.get("tokens_predicted", 0)
            limit = int(reply.get("generation_settings", {}).get("n_predict", -1))
        return limit if limit > 0 else None

    async def _render_chat(self, request: EngineRequest) -> Prompt:
        body = {name: value for name, value in request.body.items() if name not in ("n", "n_cmpl")}
        reply = await self._ask(request, "/apply-template", body)
        with self.http.expecting("a prompt"):
            return Prompt(reply["prompt"] + "")

    async def tokenize(self, text: str, request: EngineRequest | None = None, start: bool = False) -> Ids:
        reply = await self._ask(request, "/tokenize", {"content": text, "add_special": start})
        with self.http.expecting("tokens"):
            return list(reply["tokens"])

    def _own_body(self, shared: Body, sampling: Sampling) -> Body:
        # An aborted leg never gets the final report, so each token brings the timings.
        body = shared | {"min_p": 0, "cache_prompt": True, "timings_per_token": True}
        body["seed"] = -1 if sampling.seed is None else sampling.seed
        return body | ({"logit_bias": [[token, False] for token in sampling.banned]} if sampling.banned else {})

    def first(self, request: EngineRequest, leg: Leg) -> Call:
        return self._placed(request, super().first(request, leg))

    def resume(self, request: EngineRequest, leg: Leg) -> Call | None:
        written = leg.written
        if request.route == "completion":
            body = self._again(request, leg.limit, prompt=request.prompt.text + written.text)
        elif request.structured:
            thought = written.text.removesuffix(written.ended)
            message = {"role": "assistant", "content": "", "reasoning_content": thought}
            body = self._again(request, leg.limit, messages=[*request.body["messages"], message])
            body["continue_final_message"] = "content" if written.ended else "reasoning_content"
            body["add_generation_prompt"] = False
        else:
            return self.bare(request, leg)
        return self._placed(request, Call(leg, request.path, body, raw=False))

    def bare(self, request: EngineRequest, leg: Leg) -> Call:
        text = request.prompt.text + leg.written.whole
        body = self._again(request, None, chat=False, prompt=text, preserved_tokens=SPECIAL_TOKENS)
        if isinstance(body.get("stop"), str):
            body["stop"] = [body["stop"]]
        body |= {} if leg.limit is None else {"n_predict": leg.limit}
        return self._placed(request, Call(leg, "/completion", body))
