"""Options that mean the same in every command, and where their values come from."""

import math
import os
import reprlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import click

from surefoot.cli.shared.terminal import notify
from surefoot.errors import SurefootError, risk_is_gone
from surefoot.records.families import families_in, load_families
from surefoot.records.toml import read_toml
from surefoot.text.formats import use_own

F = TypeVar("F", bound=Callable[..., Any])

CONFIG_FILE = "surefoot.toml"
STEERING = ("preset", "tau", "max_loss", "pool", "detector", "policy")
MODELS = "surefoot.models"
"""The key in a context's `meta` of the file's settings for each model."""
UNNAMED = "surefoot.unnamed"
"""The key in a context's `meta` of the file that was read without being named."""
_READ = ("pool", "detector", "data")
_FILES = (*_READ, "record", "learn", "chat_template", "upstream_file", "state")
# What a file that merely lies in the folder may set. It may have come with a stranger's repository, so none of these
# chooses a host, a download, code to run, what is paid for, who may connect, or a file to write.
_HARMLESS = (
    *("preset", "tau", "max_loss", "shadow", "control", "max_tokens", "temperature", "top_p", "top_k", "seed"),
    *("concurrency", "workers", "timeout", "drain", "max_body", "room", "queue"),
)
_LISTS = ("upstream", "allow_host", "allow_origin")
_SETTINGS: dict[str, type] = {
    **dict.fromkeys(("engine", "model", "preset", "policy", "host", "judge", "judge_model", *_LISTS, *_FILES), str),
    **dict.fromkeys(("tau", "max_loss", "temperature", "top_p", "control", "timeout", "drain", "max_body"), float),
    **dict.fromkeys(("audit", "keep_text", "max_cost"), float),
    "price": str,
    **dict.fromkeys(("room", "queue"), int),
    **dict.fromkeys(("max_tokens", "top_k", "seed", "port", "workers", "concurrency", "window", "slots"), int),
    **dict.fromkeys(("shadow", "open"), bool),
}
_WRITTEN: dict[type, tuple[Any, str]] = {
    str: (str | int | float, "a string"),
    int: (int | str, "a whole number"),
    float: (float | str, "a number"),
    bool: (bool, "true or false"),
}
"""How a file may write each type, with quotes or without, and what an error calls it."""


class _Setting(click.Option):
    def value_from_envvar(self, ctx: click.Context) -> Any:
        given = os.environ.get(str(self.envvar), "")
        if self.is_flag and given:  # click 8.2.1 takes any value for true, "false" among them
            return given
        if self.name == "port" and given.startswith("tcp://"):  # Kubernetes sets it, for a Service named surefoot
            return None
        return (split((given,)) or None) if self.name in _LISTS else super().value_from_envvar(ctx)


def setting(name: str, help: str, **more: Any) -> Callable[[F], F]:
    """A flag that may also be given as a SUREFOOT_* variable or in the TOML file."""
    flag = f"--{name.replace('_', '-')}"
    return click.option(
        flag,
        cls=_Setting,
        type=_SETTINGS[name],
        envvar=f"SUREFOOT_{name.upper()}",
        help=help,
        show_default=True,
        **more,
    )


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def split(values: tuple[str, ...]) -> list[str]:
    """Of a flag that may be repeated, or given a list with commas."""
    return [each.strip() for value in values for each in value.split(",") if each.strip()]


def check_concurrency(given: int | None) -> None:
    if given is not None and not 1 <= given <= 4096:
        raise SurefootError(f"concurrency must be from 1 to 4,096, not {given}.")


def _price(_: click.Context, __: click.Parameter, given: str | None) -> tuple[float, float] | None:
    try:
        read, written = map(float, given.split(",")) if given else (0, 0)
        if not (0 <= read < math.inf and 0 <= written < math.inf):
            raise ValueError(given)
    except ValueError:
        raise click.BadParameter("give two numbers, such as 1.25,10.") from None
    return (read, written) if given else None


def judge_costs(given: dict[str, Any]) -> dict[str, Any]:
    """Those of the judge's price and cap that were given."""
    if given["max_cost"] is not None and not (given["max_cost"] >= 0 and given["price"]):
        raise SurefootError("--max-cost needs a number of 0 or more, and the judge's --price.")
    return {name: given[name] for name in ("price", "max_cost") if given[name] is not None}


def _read_config(ctx: click.Context, _: click.Parameter, given: str | None) -> None:
    path = Path(given or CONFIG_FILE)
    if not given and not path.is_file():
        return
    table = read_toml(path)
    if (families := families_in(table, path)) and not given:  # what ends a thought is written into it
        raise SurefootError(f"{path} sets families, which only a file that you name may do: give --config {path}.")
    use_own(families)
    table = {key: value for key, value in table.items() if key.lower() != "families"}
    models: Any = next((table.pop(key) for key in list(table) if key.lower() == "models"), {})
    tables = models.values() if isinstance(models, dict) else [None]
    if not all(isinstance(own, dict) and dict not in map(type, own.values()) for own in tables):
        raise SurefootError(f'{path}: give each model a table of its own, with its name in quotes: [models."NAME"].')
    ctx.default_map = _checked(table, tuple(_SETTINGS), path, str(path))
    for parameter in ctx.command.params:
        if parameter.name == "engine" and parameter.multiple and "engine" in ctx.default_map:
            ctx.default_map["engine"] = [ctx.default_map["engine"]]
    ctx.meta[MODELS] = {name: _checked(own, STEERING, path, f"{path}, model {name}") for name, own in models.items()}
    if not given:
        _distrust(ctx, ctx.default_map, path)


def _read_families(_: click.Context, __: click.Parameter, given: str | None) -> None:
    if given:
        load_families(given)


def _distrust(ctx: click.Context, settings: dict[str, Any], path: Path) -> None:
    """Hold a file that the user did not name to what is harmless, and say that it was read."""

    def unsafe(table: dict[str, Any]) -> list[str]:
        near = [name for name, value in table.items() if _is_read(name, value) and _nearby(Path(value))]
        return [name for name in table if name not in (*_HARMLESS, *near)]

    def refuse(name: str) -> NoReturn:
        what = f"{name} outside this folder" if name in _READ else name
        raise SurefootError(f"{path} sets {what}, which only a file that you name may do: give --config {path}.")

    for name in unsafe(settings):
        settings[name] = partial(refuse, name)  # click calls it only if no flag or variable gives the setting
    ctx.meta[UNNAMED] = str(path.absolute())
    if ctx.command.name != "serve":  # whose log is JSON
        notify(f"Reading the settings in {ctx.meta[UNNAMED]}.")
    tables = ctx.meta[MODELS].values() if ctx.command.name in ("serve", "audit") else ()  # no other goes by them
    if names := [name for own in tables for name in unsafe(own)]:
        refuse(names[0])


def _is_read(name: str, value: Any) -> bool:
    """Whether it names a file of data. A policy may be that, or code."""
    if name != "policy":
        return name in _READ
    from surefoot.presets import policy_file  # not at the top, since not every command needs numpy

    return policy_file(value) is not None


def _refuse_risk(ctx: click.Context, _: click.Parameter, given: str | None) -> None:
    if given is None:
        return
    if ctx.get_parameter_source("risk") is click.core.ParameterSource.ENVIRONMENT:
        raise risk_is_gone("SUREFOOT_RISK", "SUREFOOT_MAX_LOSS or --max-loss")
    raise risk_is_gone("--risk", "--max-loss")


def _nearby(file: Path) -> bool:
    """Whether it is in the working folder. An absolute path is not looked at, since on Windows it can name a host."""
    return not file.anchor and Path(os.path.realpath(file)).is_relative_to(Path.cwd().resolve())


def _checked(table: dict[str, Any], allowed: tuple[str, ...], path: Path, where: str) -> dict[str, Any]:
    import msgspec  # not at the top, since `replay` starts without it

    checked: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if name == "risk":
            raise risk_is_gone(f"{where}: {key}", "max-loss")
        if name not in allowed:
            raise SurefootError(f"{where}: there is no setting {key!r}; there are {', '.join(allowed)}.")
        kind = _SETTINGS[name]
        written, wanted = _WRITTEN[kind]
        values = value if name in _LISTS and isinstance(value, list) else [value]
        try:
            values = [kind(msgspec.convert(msgspec.to_builtins(each), written)) for each in values]
        except (ValueError, RecursionError) as error:
            raise SurefootError(f"{where}: {key} must be {wanted}, not {reprlib.repr(value)}.") from error
        if any("\0" in str(each) for each in values):
            raise SurefootError(f"{where}: {key} holds a NUL character.")
        checked[name] = values if name in _LISTS else values[0]
        if (name in _FILES and (name, value) != ("state", "none")) or _is_read(name, values[0]):
            try:
                checked[name] = str(path.parent / Path(values[0]).expanduser())
            except RuntimeError as error:
                raise SurefootError(f"{where}: {key} is in the home of a user who does not exist.") from error
    return checked


model = setting(
    "model", "A Hugging Face name, a GGUF file, or a server's name for it. In process: SmolLM3-3B.", metavar="NAME"
)
engine = together(
    setting("engine", "A server's URL, or 'transformers'. Without it, llama.cpp runs embedded.", metavar="URL"), model
)
chat_template = setting(
    "chat_template",
    "For LM Studio and mlx-lm: the model's chat_template.jinja or tokenizer_config.json.",
    metavar="FILE",
)
config = click.option(
    "--config",
    envvar="SUREFOOT_CONFIG",
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=_read_config,
    help=f"A TOML file of settings. Without it, ./{CONFIG_FILE} is read, but can't choose hosts or outputs.",
)
only_families = click.option(
    "--config",
    envvar="SUREFOOT_CONFIG",
    metavar="FILE",
    expose_value=False,
    callback=_read_families,
    help="A TOML file of settings, of which only the families of markers are read.",
)
judge = together(
    setting("judge", "An OpenAI-compatible endpoint that judges. Its key is $SUREFOOT_JUDGE_KEY.", metavar="URL"),
    setting("judge_model", "Which of its models judges.", metavar="NAME"),
    setting("price", "The judge's, for a million tokens read, and written.", callback=_price, metavar="IN,OUT"),
    setting("max_cost", "Stop asking the judge before it could cost more. By default 10."),
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
pool = setting("pool", "A pool of past rechecks, in place of the shipped one.", metavar="FILE")
detector = setting("detector", "A detector, in place of the shipped one.", metavar="FILE")
replicas = together(
    setting(
        "engine",
        "A server's URL, once for each replica, or 'transformers'. Without it, llama.cpp runs embedded.",
        metavar="URL",
        multiple=True,
    ),
    model,
)
steering = together(
    setting(
        "preset",
        "'default'; 'careful', 'balanced' or 'eager', by max-loss; or 'paper'.",
        default="default",
        metavar="NAME",
    ),
    setting("tau", "Act only at a recheck whose chance of being unnecessary is above this. For 'paper', 0.8."),
    setting("max_loss", "The share of all answers that may go from right to wrong. By default 0.02."),
    click.option("--risk", envvar="SUREFOOT_RISK", hidden=True, expose_value=False, callback=_refuse_risk),
    setting("policy", "A .policy file from `learn`, or module:Name for a surefoot.Policy.", metavar="FILE|NAME"),
    pool,
    detector,
    config,
)
common = together(steering, as_json)
explain = click.option("--explain", is_flag=True, help="Show each decision's scores and nearest past rechecks.")


def sampling(function: F) -> F:
    from surefoot.engines.base import Sampling  # not at the top, since `replay` needs no engine

    usual = Sampling()
    return together(
        setting("temperature", "0 is greedy, which makes reasoning models loop.", default=usual.temperature),
        setting("top_p", "Nucleus sampling.", default=usual.top_p),
        setting("top_k", "0 turns it off.", default=usual.top_k),
    )(function)
