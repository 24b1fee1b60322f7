"""What the plugins for servers do with each request: its wishes, its group and its counts."""

import json
import logging
import subprocess
import sys
from array import array
from types import SimpleNamespace as Space
from unittest.mock import MagicMock

import pytest
from prometheus_client import REGISTRY
from test_plugins import CUT, OUTPUTS, PROMPT, TOY

from surefoot.errors import SurefootError
from surefoot.plugins import sglang
from surefoot.plugins.host import Asked, Host
from surefoot.plugins.wishes import Wishes

PLAIN = Asked(None, None, (), None, False)
ENDED, WHOLE = TOY.encode(OUTPUTS["default"]), TOY.encode(OUTPUTS["off"])


@pytest.fixture
def host(request, monkeypatch):
    """Each test has a model of its own, and so its own counts."""

    def make(counts=True, **settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"SUREFOOT_{name.upper()}", value)
        return Host(TOY, request.node.name, logging.getLogger("surefoot"), counts)

    def counted():
        samples = (each for family in REGISTRY.collect() for each in family.samples)
        return {
            (each.name[len("surefoot_plugin_") : -len("_total")], *list(each.labels.values())[1:]): each.value
            for each in samples
            if each.labels.get("model") == request.node.name and each.name.endswith("_total") and each.value
        }

    make.counted = counted
    return make


@pytest.mark.parametrize("preempted_every", [1, 7, 1000])
def test_a_reply_is_counted_once_through_preemptions_and_drafts(host, preempted_every):
    server = host()
    for length in range(len(ENDED) + 1):
        if length % preempted_every == 0 and (preempted_every > 1 or length < 3 or length > CUT - 2):
            driver = server.driver(PLAIN, PROMPT)
        driver.next(ENDED[:length], ENDED[length : length + 3])
    assert host.counted() == {
        ("requests", "default", "steered"): 1,
        ("tokens", "default", "steered"): len(ENDED),
        ("squared_tokens", "default", "steered"): len(ENDED) ** 2,
        ("injected_tokens", "default"): len(TOY.encode(driver.applied[0].text)),
        ("decisions", "default", "end", "applied"): 1,
    }


@pytest.mark.parametrize(
    ("asked", "prompt", "labels"),
    [
        (PLAIN._replace(arguments={"surefoot": " Off"}), PROMPT, ("off", "off")),
        (PLAIN._replace(arguments={"surefoot": 0}), PROMPT, ("off", "off")),
        (PLAIN._replace(arguments={"surefoot": "fastest"}), PROMPT, ("off", "off")),
        (PLAIN._replace(unsafe=True), PROMPT, ("default", "unsupported")),
        (PLAIN, [10**9], ("default", "unsupported")),
        (PLAIN, TOY.encode("How many?<think>\n\n</think>\n\n"), ("default", "no_thought")),
    ],
)
def test_a_request_that_is_left_alone_is_in_neither_group(host, asked, prompt, labels):
    driver = host(control="0.5").driver(asked, prompt)
    assert [driver.next(WHOLE[:length]) for length in (0, 1, CUT)] == [None] * 3 and driver.idle
    assert host.counted() == {("requests", *labels): 1}


def test_every_rank_draws_the_same_control_group_and_one_counts_it(host):
    first, second = host(control="0.25"), host(counts=False)
    prompts = [TOY.encode(f"<|user|>How many is {number}?<|assistant|>") for number in range(200)]
    drivers = [first.driver(PLAIN, prompt) for prompt in prompts]
    assert [each.done for each in drivers] == [second.driver(PLAIN, prompt).done for prompt in prompts]
    control = [each for each in drivers if each.done]
    assert {each.next(WHOLE[:length]) for each in control for length in (0, CUT, len(WHOLE))} == {None}
    assert 30 < len(control) == host.counted()["requests", "default", "control"] < 70
    assert host.counted()["tokens", "default", "control"] == len(control) * len(WHOLE)


@pytest.mark.parametrize("settings", [{"control": "2"}, {"control": "nan"}, {"control": "half"}, {"shadow": "1"}])
def test_a_setting_that_cannot_be_kept_stops_the_server(host, settings):
    with pytest.raises(SurefootError, match=f"SUREFOOT_{next(iter(settings)).upper()}"):
        host(**settings)


WISHES = [
    ({}, None, {}),
    ({}, "off", {"surefoot": "off"}),
    ({"surefoot": False}, "eager", {"surefoot": "off"}),
    ({"surefoot": "careful", "reasoning_effort": "low"}, None, {"surefoot": "careful"}),
    ({"reasoning": {"effort": "high"}}, None, {"surefoot_effort": "high"}),
]


async def through_the_middleware(data, header=None, path="/v1/messages"):
    parts, got = [{"body": data[:5], "more_body": True}, {"body": data[5:]}], []

    async def receive():
        return {"type": "http.request"} | parts.pop(0) if parts else {"type": "http.disconnect"}

    async def app(scope, receive, send):
        while (message := await receive())["type"] == "http.request":
            got.append(message["body"])

    headers = [(b"x-surefoot", header.encode())] if header else []
    await Wishes(app)({"type": "http", "method": "POST", "path": path, "headers": headers}, receive, None)
    return b"".join(got)


@pytest.mark.parametrize(("body", "header", "wishes"), [*WISHES, ({"surefoot": ""}, None, {"surefoot": '""'})])
async def test_vllm_is_told_what_a_client_of_the_proxy_would_say(body, header, wishes):
    got = await through_the_middleware(json.dumps(body | {"vllm_xargs": {"a": 1}, "input": "\ud800"}).encode(), header)
    assert (json.loads(got)["vllm_xargs"], json.loads(got)["input"]) == (wishes | {"a": 1}, "\ud800")


@pytest.mark.parametrize("data", [b"{broken", b"\xff\xfe\xfa", b"[1]", b"[" * 10**5, b'{"vllm_xargs": 3}'], ids=len)
async def test_a_body_that_vllm_will_refuse_is_passed_on_whole(data):
    assert await through_the_middleware(data, "off") == data
    assert await through_the_middleware(b'{"prompt": "a"}', "off", "/tokenize") == b'{"prompt": "a"}'


async def through_sglangs_front(body, header, params):
    async def original(manager, obj, request):
        yield obj.sampling_params

    async def read():
        return body

    request = Space(method="POST", json=read, headers={"x-surefoot": header})
    return [each async for each in sglang._generate(original, None, Space(sampling_params=params), request)]


@pytest.mark.parametrize(("body", "header", "wishes"), WISHES)
async def test_sglang_is_told_the_same_for_each_prompt_of_a_batch(body, header, wishes):
    ((first, second),) = await through_sglangs_front(body, header, [{}, {"custom_params": {"a": 1}}])
    assert (first.get("custom_params", {}), second["custom_params"]) == (wishes, wishes | {"a": 1})


async def test_sglang_refuses_an_unknown_preset():
    for body, params in (({"surefoot": True}, None), ({}, {"custom_params": {"surefoot": "fastest"}})):
        with pytest.raises(ValueError, match="no preset"):
            await through_sglangs_front(body, None, params)


class Req:
    return_logprob = return_sampling_mask = False
    custom_logit_processor = input_embeds = None

    def __init__(self, **given):
        unset = "json_schema regex ebnf structural_tag stop_strs stop_regex_strs beam_width max_new_tokens"
        self.sampling_params = Space(**dict.fromkeys([*unset.split(), "custom_params"]) | given)
        self.origin_input_ids_unpadded, self.output_ids = array("q", PROMPT), array("q", WHOLE[: CUT - 2])


def test_sglang_forces_the_rows_of_the_requests_that_may_be_steered(host, monkeypatch):
    monkeypatch.setattr(sglang.pkgutil, "resolve_name", lambda name: "drafted")
    scheduler = Space(surefoot=host(), disaggregation_mode=Space(value="null"))
    alone = [{"custom_params": {"surefoot": "off", "__surefoot__": "x"}}, {"custom_params": {"thinking_budget": 9}}]
    alone += [{"regex": "a+"}, {"beam_width": 2}, {"custom_params": {"surefoot_effort": "high"}}]
    steered = [{}, {"json_schema": '{"type": "integer"}'}]
    requests = [sglang._create(lambda _, own: Req(**own), scheduler, each) for each in (*steered, *alone)]
    paths = (WHOLE[CUT - 2 : CUT - 1], WHOLE[CUT - 2 : CUT])
    rows = [(each.sampling_params.custom_params or {}) | {"drafted": path} for each in requests for path in paths]
    assert sglang.Processor().forced([*rows, None]) == {1: ENDED[CUT], 3: ENDED[CUT]}
    assert host.counted()["requests", "off", "off"] == 1


@pytest.mark.parametrize(("named", "hooks"), [("", 0), ("other", 0), ("other, surefoot", len(sglang.HOOKS))])
def test_sglang_is_hooked_only_where_the_operator_names_the_plugin(monkeypatch, named, hooks):
    monkeypatch.setitem(sys.modules, "sglang.srt.plugins.hook_registry", registry := MagicMock())
    monkeypatch.setenv("SGLANG_PLUGINS", named)
    sglang.register()
    assert registry.HookRegistry.register.call_count == hooks


def test_an_sglang_that_lacks_a_hooks_place_does_not_start():
    with pytest.raises(SurefootError, match=r"SGLang 1\.0"):
        sglang._start(MagicMock(), Space())


def test_the_counters_wait_for_sglang_to_name_their_folder(tmp_path):
    code = f"""
import os, surefoot.plugins.sglang, surefoot.plugins.tally as tally
os.environ["PROMETHEUS_MULTIPROC_DIR"] = {str(tmp_path)!r}
tally.PluginTally("model", "default", "steered")"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert list(tmp_path.glob("counter_*.db"))
