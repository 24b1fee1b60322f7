"""A scripted engine whose answer changes when its thought is cut, and a proxy that audits it."""

import copy
import json

from harness import until
from prometheus_client.parser import text_string_to_metric_families
from upstream import Upstream, script

CUT, WHOLE = "It is \\boxed{21}.", "It is \\boxed{19}."
ADMIN = "operator-0123456789"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


class Fickle(Upstream):
    def __init__(self, cut=CUT, whole=WHOLE, **options):
        super().__init__("vllm", script(cut) | {"": script(whole)[""]}, **options)

    async def _stream(self, request, leg, *rest):
        """Only a first leg waits for its cut, so that an audit's finish takes no time."""
        server = copy.copy(self)
        server.pause *= not leg.written
        return await Upstream._stream(server, request, leg, *rest)


def events(proxy, name):
    return [line for line in map(json.loads, proxy.log_file.read_text().splitlines()) if line["event"] == name]


async def audited(proxy, *question, **fields):
    """One reply, once its audit is done."""
    before = len(events(proxy, "audit"))
    got = await proxy.ask(*question, **fields)
    assert got.said == ("steered", None)
    await until(lambda: len(events(proxy, "audit")) > before)
    return got


async def order(proxy, route="controls", by=ADMIN, **body):
    return await proxy.send(f"/surefoot/{route}", json=body, headers=bearer(by))


async def metric(proxy, name, **labels):
    families = text_string_to_metric_families((await proxy.get("/metrics")).data.decode())
    samples = (each for family in families for each in family.samples if each.name == f"surefoot_{name}")
    (value,) = (each.value for each in samples if each.labels == labels)
    return value
