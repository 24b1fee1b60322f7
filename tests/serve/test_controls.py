"""Steering that is set while the proxy runs, and who may see and set what."""

import asyncio
import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from fickle import ADMIN, CUT, WHOLE, Fickle, audited, bearer, metric, order
from harness import serving, until
from parts import QUESTION, RECHECK
from upstream import CHECK, Upstream

from surefoot.cli.controls import command
from surefoot.errors import SurefootError
from surefoot.serve.dashboard.reasons import REASONS
from surefoot.serve.gate import client_of
from surefoot.serve.settings import Settings

ANN, BOB = "sk-ann", "sk-bob"


def engine():
    upstream = Upstream(models=["toy", "other"])
    upstream.pause = 0
    return upstream


async def presets(proxy):
    """What Ann and Bob get for one model, and Bob for the other."""
    asked = ((ANN, "toy"), (BOB, "toy"), (BOB, "other"))
    replies = [await proxy.ask(model=model, headers=bearer(key)) for key, model in asked]
    return " ".join(got.report["preset"] if got.reports else got.said[1] for got in replies)


async def test_the_narrowest_control_wins_and_off_wins_anywhere():
    async with serving(engine(), admin_key=ADMIN) as proxy:
        for body, expected in [
            ({"preset": "careful"}, "careful careful careful"),
            ({"preset": "eager", "model": "toy"}, "eager eager careful"),
            ({"preset": "paper", "key": ANN}, "paper eager careful"),
            ({"preset": "off"}, "off off off"),
            ({"clear": True}, "paper eager default"),
            ({"preset": "off", "model": "toy"}, "off off default"),
            ({"clear": True, "model": "toy"}, "paper default default"),
            ({"preset": "off", "client": client_of(BOB)}, "paper off off"),
        ]:
            assert (await order(proxy, **body)).chunks[0]["change"]["by"] == "route"
            assert await presets(proxy) == expected
        assert await metric(proxy, "controls", scope="client", setting="off") == 1
        assert (await order(proxy, preset="off", key=BOB)).chunks == [{"change": None}]
        await order(proxy, "undo", change=4)
        await order(proxy, "undo", change=8)
        assert await presets(proxy) == "paper careful careful"
        assert len(await proxy.logged("control", 10)) == 10
        assert not any(key in proxy.log_file.read_text() for key in (ANN, BOB, ADMIN))


async def test_a_wish_can_lower_a_control_and_not_raise_it():
    async with serving(engine(), admin_key=ADMIN, steering={"preset": "eager"}) as proxy:
        await order(proxy, max_loss=0.015)
        got = [(await proxy.ask(surefoot=wish)).report["preset"] for wish in (None, "careful", "eager", "paper")]
    assert got == ["default", "careful", "default", "default"]


async def test_a_model_whose_own_table_says_off_needs_its_own_control():
    settings = {"steering": {"preset": "off"}, "models": {"toy": {"preset": "off"}}}
    async with serving(engine(), admin_key=ADMIN, **settings) as proxy:
        await order(proxy, preset="careful")
        await order(proxy, preset="eager", key=ANN)
        assert await presets(proxy) == "off off careful"
        await order(proxy, preset="balanced", model="toy")
        assert await presets(proxy) == "eager balanced careful"


async def test_an_order_that_makes_no_sense_says_why_and_changes_nothing():
    async with serving(engine(), admin_key=ADMIN) as proxy:
        for route, body, words in [
            ("controls", {}, "either a preset or a max_loss, or clear"),
            ("controls", {"preset": "off", "clear": True}, "or clear"),
            ("controls", {"preset": "off", "modle": "toy"}, "unknown field `modle`"),
            ("controls", {"preset": "fast"}, "no preset 'fast'"),
            ("controls", {"max_loss": 2}, "from 0.001 to 0.25"),
            ("controls", {"preset": "paper", "max_loss": 0.01}, "takes no max_loss"),
            ("controls", {"preset": "off", "model": "tyo"}, "They have listed: other, toy"),
            ("controls", {"preset": "off", "model": ""}, "No upstream has listed"),
            ("controls", {"preset": "off", "key": " "}, "id or its key"),
            ("controls", {"preset": "off", "client": ANN}, "No recent client"),
            ("controls", {"preset": "off", "model": "toy", "key": ANN}, "not both"),
            ("controls", {"clear": True, "model": "toy", "kind": "maths"}, "no guard"),
            ("controls", {"preset": "off", "note": "\x1b[2J"}, "one line"),
            ("undo", {"change": 1 << 70}, "no change of that number"),
        ]:
            got = await order(proxy, route, **body)
            assert got.status == 400 and words in got.errors[0]["message"] and ANN not in got.errors[0]["message"]
        assert (await order(proxy, preset="off", note="x" * 20_000)).status == 413
        assert (await proxy.send("/surefoot/controls", data=b"\xff{", headers=bearer(ADMIN))).status == 400
        assert (await proxy.get("/surefoot/controls", headers=bearer(ADMIN))).status == 405
        assert (await proxy.get("/surefoot/overview?period=year")).status == 400
        assert (await proxy.shown())["history"] == []


async def test_the_command_reaches_a_running_proxy(tmp_path):
    def controls(*words, stdin=None):
        return CliRunner().invoke(command, [f"--state={state}", *words], stdin, catch_exceptions=False).output

    async def followed(*words, **more):
        before, said = proxy.proxy.store.rules, controls(*words, **more)
        await until(lambda: proxy.proxy.store.rules is not before)
        return said

    async with serving(engine(), state=(state := str(tmp_path / "state"))) as proxy:
        await proxy.shown()
        assert controls() == "Steering is as it was set at the start.\n"
        assert "model toy: as set -> off. A complaint" in await followed("off", "--model=toy", "--note=A complaint")
        await followed("careful", "--client-key", stdin=f"{BOB}\n")
        assert await presets(proxy) == "off off careful"
        assert controls().splitlines()[:2] == [f"client {client_of(BOB)}: careful", "model toy: off"]
        await followed("--undo=1")
        assert await presets(proxy) == "default careful careful"
        assert [each["by"] for each in json.loads(controls("--json"))["history"]] == ["command"] * 3
        assert controls("clear") == "It was so already.\n"
        for words, why in [
            (["--model=toy"], "or clear"),
            (["off", "--undo=1"], "only"),
            (["off", "--client-key"], "none"),
        ]:
            with pytest.raises(SurefootError, match=why):
                controls(*words)
    assert "No proxy is using" in controls("off")
    state = tmp_path / "missing"
    with pytest.raises(SurefootError, match="There is no state at"):
        controls("off")
    assert not state.exists()


@pytest.mark.parametrize("keys", [None, f"{ANN}\n{BOB}\n"], ids=["no serve key", "several"])
async def test_only_the_operator_reads_text_and_changes_anything(keys):
    async with serving(upstream := Fickle(), own_key=keys, admin_key=ADMIN, audit=1, keep_text=1) as proxy:
        await audited(proxy, QUESTION, headers={"X-Api-Key": ANN})
        await order(proxy, preset="off", key=BOB, note="Bob's invoice")
        sent = len(upstream.requests)
        for key in (ANN, "", "sk-eve", ADMIN[:-1]):
            allowed = not keys or key == ANN
            for path in ("/surefoot/", "/surefoot/overview", "/surefoot/savings", "/metrics", "/surefoot/texts"):
                got = await proxy.get(path, headers=bearer(key))
                assert got.status == ((403 if "texts" in path else 200) if allowed else 401)
                assert not any(text in got.data.decode() for text in ("Nora", "invoice", *map(client_of, (ANN, BOB))))
            assert (await order(proxy, by=key, clear=True, key=BOB)).status == (403 if allowed else 401)
            assert (await order(proxy, "undo", by=key, change=1)).status == (403 if allowed else 401)
        assert (await proxy.get("/surefoot/other", headers=bearer(ADMIN))).status == 404
        assert (await proxy.ask(headers=bearer(ADMIN))).status == 401
        assert {path for path, *_ in upstream.requests[sent:]} <= {"/metrics", "/v1/models", "/health"}
        assert (await proxy.ask(headers=bearer(BOB))).said == ("forwarded", "off")
        shown, texts = [await proxy.shown(route, headers=bearer(ADMIN)) for route in ("overview", "texts")]
        assert (await proxy.logged("refused"))[0]["path"] == "/surefoot/texts"
    assert shown["history"][0]["why"] == "Bob's invoice" and len(shown["clients"]) == 2
    (thought,), (change,) = texts["thoughts"], texts["changes"]
    assert [what for what, text in thought["thought"] if text.strip()] == ["text", "after", "injected"]
    assert thought["thought"][1][1].strip() == RECHECK and thought["question"] == QUESTION
    assert (change["answer"], change["unsteered"], change["skipped"].strip()) == (CUT, [WHOLE] * 3, CHECK.strip())


async def test_with_no_operators_key_no_route_changes_anything():
    async with serving(engine()) as proxy:
        got = await proxy.send("/surefoot/controls", json={"preset": "off"})
        assert got.status == 403 and "started without one" in got.errors[0]["message"]
        assert (await proxy.get("/surefoot/overview", headers={"Origin": "https://page.example"})).status == 403


async def test_it_is_alive_without_a_key_also_when_it_is_not_ready():
    async with serving(upstream := engine(), own_key=ANN, check_seconds=0.02) as proxy:
        await upstream.die()
        await until(lambda: not proxy.proxy.fleet.replicas[0].http.up)
        assert [(await proxy.get(path)).status for path in ("/surefoot/live", "/health")] == [200, 503]
        assert [each["up"] for each in (await proxy.shown(headers=bearer(ANN)))["replicas"]] == [False]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"keep_text": 1}, "set SUREFOOT_ADMIN_KEY"),
        ({"keep_text": float("nan"), "admin_key": ADMIN}, "from 0 to 365"),
        ({"admin_key": "short"}, "16 characters"),
        ({"admin_key": ADMIN, "own_key": f"{ANN}\n{ADMIN}"}, "must differ"),
        ({"admin_key": ADMIN, "upstream_key": ADMIN}, "must differ"),
        ({"own_key": "\n"}, "one line of ASCII"),
        ({"own_key": f"{ANN}\r\n{BOB}"}, "one line of ASCII"),
    ],
)
def test_unsafe_keys_are_refused(given, words):
    with pytest.raises(SurefootError, match=words):
        Settings(upstream=("127.0.0.1:9",), **given)


def test_the_page_has_advice_for_every_documented_reason():
    text = (Path(__file__).parents[2] / "docs" / "proxy.md").read_text("utf-8")
    rows = text.partition("|Reason|Meaning|\n|---|---|\n")[2].partition("\n\n")[0].splitlines()
    documented = {name for row in rows for name in row.split("|")[1].split("`")[1::2]}
    assert "nothing_to_skip" in documented and documented <= REASONS.keys()


async def test_a_control_holds_for_a_request_that_is_already_queued():
    (upstream := engine()).faults["stuck"] = 0, 1, "stalls"
    async with serving(upstream, admin_key=ADMIN, room=1) as proxy:
        stuck = asyncio.create_task(proxy.ask("stuck"))
        await until(lambda: upstream.fired)
        queued = asyncio.create_task(proxy.ask())
        await until(lambda: len(proxy.proxy.admission.seats) == 2)
        await order(proxy, preset="off")
        stuck.cancel()
        assert (await queued).said == ("forwarded", "off")
