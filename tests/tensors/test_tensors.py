"""Tensors on the device behave as on any other."""

import copy
import gc
import importlib
import io
import pickle
import threading

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import ruda_fusion
from tests.remote.harness import Counted, assert_close


def grid(device):
    return torch.arange(6.0).view(2, 3).to(device)


def _in_place_through_views(d):
    x = grid(d)
    x.t()[1].mul_(10)
    x[0, 0], x[:, 2] = 7, torch.tensor([8, 9])
    return x


def _resized(d):
    x = grid(d).flatten()
    view = x[:2]
    x.resize_(100)[6:] = 1
    x[0] = 5
    return x, view


def _conjugated(d):
    z = torch.view_as_complex(torch.arange(8.0).view(2, 2, 2).to(d))
    target = torch.zeros_like(z)
    target.conj().copy_(z * 2j)
    target.conj().imag[0].copy_(torch.tensor(7, dtype=torch.uint8, device=d))
    return z.conj() @ z, z.conj().imag.clone(), target, z.conj().cpu()


def _unusual_type(d):
    x = torch.tensor([1.0, 2, 4, 8]).to(torch.float8_e8m0fnu).to(d)
    x[::2].copy_(x[1::2].clone())
    return x.float()


def _attention(d):
    q, k = torch.randn(2, 4, 3, 8).to(d), torch.randn(2, 2, 5, 8).to(d)
    mask = (torch.rand(3, 5) > 0.3).to(d)
    whole = F.scaled_dot_product_attention(q, k, k, mask, scale=0.3, enable_gqa=True)
    return whole, F.scaled_dot_product_attention(q[0], q[0], q[0], is_causal=True)


PROGRAMS = {
    "factories": lambda d: [
        *(torch.zeros(2, device=d), torch.arange(0, 1, 0.3, device=d), torch.eye(2, device=d)),
        *(torch.tensor([1, 2], device=d), torch.full((2,), True, device=d), grid(d).new_ones(0, 2)),
    ],
    "promotion": lambda d: [
        *(grid(d).half() * 2.5, grid(d).long() * 2.5, grid(d).int().sum() + 1),
        *(grid(d).half() * torch.tensor(2.0), 5 % (grid(d) + 1), torch.where(grid(d) > 2, 1.5, 0)),
    ],
    "zeros of each sign": lambda d: [1 / (grid(d) * zero) for zero in (0.0, -0.0, 0, False)],
    "views": lambda d: [
        *(grid(d).t().reshape(-1), grid(d).view(torch.int32)[1], grid(d).unfold(1, 2, 1)),
        *(grid(d)[:, 1].expand(3, 2), torch.arange(10**4, device=d)[::4000]),
    ],
    "channels last": lambda d: F.conv2d(
        torch.ones(2, 3, 200, 90, device=d).contiguous(memory_format=torch.channels_last),
        torch.ones(4, 3, 1, 1, device=d),
    ),
    "shapes from data": lambda d: [
        *(grid(d)[grid(d) > 2], grid(d)[:, torch.tensor([True, False, True])]),
        *(grid(d).long().flatten().bincount(), *(grid(d) // 2).unique(return_counts=True)),
        *(grid(d).masked_select(grid(d) > 9), torch.repeat_interleave(grid(d)[0].long())),
    ],
    "indices on the CPU": lambda d: grid(d)[torch.tensor([1, 0]), [2, 0]],
    "out": lambda d: torch.sort(grid(d), out=(grid(d).new_empty(0), grid(d).new_empty(0).long())),
    "in place through views": _in_place_through_views,
    "resized": _resized,
    "conjugated": _conjugated,
    "unusual type": _unusual_type,
    "attention": _attention,
    "recurrent": lambda d: [
        kind(3, 4).to(d)(grid(d).unsqueeze(1))[0].contiguous() for kind in (nn.LSTM, nn.GRU, nn.RNN)
    ],
    "weight norm": lambda d: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)).to(d)(grid(d)),
    "linear algebra": lambda d: torch.linalg.solve(grid(d)[:, 1:], grid(d)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_cpus_results(remote, name):
    outcomes = []
    with Counted() as counted:
        for device in (remote, "cpu"):
            torch.manual_seed(0)
            outcomes.append(torch.utils._pytree.tree_leaves(PROGRAMS[name](device)))
    assert_close(*outcomes)
    assert [own.stride() for own in outcomes[0]] == [own.stride() for own in outcomes[1]]
    assert {type(own) for own in outcomes[0]} == {torch.Tensor}
    assert counted.ops
    assert bool(counted.cpu_ops) == (name == "unusual type"), counted.cpu_ops


def test_importing_registers_nothing():
    """This process has only imported it. The child is the one that calls `device()`."""
    for name in ("remote.entry", "remote.client", "tensors.module"):
        importlib.import_module(f"ruda_fusion.{name}")
    assert torch._C._get_privateuse1_backend_name() == "privateuseone"
    assert not hasattr(torch, "remote")


def test_only_a_read_waits(remote):
    with Counted() as counted:
        x = grid(remote)
        for _ in range(700):
            x = x * 0.5 + torch.tensor(1.0).to(remote)
        assert x[0, 0].item() == 2
    assert (counted.round_trips, counted.ops) == (1, 1400)


def test_printing_takes_one_round_trip(remote):
    x = torch.randn(20, 30)
    with Counted() as counted:
        text = repr(x.to(remote))
    assert text.split() == f"{repr(x)[:-1]}, device='remote:0')".split()
    assert counted.round_trips == 1


@pytest.mark.parametrize("rows", [2, 2000])
def test_a_bad_call_raises_eagers_error_at_its_line(remote, rows):
    for call in (
        lambda x: x + x[:, :7],
        lambda x: x @ x[:1],
        lambda x: torch.cat([x, x[:, :7]]),
        lambda x: x.view(7),
        lambda x: x.sum(2),
        lambda x: F.conv1d(x[None], x[:1, None].expand(3, 5, -1)),
    ):
        errors = []
        for device in (remote, "cpu"):
            with pytest.raises((RuntimeError, IndexError)) as raised:
                call(torch.ones(rows, 100, device=device))
            errors.append((raised.type, str(raised.value)))
        assert errors[0] == errors[1]


def test_devices_do_not_mix(remote):
    with pytest.raises(RuntimeError, match=r"on the same device, .* remote:0 and cpu"):
        grid(remote) + grid("cpu")
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(1.0).add_(grid(remote).sum())
    for make in (lambda: grid("remote:1"), lambda: torch.ones(2, device="remote:1")):
        with pytest.raises(RuntimeError, match="there is no remote:1"):
            make()


def test_any_other_op_runs_on_the_cpu_and_is_counted(remote):
    def program(device):
        x, generator = grid(device), torch.Generator().manual_seed(3)
        torch.embedding_renorm_(x[:, 1:], torch.tensor([1], device=device), 1.0, 2.0)
        x = torch.special.legendre_polynomial_p(x / 9, 3)
        return x, torch.linalg.matrix_exp(x[:, :2] / 9), x.clone().uniform_(generator=generator)

    with Counted() as counted:
        assert_close(program(remote), program("cpu"))
    names = "embedding_renorm_", "special_legendre_polynomial_p", "linalg_matrix_exp", "uniform_"
    assert counted.cpu_ops == dict.fromkeys(names, 1)
    with pytest.raises(NotImplementedError, match="sparse"):
        grid(remote).to_sparse()


def test_memory_that_nothing_has_written_is_zero(remote):
    torch.ones(1000, device=remote).sum().item()
    x = torch.empty(1000, device=remote)
    x[:2] = 1
    assert (x.sum().item(), torch.empty(9, device=remote).cpu().sum()) == (2, 0)


def test_a_storage_is_freed_with_its_last_view(remote):
    gc.collect()
    before = torch.remote.memory_allocated()
    view = torch.ones(1000, device=remote)[5:]
    assert torch.remote.memory_allocated() == before + 4000
    assert view.sum().item() == 995
    del view
    assert torch.remote.memory_allocated() == before


def test_a_seed_gives_the_numbers_of_the_servers_device(remote):
    def draw(device):
        torch.manual_seed(7)
        first = torch.randn(20, device=device)
        torch.manual_seed(8)
        return first, F.dropout(first, 0.5), torch.randperm(9, device=device)

    assert_close(draw(remote), draw("cpu"))
    state = torch.remote.get_rng_state()
    first = torch.rand(3, device=remote)
    torch.remote.set_rng_state(state)
    assert torch.equal(first, torch.rand(3, device=remote))
    assert not torch.equal(first, torch.rand(3, device=remote))


def test_the_default_type_is_that_of_each_line(remote):
    whole = grid(remote).long()
    torch.set_default_dtype(torch.float64)
    try:
        third = whole / 3
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close((third, whole / 3), (grid("cpu").double() / 3, grid("cpu") / 3), rtol=0, atol=0)


def test_a_module_moves_with_its_ties_and_its_optimizer(remote):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = weight = model[0].weight
    before = weight.detach().clone()
    model.to(remote)
    assert model[0].weight is model[1].weight is weight
    assert weight.device == remote
    assert torch.equal(model.cpu()[1].weight, before)
    with torch.device(remote):
        assert nn.Linear(2, 2).weight.device == remote


def _through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("name", ["deepcopy", "pickle", "save"])
def test_a_copy_keeps_the_device_and_the_aliases(remote, name):
    x = grid(remote)
    ways = {"deepcopy": copy.deepcopy, "save": _through_a_file}
    whole, row = ways.get(name, lambda own: pickle.loads(pickle.dumps(own)))([x, x[1]])
    whole += 1
    assert whole.device == row.device == remote
    assert_close(
        (x, whole, row), (grid("cpu"), grid("cpu") + 1, grid("cpu")[1] + (name != "pickle"))
    )


def test_files_load_on_either_device(remote, tmp_path):
    assert torch.equal(_through_a_file(grid(remote), map_location="cpu"), grid("cpu"))
    assert torch.equal(_through_a_file(grid("cpu"), map_location=remote), grid(remote))
    safetensors.torch.save_file({"a": grid(remote), "b": -grid(remote)}, tmp_path / "file")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "file")["b"], -grid("cpu"))


def test_what_needs_an_allocator_still_works(remote):
    storage = torch.UntypedStorage([1, 2, 3], device=remote)
    assert (storage[1:].tolist(), storage.new().nbytes(), storage.device) == ([2, 3], 0, remote)
    assert torch.equal(grid(remote).to("cpu", non_blocking=True), grid("cpu"))
    batch = next(iter(torch.utils.data.DataLoader(grid("cpu"), pin_memory=True)))
    assert batch.to(remote, non_blocking=True).tolist() == [[0, 1, 2]]
    with Counted() as counted:
        torch.accelerator.synchronize()
    assert counted.round_trips == 1


def test_threads_share_the_device(remote):
    def count(start):
        x = torch.tensor(start, device=remote)
        totals[start] = [(x := x + 1).item() for _ in range(30)]

    totals, threads = {}, [threading.Thread(target=count, args=[n]) for n in (0, 100, 200)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert totals == {n: [*range(n + 1, n + 31)] for n in (0, 100, 200)}


def test_a_forked_process_is_told_so_and_does_no_harm(remote):
    class Data(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return x.sum().item() if index else 5

    x = grid(remote)
    options = {"sampler": [0, 1], "num_workers": 1, "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(Data(), **options))
    assert next(batches) == 5
    with pytest.raises(RuntimeError, match="a forked process cannot use"):
        next(batches)
    assert x.sum().item() == 15


def test_pending_results_of_a_context_move_both_ways(remote):
    with ruda_fusion.fuse(backend="torch"):
        there = (grid("cpu") * 2).to(remote) + (grid("cpu") + 1).sum()
        back = torch.ones(2, 3) * 3
        back[0].copy_(there[1])
    assert back.tolist() == [[27, 29, 31], [3, 3, 3]]


def test_a_dry_run_refuses_the_device(remote):
    x = grid(remote)
    with (
        pytest.raises(RuntimeError, match="cannot skip ops on remote"),
        ruda_fusion.fuse(dry_run=True),
    ):
        x.add_(1)
    assert x.sum().item() == 15


@pytest.mark.gpu
def test_tensors_move_to_and_from_a_local_gpu(remote):
    x = grid("cuda").to(remote).requires_grad_()
    x.square().sum().backward()
    assert_close(x.grad.cuda(), grid("cuda") * 2)
    with pytest.raises(RuntimeError, match="only one kind of accelerator"):
        x.cuda().square().sum().backward()
