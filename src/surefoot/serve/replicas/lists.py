"""The models of all upstreams, as one list."""

import asyncio

import msgspec
from multidict import CIMultiDict

from surefoot.engines.base import Body
from surefoot.engines.http import CHECK_SECONDS, Exchange, Headers
from surefoot.errors import EngineError
from surefoot.serve.replicas.fleet import Fleet
from surefoot.serve.replicas.replica import Replica

_LISTS = {"/v1/models": ("data", "id"), "/api/tags": ("models", "name"), "/api/ps": ("models", "name")}
_FOR_BROWSERS = ("access-control-", "vary")


async def merged_list(path: str, fleet: Fleet, asking: Headers) -> tuple[bytes, Headers] | None:
    """The body and the headers of the reply. None if there is nothing to merge, so that the request is forwarded."""
    replicas = [replica for replica in fleet.replicas if replica.http.up]
    if path not in _LISTS or len(replicas) < 2:
        return None
    field, key = _LISTS[path]
    headers = CIMultiDict({"Content-Type": "application/json"})

    async def listed(replica: Replica) -> dict[str, Body]:
        try:
            exchange = Exchange(replica.http, CHECK_SECONDS)
            reply = await exchange.call(path, None, asking, replica.http.fresh)
            said = exchange.response.headers.items()
            headers.update({name: value for name, value in said if name.lower().startswith(_FOR_BROWSERS)})
            named = ((replica.renamed.get(entry[key], entry[key]), entry) for entry in reply[field])
            return {name: entry | {key: name} for name, entry in named if name}
        except (EngineError, LookupError, TypeError):
            return {}

    merged = {name: entry for each in await asyncio.gather(*map(listed, replicas)) for name, entry in each.items()}
    kind = {"object": "list"} if field == "data" else {}
    return (msgspec.json.encode(kind | {field: list(merged.values())}), headers) if merged else None
