"""Memory that another library can see is never stale, whenever it was handed out."""

import copy
import ctypes
import signal

import numpy as np
import pytest
import torch

import ruda_fusion as rf
from tests.compare import check_against_eager, compare

# Each gives a function that returns an array on the memory of `x`.
EXPORTS = """
import ctypes, numpy as np, torch
from torch.utils.dlpack import to_dlpack
to_numpy = torch.Tensor.numpy
get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
capsule = torch.Tensor.__dlpack_c_exchange_api__
table = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")

def through_the_table(x, entry):
    function = ctypes.c_void_p.from_address(table + 8 * entry).value
    out = (ctypes.c_void_p * 8)()
    assert not ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(function)(x, out)
    data = ctypes.c_void_p.from_address(out[0] + 32).value if entry == 3 else out[0]
    return np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(data))

def of_a_slice(x):
    return torch.empty(0).set_(x.untyped_storage()[:16]).numpy()

exports = {
    "numpy": to_numpy,
    "__dlpack__": np.from_dlpack,
    "to_dlpack": lambda x: torch.from_dlpack(to_dlpack(x)).numpy(),
    "by keyword": lambda x: torch.from_dlpack(to_dlpack(data=x)).numpy(),
    "managed tensor": lambda x: through_the_table(x, 3),
    "view": lambda x: through_the_table(x, 5),
    "slice of a storage": of_a_slice,
}
"""


def test_exports_before_the_engine_between_contexts_and_inside_one(python):
    """Every function was looked up before the import."""
    code = """
import ruda_fusion

def check(name, x, array):
    x.mul_(2)
    seen, y = float(array[0]), x + 1
    array[:] = 0
    assert (seen, y[0].item()) == (2, 3), name

fuse = lambda: ruda_fusion.fuse(backend="llvm")
for turn in range(2):
    tensors = {name: torch.ones(64) for name in exports}
    arrays = {name: exports[name](x) for name, x in tensors.items()}
    with fuse() as context:
        for name, export in exports.items():
            check(name, tensors[name], arrays[name])
            check(name, pending := torch.zeros(64) + 1, export(pending))
print(context.stats.fused_ops)
"""
    assert int(python(EXPORTS + code)) == 6 * 7


def test_the_import_comes_before_torchs(python):
    code = """
        import sys, ruda_fusion
        assert "torch" not in sys.modules
        import numpy, torch
        array = numpy.from_dlpack(x := torch.ones(4))
        with ruda_fusion.fuse(backend="llvm"):
            x.mul_(2)
            print(array[0])
    """
    assert python(code) == "2.0"


@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.from_dlpack])
def test_a_loan_ends_with_its_last_array(export):
    def kernels():
        with rf.fuse(backend="llvm") as context:
            x.mul_(2).add_(1).neg_()
        return context.stats.kernels

    x = torch.ones(8)
    first, second = export(x), export(x[2:])[1:]
    assert kernels() == 3
    del first
    assert kernels() == 3
    del second
    assert kernels() == 1


def address_in_struct(array):
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = array.__array_struct__
    struct = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return ctypes.c_void_p.from_address(struct + 40).value


ADDRESSES = {
    "ctypes": lambda array: array.ctypes.data,
    "interface": lambda array: array.__array_interface__["data"][0],
    "struct": address_in_struct,
    "of a view": lambda array: array[:2][:1].ctypes.data,
    "of a buffer": lambda array: np.frombuffer(array.data, np.float32).ctypes.data,
}


@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.from_dlpack])
@pytest.mark.parametrize("address", ADDRESSES)
def test_an_address_outlives_its_array_until_the_context_ends(address, export):
    def fn():
        element = ctypes.c_float.from_address(ADDRESSES[address](export(x.fill_(1))))
        y = x.mul_(2) + 1
        seen, element.value = element.value, 0
        return seen, y

    x = torch.ones(8)
    check_against_eager(fn, "llvm")
    with rf.fuse(backend="llvm") as context:
        export(x).sum()
        ADDRESSES[address](np.ones(8, np.float32)[1:])
        x.mul_(2).add_(1).neg_()
    assert context.stats.kernels == 1


def test_an_export_that_copies_gets_the_values():
    check_against_eager(lambda: np.from_dlpack(torch.arange(8.0) * 2, copy=True), "llvm")


def test_a_storage_that_was_asked_for_before_the_context():
    x = torch.ones(4)
    storage = x.untyped_storage()
    with rf.fuse(backend="llvm") as context:
        y = x.mul_(2) + 1
        element = ctypes.c_float.from_address(storage.data_ptr())
        seen, element.value = element.value, 0
        assert not storage.is_shared()
    assert (seen, y[0].item(), context.stats.fused_ops) == (2, 3, 2)


STORAGE_USES = {
    "clone": lambda storage: storage.clone().tolist(),
    "copy": lambda storage: copy.copy(storage).tolist(),
    "deepcopy": lambda storage: copy.deepcopy(storage).tolist(),
    "fill_": lambda storage: storage.fill_(1).tolist(),
    "copy_ to": lambda storage: storage.copy_(torch.arange(4.0).untyped_storage()).tolist(),
    "copy_ from": lambda storage: torch.UntypedStorage(16).copy_(storage).tolist(),
    "filename": lambda storage: storage.filename,
}


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("use", STORAGE_USES)
def test_a_storage_with_pending_ops(use, dry_run):
    def fn(x, storage):
        y = x.mul_(3) + 1
        return STORAGE_USES[use](storage), x.tolist(), y.tolist()

    x, other = torch.ones(4), torch.ones(4)
    storage = x.untyped_storage()
    with rf.fuse(backend="llvm", dry_run=dry_run):
        got = fn(x, storage)
    assert got == fn(other, other.untyped_storage())
    compare(x, torch.ones(4) if dry_run else other)


def test_a_barrier_leaves_a_function_in_tables_that_have_it(python):
    code = """
        import torch, ruda_fusion
        table = {torch.tensor_split: 1, torch.Tensor.tolist: 2}
        with ruda_fusion.fuse():
            print(table[torch.tensor_split], table[torch.Tensor.tolist])
    """
    assert python(code) == "1 2"


def test_a_finalizer_reads_a_tensor_on_a_first_run(python, tmp_path):
    code = """
        import gc, torch, ruda_fusion
        seen = set()
        class Meter:
            def __del__(self):
                seen.add(self.total.sum().item())
        with ruda_fusion.fuse():
            for _ in range(2000):
                meter = Meter()
                meter.parent, meter.total = meter, torch.ones(64, 512) * 2
            del meter
            gc.collect()
        print(seen)
    """
    assert python(code, RUDA_FUSION_CACHE=tmp_path) == "{65536.0}"


def test_a_signal_handler_reads_and_writes_tensors(fresh_plans):
    x, ticks, seen = torch.zeros(64), torch.zeros(64), []

    def tick(*_):
        seen.append(len(set(x.tolist())))
        ticks.add_(1)
        signal.setitimer(signal.ITIMER_REAL, 0.001 * (len(seen) < 200))

    before, steps = signal.signal(signal.SIGALRM, tick), 0
    try:
        with rf.fuse(backend="numpy") as context:
            tick()
            while signal.getitimer(signal.ITIMER_REAL)[0] or len(seen) < 200:
                x.mul_(1).add_(1)
                steps += 1
    finally:
        signal.signal(signal.SIGALRM, before)
    compare((x, ticks), (torch.full([64], float(steps)), torch.full([64], 200.0)))
    assert seen == [1] * 200 and context.stats.fused_ops >= 2 * steps


@pytest.mark.gpu
@pytest.mark.parametrize("early", [False, True])
def test_the_cuda_array_interface(early):
    class Described:
        def __init__(self, tensor):
            self.__cuda_array_interface__ = tensor.__cuda_array_interface__

    x = torch.ones(64, device="cuda")
    described = Described(x) if early else None
    with rf.fuse() as context:
        other = torch.as_tensor(described or Described(x.mul_(1)), device="cuda")
        x.mul_(2)
        seen, y = other[0].item(), x + 1
        other.zero_()
    assert (seen, y[0].item()) == (2, 3) and context.stats.fused_ops


def test_a_loaded_tensor_fuses_until_it_is_lent(tmp_path):
    """An optimizer that resumes from a checkpoint keeps the very tensors that were loaded."""
    torch.save(torch.ones(8), tmp_path / "state.pt")

    def update():
        return torch.load(tmp_path / "state.pt").mul_(2).add_(1).neg_()

    def update_while_lent():
        array = (x := torch.load(tmp_path / "state.pt")).numpy()
        x.mul_(2)
        return array.copy()

    assert check_against_eager(update, "llvm").kernels == 1
    check_against_eager(update_while_lent, "llvm")
