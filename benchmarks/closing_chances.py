"""Read SmolLM3's stored thoughts again, and note its chance of closing each at every paragraph's end and probe.

    llama-server -m HuggingFaceTB--SmolLM3-3B-Q4_0.gguf --jinja -np 1 -c 4096 --port 8080 &
    python benchmarks/closing_chances.py http://127.0.0.1:8080 [--data FOLDER]

It adds a line for each problem to `results/closing-chances.jsonl`, taking in turn the shortest thought and the one
that was probed most densely, and goes on from there if it is run again. `closing.py` scores the file.
"""

import argparse
import json
import math
import os
import re
import tempfile
import urllib.request
from bisect import bisect_left
from itertools import accumulate
from pathlib import Path

import mixed

from surefoot.evaluate.benchmarks import NAMED, locate
from surefoot.evaluate.rollout import INSTRUCTION, chat_for
from surefoot.records import journal
from surefoot.records.problems import read_problems

RESULTS = Path(__file__).parent / "results"
CHANCES = RESULTS / "closing-chances.jsonl"
LONGEST = 4_000
"""Characters of a thought that are read."""
CLOSER = "</think>"
_LIFT = 40  # on a token's logit, so that the server lists it however unlikely it is


def probed_thoughts():
    """For each problem with one answer: the unsteered thought, and the probes that any method made along it."""
    rollouts = [row for _, row in journal.read(RESULTS / "mixed" / "rollouts.jsonl", dict)]
    found = {}
    for base in (row for row in rollouts if row["method"] == "base" and row["task"] in ("math", "choice")):
        probes = [
            (at, row["method"], answer, note)
            for row in rollouts
            if row["id"] == base["id"]
            for at, answer, note in row["probes"]
            if at <= LONGEST and row["text"][:at] == base["text"][:at]
        ]
        if probes:
            found[base["id"]] = base["text"], sorted(probes)
    shortest = sorted(found, key=lambda name: found[name][1][-1][0])
    densest = sorted(found, key=lambda name: found[name][1][-1][0] / len(found[name][1]))
    return {name: found[name] for pair in zip(shortest, densest, strict=True) for name in pair}


def problems_named(names, data):
    rows = [row for row in map(json.loads, mixed.LIST.read_text("utf-8").splitlines()) if row["id"] in names]
    gsm8k = list(read_problems(locate("gsm8k", data, print, NAMED)[1], "gsm8k"))
    with tempfile.TemporaryDirectory() as folder:
        journal.append(file := Path(folder, "mixed.jsonl"), *(row for row in rows if "from" not in row))
        written = {each.id: each for each in read_problems(file, "mixed")}
    return written | {row["id"]: gsm8k[row["row"]] for row in rows if "from" in row}


class Model:
    def __init__(self, url):
        self._url = url

    def post(self, route, **body):
        request = urllib.request.Request(self._url + route, json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        request.add_header("Authorization", f"Bearer {os.environ.get('SUREFOOT_API_KEY', '')}")
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)

    def ids(self, text):
        return self.post("/tokenize", content=text)["tokens"]

    def log_chance(self, before, token):
        plain = {"samplers": [], "temperature": 1, "post_sampling_probs": True, "n_probs": 100}
        reply = self.post("/completion", prompt=before, n_predict=1, logit_bias=[[token, _LIFT]], **plain)
        chances = {each["id"]: each["prob"] for each in reply["completion_probabilities"][0]["top_probs"]}
        own = chances.pop(token) * math.exp(-_LIFT)
        return math.log(own / (own + sum(chances.values())))


def chances_along(model, prompt, text, places):
    """SmolLM3 closes with a line's end and then the marker, and as a rule one token holds the stop and the line's end.

    `line` is the chance of that token in place of the last one, and `marker` the marker's after the last one as it was
    written. A logits processor sees both. `whole` is that of both tokens in turn, which needs a side branch.
    """
    tokens = model.post("/tokenize", content=text, with_pieces=True)["tokens"]
    pieces = [each["piece"].encode() if isinstance(each["piece"], str) else bytes(each["piece"]) for each in tokens]
    ids, ends, (closer,) = [each["id"] for each in tokens], list(accumulate(map(len, pieces))), model.ids(CLOSER)
    for at in places:
        last = bisect_left(ends, len(text[:at].encode()))
        try:
            ending = ids[:last] + model.ids(pieces[last].decode().rstrip() + "\n")
        except UnicodeDecodeError:  # the last bytes of a character
            ending = ids[: last + 1] + model.ids("\n")
        line = model.log_chance(prompt + ending[:-1], ending[-1])
        whole = line + model.log_chance(prompt + ending, closer)
        marker = model.log_chance(prompt + ids[: last + 1], closer)
        yield {"at": at, "line": round(line, 3), "marker": round(marker, 3), "whole": round(whole, 3)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("--data", type=Path, help="a folder that holds gsm8k.jsonl, in place of the hub")
    args = parser.parse_args()
    model, thoughts = Model(args.url), probed_thoughts()
    asked, done = (
        problems_named(thoughts, args.data),
        {row["id"] for _, row in journal.read(CHANCES, dict, repair=True)},
    )
    for name, (text, probes) in thoughts.items():
        if name in done:
            continue
        prompt = model.ids(model.post("/apply-template", messages=chat_for(asked[name], INSTRUCTION, None))["prompt"])
        paragraphs = [each.end() for each in re.finditer(r"\S(?=\s*\n\n)", text[: probes[-1][0] + 2])]
        places = sorted({*paragraphs, *(len(text[:at].rstrip()) for at, *_ in probes)})
        chances = list(chances_along(model, prompt, text, places))
        journal.append(CHANCES, {"id": name, "prompt_tokens": len(prompt), "places": chances})
        print(name, flush=True)


if __name__ == "__main__":
    main()
