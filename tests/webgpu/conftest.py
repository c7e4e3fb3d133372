"""A test that asks for `wgpu` runs in a child process, on the adapter that `--adapter` names."""

import contextlib
import warnings

import pytest

import ruda_fusion
from tests.children import InChild


@pytest.fixture
def adapter(request):
    return request.config.getoption("--adapter")


@pytest.fixture
def wgpu(adapter):
    return InChild("wgpu", _opened, adapter)


@contextlib.contextmanager
def _opened(adapter):
    if adapter not in pytest.importorskip("ruda_fusion.webgpu.adapters").adapters():
        pytest.skip(f"there is no adapter {adapter}")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ruda_fusion runs ops unfused")
        yield ruda_fusion.device(adapter)
