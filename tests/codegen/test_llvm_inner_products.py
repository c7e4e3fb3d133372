"""The CPU's matmul of a quantized weight, whose vectors span several loops."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from ruda_fusion import quantize
from ruda_fusion.codegen import BACKENDS
from ruda_fusion.codegen.llvm import toolchain
from tests.codegen.test_llvm import HASWELL, NEOVERSE, ZEN4, sources  # noqa: F401
from tests.compare import check_against_eager
from tests.lowering.test_packed_matmul import check

pytestmark = [
    pytest.mark.usefixtures("fresh_plans"),
    pytest.mark.parametrize("backend", ["llvm"], indirect=True),
]
SLOW = pytest.mark.exhaustive


@pytest.fixture
def in_vectors(sources):  # noqa: F811
    """A function that returns the sources so far that have such a sum."""
    return lambda: [source for source in sources if "llvm.vector.reduce.fadd" in source.text]


@pytest.mark.parametrize(
    ("kind", "block", "rows", "dtype"),
    [
        ("int4", 32, 1, torch.float32),
        ("int4", 8, 7, torch.bfloat16),
        ("int8", 192, 32, torch.float32),
        pytest.param("int8", 4, 2, torch.float32, marks=SLOW),
        pytest.param("int2", 48, 3, torch.float16, marks=SLOW),
        pytest.param("fp4_e2m1", 16, 5, torch.bfloat16, marks=SLOW),
        pytest.param("fp8_e4m3", None, 9, torch.float32, marks=SLOW),
        pytest.param("fp8_e5m2", 64, 4, torch.bfloat16, marks=SLOW),
    ],
)
def test_rows_that_fill_no_whole_tile(kind, block, rows, dtype, backend, in_vectors):
    q = quantize(torch.randn(71, 192).to(dtype), kind, block)
    stats = check(backend, F.linear, torch.randn(rows, 192).to(dtype), q)
    assert (stats.kernels, stats.library_ops, len(in_vectors())) == (1, 0, 1)


def test_sizes_that_change(backend, in_vectors):
    for rows, columns, depth in [(2, 64, 256), (3, 73, 384), (7, 80, 640), (1, 65, 128)]:
        q = quantize(torch.randn(columns, depth), "int4", 32)
        assert check(backend, F.linear, torch.randn(rows, depth), q).library_ops == 0
    assert len(in_vectors()) > 1


def test_two_layers_and_a_norm_of_their_result(backend, in_vectors):
    x, (gate, up) = torch.randn(2, 3, 64), (quantize(w, "int4", 32) for w in torch.randn(2, 40, 64))

    def program():
        y = F.silu(F.linear(x, gate.dequantize())) * F.linear(x, up.dequantize())
        return F.rms_norm(y, [40]), y.softmax(-1)

    assert check_against_eager(program, backend, tolerance=1e-4).library_ops == 0
    assert in_vectors()


def test_what_has_no_vector_form_is_computed_lane_by_lane(backend, in_vectors):
    x, codes = torch.randn(3, 32).sign(), torch.randint(-99, 99, (9, 32), dtype=torch.int8)
    stats = check_against_eager(lambda: F.linear(x, (codes // 7).float()), backend, tolerance=0)
    assert (stats.library_ops, len(in_vectors())) == (0, 1)


@pytest.mark.parametrize(
    ("machine", "lanes", "fma"),
    [
        (HASWELL, 8, r"vfmadd\d+ps.*ymm"),
        pytest.param(ZEN4, 16, r"vfmadd\d+ps.*zmm", marks=SLOW),
        (NEOVERSE, 4, r"fmla\s+v\d+\.4s"),
    ],
    ids=["haswell", "zen4", "neoverse"],
)
def test_each_machine_gets_its_own_vectors(backend, machine, lanes, fma, in_vectors, monkeypatch):
    monkeypatch.setattr(toolchain, "vector_bytes", lambda: 4 * lanes)
    target = replace(BACKENDS[backend].target, vector_lanes=lanes)
    monkeypatch.setattr(BACKENDS[backend], "target", target)
    check(backend, F.linear, torch.randn(5, 64), quantize(torch.randn(13, 64), "int4", 32))
    (source,) = in_vectors()
    assert re.search(fma, toolchain.assembly(machine, source))
