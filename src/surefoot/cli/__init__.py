"""The command line. A command's module is imported only when it is run, which keeps start-up short."""

import io
import sys
from importlib import import_module
from typing import Any, NoReturn

import click

from surefoot import __version__
from surefoot.cli.shared.terminal import complain
from surefoot.errors import SurefootError

SECTIONS = {
    "Start here": ("serve", "solve", "audit", "replay", "doctor", "controls"),
    "Measure and learn": ("bench", "eval", "report", "grade", "learn"),
    "The paper's pipeline": ("collect", "annotate", "pool", "detector", "analyze", "agree", "reproduce"),
}
COMMANDS = [name for names in SECTIONS.values() for name in names]
INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        return import_module(f"surefoot.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for heading, names in SECTIONS.items():
            summaries = (self.get_command(ctx, name).get_short_help_str(200) for name in names)
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), text) for name, text in zip(names, summaries, strict=True)])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="surefoot")
def surefoot() -> None:
    """Skip the rechecks that a reasoning model doesn't need.

    Settings come from flags, then SUREFOOT_* variables, then a TOML file.
    """


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            data = stream is sys.stdout and not stream.isatty()
            stream.reconfigure(encoding="utf-8" if data else None, errors="backslashreplace")
    try:
        sys.exit(surefoot.main(prog_name="surefoot", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        sys.exit(0)
    except click.ClickException as error:
        complain(error.format_message())
        sys.exit(error.exit_code)
    except (SurefootError, OSError) as error:
        complain(str(error))
        sys.exit(1)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(INTERRUPTED)
