"""`python -m benchmarks.starts NAME...`: how long a program takes to reach its full speed.

Each program starts in a process with empty caches, and then in a second process with what the first
has left. All processes build their models side by side, and are then timed one at a time. The times
include the import of the compiler and the start of the engine, but not the engine's build.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import ruda_fusion
from benchmarks.models import MODELS
from benchmarks.zoo import ZOO
from ruda_fusion.caching.folders import ENGINE, cache_folder

# By then a training step replays its backward pass and its optimizer too.
CALLS_TO_SETTLE = 6
PROGRAMS = MODELS | ZOO
SLOW_STARTERS = ("eva02", "densenet", "sd_unet", "t5_encoder", "bert_finetune")
CACHE_VARIABLES = ("RUDA_FUSION_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def _seconds(call, device):
    start = time.perf_counter()
    call()
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def _start(name, device, cache, is_peer, connection):
    """A process's whole life. It says when it is ready, and waits for its turn."""
    os.environ.update(dict.fromkeys(CACHE_VARIABLES, cache))
    torch.manual_seed(0)
    fn, args = PROGRAMS[name](device)[:2]
    # PyTorch's libraries have first calls of their own.
    for _ in range(2):
        _seconds(lambda: fn(*args), device)
    connection.send(None)
    connection.recv()
    eager = min(_seconds(lambda: fn(*args), device) for _ in range(3))

    def fused():
        with ruda_fusion.fuse():
            fn(*args)

    compiled = torch.compile(fn) if is_peer else None
    call = (lambda: compiled(*args)) if is_peer else fused
    seconds = [_seconds(call, device) for _ in range(CALLS_TO_SETTLE + 3)]
    ready, settled = sum(seconds[:CALLS_TO_SETTLE]), min(seconds[CALLS_TO_SETTLE:])
    figures = {
        "ready_s": ready,
        "over_eager_s": ready - CALLS_TO_SETTLE * eager,
        "hundred_calls_ratio": (ready + (100 - CALLS_TO_SETTLE) * settled) / eager / 100,
        "settled_ratio": settled / eager,
    }
    rounded = {key: round(value, 2) for key, value in figures.items()}
    connection.send(rounded | {"calls_s": [round(own, 2) for own in seconds[:CALLS_TO_SETTLE]]})


def _prepared(name, device, cache, is_peer):
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    process = processes.Process(target=_start, args=(name, device, str(cache), is_peer, theirs))
    process.start()
    theirs.close()
    return process, ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=SLOW_STARTERS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compile", action="store_true", help="time torch.compile instead")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in PROGRAMS]:
        parser.error(f"there is no program {unknown[0]!r}; use some of: {', '.join(PROGRAMS)}")
    subprocess.run([sys.executable, "-c", "import ruda_fusion; ruda_fusion.enable()"], check=True)
    kinds = ["torch.compile"] if options.compile else ["first", "second"]
    with tempfile.TemporaryDirectory() as caches:
        runs = {}
        for name in options.names:
            shutil.copytree(cache_folder() / ENGINE, (cache := Path(caches, name)) / ENGINE)
            for kind in kinds:
                runs[name, kind] = _prepared(name, options.device, cache, options.compile)
        try:
            for _, connection in runs.values():
                connection.recv()
            for (name, kind), (process, connection) in runs.items():
                connection.send(None)
                print(json.dumps({"name": name, "process": kind} | connection.recv()), flush=True)
                process.join()
        finally:
            for process, _ in runs.values():
                process.kill()


if __name__ == "__main__":
    main()
