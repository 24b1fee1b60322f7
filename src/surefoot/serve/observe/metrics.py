"""Prometheus metrics. With several workers, each keeps its values in files that any of them can add up."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.multiprocess import MultiProcessCollector

from surefoot.audit.tally import Tally
from surefoot.serve.auditing.audit_record import AuditRecord
from surefoot.serve.observe.request_record import RequestRecord
from surefoot.serve.observe.savings import Row, sums_of

_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
_OUTCOMES = ("same", "changed", "rescued", "unanswered", "incomparable")


def combined(folder: str) -> CollectorRegistry:
    registry = CollectorRegistry()
    MultiProcessCollector(registry, folder)  # type: ignore[no-untyped-call]
    return registry


def savings_in(registry: CollectorRegistry) -> list[Row]:
    """The sums since the proxy started."""
    samples = (each for family in registry.collect() for each in family.samples)
    found = ((each.labels, each.value) for each in samples if each.name == "surefoot_savings_total")
    return [(of["model"], of["preset"], of["group"], of["sum"], value) for of, value in found]


class Metrics:
    def __init__(self, folder: str | None = None) -> None:
        own = CollectorRegistry()
        self.registry = combined(folder) if folder else own

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"surefoot_{name}", about, labels, registry=own)

        def seconds(name: str, about: str, *labels: str) -> Histogram:
            return Histogram(f"surefoot_{name}_seconds", about, labels, registry=own, buckets=_SECONDS)

        self.open = Gauge("surefoot_open_requests", "Requests in progress.", registry=own, multiprocess_mode="livesum")
        self.up = Gauge(
            *("surefoot_upstream_up", "Whether a replica passes its health checks.", ("upstream",)),
            registry=own,
            multiprocess_mode="livemin",
        )
        self.queued = Gauge(
            "surefoot_queued_requests", "Requests that wait for a seat.", registry=own, multiprocess_mode="livesum"
        )
        self.room = Gauge(
            *("surefoot_room", "Requests that an engine is given at once. 0 is no limit.", ("lane",)),
            registry=own,
            multiprocess_mode="livemax",
        )
        self._queue_waits = seconds("queue", "Spent waiting for a seat.", "model")
        self.reloads = counter("reloads", "Pools, detectors and policy files that were read again.", "result")
        self.dropped = counter("dropped", "Log lines, records, estimates and writes that could not be made.", "what")
        self._requests = counter("requests", "Finished requests.", "model", "status", "reason", "result")
        self._duration = seconds("request", "From a request's arrival to its last byte.", "model", "status")
        self._tokens = counter("tokens", "Tokens of complete replies.", "model", "kind")
        self._acts = counter("decisions", "Decisions to suppress or end, by outcome.", "model", "action", "outcome")
        self._moves = counter("failovers", "Times that a request was sent again after a fault.", "model")
        self._waits = seconds("resume", "From a resume to its first token.", "model")
        self._resumed = counter("resumed_prompt_tokens", "Of resumes whose engine tells.", "model", "cache")
        self._sums = counter("savings", "Sums behind /surefoot/savings.", "model", "preset", "group", "sum")
        self._audits = counter("audits", "Audits that were made.", "model", "kind", "outcome")
        self._audits_dropped = counter("audits_dropped", "Audits that were drawn and not made.", "model", "cause")
        self._audit_tokens = counter("audit_tokens", "Tokens that audits generated.", "model")

    def count(self, record: RequestRecord) -> None:
        model = record.model
        self._requests.labels(model, record.status, record.reason or "", record.result).inc()
        self._duration.labels(model, record.status).observe(record.seconds)
        if record.waited:
            self._queue_waits.labels(model).observe(record.waited)
        for choice in record.choices:
            for action, outcome in choice.acts():
                self._acts.labels(model, action, outcome).inc()
        if record.moves:
            self._moves.labels(model).inc(record.moves)
        for wait in record.waits:
            self._waits.labels(model).observe(wait)
        for prompt, cached in ((each.prompt_tokens, each.cached_tokens) for each in record.resumed):
            if prompt and cached is not None:
                self._resumed.labels(model, "hit").inc(max(0, cached))
                self._resumed.labels(model, "miss").inc(max(0, prompt - cached))
        if record.result == "ok":
            self._count_tokens(record)

    def _count_tokens(self, record: RequestRecord) -> None:
        model, tokens = record.model, record.tokens
        if tokens:
            for kind in ("prompt", "kept", "injected", "discarded", "probe"):
                self._tokens.labels(model, kind).inc(getattr(tokens, kind))
        preset, group, sums = sums_of(record)
        for name, value in sums.items():
            self._sums.labels(model, preset, group, name).inc(value)

    def count_audit(self, done: AuditRecord) -> None:
        model = done.record.model
        self._audit_tokens.labels(model).inc(done.spent)
        if done.audit:
            tally = Tally.of_audit(done.audit)
            self._audits.labels(model, done.record.kind, next(name for name in _OUTCOMES if getattr(tally, name))).inc()
        else:
            self._audits_dropped.labels(model, done.dropped or "error").inc()
