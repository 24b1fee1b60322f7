"""Requests that are huge or deep, and the rows that they leave. benchmarks/stalls.py times them."""

import json
import random

import pytest
from click.testing import CliRunner
from harness import CHAT, serving
from test_forwarding import eager

from surefoot.cli.replay import command as replay
from surefoot.control import scope
from surefoot.learn import online
from surefoot.presets import Steering
from surefoot.records import rows
from surefoot.records.lessons import lessons_in
from surefoot.serve import bodies
from surefoot.serve.apis import STEERED


def nested(depth):
    return b"[" * depth + b"]" * depth


def with_field(body, value):
    return json.dumps(body).encode()[:-1] + b',"metadata":' + value + b"}"


def test_a_body_is_measured_alike_wherever_it_is_sliced():
    rng = random.Random(0)
    texts = ["".join(rng.choices('\\"[]{},é', k=rng.randrange(9))) for _ in range(40)]
    data = json.dumps({"a": texts, 'b\\"': [[{"c": 1, "d": 2}]]}).encode()
    for size in (1, 2, 3, 7, len(data)):
        shape = bodies._Shape()
        for start in range(0, len(data), size):
            shape.add(data[start : start + size])
        assert (shape.values, shape.containers, shape.fields, shape.depth, shape.quoted) == (46, 5, 1, 0, False)


async def test_deep_nesting_gets_a_400_on_every_route(tmp_path):
    async with serving(upstream := eager(), record=str(tmp_path / "record")) as proxy:
        for path in (*STEERED, "/v1/embeddings", "/other"):
            for depth in (bodies.DEEPEST, 965, 100_000):
                async with proxy.session.post(proxy.url + path, data=with_field(proxy.body(), nested(depth))) as got:
                    assert got.status == 400 and "nested too deeply" in await got.text()
        assert not upstream.legs
        content = "How many? " + "[" * 999
        for _ in range(bodies.DEEPEST - 3):
            content = {"type": "thinking", "thinking": content}
        assert (await proxy.ask(content)).status == 200
    assert CliRunner().invoke(replay, [str(tmp_path / "record"), "--simulate"]).exit_code == 0


async def test_too_much_is_forwarded_unparsed_and_far_too_much_is_refused(monkeypatch):
    for name, limit in {"STEERED_BYTES": 9000, "STEERED_VALUES": 500, "STEERED_CONTAINERS": 200}.items():
        monkeypatch.setattr(bodies, name, limit)
    monkeypatch.setattr(bodies, "MOST_VALUES", 2000)
    monkeypatch.setattr("surefoot.serve.dispatch.STEERED_BYTES", 9000)
    async with serving(eager(models=["other"]), upstream := eager()) as proxy:
        for fields in ({"user": "a" * 9000}, {"user": "a" * 5000, "n": 2}, {"ids": [1] * 500}, {"ids": [[]] * 200}):
            data = json.dumps(proxy.body(**fields), indent=0).encode()
            assert (await proxy.send(CHAT, data=data)).said == ("forwarded", "size")
            assert upstream.requests[-1][1] == data
        assert (await proxy.ask(ids=[1] * 500, surefoot=False)).said == ("forwarded", "off")
        assert json.loads(upstream.requests[-1][1]) == proxy.body(ids=[1] * 500)
        for path in (CHAT, "/other"):
            got = await proxy.ask(path=path, ids=[1] * 2000)
            assert got.status == 413 and "2,000 values" in got.errors[0]["message"]
        assert (await proxy.ask(user="," * 5000)).said[0] != "forwarded"


async def test_a_request_is_read_once_for_all_of_its_choices(monkeypatch):
    read, real = [], scope._need_of
    monkeypatch.setattr(scope, "_need_of", lambda request: read.append(request) or real(request))
    async with serving(eager()) as proxy:
        assert len((await proxy.ask(n=4)).finishes) == 4
    assert len(read) == 1


async def test_a_record_has_only_lines_that_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.serve.observe.log.MAX_LINE", 9000)
    odd = [{"prompt": 5, "system": [1]}, {"messages": [{"role": 1, "content": {"a": "\0\u2028"}}]}]
    async with serving(eager(), record=str(record := tmp_path / "record")) as proxy:
        await proxy.ask("a" * 9000)
        assert "over" in (await proxy.logged("record_failed"))[0]["error"]
        for fields in odd:
            await proxy.send(CHAT, json=proxy.body() | fields)
    shown = CliRunner().invoke(replay, [str(record), "--json", "--simulate"])
    assert (shown.exit_code, len(shown.stdout.splitlines())) == (0, 2)


@pytest.mark.parametrize("at", [0, 4])
def test_replay_loses_only_the_bad_rows(tmp_path, monkeypatch, at):
    monkeypatch.setattr(rows, "MAX_LINE", 30_000)
    deep = '{"type":"thinking","thinking":' * 600 + '""' + "}" * 600
    bad = [
        json.dumps({"thinking": "a" * 70_000}),
        f'{{"thinking":"So.","messages":[{{"role":"user","content":{deep}}}]}}',
        '{"format":"surefoot.record","version":1,"thinking":{"a":1},"text":"<think>So.</think>"}',
    ]
    good = ['{"thinking": "So."}'] * 5
    (file := tmp_path / "rows.jsonl").write_text("\n".join(good[:at] + bad + good[at:]))
    shown = CliRunner().invoke(replay, [str(file), "--json"])
    assert [json.loads(line)["id"] for line in shown.stdout.splitlines()] == [*range(1, at + 1), *range(at + 4, 9)]
    assert shown.exit_code == 1 and all(f"line {at + n}:" in shown.stderr for n in (1, 2, 3))


def test_the_learner_loses_only_the_bad_rows(tmp_path):
    (batch := tmp_path / "batch").write_text('{"model": "a", "files": {"pool": 5}}\n{"model": "a", "files": {}}\n')
    assert [bool(fields) for _, fields in lessons_in(batch)] == [False, True]
    good = {"version": 1, "thinking": "So.", "status": "control"}
    deep = ""
    for _ in range(2000):
        deep = {"type": "thinking", "thinking": deep}
    replies = [rows.Row("", 1, fields) for fields in (good | {"prompt": deep}, good)]
    assert online._units_of(replies, Steering.of().detector) == ([], 1)
