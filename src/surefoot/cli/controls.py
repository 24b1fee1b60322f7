"""surefoot controls"""

import json
import sqlite3
import sys
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from surefoot.cli.shared import options
from surefoot.cli.shared.options import setting
from surefoot.cli.shared.terminal import notify, show
from surefoot.errors import SurefootError

_HISTORY = 20


def _file(state: str | None, port: int) -> Path:
    from surefoot.serve.state.database import NONE, default_file

    if state == NONE:
        raise SurefootError("A proxy with no state takes controls only through its page and routes.")
    if not (file := Path(state).expanduser() if state else default_file(port)).exists():
        raise SurefootError(f"There is no state at {file}: give the proxy's own --port or --state, as its user.")
    return file


def _key() -> str:
    key = click.prompt("The client's key", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline()
    if not key.strip():
        raise SurefootError("--client-key reads the key from standard input, and there was none.")
    return str(key)


def _change(db: sqlite3.Connection, wish: str | None, given: dict[str, Any]) -> Any:
    from surefoot.serve.gate import client_of
    from surefoot.serve.state import rules
    from surefoot.serve.state.database import transaction

    if given["undo"] is not None:
        if wish or any(value for name, value in given.items() if name != "undo"):
            raise SurefootError("--undo takes only a change's number.")
        with transaction(db):
            return rules.undo(db, given["undo"], "command")
    if given["client_key"] and given["client"] is not None:
        raise SurefootError("Give either a client's id or its key.")
    control = rules.ordered(None if wish == "clear" else wish, given["loss"], wish == "clear")
    keyed = client_of(_key()) if given["client_key"] else None
    with transaction(db):
        client = keyed if given["client"] is None else rules.known_client(db, given["client"])
        subject = rules.subject_of(db, given["of_model"], client, given["kind"])
        return rules.change(db, subject, control, "command", given["note"] or "")


def _list(db: sqlite3.Connection, as_json: bool) -> None:
    from surefoot.serve.dashboard.figures import steering
    from surefoot.serve.state import guards, rules

    if as_json:
        click.echo(json.dumps(steering(db, operator=True)))
        return
    held = {rules.Subject("guard", *each[:2]): rules.holds(each.guard) for each in guards.standings(db)}
    now = [f"{name}: {rules.worded(each)}" for name, each in (rules.read_rules(db).controls | held).items() if each]
    show("\n".join(now) or "Steering is as it was set at the start.")
    for number, change in enumerate(rules.history(db, _HISTORY)):
        show("\n" * (not number) + _worded(change))


def _worded(change: Any) -> str:
    told, when = change.as_fields(), f"{datetime.fromtimestamp(change.time):%Y-%m-%d %H:%M}"
    return f"{change.id:>4}  {when}  {change.subject}: {told['was']} -> {told['now']}. {change.why}".rstrip()


# The names of --model and --max-loss here are not the settings', so that no file or variable can give them.
@click.command("controls")
@click.argument("wish", metavar="[off|PRESET|clear]", required=False)
@click.option("--max-loss", "loss", type=float, help="Steer to this share of answers lost, in place of a preset's.")
@click.option("--model", "of_model", metavar="NAME", help="For this model alone.")
@click.option("--kind", metavar="KIND", help="With --model, for its guard of this kind of task.")
@click.option("--client", metavar="ID", help="For the client with this id, as the page and --json give it.")
@click.option("--client-key", is_flag=True, default=None, help="For the client whose key is on standard input.")
@click.option("--note", metavar="TEXT", help="Why, for the history.")
@click.option("--undo", type=int, metavar="NUMBER", help="Put back what this change of the history replaced.")
@setting("state", "The proxy's state, if it was given one.", metavar="FILE")
@setting("port", "The proxy's port, which names its state otherwise.", default=8400)
@options.config
@options.as_json
def command(wish: str | None, state: str | None, port: int, as_json: bool, **given: Any) -> None:
    """Turn a running proxy's steering off, set it, or roll it back.

    It writes to the proxy's state, so it needs no key, and every worker follows within a second. With no wish, it
    lists what is in force and the history.
    """
    from surefoot.serve.state.database import connect

    file = _file(state, port)
    try:
        with closing(connect(file)) as db:
            if wish is None and all(value is None or value is False for value in given.values()):
                _list(db, as_json)
            elif (change := _change(db, wish, given)) and not as_json:
                show(_worded(change))
            else:
                click.echo(json.dumps({"change": change and change.as_fields()}) if as_json else "It was so already.")
    except sqlite3.Error as error:
        raise SurefootError(f"Can't use the state in {file}: {error}.") from error
    if not Path(f"{file.resolve()}-wal").exists():  # the last to close the file takes that away
        notify(f"No proxy is using {file} now. To reach one that runs, give its --port or --state.")
