"""What the default policy made of a request. Reading one takes milliseconds, so the proxy asks the policy."""

from surefoot.control.policy import CLOSING, Policy
from surefoot.control.request import Request
from surefoot.control.scope import Need, need_of
from surefoot.settle.ending import CLOSINGS, EndWhenSettled


def _need(policy: EndWhenSettled, request: Request) -> Need:
    return policy._watch.need if policy._watch else need_of(request)


def is_open(policy: Policy, request: Request) -> bool:
    """Whether the request alone rules out any ending but a loop's."""
    if not isinstance(policy, EndWhenSettled):
        return False
    need = _need(policy, request)
    return bool(need.barred) or need.kind not in policy.fit.rules


def usual_closing(policy: Policy, request: Request) -> str:
    return CLOSINGS.get(_need(policy, request).kind, CLOSING) if isinstance(policy, EndWhenSettled) else CLOSING
