"""Library calls as nodes of the graph."""

import pytest

everywhere = pytest.mark.parametrize(
    "backend", ["llvm", "driver", pytest.param("triton", marks=pytest.mark.gpu)], indirect=True
)
