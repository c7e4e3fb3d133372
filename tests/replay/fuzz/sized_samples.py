"""PyTorch's own samples for each of its operators, recorded at two sizes and called at others.

    python -m tests.replay.fuzz.sized_samples 5 --only "conv|pool"

Most later calls change one size, integer or float on its own, so eager often raises. The exit
status is 1 if any call differs from eager.
"""

import argparse
import itertools
import random
import re
import sys

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

import ruda_fusion
from tests.replay.fuzz.sizes import attempt, compare_all

# These leave memory unwritten or set the seed, or else eager does not check their sizes.
LEFT_OUT = re.compile(
    r".*empty.*|resize.*|jiterator.*|.*sparse.*|.*ldl_solve|.*lu_solve|lu_unpack|_segment_reduce"
    r"|.*ctc_loss|.*embedding_bag|.*unpool.*|_unsafe.*|.*batch_norm.*|linalg.lstsq|_chunk_cat"
)
MAX_ELEMENTS = 2**12


def check(op, sample, rng, backend):
    """Return the number of replays, or raise at the first difference."""
    leaves, tree = tree_flatten(([sample.input, *sample.args], sample.kwargs))
    tensors = [own for own in leaves if isinstance(own, torch.Tensor)]
    if any(own.numel() > MAX_ELEMENTS or own.layout != torch.strided for own in tensors):
        return 0
    sizes = sorted({size for own in tensors for size in own.shape if size > 1})
    sizes = sizes or sorted({own for own in leaves if type(own) is int and own > 1})
    changing = [size for size in sizes if rng.random() < 0.7]
    names = [f"a{at}" for at in range(len(leaves))]
    args, kwargs = tree_unflatten(map(_Name, names), tree)
    function = op.get_inplace() if op.get_inplace() and rng.random() < 0.25 else op.get_op()
    # A number is a symbol only if it is an argument of its own.
    source = f"lambda {', '.join(names)}: function(*{args}, **{kwargs})"
    function = eval(source, {"function": function, "torch": torch})
    captured = ruda_fusion.capture(function, backend=backend)
    scales_integers = rng.random() < 0.7
    for call in range(8):
        factor = call + 1 if call < 2 else rng.choice([1, 2, 3])
        scaled = {size: size * factor for size in changing}
        odd = rng.randrange(len(leaves)) if call > 2 else None
        seen, state = [], rng.getstate()
        for contender in (captured, function):
            rng.setstate(state)
            given = [
                _changed(own, scaled, scales_integers, rng if at == odd else None)
                for at, own in enumerate(leaves)
            ]
            before = captured.stats.replays
            torch.manual_seed(call)
            seen.append([attempt(contender, *given), given, captured.stats.replays > before])
        if not seen[0][2]:
            continue
        try:
            # Some composite ops write their result in place only where no dispatch mode is active.
            compare_all(seen[0][:2], seen[1][:2], versions=False)
        except AssertionError as error:
            shown = [(own.shape, own.stride()) if torch.is_tensor(own) else own for own in given]
            raise AssertionError(f"{op.full_name}, {source}, {shown}\n{error}") from None
    return captured.stats.replays


class _Name:
    """A variable, as it appears in the text of a list or a dict."""

    def __init__(self, name):
        self.name = name

    def __repr__(self):
        return self.name


def _changed(value, scaled, scales_integers, rng):
    """An argument at the `scaled` sizes. With an `rng`, one of its numbers is then off."""
    if type(value) is int:
        value = scaled.get(value, value) if scales_integers else value
        return value + rng.choice([-2, -1, 1, 3]) if rng else value
    if type(value) is float:
        return value * (rng.choice([-1, 0, 0.5]) if rng else 1 + sum(scaled.values()) / 1024)
    if not isinstance(value, torch.Tensor):
        return value
    shape = [scaled.get(size, size) for size in value.shape]
    if rng and shape:
        axis = rng.randrange(len(shape))
        shape[axis] = max(1, shape[axis] + rng.choice([-2, -1, 1, 3]))
    if not value.numel():
        return value.clone()
    order = sorted(range(value.dim()), key=value.stride, reverse=True)
    # Its elements are repeated, so that indices and probabilities stay valid.
    for axis, size in enumerate(shape):
        value = value.index_select(axis, torch.arange(size) % value.shape[axis])
    return torch.empty_permuted(shape, order, dtype=value.dtype).copy_(value)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, help="how many samples for each operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--only", default="", help="a pattern for the operators' names")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    replays, failed = [], 0
    for op in op_db:
        is_wanted = re.search(options.only, op.name) and not LEFT_OUT.fullmatch(op.name)
        if not is_wanted or not op.supports_dtype(torch.float64, "cpu"):
            continue
        rng = random.Random(f"{options.seed} {op.full_name}")
        samples = list(itertools.islice(op.sample_inputs("cpu", torch.float64), 100))
        for sample in rng.sample(samples, min(options.count, len(samples))):
            try:
                replays.append(check(op, sample, rng, options.backend))
            except AssertionError as error:
                failed += 1
                print(error, end="\n\n", flush=True)
    print(f"{len(replays) + failed} samples: {failed} differ from eager, {sum(replays)} replays")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
