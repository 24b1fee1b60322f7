"""Choosing and announcing a download, with the hub's client replaced. tests/live uses the real hub."""

from types import SimpleNamespace

import huggingface_hub
import huggingface_hub.constants
import pytest

from surefoot import SurefootError
from surefoot.engines import DEFAULT_MODEL
from surefoot.engines.local.weights import PUBLISHED, find_gguf


@pytest.fixture
def repos(tmp_path, monkeypatch):
    repos = {}

    def model_info(repo, **_):
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in repos[repo]])

    def fetch(repo, name):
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
