"""What older releases of the dependencies get wrong. .ci/floors runs these on the oldest that are allowed."""

from harness import CHAT, serving
from upstream import Upstream

from surefoot.cli.serve import command


def test_a_flag_is_on_when_it_is_given_and_only_then(monkeypatch):
    """With click 8.2.0, `serve --shadow` steered live traffic. Left to itself, 8.2.1 reads "false" as true."""

    def flags(*given):
        parameters = command.make_context("serve", list(given)).params
        return parameters["shadow"], parameters["open"]

    assert [flags(), flags("--shadow"), flags("--open")] == [(False, False), (True, False), (False, True)]
    monkeypatch.setenv("SUREFOOT_SHADOW", "1")
    monkeypatch.setenv("SUREFOOT_OPEN", "false")
    assert flags() == (True, False)


async def test_bad_json_is_the_clients_fault_and_is_counted():
    """Before msgspec 0.21, its errors were not ValueErrors."""
    async with serving(Upstream()) as proxy:
        assert (await proxy.send(CHAT, data=b'{"model": ')).status == 400
        assert b'reason="invalid_json"' in (await proxy.get("/metrics")).data
