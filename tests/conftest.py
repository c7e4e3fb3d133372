import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--opinfo-samples",
        type=int,
        default=2,
        help="OpInfo samples for each op and type; 0 for all",
    )


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ.setdefault("RUDA_FUSION_CACHE", str(tmp_path_factory.mktemp("cache")))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["numpy", pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    return "cuda" if backend == "triton" else "cpu"
