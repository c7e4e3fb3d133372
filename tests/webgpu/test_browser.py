"""Chromium's compiler for WGSL refuses much that the wgpu library's accepts."""

import functools
import http.server
import threading

import pytest
import torch
import torch.nn.functional as F

from benchmarks import browser
from ruda_fusion.codegen.wgsl import WgslBackend
from ruda_fusion.codegen.wgsl.functions import FUNCTIONS
from ruda_fusion.engine.dispatcher import TracingMode
from ruda_fusion.engine.memory import layout_of
from ruda_fusion.replay.recording.graph import RecordedOp, TensorRef
from ruda_fusion.tensors.internals import current_settings
from ruda_fusion.tensors.traces import SizedCall, TraceStep, assemble, split
from ruda_fusion.webgpu.calls import is_known
from ruda_fusion.webgpu.plans import Planner
from ruda_fusion.webgpu.probe import probe_source

# It returns the messages of the compiler.
COMPILE = """
const [sources, done] = arguments;
(async () => {
    const device = await (await navigator.gpu.requestAdapter()).requestDevice();
    const problems = [];
    for (const code of sources) {
        const {messages} = await device.createShaderModule({code}).getCompilationInfo();
        problems.push(...messages.map(m => `${m.message}: ${code.split("\\n")[m.lineNum - 1]}`));
    }
    return problems;
})().then(done, error => done([`${error}`]));
"""


def program():
    x, whole = torch.randn(20, 600), torch.randint(20, (20, 600))
    names = (name for name in FUNCTIONS if hasattr(torch, name) and name not in ("pow", "atan2"))
    total = sum(getattr(torch, name)(x) for name in names) + x.pow(x).fmod(x) - torch.inf
    narrow = (x.half() * 2).bfloat16(), (whole * whole // 3 >> 1).float().long().char(), x > 0
    image = F.conv2d(x.view(2, 10, 20, 30), x[:10, :90].reshape(10, 10, 3, 3), padding=1)
    rows = x.softmax(1), x.cumsum(1), x.argmax(0), x.sort(), (x @ x.T).relu()
    scatters = x.scatter_add(0, whole, x), whole.scatter_add(0, whole, whole), x.gather(0, whole)
    long = torch.randn(3, 50001).bfloat16()
    large = (
        long.log_softmax(1),
        long.T.contiguous(),
        long[:, :-1] > 0,
        torch.randn(2048, 8) @ torch.randn(8, 1024),
    )
    return total, narrow, image, rows, scatters, large, torch.cat([*x]), torch.empty(9).normal_()


class Steps(TracingMode):
    """Writes down each op as a trace of its own."""

    def __init__(self):
        self.runs = []

    def __torch_dispatch__(self, func, types, args, kwargs=None):
        def describe(arg):
            if isinstance(arg, list | tuple):
                return tuple(map(describe, arg))
            return TensorRef(0, layout_of(arg)) if torch.is_tensor(arg) else arg

        returned = func(*args, **kwargs or {})
        if is_known(func):
            results = describe(returned if isinstance(returned, tuple) else [returned])
            named = tuple((name, describe(arg)) for name, arg in (kwargs or {}).items())
            step = RecordedOp(func, describe(args), named, results * (not func._schema.is_mutable))
            form, integers, floats = split(step)
            slots = range(1, 1 + len(step.operands) + len(step.made))
            only = TraceStep(SizedCall(form, integers), slots, [0] * len(step.operands), floats)
            self.runs.append(assemble(current_settings(), [only], bool))
        return returned

    def at_barrier(self, *args):
        pass


@pytest.fixture
def page(tmp_path):
    """WebGPU is offered only to a page from a secure origin, as loopback is."""
    if (driver := browser.start("--enable-unsafe-webgpu")) is None:
        pytest.skip("needs Chromium and its driver")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with driver, http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        driver.get(f"http://127.0.0.1:{server.server_port}/")
        yield driver
        server.shutdown()


def test_kernels_compile_within_a_browsers_limits(page):
    with Steps() as steps:
        program()
    planner = Planner(WgslBackend())
    plans = (planner.prepare(run).plan for run in steps.runs)
    sources = {step.code.source for plan in plans for step in plan.template.kernel_steps}
    assert len(sources) > 40
    sources.add(probe_source())  # it has all of the shortcuts
    assert page.execute_async_script(COMPILE, sorted(sources)) == []
    assert page.execute_async_script(COMPILE, ["const x = 1.0 / 0.0;"]) != []
