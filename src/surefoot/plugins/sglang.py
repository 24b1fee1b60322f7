"""For `SGLANG_PLUGINS=surefoot sglang serve MODEL`. See docs/plugins.md.

The scheduler itself gives each request the processor. So no client sends one, nothing is unpickled, and
--enable-custom-logit-processor stays off.
"""

import logging
import os
import pkgutil
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Any

import msgspec

from surefoot.errors import SurefootError
from surefoot.plugins.host import Asked, Host, json_schema
from surefoot.plugins.wishes import HEADER, wished, wishes_in

__all__ = ["register"]

NAME = "surefoot"
"""Of the entry point, and what a request has in the place of a pickled processor."""
_DRIVER = "__surefoot__"
_DRAFTED = "sglang.srt.sampling.sampling_params:UNCOMMITTED_OUTPUT_IDS_KEY"
_GRAMMARS = ("regex", "ebnf", "structural_tag")

_log = logging.getLogger("sglang.surefoot")


def register() -> None:
    """SGLang calls this wherever surefoot is installed, so it does nothing unless the operator has named it."""
    if NAME in map(str.strip, os.environ.get("SGLANG_PLUGINS", "").split(",")):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        for target, hook in HOOKS.items():
            HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


class Processor:
    """As SGLang's CustomLogitProcessor. It is made anew for each step, and each request holds its own driver."""

    supports_uncommitted_output_ids = True

    def __call__(self, logits: Any, rows: Sequence[dict[str, Any] | None]) -> Any:
        from surefoot.plugins.forcing import force

        return force(logits, self.forced(rows))

    def forced(self, rows: Sequence[dict[str, Any] | None]) -> dict[int, int]:
        key, forced = pkgutil.resolve_name(_DRAFTED), {}
        for row, params in enumerate(rows):
            if params and isinstance(own := params.get(_DRIVER), weakref.ref) and (request := own()):
                token = request.surefoot.next(request.output_ids, params.get(key) or ())
                if token is not None:
                    forced[row] = token
        return forced


def _start(original: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang only logs a plugin's errors, so mistakes are raised here, where they stop the server."""
    try:
        pkgutil.resolve_name(_DRAFTED)
        for target in HOOKS:
            _ = pkgutil.resolve_name(f"sglang.srt.{target}").__wrapped__
    except (ImportError, AttributeError) as error:
        raise SurefootError(f"surefoot's plugin is written for SGLang 1.0, and this one differs: {error}") from error
    original(scheduler, *args, **kwargs)
    from sglang.srt.runtime_context import get_parallel, get_serving

    if scheduler.tokenizer is None:
        raise SurefootError("surefoot's plugin needs the tokenizer: leave out --skip-tokenizer-init.")
    if scheduler.spec_algorithm.is_uno() or scheduler.dllm_config is not None:
        raise SurefootError("SGLang runs no logits processor under UNO or diffusion: use surefoot serve in front.")
    first = get_parallel().attn_tp_rank == 0 and get_parallel().attn_cp_rank == 0
    scheduler.surefoot = Host(scheduler.tokenizer, str(get_serving().served_model_name), _log, counts=first)
    _log.info("surefoot steers with preset %s.", scheduler.surefoot.preset)


def _create(original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    request = original(scheduler, *args, **kwargs)
    params = request.sampling_params
    # The server that decodes has a prefill server's requests too, and a health check asks for one token.
    if scheduler.disaggregation_mode.value == "prefill" or params.max_new_tokens in (0, 1):
        return request
    driver = scheduler.surefoot.driver(_asked(request), request.origin_input_ids_unpadded)
    if not driver.done or driver.compared:
        request.surefoot, request.custom_logit_processor = driver, NAME
        params.custom_params = (params.custom_params or {}) | {_DRIVER: weakref.ref(request)}
    else:
        driver.next([-1])  # which counts it
    return request


def _asked(request: Any) -> Asked:
    params = request.sampling_params
    schema = None if params.json_schema is None else json_schema(params.json_schema)
    unsafe = (
        *(request.return_logprob, request.return_sampling_mask, request.custom_logit_processor, params.stop_regex_strs),
        *(request.input_embeds is not None, (params.beam_width or 1) > 1),
        "thinking_budget" in (params.custom_params or {}),
    )
    other = any(getattr(params, name) for name in _GRAMMARS)
    return Asked(
        params.custom_params, params.max_new_tokens, params.stop_strs or (), {} if other else schema, any(unsafe)
    )


def _launch(original: Callable[..., None], step: Any, reqs: Sequence[Any], *args: Any, **kwargs: Any) -> None:
    """Without --enable-custom-logit-processor SGLang passes over every processor, so this adds its own alone."""
    original(step, reqs, *args, **kwargs)
    rows = [row for row, request in enumerate(reqs) if request.custom_logit_processor == NAME]
    if rows and not step.facts.custom_logit_processor:
        from sglang.srt.sampling.sampling_batch_info import ProcessorRows, async_h2d
        from torch import long

        step.custom_params = [request.sampling_params.custom_params for request in reqs]
        step.custom_logit_processors = [
            ProcessorRows(Processor(), rows, async_h2d(rows, dtype=long, device=step.device))
        ]
        step.facts = msgspec.structs.replace(step.facts, custom_logit_processor=True)


def _from_str(original: Callable[..., Any], cls: type, text: str) -> Any:
    return Processor() if text == NAME else original(cls, text)


async def _generate(original: Callable[..., Any], manager: Any, obj: Any, request: Any = None) -> AsyncIterator[Any]:
    """In the front end, for every route. SGLang answers a ValueError with a 400."""
    wishes: dict[str, str] = {}
    if getattr(request, "method", None) == "POST":
        body = None
        with suppress(Exception):
            body = await request.json()
        wishes = wishes_in(body if isinstance(body, dict) else {}, request.headers.get(HEADER))
    if wishes and obj.sampling_params is None:
        obj.sampling_params = {}
    for params in obj.sampling_params if isinstance(obj.sampling_params, list) else [obj.sampling_params]:
        if isinstance(params, dict) and isinstance(own := params.get("custom_params") or {}, dict):
            if wishes:
                params["custom_params"] = own = wishes | own
            try:
                wished(own)
            except SurefootError as error:
                raise ValueError(f"surefoot: {error}") from error
    async with aclosing(original(manager, obj, request)) as replies:
        async for reply in replies:
            yield reply


HOOKS: dict[str, Callable[..., Any]] = {
    "managers.scheduler.Scheduler.__init__": _start,
    "managers.scheduler.Scheduler._create_generation_req": _create,
    "managers.tokenizer_manager.TokenizerManager.generate_request": _generate,
    "sampling.sampling_batch_info.SamplingBatchInfo.set_launch_state": _launch,
    "sampling.custom_logit_processor.CustomLogitProcessor.from_str": _from_str,
}
