"""Fine-tune an encoder. A checkpoint is kept as it goes, so that a run that is killed goes on from there."""

import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from surefoot.detect.encoder import FAMILIES, Encoder, on_device
from surefoot.detect.features import EncoderInput
from surefoot.engines.inprocess.hub import fetch_checkpoint
from surefoot.errors import SurefootError
from surefoot.jobs.progress import Progress
from surefoot.learn.train.recipes import Recipe
from surefoot.records import atomic
from surefoot.records.replies import digest

CHECKPOINT_SECONDS = 300.0
_WARM_UP = 0.06  # of the steps
_POOLED = 20  # batches that are sorted by length together, so that little is padding


def pretrained(recipe: Recipe, progress: Progress) -> Encoder:
    folder = Path(recipe.encoder).expanduser()
    if not folder.is_dir():
        folder = fetch_checkpoint(recipe.encoder, progress.say)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(recipe.seed)
    try:
        if (family := transformers.AutoConfig.from_pretrained(folder).model_type) not in FAMILIES:
            raise SurefootError(f"{recipe.encoder} is a {family} model, and not one of {', '.join(FAMILIES)}.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
        network = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder, num_labels=2, use_safetensors=True, dtype=torch.float32, ignore_mismatched_sizes=True
        )
    except (OSError, ValueError) as error:
        raise SurefootError(f"Can't load the encoder {recipe.encoder}: {str(error).splitlines()[0]}") from error
    network = on_device(network, "cuda" if torch.cuda.is_available() else "cpu")
    return Encoder(network, tokenizer, recipe.context, weight=None if recipe.bare else 1.0)


def fine_tune(
    encoder: Encoder,
    examples: Sequence[tuple[EncoderInput, bool]],
    recipe: Recipe,
    checkpoint: Path,
    progress: Progress,
) -> None:
    network, rows = encoder.network, encoder.encode([question for question, _ in examples])
    batches = _batches([len(row) for row in rows], recipe)
    optimiser = torch.optim.AdamW(network.parameters(), recipe.learning_rate, weight_decay=0.01, fused=True)
    key = digest(replace(recipe, bare=False), rows, [label for _, label in examples])
    start, saved = _restore(checkpoint, key, network, optimiser), time.monotonic()
    network.train()
    for step in progress.over(range(start, len(batches)), len(batches), start):
        torch.manual_seed(recipe.seed + step)  # so that a resumed run drops out what an unbroken one does
        share = (step + 0.5) / len(batches)
        optimiser.param_groups[0]["lr"] = recipe.learning_rate * min(share / _WARM_UP, (1 - share) / (1 - _WARM_UP))
        labels = torch.tensor([int(examples[i][1]) for i in batches[step]], device=network.device)
        torch.nn.functional.cross_entropy(encoder.logits([rows[i] for i in batches[step]]), labels).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        if time.monotonic() - saved > CHECKPOINT_SECONDS:
            _save(checkpoint, key, step + 1, network, optimiser)
            saved = time.monotonic()
    network.eval()
    if start < len(batches):
        _save(checkpoint, key, len(batches), network, None)


def _batches(lengths: list[int], recipe: Recipe) -> list[list[int]]:
    shuffler, size, made = random.Random(recipe.seed), recipe.batch, []
    for _ in range(recipe.epochs):
        order, epoch = shuffler.sample(range(len(lengths)), len(lengths)), []
        for start in range(0, len(order), size * _POOLED):
            pooled = sorted(order[start : start + size * _POOLED], key=lengths.__getitem__)
            epoch += [pooled[at : at + size] for at in range(0, len(pooled), size)]
        made += shuffler.sample(epoch, len(epoch))
    return made


def _save(path: Path, key: str, step: int, network: Any, optimiser: Any) -> None:
    tensors = {f"network/{name}": value for name, value in network.state_dict().items()}
    for number, state in optimiser.state_dict()["state"].items() if optimiser else ():
        tensors |= {f"{number}/{name}": value for name, value in state.items()}
    atomic.write(path, safetensors.torch.save(tensors, {"key": key, "step": str(step)}))


def checkpoint_key(path: Path) -> str | None:
    """What stands for its data and settings. None if there is no file, and one that is no checkpoint is refused."""
    if not path.exists():
        return None
    with suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(path, "pt") as file:
        if (noted := file.metadata() or {}).keys() >= {"key", "step"}:
            return str(noted["key"])
    raise SurefootError(f"{path} is damaged or is not surefoot's checkpoint: move it, or give another --out.")


def _restore(path: Path, key: str, network: Any, optimiser: Any) -> int:
    """Returns the steps that were done."""
    if (stored := checkpoint_key(path)) is None:
        return 0
    if stored != key:
        raise SurefootError(f"{path} holds unfinished training on other data or settings: remove it to start again.")
    parts: dict[str, dict[str, Any]] = {}
    with safetensors.safe_open(path, "pt") as file:
        step = int(file.metadata()["step"])
        for name in file.keys():  # noqa: SIM118 - it is no dict
            part, _, rest = name.partition("/")
            parts.setdefault(part, {})[rest] = file.get_tensor(name)
    network.load_state_dict(parts.pop("network"))
    optimiser.load_state_dict(optimiser.state_dict() | {"state": {int(n): state for n, state in parts.items()}})
    return step
