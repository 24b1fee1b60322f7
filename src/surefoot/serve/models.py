"""Each model's preset, policy, pool and detector, read again when their files change."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError
from surefoot.experience.pool import Pool
from surefoot.presets import DEFAULT, OFF, PRESETS, Steering, every_preset, granted, overrides_of, policy_file, stamped
from surefoot.serve.settings import Settings
from surefoot.serve.state.rules import Control
from surefoot.settle.doubts import Doubts

Changes = list[tuple[str | None, str | None]]
"""The models whose files had changed, each with its error if it keeps the old ones."""


class Models:
    def __init__(self, settings: Settings) -> None:
        """Raises SurefootError for a setting or a file that can't be used."""
        self._given: dict[str | None, dict[str, Any]] = {None: settings.steering}
        for name, own in settings.models.items():
            self._given[name] = settings.steering | overrides_of(own, settings.steering)
        self._off = {name for name, own in settings.models.items() if own.get("preset") == OFF}
        self._stamps: dict[str | Path | None, object] = {name: _stamp(given) for name, given in self._given.items()}
        self._loaded = {name: every_preset(**given) for name, given in self._given.items()}
        self._lessons = settings.lessons
        self._learned: dict[Path, dict[str, Any]] = {}  # what each file replaces in a Steering
        for _, error in self._reload_learned(everything=True):
            if error:
                raise SurefootError(error)

    def steering(self, names: list[str], wish: str | None, control: Control | None = None) -> Steering | None:
        """For a model that goes by `names`. None if the request or the operator has turned steering off."""
        name = self._configured(names)
        loaded = self._loaded[name]
        own = loaded.get(control.preset if control else self._given[name].get("preset") or DEFAULT)
        if control and control.max_loss:  # "default" may hold a policy of the operator's own, which has no max_loss
            own = replace(loaded["balanced"], preset=PRESETS[DEFAULT], max_loss=control.max_loss)
        wished = loaded.get(wish) if wish else own
        return self._with_learned(granted(own, wished), names)

    def is_kept_off(self, names: list[str]) -> bool:
        """By a table of its own in the file."""
        return self._configured(names) in self._off

    def _with_learned(self, steering: Steering | None, names: list[str]) -> Steering | None:
        if self._learned and self._lessons and steering and steering.preset.calibrated:
            learned = self._learned
            for file in [path(name) for name in reversed(names) for path in (self._lessons.pool, self._lessons.doubts)]:
                steering = replace(steering, **learned[file]) if file in learned else steering
        return steering

    def files(self, names: list[str]) -> dict[str, str | None]:
        """Those that the operator gave."""
        given = self._given[self._configured(names)]
        return {name: given.get(name) for name in ("pool", "detector", "policy")}

    def _configured(self, names: list[str]) -> str | None:
        return next((name for name in names if name in self._given), None)

    def reload(self, everything: bool = False) -> Changes:
        """Blocks."""
        changed: Changes = []
        for name, given in self._given.items():
            if self._is_new(name, _stamp(given)) or everything:
                try:
                    self._loaded[name] = every_preset(**given)
                    changed.append((name, None))
                except (SurefootError, OSError) as error:
                    changed.append((name, str(error)))
        return changed + self._reload_learned(everything)

    def _reload_learned(self, everything: bool) -> Changes:
        changed: Changes = []
        files = [*self._lessons.learned(".pool"), *self._lessons.learned(".doubts")] if self._lessons else []
        learned = {file: part for file, part in self._learned.items() if file in files}
        for file in files:
            if self._is_new(file, stamped(file)) or everything:
                try:
                    learned[file] = _load_learned(file)
                    changed.append((file.stem, None))
                except SurefootError as error:
                    changed.append((file.stem, str(error)))
        self._learned = learned  # whole, since requests read it meanwhile
        return changed

    def _is_new(self, key: str | Path | None, stamp: object) -> bool:
        old, self._stamps[key] = self._stamps.get(key), stamp
        return stamp != old


def _load_learned(file: Path) -> dict[str, Any]:
    if file.suffix == ".doubts":
        return {"doubts": Doubts.load(file).held}
    return {"pool": Steering.of(pool=Pool.load(file)).ready().pool}


def _stamp(given: dict[str, Any]) -> list[object]:
    return [
        stamped(file) for file in (given.get("pool"), given.get("detector"), policy_file(given.get("policy"))) if file
    ]
