"""Load the Policy that an operator names as module:Name. That runs its module, so no client may ever name one."""

import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

from surefoot.control.policy import Policy
from surefoot.errors import SurefootError

PolicyName = str | os.PathLike[str] | Callable[[], Policy]
"""module:Name, which :key=value may follow for each argument. Or the class itself, or a function that makes one.

A path, or a name that ends in .policy, is a fitted policy's file.
"""

_NAME = re.compile(r"([^\W\d][\w.]*):([^\W\d]\w*)((?::\w+=[^:]*)*)")


def names_a_policy(spelled: str) -> bool:
    return bool(_NAME.fullmatch(spelled))


def load_policy(given: str | Callable[[], Policy]) -> tuple[str, Callable[[], Policy]]:
    """Its name, and what makes one for each reply. One is made now, so that a mistake shows before any work."""
    name = given if isinstance(given, str) else getattr(given, "__name__", "policy")
    if isinstance(given, Policy):
        raise SurefootError("A policy holds the state of one reply, so give its class, and not an instance.")
    if isinstance(given, str) and not names_a_policy(given):
        raise SurefootError(
            f"A policy is named as module:Name, for class Name in module.py, and not as {given[:80]!r}."
        )
    try:
        make = _imported(given) if isinstance(given, str) else given
        made = make()
    except Exception as error:
        raise SurefootError(f"The policy {name} can't be loaded: {type(error).__name__}: {error}") from error
    if not isinstance(made, Policy):
        raise SurefootError(f"{name} is not a subclass of surefoot.Policy.")
    if unknown := [each for each in dir(made) if each.startswith("on_") and not hasattr(Policy, each)]:
        raise SurefootError(f"{name} has {unknown[0]}, but the hooks are on_recheck, on_sentence and on_text.")
    return name, make


def _imported(spelled: str) -> Callable[[], Policy]:
    module, name, *pairs = spelled.split(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # last, so that no file there stands in for a library
    arguments: dict[str, Any] = {}
    for key, _, value in (pair.partition("=") for pair in pairs):
        arguments[key] = value
        with suppress(ValueError):
            arguments[key] = json.loads(value)
    return partial(getattr(import_module(module), name), **arguments)


def source_digest(spelled: str) -> str:
    """Of the policy's module, so that a run does not go on with a policy that has been edited."""
    file = getattr(sys.modules[spelled.partition(":")[0]], "__file__", None)
    return sha256(Path(file).read_bytes() if file else b"").hexdigest()[:16]
