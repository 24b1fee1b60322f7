"""The operator's policy with its probes and without its cuts, which shows what the probes cost."""

import json
from functools import cache
from typing import Any
from urllib.parse import quote, unquote

from surefoot.control.policy import Deciding, End, Keep, Move, Thought
from surefoot.control.protocols import Estimate
from surefoot.presets import Steering
from surefoot.settle.ending import EndWhenSettled


class _Uncut(EndWhenSettled):
    _over = False

    def _consider(self, thought: Thought, estimate: Estimate | None) -> Move | Deciding | None:
        move = None if self._over else super()._consider(thought, estimate)
        return self._spared(move) if isinstance(move, Move | None) else self._after(move)

    def _after(self, deciding: Deciding) -> Deciding:
        return self._spared((yield from deciding))

    def _spared(self, move: Move | None) -> Move | None:
        """Steering would make no probe after its ending, so neither does this."""
        self._over |= isinstance(move, End)
        return Keep("the benchmark leaves it uncut") if isinstance(move, End) else move


def spelled(settings: dict[str, Any]) -> str:
    """What `serve --policy` takes, for these arguments of `Steering.of`."""
    return f"{__name__}:policy:settings={quote(json.dumps(settings), safe='')}"


def policy(settings: str) -> EndWhenSettled:
    steering = _steering(settings)
    return _Uncut(steering.fit, steering.max_loss, steering.tau, steering.preset.most_probes)


@cache
def _steering(settings: str) -> Steering:
    return Steering.of(**json.loads(unquote(settings)))
