"""CUDA graphs for the parts of a plan whose sizes stay, and work on the CPU beside the GPU's."""

import functools
import itertools
import random
import types
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import ruda_fusion
from ruda_fusion.caching.lru import Lru
from ruda_fusion.devices import device_for
from ruda_fusion.engine.memory import as_bytes
from ruda_fusion.replay.cuda_graphs import graphs, memory, pieces, splitting
from ruda_fusion.replay.cuda_graphs.piecewise import Piecewise
from ruda_fusion.replay.execution.replayer import Replayer
from ruda_fusion.replay.execution.segments import cut
from ruda_fusion.replay.execution.traces import OpTable
from ruda_fusion.replay.recording import decoding
from tests.compare import compare
from tests.replay import CALLS, compiled_graph

WIDTH, HEADS, LAYERS = 64, 4, 3
on_a_gpu = pytest.mark.parametrize(
    "backend", [pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def library_attention(monkeypatch):
    """A short cache then goes to the library, as a long one does."""
    monkeypatch.setattr(decoding, "MAX_PRODUCTS", 0)


def decoder(randn):
    """A step of decoding with a growing cache, and the object that holds its weights."""
    model = types.SimpleNamespace(weights=randn(LAYERS, 5, WIDTH, WIDTH) / WIDTH**0.5)

    def split(x):
        return x.view(1, 1, HEADS, -1).transpose(1, 2)

    def step(x, cache):
        for at, (query, key, value, out, mix) in enumerate(model.weights):
            x = F.layer_norm(x, [WIDTH])
            asked = split(x @ query)
            cache[at] = torch.cat([cache[at], torch.stack([split(x @ key), split(x @ value)])], 3)
            attended = F.scaled_dot_product_attention(asked, *cache[at])
            x = x + attended.reshape(1, WIDTH) @ out
            x = x + (x @ mix).relu()
        return x

    return step, model


def decode(step, randn, count, between=lambda position: None):
    torch.manual_seed(1)
    cache = [randn(2, 1, HEADS, 5, WIDTH // HEADS) for _ in range(LAYERS)]
    return [(between(at), step(randn(1, WIDTH), cache), *cache) for at in range(count)]


@pytest.mark.usefixtures("library_attention")
def test_only_the_steps_at_the_cache_are_left_out_of_graphs(capture, randn, monkeypatch):
    monkeypatch.setattr(splitting, "MIN_STEPS", 1)  # A GPU fuses some pieces into fewer steps.
    step = capture(decoder(randn)[0])
    decode(step, randn, 3)
    (segment,) = (compiled := compiled_graph(step)).segments
    parts = splitting.Splitter(segment, {*segment.trace.inputs()}).with_a_kept_arena().pieces
    assert sum(piece.is_graph for piece in parts) == LAYERS + 1
    for piece in parts:
        assert all(map(segment.repeats, piece.steps)) or not piece.is_graph
    calls = [compiled.graph.calls[step.source_ops[-1]].name for step in parts[1].steps]
    assert "cat" in calls and any("attention" in name for name in calls)


class WorkspaceOnTheHost:
    """Its graphs run their steps on the very memory that they were captured with."""

    device = device_for(torch.device("cpu"))

    def take_turn(self):
        pass

    def arena(self, nbytes):
        return torch.UntypedStorage(nbytes)

    def capture_steps(self, runner, buffers, wanted, lane_count):
        def run(given):
            execution = runner.start(given)
            assert execution.run()
            return {buffer: execution.storage(buffer) for buffer in wanted}

        captured = list(buffers)
        for buffer, storage in (kept := run(captured)).items():
            buffers[buffer] = storage

        def launch(*_):
            for buffer, storage in run(captured).items():
                as_bytes(kept[buffer]).copy_(as_bytes(storage))

        return types.SimpleNamespace(raw_cuda_graph_exec=lambda: launch)


def test_pieces_keep_their_memory_and_are_dropped_when_a_weight_moves(monkeypatch):
    monkeypatch.setattr(pieces, "DeviceGraph", lambda launch, owner: launch)
    fn, model = decoder(torch.randn)
    step, first = ruda_fusion.capture(fn, backend="llvm"), model.weights
    decode(step, torch.randn, 3)
    inputs = step._manner._variants[0].recording.inputs
    staying = [slot for slot in inputs if compiled_graph(step).graph.sizes[slot] == first.nbytes]
    piecewise, in_pieces = Piecewise(staying, WorkspaceOnTheHost()), []
    compiled_graph(step).segments[0].has_graphs = True

    def run(replayer, storages):
        replayer.compiled.run(storages, piecewise.segments_of(replayer.compiled))
        in_pieces.append(piecewise.ran_graphs)

    def between(position):
        model.weights = first * 0.9 if position == 6 else model.weights if position else first

    monkeypatch.setattr(Replayer, "_run", run)
    step._manner._variants[0].replayers._recent = Lru(1)
    got, want = (decode(own, torch.randn, 12, between) for own in (step, fn))
    compare(got, want, tolerance=1e-4)
    # Every matmul reads the weights, so no run of steps is long enough once those have moved.
    assert in_pieces == [False] * 2 + [True] * 4 + [False] * 6


@pytest.mark.parametrize("seed", range(20))
def test_buffers_share_bytes_of_an_arena_only_at_different_times(seed):
    rng = random.Random(seed)
    lives = memory.lifetimes(rng.sample(range(at, at + 12), 3) for at in range(80))
    sizes = {buffer: rng.choice([0, 1, 512, rng.randrange(10**5)]) for buffer in lives}
    places = memory.pack(sizes, lives)
    for buffer, place in places.items():
        assert place.stop - place.start == sizes[buffer] and place.start % memory.ALIGNMENT == 0
    for a, b in itertools.combinations(places, 2):
        if set(lives[a]) & set(lives[b]):
            assert max(places[a].start, places[b].start) >= min(places[a].stop, places[b].stop)
    least = max(sum(sizes[own] for own in lives if at in lives[own]) for at in range(80))
    assert least <= max(own.stop for own in places.values()) < 1.5 * least


def pyramid(randn, side):
    """A few layers on a large image, and many on a small one, which look back at the large one."""
    weights = randn(61, 8, 12, 3, 3) / 8

    def fn(image):
        large = F.conv2d(image.sin(), weights[0, :, :8], padding=1).tanh()
        x = first = F.avg_pool2d(large, 8)
        for at, weight in enumerate(weights[1:]):
            wider = torch.cat([x, first[:, : at % 4]], 1)
            x = F.conv2d(wider, weight[:, : wider.shape[1]], padding=1).tanh() + x
            x = x * large[..., at % 8 :: 8, ::8].cos() if at % 24 == 23 else x
        return x.mean((2, 3))

    return fn, lambda: randn(2, 8, side, side)


@pytest.mark.parametrize(
    ("arenas", "in_graphs"), [("aaaaaa", "111111"), ("abcdeaeb", "11110101"), ("a!a", "101")]
)
def test_the_small_layers_of_a_large_call_become_graphs_for_each_address_of_their_arena(
    monkeypatch, arenas, in_graphs
):
    monkeypatch.setattr(pieces, "DeviceGraph", lambda launch, owner: launch)
    monkeypatch.setattr(memory, "MAX_HELD_BYTES", 2**16)
    monkeypatch.setattr("ruda_fusion.planning.buffers.LARGE_BYTES", 1024)
    fn, image = pyramid(torch.randn, 64)
    step = ruda_fusion.capture(fn, backend="llvm")
    for _ in range(3):
        step(image())
    compiled, recording = compiled_graph(step), step._manner._variants[0].recording
    staying = {*recording.inputs} - {*recording.interface.argument_slots}
    workspace, (segment,) = WorkspaceOnTheHost(), compiled.segments
    piecewise, segment.has_graphs, ran = Piecewise(staying, workspace), True, []
    lent, turns = {name: torch.UntypedStorage(2**16) for name in arenas}, iter(arenas)

    def lend(nbytes):
        if (name := next(turns)) == "!":
            raise torch.OutOfMemoryError
        return lent[name].fill_(255)

    def run(replayer, storages):
        replayer.compiled.run(storages, piecewise.segments_of(replayer.compiled))
        ran.append(str(int(piecewise.ran_graphs)))

    workspace.device = types.SimpleNamespace(allocate=lend)
    monkeypatch.setattr(Replayer, "_run", run)
    images = [image() for _ in range(2 + len(arenas))]
    compare([*map(step, images)], [*map(fn, images)], tolerance=1e-4)
    assert "".join(ran) == "00" + in_graphs

    pinned = {own for own in segment.trace.inputs() if segment.slots[own] in staying}
    splitter = splitting.Splitter(segment, pinned)
    split = splitter.with_a_borrowed_arena(2**16)
    assert split.kept and sum(own.is_graph for own in split.pieces) == 2
    places = split.borrowed
    assert memory.arena_bytes(places) < 2**16 < sum(own.stop - own.start for own in places.values())
    assert splitter.with_a_borrowed_arena(4096) is None


def held_bytes():
    """What tensors and CUDA graphs take from the rest of the program."""
    sizes = {False: "allocated_size", True: "total_size"}
    return sum(own[sizes[any(own["segment_pool_id"])]] for own in torch.cuda.memory_snapshot())


@pytest.mark.gpu
def test_a_large_call_runs_in_pieces_that_hold_little_memory():
    randn = functools.partial(torch.randn, device="cuda")
    fn, image = pyramid(randn, 1024)
    images, context = [image() for _ in range(8)], ruda_fusion.fuse()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        want, step = [*map(fn, images)], context(fn)
        before = held_bytes()
        compare([*map(step, images)], want, tolerance=1e-4)
    assert context.stats.cuda_graphs >= 2
    assert held_bytes() - before <= memory.MAX_HELD_BYTES


@on_a_gpu
def test_decoding_runs_in_pieces_and_keeps_its_results(capture, randn):
    fn, _ = decoder(randn)
    step = capture(fn)
    compare(decode(step, randn, 40), decode(fn, randn, 40), tolerance=1e-4)
    assert step.stats.replays == 38 and step.stats.cuda_graphs >= 30


@on_a_gpu
@pytest.mark.parametrize("change", ["moved", "written", "stream"])
def test_pieces_follow_their_weights_and_the_stream(capture, randn, change):
    fn, model = decoder(randn)
    first, step, streams = model.weights, capture(fn), [torch.cuda.Stream() for _ in range(2)]

    def between(position):
        if not position:
            model.weights = first.clone()
        elif position % 8 == 0 and change == "moved":
            model.weights = model.weights * 0.9
        elif position % 8 == 0 and change == "written":
            model.weights.mul_(0.9)
        elif change == "stream":
            torch.cuda.synchronize()
            torch.cuda.set_stream(streams[position % 2])

    with torch.cuda.stream(torch.cuda.current_stream()):
        got, want = (decode(own, randn, 30, between) for own in (step, fn))
        torch.cuda.synchronize()
    compare(got, want, tolerance=1e-4)
    assert step.stats.cuda_graphs


@on_a_gpu
@pytest.mark.parametrize("case", ["decoding", "causal", "masked", "biased"])
@pytest.mark.usefixtures("library_attention")
def test_attention_at_changing_lengths_needs_no_plans(capture, randn, case):
    def operands(length):
        rows, heads = (1, 2) if case == "decoding" else (length, 4)
        shapes = (2, 4, rows, 64), (2, heads, length, 64), (2, heads, length, 64)
        masks = {
            "masked": randn(2, 1, rows, length) > -1,
            "biased": randn(1, 4, rows, length).half(),
        }
        return *(randn(*shape).half() for shape in shapes), masks.get(case)

    def fn(*args):
        options = {"is_causal": case == "causal", "enable_gqa": case == "decoding"}
        return F.scaled_dot_product_attention(*args, **options) * 2

    step = capture(fn)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for length in (70, 77, 83, 96):
            args = operands(length)
            compare(step(*args), fn(*args), tolerance=1e-2)
    assert step.stats.replays == 2 and len(step._manner._variants[0].replayers) == 1
    names = [call.name for call in compiled_graph(step).graph.calls if "attention" in call.name]
    assert names and not any("cudnn" in name for name in names)


@on_a_gpu
@pytest.mark.parametrize("verify", [False, True])
def test_work_on_the_cpu_replays_beside_the_gpus(capture, randn, verify):
    def fn(x, count):
        count += 1
        chance = torch.rand([])
        for _ in range(4):
            x = (x @ x).tanh()
        return x * 2 if count < 100 else x, chance * count

    step, x, outcomes = capture(fn, verify=verify), randn(8, 8), []
    for own in (step, fn):
        torch.manual_seed(0)
        count = torch.tensor(92)
        outcomes.append([[own(x, count) for _ in range(12)], count, torch.rand(2)])
    compare(*outcomes, tolerance=1e-4)
    assert step.stats.replays >= CALLS and step.stats.cuda_graphs


@pytest.mark.parametrize("may_raise", [False, True])
def test_work_on_the_cpu_is_ready_to_be_undone_only_if_it_may_fail(may_raise):
    """It runs first, so its error would come before a write that the function makes earlier."""

    def fn(weight, count):
        torch._foreach_mul_([weight], 2)
        return count.median() if may_raise else torch._foreach_add_([count], 1)

    step = ruda_fusion.capture(fn, backend="numpy")
    for _ in range(3):
        step(torch.ones(3), torch.zeros(1))
    compiled = compiled_graph(step)
    on_host = frozenset().union(*(own.reads | own.writes for own in compiled.graph.calls[1:]))
    # With an index, the CPU passes for another device.
    graph = replace(compiled.graph, device=torch.device("cpu", 0), host_slots=on_host)
    segments = cut(graph, OpTable(graph, compiled.options, compiled.binding))
    assert [own.is_tentative for own in segments] == [may_raise, False]


@pytest.mark.parametrize(("count", "pays"), [(4, True), (24, False)])
def test_no_graph_is_worth_copying_many_gradients_for_a_few_steps(count, pays):
    weights = [torch.ones(3) for _ in range(count)]
    step = ruda_fusion.capture(lambda own: torch._foreach_sub_(weights, own), backend="numpy")
    for _ in range(3):
        step([torch.ones(3) for _ in weights])
    compiled = compiled_graph(step)
    assert graphs.pays(compiled, compiled.reads - compiled.graph.updated) == pays


@on_a_gpu
def test_work_on_two_devices_is_not_saved(capture, randn, tmp_path):
    step = capture(lambda x: (x + 1, torch.rand(2)))
    for _ in range(3):
        step(randn(4))
    with pytest.raises(ValueError, match="both the CPU and cuda"):
        step.save(tmp_path / "graph")


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "has_graphs"), [(64, True), (2**16, False)])
def test_a_context_makes_no_graph_that_would_hold_much_memory(rows, has_graphs):
    layers = (own for _ in range(24) for own in (torch.nn.Linear(256, 256), torch.nn.Tanh()))
    net = torch.nn.Sequential(torch.nn.Linear(4, 256), *layers, torch.nn.Linear(256, 4)).cuda()
    step, x = ruda_fusion.capture(net), torch.randn(rows, 4, device="cuda")
    with torch.no_grad():
        with ruda_fusion.fuse() as context:
            results = [net(x) for _ in range(CALLS)]
        results += [step(x) for _ in range(CALLS)]
        compare(results, [net(x)] * len(results), tolerance=1e-4)
    assert context.stats.replays == CALLS - 2 and step.stats.cuda_graphs
    assert bool(context.stats.cuda_graphs) == has_graphs
