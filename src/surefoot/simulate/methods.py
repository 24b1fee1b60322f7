"""Play a recorded trace to each of eval's methods."""

from collections.abc import Sequence
from pathlib import Path

from surefoot.control.policy import Observe
from surefoot.control.protocols import Estimator
from surefoot.evaluate.methods import OWN, Method
from surefoot.presets import DEFAULT, PRESETS
from surefoot.run.replay import Scene, recorded_answers
from surefoot.simulate.playback import Playback, Played

STRIDE = 64
"""Characters between the times that a rival counts its tokens."""
SIGNALS = "it writes signals, and a recording can't show how the model would go on from one"
_CANNOT = {
    "nowait": "it bans tokens, so the model would have written another thought",
    "ftm-selective": "it asks how hard the problem is, which no recording answers",
}


def why_not(method: Method) -> str | None:
    """Why recorded text can't show what it saves, as far as its name tells."""
    return SIGNALS if "signal" in method.parameters or method.kind == "skip-sure" else _CANNOT.get(method.kind)


class Simulator:
    def __init__(
        self, methods: Sequence[Method], cap: int, pool: str | None, detector: str | None, fit: Path | None
    ) -> None:
        self.methods, self._cap = methods, cap
        self._files = {method.name: method.steering(pool, detector, fit) for method in methods}
        self._first = self._files[methods[0].name]
        kinds = {method.name: (method.preset or PRESETS[DEFAULT]).estimator for method in methods}
        made: dict[type, Estimator] = {kind: kind(self._first.pool) for kind in set(kinds.values())}
        self._estimators = {name: made[kind] for name, kind in kinds.items()}

    def read(self, scene: Scene) -> Playback:
        return Playback(scene.output, scene.opened, scene.request, self._first.detector)

    def play(self, method: Method, scene: Scene, playback: Playback, whole: bool = False) -> Played:
        files = self._files[method.name]
        if files.detector is not self._first.detector:  # a policy file has brought its own
            playback = Playback(scene.output, scene.opened, scene.request, files.detector)
        idle = method.needs_rate or method.kind in _CANNOT
        policy = Observe() if idle else method.policy(files, self._cap, 0, _same)
        stride = None if method.kind == OWN else min(STRIDE, 4 * method.parameters.get("every", STRIDE))
        return playback.play(policy, self._estimators[method.name], recorded_answers(scene.probes), stride, whole)


def _same(first: str, second: str) -> bool:
    return "".join(first.split()) == "".join(second.split())
