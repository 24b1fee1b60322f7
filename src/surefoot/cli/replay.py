"""surefoot replay"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import click

from surefoot.cli.shared import options
from surefoot.cli.shared.decisions import as_fields, mark, mark_action
from surefoot.cli.shared.terminal import Complaints, show
from surefoot.control.events import Candidate, Decision, Event, Text
from surefoot.control.request import Request
from surefoot.errors import SurefootError
from surefoot.presets import DATA, Steering
from surefoot.records.served import located
from surefoot.records.traces import DEER, RecordedProbe, Trace, read_traces
from surefoot.run.replay import recorded_answers, shadow_events
from surefoot.text.splitter import thought_start

Fields = dict[str, Any]
_INDENT = " " * 7


@click.command("replay")
@click.argument("file", required=False, type=click.Path(path_type=Path, readable=False))
@click.option("--question", help="What was asked, for traces that don't say. Without it their thoughts are not ended.")
@click.option("--simulate", is_flag=True, help="Decide the proxy's records again, in place of showing what happened.")
@options.common
@options.explain
@click.pass_context
def command(
    ctx: click.Context, /, file: Path | None, question: str | None, as_json: bool, explain: bool, **settings: Any
) -> None:
    """Show what surefoot would do on recorded traces, with no model.

    FILE is JSON Lines (gzipped or not), a JSON array, or one trace as plain text; - is standard input. A row has
    `thinking`, or `text` with the tags, and `messages` or `problem`. Without FILE, a few bundled SmolLM3 traces are
    shown. Of the proxy's own records it shows what happened, unless a setting is given here to try on them.
    """
    typed = click.core.ParameterSource.COMMANDLINE
    simulate = settings.pop("simulate") or any(ctx.get_parameter_source(name) is typed for name in options.STEERING)
    steering = Steering.of(**settings)
    skip, totals = Complaints(), Counter[str]()
    for trace in read_traces(file or DATA / "examples.jsonl", skip):
        try:
            happened = list(located(trace.record, trace.where)) if trace.record else []
        except SurefootError as error:
            skip(error)
            continue
        start = thought_start(trace.text) if trace.raw else 0  # from which probes and the ending count
        if trace.record and not simulate:
            row = _row(trace, start, trace.record.get("preset"), happened, simulated=False)
            if not as_json:
                totals += _show_record(row, explain)
        else:
            events = _simulated(trace, start, happened, steering, question)
            rechecks = [as_fields(event, explain) for event in events if isinstance(event, Decision)]
            row = _row(trace, start, steering.preset.name, rechecks, simulated=True)
            if not as_json:
                totals += _show_simulation(trace, events, explain)
        if as_json:
            click.echo(json.dumps(row))
    _summarise(totals, steering.preset.name)
    ctx.exit(skip.finish())


def _simulated(
    trace: Trace, start: int, happened: list[Fields], steering: Steering, question: str | None
) -> list[Event]:
    """What follows a cut in a record is not what the model would have written by itself, so it is left out."""
    cut = next((each["end"] for each in happened if _applied(each)), None)
    request = Request.of_body(trace.request)
    if question and not request.turns:
        request = Request.of_body(trace.request | {"messages": question})
    probes = [probe._replace(at=probe.at + start) for probe in trace.probes]
    return shadow_events(trace.text[:cut], steering, request, recorded_answers(probes or _trials(happened)))


def _trials(happened: list[Fields]) -> list[RecordedProbe]:
    tried = ((each["end"], each["trial"]) for each in happened if "trial" in each)
    return [RecordedProbe(at, DEER, trial["answer"], trial["confidence"]) for at, trial in tried]


def _row(trace: Trace, start: int, preset: object, rechecks: list[Fields], simulated: bool) -> Fields:
    ends = (each["end"] - start for each in rechecks if each["action"] == "end" and (simulated or _applied(each)))
    probes = [{"at": each["end"] - start, **each["trial"]} for each in rechecks if "trial" in each]
    row = {"id": trace.id, "preset": preset, "simulated": simulated, "ended_at": next(ends, None)}
    return row | {"probes": probes, "rechecks": rechecks}


def _applied(recheck: Fields) -> bool:
    return recheck.get("outcome") == "applied"


def _show_sentence(start: int, sentence: str, dim: bool = False) -> None:
    show(f"{start:>7}  {' '.join(sentence.split())}", dim=dim)


def _show_record(row: Fields, explain: bool) -> Counter[str]:
    show(f"Reply {row['id']}, as it was served under {row['preset']}", bold=True)
    for recheck in row["rechecks"]:
        _show_sentence(recheck["start"], recheck["sentence"], dim=recheck["action"] == "after_end")
        outcome = recheck.get("outcome")
        told = outcome and (outcome if _applied(recheck) else f"not applied ({outcome})")
        show(_INDENT, end="")
        mark_action(recheck["action"], ": ".join(str(each) for each in (told, recheck.get("reason")) if each))
        if explain:
            show(f"    trial answer: {recheck.get('trial', {}).get('answer', 'none')}; --simulate shows more", dim=True)
    if not row["rechecks"]:
        show(f"{_INDENT}  No rechecks.")
    show("")
    return Counter(records=1, ended=row["ended_at"] is not None)


def _show_simulation(trace: Trace, events: list[Event], explain: bool) -> Counter[str]:
    show(f"Trace {trace.id}{', simulated as far as its first cut' * bool(trace.record)}", bold=True)
    length, ended_at = 0, None
    for event in events:
        if isinstance(event, Text) and event.part == "thinking":
            length += len(event.text)
        elif isinstance(event, Decision) and event.action == "end":
            ended_at = length
    marked = [event for event in events if isinstance(event, Candidate | Decision)]
    for event in sorted(marked, key=lambda event: event.start):  # an answer may be recognised some sentences later
        dropped = isinstance(event, Decision) and event.action == "after_end"
        _show_sentence(event.start, event.sentence, dim=dropped)
        if isinstance(event, Candidate):
            show(f"{_INDENT}  [candidate answer]", fg="blue")
        elif explain or not dropped:
            show(_INDENT, end="")
            mark(event, explain)
    if not any(isinstance(event, Decision) for event in marked):
        show(f"{_INDENT}  No rechecks." if length else f"{_INDENT}  No thinking.")
    if ended_at is not None:
        show(f"{_INDENT}  The thought would end after {ended_at:,} of its {length:,} characters.")
    show("")
    if trace.record and trace.record.get("injected"):  # how long it would have run is not known
        return Counter()
    return Counter(traces=1, thought=length, cut=0 if ended_at is None else length - ended_at)


def _summarise(totals: Counter[str], preset: str) -> None:
    if records := totals["records"]:
        show(
            f"The proxy ended {totals['ended']:,} of these {records:,} thoughts. --simulate decides them again.",
            bold=True,
        )
    if traces := totals["traces"]:
        show(
            f"{traces} trace{'s' * (traces != 1)}, preset {preset}: {totals['cut'] / max(totals['thought'], 1):.0%} of "
            "the thinking's characters follow an ending. This is an estimate from a simulation: only a live run shows "
            "what is saved.",
            bold=True,
        )
