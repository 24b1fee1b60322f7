"""Web pages are kept out, and other clients are not."""

import json

import pytest
from harness import CHAT, serving
from upstream import Upstream

from surefoot.errors import SurefootError
from surefoot.serve.settings import Settings

PAGE = "https://page.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST"}
ROUTES = [
    ("POST", CHAT),
    ("POST", "/v1/completions"),
    ("POST", "/api/chat"),
    ("DELETE", "/api/delete"),
    ("OPTIONS", CHAT),
    *(("GET", path) for path in ("/v1/models", "/other", "/health", "/metrics", "/surefoot/savings")),
]


def quick(**options):
    upstream = Upstream(**options)
    upstream.pause = 0
    return upstream


@pytest.mark.parametrize(
    ("code", "headers"),
    [
        ("host", {"Host": "page.example"}),
        ("host", {"Host": "page.example:8400", "Origin": "http://page.example:8400", "Sec-Fetch-Site": "same-origin"}),
        ("host", {"Host": "localhost.page.example"}),
        ("host", {"Host": "127.0.0.1.page.example."}),
        ("host", {"Host": "page.example@localhost"}),
        ("host", {"Host": "page.example", "X-Forwarded-Host": "localhost"}),
        ("host", {"Host": "[::1"}),
        ("origin", {"Origin": PAGE, "Content-Type": "text/plain"}),
        ("origin", {"Origin": PAGE, "Content-Type": "application/x-www-form-urlencoded"}),
        ("origin", {"Origin": PAGE, "Upgrade": "websocket"}),
        ("origin", {"Origin": "null"}),
        ("origin", {"Origin": "http://localhost.page.example"}),
        ("origin", {"Origin": "http://203.0.113.7"}),
        ("origin", {"Origin": "http://192.168.1.5:81", "Host": "192.168.1.5:8400"}),
        ("origin", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}),
        ("origin", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "navigate"}),
        ("origin", {"Referer": f"{PAGE}/with/an/image"}),
    ],
    ids=str,
)
async def test_a_web_page_is_refused_on_every_route(code, headers):
    async with serving(upstream := quick(), check_seconds=60) as proxy:
        before = len(upstream.requests)
        for method, path in ROUTES:
            data = json.dumps(proxy.body()) if method == "POST" else None
            got = await proxy.send(path, method, data=data, headers=headers | PREFLIGHT)
            assert got.status == 403 and f"--allow-{code}" in str(got.errors), path
    assert len(upstream.requests) == before


@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Type": "application/x-www-form-urlencoded"},  # curl -d
        {"Content-Type": "text/plain;charset=UTF-8", "Sec-Fetch-Mode": "cors"},  # Node's fetch
        *({"Host": host} for host in ("LOCALHOST:8400", "localhost.", "[::1]:8400", "0.0.0.0:8400", "10.1.2.3")),
        *({"Host": host} for host in ("host.docker.internal:8400", "surefoot:8400", "surefoot.ai.svc.cluster.local")),
        {"Origin": "http://localhost:3000", "Sec-Fetch-Site": "cross-site"},
        *(
            {"Origin": app}
            for app in ("app://obsidian.md", "vscode-webview://1f2", "http://tauri.localhost", "file://")
        ),
        {"Host": "192.168.1.5:8400", "Origin": "http://192.168.1.5:8400"},  # the engine's own chat page
        {"Sec-Fetch-Site": "none"},  # an address that the user typed
    ],
    ids=str,
)
async def test_other_clients_are_served(headers):
    async with serving(quick()) as proxy:
        assert (await proxy.send(CHAT, data=json.dumps(proxy.body()), headers=headers)).finishes == ["stop"]


async def test_the_operator_names_hosts_and_pages():
    async def status(**headers):
        return (await proxy.get("/v1/models", headers=headers)).status

    async with serving(upstream := quick(), allow_host=("LLM.example:443",), allow_origin=(f"{PAGE}/",)) as proxy:
        assert await status(Host="llm.example", Origin=PAGE) == 200
        assert upstream.requests[-1][2]["Origin"] == PAGE  # so the engine's own check still applies
        assert await status(Host="llm.example", Origin="https://llm.example") == 200
        assert await status(Host="page.example") == await status(Host="a.llm.example") == 403
        assert await status(Origin="http://page.example") == await status(Origin=f"{PAGE}:444") == 403
    async with serving(quick(), allow_host=("*",)) as proxy:
        assert (await status(Host="any.example"), await status(Origin=PAGE)) == (200, 403)
    async with serving(quick(), allow_origin=("*",)) as proxy:
        assert (await status(Host="any.example"), await status(Origin=PAGE)) == (403, 200)


async def test_with_a_key_any_name_will_do_but_a_strange_page_gets_no_preflight():
    public = {"Host": "llm.example"}
    async with serving(quick(), own_key="sk-near", allow_origin=(PAGE,)) as proxy:
        assert (await proxy.ask(headers=public | {"Authorization": "Bearer sk-near"})).status == 200
        assert (await proxy.ask(headers=public | {"Origin": PAGE})).status == 401
        assert (await proxy.get("/health", headers=public)).status == 200
        for origin, status in ((PAGE, 200), ("https://other.example", 403)):
            assert (await proxy.send(CHAT, "OPTIONS", headers=public | PREFLIGHT | {"Origin": origin})).status == status


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.168.1.5", "gpu1", "localhost.example"])
def test_an_address_beyond_loopback_needs_a_key_or_to_be_called_open(host):
    given = {"upstream": ("127.0.0.1:9",), "host": host}
    with pytest.raises(SurefootError, match="SUREFOOT_SERVE_KEY"):
        Settings(**given, upstream_key="sk-far")
    assert Settings(**given, own_key="sk-near").host == Settings(**given, open=True).host == host


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "::1"])
def test_loopback_needs_neither(host):
    assert Settings(upstream=("127.0.0.1:9",), host=host).host == host
