"""What a client asked for, and whether the request itself rules out steering."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from surefoot.control.request import Request
from surefoot.errors import SurefootError
from surefoot.presets import OFF, check_choice
from surefoot.serve.faults import Fault, Unsteerable
from surefoot.text.thinking import HARMONY, TAGS

Route = Literal["chat", "completion", "ollama"]
Body = dict[str, Any]

ROUTES: dict[str, Route] = {
    "/v1/chat/completions": "chat",
    "/chat/completions": "chat",
    "/v1/completions": "completion",
    "/api/chat": "ollama",
}
LIMIT_FIELDS = ("n_predict", "max_completion_tokens", "max_tokens")  # the first that is given counts
MOST_CHOICES = 32
MOST_STOPS = 64
LONGEST_STOP = 1000

# Settings that would not keep their meaning over a cut, by the reason that the client is given.
_UNSAFE = {
    "logprobs": "logprobs top_logprobs prompt_logprobs n_probs logprob_token_ids",
    "grammar": "grammar guided_grammar guided_regex guided_choice guided_json structural_tag regex ebnf",
    "prefill": "continue_final_message",
    "tools": "functions",
    "media": "audio prompt_embeds image_data",
    "setting": """
        echo suffix use_beam_search min_tokens ignore_eos truncate_prompt_tokens allowed_token_ids bad_words
        include_stop_str_in_output no_stop_trim stop_regex n_indent t_max_predict_ms repetition_detection
        thinking_token_budget thinking_budget_tokens reasoning_budget_tokens reasoning_control
        return_token_ids return_tokens return_prompt_text return_prompt_token_ids return_hidden_states
        return_routed_experts return_meta_info response_fields verbose _debug_render_only
        return_cached_tokens_details return_spec_tokens_details return_input_ids_in_sglext return_output_ids_in_sglext
        kv_transfer_params ec_transfer_params input_ids session_params custom_logit_processor bootstrap_room
    """,
}
_REASONS = {name: reason for reason, names in _UNSAFE.items() for name in names.split()}
_ZERO_COUNTS = ("prompt_logprobs", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
_NEEDED = ("include_reasoning", "separate_reasoning", "stream_reasoning", "add_generation_prompt", "cache_prompt")
_SPECIAL_TOKEN = re.compile(r"<[|｜][^<>\s]+[|｜]>|</s>")
_MARKERS = (TAGS.opener, *TAGS.closers, HARMONY.opener, HARMONY.ending)


def parse(data: bytes, route: Route) -> Body:
    try:
        body = msgspec.json.decode(data)
    except (ValueError, RecursionError) as strict:
        try:
            json.loads(data)
        except (ValueError, RecursionError) as error:
            why = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise Fault(400, "invalid_json", f"The request is not valid JSON: {why}.") from error
        raise Unsteerable("setting") from strict  # a lone surrogate, say, which an engine may well take
    if not isinstance(body, dict):
        raise Fault(400, "invalid_json", "The request must be a JSON object.")
    messages = body.get("messages", [] if route == "ollama" else None)  # with none, Ollama loads the model
    if route != "completion" and not (isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
        raise Fault(400, "invalid_messages", "'messages' must be a list of objects.")
    return body


def wish(body: Body, header: str | None) -> str | None:
    """The preset that a request names, or "off". It is taken out of the body."""
    given = body.pop("surefoot", None)
    if given is None and (given := header or None) is None:
        return None
    if not isinstance(given, str) and given is not False:
        raise Fault(400, "invalid_preset", """'surefoot' must be a preset's name, "off" or false.""")
    try:
        return check_choice(OFF if given is False else given.strip().lower())
    except SurefootError as error:
        raise Fault(400, "invalid_preset", str(error)) from error


@dataclass(frozen=True, slots=True)
class Ask:
    route: Route
    path: str
    query: str
    body: Body
    """The client's, without the stop strings that the proxy applies."""
    stream: bool
    wants_usage: bool
    limits: dict[str, int]
    """By field, since no engine reads them all."""
    stops: tuple[str, ...]
    n: int
    tools: bool
    constrained: bool
    """Whether a grammar holds the answer: for a schema, or for a call that must be made."""
    request: Request
    """As a policy reads it."""

    @property
    def structured(self) -> str | None:
        """Why the engine has to parse or constrain the answer, as a reason for the client."""
        return "tools" if self.tools else "schema" if self.constrained else None

    @classmethod
    def of(cls, route: Route, path: str, query: str, body: Body) -> "Ask":
        _screen(route, body)
        native = route == "ollama"
        options = _typed(body.get("options"), dict, {}) if native else body
        names = ("num_predict",) if native else LIMIT_FIELDS
        limits = {name: _typed(options[name], int, -1) for name in names if options.get(name) is not None}
        n = _typed(body.get("n", body.get("n_cmpl")), int, 1)
        stops, kept = _stops(options.get("stop"))
        if stops:
            options = {name: value for name, value in options.items() if name != "stop"} | (
                {"stop": kept} if kept else {}
            )
            body = body | {"options": options} if native else options
        messages = body.get("messages") or ()
        tools = route != "completion" and bool(body.get("tools") or any(m.get("tools") for m in messages))
        constrained = (
            _typed(body.get("response_format"), dict, {}).get("type", "text") != "text"
            or any(body.get(name) not in (None, "") for name in ("format", "json_schema", "structured_outputs"))
            or (tools and body.get("tool_choice") not in (None, "auto", "none"))
        )
        if 0 in limits.values() or not 1 <= n <= MOST_CHOICES or body.get("best_of") not in (None, n):
            raise Unsteerable("setting")
        if constrained and route == "completion":
            raise Unsteerable("schema")
        stream = _typed(body.get("stream"), bool, native)
        streaming = _typed(body.get("stream_options"), dict, {})
        if streaming.get("continuous_usage_stats") or (streaming and not stream):
            raise Unsteerable("setting")
        usage = bool(streaming.get("include_usage"))
        query = query and f"?{query}"
        request = Request.of_body(body | {"messages" if route == "completion" else "prompt": None})
        return cls(route, path, query, body, stream, usage, limits, stops, n, tools, constrained, request)


def _typed(value: Any, kind: type, default: Any) -> Any:
    """A value of the wrong type is left for the upstream to judge."""
    if value is not None and type(value) is not kind:
        raise Unsteerable("setting")
    return default if value is None else value


def _screen(route: Route, body: Body) -> None:
    if body.get("logprobs") is not None and body["logprobs"] is not False:  # on the completions route, 0 asks for some
        raise Unsteerable("logprobs")
    for name, value in body.items():
        if name in _REASONS and (value or (value is not None and name in _ZERO_COUNTS)):
            raise Unsteerable(_REASONS[name])
    if any(body.get(name) is False for name in _NEEDED):
        raise Unsteerable("setting")
    if body.get("reasoning_format") not in (None, "auto", "deepseek"):  # the probes don't tell where its thought goes
        raise Unsteerable("setting")
    if _typed(body.get("custom_params"), dict, {}).get("thinking_budget") is not None:
        raise Unsteerable("setting")
    if route == "completion":
        prompt = body.get("prompt")
        if not isinstance(prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt, str):
            raise Unsteerable("setting")
        if body.get("max_tokens", 0) is None:  # 16 on one release, and no limit on another
            raise Unsteerable("setting")
        return
    template = _typed(body.get("chat_template_kwargs"), dict, {})
    switches = (template.get("enable_thinking"), template.get("thinking"), body.get("think"))
    efforts = (body.get("reasoning_effort"), _typed(body.get("reasoning"), dict, {}).get("effort"))
    disabled = isinstance(thinking := body.get("thinking"), dict) and thinking.get("type") == "disabled"
    if disabled or any(switch is False for switch in switches) or "none" in efforts or "off" in efforts:
        raise Unsteerable("thinking_off")
    if template.get("force_nonempty_content"):  # the parser makes an answer of all the thought that it has seen
        raise Unsteerable("setting")
    messages = body.get("messages")
    if not messages:
        raise Unsteerable("setting")
    if messages[-1].get("role") == "assistant":
        raise Unsteerable("prefill")
    for message in messages:
        parts = content if isinstance(content := message.get("content"), list) else ()
        if message.get("images") or any(isinstance(part, dict) and part.get("type") != "text" for part in parts):
            raise Unsteerable("media")


def _stops(given: Any) -> tuple[tuple[str, ...], list[str]]:
    """The stop strings for the proxy to apply to the answer, and the special tokens that stay with the engine."""
    stops = [given] if isinstance(given, str) else _typed(given, list, [])
    if len(stops) > MOST_STOPS or not all(isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP for stop in stops):
        raise Unsteerable("stop")
    # A client that stops at a marker of the thinking does mean the thought.
    if any("think>" in stop or ("<" in stop and any(stop in marker for marker in _MARKERS)) for stop in stops):
        raise Unsteerable("stop")
    kept = [stop for stop in stops if _SPECIAL_TOKEN.fullmatch(stop)]
    return tuple(stop for stop in stops if stop not in kept), kept
