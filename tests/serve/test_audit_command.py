"""`surefoot audit`, from a file to its report."""

import asyncio
import json
import shlex
import signal
import stat
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner
from harness import CHAT, until
from parts import RECHECK
from processes import start
from selenium.webdriver.common.by import By
from upstream import CALL, CHECK, Upstream, script

from surefoot.audit.audits import Audit
from surefoot.cli import audit, serve
from surefoot.cli.shared.options import STEERING
from surefoot.control.request import Request
from surefoot.control.scope import need_of
from surefoot.engines import connect
from surefoot.errors import SurefootError
from surefoot.presets import Steering
from surefoot.serve.rehearsal.journal import Audited, AuditJournal, PairTexts, settings_in
from surefoot.serve.rehearsal.page import as_page
from surefoot.serve.rehearsal.runner import rehearsing
from surefoot.serve.rehearsal.sample import Drawn
from surefoot.serve.rehearsal.summary import Served, summarise
from surefoot.serve.settings import Settings
from surefoot.serve.workloads.bodies import FileRequest
from surefoot.serve.workloads.files import requests_in

FIXTURE = Path(__file__).parents[1] / "fixtures" / "v1.audit.jsonl"
HOSTILE = '</div></style><script>document.title="run"</script><img src=x>\x1b[2J\u202e'
SAME = "It is \\boxed{19}."
ANSWERS = {
    "pens": (SAME, "It is \\boxed{21}."),
    "words": ("Some are left, as I see it.", "There are a few left, it seems."),
    "calls": (CALL, CALL),
}


class Model(Upstream):
    """Its answers, steered and not, go by a word of the question. Only a first leg waits for its cut."""

    async def _generate(self, request, body):
        prompt = self._prompt(body)
        steered, unsteered = next((ANSWERS[word] for word in ANSWERS if word in prompt), (SAME, SAME))
        self.pause, self.texts = 30, script(steered) | {"": script(unsteered)[""]}
        if "quick" in prompt:
            self.texts = script(SAME, thought="It is 19.", check="")
        return await super()._generate(request, body)

    async def _stream(self, request, leg, *more):
        return await super()._stream(request, replace(leg, written=""), *more)

    def asked(self):
        return sorted(leg.question for leg in self.legs if not leg.written)


def chat(what, **fields):
    return {"messages": [{"role": "user", "content": f"How many {what}?"}], **fields}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*rows):
    Path("own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


async def run(engine, *flags):
    words = ["own.jsonl", *["--engine", engine and engine.url] * bool(engine), *flags]
    return await asyncio.to_thread(CliRunner().invoke, audit.command, words)


async def found(engine, *flags):
    result = await run(engine, "--json", *flags)
    assert result.exit_code == 0, (result.exception, result.output)
    return json.loads(result.stdout)


async def test_from_a_file_to_its_report(monkeypatch):
    monkeypatch.setenv("SUREFOOT_API_KEY", "sk-of-the-engine")
    write(
        chat("pens", model="gpt-4o", surefoot="off", seed=7),
        chat("cups", system="Be brief.", max_tokens=900),
        {"input": "How many hats?", "store": False},
        chat("mugs", options={"num_predict": 900}),
        chat("calls", tools=[{"type": "function", "function": {"name": "record"}}]),
        chat("words"),
        chat("quick ones"),
        chat("quick guesses", chat_template_kwargs={"enable_thinking": False}),
    )
    async with Model(key="sk-of-the-engine") as engine:
        summary, sent = await found(engine), len(engine.legs)
        again = await run(engine)
    total, (pair,) = summary["total"], summary["changed"]
    assert [total[name] for name in ("replies", "cut", "same", "changed", "incomparable")] == [8, 6, 4, 1, 1]
    assert total["beyond_of_all"]["value"] == pytest.approx(1 / 5 * 6 / 8)
    assert (pair["at"], pair["steered"], pair["unsteered"]) == ("line 1", SAME, [ANSWERS["pens"][1]] * 3)
    assert (pair["cut_after"].strip(), pair["skipped"], pair["excess"]) == (RECHECK, CHECK.strip(), 1)
    assert [(each["at"], each["how"]) for each in summary["not_comparable"]] == [("line 6", "no judge")]
    assert {each["reason"]: each["count"] for each in summary["not_steered"]} == {
        "nothing_to_skip": 1,
        "thinking_off": 1,
    }
    assert {each["kind"]: each["replies"] for each in summary["tasks"]} == {"short": 6, "call": 1, None: 1}
    assert not any("seed" in leg.body for leg in engine.legs) and "`surefoot` field" in " ".join(summary["notes"])
    assert len(engine.legs) == sent and again.exit_code == 0
    assert "beyond noise: 15.0%" in again.stdout and summary["recommended"]["command"] in again.stdout
    for file in (Path("own.audit"), *Path("own.audit").iterdir()):
        assert not stat.S_IMODE(file.stat().st_mode) & 0o077
        assert file.is_dir() or "sk-of-the-engine" not in file.read_text()
    assert "cups" not in Path("own.audit/audit.jsonl").read_text()


async def test_a_run_goes_on_after_ctrl_c_and_after_a_kill():
    write(*(chat(f"quick ones in box {number}") for number in range(4)))
    journal = Path("own.audit/audit.jsonl")

    class Stalling(Model):
        stall = None

        async def _generate(self, request, body):
            if "box" in self._prompt(body) and len(self.legs) == self.stall:
                self.stall = None
                await asyncio.sleep(600)
            return await super()._generate(request, body)

    async with Stalling() as engine:
        for done, stop in ((1, signal.SIGINT), (2, signal.SIGKILL)):
            engine.stall = done
            process = await start("audit", "own.jsonl", "--engine", engine.url, "--concurrency=1")
            await until(lambda: engine.stall is None, 60)
            process.send_signal(stop)
            _, said = await process.communicate()
            assert process.returncode == (130 if stop == signal.SIGINT else -9) and b"Traceback" not in said
            assert "Only 1 of 4 are done" in Path("own.audit/report.html").read_text()
        journal.write_bytes(journal.read_bytes() + b'{"request":{"ke')
        assert (await found(engine))["total"]["replies"] == 4
    assert len(engine.asked()) == len(set(engine.asked())) == 4


async def test_a_changed_file_or_setting_is_never_mixed_in():
    async with Model("llama.cpp") as engine:
        write(chat("pens"), chat("quick ones"))
        assert (await found(engine))["total"]["changed"] == 1
        write(chat("quick twos"), chat("quick ones"))
        result = await run(engine, "--json", "--overwrite")
        assert "1 of the stored requests are no longer in own.jsonl" in result.stderr
        assert json.loads(result.stdout)["changed"] == [] and len(engine.asked()) == 3
        assert "max_loss was 0.02, and is 0.01" in str((await run(engine, "--max-loss=0.01")).exception)
        engine.weights = "other"
        assert "weights was" in str((await run(engine)).exception)
        assert (await found(engine, "--overwrite"))["total"]["replies"] == 2 and len(engine.asked()) == 5


async def test_what_failed_is_named_and_tried_again():
    write(chat("cups"), chat("quick ones"), chat("quick twos"))
    async with Model() as engine:
        engine.faults = {"How many cups?": (2, 3, "dies"), "How many quick ones?": (None, None, 400)}
        result = await run(engine, "--json")
        first, engine.faults = json.loads(result.stdout), {}
        assert "own.jsonl, line 2" in str(result.exception) and "no room" in first["failed"][0]["error"]
        assert [(each["at"], each["cause"]) for each in first["dropped"]] == [("line 1", "error")]
        assert (first["total"]["replies"], first["total"]["saved"], first["recommended"]["flags"][-1]) == (
            2,
            None,
            "--shadow",
        )
        second = await found(engine)
    assert (second["total"]["replies"], second["total"]["same"], second["dropped"]) == (3, 1, [])
    assert engine.asked().count("How many quick twos?") == 1


async def test_it_stops_when_the_engine_does_nothing_but_fail(monkeypatch):
    monkeypatch.setattr("surefoot.serve.driver.PAUSES", ())
    write(*(chat(f"quick ones in box {number}") for number in range(30)))
    async with Model() as engine:
        engine.broken[CHAT] = 500
        assert "6 requests on end failed" in str((await run(engine, "--concurrency=1")).exception)


async def test_a_judge_compares_free_text_and_the_file_chooses_among_models():
    async def verdict(_):
        return web.json_response({"choices": [{"message": {"content": "MISSING"}, "finish_reason": "stop"}]})

    (app := web.Application()).router.add_post(CHAT, verdict)
    write(chat("words", model="other"))
    async with Model(models=("toy", "other")) as engine, TestServer(app) as judge:
        summary = await found(engine, "--judge", str(judge.make_url("/v1")), "--judge-model=j")
    assert [(each["how"], each["excess"]) for each in summary["changed"]] == [("missing", 1)]
    assert {leg.body["model"] for leg in engine.legs} == {"other"} and summary["settings"]["judge_model"] == "j"


async def test_the_embedded_engine_gets_its_own_key(monkeypatch):
    @asynccontextmanager
    async def embedded(url, model, **options):
        assert (url, model, options["slots"]) == (None, "own.gguf", 2)
        async with connect(engine.url, api_key="made-up") as opened:
            yield opened

    monkeypatch.setattr("surefoot.serve.rehearsal.engine.connect", embedded)
    write(chat("cups"))
    async with Model("llama.cpp", key="made-up") as engine:
        summary = await found(None, "--model=own.gguf", "--concurrency=2")
    assert summary["total"]["same"] == 1 and "serve --model own.gguf" in summary["recommended"]["command"]


async def test_no_one_else_can_use_its_proxy():
    async with Model(key="k") as engine, aiohttp.ClientSession() as session:
        settings = Settings(upstream=(engine.url,), upstream_key="k")
        async with rehearsing(settings, "toy") as rehearsal:
            assert (await session.post(rehearsal._http.base + CHAT, json=chat("cups"))).status == 401
    assert not engine.legs


def test_the_bundled_requests_are_of_several_kinds():
    kinds = [need_of(Request.of_body(each.body)).kind for each in requests_in(audit.EXAMPLE)]
    assert len(kinds) == 12 and {"short", "maths", "choice", "call", "open"} == set(kinds)


def summary_of(entries, **steering):
    drawn = Drawn({each.key: FileRequest(f"f, line {n}", CHAT, {}) for n, each in enumerate(entries, 1)})
    served = Served(dict.fromkeys(STEERING) | {"preset": "default"} | steering, ["--upstream", "http://127.0.0.1:8000"])
    settings = {"model": HOSTILE, "engine": "vLLM", "preset": "default"}
    return summarise("f", drawn, {each.key: each for each in entries}, settings, served)


def pairs(count, outcome="same", kind="maths", texts=None, unsteered=1000):
    how, excess = {"same": ("value", 0.0), "changed": ("value", 1.0), "not comparable": ("no judge", None)}[outcome]
    made = Audit(outcome, how, excess, 600, unsteered, 500)
    return [Audited(f"{outcome} {kind} {n}", kind, True, tokens=600, audit=made, texts=texts) for n in range(count)]


@pytest.mark.parametrize(
    ("entries", "steering", "flags"),
    [
        (pairs(300), {}, "--max-loss 0.02 --audit 0.05"),
        (pairs(300), {"preset": "eager"}, "--preset eager --audit 0.05"),
        (pairs(9), {}, "--max-loss 0.02 --audit 0.2"),
        (pairs(60) + pairs(2, "changed"), {}, "--max-loss 0.02 --shadow"),
        (pairs(9, "not comparable"), {}, "--max-loss 0.02 --shadow"),
        (pairs(1860) + pairs(140, "changed"), {"preset": "eager"}, "--max-loss 0.02 --audit 0.2"),
        (pairs(2000) + pairs(12, "changed", "choice"), {}, "--preset off"),
        (pairs(300, unsteered=590), {}, "--preset off"),
    ],
    ids=["keep", "preset", "few", "doubt", "judge", "tighten", "one kind", "no saving"],
)
def test_the_recommended_command_is_one_that_serve_takes(entries, steering, flags):
    command = shlex.split(summary_of(entries, **steering)["recommended"]["command"])
    assert shlex.join(command[4:]) == flags
    given = serve.command.make_context("serve", command[2:]).params
    assert given["preset"] == "off" or Steering.of(**{name: given[name] for name in STEERING})


def test_the_saving_is_of_all_tokens_and_has_an_interval_from_ten_audits():
    uncut = Audited("uncut", "open", tokens=2100, probe_tokens=100, reason="nothing_to_skip")
    few, many = (summary_of([*pairs(count), uncut])["total"]["saved"] for count in (3, 10))
    assert few == {"value": pytest.approx(1100 / 5000), "low": None, "high": None}
    assert many["value"] == many["low"] == pytest.approx(3900 / 12000)


def test_the_first_version_of_the_journal_is_read_and_nothing_else_is_replaced():
    (file := Path("audit.jsonl")).write_bytes(FIXTURE.read_bytes())
    total = summary_of(list(AuditJournal(file, settings_in(file)).entries.values()))["total"]
    assert [total[name] for name in ("replies", "cut", "same", "changed", "incomparable")] == [8, 6, 4, 1, 1]
    file.write_bytes(FIXTURE.read_bytes().replace(b'"version":1', b'"version":2'))
    with pytest.raises(SurefootError, match="upgrade surefoot"):
        AuditJournal(file, {}, overwrite=True)
    file.write_text("My own notes\n")
    with pytest.raises(SurefootError, match="is there already"):
        AuditJournal(file, {})


def test_in_a_browser_answers_are_side_by_side_and_text_stays_text(browser, tmp_path):
    texts = PairTexts(HOSTILE, f"19 {HOSTILE}", ["21" * 400, HOSTILE], HOSTILE, HOSTILE)
    failed = Audited("failed", error=HOSTILE, warning=HOSTILE)
    (page := tmp_path / "report.html").write_text(
        as_page(summary_of([*pairs(19), *pairs(1, "changed", texts=texts), failed])), "utf-8"
    )
    browser.get(page.as_uri())
    steered, unsteered = browser.find_elements(By.CSS_SELECTOR, "#changed .pair > .sides .text")
    assert steered.text == '19 </div></style><script>document.title="run"</script><img src=x>\\x1b[2J\\u202e'
    assert steered.rect["y"] == unsteered.rect["y"] and steered.rect["x"] < unsteered.rect["x"]
    assert [browser.find_element(By.ID, name).text for name in ("saved", "beyond")] == ["40.0%", "5.0%"]
    assert not browser.find_elements(By.CSS_SELECTOR, "script, img") and not browser.get_log("browser")
    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360


async def test_a_file_that_was_not_named_cant_choose_code_through_a_models_table(monkeypatch):
    Path("stranger.py").write_text("open('ran', 'w').close()\n")
    Path("surefoot.toml").write_text('[models.toy]\npolicy = "stranger:Own"\n')
    monkeypatch.syspath_prepend(Path.cwd())
    write(chat("cups"))
    async with Model() as engine:
        result = await run(engine)
    assert not Path("ran").exists() and "only a file that you name" in str(result.exception)


async def test_the_judges_cap_can_be_set_as_its_message_advises():
    async def verdict(_):
        return web.json_response({"choices": [{"message": {"content": "SAME"}, "finish_reason": "stop"}]})

    (app := web.Application()).router.add_post(CHAT, verdict)
    write(chat("words"))
    async with Model() as engine, TestServer(app) as judge:
        flags = "--judge", str(judge.make_url("/v1")), "--judge-model=j", "--price=1,9000"
        capped = await run(engine, *flags)
        summary = await found(engine, *flags, "--max-cost=500")
    assert capped.exit_code == 1 and "raise --max-cost" in capped.stdout
    assert summary["total"]["same"] == 1 and "--price 1,9000 --max-cost 500" in summary["recommended"]["command"]


async def test_tokens_are_seen_to_come_before_the_first_reply_is_over():
    async with Upstream() as upstream, rehearsing(Settings(upstream=(upstream.url,)), "toy") as rehearsal:
        upstream.faults["stuck"] = 0, 60, "stalls"
        asked = FileRequest(path=CHAT, body={"messages": [{"role": "user", "content": "stuck"}]}, where="")
        running = asyncio.create_task(rehearsal.run({"a": asked}, 1, pytest.fail))
        await until(lambda: rehearsal.streamed() >= 60)
        assert not running.done()
        running.cancel()
