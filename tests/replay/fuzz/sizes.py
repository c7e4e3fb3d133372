"""A fuzzer of calls whose sizes change. The exit status is 1 if any call differs from eager.

    python -m tests.replay.fuzz.sizes 2000 --seed 1 --backend torch --wrap fuse

`sized_programs.py` writes the programs. After each call this compares the result or the error, the
arguments and the state: their values, types, strides and versions, and which of them share memory.
"""

import argparse
import contextlib
import sys
import warnings

import torch

import ruda_fusion
from tests.replay.fuzz.sized_programs import PRELUDE, arguments, generate


def check(seed, backend="torch", wrap="capture", device="cpu"):
    """Return the number of replays at sizes never recorded, or raise at the first difference."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program, names = generate(seed), {"__name__": "program"}
    exec(PRELUDE + program.source, names)
    models = []
    for _ in range(2):
        torch.manual_seed(seed)
        models.append(names["Model"](device))
    captured = ruda_fusion.capture(models[0], backend=backend) if wrap == "capture" else None
    recorded, unseen = set(), 0
    for call, sizes in enumerate(program.calls):
        before = captured.stats.replays if captured else 0
        context = contextlib.nullcontext() if captured else ruda_fusion.fuse(backend=backend)
        runs = (captured or models[0], context), (models[1], contextlib.nullcontext())
        seen = []
        for model, (function, around) in zip(models, runs, strict=True):
            torch.manual_seed(call)
            args = arguments(sizes, device)
            with torch.inference_mode() if seed % 4 == 0 else torch.no_grad(), around:
                result = attempt(function, *args)
            state = [value for name, value in vars(model).items() if name[0] != "_"]
            seen.append([result, args, state, torch.rand(1, device=device)])
        is_replayed = (captured or context).stats.replays > before
        try:
            compare_all(*seen)
        except AssertionError as error:
            how = "replayed" if is_replayed else "not replayed"
            lines = f"seed {seed}, call {call}, {how}: {sizes}", program.source, str(error)
            raise AssertionError("\n".join(lines)) from None
        unseen += is_replayed and sizes not in recorded
        recorded |= set() if is_replayed else {sizes}
    return unseen


def attempt(function, *args):
    """The call's result, or else the text of its error."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def compare_all(got, want, versions=True):
    """Raise AssertionError unless two trees of tensors and numbers look alike in every way."""
    (got, mine), (want, theirs) = _describe(got, versions), _describe(want, versions)
    for a, b in zip(got, want, strict=False):
        assert a == b, f"got  {a}\nwant {b}"
    for a, b in zip(mine, theirs, strict=True):
        torch.testing.assert_close(a, b, equal_nan=True)


def _describe(root, versions):
    """A line for each leaf of the tree, and the tensors among those."""
    lines, tensors, storages = [], [], {}

    def visit(value, path):
        if isinstance(value, dict | list | tuple):
            lines.append(f"{path}: {type(value).__name__} of {len(value)}")
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(item, f"{path}[{key!r}]")
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            lines.append(f"{path}: {value.dtype} {tuple(value.shape)}")
            if value.layout is torch.strided and value.numel():
                storage = storages.setdefault(value.untyped_storage().data_ptr(), len(storages))
                version = value._version if versions and not value.is_inference() else None
                place = f"at {value.storage_offset()} of storage {storage}, version {version}"
                lines[-1] += f" by {value.stride()} {place}"
        else:
            lines.append(f"{path}: {value!r}")

    visit(root, "")
    return lines, tensors


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, help="how many programs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--wrap", choices=["capture", "fuse"], default="capture")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    replays, failed = [], 0
    for seed in range(options.seed * 10**6, options.seed * 10**6 + options.count):
        try:
            replays.append(check(seed, options.backend, options.wrap, options.device))
        except AssertionError as error:
            failed += 1
            print(error, end="\n\n", flush=True)
    print(
        f"{options.count} programs: {failed} differ from eager, and {sum(map(bool, replays))} "
        f"others replayed {sum(replays)} calls at sizes never recorded"
    )
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
