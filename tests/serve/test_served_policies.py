"""`serve --policy FILE.policy`."""

import json
from dataclasses import replace

import pytest
from harness import serving
from upstream import Upstream

from surefoot.cli.serve import command
from surefoot.cli.shared import options
from surefoot.errors import SurefootError
from surefoot.learn import online
from surefoot.presets import FIT, Steering
from surefoot.serve.models import Models
from surefoot.serve.settings import Settings

NOWHERE = ("http://127.0.0.1:1",)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """It was fitted only to code, so it leaves the usual question alone."""
    fit, path = Steering.of().fit, tmp_path_factory.mktemp("policy") / "narrow.policy"
    replace(fit, rules={"code": fit.rules["code"]}).save(path)
    return path


async def test_it_holds_for_the_presets_that_clients_name_and_is_reloaded(narrow, tmp_path):
    (path := tmp_path / "own.policy").write_bytes(narrow.read_bytes())
    upstream, record = Upstream(), tmp_path / "record.jsonl"
    upstream.pause = 0.1
    async with serving(upstream, steering={"policy": str(path)}, check_seconds=0.05, record=str(record)) as proxy:
        for preset in ("default", "careful"):
            got = await proxy.ask(surefoot=preset)
            assert (got.report["preset"], got.said) == (preset, ("watched", "open_request"))
        upstream.pause = 3
        (tmp_path / "next").write_bytes(FIT.read_bytes())
        (tmp_path / "next").replace(path)
        await proxy.logged("reloaded")
        assert (await proxy.ask()).said == ("steered", None)
        path.write_bytes(b"rubbish")
        assert "own.policy" in (await proxy.logged("reload_failed"))[0]["error"]
        assert (await proxy.ask()).said == ("steered", None)
    decided = [json.loads(line)["decisions"][0]["action"] for line in record.read_text().splitlines()]
    assert decided == ["abstain", "abstain", "end", "end"]


async def test_shadow_goes_by_a_models_own(narrow):
    upstream = Upstream(models=["toy", "other"])
    upstream.pause = 0
    async with serving(upstream, shadow=True, models={"toy": {"policy": str(narrow)}}) as proxy:
        for model in upstream.models:
            await proxy.ask(model=model)
        lines = await proxy.logged(count=2)
    assert {line["model"]: line.get("decisions") for line in lines} == {"toy": None, "other": ["end:shadow"]}


def test_a_table_keeps_the_general_file_unless_it_has_no_use_for_it(narrow):
    tables = {"a": {"preset": "careful"}, "b": {"policy": str(FIT)}, "c": {"preset": "paper"}}
    models = Models(Settings(upstream=NOWHERE, steering={"policy": str(narrow), "max_loss": 0.03}, models=tables))
    chosen = [models.steering([name], None) for name in "abd"]
    assert [(each.max_loss, "short" in each.fit.rules) for each in chosen] == [
        (0.01, False),
        (0.03, True),
        (0.03, False),
    ]
    assert models.steering(["c"], None).preset.name == "paper"


def test_a_file_of_settings_names_it_from_its_own_folder(tmp_path):
    (config := tmp_path / "own.toml").write_text('policy = "a.policy"\n[models.b]\npolicy = "mine:Policy"')
    context = command.make_context("serve", ["--config", str(config)])
    assert context.params["policy"] == str(tmp_path / "a.policy")
    assert context.meta[options.MODELS] == {"b": {"policy": "mine:Policy"}}


def test_a_proxy_can_learn_beside_a_file_and_not_beside_a_class(narrow, tmp_path):
    given = {"upstream": NOWHERE, "learn": str(tmp_path), "control": 0.05}
    files = Models(Settings(steering={"policy": str(narrow)}, **given)).files(["a"])
    assert list(online._loaded(files).fit.rules) == ["code"]
    with pytest.raises(SurefootError, match="policy of your own"):
        Settings(steering={"policy": "mine:Policy"}, **given)
