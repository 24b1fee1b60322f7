"""llama.cpp, whose cache lives in the slot that a leg ran on."""

import random
from collections.abc import Sequence
from dataclasses import replace

from surefoot.serve.ask import Body
from surefoot.serve.dialects.base import Dialect, Order, Prompt, Rules, Written
from surefoot.serve.faults import Broken
from surefoot.serve.link import expecting
from surefoot.text.thinking import SPECIAL_TOKENS

_OVERLAP = 0.02  # the new leg only has to be queued for the slot before the old one leaves it
_LOOK_SECONDS = 10.0


class LlamaCpp(Dialect):
    """The server picks the first leg's slot, as it would without a proxy, since it knows which has the chat so far.

    No chunk names that slot. So the leg carries a number in a setting that is not in use, and /slots shows where
    that number is. A leg that asks for a slot goes ahead of the queue.
    """

    name = "llama.cpp"
    trims = True
    has_timings = True
    _mark: int | None = None
    _slot: int | None = None

    def first(self) -> Order:
        return self._placed(super().first())

    def _placed(self, order: Order) -> Order:
        if self._slot is not None:
            return replace(order, body=order.body | {"id_slot": self._slot}, overlap=_OVERLAP, queues=False)
        if self._card.extra["slots"] == 1 or self._body.get("mirostat", self._card.extra["mirostat"]):
            return order
        self._mark = self._mark or random.randrange(2, 1 << 24)  # exact in a float32
        return replace(order, body=order.body | {"mirostat_eta": self._mark})

    async def locate(self) -> None:
        given = self._body.get("id_slot")
        if self._card.extra["slots"] == 1 or (type(given) is int and given >= 0):
            self._slot = 0 if self._card.extra["slots"] == 1 else given
        elif self._slot is None and self._mark:
            try:
                slots = await self._call("/slots", seconds=_LOOK_SECONDS)
                with expecting("slots"):
                    ours = (slot["id"] for slot in slots if slot.get("params", {}).get("mirostat_eta") == self._mark)
                    self._slot = next(ours, None)
            except Broken:  # the route is off, so the server has to find the slot by the prompt
                pass

    async def find_rules(self) -> Rules:
        return await self._limit_rules(self._granted)

    async def _granted(self, fields: Body) -> int | None:
        """/props does not show --predict, but a completion tells its own limit. The grammar ends it at once."""
        reply = await self._enquire("/completion", {"prompt": "Hi", "grammar": 'root ::= "."', "stop": ["."]} | fields)
        with expecting("a completion"):
            self.probe_tokens += reply.get("tokens_predicted", 0)
            limit = int(reply.get("generation_settings", {}).get("n_predict", -1))
        return limit if limit > 0 else None

    async def _render_chat(self) -> Prompt:
        reply = await self._call("/apply-template", self._body)
        with expecting("a prompt"):
            return Prompt(reply["prompt"] + "")

    async def tokenize(self, text: str, start: bool = False) -> Sequence[int]:
        reply = await self._call("/tokenize", {"content": text, "add_special": start})
        with expecting("tokens"):
            return list(reply["tokens"])

    def resume(self, prompt: Prompt, written: Written, limit: int | None) -> Order | None:
        if self._ask.route == "completion":
            return self._placed(Order(self._ask.path, self._again(limit, prompt=prompt.text + written.text)))
        if not self._ask.structured:
            return self.bare(prompt, written, limit)
        thought = written.text.removesuffix(written.ended)
        message: Body = {"role": "assistant", "content": "", "reasoning_content": thought}
        body = self._again(
            limit,
            messages=[*self._body["messages"], message],
            continue_final_message="content" if written.ended else "reasoning_content",
            add_generation_prompt=False,
        )
        return self._placed(Order(self._ask.path, body))

    def bare(self, prompt: Prompt, written: Written, limit: int | None) -> Order:
        text = prompt.text + written.opening + written.text
        body = self._again(None, chat=False, prompt=text, preserved_tokens=SPECIAL_TOKENS)
        body.pop("json_schema", None)
        if isinstance(body.get("stop"), str):
            body["stop"] = [body["stop"]]
        return self._placed(Order("/completion", body | ({} if limit is None else {"n_predict": limit}), raw=True))
