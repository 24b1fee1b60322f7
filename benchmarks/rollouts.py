"""Generate and store the live rollouts that `live.py` compares."""

import json
import sys
import zlib
from contextlib import aclosing
from pathlib import Path

from surefoot.engines.base import Sampling

VERSION = 1
INSTRUCTION = "\n\nPut the final answer in \\boxed{}."


def read_rows(path: Path) -> dict[str, dict]:
    """Rows by id. A last line that a kill cut short is dropped from the file, so that it is generated again."""
    if not path.exists():
        return {}
    data = path.read_bytes()
    whole = data[: data.rfind(b"\n") + 1]
    if whole != data:
        with path.open("r+b") as file:
            file.truncate(len(whole))
    return {row["id"]: row for row in map(json.loads, whole.splitlines())}


def sampling_for(problem: dict, cap: int) -> Sampling:
    return Sampling(max_tokens=cap, seed=zlib.crc32(problem["id"].encode()) >> 1)


def messages_for(problem: dict) -> list[dict]:
    return [{"role": "user", "content": problem["problem"] + INSTRUCTION}]


def append_row(path: Path, problem: dict, fields: dict) -> dict:
    row = {"version": VERSION, "id": problem["id"], **fields}
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row, ensure_ascii=False) + "\n")
    print(f"{path.stem} {row['id']}: {row['tokens']} tokens", file=sys.stderr, flush=True)
    return row


async def base_rollout(engine, problem: dict, cap: int) -> dict:
    """The model alone. Its pieces are kept as they were streamed, so that other arms can fork from any of them."""
    sampling = sampling_for(problem, cap)
    async with engine.slot() as slot:
        prompt = await engine.render(messages_for(problem))
        async with aclosing(engine.complete(prompt, sampling, slot)) as stream:
            pieces = [piece async for piece in stream]
    if not pieces or pieces[-1].finish is None:
        raise RuntimeError(f"The engine broke off {problem['id']}.")
    return {
        "model": engine.model,
        "cap": cap,
        "seed": sampling.seed,
        "tokens": sum(piece.tokens for piece in pieces),
        "finish": pieces[-1].finish,
        "pieces": [[piece.text, piece.tokens] for piece in pieces],
    }
