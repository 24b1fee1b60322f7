"""A preset against the unsteered model, both generated live. Stop it at any time: it goes on where it was.

    python benchmarks/live.py PROBLEMS.jsonl benchmarks/results/NAME [--engine URL] [--preset NAME]

The steered arm forks from the base rollout at its first cut. Rollouts that the folder already holds are reused, so
with none missing this only grades them, and needs no engine.
"""

import argparse
import asyncio
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
from math_verify import parse, verify
from rollouts import append_row, base_rollout, messages_for, read_rows, sampling_for

from surefoot import connect
from surefoot.engines.base import Piece
from surefoot.presets import Steering
from surefoot.run.solve import Request


async def steered_rollout(engine, problem: dict, steering: Steering, base: dict) -> dict:
    if base["model"] != engine.model:
        raise SystemExit(f"The base rollouts are of {base['model']}, and the engine serves {engine.model}.")
    prefix = [*(Piece(text, tokens) for text, tokens in base["pieces"]), Piece("", 0, base["finish"])]
    request = Request.of(messages_for(problem), steering, sampling_for(problem, base["cap"]))
    reply = await request.steered(engine, prefix=prefix, strict=True).finish()
    return {
        "tokens": reply.tokens.total,
        "finish": reply.finish,
        "ledger": asdict(reply.tokens),
        "cuts": [[o.decision.action, o.decision.start] for o in reply.outcomes if o.status == "applied"],
        "text": reply.text,
    }


def is_right(text: str, answer: str) -> bool:
    """The last box after the thinking has closed. Without one, whatever Math-Verify finds there."""
    _, closed, response = text.partition("</think>")
    last_box = max(response.rfind("\\boxed"), 0)
    return bool(closed) and verify(parse(f"${answer}$"), parse(response[last_box:]))


def summarise(problems: list[dict], bases: dict, steered: dict) -> dict:
    rows = []
    for problem in problems:
        base, arm = bases[problem["id"]], steered[problem["id"]]
        rows.append(
            {
                "id": problem["id"],
                "tokens": [base["tokens"], arm["tokens"]],
                "right": [
                    is_right(text, problem["answer"]) for text in ("".join(p[0] for p in base["pieces"]), arm["text"])
                ],
                "capped": [base["finish"] == "length", arm["finish"] == "length"],
                "cuts": [action for action, _ in arm["cuts"]],
            }
        )
    tokens, right, capped = (np.array([row[name] for row in rows], int) for name in ("tokens", "right", "capped"))
    draws = np.random.default_rng(0).integers(len(rows), size=(10_000, len(rows)))

    def saving(sums):
        return 1 - sums[..., 1] / sums[..., 0]

    def interval(values):
        return np.quantile(values, [0.025, 0.975]).round(3).tolist()

    return {
        "n": len(rows),
        "pairs_are": ["base", "steered"],
        "tokens": tokens.sum(0).tolist(),
        "saving": round(saving(tokens.sum(0)), 3),
        "saving_interval": interval(saving(tokens[draws].sum(1))),
        "right": right.sum(0).tolist(),
        "right_difference_interval": interval(np.diff(right[draws].sum(1))),
        "capped": capped.sum(0).tolist(),
        "problems": rows,
    }


async def main(options: argparse.Namespace) -> None:
    problems = [json.loads(line) for line in options.problems.read_text("utf-8").splitlines() if line.strip()]
    steering = Steering.of(options.preset)
    options.folder.mkdir(parents=True, exist_ok=True)
    base, arm = options.folder / "base.jsonl", options.folder / f"{steering.preset.name}.jsonl"
    bases, done = read_rows(base), read_rows(arm)
    if any(row["cap"] != options.cap for row in bases.values()):
        raise SystemExit(f"{base} was made with another cap.")
    missing = [problem for problem in problems if problem["id"] not in done]

    async def work(engine) -> None:
        while missing:  # a fork follows its base at once, while the engine still has the thought in its cache
            problem = missing.pop()
            row = bases.get(problem["id"]) or append_row(
                base, problem, await base_rollout(engine, problem, options.cap)
            )
            append_row(arm, problem, await steered_rollout(engine, problem, steering, row))

    if missing:
        async with connect(options.engine, window=options.cap + 1024) as engine:
            await asyncio.gather(*(work(engine) for _ in range(options.parallel)))
    summary = summarise(problems, read_rows(base), read_rows(arm))
    arm.with_suffix(".summary.json").write_text(json.dumps(summary) + "\n")
    print(json.dumps({name: value for name, value in summary.items() if name != "problems"}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--engine")
    parser.add_argument("--preset", default="default")
    parser.add_argument("--cap", type=int, default=4096)
    parser.add_argument("--parallel", type=int, default=1, help="problems at once: the number of the engine's slots")
    asyncio.run(main(parser.parse_args()))
