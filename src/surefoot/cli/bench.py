"""surefoot bench"""

import asyncio
import json
import shlex
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from surefoot.cli.shared import options
from surefoot.cli.shared.options import setting
from surefoot.cli.shared.terminal import notify, show, show_columns
from surefoot.engines import connect
from surefoot.engines.base import Sampling
from surefoot.engines.network import server_root
from surefoot.engines.server import ServerEngine
from surefoot.errors import SurefootError, require_extra
from surefoot.jobs.progress import Progress
from surefoot.records import atomic
from surefoot.records.outputs import claimed
from surefoot.serve.bench import arms
from surefoot.serve.bench.figures import Figures, summarise
from surefoot.serve.bench.load import LoadPlan
from surefoot.serve.bench.workload import read_requests
from surefoot.text.formats import OWN

_MOST_CLIENTS, _CROWD = 4096, 4
_CAVEAT = "It does not check answers: `surefoot audit` does."
_RATIOS = {
    "tokens": "tokens",
    "replies_an_hour": "replies/h",
    "wait": "mean wait",
    "share_in_replies": "gain shown in replies/h",
    "share_in_wait": "gain shown in wait",
    "time_a_token": "time a token",
}


@click.command("bench")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@setting("engine", "The server's URL. It should have no other traffic.", metavar="URL", required=True)
@setting("model", "The server's name for it, if it has several.", metavar="NAME")
@click.option("--clients", multiple=True, metavar="N,N", help="The loads. By default 1, the room, and 4 times that.")
@click.option("--room", type=click.IntRange(1, _MOST_CLIENTS // _CROWD), help="Requests that the engine runs at once.")
@click.option("--requests", type=click.IntRange(1, 10_000), default=16, show_default=True, help="Measured in a round.")
@click.option("--rounds", type=click.IntRange(1, 100), default=3, show_default=True, help="At each load above 1.")
@click.option("--budget", type=click.IntRange(0), help="Add an arm with the engine's own limit on thinking tokens.")
@click.option("--overhead", is_flag=True, help="Add arms that go through the proxy uncut, with probes and without.")
@click.option("--serve", "more", multiple=True, metavar="FLAGS", help="Further flags for the proxy, in quotes.")
@setting("max_tokens", "For every request. By default each has its own limit, or the server's.")
@click.option("--plot", type=click.Path(path_type=Path), metavar="FILE.svg", help="Draw replies and waits by load.")
@click.option("--overwrite", is_flag=True, help="Replace a plot that is in the way.")
@options.common
@click.pass_context
def command(ctx: click.Context, /, file: Path | None, plot: Path | None, as_json: bool, **given: Any) -> None:
    """Measure replies an hour and the wait for an answer on your own engine, steered and not, at several loads.

    FILE has chat requests or problems. Without it, eight bundled problems are sent. It starts its own proxy, and
    loads the engine fully. It does not check answers. A server's key is read from SUREFOOT_API_KEY.
    """
    if server_root(given["engine"]) is None:
        raise SurefootError("--engine must be a server's URL, such as http://127.0.0.1:8000.")
    if OWN or ctx.meta.get(options.MODELS):
        notify("The proxy gets a file's families and models only if you give --serve '--config FILE'.")
    if (limit := given["max_tokens"]) is not None:
        Sampling(max_tokens=limit)  # which checks it
    requests = read_requests(file, given["requests"], limit)
    plan = LoadPlan(requests, given["requests"], _loads(given["clients"]), given["rounds"])
    steering = {name: given[name] for name in options.STEERING}
    proxies = arms.proxy_flags(steering, _flags(given["more"], given["room"]), given["overhead"])
    with ExitStack() as stack:
        if plot:
            require_extra("A plot", "eval", "matplotlib")
            if plot.suffix.lower() != ".svg":
                raise SurefootError(f"The plot is an SVG file, so its name must end in .svg, unlike {plot}.")
            stack.enter_context(claimed(plot, filter(None, [file]), given["overwrite"]))
        # So that the proxies are stopped too.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _interrupt))
        result: Figures = {"format": "surefoot.bench", "version": 1, "complete": False}
        try:
            asyncio.run(_measure(plan, proxies, given, result))
        finally:
            if plan.replies:
                result["results"] = summarise(plan.replies)
                _report(result, as_json)
        if plot:
            _draw(result["results"], plot)
    if failed := [each for each in result["results"] if each["errors"]]:
        raise SurefootError(f"Some requests failed. The first, in '{failed[0]['arm']}': {failed[0]['first_error']}")


def _interrupt(*_: object) -> None:
    """As asyncio does on SIGINT, which a shell may have set to be ignored."""
    if callable(handler := signal.getsignal(signal.SIGINT)):
        handler(signal.SIGINT, None)
    else:
        raise KeyboardInterrupt


def _loads(given: tuple[str, ...]) -> list[int]:
    for each in (loads := options.split(given)):
        if not (each.isdecimal() and len(each) < 6 and 1 <= int(each) <= _MOST_CLIENTS):
            raise SurefootError(f"--clients takes numbers from 1 to {_MOST_CLIENTS:,}, not {each[:20]!r}.")
    return sorted(set(map(int, loads)))


def _flags(more: tuple[str, ...], room: int | None) -> list[str]:
    try:
        return [f"--room={room}"] * bool(room) + [flag for each in more for flag in shlex.split(each)]
    except ValueError as error:
        raise SurefootError(f"--serve can't be read: {str(error).lower()}.") from error


async def _measure(plan: LoadPlan, proxies: dict[str, list[str]], given: dict[str, Any], result: Figures) -> None:
    """Fills in `result` as it goes, so that a run which is stopped can be reported."""
    async with connect(given["engine"], given["model"], notify=notify) as engine:
        assert isinstance(engine, ServerEngine)
        room = given["room"] or engine.slots
        if not plan.loads:
            if not room:
                raise SurefootError(f"{engine.kind} doesn't say how many requests it runs at once: give --room.")
            plan.loads = sorted({1, room, _CROWD * room})
        result |= {"engine": engine.kind, "model": engine.model, "room": room, "distinct_requests": len(plan.requests)}
        result |= {name: given[name] for name in ("preset", "rounds", "budget")}
        async with arms.opened(engine, given["engine"], proxies, given["budget"]) as opened:
            notify(f"Loading {engine.kind} with {', '.join(map(str, plan.loads))} clients in turn.")
            await plan.run(opened, Progress("measured replies"))
            result["complete"] = True


def _report(result: Figures, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(result))
    else:
        _show(result)
    if not result["complete"]:
        notify("The run was cut short. These figures are of the rounds that every arm finished.")


def _spelled(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _own_row(each: Figures) -> list[str]:
    def with_share(name: str) -> str:
        share = each.get("of_idle", {}).get(name)
        return _spelled(each[name], ".2f") + ("" if share is None else f" ({share:.0%})")

    return [
        *(str(each[name]) for name in ("clients", "arm", "requests")),
        f"{each['replies_an_hour']:,.0f}",
        *(" / ".join(_spelled(value, ".2f") for value in each[name].values()) for name in ("wait", "seconds")),
        *(_spelled(each[name], ",.0f") for name in ("tokens", "reread")),
        *map(with_share, ("cuts", "probes")),
        *(str(each[name]) for name in ("refusals", "errors")),
    ]


def _compared(estimate: Figures | None, share: bool) -> str:
    if not estimate:
        return "-"
    form, ends = ".0%" if share else ".3f", estimate["interval"]
    return _spelled(estimate["value"], form) + (f" ({ends[0]:{form}} to {ends[1]:{form}})" if ends else "")


def _show(result: Figures) -> None:
    entries = result["results"]
    show(f"{result['model']} on {result['engine']}, with {result['distinct_requests']} different requests", bold=True)
    heads = "clients|arm|n|replies/h|wait, s|whole, s|tokens|re-read|cuts|probes|429s|errors".split("|")  # noqa: SIM905
    show_columns([heads, *map(_own_row, entries)])
    show("The wait is for the answer's first word. Times are p50 / p95. In brackets: the share of one client's figure.")
    for title, uncut in (("Against direct", False), ("Uncut, against direct", True)):
        if chosen := [each for each in entries if "against_direct" in each and (each["arm"] in arms.UNCUT) == uncut]:
            names = [name for name in _RATIOS if name in chosen[0]["against_direct"]]
            show(f"\n{title}, with 95% intervals", bold=True)
            rows = [
                [str(each["clients"]), each["arm"]]
                + [_compared(each["against_direct"][name], name.startswith("share")) for name in names]
                for each in chosen
            ]
            show_columns([["clients", "arm", *(_RATIOS[name] for name in names)], *rows])
    show("")
    for each in entries:
        where = f"{each['arm']} at {each['clients']}"
        if each["not_steered"] and each["arm"] == arms.STEERED:
            show(f"Not cut, in {where}: {', '.join(f'{n} {why}' for why, n in each['not_steered'].items())}.")
        if each["unanswered"]:
            show(f"No answer, in {where}: {each['unanswered']}. Their whole time counts as the wait.")
    show(_CAVEAT)


def _draw(entries: list[Figures], path: Path) -> None:
    from surefoot.report.plots import by_load

    panels: dict[str, dict[str, dict[int, float]]] = {}
    for each in entries:
        values = {"Replies an hour": each["replies_an_hour"], "Re-read tokens a reply": each["reread"]}
        waits = {f"Wait for the answer, {name}, s": value for name, value in each["wait"].items()}
        for title, value in (values | waits).items():
            line = panels.setdefault(title, {}).setdefault(each["arm"], {})
            line |= {} if value is None else {each["clients"]: value}
    atomic.write(path, by_load(panels))
