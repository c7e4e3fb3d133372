"""Two processes on loopback: collectives see computed data, in the same order on each rank."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.compare import check_against_eager

RANKS = 2


def replicated(net):
    # Several buckets, so that collectives start while the backward pass goes on.
    return nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1e-4)


def in_buckets(net):
    return nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)


def sharded(net):
    mesh = init_device_mesh("cpu", (RANKS,))
    for part in (net[0], net[4], net):
        fully_shard(part, mesh=mesh)
    return net


def train(wrap, rank):
    layers = nn.Linear(12, 21), nn.LayerNorm(21), nn.GELU(), nn.BatchNorm1d(21), nn.Linear(21, 5)
    net = wrap(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, foreach=True)
    losses = []
    for x in torch.randn(3, RANKS, 16, 12):
        loss = nn.functional.cross_entropy(net(x[rank] * 2), x[rank, :, :5].argmax(1))
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach() / RANKS
        dist.all_reduce(total)
        losses.append(total + 1)
    state = net.state_dict().values()
    return losses, [t.full_tensor() if hasattr(t, "full_tensor") else t for t in state]


def gather_transposed(rank):
    """Gloo's own thread makes a contiguous copy, and reads it at once."""
    x = torch.randn(4, 50) + rank
    parts = [torch.zeros_like(x.T) for _ in range(RANKS)]
    dist.all_gather(parts, x.T, async_op=True).wait()
    return parts[0] - parts[1]


def work(rank, store, recorders):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", limit, RANKS, rank)
    for os.environ["RUDA_FUSION_RECORDER"] in recorders:
        for wrap in (replicated, in_buckets, sharded):
            stats = check_against_eager(lambda wrap=wrap: train(wrap, rank), "numpy")
            assert stats.fused_ops > stats.kernels > 0, f"{wrap.__name__}: {stats}"
        check_against_eager(lambda: gather_transposed(rank), "numpy", tolerance=0)
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_ddp_and_fsdp_equal_eager(tmp_path, why_not_native):
    recorders = ["python"] if why_not_native else ["python", "native"]
    torch.multiprocessing.spawn(work, (tmp_path / "store", recorders), RANKS)
