"""For `model.generate(..., logits_processor=[Surefoot(tokenizer)])`. See docs/plugins.md."""

from pathlib import Path
from typing import Any

import torch
from transformers import LogitsProcessor

from surefoot.control.events import Decision, Steer
from surefoot.control.ledger import Ledger
from surefoot.experience.pool import Pool
from surefoot.plugins.forcing import force
from surefoot.plugins.token_driver import TokenDriver
from surefoot.plugins.vocabulary import Vocabulary
from surefoot.presets import FilePath, Steering

__all__ = ["Surefoot"]


class Surefoot(LogitsProcessor):  # type: ignore[misc]
    """Steers every row of a batch on its own. It may be used again, for one call of `generate` at a time.

    policy: a policy file from `surefoot learn`, in place of the shipped one.
    tools: whether the prompts offer tools. By default each prompt is searched.
    """

    supports_continuous_batching = False

    def __init__(
        self,
        tokenizer: Any,
        preset: str = "default",
        *,
        tau: float | None = None,
        max_loss: float | None = None,
        pool: Pool | FilePath | None = None,
        detector: FilePath | None = None,
        policy: FilePath | None = None,
        tools: bool | None = None,
    ) -> None:
        self._steering = Steering.of(preset, tau, pool, detector, max_loss, None if policy is None else Path(policy))
        self._vocabulary, self._tools = Vocabulary(tokenizer), tools
        self._last: Any = None
        self._start = 0
        self._drivers: list[TokenDriver] = []
        self._outputs: list[list[int]] = []

    @property
    def applied(self) -> list[list[Steer]]:
        """For each row of the last batch, what was written into its thought."""
        return [list(driver.applied) for driver in self._drivers]

    @property
    def decisions(self) -> list[list[Decision]]:
        return [list(driver.decisions) for driver in self._drivers]

    def tokens(self, outputs: Any) -> list[Ledger]:
        """For each row of what `generate` returned. Padding is left out."""
        padding, start = self._vocabulary.padding, self._start
        rows = ([token for token in row[start:] if token != padding] for row in outputs.tolist())
        return list(map(TokenDriver.ledger, self._drivers, rows))

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        last, self._last = self._last, input_ids.clone()
        if last is not None and torch.equal(input_ids[:, :-1], last):
            for output, token in zip(self._outputs, input_ids[:, -1].tolist(), strict=True):
                output.append(token)
        else:
            if last is None or not self._branches_from(last, input_ids):
                self._start = input_ids.shape[1]
            rows = input_ids.tolist()
            self._drivers = [
                TokenDriver(self._steering, self._vocabulary, row[: self._start], tools=self._tools) for row in rows
            ]
            self._outputs = [row[self._start :] for row in rows]
        tokens = map(TokenDriver.next, self._drivers, self._outputs)
        forced = {row: token for row, token in enumerate(tokens) if token is not None}
        return force(scores.clone(), forced) if forced else scores

    def _branches_from(self, last: Any, input_ids: Any) -> bool:
        """Whether this is still the same call, in which beams changed places or drafted tokens were taken back."""
        known = input_ids.shape[1] - 1
        if len(last) != len(input_ids) or not self._start <= known <= last.shape[1]:
            return False
        return bool((input_ids[:, None, :known] == last[None, :, :known]).all(2).any(1).all())
