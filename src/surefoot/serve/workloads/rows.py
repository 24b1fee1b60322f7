"""Find the request in a row of a log, a batch file or a data set. Faults are ValueErrors."""

import re
from typing import Any

from surefoot.engines.base import Body
from surefoot.errors import SurefootError
from surefoot.records import served
from surefoot.records.nesting import CONVERSATIONS, decoded, turns_of
from surefoot.records.rows import Row
from surefoot.serve.workloads.bodies import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    OLLAMA,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    RESPONSES,
    FileRequest,
    response_format,
)

RAW_LIMIT = 4096
"""Tokens, for a raw prompt whose limit is not known. The route's own default is 16."""
_WRAPPERS = ("request", "body", "params", "request_body")
_DEEPEST = 3
_ROUTES = {
    **{"/chat/completions": CHAT, "/completions": COMPLETIONS, "/messages": MESSAGES, "/responses": RESPONSES},
    **{path: path for path in OLLAMA},
}
_QUESTIONS = ("prompt", "question", "problem", "query", "input")
_CHATS = (*CONVERSATIONS, "prompt")
_SETTINGS = ("model", "temperature", "top_p", "max_tokens", "max_completion_tokens", "max_output_tokens", "options")
_ORDERS = ("system", "instruction", "instructions", "think", "store", "previous_response_id")
_OF_A_LOG = (
    *("id", "custom_id", "request_id", "time", "timestamp", "created", "created_at", "date", "latency", "latency_ms"),
    *("duration", "duration_ms", "status", "status_code", "method", "url", "path", "endpoint", "headers", "api_key"),
    *("response", "choices", "usage", "answer", "completion", "output", "finish_reason", "source", "tags"),
)
_OF_THE_SENDER = ("model", "stream", "stream_options", "n", "n_cmpl", "best_of", "anthropic_version")
_ANTHROPIC = ("system", "stop_sequences", "anthropic_version", "output_config")
_BLOCKS = ("tool_use", "tool_result", "image", "document", "redacted_thinking")
_STORED = ("previous_response_id", "conversation", "background")
_OF_RESPONSES = {"model", "instructions", "max_output_tokens", "reasoning", "store", "text", "tools", *_STORED}
_TEMPLATE = re.compile(r"\s*(?:<s>|<bos>)?(?:<[|｜][\w▁]{1,40}[|｜]>|<start_of_turn>|\[(?:INST|SYSTEM_PROMPT|gMASK)\])")


class LeftOut(SurefootError):
    """A sound row that is not to be sent."""

    def __init__(self, where: str, why: str) -> None:
        super().__init__(f"{where}: {why}.")
        self.why = why


def is_request(row: Row) -> bool:
    """And not a problem, to which `eval` would add an instruction."""
    fields, _ = _unwrapped(row.fields)
    if fields is not row.fields or fields.get("format") == served.FORMAT:
        return True
    if _lists_options(fields):
        return False
    sampled = not fields.keys().isdisjoint(_SETTINGS)
    if any(turns_of(fields.get(name)) for name in (*_CHATS, "input")):
        return sampled or "answer" not in fields
    return "answer" not in fields and (sampled or not fields.keys().isdisjoint(_ORDERS) or _offers_flat_tools(fields))


def _lists_options(fields: Body) -> bool:
    """Of a question. A logged reply has `choices` too, and Ollama's request `options`."""
    for given in (decoded(fields.get(name)) for name in ("choices", "options", "endings")):
        if isinstance(given, list) and given and not isinstance(given[0], dict):
            return True
        if isinstance(given, dict) and any(len(str(name)) == 1 or name == "label" for name in given):
            return True
    return False


def _offers_flat_tools(fields: Body) -> bool:
    """As only the responses route has them."""
    tools = fields.get("tools") if "input" in fields else None
    return isinstance(tools, list) and any(isinstance(t, dict) and "type" in t and "function" not in t for t in tools)


def request_in(row: Row) -> FileRequest | None:
    """None for a further choice of a request that the proxy has recorded."""
    if row.fields.get("format") == served.FORMAT:
        return _recorded(row)
    fields, route = _unwrapped(row.fields)
    if _lists_options(fields):
        raise ValueError("this is a question with options among requests, so write them into its prompt")
    path = next((path for ending, path in _ROUTES.items() if route.endswith(ending)), None)
    if route and not path and not any(turns_of(fields.get(name)) for name in CONVERSATIONS):
        raise LeftOut(row.where, "its route is not one that makes a reply")
    return _made(row.where, path, fields)


def _unwrapped(fields: Body) -> tuple[Body, str]:
    """With the route of an API that it names, if any."""
    route = ""
    for _ in range(_DEEPEST + 1):
        for name in ("url", "path", "endpoint"):
            if isinstance(given := fields.get(name), str) and ("/v1/" in given or given.startswith("/")):
                route = given.partition("?")[0].rstrip("/")
        inside = (decoded(fields.get(name)) for name in _WRAPPERS)
        wanted = {*_CHATS, *_QUESTIONS, *_WRAPPERS}
        if not (inner := next((each for each in inside if isinstance(each, dict) and each.keys() & wanted), None)):
            break
        fields = inner
    return fields, route


def _recorded(row: Row) -> FileRequest | None:
    fields = row.fields
    if fields.get("version") != served.VERSION:
        raise ValueError("the record has a format that this release lacks, so upgrade surefoot")
    _, dash, choice = str(fields.get("id")).rpartition("-")
    if dash and choice.isdecimal() and choice != "0":
        return None
    if fields.get("tools"):
        raise LeftOut(row.where, "the record doesn't keep its tools")
    body: Body = {name: fields[name] for name in ("model", "messages", "prompt") if name in fields}
    if fields.get("schema") is not None:
        body["response_format"] = response_format(fields["schema"])
    if fields.get("effort"):
        body["reasoning_effort"] = fields["effort"]
    if isinstance(prompt := body.get("prompt"), str) and fields.get("system"):
        body["messages"] = [{"role": "system", "content": fields["system"]}, {"role": "user", "content": prompt}]
    return _made(row.where, None, body)


def _made(where: str, path: str | None, fields: Body) -> FileRequest:
    body = {name: each for name, each in fields.items() if each is not None and name not in _OF_A_LOG}
    body = {name: each for name, each in body.items() if not (name in ("thinking", "reasoning") and type(each) is str)}
    if "tools" in body:
        body["tools"] = decoded(body["tools"])
    if not (isinstance(body.get("tools", []), list) and isinstance(body.get("options", {}), dict)):
        raise ValueError("'tools' must be a list, and 'options' an object")
    if body.get("mcp_servers") or "web_search_options" in body or not all(map(_is_function, body.get("tools", ()))):
        raise LeftOut(where, "it has a tool that the engine itself might run")
    path = path or _route_of(body)
    if path == RESPONSES and any(map(body.get, _STORED)):
        raise LeftOut(where, "it needs a response that an engine has stored")
    name, had_reply = "input" if path == RESPONSES else "messages", False
    if path in (COMPLETIONS, OLLAMA_GENERATE):
        _text(_only(body.get("prompt")))
        body = ({"max_tokens": RAW_LIMIT} if path == COMPLETIONS else {}) | body
    elif path == RESPONSES and isinstance(body.get(name), str):
        _text(body[name])
    else:
        body = body if path == RESPONSES else _with_messages(body, path)
        turns = _asking(body.get(name), name, prefills=body.get("continue_final_message") is True)
        body, had_reply = body | {name: turns}, len(turns) < len(body[name])
    model = body.get("model")
    body = {name: each for name, each in body.items() if name not in _OF_THE_SENDER}
    request = FileRequest(where, path, body, model if isinstance(model, str) else None, had_reply)
    return request.as_chat() if path == MESSAGES and "max_tokens" not in body else request


def _only(given: object) -> object:
    return given[0] if isinstance(given, list) and len(given) == 1 else given


def _is_function(tool: object) -> bool:
    return not isinstance(tool, dict) or tool.get("type") in (None, "function", "custom")


def _route_of(body: Body) -> str:
    turns = next(filter(None, (turns_of(body.get(name)) for name in _CHATS)), [])
    shaped = isinstance(body.get("format"), dict) or body.get("format") == "json"
    if shaped or body.keys() & {"options", "think", "keep_alive"}:
        return OLLAMA_GENERATE if "prompt" in body and not turns else OLLAMA_CHAT
    if turns:
        parts = [each for turn in turns if isinstance(turn.get("content"), list) for each in turn["content"]]
        blocks = any(isinstance(each, dict) and each.get("type") in _BLOCKS for each in parts)
        schemas = any(isinstance(each, dict) and "input_schema" in each for each in body.get("tools", ()))
        thinks = isinstance(body.get("thinking"), dict) and "budget_tokens" in body["thinking"]
        ordered = "max_tokens" in body or isinstance(body.get("system"), list)
        signs = body.keys() & set(_ANTHROPIC[0 if ordered else 1 :])
        return MESSAGES if blocks or schemas or thinks or signs else CHAT
    if isinstance(given := body.get("input"), list) or (given and body.keys() & _OF_RESPONSES):
        return CHAT if "instruction" in body or "messages" in body else RESPONSES
    prompt = _only(body.get("prompt"))
    return COMPLETIONS if isinstance(prompt, str) and _TEMPLATE.match(prompt) else CHAT


def _with_messages(body: Body, path: str) -> Body:
    """Under that name, from whichever fields hold the conversation or the question."""
    name = next((name for name in _CHATS if turns_of(body.get(name))), None)
    if name is None and "messages" in body:
        return body  # whose fault is yet to be named
    if name:
        messages = turns_of(body[name])
    else:
        asked = _only(next((body[name] for name in _QUESTIONS if body.get(name)), None))
        texts = [_text(each) for each in (body.get("instruction"), asked) if each]
        if not texts:
            raise ValueError("there are no 'messages', and no 'prompt' or 'input'")
        messages = [{"role": "user", "content": "\n\n".join(texts)}]
    taken = {*_CHATS, *_QUESTIONS, "instruction"}
    if path != MESSAGES and body.get("system"):
        messages, taken = [{"role": "system", "content": body["system"]}, *messages], taken | {"system"}
    return {"messages": messages} | {name: each for name, each in body.items() if name not in taken}


def _text(given: object) -> str:
    if not (isinstance(given, str) and given.strip()):
        raise ValueError("the prompt must be one text")
    return given


def _asking(turns: Any, name: str, prefills: bool) -> list[Body]:
    """Without the old reply, which the model would otherwise go on from."""
    if not (isinstance(turns, list) and all(isinstance(each, dict) for each in turns)):
        raise ValueError(f"'{name}' must be a list of objects with 'role' and 'content'")
    kept: list[Body] = list(turns)
    while kept and not prefills and _is_reply(kept[-1]):
        kept.pop()
    if not any(map(is_asked, kept)):
        raise ValueError(f"'{name}' must have a user's turn")
    return kept


def _is_reply(turn: Body) -> bool:
    return turn.get("role") == "assistant" or turn.get("type") in ("reasoning", "function_call")


def is_asked(turn: Body) -> bool:
    return turn.get("role") == "user" and isinstance(turn.get("content"), str | list)
