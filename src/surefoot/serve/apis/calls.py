"""Put tool calls together from the parts in which an engine streams them."""

from surefoot.engines.base import Body


class Calls:
    def __init__(self) -> None:
        self._calls: dict[object, Body] = {}

    def add(self, parts: list[Body], split: bool) -> None:
        """Unless the engine has `split` its calls, each part is a whole one, whatever its index."""
        for part in parts:
            _merge(self._calls.setdefault(part.get("index", object()) if split else object(), {}), part)

    def whole(self) -> list[Body]:
        return [{name: value for name, value in call.items() if name != "index"} for call in self._calls.values()]


def _merge(call: Body, part: Body) -> None:
    for name, value in part.items():
        if name == "function" and isinstance(value, dict):
            _merge(call.setdefault(name, {"name": "", "arguments": ""}), value)
        elif name in ("name", "arguments") and isinstance(value, str):
            call[name] += value
        elif value is not None and not call.get(name):
            call[name] = value
