"""Run a command's work that can be stopped and taken up again."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import click

from surefoot.cli import INTERRUPTED
from surefoot.cli.shared.terminal import notify

T = TypeVar("T")


def resumable(work: Coroutine[Any, Any, T]) -> T:
    try:
        return asyncio.run(work)
    except KeyboardInterrupt:
        notify("Stopped. The same command goes on from here.")
        raise click.exceptions.Exit(INTERRUPTED) from None
