"""What steering through the proxy costs on a real engine.

python benchmarks/serving/engines.py resumes URL             prompt tokens that resumes read again, and one tool call
python benchmarks/serving/engines.py bench ENGINE [FLAGS]    `surefoot bench` on the player, with any of its flags
python benchmarks/serving/engines.py play ENGINE             only start the player, until Ctrl-C

ENGINE is llamacpp (the `local` extra's), llama-server or vllm (both from the PATH). It runs player.py's model on one
thread, with room for four requests. --padding N slows it down with N idle neurons; it has about 15,000 that work.
"""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests" / "live"))

import parroting
import player
import servers
from openai import AsyncOpenAI

PROBLEMS = (
    "Nora buys 4 boxes with 6 pencils in each, and gives 5 pencils away. How many has she left?",
    "A bus has 31 passengers. At a stop 12 get off and 7 get on. How many are on the bus now?",
    "A recipe needs 3 eggs for each cake. How many eggs are needed for 14 cakes?",
)
ROOM = 4
BENCH = ("--rounds", 2, "--budget", 1000, "--overhead")


@contextmanager
def llamacpp(model):
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path, params.hostnames, params.port, params.api_keys = str(model), ["127.0.0.1"], 0, [servers.KEY]
    params.n_parallel, params.n_ctx, params.cache_ram_mib, params.verbosity = ROOM, ROOM * player.WINDOW, 0, 1
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
    server = xllamacpp.Server(params)
    yield server.listening_address


def play(args, flags):
    os.environ["SUREFOOT_API_KEY"] = servers.KEY
    if not any(flag.startswith("--clients") for flag in flags):  # a second one would add to the first
        flags = [*flags, "--clients", f"1,{4 * ROOM}"]
    with tempfile.TemporaryDirectory() as name:
        folder = player.build(Path(name), args.padding, args.thoughts)
        model, problems = folder / "player.gguf", folder / "problems.jsonl"
        if args.upstream == "vllm":
            sizes = ("--max-num-seqs", ROOM, "--max-model-len", player.WINDOW)
            markers = json.dumps({"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"})
            server = servers.vllm(folder, *sizes, "--reasoning-config", markers, model=folder)
        elif args.upstream == "llama-server":
            server = servers.llamacpp(folder, "-np", ROOM, "-c", ROOM * player.WINDOW, "--cache-ram", 0, model=model)
        else:
            server = llamacpp(model)
        with server as url:
            if args.what == "play":
                print(json.dumps({"url": url, "key": servers.KEY, "problems": str(problems)}), flush=True)
                signal.pause()
            command = [sys.executable, "-m", "surefoot", "bench", problems, "--engine", url, *BENCH]
            command += ["--requests", args.thoughts, *flags]
            return subprocess.run(list(map(str, command)), check=False).returncode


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


async def through_the_proxy(args):
    with proxy(args.upstream) as url:
        key = os.environ.get("SUREFOOT_API_KEY", "none")
        async with AsyncOpenAI(base_url=f"{url}/v1", api_key=key, timeout=3600, max_retries=0) as client:
            model = (await client.models.list()).data[0].id

            def ask(question, preset, **fields):
                messages, headers = [{"role": "user", "content": question}], {"X-Surefoot": preset}
                return client.chat.completions.create(model=model, messages=messages, extra_headers=headers, **fields)

            print(json.dumps(await resumes(ask, args), indent=1))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("what", choices=("resumes", "bench", "play"))
    parser.add_argument("upstream")
    parser.add_argument("--problems", type=int, default=len(PROBLEMS))
    parser.add_argument("--calls", type=int, default=1)
    parser.add_argument("--padding", type=int, default=0)
    parser.add_argument("--thoughts", type=int, default=player.THOUGHTS, choices=range(1, player.THOUGHTS + 1))
    args, flags = parser.parse_known_args()
    if flags and args.what != "bench":
        parser.error(f"only bench takes {flags[0]}")
    if args.what == "resumes":
        return asyncio.run(through_the_proxy(args))
    if args.upstream not in ("llamacpp", "llama-server", "vllm"):
        parser.error("the engine must be llamacpp, llama-server or vllm")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engine is stopped too
    try:
        return play(args, flags)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
