"""The metrics that are read from the state at each scrape, and so are the same from every worker."""

import sqlite3
from collections import Counter
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from surefoot.audit.estimate import estimate
from surefoot.audit.tally import Tally
from surefoot.presets import OFF
from surefoot.serve.state import guards, rules, sums

_TASK = ("model", "kind")


class _Stored(Collector):
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def collect(self) -> Iterable[Metric]:
        def gauge(name: str, about: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"surefoot_{name}", about, labels=labels)

        changed = gauge("changed_beyond_noise", "The share of all answers, over 7 days.", *_TASK, "bound")
        saved = gauge("saved_share", "Of the tokens of all traffic, less audits, over 7 days.", "bound")
        tallies = sums.tallies(self._db, sums.PERIODS["week"])
        found = [(changed, task, estimate(tally).beyond_of_all) for task, tally in tallies.items()]
        for family, labels, span in (*found, (saved, (), estimate(sum(tallies.values(), Tally())).net_saved)):
            for bound, value in span._asdict().items() if span else ():
                family.add_metric((*labels, bound), value)

        state = gauge("guard_state", "0 as set, 1 tightened, 2 off.", *_TASK)
        limit = gauge("guard_limit", "The operator's max_loss.", *_TASK)
        evidence = gauge("guard_evidence", "That the limit is passed. The guard steps at 1.", *_TASK)
        steps = CounterMetricFamily("surefoot_guard_steps", "Times that it has tightened or stopped.", labels=_TASK)
        for each in guards.standings(self._db):
            state.add_metric(each[:2], 2 if each.guard.off else bool(each.guard.max_loss))
            limit.add_metric(each[:2], each.max_loss)
            evidence.add_metric(each[:2], each.guard.evidence)
            steps.add_metric(each[:2], each.steps)

        controls = gauge("controls", "Live controls that are in force.", "scope", "setting")
        given = rules.read_rules(self._db).controls.items()
        counts = Counter((subject.scope, OFF if control.preset == OFF else "set") for subject, control in given)
        for scope in ("all", "model", "client"):
            for setting in (OFF, "set"):
                controls.add_metric((scope, setting), counts[scope, setting])
        return changed, saved, state, limit, evidence, steps, controls


def exposed(db: sqlite3.Connection) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Stored(db))
    return generate_latest(registry)
