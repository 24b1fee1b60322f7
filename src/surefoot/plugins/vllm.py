"""For `vllm serve MODEL --logits-processors surefoot.plugins.vllm:Surefoot`. See docs/plugins.md.

It has no entry point on purpose: vLLM would load that into every server, whether steering was wanted or not.
"""

import logging
import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from surefoot.errors import SurefootError
from surefoot.plugins.host import Asked, Host, json_schema
from surefoot.plugins.token_driver import TokenDriver
from surefoot.plugins.vllm_runners import Rows, Slots
from surefoot.plugins.wishes import wished
from surefoot.presets import OFF

__all__ = ["Surefoot"]

_INTERFACES = ("vllm.v1.sample.logits_processor", "vllm.v1.worker.gpu.sample.logits_processor")
_SUPPORTED = "surefoot's plugin supports model runners V1 and V2 as they are in vLLM 0.32"
# With these, forced tokens would break what the request asked for.
_UNSAFE = ("logprobs", "allowed_token_ids", "bad_words", "thinking_token_budget")

_log = logging.getLogger("vllm.surefoot")  # vLLM shows only the loggers under its own


def _bases() -> tuple[Any, ...]:
    found = []
    for name in _INTERFACES:
        try:
            found.append(import_module(name).LogitsProcessor)
        except (ImportError, AttributeError):
            continue
    if not found:
        raise ImportError(f"{_SUPPORTED}, and found neither.")
    return tuple(found)


class Surefoot(*_bases()):  # type: ignore[misc]
    """One class for both runners, since a server may fall back from one to the other by itself."""

    def __init__(self, vllm_config: Any, device_or_states: Any, is_pin_memory: bool | None = None) -> None:
        if vllm_config.model_config.skip_tokenizer_init:
            raise ValueError("surefoot's plugin needs the tokenizer: leave out --skip-tokenizer-init.")
        if is_pin_memory is None and not hasattr(device_or_states, "all_token_ids"):
            raise ValueError(f"{_SUPPORTED}, and this runner is neither.")
        model = vllm_config.model_config
        self._host = Host(_tokenizer(model), str(getattr(model, "served_model_name", "")), _log, _counts(vllm_config))
        self._rows = Rows(self._driver)
        self._slots = Slots(self._driver, device_or_states)
        runner = 1 + (is_pin_memory is None)
        _log.info("surefoot steers with preset %s, on model runner V%d.", self._host.preset, runner)
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            _log.info("For surefoot's counters to show on /metrics, set PROMETHEUS_MULTIPROC_DIR to an empty folder.")

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        try:
            wished(sampling_params.extra_args)
        except SurefootError as error:
            raise ValueError(f"vllm_xargs.surefoot: {error}") from error

    def _takes(self, params: Any) -> bool:
        """The requests with which vLLM warms up come past the front end, and so have no token to stop at."""
        return self._host.preset != OFF and bool(getattr(params, "all_stop_token_ids", True))

    def _driver(self, params: Any, prompt: Sequence[int]) -> TokenDriver | None:
        if not self._takes(params):
            return None
        schema = None
        if form := getattr(params, "structured_outputs", None):
            schema = {"type": "object"} if form.json_object else json_schema(form.json)
        unsafe = any(getattr(params, name, None) not in (None, []) for name in _UNSAFE)
        return self._host.driver(Asked(params.extra_args, params.max_tokens, params.stop or (), schema, unsafe), prompt)

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        if batch_update:
            self._rows.update(batch_update)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        wanted = self._takes(sampling_params)
        self._slots.add(req_idx, sampling_params if wanted else None)
        return wanted

    def apply(self, logits: Any, ctx: Any = None) -> Any:
        from surefoot.plugins.forcing import force  # the front end loads this class too, and has no use for torch

        return force(logits, self._rows.forced() if ctx is None else self._slots.forced(ctx))


def _counts(vllm_config: Any) -> bool:
    """Each rank samples every request, unless they share the batch out."""
    parallel = getattr(vllm_config, "parallel_config", None)
    if not parallel or getattr(parallel, "enable_batch_sharded_sampling", False):
        return True
    return bool(import_module("vllm.distributed").get_tensor_model_parallel_rank() == 0)


def _tokenizer(model_config: Any) -> Any:
    try:
        from vllm.tokenizers import cached_tokenizer_from_config
    except ImportError as error:
        raise ValueError(f"{_SUPPORTED}, and can't find this release's tokenizer.") from error
    return cached_tokenizer_from_config(model_config)
