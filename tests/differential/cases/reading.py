"""Programs that reach a tensor's memory directly, or from numpy, a thread or a process."""

import ctypes
import io
import queue
import threading

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.differential.cases.common import real

# Reading a tensor's memory directly


def case_tolist_of_computed_and_mutated(device):
    """tolist() sees a new result, an in-place update, and an update made through a view."""
    x = real(device, 2, 3)
    computed = (x * 2 + 1).tolist()
    x.add_(10)
    mutated = x.tolist()
    row = x[1]
    x[:, 0].neg_()
    return computed, mutated, row.tolist()


def case_numpy_conversions(device):
    """numpy(), np.asarray and numpy functions see current values at the time of the call."""
    x = real(device, 2, 3)
    a = (x + 1).cpu().numpy().tolist()
    b = np.asarray((x * 3).cpu()).tolist()
    c = np.array([(x - 1).cpu(), (x - 2).cpu()]).tolist()
    d = (x * x).t().numpy(force=True).tolist()
    x.mul_(5)
    return a, b, c, d, float(np.median(x.cpu()))


def case_repr_and_format(device):
    """repr, str, print and f-strings show the values and the grad_fn."""
    x = real(device, 4)
    w = real(device, 4).requires_grad_()
    out = io.StringIO()
    print(x - 3, file=out)
    texts = [repr(x * 2), str(w * x), f"{x + 1}", f"{(x * x).sum():.2f}"]
    texts.append("%d" % x.amax())  # noqa: UP031 - this way of reading is under test
    x.zero_()
    return out.getvalue(), texts, repr([x])


def case_data_ptr_read_through_ctypes(device):
    """The memory at data_ptr() holds the values, and an in-place op keeps the address."""
    t = (real(device, 4) * 2 + 1).cpu()
    address = t.data_ptr()
    first = list((ctypes.c_float * 4).from_address(address))
    t.add_(100)
    second = list((ctypes.c_float * 4).from_address(t.data_ptr()))
    return first, second, t.data_ptr() == address, t[1:].data_ptr() - address


def case_constructors_from_lists_of_tensors(device):
    """Tensor constructors read computed 0-dim tensors given in a Python list."""
    x = real(device, 5)
    n = real(device, 5, dtype=torch.int64)
    return (
        torch.tensor([x.sum(), x[0] * 2]),
        torch.Tensor([x[1] + 1]),
        torch.LongTensor([n.sum(), n[0] - 20]),
        torch.as_tensor([[x[2] * 3], [x[3] * 4]]),
        x.new_tensor([x.amax(), 0.5]),
    )


def case_save_and_load(device):
    """torch.save writes the values of that moment, and views still share storage once loaded."""
    y = real(device, 3, 4) * 2
    y[0].add_(100)
    file = io.BytesIO()
    torch.save({"whole": y, "column": y[:, 1]}, file)
    y.zero_()
    file.seek(0)
    loaded = torch.load(file)
    loaded["column"].neg_()
    return loaded, y


def case_dlpack_export(device):
    """A computed tensor exported by DLPack carries its values and stays shared."""
    x = real(device, 4)
    as_numpy = np.from_dlpack((x + 1).cpu()).tolist()
    y = x * 2
    twin = torch.from_dlpack(torch.utils.dlpack.to_dlpack(y))
    before = twin + 0
    y.add_(10)
    after = twin + 0
    twin.mul_(3)
    return as_numpy, before, after, y + 0


def case_computed_tensors_as_sizes_and_indices(device):
    """Computed tensors work as split points, sizes, slice bounds and repeat counts."""
    x = real(device, 12)
    cuts = torch.randperm(3).sort().values
    return (
        torch.tensor_split(x * 2, cuts * 3 + 2),
        torch.tensor_split(x, cuts.sum() + 1),
        x[: cuts[2] * 2] + 1,
        torch.zeros(cuts[1] + 2, device=device),
        x[:3].repeat_interleave((cuts + 1).to(device)),
    )


def case_generator_state_from_a_copy(device):
    """A generator restored from a cloned state tensor repeats its stream."""
    generator = torch.Generator(device).manual_seed(5)
    state = generator.get_state().clone()
    first = torch.rand(4, device=device, generator=generator) * 2
    generator.set_state(state)
    second = torch.rand(4, device=device, generator=generator) * 2
    return first, second, torch.equal(first, second)


def case_tolist_inside_backward_hook(device):
    """A backward hook reads the incoming gradient and values that it computes itself."""
    w = real(device, 4).requires_grad_()
    seen = []

    def hook(grad):
        seen.append(grad.tolist())
        seen.append((grad * 2 + 1).tolist())
        return grad.clamp(max=30)

    hidden = w * 3
    hidden.register_hook(hook)
    (hidden * hidden).sum().backward()
    return seen, w.grad


# Memory shared with numpy


def case_numpy_writes_between_ops(device):
    """An op on a from_numpy tensor uses the values that the array held when it was called."""
    array = np.arange(4, dtype=np.float32)
    t = torch.from_numpy(array)
    first = t * 2
    array[:] = 100
    second = t * 2
    array += 1
    total = t.sum()
    array[:] = -1
    return first.to(device), second.to(device), total.to(device)


def case_numpy_view_taken_earlier(device):
    """An array from an earlier numpy() call and its tensor see each other's writes at once."""
    t = real("cpu", 4)
    array = t.numpy()
    t.add_(10)
    seen = [array.tolist()]
    t[1:3] = 0
    seen.append(array.tolist())
    doubled = t * 2
    array[0] = -7
    return seen, doubled.to(device), t


# Threads and worker processes


def case_computed_tensor_as_thread_argument(device):
    """A new thread sees computed and just-mutated tensors passed as its arguments."""
    x, z = real(device, 4), real(device, 4)
    y = x * 2 + 1
    z.sub_(20)
    results = []

    def work(a, b):
        results.extend([(a + b).sum().item(), a.tolist(), b * 2])

    thread = threading.Thread(target=work, args=(y, z))
    thread.start()
    thread.join(10)
    return results


def case_queue_to_running_worker(device):
    """A worker that is already running sees each tensor that is put on its queue."""
    inbox, outbox = queue.Queue(), queue.Queue()

    def work():
        while (item := inbox.get(timeout=10)) is not None:
            outbox.put((item + 1).tolist())

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    x = real(device, 4)
    results = []
    try:
        for step in range(3):
            inbox.put(x * (step + 2))
            results.append(outbox.get(timeout=10))
    finally:
        inbox.put(None)
        thread.join(10)
    return results


def case_dataloader_with_one_worker(device):
    """A worker process serves batches from a dataset that was just computed and mutated."""
    features = real("cpu", 6, 3) * 2 - 1
    labels = real("cpu", 6, dtype=torch.int64)
    labels.remainder_(3)
    loader = DataLoader(TensorDataset(features, labels), batch_size=4, num_workers=1, timeout=20)
    return [(a.to(device) + 1, b.to(device)) for a, b in loader]
