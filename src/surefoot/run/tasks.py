"""Work that runs side by side."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

T = TypeVar("T")
_ASIDE = ThreadPoolExecutor(thread_name_prefix="surefoot-aside")


async def aside(work: Callable[[], T]) -> T:
    """For a slow detector, whose queue would hold up name lookups and all else in the loop's own threads."""
    return await asyncio.get_running_loop().run_in_executor(_ASIDE, work)


@asynccontextmanager
async def together() -> AsyncIterator[asyncio.TaskGroup]:
    """The first task to fail stops the others, and its own error is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
