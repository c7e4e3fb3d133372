"""What `save` puts into a file, and what it does to the file's place."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import ruda_fusion
from tests.compare import compare


def warmed(fn, *args):
    step = ruda_fusion.capture(fn, backend="llvm")
    with torch.no_grad():
        for _ in range(3):
            step(*args)
    return step


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.graph"


@pytest.fixture
def step():
    return warmed(lambda x: x * 2, torch.ones(4))


def test_gradients_from_training_are_no_arguments(path):
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    model(x).sum().backward()
    warmed(model, x).save(path)
    compare(ruda_fusion.load(path)(x), model(x).detach())


def test_variants_that_take_the_same_arguments_are_refused(path):
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    step = warmed(model, x)
    with torch.no_grad(), torch.autocast("cpu"):
        for _ in range(3):
            step(x)
    with pytest.raises(ValueError, match="two of its variants take the same arguments"):
        step.save(path)
    assert not path.exists()


def test_a_loaded_graph_under_autocast_is_the_function_or_raises(path):
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    warmed(model, x).save(path)
    with torch.autocast("cpu"), pytest.raises(ValueError, match="autocast"):
        ruda_fusion.load(path)(x)


def test_a_method_is_saved_with_its_objects_present_weights(path):
    class Net(torch.nn.Linear):
        @ruda_fusion.capture
        def forward(self, x):
            return super().forward(x).relu()

    net, x = Net(4, 4).requires_grad_(False), torch.randn(2, 4)
    for _ in range(3):
        net(x)
    net.bias = torch.nn.Parameter(net.bias + 5, requires_grad=False)
    Net.forward.save(path)
    compare(ruda_fusion.load(path)(None, x), net(x))


def test_what_a_file_cannot_keep_is_refused(path):
    state, x = {"total": torch.zeros(4)}, torch.ones(4)

    def accumulate(x):
        state["total"] = state["total"] + x
        return state["total"]

    with pytest.raises(ValueError, match="changes Python state that it reads"):
        warmed(accumulate, x).save(path)
    with pytest.raises((ValueError, RuntimeError), match=r"own state|nothing to save"):
        warmed(lambda y: y - x, x).save(path)
    assert not path.exists()


def test_variants_that_do_the_same_are_saved_once(path):
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    step = warmed(model, x)
    with torch.inference_mode():
        for _ in range(3):
            step(x)
    step.save(path)
    loaded = ruda_fusion.load(path)
    compare(loaded(x), model(x).detach())
    assert (step.stats.variants, loaded.stats.variants) == (2, 1)


def test_the_variant_for_these_very_strides_serves(path):
    def fn(x):
        return x + 1 if x.is_contiguous() else x - 1

    x = torch.randn(4, 4)
    step = warmed(fn, x)
    for _ in range(3):
        step(x.t())
    step.save(path)
    for argument in (x, x.t()):
        compare(ruda_fusion.load(path)(argument), fn(argument))


VIEWS = {
    "rows": lambda table, x: x + table[500] + table[501:503].sum(0),
    "both ends": lambda table, x: x * table[0] + table[-1],
    "a column": lambda table, x: x + table[::10, 3],
    "overlapping": lambda table, x: x + table[7, :50].repeat(2) + table[7, 20:70].repeat(2),
    "returned": lambda table, x: (x + 1, table[3:5, ::7]),
    "written": lambda table, x: table[9, 1::2].add_(x[:50]).sum() + table[9, 3::4].sum(),
    "another type": lambda table, x: x + table.view(torch.int16)[4, 1:101],
}


@pytest.mark.parametrize("name", VIEWS)
def test_only_the_bytes_that_a_view_reaches_are_saved(name, path):
    table, x = torch.randn(1000, 100), torch.randn(100)
    table[3, 1] = table[9, 2] = table[10, 4] = table[499] = secret = 12345.678
    warmed(lambda x: VIEWS[name](table, x), x).save(path)
    stored = b"".join(tensor.numpy().tobytes() for tensor in load_file(path).values())
    assert len(stored) <= 1200 and torch.tensor(secret).numpy().tobytes() not in stored
    loaded = ruda_fusion.load(path)
    for _ in range(2):
        compare(loaded(x), VIEWS[name](table, x))


def test_a_files_mode_stays(step, path):
    path.touch(0o640)
    step.save(path)
    assert path.stat().st_mode & 0o777 == 0o640 and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_followed(link, step, path):
    (target := path.with_name("target")).touch()
    link(target, path)
    step.save(path)
    assert path.samefile(target)
    compare(ruda_fusion.load(target)(torch.ones(4)), torch.full([4], 2.0))


def test_a_pipe_is_written_to(step, path):
    os.mkfifo(pipe := path.with_name("pipe"))
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        step.save(pipe)
        path.write_bytes(received.result(timeout=60))
    compare(ruda_fusion.load(path)(torch.ones(4)), torch.full([4], 2.0))
