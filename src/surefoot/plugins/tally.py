"""Prometheus counters of what a plugin does. With PROMETHEUS_MULTIPROC_DIR set, the engine's /metrics shows them."""

from functools import cache
from typing import Any, Literal

Group = Literal["steered", "control", "off", "unsupported", "no_thought"]
COMPARED = ("steered", "control")
"""The groups that differ only by a draw, whose replies are followed to their ends."""


@cache
def _counters() -> dict[str, Any]:
    from prometheus_client import Counter  # not before SGLang has named the folder, which is read on import

    return {
        name: Counter(f"surefoot_plugin_{name}", about, ("model", "preset", *labels))
        for name, about, *labels in (
            ("requests", "Requests that have begun a reply.", "group"),
            ("tokens", "Tokens of replies, with those that were injected.", "group"),
            ("squared_tokens", "The sum of each reply's tokens squared, for an interval.", "group"),
            ("injected_tokens", "Tokens that were forced."),
            ("decisions", "Decisions to suppress or end, by outcome.", "action", "outcome"),
            ("failures", "Requests that went on unsteered after a fault."),
        )
    }


class PluginTally:
    """One request's. No engine tells a logits processor of a request's end, so all is counted as it happens."""

    def __init__(self, model: str, preset: str, group: Group) -> None:
        self._labels, self.compared = (model, preset), group in COMPARED
        self._requests, self._tokens, self._squares = (
            _counters()[name].labels(model, preset, group) if self.compared or name == "requests" else None
            for name in ("requests", "tokens", "squared_tokens")
        )
        self._length: int | None = None
        self._known = 0  # tokens that were counted before a preemption

    @property
    def wanted(self) -> bool:
        """Whether there is more to count."""
        return self.compared or not self._length

    def grown_to(self, length: int) -> None:
        if self._length is None:
            self._known = self._length = max(length - 1, 0)
        if length > (before := self._length):
            self._length = length
            if not before and self._requests:
                self._requests.inc()
            if self._tokens and self._squares:
                self._tokens.inc(length - before)
                self._squares.inc(length**2 - before**2)

    def count(self, name: str, *labels: str, at: int, by: int = 1) -> None:
        """`at` is how many tokens had been read. What is only read again after a preemption does not count."""
        if at > self._known or not self._known:
            _counters()[name].labels(*self._labels, *labels).inc(by)
