"""Calls whose results require grad replay, and so do their backward passes."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ruda_fusion
from ruda_fusion.cli.bench.timing import peak_bytes
from ruda_fusion.replay.autograd import backward, parts
from tests.compare import compare
from tests.replay.fuzz.training import check

GPU = pytest.param("triton", marks=pytest.mark.gpu)
LENGTHS = [9, 11, 14, 6, 17, 12, 20]


class Sequence(nn.Module):
    """Its loss depends on its logits, as that of a Hugging Face model does."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(10, 16), nn.LayerNorm(16)
        self.mix, self.unused = nn.Linear(16, 48), nn.Linear(16, 1)
        self.head = nn.Linear(16, 10, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.norm(self.embedding(ids))
        q, k, v = self.mix(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        x = x + F.dropout(F.gelu(mixed.flatten(2)), 0.25)
        logits = self.head(x)
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten()), logits, self.unused(x)


def classifier():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


def both(program, net, backend, tolerance=1e-4):
    """Run `program(net)` in a context and in eager, compare, and return the stats."""
    twin = copy.deepcopy(net)
    torch.manual_seed(0)
    with ruda_fusion.fuse(backend=backend) as context:
        got = program(net)
    torch.manual_seed(0)
    want = program(twin)
    states = ([own.state_dict(), [p.grad for p in own.parameters()]] for own in (net, twin))
    compare([got, next(states)], [want, next(states)], tolerance)
    return context.stats


def assert_both_passes_replay(stats, calls):
    """The forward pass is recorded in the second call, and the backward pass in the third."""
    assert (stats.recordings, stats.replays) == (2, 2 * calls - 5), stats


@pytest.mark.parametrize("lengths", [[8] * 5, LENGTHS], ids=["fixed", "changing"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_sequence_model(backend, device, lengths, dtype):
    def program(net):
        for length in lengths:
            net.zero_grad()
            with torch.autocast(device, dtype, enabled=bool(dtype)):
                loss, logits, _ = net(torch.randint(10, (2, length), device=device))
            logits.retain_grad()
            loss.backward()
        return loss, logits, logits.grad, str(loss).rpartition(" ")[2]

    stats = both(program, Sequence().to(device), backend, 0.05 if dtype else 1e-4)
    assert_both_passes_replay(stats, len(lengths))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("batches", [[4] * 5, LENGTHS], ids=["fixed", "changing"])
def test_a_convolutional_model_accumulates(backend, device, layout, batches):
    def program(net):
        for batch in batches:
            x = torch.randn(batch, 3, 8, 8, device=device).to(memory_format=layout)
            net(x).square().mean().backward()

    stats = both(program, classifier().to(device, memory_format=layout), backend, 1e-3)
    # The size of cuDNN's reserve for channels-last batch norm is not known, which pins the batch.
    if (device, layout, batches) != ("cuda", torch.channels_last, LENGTHS):
        assert_both_passes_replay(stats, len(batches))


@pytest.mark.parametrize("backend", ["llvm-small", GPU], indirect=True)
def test_cheap_saved_values_are_computed_again(backend, device):
    first, second = (torch.randn(256, 256, device=device, requires_grad=True) for _ in range(2))

    def fn(x):
        h = x @ first / 16
        return (0.5 * h * (1 + torch.tanh(0.8 * (h + 0.04 * h**3)))) @ second

    step, x = ruda_fusion.capture(fn, backend=backend), torch.randn(4096, 256, device=device) / 8
    for _ in range(5):
        got, want = (torch.autograd.grad(own(x).mean(), [first, second]) for own in (step, fn))
        compare(got, want, 1e-4)
    assert step.stats.replays == 5
    # The first product, the activation and the result.
    assert peak_bytes(lambda: step(x), device) < 3.1 * x.nbytes


def test_no_step_peaks_above_eager(backend, device, without_gc):
    """That includes the steps that record."""
    layers = (own for _ in range(12) for own in (nn.Linear(128, 128), nn.GELU(), nn.LayerNorm(128)))
    net, x = nn.Sequential(*layers).to(device), torch.randn(16, 256, 128, device=device)

    def steps(count):
        for _ in range(count):
            net(x).sum().backward()

    context = ruda_fusion.fuse(backend=backend)

    def fused():
        with context:
            steps(5)

    steps(1)
    assert peak_bytes(fused, device) < 1.1 * peak_bytes(lambda: steps(1), device)
    assert context.stats.replays == 5


def test_gradients_arrive_while_the_pass_goes_on(backend, device, monkeypatch):
    monkeypatch.setattr(parts, "MIN_PART_BYTES", 0)
    net = nn.Sequential(*(own for _ in range(8) for own in (nn.Linear(8, 8), nn.Tanh()))).to(device)
    step, kernels = ruda_fusion.capture(net, backend=backend), []
    for layer in net[::2]:
        layer.weight.register_post_accumulate_grad_hook(
            lambda _: kernels.append(step.stats.kernels)
        )
    for _ in range(5):
        kernels.clear()
        step(torch.randn(4, 8, device=device)).sum().backward()
    assert step.stats.replays == 5 and len(set(kernels)) >= 4


def warmed_up(fn, *args):
    step = ruda_fusion.capture(fn, backend="llvm")
    for _ in range(4):
        step(*args).sum().backward()
    assert step.stats.replays == 3
    return step


def test_eagers_errors():
    weight, x = torch.randn(3, 3, requires_grad=True), torch.randn(2, 3, requires_grad=True)
    step = warmed_up(lambda x: (x @ weight).tanh(), x)
    for change in (
        lambda y: y.mul_(2),
        lambda y: weight.detach().mul_(2),
        lambda y: x.detach().neg_(),
    ):
        change(y := step(x))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    (y := step(x).sum()).backward()
    with pytest.raises(RuntimeError, match="through the graph a second time"):
        y.backward()


def test_saved_tensors_are_freed_by_the_backward_pass(without_gc):
    weight = torch.randn(3, 3, requires_grad=True)
    step = warmed_up(lambda x: (x @ weight).tanh(), torch.randn(2, 3))
    for runs_backward in (True, False):
        x = torch.randn(2, 3)
        loss, storage = step(x).sum(), weakref.ref(x.untyped_storage())
        del x
        assert storage() is not None
        loss = loss.backward() or loss if runs_backward else None
        assert storage() is None


def test_a_recorded_call_keeps_no_input_alive(without_gc):
    net = nn.Linear(3, 3)
    step = ruda_fusion.capture(net, backend="llvm")
    for _ in range(3):
        step(x := torch.randn(2, 3))
        storage = weakref.ref(x.untyped_storage())
        del x
        assert storage() is None
    assert step.stats.replays == 1


def differentiated(fn, is_whole):
    """A function for eager's gradient, one for a replay's, and what has the latter's stats."""

    def gradient(x, scale, fn=fn):
        return torch.autograd.grad(fn(x), x, scale)

    step = ruda_fusion.capture(gradient if is_whole else fn, backend="llvm")
    return gradient, step if is_whole else functools.partial(gradient, fn=step), step


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("reduce", [torch.max, torch.min, torch.median, torch.nanmedian])
def test_an_infinite_gradient_reaches_only_the_chosen_elements(reduce, is_whole):
    eager, replayed, step = differentiated(reduce, is_whole)
    for length in [5] * 4 if is_whole else LENGTHS:
        given = torch.randn(length).round().requires_grad_(), torch.tensor(torch.inf)
        compare(replayed(*given), eager(*given))
    assert step.stats.replays >= (2 if is_whole else len(LENGTHS))


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_product_that_underflows_has_eagers_gradient(is_whole):
    eager, replayed, step = differentiated(torch.prod, is_whole)
    given = torch.tensor([1e-30, 1e-20, 3], requires_grad=True), torch.tensor(1e20)
    for _ in range(4):
        compare(replayed(*given), eager(*given))
    assert any("gradient of prod" in reason for reason in step.stats.reasons)


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("solve", [torch.linalg.eig, torch.linalg.eigh])
def test_a_loss_that_depends_on_the_phase_of_eigenvectors_raises(solve, is_whole):
    _, replayed, _ = differentiated(lambda x: solve(x)[1].imag.sum(), is_whole)
    x = torch.randn(3, 3, dtype=torch.complex64, requires_grad=True)
    for _ in range(4):
        with pytest.raises(RuntimeError, match="specified up to multiplication"):
            replayed(x, None)


def test_a_leaf_with_a_wider_type_for_its_gradient():
    weight, x = torch.randn(6, dtype=torch.bfloat16, requires_grad=True), torch.randn(5, 6)

    def fn(x):
        return (x * weight).sin() * weight

    step = warmed_up(fn, x)
    weight.grad, weight.grad_dtype = None, torch.float32
    for _ in range(4):
        compare(*(torch.autograd.grad(own(x).sum(), weight) for own in (step, fn)), 1e-5)
    assert any("grad_dtype" in reason for reason in step.stats.reasons)


def test_a_weight_may_get_other_memory_before_the_backward_pass():
    """As under FSDP, the weight is a view of a flat storage that is emptied in between."""
    flat, x = torch.randn(40), torch.randn(2, 4, requires_grad=True)
    weight = flat[20:36].view(4, 4).requires_grad_()
    step = warmed_up(lambda x: (x @ weight).tanh(), x)
    want, loss, values = (
        torch.autograd.grad((x @ weight).tanh().sum(), x),
        step(x).sum(),
        flat.clone(),
    )
    flat.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        loss.backward(retain_graph=True)
    _occupied = torch.zeros(40)
    flat.untyped_storage().resize_(values.nbytes)
    flat.data.copy_(values)
    compare(torch.autograd.grad(loss, x), want)


def test_a_model_that_is_differentiated_twice_goes_back_to_autograd(backend, device):
    def program(net):
        for _ in range(backward.MAX_MISSES + 4):
            x = torch.randn(5, 3, device=device, requires_grad=True)
            (y := net(x)).retain_grad()
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            slope.square().sum().backward()
            seen.append(y.grad)
        return seen[-backward.MAX_MISSES - 4 :]

    seen, net = [], nn.Sequential(nn.Linear(3, 8), nn.SiLU(), nn.Linear(8, 2), nn.Tanh())
    stats = both(program, net.to(device), backend)
    assert stats.replays and any("differentiated again" in reason for reason in stats.reasons)


def test_a_second_derivative_of_an_op_whose_first_result_has_none():
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)

    def fn(x):
        _, lower, upper = torch.linalg.lu(x)
        return lower, upper

    def second(own):
        lower, upper = own(x)
        (first,) = torch.autograd.grad(lower.sin().sum() + upper.cos().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    step = ruda_fusion.capture(fn, backend="llvm")
    for _ in range(4):
        compare(second(step), second(fn))
    assert step.stats.replays == 3


def test_a_backward_pass_in_inference_mode():
    x = torch.randn(3, requires_grad=True)
    step = warmed_up(lambda x: x.tanh() * x, x)
    losses = step(x).sum(), (x.tanh() * x).sum()
    with torch.inference_mode():
        compare(*(torch.autograd.grad(own, x) for own in losses))


def test_a_result_that_overlaps_itself_is_left_to_autograd():
    x = torch.randn(3, requires_grad=True)
    step = ruda_fusion.capture(lambda x: x.sin().expand(2, 3), backend="llvm")
    for _ in range(4):
        (y := step(x))[0].mul_(2)
        compare(torch.autograd.grad(y.sum(), x)[0], 4 * x.detach().cos())
    assert any("overlaps itself" in reason for reason in step.stats.reasons)


def test_a_transform_of_the_backward_pass():
    weight, x = torch.randn(3, 3), torch.randn(3, requires_grad=True)
    step = warmed_up(lambda x: (weight @ x).tanh(), x)

    def jacobian(y):
        return torch.vmap(lambda v: torch.autograd.grad(y, x, v)[0])(torch.eye(3))

    compare(jacobian(step(x)), jacobian((weight @ x).tanh()))


def test_what_is_learnt_dies_with_the_model(backend, device):
    net = classifier().to(device)
    optimizer = torch.optim.AdamW(net.parameters())
    with ruda_fusion.fuse(backend=backend) as context:
        for _ in range(5):
            net(torch.randn(4, 3, 8, 8, device=device)).sum().backward()
            optimizer.step()
    assert context.stats.replays == 5 + 3
    storage = weakref.ref(net[0].weight.untyped_storage())
    del net, optimizer
    gc.collect()
    assert storage() is None


def test_a_function_with_a_history_is_not_saved(tmp_path):
    weight = torch.randn(3, requires_grad=True)
    with pytest.raises(ValueError, match="requires grad"):
        warmed_up(lambda x: x * weight, torch.randn(3)).save(tmp_path / "graph")


def test_random_training_programs():
    assert sum(check(seed) > 10 for seed in range(16)) > 10


def test_an_in_place_op_whose_shadow_run_makes_no_node():
    """This program adds a bias in place, at changing sizes. torch 2.11 crashes on a dead node."""
    assert check(991_000_027, "llvm")


@pytest.mark.parametrize("backend", ["llvm-small", GPU], indirect=True)
@pytest.mark.parametrize("seed", range(2))
def test_random_training_programs_with_kernels(backend, device, seed):
    assert check(seed, backend, device)
