"""Each model's preset, pool and detector, read again when their files change."""

from typing import Any

from surefoot.errors import SurefootError
from surefoot.presets import OFF, Steering, check_choice, every_preset, stamped
from surefoot.serve.settings import Settings


class Models:
    def __init__(self, settings: Settings) -> None:
        """Raises SurefootError for a setting or a file that can't be used."""
        self._given: dict[str | None, dict[str, Any]] = {None: settings.steering}
        self._given |= {name: settings.steering | own for name, own in settings.models.items()}
        self._stamps = {name: _stamp(given) for name, given in self._given.items()}
        self._loaded = {name: _load(given) for name, given in self._given.items()}

    def steering(self, names: list[str], wish: str | None) -> Steering | None:
        """For a model that goes by `names`. None if the request or the operator has turned steering off."""
        name = next((name for name in names if name in self._given), None)
        preset = wish or self._given[name].get("preset") or "default"
        return None if preset == OFF else self._loaded[name][preset]

    def reload(self, everything: bool = False) -> list[tuple[str | None, str | None]]:
        """Blocks. Returns the models whose files had changed, each with its error if it keeps the old ones."""
        changed: list[tuple[str | None, str | None]] = []
        for name, given in self._given.items():
            if (stamp := _stamp(given)) != self._stamps[name] or everything:
                self._stamps[name] = stamp
                try:
                    self._loaded[name] = _load(given)
                    changed.append((name, None))
                except (SurefootError, OSError) as error:
                    changed.append((name, str(error)))
        return changed


def _load(given: dict[str, Any]) -> dict[str, Steering]:
    check_choice(given.get("preset") or "default")
    return every_preset(given.get("tau"), given.get("pool"), given.get("detector"))


def _stamp(given: dict[str, Any]) -> list[object]:
    return [stamped(file) for file in (given.get("pool"), given.get("detector")) if file]
