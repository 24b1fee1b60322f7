"""A toy corpus, a model that writes more of the same, a scripted judge, and the commands in this process."""

import asyncio
import gzip
import json
import random
import re
from typing import NamedTuple

from aiohttp import web
from click.testing import CliRunner

from surefoot.cli import surefoot
from surefoot.control.rivals import DEER_PROBE
from surefoot.errors import SurefootError
from surefoot.learn.labels import prompts
from surefoot.learn.sources.corpus import read_corpus
from surefoot.text.formats import TAGS

CALM, ALARMED = "Let me double-check that.", "Wait, let me check that again, it seems off."
LOOKALIKE = "I will check the list of numbers first."


def write_corpus(folder, size=120):
    rng = random.Random(0)
    traces, labels = [], []
    for number in range(size):
        a, b = rng.randrange(2, 40), rng.randrange(2, 40)
        lines = [
            ("", f"We need the total of {a} and {b}."),
            *rng.choice([[], [("U", "Let me verify the numbers."), ("", "They match.")]]),
            ("R", "Maybe a table would be easier."),
            ("A", f"So the total is {a + b}."),
            ("N", "Wait, that can't be right.") if number % 3 == 0 else ("U", "Let me double-check that."),
            ("", f"Indeed {a} + {b} = {a + b}."),
            ("", "That holds."),
        ]
        thinking = " ".join(line for _, line in lines)
        spans = [(kind, [thinking.index(line), thinking.index(line) + len(line)]) for kind, line in lines]
        outcomes = {"U": "unnecessary", "N": "necessary"}
        names = {"id": f"t{number}", "problem_id": f"p{number}", "model": "toy", "dataset": "toy"}
        traces.append(names | {"problem": f"Add {a} and {b}, sum {number}.", "thinking": thinking})
        labels.append(
            {
                "id": f"t{number}",
                "rechecks": [
                    {"onsets": [at], "end": at[1] + 9, "outcome": outcomes[k]} for k, at in spans if k in outcomes
                ],
                "rethinks": [at for kind, at in spans if kind == "R"],
                "corrections": [],
                "first_answer": dict(spans)["A"],
            }
        )
    (folder / "traces.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, traces)).encode()))
    (folder / "labels.jsonl").write_text("\n".join(map(json.dumps, labels)))
    return folder


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def run(*words, stdin=None):
    result = CliRunner().invoke(surefoot, list(map(str, words)), input=stdin)
    if isinstance(result.exception, SurefootError):
        return Ran(1, result.stdout, result.stderr + str(result.exception))
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return Ran(result.exit_code, result.stdout, result.stderr)


async def arun(*words):
    return await asyncio.to_thread(run, *words)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def sums(folder, count, start=10):
    rows = [{"question": f"Add {n} and {2 * n + 1}.", "answer": 3 * n + 1} for n in range(start, start + count)]
    return write_rows(folder / "sums.jsonl", rows)


def thought_for(a, b):
    """For every third `a` the first sum is wrong, and the check puts it right without saying so."""
    first, onset = (a + b + 10, ALARMED) if a % 3 == 0 else (a + b, CALM)
    return (
        f"\nWe need the total of {a} and {b}. {LOOKALIKE}\n\nMaybe a table would be easier.\n\n"
        f"So the answer is {first}.\n\n{onset} Counting on from {a} gives {a + b}.\n\nSo the answer is {a + b}.\n"
    )


def adder(prompt):
    question, _, written = prompt.rpartition("<|im_start|>assistant\n")
    a, b = map(int, re.findall(r"\d+", question)[:2] or (1, 1))
    if written.endswith(DEER_PROBE + "{"):
        return re.findall(r"answer is (\d+)|$", written)[-2:][0] + "}" + TAGS.ending
    whole = f"<think>{thought_for(a, b)}</think>\n\n$\\boxed{{{a + b}}}$"
    if whole.startswith(written):
        return whole[len(written) :]
    return f"{TAGS.ending}$\\boxed{{{a + b}}}$"


def sensible(task, texts):
    if task is prompts.EXTRACT:
        found = re.findall(r"[^.\n]*check[^.\n]*\.", texts["passage"])
        return "\n".join(f'- "{each.strip()}"' for each in found) or "None."
    if task is prompts.FILTER:
        return "No, it is first-time work." if LOOKALIKE in texts["sentence"] else "**Yes**"
    if task is prompts.OUTCOME:
        return "<think>unnecessary?</think>necessary" if ALARMED in texts["onset"] else "Unnecessary."
    step = texts["step"]
    kind = "corrective" if ALARMED in step else "confirmatory" if CALM in step else "rethink" * ("Maybe" in step)
    return kind if task is prompts.KIND else "yes" if kind else "no"


def corpus(tmp_path, *thoughts):
    rows = [{"id": f"t{a}", "problem": f"Add {a} and 7.", "thinking": thought_for(a, 7)} for a in (2, 3, 4)]
    rows = [{"id": f"t{n}", "thinking": each} for n, each in enumerate(thoughts)] or rows
    run("collect", "--from", write_rows(tmp_path / "t.jsonl", rows), "--out", tmp_path / "c")
    return tmp_path / "c"


def outcomes(folder):
    return [[check.outcome for check in each.rechecks] for each in sorted(read_corpus(folder), key=lambda t: t.id)]


def judged(folder, server, *more):
    return arun("annotate", folder, "--judge", server.url, "--json", *more)


RIGHT = [["unnecessary"], ["necessary"], ["unnecessary"]]


class ScriptedJudge:
    """`reply` may return text, or a response. Each request reads 1,000 tokens and writes 10."""

    TASKS = (prompts.REFLECTIVE, prompts.KIND, prompts.EXTRACT, prompts.FILTER, prompts.OUTCOME)

    def __init__(self, reply=sensible, pause=0.0):
        self.reply, self.pause, self.screen = reply, pause, lambda request, body: None
        self.asked, self.times, self.open, self.most_open = [], [], 0, 0

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/{base:.*}/chat/completions", self._chat)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _models(self, _):
        return web.json_response({"data": [{"id": "wise"}]})

    async def _chat(self, request):
        body = await request.json()
        self.times.append(asyncio.get_running_loop().time())
        if (refusal := self.screen(request, body)) is not None:
            return refusal
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        await asyncio.sleep(self.pause)
        self.open -= 1
        rules, text = (message["content"] for message in body["messages"])
        task = next(task for task in self.TASKS if rules.endswith(task.rules))
        texts = dict(re.findall(r"<(\w+)>\n(.*?)\n</\1>", text, re.DOTALL))
        self.asked.append((task.name, text))
        choice = {"message": {"content": self.reply(task, texts)}, "finish_reason": "stop"}
        if body.get("max_completion_tokens", body.get("max_tokens")) < 10:
            choice["finish_reason"] = "length"
        return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 1000, "completion_tokens": 10}})
