"""surefoot replay"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from surefoot.cli.shared import options
from surefoot.cli.shared.decisions import as_fields, mark, mark_action
from surefoot.cli.shared.terminal import Complaints, notify, show
from surefoot.control.events import Candidate, Decision, Event, Text, TrialAnswer
from surefoot.control.probes import Probe
from surefoot.errors import SurefootError
from surefoot.presets import DATA, Steering, policy_file
from surefoot.records.served import located
from surefoot.records.traces import Trace, read_traces, too_deep
from surefoot.run.replay import Scene, recorded_answers, scene_of, simulate

Fields = dict[str, Any]
Probes = list[tuple[int, TrialAnswer]]
_INDENT = " " * 7


@click.command("replay")
@click.argument("file", required=False, type=click.Path(path_type=Path, readable=False))
@click.option("--question", help="What was asked, for traces that don't say. Without it their thoughts are not ended.")
@click.option(
    "--method",
    "named",
    multiple=True,
    metavar="NAME,...",
    help="Compare these, as `eval` names them: presets, rivals, or module:Name. Prints estimates for each.",
)
@click.option("--summary", is_flag=True, help="Print only the estimates, with --json too.")
@options.setting("max_tokens", "The cap from which budget and deer take their limits.", default=32_768)
@click.option(
    "--simulate", "again", is_flag=True, help="Decide the proxy's records again, in place of showing what happened."
)
@options.common
@options.explain
@click.pass_context
def command(
    ctx: click.Context, /, file: Path | None, question: str | None, as_json: bool, explain: bool, **settings: Any
) -> None:
    """Show what surefoot would do on recorded traces, with no model.

    FILE is JSON Lines (gzipped or not), a JSON array, CSV, Parquet, or one trace as plain text; - is standard input. A
    row has `thinking`, or `text` with the tags, and `messages` or `problem`. Logged completions, a harness's samples
    and chat data sets are read as they are. Without FILE, a few bundled SmolLM3 traces are shown. Of the proxy's own
    records it shows what happened, unless a setting is given here to try on them.
    """
    typed = {
        name for name in options.STEERING if ctx.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
    }
    again, named, summary, cap = map(settings.pop, ("again", "named", "summary", "max_tokens"))
    skip, totals = Complaints(), Counter[str]()
    scenes = _scenes(file or DATA / "examples.jsonl", question, skip)
    if named or summary:
        if explain and (summary or not as_json):
            raise SurefootError(
                "--explain is about single decisions: give it with --json, or with --preset or --policy."
            )
        own = None if policy_file(settings["policy"]) else settings["policy"]
        names = [*options.split(named), *filter(None, [own])]
        names += [settings["preset"]] * ("preset" in typed or not names)
        _compare(scenes, names, settings, cap, skip, summary or not as_json, as_json, explain)
        ctx.exit(skip.finish())
    steering = Steering.of(**settings)
    for trace, happened, scene in scenes:
        if trace.record and not (again or typed):
            row = _row(trace, scene.start, trace.record.get("preset"), happened)
            if not as_json:
                totals += _show_record(row, explain)
        else:
            events, probes = _simulate(scene, steering)
            rechecks = [as_fields(event, explain) for event in events if isinstance(event, Decision)]
            row = _row(trace, scene.start, steering.preset.name, rechecks, probes)
            if not as_json:
                totals += _show_simulation(trace, events, explain)
        if as_json:
            click.echo(json.dumps(row))
    _summarise(totals, steering.preset.name)
    ctx.exit(skip.finish())


def _scenes(file: Path, question: str | None, skip: Complaints) -> Iterator[tuple[Trace, list[Fields], Scene]]:
    for trace in read_traces(file, skip):
        try:
            happened = list(located(trace.record, trace.where)) if trace.record else []
            scene = scene_of(trace, happened, question)
        except SurefootError as error:
            skip(error if trace.where in str(error) else SurefootError(f"{trace.where}: {error}"))
        except RecursionError:
            skip(too_deep(trace.where))
        else:
            yield trace, happened, scene


def _simulate(scene: Scene, steering: Steering) -> tuple[list[Event], Probes]:
    """Not every probe leads to a decision, so they are noted as they are made."""
    recorded, probes = recorded_answers(scene.probes), Probes()

    def answer(probe: Probe) -> TrialAnswer | None:
        if trial := recorded(probe) if recorded else None:
            probes.append((probe.at or 0, trial))
        return trial

    return simulate(scene.output, scene.opened, steering.parts(scene.request), answer if recorded else None), probes


def _compare(
    scenes: Iterable[tuple[Trace, list[Fields], Scene]],
    names: list[str],
    settings: Fields,
    cap: int,
    skip: Complaints,
    summary: bool,
    as_json: bool,
    explain: bool,
) -> None:
    # Not at the top, since `replay` starts without them.
    from surefoot.cli.shared import estimates as shown
    from surefoot.evaluate.methods import Method, choose
    from surefoot.records.grades import grades_of
    from surefoot.simulate.estimates import Estimates
    from surefoot.simulate.methods import Simulator, why_not

    if cap < 1:
        raise SurefootError(f"max_tokens must be at least 1, not {cap}.")
    tau, max_loss, fit = settings["tau"], settings["max_loss"], policy_file(settings["policy"])
    names = list(dict.fromkeys(Method.parse(name, tau, max_loss).name for name in names))
    methods = [method for method in choose(names, (), tau, max_loss, fit) if method.name in names]
    simulator = Simulator(methods, cap, settings["pool"], settings["detector"], fit)
    if summary:
        estimates = Estimates(simulator)
        for trace, _, scene in scenes:
            try:
                grades = grades_of(trace)
            except SurefootError as error:
                skip(error)
            else:
                estimates.add(trace, scene, grades)
        if as_json:
            click.echo(json.dumps(shown.as_json(estimates, names)))
        else:
            shown.print_estimates(estimates, names)
        return
    for method in filter(why_not, methods):
        notify(f"{method.name} can't be simulated: {why_not(method)}.")
    for trace, _, scene in scenes:
        playback = simulator.read(scene)
        for method in methods:
            played = simulator.play(method, scene, playback, whole=True)
            rechecks = [as_fields(decision, explain) for decision in played.decisions]
            click.echo(json.dumps(_row(trace, scene.start, method.name, rechecks, played.probes)))


def _row(trace: Trace, start: int, preset: object, rechecks: list[Fields], made: Probes | None = None) -> Fields:
    """`made` are the probes of a simulation. A record has its own in its decisions."""
    simulated = made is not None
    ends = (each["end"] - start for each in rechecks if each["action"] == "end" and (simulated or _applied(each)))
    if made is None:
        probes = [{"at": each["end"] - start, **each["trial"]} for each in rechecks if "trial" in each]
    else:
        probes = [{"at": at - start, **trial.as_fields()} for at, trial in made]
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
    shown = None
    for event in sorted(marked, key=lambda event: event.start):  # an answer may be recognised some sentences later
        dropped = isinstance(event, Decision) and event.action == "after_end"
        if event.start != shown:
            _show_sentence(shown := event.start, event.sentence, dim=dropped)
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
