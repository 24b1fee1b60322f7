"""The process that runs a model's code and then its tests. It is run by path and imports nothing of surefoot's."""

import json
import math
import os
import resource
import signal
import sys
import types
import unittest
from contextlib import suppress
from pathlib import Path


def main() -> None:
    sources, tests, seconds, deadline, memory, state = json.load(sys.stdin)
    signal.alarm(math.ceil(deadline))  # in case the parent is no longer there to kill it
    limits = {resource.RLIMIT_CPU: math.ceil(seconds), resource.RLIMIT_AS: memory, resource.RLIMIT_FSIZE: 64 << 20}
    for kind, most in (limits | {resource.RLIMIT_CORE: 0}).items():
        with suppress(ValueError):  # a lower one is in force, or the system has none of this kind
            resource.setrlimit(kind, (most, most))
    Path(state).write_text("started")
    module = sys.modules["solution"] = types.ModuleType("solution")
    names = vars(module)
    for source in sources:
        exec(source, names)
    before = dict(names)
    names["__name__"] = "__main__"
    vars(unittest)["main"] = lambda *_, **__: None  # it would exit, and its cases are run below
    exec(tests, names)
    for name, value in [(name, value) for name, value in names.items() if before.get(name) is not value]:
        if isinstance(value, type) and issubclass(value, unittest.TestCase):
            if not unittest.defaultTestLoader.loadTestsFromTestCase(value).run(unittest.TestResult()).wasSuccessful():
                return
        elif isinstance(value, type) and name.startswith("Test"):
            for method in (each for each in dir(value) if each.startswith("test")):
                getattr(value(), method)()
        elif name.startswith("test") and isinstance(value, types.FunctionType) and not value.__code__.co_argcount:
            value()
    Path(state).write_text("passed")  # an exit status would not do: the code may itself exit with 0
    os._exit(0)


if __name__ == "__main__":
    main()
