"""What the default policy made of a request."""

from functools import partial

from surefoot.control.policy import CLOSING, Policy
from surefoot.control.request import Request
from surefoot.control.scope import need_of
from surefoot.run.tasks import aside
from surefoot.settle.ending import EndWhenSettled

_READ_AT_ONCE = 4_000  # characters, which take a few milliseconds


async def read_ahead(asked: Request, prompt: str | None) -> Request:
    """The request with what its rendered `prompt` adds. A long one is read in a thread, before any policy asks."""

    def rendered() -> Request:
        return asked if prompt is None else asked.as_rendered(prompt)

    if max(len(prompt or ""), sum(len(turn.text) for turn in asked.turns)) <= _READ_AT_ONCE:
        return rendered()
    request = await aside(rendered)
    await aside(partial(need_of, request))
    return request


def is_open(policy: Policy, request: Request) -> bool:
    """Whether the request alone rules out any ending but a loop's."""
    if not isinstance(policy, EndWhenSettled):
        return False
    need = policy.need(request)
    return bool(need.barred) or need.kind not in policy.fit.rules


def usual_closing(policy: Policy, request: Request) -> str:
    return policy.closing(request) if isinstance(policy, EndWhenSettled) else CLOSING
