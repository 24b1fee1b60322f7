"""Pass a request on as it is, and its reply back as it comes."""

from surefoot.serve.account import Account
from surefoot.serve.client import Client
from surefoot.serve.faults import Broken, Unreachable
from surefoot.serve.fleet import Replica
from surefoot.serve.link import Headers, Leg
from surefoot.serve.shadow import Tap

WHOLE_REPLY = 6
"""A reply that is not streamed is silent until it is complete, so it gets this many timeouts."""


async def forward(
    client: Client,
    replicas: list[Replica],
    headers: Headers,
    data: bytes,
    account: Account,
    *,
    streams: bool,
    tap: Tap | None = None,
) -> None:
    """Another replica is tried only if the first can't be reached, since the request may have effects."""
    left = list(replicas)
    while True:
        replica = min(left, key=Replica.rank)
        left.remove(replica)
        account.upstream = replica.link.url
        leg = Leg(replica.link, replica.link.timeout * (1 if streams else WHOLE_REPLY))
        try:
            with replica.busy():
                await leg.open(client.request.method, client.request.rel_url.raw_path_qs, headers, data or None)
                return await _pass_back(leg, client, account, tap)
        except Unreachable:
            if not left:
                raise
            account.moves += 1
        finally:
            leg.close()


async def _pass_back(leg: Leg, client: Client, account: Account, tap: Tap | None) -> None:
    response = leg.response
    client.head(response.status, response.headers, response.content_length)
    client.untouched = True
    if tap and response.status == 200:
        tap.begin(response.content_type)
    try:
        while data := await leg.read():
            client.pending.append(data)
            if tap:
                tap.feed(data)
            if data.endswith(b"data: [DONE]\n\n"):  # a client may hang up the moment that it has this
                account.result = "ok"
            if not client.flush_now():
                await client.flush()
    except Broken:
        if account.result != "ok":
            raise
    if tap:
        tap.feed(b"")
    account.result = "ok" if response.status < 400 else "error"
    await client.finish()
