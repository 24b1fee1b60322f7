"""How much longer `replay` takes for five methods than for one, and whether its memory grows with the file.

    python benchmarks/simulating.py THOUGHTS.jsonl.gz [EVERY]

With EVERY, one thought in so many is used. Times are the CPU's, so other work on the machine matters little.
The ratio is also given without the time to start, which would flatter it on a small file.
"""

import json
import os
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

from surefoot.records.rows import read_rows

ONE, FIVE = "default", "default,balanced,deer,dynasor,budget"


def measure(file: Path, methods: str) -> dict:
    command = [sys.executable, "-m", "surefoot", "replay", str(file), "--method", methods]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"replay failed on {methods}.")
    megabytes = used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return {"seconds": round(used.ru_utime + used.ru_stime, 2), "megabytes": round(megabytes)}


def main(path: Path, every: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        whole, quarter, tiny = (Path(folder, f"{name}.jsonl") for name in ("whole", "quarter", "tiny"))
        tiny.write_text('{"thinking": "So the answer is 4. Let me double-check that."}')
        with whole.open("w") as all_rows, quarter.open("w") as some:
            for number, row in enumerate(islice(read_rows(path), 0, None, every)):
                for file in (all_rows, some) if number % 4 == 0 else (all_rows,):
                    print(json.dumps(row.fields), file=file)
        runs = {"start": (tiny, ONE), "one": (whole, ONE), "five": (whole, FIVE), "five_on_a_quarter": (quarter, FIVE)}
        found = {name: measure(*run) for name, run in runs.items()}
    start, one, five = (found[name]["seconds"] for name in ("start", "one", "five"))
    ratios = {"ratio": round(five / one, 2), "ratio_without_start": round((five - start) / (one - start), 2)}
    return {"thoughts": number + 1, "methods": FIVE} | found | ratios


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    print(json.dumps(main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1), indent=1))
