"""surefoot audit"""

import json
from pathlib import Path
from typing import Any

import click

from surefoot.audit.compare import HOWS
from surefoot.cli.shared import options
from surefoot.cli.shared.options import setting
from surefoot.cli.shared.running import resumable
from surefoot.cli.shared.terminal import Complaints, notify, show, show_columns
from surefoot.engines import DEFAULT_MODEL
from surefoot.engines.base import Sampling
from surefoot.engines.network import server_root
from surefoot.errors import SurefootError, masked_url
from surefoot.jobs.judge import JudgeSettings
from surefoot.jobs.progress import Progress
from surefoot.presets import DATA, Steering, overrides_of
from surefoot.records.locks import locked_file
from surefoot.records.outputs import GeneratedFiles, require_apart
from surefoot.serve.rehearsal import words
from surefoot.serve.rehearsal.engine import identity, open_target
from surefoot.serve.rehearsal.journal import Audited, AuditJournal
from surefoot.serve.rehearsal.page import as_page
from surefoot.serve.rehearsal.runner import rehearsing
from surefoot.serve.rehearsal.sample import Drawn, draw
from surefoot.serve.rehearsal.summary import Found, Served, summarise
from surefoot.serve.settings import Settings
from surefoot.serve.workloads.bodies import OLLAMA, FileRequest

EXAMPLE = DATA / "requests.jsonl"
JOURNAL, REPORT = "audit.jsonl", "report.html"
_USUAL_CONCURRENCY = 16
_FEW = 50  # requests, of which each gets a line


@click.command("audit")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@setting("engine", "A server's URL. Without it, llama.cpp runs embedded.", metavar="URL")
@options.model
@options.chat_template
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Where it is kept. By default NAME.audit.")
@click.option(
    "--overwrite", is_flag=True, help="Replace an audit that has other settings, or a report that was edited."
)
@click.option("--limit", type=click.IntRange(1), default=500, show_default=True, help="Requests to draw from the file.")
@setting("concurrency", f"Requests at once. By default the engine's slots, or {_USUAL_CONCURRENCY}; embedded, 1.")
@setting("max_tokens", "For every request. By default each has its own limit, or the server's.")
@setting("window", "Embedded, the tokens of prompt and reply that fit in a request.", default=Settings.window)
@options.judge
@options.common
@click.pass_context
def command(ctx: click.Context, /, file: Path | None, out: Path | None, as_json: bool, **given: Any) -> None:
    """Find out whether steering changes the answers to your own requests, and what it saves.

    FILE has requests, logs or prompts, and needs no reference answers. Without it, twelve bundled requests are sent.
    Stop it at any time: the same command goes on where it was. A server's key is read from SUREFOOT_API_KEY.
    """
    given["engine"] = None if given["engine"] == "local" else given["engine"]
    _check(given)
    out = out or Path(f"{Path(file.name.removesuffix('.gz')).stem if file else 'example'}.audit")
    broken, file = Complaints(), file or EXAMPLE
    require_apart([out / JOURNAL, out / REPORT], [file])
    drawn = draw(file, given["limit"], broken)
    status = broken.finish()
    if len(drawn.keys) > len(drawn.requests):
        notify(f"Drawing {len(drawn.requests):,} of the {len(drawn.keys):,} requests. --limit takes more.")
    summary = resumable(_audit(file, out, drawn, given, ctx.meta.get(options.MODELS, {})))
    if as_json:
        click.echo(json.dumps(summary))
    else:
        _show(summary)
    notify(f"The report is in {out / REPORT}.")
    if failed := summary["failed"]:
        first = f"{file}, {failed[0]['at']}: {failed[0]['error']}"
        raise SurefootError(f"{len(failed):,} of the requests failed, and the same command tries them again. {first}")
    ctx.exit(status or int(summary["to_retry"] > 0))


def _check(given: dict[str, Any]) -> None:
    """Before a model is loaded."""
    if given["engine"] and server_root(given["engine"]) is None:
        raise SurefootError("--engine must be a server's URL, such as http://127.0.0.1:8000.")
    if given["judge_model"] and not given["judge"]:
        raise SurefootError("--judge-model needs --judge, the URL of its server.")
    options.judge_costs(given)
    if given["max_tokens"] is not None:
        Sampling(max_tokens=given["max_tokens"])
    options.check_concurrency(given["concurrency"])
    Steering.of(**{name: given[name] for name in options.STEERING})
    if given["engine"]:
        Settings(upstream=(given["engine"],), port=0)
    else:
        Settings(model=DEFAULT_MODEL, window=given["window"], slots=given["concurrency"] or 1)


async def _audit(file: Path, out: Path, drawn: Drawn, given: dict[str, Any], tables: dict[str, Any]) -> Found:
    named = {each.model for each in drawn.requests.values() if each.model}
    own = {"window": given["window"], "slots": given["concurrency"] or 1, "chat_template": given["chat_template"]}
    async with open_target(given["engine"], given["model"], named, notify, **own) as target:
        engine, steering = target.engine, {name: given[name] for name in options.STEERING}
        if table := tables.get(engine.model) or tables.get(given["model"]):
            notify(f"Using the settings that the file has for {engine.model}.")
            steering |= overrides_of(table, steering)
        costs = options.judge_costs(given)
        settings = Settings(
            upstream=(target.url,),
            upstream_key=target.key,
            port=0,
            steering=steering,
            chat_template=given["chat_template"],
            judge=JudgeSettings(url=given["judge"], model=given["judge_model"], **costs) if given["judge"] else None,
        )
        known, report = identity(engine, settings, given["max_tokens"]), _report(out, given["overwrite"])
        with locked_file(out / JOURNAL):
            report.check()
            journal = AuditJournal(out / JOURNAL, known, given["overwrite"])
            if gone := len(journal.entries.keys() - drawn.keys):
                notify(f"{gone:,} of the stored requests are no longer in {file}, so the report leaves them out.")
            waiting = _waiting(drawn, journal, "ollama" in engine.routes, given["max_tokens"])
            at_once = given["concurrency"] or engine.slots or _USUAL_CONCURRENCY
            try:
                if waiting:
                    await _run(settings, engine.model, waiting, at_once, len(drawn.requests), journal)
            finally:  # so that a run that was stopped can be read too
                summary = summarise(str(file), drawn, journal.entries, known, _served(steering, given))
                report.write({REPORT: as_page(summary).encode(errors="replace")})
                if 0 < summary["requests"]["done"] < len(drawn.requests):
                    notify(f"What is done so far is in {out / REPORT}.")
    return summary


def _report(out: Path, overwrite: bool) -> GeneratedFiles:
    try:
        out.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SurefootError(f"Can't make the folder {out}: {error.strerror}. Give another --out.") from error
    return GeneratedFiles(out, {REPORT: lambda _: False}, overwrite)


def _waiting(drawn: Drawn, journal: AuditJournal, on_ollama: bool, limit: int | None) -> dict[str, FileRequest]:
    """Those that failed before come last, so that they can't stop a run before it has got further."""
    waiting, stored = dict[str, FileRequest](), journal.entries
    for key in sorted(drawn.requests, key=stored.__contains__):
        if key not in stored or stored[key].failed:
            request = drawn.requests[key].limited(limit)
            try:
                waiting[key] = request.as_chat() if request.path in OLLAMA and not on_ollama else request
            except SurefootError as error:
                journal.add(Audited(key, error=str(error).removeprefix(f"{request.where}: ").capitalize()))
    return waiting


async def _run(
    settings: Settings, model: str, waiting: dict[str, FileRequest], at_once: int, planned: int, journal: AuditJournal
) -> None:
    progress = Progress("requests")

    def note(entry: Audited) -> None:
        journal.add(entry)
        progress.done += 1
        progress.count(entry.tokens + (entry.audit.spent if entry.audit else 0))
        if planned <= _FEW or entry.failed or (entry.audit and entry.audit.outcome == "changed"):
            progress.say(f"{waiting[entry.key].where.rpartition(', ')[2].capitalize()}: {_told(entry)}")

    async with rehearsing(settings, model) as rehearsal, progress.showing(planned, planned - len(waiting)):
        progress.streamed = rehearsal.streamed
        await rehearsal.run(waiting, at_once, note)


def _told(entry: Audited) -> str:
    if entry.error:
        return f"failed. {entry.error}"
    if not entry.cut:
        return f"not cut ({entry.reason}), {entry.tokens:,} tokens."
    if not (audit := entry.audit):
        return f"cut, but its audit was dropped. {entry.warning or ''}".strip()
    tokens = f"{audit.steered_tokens:,} tokens against {audit.unsteered_tokens:,}"
    return f"cut, {tokens}: {audit.outcome} ({HOWS[audit.how]})."


def _served(steering: dict[str, Any], given: dict[str, Any]) -> Served:
    source = ["--upstream", given["engine"]] if given["engine"] else ["--model", given["model"] or DEFAULT_MODEL]
    source += ["--chat-template", given["chat_template"]] * bool(given["chat_template"])
    source += ["--window", str(given["window"])] * (not given["engine"] and given["window"] != Settings.window)
    judge = ["--judge", masked_url(given["judge"])] if given["judge"] else []
    if judge and given["price"]:
        judge += ["--price", "{:g},{:g}".format(*given["price"])]
        judge += ["--max-cost", f"{given['max_cost']:g}"] if given["max_cost"] is not None else []
    return Served(steering, source, judge + ["--judge-model", given["judge_model"]] * bool(given["judge_model"]))


def _show(summary: Found) -> None:
    total, advice = summary["total"], summary["recommended"]
    show(words.title(summary), bold=True)
    show(f"Tokens saved: {words.share(total['saved'])}", bold=True)
    show(f"  {words.saving(total)}")
    show(f"Answers changed beyond noise: {words.share(total['beyond_of_all'])}", bold=True)
    show(f"  {words.change(total)}\n")
    show_columns([list(words.TASK_HEADS), *words.task_rows(summary)])
    show("")
    if reasons := summary["not_steered"]:
        show("Not cut: " + ", ".join(f"{each['count']:,} {each['reason']}" for each in reasons) + ".")
    for line in (*words.gaps(summary), *summary["notes"]):
        show(line)
    show(f"{advice['why']} {advice['step']}")
    show(f"\n  {advice['command']}\n", bold=True)
