"""C++ extensions, which reach memory past the dispatcher."""

import importlib.util
import os
import shlex
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch

import ruda_fusion as rf
from tests.compare import check_against_eager, compare

# They compile an extension, which takes long.
pytestmark = pytest.mark.exhaustive

EXTENSION = """
#include <ATen/core/Tensor.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <thread>

static double first(const at::Tensor& tensor) { return *tensor.const_data_ptr<float>(); }

// 1 once the kernel has begun, and 2 to let it go on.
static std::atomic<int> stage;

static double doubled_later(const at::Tensor& tensor) {
  for (stage = 1; stage != 2;) std::this_thread::yield();
  return first(tensor.mul(2));
}

TORCH_LIBRARY(peek, library) {
  library.def("doubled_later(Tensor tensor) -> float");
  library.impl("doubled_later", c10::DispatchKey::CPU, doubled_later);
  library.def("kernel(Tensor tensor) -> float");
  library.impl("kernel", c10::DispatchKey::CPU, first);
  library.def("composite", first);
}

PYBIND11_MODULE(peek, module) {
  module.def("plain", first);
  module.def("overwrite", [](const at::Tensor& tensor) { *tensor.mutable_data_ptr<float>() = 7; });
  module.def_submodule("inner").def("filled", [](const at::Tensor& tensor) {
    at::Tensor made = tensor.new_zeros({2});
    return *made.mutable_data_ptr<float>() = first(tensor.mul(2)), made;
  });
  struct Reader {};
  pybind11::class_<Reader>(module, "Reader")
      .def(pybind11::init())
      .def("read", [](Reader&, const at::Tensor& tensor) { return first(tensor); });
  module.attr("unseen") = pybind11::make_tuple(pybind11::cpp_function(first));
  module.def("has_begun", [] { return stage == 1; });
  module.def("go_on", [] { stage = 2; });
}
"""


def fuse():
    return rf.fuse(backend="llvm")


@pytest.fixture
def x():
    return torch.randn(8, 16)


@pytest.fixture(scope="session")
def extension(tmp_path_factory):
    """Its readers by name, what its kernel read in the context that loaded it, and itself."""
    source = tmp_path_factory.mktemp("extension") / "peek.cpp"
    source.write_text(EXTENSION)
    library, root = source.with_suffix(".so"), Path(torch.__file__).parent
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-fPIC", "-shared", "-w", source, "-o", library),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{root / 'include'}", f"-I{sysconfig.get_path('include')}", f"-L{root / 'lib'}"),
        *("-ltorch_python", "-ltorch_cpu", "-lc10"),
    ]
    subprocess.run(command, check=True)
    with fuse() as context:
        pending = torch.ones(4) * 3
        spec = importlib.util.spec_from_file_location("peek", library)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        at_loading = torch.ops.peek.kernel(pending)
    readers = {name: getattr(torch.ops.peek, name) for name in ("kernel", "composite")}
    return (
        readers | {"plain": module.plain, "method": module.Reader().read},
        (at_loading, context.stats.fused_ops),
        module,
    )


STALE = {"pending": lambda x: x * 2, "write pending": lambda x: x.mul_(2)}


def test_an_op_loaded_inside_a_context_reads_right_values(extension):
    assert extension[1] == (3.0, 2)


@pytest.mark.parametrize("state", STALE)
@pytest.mark.parametrize("reader", ["plain", "method", "composite", "kernel"])
def test_an_extension_gets_right_values(extension, x, reader, state):
    want = x[0, 0].item() * 2
    with fuse() as context:
        assert extension[0][reader](STALE[state](x)) == want
    assert context.stats.fused_ops == 1


def test_an_extension_may_overwrite_an_operand_and_fill_its_own_results(extension, x):
    def fn():
        own = x.clone()
        rf.sync()
        before = own * 2
        extension[2].overwrite(own)
        return before, own + 1, extension[2].inner.filled(own) + 1

    check_against_eager(fn, "llvm")


def test_a_dry_run_keeps_an_extension_from_older_tensors(extension, x):
    before = x.clone()
    with rf.fuse(backend="llvm", dry_run=True):
        extension[2].overwrite(x)
        assert x[0, 0].item() == 7
    compare(x, before, 0)


def test_a_function_that_has_no_name_gets_a_clear_error_until_sync(extension, x):
    (read,) = extension[2].unseen
    with fuse():
        pending = x * 2
        with pytest.raises(RuntimeError, match=r"ruda_fusion\.sync\(\)"):
            read(pending)
        rf.sync(pending)
        assert read(pending) == x[0, 0].item() * 2


@pytest.mark.parametrize(
    "then",
    [
        "pass",
        "os.remove(path)",
        "torch.ops.load_library(path)",
        "sys.modules['peek'] = peek; gc.freeze()",
    ],
)
def test_an_extension_that_was_loaded_before_the_engine(extension, python, tmp_path, then):
    code = f"""
        import gc, importlib.util, os, shutil, sys, torch
        path = shutil.copy({extension[2].__file__!r}, {str(tmp_path)!r})
        spec = importlib.util.spec_from_file_location("peek", path)
        spec.loader.exec_module(peek := importlib.util.module_from_spec(spec))
        read = peek.plain
        {then}
        import ruda_fusion
        with ruda_fusion.fuse(backend="llvm"):
            print(read(torch.ones(3) * 2))
    """
    assert python(code) == "2.0"


def test_enable_spares_a_thread_until_its_kernel_is_over(extension, x):
    def work():
        return torch.ops.peek.doubled_later(x), x * 3

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        while not extension[2].has_begun():
            assert not wait([future], timeout=0.01).done
        context = rf.enable(backend="llvm")
        try:
            extension[2].go_on()
            got = future.result(timeout=60)
        finally:
            rf.disable()
    compare(got, (x[0, 0].item() * 2, x * 3))
    assert context.stats.fused_ops == 1
