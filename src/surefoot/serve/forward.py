"""Pass a request on as it is, and its reply back as it comes."""

from surefoot.engines.http import Exchange, Headers
from surefoot.errors import EngineError, UnreachableError
from surefoot.serve.client import Client
from surefoot.serve.observe.request_record import RequestRecord
from surefoot.serve.observe.shadow import ShadowReader
from surefoot.serve.observe.usage import Usage
from surefoot.serve.replicas.fleet import Replica

WHOLE_REPLY = 6
"""A reply that is not streamed is silent until it is complete, so it gets this many timeouts."""


async def forward(
    client: Client,
    replicas: list[Replica],
    headers: Headers,
    data: bytes,
    record: RequestRecord,
    *,
    streams: bool,
    shadow: ShadowReader | None = None,
) -> None:
    """Another replica is tried only if the first can't be reached, since the request may have effects."""
    left = list(replicas)
    while True:
        replica = min(left, key=Replica.rank)
        left.remove(replica)
        record.upstream = replica.http.name
        exchange = Exchange(replica.http, replica.http.timeout * (1 if streams else WHOLE_REPLY))
        try:
            with replica.busy():
                await exchange.open(client.request.method, client.request.rel_url.raw_path_qs, headers, data or None)
                return await _pass_back(exchange, client, record, shadow)
        except UnreachableError:
            if not left:
                raise
            record.moves += 1
        finally:
            exchange.close()


async def _pass_back(exchange: Exchange, client: Client, record: RequestRecord, shadow: ShadowReader | None) -> None:
    response, usage = exchange.response, Usage(exchange.response.content_type)
    client.head(response.status, response.headers, response.content_length)
    client.untouched = True
    if shadow and response.status == 200:
        shadow.begin(response.content_type)
    try:
        while data := await exchange.read():
            client.pending.append(data)
            usage.feed(data)
            if shadow:
                shadow.feed(data)
            if data.endswith(b"data: [DONE]\n\n"):  # a client may hang up the moment that it has this
                record.result = "ok"
            if not client.flush_now():
                await client.flush()
    except EngineError:
        if record.result != "ok":
            raise
    finally:
        if response.status < 300:
            usage.note(record)
    if shadow:
        shadow.feed(b"")
    record.result = "ok" if response.status < 400 else "error"
    await client.finish()
