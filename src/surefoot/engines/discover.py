"""Find out what kind of server is at a URL, and which of its models is meant."""

from collections.abc import Callable
from contextlib import AsyncExitStack

from surefoot.engines.base import Engine
from surefoot.engines.completions import SGLang, Vllm
from surefoot.engines.http import Http
from surefoot.engines.llamacpp import LlamaCpp
from surefoot.engines.names import same_model
from surefoot.engines.ollama import Ollama
from surefoot.errors import EngineError


async def discover(url: str, model: str | None, api_key: str | None, notify: Callable[[str], None]) -> Engine:
    http = Http(url, api_key)
    async with AsyncExitStack() as on_failure:
        on_failure.push_async_callback(http.close)
        engine = await _identify(http, model, notify)
        on_failure.pop_all()
    return engine


async def _identify(http: Http, model: str | None, notify: Callable[[str], None]) -> Engine:
    listing = await http.find("/v1/models")
    with http.expecting("a list of models"):
        cards = {card["id"]: card for card in (listing.get("data") if isinstance(listing, dict) else None) or ()}
        owners = {card.get("owned_by") for card in cards.values()}
    # These come first, since SGLang and llama.cpp both imitate some of Ollama's routes.
    for owner, adapter in (("vllm", Vllm), ("sglang", SGLang)):
        if owner in owners:
            name = _choose(http, list(cards), model)
            parent = cards.get(cards[name].get("parent"), {})  # a LoRA adapter's card has no length of its own
            window = cards[name].get("max_model_len") or parent.get("max_model_len")
            served = adapter(http, name, window, parent.get("id"))
            if isinstance(served, SGLang):
                await served.narrow_window()
            return served
    if isinstance(props := await http.find("/props"), dict) and "default_generation_settings" in props:
        if props.get("role") == "router":
            raise EngineError(f"The llama.cpp server at {http.name} is a router: start one with a single model (-m).")
        engine = LlamaCpp(http, props)
        if model and model not in cards and model != engine.model:  # it would answer to any name
            if not same_model(model, engine.model):
                raise EngineError(f"The engine at {http.name} serves {engine.model}, not {model}.")
            notify(f"Using {engine.model}, which the engine serves, for {model}.")
        return engine
    if isinstance(tags := await http.find("/api/tags"), dict) and "models" in tags:
        with http.expecting("a list of models"):
            names = [entry["name"] for entry in tags["models"] or ()]
        return await Ollama.start(http, _choose(http, names, model), notify)
    raise EngineError(f"The server at {http.name} is not llama.cpp, Ollama, vLLM or SGLang, so it can't be steered.")


def _choose(http: Http, names: list[str], model: str | None) -> str:
    if not names:
        raise EngineError(f"The engine at {http.name} has no models.")
    if model is None and len(names) == 1:
        return names[0]
    for name in names:
        if model and name.lower() in (model.lower(), f"{model.lower()}:latest"):
            return name
    problem = f"has no model {model}" if model else "has several models"
    raise EngineError(f"The engine at {http.name} {problem}: give --model one of {', '.join(names[:12])}.")
