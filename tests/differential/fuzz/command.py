"""Check many random programs against eager PyTorch, in several processes."""

import argparse
import faulthandler
import multiprocessing
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

from tests import backends
from tests.differential.fuzz.check import check_program, fuzz
from tests.differential.fuzz.replayed import check_replays

BATCH = 250
SECONDS_PER_BATCH = 900


def _batch(job):
    backends.register()
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(SECONDS_PER_BATCH, exit=True)
    try:
        return fuzz(*job), None
    except Exception:
        return Counter(failures=1), f"seed {job[3]}, {job[2]}:\n{traceback.format_exc(limit=-4)}"


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.differential.fuzz", description=__doc__)
    parser.add_argument("count", type=int, help="how many programs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backends", default="llvm,llvm-small,numpy", help="used in turn")
    parser.add_argument("--jobs", type=int, default=torch.get_num_threads())
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--capture", action="store_true", help="through capture(), save and load")
    options = parser.parse_args(argv)
    checker = check_replays if options.capture else check_program
    names = options.backends.split(",")
    size = min(BATCH, -(-options.count // options.jobs))
    jobs = [
        (size, options.device, names[at % len(names)], options.seed + at, checker)
        for at in range(-(-options.count // size))
    ]
    totals = Counter()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for counts, failure in pool.map(_batch, jobs):
            totals += counts
            print(failure or dict(totals), flush=True)
    return int(totals["failures"] > 0)
