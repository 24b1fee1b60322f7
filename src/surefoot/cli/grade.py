"""surefoot grade"""

import json
import os
from collections import Counter, deque
from concurrent.futures import Future
from pathlib import Path
from typing import Any, get_args

import click

from surefoot.cli.shared.terminal import Complaints, notify, show
from surefoot.errors import SurefootError
from surefoot.grading.grader import SECONDS, Grade, Grader
from surefoot.records.problems import first_of, id_of, reference_of
from surefoot.records.rows import Row
from surefoot.records.runs import Verdict
from surefoot.records.tables import read_table
from surefoot.text.formats import closed_by, opened_by
from surefoot.text.splitter import answer_of

_RESPONSE = ("response", "output", "completion", "generation", "prediction", "modeloutput", "text")
_AHEAD = 256  # rows
_STRAY = 0.1  # the share of responses below which closing tags are taken for strays


@click.command("grade")
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--workers", type=click.IntRange(1, 256), help="Grading processes. By default one a core, up to 8.")
@click.option(
    "--timeout", type=click.FloatRange(0.001, 3600), default=SECONDS, show_default=True, help="Seconds for one answer."
)
@click.option(
    "--opened/--no-opened",
    default=None,
    help="Whether the chat template opens the thinking, so that a response with no tags never closed it. By default "
    "the file's other responses tell.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_context
def command(
    ctx: click.Context, /, file: Path, workers: int | None, timeout: float, opened: bool | None, as_json: bool
) -> None:
    """Grade responses against reference answers, with Math-Verify.

    FILE is JSON Lines, JSON, CSV or Parquet, with `response` and `answer` in each row; - is standard input. Only what
    follows the thinking counts, and of that the last box.
    """
    skip, verdicts = Complaints(), Counter[str]()
    tags = Counter[tuple[bool, bool]]()
    pending: deque[tuple[Any, Future[Grade], bool]] = deque()
    held: deque[tuple[Any, Grade, bool]] = deque()  # from the first verdict that depends on the rest of the file

    def print_all_but(most: int) -> None:
        while len(pending) > most or (pending and pending[0][1].done()):
            name, future, bare = pending.popleft()
            held.append((name, future.result(), bare))
        while held and not (held[0][2] and opened is None):
            name, grade, bare = held.popleft()
            verdict, given = Grade("no_answer") if bare and opened else grade
            verdicts[verdict] += 1
            if as_json:
                click.echo(json.dumps({"id": name, "verdict": verdict}, default=str))
            else:
                show(f"{verdict:<12}  {name}  {' '.join(given.split())[:80]}".rstrip())

    def print_the_rest() -> None:
        nonlocal opened
        if opened is None and (opened := _opened_by_template(tags)) and tags[False, False]:
            notify(f"{tags[False, False]:,} responses never close a thought, as the others do, so they have no answer.")
        print_all_but(0)

    with Grader(workers or min(os.cpu_count() or 1, 8), timeout) as grader:
        try:
            for row in read_table(file, _RESPONSE, skip):
                try:
                    response, cut = _response(row), first_of(row, ("finishreason", "finish")) == "length"
                    tags[bool(opened_by(response)), bool(closed_by(response))] += not cut
                    answer = answer_of(response, cut or opened)
                    bare = answer != answer_of(response, True)
                    pending.append((id_of(row), grader.grade(answer, reference_of(row), complete=not cut), bare))
                except SurefootError as error:
                    skip(error)
                print_all_but(_AHEAD)
        except SurefootError:
            print_the_rest()
            raise
        print_the_rest()
    if not (verdicts or skip.count):
        raise SurefootError(f"{'Standard input' if str(file) == '-' else file} holds no responses.")
    if verdicts and not as_json:
        counts = ", ".join(f"{verdicts[name]} {name.replace('_', ' ')}" for name in get_args(Verdict)[:4])
        show(f"{verdicts['correct'] / verdicts.total():.1%} of {verdicts.total()} right: {counts}.", bold=True)
    ctx.exit(skip.finish())


def _opened_by_template(tags: Counter[tuple[bool, bool]]) -> bool:
    """`tags` counts responses by whether they have an opening tag, and a closing one."""
    closed = tags[False, True]
    return closed > tags[True, True] + tags[True, False] and closed >= _STRAY * tags.total()


def _response(row: Row) -> str:
    name = next((name for name in _RESPONSE if name in row.fields), None)
    if name is None:
        raise SurefootError(f"{row.where}: there is no 'response'.")
    if isinstance(value := row.fields[name], list | dict):
        raise SurefootError(f"{row.where}: '{name}' must be text, not a {type(value).__name__}.")
    return "" if value is None else str(value)  # null is what a server sends for a thought that never closed
