"""A matmul that unpacks its weight itself, on the matrix units or as a plain reduction."""

import pytest
import torch
import torch.nn.functional as F

import ruda_fusion
from ruda_fusion import quantize
from ruda_fusion.cli.bench.timing import peak_bytes
from ruda_fusion.quantization.kinds import KINDS
from tests import backends
from tests.compare import check_against_eager

# Each of these takes Triton's interpreter several seconds.
SLOW = pytest.mark.exhaustive
GPU = pytest.param("triton", marks=pytest.mark.gpu)
everywhere = pytest.mark.parametrize(
    "backend", ["numpy", "llvm", "interpreter", GPU], indirect=True
)
in_triton = pytest.mark.parametrize("backend", ["interpreter", GPU], indirect=True)
pytestmark = pytest.mark.usefixtures("fresh_plans")


@pytest.fixture
def random(device):
    return lambda *shape, dtype=torch.bfloat16: torch.randn(*shape, device=device).to(dtype)


def check(backend, product, x, q):
    """A sum may only round the other way: it is held against float64 on eager's weight."""
    with ruda_fusion.fuse(backend=backend) as context:
        got = product(x, q.dequantize())
    weight = q.dequantize()
    want, eager = product(x.double(), weight.double()), product(x, weight)
    assert (got.dtype, got.stride()) == (eager.dtype, eager.stride())
    noise = 1e-6 * product(x.double().abs(), weight.double().abs())
    assert ((got - want).abs() <= torch.finfo(x.dtype).eps / 2 * want.abs() + noise).all()
    return context.stats


@everywhere
@pytest.mark.parametrize("kind", KINDS)
def test_one_row_is_one_kernel(kind, backend, random):
    stats = check(backend, F.linear, random(1, 384), quantize(random(37, 384), kind, 64))
    assert (stats.kernels, stats.library_ops, stats.eager_ops) == (1, 0, 0)


@in_triton
@pytest.mark.parametrize(
    ("kind", "block", "rows", "dtype"),
    [
        ("int4", 128, 2, torch.bfloat16),
        pytest.param("int4", 32, 17, torch.float16, marks=SLOW),
        pytest.param("int4", None, 130, torch.bfloat16, marks=SLOW),
        ("int8", 64, 64, torch.bfloat16),
        pytest.param("int2", 32, 5, torch.float16, marks=SLOW),
        ("fp8_e4m3", None, 16, torch.bfloat16),
        pytest.param("fp4_e2m1", 16, 3, torch.bfloat16, marks=SLOW),
    ],
)
def test_several_rows_take_the_matrix_units(kind, block, rows, dtype, backend, random, document):
    q = quantize(random(200, 1024, dtype=dtype), kind, block)
    stats = check(backend, F.linear, random(rows, 1024, dtype=dtype), q)
    assert (stats.library_ops, stats.eager_ops) == (0, 0)
    assert stats.kernels <= 2


FORMS = {
    "the weight first": lambda x, w: w @ x.T,
    "a vector": lambda x, w: w @ x[0],
    "blocks along the columns": lambda x, w: x @ w,
    "rows that lie apart": lambda x, w: F.linear(x.T.contiguous().T, w),
    "a slice": lambda x, w: F.linear(x[1:, 32:96], w[3:, 64:]),
    "one row for all": lambda x, w: F.linear(x[:1].expand(3, -1), w),
    "a batch": lambda x, w: F.linear(x.view(2, 2, -1), w),
}


@pytest.mark.parametrize(
    "backend", ["llvm", pytest.param("interpreter", marks=SLOW), GPU], indirect=True
)
@pytest.mark.parametrize("form", FORMS)
def test_other_forms(form, backend, random):
    stats = check(backend, FORMS[form], random(4, 128), quantize(random(128, 128), "int4", 32))
    assert stats.eager_ops == 0
    assert stats.library_ops == 0 or form == "one row for all"


@in_triton
@pytest.mark.parametrize("rows", [pytest.param(1, marks=SLOW), 8])
def test_two_layers_and_their_epilogue_are_one_kernel(rows, backend, random):
    x, bias = random(rows, 128) / 8, random(96)
    gate, up = (quantize(random(96, 128), "int4", 64) for _ in range(2))

    def swiglu():
        return F.silu(F.linear(x, gate.dequantize(), bias)) * F.linear(x, up.dequantize())

    stats = check_against_eager(swiglu, backend)
    assert (stats.kernels, stats.library_ops) == (1, 0)


@in_triton
def test_two_layers_of_many_rows_fit_a_small_gpu(backend, random, monkeypatch):
    def compile_for_ada(source, _):
        binary = compile_for_cuda(source, 89)
        assert binary.shared_bytes <= 99 * 1024
        return binary

    compile_for_cuda = backends.compile_for_cuda
    monkeypatch.setattr(backends, "compile_for_cuda", compile_for_ada)
    x = random(80, 256).sign()
    gate, up = (quantize(random(96, 256).sign() * 7, "int4", 128) for _ in range(2))
    stats = check_against_eager(
        lambda: F.linear(x, gate.dequantize()) - F.linear(x, up.dequantize()), backend, tolerance=0
    )
    assert (stats.kernels, stats.library_ops) == (1, 0)


@in_triton
def test_a_norm_of_the_result_is_a_kernel_of_its_own(backend, random):
    x, q = random(8, 128), quantize(random(96, 128), "int8", 64)
    stats = check_against_eager(lambda: F.linear(x * 2, q.dequantize()).amax(-1), backend)
    assert (stats.kernels, stats.library_ops) == (3, 0)


@in_triton
def test_sizes_that_change(backend, random):
    for rows, columns, depth in [(2, 64, 256), (3, 72, 384), (7, 80, 640), (40, 65, 128)]:
        q = quantize(random(columns, depth), "int4", 128)
        assert check(backend, F.linear, random(rows, depth), q).library_ops == 0


@pytest.mark.parametrize(
    ("rows", "depth", "held"), [(300, 64, False), (8, 20, False), (24, 64, True)], ids=str
)
def test_the_library_takes_the_rest(rows, depth, held, backend, random):
    x, q = random(rows, depth), quantize(random(320, depth), "int8")

    def program():
        weight = q.dequantize()
        return F.linear(x, weight), weight if held else None

    stats = check_against_eager(program, backend)
    assert (stats.kernels, stats.library_ops) == (1, 1)


@in_triton
def test_an_odd_number_of_blocks_of_one_word(backend, random):
    check(backend, F.linear, random(3, 48), quantize(random(16, 48), "int2", 16))


@in_triton
def test_ten_values_in_a_word(backend, device, random):
    x, words = random(3, 120).sign(), torch.randint(2**30, (16, 12), device=device).int()

    def program():
        shifts = torch.arange(10, dtype=torch.int32, device=device) * 3
        return F.linear(x, (words[..., None] >> shifts & 7).flatten(1).bfloat16())

    check_against_eager(program, backend, tolerance=0)


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
def test_unpacked_weights_do_not_pile_up_before_the_library(backend, device):
    x, experts = torch.randn(8, 256), [quantize(torch.randn(256, 256), "int8") for _ in range(12)]

    def program():
        return [F.linear(x, q.dequantize()) for q in experts]

    assert check_against_eager(program, backend).library_ops == 12
    fused = ruda_fusion.fuse(backend=backend)(program)
    assert peak_bytes(fused, device) <= 3 * peak_bytes(program, device)


def test_an_outer_product_is_no_packed_weight(backend, random):
    x, rows = random(256, dtype=torch.float32).round(), random(2, 256, dtype=torch.float32).sign()
    stats = check_against_eager(lambda: rows @ (x[:, None] * x + 1), backend, tolerance=0)
    assert (stats.kernels, stats.library_ops) == (1, 1)


def test_writes_to_its_operands_wait_for_it(backend, random):
    x, q = random(1, 64).sign(), quantize(random(8, 64), "int8")

    def program():
        own, values = x.clone(), q.values.clone()
        ruda_fusion.sync()
        first = F.linear(own, values.bfloat16())
        own += 1
        weight = values.bfloat16()
        values.zero_()
        second = F.linear(own, weight)
        del weight
        return first, second, own, values

    assert check_against_eager(program, backend, tolerance=0).eager_ops == 0


@in_triton
@pytest.mark.parametrize("layers", [1, pytest.param(2, marks=SLOW)])
def test_fast_numerics_with_a_pending_factor(layers, backend, random):
    x, q = random(4, 128).sign(), quantize(random(128, 128).sign() * 7, "int4", 32)

    def program():
        y = x
        for _ in range(layers):
            y = F.linear(y.sign() * 2, q.dequantize())
        return y

    assert check_against_eager(program, backend, tolerance=0, numerics="fast").library_ops == 0
