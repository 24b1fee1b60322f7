"""surefoot reproduce"""

import asyncio
import ctypes
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import msgspec

from surefoot.cli import surefoot
from surefoot.cli.report import print_table
from surefoot.cli.shared import stages
from surefoot.cli.shared.terminal import notify, show
from surefoot.engines import connect
from surefoot.errors import EngineError, SurefootError, masked, masked_url
from surefoot.evaluate import benchmarks
from surefoot.learn.analysis.published import METHODS, beside_the_paper
from surefoot.learn.labels.llm_labeller import check_judge
from surefoot.learn.sources.corpus import manifest_of
from surefoot.learn.sources.store import open_store, require_own
from surefoot.learn.train.recipes import RECIPES
from surefoot.learn.train.training import require_libraries
from surefoot.records.runs import Folder
from surefoot.records.toml import read_toml
from surefoot.report.summary import Summary

_START_SECONDS = 3600  # the weights may have to be downloaded
_STOP_SECONDS = 60
_ON_BY_DEFAULT = ("fork",)
_PR_SET_PDEATHSIG = 1
_CORPUS, _POOL, _DETECTOR, _RUN, _LOG = "corpus", "experience.pool", "onsets.detector", "run", "engine.log"
_ADDRESSES = ("--engine=", "--judge=")
_Flags = dict[str, Any]


class _Model(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    engine: str | list[str]
    launch: list[str] = []

    @property
    def urls(self) -> list[str]:
        return [self.engine] if isinstance(self.engine, str) else self.engine


class _Config(msgspec.Struct, forbid_unknown_fields=True):
    models: list[_Model]
    collect: _Flags = {}
    annotate: _Flags = {}
    pool: _Flags = {}
    detector: _Flags = {}
    eval: _Flags = {}


class _Stage(NamedTuple):
    words: list[str]
    done: Path | None
    """It is not run again once this is there."""
    live: bool = False


@click.command("reproduce")
@click.argument("config", type=click.Path(path_type=Path, readable=False))
@stages.out
@click.option("--dry-run", is_flag=True, help="Print the commands, and run none.")
@click.option("--judge", metavar="URL", help="The judge's endpoint, in place of the one in CONFIG.")
@click.option("--judge-model", metavar="NAME", help="Which of its models judges.")
@click.option("--judge-extra", metavar="JSON", help="More fields for each request, in place of those in CONFIG.")
@click.option("--price", metavar="IN,OUT", help="Of a million tokens that the judge reads, and writes.")
def command(config: Path, out: Path, dry_run: bool, **judging: str | None) -> None:
    """Run the paper's whole chain for each model in CONFIG, and print its Table 1 beside the result.

    The chain is collect, annotate, pool build, detector train and eval. The same command goes on where it was.
    The judge has to answer one question before any engine is started.
    """
    try:
        plan = msgspec.convert(read_toml(config), _Config)
    except msgspec.ValidationError as error:
        raise SurefootError(f"{config}: {error}.") from error
    _choose_judge(plan, {name: value for name, value in judging.items() if value})
    folders = {out / model.name.replace("/", "--"): model for model in plan.models}
    if not folders or len(folders) < len(plan.models) or not all(model.urls for model in plan.models):
        raise SurefootError(f"{config}: give each of the [[models]] a name of its own, and an engine.")
    chains = {folder: _chain(plan, model, folder) for folder, model in folders.items()}
    for folder in () if dry_run else folders:
        _require_own(folder)
    for stage in (stage for chain in chains.values() for stage in chain):
        try:
            _check(stage.words, ask=not (dry_run or (stage.done and stage.done.exists())))
        except (click.ClickException, SurefootError) as error:
            cause = error.format_message() if isinstance(error, click.ClickException) else error
            raise SurefootError(f"{config}, [{stage.words[0]}]: {masked(str(cause))}") from error
        if dry_run:
            show(f"surefoot {shlex.join(map(_shown, stage.words))}")
    if dry_run:
        return
    out.mkdir(0o700, parents=True, exist_ok=True)
    for folder, model in folders.items():
        folder.mkdir(0o700, exist_ok=True)
        with open_store(folder / _CORPUS):  # from now on, its manifest shows whose the folder is
            pass
        for stage in (stage for stage in chains[folder] if not (stage.done and stage.done.exists())):
            notify(f"\n{model.name}: {stage.words[0]}")
            with _serving(model if stage.live else None, folder / _LOG):
                if _run(stage.words) not in (0, stages.NEARLY_DONE):
                    raise SurefootError(
                        f"{stage.words[0]} failed for {model.name}. The same command goes on from there."
                    )
    for folder, model in folders.items():
        show(f"\n{model.name}", bold=True, end="")
        print_table(beside_the_paper(model.name, Summary.of(folder / _RUN)))


def _choose_judge(plan: _Config, chosen: _Flags) -> None:
    given = {name.replace("-", "_"): value for name, value in plan.annotate.items()}
    plan.annotate, priced = given | chosen, given.get("price") and given.get("judge_model")
    if priced and plan.annotate["judge_model"] != priced and "price" not in chosen:
        raise SurefootError(f"The config's price is that of {priced}: give --price too, or the cap would be wrong.")


def _require_own(folder: Path) -> None:
    """Or a user's pool would pass for a stage that is done, and their run would be found only days later."""
    require_own(folder / _CORPUS)
    if not (manifest_of(folder / _CORPUS) or Folder(folder / _RUN).manifest_file.exists()):
        for name in (_POOL, _DETECTOR, _RUN, _LOG):
            if os.path.lexists(folder / name):
                raise SurefootError(f"surefoot did not write {folder / name}: give --out a new folder.")


def _shown(word: str) -> str:
    flag, _, value = word.partition("=")
    return f"{flag}={masked_url(value)}" if word.startswith(_ADDRESSES) else masked(word)


def _run(words: list[str]) -> int:
    """In a process of its own, which gives the GPU back when it ends.

    URLs go in its variables, since they may hold passwords and every user can read a command line.
    """
    variables = dict(os.environ)
    for flag in _ADDRESSES:
        if urls := [word.removeprefix(flag) for word in words if word.startswith(flag)]:
            variables[f"SUREFOOT_{flag.strip('-=').upper()}"] = " ".join(url.replace(" ", "%20") for url in urls)
    rest = [word for word in words if not word.startswith(_ADDRESSES)]
    return subprocess.call([sys.executable, "-m", "surefoot", *rest], stdout=2, env=variables, preexec_fn=_tie())


def _chain(plan: _Config, model: _Model, folder: Path) -> list[_Stage]:
    corpus, pool, detector = folder / _CORPUS, folder / _POOL, folder / _DETECTOR
    engine = {"engine": model.urls, "model": model.name}
    steered = {"pool": pool, "detector": detector, "method": ",".join(METHODS), "out": folder / _RUN}
    # The pool and the detector are made once, since an evaluation can only go on with the files that it began with.
    return [
        _Stage(["collect", *_flags(plan.collect | engine | {"out": corpus})], pool, live=True),
        _Stage(["annotate", str(corpus), *_flags(plan.annotate)], pool),
        _Stage(["pool", "build", str(corpus), *_flags(plan.pool | {"out": pool})], pool),
        _Stage(["detector", "train", str(corpus), *_flags(plan.detector | {"out": detector})], detector),
        _Stage(["eval", *_flags(plan.eval | engine | steered)], None, live=True),
    ]


def _flags(table: _Flags) -> Iterator[str]:
    for name, given in table.items():
        flag = name.replace("_", "-")
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, bool):
                yield from [f"--{flag}"] if value else [f"--no-{flag}"] * (flag in _ON_BY_DEFAULT)
            else:
                yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def _check(words: list[str], ask: bool) -> None:
    """That a stage can run, before the stages ahead of it have taken days. With `ask`, its judge and its data too."""
    ctx, found, rest = click.Context(surefoot), surefoot, words
    while isinstance(found, click.Group):
        found, rest = found.get_command(ctx, rest[0]), rest[1:]
    # A folder that exists stands in for the corpus.
    given = found.make_context(words[0], [word if word.startswith("--") else "." for word in rest]).params
    if words[0] == "annotate" and (judge := stages.judge_settings(given)) and ask:
        try:
            asyncio.run(check_judge(judge))
        except EngineError as error:
            raise SurefootError(f"{error} To name another judge, give --judge or --judge-model.") from error
    elif words[0] == "detector":
        require_libraries(RECIPES.get(given["name"]))
    elif words[0] == "eval" and ask:
        benchmarks.load(given["sets"], given["data"] and Path(given["data"]).expanduser(), 1, 1, notify)


def _tie() -> Callable[[], None] | None:
    """On Linux, what makes a child end with this process, however that dies. An orphan would keep the GPU."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)


@contextmanager
def _serving(model: _Model | None, log: Path) -> Iterator[None]:
    """Launch its engine, unless that runs already or the config doesn't say how."""
    if not (model and model.launch) or asyncio.run(_answers(model)):
        yield
        return
    notify(f"Starting {model.launch[0]}. Its output goes to {log}.")
    log.touch(0o600)  # an engine may log its prompts
    with log.open("ab") as file:
        server = subprocess.Popen(model.launch, stdin=subprocess.DEVNULL, stdout=file, stderr=file, preexec_fn=_tie())
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not asyncio.run(_answers(model)):
            if server.poll() is not None or time.monotonic() > deadline:
                raise SurefootError(f"The engine for {model.name} did not start: see {log}.")
            time.sleep(1)
        yield
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_SECONDS)
        server.kill()


async def _answers(model: _Model) -> bool:
    try:
        async with connect(model.urls[0], model.name, notify=lambda _: None):
            return True
    except EngineError:
        return False
