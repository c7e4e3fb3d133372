import pytest, ruda_fusion


@pytest.fixture
def wgpu():
    return ruda_fusion.device("wgpu:cpu")
