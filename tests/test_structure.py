"""Rules of the package's layout that `lint-imports` cannot check."""

import ast
import functools
import re
from collections import defaultdict
from pathlib import Path

import pytest

import ruda_fusion

PACKAGE = Path(ruda_fusion.__file__).parent
DEVICE_FREE = ["symbolic", "ir", "trace", "lowering", "passes", "planning", "compiler.py"]
DEVICE_NAME = re.compile(r"(?<![a-z])(cpu|cuda|nvidia|rocm|hip|mps|xpu|wgpu)(?![a-z])", re.I)


def sources(part="."):
    found = [PACKAGE / part] if part.endswith(".py") else sorted((PACKAGE / part).rglob("*.py"))
    assert found
    return {path.relative_to(PACKAGE): path.read_text() for path in found}


@functools.cache
def classes():
    nodes = ((path, node) for path, text in sources().items() for node in ast.walk(ast.parse(text)))
    return [(path, node) for path, node in nodes if isinstance(node, ast.ClassDef)]


@pytest.mark.parametrize("part", DEVICE_FREE)
def test_the_compiler_names_no_device(part):
    """It asks `DeviceFeatures` and `Target` instead, so that a new device needs no change here."""
    named = {path: DEVICE_NAME.findall(text) for path, text in sources(part).items()}
    assert not {path: names for path, names in named.items() if names}


def test_one_class_name_means_one_class():
    places = defaultdict(list)
    for path, node in classes():
        places[node.name.lstrip("_")].append(str(path))
    assert not {name: paths for name, paths in places.items() if len(paths) > 1}


def test_every_class_says_what_it_is():
    assert not [f"{path}: {node.name}" for path, node in classes() if not ast.get_docstring(node)]
