"""surefoot skips the rechecks that a reasoning model doesn't need. The public API is `__all__`, loaded on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from surefoot.control.events import (
        Candidate,
        Decision,
        Event,
        Failure,
        Neighbour,
        Outcome,
        Question,
        Steer,
        Text,
        TrialAnswer,
    )
    from surefoot.engines import connect
    from surefoot.engines.base import Engine, Sampling
    from surefoot.errors import EngineError, SurefootError
    from surefoot.experience.pool import Pool
    from surefoot.experience.units import Unit
    from surefoot.presets import Controller
    from surefoot.run.replay import replay
    from surefoot.run.reply import Ledger, Reply
    from surefoot.run.solve import asolve, solve

__all__ = [
    "Candidate", "Controller", "Decision", "Engine", "EngineError", "Event", "Failure", "Ledger", "Neighbour",
    "Outcome", "Pool", "Question", "Reply", "Sampling", "Steer", "SurefootError", "Text", "TrialAnswer", "Unit",
    "asolve", "connect", "replay", "solve",
]  # fmt: skip

_HOMES = {
    "control.events": (
        "Candidate",
        "Decision",
        "Event",
        "Failure",
        "Neighbour",
        "Outcome",
        "Question",
        "Steer",
        "Text",
        "TrialAnswer",
    ),
    "engines": ("connect",),
    "engines.base": ("Engine", "Sampling"),
    "errors": ("EngineError", "SurefootError"),
    "experience.pool": ("Pool",),
    "experience.units": ("Unit",),
    "presets": ("Controller",),
    "run.replay": ("replay",),
    "run.reply": ("Ledger", "Reply"),
    "run.solve": ("asolve", "solve"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"surefoot.{home}"), name))
    raise AttributeError(f"module 'surefoot' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
