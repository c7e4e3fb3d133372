"""Every pass is tested alone. graphs.py says how to add the test of a new one."""

from pathlib import Path

import pytest

from ruda_fusion.passes import PIPELINE


@pytest.mark.parametrize("name", sorted({step.__name__ for step in PIPELINE}))
def test_the_pass_has_a_test_on_printed_ir(name):
    path = Path(__file__).with_name(f"test_{name}.py")
    assert path.exists(), f"{name} needs {path.name}"
    code = "".join(path.read_text().split())
    assert f"check({name}," in code, f"{path.name} needs a case in which {name} changes the graph"
