"""surefoot solve"""

import asyncio
import json
from typing import Any

import click

from surefoot.cli import INTERRUPTED
from surefoot.cli.shared import options
from surefoot.cli.shared.decisions import as_fields
from surefoot.cli.shared.screen import Screen
from surefoot.cli.shared.terminal import notify
from surefoot.cli.shared.waiting import Waiting
from surefoot.engines import connect
from surefoot.engines.base import Sampling
from surefoot.errors import SurefootError
from surefoot.presets import Steering
from surefoot.records.rows import read_stdin
from surefoot.run.reply import Reply, does_not_think, unknown_markers
from surefoot.run.solve import MAX_QUESTION, Task


@click.command("solve")
@click.argument("question")
@click.option("--compare", is_flag=True, help="Also let the model finish unsteered, and show the tokens saved.")
@options.engine
@options.common
@options.explain
@options.setting("max_tokens", "The limit for the whole reply.", default=Sampling().max_tokens)
@options.sampling
@options.setting("seed", "Makes a run repeatable on the same engine and machine.")
@click.pass_context
def command(ctx: click.Context, /, question: str, compare: bool, as_json: bool, explain: bool, **settings: Any) -> None:
    """Stream a steered answer, marking each decision.

    QUESTION may be - for standard input. A server's key is read from SUREFOOT_API_KEY.
    """
    if question == "-":
        question = read_stdin(4 * MAX_QUESTION).strip()
    engine, model = settings.pop("engine"), settings.pop("model")
    steering = Steering.of(**{name: settings.pop(name) for name in options.STEERING})
    task = Task.of(question, steering, Sampling(**settings))
    waiting = Waiting()
    screen = None if as_json else Screen(explain, waiting.between_lines)
    replies: list[Reply] = []

    async def run() -> None:
        async with connect(engine, model, window=task.window, notify=notify) as opened:
            steered = task.steered(opened, screen.steered if screen else None)
            replies.append(steered.reply)
            async with waiting.on(steered):
                await task.finish(steered)
            if compare:
                unsteered = task.unsteered(steered, screen.unsteered if screen else None)
                if screen:
                    screen.start_unsteered(steered.reply)
                async with waiting.on(unsteered):
                    await task.finish(unsteered)

    try:
        asyncio.run(run())
    except KeyboardInterrupt:
        ctx.exit(INTERRUPTED)
    except SurefootError:
        replies = [reply for reply in replies if reply.text]
        raise
    finally:  # whatever went wrong, show what there is
        for reply in replies:
            if screen:
                screen.summarise(reply)
            else:
                click.echo(json.dumps({"version": 1, **_as_fields(reply, explain)}))
            for warning in dict.fromkeys(reply.warnings + (reply.base.warnings if reply.base else [])):
                if warning not in _failures(reply):
                    notify(f"Warning: {warning}")
    if failure := next(filter(_failures(reply).__contains__, reply.warnings), None):
        raise SurefootError(failure)


def _failures(reply: Reply) -> tuple[str, ...]:
    """The warnings that leave nothing to steer."""
    return does_not_think(reply.model), unknown_markers(reply.model)


def _as_fields(reply: Reply, explain: bool) -> dict[str, Any]:
    fields = {
        name: getattr(reply, name) for name in ("model", "preset", "answer", "thinking", "text", "finish", "warnings")
    }
    fields["tokens"] = {"total": reply.tokens.total, **reply.tokens.as_fields()}
    if reply.preset:
        statuses = {id(outcome.decision): outcome.status for outcome in reply.outcomes}
        fields["rechecks"] = [
            as_fields(decision, explain) | {"outcome": statuses.get(id(decision))} for decision in reply.decisions
        ]
    if reply.base:
        fields |= {"base": _as_fields(reply.base, explain), "saved": reply.saved}
    return fields
