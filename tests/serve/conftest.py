import pytest


@pytest.fixture(autouse=True)
def every_cut_pays(monkeypatch):
    """A busy test machine is no reason not to cut."""
    monkeypatch.setattr("surefoot.serve.replicas.cut_cost.FREE_SECONDS", 100)
