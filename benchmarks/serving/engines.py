"""What steering through the proxy costs on a real engine, with the official client.

python benchmarks/serving/engines.py resumes URL     prompt tokens that resumes read again, and one tool call
python benchmarks/serving/engines.py queue ENGINE    time per request, steered and not, with a full queue

ENGINE is llamacpp or vllm. It is started from the PATH with the tests' parrot, two slots and a small cache.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests" / "live"))

import parroting
import servers
from openai import AsyncOpenAI

PROBLEMS = (
    "Nora buys 4 boxes with 6 pencils in each, and gives 5 pencils away. How many has she left?",
    "A bus has 31 passengers. At a stop 12 get off and 7 get on. How many are on the bus now?",
    "A recipe needs 3 eggs for each cake. How many eggs are needed for 14 cakes?",
)
CLIENTS, EACH, ROUNDS = 12, 2, 6


@contextmanager
def cramped(engine):
    os.environ["SUREFOOT_API_KEY"] = servers.KEY
    with tempfile.TemporaryDirectory() as name:
        if engine == "llamacpp":
            server = servers.llamacpp(Path(name), "-np", 2, "-c", 1024, "--cache-ram", 0)
        else:
            flags = ("--max-num-seqs", 2, "--max-model-len", 512, "--num-gpu-blocks-override", 6)
            server = servers.vllm(Path(name), *flags, model=parroting.widened(Path(name) / "wide", 16384))
        with server as url:
            yield url


@contextmanager
def proxy(upstream):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder) / "log").open("wb") as file:
        command = [sys.executable, "-m", "surefoot", "serve", "--upstream", upstream, "--port", "0"]
        with subprocess.Popen(command, stderr=file) as process:
            try:
                while '"upstream"' not in log.read_text() and process.poll() is None:
                    time.sleep(0.1)
                yield json.loads(log.read_text().splitlines()[0])["url"]
            finally:
                process.terminate()


async def resumes(ask, args):
    rows = []
    asked = [(problem, {}) for problem in PROBLEMS[: args.problems]]
    asked += [
        (f"{problem} Work it out, then record the count.", {"tools": [parroting.TOOL]})
        for problem in PROBLEMS[: args.calls]
    ]
    for question, more in asked:
        preset = "paper" if more else "default"  # which is the likelier to cut a short thought
        reply = await ask(question, preset, temperature=0.6, top_p=0.95, seed=1, max_tokens=1500, **more)
        choice, report = reply.choices[0], reply.model_extra.get("surefoot")
        thought = choice.message.model_extra.get("reasoning") or choice.message.model_extra.get("reasoning_content")
        calls = [call.function.model_dump() for call in choice.message.tool_calls or ()]
        row = {"question": question, "thinking": thought, "answer": choice.message.content, "calls": calls}
        rows.append(row | {"finish": choice.finish_reason, "usage": reply.usage.to_dict(), "surefoot": report})
        print(json.dumps(rows[-1]), file=sys.stderr)
    return rows


async def queue(ask, args):
    """In `capped` both arms stop at one limit, so a cut saves nothing, and only its cost shows."""

    async def client(number, preset, options):
        took = []
        for turn in range(EACH):
            start = time.perf_counter()
            question = f"{number} {turn} How many pencils does Nora have left?"
            async for chunk in await ask(question, preset, temperature=0, stream=True, **options):
                report = chunk.model_extra.get("surefoot", {})
            took.append((time.perf_counter() - start, report.get("steered", False)))
        return took

    results = {}
    await ask("How many pencils?", "default")
    for name, preset, options in (("whole", "default", {}), ("capped", "paper", {"max_tokens": 125})):
        means, steered = {"off": [], preset: []}, 0
        for arm in [arm for number in range(ROUNDS) for arm in sorted(means, reverse=bool(number % 2))]:
            done = [
                each
                for took in await asyncio.gather(*(client(n, arm, options) for n in range(CLIENTS)))
                for each in took
            ]
            means[arm].append(statistics.mean(seconds for seconds, _ in done))
            steered += sum(cut for _, cut in done)
        ratios = [round(ours / base, 3) for ours, base in zip(means[preset], means["off"], strict=True)]
        results[name] = {
            "requests": CLIENTS * EACH * ROUNDS,
            "steered": steered,
            "unsteered_seconds": round(statistics.mean(means["off"]), 3),
            "ratio": round(sum(means[preset]) / sum(means["off"]), 3),
            "by_round": ratios,
        }
    return results


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("resumes", "queue"))
    parser.add_argument("upstream")
    parser.add_argument("--problems", type=int, default=len(PROBLEMS))
    parser.add_argument("--calls", type=int, default=1)
    args = parser.parse_args()
    with (cramped if args.what == "queue" else nullcontext)(args.upstream) as upstream, proxy(upstream) as url:
        key = os.environ.get("SUREFOOT_API_KEY", "none")
        async with AsyncOpenAI(base_url=f"{url}/v1", api_key=key, timeout=3600, max_retries=0) as client:
            model = (await client.models.list()).data[0].id

            def ask(question, preset, **fields):
                messages, headers = [{"role": "user", "content": question}], {"X-Surefoot": preset}
                return client.chat.completions.create(model=model, messages=messages, extra_headers=headers, **fields)

            print(json.dumps(await {"resumes": resumes, "queue": queue}[args.what](ask, args), indent=1))


if __name__ == "__main__":
    asyncio.run(main())
