"""Processes on loopback: collectives see computed data, in the same order on each rank.

`torchrun` starts this module once for each rank.
"""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ruda_fusion
from tests.compare import check_against_eager

STEPS = 8


def replicated(net):
    # Several buckets, so that collectives start while the backward pass goes on.
    return nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1e-4)


def in_buckets(net):
    return nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)


def sharded(net):
    mesh = init_device_mesh(net[0].weight.device.type, (dist.get_world_size(),))
    for part in (net[0], net[4], net):
        fully_shard(part, mesh=mesh)
    return net


def train(wrap, device, steps=STEPS):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    layers = nn.Linear(12, 21), nn.LayerNorm(21), nn.GELU(), nn.BatchNorm1d(21), nn.Linear(21, 5)
    net = wrap(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, foreach=True)
    losses = []
    for x in torch.randn(steps, ranks, 16, 12, device=device):
        loss = nn.functional.cross_entropy(net(x[rank] * 2), x[rank, :, :5].argmax(1))
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach() / ranks
        dist.all_reduce(total)
        losses.append(total + 1)
    state = net.state_dict().values()
    return losses, [t.full_tensor() if hasattr(t, "full_tensor") else t for t in state]


def gather_transposed():
    """Gloo's own thread makes a contiguous copy, and reads it at once."""
    x = torch.randn(4, 50) + dist.get_rank()
    parts = [torch.zeros_like(x.T) for _ in range(2)]
    dist.all_gather(parts, x.T, async_op=True).wait()
    return parts[0] - parts[1]


def compiled_in_turn():
    """How many kernels this rank compiles for a chain that the ranks before it have run."""
    x = torch.randn(7, 9)
    for turn in range(dist.get_world_size()):
        if turn == dist.get_rank():
            stats = check_against_eager(lambda: x.atan().erf() * 3, "numpy")
        dist.barrier()
    return stats.compiled


def work(device, cache):
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=60)
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=limit)
    with ruda_fusion.fuse():
        pass  # so that the engine is loaded before the cache moves
    # An empty one, which the ranks fill at the same time.
    os.environ["RUDA_FUSION_CACHE"] = cache
    backend = "triton" if device == "cuda" else "llvm"
    for wrap in (replicated, in_buckets, sharded):
        stats = check_against_eager(lambda wrap=wrap: train(wrap, device), backend, tolerance=1e-4)
        # The forward pass from the third step, and the backward pass from the fourth.
        assert stats.replays >= 2 * STEPS - 5, f"{wrap.__name__}: {stats}"
        stats = check_against_eager(lambda wrap=wrap: train(wrap, device, 3), backend, replay=False)
        # On a GPU, FSDP's changes of stream may cut these short chains apart.
        least = stats.kernels if device == "cpu" else stats.eager_ops
        assert stats.kernels and stats.fused_ops > least, f"{wrap.__name__}: {stats}"
        # Every matmul of the three steps, so recording went on after each collective.
        assert stats.library_ops == 15, f"{wrap.__name__}: {stats}"
    if device == "cpu":
        check_against_eager(gather_transposed, backend, tolerance=0)
    if device == "cpu":
        assert compiled_in_turn() == (dist.get_rank() == 0)
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("library", "device", "ranks"),
    [
        pytest.param("gloo", "cpu", 2, marks=pytest.mark.exhaustive),
        pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
    ],
)
def test_ddp_and_fsdp_equal_eager(library, device, ranks, tmp_path):
    if not dist.is_available() or not getattr(dist, f"is_{library}_available")():
        pytest.skip(f"needs {library}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [
            *torchrun,
            *loopback,
            "-m",
            "tests.integration.test_distributed",
            device,
            tmp_path,
        ],
        cwd=Path(__file__).parents[2],
        env=os.environ | {f"{library.upper()}_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr


def outlive_the_group(change):
    """Gloo's threads get a core only when this one waits, so they still hold their last work."""
    older = set(os.listdir("/proc/self/task"))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for thread in set(os.listdir("/proc/self/task")) - older:
        os.sched_setscheduler(int(thread), os.SCHED_IDLE, os.sched_param(0))
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 3), find_unused_parameters=True)
    model = change(model)
    for _ in range(3):
        model(torch.ones(2, 3)).sum().backward()
    dist.destroy_process_group()
    return model.module.bias.grad.tolist()


@pytest.mark.skipif(
    sys.platform != "linux" or not dist.is_available(), reason="needs Gloo on Linux"
)
def test_a_model_that_outlives_its_group_ends_without_a_deadlock(python):
    code = """
        import copy, faulthandler, os, torch, ruda_fusion
        from tests.integration.test_distributed import outlive_the_group
        torch.set_num_threads(1)
        with ruda_fusion.fuse(backend="numpy"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            faulthandler.dump_traceback_later(120, exit=True)
            changes = [lambda model: model, copy.deepcopy] * 25
            print({str(outlive_the_group(change)) for change in changes})
        """
    assert python(code, GLOO_SOCKET_IFNAME="lo") == "{'[6.0, 6.0, 6.0]'}"


if __name__ == "__main__":
    work(*sys.argv[1:])
