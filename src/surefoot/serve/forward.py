"""Pass a request on as it is, and its reply back as it comes."""

from contextlib import nullcontext

from multidict import CIMultiDict

from surefoot.engines.http import Exchange
from surefoot.engines.token_ids import RANK
from surefoot.errors import EngineError, UnreachableError
from surefoot.serve.admission.messages import Precedence
from surefoot.serve.admission.seats import Seat
from surefoot.serve.client import Client
from surefoot.serve.observe.request_record import RequestRecord
from surefoot.serve.observe.shadow import ShadowReader
from surefoot.serve.observe.usage import Usage
from surefoot.serve.replicas.replica import Replica

WHOLE_REPLY = 6
"""A reply that is not streamed is silent until it is complete, so it gets this many timeouts."""


async def forward(
    client: Client,
    replicas: list[Replica],
    headers: CIMultiDict[str],
    data: bytes,
    record: RequestRecord,
    *,
    streams: bool,
    shadow: ShadowReader | None = None,
    seat: Seat | None = None,
) -> None:
    """Another replica is tried only if the first can't be reached, since the request may have effects.

    A request that generates goes where its `seat` is.
    """
    failed: list[Replica] = []
    while True:
        replica = seat.place[0] if seat else min(set(replicas).difference(failed), key=Replica.rank)
        sent = headers.copy()
        if seat and seat.lane.rank is not None:
            sent.setdefault(RANK, str(seat.lane.rank))
        record.upstream = replica.http.name
        exchange = Exchange(replica.http, replica.http.timeout * (1 if streams else WHOLE_REPLY))
        try:
            with nullcontext() if seat else replica.busy():
                await exchange.open(client.request.method, client.request.rel_url.raw_path_qs, sent, data or None)
                await _pass_back(exchange, client, record, shadow)
            if seat:
                seat.release(served=record.result == "ok")
            return
        except UnreachableError:
            failed.append(replica)
            if not {*([each for each, _ in seat.places()] if seat else replicas)}.difference(failed):
                raise
            record.moves += 1
            if seat:
                await seat.take(Precedence.BEGUN, failed=failed)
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
