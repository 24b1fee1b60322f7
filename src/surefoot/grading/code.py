"""Find the Python in an answer, and run a problem's tests on it in a process with limits. This is no sandbox."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from surefoot.grading.values import blocks
from surefoot.records.runs import Problem, Verdict

MEMORY = 2 << 30
_PATIENCE = 3  # times the limit on CPU time, on the clock: a busy machine must not fail right code


def code_in(answer: str, entry_point: str = "") -> str:
    """The last block that defines the function, or anything. A block that only shows its use is passed over."""
    found = blocks(answer, "python", "python3", "py")
    if not found:
        bare = "```" not in answer and re.search(r"(?m)^(?:def|class|import|from) \w|^\s+return\b", answer)
        return answer if bare else ""
    defining = (rf"(?m)^\s*(?:def|class) {re.escape(entry_point)}\b", r"(?m)^\s*(?:def|class) ", "")
    return next(block for pattern in defining for block in reversed(found) if re.search(pattern, block))


def run_tests(code: str, problem: Problem, seconds: float) -> Verdict:
    body = problem.starter and code.lstrip("\n")[:1].isspace() and f"def {problem.entry_point}(" not in code
    sources = [f"{problem.starter}\n{code}"] if body else [problem.starter, textwrap.dedent(code)]
    with TemporaryDirectory(prefix="surefoot-", ignore_cleanup_errors=True) as folder:
        state = Path(folder, ".state")
        with subprocess.Popen(
            [sys.executable, "-s", "-P", str(Path(__file__).with_name("runner.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
            start_new_session=True,
        ) as process:
            task = [sources, problem.tests, seconds, _PATIENCE * seconds + 5, MEMORY, str(state)]
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(json.dumps(task).encode(), _PATIENCE * seconds + 1)
            finally:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
        return "grader_error" if not state.exists() else "correct" if state.read_bytes() == b"passed" else "wrong"
