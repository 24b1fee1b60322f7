"""Refusals, certificates, proxies and secrets in URLs. Every server here, the proxy too, is on loopback."""

import shutil
import ssl
import subprocess
from base64 import b64encode
from contextlib import aclosing, asynccontextmanager

import pytest
from aiohttp import web
from processes import surefoot
from servers import free_port

from surefoot import EngineError
from surefoot.engines.http import Http
from surefoot.engines.network import proxy_for, server_root
from surefoot.errors import masked, masked_url


@pytest.fixture(autouse=True)
def plain_network(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)


@asynccontextmanager
async def serving(answer=lambda _: web.json_response({"ok": 1}), tls=None):
    """Yields its address and the requests that it gets. As a proxy, it answers in the server's place."""
    seen = []

    async def handle(request):
        seen.append(request)
        return answer(request)

    runner = web.ServerRunner(web.Server(handle), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    try:
        yield f"127.0.0.1:{runner.addresses[0][1]}", seen
    finally:
        await runner.cleanup()


class Client(Http):
    aclose = Http.close


async def call(url, key=None):
    async with aclosing(Client(url, key)) as http:
        return await http.call("/x")


async def failure(url, key=None):
    with pytest.raises(EngineError) as caught:
        await call(url, key)
    return caught.value


@pytest.mark.parametrize("key", [None, "sk-s3cret-key"])
async def test_a_403_gives_its_reason_and_no_advice_about_the_key(key):
    reason = {"error": {"message": "Country, region, or territory not supported"}}
    async with serving(lambda _: web.json_response(reason, status=403)) as (address, _):
        said = str(await failure(address, key))
    assert "territory not supported" in said and "SUREFOOT_API_KEY" not in said


@pytest.mark.parametrize("status", [401, 403, 500])
async def test_a_secret_that_a_server_quotes_is_not_shown(status):
    def quoting(request):
        return web.Response(status=status, text=f"no to {request.headers['Authorization']} s3/cret sk-s3****key")

    async with serving(quoting) as (address, _):
        said = str(await failure(f"http://me:s3%2Fcret@{address}/v1?key=s3cret"))
        assert "no to Basic" in said and "s3" not in said and b64encode(b"me:s3/cret").decode() not in said
        assert "sk-other-key" not in str(await failure(address, "sk-other-key"))


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on the PATH")
    folder = tmp_path_factory.mktemp("tls")
    words = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *words.split()], cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    return folder / "cert", context


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
async def test_a_certificate_is_refused_by_name_until_a_variable_trusts_it(variable, certificate, monkeypatch):
    async with serving(tls=certificate[1]) as (address, seen):
        error = await failure(f"https://{address}")
        assert "certificate is not trusted (self" in str(error) and "SSL_CERT_FILE" in str(error)
        assert error.lasting and not seen
        monkeypatch.setenv(variable, str(certificate[0]))
        assert await call(f"https://{address}") == {"ok": 1}
        said = str(await failure(f"https://{address.replace('127.0.0.1', 'localhost')}"))
        assert "mismatch" in said and "SSL_CERT_FILE" not in said
        monkeypatch.setenv(variable, "nowhere.pem")
        assert f"{variable} names nowhere.pem" in str(await failure(f"https://{address}"))


async def test_https_to_a_plain_server_says_so():
    async with serving() as (address, _):
        assert "should start with http://" in str(await failure(f"https://{address}"))


async def test_the_proxy_is_used_but_never_for_this_machine(monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    async with serving() as (proxy, proxied), serving() as (local, direct):
        monkeypatch.setenv("HTTP_PROXY", f"http://me:pw@{proxy}")
        assert await call("http://engine.invalid:8000", "key") == await call(local, "key") == {"ok": 1}
    (request,) = proxied
    assert (request.headers["Host"], request.headers["Authorization"]) == ("engine.invalid:8000", "Bearer key")
    assert request.headers["Proxy-Authorization"] == f"Basic {b64encode(b'me:pw').decode()}" and len(direct) == 1


async def test_a_proxy_that_fails_is_named_and_never_sees_the_key_of_a_tunnel(monkeypatch):
    async with serving(lambda _: web.Response(status=407)) as (proxy, seen):
        monkeypatch.setenv("https_proxy", f"http://me:s3cret@{proxy}")
        error = await failure("https://judge.invalid", "sk-key")
    assert f"proxy at http://{proxy}: the proxy answered 407" in str(error) and error.lasting
    assert seen[0].method == "CONNECT" and "sk-key" not in str(seen[0].headers)
    said = str(await failure("https://judge.invalid"))
    assert "the proxy doesn't answer" in said and "s3cret" not in said + str(error)


@pytest.mark.parametrize(
    ("url", "proxied"),
    [
        *[(each, False) for each in ("localhost:1", "127.0.0.2:1", "[::1]:1", "0.0.0.0:1", "a.localhost:1")],
        *[(each, False) for each in ("gpu.lab.invalid:1", "me:pw@box.invalid:8000", "192.0.2.7:1")],
        *[(each, True) for each in ("box.invalid:9", "198.51.100.7:1", "https://localhost.invalid")],
    ],
)
def test_no_proxy_takes_names_ports_and_ranges(url, proxied, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", ".lab.invalid, box.invalid:8000, 192.0.2.0/24")
    assert proxy_for(server_root(url)) == ("http://proxy.invalid:3128" if proxied else None)


def test_a_proxy_that_cannot_be_used_is_not_passed_by(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://proxy.invalid:1080")
    with pytest.raises(EngineError, match="ALL_PROXY is not the URL of an HTTP proxy"):
        proxy_for(server_root("judge.invalid"))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://host:8000/v1", "http://host:8000/v1"),
        ("http://me:p@s/s@host/v1", "http://***@host/v1"),
        ("https://token@host/v1?key=abc&b=1", "https://***@host/v1?***"),
        ("https://host/v1?key=a@b", "https://***"),
        ("https://me:a#b@host", "https://***"),
    ],
)
def test_masking(url, shown):
    assert masked_url(url) == shown and masked(f"Not '{url}', sorry.") == f"Not '{shown}', sorry."


@pytest.mark.parametrize(
    "words",
    [
        "doctor --engine http://me:s3cret@127.0.0.1:{port}/v1?key=s3cret",
        "doctor --engine http://127.0.0.1:{port}/s3cret@127.0.0.1",
        "collect --out c --problems https://me:s3cret@host.invalid/p.jsonl",
        "replay https://host.invalid/t.jsonl?token=s3cret",
    ],
)
async def test_no_complaint_shows_a_secret_in_a_url(words, tmp_path):
    code, out, err = await surefoot(*words.format(port=free_port()).split(), cwd=tmp_path)
    assert code == 1 and err and "s3cret" not in out + err
