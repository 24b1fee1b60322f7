"""What the default policy made of a request."""

from surefoot.control.policy import CLOSING, Policy
from surefoot.control.request import Request
from surefoot.settle.ending import EndWhenSettled


def is_open(policy: Policy, request: Request) -> bool:
    """Whether the request alone rules out any ending but a loop's."""
    if not isinstance(policy, EndWhenSettled):
        return False
    need = policy.need(request)
    return bool(need.barred) or need.kind not in policy.fit.rules


def usual_closing(policy: Policy, request: Request) -> str:
    return policy.closing(request) if isinstance(policy, EndWhenSettled) else CLOSING
