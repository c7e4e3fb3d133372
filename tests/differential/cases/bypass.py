"""Programs that reach tensor memory behind a recorder's back, or quietly lose their fusion.

Each case_* function takes a device and expects torch.manual_seed(0) to have been called.
Run each in a process of its own, on the main thread.
"""

import _thread
import contextlib
import io
import os
import queue
import signal
import tempfile

import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._mode_utils import no_dispatch
from torch.utils.data import DataLoader
from torch.utils.dlpack import from_dlpack, to_dlpack

from tests.differential.cases.common import needs, real

# C++ that calls an op and then reads or writes its result directly


def case_sparse_size_inferred_from_indices(device):
    """Without a size, a sparse tensor is one longer than its largest index."""
    sparse = torch.sparse_coo_tensor(real(device, 1, 4, dtype=torch.int64), real(device, 4))
    return tuple(sparse.shape), sparse.to_dense() + 1


def case_distributed_data_parallel_on_one_rank(device):
    """DistributedDataParallel can be built and trained."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        net = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)).to(device)
        model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
        for _ in range(3):
            (model(real(device, 2, 3) * 2) ** 3).sum().backward()
        del model  # in eager, one that outlives its group can deadlock
        return [p.grad for p in net.parameters()]
    finally:
        dist.destroy_process_group()


@needs(torch.jit, "save")
def case_torchscript_save_of_fresh_weights(device):
    """torch.jit.save writes weights that were only just initialised."""
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(nn.LayerNorm(4, device=device)), file)
    file.seek(0)
    return torch.jit.load(file)(real(device, 2, 4)) * 2


@needs(torch.jit, "trace")
def case_jit_trace_closing_over_a_computed_tensor(device):
    """A traced function keeps a computed tensor as a constant."""
    x = real(device, 4)
    scale = x * 2
    return torch.jit.trace(lambda t: t * scale + 1, x + 1)(x + 2)


# Barriers that are missing, or that a name imported earlier goes around


def case_to_dlpack_imported_by_name(device):
    """to_dlpack, bound before the context, exports values and keeps sharing them."""
    computed = from_dlpack(to_dlpack(real(device, 4) * 2)) + 0
    y = real(device, 4)
    twin = from_dlpack(to_dlpack(y))
    y.add_(10)
    return computed, twin.tolist()


def case_const_data_ptr(device):
    """const_data_ptr, where PyTorch has it, is the same address as data_ptr."""
    y = real(device, 4) * 2
    return getattr(y, "const_data_ptr", y.data_ptr)() == y.data_ptr()


def case_frombuffer_with_a_reused_buffer(device):
    """Frames read into one buffer keep the bytes that it held at the time."""
    stream, buffer, frames = io.BytesIO(bytes(range(12))), bytearray(4), []
    while stream.readinto(buffer):
        frames.append(torch.frombuffer(buffer, dtype=torch.uint8).float().to(device) / 2)
    return frames


def case_checkpoint_rewritten_after_mapped_load(device):
    """A copy of a memory-mapped checkpoint survives the file being saved over."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "last.pt")
        torch.save(real("cpu", 5000), path)
        weights = torch.load(path, mmap=True).clone()
        torch.save(real("cpu", 3), path)
        return weights.to(device) * 2


# Python that runs while the recorder is switched off


@contextlib.contextmanager
def timer(handler, first, every=0):
    previous = signal.signal(signal.SIGVTALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, first, every)
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def case_signal_handler_reads_the_latest_result(device):
    """A handler, such as one that saves on SIGTERM, can use the loop's tensors."""
    x, seen = real(device, 4), []
    with timer(lambda *_: seen.append((x > 0).all().item()), 0.02, 0.02):
        while len(seen) < 10:
            x = x + 1
    return seen[:10]


def case_results_survive_keyboard_interrupt(device):
    """Whenever Ctrl-C arrives, the results made before it keep their values."""

    def interrupt(*_):
        raise KeyboardInterrupt

    x, intact = real(device, 4), []
    for attempt in range(20):
        kept = []
        with contextlib.suppress(KeyboardInterrupt), timer(interrupt, 0.003 + attempt * 0.0007):
            for _ in range(1000):
                kept.extend(x + 1 for _ in range(8))
                torch.stack(kept[-8:]).tolist()
        intact.append(all(torch.equal(t, x + 1) for t in kept[-20:]))
    return intact


TABLES = {}


@torch.library.custom_op("bypass::scaled_by_table", mutates_args=())
def scaled_by_table(x: torch.Tensor) -> torch.Tensor:
    return x * TABLES["scale"]


def case_custom_op_reading_a_cached_tensor(device):
    """A custom op uses a computed tensor that is not among its arguments."""
    TABLES["scale"] = real(device, 4) * 2
    return scaled_by_table(real(device, 4))


def case_ops_under_no_dispatch(device):
    """Code that switches dispatch modes off, as FSDP does, sees computed tensors."""
    y = real(device, 4) * 2
    with no_dispatch():
        return y + 1


def case_thread_unknown_to_threading(device):
    """A thread that threading.enumerate() does not list sees computed tensors."""
    inbox, outbox = queue.Queue(), queue.Queue()
    _thread.start_new_thread(lambda: outbox.put(inbox.get(timeout=10) + 1), ())
    inbox.put(real(device, 4) * 2)
    return outbox.get(timeout=10)


# Other tracers


def case_make_fx_sees_every_op(device):
    """make_fx records the ops, and does not bake their result in as a constant."""
    graph = make_fx(lambda a, b: (a * b + 1) * a)(real(device, 4), real(device, 4))
    return graph.code, graph(real(device, 4), real(device, 4))


def case_torch_compile_with_fullgraph(device):
    """A function compiled with fullgraph=True runs, here and after the context."""
    compiled = torch.compile(lambda t: t * 2 + 1, backend="eager", fullgraph=True)
    return compiled(real(device, 4) * 2)


def case_compiled_kernels_read_a_computed_tensor(device):
    """torch.compile's own kernels, which use no dispatcher, see computed tensors."""
    # Probing for vector instructions and precompiling headers would take a minute on a cold cache.
    options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    compiled = torch.compile(lambda t: (t * 2 + 1).relu(), options=options)
    return [compiled(real(device, 8) - 5) * 3 for _ in range(3)]


# Right values, but no fusion: check that eager_ops does not grow after the first step


def case_optimizer_steps_after_saving(device):
    """Saving a checkpoint does not change how the later steps run."""
    w = nn.Parameter(real(device, 64))
    optimizer = torch.optim.Adam([w], lr=0.125)
    for _ in range(3):
        optimizer.zero_grad()
        (w * w).sum().backward()
        optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            safetensors.torch.save_file({"w": w.detach()}, os.path.join(folder, "w.safetensors"))
        torch.save(optimizer.state_dict(), io.BytesIO())
    return w


def case_weights_from_safetensors_load_file(device):
    """Ops on weights that safetensors has just mapped are fused."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "w.safetensors")
        safetensors.torch.save_file({"w": real("cpu", 64)}, path)
        w = safetensors.torch.load_file(path)["w"].to(device)
        return (w * 2 + w).tolist()


def case_loop_over_a_loader_with_workers(device):
    """The body of a loop is fused while the loader's QueueFeederThread lives."""
    loader = DataLoader(list(real("cpu", 8, 3)), batch_size=2, num_workers=1, timeout=20)
    return [(batch.to(device) * 2 + 1).relu() - 3 for batch in loader]
