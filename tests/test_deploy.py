"""The chart, the alert rules and the dashboard, by their own tools and against real proxies."""

import asyncio
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml
from harness import Caller, serving, session, until
from prometheus_client.parser import text_string_to_metric_families
from upstream import Upstream, script

from surefoot.cli.serve import command

ROOT = Path(__file__).parents[1]
CHART = ROOT / "deploy" / "chart"
DASHBOARD = json.loads((CHART / "monitoring" / "dashboard.json").read_text())
RULES = yaml.safe_load((CHART / "monitoring" / "alerts.yaml").read_text())
TARGETS = [(panel["title"], target) for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]

helm, promtool = (
    pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not on the PATH") for name in ("helm", "promtool")
)

LEAST = {"image": "surefoot:1", "upstreams": ["http://127.0.0.1:8000"], "secret": {"name": "keys"}}
MODELS = {'Qwen/Qwen3-8B "é"': {"preset": "careful", "max_loss": 0.01}, "other": {"preset": "off"}}
MOST = LEAST | {
    "replicas": 2,
    "secret": {"name": "keys", "apiKey": "engine", "adminKey": "admin", "judgeKey": "judge"},
    "config": {"drain": 300, "room": 0, "queue": 1 << 20, "audit": "0.05", "keep_text": 7, "models": MODELS},
    "state": {"storageClass": "fast"},
    "podMonitor": {"enabled": True, "key": "scrape", "labels": {"release": "watch"}},
    "alerts": {"enabled": True},
    "dashboard": {"enabled": True},
    "service": {"port": 80, "annotations": {"a": "1"}},
    "podLabels": {"team": "ai"},
    "podAnnotations": {"a": "1"},
    "imagePullSecrets": [{"name": "pull"}],
    "nodeSelector": {"disk": "ssd"},
    "tolerations": [{"operator": "Exists"}],
    "extraEnv": [{"name": "TZ", "value": "UTC"}],
    "extraVolumes": [{"name": "policies", "configMap": {"name": "policies"}}],
    "extraVolumeMounts": [{"name": "policies", "mountPath": "/policies"}],
}


@cache
def run(*arguments, given=""):
    return subprocess.run(arguments, input=given, capture_output=True, encoding="utf-8")


def template(values, release="a"):
    return run("helm", "template", release, CHART, "--namespace=ai", "--values=-", given=json.dumps(values))


def rendered(values):
    """By kind and what follows the release's name."""
    done = template(values)
    assert done.returncode == 0, done.stderr
    found = filter(None, yaml.safe_load_all(done.stdout))
    return {each["kind"] + each["metadata"]["name"].removeprefix("a-surefoot"): each for each in found}


def pod_of(values):
    return rendered(values)["StatefulSet"]["spec"]["template"]


def laid_out(values, folder):
    """The container's arguments and variables, with its volumes under a folder. A key is its entry's name, 8 times."""
    found, pod = rendered(values), pod_of(values)["spec"]
    (container,), claims = pod["containers"], found["StatefulSet"]["spec"]["volumeClaimTemplates"]
    volumes = {each["name"]: each for each in pod["volumes"]} | {each["metadata"]["name"]: {} for each in claims}
    for mount in container["volumeMounts"]:
        (place := folder / mount["mountPath"][1:]).mkdir(parents=True)
        if volumes[mount["name"]].get("configMap") == {"name": found["ConfigMap"]["metadata"]["name"]}:
            for name, text in found["ConfigMap"]["data"].items():
                (place / name).write_text(text, "utf-8")
    variables = {
        each["name"]: re.sub("^/", f"{folder}/", each.get("value") or 8 * each["valueFrom"]["secretKeyRef"]["key"])
        for each in container["env"]
    }
    return [each.replace("=/", f"={folder}/") for each in container["args"]], variables


@helm
@pytest.mark.parametrize("values", [LEAST, MOST], ids=["least", "most"])
def test_the_chart_is_valid(values):
    linted = run("helm", "lint", "--strict", CHART, "--values=-", given=json.dumps(values))
    assert linted.returncode == 0, linted.stdout
    schemas = pytest.importorskip("kubernetes_validate")
    own = [each for each in rendered(values).values() if not each["apiVersion"].startswith("monitoring.")]
    assert len(own) == (6 if values is MOST else 4)
    for each in own:
        schemas.validate(each, "1.25", strict=True)


@helm
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"image": "", "upstreams": [], "secret": {}}, ("image", "upstreams", "name")),
        ({"secret": {"name": "keys", "serveKey": ""}, "config": {"open": True}}, ("serveKey", "open")),
        ({"upstreams": ["vllm:8000"], "config": {"audit": 5, "preset": False}}, ("upstreams", "audit", "preset")),
        ({"replicas": 2}, ("config.room",)),
        ({"config": {"keep_text": 7}}, ("secret.adminKey",)),
    ],
)
def test_bad_values_are_refused_by_name(change, words):
    done = template(LEAST | change)
    assert done.returncode and [word for word in words if word not in done.stderr] == []


@helm
def test_a_name_that_no_pod_could_have_is_refused():
    assert "up to 43 letters" in template(LEAST, 44 * "a").stderr


def test_the_chart_has_every_setting_that_it_does_not_make_itself():
    allowed = json.loads((CHART / "values.schema.json").read_text())["properties"]["config"]["properties"]
    made = {"host", "port", "state", "config", "upstream", "upstream_file"}
    unfit = {"open", "allow_host", "model", "window", "slots", "risk"}  # for no key, or no server
    assert {each.name for each in command.params} - made - unfit == allowed.keys() - {"models", "families"}


@helm
def test_the_pod_is_confined_and_has_time_to_drain():
    pod = pod_of(LEAST)["spec"]
    (container,), user = pod["containers"], pod["securityContext"]
    assert user["runAsNonRoot"] and f"\nUSER {user['runAsUser']}\n" in (ROOT / "Dockerfile").read_text()
    assert container["securityContext"]["readOnlyRootFilesystem"] and not pod["automountServiceAccountToken"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + 120
    assert pod_of(MOST)["spec"]["terminationGracePeriodSeconds"] > pause + 300


@helm
def test_new_settings_restart_the_pods_and_new_upstreams_do_not():
    assert pod_of(LEAST | {"upstreams": ["http://127.0.0.1:8001"]}) == pod_of(LEAST)
    assert pod_of(LEAST | {"config": {"audit": 0.05}}) != pod_of(LEAST)


@helm
def test_the_chart_monitors_its_own_pods_with_the_same_files():
    found = rendered(MOST)
    monitor, labels = found["PodMonitor"]["spec"], pod_of(MOST)["metadata"]["labels"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items() >= found["Service"]["spec"]["selector"].items()
    assert endpoint["authorization"]["credentials"] == {"name": "keys", "key": "scrape"}
    assert endpoint["relabelings"][0]["replacement"] == "ai/a-surefoot"
    rules = json.dumps(found["PrometheusRule"]["spec"])
    assert "job=~" not in rules
    assert json.loads(rules.replace(r"job=\"ai/a-surefoot\"", r"job=~\".*surefoot.*\"")) == RULES
    assert json.loads(found["ConfigMap-dashboard"]["data"]["surefoot.json"]) == DASHBOARD


@helm
def test_the_command_reads_the_values_as_they_were_given(tmp_path, monkeypatch):
    served, (arguments, variables) = [], laid_out(MOST, tmp_path)
    monkeypatch.setattr("surefoot.serve.workers.serve", lambda settings, *_: served.append(settings))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    command.main(arguments, standalone_mode=False)
    (settings,) = served
    assert {name: getattr(settings, name) for name in MOST["config"]} == MOST["config"] | {"audit": 0.05}
    assert (settings.own_key, settings.upstream_key, settings.admin_key) == (8 * "serve-key", 8 * "engine", 8 * "admin")
    assert (settings.host, list(settings.upstreams())) == ("0.0.0.0", MOST["upstreams"])
    assert pod_of(MOST)["spec"]["containers"][0]["ports"] == [{"name": "http", "containerPort": settings.port}]


@helm
async def test_a_pod_lives_on_while_it_is_not_ready_and_writes_only_to_its_volumes(tmp_path):
    async with Upstream() as upstream, session() as http:
        values, root = LEAST | {"upstreams": [upstream.url]}, tmp_path / "root"
        (arguments, variables), (container,) = laid_out(values, root), pod_of(values)["spec"]["containers"]
        variables |= {"HOME": f"{root}/home", "SUREFOOT_HOME": f"{root}/home", "TMPDIR": f"{root}/tmp"}
        pod = Caller("", http)
        pod.log_file = tmp_path / "log"
        with pod.log_file.open("wb") as log:
            whole = (sys.executable, "-m", *container["command"], *arguments, "--host=127.0.0.1", "--port=0")
            process = await asyncio.create_subprocess_exec(*whole, env=os.environ | variables, cwd=root, stderr=log)

        async def probed():
            paths = (container[f"{name}Probe"]["httpGet"]["path"] for name in ("startup", "liveness", "readiness"))
            return [(await pod.get(path)).status for path in paths]

        try:
            pod.url = (await pod.logged("listening"))[0]["url"]
            key = {"Authorization": f"Bearer {variables['SUREFOOT_SERVE_KEY']}"}
            assert await probed() == [200, 200, 200]
            assert [(await pod.get("/metrics", headers=each)).status for each in (key, {})] == [200, 401]
            await upstream.die()
            await pod.ask(headers=key | {"X-Surefoot": "off"})
            assert await probed() == [200, 200, 503]
        finally:
            process.terminate()
            await process.wait()
    assert {each.name for each in root.iterdir()} == {"etc", "state", "tmp"} and (root / "state" / "proxy.db").exists()


@promtool
def test_each_alert_fires_when_it_should_and_only_then():
    file = ROOT / "deploy" / "alerts.test.yaml"
    assert (done := run("promtool", "test", "rules", file)).returncode == 0, done.stderr
    cases = [case for group in yaml.safe_load(file.read_text())["tests"] for case in group["alert_rule_test"]]
    tried = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert tried == {(rule["alert"], fires) for rule in RULES["groups"][0]["rules"] for fires in (True, False)}


def filled(query):
    """As Grafana sends it, with every variable at All."""
    return re.sub(r"\$(job|instance|model)", ".*", re.sub(r"\$__(range|rate_interval)", "5m", query))


def evaluate(folder, series, expected):
    """Each series has a value for each minute. Each query has the values that it should give, by their labels."""
    cases = [
        {
            "expr": filled(query),
            "eval_time": "5m",
            "exp_samples": [{"labels": labels, "value": value} for labels, value in samples.items()],
        }
        for query, samples in expected.items()
    ]
    given = [{"series": name, "values": values} for name, values in series.items()]
    file = folder / "queries.json"
    file.write_text(json.dumps({"tests": [{"interval": "1m", "input_series": given, "promql_expr_test": cases}]}))
    assert (done := run("promtool", "test", "rules", file)).returncode == 0, done.stderr


@promtool
def test_shares_of_several_proxies_are_weighed_and_not_added(tmp_path):
    def of(name, instance, labels):
        return f'surefoot_{name}{{job="surefoot", instance="{instance}", {labels}}}'

    maths, code = 'model="m", kind="maths"', 'model="m", kind="code"'
    series = {
        # They generated 1,000,000 and 9,000,000 tokens, of 2,000,000 and 10,000,000.
        of("saved_share", "a", 'bound="value"'): "0.5x5",
        of("saved_share", "b", 'bound="value"'): "0.1x5",
        of("tokens_total", "a", 'kind="kept"'): "0+200000x5",
        of("tokens_total", "a", 'kind="prompt"'): "0+900000x5",
        of("tokens_total", "b", 'kind="kept"'): "0+1800000x5",
        of("changed_beyond_noise", "a", f'{maths}, bound="value"'): "0.08x5",
        of("changed_beyond_noise", "b", f'{maths}, bound="value"'): "0.04x5",
        of("changed_beyond_noise", "b", f'{code}, bound="value"'): "0.5x5",
        of("audits_total", "a", f'{maths}, outcome="same"'): "0+200x5",
        of("audits_total", "a", f'{maths}, outcome="incomparable"'): "0+900x5",
        of("audits_total", "b", f'{maths}, outcome="same"'): "0+600x5",
        of("audits_total", "b", f'{code}, outcome="changed"'): "0 1 2x3",
    }
    percent = {title: f"round(100 * ({target['expr']}))" for title, target in TARGETS}
    expected = {
        percent["Tokens saved, of all traffic"]: {'{bound="value"}': 17},
        percent["Answers changed, in the worst task"]: {'{bound="value"}': 5},
        percent["Answers changed, by task"]: {f'{{{maths}, bound="value"}}': 5, f'{{{code}, bound="value"}}': 50},
    }
    evaluate(tmp_path, series, expected)


async def audited(proxy, upstream, *questions):
    """The audits are held until the replies are cut, since only those need the engine to pause."""
    auditor, held, upstream.pause = proxy.proxy.auditor, [], 3
    with patch.object(auditor, "add", held.append):
        await asyncio.gather(*map(proxy.ask, questions))
        await until(lambda: len(held) == len(questions))
    upstream.pause, before = 0, len(await proxy.logged("audit", 0))
    for job in held:
        auditor.add(job)
    await proxy.logged("audit", before + len(held))


async def scraped(folder):
    """The samples of a proxy to which a little of everything has happened, and of one in shadow."""
    upstream, listed, state = Upstream(texts=script("It is \\boxed{19}.")), folder / "upstreams", folder / "state.db"
    upstream.cached = lambda read, _: read // 2
    upstream.faults = {"Is it moved?": (0, 3, "dies"), "How many drop?": (2, 3, "dies")}
    options = {"audit": 1, "room": 64, "state": str(state), "upstream_file": str(listed), "admin_key": 16 * "k"}
    async with upstream:
        listed.write_text(upstream.url)
        async with serving(upstream.url, **options) as proxy, serving(upstream.url, shadow=True) as shadow:
            await audited(proxy, upstream, *(f"How many is {number}?" for number in range(11)))
            upstream.texts = script(300 * "a") | {"": script(300 * "b")[""]}  # which only a judge could compare
            await audited(proxy, upstream, "How many, in words?", "How many drop?")
            await asyncio.gather(shadow.ask(), proxy.get("/v1/models"), proxy.ask(messages=3))
            with closing(sqlite3.connect(state)) as other:
                other.execute("BEGIN IMMEDIATE")
                await proxy.ask("Is it moved?", reasoning_effort="high")
                await until(lambda: proxy.proxy.store.fault)
            await proxy.send("/surefoot/controls", json={"preset": "off"}, headers={"X-Api-Key": 16 * "k"})
            listed.write_text("rubbish")
            proxy.proxy.reload()
            await asyncio.gather(proxy.logged("reload_failed"), shadow.logged())
            texts = [(await each.get("/metrics")).data.decode() for each in (proxy, shadow)]
    return [
        (sample.name, sample.labels | {"job": "surefoot", "instance": str(number)}, sample.value)
        for number, text in enumerate(texts)
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if not sample.name.endswith("_created")
    ]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    with patch("surefoot.serve.replicas.cut_cost.FREE_SECONDS", 100):
        return asyncio.run(scraped(tmp_path_factory.mktemp("scraped")))


def test_every_metric_label_and_value_that_is_used_is_exported(samples):
    uses = [(target["expr"], target["legendFormat"]) for _, target in TARGETS]
    uses += [(rule["expr"], json.dumps(rule["annotations"])) for rule in RULES["groups"][0]["rules"]]
    uses += [(each["query"], f"{{{{{each['name']}}}}}") for each in DASHBOARD["templating"]["list"][1:]]
    samples = [*samples, ("up", {"job": "surefoot", "instance": "0"}, 1)]
    for query, words in uses:
        known = set()
        for metric, matchers in re.findall(r"\b(surefoot_\w+|up\b)(?:\{(.*?)\})?", query):
            exported = [labels for name, labels, _ in samples if name == metric]
            assert exported, metric
            known |= exported[0].keys()
            for label, sign, values in re.findall(r'(\w+)(=~|!~|!=|=)"(.*?)"', filled(matchers)):
                assert label in exported[0], (metric, label)
                for value in values.split("|"):
                    pattern = value if "~" in sign else re.escape(value)
                    assert any(re.fullmatch(pattern, each[label]) for each in exported), (metric, label, value)
        grouped = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", query)))
        assert {*grouped, *re.findall(r"(?:\{\{(?=\w)|\$labels\.)(\w+)", words)} <= known, query


@promtool
def test_every_query_of_the_dashboard_finds_numbers_in_real_metrics(samples, tmp_path):
    series = {}
    for name, labels, value in samples:
        named = ", ".join(f"{label}={json.dumps(text)}" for label, text in labels.items())
        series[f"{name}{{{named}}}"] = f"0+{value:f}x5" if name.endswith(("_total", "_bucket")) else f"{value:f}x5"
    evaluate(tmp_path, series, {f"count(({each['expr']}) > -Inf) > bool 0": {"{}": 1} for _, each in TARGETS})
