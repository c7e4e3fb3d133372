"""What the engine must survive: threads, custom ops, finalizers and profilers."""

import contextlib
import ctypes
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ruda_fusion as rf
from tests.compare import check_against_eager, compare


def fuse(**options):
    return rf.fuse(backend="llvm", **options)


@contextlib.contextmanager
def enabled():
    try:
        yield rf.enable(backend="llvm")
    finally:
        rf.disable()


@pytest.fixture
def x():
    return torch.randn(8, 16)


@pytest.fixture
def elsewhere():
    """Calls a function in a thread that is running already, since starting one flushes."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda fn: pool.submit(fn).result(timeout=60)


def together(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result(timeout=60) for future in [pool.submit(fn) for fn in functions]]


def test_enable_lasts_until_disable(x):
    with enabled() as context:
        during = x * 2 + 1
    compare(during, x * 2 + 1)
    assert (context.stats.kernels, context.stats.fused_ops) == (1, 2)


def test_enable_covers_old_and_new_threads(x, elsewhere):
    with enabled() as context:
        got = [elsewhere(lambda: x * 2 + 1), *together(lambda: x * 2 + 1)]
    compare(got, [elsewhere(lambda: x * 2 + 1)] * 2)
    assert (context.stats.fused_ops, context.stats.eager_ops) == (4, 0)


def test_a_thread_can_opt_out_of_enable(x, elsewhere):
    with enabled() as context:
        pending = x * 2
        got = elsewhere(rf.fuse(enabled=False)(lambda: pending + 1))
    compare(got, x * 2 + 1)
    assert (context.stats.fused_ops, context.stats.eager_ops) == (1, 0)


def test_another_thread_can_disable(python):
    """In its own process: a failure would leave every later test enabled."""
    program = """
        import concurrent.futures, torch, ruda_fusion as rf
        x, context = torch.ones(1), rf.enable(backend="llvm")
        during = x * 2
        error = concurrent.futures.ThreadPoolExecutor().submit(rf.disable).exception()
        print((during + 1).item(), context.stats.fused_ops, error)
    """
    assert python(program) == "3.0 1 None"


def test_streaming_generation_fuses_in_its_thread():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        eos_token_id=None,
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[3, 14, 15]])

    class Numerals:
        def decode(self, tokens, **_):
            return "".join(f"{token} " for token in tokens)

    def stream():
        streamer = transformers.TextIteratorStreamer(Numerals(), skip_prompt=True, timeout=120)
        arguments = {"streamer": streamer, "max_new_tokens": 4, "do_sample": False}
        thread = threading.Thread(target=model.generate, args=[prompt], kwargs=arguments)
        thread.start()
        tokens = "".join(streamer).split()
        thread.join()
        return tokens

    with enabled() as context:
        got = stream()
    assert got == stream() and len(got) == 4
    assert context.stats.fused_ops > 2 * context.stats.kernels > 0


@pytest.mark.parametrize("own_context", [False, True])
def test_another_thread_reads_and_overwrites_what_is_pending(x, elsewhere, own_context):
    def program(other):
        base = x.clone()
        doubled = base * 2
        base.add_(1)
        seen = elsewhere(other(lambda: (base + 3, base.mul_(5))[0]))
        return doubled, seen, base - 1

    with fuse() as context:
        got = program(fuse() if own_context else lambda fn: fn)
    compare(got, program(lambda fn: fn))
    assert context.stats.fused_ops == 4


def test_threads_with_their_own_contexts_share_an_input(x):
    def chain():
        y = x
        for _ in range(50):
            y = y * 0.5 + x
        return y

    contexts = [fuse(replay=False) for _ in range(3)]
    compare(together(*(context(chain) for context in contexts)), [chain()] * 3)
    assert [context.stats.fused_ops for context in contexts] == [100] * 3


def test_threads_write_their_own_parts_of_one_tensor():
    both, done = torch.zeros(2, 200, 200), threading.Event()

    def fused():
        with contextlib.ExitStack() as stack:
            stack.callback(done.set)
            context = stack.enter_context(fuse())
            for _ in range(200):
                rf.sync(both[0].add_(1))
        return context.stats

    def plain():
        steps = 0
        while not done.is_set():
            steps += 1
            part = both[1].add_(1)
            assert (part @ torch.eye(200))[0, 0].item() == steps
        return steps

    stats, steps = together(fused, plain)
    compare(both, torch.tensor([200.0, steps]).view(2, 1, 1).repeat(1, 200, 200))
    assert stats.fused_ops + stats.eager_ops == 200


@torch.library.custom_op("ruda_fusion_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def test_recording_goes_on_after_an_op_of_another_library(x):
    with rf.fuse(backend="llvm") as context:
        y = (doubled(x + 1) - 3).abs()
    compare(y, ((x + 1) * 2 - 3).abs())
    assert (context.stats.kernels, context.stats.fused_ops) == (2, 3)


def test_a_compiled_function_stays_compiled(x):
    graphs, runs = [], []

    def counting(graph, _):
        graphs.append(graph)
        return lambda *args: (runs.append(graph), graph(*args))[1]

    compiled = torch.compile(lambda t: t.sin() + 1, backend=counting, fullgraph=True)
    compiled(x)
    stats = check_against_eager(lambda: compiled(x * 2) * 3, "llvm")
    assert (len(graphs), len(runs)) == (1, 3)
    assert stats.fused_ops >= 2


@pytest.mark.parametrize("owner", ["tensor", "storage", "cycle"])
def test_a_finalizer_reads_a_pending_tensor(x, owner):
    seen, doomed = [], torch.ones(100)
    watched = doomed.untyped_storage() if owner == "storage" else doomed
    weakref.finalize(watched, lambda: seen.append(pending + 1))
    if owner == "cycle":
        doomed.itself = doomed
    with fuse() as context:
        pending, last_use = x * 3, doomed * 2
        del doomed, watched
        assert last_use.sum().item() == 200
        gc.collect()
        assert len(seen) == 1
    compare(seen, [x * 3 + 1])
    assert context.stats.fused_ops >= 3


def test_results_stay_right_after_many_ops_outside_a_context(x):
    def program():
        base = x.clone()
        product = (base * 2) @ base.t()
        shifted = base + 1
        base.uniform_()
        return product, shifted, (shifted * 3).sum().item()

    first = check_against_eager(program, "llvm")
    for _ in range(2):
        # Long enough for idle hooks to rest.
        for _ in range(200):
            program()
        again = check_against_eager(program, "llvm")
        assert (again.fused_ops, again.library_ops) == (first.fused_ops, 1)
    assert first.fused_ops >= 4


def test_an_address_from_a_disabled_region_is_still_respected(x):
    want = x * 2
    with fuse():
        with rf.fuse(enabled=False):
            address = x.data_ptr()
        got = x * 2
        ctypes.memset(address, 0, x.nbytes)
    compare(got, want)


def test_freeing_a_storage_waits_for_its_readers(x):
    want, storage = x * 2, x.untyped_storage()
    with fuse() as context:
        got = x * 2
        storage.resize_(0)
    compare(got, want)
    assert context.stats.fused_ops == 1


def test_the_profiler_records_shapes(x, capfd):
    with fuse(), torch.profiler.profile(record_shapes=True) as profile:
        got = (x * 2).sin()
    compare(got, (x * 2).sin())
    assert "pending" not in capfd.readouterr().err
    assert [[8, 16]] in [e.input_shapes for e in profile.events() if e.name == "aten::sin"]
