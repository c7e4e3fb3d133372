"""Put the engine's binary into the wheel, if PyTorch is there to build it against.

That is so for `pip wheel --no-build-isolation`. The wheel then works without a compiler, on that
build of torch. An isolated build has no torch, and gives a pure wheel, whose engine is built on
first use.
"""

import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py


def engine_build():
    """The engine's `Build`, or None if it cannot be made here."""
    if importlib.util.find_spec("torch") is None:
        return None
    sys.path.insert(0, str(Path(__file__).parent))
    from ruda_fusion.engine.build import Build, EngineUnavailable, require_compiler

    try:
        require_compiler()
        return Build()
    except EngineUnavailable as problem:
        print(f"The wheel will carry no binary, because {problem}", file=sys.stderr)
        return None


class BuildWithEngine(build_py):
    def run(self):
        prebuilt = Path(self.build_lib, "ruda_fusion", "engine", "prebuilt")
        shutil.rmtree(prebuilt, ignore_errors=True)  # an earlier wheel's, for another torch
        super().run()
        if BUILD and not self.editable_mode:
            (prebuilt / BUILD.name).mkdir(parents=True)
            with tempfile.TemporaryDirectory() as scratch:
                BUILD.compile(Path(scratch, BUILD.path.name))
                shutil.copy(Path(scratch, BUILD.path.name), prebuilt / BUILD.name)


class MaybeBinaryDistribution(Distribution):
    """A wheel with the binary is tagged with its Python and its platform."""

    def has_ext_modules(self):
        return BUILD is not None


BUILD = engine_build()
setup(cmdclass={"build_py": BuildWithEngine}, distclass=MaybeBinaryDistribution)
