"""Find out what kind of server is at a URL, which models it has, and which of them is meant."""

import re
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import PureWindowsPath
from typing import NamedTuple

from surefoot.engines.base import Body
from surefoot.engines.http import Headers, Http
from surefoot.engines.llamacpp import LlamaCpp, cards_of
from surefoot.engines.names import same_model
from surefoot.engines.ollama import Ollama
from surefoot.engines.server import Card, ServerEngine
from surefoot.engines.sglang import SGLang
from surefoot.engines.vllm import Vllm
from surefoot.errors import EngineError


class Server(NamedTuple):
    kind: type[ServerEngine] | None
    cards: dict[str, Card]
    """By every name that a model answers to."""
    problem: str = "is not llama.cpp, Ollama, vLLM or SGLang, so it can't be steered"
    """If it has no kind."""


async def identify(http: Http, headers: Headers | None = None, borrowed: bool = False) -> Server:
    """With `borrowed` headers, which are a client's, only a 404 shows that a route is missing."""
    find = partial(http.find, headers=headers, absent=range(404, 405) if borrowed else range(300, 500))
    listing = await find("/v1/models")
    with http.expecting("a list of models"):
        listed = {each["id"] + "": each for each in (listing.get("data") if isinstance(listing, dict) else ()) or ()}
        owners = {entry.get("owned_by") for entry in listed.values()}
        cards = {name: _card(entry, listed.get(entry.get("parent"), entry)) for name, entry in listed.items()}
    # These come first, since SGLang and llama.cpp both imitate some of Ollama's routes.
    if "vllm" in owners:
        await find("/health")  # its models are still listed when its engine has died
        return Server(Vllm, cards)
    if "sglang" in owners:  # which lists a LoRA adapter by its own name, but applies it under this one
        tuned = {f"{entry['parent']}:{name}": name for name, entry in listed.items() if entry.get("parent")}
        cards |= {name: replace(cards[short], name=name, extra={"listed": short}) for name, short in tuned.items()}
        info = await find("/model_info")  # its list has the served name where vLLM's has the path
        path = _last_part(info.get("model_path") if isinstance(info, dict) else None)
        return Server(SGLang, {name: replace(card, weights=f"{path} {card.weights}") for name, card in cards.items()})
    if isinstance(props := await find("/props"), dict) and "default_generation_settings" in props:
        if props.get("role") == "router":
            return Server(None, cards, "is a llama.cpp router: start one with a single model (-m)")
        with http.expecting("llama.cpp's properties"):
            return Server(LlamaCpp, cards_of(props, next(iter(listed.values()), {})))
    if isinstance(tags := await find("/api/tags"), dict) and "models" in tags:
        with http.expecting("a list of models"):
            cards = {m["name"]: Card(m["name"] + "", weights=str(m.get("digest"))) for m in tags["models"] or ()}
        return Server(Ollama, {name.removesuffix(":latest"): card for name, card in cards.items()} | cards)
    return Server(None, cards)


def _last_part(path: object) -> str:
    """Of a folder or a hub's name. Machines keep the same weights in different places."""
    cached = isinstance(path, str) and re.search(r"models--(?:[^/]+--)?([^/]+)/snapshots/", path)
    return (cached[1] if cached else PureWindowsPath(str(path)).name).lower()


def _card(entry: Body, base: Body) -> Card:
    """`base` is the model under a LoRA adapter, and otherwise `entry` again."""
    window, weights = base.get("max_model_len"), f"{_last_part(base.get('root'))} {_last_part(entry.get('root'))}"
    return Card(entry["id"], window if type(window) is int else None, weights=weights)


async def discover(url: str, model: str | None, api_key: str | None, notify: Callable[[str], None]) -> ServerEngine:
    http = Http(url, api_key)
    async with AsyncExitStack() as on_failure:
        on_failure.push_async_callback(http.close)
        kind, cards, problem = await identify(http)
        if kind is None:
            raise EngineError(f"The server at {http.name} {problem}.")
        engine = kind(http, _choose(http, cards, None if kind is LlamaCpp else model))
        if kind is LlamaCpp and model and model not in (*cards, engine.model):  # it would answer to any name
            if not same_model(model, engine.model):
                raise EngineError(f"The engine at {http.name} serves {engine.model}, not {model}.")
            notify(f"Using {engine.model}, which the engine serves, for {model}.")
        await engine.prepare(notify)
        on_failure.pop_all()
    return engine


def _choose(http: Http, cards: dict[str, Card], model: str | None) -> Card:
    named = {card.extra.get("listed", card.name): card for card in cards.values()}
    if not named:
        raise EngineError(f"The engine at {http.name} has no models.")
    for name, card in named.items():
        if name.lower() in (model.lower(), f"{model.lower()}:latest") if model else len(named) == 1:
            return card
    problem = f"has no model {model}" if model else "has several models"
    raise EngineError(f"The engine at {http.name} {problem}: give --model one of {', '.join(list(named)[:12])}.")
