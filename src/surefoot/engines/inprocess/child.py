"""The process that holds the embedded llama.cpp server.

It reads one line of settings, prints its address, and lives until its standard input closes, so it can't outlive
its parent, however that dies. It is run by path and imports nothing of surefoot's.
"""

import json
import os
import sys

import xllamacpp


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keep llama.cpp's own prints out of the report
    params = xllamacpp.CommonParams()
    params.model.path = settings["path"]
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [settings["key"]]
    params.n_parallel = settings["slots"]
    params.n_ctx = settings["window"] * settings["slots"]
    params.cache_ram_mib = 0  # the slot's own cache serves every resume; this second one may grow to 8 GB
    if hasattr(os, "sched_getaffinity"):  # llama.cpp counts the host's cores, even in a container that has fewer
        threads = len(os.sched_getaffinity(0))
        if threads < (os.cpu_count() or 0):
            params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    server = xllamacpp.Server(params)
    print(server.listening_address, file=report, flush=True)
    sys.stdin.read()
    os._exit(0)  # an orderly shutdown would wait for the running request


if __name__ == "__main__":
    main()
