"""What the plugins for servers share: the operator's settings, and what becomes of each request."""

import json
import logging
import os
from array import array
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.errors import SurefootError, risk_is_gone
from surefoot.plugins.tally import Group, PluginTally
from surefoot.plugins.token_driver import TokenDriver
from surefoot.plugins.vocabulary import Vocabulary
from surefoot.plugins.wishes import EFFORT, wished
from surefoot.presets import DEFAULT, OFF, every_preset, granted
from surefoot.records.families import load_families
from surefoot.text.formats import left_closed


class Asked(NamedTuple):
    """A request's sampling parameters, in no engine's words."""

    arguments: Mapping[str, Any] | None
    limit: int | None
    stops: Sequence[str]
    schema: Mapping[str, Any] | None
    """As in a Request."""
    unsafe: bool
    """Whether forced tokens would break what it asks for."""


class Host:
    def __init__(self, tokenizer: Any, model: str, log: logging.Logger, counts: bool = True) -> None:
        """Each rank of a model decides alike, so only one `counts`."""
        if _setting("risk"):
            raise risk_is_gone("SUREFOOT_RISK", "SUREFOOT_MAX_LOSS")
        if (_setting("shadow") or "0").lower() not in ("0", "false", "no", "off"):
            raise SurefootError("The plugins have no shadow: unset SUREFOOT_SHADOW, or use surefoot serve --shadow.")
        if config := _setting("config"):
            load_families(config)
        self.preset, self._control = _setting("preset") or DEFAULT, _number("control") or 0.0
        if not 0 <= self._control <= 1:
            raise SurefootError(f"SUREFOOT_CONTROL must be a share from 0 to 1, not {self._control:g}.")
        policy = Path(file) if (file := _setting("policy")) else None
        self._steerings = every_preset(
            self.preset, _number("tau"), _setting("pool"), _setting("detector"), _number("max_loss"), policy
        )
        self._vocabulary, self._model, self._log, self._counts = Vocabulary(tokenizer), model, log, counts

    def driver(self, asked: Asked, prompt: Sequence[int]) -> TokenDriver:
        """That of a request which is left alone only counts. Never raises."""
        try:
            wish = wished(asked.arguments) or self.preset
        except SurefootError:  # the front end refuses it, unless that is not the engine's usual one
            wish = OFF
        steering = granted(self._steerings.get(self.preset), self._steerings.get(wish))
        group = self._group(asked, prompt) if steering else "off"
        effort = (asked.arguments or {}).get(EFFORT)
        return TokenDriver(
            steering if group == "steered" else None,
            self._vocabulary,
            prompt,
            schema=asked.schema,
            effort=None if effort is None else str(effort),
            limit=asked.limit,
            stops=asked.stops,
            log=self._log,
            tally=PluginTally(self._model, steering.preset.name if steering else OFF, group) if self._counts else None,
        )

    def _group(self, asked: Asked, prompt: Sequence[int]) -> Group:
        try:
            closed = left_closed(self._vocabulary.tail(prompt))
        except Exception:  # ids that are no tokens, such as an image's
            return "unsupported"
        if asked.unsafe or not prompt:
            return "unsupported"
        if closed:
            return "no_thought"
        return "control" if self._control and _drawn(prompt) < self._control else "steered"


def _drawn(prompt: Sequence[int]) -> float:
    """From 0 to 1. It follows from the prompt, so that every rank draws alike, and a preempted request draws again."""
    return int.from_bytes(blake2b(array("q", prompt).tobytes(), digest_size=6).digest()) / 2**48


def json_schema(given: object) -> Mapping[str, Any]:
    """A JSON schema or its text as a Request takes it, where an empty one stands for a grammar of any other kind."""
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return {}
    return schema if isinstance(schema, Mapping) else {}


def _setting(name: str) -> str | None:
    return os.environ.get(f"SUREFOOT_{name.upper()}") or None


def _number(name: str) -> float | None:
    try:
        return None if (given := _setting(name)) is None else float(given)
    except ValueError as error:
        raise SurefootError(f"SUREFOOT_{name.upper()} must be a number, not {given!r}.") from error
