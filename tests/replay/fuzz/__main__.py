"""Check many programs. The exit status is 1 if any of them differs from eager."""

import argparse
import sys

import torch

from tests.replay.fuzz.check import check

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("count", type=int, help="how many programs")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--backend", default="llvm")
parser.add_argument("--wrap", choices=["capture", "fuse", "with"], default="capture")
options = parser.parse_args()
torch.set_num_threads(1)

replayed = failed = 0
for seed in range(options.seed * 10**6, options.seed * 10**6 + options.count):
    try:
        replayed += check(seed, options.wrap, options.backend) > 0
    except AssertionError as error:
        failed += 1
        print(error, flush=True)
print(f"{options.count} programs: {failed} differ from eager, and {replayed} others replayed")
sys.exit(bool(failed))
