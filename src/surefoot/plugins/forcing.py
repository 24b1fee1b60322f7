"""Make some rows of a batch sample given tokens."""

from typing import Any

import torch


def force(logits: Any, forced: dict[int, int]) -> Any:
    """In place, and with no wait for the device. A row whose token has been masked, by a grammar say, is left alone."""
    if forced:
        rows, tokens = torch.tensor([list(forced), list(forced.values())]).to(logits.device, non_blocking=True)
        before = logits[rows]
        after = torch.full_like(before, -torch.inf).scatter_(1, tokens[:, None], before.amax(1, keepdim=True))
        logits[rows] = torch.where(before.gather(1, tokens[:, None]).isfinite(), after, before)
    return logits
