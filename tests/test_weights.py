"""Choosing and announcing a download, with the hub's client replaced. tests/live uses the real hub."""

from types import SimpleNamespace

import huggingface_hub
import huggingface_hub.constants
import pytest

from surefoot import SurefootError
from surefoot.engines import DEFAULT_MODEL
from surefoot.engines.inprocess import hub
from surefoot.engines.inprocess.weights import PUBLISHED, find_gguf


def answered(status, **headers):
    error = OSError(f"{status} error")
    error.response = SimpleNamespace(status_code=status, headers=headers)
    return error


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(hub, "time", SimpleNamespace(sleep=waits.append))
    return waits


def failing(monkeypatch, name, *errors):
    """Make one of the client's functions raise each of these in turn, and then work."""
    real, errors = getattr(huggingface_hub, name), list(errors)

    def call(*args, **more):
        if errors:
            raise errors.pop(0)
        return real(*args, **more)

    monkeypatch.setattr(huggingface_hub, name, call)


def cache(folder, repo, *names):
    snapshot = folder / f"models--{repo.replace('/', '--')}" / "snapshots" / "abc"
    for name in names:
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).write_text("GGUF")
    return snapshot


@pytest.fixture
def repos(tmp_path, monkeypatch):
    repos = {}

    def model_info(repo, **_):
        if repo not in repos:
            raise answered(404)
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in repos[repo]])

    def fetch(repo, name, **_):
        (tmp_path / name).write_text('{"model_type": "qwen3"}')
        return tmp_path / name

    monkeypatch.setenv("SUREFOOT_HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda _: SimpleNamespace(size=19_000_000))
    return repos


def test_the_published_gguf_is_announced_and_then_needs_no_network(repos):
    repo, name = PUBLISHED[DEFAULT_MODEL]
    repos[repo] = ["SmolLM3-f16.gguf", name]
    said = []
    path = find_gguf(DEFAULT_MODEL, said.append)
    assert path.name == name and name in said[0] and "19 MB" in said[0]
    repos.clear()
    assert find_gguf(DEFAULT_MODEL, said.append) == path and len(said) == 1


def test_the_fallback_is_announced_and_is_the_same_model(repos):
    said = []
    with pytest.raises(SurefootError, match=f"Can't get {DEFAULT_MODEL} from"):
        find_gguf(DEFAULT_MODEL, said.append)
    assert "weights of the same model" in said[0]


@pytest.mark.parametrize("call", ["model_info", "get_hf_file_metadata", "hf_hub_download"])
def test_a_busy_hub_is_asked_again(call, repos, waits, monkeypatch):
    repo, name = PUBLISHED[DEFAULT_MODEL]
    repos[repo] = [name]
    wrapped = FileNotFoundError("Please check your connection.")
    wrapped.__cause__ = answered(503)
    failing(monkeypatch, call, answered(429, **{"Retry-After": "7"}), wrapped)
    assert find_gguf(DEFAULT_MODEL, print).name == name and waits == [7, 2]


def test_a_data_set_is_asked_for_again_too(repos, waits, monkeypatch, tmp_path):
    (tmp_path / "default" / "test").mkdir(parents=True)
    failing(monkeypatch, "hf_hub_download", answered(503))
    assert hub.fetch_split("o/r", "default", "test", print).exists() and waits == [1]


@pytest.mark.parametrize("fault", [answered(503), ConnectionError("No route")], ids=["busy", "unreachable"])
def test_a_passing_fault_never_brings_another_quantisation(fault, repos, waits, monkeypatch):
    repo, name = PUBLISHED[DEFAULT_MODEL]
    repos |= {repo: [name], DEFAULT_MODEL: ["config.json", "model.safetensors"]}
    failing(monkeypatch, "model_info", *[fault] * (len(hub.PAUSES) + 1 if hasattr(fault, "response") else 1))
    with pytest.raises(SurefootError, match=f"Can't get {repo} .*(503|No route)"):
        find_gguf(DEFAULT_MODEL, print)
    assert find_gguf(DEFAULT_MODEL, print).name == name


@pytest.mark.parametrize(
    ("model", "held", "found"),
    [
        (DEFAULT_MODEL, ["SmolLM3-Q4_K_M.gguf"], 0),
        (DEFAULT_MODEL, ["SmolLM3-Q8_0.gguf"], None),
        ("o/r", ["m-Q8_0.gguf", "m-Q4_K_M.gguf"], 1),
        ("o/r", ["m-Q8_0.gguf"], 0),
        ("o/r:Q2_K", ["m-Q8_0.gguf"], None),
        ("o/r:Q8_0", ["big/m-Q8_0-00001-of-00002.gguf", "big/m-Q8_0-00002-of-00002.gguf"], 0),
        ("o/r:Q8_0", ["big/m-Q8_0-00001-of-00002.gguf"], None),
    ],
)
def test_offline_the_hubs_cache_is_used(model, held, found, repos, monkeypatch, tmp_path):
    snapshot = cache(tmp_path, PUBLISHED.get(model, ["o/r"])[0], *held)
    failing(monkeypatch, "model_info", *[ConnectionError("No route")] * 9)
    if found is None:
        with pytest.raises(SurefootError, match="No route"):
            find_gguf(model, print)
    else:
        assert find_gguf(model, print) == snapshot / held[found]


def test_online_what_happens_to_be_cached_does_not_choose_the_quantisation(repos, tmp_path):
    cache(tmp_path, "o/r", "m-Q2_K.gguf")
    repos["o/r"] = ["m-Q2_K.gguf", "m-Q4_K_M.gguf"]
    assert find_gguf("o/r", print).name == "m-Q4_K_M.gguf"


def test_offline_a_checkpoint_is_used_only_if_its_weights_are_there(repos, monkeypatch, tmp_path):
    failing(monkeypatch, "model_info", *[ConnectionError("No route")] * 2)
    cache(tmp_path, "o/r", "config.json")
    with pytest.raises(SurefootError, match="No route"):
        hub.fetch_checkpoint("o/r", print)
    assert cache(tmp_path, "o/r", "model.safetensors") == hub.fetch_checkpoint("o/r", print)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("o/r", "m-Q4_K_M.gguf"),
        ("o/r:f16", "m-F16.gguf"),
        ("o/r:m-BF16.gguf", "m-BF16.gguf"),
        ("o/r:Q8_0", "m-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_quantisation_is_chosen_by_name(repos, name, expected):
    shards = [f"m-Q8_0-0000{n}-of-00002.gguf" for n in (2, 1)]
    repos["o/r"] = ["m-Q4_K_M.gguf", "m-F16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", *shards]
    assert find_gguf(name, print).name == expected


def test_a_missing_quantisation_is_not_replaced_by_another(repos):
    repos["o/r"] = ["m-Q8_0.gguf"]
    with pytest.raises(SurefootError, match=r"Q2_K.*it has m-Q8_0"):
        find_gguf("o/r:Q2_K", print)


def test_what_cannot_be_converted_is_refused_before_its_weights_are_fetched(repos, tmp_path):
    repos["o/r"] = ["config.json", "model.safetensors"]
    with pytest.raises(SurefootError, match="Can't convert o/r"):
        find_gguf("o/r", print)
    assert not (tmp_path / "model.safetensors").exists()
