"""The kinds of problem. Each has the words that ask for its answer, a way to read and to grade it, and a probe."""

import json
from typing import TYPE_CHECKING

from surefoot.control.probes import LETTER_PROBE, Probe, reply_probe
from surefoot.errors import SurefootError
from surefoot.grading import code, values, words
from surefoot.records.cells import as_text, decoded
from surefoot.records.materials import fits
from surefoot.records.runs import Problem, Verdict
from surefoot.text.boxes import last_box
from surefoot.text.calls import calls_in
from surefoot.text.formats import Format

if TYPE_CHECKING:
    from surefoot.grading.grader import Grader

INSTRUCTION = "Put the final answer in \\boxed{}."
_BROKEN = "a call that can't be read"


class BaseTask:
    """As it stands, for a user's own grader: nothing is added to the prompt, and the answer is read whole."""

    instruction = ""

    def material(self, problem: Problem) -> str:
        """What the prompt needs whatever the instruction is."""
        return ""

    def read(self, problem: Problem, answer: str, complete: bool = True, raw: str = "") -> str:
        """What `answer` gives, or nothing. For a probe, `answer` is its text and then the trial's."""
        return answer.strip() * complete

    def judge(self, problem: Problem, given: str, grader: "Grader") -> Verdict:
        return "correct" if self.same(given, problem.answer, grader) else "wrong"

    def same(self, first: str, second: str, grader: "Grader") -> bool:
        return first.split() == second.split()

    def probe(self, format: Format) -> Probe:
        """For a thought in this format."""
        return Probe(format.ending, max_tokens=256, enough=None)


class MathTask(BaseTask):
    instruction = INSTRUCTION

    def read(self, problem: Problem, answer: str, complete: bool = True, raw: str = "") -> str:
        return words.words_in(answer, complete) if (box := last_box(answer)) is None else box

    def same(self, first: str, second: str, grader: "Grader") -> bool:
        return grader.grade(f"\\boxed{{{first}}}", second).result().verdict == "correct"

    def probe(self, format: Format) -> Probe:
        return Probe()


class ChoiceTask(BaseTask):
    instruction = "Put the letter of the correct option in \\boxed{}."

    def read(self, problem: Problem, answer: str, complete: bool = True, raw: str = "") -> str:
        return words.letter_in(answer, problem.options, complete)

    def probe(self, format: Format) -> Probe:
        return Probe(LETTER_PROBE, max_tokens=8)


class TextTask(BaseTask):
    instruction = INSTRUCTION

    def read(self, problem: Problem, answer: str, complete: bool = True, raw: str = "") -> str:
        return words.words_in(answer, complete)

    def judge(self, problem: Problem, given: str, grader: "Grader") -> Verdict:
        accepted = [problem.answer, *(listed if isinstance(listed := decoded(problem.answer), list) else ())]
        return "correct" if any(self.same(given, as_text(each), grader) for each in accepted) else "wrong"

    def same(self, first: str, second: str, grader: "Grader") -> bool:
        if words.normal(first) == words.normal(second):
            return True
        return all(map(words.is_value, (first, second))) and grader.same(first, second)

    def probe(self, format: Format) -> Probe:
        return Probe("\n**Final Answer**\nIn a few words: \\boxed{", max_tokens=32)


class ToolsTask(BaseTask):
    def read(self, problem: Problem, answer: str, complete: bool = True, raw: str = "") -> str:
        try:
            calls = calls_in(answer, raw)
        except (ValueError, RecursionError):
            return _BROKEN * complete
        for call in calls:
            call["arguments"] = values.typed(call, problem.tools)
        return json.dumps(calls, ensure_ascii=False) if complete and (calls or answer.strip()) else ""

    def same(self, first: str, second: str, grader: "Grader") -> bool:
        return _BROKEN not in (first, second) and values.same_calls(json.loads(first), json.loads(second))

    def probe(self, format: Format) -> Probe:
        return reply_probe(format)


class JsonTask(BaseTask):
    instruction = "Answer with JSON alone."

    def material(self, problem: Problem) -> str:
        return f"The answer must fit this JSON schema:\n{as_text(problem.schema)}" * (problem.schema is not None)

    def read(self, problem: Problem, answer: str, complete: bool = True, raw: str = "") -> str:
        return values.json_in(answer)

    def judge(self, problem: Problem, given: str, grader: "Grader") -> Verdict:
        try:
            valid = problem.schema is None or fits(json.loads(given), problem.schema)
        except ValueError as error:
            raise SurefootError(f"Problem {problem.id}: {error}.") from error
        return "correct" if valid and (not problem.answer or self.same(given, problem.answer, grader)) else "wrong"

    def same(self, first: str, second: str, grader: "Grader") -> bool:
        return values.equal(json.loads(first), json.loads(second))

    def probe(self, format: Format) -> Probe:
        return Probe(f"{format.ending}\n```json\n", max_tokens=256, enough=_fence_closed)


class CodeTask(BaseTask):
    instruction = "Give the complete code in one Python code block."

    def read(self, problem: Problem, answer: str, complete: bool = True, raw: str = "") -> str:
        return code.code_in(answer, problem.entry_point) if complete or "```" in answer else ""

    def judge(self, problem: Problem, given: str, grader: "Grader") -> Verdict:
        grader.admit(problem)
        return code.run_tests(given, problem, grader.seconds)

    def probe(self, format: Format) -> Probe:
        return Probe(f"{format.ending}\n```python\n", max_tokens=512, enough=_fence_closed)


def _fence_closed(text: str) -> bool:
    return "\n```" in text


TASKS = {
    "math": MathTask(),
    "choice": ChoiceTask(),
    "text": TextTask(),
    "tools": ToolsTask(),
    "json": JsonTask(),
    "code": CodeTask(),
    "own": BaseTask(),
}
